//! The methods that carry or settle a message, or end a channel.

use amq_protocol::frame::{AMQPFrame, gen_frame};
use amq_protocol::protocol::AMQPClass;
use bytes::BufMut;

use super::frame::{FrameKind, put_frame};
use super::reader::{Malformed, Reader, put_short_string};

/// A method frame's payload, borrowed.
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
    /// Any other, by class and method id. [`super::Frame::class`] reads its fields.
    Other(u16, u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub mandatory: bool,
    pub immediate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivery<'a> {
    /// Empty for `basic.get-ok`.
    pub consumer_tag: &'a [u8],
    pub tag: u64,
    pub redelivered: bool,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
}

/// An ack, nack or reject, from either side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Acknowledgement {
    pub tag: u64,
    pub multiple: bool,
    pub requeue: bool,
}

/// The reply in a close or a return.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code} {text}")]
pub struct Close {
    pub code: u16,
    pub text: String,
}

impl<'a> Method<'a> {
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader(payload);
        Ok(match (reader.u16()?, reader.u16()?) {
            (10, 50) => Self::ConnectionClose(Close::parse(reader)?),
            (20, 40) => Self::ChannelClose(Close::parse(reader)?),
            (60, 40) => Self::Publish(Publish::parse(reader)?),
            (60, 50) => Self::Return(Close::parse(reader)?),
            (60, 60) => Self::Deliver(Delivery::parse(reader.short_string()?, reader)?),
            (60, 71) => Self::GetOk(Delivery::parse(b"", reader)?),
            (60, 80) => Self::Ack(Acknowledgement::new(reader.u64()?, reader.u8()? & 1)),
            (60, 90) => Self::Reject(Acknowledgement::new(reader.u64()?, (reader.u8()? & 1) << 1)),
            (60, 120) => Self::Nack(Acknowledgement::new(reader.u64()?, reader.u8()?)),
            (class, method) => Self::Other(class, method),
        })
    }
}

impl<'a> Publish<'a> {
    /// Writes the method frame. The content frames follow it.
    pub fn put(&self, out: &mut Vec<u8>, channel: u16) {
        put_frame(out, FrameKind::Method, channel, |out| {
            out.put_slice(&[0, 60, 0, 40, 0, 0]);
            put_short_string(out, self.exchange);
            put_short_string(out, self.routing_key);
            out.put_u8(u8::from(self.mandatory) | u8::from(self.immediate) << 1);
        });
    }

    fn parse(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        reader.u16()?;
        let (exchange, routing_key) = (reader.short_string()?, reader.short_string()?);
        let bits = reader.u8()?;
        Ok(Self {
            exchange,
            routing_key,
            mandatory: bits & 1 != 0,
            immediate: bits & 2 != 0,
        })
    }
}

impl<'a> Delivery<'a> {
    fn parse(consumer_tag: &'a [u8], reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        Ok(Self {
            consumer_tag,
            tag: reader.u64()?,
            redelivered: reader.u8()? & 1 != 0,
            exchange: reader.short_string()?,
            routing_key: reader.short_string()?,
        })
    }
}

impl Acknowledgement {
    pub fn put_ack(&self, out: &mut Vec<u8>, channel: u16) {
        self.put(out, channel, 80, false);
    }

    pub fn put_nack(&self, out: &mut Vec<u8>, channel: u16) {
        self.put(out, channel, 120, self.requeue);
    }

    fn put(&self, out: &mut Vec<u8>, channel: u16, method: u8, requeue: bool) {
        put_frame(out, FrameKind::Method, channel, |out| {
            out.put_slice(&[0, 60, 0, method]);
            out.put_u64(self.tag);
            out.put_u8(u8::from(self.multiple) | u8::from(requeue) << 1);
        });
    }

    fn new(tag: u64, bits: u8) -> Self {
        Self {
            tag,
            multiple: bits & 1 != 0,
            requeue: bits & 2 != 0,
        }
    }
}

impl Close {
    fn parse(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            code: reader.u16()?,
            text: String::from_utf8_lossy(reader.short_string()?).into_owned(),
        })
    }
}

/// Writes any method as a frame. It fails for a name that AMQP cannot carry.
pub fn put_method(out: &mut Vec<u8>, channel: u16, method: AMQPClass) -> Result<(), Malformed> {
    let frame = AMQPFrame::Method(channel, method);
    let written = gen_frame(&frame)(Vec::new().into())
        .map_err(|_| Malformed("a method that cannot be written"))?;
    out.extend_from_slice(&written.write);
    Ok(())
}
