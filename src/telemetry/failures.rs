//! Remembers the latest failed releases of this instance, from which `status` tells which targets
//! are failing.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::clock;
use crate::message::{Receipt, Target};

/// Publishers choose the names of targets, so beyond this number the target that failed longest ago
/// is forgotten.
const TARGETS_MAX: usize = 256;
const RECEIPTS_MAX: usize = 4;

#[derive(Default)]
pub struct ReleaseFailures {
    targets: Mutex<HashMap<Target, TargetFailures>>,
    /// This map says for each vhost why there is no channel to release on.
    connections: Mutex<HashMap<Arc<str>, String>>,
    stalls: Mutex<HashMap<Target, Stall>>,
}

/// A stall describes a target's releases that the broker neither confirms nor refuses.
#[derive(Clone)]
pub struct Stall {
    pub messages: usize,
    /// This field and the routing key describe the release that has waited longest.
    pub waited: Duration,
    pub routing_key: String,
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "stalled for {} s with {} unconfirmed, the first with the routing key {:?}: \
             a queue that it leads to may have no majority",
            self.waited.as_secs(),
            self.messages,
            self.routing_key,
        )
    }
}

#[derive(Clone, Default)]
pub struct TargetFailures {
    /// This field and `at_ms` describe the latest failure.
    pub error: String,
    pub at_ms: u64,
    /// These receipts name the latest messages that failed, newest first.
    pub receipts: Vec<Receipt>,
    /// If the latest failure made a dead letter, this is the target's count of confirmed releases
    /// at that time.
    pub released_before_giving_up: Option<u64>,
}

impl ReleaseFailures {
    pub fn record(
        &self,
        target: &Target,
        receipt: Receipt,
        error: String,
        released_before_giving_up: Option<u64>,
    ) {
        let mut targets = self.targets.lock();
        if targets.len() >= TARGETS_MAX && !targets.contains_key(target) {
            let oldest = targets.iter().min_by_key(|(_, failures)| failures.at_ms);
            if let Some(oldest) = oldest.map(|(target, _)| target.clone()) {
                targets.remove(&oldest);
            }
        }
        let failures = targets.entry(target.clone()).or_default();
        (failures.error, failures.at_ms) = (error, clock::now_ms());
        failures.released_before_giving_up = released_before_giving_up;
        failures.receipts.retain(|&known| known != receipt);
        if released_before_giving_up.is_none() {
            failures.receipts.truncate(RECEIPTS_MAX - 1);
            failures.receipts.insert(0, receipt);
        }
    }

    pub fn of(&self, target: &Target) -> Option<TargetFailures> {
        self.targets.lock().get(target).cloned()
    }

    /// Records a target's stall. `None` says that the stall is over.
    pub fn set_stall(&self, target: &Target, stall: Option<Stall>) {
        let mut stalls = self.stalls.lock();
        match stall {
            Some(stall) => stalls.insert(target.clone(), stall),
            None => stalls.remove(target),
        };
    }

    pub fn stall(&self, target: &Target) -> Option<Stall> {
        self.stalls.lock().get(target).cloned()
    }

    /// Records why nothing can be released in a vhost. `None` says that releases are possible
    /// again.
    pub fn set_connection_error(&self, vhost: &Arc<str>, error: Option<String>) {
        let mut connections = self.connections.lock();
        match error {
            Some(error) => connections.insert(vhost.clone(), error),
            None => connections.remove(vhost),
        };
    }

    pub fn connection_error(&self, vhost: &str) -> Option<String> {
        self.connections.lock().get(vhost).cloned()
    }
}
