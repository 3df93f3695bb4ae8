//! This file reads and writes the methods that close a channel or a connection.

use bytes::BufMut;

use super::encoding::put;
use super::id::{CHANNEL_CLOSE, CONNECTION_CLOSE, MethodId};
use crate::amqp::primitives::{Malformed, Reader, put_short_string};

/// A client sends this whole frame to acknowledge that its connection is closed.
pub const CONNECTION_CLOSE_OK_FRAME: &[u8] = b"\x01\0\0\0\0\0\x04\0\x0a\0\x33\xce";

/// A `Close` is the reply code and text of a `close` method or of a `basic.return`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code} {text}")]
pub struct Close {
    pub code: u16,
    pub text: String,
}

/// The gateway closes a client's channel or connection with one of these codes.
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
    /// Returns a reply whose text has the same form as RabbitMQ's own.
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

/// Reads the reply that the fields of a `close` or of a `basic.return` begin with.
pub fn read_close(mut fields: Reader<'_>) -> Result<Close, Malformed> {
    Ok(Close {
        code: fields.u16()?,
        text: String::from_utf8_lossy(fields.short_string()?).into_owned(),
    })
}

/// Writes `channel.close`, or `connection.close` if `channel` is 0.
pub fn put_close(out: &mut Vec<u8>, channel: u16, close: &Close, failed_method: MethodId) {
    let id = match channel {
        0 => CONNECTION_CLOSE,
        _ => CHANNEL_CLOSE,
    };
    put(out, channel, id, |out| {
        out.put_u16(close.code);
        put_short_string(out, close.text.as_bytes());
        out.put_u16(failed_method.0);
        out.put_u16(failed_method.1);
    });
}

/// Writes a close that reports no error. Channel 0 stands for the connection.
pub fn put_normal_close(out: &mut Vec<u8>, channel: u16) {
    let success = Close {
        code: 200,
        text: String::new(),
    };
    put_close(out, channel, &success, (0, 0));
}
