//! This file holds the queue that tells release when to claim from which target.
//!
//! The entries are hints, and one too many costs only an empty claim. A store adds every target
//! that has messages when it starts to serve that target, and the due time of every message that it
//! adds or unclaims.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::clock;
use crate::message::Target;

/// Timers run on monotonic time, so a step of the wall clock is noticed only after a sleep ends.
const MAX_SLEEP: Duration = Duration::from_secs(1);
/// The runtime's timers can be this late, because they count in milliseconds and round twice. A
/// thread's own sleep is exact.
const TIMER_INACCURACY: Duration = Duration::from_millis(2);

#[derive(Debug, Default)]
pub struct WakeQueue {
    entries: Mutex<Entries>,
    first_changed: Notify,
}

#[derive(Debug, Default)]
struct Entries {
    by_target: HashMap<Target, u64>,
    by_time: BTreeSet<(u64, Target)>,
}

impl WakeQueue {
    /// Makes [`Self::next`] return the target no later than `due_ms`.
    pub fn wake_at(&self, target: &Target, due_ms: u64) {
        let Entries { by_target, by_time } = &mut *self.entries.lock();
        if by_target.get(target).is_some_and(|&known| known <= due_ms) {
            return;
        }
        if let Some(later) = by_target.insert(target.clone(), due_ms) {
            by_time.remove(&(later, target.clone()));
        }
        if by_time.first().is_none_or(|(first, _)| due_ms < *first) {
            self.first_changed.notify_one();
        }
        by_time.insert((due_ms, target.clone()));
    }

    /// Waits until a target's time has come, and takes it off the queue. This method is cancel
    /// safe.
    pub async fn next(&self) -> Target {
        // The exact sleep is used only after an idle wait. In a steady stream a late timer is
        // welcome, because it makes for larger batches.
        let mut was_idle = false;
        loop {
            let wait = match self.pop_due(clock::now_ms()) {
                Ok(target) => return target,
                Err(Some(due_ms)) => clock::until(due_ms).min(MAX_SLEEP),
                Err(None) => Duration::MAX,
            };
            if wait > TIMER_INACCURACY {
                was_idle = timeout(wait - TIMER_INACCURACY, self.first_changed.notified())
                    .await
                    .is_err();
            } else if was_idle {
                let _ = spawn_blocking(move || std::thread::sleep(wait)).await;
            } else {
                let _ = timeout(wait, self.first_changed.notified()).await;
            }
        }
    }

    /// Removes and returns a target that is due. Otherwise the error holds the next time in the
    /// queue, if there is one.
    pub fn pop_due(&self, now_ms: u64) -> Result<Target, Option<u64>> {
        let Entries { by_target, by_time } = &mut *self.entries.lock();
        let &(due_ms, _) = by_time.first().ok_or(None)?;
        if due_ms > now_ms {
            return Err(Some(due_ms));
        }
        let (_, target) = by_time.pop_first().ok_or(None)?;
        by_target.remove(&target);
        Ok(target)
    }
}
