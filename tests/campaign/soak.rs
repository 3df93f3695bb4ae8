//! Tests that neither memory nor the files grow under a long and steady load.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::deployment::Deployment;
use crate::{Plan, Traffic, setting};

const MESSAGES_A_SECOND: usize = 500;
/// The peak of the run's last third may exceed the peak of its middle third by this factor.
const GROWTH_MAX: f64 = 1.15;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: scripts/faults soak"]
async fn memory_and_files_stay_flat() {
    let plan = Plan {
        // The delays are long enough for messages to reach the store's tables on disk.
        max_delay_ms: 100_000,
        ..Plan::new(Vec::new(), 0, 0)
    };
    let mut deployment = Deployment::start(&plan).await;
    let traffic = Traffic::start(&deployment, &plan);
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    let mut samples = Vec::new();
    for minute in 1..=setting("XDELAY_TEST_MINUTES", 30) {
        for _ in 0..60 {
            seconds.tick().await;
            deployment
                .load
                .allowance
                .fetch_add(MESSAGES_A_SECOND, Relaxed);
        }
        let metrics = deployment.sidecars[0].metrics().await;
        let [memory, files, pending] = [
            "process_resident_memory_bytes",
            "xdelay_store_bytes",
            "xdelay_pending_messages",
        ]
        .map(|name| metrics.find(name).expect(name));
        let (memory, files) = (memory / 1e6, files / 1e6);
        println!("minute {minute}: memory {memory:.1} MB, files {files:.1} MB, {pending} pending");
        samples.push([memory, files]);
    }
    assert_eq!(traffic.finish(&mut deployment).await.duplicates, 0);
    let (middle, last) = samples[samples.len() / 3..].split_at(samples.len() / 3);
    for (column, name) in ["memory", "the files"].into_iter().enumerate() {
        let peak = |samples: &[[f64; 2]]| samples.iter().map(|it| it[column]).fold(0.0, f64::max);
        assert!(peak(last) <= peak(middle) * GROWTH_MAX, "{name} grew");
    }
}
