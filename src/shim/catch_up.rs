//! Keeps releases from overtaking the cancels that wait in the shim's queues after an outage.
//!
//! A delay counts from the publish. So a backlog can hold a message that is overdue, and behind it
//! the cancel that was sent in good time. Until a vhost's reader has stored the backlog that it
//! found at its start, the vhost releases only what was due when the last stored message was sent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::RwLock;

/// A limit lapses if no reader renews it for this long, so that a reader which cannot start or go
/// on holds nothing up.
const LIMIT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct ReleaseLimits(RwLock<Limits>);

#[derive(Debug)]
struct Limits {
    /// Until the first poll has ended, any vhost may have a backlog.
    all_wait_until: Option<Instant>,
    by_vhost: HashMap<Arc<str>, (u64, Instant)>,
}

/// A backlog has, for each queue, the number of messages to come and the time of the last one.
#[derive(Debug, Default)]
pub struct Backlog(BTreeMap<String, (u32, u64)>);

impl Default for ReleaseLimits {
    fn default() -> Self {
        Self(RwLock::new(Limits {
            all_wait_until: Some(Instant::now() + LIMIT_TIMEOUT),
            by_vhost: HashMap::default(),
        }))
    }
}

impl ReleaseLimits {
    /// Returns the latest due time that the vhost may release now, if there is a limit.
    pub fn of(&self, vhost: &str) -> Option<u64> {
        let limits = self.0.read();
        let all = limits.all_wait_until.map(|until| (0, until));
        let (limit_ms, until) = all.or_else(|| limits.by_vhost.get(vhost).copied())?;
        (Instant::now() < until).then_some(limit_ms)
    }

    pub fn set(&self, vhost: &Arc<str>, limit_ms: Option<u64>) {
        let (by_vhost, until) = (&mut self.0.write().by_vhost, Instant::now() + LIMIT_TIMEOUT);
        match limit_ms {
            Some(limit_ms) => by_vhost.insert(vhost.clone(), (limit_ms, until)),
            None => by_vhost.remove(vhost),
        };
    }

    pub fn end_first_poll(&self) {
        self.0.write().all_wait_until = None;
    }
}

impl Backlog {
    pub fn add_queue(&mut self, queue: String, messages: u32) {
        self.0
            .extend((messages > 0).then_some((queue, (messages, 0))));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns true if the delivery is part of the backlog.
    pub fn on_delivery(&mut self, queue: &str, sent_ms: Option<u64>) -> bool {
        let Some((left, last_ms)) = self.0.get_mut(queue) else {
            return false;
        };
        (*left, *last_ms) = (*left - 1, sent_ms.unwrap_or(*last_ms));
        if *left == 0 {
            self.0.remove(queue);
        }
        true
    }

    /// Returns the limit that holds once the deliveries so far are stored.
    pub fn limit_ms(&self) -> Option<u64> {
        self.0.values().map(|(_, last_ms)| *last_ms).min()
    }
}
