//! These tests cover messages that repeat.

mod operating;
mod other_library;

use itertools::Itertools;
use serde_json::json;

use crate::gateway::{Gated, later};
use crate::support::*;

const RUN: &str = "x-delayed-run";

fn repeating(message: Message, id: &str, rule: &str) -> Message {
    let message = message.header("x-delay-id", text(id));
    message.header("x-delay-repeat", text(rule))
}

/// Returns a schedule for the queue `q` that makes up for every run that a busy machine misses.
fn each_second(message: Message) -> Message {
    repeating(message, "job", "every 1s").header("x-delay-missed", text("all"))
}

/// Asserts that these are the first runs of a schedule, a second apart and none of them early.
fn assert_runs(runs: &[Arrival]) {
    for (index, run) in runs.iter().enumerate() {
        assert_eq!(run.header_text(RUN), (index + 1).to_string());
        assert_eq!(run.due_ms(), runs[0].due_ms() + 1000 * index as i64);
        assert_eq!(run.header_text("x-delayed-id"), "job");
        assert!(
            !run.header_names()
                .iter()
                .any(|it| it.starts_with("x-delay-"))
        );
        run.assert_not_before(0);
    }
    assert!(
        runs.iter()
            .map(|it| it.header_text("x-delayed-receipt"))
            .all_unique()
    );
}

#[tokio::test]
async fn a_schedule_runs_and_ends_by_the_intake_a_front_the_gateway_and_http() {
    let gated = Gated::with(&["--front", "later"]).await;
    let mut inbox = gated.direct.consume("q").await;
    let twice = |message| each_second(message).header("x-delay-repeat-times", 2);
    let front = Message::to("q").through("x-delayed.to.later");
    for (client, message) in [
        (&gated.direct, Message::to("q")),
        (&gated.direct, front),
        (&gated.client, later()),
    ] {
        let sent_ms = now_ms();
        client.send(twice(message)).await;
        let runs = inbox.take(2).await;
        assert_runs(&runs);
        runs[0].assert_not_before(sent_ms + 1000);
        gated
            .sidecar
            .await_metric("xdelay_pending_messages", 0)
            .await;
    }
    let start_ms = (now_ms() / 1000 + 3) * 1000;
    let message = json!({
        "routing_key": "q", "body": "", "id": "job", "repeat": "* * * * * *", "missed": "all",
        "timezone": "asia/tokyo", "until": start_ms, "repeat_until": start_ms + 1000,
    });
    let response = gated.sidecar.api("POST", "messages", Some(message)).await;
    assert_eq!(response.status, 201, "{response:?}");
    let runs = inbox.take(2).await;
    assert_runs(&runs);
    assert_eq!(runs[0].due_ms(), start_ms);
    gated
        .sidecar
        .await_metric("xdelay_pending_messages", 0)
        .await;
}

#[tokio::test]
async fn publishing_again_updates_the_message_and_keeps_the_timing_until_a_cancel() {
    let mut rig = Rig::new().await;
    rig.client
        .send(each_second(Message::to("q")).body("old"))
        .await;
    let mut runs = vec![rig.inbox.next().await];
    while runs.len() < 4 || runs.last().unwrap().text() == "old" {
        let again = each_second(Message::to("q")).body("new").delay(HOUR_MS);
        rig.client.send_all(vec![again; 50]).await;
        runs.push(rig.inbox.next().await);
    }
    assert_runs(&runs);
    let cancel = Message::to("q").header("x-delay-cancel", text("job"));
    rig.client
        .send(cancel.with(|it| it.with_reply_to("q".into())))
        .await;
    rig.inbox.before("cancelled").await;
    rig.await_pending(0).await;
}

#[tokio::test]
async fn another_rule_or_a_later_start_begins_anew_and_keep_changes_nothing() {
    let rig = Rig::new().await;
    let publish = async |fields: serde_json::Value| {
        let mut message = json!({"routing_key": "q", "body": "", "id": "a"});
        message
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        let response = rig.sidecar.api("POST", "messages", Some(message)).await;
        assert_eq!(response.status, 201, "{response:?}");
        response.json()
    };
    let first = publish(json!({"repeat": "every 1h"})).await;
    assert_eq!(publish(json!({"repeat": " Every 60 MIN"})).await, first);
    let kept = publish(json!({"repeat": "every 2h", "if_exists": "keep"})).await;
    assert_eq!((&kept["due"], &kept["kept"]), (&first["due"], &json!(true)));
    let other = publish(json!({"repeat": "every 2h"})).await;
    assert!(other["due"].as_str() > first["due"].as_str());
    let until = "2031-01-01T00:00:00.000Z";
    assert_eq!(
        publish(json!({"repeat": "every 2h", "until": until})).await["due"],
        until
    );
    publish(json!({"delay": "1h"})).await;
    let pending = rig.sidecar.pending("").await;
    assert_eq!((pending.len(), &pending[0]["repeat"]), (1, &json!(null)));
}

#[tokio::test]
async fn a_run_that_is_dead_lettered_ends_nothing_and_is_replayed_alone() {
    let mut rig = Rig::with(&["--release-attempts", "1"]).await;
    let message = each_second(Message::to("q").target("missing")).body(vec![7; 100_000]);
    rig.client
        .send(message.header("x-delay-repeat-times", 3))
        .await;
    let has_all = async || rig.client.depth(DEAD_LETTERS).await == 3;
    eventually("three dead letters", has_all).await;
    rig.fanout("missing").await;
    rig.sidecar.ask(&["dead", "replay", "--all"]).await;
    let runs = rig.inbox.take(3).await;
    assert!(
        runs.iter()
            .map(|it| it.header_text(RUN))
            .eq(["1", "2", "3"])
    );
    assert!(
        runs.iter()
            .all(|it| it.body == vec![7; 100_000] && it.header_text("x-delayed-id") == "job")
    );
    rig.await_pending(0).await;
}

#[tokio::test]
async fn the_runs_of_an_outage_come_once_all_or_not_at_all() {
    let mut rig = Rig::new().await;
    rig.sidecar.ask(&["pause"]).await;
    let start_ms = now_ms() + 1000;
    let with = |missed: &str| {
        let message = repeating(Message::to("q"), missed, "every 1s").until(start_ms);
        message.header("x-delay-missed", text(missed)).body(missed)
    };
    rig.schedule(["once", "all", "skip"].map(with)).await;
    let first_ms = |it: &serde_json::Value| {
        it["due"]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap()
            .as_millisecond()
    };
    let last_start_ms = rig
        .sidecar
        .pending("")
        .await
        .iter()
        .map(first_ms)
        .max()
        .unwrap();
    sleep_until_ms(last_start_ms + 3100).await;
    rig.sidecar.restart().await;
    let resumed_ms = now_ms();
    rig.sidecar.ask(&["resume"]).await;
    let mut runs = Vec::<Arrival>::new();
    let has_caught_up = |runs: &[Arrival], name: &str| {
        runs.iter()
            .any(|it| it.text() == name && it.due_ms() >= resumed_ms)
    };
    while !["once", "all", "skip"]
        .iter()
        .all(|it| has_caught_up(&runs, it))
    {
        runs.push(rig.inbox.next().await);
    }
    let late = |name| {
        runs.iter()
            .filter(|it| it.text() == name && it.due_ms() < resumed_ms)
            .count()
    };
    assert_eq!((late("once"), late("skip"), late("all") >= 4), (1, 0, true));
    let skipping = runs.iter().find(|it| it.text() == "skip").unwrap();
    assert_eq!(
        (
            skipping.header_text(RUN),
            (skipping.due_ms() - start_ms) % 1000
        ),
        ("1", 0)
    );
    assert!(rig.sidecar.metric("xdelay_skipped_runs_total").await >= 1.0);
}

#[tokio::test]
async fn a_bad_rule_is_refused_by_its_field_on_each_way_in() {
    let gated = Gated::new().await;
    let never = |message| repeating(message, "a", "0 0 30 2 *");
    let refusal = gated.bare().await.refusal_of(never(later())).await;
    assert!(
        refusal.code == 406 && refusal.text.contains("day of the month"),
        "{refusal:?}"
    );
    gated.direct.send(never(Message::to("q"))).await;
    let letter = gated.direct.dead_letters().await.next().await;
    assert!(
        letter
            .header_text("x-delayed-error")
            .contains("day of the month")
    );
    let url = gated.vhost.url();
    let publish = [
        "publish",
        "--amqp-url",
        &url,
        "--queue=q",
        "--id=a",
        "--repeat=61 * * * *",
        "",
    ];
    assert!(gated.sidecar.refusal(&publish).await.contains("its minute"));
    gated
        .sidecar
        .await_metric("xdelay_pending_messages", 0)
        .await;
}

#[tokio::test]
async fn the_consumer_of_a_last_run_can_start_its_schedule_anew() {
    let gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    for if_exists in ["keep", "replace"].into_iter().cycle().take(10) {
        let once = each_second(later())
            .header("x-delay-repeat-times", 1)
            .delay(1);
        gated
            .client
            .send(once.header("x-delay-if-exists", text(if_exists)))
            .await;
        assert_eq!(inbox.next().await.header_text(RUN), "1");
    }
}
