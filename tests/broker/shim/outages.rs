//! These tests publish while the sidecar is down.

use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn a_delay_counts_from_the_publish_or_the_dead_lettering() {
    let ShimRig {
        client,
        mut sidecar,
        ..
    } = ShimRig::new().await;
    client.delayed_exchange(EXCHANGE, "direct").await;
    lead_into(&client, "events", EXCHANGE).await;
    let dead_letters = || {
        [
            ("x-dead-letter-exchange", text(EXCHANGE)),
            ("x-message-ttl", 1500.into()),
        ]
    };
    client.queue("classic", table(dead_letters())).await;
    let at_least_once = [
        ("x-queue-type", text("quorum")),
        ("x-dead-letter-strategy", text("at-least-once")),
        ("x-overflow", text("reject-publish")),
    ];
    client
        .queue(
            "quorum",
            table(dead_letters().into_iter().chain(at_least_once)),
        )
        .await;
    sidecar.kill();

    let before_ms = now_ms();
    let routes = [
        (EXCHANGE, "direct"),
        ("events", "bound"),
        ("", "classic"),
        ("", "quorum"),
    ];
    for (exchange, key) in routes {
        let message = Message::to(key).through(exchange).delay(HOUR_MS);
        client.send(message).await;
    }
    let all_in = async || client.depth(SHIM_QUEUE).await == 3;
    eventually("the dead-lettering", all_in).await;
    let after_ms = now_ms();
    // The time that passes here is what the test is about.
    sleep_until_ms(after_ms + 4000).await;
    sidecar.restart().await;
    sidecar.await_metric("xdelay_accepted_total", 4).await;

    let has_routed_note = Broker::shared_with_shim().await.version().await >= (4, 2);
    for message in sidecar.pending("").await {
        let due: jiff::Timestamp = message["due"].as_str().unwrap().parse().unwrap();
        let start_ms = due.as_millisecond() - HOUR_MS;
        let (earliest_ms, is_exact) = match message["routing_key"].as_str().unwrap() {
            "direct" => (before_ms, true),
            "bound" => (before_ms, has_routed_note),
            _ => (before_ms + 1500, true),
        };
        assert!(start_ms >= earliest_ms, "{message}");
        assert_eq!(start_ms < after_ms + 4000, is_exact, "{message}");
    }
}

#[tokio::test]
async fn cancels_that_were_sent_in_time_act_before_their_overdue_messages_go_out() {
    const COUNT: usize = 3000;
    const DELAY_MS: i64 = 8000;
    let ShimRig {
        client,
        mut sidecar,
        ..
    } = ShimRig::new().await;
    let mut inbox = orders(&client).await;
    let message = |it: usize| {
        order()
            .delay(DELAY_MS)
            .header("x-delay-id", it as i64)
            .number(it)
    };
    let first_due_ms = now_ms() + DELAY_MS;
    client.send(message(0)).await;
    sidecar.await_metric("xdelay_accepted_total", 1).await;
    sidecar.terminate().await;

    client.send_all((1..COUNT).map(message)).await;
    let cancel = |it: usize| order().header("x-delay-cancel", it as i64);
    client.send_all((0..COUNT).rev().map(cancel)).await;
    let sent_ms = now_ms();
    client.send(order().delay(DELAY_MS).body("marker")).await;
    sleep_until_ms(sent_ms + DELAY_MS).await;
    sidecar.restart().await;
    let came = inbox.before("marker").await;
    // A machine that is too busy to send the cancels in time makes them miss by right.
    let in_time = |it: &&Arrival| it.due_ms() > sent_ms.max(first_due_ms - 1);
    assert_eq!(came.iter().filter(in_time).count(), 0);
}

#[tokio::test]
async fn a_backlog_keeps_its_order_and_its_properties_under_policies_for_all_queues() {
    let ShimRig {
        vhost,
        client,
        mut sidecar,
        ..
    } = ShimRig::new().await;
    let mut inbox = orders(&client).await;
    lead_into(&client, "events", EXCHANGE).await;
    sidecar.kill();
    let harmful = json!({"message-ttl": 1, "max-length": 1, "overflow": "drop-head", "expires": 1});
    for kind in ["policies", "operator-policies"] {
        let policy =
            json!({"pattern": "^x", "definition": harmful, "apply-to": "queues", "priority": 999});
        vhost
            .management
            .put(&format!("{kind}/{}/all", vhost.name), policy)
            .await;
    }
    let message = |it: usize| {
        let adjust = |properties: lapin::BasicProperties| {
            properties
                .with_priority((it % 10) as u8)
                .with_expiration("1000".into())
        };
        order().delay(200).number(it).with(adjust)
    };
    client.send_all((0..200).map(message)).await;
    client.send(message(200).through("events")).await;
    sleep_until_ms(now_ms() + 1500).await;
    assert_eq!(client.depth(SHIM_QUEUE).await, 200);
    sidecar.restart().await;
    let mut arrivals = inbox.take(201).await;
    for arrival in &arrivals {
        arrival.assert_not_early();
        let properties = &arrival.properties;
        assert_eq!(*properties.priority(), Some((arrival.number() % 10) as u8));
        assert_eq!(*properties.expiration(), Some("1000".into()));
        assert_eq!(
            arrival.header_names(),
            ["x-delay", "x-delayed-due", "x-delayed-receipt"]
        );
    }
    arrivals.retain(|it| it.number() < 200);
    assert!(arrivals.iter().map(Arrival::number).eq(0..200));
}

#[tokio::test]
async fn a_sidecar_that_starts_under_an_alarm_drains_the_queue_that_a_broker_restart_kept() {
    let mut broker = Broker::private().shim().start().await;
    let ShimRig {
        vhost,
        client,
        mut sidecar,
        ..
    } = ShimRig::on(&broker, |setup| setup).await;
    client.delayed_exchange(EXCHANGE, "topic").await;
    client.queue("kept", table([])).await;
    client.bind("kept", EXCHANGE, "*").await;
    sidecar.kill();
    let transient = |it: usize| {
        order()
            .delay(500)
            .number(it)
            .with(|it| it.with_delivery_mode(1))
    };
    client.send_all((0..100).map(transient)).await;
    broker.restart().await;
    broker.set_alarm(true).await;
    sidecar.restart().await;
    sidecar.await_metric("xdelay_accepted_total", 100).await;
    broker.set_alarm(false).await;
    vhost
        .client()
        .await
        .consume("kept")
        .await
        .each_at_least_once(100)
        .await;
}

#[tokio::test]
async fn a_cancel_that_was_sent_in_time_acts_after_a_freeze_or_a_lost_connection() {
    const COUNT: usize = 50;
    let broker = Broker::shared_with_shim().await;
    let (vhost, proxy) = (broker.vhost().await, Proxy::to(broker.port).await);
    let (user, client) = (vhost.user("").await, vhost.client().await);
    let mut inbox = orders(&client).await;
    let sidecar = Sidecar::at(&vhost.via(proxy.port).url_as(&user));
    let sidecar = sidecar.start().await;
    for loses_connections in [false, true] {
        let message = |it: usize| order().delay(8000).header("x-delay-id", it as i64);
        client.send_all((0..COUNT).map(message)).await;
        sidecar.await_metric("xdelay_pending_messages", COUNT).await;
        let last_due_ms = now_ms() + 8000;
        sidecar.process.signal(Signal::STOP);
        let frozen_ms = now_ms();
        if loses_connections {
            proxy.cut();
        }
        let cancel = |it: usize| order().header("x-delay-cancel", it as i64);
        client.send_all((0..COUNT).map(cancel)).await;
        let sent_ms = now_ms();
        sleep_until_ms(last_due_ms).await;
        sidecar.process.signal(Signal::CONT);
        client.send(order().delay(100).body("marker")).await;
        let came = inbox.before("marker").await;
        // A machine that is too busy to send the cancels in time makes them miss by right.
        let in_time = |it: &&Arrival| it.due_ms() > sent_ms.max(frozen_ms + 2000);
        assert_eq!(came.iter().filter(in_time).count(), 0);
    }
}

#[tokio::test]
async fn what_is_dead_lettered_while_the_shims_queue_has_no_leader_arrives() {
    const COUNT: usize = 100;
    let broker = Broker::private().shim().start().await;
    let rig = ShimRig::on(&broker, |setup| setup).await;
    let (vhost, client) = (&rig.vhost, &rig.client);
    let mut inbox = orders(client).await;
    for kind in ["classic", "quorum"] {
        let arguments = [
            ("x-queue-type", text(kind)),
            ("x-message-ttl", 1.into()),
            ("x-dead-letter-exchange", text(EXCHANGE)),
            ("x-dead-letter-routing-key", text(KEY)),
        ];
        client.queue(kind, table(arguments)).await;
    }
    let on_member = async |function: &str| {
        let name = format!(
            "rabbit_misc:r(<<\"{}\">>, queue, <<\"{SHIM_QUEUE}\">>)",
            vhost.name
        );
        let member = format!("amqqueue:get_pid(element(2, rabbit_amqqueue:lookup({name})))");
        let call = format!("ok = ra:{function}(quorum_queues, {member}).");
        broker.ctl(&["eval", &call]).await;
    };
    on_member("stop_server").await;
    let message = |it: usize| {
        let queue = ["classic", "quorum"][it % 2];
        Message::to(queue).through("").delay(100).number(it)
    };
    client.send_all((0..COUNT).map(message)).await;
    let are_empty = async || client.depth("classic").await + client.depth("quorum").await == 0;
    eventually("the dead-lettering", are_empty).await;
    on_member("restart_server").await;
    inbox.each_at_least_once(COUNT).await;
}
