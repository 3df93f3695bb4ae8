//! Turns the errors of the broker and the store into the close that a client gets.

use crate::amqp::Close;
use crate::broker::BrokerError;
use crate::gateway::methods::ReplyCode;
use crate::store::StoreError;

pub const ACCESS_REFUSED: u16 = 403;
pub const NOT_FOUND: u16 = 404;

/// Why an errand did not get to its end.
pub enum TaskError {
    /// The client's channel is closed with this.
    Refused(Close),
    /// The client's connection is.
    Failed(Close),
}

impl From<Close> for TaskError {
    fn from(close: Close) -> Self {
        Self::Refused(close)
    }
}

impl From<StoreError> for TaskError {
    fn from(error: StoreError) -> Self {
        Self::Failed(store_failed(&error))
    }
}

/// For what the sidecar does with its own user.
impl From<BrokerError> for TaskError {
    fn from(fault: BrokerError) -> Self {
        match fault {
            BrokerError::ChannelClosed(close) if close.code != ACCESS_REFUSED => {
                Self::Refused(close)
            }
            BrokerError::ChannelClosed(close)
            | BrokerError::ConnectionClosed(
                close @ Close {
                    code: 403 | 530, ..
                },
            ) => {
                let cause = format_args!("xdelay's own broker user lacks a right: {}", close.text);
                Self::Refused(ReplyCode::AccessRefused.because(cause))
            }
            fault => {
                tracing::warn!("the gateway cannot change the broker's topology: {fault}");
                Self::Failed(ReplyCode::ConnectionForced.because("xdelay has lost the broker"))
            }
        }
    }
}

/// The cause is for the operator, and may name the store's host.
pub fn store_failed(error: &StoreError) -> Close {
    tracing::warn!("the gateway cannot store: {error}");
    ReplyCode::InternalError.because("xdelay's store failed: send again what was not confirmed")
}
