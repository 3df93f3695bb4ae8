//! These tests cover targets whose releases fail: how many copies arrive, and what the operator
//! sees.

use serde_json::Value;

use crate::support::*;

pub async fn status_of(sidecar: &Sidecar, exchange: &str) -> Value {
    let status = sidecar.api("GET", "status", None).await.json();
    let mut targets = status["targets"].as_array().unwrap().iter();
    let target = targets.find(|target| target["exchange"] == exchange);
    target.cloned().unwrap_or_default()
}

async fn await_failure(sidecar: &Sidecar, exchange: &str, cause: &str) {
    eventually(&format!("{exchange} to fail with {cause}"), async || {
        let target = status_of(sidecar, exchange).await;
        target["failing"] == true && target["error"].as_str().unwrap().contains(cause)
    })
    .await;
}

/// Adds a queue that takes one message to an exchange, and fills it.
async fn add_full_queue(client: &Client, exchange: &str) {
    let overflow = ("x-overflow", text("reject-publish"));
    let arguments = table([("x-max-length", 1.into()), overflow]);
    client.queue("full", arguments).await;
    client.bind("full", exchange, "").await;
    client.send(Message::to("full").through("")).await;
}

#[tokio::test]
async fn a_full_queue_costs_its_neighbour_three_copies_and_the_message_is_kept() {
    let mut rig = Rig::with(&["--release-attempts", "4"]).await;
    let mut dead = rig.client.dead_letters().await;
    rig.fanout("news").await;
    add_full_queue(&rig.client, "news").await;
    rig.schedule([Message::to("").target("news").body("once")])
        .await;

    let letter = dead.next().await;
    rig.client.send(Message::to("q").body("marker")).await;
    assert_eq!(rig.inbox.before("marker").await.len(), 3);
    assert_eq!(letter.text(), "once");
    assert_eq!(letter.header_text("x-delayed-reason"), "nacked");
    let error = letter.header_text("x-delayed-error");
    assert!(error.contains("other queues may have it"), "{error}");
}

#[tokio::test]
async fn a_target_is_shown_as_failing_until_it_takes_its_message() {
    let mut rig = Rig::new().await;
    rig.fanout("news").await;
    add_full_queue(&rig.client, "news").await;
    let to = |exchange| Message::to("").target(exchange);
    let later = ["news", "healthy"].map(|exchange| to(exchange).delay(HOUR_MS));
    rig.schedule([to("news"), to("missing")].into_iter().chain(later))
        .await;
    await_failure(&rig.sidecar, "news", "nacked").await;
    await_failure(&rig.sidecar, "missing", "NOT_FOUND").await;
    assert_eq!(status_of(&rig.sidecar, "healthy").await["failing"], false);

    assert!(rig.sidecar.terminate().await.success());
    rig.sidecar.restart().await;
    let told = rig.sidecar.ask(&["status"]).await;
    let row = told.lines().find(|line| line.contains(" news ")).unwrap();
    assert!(
        row.ends_with("failing") && told.contains("nacked"),
        "{told}"
    );
    let (url, token) = (rig.sidecar.url("/"), rig.sidecar.token());
    let page = request("GET", &url, Some(&format!("Bearer {token}")), None).await;
    assert!(page.unwrap().body.contains("the broker nacked it"));

    rig.client.delete_queue("full").await;
    let release = ["release", "--exchange", "news", "--due-before", "30m"];
    rig.sidecar.attempt(&release, "").await;
    let works = async || status_of(&rig.sidecar, "news").await["failing"] == false;
    eventually("the target to work again", works).await;
}

#[tokio::test]
async fn a_failure_shows_behind_many_waiting_messages_and_after_the_last_attempt() {
    for attempts in ["10", "1"] {
        let rig = Rig::with(&["--release-attempts", attempts]).await;
        rig.sidecar
            .ask(&["pause", "--exchange", "amq.direct"])
            .await;
        rig.schedule(vec![Message::to("").target("amq.direct"); 300])
            .await;
        let message = Message::to("").target("amq.fanout");
        rig.schedule([message.clone().delay(HOUR_MS), message])
            .await;
        await_failure(&rig.sidecar, "amq.fanout", "NO_ROUTE").await;
    }
}

#[tokio::test]
async fn a_target_whose_vhost_is_gone_is_shown_as_failing() {
    let (vhost, other) = (Vhost::new().await, Vhost::new().await);
    let setup = Sidecar::on(&vhost).args(["--vhost", &vhost.name, "--vhost", &other.name]);
    let rig = Rig::start(&vhost, setup).await;
    let message = Message::to("").target("news").delay(HOUR_MS);
    other.client().await.send(message).await;
    rig.await_pending(1).await;
    other.delete().await;
    rig.sidecar.ask(&["release", "--all"]).await;
    await_failure(&rig.sidecar, "news", &other.name).await;
}
