//! Names the ways in, and says where their rules differ.

use crate::names;

/// An ingress is a way by which messages come into the store.
///
/// Beside the differences in the methods below, the ways in differ in these points:
///
/// - An invalid message is refused where somebody waits for an answer: at the gateway, over HTTP, in a replay
///   and in an import. Elsewhere the broker has confirmed it already, so it becomes a dead letter.
/// - Only the gateway and the HTTP API limit a message's size, because only their publishers can still be told. For the
///   other ways in, release finds out whether the broker takes the message.
/// - A retry, an import and most replays do not read the `x-delay*` headers or apply `--max-delay`,
///   because those headers were acted on when the message first came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ingress {
    /// The message was published to the `x-delayed` exchange or queue.
    Intake,
    /// The message came to the front of its target exchange.
    Front,
    /// The shim routed the message to one of its queues.
    Shim {
        /// The shim has found that the publisher may write to the default exchange.
        may_reply_anywhere: bool,
        /// The message was published straight to its exchange, over AMQP 0-9-1.
        is_from_channel: bool,
    },
    /// A user's queue dead-lettered the message to the retry exchange.
    Retry,
    /// The message was in one of the sidecar's queues, but is unreadable or of unknown origin.
    Unknown,
    /// A RabbitMQ policy removed the message from the dead-letter queue.
    DeadLetterQueue,
    /// A client published the message through the gateway.
    Gateway,
    /// The message bypassed the gateway, which then intercepted it on its way to a consumer.
    Intercepted,
    /// A caller sent the message to the HTTP API.
    Http,
    /// An operator replays a dead letter.
    Replay,
    /// An operator imports an export.
    Import,
}

impl Ingress {
    /// Returns true if the way in has the broker check `CC`, `BCC` and `expiration` in a dry run.
    /// The gateway does that, so that its clients get the broker's own error texts.
    pub(super) fn has_dry_run(self) -> bool {
        self == Self::Gateway
    }

    /// Returns true if a cancel comes through the broker's queues. If its message is delivered
    /// again, such a cancel is delivered again behind it, so it need not wait for the message's
    /// ack.
    pub(super) fn is_queued(self) -> bool {
        matches!(self, Self::Intake | Self::Front | Self::Shim { .. })
    }

    /// Returns false for messages that the metrics counted when they first came in.
    pub(super) fn is_counted(self) -> bool {
        !matches!(self, Self::DeadLetterQueue | Self::Replay | Self::Import)
    }

    /// Returns true if the sidecar may send the outcome of a cancel to this queue.
    ///
    /// A front's user need not have any right to the default exchange, and must not borrow the
    /// sidecar's. Such a user gets a reply only in a queue that the broker has named, since only
    /// its owner is likely to know that name. The gateway and the shim check the client's own
    /// right instead.
    pub(super) fn may_reply_to(self, queue: &[u8]) -> bool {
        match self {
            Self::Front
            | Self::Shim {
                may_reply_anywhere: false,
                ..
            } => queue.starts_with(b"amq."),
            _ => !queue.is_empty() && !names::is_own(queue),
        }
    }
}
