//! `x-death` goes on counting across releases, and a dead-letter cycle ends.

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Consumer};

use crate::gateway::Gated;
use crate::support::*;

const FRONT: &str = "x-delayed.to.later";

/// Starts a sidecar with a front, whose exchange `later` leads to `work` by the key `work`.
async fn with_work_queue(arguments: FieldTable) -> Gated {
    let gated = Gated::with(&["--front", "later", "--retry-backoff", "1ms,1ms,1ms"]).await;
    gated.direct.queue("work", arguments).await;
    gated.direct.bind("work", "later", "work").await;
    gated
}

fn dead_lettering(exchange: &str, key: &str, ttl_ms: Option<i32>) -> FieldTable {
    let arguments = [
        ("x-dead-letter-exchange", text(exchange)),
        ("x-dead-letter-routing-key", text(key)),
    ];
    let ttl = ttl_ms.map(|ttl_ms| ("x-message-ttl", ttl_ms.into()));
    table(arguments.into_iter().chain(ttl))
}

async fn consume(client: &Client) -> Consumer {
    let (options, arguments) = Default::default();
    let consuming = client
        .channel
        .basic_consume("work".into(), "".into(), options, arguments);
    consuming.await.unwrap()
}

async fn next(consumer: &mut Consumer) -> Delivery {
    let delivery = within("a delivery", consumer.next()).await;
    delivery.unwrap().unwrap()
}

/// Returns the queue and the count of each entry of `x-death`, sorted.
fn counts(properties: &BasicProperties) -> String {
    let headers = properties.headers().clone().unwrap_or_default();
    let Some(AMQPValue::FieldArray(deaths)) = headers.inner().get("x-death") else {
        return String::new();
    };
    let describe = |death: &AMQPValue| {
        let fields = death.as_field_table().unwrap().inner();
        let queue = fields["queue"].as_long_string().unwrap();
        format!("{queue} {}", fields["count"].as_long_long_int().unwrap())
    };
    let mut counts = Vec::from_iter(deaths.as_slice().iter().map(describe));
    counts.sort();
    counts.join(", ")
}

/// Sends a delayed message to `work`, rejects it three times, and gives the counts at each
/// delivery.
async fn counts_while_rejecting(gated: &Gated, client: &Client) -> Vec<String> {
    let mut consumer = consume(client).await;
    gated
        .direct
        .send(Message::to("work").through("").delay(20))
        .await;
    let mut seen = Vec::new();
    for _ in 0..4 {
        let delivery = next(&mut consumer).await;
        seen.push(counts(&delivery.properties));
        delivery.reject(Default::default()).await.unwrap();
    }
    seen
}

const COUNTED: [&str; 4] = ["", "work 1", "work 2", "work 3"];

#[tokio::test]
async fn rejects_count_up_through_a_front_the_intake_and_retries() {
    for exchange in [FRONT, INTAKE, "x-delayed.retry"] {
        let gated = with_work_queue(dead_lettering(exchange, "work", None)).await;
        let seen = counts_while_rejecting(&gated, &gated.direct).await;
        assert_eq!(seen, COUNTED, "{exchange}");
    }
}

#[tokio::test]
async fn rejects_count_up_after_an_interception() {
    let gated = with_work_queue(dead_lettering("later", "work", None)).await;
    assert_eq!(counts_while_rejecting(&gated, &gated.client).await, COUNTED);
}

#[tokio::test]
async fn a_loop_with_a_reject_and_an_expiry_in_it_goes_on_and_counts_both() {
    let gated = with_work_queue(dead_lettering("", "wait", None)).await;
    let waiting = dead_lettering(FRONT, "work", Some(1));
    gated.direct.queue("wait", waiting).await;
    let seen = counts_while_rejecting(&gated, &gated.client).await;
    assert_eq!(
        seen,
        ["", "wait 1, work 1", "wait 2, work 2", "wait 3, work 3"]
    );
}

#[tokio::test]
async fn an_expiry_cycle_ends_in_the_dead_letters() {
    let gated = with_work_queue(dead_lettering(FRONT, "work", Some(1))).await;
    gated.direct.bind("q", "later", "work").await;
    let mut copies = gated.direct.consume("q").await;
    let mut dead = gated.direct.dead_letters().await;
    let message = Message::to("work").through("later").body("round");
    gated.direct.send(message.delay(20)).await;
    // One copy comes from the publish, and one from the delay that the first expiry asks for.
    copies.take(2).await;
    let letter = tokio::select! {
        letter = dead.next() => letter,
        copy = copies.next() => panic!("it went round again: {copy:?}"),
    };
    assert_eq!(letter.header_text("x-delayed-reason"), "expired");
    assert_eq!(counts(&letter.properties), "work 2");
    gated
        .direct
        .send(Message::to("q").through(FRONT).body("marker"))
        .await;
    assert!(copies.before("marker").await.is_empty());
}

#[tokio::test]
async fn a_consumer_that_copies_headers_into_a_waiting_queue_is_no_cycle() {
    let gated = with_work_queue(table([])).await;
    let waiting = dead_lettering(FRONT, "work", Some(1));
    gated.direct.queue("wait", waiting).await;
    gated.direct.bind("wait", "later", "wait").await;
    let starts_anew = Broker::shared().await.version().await >= (4, 0);
    let mut consumer = consume(&gated.direct).await;
    let mut message = Message::to("wait").through("later");
    for round in 1..=4 {
        gated.direct.send(message.clone()).await;
        message.properties = next(&mut consumer).await.properties;
        let count = if starts_anew { 1 } else { round };
        assert_eq!(counts(&message.properties), format!("wait {count}"));
    }
}
