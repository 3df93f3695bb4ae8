//! Turning commands into changes.

use bytes::Bytes;
use foldhash::HashMap;

use super::Fault;
use super::format::{Change, Ledger, Place, Row};
use super::journal::Journal;
use super::lookup::{self, Locked};
use crate::encoding::encode_with_tail;
use crate::message::{Receipt, Target};
use crate::store::rules::{Pending, Removal, Rules};
use crate::store::{Command, Key, Outcome, Record, Setting, Settings, Stored};

/// Sequences stay below this, whatever receipts are restored.
const SEQUENCE_MAX: u64 = 1 << 62;

/// Part of a commit. Each change takes effect in memory at once, so that the next command sees it.
pub struct Commit<'a, 'b> {
    pub state: &'a mut Locked<'b>,
    pub journal: &'a mut Journal,
    pub news: &'a mut News,
}

/// What others are told once the commit is durable.
#[derive(Default)]
pub struct News {
    /// The earliest due time that was added or put back, by owner.
    pub due: HashMap<u64, (Target, u64)>,
    pub settings: Vec<(Setting, Target, Option<Bytes>)>,
}

impl Commit<'_, '_> {
    pub fn execute(&mut self, command: Command, settings: &Settings) -> Result<Outcome, Fault> {
        match command {
            Command::Schedule {
                record,
                keep_existing,
                receipt,
            } => self.schedule(record, keep_existing, receipt, false),
            Command::Restore {
                record,
                receipt,
                in_doubt,
            } => {
                self.reserve(receipt)?;
                self.restore(record, receipt, in_doubt)
            }
            Command::Cancel(key) => self.remove(&key, Removal::Cancel(settings)),
            Command::CancelInLine(key) => self.remove(&key, Removal::CancelInLine),
            Command::Purge(receipt) => self.remove(&Key::Receipt(receipt), Removal::Purge),
            Command::Reschedule { receipt, due_ms } => self.reschedule(receipt, due_ms, settings),
            Command::Done { sequence } => match self.state.claims.place(sequence) {
                Some(place) => self
                    .change(Change::Remove(place))
                    .map(|()| Outcome::Applied),
                None => Ok(Outcome::Missing),
            },
            Command::Defer {
                sequence,
                record,
                in_doubt,
            } => self.defer(sequence, record, in_doubt),
            Command::Unclaim { sequence, in_doubt } => self.unclaim(sequence, in_doubt),
            Command::Set {
                setting,
                target,
                value,
                if_absent,
            } => {
                let current = self.state.settings.get(&(setting, target.clone()));
                if current != value.as_ref() && !(if_absent && current.is_some()) {
                    (self.news.settings).push((setting, target.clone(), value.clone()));
                    self.change(Change::Set(setting, target, value))?;
                }
                Ok(Outcome::Applied)
            }
        }
    }

    /// An older copy of this store must not hand out a restored receipt again.
    fn reserve(&mut self, receipt: Receipt) -> Result<(), Fault> {
        let unused = self.state.ledger.next_sequence..SEQUENCE_MAX;
        if receipt.origin == self.state.id && unused.contains(&receipt.number) {
            self.change(Change::Ledger(Ledger {
                next_sequence: receipt.number + 1,
                ..self.state.ledger.clone()
            }))?;
        }
        Ok(())
    }

    fn defer(&mut self, sequence: u64, record: Record, in_doubt: bool) -> Result<Outcome, Fault> {
        // It stays claimed until it is read, or another claim could take it meanwhile.
        let Some(row) = lookup::row(self.state, sequence)? else {
            return Ok(Outcome::Missing);
        };
        self.state.claims.put_back(sequence, in_doubt);
        let (place, stored) = self.state.unpack(sequence, &row)?;
        self.replace(place, record, stored.receipt, stored.in_doubt)
    }

    fn unclaim(&mut self, sequence: u64, in_doubt: bool) -> Result<Outcome, Fault> {
        let Some(place) = self.state.claims.place(sequence) else {
            return Ok(Outcome::Missing);
        };
        self.state.claims.put_back(sequence, in_doubt);
        let book = self.state.book(place.owner)?;
        book.cursor = book.cursor.min(place.entry.position());
        self.news.post(place, &book.account.target);
        Ok(Outcome::Applied)
    }

    fn replace(
        &mut self,
        place: Place,
        record: Record,
        receipt: Receipt,
        in_doubt: bool,
    ) -> Result<Outcome, Fault> {
        self.change(Change::Remove(place))?;
        self.add(record, Some(receipt), in_doubt)?;
        Ok(Outcome::Applied)
    }

    fn add(
        &mut self,
        record: Record,
        alias: Option<Receipt>,
        in_doubt: bool,
    ) -> Result<Receipt, Fault> {
        let sequence = self.state.ledger.next_sequence;
        let owner = match self.state.owners.get(&record.target) {
            Some(&owner) => owner,
            None => {
                self.change(Change::Owner(sequence, record.target.clone()))?;
                sequence
            }
        };
        let row = Row {
            owner,
            due_ms: record.due_ms,
            id: record.id.as_deref(),
            alias,
            in_doubt,
            payload: &[],
        };
        let bytes = encode_with_tail(&row, record.payload);
        let place = row.place(self.state.id, sequence, bytes.len());
        self.news.post(place, &record.target);
        self.change(Change::Add(place, bytes))?;
        Ok(alias.unwrap_or(Receipt {
            origin: self.state.id,
            number: sequence,
        }))
    }

    fn change(&mut self, change: Change) -> Result<(), Fault> {
        self.journal.push(&change);
        self.state.apply(change)
    }
}

impl Rules for Commit<'_, '_> {
    type Place = (Place, Stored);
    type Error = Fault;

    fn find(&mut self, key: &Key) -> Result<Option<Pending<Self::Place>>, Fault> {
        Ok(
            lookup::find(self.state, key)?.map(|(place, stored)| Pending {
                receipt: stored.receipt,
                target: stored.record.target.clone(),
                due_ms: stored.record.due_ms,
                claimed: self.state.claims.is_held(stored.sequence),
                in_doubt: stored.in_doubt,
                place: (place, stored),
            }),
        )
    }

    fn insert(
        &mut self,
        record: Record,
        receipt: Option<Receipt>,
        in_doubt: bool,
    ) -> Result<Receipt, Fault> {
        self.add(record, receipt, in_doubt)
    }

    fn delete(&mut self, (place, _): Self::Place) -> Result<(), Fault> {
        self.change(Change::Remove(place))
    }

    fn shift(&mut self, (place, stored): Self::Place, due_ms: u64) -> Result<(), Fault> {
        let record = Record {
            due_ms,
            ..stored.record
        };
        let sequence = self.state.ledger.next_sequence;
        self.state.claims.unsettled.get_or_insert(sequence);
        (self.replace(place, record, stored.receipt, stored.in_doubt)).map(drop)
    }
}

impl News {
    fn post(&mut self, place: Place, target: &Target) {
        let earliest = self.due.entry(place.owner);
        let (_, due_ms) = earliest.or_insert_with(|| (target.clone(), u64::MAX));
        *due_ms = place.entry.time.min(*due_ms);
    }
}
