//! This file keeps one control connection for each vhost, on which the sidecar inspects users'
//! exchanges and changes the bindings that lead to them.
//!
//! A control connection is opened when it is first needed. Nothing is published on it, so no broker
//! alarm blocks it. Clients choose the names that are sent on it, and if the broker ends the
//! connection over a name, no release is repeated.

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::reconnect::LazyConnection;
use super::{BrokerError, Connection, Endpoint};

/// At most this many tasks use one control connection at a time.
const PERMITS_MAX: usize = 8;

/// The semaphore counts the users of the connection.
type ControlConnection = LazyConnection<Arc<Semaphore>>;

pub struct ControlConnections {
    endpoint: Arc<Endpoint>,
    by_vhost: Mutex<HashMap<Arc<str>, Arc<ControlConnection>>>,
}

/// The holder of a `ControlPermit` may use one or two channels of the connection.
pub struct ControlPermit {
    pub connection: Connection,
    _permit: Option<OwnedSemaphorePermit>,
}

impl ControlConnections {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        Self {
            endpoint,
            by_vhost: Mutex::default(),
        }
    }

    pub async fn acquire(&self, vhost: &Arc<str>) -> Result<ControlPermit, BrokerError> {
        let open = async {
            let connection = Connection::open(&self.endpoint, vhost, "control").await?;
            let permits = Semaphore::new(connection.negotiated.concurrent_users(PERMITS_MAX));
            Ok((connection, permits.into()))
        };
        let lazy = Arc::clone(self.by_vhost.lock().entry(vhost.clone()).or_default());
        let (connection, permits) = lazy.get_or_open(open).await?;
        Ok(ControlPermit {
            connection,
            _permit: permits.acquire_owned().await.ok(),
        })
    }

    pub async fn close(&self) {
        let by_vhost = std::mem::take(&mut *self.by_vhost.lock());
        join_all(by_vhost.values().map(|it| it.close())).await;
    }
}
