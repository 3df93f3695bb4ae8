//! What a session needs done that takes several steps with the broker or the store.
//!
//! Whatever shows a right is asked on the client's own connection. The sidecar's user only does
//! what the client has been seen to be allowed to ask for.

mod declare;
mod front;
mod lookup;
mod plugin;
pub mod sweep;
mod vet;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::Gateway;
use super::marking::Marking;
use super::methods::{Change, Code, Declare};
use super::session::{Errand, Outcome, Question, Reply};
use crate::amqp::Close;
use crate::broker::{Channel, Fault};
use crate::message::Target;
use crate::store::{Command, Health, Setting, StoreError};

const ACCESS_REFUSED: u16 = 403;
const NOT_FOUND: u16 = 404;
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Clients choose the names.
const REMEMBERED_MAX: usize = 16_384;

/// A question for the spare channel, and where its answer goes.
pub type Asked = (Question, oneshot::Sender<Reply>);

/// What the errands of all connections have learned from the broker.
#[derive(Default)]
pub struct Memory {
    /// The largest body that the sidecar may release to each target.
    releasable: Recent<usize>,
    /// Whether each exchange was the plugin's.
    plugins: Recent<bool>,
    /// When the broker was last asked that, as against a client's declare showing it.
    inquiries: Recent<()>,
    markings: Mutex<HashMap<Target, Arc<Marking>>>,
}

#[derive(Default)]
struct Recent<T>(Mutex<HashMap<Target, (T, Instant)>>);

pub struct Runner<'a> {
    gateway: &'a Arc<Gateway>,
    questions: mpsc::Sender<Asked>,
}

/// Why an errand did not get to its end.
enum Stop {
    /// The client's channel is closed with this.
    Refused(Close),
    /// The client's connection is.
    Failed(Close),
}

impl From<Close> for Stop {
    fn from(close: Close) -> Self {
        Self::Refused(close)
    }
}

impl From<StoreError> for Stop {
    fn from(error: StoreError) -> Self {
        Self::Failed(store_failed(&error))
    }
}

/// For what the sidecar does with its own user.
impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Channel(close) if close.code != ACCESS_REFUSED => Self::Refused(close),
            Fault::Channel(close)
            | Fault::Connection(
                close @ Close {
                    code: 403 | 530, ..
                },
            ) => {
                let cause = format_args!("xdelay's own broker user lacks a right: {}", close.text);
                Self::Refused(Code::Refused.because(cause))
            }
            fault => {
                tracing::warn!("the gateway cannot change the broker's topology: {fault}");
                Self::Failed(Code::Forced.because("xdelay has lost the broker"))
            }
        }
    }
}

impl<'a> Runner<'a> {
    pub fn new(gateway: &'a Arc<Gateway>) -> (Self, mpsc::Receiver<Asked>) {
        let (questions, asked) = mpsc::channel(1);
        (Self { gateway, questions }, asked)
    }

    pub async fn run(self, errand: Errand) -> Outcome {
        let outcome = match errand {
            Errand::Vet(vetting) => self.vet(vetting).await,
            Errand::AwaitMarks => Ok(self.await_marks().await),
            Errand::ServeVhost(vhost) => {
                self.gateway.serve_vhost(&vhost).await;
                Ok(Outcome::MarksAreCurrent)
            }
            Errand::LookUp(target, publish) => self.look_up(&target, publish).await,
            Errand::Change(target, change) => match change {
                Change::Declare(declare) => self.declare(&target, declare).await,
                Change::Delete(delete) => self.delete(&target, delete).await,
                Change::Bind(binding) => self.bind(&target, binding).await,
                Change::Unbind(binding) => self.unbind(&target, binding).await,
            },
        };
        outcome.unwrap_or_else(|stop| match stop {
            Stop::Refused(close) => Outcome::Refused(close),
            Stop::Failed(close) => Outcome::Failed(close),
        })
    }

    async fn await_marks(&self) -> Outcome {
        while !self.gateway.context.store.settings().is_current() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        Outcome::MarksAreCurrent
    }

    /// If the connection ends first, the errand is dropped with it.
    async fn ask(&self, question: Question) -> Reply {
        let (asker, answer) = oneshot::channel();
        let _ = self.questions.send((question, asker)).await;
        let ended = |_| Err(Code::Forced.because("the connection has ended"));
        answer.await.unwrap_or_else(ended)
    }

    async fn change(&self, change: Change) -> Reply {
        self.ask(Question::Change(change)).await
    }

    async fn exists(&self, target: &Target) -> Result<bool, Close> {
        let passive = Declare {
            name: Bytes::copy_from_slice(target.exchange.as_bytes()),
            passive: true,
            ..Declare::default()
        };
        match self.change(Change::Declare(passive)).await {
            Err(close) if close.code == NOT_FOUND => Ok(false),
            reply => reply.map(|()| true),
        }
    }
}

impl Gateway {
    fn setting(&self, setting: Setting, target: &Target) -> Option<Bytes> {
        self.context.store.settings().get(setting, target)
    }

    /// Makes a change durable. It waits while the store is away.
    async fn set(
        &self,
        setting: Setting,
        target: &Target,
        value: Option<Bytes>,
    ) -> Result<(), StoreError> {
        let store = &self.context.store;
        if self.setting(setting, target) == value {
            // Whoever made the change may still be waiting for another instance to have it.
            store.settings().spread().await;
            return Ok(());
        }
        let _ = (store.health().wait_for(|it| !matches!(it, Health::Away(_)))).await;
        let set = Command::Set {
            setting,
            target: target.clone(),
            value,
            if_absent: false,
        };
        store.submit(vec![set]).await.map(drop)
    }
}

impl<T: Copy> Recent<T> {
    fn get(&self, target: &Target, trust: Duration) -> Option<T> {
        let (value, at) = *self.0.lock().get(target)?;
        (at.elapsed() <= trust).then_some(value)
    }

    fn set(&self, target: &Target, value: T) {
        let mut known = self.0.lock();
        if known.len() >= REMEMBERED_MAX {
            known.clear();
        }
        known.insert(target.clone(), (value, Instant::now()));
    }
}

/// A channel of the sidecar's own user. It may be kept for seconds, so it gives up its turn.
async fn own_channel(gateway: &Gateway, target: &Target) -> Result<Channel, Fault> {
    let turn = gateway.context.controls.turn(&target.vhost).await?;
    turn.link.channel().await
}

/// The cause is for the operator, and may name the store's host.
pub fn store_failed(error: &StoreError) -> Close {
    tracing::warn!("the gateway cannot store: {error}");
    Code::Internal.because("xdelay's store failed: send again what was not confirmed")
}
