//! Moves the messages that xdelay cannot read to the dead letters.
//!
//! RabbitMQ converts a message as it delivers it. If it cannot convert one to AMQP 0-9-1, such as
//! an AMQP 1.0 message with a UUID property, it ends the reader's connection and does not say why.
//! [`remove`] finds such messages by trial:
//!
//! 1. An AMQP 1.0 receiver takes the queue's first messages, and holds them.
//! 2. The receiver releases some of them. A quorum queue delivers returned messages first, so a
//!    consumer on another connection gets exactly those over 0-9-1. Then the receiver takes them
//!    again.
//! 3. If that connection ended, the next trial has half as many. A message that ends it alone is
//!    stored as a dead letter, whose body is the message's AMQP 1.0 encoding.
//!
//! The readable messages pass their last trial in order, and so go back to the queue in order. How
//! often a message has been delivered plays no part.

use std::collections::{HashSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::quality::RandomState;
use tokio::time::timeout;

use super::consumer_channels::PREFETCH;
use super::shared_state::store_failed;
use crate::accept::{Batch, Entry, Ingress, Request};
use crate::amqp::methods::{self, QueueCounts};
use crate::amqp::{Close, Content, v1};
use crate::broker::{Amqp1Receiver, Amqp1Session, BrokerError, ChannelEvent, Connection, topology};
use crate::context::Context;
use crate::message::dead_letter::wrap_amqp1;
use crate::message::{Reason, Target};

const CONNECTION_NAME: &str = "poison search";
/// A trial waits only this long for a message, because the message may have expired.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);
/// The broker logs the deliveries that were in transit at a crash, which takes it seconds for a
/// megabyte. So a trial has at most this many bytes, or else one message.
const TRIAL_BYTES: usize = 24 << 10;
const STEP_TIMEOUT: Duration = Duration::from_secs(120);
/// A message is blamed for a connection that is lost without a close from the broker only if that
/// happens this many times in a row.
const SILENT_LOSSES: usize = 3;
const CONVERSION_ERROR: &str = "the broker cannot deliver it over AMQP 0-9-1, as with a UUID, char or decimal among its properties";

#[derive(Debug, PartialEq, Eq)]
pub enum SearchOutcome {
    Clean,
    /// The unreadable messages are in the store.
    Removed,
    /// One of the first messages ends a connection over 0-9-1, and another does so over 1.0, as one
    /// with a decimal header does. The queue now has this many to deliver again.
    Obstructed(u32),
}

/// The AMQP 1.0 receiver holds this message, and has neither accepted nor released it.
struct HeldMessage {
    id: u32,
    fingerprint: u64,
    bytes: usize,
}

/// A search runs its trials on a 0-9-1 connection of its own, which any trial may end.
struct PoisonSearch<'a> {
    context: &'a Context,
    vhost: &'a Arc<str>,
    queue: &'a str,
    connection: Connection,
}

/// Returns true if the broker has ended a connection as it does over a message that it cannot
/// convert.
pub fn is_crash(error: &BrokerError) -> bool {
    matches!(error, BrokerError::ConnectionClosed(Close { code: 541, text }) if text == "INTERNAL_ERROR")
}

/// Moves the unreadable messages among the first `window` of a queue to the dead letters. The
/// window must include every message that was returned to the queue.
pub async fn remove(
    context: &Context,
    vhost: &Arc<str>,
    queue: &str,
    window: u32,
) -> Result<SearchOutcome, BrokerError> {
    let connection = Connection::open(&context.endpoint, vhost, CONNECTION_NAME).await?;
    let mut search = PoisonSearch {
        context,
        vhost,
        queue,
        connection,
    };
    let outcome = search.search(window).await;
    search.connection.close().await;
    outcome
}

/// Logs that a message in `queue` is unreadable, and returns its dead letter with the body.
pub fn dead_letter(queue: Target, key: Bytes, wrapped: Content, error: String) -> (Entry, Bytes) {
    let (vhost, name) = (&*queue.vhost, &*queue.exchange);
    tracing::warn!(vhost, queue = name, "a message is unreadable: {error}");
    let request = Request::new(Ingress::Unknown, queue, key, wrapped.properties);
    (request.dead_letter(Reason::Unreadable, error), wrapped.body)
}

impl PoisonSearch<'_> {
    async fn search(&mut self, window: u32) -> Result<SearchOutcome, BrokerError> {
        // Only a broker that serves AMQP 1.0 itself keeps messages in that form.
        if !Amqp1Session::is_supported(&self.connection.negotiated) {
            return Ok(SearchOutcome::Clean);
        }
        let depth = match self.queue_counts().await {
            Err(BrokerError::ChannelClosed(Close { code: 404, .. })) => {
                return Ok(SearchOutcome::Clean);
            }
            depth => depth?,
        };
        let count = depth.messages.min(window);
        if count == 0 || (count == 1 && !self.ends_connection(1, depth.consumers).await?) {
            return Ok(SearchOutcome::Clean);
        }
        let mut session =
            Amqp1Session::open(&self.context.endpoint, self.vhost, CONNECTION_NAME).await?;
        let outcome = self
            .narrow_down(&mut session, count, depth.consumers + 1)
            .await;
        let _ = timeout(DELIVERY_TIMEOUT, session.close()).await;
        topology::await_consumers(&self.connection, self.queue, depth.consumers).await?;
        match outcome {
            Err(BrokerError::ChannelClosed(close) | BrokerError::ConnectionClosed(close))
                if close.code == 541 =>
            {
                let is_untried = (2..=PREFETCH.into()).contains(&count);
                match is_untried
                    && !self
                        .ends_connection(count as usize, depth.consumers)
                        .await?
                {
                    true => Ok(SearchOutcome::Clean),
                    false => Ok(SearchOutcome::Obstructed(count)),
                }
            }
            outcome => outcome,
        }
    }

    async fn narrow_down(
        &mut self,
        session: &mut Amqp1Session,
        count: u32,
        consumers: u32,
    ) -> Result<SearchOutcome, BrokerError> {
        let hasher = RandomState::default();
        let held = |id, bytes: &[u8]| HeldMessage {
            id,
            fingerprint: hasher.hash_one(v1::bare_message(bytes)),
            bytes: bytes.len(),
        };
        let mut receiver = with_timeout(Amqp1Receiver::attach(session, self.queue)).await?;
        let mut untried = VecDeque::new();
        with_timeout(receiver.take(count, |id, bytes| untried.push_back(held(id, &bytes)))).await?;
        // The first `suspects` of the untried messages are known to include an unreadable one.
        let (mut suspects, mut search) = (0_usize, SearchOutcome::Clean);
        let mut others_left = count as usize;
        while !untried.is_empty() {
            let totals = untried.iter().scan(0, |total, it| {
                *total += it.bytes;
                (*total <= TRIAL_BYTES).then_some(())
            });
            let most = match suspects {
                0 => PREFETCH.into(),
                _ => suspects.div_ceil(2),
            };
            let size = totals.take(most).count().max(1);
            let (ids, tried): (Vec<_>, HashSet<_>) = untried
                .drain(..size)
                .map(|it| (it.id, it.fingerprint))
                .unzip();
            with_timeout(receiver.release(&ids)).await?;
            let has_failed = self.ends_connection(size, consumers).await?;
            let (mut taken, mut last) = (Vec::new(), Vec::new());
            with_timeout(receiver.take(size as u32, |id, bytes| {
                taken.push(held(id, &bytes));
                last = bytes;
            }))
            .await?;
            // A later message comes in the place of one that has expired, or gone to another
            // consumer.
            let (same, others): (Vec<_>, Vec<_>) = taken
                .into_iter()
                .partition(|it| tried.contains(&it.fingerprint));
            let changing =
                || BrokerError::Lost(format!("{} changes too fast to search", self.queue));
            others_left = others_left.checked_sub(others.len()).ok_or_else(changing)?;
            untried.extend(others);
            match &same[..] {
                _ if !has_failed => suspects = suspects.saturating_sub(size),
                [unreadable] if size == 1 => {
                    // If another returned message were ahead of this one, the trial would have
                    // tested that message instead.
                    let mut again = None;
                    with_timeout(receiver.release(&[unreadable.id])).await?;
                    with_timeout(receiver.take(1, |id, bytes| again = Some(held(id, &bytes))))
                        .await?;
                    let again = again.filter(|it| it.fingerprint == unreadable.fingerprint);
                    let id = again.ok_or_else(changing)?.id;
                    self.store(last).await?;
                    with_timeout(receiver.accept(id)).await?;
                    (suspects, search) = (0, SearchOutcome::Removed);
                }
                _ => {
                    suspects = same.len();
                    same.into_iter().rev().for_each(|it| untried.push_front(it));
                }
            }
        }
        Ok(search)
    }

    /// Returns true if the queue's next `count` messages end the connection. Waits until they are
    /// back in the queue, which shows that by having its former number of `consumers`.
    async fn ends_connection(&mut self, count: usize, consumers: u32) -> Result<bool, BrokerError> {
        for _ in 0..SILENT_LOSSES {
            let outcome = with_timeout(self.receive(count)).await;
            if self.connection.close_reason().is_some() {
                self.connection =
                    Connection::open(&self.context.endpoint, self.vhost, CONNECTION_NAME).await?;
            } else {
                outcome.clone()?;
            }
            topology::await_consumers(&self.connection, self.queue, consumers).await?;
            match outcome {
                Ok(()) => return Ok(false),
                Err(error) if is_crash(&error) => break,
                Err(BrokerError::Lost(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    async fn receive(&self, count: usize) -> Result<(), BrokerError> {
        let mut channel = self.connection.channel().await?;
        let prefetch = methods::prefetch(count as u16);
        channel.call(prefetch.clone()).await?;
        channel.send(methods::consume(self.queue));
        let mut left = count;
        while left > 0 {
            match timeout(DELIVERY_TIMEOUT, channel.next()).await {
                Ok(event) => left -= usize::from(matches!(event?, ChannelEvent::Delivered(_))),
                // The broker takes a while to end a connection, and does not answer meanwhile.
                Err(_) => {
                    channel.send(prefetch);
                    while !matches!(channel.next().await?, ChannelEvent::Reply(it) if it.id == methods::QOS_OK)
                    {
                    }
                    break;
                }
            }
        }
        Ok(())
    }

    async fn queue_counts(&self) -> Result<QueueCounts, BrokerError> {
        topology::queue_counts(&mut self.connection.channel().await?, self.queue).await
    }

    async fn store(&self, message: Vec<u8>) -> Result<(), BrokerError> {
        let mut batch = Batch::default();
        let queue = Target::new(self.vhost.clone(), self.queue);
        let (entry, body) = dead_letter(
            queue,
            Bytes::new(),
            wrap_amqp1(message),
            CONVERSION_ERROR.into(),
        );
        batch.push(entry, body);
        let commit = batch.submit(&self.context.store, &self.context.metrics);
        commit.await.map(drop).map_err(store_failed)
    }
}

async fn with_timeout<T>(
    step: impl Future<Output = Result<T, BrokerError>>,
) -> Result<T, BrokerError> {
    let late = |_| BrokerError::Lost("the search for an unreadable message timed out".into());
    timeout(STEP_TIMEOUT, step).await.map_err(late)?
}
