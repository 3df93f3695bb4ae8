//! This file holds the state that one process's callers and its writer task share.
//!
//! That state outlives the connections to the database, which are opened again after an error.

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use parking_lot::Mutex;
use prometheus::Histogram;
use tokio::sync::{Semaphore, watch};

use super::connection::Connection;
use super::{Address, PgError};
use crate::clock::Reading;
use crate::message::Target;
use crate::store::{Config, Health, WakeQueue};

const MAX_READ_CONNECTIONS: usize = 3;
/// Connections that only read have this name in `pg_stat_activity`.
pub const READER_NAME: &str = "xdelay reader";

pub struct Instance {
    pub address: Address,
    /// This random number tells the process's writing connections from those of other processes.
    process_id: u64,
    pub max_bytes: Option<u64>,
    pub commit_seconds: Histogram,
    pub on_clock_reading: fn(Reading),
    pub wake_queue: WakeQueue,
    pub config: Config,
    pub health: watch::Sender<Health>,
    pub can_release: AtomicBool,
    /// This instance may claim from these targets even if they are assigned to another.
    pub pinned_targets: Mutex<foldhash::HashSet<Target>>,
    pub idle_readers: Mutex<Vec<Connection>>,
    pub reader_permits: Semaphore,
}

impl Instance {
    pub fn new(
        address: Address,
        max_bytes: Option<u64>,
        commit_seconds: Histogram,
        on_clock_reading: fn(Reading),
    ) -> Result<Self, PgError> {
        Ok(Self {
            address,
            process_id: random()?,
            max_bytes,
            commit_seconds,
            on_clock_reading,
            wake_queue: WakeQueue::default(),
            config: Config::default(),
            health: watch::Sender::new(Health::Ready),
            can_release: AtomicBool::new(false),
            pinned_targets: Mutex::default(),
            idle_readers: Mutex::default(),
            reader_permits: Semaphore::new(MAX_READ_CONNECTIONS),
        })
    }

    /// Returns the name of the writing connection in `pg_stat_activity`.
    pub fn writer_name(&self) -> String {
        format!("xdelay writer {:016x}", self.process_id)
    }

    pub async fn reader(&self) -> Result<Connection, PgError> {
        let idle = std::iter::from_fn(|| self.idle_readers.lock().pop())
            .find(|connection| !connection.client.is_closed());
        match idle {
            Some(connection) => Ok(connection),
            None => Connection::open(&self.address, READER_NAME).await,
        }
    }

    pub fn set_unavailable(&self, error: &PgError) {
        self.config.set_current_until(Instant::now());
        self.config.set_propagated_version(u64::MAX);
        self.set_health(Health::Unavailable(format!("PostgreSQL is away: {error}")));
        // The idle connections may lead to a server that is no longer the primary.
        self.idle_readers.lock().clear();
    }

    pub fn set_health(&self, new: Health) {
        self.health.send_if_modified(|health| {
            match (&*health, &new) {
                _ if *health == new => return false,
                (_, Health::Unavailable(cause)) => tracing::warn!("{cause}"),
                (_, Health::Full) => tracing::warn!(
                    "the store is full and takes no new messages: raise --max-store-bytes"
                ),
                (Health::Full, Health::Ready) => tracing::info!("the store has room again"),
                (_, Health::Ready) => tracing::info!("PostgreSQL answers"),
                (_, Health::Failed(_)) => {}
            }
            *health = new;
            true
        });
    }
}

pub fn random() -> Result<u64, PgError> {
    getrandom::u64().map_err(|error| PgError::Fatal(error.to_string()))
}
