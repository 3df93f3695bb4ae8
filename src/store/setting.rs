//! This file defines each type of setting, and how a store encodes it.
//!
//! A setting is a small durable value under a key, such as the mark of one exchange. Callers read
//! settings from [`Config`](super::Config) and change them with [`Command::set`](super::Command).
//! A new type of setting needs a [`SettingKind`] and an implementation of [`Setting`], and no
//! change to either store.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::message::Target;

/// A type of setting implements this trait. Its encoding is part of both stores' formats.
pub trait Setting: Sized {
    const KIND: SettingKind;
    type Key: SettingKey;

    /// A setting that has no fields is stored as empty bytes.
    fn encode(self) -> Bytes {
        Bytes::new()
    }

    /// Returns `None` if the bytes are unreadable, and the setting then counts as absent.
    fn decode(value: &Bytes) -> Option<Self>;
}

/// The stores keep the key of every setting as a [`Target`], and this trait converts it.
pub trait SettingKey {
    fn to_target(&self) -> Target;
    fn from_target(target: &Target) -> Self;
}

/// The stores write a kind as its position in this list, so new kinds go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum SettingKind {
    Mark,
    Pause,
    Front,
    /// This kind is no [`Setting`]. The local store keeps ack counters under it, in the same table.
    Acked,
    Vhost,
    AutoDelete,
    MissingVhost,
    DefaultDelay,
    Policy,
}

/// A mark records that an exchange is a delayed one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// The routing type, such as `topic`, is empty if it is unknown.
    pub routing_type: Bytes,
}

/// Nothing is released to a paused target. A pause of [`Target::everything`] covers all targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pause;

/// This setting records that an exchange has a front, and what may send messages to that front.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Front {
    /// Queues may dead-letter to the front, so it has to outlive its exchange.
    General,
    /// The gateway made the front for bindings, and no queue is known to dead-letter to it.
    ForBindings,
}

/// This setting records that a client has declared a delayed exchange as auto-delete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AutoDelete;

/// This setting records that the store has served a vhost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServedVhost {
    /// At this time, xdelay found that another store had served the vhost before.
    pub replaced_at_ms: Option<u64>,
}

/// This setting records since when the broker has lacked a vhost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MissingVhost {
    pub since_ms: u64,
}

/// This setting is the argument `x-delayed-default` of an exchange that has a mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DefaultDelay {
    pub delay_ms: u64,
}

/// This setting is a policy, under its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredPolicy {
    /// The file of `--policies` has set the policy, and removes it when it no longer has the name.
    pub is_from_file: bool,
    pub json: Bytes,
}

/// The stores handle every type of setting in this form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncodedSetting {
    pub(super) kind: SettingKind,
    pub target: Target,
    /// A setting that is cleared has no value.
    pub(super) value: Option<Bytes>,
}

/// This type identifies one consumer of a vhost's queues, for the life of its channel.
///
/// A store keeps an ack counter for each reader: the highest delivery tag whose ack the broker is
/// known to have processed. The broker may deliver a later message again, which would undo a
/// cancel, so the store refuses that cancel for now. A counter changes many times a second. It is
/// therefore not part of the configuration, and a change of it wakes nobody.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IntakeReader {
    pub vhost: Arc<str>,
    /// The receipts that the reader makes have this origin, and a delivery tag as their number.
    pub origin: u64,
}

impl EncodedSetting {
    pub(super) fn new<S: Setting>(key: &S::Key, value: Option<S>) -> Self {
        Self {
            kind: S::KIND,
            target: key.to_target(),
            value: value.map(S::encode),
        }
    }

    /// Returns the value, unless the setting is cleared or is of another type.
    pub fn decode<S: Setting>(&self) -> Option<S> {
        S::decode(self.value.as_ref().filter(|_| self.kind == S::KIND)?)
    }
}

impl IntakeReader {
    /// Encodes the reader's ack counter for the local store's table of settings.
    pub(super) fn encode(&self, tag: Option<u64>) -> EncodedSetting {
        EncodedSetting {
            kind: SettingKind::Acked,
            target: Target::new(self.vhost.clone(), format!("{:016x}", self.origin)),
            value: tag.map(encode_number),
        }
    }

    /// Returns the reader if this key in the local store's table of settings is an ack counter's.
    pub(super) fn decode((kind, target): &(SettingKind, Target)) -> Option<Self> {
        let target = (*kind == SettingKind::Acked).then_some(target)?;
        Some(Self {
            vhost: target.vhost.clone(),
            origin: u64::from_str_radix(&target.exchange, 16).ok()?,
        })
    }
}

impl Front {
    /// Returns the name under which the stores and the broker's copy of the settings keep this
    /// value.
    pub fn name(self) -> &'static str {
        match self {
            Self::General => "",
            Self::ForBindings => "bindings",
        }
    }

    pub fn from_name(name: &[u8]) -> Self {
        match name {
            b"bindings" => Self::ForBindings,
            _ => Self::General,
        }
    }
}

impl SettingKey for Target {
    fn to_target(&self) -> Target {
        self.clone()
    }

    fn from_target(target: &Target) -> Self {
        target.clone()
    }
}

/// The key of a vhost's setting is the name of the vhost.
impl SettingKey for Arc<str> {
    fn to_target(&self) -> Target {
        Target::new(self.clone(), "")
    }

    fn from_target(target: &Target) -> Self {
        target.vhost.clone()
    }
}

/// The key of a policy is its name.
impl SettingKey for String {
    fn to_target(&self) -> Target {
        Target::new("", &**self)
    }

    fn from_target(target: &Target) -> Self {
        target.exchange.to_string()
    }
}

impl Setting for DefaultDelay {
    const KIND: SettingKind = SettingKind::DefaultDelay;
    type Key = Target;

    fn encode(self) -> Bytes {
        encode_number(self.delay_ms)
    }

    fn decode(value: &Bytes) -> Option<Self> {
        decode_number(value).map(|delay_ms| Self { delay_ms })
    }
}

impl Setting for StoredPolicy {
    const KIND: SettingKind = SettingKind::Policy;
    type Key = String;

    fn encode(self) -> Bytes {
        [&[self.is_from_file.into()], &*self.json].concat().into()
    }

    fn decode(value: &Bytes) -> Option<Self> {
        Some(Self {
            is_from_file: *value.first()? != 0,
            json: value.slice(1..),
        })
    }
}

impl Setting for Mark {
    const KIND: SettingKind = SettingKind::Mark;
    type Key = Target;

    fn encode(self) -> Bytes {
        self.routing_type
    }

    fn decode(value: &Bytes) -> Option<Self> {
        let routing_type = value.clone();
        Some(Self { routing_type })
    }
}

impl Setting for Pause {
    const KIND: SettingKind = SettingKind::Pause;
    type Key = Target;

    fn decode(_: &Bytes) -> Option<Self> {
        Some(Self)
    }
}

impl Setting for Front {
    const KIND: SettingKind = SettingKind::Front;
    type Key = Target;

    fn encode(self) -> Bytes {
        self.name().into()
    }

    fn decode(value: &Bytes) -> Option<Self> {
        Some(Self::from_name(value))
    }
}

impl Setting for AutoDelete {
    const KIND: SettingKind = SettingKind::AutoDelete;
    type Key = Target;

    fn decode(_: &Bytes) -> Option<Self> {
        Some(Self)
    }
}

impl Setting for ServedVhost {
    const KIND: SettingKind = SettingKind::Vhost;
    type Key = Arc<str>;

    fn encode(self) -> Bytes {
        self.replaced_at_ms.map(encode_number).unwrap_or_default()
    }

    fn decode(value: &Bytes) -> Option<Self> {
        let replaced_at_ms = decode_number(value);
        Some(Self { replaced_at_ms })
    }
}

impl Setting for MissingVhost {
    const KIND: SettingKind = SettingKind::MissingVhost;
    type Key = Arc<str>;

    fn encode(self) -> Bytes {
        encode_number(self.since_ms)
    }

    fn decode(value: &Bytes) -> Option<Self> {
        decode_number(value).map(|since_ms| Self { since_ms })
    }
}

fn encode_number(number: u64) -> Bytes {
    Bytes::copy_from_slice(&number.to_be_bytes())
}

pub(super) fn decode_number(value: &Bytes) -> Option<u64> {
    value.first_chunk().copied().map(u64::from_be_bytes)
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use super::*;

    fn assert_stored_as<S>(setting: S, kind: u8, value: &'static [u8])
    where
        S: Setting + Clone + Debug + PartialEq,
    {
        assert_eq!(crate::stored_encoding::encode(&S::KIND), [kind]);
        assert_eq!(setting.clone().encode(), value);
        assert_eq!(S::decode(&value.into()), Some(setting));
    }

    #[test]
    fn settings_keep_the_encoding_of_the_released_formats() {
        const TIME: &[u8] = &[0, 0, 0, 0, 0, 0, 1, 2];
        let (routing_type, replaced_at_ms) = ("topic".into(), Some(258));
        assert_stored_as(Mark { routing_type }, 0, b"topic");
        assert_stored_as(Pause, 1, b"");
        assert_stored_as(Front::General, 2, b"");
        assert_stored_as(Front::ForBindings, 2, b"bindings");
        assert_stored_as(ServedVhost::default(), 4, b"");
        assert_stored_as(ServedVhost { replaced_at_ms }, 4, TIME);
        assert_stored_as(AutoDelete, 5, b"");
        assert_stored_as(MissingVhost { since_ms: 258 }, 6, TIME);

        let (vhost, origin) = ("/".into(), 0xab);
        let reader = IntakeReader { vhost, origin };
        let counter = reader.encode(Some(258));
        assert_eq!(crate::stored_encoding::encode(&counter.kind), [3]);
        assert_eq!(counter.target, Target::new("/", "00000000000000ab"));
        assert_eq!(counter.value.as_deref(), Some(TIME));
        let key = (counter.kind, counter.target);
        assert_eq!(IntakeReader::decode(&key), Some(reader));
    }
}
