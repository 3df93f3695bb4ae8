//! This file holds what all lanes share: the memory budgets.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use tokio::sync::Semaphore;

use crate::context::Context;
use crate::message::Target;

/// All lanes together keep this many bytes of messages in memory. Large messages have a second
/// budget of this size, so that a few which the broker is slow to confirm cannot delay small ones.
pub const BUDGET_BYTES: usize = 16 << 20;
/// The overlap budget fits one body of 16 MiB and its headers.
const OVERLAP_BYTES: usize = 17 << 20;

pub struct ReleaseContext {
    pub context: Arc<Context>,
    pub budget: Arc<Semaphore>,
    pub large_budget: Arc<Semaphore>,
    /// This budget lets a lane read its next message while the broker still takes a very large one.
    pub overlap_budget: Arc<Semaphore>,
    /// This counts the messages that all lanes have parked behind stalled channels.
    pub parked: AtomicUsize,
}

impl ReleaseContext {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            budget: Semaphore::new(BUDGET_BYTES).into(),
            large_budget: Semaphore::new(BUDGET_BYTES).into(),
            overlap_budget: Semaphore::new(OVERLAP_BYTES).into(),
            parked: AtomicUsize::new(0),
        }
    }

    /// Returns the most messages a second for a target. Dead letters have no limit.
    pub fn rate(&self, target: &Target) -> Option<f64> {
        let rate = self.context.policies.for_exchange(target).release_rate;
        rate.filter(|_| !target.is_dead_letters())
    }
}
