//! Holds what the last scan of the management API has found, and asks the API about one exchange.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::api::{Api, ApiError, Cause};
use super::listing::{Exchange, Listing};
use crate::message::Target;

pub struct Management {
    api: Api,
    /// One scan starts this long after the end of the last one.
    pub interval: Duration,
    /// Each scan that succeeds sends the exchanges that need a mark, in the vhosts that are served.
    pub to_mark: watch::Sender<Arc<[Target]>>,
    pub problems: Mutex<Vec<Problem>>,
    /// After a timeout, no client waits for the API until a scan has had an answer.
    is_silent: AtomicBool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub kind: ProblemKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemKind {
    /// The API cannot be read.
    Api,
    /// A vhost is closed to xdelay's broker user, or to the API's user.
    Vhost,
    /// A policy harms xdelay's queues.
    Policy,
}

impl ProblemKind {
    /// Lists each kind with its label in the metric.
    pub const LABELS: [(Self, &str); 3] = [
        (Self::Api, "api"),
        (Self::Vhost, "vhost"),
        (Self::Policy, "policy"),
    ];
}

impl Management {
    pub fn new(api: Api, interval: Duration) -> Self {
        Self {
            api,
            interval,
            to_mark: watch::Sender::default(),
            problems: Mutex::default(),
            is_silent: AtomicBool::default(),
        }
    }

    pub async fn list(&self) -> Result<Listing, ApiError> {
        self.note_silence(self.api.list().await)
    }

    /// Returns the exchange if the API shows now that it needs a mark.
    pub async fn exchange_to_mark(&self, target: &Target) -> Option<Exchange> {
        let cause = match self.is_silent.load(Ordering::Relaxed) {
            true => Cause::Timeout,
            false => match self.note_silence(self.api.exchange(target).await) {
                Ok(found) => return found.filter(Exchange::needs_mark),
                Err(error) => error.cause,
            },
        };
        tracing::warn!(
            vhost = &*target.vhost,
            exchange = &*target.exchange,
            "cannot ask the management API whether this exchange carries x-delayed-type, so it counts as an ordinary one for now: {cause}"
        );
        None
    }

    fn note_silence<T>(&self, answer: Result<T, ApiError>) -> Result<T, ApiError> {
        let is_silent = matches!(&answer, Err(error) if matches!(error.cause, Cause::Timeout));
        self.is_silent.store(is_silent, Ordering::Relaxed);
        answer
    }
}
