//! The sidecar does all of its work with the permissions that docs/operations.md gives it.

use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::gateway::{PLUGIN_TYPE, assert_delayed, routing};
use crate::support::*;

const PAGE: &str = include_str!("../../docs/operations.md");

/// Returns the patterns for configure, write and read from docs/operations.md: first for any
/// target, then for an allow-list.
fn documented() -> [[&'static str; 3]; 2] {
    let lines = PAGE.lines();
    let commands =
        lines.filter_map(|it| it.strip_prefix("rabbitmqctl set_permissions -p / xdelay"));
    let patterns = commands.map(|it| Vec::from_iter(it.split('\'').skip(1).step_by(2)));
    let all = Vec::from_iter(patterns.map(|it| it.try_into().unwrap()));
    all.try_into().unwrap()
}

fn documented_tag() -> &'static str {
    let tag = |line: &'static str| line.strip_prefix("rabbitmqctl set_user_tags xdelay ");
    PAGE.lines().find_map(tag).unwrap()
}

#[test]
fn compose_gives_the_documented_permissions() {
    let definitions = include_str!("../../deploy/compose/definitions.json");
    let definitions: Value = serde_json::from_str(definitions).unwrap();
    let [configure, write, read] = documented()[0];
    assert_eq!(
        definitions["permissions"][1],
        json!({ "vhost": "/", "user": "xdelay", "configure": configure, "write": write, "read": read })
    );
    assert_eq!(definitions["users"][1]["tags"], json!([documented_tag()]));
}

#[tokio::test]
async fn every_way_in_works_with_the_documented_permissions() {
    let mut rig = travel_every_way_in(documented()[0]).await;
    rig.fanout("payroll").await;
    rig.client.send(Message::to("q").target("payroll")).await;
    assert_eq!(rig.inbox.next().await.exchange, "payroll");
}

#[tokio::test]
async fn the_documented_allow_list_keeps_other_exchanges_out_of_reach() {
    let mut rig = travel_every_way_in(documented()[1]).await;
    rig.fanout("payroll").await;
    rig.client.send(Message::to("q").target("payroll")).await;
    let dead = rig.client.dead_letters().await.next().await;
    assert_eq!(dead.header_text("x-delayed-reason"), "refused");
    rig.assert_idle().await;
}

async fn travel_every_way_in([configure, write, read]: [&str; 3]) -> Rig {
    let vhost = Vhost::new().await;
    let user = vhost.user(documented_tag()).await;
    vhost.permit(&user, configure, write, read).await;
    let gateway = vhost.via(free_port());
    let setup = Sidecar::at(&vhost.url_as(&user))
        .args(["--gateway-listen", &format!("127.0.0.1:{}", gateway.port)])
        .args(["--retry-backoff", "1ms"])
        .args(["--release-attempts", "1"]);
    let mut rig = Rig::start(&vhost, setup).await;
    let client = gateway.client().await;
    client
        .exchange("orders", PLUGIN_TYPE, routing("direct"))
        .await;
    client.bind("q", "orders", "q").await;
    // This makes the gateway declare a front.
    let (options, arguments) = Default::default();
    let (source, key) = ("amq.fanout".into(), "".into());
    let binding = client
        .channel
        .exchange_bind("orders".into(), source, key, options, arguments);
    binding.await.unwrap();
    for exchange in ["orders", "amq.fanout"] {
        let sent = now_ms();
        client
            .send(Message::to("q").through(exchange).delay(50))
            .await;
        assert_delayed(&rig.inbox.next().await, sent, 50);
    }

    let signed = Message::to("q").with(|it| it.with_user_id("guest".into()));
    rig.client.send(signed.clone().delay(1)).await;
    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.properties.user_id(), signed.properties.user_id());
    for message in [
        Message::to("q").target("orders"),
        Message::to("q").through("x-delayed.to.orders"),
    ] {
        rig.client.send(message.delay(1)).await;
        assert_eq!(rig.inbox.next().await.exchange, "orders");
    }

    let later = Message::to("q").header("x-delay-id", text("7"));
    let cancel = Message::to("q").header("x-delay-cancel", text("7"));
    let cancel = cancel.with(|it| it.with_reply_to("q".into()));
    rig.client.send_all([later.delay(HOUR_MS), cancel]).await;
    rig.inbox.next().await;
    rig.sidecar.await_metric("xdelay_cancelled_total", 1).await;

    let queue = "invoices";
    let retried = table([("x-dead-letter-exchange", text("x-delayed.retry"))]);
    client.queue(queue, retried).await;
    client.bind(queue, "orders", queue).await;
    let round_the_gateway = Message::to(queue).through("orders").delay(50);
    rig.client.send(round_the_gateway).await;
    let (options, arguments) = Default::default();
    let consuming = client
        .channel
        .basic_consume(queue.into(), "".into(), options, arguments);
    let mut deliveries = consuming.await.unwrap();
    for _ in ["caught and held", "retried"] {
        let delivery = within("a delivery", deliveries.next()).await;
        let delivery = delivery.unwrap().unwrap();
        delivery.reject(Default::default()).await.unwrap();
    }
    let dead = async || {
        let options = lapin::options::BasicGetOptions { no_ack: true };
        let got = client.channel.basic_get(DEAD_LETTERS.into(), options).await;
        got.unwrap().is_some()
    };
    eventually("a dead letter", dead).await;
    let exhausted = r#"xdelay_dead_lettered_total{reason="retries-exhausted"}"#;
    rig.sidecar.await_metric(exhausted, 1).await;
    assert_eq!(rig.sidecar.metric("xdelay_bypassed_total").await, 1.0);
    rig
}
