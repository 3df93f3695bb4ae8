//! These tests cover schedules, default delays and quotas on an exchange of the shim.

use futures_util::StreamExt;
use lapin::options::BasicRejectOptions;
use tokio::io::AsyncWriteExt;

use super::*;
use crate::gateway::assert_delayed;
use crate::gateway::bare_client::{Bare, declare};

pub fn with_default(default: AMQPValue) -> lapin::types::FieldTable {
    table([
        ("x-delayed-type", text("fanout")),
        ("x-delayed-default", default),
    ])
}

#[tokio::test]
async fn a_schedule_runs_and_is_cancelled_through_the_shim() {
    let ShimRig {
        client, sidecar, ..
    } = &ShimRig::new().await;
    let mut inbox = orders(client).await;
    let schedule = order().header("x-delay-repeat", text("* * * * * *"));
    client.send(schedule.header("x-delay-id", 1)).await;
    let runs = inbox.take(2).await;
    assert!(
        runs.iter()
            .map(|it| it.header_text("x-delayed-run"))
            .eq(["1", "2"])
    );
    client.send(order().header("x-delay-cancel", 1)).await;
    sidecar.await_metric("xdelay_pending_messages", 0).await;
}

#[tokio::test]
async fn a_default_delays_what_names_no_time_once_on_each_way_in() {
    let (rig, gateway) = ShimRig::with_gateway(&[]).await;
    let (client, gateway) = (&rig.client, gateway.client().await);
    client
        .exchange(EXCHANGE, "x-delayed-message", with_default(400.into()))
        .await;
    let mut inbox = inbox_behind(client, EXCHANGE, "").await;
    lead_into(client, "entrance", EXCHANGE).await;
    for (client, message) in [
        (client, order()),
        (client, order().header("x-delay-id", 1)),
        (client, order().through("entrance")),
        (&gateway, order()),
        (&gateway, order().header("x-delay-group", 1)),
    ] {
        let sent_ms = now_ms();
        client.send(message).await;
        assert_delayed(&inbox.next().await, sent_ms, 400);
    }
    for message in [order().until(0), Message::to("").target(EXCHANGE)] {
        client.send(message).await;
        assert_eq!(inbox.next().await.header("x-delay"), None);
    }
    client.send(order().delay(0)).await;
    assert_eq!(inbox.next().await.header("x-delay"), Some(&0i64.into()));

    client.delete_exchange(EXCHANGE).await;
    let is_swept = async || {
        !queue_names(&rig.vhost)
            .await
            .iter()
            .any(|it| it.contains("default"))
    };
    eventually("the queues of the default to go", is_swept).await;
}

#[tokio::test]
async fn a_message_that_is_rejected_again_and_again_gets_the_default_each_time() {
    let ShimRig { client, .. } = &ShimRig::new().await;
    client
        .exchange(EXCHANGE, "x-delayed-message", with_default(text("0.3s")))
        .await;
    client
        .queue("work", table([("x-dead-letter-exchange", text(EXCHANGE))]))
        .await;
    client.bind("work", EXCHANGE, "").await;
    client.send(Message::to("work").through("")).await;
    let (options, arguments) = Default::default();
    let consumer = client
        .channel
        .basic_consume("work".into(), "".into(), options, arguments);
    let (mut deliveries, mut earliest_ms) = (consumer.await.unwrap(), 0);
    for _ in 0..4 {
        let delivery = within("a delivery", deliveries.next())
            .await
            .unwrap()
            .unwrap();
        assert!(now_ms() >= earliest_ms);
        earliest_ms = now_ms() + 300;
        delivery
            .reject(BasicRejectOptions { requeue: false })
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn defaults_add_up_along_bindings_and_a_cycle_of_them_ends() {
    let ShimRig { client, vhost, .. } = &ShimRig::new().await;
    for name in [EXCHANGE, "second"] {
        client
            .exchange(name, "x-delayed-message", with_default(300.into()))
            .await;
    }
    for (from, to) in [(EXCHANGE, "second"), ("second", EXCHANGE)] {
        let path = format!("bindings/{}/e/{from}/e/{to}", vhost.name);
        vhost.management.post(&path, json!({})).await;
    }
    let (mut inbox, sent_ms) = (inbox_behind(client, "second", "").await, now_ms());
    client.send(order()).await;
    inbox.next().await.assert_not_before(sent_ms + 600);
    let letter = client.dead_letters().await.next().await;
    assert_eq!(letter.header_text("x-delayed-reason"), "invalid");
}

#[tokio::test]
async fn an_mqtt_3_message_gets_the_default() {
    let port = free_port();
    let listen = format!("mqtt.listeners.tcp.1 = 127.0.0.1:{port}");
    let broker = Broker::private()
        .shim()
        .plugin("rabbitmq_mqtt")
        .config(&listen)
        .start()
        .await;
    let ShimRig { vhost, client, .. } = &ShimRig::on(&broker, |setup| setup).await;
    client
        .exchange(EXCHANGE, "x-delayed-message", with_default(400.into()))
        .await;
    let mut inbox = inbox_behind(client, EXCHANGE, "").await;
    let path = format!("bindings/{}/e/amq.topic/e/{EXCHANGE}", vhost.name);
    vhost
        .management
        .post(&path, json!({"routing_key": "#"}))
        .await;

    let string = |text: &str| [&[0, text.len() as u8], text.as_bytes()].concat();
    let packet = |kind: u8, rest: Vec<u8>| [vec![kind, rest.len() as u8], rest].concat();
    let login = ["sensor", &format!("{}:guest", vhost.name), "guest"]
        .map(string)
        .concat();
    let connect = packet(0x10, [string("MQTT"), vec![4, 0xc2, 0, 0], login].concat());
    let publish = packet(0x30, [string("heat"), b"21".to_vec()].concat());
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", port))
        .await
        .unwrap();
    let sent_ms = now_ms();
    socket
        .write_all(&[connect, publish].concat())
        .await
        .unwrap();
    assert_delayed(&inbox.next().await, sent_ms, 400);
}

#[tokio::test]
async fn the_shim_takes_a_default_only_if_the_sidecar_can_read_it() {
    let vhost = Broker::shared_with_shim().await.vhost().await;
    for (given, is_valid) in [
        ("5000", true),
        (" 1H 30m ", true),
        ("2 days", true),
        ("1.5s", true),
        ("PT1H5S", true),
        ("250 MS", true),
        ("1M", false),
        ("30m 1h", false),
        ("1,500", false),
        ("-5", false),
        ("", false),
        ("soon", false),
    ] {
        let name = format!("exchange {given}");
        let declare = declare(
            &name,
            "x-delayed-message",
            with_default(text(given)),
            |_| {},
        );
        let answer = Bare::connect(&vhost).await.call(declare).await;
        assert_eq!(answer.is_ok(), is_valid, "{given:?}: {answer:?}");
        assert!(!is_valid || xdelay::message::time::parse_duration(given).is_some());
    }
}

#[tokio::test]
async fn a_full_quota_refuses_the_publishers_of_its_exchange_and_takes_their_cancels() {
    let ShimRig {
        vhost,
        client,
        sidecar,
        ..
    } = &ShimRig::new().await;
    let mut inbox = orders(client).await;
    client.delayed_exchange("other", "direct").await;
    sidecar
        .set_policy("small", json!({"exchange": EXCHANGE, "max_bytes": 1}))
        .await;
    let is_refused = async || {
        let client = vhost.client().await;
        let confirm = client
            .publish(order().delay(HOUR_MS).header("x-delay-id", 1))
            .await;
        confirm
            .unwrap()
            .await
            .is_err_and(|it| it.to_string().contains("quota"))
    };
    eventually("a refusal", is_refused).await;
    client.send(order().through("other").delay(HOUR_MS)).await;
    client.send(order().body("undelayed")).await;
    assert_eq!(inbox.next().await.text(), "undelayed");
    client.send(order().header("X-Delay-Cancel", 1)).await;
    eventually("the refusals to end", async || !is_refused().await).await;
    assert_eq!(client.depth(DEAD_LETTERS).await, 0);
}
