//! Runs one of a session's control tasks, and sends the task's requests over that session's control
//! channel.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::error::{NOT_FOUND, TaskError};
use super::shared_state::Control;
use crate::amqp::Close;
use crate::gateway::methods::{Declare, ExchangeMethod, ReplyCode};
use crate::gateway::session::{ControlReply, ControlRequest, ControlTask, TaskOutcome};
use crate::message::Target;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A question for the spare channel, and where its answer goes.
pub type PendingRequest = (ControlRequest, oneshot::Sender<ControlReply>);

pub struct TaskRunner<'a> {
    pub(super) control: &'a Arc<Control>,
    requests: mpsc::Sender<PendingRequest>,
}

impl<'a> TaskRunner<'a> {
    pub fn new(control: &'a Arc<Control>) -> (Self, mpsc::Receiver<PendingRequest>) {
        let (requests, asked) = mpsc::channel(1);
        (Self { control, requests }, asked)
    }

    pub async fn run(self, errand: ControlTask) -> TaskOutcome {
        let outcome = match errand {
            ControlTask::Authorize(vetting) => self.authorize(vetting).await,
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
        outcome.unwrap_or_else(|stop| match stop {
            TaskError::Refused(close) => TaskOutcome::Refused(close),
            TaskError::Failed(close) => TaskOutcome::Failed(close),
        })
    }

    pub(super) async fn wait_for_current_marks(&self) -> TaskOutcome {
        while !self.control.context.store.config().is_current() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        TaskOutcome::MarksAreCurrent
    }

    /// If the connection ends first, the errand is dropped with it.
    pub(super) async fn ask(&self, question: ControlRequest) -> ControlReply {
        let (asker, answer) = oneshot::channel();
        let _ = self.requests.send((question, asker)).await;
        let ended = |_| Err(ReplyCode::ConnectionForced.because("the connection has ended"));
        answer.await.unwrap_or_else(ended)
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
