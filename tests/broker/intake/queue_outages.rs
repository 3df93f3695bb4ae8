//! In these tests one of xdelay's own queues has crashed, or has no majority.

use crate::support::{Broker, INTAKE, Message, Rig, Vhost};

const FRONT: &str = "x-delayed.to.orders";

/// Runs an Erlang expression in which `Member` is the queue's only member.
async fn on_member(vhost: &Vhost, queue: &str, expression: &str) {
    let name = format!(
        r#"rabbit_misc:r(<<"{}">>, queue, <<"{queue}">>)"#,
        vhost.name
    );
    let member =
        format!("{{ok, Q}} = rabbit_amqqueue:lookup({name}), Member = amqqueue:get_pid(Q)");
    let broker = Broker::shared().await;
    broker
        .ctl(&["eval", &format!("{member}, {expression}.")])
        .await;
}

async fn is_named_and_stops_nothing_else(fault: &str, cure: &str) {
    let mut rig = Rig::with(&["--front", "orders"]).await;
    rig.fanout("orders").await;
    on_member(&rig.vhost, FRONT, fault).await;
    let named = format!("has crashed or has no majority: {FRONT:?}");
    let problems = rig.sidecar.unready().await;
    assert!(problems.contains(&named), "{problems}");
    let status = rig.sidecar.ask_json(&["status"]).await;
    assert!(status["problems"][0].as_str().unwrap().contains(&named));
    rig.assert_idle().await;
    let findings = super::doctor(&rig.vhost, &rig.sidecar).await;
    assert!(
        findings.contains(&format!("{FRONT:?} has crashed")),
        "{findings}"
    );

    // A sidecar that starts while the queue is down reports it too.
    rig.sidecar.respawn();
    rig.assert_idle().await;
    assert!(rig.sidecar.unready().await.contains(&named));

    on_member(&rig.vhost, FRONT, cure).await;
    rig.sidecar.ready().await;
    let message = Message::to("").through(FRONT).body("back");
    rig.client.send(message).await;
    assert_eq!(rig.inbox.next().await.text(), "back");
    assert_eq!(rig.client.depth(INTAKE).await, 0);
}

#[tokio::test]
async fn a_crashed_queue_is_named_and_stops_nothing_else() {
    let [stop, start] =
        ["stop", "restart"].map(|it| format!("ra:{it}_server(quorum_queues, Member)"));
    is_named_and_stops_nothing_else(&stop, &start).await;
}

/// The queue's leader stays up without a majority, and goes on answering declares.
#[tokio::test]
async fn a_queue_with_no_majority_is_named_and_stops_nothing_else() {
    let add_absent = "ra:add_member(Member, {absent, node()}, 100)";
    let shrink = "ra_server_proc:force_shrink_members_to_current_member(Member)";
    is_named_and_stops_nothing_else(add_absent, shrink).await;
}
