//! A case is one test's connection to the gateway, the shim or the plugin, with names of its own there.

use std::env;

use lapin::options::{ExchangeBindOptions, ExchangeDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Confirmation, ErrorKind, ExchangeKind};
use tokio::sync::OnceCell;

use crate::support::*;

pub const DELAYED: &str = "x-delayed-message";
pub const DELAY_MS: i64 = 300;
pub const KEY: &str = "key";

pub struct Case {
    pub url: String,
    pub client: Client,
    /// This name is unique, also among earlier runs against the same broker.
    pub exchange: String,
    pub way: Way,
}

/// A way says what delays a case's messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Gateway,
    Shim,
    GatewayAndShim,
    Plugin,
}

/// This type holds the fields of an `exchange.declare`.
#[derive(Clone, Debug)]
pub struct Declare {
    pub kind: &'static str,
    pub options: ExchangeDeclareOptions,
    pub arguments: FieldTable,
}

/// This type says what became of a publish, a moment after it was sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Delivered,
    Held,
    /// The channel or the connection was closed with this code.
    Closed(u16),
}

impl Case {
    pub async fn new() -> Self {
        match (
            env::var("XDELAY_TEST_PLUGIN_URL"),
            env::var("XDELAY_TEST_WAY"),
        ) {
            (Ok(url), _) => Self::at(url, Way::Plugin).await,
            (_, Ok(name)) => {
                static SHARED: OnceCell<(Sidecar, String)> = OnceCell::const_new();
                let way = match &*name {
                    "shim" => Way::Shim,
                    "gateway-and-shim" => Way::GatewayAndShim,
                    _ => panic!("XDELAY_TEST_WAY is {name}"),
                };
                let start = async || {
                    let (rig, vhost) = match way {
                        Way::Shim => (ShimRig::new().await, None),
                        _ => {
                            let (rig, gateway) = ShimRig::with_gateway(&[]).await;
                            (rig, Some(gateway))
                        }
                    };
                    (rig.sidecar, vhost.unwrap_or(rig.vhost).keep().url())
                };
                Self::at(SHARED.get_or_init(start).await.1.clone(), way).await
            }
            _ => Self::at(gateway_url().await, Way::Gateway).await,
        }
    }

    pub async fn at(url: String, way: Way) -> Self {
        Self {
            client: Client::connect(&url).await,
            url,
            exchange: format!("case-{:016x}", fastrand::u64(..)),
            way,
        }
    }

    /// Returns a case with a delayed exchange of this routing type, and a queue bound to it by
    /// `KEY`.
    pub async fn routed(routing: &str) -> (Self, Inbox) {
        let case = Self::new().await;
        case.declare(Declare::delayed(routing)).await.unwrap();
        let inbox = case.inbox(KEY).await;
        (case, inbox)
    }

    pub fn expect<T>(&self, of_xdelay: T, of_plugin: T) -> T {
        match self.way {
            Way::Plugin => of_plugin,
            _ => of_xdelay,
        }
    }

    /// Works like `expect`, for a point in which the shim is like the plugin.
    pub fn expect_by_gateway<T>(&self, of_gateway: T, of_others: T) -> T {
        match self.way {
            Way::Gateway => of_gateway,
            _ => of_others,
        }
    }

    pub fn name(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.exchange)
    }

    /// Declares the exchange on a channel of its own, since a refusal closes the channel.
    pub async fn declare(&self, declare: Declare) -> Result<(), u16> {
        let channel = self.client.connection.create_channel().await.unwrap();
        declare.on(&channel, &self.exchange).await.map_err(code)
    }

    /// Consumes the queue `name(key)`, bound to the exchange by `key`.
    pub async fn inbox(&self, key: &str) -> Inbox {
        self.inbox_behind(&self.exchange, key).await
    }

    pub async fn inbox_behind(&self, exchange: &str, key: &str) -> Inbox {
        let queue = self.name(key);
        let inbox = self.client.inbox(&queue).await;
        self.client.bind(&queue, exchange, key).await;
        inbox
    }

    pub async fn bind_exchange(&self, source: &str, destination: &str) {
        let binding = self.client.channel.exchange_bind(
            destination.into(),
            source.into(),
            KEY.into(),
            ExchangeBindOptions::default(),
            FieldTable::default(),
        );
        binding.await.unwrap();
    }

    /// Publishes without the mandatory flag, since the plugin returns each mandatory message that
    /// it delays.
    pub fn message(&self, delay: impl Into<AMQPValue>) -> Message {
        let mut message = Message::to(KEY).through(&self.exchange);
        message.mandatory = false;
        message.header("x-delay", delay)
    }

    /// Sends a message that asks for `DELAY_MS`, and asserts that it comes next, and no sooner.
    pub async fn assert_delays(&self, inbox: &mut Inbox, message: Message) -> Arrival {
        let sent_ms = now_ms();
        self.client.send(message).await;
        assert_waited(inbox.next().await, sent_ms)
    }

    /// Sends a last message with a short delay, and returns everything that arrives before it.
    pub async fn drain(&self, inbox: &mut Inbox, delay_ms: i64) -> Vec<Arrival> {
        let marker = self.message(delay_ms).body("marker");
        self.client.send(marker).await;
        inbox.before("marker").await
    }

    /// Publishes on a connection of its own. A delay in `message` has to be long, or none.
    pub async fn fate(&self, inbox: &mut Inbox, message: Message) -> Fate {
        let publisher = Client::connect(&self.url).await;
        let confirm = async { publisher.publish(message).await?.await };
        match within("a confirm", confirm).await {
            Ok(outcome) => assert_eq!(outcome, Confirmation::Ack(None)),
            Err(error) => return Fate::Closed(code(error)),
        }
        match self.drain(inbox, 50).await.len() {
            0 => Fate::Held,
            1 => Fate::Delivered,
            copies => panic!("{copies} copies came"),
        }
    }
}

impl Declare {
    pub fn ordinary(kind: &'static str) -> Self {
        Self {
            kind,
            options: ExchangeDeclareOptions {
                durable: true,
                ..Default::default()
            },
            arguments: FieldTable::default(),
        }
    }

    pub fn delayed(routing: &str) -> Self {
        Self::ordinary(DELAYED).argument("x-delayed-type", text(routing))
    }

    pub fn passive(kind: &'static str) -> Self {
        Self::ordinary(kind).with(|options| options.passive = true)
    }

    pub fn argument(mut self, name: &str, value: impl Into<AMQPValue>) -> Self {
        self.arguments.insert(name.into(), value.into());
        self
    }

    pub fn with(mut self, change: impl FnOnce(&mut ExchangeDeclareOptions)) -> Self {
        change(&mut self.options);
        self
    }

    pub async fn on(self, channel: &lapin::Channel, name: &str) -> lapin::Result<()> {
        let kind = ExchangeKind::Custom(self.kind.into());
        let declaring = channel.exchange_declare(name.into(), kind, self.options, self.arguments);
        within("a declaration", declaring).await
    }
}

/// Asserts that `DELAY_MS` passed, and that the header says so.
#[track_caller]
pub fn assert_waited(arrival: Arrival, sent_ms: i64) -> Arrival {
    let waited_ms = arrival.at_ms() - sent_ms;
    assert!(waited_ms >= DELAY_MS, "after {waited_ms} ms: {arrival:?}");
    assert_eq!(delay_header(&arrival), -DELAY_MS);
    arrival
}

pub fn delay_header(arrival: &Arrival) -> i64 {
    match arrival.header("x-delay") {
        Some(AMQPValue::LongInt(number)) => (*number).into(),
        Some(AMQPValue::LongLongInt(number)) => *number,
        _ => arrival.header_text("x-delay").parse().unwrap(),
    }
}

/// Starts a gateway in front of the vhost's broker, and returns it with its address.
pub async fn start_gateway(vhost: &Vhost, args: &[&str]) -> (Sidecar, String) {
    let port = free_port();
    let listen = ["--gateway-listen".into(), format!("127.0.0.1:{port}")];
    let sidecar = Sidecar::on(vhost).args(listen).args(args).start().await;
    (sidecar, vhost.via(port).url())
}

async fn gateway_url() -> String {
    static SHARED: OnceCell<(Sidecar, String)> = OnceCell::const_new();
    if let Ok(url) = env::var("XDELAY_TEST_GATEWAY_URL") {
        return url;
    }
    let start = async || start_gateway(&Vhost::new().await.keep(), &[]).await;
    SHARED.get_or_init(start).await.1.clone()
}

pub fn code(error: lapin::Error) -> u16 {
    match error.kind() {
        ErrorKind::ProtocolError(refusal) => refusal.get_id(),
        _ => panic!("not a refusal: {error}"),
    }
}
