//! This file tracks the messages on one channel that the broker has not confirmed yet, and notices
//! when the channel stalls.

use std::collections::BTreeMap;

use foldhash::HashMap;
use tokio::sync::OwnedSemaphorePermit;

use super::preflight::{Address, PreparedPublish};
use crate::amqp::methods;
use crate::amqp::{Acknowledgement, Content, Properties, Publish};
use crate::broker::PooledChannel;
use crate::message::headers::out;
use crate::message::{NextRun, Receipt};
use crate::store::Stored;

/// When the oldest message has been unconfirmed for this many ticks, the messages give up their
/// share of the memory budget.
pub const SLOW_TICKS: u32 = 3;
/// After this many ticks the channel sends no more messages, and pings the broker to learn whether
/// it has routed them.
pub const PING_TICKS: u32 = 10;
/// After this many ticks the reply to the ping is overdue, and the channel counts as stalled. Ticks
/// past [`PING_TICKS`] count only once the broker has answered on another connection, so that a
/// pause of the whole broker stalls nothing.
pub const STALLED_TICKS: u32 = 13;

/// This trait is what the window needs of a channel. Tests implement it with a model of the broker.
pub trait PublishChannel {
    /// Publishes a message, and returns the number that the broker will confirm it by.
    fn publish(&mut self, prepared: PreparedPublish) -> u64;
    /// Sends a method that the broker answers once it has routed all that was published before.
    fn ping(&mut self);
    /// Returns true if the connection has no other channel.
    fn is_exclusive(&self) -> bool;
    /// Returns true if a broker alarm blocks the connection.
    fn is_blocked(&self) -> bool;
    /// Returns true if every published byte has been written to the socket.
    fn is_written(&self) -> bool;
    fn give_back(self);
}

pub struct Unconfirmed<W> {
    pub channel: W,
    /// The channel has sent this many messages, confirmed or not.
    pub sent: usize,
    /// The unconfirmed messages take this many bytes in the store.
    pub bytes: usize,
    /// The oldest unconfirmed message has been the oldest for this many ticks.
    pub ticks: u32,
    /// The broker has not answered this many pings yet.
    pub pending_pings: u32,
    /// The unconfirmed messages are keyed by their confirm number.
    by_number: BTreeMap<u64, Sent>,
    /// Once the channel is set aside, this map counts the unconfirmed messages of each address.
    addresses: HashMap<Address, usize>,
}

pub struct Sent {
    pub sequence: u64,
    pub address: Address,
    pub first_due_ms: u64,
    pub next_run: Option<NextRun>,
    /// This is false for a dead letter or a reply, which the metrics do not count as releases.
    pub is_release: bool,
    pub returned: bool,
    /// The record and its share of the memory budget are kept for a possible retry, until
    /// [`SLOW_TICKS`] have passed.
    pub retained: Option<(Stored, Option<OwnedSemaphorePermit>)>,
    pub bytes: usize,
    receipt: Receipt,
}

impl<W: PublishChannel> Unconfirmed<W> {
    pub fn new(channel: W) -> Self {
        Self {
            channel,
            sent: 0,
            bytes: 0,
            ticks: 0,
            pending_pings: 0,
            by_number: BTreeMap::new(),
            addresses: HashMap::default(),
        }
    }

    pub fn messages(&self) -> usize {
        self.by_number.len()
    }

    /// Returns true if no confirm or reply is outstanding.
    pub fn is_done(&self) -> bool {
        self.by_number.is_empty() && self.pending_pings == 0
    }

    pub fn is_stalled(&self) -> bool {
        self.ticks >= STALLED_TICKS
    }

    pub fn send(
        &mut self,
        stored: Stored,
        prepared: PreparedPublish,
        share: Option<OwnedSemaphorePermit>,
    ) {
        let sent = Sent {
            sequence: stored.sequence,
            address: prepared.address(),
            first_due_ms: prepared.first_due_ms,
            next_run: prepared.next_run,
            is_release: !prepared.is_reply && !stored.record.target.is_dead_letters(),
            returned: false,
            receipt: stored.receipt,
            bytes: stored.size(),
            retained: Some((stored, share)),
        };
        self.sent += 1;
        self.bytes += sent.bytes;
        self.by_number.insert(self.channel.publish(prepared), sent);
    }

    /// A returned message has no confirm number, so its receipt header identifies it.
    pub fn on_return(&mut self, content: &Content) {
        let receipt = Properties::parse(&content.properties).ok().and_then(|it| {
            let text = it.headers.get(out::RECEIPT)?.as_str()?;
            text.parse::<Receipt>().ok()
        });
        let mut unconfirmed = self.by_number.values_mut();
        if let Some(sent) = unconfirmed.find(|it| Some(it.receipt) == receipt) {
            sent.returned = true;
        }
    }

    /// Removes and returns the messages that an ack or a nack covers.
    pub fn settle(&mut self, settle: Acknowledgement) -> Vec<Sent> {
        let first = if settle.multiple { 0 } else { settle.tag };
        let oldest = self.by_number.keys().next();
        if oldest.is_some_and(|oldest| (first..=settle.tag).contains(oldest)) {
            self.ticks = 0;
        }
        let settled = self.by_number.extract_if(first..=settle.tag, |_, _| true);
        let count_out = |(_, sent): (u64, Sent)| {
            self.bytes -= sent.bytes;
            match self.addresses.get_mut(&sent.address) {
                Some(1) => drop(self.addresses.remove(&sent.address)),
                Some(count) => *count -= 1,
                None => {}
            }
            sent
        };
        settled.map(count_out).collect()
    }

    /// Ticks do not count during a broker alarm, which blocks every publisher and so does not show
    /// that a queue is stuck.
    pub fn tick(&mut self) {
        if self.by_number.is_empty() || self.channel.is_blocked() || self.ticks == PING_TICKS {
            return;
        }
        self.ticks = self.ticks.saturating_add(1);
        if self.ticks == PING_TICKS {
            self.pending_pings += 1;
            self.channel.ping();
        }
        // Unwritten bytes on an exclusive connection need no budget, because the number of
        // exclusive connections bounds them.
        let holds_memory = self
            .by_number
            .values()
            .next_back()
            .is_some_and(|it| it.retained.is_some());
        if self.ticks >= SLOW_TICKS
            && holds_memory
            && (self.channel.is_exclusive() || self.channel.is_written())
        {
            self.by_number
                .values_mut()
                .for_each(|it| it.retained = None);
        }
    }

    /// Counts the messages of each address for [`Self::blocks`]. The channel must not send
    /// afterwards.
    pub fn set_aside(&mut self) {
        for sent in self.by_number.values() {
            *self.addresses.entry(sent.address.clone()).or_default() += 1;
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.addresses.keys()
    }

    pub fn oldest(&self) -> Option<&Sent> {
        self.by_number.values().next()
    }

    /// Returns true if later messages for this address must wait, to keep their order.
    ///
    /// A channel that does not answer a ping is itself waiting for a queue, and then has
    /// unconfirmed messages for healthy queues too. Such a channel blocks no address, unless it has
    /// only one address.
    pub fn blocks(&self, address: &Address) -> bool {
        self.addresses.contains_key(address)
            && (!self.is_stalled() || self.pending_pings == 0 || self.addresses.len() == 1)
    }

    pub fn into_unconfirmed(self) -> impl Iterator<Item = Sent> {
        self.by_number.into_values()
    }
}

impl PublishChannel for PooledChannel {
    fn publish(&mut self, prepared: PreparedPublish) -> u64 {
        let publish = Publish {
            mandatory: !prepared.is_reply,
            ..prepared.dry_run.publish_method()
        };
        self.channel
            .publish_without_copy(publish, &prepared.properties, prepared.body);
        self.channel.published
    }

    fn ping(&mut self) {
        self.channel.send(methods::select_confirms());
    }

    fn is_exclusive(&self) -> bool {
        self.is_exclusive
    }

    fn is_blocked(&self) -> bool {
        self.channel.connection.is_blocked()
    }

    fn is_written(&self) -> bool {
        self.channel.connection.is_written()
    }

    fn give_back(self) {
        PooledChannel::check_in(self);
    }
}
