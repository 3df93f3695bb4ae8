//! An AMQP port that stands in for a broker with the delayed-message plugin.
//!
//! Each client gets a task, and a connection to the broker with its own credentials. A delayed
//! exchange is an ordinary one there, plus a mark in the store and another on the broker. A publish
//! to it with a delay goes to the store, and everything else passes as bytes.

mod door;
mod errand;
pub mod marking;
pub mod marks;
mod metered;
mod methods;
mod nodes;
mod pipe;
mod relay;
mod room;
pub mod session;
mod socket;
mod spill;
mod tls;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use globset::GlobSet;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use crate::context::Context;
use crate::eviction::Budget;
pub use tls::{Tls, TlsPaths};

/// The exchange type that clients declare.
const PLUGIN_TYPE: &str = "x-delayed-message";
/// How long an exchange that was the plugin's is taken to be so. A migration changes it under us.
const PLUGIN_TRUST: Duration = Duration::from_millis(500);
/// Clients past the limit that are being told so. Any more are hung up on.
const TURNED_AWAY_MAX: usize = 128;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The memory for all clients that have not logged in. Ordinary logins are within one step of
/// each other, so they are evicted only after every client that has sent more.
const ANONYMOUS_BYTES: usize = 48 << 20;
const ANONYMOUS_STEP_BYTES: usize = 32 << 10;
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
    memory: errand::Memory,
    seats: Arc<Semaphore>,
    pools: room::Pools,
    bodies: session::BodySpace,
    spill_file: spill::SpillFile,
    read_ahead_fallback: Arc<Semaphore>,
    anonymous: Arc<Budget>,
    abandoned: Arc<Budget>,
    rotation: nodes::Rotation,
}

/// Serves clients until the sidecar stops, then stores what they have sent and closes.
pub async fn run(context: Arc<Context>, listener: TcpListener, options: Options) {
    let spill_file = spill::SpillFile::create(&[&options.data_dir, &std::env::temp_dir()]);
    let standing_room = Arc::new(Semaphore::new(TURNED_AWAY_MAX));
    let stop = context.stop.clone();
    let gateway = Arc::new(Gateway {
        rotation: nodes::Rotation::new(context.endpoint.nodes().len()),
        seats: Semaphore::new(options.max_connections).into(),
        context,
        options,
        memory: errand::Memory::default(),
        pools: room::Pools::default(),
        bodies: session::BodySpace::new(spill_file.clone()),
        spill_file,
        read_ahead_fallback: Semaphore::new(READ_AHEAD_FALLBACK_BYTES).into(),
        anonymous: Budget::largest_first(ANONYMOUS_BYTES, ANONYMOUS_STEP_BYTES),
        abandoned: Budget::oldest_first(ABANDONED_BYTES),
    });
    let clients = TaskTracker::new();
    let sweep = errand::sweep::run(gateway.clone());
    clients.spawn(stop.clone().run_until_cancelled_owned(sweep));
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let (socket, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("the gateway cannot take a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let seat = gateway.seats.clone().try_acquire_owned();
        let standing = |_| standing_room.clone().try_acquire_owned();
        if let Ok(permit) = seat.or_else(standing) {
            clients.spawn(door::serve(gateway.clone(), socket, peer, permit));
        }
    }
    drop(listener);
    clients.close();
    clients.wait().await;
}
