//! Defines the control tasks that a session asks its driver to run, and their outcomes.

use std::sync::Arc;

use bytes::Bytes;

use crate::amqp::Close;
use crate::amqp::methods::ExchangeMethod;
use crate::broker::DryRun;
use crate::message::Target;

/// A control task takes several steps with the broker or the store. The client's input is paused
/// until the task ends.
#[derive(Clone, Debug)]
pub enum ControlTask {
    /// The task checks that xdelay's user may release a body of this size to each of these targets,
    /// with the routing key beside it.
    CheckRelease(Vec<(Target, Bytes)>, usize),
    ChangeExchange(Target, ExchangeMethod),
    AwaitMarks,
    /// The client has logged in to this vhost.
    ServeVhost(Arc<str>),
    /// The exchange has no mark, and a bind or this publish waits to learn whether it is delayed.
    LookUpMark(Target, Option<DryRun>),
}

#[derive(Clone, Debug)]
pub enum TaskOutcome {
    /// xdelay's user may release bodies of up to this size to all the targets that were checked.
    ReleaseAllowed(usize),
    MarksAreCurrent,
    Changed,
    /// The change needs nothing from the gateway, so the client's frame is forwarded to the broker.
    Forward,
    Refused(Close),
    Failed(Close),
}
