//! Turning commands into changes.

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::MutexGuard;

use super::format::{Change, Location, RestartState, Row};
use super::journal::Journal;
use super::lookup::{self, StateGuard};
use super::{Engine, Error};
use crate::encoding::encode_with_tail;
use crate::message::{Receipt, Target};
use crate::store::rules::{Pending, Removal, Rules, Status};
use crate::store::{
    Command, Config, Loaded, MessageKey, Outcome, Record, SettingKind, Stored, packed,
};

/// Sequences stay below this, whatever receipts are restored.
const SEQUENCE_MAX: u64 = 1 << 62;

/// Part of a commit. Each change takes effect in memory at once, so that the next command sees it.
pub struct Commit<'a, 'b> {
    pub engine: &'a Engine,
    pub state: &'a mut StateGuard<'b>,
    pub journal: &'a mut Journal,
    pub notifications: &'a mut Notifications,
}

/// A message that a command has looked up.
pub struct FoundMessage {
    location: Location,
    stored: Stored,
    status: Status,
}

/// What others are told once the commit is durable.
#[derive(Default)]
pub struct Notifications {
    /// The earliest due time that was added or put back, by owner.
    pub due: HashMap<u64, (Target, u64)>,
    pub settings: Vec<(SettingKind, Target, Option<Bytes>)>,
}

impl Commit<'_, '_> {
    pub fn execute(&mut self, command: Command, settings: &Config) -> Result<Outcome, Error> {
        match command {
            Command::Schedule {
                record,
                body,
                keep_existing,
                receipt,
            } => self.schedule(record, body, keep_existing, receipt),
            Command::Restore {
                record,
                body,
                receipt,
                in_doubt,
            } => {
                self.reserve_receipt(receipt)?;
                self.restore(record, body, receipt, in_doubt)
            }
            Command::Cancel(key) => self.remove(&key, Removal::Cancel(settings)),
            Command::CancelFromIntake(key) => self.remove(&key, Removal::CancelInLine),
            Command::Purge(receipt) => self.remove(&MessageKey::Receipt(receipt), Removal::Purge),
            Command::Reschedule { receipt, due_ms } => self.reschedule(receipt, due_ms, settings),
            Command::Done { sequence } => match self.state.claims.location(sequence) {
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
                    self.notifications
                        .settings
                        .push((setting, target.clone(), value.clone()));
                    self.change(Change::Set(setting, target, value))?;
                }
                Ok(Outcome::Applied)
            }
        }
    }

    /// An older copy of this store must not hand out a restored receipt again.
    fn reserve_receipt(&mut self, receipt: Receipt) -> Result<(), Error> {
        let unused = self.state.restart.next_sequence..SEQUENCE_MAX;
        if receipt.origin == self.state.id && unused.contains(&receipt.number) {
            self.change(Change::RestartState(RestartState {
                next_sequence: receipt.number + 1,
                ..self.state.restart.clone()
            }))?;
        }
        Ok(())
    }

    fn defer(&mut self, sequence: u64, record: Record, in_doubt: bool) -> Result<Outcome, Error> {
        // It stays claimed until it is read, or another claim could take it meanwhile.
        let Some(row) = self.read(|state| lookup::row(state, sequence))? else {
            return Ok(Outcome::Missing);
        };
        let is_superseded = self.is_superseded(sequence, &record)?;
        self.state.claims.unclaim(sequence, in_doubt);
        let (place, Loaded { stored, body }) = self.state.unpack(sequence, &row)?;
        let status = Status::of(stored.in_doubt, is_superseded);
        self.replace(place, record, body, stored.receipt, status)
    }

    /// A row does not say so itself. Like any lookup, this lets claims in.
    fn is_superseded(&mut self, sequence: u64, record: &Record) -> Result<bool, Error> {
        let Some(key) = record.key() else {
            return Ok(false);
        };
        let holder = self.read(|state| lookup::find(state, &key))?;
        Ok(holder.is_none_or(|(_, holder)| holder.sequence != sequence))
    }

    fn unclaim(&mut self, sequence: u64, in_doubt: bool) -> Result<Outcome, Error> {
        let Some(place) = self.state.claims.location(sequence) else {
            return Ok(Outcome::Missing);
        };
        self.state.claims.unclaim(sequence, in_doubt);
        let book = self.state.target_mut(place.target_id)?;
        book.cursor = book.cursor.min(place.entry.position());
        self.notifications.wake(place, &book.totals.target);
        Ok(Outcome::Applied)
    }

    fn replace(
        &mut self,
        place: Location,
        record: Record,
        body: Bytes,
        receipt: Receipt,
        status: Status,
    ) -> Result<Outcome, Error> {
        self.change(Change::Remove(place))?;
        self.add(record, body, Some(receipt), status)?;
        Ok(Outcome::Applied)
    }

    fn add(
        &mut self,
        record: Record,
        body: Bytes,
        alias: Option<Receipt>,
        status: Status,
    ) -> Result<Receipt, Error> {
        let sequence = self.state.restart.next_sequence;
        let owner = match self.state.target_ids.get(&record.target) {
            Some(&owner) => owner,
            None => {
                self.change(Change::AddTarget(sequence, record.target.clone()))?;
                sequence
            }
        };
        let row = Row {
            target_id: owner,
            due_ms: record.due_ms,
            id: record.id.as_deref(),
            explicit_receipt: alias,
            in_doubt: status != Status::Unsent,
            payload: &[],
        };
        let packed = packed::pack(&record.envelope, body);
        let payload = &packed;
        let mut place = Row { payload, ..row }.location(self.state.seed, sequence, 0);
        let bytes = encode_with_tail(&row, packed);
        place.entry.size = bytes.len() as u32;
        if status == Status::Superseded {
            place.hashes[0] = None;
        }
        self.notifications.wake(place, &record.target);
        self.change(Change::Add(place, bytes))?;
        Ok(alias.unwrap_or(Receipt {
            origin: self.state.id,
            number: sequence,
        }))
    }

    /// Looks something up, and again after a repair if that meets damage.
    fn read<T>(
        &mut self,
        read: impl Fn(&mut StateGuard<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (engine, mut tries) = (self.engine, 0);
        loop {
            let file = engine.file_number();
            match read(self.state) {
                Err(fault) => {
                    MutexGuard::unlocked(self.state, || engine.repair(fault, file, &mut tries))?
                }
                found => return found,
            }
        }
    }

    fn change(&mut self, change: Change) -> Result<(), Error> {
        self.journal.push(&change);
        self.state.apply(change)
    }
}

impl Rules for Commit<'_, '_> {
    type Place = FoundMessage;
    type Error = Error;

    fn find(&mut self, key: &MessageKey) -> Result<Option<Pending<FoundMessage>>, Error> {
        let Some((place, stored)) = self.read(|state| lookup::find(state, key))? else {
            return Ok(None);
        };
        let is_superseded = matches!(key, MessageKey::Receipt(_))
            && stored.in_doubt
            && self.is_superseded(stored.sequence, &stored.record)?;
        Ok(Some(Pending {
            receipt: stored.receipt,
            target: stored.record.target.clone(),
            due_ms: stored.record.due_ms,
            claimed: self.state.claims.is_claimed(stored.sequence),
            in_doubt: stored.in_doubt,
            place: FoundMessage {
                location: place,
                status: Status::of(stored.in_doubt, is_superseded),
                stored,
            },
        }))
    }

    fn insert(
        &mut self,
        record: Record,
        body: Bytes,
        receipt: Option<Receipt>,
        status: Status,
    ) -> Result<Receipt, Error> {
        self.add(record, body, receipt, status)
    }

    fn delete(&mut self, found: FoundMessage) -> Result<(), Error> {
        self.change(Change::Remove(found.location))
    }

    fn supersede(
        &mut self,
        FoundMessage {
            location: place, ..
        }: FoundMessage,
    ) -> Result<(), Error> {
        self.state.claims.put_in_doubt(place.entry.sequence);
        place
            .id_entry()
            .map_or(Ok(()), |entry| self.change(Change::Supersede(entry)))
    }

    fn shift(&mut self, found: FoundMessage, due_ms: u64) -> Result<(), Error> {
        let old = found.stored.sequence;
        let row = self
            .read(|state| lookup::row(state, old))?
            .ok_or(lookup::MISSING_ROW)?;
        let body = self.state.unpack(old, &row)?.1.body;
        let record = Record {
            due_ms,
            ..found.stored.record
        };
        let sequence = self.state.restart.next_sequence;
        self.state
            .claims
            .first_unsynced_move
            .get_or_insert(sequence);
        self.replace(
            found.location,
            record,
            body,
            found.stored.receipt,
            found.status,
        )
        .map(drop)
    }
}

impl Notifications {
    fn wake(&mut self, place: Location, target: &Target) {
        let earliest = self.due.entry(place.target_id);
        let (_, due_ms) = earliest.or_insert_with(|| (target.clone(), u64::MAX));
        *due_ms = place.entry.time.min(*due_ms);
    }
}
