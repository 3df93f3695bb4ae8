//! These tests check that a message rejected to `x-delayed.retry` returns to its queue later.

use futures_util::StreamExt;
use lapin::Consumer;
use lapin::options::BasicRejectOptions;
use serde_json::json;

use super::retrying;
use crate::support::*;

/// This consumer rejects every message.
struct Rejecter(Consumer);

impl Rejecter {
    async fn of(client: &Client, queue: &str) -> Self {
        let (options, arguments) = Default::default();
        let consumer = client
            .channel
            .basic_consume(queue.into(), "".into(), options, arguments);
        Self(consumer.await.unwrap())
    }

    async fn next(&mut self) -> Arrival {
        let delivery = within("a delivery", self.0.next()).await.unwrap().unwrap();
        let arrival = Arrival::of(&delivery);
        let rejected = delivery.reject(BasicRejectOptions { requeue: false });
        rejected.await.unwrap();
        arrival
    }

    /// Rejects a message until its retries are used up, and checks each retry.
    async fn exhaust(&mut self, pauses_ms: &[i64]) {
        let mut last = self.next().await;
        assert_eq!(last.header("x-delayed-attempt"), None);
        for (index, pause_ms) in pauses_ms.iter().enumerate() {
            let again = self.next().await;
            assert!(again.at_ms() - last.at_ms() >= *pause_ms, "{again:?}");
            assert_eq!(
                again.header_text("x-delayed-attempt"),
                (index + 1).to_string()
            );
            assert_eq!(again.header_text("x-delayed-exchange"), "events");
            assert_eq!(
                (&again.routing_key, &again.body),
                (&last.routing_key, &last.body)
            );
            assert_eq!(again.properties.expiration(), last.properties.expiration());
            last = again;
        }
    }
}

fn event() -> Message {
    let message = Message::to("order.paid").through("events").body("event");
    message.with(|it| it.with_expiration("3600000".into()))
}

#[tokio::test]
async fn a_rejected_message_returns_to_its_queue_alone_and_ends_in_the_dead_letters() {
    let mut rig = Rig::with(&["--retry-backoff", "100ms, 300ms"]).await;
    rig.fanout("events").await;
    let mut dead = rig.client.dead_letters().await;
    let by_policy = json!({ "dead-letter-exchange": "x-delayed.retry" });
    rig.vhost.policy("^by-policy$", by_policy).await;
    let mut quorum = retrying();
    quorum.insert("x-queue-type".into(), text("quorum"));
    let queues = [
        ("classic", retrying()),
        ("quorum", quorum),
        ("by-policy", table([])),
    ];
    for (queue, arguments) in queues {
        rig.client.queue(queue, arguments).await;
        rig.client.bind(queue, "events", "").await;
    }
    rig.client.send(event()).await;
    assert_eq!(rig.inbox.next().await.text(), "event");

    for queue in ["classic", "quorum", "by-policy"] {
        let mut rejecter = Rejecter::of(&rig.client, queue).await;
        rejecter.exhaust(&[100, 300]).await;
        let letter = dead.next().await;
        let told = ["reason", "queue", "exchange", "routing-key"]
            .map(|name| letter.header_text(&format!("x-delayed-{name}")));
        assert_eq!(told, ["retries-exhausted", queue, "events", "order.paid"]);
        assert_eq!(
            (letter.text(), letter.properties.expiration()),
            ("event", &None)
        );
    }
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_replayed_message_goes_to_the_queue_that_rejected_it_and_starts_its_retries_anew() {
    let mut rig = Rig::with(&["--retry-backoff", "50ms"]).await;
    rig.fanout("events").await;
    rig.client.queue("work", retrying()).await;
    rig.client.bind("work", "events", "").await;
    let mut rejecter = Rejecter::of(&rig.client, "work").await;
    rig.client.send(event()).await;
    rig.inbox.next().await;
    rejecter.exhaust(&[50]).await;
    rig.await_dead_letters(1).await;

    let replay = ["dead", "replay", "--reason", "Retries_Exhausted"];
    assert_eq!(rig.sidecar.ask_json(&replay).await["replayed"], 1);
    rejecter.exhaust(&[50]).await;
    rig.await_dead_letters(1).await;
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_retry_outlasts_a_crash_and_an_exclusive_queue_gets_its_own() {
    let mut rig = Rig::with(&["--retry-backoff", "1h"]).await;
    let options = lapin::options::QueueDeclareOptions {
        exclusive: true,
        ..Default::default()
    };
    let declare = rig
        .client
        .channel
        .queue_declare("own".into(), options, retrying());
    declare.await.unwrap();
    let mut rejecter = Rejecter::of(&rig.client, "own").await;
    rig.client
        .send(Message::to("own").through("").body("mine"))
        .await;
    rejecter.next().await;
    rig.await_pending(1).await;
    rig.sidecar.restart().await;

    assert_eq!(rig.sidecar.pending("").await[0]["queue"], "own");
    rig.sidecar.ask(&["release", "--all"]).await;
    let again = rejecter.next().await;
    assert_eq!(
        (again.text(), again.header_text("x-delayed-attempt")),
        ("mine", "1")
    );
}

#[tokio::test]
async fn what_expired_or_overflowed_is_not_retried() {
    let rig = Rig::new().await;
    let mut dead = rig.client.dead_letters().await;
    for (reason, limit) in [("expired", "x-message-ttl"), ("maxlen", "x-max-length")] {
        let mut arguments = retrying();
        arguments.insert(limit.into(), 0.into());
        rig.client.queue(reason, arguments).await;
        rig.client.send(Message::to(reason).through("")).await;
        let letter = dead.next().await;
        assert_eq!(letter.header_text("x-delayed-reason"), reason);
        assert_eq!(letter.header_text("x-delayed-queue"), reason);
    }
}

#[tokio::test]
async fn a_retry_for_a_queue_that_is_gone_ends_in_the_dead_letters() {
    let rig = Rig::with(&["--retry-backoff", "1h", "--release-attempts", "1"]).await;
    let mut dead = rig.client.dead_letters().await;
    rig.client.queue("work", retrying()).await;
    let mut rejecter = Rejecter::of(&rig.client, "work").await;
    rig.client
        .send(Message::to("work").through("").body("orphan"))
        .await;
    rejecter.next().await;
    rig.await_pending(1).await;
    rig.client.delete_queue("work").await;
    rig.sidecar.ask(&["release", "--all"]).await;
    let letter = dead.next().await;
    assert_eq!(
        (letter.text(), letter.header_text("x-delayed-queue")),
        ("orphan", "work")
    );
}
