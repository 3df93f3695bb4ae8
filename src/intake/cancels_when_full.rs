//! Reads the cancels in a vhost's queues while the store takes no new messages.
//!
//! Every other delivery is left unacked, and only its id is kept. It goes back to its queue, in
//! order, when the store has space. A cancel must not overtake its own message, so it acts only if
//! no such delivery has its id, and no message is still undelivered in its queue or among the
//! expired ones. A queue delivers at most [`PREFETCH`] unacked messages, so cancels wait while a
//! queue has a longer backlog.

use std::collections::{BTreeSet, HashSet};

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::consumer_channels::{ConsumerChannels, Input, PREFETCH};
use super::interpreter::{Arrival, Interpreter};
use super::request_order::DELIVERY_GRACE;
use super::shared_state::{VhostIntake, store_failed};
use crate::accept::Batch;
use crate::amqp::Properties;
use crate::broker::{BrokerError, Connection, Delivered};
use crate::message::Action;
use crate::names;
use crate::store::Health;

/// After this many deliveries the reader starts again, which frees their tags.
const DELIVERIES_MAX: u64 = 1 << 20;

struct CancelReader<'a> {
    intake: &'a VhostIntake,
    interpreter: Interpreter,
    channels: ConsumerChannels,
    queues: BTreeSet<String>,
    waiting_ids: HashSet<Bytes>,
    cancels: Vec<WaitingCancel>,
    last_tag: u64,
}

struct WaitingCancel {
    queue: String,
    tag: u64,
    id: Bytes,
    /// This batch holds the cancel alone. Unlike an entry, it does not keep the properties.
    batch: Batch,
}

/// Reads cancels until the store is no longer full, `end` is cancelled, or the reader has had
/// [`DELIVERIES_MAX`] deliveries.
pub async fn read_cancels(
    intake: &VhostIntake,
    connection: &Connection,
    consumers_max: usize,
    end: &CancellationToken,
) -> Result<(), BrokerError> {
    let mut reader = CancelReader {
        intake,
        interpreter: intake.interpreter(connection),
        channels: ConsumerChannels::open(connection, PREFETCH, consumers_max)?,
        queues: BTreeSet::new(),
        waiting_ids: HashSet::new(),
        cancels: Vec::new(),
        last_tag: 0,
    };
    end.run_until_cancelled(reader.run())
        .await
        .unwrap_or(Ok(()))
}

impl CancelReader<'_> {
    async fn run(&mut self) -> Result<(), BrokerError> {
        let health = self.intake.context.store.health();
        while *health.borrow() == Health::Full && self.last_tag < DELIVERIES_MAX {
            self.queues = self.intake.working_queues();
            self.channels.subscribe(&self.queues)?;
            let last_tag = self.last_tag;
            let emptied = self.find_emptied().await?;
            self.read_until(Instant::now() + DELIVERY_GRACE).await?;
            if !emptied.is_empty() {
                self.channels.ping();
                while !matches!(self.next().await?, Input::Pong) {}
                self.submit_cancels(last_tag, &emptied).await?;
            }
        }
        // The queues are asked once more, because just closing the channel could lose the last
        // acks.
        self.find_empty(self.queues.clone()).await.map(drop)
    }

    /// Returns the queues whose waiting cancels can no longer overtake a message, because nothing
    /// in them is undelivered. The set includes the queues for expired messages, and is empty while
    /// one of those has an undelivered message.
    async fn find_emptied(&mut self) -> Result<BTreeSet<String>, BrokerError> {
        self.cancels.retain(|it| !self.waiting_ids.contains(&it.id));
        let mut queues = BTreeSet::from_iter(self.cancels.iter().map(|it| it.queue.clone()));
        if queues.is_empty() {
            return Ok(queues);
        }
        let expiry_queues = [names::EXPIRED, names::HELD];
        queues.extend(expiry_queues.map(String::from));
        queues.retain(|it| self.queues.contains(it));
        let empty = self.find_empty(queues).await?;
        let has_expired = |it: &&str| self.queues.contains(*it) && !empty.contains(*it);
        Ok(match expiry_queues.iter().any(has_expired) {
            true => BTreeSet::new(),
            false => empty,
        })
    }

    async fn find_empty(
        &mut self,
        mut queues: BTreeSet<String>,
    ) -> Result<BTreeSet<String>, BrokerError> {
        queues.iter().for_each(|it| self.channels.request_depth(it));
        let mut pending_replies = queues.len();
        while pending_replies > 0 {
            if let Input::Depth(queue, depth) = self.next().await? {
                pending_replies -= 1;
                // The broker reports both counts as 0 for a queue that has not answered in time.
                if depth.messages > 0 || depth.consumers == 0 {
                    queues.remove(&queue);
                }
            }
        }
        Ok(queues)
    }

    async fn read_until(&mut self, until: Instant) -> Result<(), BrokerError> {
        loop {
            tokio::select! {
                biased;
                () = sleep_until(until) => return Ok(()),
                input = self.next() => drop(input?),
            }
        }
    }

    /// Returns the next input. A delivery is handled here, and returned as [`Input::Other`]. This
    /// function is cancel safe.
    async fn next(&mut self) -> Result<Input, BrokerError> {
        match self.channels.next().await? {
            Input::Delivered(delivered) => self.on_delivery(&delivered),
            other => return Ok(other),
        }
        Ok(Input::Other)
    }

    fn on_delivery(&mut self, delivered: &Delivered) {
        self.last_tag = delivered.tag;
        // The copy keeps a cancel from holding on to the connection's buffer.
        let routing_key = Bytes::copy_from_slice(&delivered.routing_key);
        let Ok(properties) = Properties::parse(&delivered.content.properties) else {
            return;
        };
        let arrival = Arrival {
            routing_key,
            ..Arrival::new(delivered, properties)
        };
        let Some(entry) = self.interpreter.interpret(arrival) else {
            return;
        };
        self.waiting_ids.extend(entry.scheduled_id().cloned());
        if let Some(Action::Cancel(id)) = entry.action().cloned() {
            let mut batch = Batch::default();
            batch.push(entry, Bytes::new());
            self.cancels.push(WaitingCancel {
                queue: String::from_utf8_lossy(&delivered.consumer_tag).into(),
                tag: delivered.tag,
                id,
                batch,
            });
        }
    }

    async fn submit_cancels(
        &mut self,
        last_tag: u64,
        emptied: &BTreeSet<String>,
    ) -> Result<(), BrokerError> {
        let may_act = |it: &mut WaitingCancel| {
            it.tag <= last_tag && emptied.contains(&it.queue) && !self.waiting_ids.contains(&it.id)
        };
        let (mut batch, mut tags) = (Batch::default(), Vec::new());
        for mut cancel in self.cancels.extract_if(.., may_act) {
            batch.append(&mut cancel.batch);
            tags.push(cancel.tag);
        }
        if !tags.is_empty() {
            let context = &self.intake.context;
            let commit = batch.submit(&context.store, &context.metrics);
            commit.await.map_err(store_failed)?;
            tags.into_iter().for_each(|tag| self.channels.ack_one(tag));
        }
        Ok(())
    }
}
