//! When to look at which target.
//!
//! These are hints: one too many costs an empty claim. A store posts every target that has
//! messages when it starts to serve it, and the due time of whatever it adds or puts back.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::clock;
use crate::message::Target;

/// Timers run on monotonic time, so a step of the wall clock is noticed only on waking.
const MAX_SLEEP: Duration = Duration::from_secs(1);
/// How late the runtime's timers can be, since they count in milliseconds and round twice. A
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
    /// Asks for a look at `target` no later than `due_ms`.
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

    /// Waits until a target's time has come, and takes it off the agenda. Cancel safe.
    pub async fn next(&self) -> Target {
        // In a steady stream a late timer is welcome, since it gathers messages.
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

    /// A target that is due, or else the time when one will be.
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
