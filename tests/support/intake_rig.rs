//! This file has the set-up that most tests of the intake start from.

use super::client::Client;
use super::inbox::Inbox;
use super::message::Message;
use super::sidecar::{Sidecar, SidecarSetup};
use super::vhost::Vhost;

/// A `Rig` is a vhost, a ready sidecar on it, and a client that consumes the queue `q`.
pub struct Rig {
    pub sidecar: Sidecar,
    pub vhost: Vhost,
    pub client: Client,
    pub inbox: Inbox,
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(&[]).await
    }

    /// Starts a rig whose `xdelay run` gets these extra arguments.
    pub async fn with(args: &[&str]) -> Self {
        let vhost = Vhost::new().await;
        Self::start(&vhost, Sidecar::on(&vhost).args(args)).await
    }

    /// Starts a rig that always uses the local store, for a test of the data folder itself.
    pub async fn local(args: &[&str]) -> Self {
        let vhost = Vhost::new().await;
        Self::start(&vhost, Sidecar::on(&vhost).local().args(args)).await
    }

    pub async fn start(vhost: &Vhost, setup: SidecarSetup) -> Self {
        let sidecar = setup.start().await;
        let client = vhost.client().await;
        let inbox = client.inbox("q").await;
        Self {
            sidecar,
            vhost: vhost.clone(),
            client,
            inbox,
        }
    }

    /// Declares a fanout exchange that leads to `q`.
    pub async fn fanout(&self, exchange: &str) {
        let arguments = Default::default();
        self.client.exchange(exchange, "fanout", arguments).await;
        self.client.bind("q", exchange, "").await;
    }

    /// Publishes, and waits until this run of the sidecar has stored all of them.
    pub async fn schedule(&self, messages: impl IntoIterator<Item = Message>) {
        const ACCEPTED: &str = "xdelay_accepted_total";
        let messages = Vec::from_iter(messages);
        let total = self.sidecar.metric(ACCEPTED).await as usize + messages.len();
        self.client.send_all(messages).await;
        self.sidecar.await_metric(ACCEPTED, total).await;
    }

    /// Sends a message with no delay through the sidecar, and asserts that it is the next to reach
    /// `q`: the sidecar works, and had nothing else due for the default exchange.
    pub async fn assert_idle(&mut self) {
        self.client.send(Message::to("q").body("marker")).await;
        let others = self.inbox.before("marker").await;
        assert!(others.is_empty(), "{} came: {:?}", others.len(), others[0]);
    }

    pub async fn await_pending(&self, count: usize) {
        let pending = "xdelay_pending_messages";
        self.sidecar.await_metric(pending, count).await;
    }
}
