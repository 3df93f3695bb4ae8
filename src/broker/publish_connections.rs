//! This file keeps the connections that the sidecar needs to publish in each vhost: a pool of
//! channels for messages, and a preflight connection for the checks ahead of them. Both are opened
//! when they are first needed.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::connection_monitor::{ConnectionGauges, ConnectionMonitor};
use super::reconnect::{LazyConnection, RetryPause};
use super::{BrokerError, ChannelPool, Connection, Endpoint, PreflightConnection, backoff};

pub struct PublishConnections {
    endpoint: Arc<Endpoint>,
    gauges: ConnectionGauges,
    by_vhost: Mutex<HashMap<Arc<str>, Arc<VhostConnections>>>,
}

pub struct VhostConnections {
    pub pool: Arc<ChannelPool>,
    endpoint: Arc<Endpoint>,
    monitor: Arc<ConnectionMonitor>,
    preflight: LazyConnection<Arc<PreflightConnection>>,
    /// The lock is held during an attempt to open the preflight connection.
    retry: tokio::sync::Mutex<Retry>,
}

struct Retry {
    pause: RetryPause,
    backoff: Box<dyn Iterator<Item = Duration> + Send>,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            pause: RetryPause::default(),
            backoff: Box::new(backoff()),
        }
    }
}

impl PublishConnections {
    pub fn new(endpoint: Arc<Endpoint>, gauges: ConnectionGauges) -> Self {
        Self {
            endpoint,
            gauges,
            by_vhost: Mutex::default(),
        }
    }

    pub fn for_vhost(&self, vhost: &Arc<str>) -> Arc<VhostConnections> {
        let new = || {
            let monitor = Arc::new(ConnectionMonitor::new(vhost.clone(), self.gauges.clone()));
            Arc::new(VhostConnections {
                pool: ChannelPool::new(self.endpoint.clone(), monitor.clone()),
                endpoint: self.endpoint.clone(),
                monitor,
                preflight: LazyConnection::default(),
                retry: Default::default(),
            })
        };
        let mut by_vhost = self.by_vhost.lock();
        by_vhost.entry(vhost.clone()).or_insert_with(new).clone()
    }

    /// Forgets a vhost that has refused a connection, so that a misspelt name leaves nothing behind.
    pub fn forget_if_unused(&self, vhost: &str) {
        let mut by_vhost = self.by_vhost.lock();
        let is_unused = |it: &Arc<VhostConnections>| Arc::strong_count(it) == 1;
        if by_vhost.get(vhost).is_some_and(is_unused) {
            by_vhost.remove(vhost);
        }
    }

    pub async fn close(&self) {
        let by_vhost = std::mem::take(&mut *self.by_vhost.lock());
        let close = |connections: Arc<VhostConnections>| async move {
            connections.pool.close().await;
            connections.preflight.close().await;
        };
        join_all(by_vhost.into_values().map(close)).await;
    }
}

impl VhostConnections {
    /// Opens the preflight connection and a connection of the pool, and returns both. The caller
    /// calls this again when either has ended.
    pub async fn connect(&self) -> Result<[Connection; 2], BrokerError> {
        let both = async {
            let preflight = self.preflight_connection().await?.connection.clone();
            Ok([preflight, self.pool.shared_connection().await?])
        };
        let both = both.await;
        self.monitor.set_connected(both.is_ok());
        both
    }

    /// Returns the preflight connection, and opens it if need be. After a failure, this returns the
    /// same error until the pause before the next attempt is over.
    pub async fn preflight_connection(&self) -> Result<Arc<PreflightConnection>, BrokerError> {
        Ok(self.preflight.get_or_open(self.open_preflight()).await?.1)
    }

    /// Waits until a failed connection may be tried again.
    pub async fn await_retry(&self) {
        let pause = self.retry.lock().await.pause.remaining();
        tokio::time::sleep(pause.max(Duration::from_millis(50))).await;
    }

    async fn open_preflight(&self) -> Result<(Connection, Arc<PreflightConnection>), BrokerError> {
        let mut retry = self.retry.lock().await;
        retry.pause.check()?;
        let vhost = &*self.monitor.vhost;
        // Without the box, each waiting lane would hold the memory for a handshake.
        let opened = Box::pin(Connection::open(&self.endpoint, vhost, "checks")).await;
        let connection = opened.inspect_err(|error| {
            retry.pause = RetryPause::after(error, retry.backoff.next().unwrap_or_default());
            tracing::warn!(vhost, "cannot release: {error}");
        })?;
        *retry = Retry::default();
        let broker = &connection.negotiated.broker_version;
        tracing::info!(vhost, broker, "ready to release");
        let (monitor, watched) = (self.monitor.clone(), connection.clone());
        tokio::spawn(async move { monitor.watch_alarms(&watched).await });
        let preflight = PreflightConnection::new(connection.clone(), self.endpoint.clone());
        Ok((connection, preflight.into()))
    }
}
