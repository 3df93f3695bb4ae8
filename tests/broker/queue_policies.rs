//! A user's policy for all queues also covers the sidecar's own.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::options::BasicRejectOptions;
use lapin::types::FieldTable;
use serde_json::json;

use crate::support::*;

const EXPIRED: &str = "x-delayed.expired";
const OWN: &str = "^x-delayed";
const CANARY_LOST: &str = "xdelay_canary_lost_timestamp_seconds";

/// xdelay 0.2 declared its queues with these arguments.
pub fn outdated(name: &str) -> FieldTable {
    let mut arguments = vec![
        ("x-queue-type", text("quorum")),
        ("x-delivery-limit", i32::MAX.into()),
    ];
    if ![DEAD_LETTERS, EXPIRED].contains(&name) {
        arguments.extend([
            ("x-dead-letter-exchange", text(EXPIRED)),
            ("x-dead-letter-strategy", text("at-least-once")),
            ("x-overflow", text("reject-publish")),
        ]);
    }
    table(arguments)
}

fn invalid() -> Message {
    Message::to("q").header("x-delay", text("soon"))
}

async fn await_depth(client: &Client, queue: &str, depth: u32) {
    eventually(queue, async || client.depth(queue).await == depth).await;
}

/// Sets a policy, and waits until the queue has it.
async fn set_policy(vhost: &Vhost, queue: &str, definition: serde_json::Value) {
    vhost.policy(OWN, definition.clone()).await;
    let path = format!("queues/{}/{queue}", vhost.name);
    eventually("the policy to apply", async || {
        vhost.management.get(&path).await["effective_policy_definition"] == definition
    })
    .await;
}

#[tokio::test]
async fn messages_outlast_an_outage_of_many_times_the_ttl() {
    let vhost = Vhost::new().await;
    let client = vhost.client().await;
    for name in [INTAKE, EXPIRED, DEAD_LETTERS] {
        client.queue(name, outdated(name)).await;
    }
    let policy = |ttl: u32| {
        json!({
            "message-ttl": ttl, "dead-letter-exchange": "", "dead-letter-routing-key": "wrong",
            "dead-letter-strategy": "at-most-once",
        })
    };
    let path = format!("policies/{}/ttl", vhost.name);
    let set = async |ttl| {
        let policy = json!({"pattern": OWN, "apply-to": "queues", "definition": policy(ttl)});
        vhost.management.put(&path, policy).await;
    };
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost).args(["--front", "orders"])).await;
    rig.fanout("orders").await;
    let mut wrong = client.inbox("wrong").await;
    set(500).await;
    rig.client.send(invalid().body("dead")).await;
    let counted = "xdelay_dead_lettered_total";
    rig.sidecar.await_metric(counted, 1).await;
    rig.sidecar.kill();

    // This is more messages than the broker dead-letters at once.
    let messages = (0..80).map(|n| match n % 2 {
        0 => Message::to("q").delay(200).number(n),
        _ => Message::to("q")
            .delay(200)
            .number(n)
            .through("x-delayed.to.orders"),
    });
    client.send_all(messages).await;
    sleep_until_ms(now_ms() + 2_500).await;
    for queue in [INTAKE, EXPIRED, DEAD_LETTERS] {
        await_depth(&client, queue, 0).await;
    }

    rig.sidecar.restart().await;
    // A change of policy makes the broker try again at once, and not after three minutes.
    set(3_600_000).await;
    if Broker::shared().await.version().await < (3, 13) {
        // A publisher could forge the `x-death` of these messages on such a broker, so they are
        // kept as dead letters.
        return await_depth(&client, DEAD_LETTERS, 81).await;
    }
    let mut missing = BTreeSet::from_iter(0..80);
    while !missing.is_empty() {
        let arrival = rig.inbox.next().await;
        arrival.assert_not_early();
        assert_eq!(arrival.routing_key, "q");
        assert_eq!(arrival.exchange, ["", "orders"][arrival.number() % 2]);
        assert_eq!(arrival.header("x-death"), None);
        missing.remove(&arrival.number());
    }
    let letter = client.consume(DEAD_LETTERS).await.next().await;
    assert_eq!(letter.text(), "dead");
    assert_eq!(letter.header_text("x-delayed-routing-key"), "q");
    wrong.assert_silent(Duration::from_millis(100)).await;
}

#[tokio::test]
async fn a_dead_letter_outlasts_the_ttl_unchanged_and_a_rejected_one_goes() {
    let rig = Rig::new().await;
    let mut copies = rig.client.inbox("copies").await;
    rig.client.bind("copies", DEAD_LETTERS, "").await;
    set_policy(&rig.vhost, DEAD_LETTERS, json!({"message-ttl": 300})).await;
    let message = invalid().with(|it| it.with_expiration("60000".into()));
    rig.client.send(message).await;
    let first = copies.next().await;
    sleep_until_ms(now_ms() + 1_500).await;

    let (options, arguments) = Default::default();
    let letters =
        rig.client
            .channel
            .basic_consume(DEAD_LETTERS.into(), "".into(), options, arguments);
    let mut letters = letters.await.unwrap();
    let letter = within("the dead letter", letters.next()).await;
    let letter = letter.unwrap().unwrap();
    assert_eq!(letter.properties, first.properties);
    assert_eq!(letter.routing_key.as_str(), "q");
    assert_eq!(rig.sidecar.metric("xdelay_dead_lettered_total").await, 1.0);

    let rejected = letter.reject(BasicRejectOptions { requeue: false });
    rejected.await.unwrap();
    let again = tokio::time::timeout(Duration::from_secs(1), letters.next());
    assert!(again.await.is_err());
    copies.assert_silent(Duration::from_millis(1)).await;
}

#[tokio::test]
async fn an_outdated_queue_with_messages_is_kept_and_used() {
    let vhost = Vhost::new().await;
    let client = vhost.client().await;
    client.queue(DEAD_LETTERS, outdated(DEAD_LETTERS)).await;
    let old = Message::to(DEAD_LETTERS).through("").body("old");
    client.send(old).await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost)).await;
    client.send(invalid().body("new")).await;
    await_depth(&client, DEAD_LETTERS, 2).await;
    let mut letters = client.consume(DEAD_LETTERS).await;
    assert_eq!(letters.before("new").await[0].text(), "old");
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_policy_for_delayed_retries_hides_no_dead_letter() {
    let rig = Rig::new().await;
    // Older brokers know no such policy, and must show the same without it.
    if Broker::shared().await.version().await >= (4, 3) {
        let hour = json!({"delayed-retry-type": "all", "delayed-retry-min": HOUR_MS});
        set_policy(&rig.vhost, DEAD_LETTERS, hour).await;
    }
    rig.client.send(invalid()).await;
    await_depth(&rig.client, DEAD_LETTERS, 1).await;
    for _ in 0..2 {
        let listing = rig.sidecar.api("GET", "dead", None).await.json();
        assert_eq!(listing["messages"].as_array().unwrap().len(), 1);
    }
}

#[tokio::test]
async fn the_canary_shows_each_policy_that_removes_messages() {
    let examine = async |definition| {
        let rig = Rig::new().await;
        let planted = async || {
            let canary = rig.client.inspect("x-delayed.canary").await;
            canary.is_some_and(|it| it.message_count() == 2)
        };
        eventually("the canary", planted).await;
        assert_eq!(rig.sidecar.metric(CANARY_LOST).await, 0.0);
        rig.vhost.policy("canary", definition).await;
        let lost = async || rig.sidecar.metric(CANARY_LOST).await > 0.0;
        eventually("the loss to show", lost).await;
    };
    tokio::join!(
        examine(json!({"overflow": "drop-head"})),
        examine(json!({"expires": 1_000})),
    );
}
