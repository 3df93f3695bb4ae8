//! An AMQP port that stands in for a broker with the delayed-message plugin.
//!
//! Each client gets a task, and a connection to the broker with its own credentials. A delayed
//! exchange is an ordinary one there, plus a mark in the store and another on the broker. A publish
//! to it with a delay goes to the store, and everything else passes as bytes.

mod door;
mod errand;
pub mod marking;
pub mod marks;
mod methods;
mod nodes;
mod pipe;
mod relay;
mod room;
pub mod session;
mod socket;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use globset::GlobSet;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use crate::context::Context;
pub use tls::{Tls, TlsPaths};

/// The exchange type that clients declare.
const PLUGIN_TYPE: &str = "x-delayed-message";
/// How long an exchange that was the plugin's is taken to be so. A migration changes it under us.
const PLUGIN_TRUST: Duration = Duration::from_millis(500);
/// Clients past the limit that are being told so. Any more are hung up on.
const TURNED_AWAY_MAX: usize = 128;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Options {
    /// Exchanges that are delayed ones without being declared so.
    pub delayed_exchanges: Arc<GlobSet>,
    /// The exchanges that have a front in every vhost that a flag names.
    pub fronts: Vec<String>,
    /// Users that the broker lets in from its own host only.
    pub local_users: Vec<String>,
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
    room: Arc<Semaphore>,
    rotation: nodes::Rotation,
}

/// Serves clients until the sidecar stops, then stores what they have sent and closes.
pub async fn run(context: Arc<Context>, listener: TcpListener, options: Options) {
    let seats = Arc::new(Semaphore::new(options.max_connections));
    let standing_room = Arc::new(Semaphore::new(TURNED_AWAY_MAX));
    let stop = context.stop.clone();
    let gateway = Arc::new(Gateway {
        rotation: nodes::Rotation::new(context.endpoint.nodes().len()),
        context,
        options,
        memory: errand::Memory::default(),
        room: Semaphore::new(room::SHARED_BYTES).into(),
    });
    let clients = TaskTracker::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let (socket, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("the gateway cannot take a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let seat = seats.clone().try_acquire_owned();
        let has_seat = seat.is_ok();
        if let Ok(permit) = seat.or_else(|_| standing_room.clone().try_acquire_owned()) {
            let gateway = gateway.clone();
            clients.spawn(async move {
                door::serve(gateway, socket, peer, has_seat).await;
                drop(permit);
            });
        }
    }
    drop(listener);
    clients.close();
    clients.wait().await;
}
