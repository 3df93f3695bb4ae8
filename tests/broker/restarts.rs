//! In these tests the sidecar is killed, stopped, started twice, and has its clock stepped.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn repeated_kills_under_load_lose_nothing_and_release_nothing_early() {
    const KILLS: usize = 8;
    const ROUND: usize = 1_000;
    let mut rig = Rig::new().await;
    let mut random = fastrand::Rng::with_seed(9);
    let mut earliest = Vec::new();
    for round in 0..KILLS {
        let mut delays = random.fork();
        let messages = (round * ROUND..).take(ROUND).map(|n| {
            let delay = delays.i64(0..1_200);
            earliest.push(now_ms() + delay);
            Message::to("q").delay(delay).number(n)
        });
        let kill = async {
            tokio::time::sleep(Duration::from_millis(random.u64(20..400))).await;
            rig.sidecar.restart().await;
        };
        tokio::join!(rig.client.send_all(messages), kill);
    }

    let mut seen = vec![false; earliest.len()];
    let mut by_receipt = HashMap::new();
    let mut missing = seen.len();
    while missing > 0 {
        let arrival = rig.inbox.next().await;
        let n = arrival.number();
        assert!(arrival.at_ms() >= earliest[n], "early: {arrival:?}");
        arrival.assert_not_early();
        let receipt = arrival.header_text("x-delayed-receipt").to_owned();
        assert_eq!(*by_receipt.entry(receipt).or_insert(n), n);
        let names = ["x-delay", "x-delayed-due", "x-delayed-receipt"];
        assert_eq!(arrival.header_names(), names);
        missing -= usize::from(!std::mem::replace(&mut seen[n], true));
    }
    rig.await_pending(0).await;
    assert_eq!(rig.client.depth(DEAD_LETTERS).await, 0);
}

#[tokio::test]
async fn sigterm_under_load_duplicates_nothing() {
    const STOPS: usize = 4;
    const ROUND: usize = 1_500;
    let mut rig = Rig::new().await;
    let mut numbers = Vec::new();
    for round in 0..STOPS {
        let message = |n: usize| Message::to("q").delay(n as i64 % 100).number(n);
        let messages = (round * ROUND..).take(ROUND).map(message);
        let stop = async {
            // Some messages of this round have arrived, so the rest are at every stage of release.
            while numbers.last().is_none_or(|&n| n < round * ROUND) {
                numbers.push(rig.inbox.next().await.number());
            }
            assert!(rig.sidecar.terminate().await.success());
            rig.sidecar.restart().await;
        };
        tokio::join!(rig.client.send_all(messages), stop);
    }
    let marker = Message::to("q").delay(100).body("marker");
    rig.client.send(marker).await;
    numbers.extend(rig.inbox.before("marker").await.iter().map(Arrival::number));
    numbers.sort_unstable();
    assert_eq!(numbers.len(), STOPS * ROUND);
    assert!(numbers.into_iter().eq(0..STOPS * ROUND));
}

#[tokio::test]
async fn sigterm_ends_the_sidecar_even_if_the_broker_is_silent() {
    let vhost = Vhost::new().await;
    let proxy = Proxy::to(vhost.port).await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost.via(proxy.port))).await;
    let due = now_ms() + 1_000;
    rig.schedule([Message::to("q").until(due).body("kept")])
        .await;
    proxy.black_hole();
    sleep_until_ms(due + 100).await;
    assert!(rig.sidecar.terminate().await.success());
    proxy.cut();
    rig.sidecar.restart().await;
    assert_eq!(rig.inbox.next().await.text(), "kept");
}

#[tokio::test]
async fn a_stored_message_is_acked_and_survives_with_exact_gauges() {
    let mut rig = Rig::new().await;
    let held = (0..100).map(|_| Message::to("q").delay(HOUR_MS).body([0; 100]));
    rig.schedule(held).await;
    rig.assert_idle().await;
    rig.await_pending(100).await;
    let bytes = rig.sidecar.metric("xdelay_pending_bytes").await;
    assert!(bytes >= 10_000.0);
    assert!(rig.sidecar.terminate().await.success());
    // Nothing went back to the intake, so no consumer timeout limits a delay.
    assert_eq!(rig.client.depth(INTAKE).await, 0);

    for _stopped_then_killed in 0..2 {
        rig.sidecar.restart().await;
        let metrics = rig.sidecar.metrics().await;
        assert_eq!(metrics.sum("xdelay_pending_messages"), 100.0);
        assert_eq!(metrics.sum("xdelay_pending_bytes"), bytes);
    }
}

#[tokio::test]
async fn a_second_sidecar_with_another_store_takes_nothing_and_says_why() {
    let mut rig = Rig::new().await;
    let mut second = Sidecar::on(&rig.vhost).spawn();
    second.await_log("another store").await;
    assert!(second.unready().await.contains("another store"));
    let held = (0..200).map(|_| Message::to("q").delay(HOUR_MS));
    rig.schedule(held).await;
    assert_eq!(second.metric("xdelay_accepted_total").await, 0.0);
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_data_folder_serves_one_process_at_a_time() {
    let mut rig = Rig::local(&[]).await;
    let folder = rig.sidecar.setup.data_dir.clone();
    let mut second = Sidecar::on(&rig.vhost).data_dir(&folder).spawn();
    assert!(!second.process.exited().await.success());
    let log = second.logs();
    assert_eq!(log.lines().count(), 1, "{log}");
    assert!(
        log.contains(folder.to_str().unwrap()) && log.contains("another"),
        "{log}"
    );
    rig.assert_idle().await;
}

/// This sidecar's wall clock is `step`ped by libfaketime, and its monotonic clock is left alone. It
/// uses the local store, because on PostgreSQL it would follow the database's clock.
async fn rig_with_clock(clock: &Path) -> Rig {
    step(clock, 0);
    let vhost = Vhost::new().await;
    let setup = Sidecar::on(&vhost)
        .local()
        .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
        .env("FAKETIME_TIMESTAMP_FILE", clock)
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    Rig::start(&vhost, setup).await
}

/// Sets the fake clock's distance from the real one.
fn step(clock: &Path, hours: i64) {
    let next = clock.with_extension("next");
    fs::write(&next, format!("{hours:+}h\n")).unwrap();
    fs::rename(next, clock).unwrap();
}

#[tokio::test]
async fn steps_of_the_clock_make_nothing_early_and_stall_nothing() {
    let dir = scratch_dir();
    let clock = dir.path().join("clock");
    let mut rig = rig_with_clock(&clock).await;
    let in_hours = |n: usize| Message::to("q").delay(n as i64 * HOUR_MS).number(n);
    rig.schedule([3, 1, 200, 2, 30].map(in_hours)).await;

    step(&clock, 4);
    assert_eq!(rig.inbox.numbers(3).await, [1, 2, 3]);
    rig.assert_idle().await;

    // The clock goes back, so the next two messages are due before times that the store has passed.
    step(&clock, -48);
    rig.schedule([6, 5].map(in_hours)).await;
    rig.assert_idle().await;
    assert!(rig.sidecar.terminate().await.success());
    rig.sidecar.restart().await;
    rig.assert_idle().await;

    step(&clock, 31);
    assert_eq!(rig.inbox.numbers(3).await, [5, 6, 30]);
    rig.assert_idle().await;
    rig.await_pending(1).await;
}

#[tokio::test]
async fn a_clock_that_was_a_year_ahead_leaves_no_doubt_after_a_later_kill() {
    let dir = scratch_dir();
    let clock = dir.path().join("clock");
    let mut rig = rig_with_clock(&clock).await;
    step(&clock, 365 * 24);
    rig.assert_idle().await;
    step(&clock, 0);

    let waiting = Message::to("q").delay(HOUR_MS);
    let waiting = waiting.header("x-delay-id", text("waiting"));
    rig.schedule([waiting, Message::to("q").delay(300)]).await;
    rig.inbox.next().await;
    rig.await_pending(1).await;
    rig.sidecar.restart().await;
    rig.sidecar.ask(&["cancel", "--id", "waiting"]).await;
    rig.await_pending(0).await;
}

#[tokio::test]
async fn what_fell_due_during_a_stop_is_released_unless_it_is_too_late() {
    let dir = scratch_dir();
    let clock = dir.path().join("clock");
    let mut rig = rig_with_clock(&clock).await;
    let message = |lateness| {
        let message = Message::to("q").delay(HOUR_MS).body(lateness);
        message.header("x-delay-max-lateness", text(lateness))
    };
    let unlimited = Message::to("q").delay(HOUR_MS).body("any");
    rig.schedule([message("30m"), message("2h"), unlimited])
        .await;
    assert!(rig.sidecar.terminate().await.success());

    step(&clock, 2);
    rig.sidecar.restart().await;
    assert_eq!(rig.inbox.next().await.text(), "2h");
    assert_eq!(rig.inbox.next().await.text(), "any");
    let letter = rig.client.dead_letters().await.next().await;
    assert_eq!(letter.text(), "30m");
    assert_eq!(letter.header_text("x-delayed-reason"), "too-late");
}

#[tokio::test]
async fn the_store_levels_off_when_it_is_filled_and_drained_ten_times() {
    const COUNT: usize = 50;
    let dir = scratch_dir();
    let clock = dir.path().join("clock");
    let mut rig = rig_with_clock(&clock).await;
    let mut sizes = Vec::new();
    for round in 1..=10 {
        let message = Message::to("q").delay(HOUR_MS).body(vec![7; 400_000]);
        rig.schedule(vec![message; COUNT]).await;
        sizes.push(rig.sidecar.metric("xdelay_store_bytes").await);
        step(&clock, 2 * round);
        rig.inbox.take(COUNT).await;
        rig.await_pending(0).await;
    }
    // 200 MB went through. Two journals and two rounds in the tables are about half of that.
    assert!(sizes.iter().all(|&bytes| bytes < 130e6), "{sizes:?}");
}
