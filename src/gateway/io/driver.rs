//! Drives one [`Session`]: does its socket I/O, submits its commits, runs its control tasks and
//! keeps its timers, all in one tokio task.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::buffered_socket::BufferedSocket;
use super::metered_stream;
use super::shared_state::{CONNECTION_BYTES, Gateway, PreLogin};
use super::upstream::Upstream;
use crate::accept::EntryResult;
use crate::amqp::methods::ReplyCode;
use crate::broker::Stream;
use crate::clock;
use crate::connection_eviction::BudgetShare;
use crate::gateway::control::{PendingRequest, TaskRunner, store_failed};
use crate::gateway::mark_cache::MarkCache;
use crate::gateway::memory_budget::{MemoryBudget, MemoryUse};
use crate::gateway::session::{Commit, ControlReply, Limits, Now, Session, TaskOutcome};
use crate::store::StoreFuture;

/// A peer gets this long to finish, at each stage of a connection's end.
const LINGER_TIMEOUT: Duration = Duration::from_secs(3);
/// After a client has sent its last frame, the broker gets this long to read the client's messages.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that has closed the AMQP connection gets this long to hang up, as it would from the
/// broker.
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(30);
/// A connection that is not idle gets a tick at this interval. See [`Driver::poll_tick`].
const TICK: Duration = Duration::from_millis(500);
/// A client is closed if it reads nothing for this many ticks while the session can continue only
/// when the client reads.
const STUCK_TICKS_MAX: u32 = 60;

pub struct Driver<'a> {
    gateway: &'a Gateway,
    peer: SocketAddr,
    session: Session,
    client: BufferedSocket,
    broker: BufferedSocket,
    /// The client was connected to this node first. If the node refuses the login, `failover` tries
    /// the others.
    first_node: usize,
    failover: Option<BoxFuture<'a, Option<Upstream>>>,
    commits: VecDeque<StoreFuture<Vec<EntryResult>>>,
    memory_budgets: [MemoryBudget; 2],
    /// Until its client has logged in, the connection holds this share of the pre-login budget.
    /// Eviction from that budget cancels `pre_login_evicted`.
    pre_login_share: Option<Arc<BudgetShare>>,
    pre_login_evicted: CancellationToken,
    /// The connection holds this share while its client has hung up and its publishes wait for the
    /// store. Eviction from that budget cancels `abandoned_evicted`.
    abandoned_share: Option<BudgetShare>,
    abandoned_evicted: CancellationToken,
    tick: Option<Pin<Box<Sleep>>>,
    has_read_since_tick: bool,
    stuck_ticks: u32,
    control_task: Option<(BoxFuture<'a, TaskOutcome>, mpsc::Receiver<PendingRequest>)>,
    reply_sender: Option<oneshot::Sender<ControlReply>>,
    plugin_check: Option<BoxFuture<'a, bool>>,
    heartbeat_timer: Option<Pin<Box<Sleep>>>,
    stage: Stage,
    deadline: Pin<Box<Sleep>>,
    is_blocked: bool,
}

/// A connection passes through these stages in this order, and may skip some.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Handshake,
    /// The client has logged in. No other stage is without a deadline.
    Running,
    /// The session has nothing more for the broker, which is still reading.
    Draining,
    /// The sidecar is stopping, and the session is finishing what the client has sent.
    ShuttingDown,
    /// The session is closing the connection.
    Closing,
}

impl<'a> Driver<'a> {
    pub fn new(
        gateway: &'a Gateway,
        peer: SocketAddr,
        client: Stream,
        broker: Upstream,
        pre_login: PreLogin,
    ) -> Self {
        let options = &gateway.options;
        let limits = Limits {
            max_message_bytes: options.max_message_bytes,
            max_transaction_bytes: options.max_transaction_bytes,
        };
        let marks = MarkCache::new(options.delayed_exchanges.clone(), gateway.control.clone());
        let mut session = Session::new(limits, broker.login_policy, marks, now());
        session.from_broker.bytes = broker.unread;
        Self {
            gateway,
            peer,
            session,
            client: BufferedSocket::new(client),
            broker: BufferedSocket::new(broker.stream),
            first_node: broker.node,
            failover: None,
            commits: VecDeque::new(),
            memory_budgets: [MemoryUse::Store, MemoryUse::Transaction]
                .map(|it| MemoryBudget::new(&gateway.memory_pools, it)),
            pre_login_share: Some(pre_login.share),
            pre_login_evicted: pre_login.evicted,
            abandoned_share: None,
            abandoned_evicted: CancellationToken::new(),
            tick: None,
            has_read_since_tick: false,
            stuck_ticks: 0,
            control_task: None,
            reply_sender: None,
            plugin_check: None,
            heartbeat_timer: None,
            stage: Stage::Handshake,
            deadline: Box::pin(sleep_until(pre_login.deadline)),
            is_blocked: false,
        }
    }

    pub async fn run(mut self: Box<Self>) {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        self.session
            .collect_bodies_in(self.gateway.bodies.clone(), waker);
        let context = &self.gateway.context;
        let mut health = context.store.health();
        // No frame waits for a change of the marks, so the driver checks for one after each read,
        // and is not woken by it.
        let mut mark_changes = [
            context.store.config().subscribe(),
            self.gateway.control.shim_exchanges.subscribe(),
        ];
        let stop = context.stop.child_token();
        let (evicted, abandoned_evicted) = (
            self.pre_login_evicted.clone(),
            self.abandoned_evicted.clone(),
        );
        let mut has_aborted = false;
        loop {
            self.session.on_health(health.borrow_and_update().clone());
            let is_shutting_down = self.stage >= Stage::ShuttingDown;
            let mut marks_changed = || {
                let all = mark_changes.iter_mut();
                let changed = all.filter(|it| it.has_changed().unwrap_or(false));
                changed.map(|it| it.mark_unchanged()).count() > 0
            };
            tokio::select! {
                biased;
                Ok(()) = health.changed() => {}
                () = stop.cancelled(), if !is_shutting_down => {
                    self.session.stop();
                    self.enter(Stage::ShuttingDown, LINGER_TIMEOUT);
                }
                () = evicted.cancelled() => break,
                () = abandoned_evicted.cancelled(), if !has_aborted => {
                    has_aborted = true;
                    self.session.abort(ReplyCode::ResourceError.because(
                        "the client hung up while the store took nothing, and others need its place: its unconfirmed publishes are dropped",
                    ));
                }
                () = poll_fn(|cx| self.poll(cx, &mut marks_changed)) => break,
            }
        }
        self.report_blocked(false);
        // The rest of the input is discarded, because closing a socket that still receives input
        // resets it, and the client's next write then fails.
        let _share = self.pre_login_share.take();
        let (mut client, time_limit) = self.into_client();
        let mut nowhere = tokio::io::sink();
        let discard = timeout(time_limit, tokio::io::copy(&mut client, &mut nowhere));
        stop.run_until_cancelled(evicted.run_until_cancelled(discard))
            .await;
    }

    /// Frees everything but the client's socket. Returns the socket, and how long the client may
    /// keep it open.
    fn into_client(self: Box<Self>) -> (Stream, Duration) {
        let time_limit = match self.session.is_closed_by_client() {
            true => HANG_UP_TIMEOUT,
            false => LINGER_TIMEOUT,
        };
        (self.client.socket, time_limit)
    }

    /// Returns true when all output is written to the client. Like the broker, the gateway lets a
    /// client that has closed the connection hang up first, because Node.js fails any write after
    /// the peer's hang-up.
    fn finish_output(&mut self, cx: &mut Context<'_>) -> bool {
        match self.session.is_closed_by_client() {
            true => self.client.is_written(),
            false => self.client.close(cx),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, marks_changed: &mut impl FnMut() -> bool) -> Poll<()> {
        loop {
            let (from_client, from_broker) = self.session.wants_input();
            let mut has_read = from_client && self.read_client(cx);
            has_read |= from_broker
                && self
                    .broker
                    .read(cx, &mut self.session.from_broker)
                    .is_some();
            self.has_read_since_tick |= has_read;
            let are_current = self.gateway.context.store.config().is_current();
            self.session.on_marks(are_current, marks_changed());
            if self.client.is_closed() {
                self.session.on_client_lost();
            }
            for budget in &self.memory_budgets {
                self.session
                    .on_memory_budget(budget.memory_use(), budget.bytes());
            }
            self.session.advance(now());
            let mut progressed =
                self.poll_commits(cx) | self.poll_control_tasks(cx) | self.poll_heartbeat(cx);
            progressed |= self.poll_failover(cx);
            for budget in &mut self.memory_budgets {
                progressed |= budget.adjust(cx, self.session.memory_demand(budget.memory_use()));
            }
            self.report();

            let (to_client, to_broker) = self.session.output();
            progressed |= self.broker.write(cx, to_broker) | self.client.write(cx, to_client);
            let is_written = to_client.is_empty();
            if self.session.needs_read_ahead() {
                progressed |= self.client.spill(cx, self.session.output().0, self.gateway);
            }
            if std::mem::take(&mut self.client.has_lost_output) {
                self.session
                    .abort(ReplyCode::InternalError.because("xdelay lost its temporary file"));
                progressed = true;
            }
            // After any progress the loop runs again, because the session may not have handled the
            // new input or the freed buffers yet.
            if !progressed && !has_read && self.session.wants_input() == (from_client, from_broker)
            {
                if self.session.has_no_more_for_broker() {
                    self.broker.close(cx);
                }
                if self.session.is_finished() && is_written && self.finish_output(cx) {
                    return Poll::Ready(());
                }
                if self.poll_tick(cx) {
                    continue;
                }
                self.free_idle_memory();
                std::task::ready!(self.poll_deadline(cx));
                if self.stage == Stage::Closing || self.stage == Stage::Draining {
                    return Poll::Ready(());
                }
                self.session.abort(match self.stage {
                    Stage::Handshake => {
                        ReplyCode::ConnectionForced.because("the handshake took too long")
                    }
                    _ => Session::stopping_error(),
                });
            }
        }
    }

    /// Reads from the client. Returns true if bytes or the end of the stream arrived.
    fn read_client(&mut self, cx: &mut Context<'_>) -> bool {
        self.pre_login_share.take_if(|_| self.session.is_running());
        let count = self.client.read(cx, &mut self.session.from_client);
        if let Some((share, count)) = self.pre_login_share.as_ref().zip(count) {
            metered_stream::charge(share, count);
        }
        count.is_some()
    }

    /// Frees the memory that the connection does not need while it waits for its next event, and
    /// updates its shares of the evicting budgets.
    fn free_idle_memory(&mut self) {
        self.client.shrink(&mut self.session.from_client);
        self.broker.shrink(&mut self.session.from_broker);
        self.session.free_empty_buffers();
        self.pre_login_share.take_if(|_| self.session.is_running());
        match self.session.abandoned_bytes() {
            None => self.abandoned_share = None,
            Some(bytes) => {
                let (budget, bytes) = (&self.gateway.abandoned_budget, CONNECTION_BYTES + bytes);
                self.abandoned_share
                    .get_or_insert_with(|| budget.share(bytes, self.abandoned_evicted.clone()));
            }
        }
    }

    /// Runs the periodic work that no event prompts, and returns true if a tick has passed. A tick
    /// also retries a frame that waits for space in memory or in the temporary file. An idle
    /// connection gets no ticks.
    fn poll_tick(&mut self, cx: &mut Context<'_>) -> bool {
        if !self.has_read_since_tick && self.tick.is_none() && !self.session.needs_ticks() {
            return false;
        }
        let tick = self.tick.get_or_insert_with(|| Box::pin(sleep(TICK)));
        if tick.poll_unpin(cx).is_pending() {
            return false;
        }
        self.tick = None;
        let is_quiet = !std::mem::take(&mut self.has_read_since_tick);
        self.session.on_tick(is_quiet);
        if !is_quiet {
            self.tick = Some(Box::pin(sleep(TICK)));
        }
        let is_stuck = !self.client.take_progress() && self.session.is_stuck();
        self.stuck_ticks = if is_stuck { self.stuck_ticks + 1 } else { 0 };
        if self.stuck_ticks == STUCK_TICKS_MAX {
            self.session.abort(ReplyCode::ResourceError.because(
                "the client goes on publishing, and reads none of the deliveries ahead of the broker's reply: set a prefetch limit",
            ));
        }
        true
    }

    fn poll_commits(&mut self, cx: &mut Context<'_>) -> bool {
        let context = &self.gateway.context;
        if let Some(Commit { batch, bypassed }) = self.session.take_commit() {
            bypassed
                .iter()
                .for_each(|target| context.metrics.of(target).bypassed.inc());
            self.commits
                .push_back(batch.submit(&context.store, &context.metrics));
        }
        let mut progressed = false;
        while let Some(Poll::Ready(outcome)) = self.commits.front_mut().map(|it| it.poll_unpin(cx))
        {
            self.commits.pop_front();
            progressed = true;
            match outcome {
                Ok(_) => self.session.on_durable(),
                Err(error) => {
                    self.commits.clear();
                    self.session.fail(store_failed(&error));
                }
            }
        }
        progressed
    }

    fn poll_control_tasks(&mut self, cx: &mut Context<'_>) -> bool {
        let mut progressed = false;
        if let Some(task) = self.session.take_task() {
            let (runner, requests) = TaskRunner::new(&self.gateway.control);
            self.control_task = Some((runner.run(task).boxed(), requests));
        }
        if let Some(reply) = self.session.take_control_reply()
            && let Some(reply_sender) = self.reply_sender.take()
        {
            let _ = reply_sender.send(reply);
        }
        if let Some((task, requests)) = &mut self.control_task {
            if let Poll::Ready(outcome) = task.poll_unpin(cx) {
                self.session.on_task_outcome(outcome, now());
                self.control_task = None;
                progressed = true;
            } else if let Poll::Ready(Some((request, reply_sender))) = requests.poll_recv(cx) {
                self.session.send_control_request(&request);
                self.reply_sender = Some(reply_sender);
            }
        }
        if let Some(target) = self.session.pending_plugin_check() {
            let (control, target) = (&self.gateway.control, target.clone());
            let start_check = || async move { control.is_plugin_exchange(&target).await }.boxed();
            if let Poll::Ready(reply) = self
                .plugin_check
                .get_or_insert_with(start_check)
                .poll_unpin(cx)
            {
                self.session.on_plugin_checked(reply, now());
                self.plugin_check = None;
                progressed = true;
            }
        }
        progressed
    }

    fn poll_failover(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(login) = self.session.refused_login() else {
            return false;
        };
        let failover = self.failover.get_or_insert_with(|| {
            self.gateway
                .connector
                .log_in_elsewhere(self.peer, self.first_node, login.clone())
                .boxed()
        });
        let Poll::Ready(upstream) = failover.poll_unpin(cx) else {
            return false;
        };
        self.failover = None;
        let (stream, reply) = upstream.map(|it| (it.stream, it.unread)).unzip();
        if self.session.on_other_node(reply)
            && let Some(stream) = stream
        {
            self.broker = BufferedSocket::new(stream);
        }
        true
    }

    fn poll_heartbeat(&mut self, cx: &mut Context<'_>) -> bool {
        let Some(period) = self.session.heartbeat_interval() else {
            return false;
        };
        let timer = self
            .heartbeat_timer
            .get_or_insert_with(|| Box::pin(sleep(period)));
        if timer.poll_unpin(cx).is_pending() {
            return false;
        }
        timer.as_mut().reset(Instant::now() + period);
        let [client, broker] =
            [&mut self.client, &mut self.broker].map(BufferedSocket::take_activity);
        self.session.send_heartbeats(client, broker);
        true
    }

    /// Moves to the stage that the session has reached, and becomes ready when that stage's
    /// deadline has passed.
    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.session.is_closing() {
            self.enter(Stage::Closing, LINGER_TIMEOUT);
        } else if self.session.has_no_more_for_broker() {
            self.enter(Stage::Draining, DRAIN_TIMEOUT);
        } else if self.session.is_running() {
            self.stage = self.stage.max(Stage::Running);
        }
        match self.stage {
            Stage::Running => Poll::Pending,
            _ => self.deadline.poll_unpin(cx),
        }
    }

    fn enter(&mut self, stage: Stage, time_limit: Duration) {
        if stage > self.stage {
            self.stage = stage;
            self.deadline.as_mut().reset(Instant::now() + time_limit);
        }
    }

    fn report(&mut self) {
        let (refusals, forwarded) = self.session.take_report();
        refusals
            .iter()
            .for_each(|close| self.gateway.report_refusal(self.peer, close));
        if forwarded > 0 {
            self.gateway
                .context
                .metrics
                .gateway_passed
                .inc_by(forwarded);
        }
        self.report_blocked(self.session.is_blocked());
    }

    fn report_blocked(&mut self, is_blocked: bool) {
        if std::mem::replace(&mut self.is_blocked, is_blocked) != is_blocked {
            let blocked = &self.gateway.context.metrics.gateway_blocked;
            blocked.add(if is_blocked { 1 } else { -1 });
        }
    }
}

fn now() -> Now {
    Now {
        arrival_ms: clock::arrival_ms(),
        instant: std::time::Instant::now(),
    }
}
