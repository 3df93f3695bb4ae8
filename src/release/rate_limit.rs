//! The rate limit spreads a target's releases out to its release rate.

use std::time::Duration;

use tokio::time::Instant;

/// Timers are coarse, so each burst carries the messages that the rate allows in this much time.
const BURST: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct RateLimit {
    pub rate: Option<f64>,
    /// No message may be sent before this instant.
    pub next_at: Instant,
}

impl RateLimit {
    pub fn new(rate: Option<f64>, now: Instant) -> Self {
        Self { rate, next_at: now }
    }

    /// Returns the largest number of messages in one burst.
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
