//! Defines the reasons for which the handling of a frame stops early.

use super::control_task::ControlTask;
use super::permission_cache::PermissionCheck;
use crate::amqp::methods::ReplyCode;
use crate::amqp::{Close, Malformed};

pub type FrameResult = Result<(), Interrupt>;

/// An interrupt says why a frame could not be handled, and what happens to it next.
#[derive(Debug)]
pub enum Interrupt {
    /// The frame is handled again at the next call of `Session::advance`.
    Wait,
    /// The frame waits for the outcome of this control task.
    RunTask(Box<ControlTask>),
    /// The frame waits for this permission check.
    Authorize(Box<PermissionCheck>),
    /// The frame's channel is closed with this error.
    Refuse(Close),
    /// The connection is closed with this error.
    Abort(Close),
}

impl Interrupt {
    pub fn wait_unless(is_ready: bool) -> FrameResult {
        is_ready.then_some(()).ok_or(Self::Wait)
    }

    pub fn run_task(task: ControlTask) -> Self {
        Self::RunTask(Box::new(task))
    }

    pub fn precondition_failed(cause: impl std::fmt::Display) -> Self {
        Self::Refuse(ReplyCode::PreconditionFailed.because(cause))
    }

    pub fn not_allowed(cause: impl std::fmt::Display) -> Self {
        Self::Abort(ReplyCode::NotAllowed.because(cause))
    }

    pub fn out_of_order() -> Self {
        Self::Abort(ReplyCode::UnexpectedFrame.because("a frame out of turn"))
    }

    pub fn body_too_long() -> Self {
        Self::Abort(ReplyCode::UnexpectedFrame.because("a body longer than its header says"))
    }
}

impl From<Malformed> for Interrupt {
    fn from(Malformed(cause): Malformed) -> Self {
        Self::Abort(ReplyCode::FrameError.because(cause))
    }
}
