//! This file holds what all lanes share: the options and the memory budgets.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use tokio::sync::Semaphore;

use crate::context::Context;

/// All lanes together keep this many bytes of messages in memory. Large messages have a second
/// budget of this size, so that a few which the broker is slow to confirm cannot delay small ones.
pub const BUDGET_BYTES: usize = 16 << 20;
/// The overlap budget fits one body of 16 MiB and its headers.
const OVERLAP_BYTES: usize = 17 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub attempts: u32,
    /// Each target gets at most this many messages a second.
    pub rate: Option<f64>,
}

pub struct ReleaseContext {
    pub context: Arc<Context>,
    pub options: Options,
    pub budget: Arc<Semaphore>,
    pub large_budget: Arc<Semaphore>,
    /// This budget lets a lane read its next message while the broker still takes a very large one.
    pub overlap_budget: Arc<Semaphore>,
    /// This counts the messages that all lanes have parked behind stalled channels.
    pub parked: AtomicUsize,
}

impl ReleaseContext {
    pub fn new(context: Arc<Context>, options: Options) -> Self {
        Self {
            context,
            options,
            budget: Semaphore::new(BUDGET_BYTES).into(),
            large_budget: Semaphore::new(BUDGET_BYTES).into(),
            overlap_budget: Semaphore::new(OVERLAP_BYTES).into(),
            parked: AtomicUsize::new(0),
        }
    }
}
