//! Publishing messages when they fall due.
//!
//! Each target that has something due gets a lane: a task with channels of its own, so that a
//! broken target neither delays nor duplicates the messages of another.

mod keep_connected;
mod lane;
mod lane_queue;
mod outcomes;
mod preflight;
mod rate_limit;
pub mod retry;
mod retry_slots;
mod supervisor;
mod unconfirmed;
mod window;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use tokio::sync::Semaphore;

use crate::context::Context;
use supervisor::Supervisor;

/// Stored bytes that all lanes together hold. Large messages have as much again, so that a few of
/// them which the broker is slow to confirm cannot keep small ones waiting.
const BUDGET_BYTES: usize = 16 << 20;
/// A round size of bodies, and room for their headers.
const OVERLAP_BYTES: usize = 17 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub attempts: u32,
    /// Messages a second, for each target.
    pub rate: Option<f64>,
}

struct ReleaseContext {
    context: Arc<Context>,
    options: Options,
    budget: Arc<Semaphore>,
    large_budget: Arc<Semaphore>,
    /// For a message that follows one which fills a flight by itself.
    overlap_budget: Arc<Semaphore>,
    /// How many messages all lanes hold behind stalls.
    held: AtomicUsize,
}

/// Releases until the sidecar stops, then waits for the confirms that are owed.
pub async fn run(context: Arc<Context>, options: Options) {
    let shared = Arc::new(ReleaseContext {
        context: context.clone(),
        options,
        budget: Semaphore::new(BUDGET_BYTES).into(),
        large_budget: Semaphore::new(BUDGET_BYTES).into(),
        overlap_budget: Semaphore::new(OVERLAP_BYTES).into(),
        held: AtomicUsize::new(0),
    });
    let connections = tokio::spawn(keep_connected::run(context.clone()));
    let (agenda, settings) = (context.store.wake_queue(), context.store.config());
    let mut changes = settings.subscribe();
    let mut lanes = Supervisor::new(shared);
    let mut paused = foldhash::HashSet::default();
    loop {
        tokio::select! {
            target = agenda.next() => match settings.is_paused(&target) {
                true => drop(paused.insert(target)),
                false => lanes.wake(target),
            },
            () = lanes.progress() => {}
            Ok(()) = changes.changed() => {
                for target in paused.extract_if(|target| !settings.is_paused(target)) {
                    agenda.wake_at(&target, 0);
                }
            }
            () = context.stop.cancelled() => break,
        }
    }
    let _ = connections.await;
    lanes.join().await;
}
