//! Spreading a target's releases out to `--release-rate`.

use std::time::Duration;

use tokio::time::Instant;

/// Timers are coarse, so messages go in bursts of this much time.
const BURST: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct RateLimit {
    rate: Option<f64>,
    /// Nothing goes out before this.
    pub next_at: Instant,
}

impl RateLimit {
    pub fn new(rate: Option<f64>, now: Instant) -> Self {
        Self { rate, next_at: now }
    }

    /// The most messages in one go.
    pub fn burst(&self) -> usize {
        self.rate.map_or(usize::MAX, |rate| {
            (rate * BURST.as_secs_f64()).ceil() as usize
        })
    }

    pub fn spend(&mut self, messages: usize, now: Instant) {
        if let Some(rate) = self.rate {
            let start = self.next_at.max(now.checked_sub(BURST).unwrap_or(now));
            self.next_at = start + Duration::from_secs_f64(messages as f64 / rate);
        }
    }
}
