//! Turns the errors of the broker and the store into the close that a client gets.

use crate::amqp::Close;
use crate::amqp::methods::ReplyCode;
use crate::broker::BrokerError;
use crate::store::StoreError;

pub const ACCESS_REFUSED: u16 = 403;
pub const NOT_FOUND: u16 = 404;

/// This error ends a control task early.
pub enum TaskError {
    /// The client's channel is closed with this error.
    Refused(Close),
    /// The client's whole connection is closed with this error.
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

/// This conversion is for the requests that xdelay makes as its own user.
impl From<BrokerError> for TaskError {
    fn from(error: BrokerError) -> Self {
        match error {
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
            error => {
                tracing::warn!("the gateway cannot change the broker's topology: {error}");
                Self::Failed(ReplyCode::ConnectionForced.because("xdelay has lost the broker"))
            }
        }
    }
}

/// Logs a failure of the store, and returns the close for the client. The close leaves out the
/// cause, which may name the store's host.
pub fn store_failed(error: &StoreError) -> Close {
    tracing::warn!("the gateway cannot store: {error}");
    ReplyCode::InternalError.because("xdelay's store failed: send again what was not confirmed")
}
