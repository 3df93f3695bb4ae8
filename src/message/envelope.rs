//! Defines a message as the sidecar stores it: an [`Envelope`], and a body that is kept apart.
//!
//! An encoded envelope is part of the stores' formats. It is [`VERSION`] or [`REPEATING`], followed in
//! postcard by the protocol, the route, the routing key, a list of optional [`Field`]s and the
//! properties. A new field is a new variant of [`Field`], and needs no migration. Variants keep
//! their order in every type here, and new ones go last.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::repeat::{NextRun, Repeat};
use crate::amqp::{Content, Malformed};
use crate::stored_encoding::encode;

/// This byte starts every envelope. A payload of version 0.2 starts with a route, which is below 4.
const VERSION: u8 = 0x81;
/// This byte takes the place of [`VERSION`] if the envelope has a [`Repeat`], so that a store can tell
/// a schedule without decoding it. A query of the PostgreSQL store has the same number.
const REPEATING: u8 = 0x82;
/// A smaller body is copied, because it may be a slice that would keep a much larger buffer alive.
const UNCOPIED_BODY_BYTES: usize = 512 << 10;

const UNREADABLE: Malformed = Malformed("a stored message is unreadable");

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub envelope: Envelope,
    pub body: Bytes,
}

/// The envelope holds all of a message but its body, its target, its due time and its id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub protocol: Protocol,
    pub route: Route,
    pub routing_key: Bytes,
    pub max_lateness_ms: Option<u64>,
    /// This is true if the broker itself has routed the message to its target, a delayed exchange.
    /// The message may then enter that exchange even if it is internal.
    pub is_from_shim: bool,
    pub group: Option<Bytes>,
    /// The message is the run of a schedule that has this number.
    pub run: Option<u64>,
    /// A run has the schedule for as long as the following run is still to be stored.
    pub repeat: Option<Box<Repeat>>,
    /// The failure says why the last release failed, if one did.
    pub failure: Option<Box<Failure>>,
    /// The properties are stored as they were published. Release rewrites the headers.
    pub properties: Bytes,
}

/// The protocol says how a message's properties and body are encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    #[default]
    Amqp091,
}

/// An optional field of an envelope takes no bytes while it is absent. An envelope with a field
/// that this version does not know is unreadable, so that a retry cannot silently drop the field.
#[derive(Serialize, Deserialize)]
enum Field {
    MaxLatenessMs(u64),
    Failure(Box<Failure>),
    FromShim,
    Group(Bytes),
    Run(u64),
    Repeat(Box<Repeat>),
}

/// A route says how a message reaches its destination.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    /// The message is published to the target exchange.
    #[default]
    Exchange,
    /// The message is sent to one queue alone. Its target is the exchange that it first came
    /// through.
    Queue {
        name: String,
        /// The attempt numbers the retries of a message that came through the retry exchange.
        attempt: Option<u32>,
    },
    /// The message is the sidecar's reply to a cancel. It is sent once, with its headers unchanged.
    Reply,
    /// The message is published to the target exchange. It has an id, and came from the
    /// exchange `source` by a binding or, with the shim, by dead-lettering.
    Bound { source: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: Reason,
    pub error: String,
    /// This many releases to the current target have failed.
    pub attempts: u32,
    /// These fields keep the exchange and the due time that the publisher asked for, because a
    /// retry or a dead letter changes the ones in the record.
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
    OverQuota,
}

impl Reason {
    pub const ALL: [Self; 12] = [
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
        Self::OverQuota,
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
            Self::OverQuota => "over-quota",
        }
    }
}

impl Message {
    pub fn new(routing_key: Bytes, content: Content) -> Self {
        let envelope = Envelope {
            routing_key,
            properties: content.properties,
            ..Envelope::default()
        };
        let body = content.body;
        Self { envelope, body }
    }

    /// Returns the encoded envelope and the body. Neither keeps the buffer of a socket alive.
    pub fn encode(self) -> (Bytes, Bytes) {
        let body = match self.body.len() >= UNCOPIED_BODY_BYTES && self.body.is_unique() {
            true => Vec::from(self.body).into_boxed_slice().into(),
            false => Bytes::copy_from_slice(&self.body),
        };
        (self.envelope.encode(), body)
    }
}

impl Envelope {
    pub fn encode(self) -> Bytes {
        let version = self.repeat.as_ref().map_or(VERSION, |_| REPEATING);
        let max_lateness = self.max_lateness_ms.map(Field::MaxLatenessMs);
        let fields = Vec::from_iter(
            max_lateness
                .into_iter()
                .chain(self.failure.map(Field::Failure))
                .chain(self.is_from_shim.then_some(Field::FromShim))
                .chain(self.group.map(Field::Group))
                .chain(self.run.map(Field::Run))
                .chain(self.repeat.map(Field::Repeat)),
        );
        let address = (self.route, self.routing_key);
        encode(&(version, self.protocol, address, fields, self.properties)).into()
    }

    /// Decodes an envelope without copying its routing key or its properties.
    pub fn decode(encoded: &Bytes) -> Result<Self, Malformed> {
        let [VERSION | REPEATING, value @ ..] = &**encoded else {
            return Err(UNREADABLE);
        };
        let (protocol, route, routing_key, fields, properties): (_, _, _, Vec<Field>, _) =
            postcard::from_bytes(value).map_err(|_| UNREADABLE)?;
        let mut envelope = Self {
            protocol,
            route,
            routing_key: encoded.slice_ref(routing_key),
            properties: encoded.slice_ref(properties),
            ..Self::default()
        };
        for field in fields {
            match field {
                Field::MaxLatenessMs(limit_ms) => envelope.max_lateness_ms = Some(limit_ms),
                Field::Failure(failure) => envelope.failure = Some(failure),
                Field::FromShim => envelope.is_from_shim = true,
                Field::Group(group) => envelope.group = Some(group),
                Field::Run(number) => envelope.run = Some(number),
                Field::Repeat(repeat) => envelope.repeat = Some(repeat),
            }
        }
        Ok(envelope)
    }

    /// Converts a payload of version 0.2, which holds a whole message, to an encoded envelope and a
    /// body. An unreadable payload becomes an unreadable envelope, so that none of its bytes is
    /// lost.
    pub fn split_legacy_payload(payload: &Bytes) -> (Bytes, Bytes) {
        let Ok((route, routing_key, max_lateness_ms, failure, properties, body)) =
            postcard::from_bytes(payload)
        else {
            return (payload.clone(), Bytes::new());
        };
        let envelope = Self {
            protocol: Protocol::Amqp091,
            route,
            routing_key: payload.slice_ref(routing_key),
            max_lateness_ms,
            failure,
            properties: payload.slice_ref(properties),
            ..Self::default()
        };
        (envelope.encode(), payload.slice_ref(body))
    }

    /// Returns true if the encoded envelope has a [`Repeat`].
    pub fn repeats_in(encoded: &[u8]) -> bool {
        encoded.first() == Some(&REPEATING)
    }

    /// Returns the scope that an id is unique in, beside its target. The scope is empty if the
    /// encoded envelope is unreadable.
    ///
    /// The scope is the routing key. For [`Route::Bound`] it also has the source exchange, because
    /// whoever may write only there must not cancel or replace a message that came another way.
    pub fn id_scope_in(encoded: &[u8]) -> &[u8] {
        let [VERSION | REPEATING, _protocol, address @ ..] = encoded else {
            return &[];
        };
        match postcard::take_from_bytes::<(Route, &[u8])>(address) {
            Ok(((Route::Bound { .. }, _), rest)) => &address[..address.len() - rest.len()],
            Ok(((_, routing_key), _)) => routing_key,
            Err(_) => &[],
        }
    }

    /// Returns what [`Self::id_scope_in`] would return for this envelope once it is encoded.
    pub fn id_scope(&self) -> Bytes {
        match self.route {
            Route::Bound { .. } => encode(&(&self.route, &self.routing_key)).into(),
            _ => self.routing_key.clone(),
        }
    }

    /// Returns false for a retry, an intercepted message and a reply, which go to one queue.
    pub fn goes_to_exchange(&self) -> bool {
        matches!(self.route, Route::Exchange | Route::Bound { .. })
    }

    /// Returns the run that follows this one, if the message is a schedule that goes on. A run that
    /// is certain not to have been sent does not count, and leaves its number to the next.
    pub fn next_run(&self, counts: bool, now_ms: u64, policy_spread_ms: u64) -> Option<NextRun> {
        let number = self.run?.saturating_add(counts.into());
        self.repeat
            .as_ref()?
            .following(number, now_ms, policy_spread_ms)
    }

    /// Returns the due time that the publisher asked for, given the due time in the record.
    pub fn first_due_ms(&self, stored_due_ms: u64) -> u64 {
        self.failure
            .as_ref()
            .map_or(stored_due_ms, |failure| failure.due_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound_envelope() -> Envelope {
        Envelope {
            route: Route::Bound {
                source: "in".into(),
            },
            routing_key: "key".into(),
            max_lateness_ms: Some(5),
            properties: "\0\0".into(),
            ..Envelope::default()
        }
    }

    #[test]
    fn a_message_of_any_size_comes_back_as_its_envelope_and_its_body() {
        for size in [0, 1, UNCOPIED_BODY_BYTES] {
            let (envelope, body) = (bound_envelope(), vec![7; size].into());
            let (encoded, body) = Message { envelope, body }.encode();
            assert_eq!(encoded, b"\x81\0\x03\x02in\x03key\x01\0\x05\x02\0\0"[..]);
            assert_eq!(Envelope::decode(&encoded), Ok(bound_envelope()));
            assert!(body == vec![7; size]);
        }
    }

    #[test]
    fn an_unknown_version_protocol_or_field_is_unreadable() {
        for index in [0, 1, 11] {
            let mut encoded = bound_envelope().encode().to_vec();
            encoded[index] = 0x7f;
            assert_eq!(Envelope::decode(&encoded.into()), Err(UNREADABLE));
        }
    }

    #[test]
    fn a_legacy_payload_keeps_its_fields_its_body_and_the_scope_of_its_id() {
        let payload = Bytes::from_static(b"\x03\x02in\x03key\x01\x05\0\x02\0\0\x04body");
        let (encoded, body) = Envelope::split_legacy_payload(&payload);
        assert_eq!(Envelope::decode(&encoded), Ok(bound_envelope()));
        assert_eq!(body, "body");
        assert_eq!(Envelope::id_scope_in(&encoded), bound_envelope().id_scope());

        let cut_short = payload.slice(..9);
        assert_eq!(
            Envelope::split_legacy_payload(&cut_short),
            (cut_short, Bytes::new())
        );
    }
}
