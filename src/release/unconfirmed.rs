//! The messages on one channel that the broker has not confirmed yet.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;
use tokio::sync::OwnedSemaphorePermit;

use super::preflight::PreparedPublish;
use crate::amqp::methods;
use crate::amqp::{Acknowledgement, Content, Properties, Publish};
use crate::broker::PooledChannel;
use crate::message::Receipt;
use crate::message::headers::out;
use crate::store::Stored;

/// When its oldest message has stayed so for this many ticks, a flight gives its memory back.
pub const SLOW_TICKS: u32 = 3;
/// Then it sends no more, and asks whether the broker has routed what it has sent.
pub const PING_TICKS: u32 = 10;
/// Then the answer is overdue, and the flight counts as stalled. Ticks past [`PING_TICKS`] count only
/// once the broker has answered elsewhere, so that a pause of the whole broker stalls nothing.
pub const STALLED_TICKS: u32 = 13;

/// The exchange and the routing key that a message is published with.
pub type Address = (Bytes, Bytes);

/// What a flight needs of a channel. Tests put a model of the broker behind it.
pub trait PublishChannel {
    /// Gives the number that the broker will confirm it by.
    fn publish(&mut self, parcel: PreparedPublish) -> u64;
    /// Sends a method that the broker answers once it has routed all that was published before.
    fn ping(&mut self);
    /// Whether the connection has no other channel.
    fn is_exclusive(&self) -> bool;
    /// Whether a broker alarm blocks the connection.
    fn is_blocked(&self) -> bool;
    /// Whether all that was published has left the sidecar's memory.
    fn is_written(&self) -> bool;
    fn give_back(self);
}

pub struct Unconfirmed<W> {
    pub channel: W,
    /// How many messages it has sent, confirmed or not.
    pub sent: usize,
    /// The stored size of the unconfirmed messages.
    pub bytes: usize,
    /// How many ticks the oldest unconfirmed message has been the oldest.
    pub ticks: u32,
    /// How often [`PublishChannel::ping`] is still to be answered.
    pub pending_pings: u32,
    /// By confirm number.
    by_number: BTreeMap<u64, Sent>,
    /// How many unconfirmed messages each address has, once the flight is set aside.
    addresses: HashMap<Address, usize>,
}

pub struct Sent {
    pub sequence: u64,
    pub address: Address,
    pub first_due_ms: u64,
    /// Whether it counts as a release, which a dead letter or a reply does not.
    pub is_release: bool,
    pub returned: bool,
    /// The message and its share of the memory budget, until the flight is slow.
    pub retained: Option<(Stored, Option<OwnedSemaphorePermit>)>,
    receipt: Receipt,
    bytes: usize,
}

impl<W: PublishChannel> Unconfirmed<W> {
    pub fn new(wire: W) -> Self {
        Self {
            channel: wire,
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

    /// Whether the broker owes nothing on its channel.
    pub fn is_done(&self) -> bool {
        self.by_number.is_empty() && self.pending_pings == 0
    }

    pub fn is_stalled(&self) -> bool {
        self.ticks >= STALLED_TICKS
    }

    pub fn send(
        &mut self,
        stored: Stored,
        parcel: PreparedPublish,
        share: Option<OwnedSemaphorePermit>,
    ) {
        let sent = Sent {
            sequence: stored.sequence,
            address: parcel.address(),
            first_due_ms: parcel.first_due_ms,
            is_release: !parcel.is_reply && !stored.record.target.is_dead_letters(),
            returned: false,
            receipt: stored.receipt,
            bytes: stored.size(),
            retained: Some((stored, share)),
        };
        self.sent += 1;
        self.bytes += sent.bytes;
        self.by_number.insert(self.channel.publish(parcel), sent);
    }

    /// A return has no number, so the message's own header says which it is.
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

    /// Takes out the messages that an ack or a nack is for.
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

    /// An alarm blocks every publisher, and says nothing of this flight's queues.
    pub fn tick(&mut self) {
        if self.by_number.is_empty() || self.channel.is_blocked() || self.ticks == PING_TICKS {
            return;
        }
        self.ticks = self.ticks.saturating_add(1);
        if self.ticks == PING_TICKS {
            self.pending_pings += 1;
            self.channel.ping();
        }
        // What waits unwritten on an exclusive connection is bounded by the number of those.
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

    /// Prepares [`Self::holds`]. Nothing more may be sent.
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

    /// Whether later messages for this address have to wait, to keep their order.
    ///
    /// A channel that does not answer is itself waiting for a queue, and then has unconfirmed
    /// messages for healthy queues too. It holds no address, unless it has only one.
    pub fn holds(&self, address: &Address) -> bool {
        self.addresses.contains_key(address)
            && (!self.is_stalled() || self.pending_pings == 0 || self.addresses.len() == 1)
    }

    pub fn into_unconfirmed(self) -> impl Iterator<Item = Sent> {
        self.by_number.into_values()
    }
}

impl PublishChannel for PooledChannel {
    fn publish(&mut self, parcel: PreparedPublish) -> u64 {
        let publish = Publish {
            mandatory: !parcel.is_reply,
            ..parcel.dry_run.publish_method()
        };
        self.channel
            .publish_without_copy(publish, &parcel.properties, parcel.body);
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
