//! These tests check that a missing right loses nothing, and that the shim gives nobody a right.

use futures_util::StreamExt;
use xdelay::amqp::{Value, methods};

use super::*;

const OWN: &str = "^x-delayed([.].*)?$";

async fn doctor(vhost: &Vhost, user: &User) -> CommandOutput {
    let folder = scratch_dir();
    let mut doctor = xdelay();
    doctor.args(["doctor", "--amqp-url", &vhost.url_as(user), "--data-dir"]);
    doctor.arg(folder.path());
    CommandOutput::of(doctor, "").await
}

#[tokio::test]
async fn messages_in_a_closed_vhost_wait_and_are_named_until_it_is_opened() {
    let ShimRig {
        vhost,
        user,
        sidecar,
        ..
    } = ShimRig::new().await;
    let closed = Broker::shared_with_shim().await.vhost().await;
    let client = closed.client().await;
    let mut inbox = orders(&client).await;
    client.send(order().delay(100)).await;

    let gauge = format!("xdelay_shim_unread{{vhost={:?}}}", closed.name);
    sidecar.await_metric(&gauge, 1).await;
    let named = format!("vhost {:?}: delayed messages wait", closed.name);
    assert!(sidecar.ask(&["status"]).await.contains(&named));
    assert_eq!(sidecar.get("/readyz").await.status, 200);
    let report = doctor(&vhost, &user).await;
    assert!(
        !report.succeeded && report.stdout.contains(&named),
        "{}",
        report.stdout
    );
    assert!(
        report
            .stdout
            .contains(&format!("set_permissions -p {}", closed.name))
    );

    closed.permit(&user, OWN, ".*", OWN).await;
    inbox.next().await.assert_not_early();
    assert!(!sidecar.ask(&["status"]).await.contains(&named));
    assert_eq!(sidecar.metrics().await.find(&gauge), None);
}

#[tokio::test]
async fn a_message_waits_for_the_right_to_release_it_beyond_its_attempts() {
    let broker = Broker::shared_with_shim().await;
    let rig = ShimRig::on(broker, |setup| setup.args(["--release-attempts", "1"])).await;
    let ShimRig {
        vhost,
        user,
        sidecar,
        client,
    } = rig;
    let mut inbox = orders(&client).await;
    vhost.permit(&user, OWN, OWN, OWN).await;
    client.send(order().delay(100)).await;
    let failures = async || sidecar.metric("xdelay_release_failures_total").await >= 2.0;
    eventually("a second attempt", failures).await;
    assert!(sidecar.ask(&["status"]).await.contains("ACCESS_REFUSED"));
    let report = doctor(&vhost, &user).await.stdout;
    assert!(
        report.contains("may not release to the delayed exchange \"orders\""),
        "{report}"
    );
    vhost.permit(&user, OWN, ".*", OWN).await;
    inbox.next().await.assert_not_early();
}

#[tokio::test]
async fn the_shims_queues_lead_nowhere_for_a_publisher_who_bypasses_the_exchange() {
    let ShimRig { client, .. } = &ShimRig::new().await;
    let mut inbox = orders(client).await;
    lead_into(client, "events", EXCHANGE).await;
    client.send(order().through("events").delay(1)).await;
    inbox.next().await;

    let mut dead = client.dead_letters().await;
    let mut default_inbox = client.inbox(KEY).await;
    for queue in [SHIM_QUEUE, "x-delayed.shim.to.orders"] {
        let message = Message::to(queue).through("").delay(1);
        client
            .send(message.header("x-delay-routing-key", text(KEY)))
            .await;
        assert_eq!(dead.next().await.header_text("x-delayed-exchange"), queue);
    }
    client.send(order().delay(50).body("marker")).await;
    client.send(Message::to(KEY).delay(50).body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());
    assert!(default_inbox.before("marker").await.is_empty());
}

#[tokio::test]
async fn a_forged_note_makes_nothing_early_and_adds_no_routing_key() {
    let ShimRig { client, .. } = &ShimRig::new().await;
    let mut inbox = orders(client).await;
    let mut secret = inbox_behind(client, EXCHANGE, "secret").await;
    lead_into(client, "events", EXCHANGE).await;
    let dead_lettering = [
        ("x-message-ttl", 0.into()),
        ("x-dead-letter-exchange", text(EXCHANGE)),
        ("x-dead-letter-routing-key", text(KEY)),
    ];
    client.queue("source", table(dead_lettering)).await;
    let secret_keys =
        || Value::array(&[Value::text(KEY.as_bytes()), Value::text(b"secret")]).into_owned();
    let note = [
        ("wall", Value::integer(1)),
        ("BCC", secret_keys()),
        ("keys", secret_keys()),
    ];
    let note = AMQPValue::LongString(methods::table(note).to_vec().into());
    for message in [
        order(),
        order().through("events"),
        Message::to("source").through(""),
    ] {
        let message = message
            .delay(500)
            .header("x-delayed-published", note.clone());
        client
            .send(message.header("x-delayed-routed", note.clone()))
            .await;
        inbox.next().await.assert_not_early();
    }
    client
        .send(Message::to("secret").through(EXCHANGE).body("marker"))
        .await;
    assert!(secret.before("marker").await.is_empty());
}

#[tokio::test]
async fn a_cancel_is_answered_only_where_its_sender_could_publish() {
    let ShimRig { vhost, client, .. } = &ShimRig::new().await;
    client.delayed_exchange(EXCHANGE, "direct").await;
    let mut replies = client.inbox("replies").await;
    let narrow = vhost.user("").await;
    vhost.permit(&narrow, "", "^orders$", "").await;
    let narrow = Client::connect(&vhost.url_as(&narrow)).await;
    for (sender, id) in [(&narrow, "narrow"), (client, "wide")] {
        sender
            .send(order().delay(HOUR_MS).header("x-delay-id", text(id)))
            .await;
        let cancel = order().header("x-delay-cancel", text(id));
        sender
            .send(cancel.with(|it| it.with_reply_to("replies".into())))
            .await;
    }
    let reply = replies.next().await;
    assert_eq!(
        (reply.header_text("x-delayed-id"), reply.text()),
        ("wide", "cancelled")
    );
}

#[tokio::test]
async fn what_is_dead_lettered_to_an_exchange_cancels_nothing_that_was_published_to_it() {
    let ShimRig {
        client, sidecar, ..
    } = &ShimRig::new().await;
    let mut inbox = orders(client).await;
    let dead_lettering = [
        ("x-message-ttl", 0.into()),
        ("x-dead-letter-exchange", text(EXCHANGE)),
        ("x-dead-letter-routing-key", text(KEY)),
    ];
    client.queue("work", table(dead_lettering)).await;
    let work = || Message::to("work").through("");
    for message in [order(), work()] {
        let message = message.delay(HOUR_MS).header("x-delay-id", text("1"));
        client.send(message).await;
    }
    sidecar.await_metric("xdelay_pending_messages", 2).await;
    for _ in 0..2 {
        let cancel = work().header("x-delay-cancel", text("1"));
        client.send(cancel).await;
    }
    client.send(work().delay(1).body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());
    let pending = sidecar.pending("").await;
    assert_eq!(
        Vec::from_iter(pending.iter().filter(|it| it["id"] == "1")).len(),
        1
    );
}

#[tokio::test]
async fn a_consumer_of_dead_letters_gets_no_note_on_its_other_deliveries() {
    let ShimRig { client, .. } = &ShimRig::new().await;
    let channel = &client.channel;
    let mut consumers = Vec::new();
    client.queue("work", table([])).await;
    for queue in [DEAD_LETTERS, "work"] {
        let (options, arguments) = Default::default();
        let consumer = channel.basic_consume(queue.into(), queue.into(), options, arguments);
        consumers.push(consumer.await.unwrap());
    }
    let message = Message::to("work").through("").header("mine", 1);
    client.send(message).await;
    let delivery = within("the message", consumers[1].next()).await;
    let headers = delivery.unwrap().unwrap().properties.headers().clone();
    assert!(!headers.unwrap().contains_key("x-delayed-routed"));
}

#[tokio::test]
async fn a_delayed_exchange_cannot_take_one_of_the_sidecars_names() {
    let vhost = Broker::shared_with_shim().await.vhost().await;
    for name in ["x-delayed", "x-delayed.dead"] {
        let (client, options) = (vhost.client().await, Default::default());
        let kind = lapin::ExchangeKind::Custom("x-delayed-message".into());
        let arguments = table([("x-delayed-type", text("direct"))]);
        let declare = client
            .channel
            .exchange_declare(name.into(), kind, options, arguments);
        let error = declare.await.unwrap_err().to_string();
        assert!(error.contains("xdelay uses the name"), "{error}");
    }
    let client = vhost.client().await;
    client.delayed_exchange("x-delayed-orders", "direct").await;
}

#[tokio::test]
async fn the_doctor_names_an_exchange_that_was_declared_for_the_gateway_alone() {
    let rig = ShimRig::new().await;
    rig.client.delayed_exchange(EXCHANGE, "direct").await;
    let arguments = table([("x-delayed-type", text("direct"))]);
    rig.client.exchange("older", "direct", arguments).await;
    let report = doctor(&rig.vhost, &rig.user).await.stdout;
    assert!(report.contains("\"older\" has x-delayed-type"), "{report}");
    assert_eq!(report.matches("has x-delayed-type").count(), 1, "{report}");
}
