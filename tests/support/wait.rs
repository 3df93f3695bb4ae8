//! Waiting for events, with a deadline that only a hang can reach.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// Long enough for a loaded machine: no test asserts speed.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

/// `XDELAY_TEST_PATIENCE` multiplies it, for long runs at a low priority.
pub fn test_timeout() -> Duration {
    TEST_TIMEOUT * std::env::var("XDELAY_TEST_PATIENCE").map_or(1, |times| times.parse().unwrap())
}

/// Awaits `future`, and fails the test if it hangs.
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(test_timeout(), future)
        .await
        .unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Asks until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    within(what, async {
        let mut pause = Duration::from_millis(10);
        while !condition().await {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(200));
        }
    })
    .await;
}

/// The wall clock, as Unix milliseconds.
pub fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// For tests whose event is the passing of an instant.
pub async fn sleep_until_ms(instant: i64) {
    let remaining = u64::try_from(instant + 1 - now_ms()).unwrap_or(0);
    sleep(Duration::from_millis(remaining)).await;
}
