//! These tests cover xdelay's policies for exchanges and queues.

use futures_util::StreamExt;
use itertools::Itertools;
use lapin::options::BasicRejectOptions;
use serde_json::{Value, json};

use crate::gateway::{Gated, PLUGIN_TYPE, later, routing};
use crate::support::*;

async fn status_of(sidecar: &Sidecar, exchange: &str) -> Value {
    let status = sidecar.api("GET", "status", None).await.json();
    let targets = status["targets"].as_array().unwrap();
    targets
        .iter()
        .find(|it| it["exchange"] == exchange)
        .unwrap()
        .clone()
}

fn due_ms(message: &Value) -> i64 {
    let due: jiff::Timestamp = message["due"].as_str().unwrap().parse().unwrap();
    due.as_millisecond()
}

#[tokio::test]
async fn a_queue_has_its_own_pauses_with_jitter_and_a_message_may_bring_others() {
    let rig = Rig::new().await;
    let policy = json!({"queue": "mail.*", "retry_backoff": "1h", "retry_jitter": 0.5});
    rig.sidecar.set_policy("mail", policy).await;
    let retrying = table([("x-dead-letter-exchange", text("x-delayed.retry"))]);
    rig.client.queue("mail.out", retrying).await;
    let mail = || Message::to("mail.out").through("");
    let with = |pauses| mail().header("x-retry-backoff", text(pauses));
    let messages = vec![mail(); 20]
        .into_iter()
        .chain([with("10h, 1s"), with("soon")]);
    rig.client.send_all(messages).await;
    let (options, arguments) = Default::default();
    let consumer =
        rig.client
            .channel
            .basic_consume("mail.out".into(), "".into(), options, arguments);
    let (mut deliveries, rejected_ms) = (consumer.await.unwrap(), now_ms());
    for _ in 0..22 {
        let delivery = within("a delivery", deliveries.next())
            .await
            .unwrap()
            .unwrap();
        delivery
            .reject(BasicRejectOptions { requeue: false })
            .await
            .unwrap();
    }
    let letter = rig.client.dead_letters().await.next().await;
    assert!(
        letter
            .header_text("x-delayed-error")
            .contains("x-retry-backoff is \"soon\"")
    );
    rig.await_pending(21).await;
    let minutes = |it: &Value| (due_ms(it) - rejected_ms) / 60_000;
    let mut pauses = Vec::from_iter(rig.sidecar.pending("").await.iter().map(minutes));
    assert!(pauses.pop() >= Some(600));
    assert!(pauses.iter().all(|it| (60..95).contains(it)), "{pauses:?}");
    assert!(pauses.iter().unique().count() > 4, "{pauses:?}");
}

#[tokio::test]
async fn the_highest_priority_wins_each_key_and_a_header_wins_except_over_a_limit() {
    let gated = Gated::new().await;
    let sidecar = &gated.sidecar;
    sidecar
        .set_policy("all", json!({"spread": "10d", "max_delay": "2h"}))
        .await;
    let flags = [
        "policy",
        "set",
        "own",
        "--exchange=lat*",
        "--spread=1h",
        "--priority=1",
    ];
    sidecar.ask(&flags).await;
    let elsewhere = json!({"vhost": "elsewhere", "max_delay": 1, "priority": 9});
    sidecar.set_policy("elsewhere", elsewhere).await;

    let due = now_ms() + HOUR_MS;
    gated.client.send_all(vec![later().until(due); 20]).await;
    let offsets = Vec::from_iter(sidecar.pending("").await.iter().map(|it| due_ms(it) - due));
    assert!(
        offsets.iter().all(|it| (0..=HOUR_MS).contains(it)) && offsets.iter().unique().count() > 15
    );
    let exact = later()
        .until(due)
        .header("x-delay-spread", 0)
        .header("x-delay-id", 1);
    gated.client.send(exact).await;
    assert_eq!(due_ms(&sidecar.pending("id=1").await[0]), due);
    let refusal = gated
        .bare()
        .await
        .refusal_of(later().delay(3 * HOUR_MS))
        .await;
    assert!(refusal.text.contains("longest delay"), "{refusal:?}");

    assert_eq!(
        status_of(sidecar, "later").await["policies"],
        json!(["own", "all"])
    );
    assert!(sidecar.ask(&["status"]).await.contains("own,all"));
    sidecar.ask(&["policy", "delete", "all"]).await;
    gated.client.send(later().delay(3 * HOUR_MS)).await;
}

#[tokio::test]
async fn a_rate_holds_only_its_exchange_back_and_its_end_acts_at_once() {
    let mut rig = Rig::new().await;
    rig.fanout("slow").await;
    rig.sidecar
        .set_policy("slow", json!({"exchange": "slow", "release_rate": 0.001}))
        .await;
    rig.schedule((0..3).map(|it| Message::to("").target("slow").number(it)))
        .await;
    assert_eq!(rig.inbox.next().await.number(), 0);
    rig.assert_idle().await;
    rig.sidecar.ask(&["policy", "delete", "slow"]).await;
    assert_eq!(rig.inbox.numbers(2).await, [1, 2]);
}

#[tokio::test]
async fn an_exchange_has_its_own_attempts_and_lateness_and_may_drop_what_is_unroutable() {
    let rig = Rig::with(&["--release-attempts", "1000"]).await;
    for (exchange, mut policy) in [
        ("events", json!({"unroutable": "drop"})),
        ("once", json!({"release_attempts": 1})),
        ("fresh", json!({"max_lateness": "500ms"})),
    ] {
        rig.client.exchange(exchange, "fanout", table([])).await;
        policy["exchange"] = exchange.into();
        rig.sidecar.set_policy(exchange, policy).await;
        rig.schedule([Message::to("").target(exchange)]).await;
    }
    let letters = rig.client.dead_letters().await.take(2).await;
    let causes = letters
        .iter()
        .map(|it| ["x-delayed-exchange", "x-delayed-reason"].map(|name| it.header_text(name)));
    assert!(
        causes
            .sorted()
            .eq([["fresh", "too-late"], ["once", "unroutable"]])
    );
    rig.await_pending(0).await;
    assert_eq!(
        rig.sidecar.metric("xdelay_unroutable_dropped_total").await,
        1.0
    );
}

#[tokio::test]
async fn a_full_quota_stops_its_own_exchange_on_each_way_in_and_loses_nothing() {
    let gated = Gated::new().await;
    let sidecar = &gated.sidecar;
    gated
        .client
        .exchange("other", PLUGIN_TYPE, routing("direct"))
        .await;
    let large = || later().delay(HOUR_MS).body(vec![0; 10_000]);
    gated.client.send(large().header("x-delay-id", 1)).await;
    sidecar
        .set_policy("small", json!({"exchange": "later", "max_bytes": "5kB"}))
        .await;

    let refusal = gated.bare().await.refusal_of(large()).await;
    assert!(
        refusal.code == 406 && refusal.text.contains("quota"),
        "{refusal:?}"
    );
    let message = json!({"exchange": "later", "body": "", "delay": "1h"});
    assert_eq!(
        sidecar.api("POST", "messages", Some(message)).await.status,
        507
    );
    let due = now_ms() + HOUR_MS;
    gated
        .direct
        .send(Message::to("q").target("later").delay(HOUR_MS))
        .await;
    gated.client.send(large().through("other")).await;
    let is_refused = async || gated.direct.depth(DEAD_LETTERS).await == 1;
    eventually("the dead letter", is_refused).await;
    assert_eq!(status_of(sidecar, "later").await["quota_full"], true);
    assert_eq!(sidecar.metric("xdelay_quota_full").await, 1.0);

    let postponed = Message::to("q")
        .target("later")
        .until(due + HOUR_MS)
        .body(vec![0; 10_000]);
    gated.direct.send(postponed.header("x-delay-id", 1)).await;
    let is_replaced = async || due_ms(&sidecar.pending("id=1").await[0]) == due + HOUR_MS;
    eventually("the replacement", is_replaced).await;
    sidecar.ask(&["cancel", "--id=1"]).await;
    sidecar.await_metric("xdelay_quota_full", 0).await;
    sidecar
        .ask(&["dead", "replay", "--reason=over-quota"])
        .await;
    assert!(due_ms(&sidecar.pending("exchange=later").await[0]) >= due);
    gated.client.send(large()).await;
}

#[tokio::test]
async fn policies_outlast_a_restart_follow_their_file_and_are_exported() {
    let (vhost, folder) = (Vhost::new().await, scratch_dir());
    let file = folder.path().join("policies.json");
    let by_name = "\u{feff}{\r\n\"a\": {\"spread\": 1}, \"b\": {\"spread\": 2}}\r\n";
    std::fs::write(&file, by_name).unwrap();
    let mut sidecar = Sidecar::on(&vhost)
        .env("XDELAY_POLICIES", &file)
        .start()
        .await;
    sidecar
        .ask(&[
            "policy",
            "set",
            "by hand/1",
            r#"{"queue": "q", "retry_jitter": 1}"#,
        ])
        .await;
    std::fs::write(&file, r#"[{"name": "b", "spread": "3s"}]"#).unwrap();
    sidecar.restart().await;
    let expected = json!({"policies": [
        {"name": "b", "spread": "3s"},
        {"name": "by hand/1", "queue": "q", "retry_jitter": 1},
    ]});
    assert_eq!(sidecar.ask_json(&["policy", "list"]).await, expected);
    assert!(
        sidecar
            .ask(&["policy", "list"])
            .await
            .contains("retry_jitter=1")
    );

    let other = Sidecar::on(&Vhost::new().await).start().await;
    let imported = other
        .attempt(&["import"], sidecar.ask(&["export"]).await)
        .await;
    assert!(imported.succeeded, "{imported:?}");
    assert_eq!(other.ask_json(&["policy", "list"]).await, expected);

    let bad = other
        .api("PUT", "policies/b", Some(json!({"spread": "soon"})))
        .await;
    assert!(
        bad.status == 400 && bad.body.contains("spread is"),
        "{bad:?}"
    );
    assert_eq!(other.ask_json(&["policy", "list"]).await, expected);
    std::fs::write(&file, r#"{"b": {"sprad": 1}}"#).unwrap();
    sidecar.respawn();
    assert!(!sidecar.process.exited().await.success());
    assert!(
        sidecar.logs().contains("the policy \"b\": sprad"),
        "{}",
        sidecar.logs()
    );
}

#[tokio::test]
async fn a_policy_is_in_force_on_every_instance_when_its_call_returns() {
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let instance = || {
        Sidecar::on(&vhost)
            .env("XDELAY_POSTGRES_URL", database.url())
            .start()
    };
    let (one, other) = (instance().await, instance().await);
    one.set_policy("short", json!({"max_delay": "1m"})).await;
    let message = json!({"routing_key": "q", "body": "", "delay": "1h"});
    let response = other.api("POST", "messages", Some(message)).await;
    assert!(response.body.contains("longest delay"), "{response:?}");
}
