//! Reads a vhost's queues into the store, and acks each message once it is durable.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use foldhash::quality::RandomState;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::ack_counter::AckCounter;
use super::acks::{AckAction, Acks};
use super::arrival_stamps::{self, Stamps};
use super::consumer_channels::{ConsumerChannels, Input, PREFETCH};
use super::interpreter::{Arrival, Interpreter};
use super::majority_check::MajorityCheck;
use super::quota_check::QuotaCheck;
use super::reconnect_state::Recovery;
use super::request_order::ArrivalStamp;
use super::shared_state::{VhostIntake, store_failed};
use super::{last_death, poison, policy_protection, queue_upkeep};
use crate::accept::{Batch, Entry};
use crate::amqp::Properties;
use crate::broker::{BrokerError, Channel, Connection, Delivered, topology};
use crate::message::dead_letter::wrap_unreadable;
use crate::message::headers::QUEUE_ADDED;
use crate::shim::catch_up::{Backlog, LEAD};
use crate::store::{Health, Outcome, StoreError, StoreFuture};
use crate::{clock, names};

/// A batch is smaller than the prefetch, so that the broker keeps sending while the store commits.
const BATCH_MAX: usize = 500;
const BATCH_BYTES_MAX: usize = 1 << 20;
/// A batch waits this long for more deliveries, unless one in it is urgent. Each batch costs an
/// fsync here, and its ack costs another in the broker.
const LINGER: Duration = Duration::from_millis(20);
/// A message is urgent if it is due within this time.
const URGENT_MS: u64 = 100;
/// The consumer waits this long for an expired message that was counted and has not come.
const EXPIRED_TIMEOUT: Duration = Duration::from_secs(1);
/// The reader of a vhost with queues of the shim moves its release limit this often.
const LIMIT_PERIOD: Duration = Duration::from_millis(500);
const SLOW_PASS_TIMEOUT: Duration = Duration::from_secs(5);
/// Properties that exceed a frame by this much would not fit even without the headers that
/// dead-lettering has added.
const DEATHS_BYTES_MAX: usize = 4096;

pub struct Consumer<'a> {
    intake: &'a VhostIntake,
    recovery: &'a mut Recovery,
    interpreter: Interpreter,
    quota_check: QuotaCheck,
    channels: ConsumerChannels,
    frame_max: usize,
    _held_route: Channel,
    stamps: Stamps,
    acks: Acks,
    ack_counter: AckCounter,
    majority: MajorityCheck,
    /// These arguments of an [`AckAction::WriteCounter`] wait for the majority check.
    next_counter: Option<(u64, bool)>,
    counter_write: Option<StoreFuture<Vec<Outcome>>>,
    /// This many messages that expired before the start are still to come. They are read first, or
    /// a cancel would overtake its message.
    expired_left: u32,
    /// The last of the expired messages came at this time. Before the first, it is the start time.
    expired_at: Instant,
    /// A slow pass that has not met its unreadable message gives up at this time.
    slow_pass_ends_at: Option<Instant>,
    batch: Batch,
    /// This count includes dropped deliveries, which have no entry but are acked in their turn.
    batch_deliveries: usize,
    batch_bytes: usize,
    /// The batch has waited long enough at this time. The value is `None` if the batch is empty, or
    /// may wait no longer.
    linger_until: Option<Instant>,
    memory_permits: Vec<OwnedSemaphorePermit>,
    last_tag: u64,
    backlog: Backlog,
    /// This is true if the batch has a message of the backlog.
    has_backlog: bool,
    /// This many of the commits have such a message.
    backlog_commits: usize,
    /// The release limit was last moved at this time. The value is `None` if the vhost had no
    /// queue of the shim at the start.
    limit_moved_at: Option<Instant>,
    commits: FuturesOrdered<BoxFuture<'static, Result<Committed, StoreError>>>,
}

struct Committed {
    last_tag: u64,
    /// If the batch was part of the shim's backlog, this is the limit on releases after it.
    release_limit_ms: Option<u64>,
}

impl<'a> Consumer<'a> {
    pub async fn start(
        intake: &'a VhostIntake,
        connection: &Connection,
        recovery: &'a mut Recovery,
    ) -> Result<Self, BrokerError> {
        let store = &intake.context.store;
        let stamps = Stamps::detect(&intake.context, &intake.vhost).await;
        let _held_route = policy_protection::open_held_route(connection, &intake.outages).await?;
        let expired =
            topology::declare_exchange_and_queue(&mut connection.channel().await?, names::EXPIRED)
                .await?;
        let ack_counter = AckCounter::start(store, &intake.vhost)
            .await
            .map_err(store_failed)?;
        let has_earlier = !ack_counter.earlier.is_empty();
        let mut expected = recovery.take_expected(&ack_counter.earlier);
        if expired.messages > 0 || intake.outages.is_down(names::EXPIRED) {
            expected.forget_uncertain();
        }
        let (shim, counted_ms) = (&intake.context.shim, clock::now_ms());
        let has_shim_queues = !shim.queues(&intake.vhost).is_empty();
        let backlog = Backlog::new(queue_upkeep::shim_depths(intake, connection).await?);
        if has_shim_queues {
            let limit_ms = backlog.limit_ms(counted_ms);
            shim.release_limits.raise(&intake.vhost, limit_ms);
        }
        let is_slow_pass = recovery.slow_pass_queue().is_some();
        let prefetch = if is_slow_pass { 1 } else { PREFETCH };
        let skips_expired = is_slow_pass || intake.outages.is_down(names::EXPIRED);
        let now = Instant::now();
        let mut consumer = Self {
            intake,
            interpreter: intake.interpreter(connection),
            quota_check: QuotaCheck::default(),
            channels: ConsumerChannels::open(connection, prefetch, recovery.consumers_max())?,
            recovery,
            frame_max: connection.negotiated.frame_max,
            _held_route,
            stamps,
            acks: Acks::new(now, store.is_shared(), has_earlier, expected),
            ack_counter,
            majority: MajorityCheck::open(connection).await?,
            next_counter: None,
            counter_write: None,
            expired_left: if skips_expired { 0 } else { expired.messages },
            expired_at: now,
            slow_pass_ends_at: is_slow_pass.then(|| now + SLOW_PASS_TIMEOUT),
            batch: Batch::default(),
            batch_deliveries: 0,
            batch_bytes: 0,
            linger_until: None,
            memory_permits: Vec::new(),
            last_tag: 0,
            backlog,
            has_backlog: false,
            backlog_commits: 0,
            limit_moved_at: has_shim_queues.then_some(now),
            commits: FuturesOrdered::new(),
        };
        consumer.subscribe()?;
        let arrival_stamps = matches!(stamps, Stamps::On);
        tracing::info!(vhost = &*intake.vhost, arrival_stamps, "reading the intake");
        Ok(consumer)
    }

    /// Reads until `end` is cancelled, the store takes no more messages, a slow pass ends, or the
    /// shim's backlog has to be counted anew.
    pub async fn run(mut self, end: &CancellationToken) -> Result<(), BrokerError> {
        let outcome = async {
            self.read_until(end).await?;
            self.finish().await
        };
        let outcome = outcome.await;
        if outcome.as_ref().is_err_and(poison::is_crash) {
            self.await_commits().await?;
            OptionFuture::from(self.counter_write).await;
            self.recovery
                .expect_repeats(self.acks.into_expected(), self.ack_counter.known_readers());
        }
        outcome
    }

    async fn read_until(&mut self, end: &CancellationToken) -> Result<(), BrokerError> {
        let context = &self.intake.context;
        let mut health = context.store.health();
        let mut changes = context.store.config().subscribe();
        let mut outages = self.intake.outages.changes();
        let mut shim_changes = context.shim.changes();
        let mut end = std::pin::pin!(end.run_until_cancelled(async {
            let _ = health.wait_for(|health| *health != Health::Ready).await;
        }));
        // A queue may have recovered since the consumer started.
        outages.mark_changed();
        shim_changes.mark_changed();
        loop {
            self.interpreter
                .redeliveries
                .set_expected(self.acks.expects_redeliveries());
            // While one commit is in progress, deliveries collect in the next batch.
            if (self.commits.is_empty() && self.linger_until.is_none()) || self.is_batch_full() {
                self.submit();
            }
            self.run_ack_actions();
            let may_ask = self.expired_left == 0 && self.acks.has_all_replies();
            let move_limit_at = self.limit_moved_at.map(|it| it + LIMIT_PERIOD);
            tokio::select! {
                biased;
                _ = &mut end => break,
                Some(commit) = self.commits.next() => self.on_commit(commit.map_err(store_failed)?),
                Some(()) = OptionFuture::from(move_limit_at.map(sleep_until)) => {
                    if !self.move_release_limit() {
                        break;
                    }
                }
                Ok(()) = shim_changes.changed() => {
                    if self.limit_moved_at.is_none() && !context.shim.queues(&self.intake.vhost).is_empty() {
                        break;
                    }
                    self.subscribe()?;
                }
                Ok(()) = changes.changed() => self.subscribe()?,
                Ok(()) = outages.changed() => self.subscribe()?,
                Some(()) = OptionFuture::from(self.linger_until.map(sleep_until)) => self.linger_until = None,
                Some(()) = OptionFuture::from(self.acks.wake_at().map(sleep_until)) => {}
                passed = self.majority.pass(), if self.next_counter.is_some() => {
                    passed?;
                    let write = |(covered, ends_earlier)| self.ack_counter.update(covered, ends_earlier);
                    self.counter_write = self.next_counter.take().map(write);
                }
                Some(outcome) = OptionFuture::from(self.counter_write.as_mut()) => {
                    self.counter_write = None;
                    outcome.map_err(store_failed)?;
                    self.acks.on_counter_written();
                }
                Some(()) = OptionFuture::from(self.interpreter.order.next_poll_at().map(sleep_until)), if may_ask => {
                    let queues = self.interpreter.order.queues_to_poll(self.acks.queues());
                    self.acks.request_depths(queues);
                }
                Some(()) = OptionFuture::from(self.slow_pass_ends_at.map(sleep_until)) => {
                    self.recovery.end_slow_pass();
                    break;
                }
                input = self.channels.next() => {
                    self.on_input(input?).await?;
                    while self.channels.has_more() && !self.is_batch_full() {
                        let input = self.channels.next().await?;
                        self.on_input(input).await?;
                    }
                }
                () = async { sleep_until(self.expired_at + EXPIRED_TIMEOUT).await }, if self.expired_left > 0 => {
                    self.expired_left = 0;
                    self.subscribe()?;
                }
            }
        }
        Ok(())
    }

    /// Stores and acks what has been read. Deliveries that were not read go back to their queues.
    async fn finish(&mut self) -> Result<(), BrokerError> {
        self.submit();
        self.await_commits().await?;
        self.acks.finish();
        loop {
            match self.run_ack_actions() {
                Some(true) if self.majority.passes_now().await => {
                    return self.ack_counter.remove().await.map_err(store_failed);
                }
                Some(_) => return Ok(()),
                None => {
                    let input = self.channels.next().await?;
                    self.on_reply(input);
                }
            }
        }
    }

    async fn await_commits(&mut self) -> Result<(), BrokerError> {
        while let Some(commit) = self.commits.next().await {
            self.on_commit(commit.map_err(store_failed)?);
        }
        Ok(())
    }

    /// Returns false if the reader has stood still for so long that it may have a new backlog.
    fn move_release_limit(&mut self) -> bool {
        let last_at = self.limit_moved_at.replace(Instant::now());
        if last_at.is_some_and(|it| it.elapsed() > LEAD) {
            return false;
        }
        self.backlog.end_if_stale();
        if self.backlog.is_empty() && !self.has_backlog && self.backlog_commits == 0 {
            let VhostIntake { context, vhost, .. } = self.intake;
            let limit_ms = self.backlog.limit_ms(clock::now_ms());
            context.shim.release_limits.set(vhost, limit_ms);
        }
        true
    }

    fn on_commit(&mut self, commit: Committed) {
        self.acks.on_commit(commit.last_tag);
        if let Some(limit_ms) = commit.release_limit_ms {
            let VhostIntake { context, vhost, .. } = self.intake;
            context.shim.release_limits.raise(vhost, limit_ms);
            self.backlog_commits -= 1;
        }
    }

    /// Runs the actions that [`Acks`] has ready. Returns `None` until [`AckAction::End`], and then
    /// whether the queues have all of the acks.
    fn run_ack_actions(&mut self) -> Option<bool> {
        while let Some(action) = self.acks.next(Instant::now()) {
            match action {
                AckAction::Ack(tag) => self.channels.ack_up_to(tag),
                AckAction::Ping => self.channels.ping(),
                AckAction::RequestDepth(queue) => self.channels.request_depth(&queue),
                AckAction::WriteCounter {
                    covered,
                    ends_earlier,
                } => self.next_counter = Some((covered, ends_earlier)),
                AckAction::End { has_all_acks } => return Some(has_all_acks),
            }
        }
        None
    }

    fn subscribe(&mut self) -> Result<(), BrokerError> {
        let all = self.intake.consumed_queues();
        let is_wanted = |queue: &&String| match self.recovery.slow_pass_queue() {
            Some(only) => *queue == only,
            None if self.expired_left > 0 => [names::EXPIRED, names::HELD].contains(&&***queue),
            None => true,
        };
        // Cancelling the consumer of a queue that has gone down would block the channel.
        let is_usable = |queue: &&String| {
            !self.intake.outages.is_down(queue) || self.acks.queues().contains(*queue)
        };
        let wanted = BTreeSet::from_iter(all.iter().filter(is_wanted).filter(is_usable).cloned());
        let requests = self.channels.subscribe(&wanted)?;
        let reads_all = wanted == all;
        self.acks.on_subscribe(wanted, reads_all, requests);
        Ok(())
    }

    fn on_reply(&mut self, input: Input) {
        match input {
            Input::Pong => self.acks.on_pong(),
            Input::Subscribed => self.acks.on_reply(),
            Input::Depth(queue, depth) => {
                self.acks.on_depth(&queue, depth);
                // The broker reports both counts as 0 for a queue that has not answered in time.
                if depth.consumers > 0 {
                    self.interpreter.order.on_depth(&queue, depth.messages);
                }
            }
            Input::Delivered(_) | Input::Other => {}
        }
    }

    async fn on_input(&mut self, input: Input) -> Result<(), BrokerError> {
        let Input::Delivered(mut delivered) = input else {
            let is_reply = matches!(input, Input::Subscribed | Input::Depth(..));
            self.on_reply(input);
            if is_reply && self.acks.has_all_replies() {
                self.intake.set_reader_status(Ok(()));
            }
            return Ok(());
        };
        if self.batch_deliveries == 0 {
            self.linger_until = Some(Instant::now() + LINGER);
        }
        self.memory_permits.extend(delivered.memory_permit.take());
        let (queue, tag) = (&delivered.consumer_tag, delivered.tag);
        self.last_tag = tag;
        self.batch_deliveries += 1;
        self.batch_bytes += delivered.content.properties.len() + delivered.content.body.len();
        let mut can_wait = false;
        if let Some((mut entry, body)) = self.read(&delivered).await {
            if entry.scheduled_id().is_some() {
                entry.set_receipt(self.ack_counter.receipt(tag));
                self.acks.on_id(queue, tag);
            }
            can_wait = entry.can_wait(clock::now_ms() + URGENT_MS);
            self.batch.push(entry, body);
        }
        let start_ms = self.interpreter.last_start_ms.take();
        if !self.backlog.is_empty() {
            let queue = String::from_utf8_lossy(queue);
            self.has_backlog |= self.backlog.on_delivery(&queue, start_ms);
        }
        if self.recovery.slow_pass_queue().is_some() {
            self.linger_until = None;
            self.recovery.on_slow_pass_delivery();
            self.slow_pass_ends_at = Some(match delivered.redelivered {
                true => Instant::now() + SLOW_PASS_TIMEOUT,
                false => Instant::now(),
            });
        }
        // A redelivery is not stored early, because its cancel may be redelivered right behind it.
        if !delivered.redelivered && !can_wait {
            self.linger_until = None;
        }
        if self.expired_left > 0 && *queue == names::EXPIRED {
            (self.expired_left, self.expired_at) = (self.expired_left - 1, Instant::now());
            if self.expired_left == 0 {
                self.subscribe()?;
            }
        }
        Ok(())
    }

    /// Returns the entry and the body to store for a delivery, or `None` if it only needs its ack.
    async fn read(&mut self, delivered: &Delivered) -> Option<(Entry, Bytes)> {
        let (queue, content) = (&delivered.consumer_tag, &delivered.content);
        let properties = match content.properties.len() > self.frame_max + DEATHS_BYTES_MAX {
            true => Err("its headers are larger than the broker's frame_max".into()),
            false => Properties::parse(&content.properties).map_err(|error| error.to_string()),
        };
        let fingerprint = fingerprint(delivered, properties.as_ref().ok());
        let is_repeat =
            self.acks
                .on_delivery(queue, delivered.tag, fingerprint, delivered.redelivered);
        let mut properties = match properties {
            Ok(properties) => properties,
            Err(_) if is_repeat => return None,
            Err(error) => {
                let queue = self.interpreter.target(&String::from_utf8_lossy(queue));
                let (key, content) = (delivered.routing_key.clone(), wrap_unreadable(content));
                return Some(poison::dead_letter(queue, key, content, error));
            }
        };
        let expiries =
            usize::from(*queue == names::EXPIRED) + 2 * usize::from(*queue == names::HELD);
        let mut stamp = None;
        if let Some(stamp_ms) = arrival_stamps::stamp_ms(&properties.headers) {
            if self.stamps.should_detect_again() {
                self.stamps = Stamps::detect(&self.intake.context, &self.intake.vhost).await;
            }
            if matches!(self.stamps, Stamps::On) {
                properties.headers.remove(arrival_stamps::HEADER);
                // Dead-lettering leaves the stamp of the first publish, which was to another queue.
                let (tag, is_direct) = (
                    delivered.tag,
                    last_death::count(&properties.headers) <= expiries,
                );
                stamp = is_direct.then_some(ArrivalStamp { stamp_ms, tag });
            }
        }
        let arrival = Arrival {
            stamp,
            ..Arrival::new(delivered, properties)
        };
        // A repeat is interpreted too, because the order of requests has to record it.
        let entry = self.interpreter.interpret(arrival).filter(|_| !is_repeat)?;
        let checked = self
            .quota_check
            .apply(&self.intake.context, entry, content.body.len());
        Some((checked.await, content.body.clone()))
    }

    fn is_batch_full(&self) -> bool {
        self.batch_deliveries >= BATCH_MAX || self.batch_bytes >= BATCH_BYTES_MAX
    }

    fn submit(&mut self) {
        (self.batch_bytes, self.linger_until) = (0, None);
        if std::mem::take(&mut self.batch_deliveries) == 0 {
            return;
        }
        let context = &self.intake.context;
        let commit = std::mem::take(&mut self.batch).submit(&context.store, &context.metrics);
        let memory_permits = std::mem::take(&mut self.memory_permits);
        self.backlog_commits += usize::from(self.has_backlog);
        let committed = Committed {
            last_tag: self.last_tag,
            release_limit_ms: std::mem::take(&mut self.has_backlog)
                .then(|| self.backlog.limit_ms(clock::now_ms())),
        };
        let commit = commit.map(move |outcome| {
            drop(memory_permits);
            outcome.map(|_| committed)
        });
        // A batch of only dropped deliveries needs no commit. Its ack still waits for the commits
        // before it, because this queue yields in order.
        self.commits.push_back(commit.boxed());
    }
}

/// Returns a hash that is the same for each delivery of a message. A queue adds headers and sorts
/// them, so properties that cannot be parsed are left out.
fn fingerprint(delivered: &Delivered, properties: Option<&Properties<'_>>) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    let mut hasher = HASHER.build_hasher();
    let body = &delivered.content.body;
    (&delivered.exchange, &delivered.routing_key, body).hash(&mut hasher);
    if let Some(properties) = properties {
        properties
            .all_but_headers()
            .for_each(|it| it.hash(&mut hasher));
        let headers = properties.headers.0.iter();
        let headers =
            headers.filter(|(name, _)| !QUEUE_ADDED.iter().any(|it| it.as_bytes() == *name));
        let hashes = headers.map(|(name, value)| HASHER.hash_one((name, value.kind, &value.data)));
        hashes.fold(0, u64::wrapping_add).hash(&mut hasher);
    }
    hasher.finish()
}
