//! Collects the body of a held publish or an intercepted delivery.
//!
//! A body of several frames is collected in memory if the budget of [`BodyBuffers`] covers all of
//! it, and otherwise in the temporary file. Only the last frame waits for the connection's memory
//! budget, so that no connection waits for memory that belongs to a peer which may never finish.

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;

use super::buffers::{BODY_BUDGET_BYTES, BodyBuffers};
use super::connection_state::ConnectionState;
use super::interrupt::{FrameResult, Interrupt};
use crate::amqp::methods::ReplyCode;
use crate::amqp::{Frame, FrameKind};
use crate::gateway::memory_budget::MemoryUse;
use crate::gateway::spill::{BLOCK_BYTES, SpillQueue};

/// If the temporary file takes nothing, a body waits this long for the budget and then exceeds it,
/// because the bodies that have the budget may never be completed.
const BUDGET_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct PartialBody {
    size: usize,
    /// The complete message takes this many bytes in a batch.
    pub message_bytes: usize,
    reservation: Option<OwnedSemaphorePermit>,
    /// The start of the body may be in `spill`, and `bytes` has what arrived after it.
    spill: Option<Box<SpillQueue>>,
    bytes: Vec<u8>,
    waiting_since: Option<Instant>,
    /// The connection's memory budget has been found to cover `message_bytes`.
    is_admitted: bool,
}

impl PartialBody {
    pub fn new(size: usize, message_bytes: usize) -> Self {
        Self {
            size,
            message_bytes,
            ..Self::default()
        }
    }

    /// Takes the header or a body frame, and returns the body once it is complete. After
    /// [`Interrupt::Wait`] the frame has not been taken.
    pub fn push(
        &mut self,
        frame: &Frame,
        memory_use: MemoryUse,
        connection: &mut ConnectionState,
    ) -> Result<Option<Bytes>, Interrupt> {
        let part = match frame.kind {
            FrameKind::Body => frame.payload(),
            FrameKind::Header if self.size > 0 => return Ok(None),
            FrameKind::Header => &[],
            _ => return Err(Interrupt::out_of_order()),
        };
        let earlier = self.spill.as_ref().map_or(0, |it| it.len()) + self.bytes.len();
        let left = (self.size - earlier).checked_sub(part.len());
        if left.ok_or_else(Interrupt::body_too_long)? > 0 {
            return self.collect(part, connection).map(|()| None);
        }
        if !self.is_admitted {
            connection.await_memory(memory_use, self.message_bytes)?;
            self.is_admitted = true;
        }
        if earlier == 0 {
            return Ok(Some(frame.share(part)));
        }
        self.load(connection)?;
        self.bytes.extend_from_slice(part);
        Ok(Some(std::mem::take(&mut self.bytes).into()))
    }

    fn collect(&mut self, part: &[u8], connection: &mut ConnectionState) -> FrameResult {
        let Some((buffers, waker)) = &connection.body_buffers else {
            self.bytes.extend_from_slice(part);
            return Ok(());
        };
        let cx = &mut Context::from_waker(waker);
        if self.spill.is_none() {
            self.reserve(buffers);
        }
        let must_wait = match self.poll_move_to_file(cx, buffers) {
            Poll::Pending => true,
            Poll::Ready(true) => false,
            Poll::Ready(false) => {
                let since = *self.waiting_since.get_or_insert(connection.now.instant);
                !self.reserve(buffers) && connection.now.instant - since < BUDGET_TIMEOUT
            }
        };
        if must_wait {
            connection.awaits_body_buffer = true;
            return Err(Interrupt::Wait);
        }
        self.bytes.extend_from_slice(part);
        let _ = self.poll_move_to_file(cx, buffers);
        Ok(())
    }

    /// Tries to reserve memory for the whole body. Returns true if the body has a reservation.
    fn reserve(&mut self, buffers: &BodyBuffers) -> bool {
        // A body that is larger than the budget reserves all of it.
        let bytes = self.size.min(BODY_BUDGET_BYTES);
        if self.reservation.is_none()
            && let Ok(permit) = buffers.memory.clone().try_acquire_many_owned(bytes as u32)
        {
            self.bytes
                .reserve_exact(bytes.saturating_sub(self.bytes.len()));
            self.reservation = Some(permit);
        }
        self.reservation.is_some()
    }

    /// Moves a full block of a body without a reservation to the temporary file. Returns false if
    /// the file cannot take it.
    fn poll_move_to_file(&mut self, cx: &mut Context<'_>, buffers: &BodyBuffers) -> Poll<bool> {
        if self.reservation.is_some() || self.bytes.len() < BLOCK_BYTES {
            return Poll::Ready(true);
        }
        let spill = self
            .spill
            .get_or_insert_with(|| SpillQueue::new(buffers.file.clone(), None).into());
        spill.poll_push(cx, &mut self.bytes)
    }

    /// Reads the start of the body back from the temporary file, if it is there.
    fn load(&mut self, connection: &mut ConnectionState) -> FrameResult {
        let (Some(spill), Some((_, waker))) = (&mut self.spill, &connection.body_buffers) else {
            return Ok(());
        };
        let Poll::Ready(start) = spill.poll_pop(&mut Context::from_waker(waker), self.size) else {
            connection.loading_bytes += self.message_bytes;
            return Err(Interrupt::Wait);
        };
        let start = start.map_err(|error| {
            let cause = format_args!("xdelay cannot read its temporary file: {error}");
            Interrupt::Abort(ReplyCode::InternalError.because(cause))
        })?;
        let latest = std::mem::replace(&mut self.bytes, start);
        self.bytes.extend_from_slice(&latest);
        self.spill = None;
        Ok(())
    }
}
