//! Starting a lane for each target that has something due, within a bound on their number.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::ReleaseContext;
use super::lane::{Lane, LaneExit, Signals};
use super::lane_queue::{LaneQueue, TargetHealth};
use super::retry_slots::RetrySlots;
use crate::clock;
use crate::message::Target;

/// Past this many lanes in a vhost, the oldest is asked to end, and waits for a new turn.
const LANES_MAX: usize = 1024;
/// A lane that is still waiting to make its first claim no longer keeps another from starting.
const STARTING_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Supervisor {
    shared: Arc<ReleaseContext>,
    tasks: JoinSet<LaneExit>,
    /// Each running lane's number and waker.
    running: HashMap<Target, (u64, Arc<Notify>)>,
    last_number: u64,
    vhosts: HashMap<Arc<str>, VhostLanes>,
    starting: FuturesUnordered<BoxFuture<'static, (Arc<str>, TargetHealth)>>,
    /// For targets with no lane, when `--release-rate` allows the next release.
    rate_limited: HashMap<Target, Instant>,
    /// For targets with no lane and many retries ahead, which the next lane must not add to.
    retry_slots: HashMap<Target, RetrySlots>,
}

#[derive(Default)]
struct VhostLanes {
    queue: LaneQueue,
    /// By the number of the lane, for those that have not been asked to end.
    end_requests: BTreeMap<u64, CancellationToken>,
}

impl Supervisor {
    pub fn new(shared: Arc<ReleaseContext>) -> Self {
        Self {
            shared,
            tasks: JoinSet::new(),
            running: HashMap::default(),
            last_number: 0,
            vhosts: HashMap::default(),
            starting: FuturesUnordered::new(),
            rate_limited: HashMap::default(),
            retry_slots: HashMap::default(),
        }
    }

    /// Sees to it that a lane claims from the target.
    pub fn wake(&mut self, target: Target) {
        if let Some((_, waker)) = self.running.get(&target) {
            return waker.notify_one();
        }
        if let Some(next_at) = self.rate_limited.remove(&target)
            && self.wait_for_rate_limit(&target, next_at)
        {
            return;
        }
        let vhost = target.vhost.clone();
        self.vhosts
            .entry(vhost.clone())
            .or_default()
            .queue
            .push(target);
        self.start_lanes(&vhost);
    }

    /// Completes when a lane has started or ended. Cancel safe.
    pub async fn progress(&mut self) {
        tokio::select! {
            Some((vhost, standing)) = self.starting.next() => {
                self.vhosts.entry(vhost.clone()).or_default().queue.started(standing);
                self.start_lanes(&vhost);
            }
            Some(ending) = self.tasks.join_next() => match ending {
                Ok(ending) => self.on_exit(ending),
                Err(error) => std::panic::resume_unwind(error.into_panic()),
            },
            else => std::future::pending().await,
        }
    }

    pub async fn join(self) {
        self.tasks.join_all().await;
    }

    fn start_lanes(&mut self, name: &Arc<str>) {
        let vhost = self.vhosts.entry(name.clone()).or_default();
        while let Some((target, standing)) = vhost.queue.pop() {
            self.shared.context.vhost_states.request(name, None);
            if vhost.end_requests.len() >= LANES_MAX
                && let Some((_, oldest)) = vhost.end_requests.pop_first()
            {
                oldest.cancel();
            }
            let (starting, started) = oneshot::channel();
            let signals = Signals {
                waker: Arc::default(),
                end_request: CancellationToken::new(),
                starting: Some(starting),
            };
            self.last_number += 1;
            vhost
                .end_requests
                .insert(self.last_number, signals.end_request.clone());
            self.running
                .insert(target.clone(), (self.last_number, signals.waker.clone()));
            let retry_slots = self.retry_slots.remove(&target);
            self.tasks
                .spawn(Lane::new(self.shared.clone(), target, signals, retry_slots).run());
            let admitted = (name.clone(), standing);
            self.starting
                .push(timeout(STARTING_TIMEOUT, started).map(|_| admitted).boxed());
        }
    }

    fn on_exit(&mut self, ending: LaneExit) {
        let target = ending.target;
        let Some((number, waker)) = self.running.remove(&target) else {
            return;
        };
        let vhost = self.vhosts.entry(target.vhost.clone()).or_default();
        vhost.end_requests.remove(&number);
        vhost.queue.ended(target.clone(), ending.health);
        if ending.retry_slots.is_crowded(clock::now_ms()) {
            self.retry_slots.insert(target.clone(), ending.retry_slots);
        }
        // A call that came as the lane was ending goes to the next one.
        let was_called = std::pin::pin!(waker.notified()).enable();
        if !self.wait_for_rate_limit(&target, ending.next_at) && (ending.has_more || was_called) {
            self.shared.context.store.wake_queue().wake_at(&target, 0);
        }
    }

    /// If `next_at` is still to come, has the target woken then, and says so.
    fn wait_for_rate_limit(&mut self, target: &Target, next_at: Instant) -> bool {
        let wait = next_at.saturating_duration_since(Instant::now());
        if !wait.is_zero() {
            self.rate_limited.insert(target.clone(), next_at);
            let at_ms = clock::arrival_ms() + wait.as_millis() as u64 + 1;
            self.shared
                .context
                .store
                .wake_queue()
                .wake_at(target, at_ms);
        }
        !wait.is_zero()
    }
}
