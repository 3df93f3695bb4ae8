//! These tests cover the intake while the store takes no new messages.

use crate::support::{HOUR_MS, Message, Rig, text};

fn with_id(id: &str) -> Message {
    Message::to("q").header("x-delay-id", text(id))
}

fn cancel(id: &str) -> Message {
    Message::to("q").header("x-delay-cancel", text(id))
}

#[tokio::test]
async fn cancels_go_on_behind_waiting_messages_and_do_not_overtake_their_own() {
    let mut rig = Rig::with(&["--max-store-bytes", "2MB"]).await;
    let large = with_id("large").delay(HOUR_MS).body(vec![0; 3 << 20]);
    rig.schedule([with_id("small").delay(HOUR_MS), large]).await;
    rig.sidecar.await_log("the store is full").await;

    let numbered = (0..100).map(|number| Message::to("q").number(number));
    let last = [
        with_id("waiting").delay(HOUR_MS),
        cancel("waiting"),
        cancel("small"),
    ];
    rig.client.send_all(numbered.chain(last)).await;
    rig.sidecar.await_metric("xdelay_cancelled_total", 1).await;
    assert_eq!(rig.sidecar.metric("xdelay_accepted_total").await, 2.0);

    // This cancel frees space in the store.
    rig.client.send(cancel("large")).await;
    assert_eq!(rig.inbox.numbers(100).await, Vec::from_iter(0..100));
    rig.assert_idle().await;
    rig.sidecar.await_metric("xdelay_cancelled_total", 3).await;
    assert_eq!(rig.sidecar.metric("xdelay_cancel_missed_total").await, 0.0);
    rig.await_pending(0).await;
}
