//! `xdelay run`: the sidecar's settings, its start and its stop.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, bail};
use bytesize::ByteSize;
use itertools::Itertools;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing_subscriber::filter::LevelFilter;

use super::broker_flags::BrokerArgs;
use super::gateway_flags::GatewayArgs;
use super::postgres_flags::{HEARTBEAT_SECONDS, PostgresArgs};
use super::token_flags::TokenArgs;
use crate::amqp::SHORT_STRING_MAX;
use crate::broker::{ControlConnections, Endpoint, PublishConnections};
use crate::context::Context;
use crate::message::time::parse_duration_flag;
use crate::store::local::Local;
use crate::store::postgres::Postgres;
use crate::store::{Health, Store};
use crate::telemetry::{Metrics, Readiness, log};
use crate::{deleted_vhosts, gateway, http, intake, names, release, reloading};

/// Docker kills a container 10 s after SIGTERM.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(7);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How often the files of secrets and certificates are looked at, beside each use.
const RELOAD_PERIOD: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// The folder for the store
    #[arg(
        long,
        env = "XDELAY_DATA_DIR",
        value_name = "DIR",
        default_value = "./xdelay-data"
    )]
    pub data_dir: PathBuf,

    /// Where to serve metrics, health and the API
    #[arg(
        long,
        env = "XDELAY_HTTP_LISTEN",
        value_name = "ADDR",
        default_value = "127.0.0.1:15680"
    )]
    pub http_listen: String,

    #[command(flatten)]
    token: TokenArgs,

    /// A vhost to serve from the start, beside the URL's. Repeatable
    #[arg(long, env = "XDELAY_VHOST", value_name = "NAME", value_delimiter = ',', value_parser = super::parse_name)]
    vhost: Vec<String>,

    /// An exchange that gets a front, x-delayed.to.NAME. Repeatable
    #[arg(long, env = "XDELAY_FRONT", value_name = "NAME", value_delimiter = ',', value_parser = parse_front)]
    pub front: Vec<String>,

    /// Have no x-delayed intake, whose publishers can reach any exchange that xdelay can
    #[arg(long, env = "XDELAY_NO_INTAKE", value_parser = clap::builder::FalseyValueParser::new())]
    pub no_intake: bool,

    /// The longest delay that is accepted
    #[arg(long, env = "XDELAY_MAX_DELAY", value_name = "DURATION", default_value = "3653d", value_parser = parse_duration_flag)]
    max_delay: u64,

    /// The most messages a second to release to each target [default: no limit]
    #[arg(long, env = "XDELAY_RELEASE_RATE", value_name = "RATE", value_parser = parse_rate)]
    release_rate: Option<f64>,

    /// How often a release is tried before the message is dead-lettered
    #[arg(long, env = "XDELAY_RELEASE_ATTEMPTS", value_name = "COUNT", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    release_attempts: u32,

    /// The pauses before each retry of a rejected message
    #[arg(long, env = "XDELAY_RETRY_BACKOFF", value_name = "LIST", value_delimiter = ',', default_value = "1s,10s,1m,10m,1h", value_parser = parse_duration_flag)]
    retry_backoff: Vec<u64>,

    /// Accept no more once pending messages take this much, such as 20GB [default: the disk, less 256 MiB]
    #[arg(long, env = "XDELAY_MAX_STORE_BYTES", value_name = "SIZE")]
    max_store_bytes: Option<ByteSize>,

    /// How to write the log
    #[arg(
        long,
        env = "XDELAY_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: log::Format,

    /// The least important lines to log: error, warn, info or debug
    #[arg(
        long,
        env = "XDELAY_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    log_level: LevelFilter,

    #[command(flatten)]
    pub broker: BrokerArgs,

    #[command(flatten)]
    pub postgres: PostgresArgs,

    #[command(flatten)]
    pub gateway: GatewayArgs,
}

impl Args {
    /// Those that flags name, starting with the URL's.
    pub fn vhosts(&self, endpoint: &Endpoint) -> Vec<Arc<str>> {
        let more = self.vhost.iter().map(String::as_str);
        let all = [endpoint.vhost()].into_iter().chain(more);
        all.filter(|it| !it.is_empty())
            .unique()
            .map_into()
            .collect()
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    log::init(args.log_format, args.log_level);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::spawn(keep_reloading(signal(SignalKind::hangup())?));
    let mut endpoint = args.broker.endpoint()?;
    endpoint
        .warnings()
        .for_each(|text| tracing::warn!("{text}"));
    args.gateway.check_client_certificates(&endpoint)?;
    let metrics = Arc::new(Metrics::default());
    let store = tokio::select! {
        store = open_store(&args, &metrics) => store?,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };
    if store.is_shared() {
        endpoint.set_default_heartbeat(HEARTBEAT_SECONDS);
    }
    let endpoint = Arc::new(endpoint);
    let http = listen(&args.http_listen, "--http-listen").await?;
    let token = args
        .token
        .load_or_create(&args.data_dir, http.local_addr()?)?;
    let gateway = match args.gateway.address() {
        Some(address) => Some((
            listen(address, "--gateway-listen").await?,
            args.gateway.options(&args.front, &args.data_dir)?,
        )),
        None => None,
    };

    let vhosts = args.vhosts(&endpoint);
    let context = Arc::new(Context {
        store,
        outlets: PublishConnections::new(endpoint.clone(), metrics.clone()),
        controls: ControlConnections::new(endpoint.clone()),
        endpoint,
        metrics,
        readiness: Readiness::new(&vhosts),
        configured_vhosts: vhosts,
        vhost_states: Default::default(),
        max_delay_ms: args.max_delay,
        stop: CancellationToken::new(),
    });
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(version, http = %http.local_addr()?, "xdelay started");

    let parts = TaskTracker::new();
    if let Some((listener, options)) = gateway {
        tracing::info!(address = %listener.local_addr()?, "the gateway listens");
        parts.spawn(gateway::run(context.clone(), listener, options));
    }
    let options = intake::Options {
        has_intake: !args.no_intake,
        fronts: args.front,
        retry_backoff_ms: args.retry_backoff,
    };
    parts.spawn(intake::run(context.clone(), options));
    let options = release::Options {
        attempts: args.release_attempts,
        rate: args.release_rate,
    };
    parts.spawn(release::run(context.clone(), options));
    parts.close();
    tokio::spawn(deleted_vhosts::sweep(context.clone()));
    http::serve(context.clone(), token, http)?;

    let mut health = context.store.health();
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        Ok(Health::Failed(cause)) = async {
            health.wait_for(|it| matches!(it, Health::Failed(_))).await.map(|it| it.clone())
        } => bail!("the store failed, and has what was accepted before: {cause}"),
    }
    stop(&context, &parts).await
}

async fn keep_reloading(mut hangups: Signal) {
    loop {
        let is_asked = timeout(RELOAD_PERIOD, hangups.recv()).await.is_ok();
        if is_asked {
            tracing::info!("SIGHUP: reading the files of secrets and certificates again");
        }
        let _ = tokio::task::spawn_blocking(move || reloading::refresh_all(is_asked)).await;
    }
}

async fn open_store(args: &Args, metrics: &Metrics) -> anyhow::Result<Store> {
    let max_bytes = args.max_store_bytes.map(|size| size.as_u64());
    if let Some(address) = args.postgres.address()? {
        let store = Postgres::open(address, max_bytes, metrics.commit_seconds.clone()).await;
        return Ok(Arc::new(
            store.context("cannot use the database of --postgres-url")?,
        ));
    }
    let store = Local::open(&args.data_dir, max_bytes, metrics.commit_seconds.clone());
    let folder = args.data_dir.display();
    Ok(Arc::new(store.with_context(|| {
        format!("cannot use the data folder {folder}")
    })?))
}

async fn listen(address: &str, flag: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address.trim()).await.map_err(|error| {
        anyhow::anyhow!("cannot listen on {address:?} ({error}): give {flag} a free host:port")
    })
}

async fn stop(context: &Context, parts: &TaskTracker) -> anyhow::Result<()> {
    tracing::info!("stopping");
    context.stop.cancel();
    if timeout(DRAIN_TIMEOUT, parts.wait()).await.is_err() {
        tracing::warn!("stopping with messages unconfirmed, which may arrive twice");
    }
    let (_, _, closed) = tokio::join!(
        timeout(CLOSE_TIMEOUT, context.outlets.close()),
        timeout(CLOSE_TIMEOUT, context.controls.close()),
        timeout(2 * CLOSE_TIMEOUT, context.store.close()),
    );
    closed.context("the store did not close in time")??;
    tracing::info!("stopped");
    Ok(())
}

fn parse_front(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    if name.is_empty() || names::is_own(name.as_bytes()) {
        Err("give the name of one of your exchanges")
    } else if names::front(name).len() > SHORT_STRING_MAX {
        Err("the front's name would be longer than 255 bytes")
    } else {
        Ok(name.into())
    }
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.trim().trim_end_matches("/s").parse().ok();
    let rate = rate.filter(|rate| (0.001..1e9).contains(rate));
    rate.ok_or("give messages a second, at least 0.001; leave it out for no limit")
}
