//! These tests use the gateway as a program that was written for the plugin does.

pub mod bare_client;
mod channels;
mod crashes;
mod declares;
mod instances;
mod intercepted_queue;
mod limits;
mod nodes;
mod passthrough;
mod publishes;
mod replies;
mod rights;
pub mod tls;
mod unusual_broker_settings;

use lapin::types::FieldTable;

use crate::support::*;
use bare_client::Bare;

pub const PLUGIN_TYPE: &str = "x-delayed-message";
pub const PENDING: &str = "xdelay_pending_messages";

/// This fixture has a sidecar with a gateway, and a client of that gateway. The delayed direct
/// exchange `later` leads to the queue `q` by the key `q`.
pub struct Gated {
    pub sidecar: Sidecar,
    /// This vhost uses the broker's own port.
    pub vhost: Vhost,
    /// This vhost uses the gateway's port.
    pub gateway: Vhost,
    pub client: Client,
    /// The consumer uses the broker's own port, so that it gets any message that is early.
    pub direct: Client,
}

impl Gated {
    pub async fn new() -> Self {
        Self::with(&[]).await
    }

    pub async fn with(args: &[&str]) -> Self {
        let vhost = Vhost::new().await;
        Self::start(&vhost, Sidecar::on(&vhost).args(args)).await
    }

    pub async fn start(vhost: &Vhost, setup: SidecarSetup) -> Self {
        let gateway = vhost.via(free_port());
        let address = format!("127.0.0.1:{}", gateway.port);
        let sidecar = setup.args(["--gateway-listen", &address]).start().await;
        let client = gateway.client().await;
        client
            .exchange("later", PLUGIN_TYPE, routing("direct"))
            .await;
        client.queue("q", FieldTable::default()).await;
        client.bind("q", "later", "q").await;
        Self {
            sidecar,
            direct: vhost.client().await,
            vhost: vhost.clone(),
            gateway,
            client,
        }
    }

    pub async fn bare(&self) -> Bare {
        Bare::connect(&self.gateway).await
    }

    /// Kills the sidecar, and starts it again.
    pub async fn restart(&mut self) {
        self.sidecar.restart().await;
        self.client = self.gateway.client().await;
    }

    pub async fn assert_pending(&self, count: usize) {
        assert_eq!(self.sidecar.metric(PENDING).await, count as f64);
    }
}

pub fn routing(kind: &str) -> FieldTable {
    table([("x-delayed-type", text(kind))])
}

/// Returns a message for `q`, through `later`.
pub fn later() -> Message {
    Message::to("q").through("later")
}

/// Asserts that a message came no sooner than `delay_ms` after `sent_ms`, with `x-delay` negated.
pub fn assert_delayed(arrival: &Arrival, sent_ms: i64, delay_ms: i32) {
    let waited = arrival.at_ms() - sent_ms;
    assert!(waited >= delay_ms.into(), "after {waited} ms: {arrival:?}");
    let negated = [(-delay_ms).into(), text(&(-delay_ms).to_string())];
    assert!(
        negated.contains(arrival.header("x-delay").unwrap()),
        "{arrival:?}"
    );
}
