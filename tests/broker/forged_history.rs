//! xdelay acts on `x-death` only where the broker wrote it.

use lapin::types::AMQPValue;
use serde_json::json;

use crate::support::*;

const RETRY: &str = "x-delayed.retry";
const EXPIRED: &str = "x-delayed.expired";

fn list(items: impl IntoIterator<Item = AMQPValue>) -> AMQPValue {
    AMQPValue::FieldArray(Vec::from_iter(items).into())
}

fn death(queue: &str, reason: &str, exchange: &str) -> AMQPValue {
    AMQPValue::FieldTable(table([
        ("queue", text(queue)),
        ("reason", text(reason)),
        ("exchange", text(exchange)),
        ("routing-keys", list([text("q")])),
        ("count", 1i64.into()),
        ("time", AMQPValue::Timestamp(1_700_000_000)),
    ]))
}

/// Returns a message whose forged `x-death` would take it from the sidecar's queue `own` to `q`.
fn forged(own: &str, key: &str) -> Message {
    let (queue, reason) = match own {
        RETRY => ("q", "rejected"),
        _ => (INTAKE, "expired"),
    };
    Message::to(key)
        .header("x-death", list([death(queue, reason, own)]))
        .header("x-last-death-queue", text(queue))
        .header("x-last-death-exchange", text(own))
        .header("x-delay-routing-key", text("q"))
}

async fn bind_exchange(client: &Client, source: &str, destination: &str) {
    let (options, arguments) = Default::default();
    let (to, from) = (destination.into(), source.into());
    let binding = client
        .channel
        .exchange_bind(to, from, "".into(), options, arguments);
    binding.await.unwrap();
}

#[tokio::test]
async fn a_made_up_history_is_invalid_however_it_comes() {
    let mut rig = Rig::with(&["--retry-backoff", "1ms"]).await;
    let mut dead = rig.client.dead_letters().await;
    for own in [RETRY, EXPIRED] {
        let client = &rig.client;
        let [bound, alternate, brief] =
            ["bound", "alternate", "brief"].map(|it| [it, own].concat());
        client.exchange(&bound, "fanout", table([])).await;
        bind_exchange(client, &bound, own).await;
        let arguments = table([("alternate-exchange", text(own))]);
        client.exchange(&alternate, "fanout", arguments).await;
        let arguments = table([
            ("x-message-ttl", 0.into()),
            ("x-dead-letter-exchange", text(own)),
        ]);
        client.queue(&brief, arguments).await;

        for message in [
            forged(own, "q").through(&bound),
            forged(own, "q").through(&alternate),
            forged(own, own).through(""),
            forged(own, "none")
                .through("")
                .header("CC", list([text(own)])),
        ] {
            client.send(message).await;
            tokio::select! {
                letter = dead.next() => {
                    assert_eq!(letter.header_text("x-delayed-reason"), "invalid");
                    // A replay refuses the sidecar's own names.
                    assert_eq!(letter.header_text("x-delayed-exchange"), own);
                }
                arrival = rig.inbox.next() => panic!("it was delivered: {arrival:?}"),
            }
        }
        // Only the broker's own entry counts, which is for the queue that the message was in.
        client.send(forged(own, &brief).through("")).await;
        let letter = dead.next().await;
        match own {
            RETRY => assert_eq!(letter.header_text("x-delayed-queue"), brief),
            _ => assert_eq!(letter.header_text("x-delayed-reason"), "invalid"),
        }
    }
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_made_up_history_stays_invalid_when_the_message_expires_on_the_way() {
    let mut rig = Rig::with(&["--retry-backoff", "1ms"]).await;
    rig.client.exchange("mine", "fanout", table([])).await;
    bind_exchange(&rig.client, "mine", RETRY).await;
    assert!(rig.sidecar.terminate().await.success());
    let deaths = [death(RETRY, "expired", RETRY), death("q", "rejected", "")];
    let message = forged(RETRY, "q").through("mine");
    let message = message.header("x-death", list(deaths));
    rig.client
        .send(message.with(|it| it.with_expiration("1".into())))
        .await;
    eventually("it to expire", async || {
        rig.client.depth(EXPIRED).await == 1
    })
    .await;
    rig.sidecar.restart().await;
    let letter = rig.client.dead_letters().await.next().await;
    assert_eq!(letter.header_text("x-delayed-reason"), "invalid");
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_message_that_expires_in_the_intake_keeps_its_key_under_a_policy_that_sets_another() {
    let vhost = Vhost::new().await;
    let definition = json!({ "dead-letter-routing-key": "wrong" });
    vhost.policy(".*", definition).await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost).args(["--front", "orders"])).await;
    rig.fanout("orders").await;
    let mut wrong = rig.client.inbox("wrong").await;
    assert!(rig.sidecar.terminate().await.success());
    let message = Message::to("q").with(|it| it.with_expiration("500".into()));
    let messages = [message.clone(), message.through("x-delayed.to.orders")];
    rig.client.send_all(messages).await;
    eventually("them to expire", async || {
        rig.client.depth(EXPIRED).await == 2
    })
    .await;
    rig.sidecar.restart().await;
    for _ in 0..2 {
        tokio::select! {
            arrival = rig.inbox.next() => assert_eq!(arrival.routing_key, "q"),
            arrival = wrong.next() => panic!("it reached the wrong queue: {arrival:?}"),
        }
    }
}
