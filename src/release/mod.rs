//! Publishing messages when they fall due.
//!
//! Each target that has something due gets a lane: a task with a channel of its own, so that a
//! broken target neither delays nor duplicates the messages of another.

mod connections;
mod flight;
mod lane;
mod pace;
pub mod policy;
mod screen;
mod settlement;

use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;

use crate::context::Context;
use crate::message::Target;
use lane::Lane;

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

struct Shared {
    context: Arc<Context>,
    options: Options,
    budget: Arc<Semaphore>,
    large_budget: Arc<Semaphore>,
    /// For what a lane sends past its window. A stuck lane that holds it only slows the others.
    overlap_budget: Arc<Semaphore>,
}

/// Releases until the sidecar stops, then waits for the confirms that are owed.
pub async fn run(context: Arc<Context>, options: Options) {
    let shared = Arc::new(Shared {
        context: context.clone(),
        options,
        budget: Semaphore::new(BUDGET_BYTES).into(),
        large_budget: Semaphore::new(BUDGET_BYTES).into(),
        overlap_budget: Semaphore::new(OVERLAP_BYTES).into(),
    });
    let connections = tokio::spawn(connections::run(context.clone()));
    let (agenda, settings) = (context.store.agenda(), context.store.settings());
    let mut changes = settings.configuration_changes();
    let mut lanes = JoinSet::new();
    let mut wakers: HashMap<Target, Arc<Notify>> = HashMap::default();
    let mut paused = foldhash::HashSet::default();
    loop {
        tokio::select! {
            target = agenda.next() => {
                if settings.is_paused(&target) {
                    paused.insert(target);
                    continue;
                }
                let waker = wakers.entry(target).or_insert_with_key(|target| {
                    context.served.request(&target.vhost, None);
                    let waker = Arc::new(Notify::new());
                    lanes.spawn(Lane::new(shared.clone(), target.clone(), waker.clone()).run());
                    waker
                });
                waker.notify_one();
            }
            Some(Ok(target)) = lanes.join_next() => {
                // A call that came as the lane was ending goes to the next one.
                let waker = wakers.remove(&target);
                if waker.is_some_and(|waker| std::pin::pin!(waker.notified()).enable()) {
                    agenda.post(&target, 0);
                }
            }
            Ok(()) = changes.changed() => {
                for target in paused.extract_if(|target| !settings.is_paused(target)) {
                    agenda.post(&target, 0);
                }
            }
            () = context.stop.cancelled() => break,
        }
    }
    let _ = connections.await;
    lanes.join_all().await;
}
