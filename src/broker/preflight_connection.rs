//! The connection on which the sidecar finds out whether the broker would take a publish.
//!
//! No message is released here, so if a check makes the broker end the connection, none is repeated.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{BrokerError, Channel, Connection, DryRun, Endpoint, topology};
use crate::amqp::methods;
use crate::amqp::{Close, Properties, Property};
use crate::names;

/// How many probes, and how many declarations, are under way at a time. Each takes a channel.
const DRY_RUNS_MAX: usize = 4;
const DECLARATIONS_MAX: usize = 2;
/// Probes with more than this go one at a time.
const LARGE_BODY_BYTES: usize = 64 << 10;

/// The broker's answer: what was asked for, or why it refuses.
type Verdict<T> = Result<Result<T, Close>, BrokerError>;

/// One life of the connection.
pub struct PreflightConnection {
    pub connection: Connection,
    endpoint: Arc<Endpoint>,
    dry_run_permits: Semaphore,
    declaration_permits: Semaphore,
    /// Idle channels with transactions on.
    idle_channels: Mutex<Vec<Channel>>,
    required_user_id: tokio::sync::OnceCell<Option<String>>,
    largest_body: AtomicUsize,
    large_body_lock: tokio::sync::Mutex<()>,
    /// One check at a time is repeated on a connection of its own.
    repeat_lock: tokio::sync::Mutex<()>,
}

impl PreflightConnection {
    pub(super) fn new(link: Connection, endpoint: Arc<Endpoint>) -> Self {
        let share = |most| Semaphore::new(link.negotiated.concurrent_users(most));
        Self {
            dry_run_permits: share(DRY_RUNS_MAX),
            declaration_permits: share(DECLARATIONS_MAX),
            connection: link,
            endpoint,
            idle_channels: Mutex::default(),
            required_user_id: tokio::sync::OnceCell::new(),
            largest_body: AtomicUsize::new(0),
            large_body_lock: Default::default(),
            repeat_lock: Default::default(),
        }
    }

    /// Whether the broker would take all of these, with bodies of up to `body_bytes`.
    pub async fn dry_run(&self, probes: &[&DryRun], body_bytes: usize) -> Verdict<()> {
        // Each would otherwise hold a body of its own in memory, to learn the same thing.
        let _turn = match body_bytes > LARGE_BODY_BYTES && !self.accepts_body_size(body_bytes) {
            true => Some(self.large_body_lock.lock().await),
            false => None,
        };
        let _permit = self.dry_run_permits.acquire().await;
        let unproven = Some(body_bytes).filter(|&it| !self.accepts_body_size(it));
        let idle = self.idle_channels.lock().pop();
        let first = publish_and_roll_back(self.connection.clone(), idle, probes, unproven).await;
        let first = first.map(|channel| self.idle_channels.lock().push(channel));
        let again = |link| async move {
            publish_and_roll_back(link, None, probes, unproven)
                .await
                .map(drop)
        };
        let answer = self.isolate_refusal(first, again).await?;
        if answer.is_ok() {
            self.largest_body.fetch_max(body_bytes, Ordering::Relaxed);
        }
        Ok(answer)
    }

    /// Runs `steps`, which declare what a publish needs, and do no harm if they are run twice.
    pub async fn declare<T, F>(&self, steps: impl Fn(Connection) -> F) -> Verdict<T>
    where
        F: Future<Output = Result<T, BrokerError>>,
    {
        let _permit = self.declaration_permits.acquire().await;
        let first = steps(self.connection.clone()).await;
        self.isolate_refusal(first, steps).await
    }

    pub async fn declare_dead_letters(&self) -> Verdict<()> {
        let steps = |link: Connection| async move {
            let declared =
                topology::declare_exchange_and_queue(&mut link.channel().await?, names::DEAD).await;
            declared.map(drop)
        };
        self.declare(steps).await
    }

    /// Whether a probe has shown that the broker takes a body of this size.
    pub fn accepts_body_size(&self, bytes: usize) -> bool {
        bytes <= self.largest_body.load(Ordering::Relaxed)
    }

    /// The only `user_id` that the broker takes from the sidecar, unless it takes any.
    pub async fn required_user_id(&self) -> Result<Option<&str>, BrokerError> {
        let takes = async |user: &str| {
            let mut properties = Properties::default();
            properties.set(Property::UserId, user.as_bytes());
            let probe = DryRun::new(names::DEAD.as_bytes(), b"", &properties);
            Ok::<_, BrokerError>(self.dry_run(&[&probe], 0).await?.is_ok())
        };
        let ask = async || {
            // Its own exchange is one that the sidecar is sure to be allowed to write to.
            self.declare_dead_letters()
                .await?
                .map_err(BrokerError::ChannelClosed)?;
            if takes("x-delayed.probe").await? {
                return Ok(None);
            }
            // With a certificate or a token for a login, the broker's name for it is not the URL's.
            let user = &self.connection.negotiated.user;
            Ok(Some(if takes(user).await? { user } else { "" }.into()))
        };
        match self.required_user_id.get_or_try_init(ask).await {
            Ok(user) => Ok(user.as_deref()),
            Err(BrokerError::ChannelClosed(_)) => Ok(Some("")),
            Err(fault) => Err(fault),
        }
    }

    /// If the broker has ended the connection, any check on it may be the cause. So each is run
    /// `again` on a connection of its own, and only one that ends that too counts as refused.
    async fn isolate_refusal<T, F>(
        &self,
        first: Result<T, BrokerError>,
        again: impl FnOnce(Connection) -> F,
    ) -> Verdict<T>
    where
        F: Future<Output = Result<T, BrokerError>>,
    {
        let outcome = match first {
            Err(fault @ BrokerError::ConnectionClosed(_)) if fault.refusal().is_some() => {
                let _turn = self.repeat_lock.lock().await;
                let link =
                    Connection::open(&self.endpoint, &self.connection.negotiated.vhost, "checks");
                match Box::pin(link).await {
                    Ok(link) => Box::pin(again(link)).await,
                    // At a limit on connections, a needless retry is better than no end to this.
                    Err(BrokerError::ConnectionClosed(_)) => Err(fault),
                    Err(lost) => Err(lost),
                }
            }
            outcome => outcome,
        };
        match outcome {
            Ok(value) => Ok(Ok(value)),
            Err(fault) => fault.refusal().cloned().map(Err).ok_or(fault),
        }
    }
}

/// Sends the probes in a transaction that it rolls back, and gives the channel for the next use.
async fn publish_and_roll_back(
    link: Connection,
    idle: Option<Channel>,
    probes: &[&DryRun],
    body_bytes: Option<usize>,
) -> Result<Channel, BrokerError> {
    let mut channel = match idle {
        Some(channel) => channel,
        None => {
            let mut channel = link.channel().await?;
            channel.call(methods::select_transactions()).await?;
            channel
        }
    };
    let mut body = vec![0; body_bytes.unwrap_or(0)];
    for probe in probes {
        let body = std::mem::take(&mut body);
        channel.publish(probe.dry_run_method(), &probe.properties, &body);
    }
    channel.call(methods::roll_back()).await?;
    Ok(channel)
}
