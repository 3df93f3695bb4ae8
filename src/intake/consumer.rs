//! Reading a vhost's queues into the store, and acking each message once it is durable.

use std::collections::BTreeSet;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, queue};
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until};

use super::acks::Acks;
use super::order::{Order, Sent};
use super::road::{Arrival, Roads};
use super::stamps::{self, Stamps};
use super::{Intake, death, policies, store_failed};
use crate::accept::Batch;
use crate::amqp::Properties;
use crate::broker::{Channel, Delivered, Event, Fault, Link, methods, topology};
use crate::message::{Envelope, Reason};
use crate::store::{Health, StoreError};
use crate::{clock, names};

/// A quorum queue sends no more than this ahead, whatever is asked.
const PREFETCH: u16 = 2000;
/// A part of the prefetch, so that the broker sends while the store commits.
const BATCH_MAX: usize = 500;
const BATCH_BYTES_MAX: usize = 1 << 20;
/// A batch waits this long for company, unless something in it is urgent. Each one costs an fsync
/// here, and its ack another in the broker.
const LINGER: Duration = Duration::from_millis(20);
/// A message is urgent if it is due within this time.
const URGENT_MS: u64 = 100;
/// How long to wait for expired messages that were counted and do not come.
const EXPIRED_PATIENCE: Duration = Duration::from_secs(1);

pub struct Consumer<'a> {
    intake: &'a Intake,
    roads: Roads,
    channel: Channel,
    _held_route: Channel,
    stamps: Stamps,
    order: Order,
    acks: Acks,
    queues: BTreeSet<String>,
    /// Messages that expired earlier. They go first, or a cancel would overtake its message.
    expired_left: u32,
    /// When the last of them came, or else the start.
    expired_at: Instant,
    replies_owed: usize,
    batch: Batch,
    batch_bytes: usize,
    /// When the batch has waited long enough. `None` if it is empty, or may wait no longer.
    linger: Option<Instant>,
    rooms: Vec<OwnedSemaphorePermit>,
    last_tag: u64,
    /// Each gives the last delivery that it covers.
    commits: FuturesOrdered<BoxFuture<'static, Result<u64, StoreError>>>,
}

impl<'a> Consumer<'a> {
    pub async fn start(intake: &'a Intake, link: &Link) -> Result<Self, Fault> {
        let stamps = Stamps::probe(&intake.context, &intake.vhost).await;
        let _held_route = policies::open_held_route(link).await?;
        let mut channel = link.channel().await?;
        channel.call(methods::prefetch(PREFETCH)).await?;
        let expired = topology::declare(&mut channel, names::EXPIRED).await?;
        let acks = Acks::start(&intake.context.store, &intake.vhost).await;
        let mut consumer = Self {
            intake,
            roads: intake.roads(link),
            channel,
            _held_route,
            stamps,
            order: Order::new(),
            acks: acks.map_err(store_failed)?,
            queues: BTreeSet::new(),
            expired_left: expired.messages,
            expired_at: Instant::now(),
            replies_owed: 0,
            batch: Batch::default(),
            batch_bytes: 0,
            linger: None,
            rooms: Vec::new(),
            last_tag: 0,
            commits: FuturesOrdered::new(),
        };
        consumer.subscribe()?;
        let arrival_stamps = matches!(stamps, Stamps::On);
        tracing::info!(vhost = &*intake.vhost, arrival_stamps, "reading the intake");
        Ok(consumer)
    }

    /// Reads until the sidecar stops or the store takes no more.
    pub async fn run(mut self) -> Result<(), Fault> {
        let context = &self.intake.context;
        let mut health = context.store.health();
        let mut changes = context.store.settings().configuration_changes();
        let mut end = std::pin::pin!(context.stop.run_until_cancelled(async {
            let _ = health.wait_for(|health| *health != Health::Ready).await;
        }));
        loop {
            (self.order.redeliveries).set_expected(self.acks.expects_redeliveries());
            // While one commit is under way, the next batch gathers.
            if (self.commits.is_empty() && self.linger.is_none()) || self.is_batch_full() {
                self.submit();
            }
            tokio::select! {
                biased;
                _ = &mut end => break,
                Some(commit) = self.commits.next() => self.ack(commit)?,
                Ok(()) = changes.changed() => self.subscribe()?,
                Some(()) = OptionFuture::from(self.linger.map(sleep_until)) => self.linger = None,
                queues = self.acks.next(&self.queues), if self.is_subscribed() => {
                    self.ask(queues.map_err(store_failed)?)?;
                }
                Some(()) = OptionFuture::from(self.order.ask_at().map(sleep_until)), if self.is_subscribed() => {
                    let queues = self.order.ask(&self.queues);
                    self.ask(queues)?;
                }
                event = self.channel.next() => {
                    self.on_event(event?).await?;
                    while self.channel.has_more() && !self.is_batch_full() {
                        let event = self.channel.next().await?;
                        self.on_event(event).await?;
                    }
                }
                () = async { sleep_until(self.expired_at + EXPIRED_PATIENCE).await }, if self.expired_left > 0 => {
                    self.expired_left = 0;
                    self.subscribe()?;
                }
            }
        }
        self.finish().await
    }

    /// Acks what is stored. What was delivered and not read goes back to its queue.
    async fn finish(mut self) -> Result<(), Fault> {
        self.submit();
        while let Some(commit) = self.commits.next().await {
            self.ack(commit)?;
        }
        // A bare close could lose the last acks. A cancel would keep them too, but a quorum queue
        // then puts the deliveries that are under way back ahead of the earlier ones.
        self.ask(self.queues.clone())?;
        while self.replies_owed > 0 {
            if let Event::Method(reply) = self.channel.next().await? {
                self.on_reply(&reply);
            }
        }
        self.acks.finish().await.map_err(store_failed)
    }

    /// A queue answers this only after the acks ahead of it.
    fn ask(&mut self, queues: impl IntoIterator<Item = String>) -> Result<(), Fault> {
        for queue in queues {
            (self.channel).send(methods::declare_queue(&queue, |it| it.passive = true))?;
            self.replies_owed += 1;
        }
        if self.replies_owed == 0 {
            self.acks.on_answers();
        }
        Ok(())
    }

    fn on_reply(&mut self, reply: &AMQPClass) {
        self.replies_owed = self.replies_owed.saturating_sub(1);
        if let AMQPClass::Queue(queue::AMQPMethod::DeclareOk(queue)) = reply {
            self.acks.on_answer(queue.consumer_count);
            // The broker says 0 of everything for a queue that has not answered in time.
            if queue.consumer_count > 0 {
                (self.order).on_depth(queue.queue.as_str(), queue.message_count);
            }
        }
    }

    fn is_subscribed(&self) -> bool {
        self.expired_left == 0 && self.replies_owed == 0
    }

    fn subscribe(&mut self) -> Result<(), Fault> {
        let mut wanted = BTreeSet::from([names::EXPIRED, names::HELD].map(String::from));
        if self.expired_left == 0 {
            wanted.append(&mut self.intake.queues());
        }
        let ended = (self.queues.difference(&wanted)).map(|it| methods::stop_consuming(it));
        let begun = (wanted.difference(&self.queues)).map(|it| methods::consume(it));
        for method in ended.chain(begun) {
            self.channel.send(method)?;
            self.replies_owed += 1;
        }
        self.queues = wanted;
        Ok(())
    }

    async fn on_event(&mut self, event: Event) -> Result<(), Fault> {
        match event {
            Event::Delivered(delivered) => {
                if self.batch.is_empty() {
                    self.linger = Some(Instant::now() + LINGER);
                }
                let (queue, tag) = (delivered.consumer_tag.clone(), delivered.tag);
                let redelivered = delivered.redelivered;
                self.read(delivered).await;
                if self.batch.came_by_queue(self.acks.receipt(tag)) {
                    self.acks.on_id(&queue, tag);
                }
                if redelivered {
                    // It waits for company, which may be a cancel that has been answered already.
                    self.acks.on_redelivery(tag);
                } else if !self.batch.can_last_wait(clock::now_ms() + URGENT_MS) {
                    self.linger = None;
                }
                if self.expired_left > 0 && queue == names::EXPIRED {
                    (self.expired_left, self.expired_at) = (self.expired_left - 1, Instant::now());
                    self.subscribe()?;
                }
            }
            Event::Method(reply) => {
                self.on_reply(&reply);
                if self.replies_owed == 0 {
                    self.acks.on_answers();
                    self.intake.report(Ok(()));
                }
            }
            _ => {}
        }
        Ok(())
    }

    async fn read(&mut self, delivered: Delivered) {
        let Delivered {
            content,
            routing_key,
            ..
        } = delivered;
        self.last_tag = delivered.tag;
        self.batch_bytes += content.properties.len() + content.body.len();
        self.rooms.extend(delivered.room);
        let mut properties = match Properties::parse(&content.properties) {
            Ok(properties) => properties,
            Err(error) => {
                let envelope = Envelope::new(routing_key, content.clone());
                let target = self.roads.target("");
                return (self.batch).dead(target, envelope, Reason::Invalid, error.to_string());
            }
        };
        let expiries = usize::from(delivered.consumer_tag == names::EXPIRED)
            + 2 * usize::from(delivered.consumer_tag == names::HELD);
        let mut sent = None;
        if let Some(stamp_ms) = stamps::stamp_ms(&properties.headers) {
            if self.stamps.need_probe() {
                self.stamps = Stamps::probe(&self.intake.context, &self.intake.vhost).await;
            }
            if matches!(self.stamps, Stamps::On) {
                properties.headers.remove(stamps::HEADER);
                // Dead-lettering leaves the stamp of the first publish, which was to another queue.
                let (tag, is_direct) =
                    (delivered.tag, death::count(&properties.headers) <= expiries);
                sent = is_direct.then_some(Sent { stamp_ms, tag });
            }
        }
        let arrival = Arrival {
            queue: &delivered.consumer_tag,
            exchange: delivered.exchange,
            routing_key,
            properties,
            body: content.body.clone(),
            arrival_ms: clock::arrival_ms(),
            sent,
            redelivered: delivered.redelivered,
        };
        self.roads.admit(arrival, &mut self.order, &mut self.batch);
    }

    fn is_batch_full(&self) -> bool {
        self.batch.len() >= BATCH_MAX || self.batch_bytes >= BATCH_BYTES_MAX
    }

    fn submit(&mut self) {
        (self.batch_bytes, self.linger) = (0, None);
        if self.batch.is_empty() {
            return;
        }
        let context = &self.intake.context;
        let commit = std::mem::take(&mut self.batch).submit(&context.store, &context.metrics);
        let (rooms, tag) = (std::mem::take(&mut self.rooms), self.last_tag);
        let commit = commit.map(move |outcome| {
            drop(rooms);
            outcome.map(|()| tag)
        });
        self.commits.push_back(commit.boxed());
    }

    fn ack(&mut self, commit: Result<u64, StoreError>) -> Result<(), Fault> {
        let tag = commit.map_err(store_failed)?;
        self.channel.ack(tag, true);
        self.acks.on_ack(tag);
        Ok(())
    }
}
