//! What a store keeps, and the ways to change it.

use bytes::Bytes;

use super::setting::{EncodedSetting, IntakeReader, Setting, SettingKind};
use crate::message::{Envelope, Receipt, Target};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub target: Target,
    pub due_ms: u64,
    /// One message holds an id for each target and routing key. A superseded message, which has
    /// given its id up to a later one, still has it here and is released with it.
    pub id: Option<Bytes>,
    /// This is an encoded [`Envelope`]. The body is kept apart from the record.
    pub envelope: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub receipt: Receipt,
    /// Rises in order of acceptance. A message that is moved gets a new one, and keeps its receipt.
    pub sequence: u64,
    /// Whether the broker may have it already: it is claimed, or a release had no clear outcome.
    /// The claim that hands a message out does not count itself.
    pub in_doubt: bool,
    pub record: Record,
    pub body_bytes: usize,
}

/// A loaded message is a stored message together with its body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    pub stored: Stored,
    pub body: Bytes,
}

/// A message's place in the order of release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub due_ms: u64,
    pub sequence: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MessageKey {
    Receipt(Receipt),
    /// The target, the [scope](Envelope::id_scope_in) of the id, and the id.
    Id(Target, Bytes, Bytes),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// The message that holds the same id is removed, even if it is claimed. With `keep_existing`
    /// it stays: the new message is dropped, or supersedes it if it may be on its way. A caller
    /// that gives the `receipt` answers for its being new.
    Schedule {
        record: Record,
        body: Bytes,
        keep_existing: bool,
        receipt: Option<Receipt>,
    },
    /// Adds a message under the receipt that it had before, unless that receipt is pending. Its id
    /// counts as with `keep_existing`, but a message in doubt is superseded and not dropped.
    Restore {
        record: Record,
        body: Bytes,
        receipt: Receipt,
        in_doubt: bool,
    },
    /// Removes a message that is certain not to have been released, and not to come in again.
    Cancel(MessageKey),
    /// A cancel from the broker's queues. It comes in again behind its message, if that does.
    CancelFromIntake(MessageKey),
    /// Removes a message that is not claimed, even if it is in doubt.
    Purge(Receipt),
    /// Refused while the message is claimed, and for a later time while it is in doubt or unacked.
    Reschedule { receipt: Receipt, due_ms: u64 },
    /// Removes a claimed message, now that the broker has it.
    Done { sequence: u64 },
    /// Replaces a claimed message with `record`, under the same receipt and with the same body. The record has the same
    /// target, routing key and id, or no id. A message stays in doubt, or superseded, if it was.
    Defer {
        sequence: u64,
        record: Record,
        in_doubt: bool,
    },
    /// Puts a claimed message back in its place.
    Unclaim { sequence: u64, in_doubt: bool },
    /// `None` clears the setting. With `if_absent`, a value that is there stays.
    Set {
        setting: SettingKind,
        target: Target,
        value: Option<Bytes>,
        if_absent: bool,
    },
    /// Sets a reader's ack counter to a delivery tag, or removes the counter.
    SetAcked {
        reader: IntakeReader,
        tag: Option<u64>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Stored(Receipt),
    /// The message that was pending stays, and the new one is dropped.
    Kept(Receipt),
    /// Answers a cancel or a purge.
    Removed(Receipt, Target),
    Applied,
    Missing,
    /// The message may already be on its way. Nothing was changed.
    InDoubt,
    /// See [`IntakeReader`]. Nothing was changed.
    Unacked,
}

impl MessageKey {
    /// Names the message that was published with this routing key and id.
    pub fn id(target: Target, routing_key: Bytes, id: Bytes) -> Self {
        Self::Id(target, routing_key, id)
    }
}

impl Record {
    /// See [`Envelope::id_scope_in`].
    pub fn id_scope(&self) -> &[u8] {
        Envelope::id_scope_in(&self.envelope)
    }

    /// The key of its id, if it has one.
    pub fn key(&self) -> Option<MessageKey> {
        let id = self.id.clone()?;
        let scope = Bytes::copy_from_slice(self.id_scope());
        Some(MessageKey::id(self.target.clone(), scope, id))
    }
}

impl Command {
    /// Returns the command that gives a setting this value.
    pub fn set<S: Setting>(key: &S::Key, value: S) -> Self {
        Self::set_or_clear(key, Some(value))
    }

    /// Returns the command that removes a setting.
    pub fn clear<S: Setting>(key: &S::Key) -> Self {
        Self::set_or_clear::<S>(key, None)
    }

    pub fn set_or_clear<S: Setting>(key: &S::Key, value: Option<S>) -> Self {
        let EncodedSetting {
            kind,
            target,
            value,
        } = EncodedSetting::new(key, value);
        Self::Set {
            setting: kind,
            target,
            value,
            if_absent: false,
        }
    }

    /// Returns the command that gives a setting this value, unless the setting has one already.
    pub fn set_if_absent<S: Setting>(key: &S::Key, value: S) -> Self {
        let EncodedSetting {
            kind,
            target,
            value,
        } = EncodedSetting::new(key, Some(value));
        Self::Set {
            setting: kind,
            target,
            value,
            if_absent: true,
        }
    }

    /// The size of the payload that it brings.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Schedule { record, body, .. } | Self::Restore { record, body, .. } => {
                record.envelope.len() + body.len()
            }
            Self::Defer { record, .. } => record.envelope.len(),
            _ => 0,
        }
    }
}

impl Stored {
    /// Returns the bytes of the envelope and the body together.
    pub fn size(&self) -> usize {
        self.record.envelope.len() + self.body_bytes
    }

    pub fn position(&self) -> Position {
        Position {
            due_ms: self.record.due_ms,
            sequence: self.sequence,
        }
    }
}

impl Position {
    /// The first position at this time.
    pub fn at(due_ms: u64) -> Self {
        Self {
            due_ms,
            sequence: 0,
        }
    }

    /// The first position behind this one.
    pub fn next(self) -> Self {
        Self {
            sequence: self.sequence.saturating_add(1),
            ..self
        }
    }
}
