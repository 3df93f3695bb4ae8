//! This file reads and writes the methods that carry or acknowledge a message. It does so without
//! allocating, because every message passes through here.

use bytes::BufMut;

use super::close::{Close, read_close};
use super::encoding::{pack_bits, put, read_bits};
use super::id::{self, MethodId};
use crate::amqp::primitives::{Malformed, Reader, put_short_string};

/// A `Method` is a parsed method that borrows its names from the frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Method<'a> {
    Publish(Publish<'a>),
    Deliver(Delivery<'a>),
    GetOk(Delivery<'a>),
    Return(Close),
    Ack(Acknowledgement),
    Nack(Acknowledgement),
    Reject(Acknowledgement),
    ChannelClose(Close),
    ConnectionClose(Close),
    /// The fields of any other method are not parsed. [`super::read_id`] gives access to them.
    Other(MethodId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub mandatory: bool,
    pub immediate: bool,
    /// The broker ignores this field. xdelay tells the shim by it what kind of publish this is.
    pub ticket: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery<'a> {
    /// The consumer tag is empty for `basic.get-ok`.
    pub consumer_tag: &'a [u8],
    pub tag: u64,
    pub redelivered: bool,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
}

/// An `Acknowledgement` has the fields of an ack, a nack or a reject, from a client or the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Acknowledgement {
    pub tag: u64,
    pub multiple: bool,
    pub requeue: bool,
}

impl<'a> Method<'a> {
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let fields = &mut Reader(payload);
        Ok(match (fields.u16()?, fields.u16()?) {
            id::CONNECTION_CLOSE => Self::ConnectionClose(read_close(*fields)?),
            id::CHANNEL_CLOSE => Self::ChannelClose(read_close(*fields)?),
            id::PUBLISH => Self::Publish(Publish::parse(fields)?),
            id::RETURN => Self::Return(read_close(*fields)?),
            id::DELIVER => Self::Deliver(Delivery::parse(fields.short_string()?, fields)?),
            id::GET_OK => Self::GetOk(Delivery::parse(b"", fields)?),
            id::ACK => Self::Ack(Acknowledgement::new(fields.u64()?, fields.u8()? & 1)),
            id::NACK => Self::Nack(Acknowledgement::new(fields.u64()?, fields.u8()?)),
            // A reject has no `multiple` bit, so its `requeue` bit comes one place earlier.
            id::REJECT => Self::Reject(Acknowledgement::new(fields.u64()?, fields.u8()? << 1)),
            other => Self::Other(other),
        })
    }
}

impl<'a> Publish<'a> {
    /// Returns a publish that is neither mandatory nor immediate.
    pub fn to(exchange: &'a [u8], routing_key: &'a [u8]) -> Self {
        Self {
            exchange,
            routing_key,
            mandatory: false,
            immediate: false,
            ticket: 0,
        }
    }

    /// Writes the method frame. The caller writes the content frames after it.
    pub fn put(&self, out: &mut Vec<u8>, channel: u16) {
        put(out, channel, id::PUBLISH, |out| {
            out.put_u16(self.ticket);
            put_short_string(out, self.exchange);
            put_short_string(out, self.routing_key);
            out.put_u8(pack_bits([self.mandatory, self.immediate]));
        });
    }

    fn parse(fields: &mut Reader<'a>) -> Result<Self, Malformed> {
        let ticket = fields.u16()?;
        let (exchange, routing_key) = (fields.short_string()?, fields.short_string()?);
        let [mandatory, immediate] = read_bits(fields)?;
        Ok(Self {
            exchange,
            routing_key,
            mandatory,
            immediate,
            ticket,
        })
    }
}

impl<'a> Delivery<'a> {
    fn parse(consumer_tag: &'a [u8], fields: &mut Reader<'a>) -> Result<Self, Malformed> {
        Ok(Self {
            consumer_tag,
            tag: fields.u64()?,
            redelivered: fields.u8()? & 1 != 0,
            exchange: fields.short_string()?,
            routing_key: fields.short_string()?,
        })
    }
}

impl Acknowledgement {
    pub fn put_ack(&self, out: &mut Vec<u8>, channel: u16) {
        self.put(out, channel, id::ACK, false);
    }

    pub fn put_nack(&self, out: &mut Vec<u8>, channel: u16) {
        self.put(out, channel, id::NACK, self.requeue);
    }

    fn put(&self, out: &mut Vec<u8>, channel: u16, id: MethodId, requeue: bool) {
        put(out, channel, id, |out| {
            out.put_u64(self.tag);
            out.put_u8(pack_bits([self.multiple, requeue]));
        });
    }

    /// `bits` has the layout of a nack: `multiple`, and then `requeue`.
    fn new(tag: u64, bits: u8) -> Self {
        Self {
            tag,
            multiple: bits & 1 != 0,
            requeue: bits & 2 != 0,
        }
    }
}
