//! This file runs a real RabbitMQ node, with its own ports, port mapper and folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::sync::{OnceCell, Semaphore};
use xdelay::broker::{Connection, Endpoint};

use super::host::{free_port, installed, scratch_dir};
use super::http::Management;
use super::process::{Process, output_of};
use super::vhost::Vhost;
use super::wait::eventually;

const NODE: &str = "rabbit@localhost";
const COOKIE: &str = ".erlang.cookie";
const LOOPBACK_ONLY: &str = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}";
/// Several nodes share the machine, so these flags keep a node from spinning or pinning itself to a
/// core.
const FRUGAL: &str = "+pc unicode +stbt u +sbwt none +sbwtdcpu none +sbwtdio none";

pub struct Broker {
    pub port: u16,
    pub management: Management,
    name: String,
    node: Option<Process>,
    /// Only the first node of a cluster has a port mapper, which the other nodes share.
    port_mapper: Option<Process>,
    port_mapper_port: u16,
    distribution_port: u16,
    installation: PathBuf,
    dir: TempDir,
}

pub struct BrokerSetup {
    config: String,
    plugins: Vec<String>,
    env: String,
    installation: Option<PathBuf>,
    /// These are the port mapper's port and the cookie file of a cluster to join.
    cluster: Option<(u16, PathBuf)>,
}

impl Broker {
    /// Returns the node that is shared by all tests that keep to their own vhost.
    pub async fn shared() -> &'static Broker {
        static SHARED: OnceCell<Broker> = OnceCell::const_new();
        SHARED.get_or_init(|| Broker::private().start()).await
    }

    /// Sets up a node for one test, which may kill, block or configure it. A boot costs seconds of
    /// CPU, so prefer the shared node behind a `Proxy`.
    pub fn private() -> BrokerSetup {
        BrokerSetup {
            config: String::new(),
            plugins: vec!["rabbitmq_management".into()],
            env: String::new(),
            installation: None,
            cluster: None,
        }
    }

    pub async fn vhost(&self) -> Vhost {
        Vhost::create(self).await
    }

    /// Returns the URL of the default vhost, with the user `guest`.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }

    /// Returns the major and minor number of the broker's version.
    pub async fn version(&self) -> (u32, u32) {
        // This asks over AMQP, because the management API's overview fails for a moment after a
        // boot.
        let endpoint = Endpoint::new(vec![self.url().parse().unwrap()], Default::default());
        let connection = Connection::open(&endpoint.unwrap(), "/", "test")
            .await
            .unwrap();
        let mut parts = connection.negotiated.broker_version.split('.');
        let mut number = || parts.next().unwrap().parse().unwrap();
        (number(), number())
    }

    pub fn process(&self) -> &Process {
        self.node.as_ref().expect("the broker is down")
    }

    /// Returns the folder with the node's configuration, log and `data` folder.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Kills the node with SIGKILL.
    pub fn kill(&mut self) {
        self.node = None;
    }

    /// Sends SIGTERM, on which the node shuts down in good order, and waits for it to exit.
    pub async fn terminate(&mut self) {
        let mut node = self.node.take().expect("the broker is down");
        node.signal(Signal::TERM);
        assert!(node.exited().await.success(), "the broker's stop failed");
    }

    /// Kills the node if it runs, then boots it on the same ports and data.
    pub async fn restart(&mut self) {
        // Boots in parallel only slow each other down, and the tests that are running.
        static BOOTS: Semaphore = Semaphore::const_new(2);
        self.kill();
        let _turn = BOOTS.acquire().await.unwrap();
        if let Some(port_mapper) = &mut self.port_mapper {
            listening(port_mapper, self.port_mapper_port).await;
        }
        let log = self.dir().join("broker.log");
        let mut node = Process::spawn(&mut self.command("rabbitmq-server"), &log);
        listening(&mut node, self.management.port).await;
        listening(&mut node, self.port).await;
        self.node = Some(node);
    }

    /// Raises or clears the memory alarm, which blocks every connection that publishes.
    pub async fn set_alarm(&self, raised: bool) {
        let watermark = if raised { "0.00001" } else { "0.6" };
        self.ctl(&["set_vm_memory_high_watermark", watermark]).await;
    }

    /// Runs `rabbitmqctl`, which takes a second or two: prefer `management`.
    pub async fn ctl(&self, args: &[&str]) -> String {
        let mut command = tokio::process::Command::from(self.command("rabbitmqctl"));
        output_of(command.args(args)).await
    }

    /// Returns a command for one of the installation's `sbin` scripts, set up for this node.
    pub fn command(&self, script: &str) -> Command {
        // The first layout is conda's. The second is that of Debian's package and of the generic
        // build.
        let scripts = ["lib/rabbitmq/sbin", "sbin"]
            .map(|folder| self.installation.join(folder))
            .into_iter()
            .find(|folder| folder.is_dir())
            .unwrap_or_else(|| panic!("no RabbitMQ in {}", self.installation.display()));
        let dir = self.dir();
        let mut command = Command::new(scripts.join(script));
        command
            .current_dir(dir)
            .env("PATH", search_path(&self.installation))
            .env("HOME", dir)
            .env("LC_ALL", "C.UTF-8")
            .env("ERL_EPMD_PORT", self.port_mapper_port.to_string())
            .env("RABBITMQ_NODENAME", &self.name)
            .env("RABBITMQ_DIST_PORT", self.distribution_port.to_string())
            .env("RABBITMQ_CONF_ENV_FILE", dir.join("rabbitmq-env.conf"))
            .env("RABBITMQ_CONFIG_FILE", dir.join("rabbitmq.conf"))
            .env("RABBITMQ_ADVANCED_CONFIG_FILE", dir.join("advanced.config"))
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", dir.join("enabled_plugins"))
            .env("RABBITMQ_MNESIA_BASE", dir.join("data"))
            .env("RABBITMQ_LOG_BASE", dir)
            .env("RABBITMQ_LOGS", "-")
            .env("RABBITMQ_CTL_ERL_ARGS", format!("{FRUGAL} {LOOPBACK_ONLY}"))
            .env(
                "RABBITMQ_SERVER_ERL_ARGS",
                format!("{FRUGAL} {LOOPBACK_ONLY}"),
            )
            // The start script then execs the VM, so the process's id is the broker's.
            .env("RUNNING_UNDER_SYSTEMD", "true");
        command
    }
}

impl BrokerSetup {
    /// Adds lines to `rabbitmq.conf`.
    pub fn config(mut self, lines: &str) -> Self {
        self.config += &format!("{lines}\n");
        self
    }

    pub fn plugin(mut self, name: &str) -> Self {
        self.plugins.push(name.into());
        self
    }

    /// Enables a plugin from a folder outside the installation.
    pub fn plugin_from(mut self, folder: &Path, name: &str) -> Self {
        let folder = folder.display();
        self.env += &format!("PLUGINS_DIR=\"$RABBITMQ_HOME\"/plugins:'{folder}'\n");
        self.plugin(name)
    }

    /// Adds a variable to `rabbitmq-env.conf`, such as `PLUGINS_DIR`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env += &format!("{name}='{value}'\n");
        self
    }

    /// Sets a variable in the environment of the node itself.
    pub fn export(mut self, name: &str, value: &str) -> Self {
        self.env += &format!("export {name}='{value}'\n");
        self
    }

    /// Runs the RabbitMQ in `folder`, in place of the one in `XDELAY_TEST_RABBITMQ`.
    pub fn installation(mut self, folder: impl Into<PathBuf>) -> Self {
        self.installation = Some(folder.into());
        self
    }

    /// Forms a cluster with `first`, which has to be running at the start and to outlive this node.
    pub fn joining(mut self, first: &Broker) -> Self {
        self.cluster = Some((first.port_mapper_port, first.dir().join(COOKIE)));
        self.config(&format!(
            "cluster_formation.classic_config.nodes.1 = {NODE}"
        ))
    }

    pub async fn start(self) -> Broker {
        let mut broker = self.stopped();
        broker.restart().await;
        broker
    }

    /// Returns a node that has its ports, but boots only at `restart`.
    pub fn stopped(self) -> Broker {
        let installation = self
            .installation
            .unwrap_or_else(|| installed("XDELAY_TEST_RABBITMQ", "rabbitmq-4.2"));
        let dir = scratch_dir();
        let [port, management, port_mapper_port, distribution_port] = [(); 4].map(|()| free_port());
        let config = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\n\
             management.tcp.ip = 127.0.0.1\n\
             management.tcp.port = {management}\n\
             {}",
            self.config
        );
        let plugins = format!("[{}].\n", self.plugins.join(","));
        fs::write(dir.path().join("rabbitmq.conf"), config).unwrap();
        fs::write(dir.path().join("enabled_plugins"), plugins).unwrap();
        if !self.env.is_empty() {
            fs::write(dir.path().join("rabbitmq-env.conf"), self.env).unwrap();
        }
        let (name, port_mapper, port_mapper_port) = match self.cluster {
            Some((shared_port, cookie)) => {
                fs::copy(cookie, dir.path().join(COOKIE)).unwrap();
                (format!("rabbit-{port}@localhost"), None, shared_port)
            }
            None => {
                let port_mapper = Process::spawn(
                    Command::new("epmd")
                        .env("PATH", search_path(&installation))
                        .args(["-address", "127.0.0.1"])
                        .args(["-port", &port_mapper_port.to_string()]),
                    &dir.path().join("epmd.log"),
                );
                (NODE.into(), Some(port_mapper), port_mapper_port)
            }
        };
        Broker {
            port,
            management: Management { port: management },
            name,
            node: None,
            port_mapper,
            port_mapper_port,
            distribution_port,
            installation,
            dir,
        }
    }
}

/// An installation's own Erlang comes before the system's.
pub fn search_path(installation: &Path) -> String {
    let inherited = std::env::var("PATH").unwrap();
    format!("{}/bin:{inherited}", installation.display())
}

async fn listening(process: &mut Process, port: u16) {
    eventually("RabbitMQ to listen", async || {
        assert_eq!(process.status(), None, "RabbitMQ ended during its boot");
        TcpStream::connect(("127.0.0.1", port)).await.is_ok()
    })
    .await;
}
