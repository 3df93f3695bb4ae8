//! This file has what the sidecar's long-lived connections share: each is opened when it is first
//! needed, opened again after it has ended, and not retried at once after a failure.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{BrokerError, Connection};

/// Returns an endless series of growing pauses, for use between attempts to connect.
pub fn backoff() -> impl Iterator<Item = Duration> + Send {
    ExponentialBuilder::new()
        .with_jitter()
        .without_max_times()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(2))
        .build()
}

/// A `LazyConnection` holds at most one connection, with a `T` that is valid for that one only.
pub(super) struct LazyConnection<T>(Mutex<Option<(Connection, T)>>);

impl<T> Default for LazyConnection<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> LazyConnection<T> {
    /// Returns the connection if it is open, and otherwise awaits `open`, one caller at a time.
    pub async fn get_or_open(
        &self,
        open: impl Future<Output = Result<(Connection, T), BrokerError>>,
    ) -> Result<(Connection, T), BrokerError> {
        let mut current = self.0.lock().await;
        current.take_if(|(connection, _)| connection.close_reason().is_some());
        match &*current {
            Some(open) => Ok(open.clone()),
            None => Ok(current.insert(open.await?).clone()),
        }
    }

    pub async fn close(&self) {
        if let Some((connection, _)) = self.0.lock().await.take() {
            connection.close().await;
        }
    }
}

/// A `RetryPause` remembers why an attempt to connect failed, until the next attempt is allowed.
#[derive(Default)]
pub(super) struct RetryPause(Option<(BrokerError, Instant)>);

impl RetryPause {
    pub fn after(error: &BrokerError, pause: Duration) -> Self {
        Self(Some((error.clone(), Instant::now() + pause)))
    }

    /// Fails with the last attempt's error while the pause lasts.
    pub fn check(&self) -> Result<(), BrokerError> {
        match &self.0 {
            Some((error, end)) if Instant::now() < *end => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub fn remaining(&self) -> Duration {
        let end = self.0.as_ref().map(|(_, end)| *end);
        end.map_or(Duration::ZERO, |end| end - Instant::now())
    }
}
