//! This file cuts a byte stream into AMQP 0-9-1 frames, and writes frames.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio_util::codec::Decoder;

use super::primitives::{Malformed, put_length_prefixed};

pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";
pub const HEARTBEAT: &[u8; 8] = b"\x08\x00\x00\x00\x00\x00\x00\xce";
/// A frame has this many bytes besides its payload.
pub const FRAME_OVERHEAD: usize = FRAME_HEADER_BYTES + 1;

const FRAME_HEADER_BYTES: usize = 7;
const FRAME_END: u8 = 0xce;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

/// A `Frame` holds one complete frame, exactly as it was on the wire.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: FrameKind,
    pub channel: u16,
    wire: Bytes,
}

impl Frame {
    pub fn wire(&self) -> &Bytes {
        &self.wire
    }

    pub fn payload(&self) -> &[u8] {
        &self.wire[FRAME_HEADER_BYTES..self.wire.len() - 1]
    }

    /// Returns `part`, which must be a slice of this frame, as `Bytes` without copying it.
    pub fn share(&self, part: &[u8]) -> Bytes {
        self.wire.slice_ref(part)
    }
}

/// A `FrameCodec` splits frames of at most `frame_max` bytes off the front of a buffer.
#[derive(Clone, Copy, Debug)]
pub struct FrameCodec {
    pub frame_max: usize,
}

impl FrameCodec {
    /// Returns the length of the frame that `buffer` starts with, or 0 if the bytes that give the
    /// length have not all arrived.
    pub fn next_length(buffer: &[u8]) -> usize {
        let size =
            |&[_, _, _, size @ ..]: &[u8; FRAME_HEADER_BYTES]| u32::from_be_bytes(size) as usize;
        buffer
            .first_chunk()
            .map_or(0, |head| size(head).saturating_add(FRAME_OVERHEAD))
    }

    pub fn split(&self, buffer: &mut BytesMut) -> Result<Option<Frame>, Malformed> {
        let Some(&[kind, high, low, ..]) = buffer.first_chunk::<FRAME_HEADER_BYTES>() else {
            return Ok(None);
        };
        let kind = match kind {
            1 => FrameKind::Method,
            2 => FrameKind::Header,
            3 => FrameKind::Body,
            8 => FrameKind::Heartbeat,
            _ => return Err(Malformed("an unknown frame type")),
        };
        let length = Self::next_length(buffer);
        // RabbitMQ lets a frame exceed the agreed size by its overhead, and some clients do.
        if length > self.frame_max.saturating_add(FRAME_OVERHEAD) {
            return Err(Malformed("a frame larger than the agreed frame size"));
        }
        match buffer.get(length - 1) {
            None => Ok(None),
            Some(&FRAME_END) => Ok(Some(Frame {
                kind,
                channel: u16::from_be_bytes([high, low]),
                wire: buffer.split_to(length).freeze(),
            })),
            Some(_) => Err(Malformed("a frame without its end marker")),
        }
    }
}

impl Decoder for FrameCodec {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        self.split(buffer).map_err(io::Error::other)
    }
}

/// Writes a frame whose payload is whatever `fill` writes.
pub fn put_frame(
    out: &mut Vec<u8>,
    kind: FrameKind,
    channel: u16,
    fill: impl FnOnce(&mut Vec<u8>),
) {
    out.push(kind as u8);
    out.extend_from_slice(&channel.to_be_bytes());
    put_length_prefixed(out, fill);
    out.push(FRAME_END);
}
