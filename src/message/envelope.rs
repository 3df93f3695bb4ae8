//! A message in the form that the store keeps, as bytes of which it reads only the scope of the id.
//!
//! The encoding is postcard, and part of the store's format: fields and variants keep their
//! order, and new variants go last.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::amqp::{Content, Malformed};
use crate::encoding::encode_with_tail;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Envelope {
    pub route: Route,
    pub routing_key: Bytes,
    pub max_lateness_ms: Option<u64>,
    /// Why the last release failed, if one did.
    pub failure: Option<Box<Failure>>,
    /// As published. The headers are rewritten at release.
    pub properties: Bytes,
    pub body: Bytes,
}

/// How a message reaches its destination.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    /// Published to the target exchange.
    #[default]
    Exchange,
    /// Sent to one queue alone. The target is the exchange that it first came through.
    Queue {
        name: String,
        /// Which retry this is, on the retry road.
        attempt: Option<u32>,
    },
    /// The sidecar's answer to a cancel: sent once, as it is.
    Reply,
    /// Published to the target exchange. It has an id, and a binding brought it from `source` to the
    /// target's front.
    Bound { source: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: Reason,
    pub error: String,
    /// Releases that have failed, at the current target.
    pub attempts: u32,
    /// The exchange and the time that the publisher asked for. The store's have moved on.
    pub exchange: String,
    pub due_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Invalid,
    Unroutable,
    NoExchange,
    Refused,
    Nacked,
    TooLate,
    RetriesExhausted,
    Expired,
    Maxlen,
    #[serde(rename = "delivery_limit")]
    DeliveryLimit,
    Unreadable,
}

impl Reason {
    pub const ALL: [Self; 11] = [
        Self::Invalid,
        Self::Unroutable,
        Self::NoExchange,
        Self::Refused,
        Self::Nacked,
        Self::TooLate,
        Self::RetriesExhausted,
        Self::Expired,
        Self::Maxlen,
        Self::DeliveryLimit,
        Self::Unreadable,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Invalid => "invalid",
            Self::Unroutable => "unroutable",
            Self::NoExchange => "no-exchange",
            Self::Refused => "refused",
            Self::Nacked => "nacked",
            Self::TooLate => "too-late",
            Self::RetriesExhausted => "retries-exhausted",
            Self::Expired => "expired",
            Self::Maxlen => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
            Self::Unreadable => "unreadable",
        }
    }
}

impl Envelope {
    pub fn new(routing_key: Bytes, content: Content) -> Self {
        Self {
            routing_key,
            properties: content.properties,
            body: content.body,
            ..Self::default()
        }
    }

    pub fn encode(mut self) -> Bytes {
        let body = std::mem::take(&mut self.body);
        encode_with_tail(&self, body)
    }

    /// The body is shared with `payload`, and not copied.
    pub fn decode(payload: &Bytes) -> Result<Self, Malformed> {
        let (route, routing_key, max_lateness_ms, failure, properties, body) =
            postcard::from_bytes(payload)
                .map_err(|_| Malformed("a stored message is unreadable"))?;
        Ok(Self {
            route,
            routing_key,
            max_lateness_ms,
            failure,
            properties,
            body: payload.slice_ref(body),
        })
    }

    /// What an id is unique in, beside its target, given an encoded envelope or its first kilobyte.
    /// It is empty if the bytes are unreadable.
    ///
    /// The scope is the routing key. For [`Route::Bound`] it also has the source exchange, because
    /// whoever may write only there must not cancel or replace a message that came another way.
    pub fn id_scope_in(payload: &[u8]) -> &[u8] {
        match postcard::take_from_bytes::<(Route, &[u8])>(payload) {
            Ok(((Route::Bound { .. }, _), rest)) => &payload[..payload.len() - rest.len()],
            Ok(((_, routing_key), _)) => routing_key,
            Err(_) => &[],
        }
    }

    /// What [`Self::id_scope_in`] gives for this envelope.
    pub fn id_scope(&self) -> Bytes {
        if !matches!(self.route, Route::Bound { .. }) {
            return self.routing_key.clone();
        }
        let address = Self {
            route: self.route.clone(),
            routing_key: self.routing_key.clone(),
            ..Self::default()
        };
        let payload = address.encode();
        payload.slice_ref(Self::id_scope_in(&payload))
    }

    /// The due time that the publisher asked for, given the one in the store.
    pub fn first_due_ms(&self, stored_due_ms: u64) -> u64 {
        self.failure
            .as_ref()
            .map_or(stored_due_ms, |failure| failure.due_ms)
    }
}
