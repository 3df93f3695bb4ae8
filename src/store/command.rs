//! What a store keeps, and the ways to change it.

use bytes::Bytes;

use super::Setting;
use crate::message::{Receipt, Target};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub target: Target,
    pub due_ms: u64,
    /// Unique within the target.
    pub id: Option<Bytes>,
    pub payload: Bytes,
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
}

/// A message's place in the order of release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub due_ms: u64,
    pub sequence: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    Receipt(Receipt),
    Id(Target, Bytes),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// A pending message with the same id is removed, even if it is claimed, unless
    /// `keep_existing`. A caller that gives the `receipt` answers for its being new.
    Schedule {
        record: Record,
        keep_existing: bool,
        receipt: Option<Receipt>,
    },
    /// Adds a message under the receipt that it had before. If that receipt or its id is pending,
    /// the pending one is kept.
    Restore {
        record: Record,
        receipt: Receipt,
        in_doubt: bool,
    },
    /// Removes a message that is certain not to have been released, and not to come in again.
    Cancel(Key),
    /// A cancel from the broker's queues. It comes in again behind its message, if that does.
    CancelInLine(Key),
    /// Removes a message that is not claimed, even if it is in doubt.
    Purge(Receipt),
    /// Refused while the message is claimed, and for a later time while it is in doubt or unacked.
    Reschedule { receipt: Receipt, due_ms: u64 },
    /// Removes a claimed message, now that the broker has it.
    Done { sequence: u64 },
    /// Replaces a claimed message with `record`, under the same receipt. The record has the same
    /// target and id, or no id. Doubt, once raised, stays.
    Defer {
        sequence: u64,
        record: Record,
        in_doubt: bool,
    },
    /// Puts a claimed message back in its place.
    Unclaim { sequence: u64, in_doubt: bool },
    /// `None` clears the setting. With `if_absent`, a value that is there stays.
    Set {
        setting: Setting,
        target: Target,
        value: Option<Bytes>,
        if_absent: bool,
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
    /// See [`Setting::Acked`]. Nothing was changed.
    Unacked,
}

impl Key {
    /// Names the message that was published with this routing key and id.
    pub fn id(target: Target, _routing_key: Bytes, id: Bytes) -> Self {
        Self::Id(target, id)
    }
}

impl Command {
    /// The size of the payload that it brings.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Schedule { record, .. }
            | Self::Restore { record, .. }
            | Self::Defer { record, .. } => record.payload.len(),
            _ => 0,
        }
    }
}

impl Stored {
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
