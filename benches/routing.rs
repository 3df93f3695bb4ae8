//! Defines the bindings of a target, and the routing keys of the messages that go through it.

use std::io::Write;

pub const KEY: &str = "key";
const MANY_BINDINGS: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    /// A direct exchange has one binding.
    OneKey,
    /// A topic exchange has one binding with a wildcard, and each message has a new routing key.
    FreshKeys,
    /// A direct exchange has [`MANY_BINDINGS`], and the messages match each in turn.
    ManyKeys,
    /// A topic exchange has as many bindings, and half of them have a wildcard.
    ManyTopics,
}

impl Routing {
    pub fn exchange_type(self) -> &'static str {
        match self {
            Self::OneKey | Self::ManyKeys => "direct",
            Self::FreshKeys | Self::ManyTopics => "topic",
        }
    }

    pub fn bindings(self) -> u64 {
        match self {
            Self::OneKey | Self::FreshKeys => 1,
            Self::ManyKeys | Self::ManyTopics => MANY_BINDINGS,
        }
    }

    pub fn binding_key(self, index: u64) -> String {
        match (self, index % 8) {
            (Self::OneKey, _) => KEY.into(),
            (Self::FreshKeys, _) => format!("{KEY}.*"),
            (Self::ManyTopics, 0) => format!("{KEY}.{index}.*"),
            (Self::ManyTopics, 1) => format!("{KEY}.{index}.#"),
            (Self::ManyTopics, 2) => format!("*.{index}.new"),
            (Self::ManyTopics, 3) => format!("#.{index}.new"),
            (Self::ManyKeys | Self::ManyTopics, _) => format!("{KEY}.{index}.new"),
        }
    }

    /// Appends the routing key of the message with this number, which matches exactly one binding.
    pub fn write_key(self, number: u64, key: &mut Vec<u8>) {
        let _ = match self {
            Self::OneKey => write!(key, "{KEY}"),
            Self::FreshKeys => write!(key, "{KEY}.{number}"),
            Self::ManyKeys | Self::ManyTopics => {
                write!(key, "{KEY}.{}.new", number % MANY_BINDINGS)
            }
        };
    }
}
