//! These tests cover `x-delayed-default` on a broker without the shim.

use crate::gateway::bare_client::declare;
use crate::gateway::{Gated, PLUGIN_TYPE, assert_delayed, routing};
use crate::support::*;

#[tokio::test]
async fn the_gateway_and_a_front_delay_what_names_no_time_also_with_a_new_store() {
    let mut gated = Gated::with(&["--front", "slow"]).await;
    let with_default = |default| {
        let mut arguments = routing("fanout");
        arguments.insert("x-delayed-default".into(), text(default));
        arguments
    };
    let bad = declare("slow", PLUGIN_TYPE, with_default("soon"), |_| {});
    let refusal = gated.bare().await.call(bad).await.unwrap_err();
    assert!(refusal.text.contains("x-delayed-default"), "{refusal:?}");
    gated
        .client
        .exchange("slow", PLUGIN_TYPE, with_default("400ms"))
        .await;
    gated.client.bind("q", "slow", "").await;
    let mut inbox = gated.direct.consume("q").await;
    let message = || Message::to("").through("slow");

    gated.client.send(message().delay(0)).await;
    assert_eq!(inbox.next().await.header("x-delayed-receipt"), None);
    let sent_ms = now_ms();
    gated
        .direct
        .send(message().through("x-delayed.to.slow"))
        .await;
    gated.client.send(message().header("x-delay-id", 1)).await;
    for arrival in inbox.take(2).await {
        assert_delayed(&arrival, sent_ms, 400);
    }

    let path = format!("queues/{}/x-delayed.settings/get", gated.vhost.name);
    let peek = serde_json::json!({"count": 9, "ackmode": "ack_requeue_true", "encoding": "auto"});
    let is_copied = async || {
        let found = gated.vhost.management.post(&path, peek.clone()).await;
        found.body.contains(r#"\"slow\":400"#)
    };
    eventually("the broker's copy of the settings", is_copied).await;
    gated
        .sidecar
        .await_metric("xdelay_pending_messages", 0)
        .await;
    gated.sidecar.kill();
    std::fs::remove_dir_all(&gated.sidecar.setup.data_dir).unwrap();
    gated.restart().await;
    let sent_ms = now_ms();
    gated.client.send(message()).await;
    assert_delayed(&inbox.next().await, sent_ms, 400);
}
