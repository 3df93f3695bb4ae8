//! This file builds the shim, and runs brokers and sidecars with it.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::broker::{Broker, BrokerSetup, search_path};
use super::client::Client;
use super::host::{free_port, installed, scratch_dir};
use super::message::{table, text};
use super::sidecar::{Sidecar, SidecarSetup, xdelay};
use super::vhost::{User, Vhost};

/// Returns a folder with the shim's `.ez`: `XDELAY_TEST_SHIM`, or else one that the binary under
/// test has built with the Erlang of `XDELAY_TEST_RABBITMQ`.
pub fn shim_folder() -> &'static Path {
    static FOLDER: LazyLock<(PathBuf, Option<TempDir>)> = LazyLock::new(|| {
        if let Some(folder) = std::env::var_os("XDELAY_TEST_SHIM") {
            return (folder.into(), None);
        }
        let folder = scratch_dir();
        let rabbitmq = installed("XDELAY_TEST_RABBITMQ", "rabbitmq-4.2");
        let mut build = xdelay().into_std();
        build.env("PATH", search_path(&rabbitmq));
        build.args(["shim", "build", "--output"]).arg(folder.path());
        let output = build.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        (folder.path().into(), Some(folder))
    });
    &FOLDER.0
}

/// Returns true if the RabbitMQ in `XDELAY_TEST_RABBITMQ` is 3.13 or later, without starting it.
pub fn can_load_shim() -> bool {
    let rabbitmq = installed("XDELAY_TEST_RABBITMQ", "rabbitmq-4.2");
    let folders = ["lib/rabbitmq/plugins", "plugins"].map(|it| rabbitmq.join(it).read_dir());
    let version = folders.into_iter().flatten().flatten().find_map(|entry| {
        let name = entry.ok()?.file_name().into_string().ok()?;
        let mut numbers = name.strip_prefix("rabbit-")?.split('.').map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    });
    version.expect("the installation has no plugins/rabbit-VERSION") >= (3u32, 13)
}

impl BrokerSetup {
    pub fn shim(self) -> Self {
        self.plugin_from(shim_folder(), "xdelay_shim")
    }
}

impl Broker {
    /// Returns the node with the shim that tests share. A sidecar there serves every vhost that its
    /// user may read, so each test gives it [a user of its own](Vhost::user).
    pub async fn shared_with_shim() -> &'static Broker {
        static SHARED: OnceCell<Broker> = OnceCell::const_new();
        SHARED
            .get_or_init(|| Broker::private().shim().start())
            .await
    }
}

impl Client {
    /// Declares a durable `x-delayed-message` exchange that routes as the type `routing` does.
    pub async fn delayed_exchange(&self, name: &str, routing: &str) {
        let arguments = table([("x-delayed-type", text(routing))]);
        self.exchange(name, "x-delayed-message", arguments).await;
    }
}

/// A `ShimRig` is a vhost on a broker with the shim, with a sidecar and a client of its own.
pub struct ShimRig {
    pub vhost: Vhost,
    /// This is the sidecar's user. The client is `guest`.
    pub user: User,
    pub sidecar: Sidecar,
    pub client: Client,
}

impl ShimRig {
    pub async fn new() -> Self {
        Self::on(Broker::shared_with_shim().await, |setup| setup).await
    }

    /// Returns a rig whose sidecar has a gateway and these flags, and its vhost at that gateway.
    pub async fn with_gateway(args: &[&str]) -> (Self, Vhost) {
        let port = free_port();
        let listen = format!("--gateway-listen=127.0.0.1:{port}");
        let broker = Broker::shared_with_shim().await;
        let rig = Self::on(broker, |setup| setup.args([listen]).args(args)).await;
        let gateway = rig.vhost.via(port);
        (rig, gateway)
    }

    pub async fn on(broker: &Broker, adjust: impl FnOnce(SidecarSetup) -> SidecarSetup) -> Self {
        let vhost = broker.vhost().await;
        let user = vhost.user("impersonator").await;
        Self {
            sidecar: adjust(Sidecar::at(&vhost.url_as(&user))).start().await,
            client: vhost.client().await,
            vhost,
            user,
        }
    }
}
