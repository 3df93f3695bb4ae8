//! Which queue each delivery on a channel comes from. The delivery itself does not say.
//!
//! A caught message is published to that queue with the sidecar's rights. So only the broker's
//! replies are believed, and a request that asks for none is sent as one that does.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::{BufMut, Bytes};
use foldhash::{HashMap, HashSet};

use super::interrupt::Interrupt;
use crate::amqp::methods::{self, MethodId, without_line_breaks};
use crate::amqp::{Close, Frame, Malformed, Reader};

pub const DIRECT_REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";

/// The states of a lookup, in the order that it goes through them.
#[derive(Debug, Default)]
pub enum ReplyAddress {
    #[default]
    NoConsumer,
    Unknown,
    /// The client may publish to the default exchange, so the lookup will not close its channel.
    Permitted,
    Published,
    /// The return's method has come, and its header is next.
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
    /// Caught deliveries that the broker is still to get an ack for.
    pub pending_acks: Vec<u64>,
    /// The gateway's own gets and cancels, which wait for the channel to be free.
    pub pending_methods: Vec<u8>,
    /// What is delivered while a `basic.recover` is under way has gone back to its queue.
    pub is_recovering: bool,
    pub reply_address: ReplyAddress,
    /// The consumer of direct replies. The gateway never cancels it, as it has no queue to keep them.
    reply_tag: Option<Bytes>,
    by_tag: HashMap<Bytes, Subscription>,
    /// Unanswered consumes, each with whether the client waits for the reply.
    starting: VecDeque<(Subscription, bool)>,
    /// The same for queue declarations.
    declaring: VecDeque<bool>,
    /// Unanswered cancels whose reply the client does not wait for.
    cancelling: HashSet<Bytes>,
    get: Option<Subscription>,
    /// What an empty queue name stands for.
    last_declared: Bytes,
}

impl Consumers {
    /// Gives the frame that the broker gets.
    pub fn on_client<'a>(&mut self, frame: &'a Frame) -> Result<Cow<'a, [u8]>, Interrupt> {
        let (id, mut fields) = methods::read_id(frame)?;
        // The no-wait bit to clear, in the last byte that was read.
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
            // The first may have to be sent again, and the replies would change places.
            methods::GET if self.get.is_some() => return Err(Interrupt::Wait),
            methods::GET => {
                let queue = self.resolve(queue(&mut fields)?)?;
                let no_ack = fields.u8()? & 1 != 0;
                self.get = Some(Subscription { queue, no_ack });
                0
            }
            // The broker leaves out a `consume-ok` that a cancel overtakes, and delivers all the same.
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
            // The end marker follows the fields.
            let place = wire.len() - 1 - fields.0.len() - 1;
            wire.to_mut()[place] &= !no_wait;
        }
        Ok(wire)
    }

    /// Says whether the client gets the method.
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

    /// For an empty tag, the source of the unanswered get.
    pub fn subscription(&self, tag: &[u8]) -> Option<Subscription> {
        match tag {
            b"" => self.get.clone(),
            tag => self.by_tag.get(tag).cloned(),
        }
    }

    pub fn finish_get(&mut self) {
        self.get = None;
    }

    /// The client still waits for the answer to its get.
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

    /// Whether the broker has no consumer to deliver to.
    pub fn is_empty(&self) -> bool {
        self.by_tag.is_empty() && self.starting.is_empty()
    }

    /// An empty name stands for the queue that was declared last, which the broker may have named.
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
