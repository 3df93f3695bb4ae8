//! What one lane may send next, and what becomes of what it has sent. It does no I/O.
//!
//! The lane asks for [`Window::claim_limit`], gives the window a channel for its [`Window::need`] if it has
//! none, claims that many messages, and hands them to [`Window::dispatch`]. It passes on the broker's
//! events and the ticks of a timer. After each step it takes the [`Outcome`]s to the store, which
//! must have those that put a message back before the next claim.
//!
//! Messages go out on the *current* flight, in order. A flight that stalls is set *aside*, and
//! later messages for its addresses are *held*: they stay claimed, so that claims get past them, and
//! are put back when the broker confirms. Messages for other addresses go on, on a new flight.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use tokio::sync::OwnedSemaphorePermit;

use super::preflight::Prepared;
use super::retry::ReleaseError;
use super::unconfirmed::{Address, PING_TICKS, PublishChannel, STALLED_TICKS, Sent, Unconfirmed};
use crate::broker::{BrokerError, ChannelEvent, ChannelRequest};
use crate::message::Reason;
use crate::store::Stored;

/// The most that a flight sends on a shared connection. A queue that does not confirm makes the
/// broker stop reading the whole connection, but never before 200 more publishes on that channel.
const SHARED_MESSAGES: usize = 192;
/// The most that a flight has unconfirmed on an exclusive connection.
const EXCLUSIVE_MESSAGES: usize = 2048;
/// Behind one message that is larger, the next may be read and sent while the broker takes it.
const UNCONFIRMED_BYTES: usize = 2 << 20;
const CLAIM_MESSAGES: usize = 256;
const ASIDE_MAX: usize = 32;
/// Once no more may be held, the lane waits until its stall is this old, and then postpones them.
const POSTPONE_TICKS: u32 = 300;
const SUSPECTS_MAX: usize = 4096;

/// What the store has to hear of a claimed message.
#[derive(Debug)]
pub enum Outcome {
    Confirmed {
        sequence: u64,
        first_due_ms: u64,
        is_release: bool,
    },
    Failed {
        stored: Stored,
        error: ReleaseError,
        in_doubt: bool,
    },
    /// The message keeps its place, and uses up no attempt.
    PutBack { sequence: u64, in_doubt: bool },
    /// The message gets a later place, and uses up no attempt.
    Postponed(Stored),
}

/// What the broker has left unconfirmed for too long.
pub struct Stall<'a> {
    pub messages: usize,
    /// Of the message that has waited longest.
    pub ticks: u32,
    pub address: &'a Address,
}

pub struct Window<W> {
    pub outcomes: Vec<Outcome>,
    /// How many messages may be held.
    pub held_max: usize,
    current: Option<Unconfirmed<W>>,
    aside: Vec<Unconfirmed<W>>,
    /// The sequences of the held messages.
    held: HashMap<Address, BTreeSet<u64>>,
    held_count: usize,
    /// Addresses that were in a stalled flight. The next message for one gets a flight of its own,
    /// so that it cannot stall other addresses again.
    suspects: HashSet<Address>,
    /// By sequence, failures of messages that were no longer in memory. They act at the next claim.
    late_failures: HashMap<u64, (ReleaseError, bool)>,
    /// How many of the next messages go one at a time, and what channel they need.
    singles: (usize, ChannelRequest),
    /// Whether the current flight carries such a single message.
    is_single: bool,
    has_backlog: bool,
}

impl<W: PublishChannel> Window<W> {
    pub fn new(held_max: usize) -> Self {
        Self {
            outcomes: Vec::new(),
            held_max,
            current: None,
            aside: Vec::new(),
            held: HashMap::default(),
            held_count: 0,
            suspects: HashSet::default(),
            late_failures: HashMap::default(),
            singles: (0, ChannelRequest::Shared),
            is_single: false,
            has_backlog: false,
        }
    }

    /// How many messages may be claimed now. With `may_overlap`, the next one is small enough to
    /// follow one large message.
    pub fn claim_limit(&self, may_overlap: bool) -> usize {
        let is_full = self.held_count > 0 && self.held_count >= self.held_max;
        if self.aside.len() >= ASIDE_MAX || (is_full && !self.may_postpone()) {
            return 0;
        }
        let Some(flight) = &self.current else {
            return 1;
        };
        let messages = flight.messages();
        if self.singles.0 > 0 || self.is_single {
            usize::from(flight.sent == 0)
        } else if flight.bytes >= UNCONFIRMED_BYTES && !(may_overlap && messages == 1) {
            0
        } else if !flight.channel.is_exclusive() {
            SHARED_MESSAGES - flight.sent
        } else if messages + CLAIM_MESSAGES <= EXCLUSIVE_MESSAGES {
            CLAIM_MESSAGES
        } else {
            0
        }
    }

    /// Whether the next message would follow one that fills the flight by itself.
    pub fn overlaps(&self) -> bool {
        self.current
            .as_ref()
            .is_some_and(|it| it.bytes >= UNCONFIRMED_BYTES)
    }

    /// What channel the next flight needs.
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

    /// Starts the current flight. There must be none.
    pub fn open(&mut self, wire: W) {
        debug_assert!(self.current.is_none());
        (self.current, self.is_single) = (Some(Unconfirmed::new(wire)), false);
    }

    /// The channels of all flights, in the order that [`Self::on_event`] counts them.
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

    pub fn held(&self) -> usize {
        self.held_count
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

    /// Sends, holds or fails each message of a claim, and gives how many it sent. Those that it
    /// sends take their share of `memory`.
    pub fn dispatch(
        &mut self,
        claimed: impl IntoIterator<Item = (Stored, Prepared)>,
        mut memory: Option<OwnedSemaphorePermit>,
    ) -> usize {
        let (mut sent, mut goes_aside, mut is_cut_short) = (0, false, false);
        let goes_singly = self.singles.0 > 0;
        for (stored, verdict) in claimed {
            self.singles.0 -= usize::from(goes_singly);
            if is_cut_short {
                self.put_back(stored.sequence, false);
                continue;
            }
            let parcel = match (self.late_failures.remove(&stored.sequence), verdict) {
                (None, Ok(parcel)) => parcel,
                (Some((setback, in_doubt)), _) => {
                    self.fail(stored, setback, in_doubt);
                    continue;
                }
                (None, Err(setback)) => {
                    self.fail(stored, setback, false);
                    continue;
                }
            };
            let mut need = parcel
                .has_ended_a_connection
                .then_some(ChannelRequest::Exclusive);
            if !(self.aside.is_empty() && self.suspects.is_empty()) {
                let address = parcel.address();
                if self.aside.iter().any(|it| it.holds(&address)) {
                    self.hold(address, stored);
                    continue;
                }
                goes_aside = self.suspects.contains(&address);
                need = need.or(goes_aside.then_some(ChannelRequest::Shared));
            }
            // A single message on its way to any channel has not had the connection that it needs.
            let lacks = |need| {
                !goes_singly || (need == ChannelRequest::Exclusive && self.singles.1 != need)
            };
            if let Some(need) = need.filter(|&need| lacks(need)) {
                (self.singles, is_cut_short) = ((self.singles.0.max(1), need), true);
                self.put_back(stored.sequence, false);
                continue;
            }
            let Some(flight) = &mut self.current else {
                self.put_back(stored.sequence, false);
                continue;
            };
            let share = memory
                .as_mut()
                .and_then(|it| it.split(stored.size().min(it.num_permits())));
            flight.send(stored, parcel, share);
            self.has_backlog |= flight.sent >= SHARED_MESSAGES;
            (self.is_single, sent) = (goes_singly, sent + 1);
        }
        if self.is_single && goes_aside {
            self.set_current_aside();
            // Suspects come in runs, and a larger claim would only be put back.
            self.singles.0 = self.singles.0.max(1);
        }
        sent
    }

    /// Takes what the broker said on the channel that has this index in [`Self::channels`].
    pub fn on_event(&mut self, index: usize, event: Result<ChannelEvent, BrokerError>) {
        let is_aside = index < self.aside.len();
        let Some(flight) = self.aside.get_mut(index).or(self.current.as_mut()) else {
            return;
        };
        match event {
            Ok(ChannelEvent::Return(content)) => flight.on_return(&content),
            Ok(ChannelEvent::Reply(_)) => {
                flight.pending_pings = flight.pending_pings.saturating_sub(1)
            }
            Ok(ChannelEvent::Ack(settle) | ChannelEvent::Nack(settle)) => {
                let is_ack = matches!(event, Ok(ChannelEvent::Ack(_)));
                // A nack that took this long is the broker giving up on a queue.
                let clears = is_ack || !flight.is_stalled();
                for sent in flight.settle(settle) {
                    if clears && !self.suspects.is_empty() {
                        self.suspects.remove(&sent.address);
                    }
                    self.settle(sent, is_ack);
                }
            }
            Ok(ChannelEvent::Delivered(_) | ChannelEvent::Closed(_)) => {}
            Err(fault) if is_aside => {
                let flight = self.aside.remove(index);
                self.abandon(flight, &fault, false);
            }
            Err(fault) => {
                if let Some(flight) = self.current.take() {
                    self.abandon(flight, &fault, self.is_single);
                }
            }
        }
        if is_aside {
            self.free_held();
        }
    }

    /// To be called every 100 ms while there is a flight.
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
        for flight in self.aside.iter().filter(|it| it.ticks == STALLED_TICKS) {
            self.suspects.extend(flight.addresses().cloned());
        }
        self.free_held();
    }

    /// Whether the lane should find out if the broker answers on another connection.
    pub fn wants_ping(&self) -> bool {
        self.aside.iter().any(|it| it.ticks == PING_TICKS)
    }

    /// The broker has answered on another connection.
    pub fn on_ping(&mut self) {
        let waiting = self.aside.iter_mut().filter(|it| it.ticks == PING_TICKS);
        waiting.for_each(|it| it.ticks += 1);
    }

    /// Gives back the current flight's channel if the broker owes nothing there.
    pub fn close_if_done(&mut self) {
        if let Some(flight) = self.current.take_if(|it| it.is_done()) {
            flight.channel.give_back();
        }
    }

    /// Puts every held message back, for when the lane is not going to claim.
    pub fn put_back_held(&mut self) {
        for sequence in std::mem::take(&mut self.held).into_values().flatten() {
            self.put_back(sequence, false);
        }
        self.held_count = 0;
    }

    fn set_current_aside(&mut self) {
        if let Some(mut flight) = self.current.take() {
            flight.set_aside();
            self.aside.push(flight);
        }
    }

    /// Ends the flights aside that are done, and puts back the messages that no flight holds.
    fn free_held(&mut self) {
        for flight in self.aside.extract_if(.., |it| it.is_done()) {
            flight.channel.give_back();
        }
        let is_free = |address: &Address, _: &mut _| !self.aside.iter().any(|it| it.holds(address));
        let freed: Vec<_> = self.held.extract_if(is_free).flat_map(|it| it.1).collect();
        self.held_count -= freed.len();
        for sequence in freed {
            self.put_back(sequence, false);
        }
    }

    fn hold(&mut self, address: Address, stored: Stored) {
        if self.held_count >= self.held_max && self.may_postpone() {
            return self.outcomes.push(Outcome::Postponed(stored));
        }
        // A shared store hands a message out again when its connection was lost.
        let is_new = self
            .held
            .entry(address)
            .or_default()
            .insert(stored.sequence);
        self.held_count += usize::from(is_new);
    }

    fn may_postpone(&self) -> bool {
        self.aside.iter().any(|it| it.ticks >= POSTPONE_TICKS)
    }

    fn settle(&mut self, sent: Sent, is_ack: bool) {
        if !is_ack {
            let error = "the broker nacked it, as a full or unavailable queue does";
            // Of several queues, the others have taken it.
            self.fail_sent(sent, ReleaseError::new(Reason::Nacked, error), true);
        } else if sent.returned {
            self.fail_sent(sent, unroutable(), false);
        } else {
            self.outcomes.push(Outcome::Confirmed {
                sequence: sent.sequence,
                first_due_ms: sent.first_due_ms,
                is_release: sent.is_release,
            });
        }
    }

    /// Settles what was unconfirmed when a channel ended. If the broker refused something, one
    /// message is at fault, and sending them one at a time tells which.
    fn abandon(&mut self, flight: Unconfirmed<W>, fault: &BrokerError, was_single: bool) {
        let ended_connection = matches!(fault, BrokerError::ConnectionClosed(_));
        // On a shared connection, the cause may be another lane's message.
        let is_own = !ended_connection || flight.channel.is_exclusive() || was_single;
        let is_traced = is_own && flight.messages() == 1;
        for sent in flight.into_unconfirmed() {
            match fault.refusal() {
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

    fn fail_sent(&mut self, sent: Sent, setback: ReleaseError, in_doubt: bool) {
        match sent.retained {
            Some((stored, _)) => self.fail(stored, setback, in_doubt),
            None => {
                self.late_failures
                    .insert(sent.sequence, (setback, in_doubt));
                self.put_back(sent.sequence, in_doubt);
            }
        }
    }

    fn fail(&mut self, stored: Stored, setback: ReleaseError, in_doubt: bool) {
        self.outcomes.push(Outcome::Failed {
            stored,
            error: setback,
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
