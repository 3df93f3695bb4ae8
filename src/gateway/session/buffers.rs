//! What waits to be read, written or stored, each with the order that it has to keep.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::BytesMut;
use tokio::sync::Semaphore;

use crate::accept::Batch;
use crate::amqp::methods::{self, MethodId};
use crate::amqp::{Frame, FrameCodec, HEARTBEAT, Malformed};
use crate::gateway::spill::SpillFile;
use crate::message::Target;

/// What may wait in each buffer.
pub const BUFFER_BYTES_MAX: usize = 256 << 10;
/// The budget has room for a body of the usual largest size, and for smaller ones beside it.
pub const BODY_BUDGET_BYTES: usize = 20 << 20;
/// Batches that the store may have at once. While it has them, the next one grows.
const COMMITS_MAX: usize = 3;
/// Past this many bytes on their way to the disk, the connection waits, unless they are one batch.
const UNSTORED_BYTES_MAX: usize = 2 << 20;
/// What a message takes in a batch beside its content.
pub const MESSAGE_OVERHEAD: usize = 256;

/// What a peer sent. Frames are handled in order, so one that has to wait holds up the rest.
#[derive(Debug, Default)]
pub struct InputBuffer {
    pub bytes: BytesMut,
    /// The frame that waits.
    pub waiting_frame: Option<Frame>,
    pub ended: bool,
}

impl InputBuffer {
    pub fn next(&mut self, codec: FrameCodec) -> Result<Option<Frame>, Malformed> {
        match self.waiting_frame.take() {
            Some(frame) => Ok(Some(frame)),
            None => codec.split(&mut self.bytes),
        }
    }

    pub fn wants_input(&self, limit: usize) -> bool {
        !self.ended && (self.waiting_frame.is_none() || self.bytes.len() < limit)
    }

    /// Copies the frame that waits, which otherwise keeps all of the buffer that it was read into.
    pub fn detach_waiting_frame(&mut self) {
        let codec = FrameCodec {
            frame_max: usize::MAX,
        };
        if let Some(waiting) = &mut self.waiting_frame
            && let Ok(Some(copy)) = codec.split(&mut BytesMut::from(&waiting.wire()[..]))
        {
            *waiting = copy;
        }
    }

    /// Whether the peer has gone, and all that it sent is handled.
    pub fn is_drained(&self) -> bool {
        self.ended && self.waiting_frame.is_none()
    }
}

/// Frames for the client. Some clients take a message's frames to follow each other, as they do
/// from the broker, so the gateway's own frames never come between them.
#[derive(Debug, Default)]
pub struct ClientOutput {
    pub ready: Vec<u8>,
    postponed: Vec<u8>,
    open_messages: usize,
    /// The client has been told that the connection is closed.
    pub is_closed: bool,
}

impl ClientOutput {
    pub fn forward(&mut self, frame: &Frame) {
        self.forward_bytes(frame.wire());
    }

    pub fn forward_bytes(&mut self, frame: &[u8]) {
        if !self.is_closed {
            self.ready.extend_from_slice(frame);
        }
    }

    /// Writes frames of the gateway's own.
    pub fn send(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        match self.open_messages {
            _ if self.is_closed => {}
            0 => write(&mut self.ready),
            _ => write(&mut self.postponed),
        }
    }

    /// Writes a method of the gateway's own that has no fields.
    pub fn send_method(&mut self, channel: u16, id: MethodId) {
        self.send(|out| methods::put_without_fields(out, channel, id));
    }

    pub fn send_heartbeat(&mut self) {
        self.send(|out| out.extend_from_slice(HEARTBEAT));
    }

    pub fn len(&self) -> usize {
        self.ready.len() + self.postponed.len()
    }

    pub fn free_if_empty(&mut self) {
        if self.len() == 0 {
            (self.ready, self.postponed) = Default::default();
        }
    }

    pub fn begin_message(&mut self) {
        self.open_messages += 1;
    }

    pub fn end_message(&mut self) {
        self.open_messages -= 1;
        if self.open_messages == 0 {
            self.ready.append(&mut self.postponed);
        }
    }
}

/// Frames for the broker. Those behind a gate go out once its batch is durable.
#[derive(Debug, Default)]
pub struct BrokerOutput {
    pub ready: Vec<u8>,
    deferred: VecDeque<(u64, Vec<u8>)>,
}

impl BrokerOutput {
    /// Where the next frame goes.
    pub fn tail(&mut self) -> &mut Vec<u8> {
        match self.deferred.back_mut() {
            Some((_, frames)) => frames,
            None => &mut self.ready,
        }
    }

    pub fn forward(&mut self, frame: &Frame) {
        self.tail().extend_from_slice(frame.wire());
    }

    /// Makes all later frames wait for what the ledger has now.
    pub fn defer_until_durable(&mut self, commits: &PendingCommits) {
        if let Some(batch) = commits.last_unstored()
            && self.deferred.back().is_none_or(|(last, _)| *last < batch)
        {
            self.deferred.push_back((batch, Vec::new()));
        }
    }

    pub fn on_durable(&mut self, durable: u64) {
        while let Some((_, mut frames)) = self.deferred.pop_front_if(|(batch, _)| *batch <= durable)
        {
            self.ready.append(&mut frames);
        }
    }

    pub fn len(&self) -> usize {
        let deferred = self.deferred.iter().map(|(_, frames)| frames.len());
        self.ready.len() + deferred.sum::<usize>()
    }
}

/// Where all connections collect bodies.
#[derive(Clone)]
pub struct BodyBuffers {
    pub(super) memory: Arc<Semaphore>,
    pub(super) file: SpillFile,
}

impl BodyBuffers {
    pub fn new(file: SpillFile) -> Self {
        let memory = Semaphore::new(BODY_BUDGET_BYTES).into();
        Self { memory, file }
    }
}

/// One batch for the store.
#[derive(Debug, Default)]
pub struct Commit {
    pub batch: Batch,
    /// One for each message in it that came round the gateway.
    pub bypassed: Vec<Target>,
}

/// The connection's batches, numbered from 1. They become durable in order.
#[derive(Debug, Default)]
pub struct PendingCommits {
    pub open: Commit,
    open_bytes: usize,
    /// The bytes in each batch that the store has.
    submitted: VecDeque<usize>,
    durable: u64,
}

impl PendingCommits {
    /// Notes what was added to the open batch, overhead included, and gives that batch's number.
    pub fn add_bytes(&mut self, bytes: usize) -> u64 {
        self.open_bytes += bytes;
        self.durable + self.submitted.len() as u64 + 1
    }

    pub fn has_capacity(&self) -> bool {
        self.bytes() < UNSTORED_BYTES_MAX
    }

    /// Then the next message may be read meanwhile, however large that batch is.
    pub fn has_one_batch(&self) -> bool {
        self.submitted.len() == 1 && self.open_bytes == 0
    }

    pub fn bytes(&self) -> usize {
        self.open_bytes + self.submitted.iter().sum::<usize>()
    }

    pub fn take(&mut self) -> Option<Commit> {
        (self.open_bytes > 0 && self.submitted.len() < COMMITS_MAX).then(|| {
            self.submitted
                .push_back(std::mem::take(&mut self.open_bytes));
            std::mem::take(&mut self.open)
        })
    }

    /// The oldest batch is durable. Gives its number.
    pub fn on_durable(&mut self) -> u64 {
        self.submitted.pop_front();
        self.durable += 1;
        self.durable
    }

    /// The newest batch that is not durable yet.
    pub fn last_unstored(&self) -> Option<u64> {
        let count = self.submitted.len() as u64 + u64::from(self.open_bytes > 0);
        (count > 0).then_some(self.durable + count)
    }
}
