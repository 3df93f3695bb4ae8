//! These tests give several `--amqp-url`. A proxy in front of the shared broker stands for a node
//! that takes more connections.

use super::*;

async fn gated(vhost: &Vhost, ports: &[u16]) -> Gated {
    let urls = Vec::from_iter(ports.iter().map(|&port| vhost.via(port).url()));
    Gated::start(vhost, Sidecar::at(&urls.join(","))).await
}

async fn connect(gated: &Gated, count: usize) -> Vec<Bare> {
    let mut clients = Vec::new();
    for _ in 0..count {
        clients.push(gated.bare().await);
    }
    clients
}

#[tokio::test]
async fn clients_spread_over_the_nodes() {
    let vhost = Vhost::new().await;
    let (one, other) = (Proxy::to(vhost.port).await, Proxy::to(vhost.port).await);
    let gated = gated(&vhost, &[one.port, other.port]).await;
    let mut clients = connect(&gated, 10).await;
    other.cut();
    let mut survivors = 0;
    for client in &mut clients {
        client.send(methods::prefetch(1));
        survivors += usize::from(client.any_frame().await.is_some());
    }
    assert!((1..10).contains(&survivors), "{survivors}");
}

#[tokio::test]
async fn nodes_that_leave_a_socket_unanswered_or_hang_up_are_skipped() {
    let vhost = Vhost::new().await;
    let mut nodes = Vec::new();
    for _ in 0..5 {
        nodes.push(Proxy::to(vhost.port).await);
    }
    let gated = gated(&vhost, &Vec::from_iter(nodes.iter().map(|it| it.port))).await;
    // Waiting for each of these nodes in turn would outlast the handshake's timeout.
    nodes[..3].iter().for_each(Proxy::black_hole);
    nodes[3].refuse();
    for mut client in connect(&gated, 5).await {
        client.call(methods::prefetch(1)).await.unwrap();
    }
}

#[tokio::test]
async fn a_node_at_its_connection_max_is_skipped() {
    let full = Broker::private().config("connection_max = 1").start().await;
    let _occupant = Client::connect(&full.url()).await;
    let vhost = Vhost::new().await;
    let roomy = Proxy::to(vhost.port).await;
    let gated = gated(&vhost, &[full.port, full.port, roomy.port]).await;
    let mut inbox = gated.direct.consume("q").await;
    for mut client in connect(&gated, 3).await {
        let sent = now_ms();
        client.publish(later().delay(50));
        client.flush().await;
        assert_delayed(&inbox.next().await, sent, 50);
    }

    // Older brokers leave the socket unanswered, and so have no error to pass on.
    if Broker::shared().await.version().await >= (3, 12) {
        roomy.refuse();
        let mut client = Bare::dial(gated.gateway.port).await;
        let refusal = client
            .open(&gated.gateway, &User::guest(), bare_client::TUNING)
            .await;
        let close = refusal.unwrap_err();
        assert!(close.text.contains("node connection limit"), "{close}");
    }
}

#[tokio::test]
async fn an_exchange_that_has_not_reached_the_sidecars_node_yet_takes_publishes() {
    // Two separate brokers stand for two nodes, of which the first never catches up.
    let (lagging, other) = (Vhost::new().await, unusual_broker_settings::broker().await);
    let ahead = Vhost {
        port: other.port,
        management: other.management,
        name: lagging.name.clone(),
    };
    ahead.declare().await;
    let gated = gated(&lagging, &[lagging.port, ahead.port]).await;
    let client = gated.gateway.client().await;
    client.exchange("new", PLUGIN_TYPE, routing("fanout")).await;
    assert!(client.inspect("q").await.is_none(), "on the first node");
    client.send(later().through("new").delay(HOUR_MS)).await;
    gated.assert_pending(1).await;
}
