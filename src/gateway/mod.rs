//! An AMQP port that stands in for a broker with the delayed-message plugin.
//!
//! Each client gets a task, and a connection to the broker with its own credentials. A delayed
//! exchange is an ordinary one there, plus a mark in the store and another on the broker. A publish
//! to it with a delay goes to the store, and everything else passes as bytes.

mod buffered_socket;
mod connection_setup;
mod control;
mod driver;
pub mod mark_cache;
pub mod mark_protocol;
mod memory_budget;
mod metered_stream;
mod methods;
pub mod session;
mod spill;
mod tls;
mod upstream;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use globset::GlobSet;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use crate::context::Context;
use crate::eviction::EvictingBudget;
pub use tls::{Tls, TlsPaths};

/// The exchange type that clients declare.
const PLUGIN_TYPE: &str = "x-delayed-message";
/// How long an exchange that was the plugin's is taken to be so. A migration changes it under us.
const PLUGIN_CACHE_TTL: Duration = Duration::from_millis(500);
/// Clients past the limit that are being told so. Any more are hung up on.
const REJECTING_MAX: usize = 128;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The memory for all clients that have not logged in. Ordinary logins are within one step of
/// each other, so they are evicted only after every client that has sent more.
const PRE_LOGIN_BYTES: usize = 48 << 20;
const PRE_LOGIN_STEP_BYTES: usize = 32 << 10;
/// The memory for what clients had sent when they hung up, while the store does not take it.
const ABANDONED_BYTES: usize = 32 << 20;
/// The memory for reading ahead of clients while the temporary file takes nothing.
const READ_AHEAD_FALLBACK_BYTES: usize = 32 << 20;

pub struct Options {
    /// Exchanges that are delayed ones without being declared so.
    pub delayed_exchanges: Arc<GlobSet>,
    /// The exchanges that have a front in every vhost that a flag names.
    pub fronts: Vec<String>,
    /// Users that the broker lets in from its own host only.
    pub local_users: Vec<String>,
    /// The first choice for the temporary file.
    pub data_dir: PathBuf,
    pub tls: Option<Tls>,
    pub max_connections: usize,
    pub handshake_timeout: Duration,
    pub max_message_bytes: usize,
    pub max_transaction_bytes: usize,
}

/// What all connections share.
struct Gateway {
    context: Arc<Context>,
    options: Options,
    caches: control::ControlCaches,
    connection_permits: Arc<Semaphore>,
    memory_pools: memory_budget::MemoryPools,
    bodies: session::BodyBuffers,
    spill_file: spill::SpillFile,
    read_ahead_fallback: Arc<Semaphore>,
    pre_login_budget: Arc<EvictingBudget>,
    abandoned_budget: Arc<EvictingBudget>,
    rotation: upstream::NodeRotation,
}

/// Serves clients until the sidecar stops, then stores what they have sent and closes.
pub async fn run(context: Arc<Context>, listener: TcpListener, options: Options) {
    let spill_file = spill::SpillFile::create(&[&options.data_dir, &std::env::temp_dir()]);
    let standing_room = Arc::new(Semaphore::new(REJECTING_MAX));
    let stop = context.stop.clone();
    let gateway = Arc::new(Gateway {
        rotation: upstream::NodeRotation::new(context.endpoint.nodes().len()),
        connection_permits: Semaphore::new(options.max_connections).into(),
        context,
        options,
        caches: control::ControlCaches::default(),
        memory_pools: memory_budget::MemoryPools::default(),
        bodies: session::BodyBuffers::new(spill_file.clone()),
        spill_file,
        read_ahead_fallback: Semaphore::new(READ_AHEAD_FALLBACK_BYTES).into(),
        pre_login_budget: EvictingBudget::largest_first(PRE_LOGIN_BYTES, PRE_LOGIN_STEP_BYTES),
        abandoned_budget: EvictingBudget::oldest_first(ABANDONED_BYTES),
    });
    let clients = TaskTracker::new();
    let sweep = control::mark_sweep::run(gateway.clone());
    clients.spawn(stop.clone().run_until_cancelled_owned(sweep));
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let (socket, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("the gateway cannot take a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let seat = gateway.connection_permits.clone().try_acquire_owned();
        let standing = |_| standing_room.clone().try_acquire_owned();
        if let Ok(permit) = seat.or_else(standing) {
            clients.spawn(connection_setup::serve(
                gateway.clone(),
                socket,
                peer,
                permit,
            ));
        }
    }
    drop(listener);
    clients.close();
    clients.wait().await;
}
