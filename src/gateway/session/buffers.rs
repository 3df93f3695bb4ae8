//! Defines the buffers for what waits to be handled, written or stored.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::BytesMut;
use tokio::sync::Semaphore;

use crate::accept::Batch;
use crate::amqp::methods::{self, MethodId};
use crate::amqp::{Frame, FrameCodec, HEARTBEAT, Malformed};
use crate::gateway::spill::SpillFile;
use crate::message::Target;

/// The session stops adding to an input or output buffer that has this many bytes.
pub const BUFFER_BYTES_MAX: usize = 256 << 10;
/// The memory of [`BodyBuffers`] fits a body of the usual largest size, and smaller ones beside it.
pub const BODY_BUDGET_BYTES: usize = 20 << 20;
/// A connection submits at most this many batches at once. Meanwhile its open batch grows.
const COMMITS_MAX: usize = 3;
/// A connection waits once this many of its bytes are not yet durable, unless they are one batch.
const UNSTORED_BYTES_MAX: usize = 2 << 20;
/// A message counts for this many bytes in a batch, in addition to its content.
pub const MESSAGE_OVERHEAD: usize = 256;

/// An input buffer has the bytes that a peer has sent and the session has not handled.
#[derive(Debug, Default)]
pub struct InputBuffer {
    pub bytes: BytesMut,
    /// This frame could not be handled yet, and blocks the frames in `bytes`.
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

    /// Copies the waiting frame, which otherwise keeps alive the whole buffer that it was read
    /// into.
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

    /// Returns true if the peer's stream has ended and no frame waits.
    pub fn is_drained(&self) -> bool {
        self.ended && self.waiting_frame.is_none()
    }
}

/// This buffer has the frames for the client. Some clients expect a message's frames to be
/// consecutive, as they are from the broker, so the gateway's own frames are postponed until the
/// message is complete.
#[derive(Debug, Default)]
pub struct ClientOutput {
    pub ready: Vec<u8>,
    postponed: Vec<u8>,
    open_messages: usize,
    /// The gateway has sent `connection.close` to the client, and later frames are dropped.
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
        debug_assert!(self.open_messages > 0 || self.postponed.is_empty());
        self.open_messages += 1;
    }

    pub fn end_message(&mut self) {
        self.open_messages -= 1;
        if self.open_messages == 0 {
            self.ready.append(&mut self.postponed);
        }
    }
}

/// This buffer has the frames for the broker. Each group in `deferred` becomes ready once the batch
/// with that number is durable.
#[derive(Debug, Default)]
pub struct BrokerOutput {
    pub ready: Vec<u8>,
    deferred: VecDeque<(u64, Vec<u8>)>,
}

impl BrokerOutput {
    /// Returns the buffer to which the next frame is appended.
    pub fn tail(&mut self) -> &mut Vec<u8> {
        match self.deferred.back_mut() {
            Some((_, frames)) => frames,
            None => &mut self.ready,
        }
    }

    pub fn forward(&mut self, frame: &Frame) {
        self.tail().extend_from_slice(frame.wire());
    }

    /// Holds back all later frames until every batch that is now in `commits` is durable.
    pub fn defer_until_durable(&mut self, commits: &PendingCommits) {
        if let Some(batch) = commits.last_unstored()
            && self.deferred.back().is_none_or(|(last, _)| *last < batch)
        {
            self.deferred.push_back((batch, Vec::new()));
        }
    }

    pub fn check_invariants(&self, commits: &PendingCommits) {
        let batches = || self.deferred.iter().map(|&(batch, _)| batch);
        debug_assert!(batches().is_sorted_by(|a, b| a < b));
        debug_assert!(
            batches().all(|it| commits.is_pending(it)),
            "frames wait for a batch that is not pending"
        );
        debug_assert!(commits.open_bytes > 0 || commits.open.batch.is_empty());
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

/// All connections collect incomplete bodies in this memory and this temporary file.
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

/// The driver submits a commit to the store as one batch.
#[derive(Debug, Default)]
pub struct Commit {
    pub batch: Batch,
    /// This list has the target of each message in the batch that bypassed the gateway.
    pub bypassed: Vec<Target>,
}

/// A connection's batches are numbered from 1 and become durable in order. This type tracks those
/// that are not durable yet.
#[derive(Debug, Default)]
pub struct PendingCommits {
    pub open: Commit,
    open_bytes: usize,
    /// This queue has the size in bytes of each batch that the store is writing, oldest first.
    submitted: VecDeque<usize>,
    durable: u64,
}

impl PendingCommits {
    /// Counts bytes that were added to the open batch, and returns that batch's number.
    pub fn add_bytes(&mut self, bytes: usize) -> u64 {
        self.open_bytes += bytes;
        self.durable + self.submitted.len() as u64 + 1
    }

    pub fn is_pending(&self, batch: u64) -> bool {
        self.durable < batch && Some(batch) <= self.last_unstored()
    }

    pub fn has_capacity(&self) -> bool {
        self.bytes() < UNSTORED_BYTES_MAX
    }

    /// Returns true if the store is writing one batch and the open batch is empty.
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

    /// Records that the oldest submitted batch is durable, and returns its number.
    pub fn on_durable(&mut self) -> u64 {
        self.submitted.pop_front();
        self.durable += 1;
        self.durable
    }

    /// Returns the number of the newest batch that is not durable yet.
    pub fn last_unstored(&self) -> Option<u64> {
        let count = self.submitted.len() as u64 + u64::from(self.open_bytes > 0);
        (count > 0).then_some(self.durable + count)
    }
}
