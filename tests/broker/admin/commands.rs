//! These tests cover the commands that look at pending messages and change them.

use std::time::Duration;

use serde_json::json;

use super::{fields, named};
use crate::support::*;

#[tokio::test]
async fn status_list_and_show_print_publishers_text_as_text() {
    let rig = Rig::new().await;
    let sidecar = &rig.sidecar;
    assert!(
        sidecar
            .ask(&["status"])
            .await
            .contains("0 messages pending")
    );
    assert_eq!(
        sidecar.ask(&["list"]).await,
        "No pending message matches.\n"
    );
    let noisy = "\u{1b}[2J\u{9b}\u{202e}";
    let message = named(noisy, HOUR_MS)
        .target(noisy)
        .header(noisy, text(noisy));
    rig.schedule([
        message,
        named("order-42", 2 * HOUR_MS).body("close\norder 42"),
    ])
    .await;

    for args in [&["status"][..], &["list"], &["show", "--id", noisy]] {
        let told = sidecar.ask(args).await;
        assert!(told.contains(r"\u{1b}[2J\u{9b}\u{202e}"), "{told}");
        assert!(!told.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{told:?}");
    }
    let shown = sidecar.ask(&["show", "--id", " order-42 "]).await;
    assert!(
        shown.contains("amq.default") && shown.ends_with("close\norder 42\n"),
        "{shown}"
    );
    assert_eq!(sidecar.ask_json(&["status"]).await["pending_messages"], 2);
    let first = sidecar.ask_json(&["list", "--limit", "1"]).await;
    let rest = ["list", "--cursor", first["next"].as_str().unwrap()];
    let rest = sidecar.ask_json(&rest).await;
    assert_eq!(
        (&rest["messages"][0]["id"], &rest["next"]),
        (&json!("order-42"), &json!(null))
    );
    let receipt = rest["messages"][0]["receipt"]
        .as_str()
        .unwrap()
        .to_uppercase();
    assert_eq!(
        sidecar.ask_json(&["show", &receipt]).await["id"],
        "order-42"
    );
    assert!(
        sidecar
            .refusal(&["show", "--id", "x"])
            .await
            .contains("no pending message")
    );
    assert!(
        sidecar
            .refusal(&["show", "--due-after", "now"])
            .await
            .contains("several")
    );
}

#[tokio::test]
async fn many_messages_are_moved_released_and_removed_by_filter_and_each_act_is_logged() {
    const EACH: usize = 1200;
    let mut rig = Rig::new().await;
    rig.fanout("mail").await;
    let message = |number: usize| {
        Message::to("q")
            .delay(HOUR_MS)
            .number(number)
            .body("private")
    };
    let mail = (0..EACH).map(|number| message(number).target("mail").number(number));
    rig.schedule(mail.chain((0..EACH).map(message))).await;
    let sidecar = &rig.sidecar;
    let changed = async |args: &[&str]| sidecar.ask_json(args).await["changed"].clone();

    for verb in ["cancel", "purge", "release"] {
        assert!(sidecar.refusal(&[verb]).await.contains("--all"));
        assert!(
            sidecar
                .refusal(&[verb, "--exchange", ""])
                .await
                .contains("amq.default")
        );
        assert!(
            sidecar
                .refusal(&[verb, "--all", "--id", ""])
                .await
                .contains("empty")
        );
        assert!(
            sidecar
                .refusal(&[verb, "--id", "x"])
                .await
                .contains("no pending message")
        );
        assert_eq!(changed(&[verb, "--all", "--dry-run"]).await, 2 * EACH);
    }
    assert_eq!(
        changed(&["reschedule", "--exchange", "mail", "--delay", "2d"]).await,
        EACH
    );
    assert_eq!(changed(&["cancel", "--due-before", "1d"]).await, EACH);
    assert_eq!(changed(&["purge", "--exchange", "amq.default"]).await, 0);
    assert_eq!(changed(&["release", "--routing-key", "q"]).await, EACH);
    assert_eq!(rig.inbox.numbers(EACH).await, Vec::from_iter(0..EACH));
    rig.assert_idle().await;

    assert_eq!(
        rig.sidecar.metric("xdelay_cancelled_total").await,
        EACH as f64
    );
    let logs = rig.sidecar.logs();
    for act in ["reschedule", "cancel", "release"] {
        let line = logs
            .lines()
            .find(|line| line.contains(&format!("act={act:?}")));
        assert!(
            line.is_some_and(|it| it.contains("caller=127.0.0.1")),
            "{act}: {logs}"
        );
    }
    assert!(!logs.contains("private"));
}

#[tokio::test]
async fn a_pause_holds_one_exchange_or_all_and_outlasts_a_crash() {
    let mut rig = Rig::new().await;
    rig.fanout("mail").await;
    rig.sidecar.ask(&["pause", "--exchange", "mail"]).await;
    rig.schedule([named("held", 0).target("mail")]).await;
    rig.assert_idle().await;
    rig.await_pending(1).await;
    rig.sidecar.restart().await;
    rig.assert_idle().await;
    assert!(rig.sidecar.ask(&["status"]).await.contains("paused"));
    rig.sidecar.ask(&["resume", "--exchange", "mail"]).await;
    assert_eq!(rig.inbox.next().await.text(), "held");

    rig.await_pending(0).await;
    rig.sidecar.ask(&["pause", "--exchange", "mail"]).await;
    rig.sidecar.ask(&["pause"]).await;
    rig.schedule([named("a", 0), named("b", HOUR_MS).target("mail")])
        .await;
    rig.sidecar.restart().await;
    let told = rig.sidecar.ask(&["release", "--id", "b"]).await;
    assert!(told.contains("xdelay resume"), "{told}");
    let refusal = rig.sidecar.refusal(&["resume", "--exchange", "mail"]).await;
    assert!(refusal.contains("all releases are paused"), "{refusal}");
    rig.inbox.assert_silent(Duration::from_millis(200)).await;
    assert_eq!(fields(&rig.sidecar.pending("").await, "id"), ["a", "b"]);
    rig.sidecar.ask(&["resume"]).await;
    rig.inbox.take(2).await;
}

#[tokio::test]
async fn a_command_that_finds_no_sidecar_says_what_to_give() {
    let mut rig = Rig::new().await;
    let empty = scratch_dir();
    let elsewhere = ["status", "--data-dir", empty.path().to_str().unwrap()];
    assert!(
        rig.sidecar
            .refusal(&elsewhere)
            .await
            .contains("XDELAY_ADMIN_TOKEN")
    );
    rig.sidecar.kill();
    let refusal = rig.sidecar.refusal(&["status"]).await;
    assert!(
        refusal.contains(&rig.sidecar.url("")) && refusal.contains("--url"),
        "{refusal}"
    );
}

#[tokio::test]
async fn a_slip_in_a_filter_changes_nothing() {
    let rig = Rig::new().await;
    rig.schedule([Message::to("").delay(HOUR_MS)]).await;
    for (args, told) in [
        (&["purge", "--routing-key", ""][..], "give --exchange too"),
        (&["dead", "replay", "--exchange", ""], "amq.default"),
        (&["purge", "--due-before", "20300131090000"], "after 2286"),
        (
            &["reschedule", "--all", "--until", "203001310900"],
            "before 2001",
        ),
    ] {
        assert!(rig.sidecar.refusal(args).await.contains(told), "{args:?}");
    }
    let call = format!("pause?exchange={}", "e".repeat(3000));
    assert_eq!(rig.sidecar.api("POST", &call, None).await.status, 400);
    let meant = ["purge", "--exchange", "amq.default", "--routing-key", ""];
    assert_eq!(rig.sidecar.ask_json(&meant).await["changed"], 1);
}
