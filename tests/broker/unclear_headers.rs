//! These tests cover headers that would send a message out early if they were ignored or guessed
//! at.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lapin::types::AMQPValue;
use serde_json::json;
use xdelay::amqp::{Properties, Value};

use crate::gateway::{Gated, later};
use crate::support::*;

const DELIVERY_TIME: &str = "x-opt-delivery-time";

/// Each case is a header, its value, and a part of the expected error.
fn unclear() -> [(&'static str, AMQPValue, &'static str); 6] {
    [
        ("x-delay-untill", now_ms().into(), "one is x-delay-until"),
        ("X-Delay-Cron", text("@daily"), "is unknown"),
        ("x-delay-until", 3600.into(), "from 2001 on"),
        ("x-delay", text("1M"), "months"),
        (DELIVERY_TIME, (now_ms() / 1000).into(), "in milliseconds"),
        (DELIVERY_TIME, i64::MAX.into(), "longest delay"),
    ]
}

/// Returns a message for `q` by the intake, one by a front, and one that bypasses the gateway and
/// is intercepted.
fn bypasses_of_the_gateway() -> [Message; 3] {
    let front = Message::to("q").through("x-delayed.to.later");
    [Message::to("q"), front, later()]
}

#[tokio::test]
async fn an_unclear_header_is_invalid_on_every_way_in() {
    let gated = Gated::with(&["--front", "later"]).await;
    let mut inbox = gated.client.consume("q").await;
    let mut dead = gated.direct.dead_letters().await;
    for (name, value, told) in unclear() {
        for message in bypasses_of_the_gateway() {
            gated.direct.send(message.header(name, value.clone())).await;
            let letter = tokio::select! {
                letter = dead.next() => letter,
                early = inbox.next() => panic!("it was delivered: {early:?}"),
            };
            assert_eq!(letter.header_text("x-delayed-reason"), "invalid");
            let error = letter.header_text("x-delayed-error");
            assert!(error.contains(told), "{error}");
            assert_eq!(letter.header(DELIVERY_TIME), None);
        }
        let mut bare = gated.bare().await;
        let close = bare.refusal_of(later().header(name, value)).await;
        assert!(close.code == 406 && close.text.contains(told), "{close:?}");
    }
    let url = gated.vhost.url();
    for [flag, value] in [["--delay", "1M"], ["--until", "3600"]] {
        let args = ["publish", "--amqp-url", &url, "--queue", "q", flag, value];
        let refusal = gated.sidecar.refusal(&args).await;
        assert!(refusal.contains("invalid value"), "{refusal}");
    }
}

#[tokio::test]
async fn a_delivery_time_delays_on_every_way_in_and_reaches_no_target() {
    let gated = Gated::with(&["--front", "later"]).await;
    let mut inbox = gated.client.consume("q").await;
    let due = now_ms() + 1_500;
    let messages = bypasses_of_the_gateway().map(|it| it.header(DELIVERY_TIME, due));
    gated.direct.send_all(messages).await;
    gated.client.send(later().header(DELIVERY_TIME, due)).await;
    for arrival in inbox.take(4).await {
        assert!(arrival.at_ms() >= due, "{arrival:?}");
    }
    for time in [now_ms() + 100, 0] {
        let message = || later().header(DELIVERY_TIME, time);
        gated.client.send(message()).await;
        gated.direct.send(message().through(INTAKE)).await;
        for arrival in inbox.take(2).await {
            assert_eq!(arrival.header(DELIVERY_TIME), None);
        }
    }
}

#[tokio::test]
async fn a_replayed_dead_letter_keeps_its_delivery_time() {
    let mut rig = Rig::with(&["--max-delay", "1d"]).await;
    let far = Message::to("q").header(DELIVERY_TIME, now_ms() + 48 * HOUR_MS);
    // An older version ignored the header, and left it on the letter.
    let older = far
        .clone()
        .through(DEAD_LETTERS)
        .header("x-delayed-reason", text("unroutable"))
        .header("x-delayed-exchange", text(""))
        .header("x-delayed-routing-key", text("q"));
    rig.client.send_all([far, older]).await;
    rig.assert_idle().await;
    let both = async || rig.client.depth(DEAD_LETTERS).await == 2;
    eventually("two dead letters", both).await;
    rig.await_pending(0).await;

    assert!(rig.sidecar.terminate().await.success());
    rig.sidecar
        .setup
        .args
        .retain(|arg| arg != "--max-delay" && arg != "1d");
    rig.sidecar.restart().await;
    rig.sidecar.ask(&["dead", "replay", "--all"]).await;
    assert_eq!(rig.sidecar.pending("due_after=47h").await.len(), 2);
}

#[tokio::test]
async fn a_message_that_an_older_version_stored_with_such_headers_is_released() {
    let mut rig = Rig::new().await;
    let mut properties = Properties::default();
    properties.headers.set("x-delay", Value::text(b"1M"));
    properties.headers.set("x-delay-note", Value::text(b"own"));
    properties.headers.set(DELIVERY_TIME, Value::integer(5));
    let export = |due: &str| {
        let message = json!({
            "vhost": rig.vhost.name, "exchange": "", "routing_key": "q", "due": due,
            "properties": BASE64_STANDARD.encode(properties.encode()), "body": "",
        });
        format!(
            "{}\n{}",
            json!({"xdelay_export": 1}),
            json!({"message": message})
        )
    };
    let import = ["import", "--no-pause"];
    let ran = rig.sidecar.attempt(&import, export("3600")).await;
    assert!(ran.stderr.contains("due is not a time"), "{ran:?}");
    let ran = rig
        .sidecar
        .attempt(&import, export("2020-01-01T00:00:00Z"))
        .await;
    assert!(ran.succeeded, "{ran:?}");

    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.header_text("x-delay"), "-60000");
    assert_eq!(arrival.header_text("x-delay-note"), "own");
    assert_eq!(arrival.header(DELIVERY_TIME), None);
}
