//! The methods that the gateway looks into or writes, beyond those that carry a message.
//!
//! Tables stay bytes, so that what is passed on is what the client sent.

use bytes::{BufMut, Bytes};

use crate::amqp::{Close, Frame, FrameKind, Malformed, Reader, SHORT_STRING_MAX, put_frame};

/// A class and a method in it.
pub type MethodId = (u16, u16);

pub const CONNECTION_START: MethodId = (10, 10);
pub const CONNECTION_START_OK: MethodId = (10, 11);
pub const CONNECTION_TUNE: MethodId = (10, 30);
pub const CONNECTION_TUNE_OK: MethodId = (10, 31);
pub const CONNECTION_OPEN: MethodId = (10, 40);
pub const CONNECTION_OPEN_OK: MethodId = (10, 41);
pub const CONNECTION_CLOSE: MethodId = (10, 50);
pub const CONNECTION_CLOSE_OK: MethodId = (10, 51);
pub const CONNECTION_BLOCKED: MethodId = (10, 60);
pub const CONNECTION_UNBLOCKED: MethodId = (10, 61);
pub const UPDATE_SECRET: MethodId = (10, 70);
pub const CHANNEL_OPEN: MethodId = (20, 10);
pub const CHANNEL_OPEN_OK: MethodId = (20, 11);
pub const CHANNEL_FLOW: MethodId = (20, 20);
pub const CHANNEL_FLOW_OK: MethodId = (20, 21);
pub const CHANNEL_CLOSE: MethodId = (20, 40);
pub const CHANNEL_CLOSE_OK: MethodId = (20, 41);
pub const EXCHANGE_DECLARE: MethodId = (40, 10);
pub const EXCHANGE_DECLARE_OK: MethodId = (40, 11);
pub const EXCHANGE_DELETE: MethodId = (40, 20);
pub const EXCHANGE_DELETE_OK: MethodId = (40, 21);
pub const EXCHANGE_BIND: MethodId = (40, 30);
pub const EXCHANGE_BIND_OK: MethodId = (40, 31);
pub const EXCHANGE_UNBIND: MethodId = (40, 40);
pub const EXCHANGE_UNBIND_OK: MethodId = (40, 51);
pub const QUEUE_DECLARE: MethodId = (50, 10);
pub const QUEUE_DECLARE_OK: MethodId = (50, 11);
pub const QOS: MethodId = (60, 10);
pub const CONSUME: MethodId = (60, 20);
pub const CONSUME_OK: MethodId = (60, 21);
pub const CANCEL: MethodId = (60, 30);
pub const CANCEL_OK: MethodId = (60, 31);
pub const PUBLISH: MethodId = (60, 40);
pub const RETURN: MethodId = (60, 50);
pub const DELIVER: MethodId = (60, 60);
pub const GET: MethodId = (60, 70);
pub const GET_OK: MethodId = (60, 71);
pub const GET_EMPTY: MethodId = (60, 72);
pub const ACK: MethodId = (60, 80);
pub const REJECT: MethodId = (60, 90);
pub const RECOVER: MethodId = (60, 110);
pub const RECOVER_OK: MethodId = (60, 111);
pub const NACK: MethodId = (60, 120);
pub const CONFIRM_SELECT: MethodId = (85, 10);
pub const TX_SELECT: MethodId = (90, 10);
pub const TX_SELECT_OK: MethodId = (90, 11);
pub const TX_COMMIT: MethodId = (90, 20);
pub const TX_COMMIT_OK: MethodId = (90, 21);
pub const TX_ROLLBACK: MethodId = (90, 30);

/// What a client sends when it has heard that its connection is closed.
pub const CONNECTION_CLOSE_OK_FRAME: &[u8] = b"\x01\0\0\0\0\0\x04\0\x0a\0\x33\xce";

/// The reply codes that the gateway gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyCode {
    ConnectionForced = 320,
    AccessRefused = 403,
    PreconditionFailed = 406,
    FrameError = 501,
    ChannelError = 504,
    UnexpectedFrame = 505,
    ResourceError = 506,
    NotAllowed = 530,
    InternalError = 541,
}

impl ReplyCode {
    /// An error in the form of the broker's own.
    pub fn because(self, cause: impl std::fmt::Display) -> Close {
        let name = match self {
            Self::ConnectionForced => "CONNECTION_FORCED",
            Self::AccessRefused => "ACCESS_REFUSED",
            Self::PreconditionFailed => "PRECONDITION_FAILED",
            Self::FrameError => "FRAME_ERROR",
            Self::ChannelError => "CHANNEL_ERROR",
            Self::UnexpectedFrame => "UNEXPECTED_FRAME",
            Self::ResourceError => "RESOURCE_ERROR",
            Self::NotAllowed => "NOT_ALLOWED",
            Self::InternalError => "INTERNAL_ERROR",
        };
        Close {
            code: self as u16,
            text: format!("{name} - {cause}"),
        }
    }
}

/// `exchange.declare`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declare {
    pub name: Bytes,
    pub kind: Bytes,
    pub passive: bool,
    /// Durable, auto-delete and internal, in their places on the wire.
    pub flags: u8,
    pub arguments: Bytes,
}

/// `exchange.delete`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delete {
    pub name: Bytes,
    pub if_unused: bool,
}

/// What `exchange.bind` and `exchange.unbind` name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub destination: Bytes,
    pub source: Bytes,
    pub routing_key: Bytes,
    pub arguments: Bytes,
}

/// A method of the exchange class. Those that the gateway writes always ask for a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExchangeMethod {
    Declare(Declare),
    Delete(Delete),
    Bind(Binding),
    Unbind(Binding),
}

impl ExchangeMethod {
    /// The change, and the reply that the client waits for, if it does.
    pub fn parse(frame: &Frame) -> Result<(Self, Option<MethodId>), Malformed> {
        let (id, mut fields) = read_id(frame)?;
        fields.u16()?;
        let name = without_line_breaks(fields.short_string()?);
        let (change, no_wait, reply) = match id {
            EXCHANGE_DECLARE => {
                let (kind, bits) = (frame.share(fields.short_string()?), fields.u8()?);
                let declare = Declare {
                    name,
                    kind,
                    passive: bits & 1 != 0,
                    flags: bits & 0b1110,
                    arguments: frame.share(fields.long_string()?),
                };
                (Self::Declare(declare), bits & 16, EXCHANGE_DECLARE_OK)
            }
            EXCHANGE_DELETE => {
                let bits = fields.u8()?;
                let if_unused = bits & 1 != 0;
                let delete = Self::Delete(Delete { name, if_unused });
                (delete, bits & 2, EXCHANGE_DELETE_OK)
            }
            _ => {
                let source = without_line_breaks(fields.short_string()?);
                let (routing_key, bits) = (frame.share(fields.short_string()?), fields.u8()?);
                let binding = Binding {
                    destination: name,
                    source,
                    routing_key,
                    arguments: frame.share(fields.long_string()?),
                };
                match id {
                    EXCHANGE_BIND => (Self::Bind(binding), bits & 1, EXCHANGE_BIND_OK),
                    _ => (Self::Unbind(binding), bits & 1, EXCHANGE_UNBIND_OK),
                }
            }
        };
        Ok((change, (no_wait == 0).then_some(reply)))
    }

    /// The exchange that is changed, or bound to.
    pub fn exchange(&self) -> &Bytes {
        match self {
            Self::Declare(Declare { name, .. }) | Self::Delete(Delete { name, .. }) => name,
            Self::Bind(binding) | Self::Unbind(binding) => &binding.destination,
        }
    }

    pub fn put(&self, out: &mut Vec<u8>, channel: u16) {
        let id = match self {
            Self::Declare(_) => EXCHANGE_DECLARE,
            Self::Delete(_) => EXCHANGE_DELETE,
            Self::Bind(_) => EXCHANGE_BIND,
            Self::Unbind(_) => EXCHANGE_UNBIND,
        };
        put(out, channel, id, |out| {
            out.put_u16(0);
            put_short_string(out, self.exchange());
            match self {
                Self::Declare(declare) => {
                    put_short_string(out, &declare.kind);
                    out.put_u8(declare.flags | u8::from(declare.passive));
                    put_long_string(out, &declare.arguments);
                }
                Self::Delete(delete) => out.put_u8(delete.if_unused.into()),
                Self::Bind(binding) | Self::Unbind(binding) => {
                    put_short_string(out, &binding.source);
                    put_short_string(out, &binding.routing_key);
                    out.put_u8(0);
                    put_long_string(out, &binding.arguments);
                }
            }
        });
    }
}

/// A method frame's id, and its fields.
pub fn read_id(frame: &Frame) -> Result<(MethodId, Reader<'_>), Malformed> {
    let mut fields = Reader(frame.payload());
    Ok(((fields.u16()?, fields.u16()?), fields))
}

/// The reply in the fields of a close.
pub fn read_close(mut fields: Reader<'_>) -> Result<Close, Malformed> {
    Ok(Close {
        code: fields.u16()?,
        text: String::from_utf8_lossy(fields.short_string()?).into_owned(),
    })
}

/// A name as the broker reads it in a declaration, which is without line breaks.
pub fn without_line_breaks(given: &[u8]) -> Bytes {
    let kept = given.iter().filter(|byte| !b"\r\n".contains(byte));
    kept.copied().collect()
}

pub fn put(out: &mut Vec<u8>, channel: u16, id: MethodId, fields: impl FnOnce(&mut Vec<u8>)) {
    put_frame(out, FrameKind::Method, channel, |out| {
        out.put_u16(id.0);
        out.put_u16(id.1);
        fields(out);
    });
}

/// Writes a method that has no fields.
pub fn put_without_fields(out: &mut Vec<u8>, channel: u16, id: MethodId) {
    put(out, channel, id, |_| ());
}

/// Closes a channel, or with channel 0 the connection. `culprit` is the method that failed.
pub fn put_close(out: &mut Vec<u8>, channel: u16, close: &Close, culprit: MethodId) {
    let id = if channel == 0 {
        CONNECTION_CLOSE
    } else {
        CHANNEL_CLOSE
    };
    put(out, channel, id, |out| {
        out.put_u16(close.code);
        let length = close.text.floor_char_boundary(SHORT_STRING_MAX);
        put_short_string(out, &close.text.as_bytes()[..length]);
        out.put_u16(culprit.0);
        out.put_u16(culprit.1);
    });
}

/// Closes with no error.
pub fn put_normal_close(out: &mut Vec<u8>, channel: u16) {
    let goodbye = Close {
        code: 200,
        text: String::new(),
    };
    put_close(out, channel, &goodbye, (0, 0));
}

/// Callers keep `text` within the limit of a short string.
pub fn put_short_string(out: &mut Vec<u8>, text: &[u8]) {
    out.put_u8(text.len() as u8);
    out.put_slice(text);
}

pub fn put_long_string(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32(bytes.len() as u32);
    out.put_slice(bytes);
}
