//! A lane is the task that releases to one target. It does the I/O for a [`Window`]: it claims
//! messages, checks and publishes them, and writes their outcomes to the store.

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
use tokio_util::task::AbortOnDropHandle;

use super::context::{BUDGET_BYTES, ReleaseContext};
use super::lane_queue::TargetHealth;
use super::outcomes::OutcomeWriter;
use super::preflight::Preflight;
use super::rate_limit::RateLimit;
use super::retry_slots::RetrySlots;
use super::window::{Outcome, Window};
use crate::broker::{
    BrokerError, ChannelEvent, ChannelRequest, Connection, PooledChannel, PreflightConnection,
    VhostConnections,
};
use crate::clock;
use crate::message::Target;
use crate::store::{ClaimRequest, ClaimedBatch, Loaded};
use crate::telemetry::Stall;

/// One claim takes at most this many bytes. A larger message is claimed alone.
const CLAIM_BYTES: usize = 256 << 10;
/// A lane's first claim is small, so that the broker has work while the store reads the next claim.
const FIRST_CLAIM_MESSAGES: usize = 32;
/// A claim from a shared store is a transaction, which costs as much as dozens of messages. So a
/// lane that has caught up waits this long for more messages to fall due.
const SHARED_CLAIM_GAP_MS: u64 = 4;
/// While the vhost's release limit holds it up, a lane looks this often whether it may go on.
const LIMITED_CLAIM_GAP_MS: u64 = 20;
/// These constants limit the messages that one lane, and all lanes together, park behind stalls.
const PARKED_MAX: usize = 20_000;
const PARKED_TOTAL_MAX: usize = 5 * PARKED_MAX;
const TICK: Duration = Duration::from_millis(100);
/// A lane that has sent something ends when it has had nothing to do for this long.
const IDLE: Duration = Duration::from_secs(1);
const ERROR_PAUSE: Duration = Duration::from_millis(200);

pub struct Lane {
    shared: Arc<ReleaseContext>,
    target: Target,
    connections: Arc<VhostConnections>,
    signals: Signals,
    /// If a message may be due, this is its size, or zero when the size is unknown.
    due: Option<usize>,
    has_sent: bool,
    /// The lane has added this number to [`ReleaseContext::parked`].
    counted_as_parked: usize,
    is_stalled: bool,
    window: Window<PooledChannel>,
    preflight: Preflight,
    rate_limit: RateLimit,
    outcomes: OutcomeWriter,
}

/// A lane and its supervisor talk to each other through these signals.
pub struct Signals {
    pub waker: Arc<Notify>,
    /// The supervisor cancels this token to ask the lane to end, so that another lane can start.
    pub end_request: CancellationToken,
    /// The lane drops this sender once it has published its first claim.
    pub starting: Option<oneshot::Sender<()>>,
}

/// A lane returns this state to the supervisor when it ends.
pub struct LaneExit {
    pub target: Target,
    pub health: TargetHealth,
    /// This is true if a message may still be due.
    pub has_more: bool,
    pub rate_limit: RateLimit,
    pub retry_slots: RetrySlots,
}

/// A lane acquires these resources before each claim.
struct ClaimResources {
    preflight_connection: Arc<PreflightConnection>,
    /// The channel is `None` if the window already has a current channel.
    channel: Option<UnusedChannel>,
    memory: Option<OwnedSemaphorePermit>,
    max_bytes: usize,
}

/// This wrapper returns its channel to the pool unless the lane takes the channel out.
struct UnusedChannel(Option<PooledChannel>);

impl Lane {
    pub fn new(
        shared: Arc<ReleaseContext>,
        target: Target,
        signals: Signals,
        retry_slots: Option<RetrySlots>,
    ) -> Self {
        let rate = shared.rate(&target);
        let retry_slots = retry_slots.filter(|it| it.release_rate == rate);
        let retry_slots = retry_slots.unwrap_or_else(|| RetrySlots::new(rate));
        Self {
            outcomes: OutcomeWriter::new(shared.clone(), &target, retry_slots),
            connections: shared.context.publish_connections.for_vhost(&target.vhost),
            shared,
            target,
            signals,
            due: Some(0),
            has_sent: false,
            counted_as_parked: 0,
            is_stalled: false,
            window: Window::new(PARKED_MAX),
            preflight: Preflight::default(),
            rate_limit: RateLimit::new(rate, Instant::now()),
        }
    }

    pub async fn run(mut self) -> LaneExit {
        let (stop, end_request) = (
            self.shared.context.stop.clone(),
            self.signals.end_request.clone(),
        );
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // The future that acquires resources outlives a turn of the loop, so that it keeps its
        // place among the waiters for memory and channels. The lane drops the future when the
        // window needs another kind of channel.
        let mut resources = None;
        let mut asked_for = None;
        let mut ping = None;
        let mut changes = self.shared.context.store.config().subscribe();
        changes.mark_changed();
        loop {
            // A lane with a stalled channel cannot end, so it keeps releasing to its other routing
            // keys.
            let is_ending =
                stop.is_cancelled() || (end_request.is_cancelled() && !self.window.has_aside());
            if is_ending && self.window.is_empty() {
                break;
            }
            let need = self.window.current().is_none().then(|| self.window.need());
            let size = self.due.filter(|_| !is_ending && self.claim_limit() > 0);
            if size.is_none() || asked_for != need {
                resources = None;
            }
            if let (Some(size), None) = (size, &resources) {
                (resources, asked_for) = (Some(Box::pin(self.acquire_resources(size))), need);
            }
            if ping.is_none() && self.window.wants_ping() {
                // The ping is a task, so that it goes on while the lane awaits a release. That
                // release may be waiting for the dry-run permit that the ping holds.
                let task = tokio::spawn(ping_broker(self.connections.clone()));
                ping = Some(AbortOnDropHandle::new(task));
            }
            let is_idle = self.window.is_empty() && self.outcomes.is_idle() && self.due.is_none();
            let idle_max = if self.has_sent { IDLE } else { Duration::ZERO };
            let has_unconfirmed = !self.window.is_empty();
            tokio::select! {
                biased;
                _ = ticks.tick(), if has_unconfirmed => self.tick(),
                Ok(()) = changes.changed() => {
                    if self.update_rate() {
                        resources = None;
                    }
                }
                (index, event) = next_event(&mut self.window) => self.on_event(index, event),
                Some(_) = OptionFuture::from(ping.as_mut()) => {
                    ping = None;
                    self.window.on_ping();
                }
                () = self.outcomes.progress(), if !self.outcomes.is_idle() => {}
                acquired = async { resources.as_mut()?.await }, if resources.is_some() => {
                    resources = None;
                    if let Some(acquired) = acquired {
                        self.release(acquired).await;
                        self.signals.starting = None;
                    }
                }
                () = self.signals.waker.notified(), if self.due.is_none() => self.due = Some(0),
                () = stop.cancelled(), if !is_ending => {}
                () = end_request.cancelled(), if !end_request.is_cancelled() => {}
                () = async { sleep(idle_max).await }, if is_idle => break,
            }
            self.window.close_if_done();
            self.forward_outcomes();
        }
        drop(resources);
        self.outcomes.flush().await;
        LaneExit {
            health: self.outcomes.health,
            has_more: self.due.is_some(),
            rate_limit: self.rate_limit,
            retry_slots: self.outcomes.retry_slots,
            target: self.target,
        }
    }

    /// Returns the number of messages that the next claim may take.
    fn claim_limit(&self) -> usize {
        if self.outcomes.is_behind() {
            return 0;
        }
        let limit = self.window.claim_limit(self.due < Some(BUDGET_BYTES));
        let first_limit = if self.has_sent {
            usize::MAX
        } else {
            FIRST_CLAIM_MESSAGES
        };
        limit.min(first_limit).min(self.rate_limit.burst())
    }

    /// Starts the rate limit anew if a policy has changed the rate, and returns true if it has.
    fn update_rate(&mut self) -> bool {
        let rate = self.shared.rate(&self.target);
        let has_changed = rate != self.rate_limit.rate;
        if has_changed {
            self.rate_limit = RateLimit::new(rate, Instant::now());
            self.outcomes.retry_slots = RetrySlots::new(rate);
        }
        has_changed
    }

    fn tick(&mut self) {
        self.window.tick();
        let context = &self.shared.context;
        // The lane unclaims parked messages during a pause, because an operator can purge only
        // unclaimed messages.
        if context.stop.is_cancelled() || context.store.config().is_paused(&self.target) {
            self.window.put_back_parked();
        }
        let by_others = self
            .shared
            .parked
            .load(Ordering::Relaxed)
            .saturating_sub(self.counted_as_parked);
        self.window.parked_max = PARKED_TOTAL_MAX.saturating_sub(by_others).min(PARKED_MAX);
        // A shared store may wake another instance for a target that is pinned to this instance, so
        // a stalled lane polls.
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

    /// Moves the window's outcomes to the writer, and updates the shared count of parked messages.
    fn forward_outcomes(&mut self) {
        for outcome in self.window.outcomes.drain(..) {
            self.outcomes.add(outcome);
        }
        let parked = self.window.parked();
        if parked != self.counted_as_parked {
            let change =
                parked.wrapping_sub(std::mem::replace(&mut self.counted_as_parked, parked));
            self.shared.parked.fetch_add(change, Ordering::Relaxed);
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

    async fn release(&mut self, acquired: ClaimResources) {
        if let Some(channel) = acquired.channel.and_then(|mut it| it.0.take()) {
            self.window.open(channel);
        }
        let store = self.shared.context.store.clone();
        if store.config().is_paused(&self.target) {
            self.due = None;
            return store.wake_queue().wake_at(&self.target, 0);
        }
        // The store must have every unclaimed message back before the next claim, or later messages
        // would overtake it.
        self.outcomes.flush_put_backs().await;
        let now_ms = clock::now_ms();
        let release_limits = &self.shared.context.shim.release_limits;
        let limit_ms = release_limits.of(&self.target.vhost, now_ms);
        let due_by_ms = limit_ms.unwrap_or(now_ms);
        let claim = ClaimRequest {
            target: self.target.clone(),
            now_ms: due_by_ms,
            max_messages: self.claim_limit(),
            max_bytes: acquired.max_bytes,
        };
        let Ok(ClaimedBatch { messages, next }) = store.claim(claim).await else {
            return self.pause();
        };
        self.due = next
            .filter(|&(due_ms, _)| due_ms <= due_by_ms)
            .map(|(_, size)| size);
        if let (None, Some((due_ms, _))) = (self.due, next) {
            let waits = store.is_shared() && !messages.is_empty();
            let not_before_ms = match limit_ms {
                Some(_) => now_ms + LIMITED_CLAIM_GAP_MS,
                None => now_ms + if waits { SHARED_CLAIM_GAP_MS } else { 0 },
            };
            store
                .wake_queue()
                .wake_at(&self.target, due_ms.max(not_before_ms));
        }
        self.publish(&acquired.preflight_connection, messages, acquired.memory)
            .await;
    }

    async fn publish(
        &mut self,
        preflight_connection: &PreflightConnection,
        messages: Vec<Loaded>,
        memory: Option<OwnedSemaphorePermit>,
    ) {
        let context = &self.shared.context;
        let policy = context.policies.for_exchange(&self.target);
        let checked = context.stop.run_until_cancelled(self.preflight.check(
            preflight_connection,
            &messages,
            &policy,
        ));
        let prepared = match checked.await {
            Some(Ok(prepared)) => prepared,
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
            messages.into_iter().map(|it| it.stored).zip(prepared),
            memory,
        );
        self.window.channels().for_each(|it| it.channel.flush());
        self.rate_limit.spend(sent, Instant::now());
        self.has_sent |= sent > 0;
    }

    fn pause(&mut self) {
        self.rate_limit.next_at = self.rate_limit.next_at.max(Instant::now() + ERROR_PAUSE);
    }

    /// Waits for the rate limit, for usable connections and for memory. Returns `None` if a
    /// connection fails first.
    fn acquire_resources(
        &mut self,
        size: usize,
    ) -> impl Future<Output = Option<ClaimResources>> + use<> {
        let connection = self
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
        let (connections, vhost) = (self.connections.clone(), self.target.vhost.clone());
        async move {
            if not_before > Instant::now() {
                sleep_until(not_before).await;
            }
            let connected = connect(&connections, connection, need).await;
            let error = connected.as_ref().err().map(BrokerError::to_string);
            metrics.failures.set_connection_error(&vhost, error);
            let Ok((preflight_connection, channel)) = connected else {
                connections.await_retry().await;
                return None;
            };
            let max_bytes = size.max(CLAIM_BYTES);
            let memory = budget.acquire_many_owned(max_bytes.min(BUDGET_BYTES) as u32);
            Some(ClaimResources {
                preflight_connection,
                channel,
                memory: memory.await.ok(),
                max_bytes,
            })
        }
    }
}

impl Drop for UnusedChannel {
    fn drop(&mut self) {
        if let Some(channel) = self.0.take() {
            channel.check_in();
        }
    }
}

/// Waits until no broker alarm blocks the connections. Checks a channel out of the pool if the lane
/// has no `connection` yet.
async fn connect(
    connections: &VhostConnections,
    connection: Option<Connection>,
    need: ChannelRequest,
) -> Result<(Arc<PreflightConnection>, Option<UnusedChannel>), BrokerError> {
    let preflight_connection = connections.preflight_connection().await?;
    preflight_connection.connection.await_blocked(false).await?;
    let (connection, channel) = match connection {
        Some(connection) => (connection, None),
        None => {
            let channel = connections.pool.check_out(need).await?;
            (
                channel.channel.connection.clone(),
                Some(UnusedChannel(Some(channel))),
            )
        }
    };
    connection.await_blocked(false).await?;
    Ok((preflight_connection, channel))
}

/// Completes when the broker has answered on the preflight connection, or that connection has
/// failed.
async fn ping_broker(connections: Arc<VhostConnections>) {
    if let Ok(preflight_connection) = connections.preflight_connection().await {
        let _ = preflight_connection.dry_run(&[], 0).await;
    }
}

/// Returns the broker's next event on any of the window's channels. This function is cancel safe.
async fn next_event(
    window: &mut Window<PooledChannel>,
) -> (usize, Result<ChannelEvent, BrokerError>) {
    poll_fn(|context| {
        for (index, channel) in window.channels().enumerate() {
            if let Poll::Ready(event) = pin!(channel.channel.next()).poll(context) {
                return Poll::Ready((index, event));
            }
        }
        Poll::Pending
    })
    .await
}
