//! Defines the reasons for which the handling of a frame stops early.

use super::control_task::ControlTask;
use super::permissions::PermissionCheck;
use crate::amqp::methods::ReplyCode;
use crate::amqp::{Close, Malformed};

pub type FrameResult = Result<(), Interrupt>;

/// Why a frame is not done with.
#[derive(Debug)]
pub enum Interrupt {
    /// It is handled again after the next event.
    Wait,
    /// It waits for the outcome of this.
    RunTask(Box<ControlTask>),
    /// The frame waits for this permission check.
    Authorize(Box<PermissionCheck>),
    /// It closes its channel.
    Refuse(Close),
    /// It closes the connection.
    Abort(Close),
}

impl From<Malformed> for Interrupt {
    fn from(Malformed(cause): Malformed) -> Self {
        Self::Abort(ReplyCode::FrameError.because(cause))
    }
}

/// A frame that is well formed, and not the one that is due.
#[derive(Debug)]
pub struct UnexpectedFrame(&'static str);

pub const OUT_OF_ORDER: UnexpectedFrame = UnexpectedFrame("a frame out of turn");

pub const BODY_TOO_LONG: UnexpectedFrame = UnexpectedFrame("a body longer than its header says");

impl From<UnexpectedFrame> for Interrupt {
    fn from(UnexpectedFrame(cause): UnexpectedFrame) -> Self {
        Self::Abort(ReplyCode::UnexpectedFrame.because(cause))
    }
}
