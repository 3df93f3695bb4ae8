//! The messages that a lane has published and the broker has not confirmed yet.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

use super::policy::Setback;
use super::screen::Parcel;
use super::settlement::Settlement;
use crate::amqp::{Content, Properties, Publish, Settle};
use crate::broker::{Channel, Event, Fault, Publisher};
use crate::message::headers::out;
use crate::message::{Reason, Receipt};
use crate::store::Stored;

pub struct Flight {
    pub publisher: Arc<Publisher>,
    pub channel: Channel,
    /// By confirm number.
    unconfirmed: BTreeMap<u64, Sent>,
    pub bytes: usize,
    _seat: Option<OwnedSemaphorePermit>,
}

struct Sent {
    stored: Stored,
    first_due_ms: u64,
    counts: bool,
    returned: bool,
    _room: Option<OwnedSemaphorePermit>,
}

impl Flight {
    pub async fn open(publisher: Arc<Publisher>) -> Result<Self, Fault> {
        Ok(Self {
            _seat: publisher.seat().await,
            channel: publisher.confirming_channel().await?,
            publisher,
            unconfirmed: BTreeMap::new(),
            bytes: 0,
        })
    }

    pub fn messages(&self) -> usize {
        self.unconfirmed.len()
    }

    pub fn send(&mut self, stored: Stored, parcel: Parcel, room: Option<OwnedSemaphorePermit>) {
        let publish = Publish {
            mandatory: !parcel.is_reply,
            ..parcel.probe.publish()
        };
        (self.channel).publish_shared(publish, &parcel.properties, parcel.body);
        self.bytes += stored.record.payload.len();
        let sent = Sent {
            first_due_ms: parcel.first_due_ms,
            counts: !parcel.is_reply && !stored.record.target.is_dead(),
            returned: false,
            stored,
            _room: room,
        };
        self.unconfirmed.insert(self.channel.published, sent);
    }

    pub fn on_event(&mut self, event: Event, settlement: &mut Settlement) {
        match event {
            Event::Return(content) => {
                let receipt = receipt_of(&content);
                let mut unconfirmed = self.unconfirmed.values_mut();
                if let Some(sent) = unconfirmed.find(|it| Some(it.stored.receipt) == receipt) {
                    sent.returned = true;
                }
            }
            Event::Ack(settle) => {
                for sent in self.settle(settle) {
                    if sent.returned {
                        settlement.failed(sent.stored, unroutable(), false);
                    } else {
                        settlement.confirmed(sent.stored.sequence, sent.first_due_ms, sent.counts);
                    }
                }
            }
            Event::Nack(settle) => {
                for sent in self.settle(settle) {
                    let error = "the broker nacked it, as a full or unavailable queue does";
                    // Of several queues, the others have taken it.
                    settlement.failed(sent.stored, Setback::new(Reason::Nacked, error), true);
                }
            }
            _ => {}
        }
    }

    /// Settles what was unconfirmed when the channel ended. Gives how many messages are suspects:
    /// one of them is at fault, and only sending them singly will tell which.
    pub fn abandon(self, fault: &Fault, settlement: &mut Settlement) -> usize {
        let refusal = match fault {
            Fault::Channel(close) => Some(close),
            // 320 is a broker that shuts down, or an operator who closes the connection.
            Fault::Connection(close) => Some(close).filter(|close| close.code != 320),
            Fault::Lost(_) => None,
        };
        let count = self.unconfirmed.len();
        for sent in self.unconfirmed.into_values() {
            match refusal {
                _ if sent.returned => settlement.failed(sent.stored, unroutable(), false),
                Some(close) if count == 1 => {
                    let in_doubt = matches!(fault, Fault::Connection(_));
                    settlement.failed(sent.stored, Setback::refusal(close), in_doubt);
                }
                _ => settlement.put_back(sent.stored.sequence, true),
            }
        }
        refusal.map_or(0, |_| count)
    }

    /// Leaves the channel to another lane. Nothing may be unconfirmed.
    pub fn land(self) {
        self.publisher.hand_back(self.channel);
    }

    fn settle(&mut self, settle: Settle) -> impl Iterator<Item = Sent> {
        let first = if settle.multiple { 0 } else { settle.tag };
        let settled = self.unconfirmed.extract_if(first..=settle.tag, |_, _| true);
        settled.map(|(_, sent)| {
            self.bytes -= sent.stored.record.payload.len();
            sent
        })
    }
}

fn unroutable() -> Setback {
    Setback::new(
        Reason::Unroutable,
        "312 NO_ROUTE: no queue is bound for its routing key",
    )
}

/// A return has no number, so the message's own header says which it is.
fn receipt_of(content: &Content) -> Option<Receipt> {
    let properties = Properties::parse(&content.properties).ok()?;
    properties.headers.get(out::RECEIPT)?.as_str()?.parse().ok()
}
