//! Remembers how many dead letters each vhost had when the intake last asked the broker.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// The intake writes these counts, and both `status` and the metrics endpoint read them.
#[derive(Default)]
pub struct DeadLetterCounts(Mutex<BTreeMap<Arc<str>, u64>>);

impl DeadLetterCounts {
    pub fn set(&self, vhost: &Arc<str>, count: u64) {
        self.0.lock().insert(vhost.clone(), count);
    }

    pub fn remove(&self, vhost: &str) {
        self.0.lock().remove(vhost);
    }

    pub fn by_vhost(&self) -> BTreeMap<Arc<str>, u64> {
        self.0.lock().clone()
    }
}
