//! In these tests the cluster node that the sidecar is connected to is killed.

use lapin::types::FieldTable;

use crate::queue_policies::outdated;
use crate::support::*;

/// From RabbitMQ 4.3, this setting makes the test hang if the sidecar waits for the broker's own
/// timeout.
const LONG_TIMEOUT: &str = "-rabbit consumer_disconnected_timeout 3600000";

fn lock_of_last_release() -> FieldTable {
    table([
        ("x-queue-type", text("quorum")),
        ("x-single-active-consumer", true.into()),
    ])
}

/// Starts a sidecar on the vhost's node, which hands it two messages that never reach it. The
/// clients use `other_port`, and so does the sidecar once the proxy refuses it.
async fn reader_with_unacked_messages(vhost: &Vhost, other_port: u16) -> (Rig, Proxy) {
    let proxy = Proxy::to(vhost.port).await;
    let other = vhost.via(other_port);
    let setup = Sidecar::on(&vhost.via(proxy.port)).args(["--amqp-url", &other.url()]);
    let mut rig = Rig::start(&other, setup).await;
    rig.assert_idle().await;
    proxy.hold_replies();
    let reminder = Message::to("q").delay(HOUR_MS).header("x-delay-id", 7);
    rig.client
        .send_all([reminder, Message::to("q").body("held")])
        .await;
    let is_delivered = async || rig.client.depth(INTAKE).await == 0;
    eventually("the broker to deliver both", is_delivered).await;
    (rig, proxy)
}

/// Cancels the message that the lost node held, and gives what else arrives meanwhile.
async fn cancel_reminder(rig: &mut Rig) -> Vec<Arrival> {
    rig.sidecar.await_log("cannot read the intake").await;
    rig.sidecar.ready().await;
    let cancel = Message::to("q").header("x-delay-cancel", 7);
    rig.client
        .send_all([cancel, Message::to("q").body("after")])
        .await;
    rig.inbox.before("after").await
}

async fn await_held(rig: &mut Rig, arrived: &[Arrival]) {
    if !arrived.iter().any(|it| it.text() == "held") {
        rig.inbox.before("held").await;
    }
    // The reminder came back ahead of that message, and has not outlived its cancel.
    rig.await_pending(0).await;
}

/// These steps share one test, since each boot of a broker takes seconds.
#[tokio::test]
async fn the_intake_moves_to_another_node_while_its_own_stays_down() {
    let node = || Broker::private().env("SERVER_ADDITIONAL_ERL_ARGS", LONG_TIMEOUT);
    let mut first = node().start().await;
    let (new_vhost, old_vhost) = (first.vhost().await, first.vhost().await);
    let second = node().joining(&first).start().await;
    let third = node().joining(&first).start().await;
    let client = old_vhost.client().await;
    client.queue(INTAKE, outdated(INTAKE)).await;
    client
        .queue("x-delayed.owner.alive", lock_of_last_release())
        .await;
    let ((mut new, new_proxy), (mut old, old_proxy)) = tokio::join!(
        reader_with_unacked_messages(&new_vhost, second.port),
        reader_with_unacked_messages(&old_vhost, second.port),
    );

    first.kill();
    new_proxy.refuse();
    old_proxy.refuse();
    let (at_new, at_old) = tokio::join!(cancel_reminder(&mut new), cancel_reminder(&mut old));
    await_held(&mut new, &at_new).await;
    for vhost in [&new_vhost, &old_vhost] {
        let rival = Sidecar::on(&vhost.via(third.port)).spawn();
        rival.await_log("another store").await;
        assert!(!rival.logs().contains("reading the intake"));
    }

    // From RabbitMQ 4.3, an intake queue that 0.2.0 declared keeps the two messages until its
    // timeout, or until the node returns.
    first.restart().await;
    await_held(&mut old, &at_old).await;
    if second.version().await >= (4, 3) {
        let letter = old.client.consume(DEAD_LETTERS).await.next().await;
        let error = letter.header_text("x-delayed-error");
        assert!(error.contains("another request for its id"), "{error}");
    }
}
