//! The supervisor starts a lane for each target that has something due, and limits the number of
//! lanes.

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

use super::context::ReleaseContext;
use super::lane::{Lane, LaneExit, Signals};
use super::lane_queue::{LaneQueue, TargetHealth};
use super::rate_limit::RateLimit;
use super::retry_slots::RetrySlots;
use crate::clock;
use crate::message::Target;

/// When a vhost has this many lanes, the oldest lane is asked to end, and its target queues for a
/// new lane.
const LANES_MAX: usize = 1024;
/// A lane that has not made its first claim after this long stops counting against the limit on
/// starting lanes.
const STARTING_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Supervisor {
    shared: Arc<ReleaseContext>,
    tasks: JoinSet<LaneExit>,
    /// This map has the number and the waker of each running lane.
    running: HashMap<Target, (u64, Arc<Notify>)>,
    last_number: u64,
    vhosts: HashMap<Arc<str>, VhostLanes>,
    starting: FuturesUnordered<BoxFuture<'static, (Arc<str>, TargetHealth)>>,
    /// For each target without a lane, this map has the rate limit that holds its next release back.
    rate_limited: HashMap<Target, RateLimit>,
    /// A target with many pending retries keeps its slots here between lanes, so that its next lane
    /// does not overfill them.
    retry_slots: HashMap<Target, RetrySlots>,
}

#[derive(Default)]
struct VhostLanes {
    queue: LaneQueue,
    /// This map has a token for each lane that has not been asked to end, keyed by the number of
    /// the lane.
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

    /// Wakes the lane of the target, or queues the target for a new lane.
    pub fn wake(&mut self, target: Target) {
        if let Some((_, waker)) = self.running.get(&target) {
            return waker.notify_one();
        }
        if let Some(limit) = self.rate_limited.remove(&target)
            && self.wait_for_rate_limit(&target, limit)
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

    /// Wakes the targets that wait for a rate that a policy has changed.
    pub fn on_settings_change(&mut self) {
        let shared = &self.shared;
        let is_outdated =
            |target: &Target, limit: &mut RateLimit| limit.rate != shared.rate(target);
        for (target, _) in self.rate_limited.extract_if(is_outdated) {
            shared.context.store.wake_queue().wake_at(&target, 0);
        }
    }

    /// Completes when a lane has started or ended. This method is cancel safe.
    pub async fn progress(&mut self) {
        tokio::select! {
            Some((vhost, health)) = self.starting.next() => {
                self.vhosts.entry(vhost.clone()).or_default().queue.started(health);
                self.start_lanes(&vhost);
            }
            Some(exit) = self.tasks.join_next() => match exit {
                Ok(exit) => self.on_exit(exit),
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
        while let Some((target, health)) = vhost.queue.pop() {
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
            let admitted = (name.clone(), health);
            self.starting
                .push(timeout(STARTING_TIMEOUT, started).map(|_| admitted).boxed());
        }
    }

    fn on_exit(&mut self, exit: LaneExit) {
        let target = exit.target;
        let Some((number, waker)) = self.running.remove(&target) else {
            return;
        };
        let vhost = self.vhosts.entry(target.vhost.clone()).or_default();
        vhost.end_requests.remove(&number);
        vhost.queue.ended(target.clone(), exit.health);
        if exit.retry_slots.is_crowded(clock::now_ms()) {
            self.retry_slots.insert(target.clone(), exit.retry_slots);
        }
        // A wake-up that came while the lane was ending is passed on to the next lane.
        let was_woken = std::pin::pin!(waker.notified()).enable();
        if !self.wait_for_rate_limit(&target, exit.rate_limit) && (exit.has_more || was_woken) {
            self.shared.context.store.wake_queue().wake_at(&target, 0);
        }
    }

    /// If the limit holds the next release back, schedules a wake-up of the target and returns true.
    fn wait_for_rate_limit(&mut self, target: &Target, limit: RateLimit) -> bool {
        let wait = match limit.rate == self.shared.rate(target) {
            true => limit.next_at.saturating_duration_since(Instant::now()),
            false => Duration::ZERO,
        };
        if !wait.is_zero() {
            self.rate_limited.insert(target.clone(), limit);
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
