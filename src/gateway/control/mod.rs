//! What a session needs done that takes several steps with the broker or the store.
//!
//! Whatever shows a right is asked on the client's own connection. The sidecar's user only does
//! what the client has been seen to be allowed to ask for.

mod authorize;
mod bind;
mod declare;
mod mark_lookup;
pub mod mark_sweep;
mod plugin_check;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::Gateway;
use super::mark_protocol::MarkProtocol;
use super::session::{ControlReply, ControlRequest, ControlTask, TaskOutcome};
use crate::amqp::Close;
use crate::amqp::methods::{Declare, ExchangeMethod, ReplyCode};
use crate::broker::{BrokerError, Channel};
use crate::message::Target;
use crate::store::{Command, Health, SettingKind, StoreError};

const ACCESS_REFUSED: u16 = 403;
const NOT_FOUND: u16 = 404;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Clients choose the names.
const CACHED_MAX: usize = 16_384;

/// A question for the spare channel, and where its answer goes.
pub type PendingRequest = (ControlRequest, oneshot::Sender<ControlReply>);

/// What the errands of all connections have learned from the broker.
#[derive(Default)]
pub struct ControlCaches {
    /// The largest body that the sidecar may release to each target.
    releasable: TtlCache<usize>,
    /// Whether each exchange was the plugin's.
    plugins: TtlCache<bool>,
    /// When the broker was last asked that, as against a client's declare showing it.
    plugin_checks: TtlCache<()>,
    mark_protocols: Mutex<HashMap<Target, Arc<MarkProtocol>>>,
}

#[derive(Default)]
struct TtlCache<T>(Mutex<HashMap<Target, (T, Instant)>>);

pub struct TaskRunner<'a> {
    gateway: &'a Arc<Gateway>,
    requests: mpsc::Sender<PendingRequest>,
}

/// Why an errand did not get to its end.
enum TaskError {
    /// The client's channel is closed with this.
    Refused(Close),
    /// The client's connection is.
    Failed(Close),
}

impl From<Close> for TaskError {
    fn from(close: Close) -> Self {
        Self::Refused(close)
    }
}

impl From<StoreError> for TaskError {
    fn from(error: StoreError) -> Self {
        Self::Failed(store_failed(&error))
    }
}

/// For what the sidecar does with its own user.
impl From<BrokerError> for TaskError {
    fn from(fault: BrokerError) -> Self {
        match fault {
            BrokerError::ChannelClosed(close) if close.code != ACCESS_REFUSED => {
                Self::Refused(close)
            }
            BrokerError::ChannelClosed(close)
            | BrokerError::ConnectionClosed(
                close @ Close {
                    code: 403 | 530, ..
                },
            ) => {
                let cause = format_args!("xdelay's own broker user lacks a right: {}", close.text);
                Self::Refused(ReplyCode::AccessRefused.because(cause))
            }
            fault => {
                tracing::warn!("the gateway cannot change the broker's topology: {fault}");
                Self::Failed(ReplyCode::ConnectionForced.because("xdelay has lost the broker"))
            }
        }
    }
}

impl<'a> TaskRunner<'a> {
    pub fn new(gateway: &'a Arc<Gateway>) -> (Self, mpsc::Receiver<PendingRequest>) {
        let (questions, asked) = mpsc::channel(1);
        (
            Self {
                gateway,
                requests: questions,
            },
            asked,
        )
    }

    pub async fn run(self, errand: ControlTask) -> TaskOutcome {
        let outcome = match errand {
            ControlTask::Authorize(vetting) => self.authorize(vetting).await,
            ControlTask::AwaitMarks => Ok(self.wait_for_current_marks().await),
            ControlTask::ServeVhost(vhost) => {
                self.gateway.serve_vhost(&vhost).await;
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

    async fn wait_for_current_marks(&self) -> TaskOutcome {
        while !self.gateway.context.store.config().is_current() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        TaskOutcome::MarksAreCurrent
    }

    /// If the connection ends first, the errand is dropped with it.
    async fn ask(&self, question: ControlRequest) -> ControlReply {
        let (asker, answer) = oneshot::channel();
        let _ = self.requests.send((question, asker)).await;
        let ended = |_| Err(ReplyCode::ConnectionForced.because("the connection has ended"));
        answer.await.unwrap_or_else(ended)
    }

    async fn change(&self, change: ExchangeMethod) -> ControlReply {
        self.ask(ControlRequest::Change(change)).await
    }

    async fn exists(&self, target: &Target) -> Result<bool, Close> {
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

impl Gateway {
    fn setting(&self, setting: SettingKind, target: &Target) -> Option<Bytes> {
        self.context.store.config().get(setting, target)
    }

    /// Makes a change durable. It waits while the store is away.
    async fn set(
        &self,
        setting: SettingKind,
        target: &Target,
        value: Option<Bytes>,
    ) -> Result<(), StoreError> {
        let store = &self.context.store;
        if self.setting(setting, target) == value {
            // Whoever made the change may still be waiting for another instance to have it.
            store.config().wait_until_propagated().await;
            return Ok(());
        }
        let _ = store
            .health()
            .wait_for(|it| !matches!(it, Health::Unavailable(_)))
            .await;
        let set = Command::Set {
            setting,
            target: target.clone(),
            value,
            if_absent: false,
        };
        store.submit(vec![set]).await.map(drop)
    }
}

impl<T: Copy> TtlCache<T> {
    fn get(&self, target: &Target, trust: Duration) -> Option<T> {
        let (value, at) = *self.0.lock().get(target)?;
        (at.elapsed() <= trust).then_some(value)
    }

    fn set(&self, target: &Target, value: T) {
        let mut known = self.0.lock();
        if known.len() >= CACHED_MAX {
            known.clear();
        }
        known.insert(target.clone(), (value, Instant::now()));
    }
}

/// A channel of the sidecar's own user. It may be kept for seconds, so it gives up its turn.
async fn own_channel(gateway: &Gateway, target: &Target) -> Result<Channel, BrokerError> {
    let turn = gateway.context.controls.acquire(&target.vhost).await?;
    turn.connection.channel().await
}

/// The cause is for the operator, and may name the store's host.
pub fn store_failed(error: &StoreError) -> Close {
    tracing::warn!("the gateway cannot store: {error}");
    ReplyCode::InternalError.because("xdelay's store failed: send again what was not confirmed")
}
