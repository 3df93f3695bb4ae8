//! Assembles a sidecar from its parts, starts the parts, and stops them in order.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::broker::{ConnectionGauges, ControlConnections, Endpoint, PublishConnections};
use crate::context::Context;
use crate::http::token_source::TokenSource;
use crate::management::state::Management;
use crate::policy::quota::Quotas;
use crate::policy::{self, Policies, Policy};
use crate::store::local::Local;
use crate::store::postgres::{Address, Postgres};
use crate::store::{Health, Store};
use crate::telemetry::{Metrics, Readiness};
use crate::{clock, deleted_vhosts, gateway, http, intake, management, release, shim};

/// The two timeouts of a stop add up to less than the 10 s that Docker allows after SIGTERM.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(7);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Instances that share a store use a short AMQP heartbeat, because an instance that is cut off
/// from the broker keeps its targets for two heartbeats, and the intake for three.
const SHARED_STORE_HEARTBEAT_SECONDS: u16 = 2;

pub struct Options {
    pub endpoint: Endpoint,
    /// This list must not be empty, and its first vhost is the default.
    pub vhosts: Vec<Arc<str>>,
    pub data_dir: PathBuf,
    /// If a database is given, the store is there and not in `data_dir`.
    pub postgres: Option<Address>,
    pub max_store_bytes: Option<u64>,
    pub defaults: policy::Defaults,
    /// These policies come from a file, and are stored at the start.
    pub policies: Option<Vec<Policy>>,
    pub http_listen: String,
    pub token: TokenSource,
    /// The gateway runs only if it has an address to listen on, which is the string in this pair.
    pub gateway: Option<(String, gateway::Options)>,
    pub management: Option<Management>,
    pub intake: intake::Options,
}

/// A `Sidecar` is a handle to the running parts. Dropping the handle does not stop them.
pub struct Sidecar {
    context: Arc<Context>,
    /// A stop waits for these tasks, because they have messages in flight.
    parts: TaskTracker,
}

impl Sidecar {
    /// Opens the store and the ports, and starts every part without waiting for the broker.
    ///
    /// No message is accepted or released before the last `await`, so the caller may cancel a
    /// start.
    pub async fn start(options: Options) -> Result<Self> {
        let (mut endpoint, data_dir) = (options.endpoint, &options.data_dir);
        let metrics = Arc::new(Metrics::default());
        // The store opens first and locks the data folder, so that a second sidecar on the same
        // folder fails before it overwrites the address file.
        let max_bytes = options.max_store_bytes;
        let store = open_store(options.postgres, data_dir, max_bytes, &metrics).await?;
        if store.is_shared() {
            endpoint.set_default_heartbeat(SHARED_STORE_HEARTBEAT_SECONDS);
        }
        let http_listener = listen(&options.http_listen, "--http-listen").await?;
        let http_address = http_listener.local_addr()?;
        let token = options.token.load_or_create(data_dir, http_address)?;
        let gateway = match options.gateway {
            Some((address, options)) => {
                Some((listen(&address, "--gateway-listen").await?, options))
            }
            None => None,
        };

        if let Some(policies) = &options.policies {
            policy::file::apply(&store, policies).await?;
        }
        let policies = Arc::new(Policies::new(store.clone(), options.defaults));
        let quotas = Arc::new(Quotas::new(store.clone(), policies.clone()));
        // The task below repeats a read that fails.
        let _ = quotas.refresh().await;

        let endpoint = Arc::new(endpoint);
        let gauges = ConnectionGauges {
            connected: metrics.broker_connected.clone(),
            blocked: metrics.broker_blocked.clone(),
        };
        let context = Arc::new(Context {
            store,
            publish_connections: PublishConnections::new(endpoint.clone(), gauges),
            control_connections: ControlConnections::new(endpoint.clone()),
            endpoint,
            metrics,
            readiness: Readiness::new(&options.vhosts),
            configured_vhosts: options.vhosts,
            vhost_states: Default::default(),
            shim: Arc::default(),
            management: options.management,
            policies,
            quotas: quotas.clone(),
            release_check: Default::default(),
            runtime: tokio::runtime::Handle::current(),
            stop: CancellationToken::new(),
        });
        let version = env!("CARGO_PKG_VERSION");
        tracing::info!(version, http = %http_address, "xdelay started");

        let parts = TaskTracker::new();
        if let Some((listener, options)) = gateway {
            tracing::info!(address = %listener.local_addr()?, "the gateway listens");
            parts.spawn(gateway::run(context.clone(), listener, options));
        }
        parts.spawn(shim::poll::run(context.clone()));
        parts.spawn(intake::run(context.clone(), options.intake));
        parts.spawn(release::run(context.clone()));
        parts.close();
        tokio::spawn(
            context
                .stop
                .clone()
                .run_until_cancelled_owned(quotas.keep_refreshing()),
        );
        tokio::spawn(deleted_vhosts::sweep(context.clone()));
        tokio::spawn(management::scan::run(context.clone()));
        http::serve(context.clone(), token, http_listener)?;
        Ok(Self { context, parts })
    }

    /// Waits until the store has failed for good, after which the process has to exit.
    pub async fn failure(&self) -> anyhow::Error {
        let mut health = self.context.store.health();
        let failed = health.wait_for(|it| matches!(it, Health::Failed(_))).await;
        match failed.map(|it| it.clone()) {
            Ok(Health::Failed(cause)) => {
                anyhow!("the store failed, and has what was accepted before: {cause}")
            }
            _ => std::future::pending().await,
        }
    }

    /// Lets each part finish the messages that it has in flight, and then closes the broker
    /// connections and the store. The HTTP port goes on answering until the process ends.
    pub async fn stop(self) -> Result<()> {
        let Self { context, parts } = self;
        tracing::info!("stopping");
        context.stop.cancel();
        if timeout(DRAIN_TIMEOUT, parts.wait()).await.is_err() {
            tracing::warn!("stopping with messages unconfirmed, which may arrive twice");
        }
        let (_, _, closed) = tokio::join!(
            timeout(CLOSE_TIMEOUT, context.publish_connections.close()),
            timeout(CLOSE_TIMEOUT, context.control_connections.close()),
            timeout(2 * CLOSE_TIMEOUT, context.store.close()),
        );
        closed.context("the store did not close in time")??;
        tracing::info!("stopped");
        Ok(())
    }
}

async fn open_store(
    postgres: Option<Address>,
    data_dir: &Path,
    max_bytes: Option<u64>,
    metrics: &Metrics,
) -> Result<Store> {
    let commit_seconds = metrics.commit_seconds.clone();
    if let Some(address) = postgres {
        // Instances that share a store must agree on the time, so each follows the database's
        // clock.
        let store = Postgres::open(address, max_bytes, commit_seconds, clock::follow).await;
        let store = store.context("cannot use the database of --postgres-url")?;
        return Ok(Arc::new(store));
    }
    let store = Local::open(data_dir, max_bytes, commit_seconds)
        .with_context(|| format!("cannot use the data folder {}", data_dir.display()))?;
    Ok(Arc::new(store))
}

async fn listen(address: &str, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address.trim()).await.map_err(|error| {
        anyhow!("cannot listen on {address:?} ({error}): give {flag} a free host:port")
    })
}
