//! What ids, claims and doubt allow. Every store follows these rules over its own storage.

use super::{Key, Outcome, Record, Settings};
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

/// See the commands of the same names.
pub enum Removal<'a> {
    Cancel(&'a Settings),
    CancelInLine,
    Purge,
}

impl<Place> Pending<Place> {
    fn is_unacked(&self, settings: &Settings) -> bool {
        settings.is_unacked(&self.target.vhost, self.receipt)
    }
}

/// Storage in the middle of a commit: each change is seen by the next `find`.
pub trait Rules {
    type Place;
    type Error;

    fn find(&mut self, key: &Key) -> Result<Option<Pending<Self::Place>>, Self::Error>;

    /// Without a receipt, the message gets a new one.
    fn insert(
        &mut self,
        record: Record,
        receipt: Option<Receipt>,
        in_doubt: bool,
    ) -> Result<Receipt, Self::Error>;

    fn delete(&mut self, place: Self::Place) -> Result<(), Self::Error>;

    /// Gives a message another due time and a new sequence.
    fn shift(&mut self, place: Self::Place, due_ms: u64) -> Result<(), Self::Error>;

    fn schedule(
        &mut self,
        record: Record,
        keep_existing: bool,
        receipt: Option<Receipt>,
        in_doubt: bool,
    ) -> Result<Outcome, Self::Error> {
        if let Some(id) = record.id.clone()
            && let Some(pending) = self.find(&Key::Id(record.target.clone(), id))?
        {
            if keep_existing {
                return Ok(Outcome::Kept(pending.receipt));
            }
            self.delete(pending.place)?;
        }
        self.insert(record, receipt, in_doubt).map(Outcome::Stored)
    }

    fn restore(
        &mut self,
        record: Record,
        receipt: Receipt,
        in_doubt: bool,
    ) -> Result<Outcome, Self::Error> {
        match self.find(&Key::Receipt(receipt))? {
            Some(_) => Ok(Outcome::Kept(receipt)),
            None => self.schedule(record, true, Some(receipt), in_doubt),
        }
    }

    fn remove(&mut self, key: &Key, removal: Removal<'_>) -> Result<Outcome, Self::Error> {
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
        settings: &Settings,
    ) -> Result<Outcome, Self::Error> {
        let Some(pending) = self.find(&Key::Receipt(receipt))? else {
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
