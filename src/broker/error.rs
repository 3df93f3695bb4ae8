//! This file defines the error of a request to the broker, and the advice that its text gives.

use crate::amqp::{Close, Malformed};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BrokerError {
    /// The broker refused a request, and closed only the channel that made it.
    #[error("the broker refused: {}{}", .0.text.escape_debug().to_string().replace("\\'", "'"), advice(.0))]
    ChannelClosed(Close),
    /// The broker closed the connection.
    #[error("the broker closed the connection: {}{}", .0.text, advice(.0))]
    ConnectionClosed(Close),
    /// The connection, channel or consumer is gone or could not be had, and the broker gave no
    /// reply code.
    #[error("{0}")]
    Lost(String),
}

impl BrokerError {
    /// Returns the broker's reply if something that the sidecar sent may be the cause. That
    /// excludes a connection closed with 320, for a shutdown or by an operator, or with 530, for a
    /// limit or a missing vhost.
    pub fn refusal(&self) -> Option<&Close> {
        match self {
            Self::ChannelClosed(close) => Some(close),
            Self::ConnectionClosed(close) => Some(close).filter(|it| !matches!(it.code, 320 | 530)),
            Self::Lost(_) => None,
        }
    }
}

impl From<Malformed> for BrokerError {
    fn from(error: Malformed) -> Self {
        Self::Lost(error.to_string())
    }
}

impl From<std::io::Error> for BrokerError {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(error.to_string())
    }
}

/// Returns what an operator can do about a close, as text to append to the error.
fn advice(close: &Close) -> String {
    if let Some(limit) = close.limit() {
        return format!(". {}", limit.advice());
    }
    let advice = match close.code {
        403 if close.text.contains("Login") => " Check the user name and password in --amqp-url",
        403 => ". Give the user of --amqp-url that permission",
        530 if close.is_vhost_refused() => {
            ". Create the vhost, and give the user of --amqp-url permissions in it"
        }
        406 if close.text.contains("inequivalent") => ". Delete it, and xdelay declares its own",
        _ => "",
    };
    advice.into()
}
