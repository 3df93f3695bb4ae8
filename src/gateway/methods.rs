//! The methods that the gateway looks into or writes, beyond those that carry a message.
//!
//! Tables stay bytes, so that what is passed on is what the client sent.

use bytes::{BufMut, Bytes};

use crate::amqp::{Close, Frame, FrameKind, Malformed, Reader, SHORT_STRING_MAX, put_frame};

/// A class and a method in it.
pub type Id = (u16, u16);

pub const START: Id = (10, 10);
pub const START_OK: Id = (10, 11);
pub const TUNE: Id = (10, 30);
pub const TUNE_OK: Id = (10, 31);
pub const CONNECTION_OPEN: Id = (10, 40);
pub const CONNECTION_OPEN_OK: Id = (10, 41);
pub const CONNECTION_CLOSE: Id = (10, 50);
pub const CONNECTION_CLOSE_OK: Id = (10, 51);
pub const BLOCKED: Id = (10, 60);
pub const UNBLOCKED: Id = (10, 61);
pub const UPDATE_SECRET: Id = (10, 70);
pub const OPEN: Id = (20, 10);
pub const OPEN_OK: Id = (20, 11);
pub const FLOW: Id = (20, 20);
pub const FLOW_OK: Id = (20, 21);
pub const CLOSE: Id = (20, 40);
pub const CLOSE_OK: Id = (20, 41);
pub const DECLARE: Id = (40, 10);
pub const DECLARE_OK: Id = (40, 11);
pub const DELETE: Id = (40, 20);
pub const DELETE_OK: Id = (40, 21);
pub const BIND: Id = (40, 30);
pub const BIND_OK: Id = (40, 31);
pub const UNBIND: Id = (40, 40);
pub const UNBIND_OK: Id = (40, 51);
pub const QUEUE_DECLARE: Id = (50, 10);
pub const QUEUE_DECLARE_OK: Id = (50, 11);
pub const QOS: Id = (60, 10);
pub const CONSUME: Id = (60, 20);
pub const CONSUME_OK: Id = (60, 21);
pub const CANCEL: Id = (60, 30);
pub const CANCEL_OK: Id = (60, 31);
pub const PUBLISH: Id = (60, 40);
pub const RETURN: Id = (60, 50);
pub const DELIVER: Id = (60, 60);
pub const GET: Id = (60, 70);
pub const GET_OK: Id = (60, 71);
pub const GET_EMPTY: Id = (60, 72);
pub const ACK: Id = (60, 80);
pub const REJECT: Id = (60, 90);
pub const RECOVER: Id = (60, 110);
pub const RECOVER_OK: Id = (60, 111);
pub const NACK: Id = (60, 120);
pub const CONFIRM_SELECT: Id = (85, 10);
pub const TX_SELECT: Id = (90, 10);
pub const TX_SELECT_OK: Id = (90, 11);
pub const COMMIT: Id = (90, 20);
pub const COMMIT_OK: Id = (90, 21);
pub const ROLLBACK: Id = (90, 30);

/// What a client sends when it has heard that its connection is closed.
pub const CONNECTION_CLOSE_OK_FRAME: &[u8] = b"\x01\0\0\0\0\0\x04\0\x0a\0\x33\xce";

/// The reply codes that the gateway gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Forced = 320,
    Refused = 403,
    Precondition = 406,
    Frame = 501,
    Channel = 504,
    UnexpectedFrame = 505,
    Resource = 506,
    NotAllowed = 530,
    Internal = 541,
}

impl Code {
    /// An error in the form of the broker's own.
    pub fn because(self, cause: impl std::fmt::Display) -> Close {
        let name = match self {
            Self::Forced => "CONNECTION_FORCED",
            Self::Refused => "ACCESS_REFUSED",
            Self::Precondition => "PRECONDITION_FAILED",
            Self::Frame => "FRAME_ERROR",
            Self::Channel => "CHANNEL_ERROR",
            Self::UnexpectedFrame => "UNEXPECTED_FRAME",
            Self::Resource => "RESOURCE_ERROR",
            Self::NotAllowed => "NOT_ALLOWED",
            Self::Internal => "INTERNAL_ERROR",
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
pub enum Change {
    Declare(Declare),
    Delete(Delete),
    Bind(Binding),
    Unbind(Binding),
}

impl Change {
    /// The change, and the reply that the client waits for, if it does.
    pub fn parse(frame: &Frame) -> Result<(Self, Option<Id>), Malformed> {
        let (id, mut fields) = split(frame)?;
        fields.u16()?;
        let name = name(fields.short_string()?);
        let (change, no_wait, reply) = match id {
            DECLARE => {
                let (kind, bits) = (frame.share(fields.short_string()?), fields.u8()?);
                let declare = Declare {
                    name,
                    kind,
                    passive: bits & 1 != 0,
                    flags: bits & 0b1110,
                    arguments: frame.share(fields.long_string()?),
                };
                (Self::Declare(declare), bits & 16, DECLARE_OK)
            }
            DELETE => {
                let bits = fields.u8()?;
                let if_unused = bits & 1 != 0;
                let delete = Self::Delete(Delete { name, if_unused });
                (delete, bits & 2, DELETE_OK)
            }
            _ => {
                let source = self::name(fields.short_string()?);
                let (routing_key, bits) = (frame.share(fields.short_string()?), fields.u8()?);
                let binding = Binding {
                    destination: name,
                    source,
                    routing_key,
                    arguments: frame.share(fields.long_string()?),
                };
                match id {
                    BIND => (Self::Bind(binding), bits & 1, BIND_OK),
                    _ => (Self::Unbind(binding), bits & 1, UNBIND_OK),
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
            Self::Declare(_) => DECLARE,
            Self::Delete(_) => DELETE,
            Self::Bind(_) => BIND,
            Self::Unbind(_) => UNBIND,
        };
        put(out, channel, id, |out| {
            out.put_u16(0);
            put_short(out, self.exchange());
            match self {
                Self::Declare(declare) => {
                    put_short(out, &declare.kind);
                    out.put_u8(declare.flags | u8::from(declare.passive));
                    put_long(out, &declare.arguments);
                }
                Self::Delete(delete) => out.put_u8(delete.if_unused.into()),
                Self::Bind(binding) | Self::Unbind(binding) => {
                    put_short(out, &binding.source);
                    put_short(out, &binding.routing_key);
                    out.put_u8(0);
                    put_long(out, &binding.arguments);
                }
            }
        });
    }
}

/// A method frame's id, and its fields.
pub fn split(frame: &Frame) -> Result<(Id, Reader<'_>), Malformed> {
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
pub fn name(given: &[u8]) -> Bytes {
    let kept = given.iter().filter(|byte| !b"\r\n".contains(byte));
    kept.copied().collect()
}

pub fn put(out: &mut Vec<u8>, channel: u16, id: Id, fields: impl FnOnce(&mut Vec<u8>)) {
    put_frame(out, FrameKind::Method, channel, |out| {
        out.put_u16(id.0);
        out.put_u16(id.1);
        fields(out);
    });
}

/// Writes a method that has no fields.
pub fn put_bare(out: &mut Vec<u8>, channel: u16, id: Id) {
    put(out, channel, id, |_| ());
}

/// Closes a channel, or with channel 0 the connection. `culprit` is the method that failed.
pub fn put_close(out: &mut Vec<u8>, channel: u16, close: &Close, culprit: Id) {
    let id = if channel == 0 {
        CONNECTION_CLOSE
    } else {
        CLOSE
    };
    put(out, channel, id, |out| {
        out.put_u16(close.code);
        let length = close.text.floor_char_boundary(SHORT_STRING_MAX);
        put_short(out, &close.text.as_bytes()[..length]);
        out.put_u16(culprit.0);
        out.put_u16(culprit.1);
    });
}

/// Closes with no error.
pub fn put_goodbye(out: &mut Vec<u8>, channel: u16) {
    let goodbye = Close {
        code: 200,
        text: String::new(),
    };
    put_close(out, channel, &goodbye, (0, 0));
}

/// Callers keep `text` within the limit of a short string.
pub fn put_short(out: &mut Vec<u8>, text: &[u8]) {
    out.put_u8(text.len() as u8);
    out.put_slice(text);
}

pub fn put_long(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32(bytes.len() as u32);
    out.put_slice(bytes);
}
