//! The sidecar's own connections to RabbitMQ.

pub mod canary;
mod channel;
mod checker;
mod control;
mod endpoint;
mod handshake;
mod link;
mod liveness;
pub mod marks;
pub mod methods;
mod monitor;
mod outlet;
mod pool;
mod probe;
mod receiver;
mod renewal;
mod session;
pub mod topology;
mod url;

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

pub use crate::tls::{certificates, private_key, tls_provider};
pub use channel::{Channel, Delivered, Event};
pub use checker::Checker;
pub use control::Controls;
pub use endpoint::{Endpoint, Node, Stream, TlsFiles, is_about_one_node, on_node};
pub use handshake::Terms;
pub use link::Link;
pub use liveness::Liveness;
pub use outlet::{Outlet, Outlets};
pub use pool::{Lease, Need, Pool};
pub use probe::Probe;
pub use receiver::Receiver;
pub use session::Session;
pub use url::Url;

use crate::amqp::{Close, Malformed};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The broker refused something, and closed that channel alone.
    #[error("the broker refused: {}{}", .0.text.escape_debug().to_string().replace("\\'", "'"), advice(.0))]
    Channel(Close),
    /// The broker closed the connection.
    #[error("the broker closed the connection: {}{}", .0.text, advice(.0))]
    Connection(Close),
    /// No connection, and no word from the broker.
    #[error("{0}")]
    Lost(String),
}

impl Fault {
    /// The broker's words, if something that was sent may be the cause. A shutdown or an operator
    /// gives 320, and a limit or a missing vhost gives 530.
    pub fn refusal(&self) -> Option<&Close> {
        match self {
            Self::Channel(close) => Some(close),
            Self::Connection(close) => Some(close).filter(|it| !matches!(it.code, 320 | 530)),
            Self::Lost(_) => None,
        }
    }
}

impl From<Malformed> for Fault {
    fn from(error: Malformed) -> Self {
        Self::Lost(error.to_string())
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(error.to_string())
    }
}

/// The pauses between attempts to connect. It never ends.
pub fn backoff() -> impl Iterator<Item = Duration> + Send {
    let pauses = ExponentialBuilder::new().with_jitter().without_max_times();
    let pauses = pauses.with_min_delay(Duration::from_millis(50));
    pauses.with_max_delay(Duration::from_secs(2)).build()
}

fn advice(close: &Close) -> String {
    if let Some(limit) = close.limit() {
        return format!(". {}", limit.advice());
    }
    let advice = match close.code {
        403 if close.text.contains("Login") => " Check the user name and password in --amqp-url",
        403 => ". Give the user of --amqp-url that permission",
        530 if close.refuses_vhost() => {
            ". Create the vhost, and give the user of --amqp-url permissions in it"
        }
        406 if close.text.contains("inequivalent") => ". Delete it, and xdelay declares its own",
        _ => "",
    };
    advice.into()
}
