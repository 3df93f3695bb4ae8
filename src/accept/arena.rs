//! Copies a batch's small messages into shared allocations.
//!
//! The store frees a message on another thread than the one that allocated it, which is slow. With
//! an allocation for each envelope and each body, the gateway accepts about 5% fewer messages.

use bytes::{Bytes, BytesMut};

use crate::message::Message;

/// The arena takes messages up to this size. The stores copy such a message during its commit, so
/// none keeps a chunk alive for longer.
const MESSAGE_BYTES_MAX: usize = 2 << 10;
const CHUNK_BYTES_MAX: usize = 16 << 10;

#[derive(Debug, Default)]
pub struct Arena {
    unused: BytesMut,
    used_bytes: usize,
}

impl Arena {
    /// Returns what [`Message::encode`] returns.
    pub fn encode(&mut self, message: Message) -> (Bytes, Bytes) {
        if message.envelope.properties.len() + message.body.len() > MESSAGE_BYTES_MAX {
            return message.encode();
        }
        let (envelope, body) = (message.envelope.encode(), message.body);
        let bytes = envelope.len() + body.len();
        if self.unused.capacity() < bytes {
            // Chunks grow with the batch, so that a small batch leaves little unused.
            let chunk_bytes = (self.used_bytes / 4).min(CHUNK_BYTES_MAX);
            self.unused = BytesMut::with_capacity(chunk_bytes.max(bytes));
        }
        self.used_bytes += bytes;
        [envelope, body]
            .map(|part| {
                self.unused.extend_from_slice(&part);
                self.unused.split().freeze()
            })
            .into()
    }
}
