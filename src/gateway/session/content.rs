//! Tracks the message whose frames are arriving on a channel, from its method to its last frame.

use bytes::Bytes;

use super::body::PartialBody;
use super::interrupt::Interrupt;
use crate::accept::Entry;
use crate::amqp::Frame;

/// A channel has one content state for publishes and one for deliveries.
#[derive(Default)]
pub enum ContentState<T> {
    #[default]
    Idle,
    /// The method frame is kept until the header frame shows where the message goes.
    AwaitingHeader(Frame),
    /// The message is forwarded to the other peer, and this many body bytes are still to come.
    Forwarding(u64),
    /// The message is collected for the store.
    Collecting(Box<T>),
}

/// A held publish goes to the store instead of the broker, once its body is complete.
pub struct HeldPublish {
    pub entry: Entry,
    pub body: PartialBody,
}

/// An intercepted delivery goes to the store instead of the client, once its body is complete.
pub struct InterceptedDelivery {
    /// This is the delivery tag, unless the client consumes without acks.
    pub tag_to_ack: Option<u64>,
    pub is_get: bool,
    pub entry: Entry,
    pub body: PartialBody,
}

impl<T> ContentState<T> {
    /// Returns the state after `part` bytes of the `left` that remained have been forwarded.
    pub fn after(left: u64, part: usize) -> Result<Self, Interrupt> {
        match left.checked_sub(part as u64) {
            Some(0) => Ok(Self::Idle),
            Some(left) => Ok(Self::Forwarding(left)),
            None => Err(Interrupt::body_too_long()),
        }
    }

    /// Lets `push` add a frame to the message that is being collected. Returns the message and its
    /// body once the body is complete.
    pub fn collect(
        &mut self,
        push: impl FnOnce(&mut T) -> Result<Option<Bytes>, Interrupt>,
    ) -> Result<Option<(Box<T>, Bytes)>, Interrupt> {
        let Self::Collecting(message) = self else {
            return Err(Interrupt::out_of_order());
        };
        Ok(push(message)?.and_then(|body| match std::mem::take(self) {
            Self::Collecting(message) => Some((message, body)),
            _ => None,
        }))
    }
}
