//! Holds the options, limits and memory budgets that all of the gateway's connections share.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use globset::GlobSet;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::tls::Tls;
use super::upstream::Connector;
use crate::amqp::Close;
use crate::connection_eviction::{BudgetShare, EvictingBudget};
use crate::context::Context;
use crate::gateway::control::Control;
use crate::gateway::memory_budget::MemoryPools;
use crate::gateway::session::BodyBuffers;
use crate::gateway::spill::SpillFile;

/// A connection takes this much memory before its client has sent anything.
pub const CONNECTION_BYTES: usize = 8 << 10;
/// TLS adds this much to a connection's memory.
const TLS_BYTES: usize = 8 << 10;
/// All clients that have not logged in share this much memory.
const PRE_LOGIN_BYTES: usize = 48 << 20;
/// Ordinary logins fit in one step of this size, so they are evicted only after every client that
/// has sent more.
const PRE_LOGIN_STEP_BYTES: usize = 32 << 10;
/// This much memory may hold what clients had sent when they hung up, while the store accepts
/// nothing.
const ABANDONED_BYTES: usize = 32 << 20;
/// This much memory may hold the deliveries that clients have not read, while the temporary file is
/// full.
const READ_AHEAD_FALLBACK_BYTES: usize = 32 << 20;

pub struct Options {
    /// Exchanges that match these patterns are delayed, whatever type they are declared with.
    pub delayed_exchanges: Arc<GlobSet>,
    /// These exchanges have a front in every vhost that a flag names.
    pub fronts: Vec<String>,
    /// The broker accepts these users only from its own host.
    pub local_users: Vec<String>,
    /// The temporary file is created in this folder, or else in the system's temporary folder.
    pub data_dir: PathBuf,
    pub tls: Option<Tls>,
    pub max_connections: usize,
    pub handshake_timeout: Duration,
    pub max_message_bytes: usize,
    pub max_transaction_bytes: usize,
}

pub struct Gateway {
    pub context: Arc<Context>,
    pub options: Options,
    pub control: Arc<Control>,
    pub connector: Connector,
    pub connection_permits: Arc<Semaphore>,
    pub memory_pools: MemoryPools,
    pub bodies: BodyBuffers,
    pub spill_file: SpillFile,
    pub read_ahead_fallback: Arc<Semaphore>,
    pub abandoned_budget: Arc<EvictingBudget>,
    pre_login_budget: Arc<EvictingBudget>,
}

/// These limits on memory and time apply to a connection until its client has logged in.
pub struct PreLogin {
    pub share: Arc<BudgetShare>,
    pub evicted: CancellationToken,
    pub deadline: Instant,
}

impl Gateway {
    pub fn new(context: Arc<Context>, options: Options) -> Self {
        let spill_file = SpillFile::create(&[&options.data_dir, &std::env::temp_dir()]);
        let delayed_exchanges = options.delayed_exchanges.clone();
        Self {
            control: Control::new(context.clone(), delayed_exchanges, options.fronts.clone()),
            connector: Connector::new(context.endpoint.clone(), options.local_users.clone()),
            connection_permits: Semaphore::new(options.max_connections).into(),
            context,
            options,
            memory_pools: MemoryPools::default(),
            bodies: BodyBuffers::new(spill_file.clone()),
            spill_file,
            read_ahead_fallback: Semaphore::new(READ_AHEAD_FALLBACK_BYTES).into(),
            abandoned_budget: EvictingBudget::oldest_first(ABANDONED_BYTES),
            pre_login_budget: EvictingBudget::largest_first(PRE_LOGIN_BYTES, PRE_LOGIN_STEP_BYTES),
        }
    }

    /// Takes a new connection's share of the pre-login budget, and starts its handshake timeout.
    pub fn begin_pre_login(&self) -> PreLogin {
        let evicted = CancellationToken::new();
        let bytes = CONNECTION_BYTES + self.options.tls.as_ref().map_or(0, |_| TLS_BYTES);
        PreLogin {
            share: self.pre_login_budget.share(bytes, evicted.clone()).into(),
            evicted,
            deadline: Instant::now() + self.options.handshake_timeout,
        }
    }

    /// Logs and counts an error that the gateway sent to a client, which may never read it.
    pub fn report_refusal(&self, peer: SocketAddr, close: &Close) {
        let refusals = &self.context.metrics.gateway_refusals;
        refusals.with_label_values(&[close.code.to_string()]).inc();
        tracing::warn!(%peer, error = close.to_string(), "the gateway refused a client");
    }
}
