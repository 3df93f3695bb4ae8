//! These tests use the gateway in front of a broker with the shim.

use super::*;
use crate::gateway::{PLUGIN_TYPE, routing};

const PASSED: &str = "xdelay_gateway_passed_total";
const ACCEPTED: &str = "xdelay_accepted_total";
const BYPASSED: &str = "xdelay_bypassed_total";
const PENDING: &str = "xdelay_pending_messages";

async fn type_of(vhost: &Vhost, exchange: &str) -> serde_json::Value {
    let path = format!("exchanges/{}/{exchange}", vhost.name);
    vhost.management.get(&path).await["type"].take()
}

async fn assert_no_mark_or_front(vhost: &Vhost) {
    let path = format!("exchanges/{}?columns=name", vhost.name);
    let names = vhost.management.get(&path).await.to_string();
    assert!(!names.contains("x-delayed.mark."), "{names}");
    assert!(!names.contains("x-delayed.to."), "{names}");
}

/// Sends a delayed message and a marker that is due after it. Asserts that one copy arrives, which
/// xdelay has released once and not early.
async fn assert_delayed_once(client: &Client, inbox: &mut Inbox, message: Message) {
    let sent_ms = now_ms();
    client.send(message.clone().delay(300).body("once")).await;
    let arrival = inbox.next().await;
    assert_eq!(arrival.text(), "once");
    arrival.assert_not_before(sent_ms + 300);
    assert_eq!(arrival.header("x-delay"), Some(&(-300).into()));
    client.send(message.delay(350).body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());
}

/// Returns how many publishes the gateway has passed on, once those of `client` are counted.
async fn passed_by(client: Client, sidecar: &Sidecar) -> f64 {
    client.connection.close(200, "".into()).await.unwrap();
    sidecar.await_metric("xdelay_gateway_connections", 0).await;
    sidecar.metric(PASSED).await
}

fn with_id(id: &str) -> Message {
    order().delay(HOUR_MS).header("x-delay-id", text(id))
}

fn cancel(id: &str) -> Message {
    order().header("x-delay-cancel", text(id))
}

#[tokio::test]
async fn a_declare_makes_the_real_type_which_delays_on_both_ports() {
    let (rig, gateway) = ShimRig::with_gateway(&[]).await;
    let client = gateway.client().await;
    let mut inbox = orders(&client).await;
    assert_eq!(type_of(&rig.vhost, EXCHANGE).await, PLUGIN_TYPE);
    rig.client.delayed_exchange(EXCHANGE, "direct").await;
    for publisher in [&client, &rig.client] {
        assert_delayed_once(publisher, &mut inbox, order()).await;
    }
    client.send(order().delay(HOUR_MS)).await;
    await_messages_delayed(&rig.vhost, EXCHANGE, 1).await;
    assert_no_mark_or_front(&rig.vhost).await;
    assert_eq!(passed_by(client, &rig.sidecar).await, 0.0);
}

#[tokio::test]
async fn an_exchange_from_the_brokers_port_or_definitions_is_held_from_its_first_publish() {
    let (rig, gateway) = ShimRig::with_gateway(&[]).await;
    let client = gateway.client().await;
    rig.client.delayed_exchange("declared", "topic").await;
    let definitions = json!({"exchanges": [{
        "name": "defined", "type": PLUGIN_TYPE, "durable": true, "auto_delete": false,
        "arguments": {"x-delayed-type": "topic"},
    }]});
    let path = format!("definitions/{}", rig.vhost.name);
    rig.vhost.management.post(&path, definitions).await;
    for exchange in ["declared", "defined"] {
        let mut inbox = inbox_behind(&rig.client, exchange, "#").await;
        assert_delayed_once(&client, &mut inbox, order().through(exchange)).await;
    }
    assert_no_mark_or_front(&rig.vhost).await;
    assert_eq!(passed_by(client, &rig.sidecar).await, 0.0);
}

#[tokio::test]
async fn what_the_gateway_passes_on_is_delayed_once_with_no_front_and_no_log_line() {
    let (rig, gateway) = ShimRig::with_gateway(&[]).await;
    let client = gateway.client().await;
    let mut inbox = orders(&client).await;
    lead_into(&client, "events", EXCHANGE).await;
    let alternate = table([("alternate-exchange", text(EXCHANGE))]);
    client.exchange("unbound", "direct", alternate).await;
    let dead_lettering = [
        ("x-message-ttl", 0.into()),
        ("x-dead-letter-exchange", text(EXCHANGE)),
        ("x-dead-letter-routing-key", text(KEY)),
    ];
    client.queue("source", table(dead_lettering)).await;
    for message in [
        order().through("events"),
        order().through("unbound"),
        Message::to("source").through(""),
    ] {
        assert_delayed_once(&client, &mut inbox, message).await;
    }
    assert_eq!(rig.sidecar.metric(ACCEPTED).await, 6.0);
    assert_eq!(rig.sidecar.metric(BYPASSED).await, 0.0);
    assert_no_mark_or_front(&rig.vhost).await;
    assert_eq!(passed_by(client, &rig.sidecar).await, 6.0);

    let logs = rig.sidecar.logs();
    // The limit on open files, and the vhosts of other tests, get warnings of their own.
    let is_unrelated = |it: &&str| it.contains("open files") || it.contains("wait on the broker");
    for line in logs.lines().filter(|it| !is_unrelated(it)) {
        assert!(!line.contains("WARN") && !line.contains("ERROR"), "{line}");
    }
    let broker_log = Broker::shared_with_shim().await.process().log();
    let vhost = format!("in vhost '{}'", rig.vhost.name);
    for line in broker_log.lines().filter(|it| it.contains(&vhost)) {
        let is_refusal = line.contains("caused a channel exception");
        assert!(!(is_refusal && line.contains("exchange.")), "{line}");
    }
}

#[tokio::test]
async fn a_transaction_covers_held_and_passed_publishes() {
    let (rig, gateway) = ShimRig::with_gateway(&[]).await;
    let mut client = gateway.client().await;
    let mut inbox = orders(&client).await;
    lead_into(&client, "events", EXCHANGE).await;
    client.channel = client.connection.create_channel().await.unwrap();
    client.channel.tx_select().await.unwrap();
    for (outcome, delay_ms) in [("rolled back", 1), ("committed", 300)] {
        for exchange in [EXCHANGE, "events"] {
            let message = order().through(exchange).delay(delay_ms);
            let body = format!("{outcome} through {exchange}");
            client.publish(message.body(body)).await.unwrap();
        }
        match outcome {
            "committed" => client.channel.tx_commit().await.unwrap(),
            _ => client.channel.tx_rollback().await.unwrap(),
        }
    }
    let came = inbox.take(2).await;
    came.iter().for_each(Arrival::assert_not_early);
    let mut bodies = Vec::from_iter(came.iter().map(Arrival::text));
    bodies.sort();
    let expected = ["committed through events", "committed through orders"];
    assert_eq!(bodies, expected);
    rig.client.send(order().delay(350).body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());
    assert_eq!(rig.sidecar.metric(ACCEPTED).await, 3.0);
}

#[tokio::test]
async fn a_cancel_or_a_replacement_reaches_a_message_that_came_by_the_other_port() {
    let (rig, gateway) = ShimRig::with_gateway(&[]).await;
    let (direct, gated) = (&rig.client, &gateway.client().await);
    let mut inbox = orders(direct).await;
    for (first, second) in [(gated, direct), (direct, gated)] {
        for round in 0..20 {
            let id = format!("id-{round}");
            first.send(with_id(&id)).await;
            second.send(cancel(&id)).await;
        }
        first.send(cancel("later")).await;
        second.send(with_id("later").delay(200).body("later")).await;
        assert_eq!(inbox.next().await.text(), "later");
        first.send(with_id("replaced")).await;
        let replacement = with_id("replaced").delay(200).body("replacement");
        second.send(replacement).await;
        assert_eq!(inbox.next().await.text(), "replacement");
        // The shim's queue keeps its order, so all the requests have acted before this one.
        direct.send(order().delay(1).body("marker")).await;
        assert!(inbox.before("marker").await.is_empty());
        let pending = rig.sidecar.pending("").await;
        assert!(pending.iter().all(|it| it["id"].is_null()), "{pending:?}");
    }
}

#[tokio::test]
async fn a_cancel_at_the_gateway_stays_behind_what_the_shim_took_in_an_outage() {
    let (mut rig, gateway) = ShimRig::with_gateway(&[]).await;
    let mut inbox = orders(&rig.client).await;
    rig.sidecar.kill();
    rig.client
        .send_all(vec![order().delay(HOUR_MS); 3000])
        .await;
    rig.client.send(with_id("last")).await;
    rig.sidecar.respawn();
    let listens = async || tokio::net::TcpStream::connect(("127.0.0.1", gateway.port)).await;
    eventually("the gateway", async || listens().await.is_ok()).await;
    gateway.client().await.send(cancel("last")).await;
    rig.client.send(order().delay(1).body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());
    assert_eq!(rig.sidecar.pending("id=last").await.len(), 0);
}

#[tokio::test]
async fn an_exchange_is_delayed_exactly_while_it_has_the_type() {
    let (rig, gateway) = ShimRig::with_gateway(&[]).await;
    let client = gateway.client().await;
    let mut inbox = client.inbox("q").await;
    let recreate = async |by: &Client, kind: &str| {
        by.delete_exchange(EXCHANGE).await;
        by.exchange(EXCHANGE, kind, routing("direct")).await;
        by.bind("q", EXCHANGE, KEY).await;
    };
    for by in [&client, &rig.client] {
        recreate(by, PLUGIN_TYPE).await;
        assert_delayed_once(&client, &mut inbox, order()).await;
        recreate(by, "direct").await;
        // The gateway takes a moment to hear of a change on the broker's port.
        eventually("a publish to pass", async || {
            client.send(order().delay(HOUR_MS)).await;
            client.send(order().body("marker")).await;
            inbox.before("marker").await.len() == 1
        })
        .await;
        if std::ptr::eq(by, &client) {
            rig.sidecar.await_metric(PENDING, 0).await;
        }
    }
    recreate(&rig.client, PLUGIN_TYPE).await;
    assert_delayed_once(&client, &mut inbox, order()).await;

    client.send(order().delay(1500).body("kept")).await;
    recreate(&client, PLUGIN_TYPE).await;
    inbox.next().await.assert_not_early();
    assert_no_mark_or_front(&rig.vhost).await;
}

#[tokio::test]
async fn a_pattern_takes_either_declare_of_the_shims_exchange() {
    let (rig, gateway) = ShimRig::with_gateway(&["--delayed-exchange", EXCHANGE]).await;
    let client = gateway.client().await;
    let mut inbox = orders(&client).await;
    client.exchange(EXCHANGE, "direct", table([])).await;
    assert_eq!(type_of(&rig.vhost, EXCHANGE).await, PLUGIN_TYPE);
    lead_into(&client, "events", EXCHANGE).await;
    for exchange in [EXCHANGE, "events"] {
        assert_delayed_once(&client, &mut inbox, order().through(exchange)).await;
    }
    assert_no_mark_or_front(&rig.vhost).await;
}

#[tokio::test]
async fn a_marked_exchange_works_on_under_the_shim_and_gets_the_type_when_declared_anew() {
    let broker = Broker::private().shim().start().await;
    let switch_shim = async |verb| {
        let mut command = tokio::process::Command::from(broker.command("rabbitmq-plugins"));
        output_of(command.args([verb, "xdelay_shim"])).await;
    };
    switch_shim("disable").await;
    let port = free_port();
    let listen = format!("--gateway-listen=127.0.0.1:{port}");
    let rig = ShimRig::on(&broker, |setup| setup.args([listen])).await;
    let client = rig.vhost.via(port).client().await;
    let mut inbox = orders(&client).await;
    lead_into(&client, "events", EXCHANGE).await;

    switch_shim("enable").await;
    rig.sidecar.await_log("the broker has the shim").await;
    client.delayed_exchange(EXCHANGE, "direct").await;
    lead_into(&client, "events", EXCHANGE).await;
    assert_eq!(type_of(&rig.vhost, EXCHANGE).await, "direct");
    for exchange in [EXCHANGE, "events"] {
        assert_delayed_once(&client, &mut inbox, order().through(exchange)).await;
    }
    assert_delayed_once(&rig.client, &mut inbox, order()).await;
    assert_eq!(rig.sidecar.metric(BYPASSED).await, 2.0);

    client.delete_exchange(EXCHANGE).await;
    let mut inbox = orders(&client).await;
    lead_into(&client, "events", EXCHANGE).await;
    assert_eq!(type_of(&rig.vhost, EXCHANGE).await, PLUGIN_TYPE);
    for publisher in [&client, &rig.client] {
        for exchange in [EXCHANGE, "events"] {
            assert_delayed_once(publisher, &mut inbox, order().through(exchange)).await;
        }
    }
    assert_eq!(rig.sidecar.metric(BYPASSED).await, 2.0);
    assert_no_mark_or_front(&rig.vhost).await;
}
