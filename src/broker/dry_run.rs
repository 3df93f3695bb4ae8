//! This file builds dry runs: publishes that ask the broker whether it would accept a message,
//! without delivering anything.
//!
//! A publish that the broker refuses closes its channel, and leaves the publishes ahead of it
//! enqueued but unconfirmed. Inside a transaction that is rolled back, the broker runs the same
//! checks and delivers nothing.
//!
//! Two things take effect before the commit, and a dry run avoids both. A recent-history exchange
//! keeps what it routes, and before RabbitMQ 4.2 a direct reply is sent at once.

use bytes::Bytes;

use crate::amqp::{Properties, Property, Publish, Value};

/// The shim gives a release no default delay at its target, and a dry run none anywhere.
/// `xdelay_shim_channel.erl` has the same two numbers.
const RELEASE_TICKET: u16 = 0xD1A7;
const DRY_RUN_TICKET: u16 = 0xD1A8;

const NO_HISTORY: &str = "x-recent-history-no-store";
/// Most dry runs have these encoded properties: the [`NO_HISTORY`] header set to true, and nothing
/// else.
const PLAIN_PROPERTIES: &[u8] = b"\x20\0\0\0\0\x1c\x19x-recent-history-no-storet\x01";
const DIRECT_REPLY_PREFIX: &[u8] = b"amq.rabbitmq.reply-to.";

/// A `DryRun` has the parts of a publish that the broker may object to, apart from the body's size.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DryRun {
    pub exchange: Bytes,
    pub routing_key: Bytes,
    /// The encoded properties never include `x-delay`, because the delayed-message plugin delivers
    /// such a message despite the rollback.
    pub properties: Bytes,
}

impl DryRun {
    pub fn new(exchange: &[u8], routing_key: &[u8], message: &Properties<'_>) -> Self {
        let copies = message
            .headers
            .0
            .iter()
            .filter(|(name, _)| matches!(*name, b"CC" | b"BCC"));
        let copies: Vec<_> = copies
            .map(|(name, keys)| (*name, without_direct_replies(exchange, keys)))
            .collect();
        let user = message.get(Property::UserId);
        // A short numeric expiration is left out, because every broker accepts it and publishers
        // vary it from message to message.
        let plain = |it: &&[u8]| (1..=9).contains(&it.len()) && it.iter().all(u8::is_ascii_digit);
        let expiration = message.get(Property::Expiration).filter(|it| !plain(it));

        let properties = if copies.is_empty() && user.is_none() && expiration.is_none() {
            Bytes::from_static(PLAIN_PROPERTIES)
        } else {
            let mut properties = Properties::default();
            properties.headers.0 = copies;
            properties.headers.set(NO_HISTORY, Value::new(b't', &[1]));
            for (property, data) in [(Property::UserId, user), (Property::Expiration, expiration)] {
                data.inspect(|data| properties.set(property, *data));
            }
            properties.encode().into()
        };
        let address = Bytes::from([exchange, routing_key].concat());
        Self {
            exchange: address.slice(..exchange.len()),
            routing_key: address.slice(exchange.len()..),
            properties,
        }
    }

    /// Returns the method that sends the dry run.
    pub fn dry_run_method(&self) -> Publish<'_> {
        Publish {
            ticket: DRY_RUN_TICKET,
            routing_key: without_direct_reply(&self.exchange, &self.routing_key),
            ..self.publish_method()
        }
    }

    /// Returns the method that sends the real message.
    pub fn publish_method(&self) -> Publish<'_> {
        Publish {
            ticket: RELEASE_TICKET,
            ..Publish::to(&self.exchange, &self.routing_key)
        }
    }
}

/// Cuts the last byte off a direct reply address. The address ends in a secret, so the broker
/// parses the shortened one in the same way, but it reaches nobody.
fn without_direct_reply<'a>(exchange: &[u8], key: &'a [u8]) -> &'a [u8] {
    let is_direct_reply = exchange.is_empty() && key.starts_with(DIRECT_REPLY_PREFIX);
    match key.split_last() {
        Some((last, rest)) if is_direct_reply && last.is_ascii() => rest,
        _ => key,
    }
}

/// Applies [`without_direct_reply`] to each routing key of a `CC` or `BCC` header.
fn without_direct_replies<'a>(exchange: &[u8], keys: &Value<'a>) -> Value<'a> {
    let Some(mut items) = exchange.is_empty().then(|| keys.as_array()).flatten() else {
        return keys.clone();
    };
    for item in &mut items {
        if let Some(key) = item.as_bytes() {
            *item = Value::new(item.kind, without_direct_reply(exchange, key).to_vec());
        }
    }
    Value::array(&items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dry_run_names_no_direct_reply_address() {
        let address = b"amq.rabbitmq.reply-to.channel.secret";
        let mut message = Properties::default();
        message
            .headers
            .set("CC", Value::array(&[Value::text(address)]));
        let dry_run = DryRun::new(b"", address, &message);
        assert_eq!(dry_run.publish_method().routing_key, address);
        assert_ne!(dry_run.dry_run_method().routing_key, address);
        let mut parts = dry_run.properties.windows(address.len());
        assert!(parts.all(|it| it != address));
    }
}
