//! This module publishes messages when they fall due.
//!
//! Each target that has something due gets a lane: a task with channels of its own, so that a
//! broken target neither delays nor duplicates the messages of another target. A lane claims
//! messages from the store, checks them in `preflight`, sends them as `window` allows, and reports
//! to the store through `outcomes`.

mod context;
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

use crate::context::Context;
use context::ReleaseContext;
use supervisor::Supervisor;

/// Releases messages until the sidecar stops, and then waits for the outstanding confirms.
pub async fn run(context: Arc<Context>) {
    let shared = Arc::new(ReleaseContext::new(context.clone()));
    let connections = tokio::spawn(keep_connected::run(context.clone()));
    let (wake_queue, settings) = (context.store.wake_queue(), context.store.config());
    let mut changes = settings.subscribe();
    let mut supervisor = Supervisor::new(shared);
    let mut paused = foldhash::HashSet::default();
    loop {
        tokio::select! {
            target = wake_queue.next() => match settings.is_paused(&target) {
                true => drop(paused.insert(target)),
                false => supervisor.wake(target),
            },
            () = supervisor.progress() => {}
            Ok(()) = changes.changed() => {
                supervisor.on_settings_change();
                for target in paused.extract_if(|target| !settings.is_paused(target)) {
                    wake_queue.wake_at(&target, 0);
                }
            }
            () = context.stop.cancelled() => break,
        }
    }
    let _ = connections.await;
    supervisor.join().await;
}
