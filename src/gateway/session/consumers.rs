//! Tracks the queue that each delivery on a channel comes from, which the delivery does not name.
//!
//! An intercepted message is later published to that queue with the sidecar's permissions. So only
//! the broker's replies are trusted, and the no-wait bit is cleared from the client's requests.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::{BufMut, Bytes};
use foldhash::{HashMap, HashSet};

use super::interrupt::Interrupt;
use crate::amqp::methods::{self, MethodId, without_line_breaks};
use crate::amqp::{Close, Frame, Malformed, Reader};

pub const DIRECT_REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";

/// The lookup of a channel's reply address (`reply_to.rs`) passes through these states in order.
#[derive(Debug, Default)]
pub enum ReplyAddress {
    #[default]
    NoConsumer,
    Unknown,
    /// The client may publish to the default exchange, so the lookup will not close its channel.
    Permitted,
    Published,
    /// The method frame of the lookup's return has arrived, and its header frame is next.
    Returning,
    Found(Result<Bytes, Close>),
}

impl ReplyAddress {
    pub fn awaits_return(&self) -> bool {
        matches!(self, Self::Published | Self::Returning)
    }
}

#[derive(Clone, Debug)]
pub struct Subscription {
    pub queue: Bytes,
    pub no_ack: bool,
}

#[derive(Debug, Default)]
pub struct Consumers {
    /// The gateway has yet to ack the intercepted deliveries with these tags.
    pub pending_acks: Vec<u64>,
    /// These bytes are the gateway's own gets and cancels, which wait until the channel is not
    /// busy.
    pub pending_methods: Vec<u8>,
    /// A `basic.recover` is under way, so the broker has requeued whatever arrives until its reply.
    pub is_recovering: bool,
    pub reply_address: ReplyAddress,
    /// This tag is the direct reply-to consumer's. The gateway never cancels that consumer, because
    /// it has no queue to keep its replies.
    reply_tag: Option<Bytes>,
    by_tag: HashMap<Bytes, Subscription>,
    /// This queue has each unanswered consume, and whether the client expects the reply.
    starting: VecDeque<(Subscription, bool)>,
    /// This queue says for each unanswered queue declaration whether the client expects the reply.
    declaring: VecDeque<bool>,
    /// These tags have an unanswered cancel whose reply the client does not expect.
    cancelling: HashSet<Bytes>,
    get: Option<Subscription>,
    /// An empty queue name stands for this queue.
    last_declared: Bytes,
}

impl Consumers {
    /// Records a method from the client, and returns the frame to forward to the broker.
    pub fn on_client<'a>(&mut self, frame: &'a Frame) -> Result<Cow<'a, [u8]>, Interrupt> {
        let (id, mut fields) = methods::read_id(frame)?;
        // Each arm yields the no-wait bit to clear in the last byte that it has read.
        let no_wait = match id {
            methods::QUEUE_DECLARE => {
                queue(&mut fields)?;
                let no_wait = fields.u8()? & 16;
                self.declaring.push_back(no_wait == 0);
                no_wait
            }
            methods::CONSUME => {
                let queue = self.resolve(queue(&mut fields)?)?;
                let (_tag, bits) = (fields.short_string()?, fields.u8()?);
                let (no_ack, no_wait) = (bits & 2 != 0, bits & 8);
                if queue == DIRECT_REPLY_TO {
                    self.reply_address = ReplyAddress::Unknown;
                }
                self.starting
                    .push_back((Subscription { queue, no_ack }, no_wait == 0));
                no_wait
            }
            // The earlier get may have to be repeated, and the two replies would then change
            // places.
            methods::GET if self.get.is_some() => return Err(Interrupt::Wait),
            methods::GET => {
                let queue = self.resolve(queue(&mut fields)?)?;
                let no_ack = fields.u8()? & 1 != 0;
                self.get = Some(Subscription { queue, no_ack });
                0
            }
            // The broker omits a `consume-ok` that a cancel overtakes, but still delivers.
            methods::CANCEL if !self.starting.is_empty() => return Err(Interrupt::Wait),
            methods::CANCEL => {
                let (tag, no_wait) = (fields.short_string()?, fields.u8()? & 1 != 0);
                if self.reply_tag.take_if(|it| *it == tag).is_some() {
                    self.reply_address = ReplyAddress::NoConsumer;
                }
                u8::from(no_wait && self.cancelling.insert(Bytes::copy_from_slice(tag)))
            }
            _ => {
                self.is_recovering |= id == methods::RECOVER;
                0
            }
        };
        let mut wire = Cow::Borrowed(&frame.wire()[..]);
        if no_wait != 0 {
            // The unread fields and the frame's end marker follow the byte with the bit.
            let place = wire.len() - 1 - fields.0.len() - 1;
            wire.to_mut()[place] &= !no_wait;
        }
        Ok(wire)
    }

    /// Records a method from the broker, and returns true if it is to be forwarded to the client.
    pub fn on_broker(&mut self, id: MethodId, mut fields: Reader<'_>) -> Result<bool, Malformed> {
        match id {
            methods::QUEUE_DECLARE_OK => {
                self.last_declared = without_line_breaks(fields.short_string()?);
                return Ok(self.declaring.pop_front().unwrap_or(true));
            }
            methods::CONSUME_OK => {
                if let Some((subscription, is_awaited)) = self.starting.pop_front() {
                    let tag = Bytes::copy_from_slice(fields.short_string()?);
                    if subscription.queue == DIRECT_REPLY_TO {
                        self.reply_tag = Some(tag);
                    } else {
                        self.by_tag.insert(tag, subscription);
                    }
                    return Ok(is_awaited);
                }
            }
            methods::CANCEL | methods::CANCEL_OK => {
                let tag = fields.short_string()?;
                self.by_tag.remove(tag);
                return Ok(id == methods::CANCEL || !self.cancelling.remove(tag));
            }
            methods::GET_EMPTY => self.finish_get(),
            methods::RECOVER_OK => self.is_recovering = false,
            _ => {}
        }
        Ok(true)
    }

    /// Returns the subscription of a consumer tag, or of the unanswered get if the tag is empty.
    pub fn subscription(&self, tag: &[u8]) -> Option<Subscription> {
        match tag {
            b"" => self.get.clone(),
            tag => self.by_tag.get(tag).cloned(),
        }
    }

    pub fn finish_get(&mut self) {
        self.get = None;
    }

    /// Repeats a get whose message was intercepted, because the client still waits for a reply.
    pub fn repeat_get(&mut self, channel: u16) {
        if let Some(subscription) = &self.get {
            methods::put(&mut self.pending_methods, channel, methods::GET, |out| {
                out.put_u16(0);
                methods::put_short_string(out, &subscription.queue);
                out.put_u8(subscription.no_ack.into());
            });
        }
    }

    /// Cancels every consumer once all have started, and does not tell the client.
    pub fn cancel_all(&mut self, channel: u16) {
        if !self.starting.is_empty() {
            return;
        }
        for tag in self.by_tag.keys() {
            if self.cancelling.insert(tag.clone()) {
                methods::put(&mut self.pending_methods, channel, methods::CANCEL, |out| {
                    methods::put_short_string(out, tag);
                    out.put_u8(0);
                });
            }
        }
    }

    /// Returns true if the channel has no consumer, apart from one for direct replies.
    pub fn is_empty(&self) -> bool {
        self.by_tag.is_empty() && self.starting.is_empty()
    }

    /// Resolves an empty name to the queue that was declared last, which the broker may have named.
    fn resolve(&self, queue: Bytes) -> Result<Bytes, Interrupt> {
        match queue.is_empty() {
            false => Ok(queue),
            true if self.declaring.is_empty() => Ok(self.last_declared.clone()),
            true => Err(Interrupt::Wait),
        }
    }
}

fn queue(fields: &mut Reader<'_>) -> Result<Bytes, Malformed> {
    fields.u16()?;
    Ok(without_line_breaks(fields.short_string()?))
}
