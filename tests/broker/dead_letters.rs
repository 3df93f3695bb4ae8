//! These tests check that an undeliverable message becomes a dead letter, and harms no other
//! message.

use lapin::types::{AMQPValue, FieldArray, FieldTable};

use crate::support::*;

const ONE_ATTEMPT: &[&str] = &["--release-attempts", "1"];
const FAILURES: &str = "xdelay_release_failures_total";

fn reason(letter: &Arrival) -> &str {
    letter.header_text("x-delayed-reason")
}

fn always_full() -> FieldTable {
    let overflow = ("x-overflow", text("reject-publish"));
    table([("x-max-length", 0.into()), overflow])
}

#[tokio::test]
async fn a_bad_header_is_dead_lettered_at_once_with_its_name_and_value() {
    let mut rig = Rig::with(&["--max-delay", "30d"]).await;
    let mut dead = rig.client.dead_letters().await;
    let cases = [
        ("x-delay", text("abc"), "abc"),
        ("x-delay", text(""), "\"\""),
        ("x-delay", text("1,500"), "1,500"),
        ("x-delay", text("NaN"), "NaN"),
        ("x-delay", true.into(), "true"),
        ("x-delay", FieldArray::default().into(), "list"),
        ("x-delay", text("31d"), "31d"),
        ("x-delay", i64::MAX.into(), "9223372036854775807"),
        ("x-delay-until", text("2031-01-01T09:00:00"), "T09:00:00"),
        ("x-delay-until", AMQPValue::Timestamp(u64::MAX), "1844"),
        ("x-delay-max-lateness", text("soon"), "soon"),
        ("x-delay-exchange", 5.into(), "5"),
        ("x-delay-exchange", text(&"e".repeat(256)), "eee"),
        ("x-delay-routing-key", text(&"k".repeat(256)), "kkk"),
    ];
    for (name, value, shown) in &cases {
        let message = Message::to("q").header(name, value.clone()).body("whole");
        rig.client.send(message).await;
        let letter = dead.next().await;
        assert_eq!((reason(&letter), letter.text()), ("invalid", "whole"));
        assert_eq!(letter.header(name), Some(value));
        let error = letter.header_text("x-delayed-error");
        let told = [*name, *shown, "give"].map(|part| error.contains(part));
        assert_eq!(told, [true; 3], "{error}");
    }
    rig.assert_idle().await;
    let invalid = r#"xdelay_dead_lettered_total{reason="invalid"}"#;
    rig.sidecar.await_metric(invalid, cases.len()).await;
}

#[tokio::test]
async fn the_sidecars_own_names_are_invalid_as_targets() {
    let mut rig = Rig::new().await;
    let mut dead = rig.client.dead_letters().await;
    let copy = FieldArray::from(vec![text(INTAKE)]);
    for message in [
        Message::to(INTAKE),
        Message::to(INTAKE).through(""),
        Message::to(DEAD_LETTERS),
        Message::to("q").target(INTAKE),
        Message::to("q").header("CC", copy),
    ] {
        rig.client.send(message.clone()).await;
        assert_eq!(reason(&dead.next().await), "invalid", "{message:?}");
    }
    rig.assert_idle().await;
    rig.await_pending(0).await;
}

#[tokio::test]
async fn each_kind_of_failed_release_is_tried_again_then_dead_lettered_whole() {
    let vhost = Vhost::new().await;
    let user = vhost.user("").await;
    vhost.permit(&user, ".*", "^(?!secret)", ".*").await;
    vhost.permit_topics(&user, "amq.topic", "^open").await;
    let setup = Sidecar::at(&vhost.url_as(&user)).args(["--release-attempts", "2"]);
    let mut rig = Rig::start(&vhost, setup).await;
    let mut dead = rig.client.dead_letters().await;
    rig.fanout("secret").await;
    rig.client.bind("q", "amq.topic", "#").await;
    rig.client.queue("full", always_full()).await;
    let cases = [
        ("", "nowhere", "unroutable"),
        ("", "full", "nacked"),
        ("missing", "key", "no-exchange"),
        ("secret", "key", "refused"),
        ("amq.topic", "closed", "refused"),
    ];

    let sent = now_ms();
    let messages = cases.iter().zip(0..).map(|(&(exchange, key, _), n)| {
        let message = Message::to(key).target(exchange).header("own", 1).number(n);
        message.with(|properties| properties.with_expiration("1".into()))
    });
    rig.client.send_all(messages).await;
    let mut letters = dead.take(cases.len()).await;
    letters.sort_by_key(Arrival::number);
    for (letter, case) in letters.iter().zip(cases) {
        let exchange = letter.header_text("x-delayed-exchange");
        let key = letter.header_text("x-delayed-routing-key");
        assert_eq!((exchange, key, reason(letter)), case);
        assert!(!letter.header_text("x-delayed-error").is_empty());
        assert_eq!(letter.header("own"), Some(&1.into()));
        assert_eq!(letter.properties.expiration(), &None);
        assert!(letter.at_ms() >= sent + 1_000, "not tried again: {case:?}");
        let labels = format!(r#"{{exchange="{exchange}",reason="{}"}}"#, case.2);
        let sidecar = &rig.sidecar;
        sidecar
            .await_metric(&format!("xdelay_dead_lettered_total{labels}"), 1)
            .await;
        assert_eq!(sidecar.metric(&format!("{FAILURES}{labels}")).await, 2.0);
    }
    rig.assert_idle().await;
    rig.await_pending(0).await;
}

#[tokio::test]
async fn a_target_deleted_after_it_was_used_is_dead_lettered() {
    let mut rig = Rig::with(ONE_ATTEMPT).await;
    let mut dead = rig.client.dead_letters().await;
    rig.fanout("orders").await;
    let message = Message::to("").target("orders").delay(50);
    rig.client.send(message.clone()).await;
    rig.inbox.next().await;

    rig.client.delete_queue("q").await;
    rig.client.send(message.clone()).await;
    assert_eq!(reason(&dead.next().await), "unroutable");
    rig.client.delete_exchange("orders").await;
    rig.client.send_all(vec![message; 50]).await;
    for letter in dead.take(50).await {
        assert_eq!(reason(&letter), "no-exchange");
    }
}

#[tokio::test]
async fn a_target_that_comes_back_in_time_gets_its_message_with_the_first_due_time() {
    let mut rig = Rig::new().await;
    let message = Message::to("").target("deployed");
    rig.schedule([message]).await;
    let stored = now_ms() + 1;
    let failed = async || rig.sidecar.metric(FAILURES).await > 0.0;
    eventually("a failed release", failed).await;
    rig.fanout("deployed").await;
    let arrival = rig.inbox.next().await;
    assert!(arrival.due_ms() <= stored);
    assert_eq!(arrival.header("x-delayed-reason"), None);
    rig.await_pending(0).await;
    assert_eq!(rig.client.depth(DEAD_LETTERS).await, 0);
}

#[tokio::test]
async fn of_20000_mixed_publishes_exactly_the_unroutable_are_dead_lettered() {
    const COUNT: usize = 20_000;
    let mut rig = Rig::with(ONE_ATTEMPT).await;
    let mut dead = rig.client.dead_letters().await;
    let key = |n: usize| if n % 7 == 3 { "nowhere" } else { "q" };
    let (routable, unroutable): (Vec<_>, Vec<_>) = (0..COUNT).partition(|&n| key(n) == "q");
    let messages = (0..COUNT).map(|n| Message::to(key(n)).delay(100).number(n));
    rig.client.send_all(messages).await;

    assert!(rig.inbox.numbers(routable.len()).await == routable);
    let mut letters = dead.numbers(unroutable.len()).await;
    letters.sort_unstable();
    assert!(letters == unroutable);
    rig.await_pending(0).await;
    let metrics = rig.sidecar.metrics().await;
    let counted = metrics.sum("xdelay_dead_lettered_total");
    assert_eq!(counted, unroutable.len() as f64);
    rig.assert_idle().await;
}

#[tokio::test]
async fn broken_targets_neither_delay_nor_duplicate_the_others() {
    const ROUNDS: usize = 300;
    let vhost = Vhost::new().await;
    let user = vhost.user("").await;
    vhost.permit(&user, ".*", "^(?!secret)", ".*").await;
    vhost.permit_topics(&user, "amq.topic", "^open").await;
    let mut rig = Rig::start(&vhost, Sidecar::at(&vhost.url_as(&user))).await;
    rig.fanout("secret").await;
    rig.client.bind("q", "amq.topic", "#").await;
    let good = |n| Message::to("open").target("amq.topic").number(n);

    // The default ten attempts outlast the test, so no other message may wait for these messages to
    // be dead-lettered.
    let due = now_ms() + 1_000;
    let messages = (0..ROUNDS).flat_map(|n| {
        let broken = [
            Message::to("key").target("missing"),
            Message::to("key").target("secret"),
            Message::to("closed").target("amq.topic"),
            Message::to("nowhere"),
        ];
        broken.into_iter().chain([good(n)])
    });
    rig.schedule(messages.map(|message| message.until(due)))
        .await;
    assert_eq!(rig.inbox.numbers(ROUNDS).await, Vec::from_iter(0..ROUNDS));
    rig.await_pending(4 * ROUNDS).await;
    rig.client.send(good(ROUNDS)).await;
    assert_eq!(rig.inbox.next().await.number(), ROUNDS);
}

#[tokio::test]
async fn a_deleted_dead_letter_queue_is_declared_again() {
    let mut rig = Rig::new().await;
    rig.client.delete_queue(DEAD_LETTERS).await;
    let invalid = Message::to("q").header("x-delay", text("abc")).body("kept");
    rig.client.send(invalid).await;
    assert_eq!(rig.client.dead_letters().await.next().await.text(), "kept");
    rig.assert_idle().await;
}

#[tokio::test]
async fn headers_that_fill_a_frame_hold_up_nothing_and_are_not_lost() {
    let mut rig = Rig::with(ONE_ATTEMPT).await;
    // The headers fit the broker's frame of 131,072 bytes as published, and exceed it once release
    // adds its own.
    let padding = text(&"p".repeat(130_980));
    rig.schedule([Message::to("q").header("padding", padding)])
        .await;
    let failed = async || rig.sidecar.metric(FAILURES).await > 0.0;
    eventually("a failed release", failed).await;
    rig.assert_idle().await;
    rig.await_pending(1).await;
}
