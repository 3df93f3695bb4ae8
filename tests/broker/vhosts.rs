//! Every vhost that xdelay serves has all of its queues and gauges.

use crate::gateway::*;
use crate::support::*;

fn in_vhost(metric: &str, vhost: &Vhost) -> String {
    format!("{metric}{{vhost=\"{}\"}}", vhost.name)
}

/// Starts a sidecar on `home`, and returns it with the port of its gateway.
async fn gateway_on(url: &str, args: &[&str]) -> (Sidecar, u16) {
    let port = free_port();
    let address = format!("127.0.0.1:{port}");
    let setup = Sidecar::at(url).args(["--gateway-listen", &address]);
    (setup.args(args).start().await, port)
}

/// Sends a message through the queue `work`, which at once dead-letters it to the retry exchange.
async fn overflow_into_retry(client: &Client) {
    let arguments = table([
        ("x-dead-letter-exchange", text("x-delayed.retry")),
        ("x-max-length", 0.into()),
    ]);
    client.queue("work", arguments).await;
    client.send(Message::to("work").through("")).await;
}

#[tokio::test]
async fn the_first_gateway_client_of_a_vhost_can_reject_into_the_retry_exchange() {
    let (home, other) = (Vhost::new().await, Vhost::new().await);
    let (mut sidecar, port) = gateway_on(&home.url(), &["--retry-backoff", "100ms"]).await;
    let client = other.via(port).client().await;
    let arguments = table([("x-dead-letter-exchange", text("x-delayed.retry"))]);
    client.queue("jobs", arguments).await;
    client.send(Message::to("jobs").through("")).await;
    let got = client.channel.basic_get("jobs".into(), Default::default());
    let reject = lapin::options::BasicRejectOptions { requeue: false };
    got.await.unwrap().unwrap().reject(reject).await.unwrap();
    let arrival = client.consume("jobs").await.next().await;
    assert_eq!(arrival.header_text("x-delayed-attempt"), "1");

    // The vhost stays served with no client at the gateway.
    sidecar.restart().await;
    overflow_into_retry(&other.client().await).await;
    let dead = in_vhost("xdelay_dead_letter_queue_messages", &other);
    sidecar.await_metric(&dead, 1).await;
    assert_eq!(sidecar.ask_json(&["status"]).await["dead_letters"], 1);
    let connected = in_vhost("xdelay_broker_connected", &other);
    sidecar.await_metric(&connected, 1).await;
}

#[tokio::test]
async fn a_vhost_without_rights_or_a_deleted_one_is_no_problem() {
    let (home, closed, brief) = (Vhost::new().await, Vhost::new().await, Vhost::new().await);
    let user = home.user("").await;
    brief.permit(&user, ".*", ".*", ".*").await;
    let (mut sidecar, port) = gateway_on(&home.url_as(&user), &[]).await;

    let client = closed.via(port).client().await;
    client.exchange("plain", "fanout", Default::default()).await;
    let mut inbox = client.inbox("q").await;
    client.bind("q", "plain", "").await;
    client
        .send(Message::to("").through("plain").delay(HOUR_MS))
        .await;
    inbox.next().await;
    assert!(client.inspect(DEAD_LETTERS).await.is_none());

    let up = in_vhost("xdelay_intake_up", &brief);
    drop(brief.via(port).client().await);
    sidecar.await_metric(&up, 1).await;
    brief.delete().await;
    let is_forgotten = async |sidecar: &Sidecar| {
        let metrics = sidecar.metrics().await.0;
        !metrics.contains(&format!("\"{}\"", brief.name))
            && !metrics.contains(&format!("\"{}\"", closed.name))
            && sidecar.get("/readyz").await.body == "ready\n"
    };
    eventually("the deleted vhost to be forgotten", async || {
        is_forgotten(&sidecar).await
    })
    .await;

    brief.declare().await;
    brief.permit(&user, ".*", ".*", ".*").await;
    drop(brief.via(port).client().await);
    sidecar.await_metric(&up, 1).await;

    let permissions = format!("permissions/{}/{}", brief.name, user.name);
    brief.management.delete(&permissions).await;
    sidecar.restart().await;
    let has_tried = async || {
        sidecar
            .logs()
            .rsplit("xdelay started")
            .next()
            .unwrap()
            .contains("is not served")
    };
    eventually("the new process to try the vhost", has_tried).await;
    eventually("the closed vhost to be forgotten", async || {
        is_forgotten(&sidecar).await
    })
    .await;
}

#[tokio::test]
async fn a_vhost_with_a_delayed_exchange_and_too_few_rights_is_named() {
    let (home, other) = (Vhost::new().await, Vhost::new().await);
    let user = home.user("").await;
    other.permit(&user, "^$", ".*", "^$").await;
    let gated = Gated::start(&other, Sidecar::at(&home.url_as(&user))).await;
    let sent = now_ms();
    gated.client.send(later().delay(100)).await;
    assert_delayed(&gated.direct.consume("q").await.next().await, sent, 100);
    let is_named = async || {
        let answer = gated.sidecar.get("/readyz").await;
        assert_eq!(answer.status, 200);
        answer.body.contains(&other.name) && answer.body.contains("permission")
    };
    eventually("the missing permission to be named", is_named).await;
}

#[tokio::test]
async fn with_no_intake_all_else_works() {
    let gated = Gated::with(&["--no-intake", "--front", "later"]).await;
    assert!(gated.direct.inspect(INTAKE).await.is_none());
    let mut inbox = gated.direct.consume("q").await;
    let sent = now_ms();
    gated.client.send(later().delay(100)).await;
    gated
        .direct
        .send(later().through("x-delayed.to.later").delay(100))
        .await;
    for arrival in inbox.take(2).await {
        assert_delayed(&arrival, sent, 100);
    }
    overflow_into_retry(&gated.direct).await;
    let letter = gated.direct.dead_letters().await.next().await;
    assert_eq!(letter.header_text("x-delayed-reason"), "maxlen");
}

#[tokio::test]
async fn an_intake_that_is_turned_off_is_named_and_lends_no_right_by_expiry() {
    let mut rig = Rig::new().await;
    rig.sidecar.setup.args.push("--no-intake".into());
    rig.sidecar.restart().await;
    let problems = rig.sidecar.get("/readyz").await.body;
    assert!(problems.contains("--no-intake"), "{problems}");

    let message = Message::to("q").with(|it| it.with_expiration("0".into()));
    rig.client.send(message).await;
    let mut letters = rig.client.dead_letters().await;
    assert_eq!(
        letters.next().await.header_text("x-delayed-reason"),
        "invalid"
    );
}
