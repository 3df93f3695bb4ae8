//! This file has the connection on which the sidecar finds out whether the broker would accept a
//! publish.
//!
//! No message is released on it, so no release is repeated if a check makes the broker end the
//! connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{BrokerError, Channel, Connection, DryRun, Endpoint, topology};
use crate::amqp::{Close, Properties, Property, methods};
use crate::names;

/// At most this many dry runs, and this many declarations, are under way at a time. Each takes a
/// channel.
const DRY_RUNS_MAX: usize = 4;
const DECLARATIONS_MAX: usize = 2;
/// Dry runs with an untested body size above this limit run one at a time.
const LARGE_BODY_BYTES: usize = 64 << 10;

/// The inner result is the broker's acceptance or refusal. The outer error means that the broker
/// could not be asked.
type Verdict<T> = Result<Result<T, Close>, BrokerError>;

/// A `PreflightConnection` remembers what it has learned about the broker only until its connection
/// ends.
pub struct PreflightConnection {
    pub connection: Connection,
    endpoint: Arc<Endpoint>,
    dry_run_permits: Semaphore,
    declaration_permits: Semaphore,
    /// These channels are in transaction mode, and ready for the next dry run.
    idle_channels: Mutex<Vec<Channel>>,
    required_user_id: tokio::sync::OnceCell<Option<String>>,
    largest_body: AtomicUsize,
    large_body_lock: tokio::sync::Mutex<()>,
    /// This lock lets only one check at a time be repeated on a connection of its own.
    repeat_lock: tokio::sync::Mutex<()>,
}

impl PreflightConnection {
    pub(super) fn new(connection: Connection, endpoint: Arc<Endpoint>) -> Self {
        let share = |most| Semaphore::new(connection.negotiated.concurrent_users(most));
        Self {
            dry_run_permits: share(DRY_RUNS_MAX),
            declaration_permits: share(DECLARATIONS_MAX),
            connection,
            endpoint,
            idle_channels: Mutex::default(),
            required_user_id: tokio::sync::OnceCell::new(),
            largest_body: AtomicUsize::new(0),
            large_body_lock: Default::default(),
            repeat_lock: Default::default(),
        }
    }

    /// Asks whether the broker would accept all of these publishes, with bodies of up to
    /// `body_bytes`.
    pub async fn dry_run(&self, dry_runs: &[&DryRun], body_bytes: usize) -> Verdict<()> {
        // Without the lock, each large dry run would hold a body in memory only to learn the same
        // thing.
        let _guard = match body_bytes > LARGE_BODY_BYTES && !self.accepts_body_size(body_bytes) {
            true => Some(self.large_body_lock.lock().await),
            false => None,
        };
        let _permit = self.dry_run_permits.acquire().await;
        let unproven = Some(body_bytes).filter(|&it| !self.accepts_body_size(it));
        let idle = self.idle_channels.lock().pop();
        let first = publish_and_roll_back(self.connection.clone(), idle, dry_runs, unproven).await;
        let first = first.map(|channel| self.idle_channels.lock().push(channel));
        let again = |connection| async move {
            publish_and_roll_back(connection, None, dry_runs, unproven)
                .await
                .map(drop)
        };
        let verdict = self.isolate_refusal(first, again).await?;
        if verdict.is_ok() {
            self.largest_body.fetch_max(body_bytes, Ordering::Relaxed);
        }
        Ok(verdict)
    }

    /// Runs `steps`, which declare what a publish needs. The steps must be safe to run twice.
    pub async fn declare<T, F>(&self, steps: impl Fn(Connection) -> F) -> Verdict<T>
    where
        F: Future<Output = Result<T, BrokerError>>,
    {
        let _permit = self.declaration_permits.acquire().await;
        let first = steps(self.connection.clone()).await;
        self.isolate_refusal(first, steps).await
    }

    pub async fn declare_dead_letters(&self) -> Verdict<()> {
        let steps = |connection: Connection| async move {
            let declared =
                topology::declare_exchange_and_queue(&mut connection.channel().await?, names::DEAD)
                    .await;
            declared.map(drop)
        };
        self.declare(steps).await
    }

    /// Returns true if a dry run has shown that the broker accepts a body of this size.
    pub fn accepts_body_size(&self, bytes: usize) -> bool {
        bytes <= self.largest_body.load(Ordering::Relaxed)
    }

    /// Returns the only `user_id` that the broker accepts from the sidecar, or `None` if it accepts
    /// any. The name is empty if no accepted one could be found.
    pub async fn required_user_id(&self) -> Result<Option<&str>, BrokerError> {
        let accepts = async |user: &str| {
            let mut properties = Properties::default();
            properties.set(Property::UserId, user.as_bytes());
            let dry_run = DryRun::new(names::DEAD.as_bytes(), b"", &properties);
            Ok::<_, BrokerError>(self.dry_run(&[&dry_run], 0).await?.is_ok())
        };
        let ask = async || {
            // The dry runs go to the dead-letter exchange, because the sidecar is sure to be
            // allowed to write there.
            self.declare_dead_letters()
                .await?
                .map_err(BrokerError::ChannelClosed)?;
            if accepts("x-delayed.probe").await? {
                return Ok(None);
            }
            // After a login with a certificate or a token, the broker's name for the user is not
            // the one in the URL.
            let user = &self.connection.negotiated.user;
            Ok(Some(if accepts(user).await? { user } else { "" }.into()))
        };
        match self.required_user_id.get_or_try_init(ask).await {
            Ok(user) => Ok(user.as_deref()),
            Err(BrokerError::ChannelClosed(_)) => Ok(Some("")),
            Err(error) => Err(error),
        }
    }

    /// Turns the outcome of a check into a verdict. If the broker has ended the connection, any
    /// check on it may be the cause. So each such check is run `again` on a connection of its own,
    /// and counts as refused only if the broker refuses it there too.
    async fn isolate_refusal<T, F>(
        &self,
        first: Result<T, BrokerError>,
        again: impl FnOnce(Connection) -> F,
    ) -> Verdict<T>
    where
        F: Future<Output = Result<T, BrokerError>>,
    {
        let outcome = match first {
            Err(error @ BrokerError::ConnectionClosed(_)) if error.refusal().is_some() => {
                let _guard = self.repeat_lock.lock().await;
                let connection =
                    Connection::open(&self.endpoint, &self.connection.negotiated.vhost, "checks");
                match Box::pin(connection).await {
                    Ok(connection) => Box::pin(again(connection)).await,
                    // If the broker allows no further connection, the first refusal counts.
                    // Retrying a message needlessly is better than repeating its check for ever.
                    Err(BrokerError::ConnectionClosed(_)) => Err(error),
                    Err(lost) => Err(lost),
                }
            }
            outcome => outcome,
        };
        match outcome {
            Ok(value) => Ok(Ok(value)),
            Err(error) => error.refusal().cloned().map(Err).ok_or(error),
        }
    }
}

/// Publishes the dry runs in a transaction and rolls it back. Returns the channel for the next use.
/// Only the first publish carries the body.
async fn publish_and_roll_back(
    connection: Connection,
    idle: Option<Channel>,
    dry_runs: &[&DryRun],
    body_bytes: Option<usize>,
) -> Result<Channel, BrokerError> {
    let mut channel = match idle {
        Some(channel) => channel,
        None => {
            let mut channel = connection.channel().await?;
            channel.call(methods::select_transactions()).await?;
            channel
        }
    };
    let mut body = vec![0; body_bytes.unwrap_or(0)];
    for dry_run in dry_runs {
        let body = std::mem::take(&mut body);
        channel.publish(dry_run.dry_run_method(), &dry_run.properties, &body);
    }
    channel.call(methods::roll_back()).await?;
    Ok(channel)
}
