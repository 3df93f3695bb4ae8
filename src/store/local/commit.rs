//! This file turns commands into changes of the journal and the state, by implementing the shared
//! [`Rules`] for the local store.

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::MutexGuard;

use super::body::Body;
use super::claims::Claim;
use super::error::Error;
use super::format::{Change, Location, RestartState};
use super::journal::Journal;
use super::lookup::{self, StateGuard};
use super::row::Row;
use crate::message::{Receipt, Target};
use crate::store::rules::{FoundClaim, Pending, Rules, Status};
use crate::store::setting::decode_number;
use crate::store::{EncodedSetting, IntakeReader, MessageKey, Record};

/// A restored receipt cannot raise the next sequence beyond this number.
const SEQUENCE_MAX: u64 = 1 << 62;

/// A commit carries out some of its commands under one hold of the state's lock. Each change takes
/// effect in memory at once, so that the next command sees it.
pub struct Commit<'a, 'b> {
    pub repairer: &'a dyn Repairer,
    pub state: &'a mut StateGuard<'b>,
    pub journal: &'a mut Journal,
    pub notifications: &'a mut Notifications,
}

/// A commit asks the engine for a repair when one of its lookups meets damage.
pub trait Repairer {
    /// Returns how often the tables have moved to another file.
    fn file_number(&self) -> u64;

    /// Repairs the tables so that failed work can be tried again, or else returns the error.
    ///
    /// `file` is [`Self::file_number`] from before the work, because another thread may have met the
    /// same damage and repaired it already. The caller must not hold the state's lock.
    fn repair(&self, error: Error, file: u64, tries: &mut usize) -> Result<(), Error>;
}

/// A command has looked up this message, and may remove or move it.
pub struct FoundMessage {
    row: Row,
    record: Record,
    status: Status,
}

/// The engine passes these on once the commit is durable.
#[derive(Default)]
pub struct Notifications {
    /// This is the earliest due time that the commit has added or unclaimed, by target id.
    pub due: HashMap<u64, (Target, u64)>,
    pub settings: Vec<EncodedSetting>,
}

impl Commit<'_, '_> {
    /// Returns true if the message no longer holds its id, which its row does not show. Like any
    /// lookup, this may unlock the state, so that claims can happen meanwhile.
    fn is_superseded(&mut self, sequence: u64, record: &Record) -> Result<bool, Error> {
        let Some(key) = record.key() else {
            return Ok(false);
        };
        let holder = self.read(|state| lookup::find(state, &key))?;
        Ok(holder.is_none_or(|(_, holder)| holder.sequence != sequence))
    }

    fn add(
        &mut self,
        record: Record,
        mut body: Body,
        receipt: Option<Receipt>,
        status: Status,
    ) -> Result<Receipt, Error> {
        let sequence = self.state.restart.next_sequence;
        let target_id = match self.state.target_ids.get(&record.target) {
            Some(&target_id) => target_id,
            None => {
                self.change(Change::AddTarget(sequence, record.target.clone()))?;
                sequence
            }
        };
        if let Some((key, content)) = body.move_out_if_large(sequence) {
            self.change(Change::AddBody(key, content))?;
        }
        self.notifications
            .wake(target_id, &record.target, record.due_ms);
        let in_doubt = status != Status::Unsent;
        let row = Row::new(sequence, target_id, record, body, receipt, in_doubt);
        let (mut location, receipt) = (row.location(self.state.seed), row.receipt(self.state.id));
        location.hashes[0].take_if(|_| status == Status::Superseded);
        self.change(Change::Add(location, row.encoded))?;
        Ok(receipt)
    }

    /// Keeps claims away from the rows that this commit adds from now on, until it is durable.
    fn hold_until_synced(&mut self) {
        let sequence = self.state.restart.next_sequence;
        let first = &mut self.state.claims.first_unsynced_move;
        first.get_or_insert(sequence);
    }

    fn remove(&mut self, location: Location, body_key: Option<u64>) -> Result<(), Error> {
        self.change(Change::Remove(location))?;
        body_key.map_or(Ok(()), |key| self.change(Change::RemoveBody(key)))
    }

    /// Runs a lookup. If the lookup meets damage, this repairs the tables and runs it again.
    fn read<T>(
        &mut self,
        read: impl Fn(&mut StateGuard<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (repairer, mut tries) = (self.repairer, 0);
        loop {
            let file = repairer.file_number();
            match read(self.state) {
                Err(error) => {
                    MutexGuard::unlocked(self.state, || repairer.repair(error, file, &mut tries))?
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
    type Claim = Claim;
    type Error = Error;

    fn find(&mut self, key: &MessageKey) -> Result<Option<Pending<FoundMessage>>, Error> {
        let Some((row, stored)) = self.read(|state| lookup::find(state, key))? else {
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
            repeating_envelope: stored
                .record
                .repeats()
                .then(|| stored.record.envelope.clone()),
            place: FoundMessage {
                row,
                record: stored.record,
                status: Status::of(stored.in_doubt, is_superseded),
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
        // A crash would take a receipt that is in use back to its old row, which no lease may cover.
        if record.repeats() && receipt.is_some() {
            self.hold_until_synced();
        }
        self.add(record, Body::Inline(body), receipt, status)
    }

    fn delete(&mut self, FoundMessage { row, .. }: FoundMessage) -> Result<(), Error> {
        self.remove(row.location(self.state.seed), row.body.key())
    }

    fn supersede(&mut self, FoundMessage { row, .. }: FoundMessage) -> Result<(), Error> {
        self.state.claims.put_in_doubt(row.sequence);
        let id_entry = row.location(self.state.seed).id_entry();
        id_entry.map_or(Ok(()), |entry| self.change(Change::Supersede(entry)))
    }

    fn shift(&mut self, found: FoundMessage, due_ms: u64) -> Result<(), Error> {
        let (mut record, status) = (found.record.clone(), found.status);
        record.due_ms = due_ms;
        self.hold_until_synced();
        self.replace(found, record, status)
    }

    fn read_schedule(&mut self, claim: &Claim) -> Result<Option<(Record, Bytes)>, Error> {
        let entry = claim.location.entry;
        let Some(row) = self.read(|state| lookup::row(state, entry.sequence))? else {
            return Ok(None);
        };
        let row = Row::decode(entry.sequence, row)?;
        let record = self.state.stored(&row)?.record;
        // Only a message that is in doubt apart from its claim can be superseded. That saves most
        // runs a lookup of their id.
        let has_doubt = row.in_doubt
            || self.state.claims.has_lasting_doubt(entry.sequence)
            || self.state.restart.is_in_doubt(entry.position());
        if !record.repeats() || (has_doubt && self.is_superseded(entry.sequence, &record)?) {
            return Ok(None);
        }
        let body = self.read(|state| {
            row.body.load(|key| match state.memtable_body(&row) {
                None => lookup::from_tables(state, |tables| tables.bodies.get(key)),
                recent => Ok(recent),
            })
        })?;
        Ok(Some((record, body)))
    }

    fn insert_next_run(&mut self, record: Record, body: Bytes) -> Result<Receipt, Error> {
        self.hold_until_synced();
        self.insert(record, body, None, Status::Unsent)
    }

    fn find_claim(&self, sequence: u64) -> Option<FoundClaim<Claim>> {
        let (claim, is_own) = (self.state.claims.get(sequence)?, true);
        Some(FoundClaim { claim, is_own })
    }

    fn delete_claimed(&mut self, claim: Claim) -> Result<(), Error> {
        self.remove(claim.location, claim.body_key)
    }

    fn unclaim(&mut self, claim: Claim, in_doubt: bool) -> Result<(), Error> {
        let (target_id, entry) = (claim.location.target_id, claim.location.entry);
        self.state.claims.unclaim(entry.sequence, in_doubt);
        let target = self.state.target_mut(target_id)?;
        target.cursor = target.cursor.min(entry.position());
        self.notifications
            .wake(target_id, &target.totals.target, entry.time);
        Ok(())
    }

    fn take_claimed(&mut self, claim: Claim) -> Result<Option<(FoundMessage, Status)>, Error> {
        // The message stays claimed until it is read, or another claim could take it meanwhile.
        let sequence = claim.location.entry.sequence;
        let Some(row) = self.read(|state| lookup::row(state, sequence))? else {
            return Ok(None);
        };
        let row = Row::decode(sequence, row)?;
        let record = self.state.stored(&row)?.record;
        let is_superseded = self.is_superseded(sequence, &record)?;
        self.state.claims.unclaim(sequence, false);
        let status = Status::of(self.state.stored(&row)?.in_doubt, is_superseded);
        Ok(Some((
            FoundMessage {
                row,
                record,
                status,
            },
            status,
        )))
    }

    fn replace(
        &mut self,
        found: FoundMessage,
        record: Record,
        status: Status,
    ) -> Result<(), Error> {
        let receipt = found.row.receipt(self.state.id);
        self.change(Change::Remove(found.row.location(self.state.seed)))?;
        self.add(record, found.row.body, Some(receipt), status)?;
        Ok(())
    }

    /// Skips past a restored receipt, which an older copy of this store would otherwise hand out
    /// again.
    fn reserve(&mut self, receipt: Receipt) -> Result<(), Error> {
        let unused = self.state.restart.next_sequence..SEQUENCE_MAX;
        if receipt.origin == self.state.id && unused.contains(&receipt.number) {
            self.change(Change::RestartState(RestartState {
                next_sequence: receipt.number + 1,
                ..self.state.restart.clone()
            }))?;
        }
        Ok(())
    }

    fn set(&mut self, setting: EncodedSetting, if_absent: bool) -> Result<(), Error> {
        let current = self
            .state
            .settings
            .get(&(setting.kind, setting.target.clone()));
        if current == setting.value.as_ref() || (if_absent && current.is_some()) {
            return Ok(());
        }
        self.notifications.settings.push(setting.clone());
        self.change(Change::Set(setting.kind, setting.target, setting.value))
    }

    fn acked(&self, reader: &IntakeReader) -> Option<u64> {
        let EncodedSetting { kind, target, .. } = reader.encode(None);
        decode_number(self.state.settings.get(&(kind, target))?)
    }

    fn set_acked(&mut self, reader: IntakeReader, tag: Option<u64>) -> Result<(), Error> {
        self.set(reader.encode(tag), false)
    }
}

impl Notifications {
    fn wake(&mut self, target_id: u64, target: &Target, due_ms: u64) {
        let earliest = self.due.entry(target_id);
        let (_, earliest_ms) = earliest.or_insert_with(|| (target.clone(), due_ms));
        *earliest_ms = due_ms.min(*earliest_ms);
    }
}
