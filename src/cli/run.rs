//! `xdelay run` turns its flags into a sidecar's options, and handles the process's signals.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use itertools::Itertools;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;
use tracing_subscriber::filter::LevelFilter;

use super::broker_flags::BrokerArgs;
use super::common_flags::{DataDirArgs, parse_name};
use super::gateway_flags::GatewayArgs;
use super::management_flags::ManagementArgs;
use super::postgres_flags::PostgresArgs;
use super::token_flags::TokenArgs;
use crate::amqp::SHORT_STRING_MAX;
use crate::broker::Endpoint;
use crate::message::time::parse_duration_flag;
use crate::sidecar::{self, Sidecar};
use crate::telemetry::log;
use crate::{intake, names, policy, reloaded_files};

/// The files of secrets and certificates are checked for changes this often, and also at each use.
const RELOAD_PERIOD: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(mut_arg("data_dir", |it| it.help("The folder for the store")))]
pub struct Args {
    #[command(flatten)]
    pub data_dir: DataDirArgs,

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
    #[arg(long, env = "XDELAY_VHOST", value_name = "NAME", value_delimiter = ',', value_parser = parse_name)]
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
    #[arg(long, env = "XDELAY_RELEASE_RATE", value_name = "RATE", value_parser = policy::parse_rate)]
    release_rate: Option<f64>,

    /// How often a release is tried before the message is dead-lettered
    #[arg(long, env = "XDELAY_RELEASE_ATTEMPTS", value_name = "COUNT", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    release_attempts: u32,

    /// The pauses before each retry of a rejected message
    #[arg(long, env = "XDELAY_RETRY_BACKOFF", value_name = "LIST", value_delimiter = ',', default_value = "1s,10s,1m,10m,1h", value_parser = parse_duration_flag)]
    retry_backoff: Vec<u64>,

    /// A JSON file of policies to store at the start. A policy that leaves the file is deleted
    #[arg(
        long,
        env = "XDELAY_POLICIES",
        value_name = "FILE",
        alias = "policy-file",
        alias = "policies-file"
    )]
    policies: Option<PathBuf>,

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

    #[command(flatten)]
    pub management: ManagementArgs,
}

impl Args {
    /// Returns the vhosts that flags name, starting with the vhost of the broker URL.
    pub fn vhosts(&self, endpoint: &Endpoint) -> Vec<Arc<str>> {
        let more = self.vhost.iter().map(String::as_str);
        let all = [endpoint.vhost()].into_iter().chain(more);
        all.filter(|it| !it.is_empty())
            .unique()
            .map_into()
            .collect()
    }

    fn into_options(self) -> anyhow::Result<sidecar::Options> {
        let endpoint = self.broker.endpoint()?;
        for text in endpoint.warnings() {
            tracing::warn!("{text}");
        }
        self.gateway.check_client_certificates(&endpoint)?;
        Ok(sidecar::Options {
            vhosts: self.vhosts(&endpoint),
            management: self.management.management(&endpoint)?,
            endpoint,
            postgres: self.postgres.address()?,
            gateway: self.gateway.options(&self.front, &self.data_dir.path)?,
            data_dir: self.data_dir.path,
            max_store_bytes: self.max_store_bytes.map(|size| size.as_u64()),
            defaults: policy::Defaults {
                max_delay_ms: self.max_delay,
                release_rate: self.release_rate,
                release_attempts: self.release_attempts,
                retry_backoff_ms: self.retry_backoff,
            },
            policies: self
                .policies
                .as_deref()
                .map(policy::file::read)
                .transpose()?,
            http_listen: self.http_listen,
            token: self.token.source(),
            intake: intake::Options {
                has_intake: !self.no_intake,
                fronts: self.front,
            },
        })
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    log::init(args.log_format, args.log_level);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::spawn(keep_reloading(signal(SignalKind::hangup())?));
    let sidecar = tokio::select! {
        sidecar = Sidecar::start(args.into_options()?) => sidecar?,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };
    tokio::select! {
        error = sidecar.failure() => return Err(error),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    sidecar.stop().await
}

async fn keep_reloading(mut hangups: Signal) {
    loop {
        let is_hangup = timeout(RELOAD_PERIOD, hangups.recv()).await.is_ok();
        if is_hangup {
            tracing::info!("SIGHUP: reading the files of secrets and certificates again");
        }
        let _ = tokio::task::spawn_blocking(move || reloaded_files::refresh_all(is_hangup)).await;
    }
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
