//! These tests cover the command `reschedule`.

use serde_json::json;

use super::{fields, named};
use crate::support::*;

async fn due_times(sidecar: &Sidecar) -> Vec<(String, i64)> {
    let listing = sidecar.ask_json(&["list", "--limit", "10000"]).await;
    let messages = listing["messages"].as_array().unwrap();
    let times = fields(messages, "due").into_iter();
    let times = times.map(|due| due.parse::<jiff::Timestamp>().unwrap().as_millisecond());
    let ids = fields(messages, "id").into_iter().map(String::from);
    ids.zip(times).collect()
}

#[tokio::test]
async fn an_unclear_or_past_time_moves_nothing() {
    let rig = Rig::new().await;
    rig.schedule([named("a", HOUR_MS), named("b", 1400 * HOUR_MS)])
        .await;
    let sidecar = &rig.sidecar;
    let before = sidecar.pending("").await;
    for (flag, told) in [
        ("--delay=+1h", "--by"),
        ("--until=+1h", "--by"),
        ("--delay=30", "unit"),
        ("--delay=0", "unit"),
        ("--by=30", "unit"),
        ("--delay=1M", "not M"),
        ("--delay=-1h", "past"),
        ("--until=2020-01-01T00:00:00Z", "past"),
        ("--until=0", "past"),
        ("--by=-2h", "past"),
        ("--by=3650d", "longest delay"),
    ] {
        let refusal = sidecar.refusal(&["reschedule", "--all", flag]).await;
        assert!(refusal.contains(told), "{flag}: {refusal}");
    }
    for query in ["due=+1h", "due=%2B1h", "due=-1h", "by=30", "due=1h&by=1h"] {
        let call = format!("reschedule?all=true&{query}");
        assert_eq!(
            sidecar.api("POST", &call, None).await.status,
            400,
            "{query}"
        );
    }
    let one = format!("messages/{}", fields(&before, "receipt")[0]);
    for patch in [
        json!({ "due": "+1h" }),
        json!({ "due": 1_600_000_000 }),
        json!({ "by": 30 }),
        json!({ "by": "-2h" }),
    ] {
        assert_eq!(sidecar.api("PATCH", &one, Some(patch)).await.status, 400);
    }
    assert_eq!(sidecar.pending("").await, before);

    let shifted = sidecar
        .api("PATCH", &one, Some(json!({ "by": "2h" })))
        .await;
    assert_eq!(shifted.status, 200, "{shifted:?}");
    let window = sidecar.pending("due_after=150m&due_before=181m").await;
    assert_eq!(fields(&window, "id"), ["a"]);
}

#[tokio::test]
async fn a_shift_moves_each_of_thousands_once_and_keeps_their_order() {
    const COUNT: i64 = 2500;
    let rig = Rig::with(&["--max-delay", "30d"]).await;
    let start = now_ms() + HOUR_MS;
    // The messages are accepted latest first, and in pairs that are due together.
    let message = |n: i64| named(&n.to_string(), 0).until(start + (COUNT - n) / 2 * 60_000);
    rig.schedule((0..COUNT).map(message)).await;
    let sidecar = &rig.sidecar;
    let mut expected = due_times(sidecar).await;

    // Only the last message would pass the longest delay.
    let too_far = ["reschedule", "--all", "--by", "700h"];
    assert!(sidecar.refusal(&too_far).await.contains("longest delay"));
    for (by, shift_ms) in [("+90s", 90_000), ("-30m", -1_800_000)] {
        let shift = ["reschedule", "--all", "--by", by];
        let rehearsal = sidecar
            .ask_json(&[&shift[..], &["--dry-run"]].concat())
            .await;
        assert_eq!(rehearsal["changed"], COUNT);
        assert_eq!(sidecar.ask_json(&shift).await["changed"], COUNT);
        expected.iter_mut().for_each(|(_, due)| *due += shift_ms);
        assert!(due_times(sidecar).await == expected, "{by}");
    }
}
