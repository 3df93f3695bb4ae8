//! Keeps count of the bytes that are pending for each exchange with a `max_bytes`.
//!
//! The count is the store's, read ten times a second, plus what this instance has admitted since. An
//! exchange is full from its `max_bytes` on, so the message that crosses the limit is still taken.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::lookup::Policies;
use crate::message::{Invalid, Target};
use crate::store::{Store, StoreError};

const PERIOD: Duration = Duration::from_millis(100);

pub struct Quotas {
    store: Store,
    policies: Arc<Policies>,
    usage: Mutex<HashMap<Target, Usage>>,
    /// One read of the store runs at a time.
    reading: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Usage {
    bytes: u64,
    /// These bytes have been admitted since the current read of the store began.
    recent_bytes: u64,
}

impl Quotas {
    pub fn new(store: Store, policies: Arc<Policies>) -> Self {
        Self {
            store,
            policies,
            usage: Mutex::default(),
            reading: Default::default(),
        }
    }

    /// Refuses a message if the target is full, or would be with `ahead_bytes` more.
    pub fn check(&self, target: &Target, max_bytes: u64, ahead_bytes: u64) -> Result<(), Invalid> {
        let bytes = self.usage.lock().get(target).map_or(0, |it| it.bytes);
        if bytes + ahead_bytes < max_bytes {
            return Ok(());
        }
        Err(Invalid(format!(
            "the exchange {:?} has reached its quota, the policy's max_bytes of {max_bytes}: send again when messages have been released, or raise it",
            target.exchange
        )))
    }

    /// Counts a message that is about to be stored.
    pub fn add(&self, target: &Target, bytes: u64) {
        let mut usage = self.usage.lock();
        let usage = usage.entry(target.clone()).or_default();
        usage.bytes += bytes;
        usage.recent_bytes += bytes;
    }

    /// Returns the targets that are full.
    pub fn full(&self) -> Vec<Target> {
        let usage = self.usage.lock();
        let is_full = |(target, usage): &(&Target, &Usage)| {
            let max_bytes = self.policies.for_exchange(target).max_bytes;
            max_bytes.is_some_and(|max_bytes| usage.bytes >= max_bytes)
        };
        usage
            .iter()
            .filter(is_full)
            .map(|it| it.0.clone())
            .collect()
    }

    /// Reads the store's counts.
    pub async fn refresh(&self) -> Result<(), StoreError> {
        let _reading = self.reading.lock().await;
        if !self.policies.has_quota() {
            self.usage.lock().clear();
            return Ok(());
        }
        self.usage
            .lock()
            .values_mut()
            .for_each(|it| it.recent_bytes = 0);
        let mut stored = self.store.target_bytes().await?;
        stored.retain(|(target, _)| self.policies.for_exchange(target).max_bytes.is_some());
        let mut usage = self.usage.lock();
        usage.retain(|_, it| it.recent_bytes > 0);
        usage.values_mut().for_each(|it| it.bytes = it.recent_bytes);
        for (target, bytes) in stored {
            usage.entry(target).or_default().bytes += bytes;
        }
        Ok(())
    }

    pub async fn keep_refreshing(self: Arc<Self>) {
        let mut changes = self.store.config().subscribe();
        loop {
            // While the store is away, the last counts stay.
            let _ = self.refresh().await;
            match self.policies.has_quota() {
                true => sleep(PERIOD).await,
                false => drop(changes.changed().await),
            }
        }
    }
}
