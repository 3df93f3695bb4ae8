//! The connection on which the sidecar finds out whether the broker would take a publish.
//!
//! No message is released here, so if a check makes the broker end the connection, none is repeated.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Channel, Endpoint, Fault, Link, Probe, methods, topology};
use crate::amqp::{Close, Properties, Property};
use crate::names;

/// How many probes, and how many declarations, are under way at a time. Each takes a channel.
const PROBES_MAX: usize = 4;
const DECLARATIONS_MAX: usize = 2;
/// Probes with more than this go one at a time.
const LARGE_BODY_BYTES: usize = 64 << 10;

/// The broker's answer: what was asked for, or why it refuses.
type Answer<T> = Result<Result<T, Close>, Fault>;

/// One life of the connection.
pub struct Checker {
    pub link: Link,
    endpoint: Arc<Endpoint>,
    probes: Semaphore,
    declarations: Semaphore,
    /// Idle channels with transactions on.
    probing: Mutex<Vec<Channel>>,
    only_user: tokio::sync::OnceCell<Option<String>>,
    largest_body: AtomicUsize,
    sizing: tokio::sync::Mutex<()>,
    /// One check at a time is repeated on a connection of its own.
    repeating: tokio::sync::Mutex<()>,
}

impl Checker {
    pub(super) fn new(link: Link, endpoint: Arc<Endpoint>) -> Self {
        // Closed channels keep their numbers until the broker answers.
        let share = |most| Semaphore::new((usize::from(link.terms.channel_max) / 4).clamp(1, most));
        Self {
            probes: share(PROBES_MAX),
            declarations: share(DECLARATIONS_MAX),
            link,
            endpoint,
            probing: Mutex::default(),
            only_user: tokio::sync::OnceCell::new(),
            largest_body: AtomicUsize::new(0),
            sizing: Default::default(),
            repeating: Default::default(),
        }
    }

    /// Whether the broker would take all of these, with bodies of up to `body_bytes`.
    pub async fn probe(&self, probes: &[&Probe], body_bytes: usize) -> Answer<()> {
        // Each would otherwise hold a body of its own in memory, to learn the same thing.
        let _turn = match body_bytes > LARGE_BODY_BYTES && !self.takes_body(body_bytes) {
            true => Some(self.sizing.lock().await),
            false => None,
        };
        let _permit = self.probes.acquire().await;
        let unproven = Some(body_bytes).filter(|&it| !self.takes_body(it));
        let idle = self.probing.lock().pop();
        let first = dry_run(self.link.clone(), idle, probes, unproven).await;
        let first = first.map(|channel| self.probing.lock().push(channel));
        let again = |link| async move { dry_run(link, None, probes, unproven).await.map(drop) };
        let answer = self.answer(first, again).await?;
        if answer.is_ok() {
            self.largest_body.fetch_max(body_bytes, Ordering::Relaxed);
        }
        Ok(answer)
    }

    /// Runs `steps`, which declare what a publish needs, and do no harm if they are run twice.
    pub async fn declare<T, F>(&self, steps: impl Fn(Link) -> F) -> Answer<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let _permit = self.declarations.acquire().await;
        let first = steps(self.link.clone()).await;
        self.answer(first, steps).await
    }

    pub async fn declare_dead_letters(&self) -> Answer<()> {
        let steps = |link: Link| async move {
            let declared = topology::declare(&mut link.channel().await?, names::DEAD).await;
            declared.map(drop)
        };
        self.declare(steps).await
    }

    /// Whether a probe has shown that the broker takes a body of this size.
    pub fn takes_body(&self, bytes: usize) -> bool {
        bytes <= self.largest_body.load(Ordering::Relaxed)
    }

    /// The only `user_id` that the broker takes from the sidecar, unless it takes any.
    pub async fn only_user(&self) -> Result<Option<&str>, Fault> {
        let takes = async |user: &str| {
            let mut properties = Properties::default();
            properties.set(Property::UserId, user.as_bytes());
            let probe = Probe::new(names::DEAD.as_bytes(), b"", &properties);
            Ok::<_, Fault>(self.probe(&[&probe], 0).await?.is_ok())
        };
        let ask = async || {
            // Its own exchange is one that the sidecar is sure to be allowed to write to.
            (self.declare_dead_letters().await?).map_err(Fault::Channel)?;
            if takes("x-delayed.probe").await? {
                return Ok(None);
            }
            // With a certificate or a token for a login, the broker's name for it is not the URL's.
            let user = &self.link.terms.user;
            Ok(Some(if takes(user).await? { user } else { "" }.into()))
        };
        match self.only_user.get_or_try_init(ask).await {
            Ok(user) => Ok(user.as_deref()),
            Err(Fault::Channel(_)) => Ok(Some("")),
            Err(fault) => Err(fault),
        }
    }

    /// If the broker has ended the connection, any check on it may be the cause. So each is run
    /// `again` on a connection of its own, and only one that ends that too counts as refused.
    async fn answer<T, F>(
        &self,
        first: Result<T, Fault>,
        again: impl FnOnce(Link) -> F,
    ) -> Answer<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let outcome = match first {
            Err(fault @ Fault::Connection(_)) if fault.refusal().is_some() => {
                let _turn = self.repeating.lock().await;
                let link = Link::open(&self.endpoint, &self.link.terms.vhost, "checks");
                match Box::pin(link).await {
                    Ok(link) => Box::pin(again(link)).await,
                    // At a limit on connections, a needless retry is better than no end to this.
                    Err(Fault::Connection(_)) => Err(fault),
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
async fn dry_run(
    link: Link,
    idle: Option<Channel>,
    probes: &[&Probe],
    body_bytes: Option<usize>,
) -> Result<Channel, Fault> {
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
        channel.publish(probe.dry_run(), &probe.properties, &body);
    }
    channel.call(methods::roll_back()).await?;
    Ok(channel)
}
