//! The task that releases to one target. It drives a [`Window`]: it claims, screens and settles.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{Notify, OwnedSemaphorePermit, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::lane_queue::TargetHealth;
use super::outcomes::OutcomeWriter;
use super::preflight::Preflight;
use super::rate_limit::RateLimit;
use super::retry_slots::RetrySlots;
use super::window::{Outcome, Window};
use super::{BUDGET_BYTES, ReleaseContext};
use crate::broker::{
    BrokerError, ChannelEvent, ChannelRequest, Connection, PooledChannel, PreflightConnection,
    VhostConnections,
};
use crate::clock;
use crate::message::Target;
use crate::store::{ClaimRequest, ClaimedBatch, Loaded};
use crate::telemetry::Stall;

/// The most in one claim. A larger message is claimed alone.
const CLAIM_BYTES: usize = 256 << 10;
/// A lane's first claim is smaller, so that the broker can start while the next is read.
const FIRST_CLAIM_MESSAGES: usize = 32;
/// A claim from a shared store is a transaction, which costs as much as dozens of messages. So a
/// lane that has caught up lets the next ones gather for this long.
const SHARED_CLAIM_GAP_MS: u64 = 4;
/// How many messages one lane may hold behind a stall, and all lanes together.
const HELD_MAX: usize = 20_000;
const HELD_TOTAL_MAX: usize = 5 * HELD_MAX;
const TICK: Duration = Duration::from_millis(100);
/// A lane that has sent something ends when it has had nothing to do for this long.
const IDLE: Duration = Duration::from_secs(1);
const ERROR_PAUSE: Duration = Duration::from_millis(200);

pub struct Lane {
    shared: Arc<ReleaseContext>,
    target: Target,
    publisher: Arc<VhostConnections>,
    signals: Signals,
    /// The size of the next message, if one may be due. Zero if it is not known.
    due: Option<usize>,
    has_sent: bool,
    /// What this lane has added to the count of all held messages.
    counted_as_held: usize,
    is_stalled: bool,
    window: Window<PooledChannel>,
    preflight: Preflight,
    rate_limit: RateLimit,
    outcomes: OutcomeWriter,
}

/// The lane's side of what connects it with the task that starts lanes.
pub struct Signals {
    pub waker: Arc<Notify>,
    /// Asks the lane to end, and so to make room for another.
    pub end_request: CancellationToken,
    /// The lane drops this once it has dealt with its first claim.
    pub starting: Option<oneshot::Sender<()>>,
}

/// How a lane ended.
pub struct LaneExit {
    pub target: Target,
    pub health: TargetHealth,
    /// Whether a message may be due.
    pub has_more: bool,
    /// `--release-rate` allows no release before this.
    pub next_at: Instant,
    pub retry_slots: RetrySlots,
}

/// What a lane needs before it claims.
struct ClaimResources {
    checker: Arc<PreflightConnection>,
    /// Unless the window has a current flight.
    channel: Option<UnusedChannel>,
    memory: Option<OwnedSemaphorePermit>,
    max_bytes: usize,
}

/// Gives the channel back to the pool if the lane does not come to use it.
struct UnusedChannel(Option<PooledChannel>);

impl Lane {
    pub fn new(
        shared: Arc<ReleaseContext>,
        target: Target,
        signals: Signals,
        retry_slots: Option<RetrySlots>,
    ) -> Self {
        let rate = shared.options.rate.filter(|_| !target.is_dead_letters());
        let retry_slots = retry_slots.unwrap_or_else(|| RetrySlots::new(rate));
        Self {
            outcomes: OutcomeWriter::new(shared.clone(), &target, retry_slots),
            publisher: shared.context.outlets.for_vhost(&target.vhost),
            shared,
            target,
            signals,
            due: Some(0),
            has_sent: false,
            counted_as_held: 0,
            is_stalled: false,
            window: Window::new(HELD_MAX),
            preflight: Preflight::default(),
            rate_limit: RateLimit::new(rate, Instant::now()),
        }
    }

    pub async fn run(mut self) -> LaneExit {
        let (stop, dismissal) = (
            self.shared.context.stop.clone(),
            self.signals.end_request.clone(),
        );
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The wait for a clearance outlives a turn of the loop, so that it keeps its place in the
        // queues that it is in. It is dropped when what it was asked for no longer fits the window.
        let mut clearance = None;
        let mut asked_for = None;
        let mut ping = None;
        loop {
            // A lane with a stall cannot end, so it might as well go on for its other addresses.
            let is_ending =
                stop.is_cancelled() || (dismissal.is_cancelled() && !self.window.has_aside());
            if is_ending && self.window.is_empty() {
                break;
            }
            let need = self.window.current().is_none().then(|| self.window.need());
            let size = self.due.filter(|_| !is_ending && self.claim_limit() > 0);
            if size.is_none() || asked_for != need {
                clearance = None;
            }
            if let (Some(size), None) = (size, &clearance) {
                (clearance, asked_for) = (Some(Box::pin(self.acquire_resources(size))), need);
            }
            if ping.is_none() && self.window.wants_ping() {
                ping = Some(Box::pin(await_answer(self.publisher.clone())));
            }
            let is_idle = self.window.is_empty() && self.outcomes.is_idle() && self.due.is_none();
            let idle_max = if self.has_sent { IDLE } else { Duration::ZERO };
            let is_flying = !self.window.is_empty();
            tokio::select! {
                biased;
                _ = ticks.tick(), if is_flying => self.tick(),
                (index, event) = next_event(&mut self.window) => self.on_event(index, event),
                Some(()) = OptionFuture::from(ping.as_mut()) => {
                    ping = None;
                    self.window.on_ping();
                }
                () = self.outcomes.progress(), if !self.outcomes.is_idle() => {}
                cleared = async { clearance.as_mut()?.await }, if clearance.is_some() => {
                    clearance = None;
                    if let Some(cleared) = cleared {
                        self.release(cleared).await;
                        self.signals.starting = None;
                    }
                }
                () = self.signals.waker.notified(), if self.due.is_none() => self.due = Some(0),
                () = stop.cancelled(), if !is_ending => {}
                () = dismissal.cancelled(), if !dismissal.is_cancelled() => {}
                () = async { sleep(idle_max).await }, if is_idle => break,
            }
            self.window.close_if_done();
            self.forward_outcomes();
        }
        drop(clearance);
        self.outcomes.flush().await;
        LaneExit {
            health: self.outcomes.health,
            has_more: self.due.is_some(),
            next_at: self.rate_limit.next_at,
            retry_slots: self.outcomes.retry_slots,
            target: self.target,
        }
    }

    /// How many messages may be claimed now.
    fn claim_limit(&self) -> usize {
        if self.outcomes.is_behind() {
            return 0;
        }
        let room = self.window.claim_limit(self.due < Some(BUDGET_BYTES));
        let most = if self.has_sent {
            usize::MAX
        } else {
            FIRST_CLAIM_MESSAGES
        };
        room.min(most).min(self.rate_limit.burst())
    }

    fn tick(&mut self) {
        self.window.tick();
        let context = &self.shared.context;
        // An operator can purge only what is not claimed.
        if context.stop.is_cancelled() || context.store.config().is_paused(&self.target) {
            self.window.put_back_held();
        }
        let by_others = self
            .shared
            .held
            .load(Ordering::Relaxed)
            .saturating_sub(self.counted_as_held);
        self.window.held_max = HELD_TOTAL_MAX.saturating_sub(by_others).min(HELD_MAX);
        // A shared store may wake another instance for a target that this one keeps.
        if self.is_stalled && context.store.is_shared() {
            self.due.get_or_insert(0);
        }
        self.report_stall();
    }

    fn on_event(&mut self, index: usize, event: Result<ChannelEvent, BrokerError>) {
        if event.is_err()
            || (matches!(event, Ok(ChannelEvent::Return(_))) && self.target.is_dead_letters())
        {
            self.preflight = Preflight::default();
        }
        self.window.on_event(index, event);
        if self.is_stalled {
            self.report_stall();
        }
    }

    /// Passes the window's outcomes on.
    fn forward_outcomes(&mut self) {
        for outcome in self.window.outcomes.drain(..) {
            self.outcomes.add(outcome);
        }
        let held = self.window.held();
        if held != self.counted_as_held {
            let change = held.wrapping_sub(std::mem::replace(&mut self.counted_as_held, held));
            self.shared.held.fetch_add(change, Ordering::Relaxed);
        }
    }

    fn report_stall(&mut self) {
        let stall = self.window.stall().map(|stall| Stall {
            messages: stall.messages,
            waited: TICK * stall.ticks,
            routing_key: String::from_utf8_lossy(&stall.address.1).into(),
        });
        let was_stalled = std::mem::replace(&mut self.is_stalled, stall.is_some());
        let metrics = &self.shared.context.metrics;
        let (vhost, exchange) = (&*self.target.vhost, &*self.target.exchange);
        if self.is_stalled != was_stalled {
            metrics.set_stalled(&self.target, self.is_stalled);
            self.shared
                .context
                .store
                .set_pinned(&self.target, self.is_stalled);
        }
        match (&stall, was_stalled) {
            (None, false) => return,
            (Some(stall), false) => {
                tracing::warn!(vhost, exchange, error = %stall, "releases have stalled");
            }
            (_, true) => {}
        }
        metrics.failures.set_stall(&self.target, stall);
    }

    async fn release(&mut self, cleared: ClaimResources) {
        if let Some(lease) = cleared.channel.and_then(|mut it| it.0.take()) {
            self.window.open(lease);
        }
        let store = self.shared.context.store.clone();
        if store.config().is_paused(&self.target) {
            self.due = None;
            return store.wake_queue().wake_at(&self.target, 0);
        }
        // What was put back has to be in its place before the next claim, to keep the order.
        self.outcomes.flush_put_backs().await;
        let claim = ClaimRequest {
            target: self.target.clone(),
            now_ms: clock::now_ms(),
            max_messages: self.claim_limit(),
            max_bytes: cleared.max_bytes,
        };
        let now_ms = claim.now_ms;
        let Ok(ClaimedBatch { messages, next }) = store.claim(claim).await else {
            return self.pause();
        };
        self.due = next
            .filter(|&(due_ms, _)| due_ms <= now_ms)
            .map(|(_, size)| size);
        if let (None, Some((due_ms, _))) = (self.due, next) {
            let rests = store.is_shared() && !messages.is_empty();
            let rested_ms = now_ms + if rests { SHARED_CLAIM_GAP_MS } else { 0 };
            store
                .wake_queue()
                .wake_at(&self.target, due_ms.max(rested_ms));
        }
        self.publish(&cleared.checker, messages, cleared.memory)
            .await;
    }

    async fn publish(
        &mut self,
        checker: &PreflightConnection,
        messages: Vec<Loaded>,
        memory: Option<OwnedSemaphorePermit>,
    ) {
        let context = &self.shared.context;
        let screened = context
            .stop
            .run_until_cancelled(self.preflight.check(checker, &messages));
        let verdicts = match screened.await {
            Some(Ok(verdicts)) => verdicts,
            failed => {
                let error = failed.and_then(Result::err).map(|it| it.to_string());
                context
                    .metrics
                    .failures
                    .set_connection_error(&self.target.vhost, error);
                for message in messages {
                    let (sequence, in_doubt) = (message.stored.sequence, false);
                    self.outcomes.add(Outcome::PutBack { sequence, in_doubt });
                }
                return self.pause();
            }
        };
        let sent = self.window.dispatch(
            messages.into_iter().map(|it| it.stored).zip(verdicts),
            memory,
        );
        self.window.channels().for_each(|it| it.channel.flush());
        self.rate_limit.spend(sent, Instant::now());
        self.has_sent |= sent > 0;
    }

    fn pause(&mut self) {
        self.rate_limit.next_at = self.rate_limit.next_at.max(Instant::now() + ERROR_PAUSE);
    }

    /// Waits for the pace, usable connections and memory. `None` if a connection failed first.
    fn acquire_resources(
        &mut self,
        size: usize,
    ) -> impl Future<Output = Option<ClaimResources>> + use<> {
        let link = self
            .window
            .current()
            .map(|it| it.channel.connection.clone());
        let (need, not_before) = (self.window.need(), self.rate_limit.next_at);
        let budget = Arc::clone(match size {
            _ if self.window.overlaps() => &self.shared.overlap_budget,
            0..=CLAIM_BYTES => &self.shared.budget,
            _ => &self.shared.large_budget,
        });
        let metrics = self.shared.context.metrics.clone();
        let (outlet, vhost) = (self.publisher.clone(), self.target.vhost.clone());
        async move {
            if not_before > Instant::now() {
                sleep_until(not_before).await;
            }
            let connected = connect(&outlet, link, need).await;
            let error = connected.as_ref().err().map(BrokerError::to_string);
            metrics.failures.set_connection_error(&vhost, error);
            let Ok((checker, lease)) = connected else {
                outlet.await_retry().await;
                return None;
            };
            let max_bytes = size.max(CLAIM_BYTES);
            let memory = budget.acquire_many_owned(max_bytes.min(BUDGET_BYTES) as u32);
            Some(ClaimResources {
                checker,
                channel: lease,
                memory: memory.await.ok(),
                max_bytes,
            })
        }
    }
}

impl Drop for UnusedChannel {
    fn drop(&mut self) {
        if let Some(lease) = self.0.take() {
            lease.check_in();
        }
    }
}

/// Waits until no alarm blocks the connections. It leases a channel unless the lane has a `link`.
async fn connect(
    outlet: &VhostConnections,
    link: Option<Connection>,
    need: ChannelRequest,
) -> Result<(Arc<PreflightConnection>, Option<UnusedChannel>), BrokerError> {
    let checker = outlet.preflight_connection().await?;
    checker.connection.await_blocked(false).await?;
    let (link, lease) = match link {
        Some(link) => (link, None),
        None => {
            let lease = outlet.pool.check_out(need).await?;
            (
                lease.channel.connection.clone(),
                Some(UnusedChannel(Some(lease))),
            )
        }
    };
    link.await_blocked(false).await?;
    Ok((checker, lease))
}

/// Completes when the broker has answered on the connection for checks, or has failed to.
async fn await_answer(outlet: Arc<VhostConnections>) {
    if let Ok(checker) = outlet.preflight_connection().await {
        let _ = checker.dry_run(&[], 0).await;
    }
}

/// The next thing that the broker says on any of the window's channels. Cancel safe.
async fn next_event(
    window: &mut Window<PooledChannel>,
) -> (usize, Result<ChannelEvent, BrokerError>) {
    poll_fn(|context| {
        for (index, lease) in window.channels().enumerate() {
            if let Poll::Ready(event) = pin!(lease.channel.next()).poll(context) {
                return Poll::Ready((index, event));
            }
        }
        Poll::Pending
    })
    .await
}
