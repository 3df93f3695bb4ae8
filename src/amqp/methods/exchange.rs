//! This file reads and writes the methods that declare, delete, bind and unbind exchanges.
//!
//! Arguments stay encoded, so the gateway passes on exactly the table that the client sent.

use bytes::Bytes;

use super::encoding::{OwnedMethod, read_bits, read_id};
use super::id::{self, MethodId};
use crate::amqp::frame::Frame;
use crate::amqp::primitives::Malformed;

/// These are the fields of `exchange.declare`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declare {
    pub name: Bytes,
    pub kind: Bytes,
    pub passive: bool,
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: Bytes,
}

/// These are the fields of `exchange.delete`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delete {
    pub name: Bytes,
    pub if_unused: bool,
}

/// These are the fields of `exchange.bind` and of `exchange.unbind`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub destination: Bytes,
    pub source: Bytes,
    pub routing_key: Bytes,
    pub arguments: Bytes,
}

/// An `ExchangeMethod` is a request of the `exchange` class, without its `no-wait` bit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExchangeMethod {
    Declare(Declare),
    Delete(Delete),
    Bind(Binding),
    Unbind(Binding),
}

impl ExchangeMethod {
    /// Returns the method, and the id of the reply that the client waits for. A client that has set
    /// `no-wait` waits for none.
    pub fn parse(frame: &Frame) -> Result<(Self, Option<MethodId>), Malformed> {
        let (id, mut fields) = read_id(frame)?;
        fields.u16()?;
        let name = without_line_breaks(fields.short_string()?);
        let (method, no_wait, reply) = match id {
            id::EXCHANGE_DECLARE => {
                let kind = frame.share(fields.short_string()?);
                let [passive, durable, auto_delete, internal, no_wait] = read_bits(&mut fields)?;
                let declare = Declare {
                    name,
                    kind,
                    passive,
                    durable,
                    auto_delete,
                    internal,
                    arguments: frame.share(fields.long_string()?),
                };
                (Self::Declare(declare), no_wait, id::EXCHANGE_DECLARE_OK)
            }
            id::EXCHANGE_DELETE => {
                let [if_unused, no_wait] = read_bits(&mut fields)?;
                let delete = Delete { name, if_unused };
                (Self::Delete(delete), no_wait, id::EXCHANGE_DELETE_OK)
            }
            _ => {
                let source = without_line_breaks(fields.short_string()?);
                let routing_key = frame.share(fields.short_string()?);
                let [no_wait] = read_bits(&mut fields)?;
                let binding = Binding {
                    destination: name,
                    source,
                    routing_key,
                    arguments: frame.share(fields.long_string()?),
                };
                match id {
                    id::EXCHANGE_BIND => (Self::Bind(binding), no_wait, id::EXCHANGE_BIND_OK),
                    _ => (Self::Unbind(binding), no_wait, id::EXCHANGE_UNBIND_OK),
                }
            }
        };
        Ok((method, (!no_wait).then_some(reply)))
    }

    /// Returns the exchange that is declared or deleted, or the destination of the binding.
    pub fn exchange(&self) -> &Bytes {
        match self {
            Self::Declare(Declare { name, .. }) | Self::Delete(Delete { name, .. }) => name,
            Self::Bind(binding) | Self::Unbind(binding) => &binding.destination,
        }
    }

    pub fn put(&self, out: &mut Vec<u8>, channel: u16) {
        self.encode().put(out, channel);
    }

    /// Encodes the method with `no-wait` off, so the broker always replies.
    pub fn encode(&self) -> OwnedMethod {
        let start = |id| {
            OwnedMethod::new(id)
                .reserved()
                .short_string(self.exchange())
        };
        let binding = |id, binding: &Binding| {
            start(id)
                .short_string(&binding.source)
                .short_string(&binding.routing_key)
                .bits([])
                .long_string(&binding.arguments)
        };
        match self {
            Self::Declare(it) => start(id::EXCHANGE_DECLARE)
                .short_string(&it.kind)
                .bits([it.passive, it.durable, it.auto_delete, it.internal])
                .long_string(&it.arguments),
            Self::Delete(it) => start(id::EXCHANGE_DELETE).bits([it.if_unused]),
            Self::Bind(it) => binding(id::EXCHANGE_BIND, it),
            Self::Unbind(it) => binding(id::EXCHANGE_UNBIND, it),
        }
    }
}

/// Returns a name as RabbitMQ reads it in a declaration, which drops its line breaks.
pub fn without_line_breaks(name: &[u8]) -> Bytes {
    let kept = name.iter().filter(|byte| !b"\r\n".contains(byte));
    kept.copied().collect()
}

/// Declares a durable fanout exchange, with whatever `adjust` changes.
pub fn declare_fanout(name: &str, adjust: impl FnOnce(&mut Declare)) -> OwnedMethod {
    let mut declare = Declare {
        name: name.to_owned().into(),
        kind: "fanout".into(),
        durable: true,
        ..Declare::default()
    };
    adjust(&mut declare);
    ExchangeMethod::Declare(declare).encode()
}

pub fn delete_exchange(name: &str) -> OwnedMethod {
    let (name, if_unused) = (name.to_owned().into(), false);
    ExchangeMethod::Delete(Delete { name, if_unused }).encode()
}

pub fn bind_exchange(destination: &str, source: &str, routing_key: &str) -> OwnedMethod {
    let binding = Binding {
        destination: destination.to_owned().into(),
        source: source.to_owned().into(),
        routing_key: routing_key.to_owned().into(),
        arguments: Bytes::new(),
    };
    ExchangeMethod::Bind(binding).encode()
}
