//! Tracks the message whose frames are arriving on a channel, from its method to its last frame.

use bytes::Bytes;

use super::body::PartialBody;

use super::interrupt::Interrupt;
use crate::accept::Entry;
use crate::amqp::Frame;

/// The message that is on its way in one direction.
#[derive(Debug, Default)]
pub enum ContentState<T> {
    #[default]
    Idle,
    /// Its method is kept back until its header says where it goes.
    AwaitingHeader(Frame),
    /// It goes on to the other peer, and this much of its body is still to come.
    Forwarding(u64),
    /// It goes to the store.
    Collecting(T),
}

/// A publish that will be stored, once its body is whole.
#[derive(Debug)]
pub struct HeldPublish {
    pub entry: Entry,
    pub body: PartialBody,
}

/// A delivery that the client does not get.
#[derive(Debug)]
pub struct InterceptedDelivery {
    /// This is the delivery tag, unless the client consumes without acks.
    pub tag_to_ack: Option<u64>,
    pub is_get: bool,
    pub entry: Entry,
    pub body: PartialBody,
}

impl<T> ContentState<T> {
    /// The state once `part` more bytes of a passing body have gone on.
    pub fn after(left: u64, part: usize) -> Result<Self, Interrupt> {
        match left.checked_sub(part as u64) {
            Some(0) => Ok(Self::Idle),
            Some(left) => Ok(Self::Forwarding(left)),
            None => Err(Interrupt::body_too_long()),
        }
    }

    /// Lets `push` add a frame to the message that is being taken. Gives the message and its body
    /// once that is whole.
    pub fn collect(
        &mut self,
        push: impl FnOnce(&mut T) -> Result<Option<Bytes>, Interrupt>,
    ) -> Result<Option<(T, Bytes)>, Interrupt> {
        let Self::Collecting(message) = self else {
            return Err(Interrupt::out_of_order());
        };
        Ok(push(message)?.and_then(|body| match std::mem::take(self) {
            Self::Collecting(message) => Some((message, body)),
            _ => None,
        }))
    }
}
