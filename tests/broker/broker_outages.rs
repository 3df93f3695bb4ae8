//! In these tests the broker is down, is blocked, or loses what the sidecar declared.

use crate::support::*;

const CONNECTED: &str = "xdelay_broker_connected";

/// These steps share one test, since each boot of a broker takes seconds.
#[tokio::test]
async fn the_sidecar_outlasts_a_broker_that_starts_late_is_blocked_and_is_killed() {
    let mut broker = Broker::private().stopped();
    let setup = Sidecar::at(&broker.url()).args(["--release-attempts", "1"]);
    let mut sidecar = setup.spawn();
    let port = broker.port.to_string();
    sidecar.await_log(&port).await;
    sidecar.unready().await;
    assert_eq!(sidecar.get("/healthz").await.status, 200);
    broker.restart().await;
    sidecar.ready().await;

    let client = Client::connect(&broker.url()).await;
    // The queues are declared long before the kill, because RabbitMQ cannot recover a quorum queue
    // that it has only just made.
    let quorum = table([("x-queue-type", text("quorum"))]);
    client.queue("durable", quorum).await;
    let mut inbox = client.inbox("q").await;
    client.send(Message::to("q").delay(100)).await;
    inbox.next().await.assert_not_early();

    // An alarm blocks the test's publishes too, so these messages go into the intake before the
    // alarm.
    assert!(sidecar.terminate().await.success());
    let message = |n| Message::to("q").delay(100).number(n);
    client.send_all((0..100).map(message)).await;
    broker.set_alarm(true).await;
    sidecar.restart().await;
    sidecar.await_metric("xdelay_broker_blocked", 1).await;
    assert_eq!(sidecar.get("/readyz").await.status, 200);
    broker.set_alarm(false).await;
    assert_eq!(inbox.numbers(100).await, Vec::from_iter(0..100));
    sidecar.await_metric("xdelay_broker_blocked", 0).await;

    let message = |n| Message::to("durable").delay(1_000).number(n);
    client.send_all((0..100).map(message)).await;
    broker.kill();
    sidecar.unready().await;
    broker.restart().await;
    let client = Client::connect(&broker.url()).await;
    client
        .consume("durable")
        .await
        .each_at_least_once(100)
        .await;
    assert_eq!(sidecar.metric("xdelay_dead_lettered_total").await, 0.0);
}

#[tokio::test]
async fn the_sidecar_moves_between_the_nodes_it_is_given() {
    let vhost = Vhost::new().await;
    let nodes = [Proxy::to(vhost.port).await, Proxy::to(vhost.port).await];
    nodes[0].refuse();
    let setup = Sidecar::on(&vhost.via(free_port()))
        .args(["--amqp-url", &vhost.via(nodes[0].port).url()])
        .args(["--amqp-url", &vhost.via(nodes[1].port).url()]);
    let mut rig = Rig::start(&vhost, setup).await;
    for (from, to) in [(1, 0), (0, 1)] {
        nodes[to].restore();
        nodes[from].refuse();
        rig.client.send(Message::to("q").number(to)).await;
        // The last round's message may come again, if the cut took its confirm.
        rig.inbox.before(&to.to_string()).await;
    }
}

#[tokio::test]
async fn cut_connections_under_load_lose_nothing_and_use_up_no_attempt() {
    const ROUND: usize = 500;
    let vhost = Vhost::new().await;
    let proxy = Proxy::to(vhost.port).await;
    let setup = Sidecar::on(&vhost.via(proxy.port)).args(["--release-attempts", "1"]);
    let mut rig = Rig::start(&vhost, setup).await;
    for round in 0..5 {
        rig.sidecar.ready().await;
        let message = |n: usize| Message::to("q").delay(n as i64 % 200).number(n);
        let messages = (round * ROUND..).take(ROUND).map(message);
        rig.client.send_all(messages).await;
        proxy.cut();
    }
    rig.inbox.each_at_least_once(5 * ROUND).await;
    rig.await_pending(0).await;
    assert_eq!(rig.sidecar.metric("xdelay_dead_lettered_total").await, 0.0);
}

#[tokio::test]
async fn a_release_with_no_confirm_stays_stored_and_repeats_with_its_receipt() {
    let vhost = Vhost::new().await;
    let proxy = Proxy::to(vhost.port).await;
    let setup = Sidecar::on(&vhost.via(proxy.port)).args(["--release-rate", "5"]);
    let mut rig = Rig::start(&vhost, setup).await;
    let messages = (0..1_000).map(|n| Message::to("q").number(n));
    rig.schedule(messages).await;
    let mut receipts = vec![rig.inbox.next().await];
    proxy.hold_replies();
    let held_from = now_ms();
    while receipts.last().unwrap().at_ms() < held_from + 500 {
        receipts.push(rig.inbox.next().await);
    }
    rig.sidecar.kill();
    proxy.cut();

    rig.sidecar.restart().await;
    let unconfirmed = receipts.pop().unwrap();
    let again = loop {
        let arrival = rig.inbox.next().await;
        if arrival.number() == unconfirmed.number() {
            break arrival;
        }
    };
    assert_eq!(again.properties, unconfirmed.properties);
}

#[tokio::test]
async fn a_deleted_intake_queue_is_declared_again() {
    let mut rig = Rig::new().await;
    for _ in 0..2 {
        rig.client.delete_queue(INTAKE).await;
        let consumed = async || {
            let queue = rig.client.inspect(INTAKE).await;
            queue.is_some_and(|queue| queue.consumer_count() > 0)
        };
        eventually("a consumer on the intake", consumed).await;
        rig.assert_idle().await;
    }
}

#[tokio::test]
async fn a_deleted_intake_exchange_is_declared_again() {
    let mut rig = Rig::new().await;
    rig.client.delete_exchange(INTAKE).await;
    let bindings = format!("queues/{}/{INTAKE}/bindings", rig.vhost.name);
    let bound = async || {
        let bindings = rig.vhost.management.get(&bindings).await;
        let mut bindings = bindings.as_array().unwrap().iter();
        bindings.any(|binding| binding["source"] == INTAKE)
    };
    eventually("the intake's binding", bound).await;
    rig.assert_idle().await;
}

#[tokio::test]
async fn each_vhost_keeps_its_own_messages_and_fails_alone() {
    let (vhost, other) = (Vhost::new().await, Vhost::new().await);
    let setup = Sidecar::on(&vhost).args(["--vhost", &other.name]);
    let mut rig = Rig::start(&vhost, setup).await;
    let client = other.client().await;
    let mut inbox = client.inbox("q").await;
    client.send(Message::to("q").body("other")).await;
    assert_eq!(inbox.next().await.text(), "other");
    rig.assert_idle().await;

    other.delete().await;
    let connected = |vhost: &Vhost| format!(r#"{CONNECTED}{{vhost="{}"}}"#, vhost.name);
    rig.sidecar.await_metric(&connected(&other), 0).await;
    rig.assert_idle().await;
    assert!(rig.sidecar.terminate().await.success());
    rig.sidecar.respawn();
    rig.assert_idle().await;
    assert_eq!(rig.sidecar.metric(&connected(&vhost)).await, 1.0);

    other.declare().await;
    let client = other.client().await;
    let mut inbox = client.inbox("q").await;
    let consumed = async || {
        let queue = client.inspect(INTAKE).await;
        queue.is_some_and(|queue| queue.consumer_count() > 0)
    };
    eventually("a consumer on the intake", consumed).await;
    client.send(Message::to("q").body("back")).await;
    assert_eq!(inbox.next().await.text(), "back");
}

#[tokio::test]
async fn a_user_needs_rights_only_to_the_sidecars_names_and_its_targets() {
    let vhost = Vhost::new().await;
    let user = vhost.user("").await;
    let own = r"^x-delayed(\..*)?$";
    let write = format!("{own}|^orders$");
    vhost.permit(&user, own, &write, own).await;
    let mut rig = Rig::start(&vhost, Sidecar::at(&vhost.url_as(&user))).await;
    let mut dead = rig.client.dead_letters().await;
    rig.fanout("orders").await;
    let message = Message::to("").target("orders");
    rig.client.send(message.clone().delay(100)).await;
    rig.inbox.next().await.assert_not_early();
    rig.client.send(message.delay(i64::MAX)).await;
    assert_eq!(dead.next().await.header_text("x-delayed-reason"), "invalid");
}
