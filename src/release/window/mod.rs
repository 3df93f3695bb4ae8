//! The window decides what one lane may send next, and what becomes of each sent message. It does
//! no I/O.
//!
//! The lane makes its calls in this order:
//!
//! 1. It asks for [`Window::claim_limit`].
//! 2. If the window has no current channel, the lane checks one out for [`Window::need`] and passes
//!    it to [`Window::open`].
//! 3. It claims messages and hands them to [`Window::dispatch`].
//! 4. It passes the broker's events to [`Window::on_event`], and calls [`Window::tick`] every 100
//!    ms.
//!
//! After each call the lane takes the [`Outcome`]s to the store. The store must have every
//! [`Outcome::PutBack`] before the next claim.
//!
//! Messages go out on the *current* channel, in order. A channel that stalls is *set aside*, and
//! later messages for the same addresses are *parked*: they stay claimed, so that claims get past
//! them, and they are put back when the broker confirms. Messages for other addresses continue on a
//! new channel. A channel that stays stalled is closed, and its messages are sent again.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use foldhash::HashMap;
use tokio::sync::OwnedSemaphorePermit;

use super::preflight::{Address, Prepared};
use super::retry::ReleaseError;
use super::unconfirmed::{PING_TICKS, PublishChannel, STALLED_TICKS, Sent, Unconfirmed};
use crate::broker::{BrokerError, ChannelEvent, ChannelRequest};
use crate::message::{NextRun, Reason};
use crate::store::Stored;

/// A channel on a shared connection sends at most this many messages. A queue that does not confirm
/// makes the broker stop reading the whole connection, but never before 200 more publishes on that
/// channel.
const SHARED_MESSAGES: usize = 192;
/// A channel on an exclusive connection has at most this many unconfirmed messages.
const EXCLUSIVE_MESSAGES: usize = 2048;
/// A channel sends no more while this many bytes are unconfirmed. If a single message is larger,
/// one more message may follow it.
const UNCONFIRMED_BYTES: usize = 2 << 20;
const CLAIM_MESSAGES: usize = 256;
const ASIDE_MAX: usize = 32;
/// When no more messages may be parked, the lane waits until its stall is this many ticks old, and
/// then postpones further messages.
const POSTPONE_TICKS: u32 = 300;
/// A channel is closed when it has stalled for this many ticks. A broken link between two nodes can
/// lose a publish or its confirm, and the broker then waits for a later publish on that channel.
const RESEND_TICKS: u32 = 600;
/// The wait doubles with each resend to an address, up to this many times. A queue with no majority
/// may keep every copy.
const RESEND_DOUBLINGS: u32 = 4;
const SUSPECTS_MAX: usize = 4096;

/// An outcome is what the store must be told about a claimed message.
#[derive(Debug)]
pub enum Outcome {
    Confirmed {
        sequence: u64,
        first_due_ms: u64,
        is_release: bool,
        next_run: Option<NextRun>,
        bytes: usize,
    },
    Failed {
        stored: Stored,
        error: ReleaseError,
        in_doubt: bool,
    },
    /// The message keeps its due time, and uses up no attempt.
    PutBack { sequence: u64, in_doubt: bool },
    /// The message gets a later due time, and uses up no attempt.
    Postponed(Stored),
}

/// A stall describes the messages that the broker has left unconfirmed for too long.
pub struct Stall<'a> {
    pub messages: usize,
    /// The oldest unconfirmed message has waited this many ticks.
    pub ticks: u32,
    pub address: &'a Address,
}

pub struct Window<W> {
    pub outcomes: Vec<Outcome>,
    /// At most this many messages may be parked.
    pub parked_max: usize,
    current: Option<Unconfirmed<W>>,
    aside: Vec<Unconfirmed<W>>,
    /// This map has the sequences of the parked messages for each address.
    parked: HashMap<Address, BTreeSet<u64>>,
    parked_count: usize,
    /// These addresses were on a stalled channel. The next message for such an address gets a
    /// channel of its own, so that it cannot stall other addresses again. Each address has the
    /// number of its resends.
    suspects: HashMap<Address, u32>,
    /// These errors, keyed by sequence, belong to messages that failed after their records were
    /// dropped from memory. Each error is applied when its message is claimed again.
    late_failures: HashMap<u64, (ReleaseError, bool)>,
    /// This pair says how many of the next messages are sent one at a time, and what kind of
    /// channel they need.
    singles: (usize, ChannelRequest),
    /// This is true if the current channel carries a message that is sent on its own.
    is_single: bool,
    has_backlog: bool,
}

impl<W: PublishChannel> Window<W> {
    pub fn new(parked_max: usize) -> Self {
        Self {
            outcomes: Vec::new(),
            parked_max,
            current: None,
            aside: Vec::new(),
            parked: HashMap::default(),
            parked_count: 0,
            suspects: HashMap::default(),
            late_failures: HashMap::default(),
            singles: (0, ChannelRequest::Shared),
            is_single: false,
            has_backlog: false,
        }
    }

    /// Returns the number of messages that may be claimed now. `may_overlap` says that the next
    /// message is small enough to follow one large message.
    pub fn claim_limit(&self, may_overlap: bool) -> usize {
        let is_full = self.parked_count > 0 && self.parked_count >= self.parked_max;
        if self.aside.len() >= ASIDE_MAX || (is_full && !self.may_postpone()) {
            return 0;
        }
        let Some(unconfirmed) = &self.current else {
            return 1;
        };
        let messages = unconfirmed.messages();
        if self.singles.0 > 0 || self.is_single {
            usize::from(unconfirmed.sent == 0)
        } else if unconfirmed.bytes >= UNCONFIRMED_BYTES && !(may_overlap && messages == 1) {
            0
        } else if !unconfirmed.channel.is_exclusive() {
            SHARED_MESSAGES - unconfirmed.sent
        } else if messages + CLAIM_MESSAGES <= EXCLUSIVE_MESSAGES {
            CLAIM_MESSAGES
        } else {
            0
        }
    }

    /// Returns true if the next message would follow a message that alone exceeds
    /// [`UNCONFIRMED_BYTES`].
    pub fn overlaps(&self) -> bool {
        self.current
            .as_ref()
            .is_some_and(|it| it.bytes >= UNCONFIRMED_BYTES)
    }

    /// Returns the kind of channel that the lane should check out next.
    pub fn need(&self) -> ChannelRequest {
        match self.singles {
            (1.., ChannelRequest::Exclusive) => ChannelRequest::Exclusive,
            _ if !self.aside.is_empty() => ChannelRequest::Additional,
            _ if self.has_backlog => ChannelRequest::ExclusiveIfIdle,
            _ => ChannelRequest::Shared,
        }
    }

    pub fn current(&mut self) -> Option<&mut W> {
        self.current.as_mut().map(|it| &mut it.channel)
    }

    /// Makes `channel` the current channel. The window must not have a current channel.
    pub fn open(&mut self, channel: W) {
        debug_assert!(self.current.is_none());
        (self.current, self.is_single) = (Some(Unconfirmed::new(channel)), false);
    }

    /// Returns all channels, in the order of the indexes that [`Self::on_event`] takes.
    pub fn channels(&mut self) -> impl Iterator<Item = &mut W> {
        self.aside
            .iter_mut()
            .chain(&mut self.current)
            .map(|it| &mut it.channel)
    }

    pub fn is_empty(&self) -> bool {
        self.current.is_none() && self.aside.is_empty()
    }

    pub fn has_aside(&self) -> bool {
        !self.aside.is_empty()
    }

    pub fn parked(&self) -> usize {
        self.parked_count
    }

    pub fn stall(&self) -> Option<Stall<'_>> {
        let stalled = || self.aside.iter().filter(|it| it.is_stalled());
        let longest = stalled().max_by_key(|it| it.ticks)?;
        Some(Stall {
            messages: stalled().map(Unconfirmed::messages).sum(),
            ticks: longest.ticks,
            address: &longest.oldest()?.address,
        })
    }

    /// Sends, parks or fails each message of a claim, and returns the number of messages sent. Each
    /// sent message takes its share of `memory`.
    pub fn dispatch(
        &mut self,
        claimed: impl IntoIterator<Item = (Stored, Prepared)>,
        mut memory: Option<OwnedSemaphorePermit>,
    ) -> usize {
        let (mut sent, mut goes_aside, mut is_cut_short) = (0, false, false);
        let goes_singly = self.singles.0 > 0;
        for (stored, prepared) in claimed {
            self.singles.0 -= usize::from(goes_singly);
            if is_cut_short {
                self.put_back(stored.sequence, false);
                continue;
            }
            let publish = match (self.late_failures.remove(&stored.sequence), prepared) {
                (None, Ok(publish)) => publish,
                (Some((error, in_doubt)), _) => {
                    self.fail(stored, error, in_doubt);
                    continue;
                }
                (None, Err(error)) => {
                    self.fail(stored, error, false);
                    continue;
                }
            };
            let mut need = publish
                .has_ended_a_connection
                .then_some(ChannelRequest::Exclusive);
            if !(self.aside.is_empty() && self.suspects.is_empty()) {
                let address = publish.address();
                if self.aside.iter().any(|it| it.blocks(&address)) {
                    self.park(address, stored);
                    continue;
                }
                goes_aside = self.suspects.contains_key(&address);
                need = need.or(goes_aside.then_some(ChannelRequest::Shared));
            }
            // A message that needs an exclusive connection is put back, even if messages are
            // already being sent one at a time on a shared connection.
            let lacks = |need| {
                !goes_singly || (need == ChannelRequest::Exclusive && self.singles.1 != need)
            };
            if let Some(need) = need.filter(|&need| lacks(need)) {
                (self.singles, is_cut_short) = ((self.singles.0.max(1), need), true);
                self.put_back(stored.sequence, false);
                continue;
            }
            let Some(unconfirmed) = &mut self.current else {
                self.put_back(stored.sequence, false);
                continue;
            };
            let share = memory
                .as_mut()
                .and_then(|it| it.split(stored.size().min(it.num_permits())));
            unconfirmed.send(stored, publish, share);
            self.has_backlog |= unconfirmed.sent >= SHARED_MESSAGES;
            (self.is_single, sent) = (goes_singly, sent + 1);
        }
        if self.is_single && goes_aside {
            self.set_current_aside();
            // Suspect addresses tend to follow each other, so the next claim takes one message. A
            // larger claim would only be put back.
            self.singles.0 = self.singles.0.max(1);
        }
        sent
    }

    /// Handles an event of the channel that has this index in [`Self::channels`].
    pub fn on_event(&mut self, index: usize, event: Result<ChannelEvent, BrokerError>) {
        let is_aside = index < self.aside.len();
        let Some(unconfirmed) = self.aside.get_mut(index).or(self.current.as_mut()) else {
            return;
        };
        match event {
            Ok(ChannelEvent::Return(content)) => unconfirmed.on_return(&content),
            Ok(ChannelEvent::Reply(_)) => {
                unconfirmed.pending_pings = unconfirmed.pending_pings.saturating_sub(1)
            }
            Ok(ChannelEvent::Ack(settle) | ChannelEvent::Nack(settle)) => {
                let is_ack = matches!(event, Ok(ChannelEvent::Ack(_)));
                // A nack on a stalled channel means that the broker gave up on a queue, so the
                // address stays a suspect.
                let clears = is_ack || !unconfirmed.is_stalled();
                for sent in unconfirmed.settle(settle) {
                    if clears && !self.suspects.is_empty() {
                        self.suspects.remove(&sent.address);
                    }
                    self.settle(sent, is_ack);
                }
            }
            Ok(ChannelEvent::Delivered(_) | ChannelEvent::Closed(_)) => {}
            Err(error) if is_aside => {
                let unconfirmed = self.aside.remove(index);
                self.abandon(unconfirmed, &error, false);
            }
            Err(error) => {
                if let Some(unconfirmed) = self.current.take() {
                    self.abandon(unconfirmed, &error, self.is_single);
                }
            }
        }
        if is_aside {
            self.unpark();
        }
    }

    /// The lane calls this every 100 ms while the window has a channel.
    pub fn tick(&mut self) {
        self.aside
            .iter_mut()
            .chain(&mut self.current)
            .for_each(Unconfirmed::tick);
        if self
            .current
            .as_ref()
            .is_some_and(|it| it.ticks >= PING_TICKS)
        {
            self.set_current_aside();
        }
        if self.suspects.len() > SUSPECTS_MAX {
            self.suspects.clear();
        }
        for unconfirmed in self.aside.iter().filter(|it| it.ticks == STALLED_TICKS) {
            for address in unconfirmed.addresses() {
                self.suspects.entry(address.clone()).or_default();
            }
        }
        self.close_long_stalls();
        self.unpark();
    }

    /// Closes the channels that have stalled for too long, and puts their messages back.
    fn close_long_stalls(&mut self) {
        let is_overdue = |unconfirmed: &mut Unconfirmed<W>| {
            let oldest = unconfirmed.oldest();
            let resends = oldest.and_then(|it| self.suspects.get(&it.address));
            unconfirmed.ticks >= RESEND_TICKS << resends.map_or(0, |it| RESEND_DOUBLINGS.min(*it))
        };
        for unconfirmed in Vec::from_iter(self.aside.extract_if(.., is_overdue)) {
            for address in unconfirmed.addresses() {
                *self.suspects.entry(address.clone()).or_default() += 1;
            }
            let error = BrokerError::Lost("the channel has stalled".into());
            self.abandon(unconfirmed, &error, false);
        }
    }

    /// Returns true if the lane should check that the broker still answers on another connection.
    pub fn wants_ping(&self) -> bool {
        self.aside.iter().any(|it| it.ticks == PING_TICKS)
    }

    /// Records that the broker has answered on another connection.
    pub fn on_ping(&mut self) {
        let waiting = self.aside.iter_mut().filter(|it| it.ticks == PING_TICKS);
        waiting.for_each(|it| it.ticks += 1);
    }

    /// Returns the current channel to the pool if no confirm or reply is outstanding on it.
    pub fn close_if_done(&mut self) {
        if let Some(unconfirmed) = self.current.take_if(|it| it.is_done()) {
            unconfirmed.channel.give_back();
        }
    }

    /// Puts every parked message back. The lane calls this when it is paused or stopping.
    pub fn put_back_parked(&mut self) {
        for sequence in std::mem::take(&mut self.parked).into_values().flatten() {
            self.put_back(sequence, false);
        }
        self.parked_count = 0;
    }

    fn set_current_aside(&mut self) {
        if let Some(mut unconfirmed) = self.current.take() {
            unconfirmed.set_aside();
            self.aside.push(unconfirmed);
        }
    }

    /// Returns finished channels to the pool, and puts back the parked messages that no channel
    /// blocks any more.
    fn unpark(&mut self) {
        for unconfirmed in self.aside.extract_if(.., |it| it.is_done()) {
            unconfirmed.channel.give_back();
        }
        let is_free =
            |address: &Address, _: &mut _| !self.aside.iter().any(|it| it.blocks(address));
        let freed: Vec<_> = self
            .parked
            .extract_if(is_free)
            .flat_map(|it| it.1)
            .collect();
        self.parked_count -= freed.len();
        for sequence in freed {
            self.put_back(sequence, false);
        }
    }

    fn park(&mut self, address: Address, stored: Stored) {
        if self.parked_count >= self.parked_max && self.may_postpone() {
            return self.outcomes.push(Outcome::Postponed(stored));
        }
        // A shared store hands a message out again after it has lost its connection, so the message
        // may be parked already.
        let is_new = self
            .parked
            .entry(address)
            .or_default()
            .insert(stored.sequence);
        self.parked_count += usize::from(is_new);
    }

    fn may_postpone(&self) -> bool {
        self.aside.iter().any(|it| it.ticks >= POSTPONE_TICKS)
    }

    fn settle(&mut self, sent: Sent, is_ack: bool) {
        if !is_ack {
            let error = "the broker nacked it, as a full or unavailable queue does";
            // The message is in doubt: if it was routed to several queues, the other queues have
            // taken it.
            self.fail_sent(sent, ReleaseError::new(Reason::Nacked, error), true);
        } else if sent.returned {
            self.fail_sent(sent, unroutable(), false);
        } else {
            self.outcomes.push(Outcome::Confirmed {
                sequence: sent.sequence,
                first_due_ms: sent.first_due_ms,
                is_release: sent.is_release,
                next_run: sent.next_run,
                bytes: sent.bytes,
            });
        }
    }

    /// Decides the outcome of the messages that were unconfirmed when a channel closed. If the
    /// broker refused a publish, the messages are sent again one at a time to find the refused one.
    fn abandon(&mut self, unconfirmed: Unconfirmed<W>, error: &BrokerError, was_single: bool) {
        let ended_connection = matches!(error, BrokerError::ConnectionClosed(_));
        // On a shared connection, the cause may be another lane's message.
        let is_own = !ended_connection || unconfirmed.channel.is_exclusive() || was_single;
        let is_traced = is_own && unconfirmed.messages() == 1;
        for sent in unconfirmed.into_unconfirmed() {
            match error.refusal() {
                _ if sent.returned => self.fail_sent(sent, unroutable(), false),
                Some(close) if is_traced => {
                    self.fail_sent(sent, ReleaseError::refusal(close), ended_connection);
                }
                Some(_) => {
                    let need = if ended_connection {
                        ChannelRequest::Exclusive
                    } else {
                        ChannelRequest::Shared
                    };
                    self.singles = (self.singles.0 + 1, need);
                    self.put_back(sent.sequence, true);
                }
                None => self.put_back(sent.sequence, true),
            }
        }
    }

    fn fail_sent(&mut self, sent: Sent, error: ReleaseError, in_doubt: bool) {
        match sent.retained {
            Some((stored, _)) => self.fail(stored, error, in_doubt),
            None => {
                self.late_failures.insert(sent.sequence, (error, in_doubt));
                self.put_back(sent.sequence, in_doubt);
            }
        }
    }

    fn fail(&mut self, stored: Stored, error: ReleaseError, in_doubt: bool) {
        self.outcomes.push(Outcome::Failed {
            stored,
            error,
            in_doubt,
        });
    }

    fn put_back(&mut self, sequence: u64, in_doubt: bool) {
        self.outcomes.push(Outcome::PutBack { sequence, in_doubt });
    }
}

fn unroutable() -> ReleaseError {
    let error = "312 NO_ROUTE: no queue is bound for its routing key";
    ReleaseError::new(Reason::Unroutable, error)
}
