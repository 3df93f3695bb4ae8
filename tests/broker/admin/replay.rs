//! These tests cover the commands `dead list` and `dead replay`.

use lapin::types::FieldArray;
use serde_json::Value;

use super::{ONE_ATTEMPT, fields, named};
use crate::support::*;

async fn letters(rig: &Rig, filters: &[&str]) -> Vec<Value> {
    let args = [&["dead", "list"], filters].concat();
    let listing = rig.sidecar.ask_json(&args).await;
    listing["messages"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_replayed_message_arrives_as_it_was_published() {
    let mut rig = Rig::with(ONE_ATTEMPT).await;
    let hidden = FieldArray::from(vec![text("unseen")]);
    let message = named("a", 1)
        .target("late")
        .header("n", 7u16)
        .header("BCC", hidden)
        .with(|it| it.with_expiration("3600000".into()).with_priority(3));
    rig.schedule([message.clone()]).await;
    rig.await_dead_letters(1).await;
    let letter = &letters(&rig, &[]).await[0];
    let told = ["id", "exchange", "routing_key", "reason"].map(|name| &letter[name]);
    assert_eq!(told, ["a", "late", "q", "no-exchange"]);
    let receipt = letter["receipt"].as_str().unwrap();
    assert_eq!(letters(&rig, &[receipt]).await[0]["content"]["body"], "a");

    rig.fanout("late").await;
    assert_eq!(
        rig.sidecar.ask(&["dead", "replay", receipt]).await,
        "Replayed 1 message.\n"
    );
    let replayed = rig.inbox.next().await;
    rig.client.send(message).await;
    let plain = rig.inbox.next().await;
    assert_eq!(replayed.header_names(), plain.header_names());
    for name in ["n", "x-delay", "x-delayed-id"] {
        assert_eq!(replayed.header(name), plain.header(name));
    }
    let bare = |it: &Arrival| it.properties.clone().with_headers(table([]));
    assert_eq!(
        (bare(&replayed), &replayed.body),
        (bare(&plain), &plain.body)
    );
    assert_eq!(rig.client.depth(DEAD_LETTERS).await, 0);
    let again = rig.sidecar.refusal(&["dead", "replay", receipt]).await;
    assert!(again.contains("no dead letter matches"), "{again}");
    rig.sidecar.await_log("act=\"replay\"").await;
}

#[tokio::test]
async fn listing_takes_nothing_and_a_filter_reaches_behind_thousands_of_others() {
    const OTHERS: usize = 2500;
    let mut rig = Rig::with(ONE_ATTEMPT).await;
    let others = (0..OTHERS).map(|number| named(&number.to_string(), 0).target("other"));
    rig.schedule(others).await;
    rig.await_dead_letters(OTHERS).await;
    rig.schedule(["x", "y"].map(|id| named(id, 0).target("late")))
        .await;
    rig.await_dead_letters(OTHERS + 2).await;

    for _ in 0..2 {
        assert_eq!(
            fields(&letters(&rig, &["--limit", "3"]).await, "id"),
            ["0", "1", "2"]
        );
    }
    assert!(
        rig.sidecar
            .refusal(&["dead", "replay"])
            .await
            .contains("--all")
    );
    let rehearsal = rig
        .sidecar
        .ask_json(&["dead", "replay", "--all", "--dry-run"])
        .await;
    assert_eq!(rehearsal["replayed"], OTHERS + 2);
    rig.fanout("late").await;
    rig.fanout("other").await;
    rig.sidecar
        .ask(&["dead", "replay", "--exchange", "late"])
        .await;
    assert_eq!(rig.inbox.before("y").await.len(), 1);
    assert_eq!(rig.client.depth(DEAD_LETTERS).await as usize, OTHERS);

    rig.sidecar.ask(&["dead", "replay", "--all"]).await;
    let mut numbers = rig.inbox.numbers(OTHERS).await;
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..OTHERS));
    assert_eq!(rig.client.depth(DEAD_LETTERS).await, 0);
}

#[tokio::test]
async fn a_replay_makes_nothing_early_and_replaces_nothing_newer() {
    let mut rig = Rig::with(&["--release-attempts", "1", "--max-delay", "1d"]).await;
    rig.client
        .send_all([
            named("garbled", 0).header("x-delay", text("soon")),
            named("far", 48 * HOUR_MS),
            named("taken", 0).target("late"),
            Message::to("q").through(DEAD_LETTERS).body("foreign"),
        ])
        .await;
    rig.await_dead_letters(4).await;
    rig.await_pending(0).await;
    rig.client
        .send(named("taken", HOUR_MS).target("late"))
        .await;
    rig.await_pending(1).await;
    assert!(rig.sidecar.terminate().await.success());
    rig.sidecar
        .setup
        .args
        .retain(|arg| arg != "--max-delay" && arg != "1d");
    rig.sidecar.restart().await;

    let ran = rig.sidecar.attempt(&["dead", "replay", "--all"], "").await;
    assert_eq!(
        (ran.succeeded, &*ran.stdout),
        (false, "Replayed 1 message.\n")
    );
    for cause in ["\"soon\"", "its id is pending", "names no target"] {
        assert!(ran.stderr.contains(cause), "{ran:?}");
    }
    assert_eq!(rig.client.depth(DEAD_LETTERS).await, 3);
    assert_eq!(
        fields(&rig.sidecar.pending("due_after=30m").await, "id"),
        ["taken", "far"]
    );
    assert_eq!(
        fields(&rig.sidecar.pending("due_after=47h").await, "id"),
        ["far"]
    );
    rig.assert_idle().await;
}
