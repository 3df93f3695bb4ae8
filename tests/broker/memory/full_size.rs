//! These tests run the memory loads at full size. `scripts/faults memory` gives the sidecar 256 MiB
//! for each test.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::{MIB, loads};
use crate::gateway::{Gated, later};
use crate::support::*;

/// Runs the loads side by side. The posts are sent anew for as long as the others last.
async fn run(connections: usize, workers: usize, posts: usize) {
    let mut gated = Gated::new().await;
    let (sidecar, is_done) = (&gated.sidecar, Cell::new(false));
    let resident = async || sidecar.metric("process_resident_memory_bytes").await as usize;
    let clients = async {
        let idle = loads::idle_connections(&gated.gateway, connections, 100).await;
        if workers > 0 {
            loads::workers(&gated, workers, 300, || ()).await;
        }
        tokio::time::sleep(Duration::from_secs(6)).await;
        let at_rest = resident().await;
        is_done.set(true);
        (idle, at_rest)
    };
    let posting = async {
        while !is_done.get() {
            let _sockets = loads::unfinished_posts(sidecar, posts).await;
            tokio::time::sleep(Duration::from_secs(4)).await;
        }
    };
    let watching = async {
        let (mut peak, mut slowest, mut probes) = (0, Duration::ZERO, 0);
        while !is_done.get() {
            let start = Instant::now();
            assert_eq!(sidecar.get("/healthz").await.status, 200);
            (slowest, probes) = (slowest.max(start.elapsed()), probes + 1);
            peak = peak.max(resident().await);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        (peak, slowest, probes)
    };
    let ((_idle, at_rest), (), (peak, slowest, probes)) = tokio::join!(clients, posting, watching);
    println!(
        "{} MiB at most, {} MiB at the end; the slowest of {probes} answers of /healthz took {slowest:.0?}",
        peak / MIB,
        at_rest / MIB,
    );
    assert!(peak < 256 * MIB);
    assert!(gated.sidecar.terminate().await.success());
}

#[tokio::test]
#[ignore = "long: scripts/faults memory"]
async fn idle_connections() {
    run(5000, 0, 0).await;
}

#[tokio::test]
#[ignore = "long: scripts/faults memory"]
async fn workers() {
    run(0, 50, 0).await;
}

#[tokio::test]
#[ignore = "long: scripts/faults memory"]
async fn posts() {
    run(0, 0, 600).await;
}

#[tokio::test]
#[ignore = "long: scripts/faults memory"]
async fn all_at_once() {
    run(5000, 50, 600).await;
}

/// Each new routing key needs a check, and each check reads further ahead.
#[tokio::test]
#[ignore = "long: scripts/faults memory"]
async fn a_publisher_that_never_reads_its_deliveries_is_closed_at_the_limit() {
    let mut gated = Gated::new().await;
    let job = later().body(vec![0; MIB]);
    gated.direct.send_all(vec![job; 250]).await;
    let mut bare = loads::connect(&gated.gateway).await;
    bare.call(methods::consume("q")).await.unwrap();
    let publishing = async {
        for key in 0.. {
            let retry = Message::to(&key.to_string()).through("later");
            bare.publish(retry.delay(HOUR_MS).body(vec![0; 300_000]));
            if bare.try_flush().await.is_err() {
                break;
            }
        }
    };
    within("the close", publishing).await;
    gated.sidecar.await_log("set a prefetch limit").await;
    eventually("the jobs", async || gated.direct.depth("q").await == 250).await;
    assert!(gated.sidecar.terminate().await.success());
}
