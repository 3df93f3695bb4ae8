//! Starts the brokers that all runs share, and gives each run a vhost and a sidecar of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::json;
use tempfile::TempDir;
use tokio::sync::OnceCell;
use xdelay::amqp::methods;
use xdelay::broker::{Connection, Endpoint, TlsFiles};

use crate::contender::{Contender, SINK, target};
use crate::support::{
    Broker, BrokerSetup, Database, Postgres, Sidecar, Vhost, can_load_shim, free_port, scratch_dir,
};
use crate::workloads::Row;

const PLUGIN: &str = "rabbitmq_delayed_message_exchange";
/// The plugin's messages outlast their vhost, and would slow the next run down.
const EMPTY_PLUGIN: &str = r#"[mnesia:clear_table(T) || T <- mnesia:system_info(tables),
    lists:prefix("rabbit_delayed_message", atom_to_list(T))]."#;
const POSTGRES_CONFIG: &str = "shared_buffers = 1GB\nmax_wal_size = 4GB";
/// This command delays only the sidecar's fsyncs. The sidecar keeps the process id, because strace
/// detaches.
const SLOW_FSYNC: [&str; 7] = [
    "strace",
    "--daemonize",
    "--follow-forks",
    "--seccomp-bpf",
    "--output=/dev/null",
    "--trace=fsync,fdatasync",
    "--inject=fsync,fdatasync:delay_exit=5ms",
];

#[derive(Clone, clap::Args)]
pub struct Options {
    /// A folder with the plugin's .ez file, to load into the benchmark's own broker
    #[arg(long, value_name = "DIR")]
    plugin_dir: Option<PathBuf>,

    /// Or a throwaway broker that has the plugin. Messages that are due later stay in it
    #[arg(long, value_name = "URL", conflicts_with = "plugin_dir")]
    plugin_url: Option<String>,

    /// Keep xdelay's store in a throwaway PostgreSQL on this machine
    #[arg(long)]
    postgres: bool,

    /// More flags for `xdelay run`
    #[arg(last = true, value_name = "FLAG")]
    sidecar_flags: Vec<String>,
}

pub struct Environment {
    without_shim: Node,
    /// The shim has a broker of its own, because it sees every publish there, and because the
    /// plugin has the same exchange type. That broker starts when a contender first needs it.
    with_shim: OnceCell<Node>,
    pub postgres: Option<Postgres>,
    options: Options,
    certificate: PathBuf,
    key: PathBuf,
    folder: TempDir,
}

pub struct Node {
    pub broker: Broker,
    tls_port: u16,
}

/// An address says where a client connects.
#[derive(Clone)]
pub struct Address(Arc<Endpoint>);

/// A `RunSetup` holds the vhost, the sidecar and the addresses of one run.
pub struct RunSetup {
    /// The contender's publishers and its consumer connect to this address.
    pub address: Address,
    pub gateway: Address,
    pub sidecar: Option<Sidecar>,
    pub vhost: Vhost,
    database: Option<Database>,
}

impl Environment {
    pub async fn new(options: Options) -> Result<Self> {
        let folder = scratch_dir();
        let [certificate, key] = ["certificate.pem", "key.pem"].map(|it| folder.path().join(it));
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        fs::write(&certificate, identity.cert.pem())?;
        fs::write(&key, identity.signing_key.serialize_pem())?;
        let mut setup = Broker::private();
        if let Some(folder) = &options.plugin_dir {
            let folder = folder.canonicalize().context("cannot use --plugin-dir")?;
            setup = setup.plugin_from(&folder, PLUGIN);
        }
        Ok(Self {
            without_shim: Node::start(setup, &certificate, &key).await,
            with_shim: OnceCell::new(),
            postgres: match options.postgres {
                true => Some(Postgres::start(POSTGRES_CONFIG).await),
                false => None,
            },
            options,
            certificate,
            key,
            folder,
        })
    }

    /// Returns the node that a contender runs on.
    pub async fn node(&self, contender: Contender) -> &Node {
        let start = || Node::start(Broker::private().shim(), &self.certificate, &self.key);
        match contender.needs_shim() {
            true => self.with_shim.get_or_init(start).await,
            false => &self.without_shim,
        }
    }

    pub fn admits(&self, contender: Contender) -> bool {
        let has_plugin = self.options.plugin_dir.is_some() || self.options.plugin_url.is_some();
        match contender {
            Contender::Plugin => has_plugin,
            _ => !contender.needs_shim() || can_load_shim(),
        }
    }

    pub async fn prepare_run(&self, row: &Row, contender: Contender) -> Result<RunSetup> {
        let node = self.node(contender).await;
        let vhost = node.broker.vhost().await;
        let url = |port| match row.tls {
            true => vhost.via(port).url().replacen("amqp", "amqps", 1),
            false => vhost.via(port).url(),
        };
        let broker_url = url(if row.tls { node.tls_port } else { vhost.port });
        let gateway_port = free_port();
        let (mut sidecar, mut database) = (None, None);
        if contender.is_xdelay() {
            let mut setup = Sidecar::at(&broker_url).args(&self.options.sidecar_flags);
            if contender == Contender::Gateway || row.backlog > 0 {
                setup = setup.args(["--gateway-listen", &format!("127.0.0.1:{gateway_port}")]);
            }
            if let Some(postgres) = &self.postgres {
                let url = database.insert(postgres.create().await).url();
                setup = setup.env("XDELAY_POSTGRES_URL", url);
            }
            if row.tls {
                setup = setup
                    .env("XDELAY_AMQP_CA_FILE", &self.certificate)
                    .env("XDELAY_GATEWAY_CERT_FILE", &self.certificate)
                    .env("XDELAY_GATEWAY_KEY_FILE", &self.key);
            }
            if row.policies > 0 {
                let file = self.folder.path().join("policies.json");
                fs::write(&file, policies(row.policies).to_string())?;
                setup = setup.env("XDELAY_POLICIES", file);
            }
            if row.slow_fsync {
                setup = setup.under(SLOW_FSYNC);
            }
            sidecar = Some(setup.start().await);
        }
        let authority = row.tls.then(|| self.certificate.clone());
        let gateway = Address::new(&url(gateway_port), authority.clone())?;
        let address = match (contender, &self.options.plugin_url) {
            (Contender::Gateway, _) => gateway.clone(),
            (Contender::Plugin, Some(url)) => Address::new(url, None)?,
            _ => Address::new(&broker_url, authority)?,
        };
        Ok(RunSetup {
            address,
            gateway,
            sidecar,
            database,
            vhost,
        })
    }

    /// Leaves the broker as the run found it.
    pub async fn clean_up(
        &self,
        run_setup: RunSetup,
        row: &Row,
        contender: Contender,
    ) -> Result<()> {
        drop(run_setup.sidecar);
        let broker = &self.node(contender).await.broker;
        if let (Some(postgres), Some(Database { name, .. })) = (&self.postgres, run_setup.database)
        {
            let remove = format!("DROP DATABASE {name} WITH (FORCE)");
            postgres.database("postgres").sql(&remove).await;
        }
        if contender == Contender::Plugin && self.options.plugin_url.is_some() {
            let mut channel = run_setup.address.connect().await?.channel().await?;
            for exchange in (0..row.targets).map(target) {
                channel.call(methods::delete_exchange(&exchange)).await?;
            }
            channel.call(methods::delete_queue(SINK)).await?;
        } else if contender == Contender::Plugin && row.delay.is_far() {
            broker.ctl(&["eval", EMPTY_PLUGIN]).await;
        }
        run_setup.vhost.delete().await;
        // Without a sync, what this run left in the page cache would be written during the next
        // run's fsyncs.
        rustix::fs::syncfs(fs::File::open(broker.dir())?)?;
        Ok(())
    }
}

impl Node {
    async fn start(setup: BrokerSetup, certificate: &Path, key: &Path) -> Self {
        let tls_port = free_port();
        let setup = setup.config(&format!(
            "listeners.ssl.1 = 127.0.0.1:{tls_port}\n\
             ssl_options.certfile = {}\n\
             ssl_options.keyfile = {}\n\
             log.console.level = warning",
            certificate.display(),
            key.display(),
        ));
        let broker = setup.start().await;
        Self { broker, tls_port }
    }
}

impl Address {
    fn new(url: &str, authority: Option<PathBuf>) -> Result<Self> {
        let mut node: xdelay::broker::Url = url.parse()?;
        // Heartbeats are off, so that an overloaded contender is measured and not disconnected.
        node.uri.query.heartbeat = Some(0);
        let files = TlsFiles {
            authority,
            identity: None,
        };
        Ok(Self(Endpoint::new(vec![node], files)?.into()))
    }

    pub async fn connect(&self) -> Result<Connection> {
        Ok(Connection::open(&self.0, self.0.vhost(), "benchmark").await?)
    }
}

/// Returns policies with globs of several kinds. The first matches the targets, and has a quota that
/// they do not reach.
fn policies(count: usize) -> serde_json::Value {
    let policy = |index: usize| match index % 4 {
        _ if index == 0 => json!({"exchange": "bench.*", "max_bytes": "1TB", "max_lateness": "1d"}),
        0 => json!({"exchange": format!("shop-{index}"), "max_bytes": "1GB"}),
        1 => json!({"exchange": format!("shop-{index}.*"), "release_rate": 100}),
        2 => json!({"vhost": "v*", "exchange": format!("*.{index}.??"), "spread": "1m"}),
        _ => json!({"queue": format!("mail-{index}.*"), "retry_backoff": "1s,1m"}),
    };
    (0..count)
        .map(|index| (format!("policy-{index}"), policy(index)))
        .collect()
}
