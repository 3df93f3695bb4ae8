//! Decides when a reader acks, and finds out when the broker has its acks. This module does no I/O.
//!
//! AMQP does not answer an ack, and a message whose ack was lost comes in again. If its id had been
//! cancelled meanwhile, that copy would be delivered. So the store refuses such a cancel until the
//! reader's [ack counter](super::ack_counter) covers the message's delivery tag.
//!
//! The counter advances in rounds. A round waits briefly, asks the queues for their depths, which
//! they report only after processing the acks, and then writes the counter, for which the caller
//! awaits a [majority check](super::majority_check). The counters of earlier readers are removed
//! when no more redeliveries come.
//!
//! If a crash of the channel loses an ack, its messages are stored twice, unless [`repeats`] can
//! prove the loss. An ack whose loss could not be proved waits for a ping to show that the channel
//! is alive.
//!
//! The caller reports each event with an `on_` method, and then runs the actions that
//! [`Acks::next`] returns until there is none. It calls `next` again at [`Acks::wake_at`].

mod repeats;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::amqp::methods::QueueCounts;
pub use repeats::ExpectedRepeats;
use repeats::Repeats;

/// A queue gets this long to make an ack durable, which it may do after it has answered.
const GRACE: Duration = Duration::from_millis(20);
/// Rounds are slower on a shared store, because every instance has to be notified of each one.
const SHARED_GRACE: Duration = Duration::from_millis(100);
/// A queue gets this long to requeue the messages that a lost reader held.
const REDELIVERY_GRACE: Duration = Duration::from_millis(500);
/// From RabbitMQ 4.3, an outdated queue takes a minute to requeue messages if their reader's node
/// is lost. The queue counts that reader's consumer meanwhile, and until the node is back.
const LOST_NODE_GRACE: Duration = Duration::from_secs(90);

#[derive(Debug, PartialEq, Eq)]
pub enum AckAction {
    /// Ack all deliveries up to this tag.
    Ack(u64),
    /// Ping the channel, and call [`Acks::on_pong`].
    Ping,
    /// Ask this queue for its depth, and call [`Acks::on_depth`].
    RequestDepth(String),
    /// Write the reader's ack counter, remove those of earlier readers if `ends_earlier` is true,
    /// and call [`Acks::on_counter_written`].
    WriteCounter { covered: u64, ends_earlier: bool },
    /// This is the last action after [`Acks::finish`]. It says whether the queues have all the
    /// acks.
    End { has_all_acks: bool },
}

pub struct Acks {
    grace: Duration,
    started: Instant,
    earlier: EarlierReaders,
    /// During [`EarlierReaders::Gone`], these queues may have messages to redeliver. The flag is
    /// true once a queue has reported its depth. A first delivery after that report, or a depth of
    /// 0, shows that the queue has no such message left.
    returning: BTreeMap<Bytes, bool>,
    queues: BTreeSet<String>,
    /// This is true if `queues` has every queue that an earlier reader may have read.
    reads_all: bool,
    pending_replies: usize,
    depth_requests: VecDeque<String>,
    /// This map holds the tag of each queue's last delivery with an id, until the counter covers
    /// it.
    uncovered_ids: BTreeMap<Bytes, u64>,
    repeats: Repeats,
    last_redelivered: u64,
    /// Each of these four tags is at most the one before it.
    last_stored: u64,
    last_ackable: u64,
    last_acked: u64,
    last_processed: u64,
    /// The ack counter covers the deliveries up to this tag, which is at most `last_acked`.
    covered: u64,
    /// These were `last_stored` and `last_acked` when the unanswered ping was sent.
    ping: Option<(u64, u64)>,
    round: Round,
    /// These are the fewest and the most consumers that a queue has reported since the last round.
    consumers: (u32, u32),
    is_finishing: bool,
}

/// This is what is known of the readers before this one that still have an ack counter.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EarlierReaders {
    None,
    MayHoldMessages,
    /// A round saw no consumer of an earlier reader. The messages that those readers held may still
    /// be waiting for this reader's prefetch credit.
    Gone,
    /// The queues have sent all that earlier readers held. A depth reply can overtake those
    /// deliveries, so one more round is needed.
    Redelivered,
}

/// A round advances the ack counter. Its tag is the last one that was acked when the round began.
#[derive(Clone, Copy)]
enum Round {
    None,
    Waiting(u64, Instant),
    Asked(u64),
    WritingCounter,
    AskedLast,
}

impl Acks {
    pub fn new(
        now: Instant,
        is_shared: bool,
        has_earlier: bool,
        expected: ExpectedRepeats,
    ) -> Self {
        Self {
            grace: if is_shared { SHARED_GRACE } else { GRACE },
            started: now,
            earlier: match has_earlier {
                true => EarlierReaders::MayHoldMessages,
                false => EarlierReaders::None,
            },
            returning: BTreeMap::new(),
            queues: BTreeSet::new(),
            reads_all: false,
            pending_replies: 0,
            depth_requests: VecDeque::new(),
            uncovered_ids: BTreeMap::new(),
            repeats: Repeats::new(expected),
            last_redelivered: 0,
            last_stored: 0,
            last_ackable: 0,
            last_acked: 0,
            last_processed: 0,
            covered: 0,
            ping: None,
            round: Round::None,
            consumers: (1, 1),
            is_finishing: false,
        }
    }

    pub fn queues(&self) -> &BTreeSet<String> {
        &self.queues
    }

    /// Returns true if messages that an earlier reader held can still come.
    pub fn expects_redeliveries(&self) -> bool {
        self.earlier != EarlierReaders::None
    }

    pub fn has_all_replies(&self) -> bool {
        self.pending_replies == 0
    }

    /// Records which queues the reader now consumes. The caller must call [`Self::on_reply`] for
    /// the reply to each of the `requests`.
    pub fn on_subscribe(&mut self, queues: BTreeSet<String>, reads_all: bool, requests: usize) {
        if self.expects_redeliveries() && (requests > 0 || !reads_all) {
            self.earlier = EarlierReaders::MayHoldMessages;
            // A round that has already begun proves nothing about the new queues.
            if matches!(self.round, Round::Waiting(..) | Round::Asked(_)) {
                self.round = Round::None;
            }
        }
        (self.queues, self.reads_all) = (queues, reads_all);
        self.pending_replies += requests;
    }

    /// Records a delivery. Returns true if an earlier reader has stored the message, which then
    /// only needs its ack.
    pub fn on_delivery(
        &mut self,
        queue: &[u8],
        tag: u64,
        fingerprint: u64,
        redelivered: bool,
    ) -> bool {
        if redelivered {
            self.last_redelivered = tag;
        } else if self.returning.get(queue) == Some(&true) {
            self.returning.remove(queue);
        }
        self.repeats
            .on_delivery(queue, tag, fingerprint, redelivered)
    }

    /// Records that the delivery with this tag is a message with an id.
    pub fn on_id(&mut self, queue: &[u8], tag: u64) {
        match self.uncovered_ids.get_mut(queue) {
            Some(last) => *last = tag,
            None => {
                _ = self
                    .uncovered_ids
                    .insert(Bytes::copy_from_slice(queue), tag)
            }
        }
    }

    /// Records that all deliveries up to this tag are durable.
    pub fn on_commit(&mut self, tag: u64) {
        self.last_stored = tag;
    }

    pub fn on_pong(&mut self) {
        if let Some((stored, acked)) = self.ping.take() {
            (self.last_ackable, self.last_processed) = (self.last_ackable.max(stored), acked);
            self.repeats.forget_up_to(acked);
        }
    }

    pub fn on_reply(&mut self) {
        self.pending_replies = self.pending_replies.saturating_sub(1);
    }

    /// Records a queue's reply to a depth request. Its consumers include this reader, so a count of
    /// 0 means that the queue has not answered the broker in time.
    pub fn on_depth(
        &mut self,
        queue: &str,
        QueueCounts {
            messages,
            consumers,
        }: QueueCounts,
    ) {
        match self.returning.get_mut(queue.as_bytes()) {
            Some(has_answered) if consumers > 0 && messages > 0 => *has_answered = true,
            Some(_) if consumers > 0 => _ = self.returning.remove(queue.as_bytes()),
            _ => {}
        }
        let (fewest, most) = self.consumers;
        self.consumers = (fewest.min(consumers), most.max(consumers));
        self.on_reply();
    }

    pub fn on_counter_written(&mut self) {
        if matches!(self.round, Round::WritingCounter) {
            self.round = Round::None;
        }
    }

    /// Schedules an [`AckAction::RequestDepth`] for each of these queues.
    pub fn request_depths(&mut self, queues: impl IntoIterator<Item = String>) {
        for queue in queues {
            self.depth_requests.push_back(queue);
            self.pending_replies += 1;
        }
    }

    /// Records that the reader has stored all that it will, and will report no more deliveries.
    pub fn finish(&mut self) {
        self.is_finishing = true;
    }

    /// Returns the repeats that the next reader has to expect after a crash of this one's channel.
    pub fn into_expected(self) -> ExpectedRepeats {
        self.repeats
            .into_expected(self.last_stored, self.last_acked)
    }

    pub fn wake_at(&self) -> Option<Instant> {
        match self.round {
            Round::Waiting(_, until) if self.has_all_replies() => Some(until),
            _ => None,
        }
    }

    pub fn next(&mut self, now: Instant) -> Option<AckAction> {
        if self.last_stored > self.last_ackable
            && self.repeats.would_show_lost_ack(self.last_stored)
        {
            self.last_ackable = self.last_stored;
        }
        if self.last_ackable > self.last_acked {
            self.last_acked = self.last_ackable;
            return Some(AckAction::Ack(self.last_acked));
        }
        if self.ping.is_none() && self.last_stored > self.last_processed {
            self.ping = Some((self.last_stored, self.last_acked));
            return Some(AckAction::Ping);
        }
        let action = match self.is_finishing {
            true => self.advance_end(),
            false => self.advance_round(now),
        };
        action.or_else(|| self.depth_requests.pop_front().map(AckAction::RequestDepth))
    }

    fn advance_round(&mut self, now: Instant) -> Option<AckAction> {
        let awaits_earlier = self.expects_redeliveries() && self.reads_all;
        while self.has_all_replies() {
            match self.round {
                Round::None => {
                    let grace = match self.earlier {
                        EarlierReaders::MayHoldMessages if awaits_earlier => REDELIVERY_GRACE,
                        _ if awaits_earlier => self.grace,
                        _ if self.uncovered_ids.is_empty() || self.last_acked == self.covered => {
                            break;
                        }
                        _ => self.grace,
                    };
                    self.round = Round::Waiting(self.last_acked, now + grace);
                }
                Round::Waiting(tag, until) if until <= now => {
                    self.round = Round::Asked(tag);
                    let matters = |queue: &&String| {
                        awaits_earlier || self.uncovered_ids.contains_key(queue.as_bytes())
                    };
                    self.request_depths(Vec::from_iter(
                        self.queues.iter().filter(matters).cloned(),
                    ));
                }
                Round::Asked(tag) => match std::mem::replace(&mut self.consumers, (1, 1)) {
                    (0, _) => self.round = Round::None,
                    (_, most) => return Some(self.conclude_round(tag, most, now)),
                },
                _ => break,
            }
        }
        None
    }

    fn conclude_round(&mut self, tag: u64, most_consumers: u32, now: Instant) -> AckAction {
        (self.covered, self.round) = (tag, Round::WritingCounter);
        self.uncovered_ids.retain(|_, last| *last > tag);
        let is_alone = most_consumers == 1 || now - self.started > LOST_NODE_GRACE;
        let ends_earlier =
            self.earlier == EarlierReaders::Redelivered && self.last_redelivered <= tag;
        self.earlier = match self.earlier {
            _ if ends_earlier => EarlierReaders::None,
            EarlierReaders::MayHoldMessages if is_alone && self.reads_all => {
                self.returning = self
                    .queues
                    .iter()
                    .map(|it| (it.clone().into(), false))
                    .collect();
                EarlierReaders::Gone
            }
            EarlierReaders::Gone if self.returning.is_empty() => EarlierReaders::Redelivered,
            same => same,
        };
        AckAction::WriteCounter {
            covered: tag,
            ends_earlier,
        }
    }

    /// Asks every queue for its depth after the last ack, because just closing the channel could
    /// lose the last acks. Cancelling the consumers would keep the acks too, but a quorum queue
    /// then requeues the deliveries in transit ahead of the earlier ones.
    fn advance_end(&mut self) -> Option<AckAction> {
        if self.last_acked == self.last_stored && !matches!(self.round, Round::AskedLast) {
            self.round = Round::AskedLast;
            self.request_depths(self.queues.clone());
        }
        let has_all_acks = self.consumers.0 > 0;
        (matches!(self.round, Round::AskedLast) && self.has_all_replies())
            .then_some(AckAction::End { has_all_acks })
    }
}
