//! Holds what the polls have told the sidecar about the shim.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tokio::sync::watch;

use super::answer::{Answer, QueueRole, Queues};
use super::catch_up::ReleaseLimits;
use super::clocks::{Clocks, NodeTime, Now};
use crate::{clock, names};

#[derive(Debug, Default)]
pub struct Shim {
    pub release_limits: ReleaseLimits,
    known: watch::Sender<Known>,
    clocks: RwLock<Clocks>,
    /// The last poll that reached the broker ended at this time.
    polled_at: watch::Sender<Option<Instant>>,
}

#[derive(Debug, Default)]
struct Known {
    has_polled: bool,
    is_present: bool,
    /// The queues stay when the shim is disabled, because they may still hold messages.
    queues: BTreeMap<Arc<str>, Queues>,
    /// This map has the role of each queue that is named by a hash. An entry outlives its queue,
    /// whose expired messages may still come.
    hashed: BTreeMap<String, QueueRole>,
}

impl Shim {
    /// Returns true if the shim answered the last poll that reached the broker.
    pub fn is_present(&self) -> bool {
        self.known.borrow().is_present
    }

    /// Waits until the first poll has been answered, or has failed.
    pub async fn await_first_poll(&self) {
        let _ = self.known.subscribe().wait_for(|it| it.has_polled).await;
    }

    /// Waits until a poll that reached the broker has ended within the last `age_max`.
    pub async fn await_recent_poll(&self, age_max: Duration) {
        let is_recent = |at: &Option<Instant>| at.is_some_and(|it| it.elapsed() < age_max);
        let _ = self.polled_at.subscribe().wait_for(is_recent).await;
    }

    /// Returns a receiver that is notified when a queue, or the shim itself, comes or goes.
    pub fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.known.subscribe()
    }

    pub fn vhosts(&self) -> Vec<Arc<str>> {
        self.known.borrow().queues.keys().cloned().collect()
    }

    pub fn queues(&self, vhost: &str) -> Vec<String> {
        let known = self.known.borrow();
        let queues = known.queues.get(vhost).into_iter().flatten();
        queues.map(|(queue, _)| queue.clone()).collect()
    }

    pub fn role_of(&self, queue: &str) -> Option<QueueRole> {
        let exchange = queue.strip_prefix(names::SHIM_FOR_EXCHANGE_PREFIX);
        if exchange.is_none() && queue != names::SHIM {
            return self.known.borrow().hashed.get(queue).cloned();
        }
        Some(QueueRole {
            exchange: exchange.map(String::from),
            is_direct: exchange.is_none(),
            default_delay: None,
        })
    }

    /// Returns the time from which a delay counts, for a message that the broker took at `time`.
    pub fn start_ms(&self, time: NodeTime, arrival_ms: u64) -> u64 {
        self.clocks.read().latest_ms(time, now(arrival_ms))
    }

    /// Forgets a queue that turns out to be gone, until an answer lists it again.
    pub fn forget_queue(&self, vhost: &str, queue: &str) {
        self.known.send_if_modified(|known| {
            let queues = known.queues.get_mut(vhost);
            queues.is_some_and(|it| it.remove(queue).is_some())
        });
    }

    /// Records the end of a poll. The answer is `None` if the broker has no shim.
    pub fn on_poll(&self, answer: Option<Answer>) {
        let received_at = now(clock::arrival_ms());
        for time in answer.iter().flat_map(|it| &it.clocks) {
            self.clocks.write().sample(*time, received_at);
        }
        let vhosts = answer.iter().flat_map(|it| it.queues.keys());
        self.release_limits.on_poll(vhosts);
        self.known.send_if_modified(|known| {
            let was_present = std::mem::replace(&mut known.is_present, answer.is_some());
            let Some(Answer { queues, .. }) = answer else {
                return was_present;
            };
            if queues == known.queues {
                return !was_present;
            }
            for queues in queues.values() {
                let is_hashed = |queue: &str| !queue.starts_with(names::SHIM_FOR_EXCHANGE_PREFIX);
                let hashed = queues.iter().filter(|(queue, _)| is_hashed(queue));
                known
                    .hashed
                    .extend(hashed.map(|(queue, role)| (queue.clone(), role.clone())));
            }
            known.queues = queues;
            true
        });
        self.polled_at.send_replace(Some(received_at.instant));
        self.end_first_poll();
    }

    pub fn end_first_poll(&self) {
        let is_first = |known: &mut Known| !std::mem::replace(&mut known.has_polled, true);
        self.known.send_if_modified(is_first);
    }
}

fn now(wall_ms: u64) -> Now {
    let instant = Instant::now();
    Now { wall_ms, instant }
}
