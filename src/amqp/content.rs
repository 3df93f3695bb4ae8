//! This file reads and writes the header frame and the body frames that carry a message.

use bytes::{BufMut, Bytes, BytesMut};

use super::frame::{FRAME_OVERHEAD, Frame, FrameKind, put_frame};
use super::primitives::{Malformed, Reader};

/// The class, the weight and the body size take this many bytes ahead of a header frame's
/// properties.
const HEADER_PREFIX: usize = 12;
/// At most this much memory is reserved for a body on the strength of the size in its header frame.
const RESERVED_MAX: u64 = 16 << 20;

/// `Content` is a message without its exchange and routing key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Content {
    /// The properties are encoded, starting with their flags. [`super::Properties`] parses them.
    pub properties: Bytes,
    pub body: Bytes,
}

/// A `ContentAssembler` collects the frames that follow a publish, a delivery or a return.
#[derive(Debug, Default)]
pub struct ContentAssembler {
    header: Option<(u64, Bytes)>,
    body: BytesMut,
}

impl ContentAssembler {
    /// Takes the next header or body frame, and returns the message once it is complete.
    pub fn push(&mut self, frame: &Frame) -> Result<Option<Content>, Malformed> {
        let payload = frame.payload();
        let body = match (frame.kind, &self.header) {
            (FrameKind::Header, None) => {
                let (size, properties) = parse_content_header(payload)?;
                self.header = Some((size, frame.share(properties)));
                (size == 0).then(Bytes::new)
            }
            (FrameKind::Body, &Some((size, _))) => {
                let received = (self.body.len() + payload.len()) as u64;
                if received > size {
                    return Err(Malformed("a body longer than its header says"));
                } else if payload.len() as u64 == size {
                    Some(frame.share(payload))
                } else {
                    if self.body.is_empty() {
                        self.body.reserve(size.min(RESERVED_MAX) as usize);
                    }
                    self.body.extend_from_slice(payload);
                    (received == size).then(|| std::mem::take(&mut self.body).freeze())
                }
            }
            _ => return Err(Malformed("a content frame out of turn")),
        };
        Ok(body.and_then(|body| {
            let (_, properties) = self.header.take()?;
            Some(Content { properties, body })
        }))
    }
}

/// Splits a header frame's payload into the body's size and the properties.
pub fn parse_content_header(payload: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    let mut reader = Reader(payload);
    reader.take(4)?;
    Ok((reader.u64()?, reader.0))
}

/// Returns true if properties of this size fit in one header frame. A header frame cannot be split.
pub fn header_fits(properties_bytes: usize, frame_max: usize) -> bool {
    properties_bytes + HEADER_PREFIX + FRAME_OVERHEAD <= frame_max
}

/// Writes the header frame, and the body in frames of at most `frame_max` bytes.
pub fn put_content(
    out: &mut Vec<u8>,
    channel: u16,
    properties: &[u8],
    body: &[u8],
    frame_max: usize,
) {
    let frames = 2 + body.len() / body_frame_capacity(frame_max);
    out.reserve(HEADER_PREFIX + properties.len() + body.len() + frames * FRAME_OVERHEAD);
    put_header(out, channel, properties, body.len());
    for part in body.chunks(body_frame_capacity(frame_max)) {
        put_body(out, channel, part);
    }
}

pub fn put_header(out: &mut Vec<u8>, channel: u16, properties: &[u8], body_bytes: usize) {
    put_frame(out, FrameKind::Header, channel, |out| {
        out.put_slice(&[0, 60, 0, 0]);
        out.put_u64(body_bytes as u64);
        out.put_slice(properties);
    });
}

/// Writes one body frame. `part` may have at most [`body_frame_capacity`] bytes.
pub fn put_body(out: &mut Vec<u8>, channel: u16, part: &[u8]) {
    put_frame(out, FrameKind::Body, channel, |out| out.put_slice(part));
}

pub fn body_frame_capacity(frame_max: usize) -> usize {
    frame_max.saturating_sub(FRAME_OVERHEAD).max(1)
}
