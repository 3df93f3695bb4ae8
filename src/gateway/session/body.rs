//! The body of a held or caught message, from its header to its last frame.
//!
//! A body of several frames is collected in memory if the shared budget has room for all of it, and
//! otherwise in the temporary file. Only its last frame waits for the memory that is on its way to
//! the store. So nobody waits for memory that belongs to a peer which may never finish.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::channel::{OUT_OF_TURN, TOO_LONG};
use super::{Core, Halt};
use crate::amqp::{Frame, FrameKind};
use crate::gateway::methods::Code;
use crate::gateway::room::Purpose;
use crate::gateway::spill::{BLOCK_BYTES, Spill, SpillFile};

/// The budget has room for a body of the usual largest size, and for smaller ones beside it.
const BUDGET_BYTES: usize = 20 << 20;
/// If the file takes nothing, a body waits this long for the budget, and then exceeds it. Those who
/// have the budget may never finish.
const PATIENCE: Duration = Duration::from_secs(5);

/// Where all connections collect bodies.
#[derive(Clone)]
pub struct BodySpace {
    memory: Arc<Semaphore>,
    file: Arc<SpillFile>,
}

pub struct Body {
    size: usize,
    /// What the whole message takes in a batch.
    pub message_bytes: usize,
    reservation: Option<OwnedSemaphorePermit>,
    /// The start of the body, if that is in the file, and what has come since.
    spill: Option<Spill>,
    bytes: Vec<u8>,
    waiting_since: Option<Instant>,
}

impl BodySpace {
    pub fn new(file: Arc<SpillFile>) -> Self {
        let memory = Semaphore::new(BUDGET_BYTES).into();
        Self { memory, file }
    }
}

impl Default for BodySpace {
    fn default() -> Self {
        Self::new(SpillFile::create(&[]))
    }
}

impl std::fmt::Debug for Body {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "a body of {} bytes", self.size)
    }
}

impl Body {
    pub fn new(size: usize, message_bytes: usize) -> Self {
        Self {
            size,
            message_bytes,
            reservation: None,
            spill: None,
            bytes: Vec::new(),
            waiting_since: None,
        }
    }

    /// Takes the header or a body frame, and gives the body once it is whole. After [`Halt::Wait`]
    /// the frame has not been taken.
    pub fn push(
        &mut self,
        frame: &Frame,
        purpose: Purpose,
        core: &mut Core,
    ) -> Result<Option<Bytes>, Halt> {
        let part = match frame.kind {
            FrameKind::Body => frame.payload(),
            FrameKind::Header if self.size > 0 => return Ok(None),
            FrameKind::Header => &[],
            _ => return Err(OUT_OF_TURN.into()),
        };
        let earlier = self.spill.as_ref().map_or(0, Spill::len) + self.bytes.len();
        let left = (self.size - earlier).checked_sub(part.len());
        if left.ok_or(TOO_LONG)? > 0 {
            return self.collect(part, core).map(|()| None);
        }
        core.await_memory(purpose, self.message_bytes)?;
        if earlier == 0 {
            return Ok(Some(frame.share(part)));
        }
        let mut whole = std::mem::take(&mut self.bytes);
        if let Some(mut spill) = self.spill.take() {
            let latest = std::mem::replace(&mut whole, Vec::with_capacity(self.size));
            spill.pop(usize::MAX, &mut whole).map_err(|error| {
                let cause = format_args!("xdelay cannot read its temporary file: {error}");
                Halt::Abort(Code::Internal.because(cause))
            })?;
            whole.extend_from_slice(&latest);
        }
        whole.extend_from_slice(part);
        Ok(Some(whole.into()))
    }

    fn collect(&mut self, part: &[u8], core: &mut Core) -> Result<(), Halt> {
        if self.spill.is_none() || self.bytes.len() >= BLOCK_BYTES {
            self.reserve(&core.bodies);
        }
        // A whole block is left in memory only if the file has refused it.
        self.move_to_file(&core.bodies);
        if self.reservation.is_none() && self.bytes.len() >= BLOCK_BYTES {
            let since = *self.waiting_since.get_or_insert(core.now.instant);
            if core.now.instant - since < PATIENCE {
                core.awaits_space = true;
                return Err(Halt::Wait);
            }
        }
        self.bytes.extend_from_slice(part);
        self.move_to_file(&core.bodies);
        Ok(())
    }

    fn reserve(&mut self, space: &BodySpace) {
        if self.reservation.is_some() {
            return;
        }
        // A larger body has the budget to itself.
        let permits = self.size.min(BUDGET_BYTES);
        self.reservation = (space.memory.clone().try_acquire_many_owned(permits as u32)).ok();
        if self.reservation.is_some() {
            (self.bytes).reserve_exact(permits.saturating_sub(self.bytes.len()));
        }
    }

    fn move_to_file(&mut self, space: &BodySpace) {
        if self.reservation.is_none() && self.bytes.len() >= BLOCK_BYTES {
            let spill = (self.spill).get_or_insert_with(|| Spill::new(space.file.clone()));
            if spill.push(&mut self.bytes, None) {
                self.bytes.shrink_to_fit();
            }
        }
    }
}
