//! Runs one of a session's control tasks, and sends the task's requests over that session's control
//! channel.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::error::{NOT_FOUND, TaskError};
use super::shared_state::Control;
use crate::amqp::Close;
use crate::amqp::methods::{Declare, ExchangeMethod, ReplyCode};
use crate::gateway::session::{ControlReply, ControlRequest, ControlTask, TaskOutcome};
use crate::message::Target;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A pending request waits to be sent on the control channel, and carries the sender for its reply.
pub type PendingRequest = (ControlRequest, oneshot::Sender<ControlReply>);

pub struct TaskRunner<'a> {
    pub(super) control: &'a Arc<Control>,
    requests: mpsc::Sender<PendingRequest>,
}

impl<'a> TaskRunner<'a> {
    /// Returns a runner, and the receiver from which the driver takes the runner's requests.
    pub fn new(control: &'a Arc<Control>) -> (Self, mpsc::Receiver<PendingRequest>) {
        let (requests, receiver) = mpsc::channel(1);
        (Self { control, requests }, receiver)
    }

    pub async fn run(self, task: ControlTask) -> TaskOutcome {
        let outcome = match task {
            ControlTask::CheckRelease(addresses, body_bytes) => {
                let largest_body = self.control.check_release(&addresses, body_bytes).await;
                largest_body.map(TaskOutcome::ReleaseAllowed)
            }
            ControlTask::AwaitMarks => Ok(self.wait_for_current_marks().await),
            ControlTask::ServeVhost(vhost) => {
                self.control.serve_vhost(&vhost).await;
                Ok(TaskOutcome::MarksAreCurrent)
            }
            ControlTask::LookUpMark(target, publish) => self.look_up(&target, publish).await,
            ControlTask::ChangeExchange(target, change) => match change {
                ExchangeMethod::Declare(declare) => self.declare(&target, declare).await,
                ExchangeMethod::Delete(delete) => self.delete(&target, delete).await,
                ExchangeMethod::Bind(binding) => self.bind(&target, binding).await,
                ExchangeMethod::Unbind(binding) => self.unbind(&target, binding).await,
            },
        };
        outcome.unwrap_or_else(|error| match error {
            TaskError::Refused(close) => TaskOutcome::Refused(close),
            TaskError::Failed(close) => TaskOutcome::Failed(close),
        })
    }

    pub(super) async fn wait_for_current_marks(&self) -> TaskOutcome {
        while !self.control.config().is_current() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        TaskOutcome::MarksAreCurrent
    }

    /// Sends a request on the client's control channel, and waits for the reply. If the connection
    /// ends first, the task is dropped with it.
    pub(super) async fn ask(&self, request: ControlRequest) -> ControlReply {
        let (reply_sender, reply) = oneshot::channel();
        let _ = self.requests.send((request, reply_sender)).await;
        let ended = |_| Err(ReplyCode::ConnectionForced.because("the connection has ended"));
        reply.await.unwrap_or_else(ended)
    }

    pub(super) async fn change(&self, change: ExchangeMethod) -> ControlReply {
        self.ask(ControlRequest::Change(change)).await
    }

    pub(super) async fn exists(&self, target: &Target) -> Result<bool, Close> {
        let passive = Declare {
            name: Bytes::copy_from_slice(target.exchange.as_bytes()),
            passive: true,
            ..Declare::default()
        };
        match self.change(ExchangeMethod::Declare(passive)).await {
            Err(close) if close.code == NOT_FOUND => Ok(false),
            reply => reply.map(|()| true),
        }
    }
}
