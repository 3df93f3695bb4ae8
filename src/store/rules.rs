//! What ids, claims and doubt allow. Every store follows these rules over its own storage.
//!
//! One message holds an id for each target and routing key, and a [`MessageKey::Id`] finds only that one.
//! A message that may be on its way cannot stand in for a new one with `keep`, since its own
//! consumer may have sent the new one. It is superseded: it gives up the id, and stays in the store
//! until the broker confirms it. It is in doubt from then on, which is all that an export has to
//! say for an import to keep both messages.

use bytes::Bytes;

use super::{Config, MessageKey, Outcome, Record};
use crate::message::{Receipt, Target};

/// What the rules need to know of a pending message.
pub struct Pending<Place> {
    pub place: Place,
    pub receipt: Receipt,
    pub target: Target,
    pub due_ms: u64,
    pub claimed: bool,
    pub in_doubt: bool,
}

/// What is known of a message as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The broker is certain not to have it.
    Unsent,
    InDoubt,
    /// It is in doubt, and does not hold its id.
    Superseded,
}

/// See the commands of the same names.
pub enum Removal<'a> {
    Cancel(&'a Config),
    CancelInLine,
    Purge,
}

impl Status {
    pub fn of(in_doubt: bool, is_superseded: bool) -> Self {
        match (in_doubt, is_superseded) {
            (_, true) => Self::Superseded,
            (true, false) => Self::InDoubt,
            (false, false) => Self::Unsent,
        }
    }
}

impl<Place> Pending<Place> {
    fn may_be_sent(&self) -> bool {
        self.claimed || self.in_doubt
    }

    fn is_unacked(&self, settings: &Config) -> bool {
        settings.is_unacked(&self.target.vhost, self.receipt)
    }
}

/// Storage in the middle of a commit: each change is seen by the next `find`.
pub trait Rules {
    type Place;
    type Error;

    fn find(&mut self, key: &MessageKey) -> Result<Option<Pending<Self::Place>>, Self::Error>;

    /// Without a receipt, the message gets a new one.
    fn insert(
        &mut self,
        record: Record,
        body: Bytes,
        receipt: Option<Receipt>,
        status: Status,
    ) -> Result<Receipt, Self::Error>;

    fn delete(&mut self, place: Self::Place) -> Result<(), Self::Error>;

    /// Makes a message [`Status::Superseded`]. It keeps its sequence and its claim.
    fn supersede(&mut self, place: Self::Place) -> Result<(), Self::Error>;

    /// Gives a message another due time and a new sequence.
    fn shift(&mut self, place: Self::Place, due_ms: u64) -> Result<(), Self::Error>;

    /// The message that holds the record's id.
    fn holder(&mut self, record: &Record) -> Result<Option<Pending<Self::Place>>, Self::Error> {
        record.key().map_or(Ok(None), |key| self.find(&key))
    }

    fn schedule(
        &mut self,
        record: Record,
        body: Bytes,
        keep_existing: bool,
        receipt: Option<Receipt>,
    ) -> Result<Outcome, Self::Error> {
        match self.holder(&record)? {
            Some(holder) if !keep_existing => self.delete(holder.place)?,
            Some(holder) if holder.may_be_sent() => self.supersede(holder.place)?,
            Some(holder) => return Ok(Outcome::Kept(holder.receipt)),
            None => {}
        }
        self.insert(record, body, receipt, Status::Unsent)
            .map(Outcome::Stored)
    }

    fn restore(
        &mut self,
        record: Record,
        body: Bytes,
        receipt: Receipt,
        in_doubt: bool,
    ) -> Result<Outcome, Self::Error> {
        if self.find(&MessageKey::Receipt(receipt))?.is_some() {
            return Ok(Outcome::Kept(receipt));
        }
        let mut is_superseded = false;
        match self.holder(&record)? {
            Some(holder) if holder.may_be_sent() => self.supersede(holder.place)?,
            Some(_) if in_doubt => is_superseded = true,
            Some(holder) => return Ok(Outcome::Kept(holder.receipt)),
            None => {}
        }
        let status = Status::of(in_doubt, is_superseded);
        self.insert(record, body, Some(receipt), status)
            .map(Outcome::Stored)
    }

    fn remove(&mut self, key: &MessageKey, removal: Removal<'_>) -> Result<Outcome, Self::Error> {
        let Some(pending) = self.find(key)? else {
            return Ok(Outcome::Missing);
        };
        if pending.claimed || (pending.in_doubt && !matches!(removal, Removal::Purge)) {
            return Ok(Outcome::InDoubt);
        }
        if matches!(removal, Removal::Cancel(settings) if pending.is_unacked(settings)) {
            return Ok(Outcome::Unacked);
        }
        self.delete(pending.place)?;
        Ok(Outcome::Removed(pending.receipt, pending.target))
    }

    fn reschedule(
        &mut self,
        receipt: Receipt,
        due_ms: u64,
        settings: &Config,
    ) -> Result<Outcome, Self::Error> {
        let Some(pending) = self.find(&MessageKey::Receipt(receipt))? else {
            return Ok(Outcome::Missing);
        };
        if pending.claimed || (pending.in_doubt && due_ms > pending.due_ms) {
            return Ok(Outcome::InDoubt);
        }
        if due_ms > pending.due_ms && pending.is_unacked(settings) {
            return Ok(Outcome::Unacked);
        }
        self.shift(pending.place, due_ms)?;
        Ok(Outcome::Applied)
    }
}
