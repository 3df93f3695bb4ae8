//! These tests check the headers that a released message has, and the queue that it reaches.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, DecimalValue, FieldArray, FieldTable};
use xdelay::amqp::{Properties, Property, Table, Value};

use crate::support::*;

const ADDED: [&str; 2] = ["x-delayed-due", "x-delayed-receipt"];

fn list(names: &[&str]) -> FieldArray {
    Vec::from_iter(names.iter().map(|name| text(name))).into()
}

#[tokio::test]
async fn body_properties_and_header_types_arrive_as_sent() {
    let mut rig = Rig::new().await;
    let decimal = DecimalValue { scale: 2, value: 5 };
    let own_headers = table([
        ("boolean", true.into()),
        ("i8", (-1i8).into()),
        ("u16", 60_000u16.into()),
        ("i32", (-7i32).into()),
        ("i64", 7i64.into()),
        ("float", 0.5f32.into()),
        ("double", 0.1f64.into()),
        ("decimal", decimal.into()),
        ("Text", text("žluťoučký")),
        ("bytes", AMQPValue::ByteArray([0, 255][..].into())),
        ("time", AMQPValue::Timestamp(1_700_000_000)),
        ("list", list(&["a", "b"]).into()),
        ("table", table([("x-delay", 5i32.into())]).into()),
        ("null", AMQPValue::Void),
    ]);
    let sent = BasicProperties::default()
        .with_content_type("application/x-test".into())
        .with_content_encoding("none".into())
        .with_headers(own_headers.clone())
        .with_delivery_mode(1)
        .with_priority(3)
        .with_correlation_id("correlation".into())
        .with_reply_to("replies".into())
        .with_expiration("600000".into())
        .with_message_id("message".into())
        .with_timestamp(1_000)
        .with_type("type".into())
        .with_user_id("guest".into())
        .with_app_id("app".into());
    let body: Vec<u8> = (0..1_000_000).map(|n| (n % 251) as u8).collect();
    let message = Message::to("q").with(|_| sent.clone()).body(body.clone());
    let message = message.delay(100);
    // The message is sent twice, to show that `message_id` never deduplicates.
    rig.client.send_all([message.clone(), message]).await;

    for arrival in rig.inbox.take(2).await {
        assert!(arrival.body == body);
        assert_eq!((&*arrival.exchange, &*arrival.routing_key), ("", "q"));
        let mut expected = own_headers.clone();
        expected.insert("x-delay".into(), AMQPValue::LongInt(-100));
        for name in ADDED {
            expected.insert(name.into(), text(arrival.header_text(name)));
        }
        assert_eq!(arrival.properties, sent.clone().with_headers(expected));
    }
}

#[tokio::test]
async fn binary_short_strings_and_deep_tables_arrive_unchanged() {
    let mut rig = Rig::new().await;
    rig.client.queue("raw", FieldTable::default()).await;
    let deep = (0..100).fold(Value::integer(1), |inner, _| Value::array(&[inner]));
    let mut sent = Properties::default();
    sent.set(Property::CorrelationId, b"\xff\xfe\x00\x80id");
    sent.set(Property::MessageId, b"\x00\xc3");
    sent.headers = Table(vec![(b"deep", deep), (b"name\xff", Value::text(b"\xff"))]);
    let mut delayed = sent.clone();
    delayed.headers.set("x-delay", Value::integer(100));

    let mut wire = FrameClient::connect(&rig.vhost).await;
    wire.consume("raw").await;
    wire.publish(INTAKE, "raw", &delayed, b"\x00\xff").await;
    let content = wire.next().await;
    assert_eq!(&*content.body, b"\x00\xff");
    let mut arrived = Properties::parse(&content.properties).unwrap();
    for name in ADDED.into_iter().chain(["x-delay"]) {
        arrived.headers.remove(name);
    }
    arrived.headers.0.sort_by_key(|(name, _)| *name);
    assert_eq!(arrived.encode(), sent.encode());
    rig.assert_idle().await;
}

#[tokio::test]
async fn headers_in_match_in_any_case_and_are_removed() {
    let mut rig = Rig::new().await;
    rig.client.bind("q", "amq.topic", "real.key").await;
    let message = Message::to("ignored")
        .header("X-Delay-Until", now_ms() + 100)
        .header("X-DELAY-EXCHANGE", text("amq.topic"))
        .header("x-delay-Routing-Key", text("real.key"))
        .header("x-delay-max-lateness", text("1h"))
        .header("x-delay-cancel", AMQPValue::Void)
        .header("x-delayed-due", text("forged"))
        .header("x-delayed-receipt", text("forged"))
        .header("x-delayed-user-id", text("forged"));
    rig.client.send(message).await;
    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.exchange, "amq.topic");
    assert_eq!(arrival.routing_key, "real.key");
    assert_eq!(arrival.header_names(), ADDED);
    assert_ne!(arrival.header_text("x-delayed-receipt"), "forged");
    arrival.assert_not_early();
}

#[tokio::test]
async fn a_message_may_go_straight_to_the_intake_queue() {
    let mut rig = Rig::new().await;
    let message = Message::to(INTAKE).through("").delay(100);
    let message = message.header("x-delay-routing-key", text("q"));
    rig.client.send(message).await;
    rig.inbox.next().await.assert_not_early();
}

#[tokio::test]
async fn routing_happens_when_due_with_the_alternate_exchange() {
    let mut rig = Rig::new().await;
    let client = &rig.client;
    rig.fanout("spare").await;
    let arguments = table([("alternate-exchange", text("spare"))]);
    client.exchange("orders", "direct", arguments).await;
    let mut bound = client.inbox("bound").await;

    let due = now_ms() + 1_000;
    let message = |key| Message::to(key).target("orders").until(due).body(key);
    rig.schedule([message("unbound")]).await;
    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.text(), "unbound");
    assert!(arrival.at_ms() >= due, "an early copy took the alternate");

    // The sidecar is down while the binding is made, so that no release can come before it.
    let due = now_ms() + 4_000;
    rig.schedule([message("late").until(due)]).await;
    assert!(rig.sidecar.terminate().await.success());
    let in_time = now_ms() < due;
    client.bind("bound", "orders", "late").await;
    rig.sidecar.restart().await;
    let inbox = if in_time { &mut bound } else { &mut rig.inbox };
    assert_eq!(inbox.next().await.text(), "late");
}

#[tokio::test]
async fn cc_is_routed_when_due() {
    let mut rig = Rig::new().await;
    let mut copies = rig.client.inbox("copies").await;
    let message = Message::to("q").delay(300).header("CC", list(&["copies"]));
    rig.client.send(message).await;
    rig.inbox.next().await.assert_not_early();
    copies.next().await.assert_not_early();
}

#[tokio::test]
async fn expiration_counts_from_release() {
    let mut rig = Rig::new().await;
    let message = Message::to("q").delay(1_500);
    let message = message.with(|properties| properties.with_expiration("1000".into()));
    rig.client.send(message).await;
    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.properties.expiration(), &Some("1000".into()));
    arrival.assert_not_early();
}

#[tokio::test]
async fn a_message_that_expires_in_the_intake_is_restored() {
    const EXPIRATIONS: [&str; 3] = ["0", "1", "200"];
    let mut rig = Rig::new().await;
    assert!(rig.sidecar.terminate().await.success());
    for expiration in EXPIRATIONS {
        let message = Message::to("q").delay(100).body(expiration);
        let message = message.with(|properties| properties.with_expiration(expiration.into()));
        rig.client.send(message).await;
    }
    let expired = async || rig.client.depth(INTAKE).await == 0;
    eventually("the messages to expire", expired).await;

    rig.sidecar.restart().await;
    for expiration in EXPIRATIONS {
        let arrival = rig.inbox.next().await;
        assert_eq!(arrival.text(), expiration);
        assert_eq!(arrival.routing_key, "q");
        assert_eq!(arrival.properties.expiration(), &Some(expiration.into()));
        assert_eq!(arrival.header_names(), ["x-delay", ADDED[0], ADDED[1]]);
        arrival.assert_not_early();
    }
}

#[tokio::test]
async fn a_message_dead_lettered_into_the_intake_keeps_its_own_history() {
    let mut rig = Rig::new().await;
    let arguments = table([
        ("x-message-ttl", 0.into()),
        ("x-dead-letter-exchange", text(INTAKE)),
        ("x-dead-letter-routing-key", text("q")),
    ]);
    rig.client.queue("first", arguments).await;
    let message = Message::to("first").through("").delay(200);
    rig.client.send(message).await;
    let arrival = rig.inbox.next().await;
    arrival.assert_not_early();
    assert_eq!(arrival.header_text("x-first-death-queue"), "first");
}

#[tokio::test]
async fn a_foreign_user_id_stays_only_for_an_impersonator() {
    for (tags, stays) in [("impersonator", true), ("", false)] {
        let vhost = Vhost::new().await;
        let user = vhost.user(tags).await;
        let mut rig = Rig::start(&vhost, Sidecar::at(&vhost.url_as(&user))).await;
        let message = Message::to("q").with(|properties| properties.with_user_id("guest".into()));
        rig.client.send(message).await;
        let arrival = rig.inbox.next().await;
        let (property, header) = (arrival.properties.user_id(), "x-delayed-user-id");
        assert_eq!(*property, stays.then(|| "guest".into()));
        assert_eq!(
            arrival.header(header),
            (!stays).then(|| text("guest")).as_ref()
        );
        rig.assert_idle().await;
    }
}
