//! Keeps releases from overtaking the cancels that wait in the shim's queues after an outage.
//!
//! A delay counts from the publish. So a backlog can hold the cancel of a message that is overdue,
//! although that cancel was sent in good time. A vhost with queues of the shim therefore has a
//! limit on the due times that it releases, which only its reader moves:
//!
//! - While the reader runs with no backlog, it keeps the limit [`LEAD`] ahead of the clock.
//! - If the reader is lost or the process is frozen, the limit stays where it is.
//! - A new reader counts the backlog, and moves the limit to the time at which the last stored
//!   message of that backlog was sent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;

/// A reader that is away for less than this holds up no release.
pub const LEAD: Duration = Duration::from_secs(2);
/// A limit lapses once it has held up releases for this long, so that a reader which cannot start
/// does not stop its vhost.
const HOLD_MAX: Duration = Duration::from_secs(30);
/// The same holds for the wait for the first answer to a poll, which may never come.
const FIRST_POLL_HOLD_MAX: Duration = Duration::from_secs(3);
/// A lane that is held up asks again much sooner than this, unless it has lost the broker.
const ASK_GAP_MAX: Duration = Duration::from_secs(1);
/// A backlog ends if none of its messages comes for this long, since they may have expired.
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct ReleaseLimits(Mutex<Limits>);

#[derive(Debug)]
struct Limits {
    /// Until a poll has reached the broker, any vhost may have a backlog.
    before_first_poll: Option<Limit>,
    by_vhost: HashMap<Arc<str>, Limit>,
}

#[derive(Debug, Default)]
struct Limit {
    due_ms: u64,
    /// Only the time in which a lane could have released counts here.
    held_for: Duration,
    asked_at: Option<Instant>,
}

/// A backlog has, for each queue, the number of messages to come and the time of the last one.
#[derive(Debug)]
pub struct Backlog {
    queues: BTreeMap<String, (u32, u64)>,
    delivered_at: Instant,
}

impl Default for ReleaseLimits {
    fn default() -> Self {
        Self(Mutex::new(Limits {
            before_first_poll: Some(Limit::default()),
            by_vhost: HashMap::default(),
        }))
    }
}

impl ReleaseLimits {
    /// Returns the latest due time that the vhost may release, if that is before `now_ms`.
    pub fn of(&self, vhost: &str, now_ms: u64) -> Option<u64> {
        let limits = &mut *self.0.lock();
        let (limit, hold_max) = match &mut limits.before_first_poll {
            Some(limit) => (limit, FIRST_POLL_HOLD_MAX),
            None => (limits.by_vhost.get_mut(vhost)?, HOLD_MAX),
        };
        (limit.due_ms < now_ms && limit.holds(Instant::now(), hold_max)).then_some(limit.due_ms)
    }

    pub fn set(&self, vhost: &Arc<str>, due_ms: u64) {
        let limit = Limit {
            due_ms,
            ..Limit::default()
        };
        self.0.lock().by_vhost.insert(vhost.clone(), limit);
    }

    /// Moves the vhost's limit to `due_ms`, unless it is later already.
    pub fn raise(&self, vhost: &Arc<str>, due_ms: u64) {
        let limits = &mut self.0.lock().by_vhost;
        let limit = limits.entry(vhost.clone()).or_default();
        if due_ms > limit.due_ms {
            (limit.due_ms, limit.held_for) = (due_ms, Duration::ZERO);
        }
    }

    /// Lets the vhost release everything, because no reader here will store its backlog.
    pub fn lift(&self, vhost: &str) {
        self.0.lock().by_vhost.remove(vhost);
    }

    /// Takes the vhosts that a poll has found queues in. At the first poll, each may have a backlog.
    pub fn on_poll<'a>(&self, vhosts: impl Iterator<Item = &'a Arc<str>>) {
        let mut limits = self.0.lock();
        if limits.before_first_poll.take().is_some() {
            let held = vhosts.map(|vhost| (vhost.clone(), Limit::default()));
            limits.by_vhost.extend(held);
        }
    }
}

impl Limit {
    fn holds(&mut self, now: Instant, hold_max: Duration) -> bool {
        let gap = self.asked_at.replace(now).map(|at| now - at);
        self.held_for += gap.filter(|&it| it < ASK_GAP_MAX).unwrap_or_default();
        self.held_for < hold_max
    }
}

impl Backlog {
    /// Takes each queue with the number of its messages.
    pub fn new(depths: Vec<(String, u32)>) -> Self {
        let filled = depths.into_iter().filter(|(_, messages)| *messages > 0);
        Self {
            queues: filled.map(|(queue, it)| (queue, (it, 0))).collect(),
            delivered_at: Instant::now(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Returns true if the delivery is part of the backlog.
    pub fn on_delivery(&mut self, queue: &str, sent_ms: Option<u64>) -> bool {
        let Some((left, last_ms)) = self.queues.get_mut(queue) else {
            return false;
        };
        self.delivered_at = Instant::now();
        (*left, *last_ms) = (*left - 1, sent_ms.unwrap_or(*last_ms));
        if *left == 0 {
            self.queues.remove(queue);
        }
        true
    }

    pub fn end_if_stale(&mut self) {
        if self.delivered_at.elapsed() > BACKLOG_TIMEOUT {
            self.queues.clear();
        }
    }

    /// Returns the limit that holds once the deliveries so far are stored.
    pub fn limit_ms(&self, now_ms: u64) -> u64 {
        let oldest_ms = self.queues.values().map(|(_, last_ms)| *last_ms).min();
        oldest_ms.unwrap_or(now_ms + LEAD.as_millis() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_lapses_by_the_time_in_which_it_has_held_up_a_lane() {
        let (mut limit, start) = (Limit::default(), Instant::now());
        let mut holds = |ms| limit.holds(start + Duration::from_millis(ms), HOLD_MAX);
        assert!((0..20_000).step_by(20).all(&mut holds));
        // The lane has lost the broker for an hour.
        assert!((3_600_000..3_610_000).step_by(20).all(&mut holds));
        assert!(!holds(3_610_100));
        assert!(!holds(7_200_000));
    }
}
