//! Builds the reply that tells the sender of a cancel what became of it.

use bytes::Bytes;

use super::ingress::Ingress;
use crate::amqp::{Content, Properties, Property, Value};
use crate::message::headers::out;
use crate::message::{Message, Route};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CancelOutcome {
    /// The message was not delivered, and will not be.
    Cancelled,
    /// The broker may have the message already, so nothing was changed.
    TooLate,
    NotFound,
}

/// A cancel's `reply_to` and `correlation_id` say where its reply goes.
#[derive(Debug)]
pub(super) struct ReplyTo {
    pub queue: Bytes,
    correlation_id: Option<Bytes>,
}

impl CancelOutcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cancelled => "cancelled",
            Self::TooLate => "too-late",
            Self::NotFound => "not-found",
        }
    }
}

impl ReplyTo {
    /// Returns `None` if the cancel asks for no reply, or names a queue that it may not use.
    pub fn of(properties: &Properties<'_>, ingress: Ingress) -> Option<Self> {
        let owned = |property| properties.get(property).map(Bytes::copy_from_slice);
        Some(Self {
            queue: owned(Property::ReplyTo).filter(|queue| ingress.may_reply_to(queue))?,
            correlation_id: owned(Property::CorrelationId),
        })
    }

    /// Returns the reply as a message for the default exchange.
    pub fn reply(&self, id: &[u8], outcome: CancelOutcome) -> Message {
        let outcome = outcome.as_str().as_bytes();
        let mut properties = Properties::default();
        properties.set(Property::ContentType, b"text/plain");
        if let Some(correlation_id) = &self.correlation_id {
            properties.set(Property::CorrelationId, &**correlation_id);
        }
        properties.headers.set(out::ID, Value::text(id));
        properties.headers.set(out::OUTCOME, Value::text(outcome));
        let content = Content {
            properties: properties.encode().into(),
            body: outcome.into(),
        };
        let mut reply = Message::new(self.queue.clone(), content);
        reply.envelope.route = Route::Reply;
        reply
    }
}
