//! The connections that the sidecar publishes on: one for each vhost, opened when first needed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use amq_protocol::protocol::AMQPClass;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Channel, Endpoint, Fault, Link, Probe, backoff, methods};
use crate::amqp::{Close, Properties, Property};
use crate::telemetry::Metrics;

/// Users of one connection at a time. Each takes up to two channels.
const SEATS_MAX: u16 = 256;
/// Probes with more than this go one at a time.
const LARGE_BODY_BYTES: usize = 64 << 10;

pub struct Outlets {
    endpoint: Arc<Endpoint>,
    metrics: Arc<Metrics>,
    by_vhost: Mutex<HashMap<Arc<str>, Arc<Outlet>>>,
}

pub struct Outlet {
    vhost: Arc<str>,
    endpoint: Arc<Endpoint>,
    metrics: Arc<Metrics>,
    attempts: tokio::sync::Mutex<Attempts>,
}

struct Attempts {
    last: Option<Result<Arc<Publisher>, Fault>>,
    next_at: Instant,
    pauses: Box<dyn Iterator<Item = std::time::Duration> + Send>,
}

/// One life of an outlet's connection.
pub struct Publisher {
    pub link: Link,
    seats: Arc<Semaphore>,
    confirming: Mutex<Vec<Channel>>,
    probing: Mutex<Vec<Channel>>,
    only_user: tokio::sync::OnceCell<Option<String>>,
    largest_body: AtomicUsize,
    sizing: tokio::sync::Mutex<()>,
}

impl Outlets {
    pub fn new(endpoint: Arc<Endpoint>, metrics: Arc<Metrics>) -> Self {
        Self {
            endpoint,
            metrics,
            by_vhost: Mutex::default(),
        }
    }

    pub fn of(&self, vhost: &Arc<str>) -> Arc<Outlet> {
        let outlet = || Outlet {
            vhost: vhost.clone(),
            endpoint: self.endpoint.clone(),
            metrics: self.metrics.clone(),
            attempts: tokio::sync::Mutex::new(Attempts {
                last: None,
                next_at: Instant::now(),
                pauses: Box::new(backoff()),
            }),
        };
        let mut outlets = self.by_vhost.lock();
        let entry = outlets.entry(vhost.clone());
        entry.or_insert_with(|| outlet().into()).clone()
    }

    pub async fn close(&self) {
        let outlets = std::mem::take(&mut *self.by_vhost.lock());
        let close = async |outlet: Arc<Outlet>| {
            if let Some(Ok(publisher)) = outlet.attempts.lock().await.last.take() {
                publisher.link.close().await;
            }
        };
        futures_util::future::join_all(outlets.into_values().map(close)).await;
    }
}

impl Outlet {
    /// The connection, or why there is none. A failure stands until it is time to try again.
    pub async fn publisher(&self) -> Result<Arc<Publisher>, Fault> {
        let mut attempts = self.attempts.lock().await;
        match attempts.last.clone() {
            Some(Ok(publisher)) if publisher.link.fault().is_none() => return Ok(publisher),
            Some(Err(fault)) if Instant::now() < attempts.next_at => return Err(fault),
            _ => {}
        }
        let vhost = &*self.vhost;
        let connected = self.metrics.broker_connected.with_label_values(&[vhost]);
        // Boxed, or each of thousands of waiting lanes would hold the room for a handshake.
        let opened = Box::pin(Link::open(&self.endpoint, vhost, "release")).await;
        connected.set(opened.is_ok().into());
        match &opened {
            Ok(link) => {
                attempts.pauses = Box::new(backoff());
                tracing::info!(
                    vhost,
                    broker = link.terms.broker_version,
                    "ready to release"
                );
                tokio::spawn(report(
                    link.clone(),
                    self.vhost.clone(),
                    self.metrics.clone(),
                ));
            }
            Err(fault) => {
                attempts.next_at = Instant::now() + attempts.pauses.next().unwrap_or_default();
                tracing::warn!(vhost, "cannot release: {fault}");
            }
        }
        let opened = opened.map(|link| Publisher::new(link).into());
        attempts.last.insert(opened).clone()
    }

    /// Waits until a failed connection may be tried again.
    pub async fn await_retry(&self) {
        let next_at = self.attempts.lock().await.next_at;
        tokio::time::sleep_until(next_at.into()).await;
    }
}

impl Publisher {
    fn new(link: Link) -> Self {
        // Closed channels keep their numbers until the broker answers.
        let seats = (link.terms.channel_max / 4).clamp(1, SEATS_MAX);
        Self {
            link,
            seats: Semaphore::new(seats.into()).into(),
            confirming: Mutex::default(),
            probing: Mutex::default(),
            only_user: tokio::sync::OnceCell::new(),
            largest_body: AtomicUsize::new(0),
            sizing: Default::default(),
        }
    }

    /// The right to use this connection's channels, which are limited.
    pub async fn seat(&self) -> Option<OwnedSemaphorePermit> {
        self.seats.clone().acquire_owned().await.ok()
    }

    /// A channel with confirms on. Hand it back once nothing on it is unconfirmed.
    pub async fn confirming_channel(&self) -> Result<Channel, Fault> {
        self.take(&self.confirming, methods::select_confirms())
            .await
    }

    pub fn hand_back(&self, channel: Channel) {
        self.confirming.lock().push(channel);
    }

    /// Whether the broker would take all of these, with bodies of up to `body_bytes`.
    pub async fn probe(
        &self,
        probes: &[&Probe],
        body_bytes: usize,
    ) -> Result<Result<(), Close>, Fault> {
        // Each would otherwise hold a body of its own in memory, to learn the same thing.
        let _turn = match body_bytes > LARGE_BODY_BYTES && !self.takes_body(body_bytes) {
            true => Some(self.sizing.lock().await),
            false => None,
        };
        let mut channel = self
            .take(&self.probing, methods::select_transactions())
            .await?;
        let mut body = vec![
            0;
            if self.takes_body(body_bytes) {
                0
            } else {
                body_bytes
            }
        ];
        for probe in probes {
            channel.publish(
                probe.dry_run(),
                &probe.properties,
                &std::mem::take(&mut body),
            );
        }
        match channel.call(methods::roll_back()).await {
            Ok(_) => {
                self.largest_body.fetch_max(body_bytes, Ordering::Relaxed);
                self.probing.lock().push(channel);
                Ok(Ok(()))
            }
            Err(Fault::Channel(close)) => Ok(Err(close)),
            Err(fault) => Err(fault),
        }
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
            let probe = Probe::new(crate::names::DEAD.as_bytes(), b"", &properties);
            Ok::<_, Fault>(self.probe(&[&probe], 0).await?.is_ok())
        };
        let ask = async || {
            // Its own exchange is one that the sidecar is sure to be allowed to write to.
            let mut channel = self.link.channel().await?;
            super::topology::declare(&mut channel, crate::names::DEAD).await?;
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

    async fn take(&self, idle: &Mutex<Vec<Channel>>, select: AMQPClass) -> Result<Channel, Fault> {
        if let Some(channel) = idle.lock().pop() {
            return Ok(channel);
        }
        let mut channel = self.link.channel().await?;
        channel.call(select).await?;
        Ok(channel)
    }
}

/// Logs and counts what happens to a connection, until it ends.
async fn report(link: Link, vhost: Arc<str>, metrics: Arc<Metrics>) {
    let vhost = &*vhost;
    let blocked = metrics.broker_blocked.with_label_values(&[vhost]);
    let connected = metrics.broker_connected.with_label_values(&[vhost]);
    let follow = async {
        loop {
            blocked.set(0);
            link.await_blocked(true).await?;
            blocked.set(1);
            tracing::warn!(vhost, "a broker alarm holds releases back");
            link.await_blocked(false).await?;
            tracing::info!(vhost, "the broker's alarm is over");
        }
    };
    let Err::<(), Fault>(fault) = follow.await else {
        return;
    };
    blocked.set(0);
    connected.set(0);
    tracing::info!(vhost, "the connection for releases ended: {fault}");
}
