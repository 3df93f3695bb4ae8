//! This file defines a stored message, the commands that change a store, and their outcomes.

use bytes::Bytes;

use super::setting::{EncodedSetting, IntakeReader, Setting};
use crate::message::{Envelope, NextRun, Receipt, Target};

/// A record is what a caller says about a message, apart from its body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub target: Target,
    pub due_ms: u64,
    /// One message holds an id for each target and routing key. A superseded message has given its
    /// id up to a later one, but still has the id in this field and is released with it.
    pub id: Option<Bytes>,
    /// This is an encoded [`Envelope`]. The body is kept apart from the record.
    pub envelope: Bytes,
}

/// A stored message is a record together with what the store knows of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub receipt: Receipt,
    /// The sequence rises in order of acceptance. A message that is deferred or rescheduled gets a
    /// new sequence, and keeps its receipt.
    pub sequence: u64,
    /// A message is in doubt if the broker may have it already, because it is claimed or because a
    /// release had no clear outcome. The claim that returns the message does not count.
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

/// A position is a message's place in the order of release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub due_ms: u64,
    pub sequence: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MessageKey {
    Receipt(Receipt),
    /// The fields are the target, the [scope](Envelope::id_scope_in) of the id, and the id.
    Id(Target, Bytes, Bytes),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Adds a message, and removes the one that holds the same id, even if that is claimed. With
    /// `keep_existing` the old message stays. The new one is then dropped, unless the old one may
    /// be on its way and is superseded. A caller that gives a `receipt` must make sure that it is
    /// unused. A schedule that [continues](crate::message::Repeat::continues) the pending one takes
    /// over its timing.
    Schedule {
        record: Record,
        body: Bytes,
        keep_existing: bool,
        receipt: Option<Receipt>,
    },
    /// Adds a message under the receipt that it had before, unless that receipt is pending. A clash
    /// of ids is settled as with `keep_existing`, except that a restored message which is in doubt
    /// is stored as superseded and not dropped.
    Restore {
        record: Record,
        body: Bytes,
        receipt: Receipt,
        in_doubt: bool,
    },
    /// Removes a message if it is certain not to have been released, and not to be redelivered to
    /// the intake. A schedule is removed even if its pending run may have been released.
    Cancel(MessageKey),
    /// Cancels like [`Self::Cancel`], but needs no ack. If the broker redelivers the message to the
    /// intake, it also redelivers this cancel behind it.
    CancelFromIntake(MessageKey),
    /// Removes a message that is not claimed, even if it is in doubt.
    Purge(Receipt),
    /// Gives a message another due time. The store refuses any new time while the message is
    /// claimed, and a later time while the message is in doubt or unacked.
    Reschedule { receipt: Receipt, due_ms: u64 },
    /// Removes a claimed message, now that the broker has it.
    Done { sequence: u64 },
    /// Ends a claim and gives the message a new `record`, with the same receipt and body. The
    /// record must have the same target, routing key and id as before, or else no id. A message
    /// that was in doubt, or superseded, stays so.
    Defer {
        sequence: u64,
        record: Record,
        in_doubt: bool,
    },
    /// Ends the claimed run of a schedule, and stores the next run under a new receipt, unless the
    /// claimed one has been superseded. The run ends as by [`Self::Done`], or as by [`Self::Defer`]
    /// if `failed` has its new record and its doubt. That record must have no id.
    EndRun {
        sequence: u64,
        next: NextRun,
        /// The store copies a body of about this size to the next run.
        body_bytes: usize,
        failed: Option<Box<(Record, bool)>>,
    },
    /// Ends a claim, and leaves the message at its position.
    Unclaim { sequence: u64, in_doubt: bool },
    /// Changes or clears a setting. With `if_absent`, a value that is there already stays.
    /// [`Self::set`] and its siblings make this command from typed values.
    Set {
        setting: EncodedSetting,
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
    /// A schedule has taken over the timing of the pending one. The fields are the receipt and the
    /// due time of its next run. There is no time if its new limits have ended it.
    Continued(Receipt, Option<u64>),
    /// A cancel or a purge has removed the message.
    Removed(Receipt, Target),
    Applied,
    Missing,
    /// The message may already be on its way. Nothing was changed.
    InDoubt,
    /// The broker may redeliver the message, as [`IntakeReader`] explains. Nothing was changed.
    Unacked,
}

impl Record {
    /// Returns the scope that the id is unique in, which [`Envelope::id_scope_in`] defines.
    pub fn id_scope(&self) -> &[u8] {
        Envelope::id_scope_in(&self.envelope)
    }

    /// Returns true if the message is a run that still has its schedule.
    pub fn repeats(&self) -> bool {
        Envelope::repeats_in(&self.envelope)
    }

    /// Returns the key that finds the holder of the record's id, if the record has an id.
    pub fn key(&self) -> Option<MessageKey> {
        let id = self.id.clone()?;
        let scope = Bytes::copy_from_slice(self.id_scope());
        Some(MessageKey::Id(self.target.clone(), scope, id))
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
        let (setting, if_absent) = (EncodedSetting::new(key, value), false);
        Self::Set { setting, if_absent }
    }

    /// Returns the command that gives a setting this value, unless the setting has one already.
    pub fn set_if_absent<S: Setting>(key: &S::Key, value: S) -> Self {
        let (setting, if_absent) = (EncodedSetting::new(key, Some(value)), true);
        Self::Set { setting, if_absent }
    }

    /// Returns the bytes of envelope and body that the command carries or copies.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Schedule { record, body, .. } | Self::Restore { record, body, .. } => {
                record.envelope.len() + body.len()
            }
            Self::Defer { record, .. } => record.envelope.len(),
            Self::EndRun {
                body_bytes, failed, ..
            } => body_bytes + failed.as_ref().map_or(0, |it| it.0.envelope.len()),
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
    /// Returns the first position that has this due time.
    pub fn at(due_ms: u64) -> Self {
        Self {
            due_ms,
            sequence: 0,
        }
    }

    /// Returns the first position after this one.
    pub fn next(self) -> Self {
        Self {
            sequence: self.sequence.saturating_add(1),
            ..self
        }
    }
}
