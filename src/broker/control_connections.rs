//! The connections on which the sidecar asks about users' exchanges, and changes what leads to them.
//!
//! Each vhost gets one when it is first needed. Nothing is published there, so no alarm holds it up.
//! Clients choose the names, and if the broker ends the connection over one, no release is repeated.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{BrokerError, Connection, Endpoint};

/// Users of one connection at a time.
const PERMITS_MAX: u16 = 8;

type ConnectionSlot = tokio::sync::Mutex<Option<(Connection, Arc<Semaphore>)>>;

pub struct ControlConnections {
    endpoint: Arc<Endpoint>,
    by_vhost: Mutex<HashMap<Arc<str>, Arc<ConnectionSlot>>>,
}

/// The right to use a channel or two of a connection.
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
        let connection = self
            .by_vhost
            .lock()
            .entry(vhost.clone())
            .or_default()
            .clone();
        let mut connection = connection.lock().await;
        let (link, turns) = match connection.clone() {
            Some(open) if open.0.close_reason().is_none() => open,
            _ => {
                let link = Connection::open(&self.endpoint, vhost, "control").await?;
                // Closed channels keep their numbers until the broker answers.
                let turns = Semaphore::new(
                    (link.negotiated.channel_max / 4)
                        .clamp(1, PERMITS_MAX)
                        .into(),
                );
                connection.insert((link, turns.into())).clone()
            }
        };
        drop(connection);
        let _permit = turns.acquire_owned().await.ok();
        Ok(ControlPermit {
            connection: link,
            _permit,
        })
    }

    pub async fn close(&self) {
        let connections = std::mem::take(&mut *self.by_vhost.lock());
        let close = async |connection: Arc<ConnectionSlot>| {
            if let Some((link, _)) = connection.lock().await.take() {
                link.close().await;
            }
        };
        futures_util::future::join_all(connections.into_values().map(close)).await;
    }
}
