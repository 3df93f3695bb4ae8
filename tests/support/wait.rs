//! This file waits for events, with a deadline that only a hang can reach.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// This timeout is long enough for a loaded machine, because no test asserts speed.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

/// Returns the timeout multiplied by `XDELAY_TEST_PATIENCE`, which is for long runs at a low
/// priority.
pub fn test_timeout() -> Duration {
    TEST_TIMEOUT * std::env::var("XDELAY_TEST_PATIENCE").map_or(1, |times| times.parse().unwrap())
}

/// Awaits `future`, and fails the test if it hangs.
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(test_timeout(), future)
        .await
        .unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Polls until `condition` holds.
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

/// Returns the wall clock's time as Unix milliseconds.
pub fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// Sleeps until an instant, for tests whose event is the passing of that instant.
pub async fn sleep_until_ms(instant: i64) {
    let remaining = u64::try_from(instant + 1 - now_ms()).unwrap_or(0);
    sleep(Duration::from_millis(remaining)).await;
}
