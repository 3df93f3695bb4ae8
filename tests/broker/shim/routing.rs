//! These tests cover the ways through a delayed exchange that the broker's routing takes.

use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;

use super::*;

#[tokio::test]
async fn topics_match_as_on_a_topic_exchange_also_after_bindings_change() {
    let ShimRig { client, .. } = &ShimRig::new().await;
    client.delayed_exchange("delayed", "topic").await;
    client.exchange("ordinary", "topic", table([])).await;
    let mut random = fastrand::Rng::with_seed(18);
    let mut key = |words: &[&str]| {
        let chosen = (0..random.usize(0..5)).map(|_| words[random.usize(..words.len())]);
        Vec::from_iter(chosen).join(".")
    };
    let patterns = Vec::from_iter((0..60).map(|_| key(&["a", "b", "", "*", "#", "a*"])));
    // RabbitMQ 4.3 refuses more than two `#` in a binding key.
    let patterns = Vec::from_iter(patterns.iter().filter(|it| it.matches('#').count() <= 2));
    let queue = |exchange, index| format!("{exchange}-{index}");
    let exchanges = ["delayed", "ordinary"];
    let mut inboxes = Vec::new();
    for index in 0..patterns.len() {
        let [delayed, ordinary] = exchanges.map(|it| queue(it, index));
        inboxes.push([client.inbox(&delayed).await, client.inbox(&ordinary).await]);
    }
    let mut routed = 0;
    for bound in [0..30, 20..patterns.len()] {
        for (index, pattern) in patterns.iter().enumerate() {
            for exchange in exchanges {
                let name = queue(exchange, index);
                if bound.contains(&index) {
                    client.bind(&name, exchange, pattern).await;
                } else {
                    let (name, pattern) = (name.into(), pattern.as_str().into());
                    let unbind =
                        client
                            .channel
                            .queue_unbind(name, exchange.into(), pattern, table([]));
                    unbind.await.unwrap();
                }
            }
        }
        let keys = Vec::from_iter((0..150).map(|_| key(&["a", "b", "c", "", "*", "#", "a*"])));
        for exchange in exchanges {
            let message = |key: &String| Message {
                mandatory: false,
                ..Message::to(key).through(exchange)
            };
            client.send_all(keys.iter().map(message)).await;
            let marker = |index| {
                Message::to(&queue(exchange, index))
                    .through("")
                    .body("marker")
            };
            client.send_all((0..patterns.len()).map(marker)).await;
        }
        for ([delayed, ordinary], pattern) in inboxes.iter_mut().zip(&patterns) {
            let keys = |all: Vec<Arrival>| Vec::from_iter(all.into_iter().map(|it| it.routing_key));
            let expected = keys(ordinary.before("marker").await);
            routed += expected.len();
            assert_eq!(
                keys(delayed.before("marker").await),
                expected,
                "{pattern:?}"
            );
        }
    }
    assert!(routed > 500, "{routed}");
}

#[tokio::test]
async fn a_binding_delays_one_copy_for_each_delayed_exchange_and_leaves_the_others_alone() {
    let ShimRig { client, .. } = &ShimRig::new().await;
    let names = [EXCHANGE.into(), "é".repeat(120), "n".repeat(255)];
    let mut inboxes = Vec::new();
    for name in &names {
        client.delayed_exchange(name, "fanout").await;
        lead_into(client, "events", name).await;
        inboxes.push(inbox_behind(client, name, "").await);
    }
    let mut plain = inbox_behind(client, "events", "").await;
    let sent_ms = now_ms();
    client.send(order().through("events").delay(500)).await;
    let copy = plain.next().await;
    assert_eq!(
        copy.properties.headers(),
        &Some(table([("x-delay", 500_i64.into())]))
    );
    client
        .send(order().through("events").delay(600).body("marker"))
        .await;
    for (inbox, name) in inboxes.iter_mut().zip(names) {
        let [arrival] = &inbox.before("marker").await[..] else {
            panic!("not one copy")
        };
        arrival.assert_not_before(sent_ms + 500);
        assert_eq!(
            (&arrival.exchange, arrival.header("x-delay")),
            (&name, Some(&(-500).into()))
        );
    }
}

#[tokio::test]
async fn an_internal_exchange_delays_and_stays_closed_to_the_intake() {
    let broker = Broker::shared_with_shim().await;
    let rig = ShimRig::on(broker, |setup| setup.args(["--release-attempts", "1"])).await;
    let ShimRig { vhost, client, .. } = &rig;
    let options = ExchangeDeclareOptions {
        durable: true,
        internal: true,
        ..Default::default()
    };
    let kind = ExchangeKind::Custom("x-delayed-message".into());
    let arguments = table([("x-delayed-type", text("topic"))]);
    client
        .channel
        .exchange_declare(EXCHANGE.into(), kind, options, arguments)
        .await
        .unwrap();
    let mut inbox = inbox_behind(client, EXCHANGE, "#").await;
    lead_into(client, "events", EXCHANGE).await;
    let message = |it: usize| {
        Message::to(&format!("key.{it}"))
            .through("events")
            .delay(300)
            .number(it)
    };
    client.send_all((0..300).map(message)).await;
    client
        .send(Message::to(KEY).target(EXCHANGE).delay(300))
        .await;
    for (number, arrival) in inbox.take(300).await.iter().enumerate() {
        arrival.assert_not_early();
        assert_eq!(arrival.routing_key, format!("key.{number}"));
    }
    let letter = client.dead_letters().await.next().await;
    assert!(
        letter
            .header_text("x-delayed-error")
            .contains("internal exchange")
    );

    client.delete_exchange(EXCHANGE).await;
    let exchanges = vhost
        .management
        .get(&format!("exchanges/{}", vhost.name))
        .await;
    assert!(!exchanges.to_string().contains("x-delayed.into."));
}

#[tokio::test]
async fn blind_copies_follow_a_binding_and_end_at_a_dead_letter_routing_key() {
    let ShimRig { client, .. } = &ShimRig::new().await;
    let mut inbox = orders(client).await;
    let mut copies = inbox_behind(client, EXCHANGE, "copy").await;
    lead_into(client, "events", EXCHANGE).await;
    let dead_lettering = [
        ("x-message-ttl", 0.into()),
        ("x-dead-letter-exchange", text(EXCHANGE)),
        ("x-dead-letter-routing-key", text(KEY)),
    ];
    client.queue("source", table(dead_lettering)).await;
    let bound = order().through("events").header("BCC", keys(&["copy"]));
    let replaced = Message::to("source")
        .through("")
        .header("CC", keys(&["copy"]));
    for message in [bound.body("bound"), replaced.body("replaced")] {
        client.send(message.delay(100)).await;
        inbox.next().await.assert_not_early();
    }
    client
        .send(Message::to("copy").through(EXCHANGE).body("marker"))
        .await;
    let came = copies.before("marker").await;
    assert!(came.iter().all(|it| it.header("BCC").is_none()));
    assert_eq!(Vec::from_iter(came.iter().map(Arrival::text)), ["bound"]);
}
