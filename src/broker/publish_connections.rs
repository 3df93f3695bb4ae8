//! What the sidecar needs to publish in each vhost: a pool of channels for messages, and a
//! connection of its own for the checks ahead of them. Both are opened when first needed.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::connection_monitor::ConnectionMonitor;
use super::{BrokerError, ChannelPool, Connection, Endpoint, PreflightConnection, backoff};
use crate::telemetry::Metrics;

pub struct PublishConnections {
    endpoint: Arc<Endpoint>,
    metrics: Arc<Metrics>,
    by_vhost: Mutex<HashMap<Arc<str>, Arc<VhostConnections>>>,
}

pub struct VhostConnections {
    pub pool: Arc<ChannelPool>,
    endpoint: Arc<Endpoint>,
    monitor: Arc<ConnectionMonitor>,
    attempts: tokio::sync::Mutex<Attempts>,
}

struct Attempts {
    last: Option<Result<Arc<PreflightConnection>, BrokerError>>,
    next_at: Instant,
    pauses: Box<dyn Iterator<Item = std::time::Duration> + Send>,
}

impl PublishConnections {
    pub fn new(endpoint: Arc<Endpoint>, metrics: Arc<Metrics>) -> Self {
        Self {
            endpoint,
            metrics,
            by_vhost: Mutex::default(),
        }
    }

    pub fn for_vhost(&self, vhost: &Arc<str>) -> Arc<VhostConnections> {
        let outlet = || {
            let monitor = Arc::new(ConnectionMonitor::new(vhost.clone(), self.metrics.clone()));
            VhostConnections {
                pool: ChannelPool::new(self.endpoint.clone(), monitor.clone()),
                endpoint: self.endpoint.clone(),
                monitor,
                attempts: tokio::sync::Mutex::new(Attempts {
                    last: None,
                    next_at: Instant::now(),
                    pauses: Box::new(backoff()),
                }),
            }
        };
        let mut outlets = self.by_vhost.lock();
        let entry = outlets.entry(vhost.clone());
        entry.or_insert_with(|| outlet().into()).clone()
    }

    pub async fn close(&self) {
        let outlets = std::mem::take(&mut *self.by_vhost.lock());
        let close = |outlet: Arc<VhostConnections>| async move {
            outlet.pool.close().await;
            if let Some(Ok(checker)) = outlet.attempts.lock().await.last.take() {
                checker.connection.close().await;
            }
        };
        futures_util::future::join_all(outlets.into_values().map(close)).await;
    }
}

impl VhostConnections {
    /// Opens what a release needs, and gives the connections whose end calls for that again.
    pub async fn connect(&self) -> Result<[Connection; 2], BrokerError> {
        let links = async {
            Ok([
                self.preflight_connection().await?.connection.clone(),
                self.pool.shared_connection().await?,
            ])
        };
        let links = links.await;
        self.monitor.set_connected(links.is_ok());
        links
    }

    /// The connection for checks, or why there is none. A failure stands until it is time to try
    /// again.
    pub async fn preflight_connection(&self) -> Result<Arc<PreflightConnection>, BrokerError> {
        let mut attempts = self.attempts.lock().await;
        match attempts.last.clone() {
            Some(Ok(checker)) if checker.connection.close_reason().is_none() => return Ok(checker),
            Some(Err(fault)) if Instant::now() < attempts.next_at => return Err(fault),
            _ => {}
        }
        let vhost = &*self.monitor.vhost;
        // The future is boxed, or each waiting lane would hold the memory for a handshake.
        let opened = Box::pin(Connection::open(&self.endpoint, vhost, "checks")).await;
        match &opened {
            Ok(link) => {
                attempts.pauses = Box::new(backoff());
                let broker = &link.negotiated.broker_version;
                tracing::info!(vhost, broker, "ready to release");
                let (monitor, link) = (self.monitor.clone(), link.clone());
                tokio::spawn(async move { monitor.watch_alarms(&link).await });
            }
            Err(fault) => {
                attempts.next_at = Instant::now() + attempts.pauses.next().unwrap_or_default();
                tracing::warn!(vhost, "cannot release: {fault}");
            }
        }
        let opened =
            opened.map(|link| PreflightConnection::new(link, self.endpoint.clone()).into());
        attempts.last.insert(opened).clone()
    }

    /// Waits until a failed connection may be tried again.
    pub async fn await_retry(&self) {
        let next_at = self.attempts.lock().await.next_at;
        let soonest = Instant::now() + std::time::Duration::from_millis(50);
        tokio::time::sleep_until(next_at.max(soonest).into()).await;
    }
}
