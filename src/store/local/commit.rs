//! Turning commands into changes.

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::MutexGuard;

use super::error::Error;
use super::format::{Change, Location, RestartState, Row};
use super::journal::Journal;
use super::lookup::{self, StateGuard};
use crate::encoding::encode_with_tail;
use crate::message::{Receipt, Target};
use crate::store::rules::{FoundClaim, Pending, Rules, Status};
use crate::store::setting::decode_number;
use crate::store::{EncodedSetting, IntakeReader, Loaded, MessageKey, Record, Stored, packed};

/// Sequences stay below this, whatever receipts are restored.
const SEQUENCE_MAX: u64 = 1 << 62;

/// Part of a commit. Each change takes effect in memory at once, so that the next command sees it.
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

/// A message that a command has looked up.
pub struct FoundMessage {
    location: Location,
    stored: Stored,
    /// Only [`Rules::take_claimed`] and [`Rules::shift`] read the body.
    body: Bytes,
    status: Status,
}

/// What others are told once the commit is durable.
#[derive(Default)]
pub struct Notifications {
    /// The earliest due time that was added or put back, by owner.
    pub due: HashMap<u64, (Target, u64)>,
    pub settings: Vec<EncodedSetting>,
}

impl Commit<'_, '_> {
    /// A row does not say so itself. Like any lookup, this lets claims in.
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
        body: Bytes,
        explicit_receipt: Option<Receipt>,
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
        let row = Row {
            target_id,
            due_ms: record.due_ms,
            id: record.id.as_deref(),
            explicit_receipt,
            in_doubt: status != Status::Unsent,
            payload: &[],
        };
        let packed = packed::pack(&record.envelope, body);
        let payload = &packed;
        let mut location = Row { payload, ..row }.location(self.state.seed, sequence, 0);
        let bytes = encode_with_tail(&row, packed);
        location.entry.size = bytes.len() as u32;
        if status == Status::Superseded {
            location.hashes[0] = None;
        }
        self.notifications.wake(location, &record.target);
        self.change(Change::Add(location, bytes))?;
        Ok(explicit_receipt.unwrap_or(Receipt {
            origin: self.state.id,
            number: sequence,
        }))
    }

    /// Looks something up, and again after a repair if that meets damage.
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
    type Claim = Location;
    type Error = Error;

    fn find(&mut self, key: &MessageKey) -> Result<Option<Pending<FoundMessage>>, Error> {
        let Some((location, stored)) = self.read(|state| lookup::find(state, key))? else {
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
                location,
                status: Status::of(stored.in_doubt, is_superseded),
                stored,
                body: Bytes::new(),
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

    fn supersede(&mut self, FoundMessage { location, .. }: FoundMessage) -> Result<(), Error> {
        self.state.claims.put_in_doubt(location.entry.sequence);
        location
            .id_entry()
            .map_or(Ok(()), |entry| self.change(Change::Supersede(entry)))
    }

    fn shift(&mut self, mut found: FoundMessage, due_ms: u64) -> Result<(), Error> {
        let old = found.stored.sequence;
        let row = self
            .read(|state| lookup::row(state, old))?
            .ok_or(lookup::MISSING_ROW)?;
        found.body = self.state.unpack(old, &row)?.1.body;
        let record = Record {
            due_ms,
            ..found.stored.record.clone()
        };
        let sequence = self.state.restart.next_sequence;
        self.state
            .claims
            .first_unsynced_move
            .get_or_insert(sequence);
        let status = found.status;
        self.replace(found, record, status)
    }

    fn find_claim(&self, sequence: u64) -> Option<FoundClaim<Location>> {
        let claim = self.state.claims.location(sequence)?;
        Some(FoundClaim {
            claim,
            is_own: true,
        })
    }

    fn delete_claimed(&mut self, location: Location) -> Result<(), Error> {
        self.change(Change::Remove(location))
    }

    fn unclaim(&mut self, location: Location, in_doubt: bool) -> Result<(), Error> {
        self.state.claims.unclaim(location.entry.sequence, in_doubt);
        let target = self.state.target_mut(location.target_id)?;
        target.cursor = target.cursor.min(location.entry.position());
        self.notifications.wake(location, &target.totals.target);
        Ok(())
    }

    fn take_claimed(&mut self, claim: Location) -> Result<Option<(FoundMessage, Status)>, Error> {
        // The message stays claimed until it is read, or another claim could take it meanwhile.
        let sequence = claim.entry.sequence;
        let Some(row) = self.read(|state| lookup::row(state, sequence))? else {
            return Ok(None);
        };
        let record = self.state.unpack(sequence, &row)?.1.stored.record;
        let is_superseded = self.is_superseded(sequence, &record)?;
        self.state.claims.unclaim(sequence, false);
        let (location, Loaded { stored, body }) = self.state.unpack(sequence, &row)?;
        let status = Status::of(stored.in_doubt, is_superseded);
        Ok(Some((
            FoundMessage {
                location,
                stored,
                body,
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
        self.change(Change::Remove(found.location))?;
        self.add(record, found.body, Some(found.stored.receipt), status)?;
        Ok(())
    }

    /// An older copy of this store must not hand out a restored receipt again.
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
    fn wake(&mut self, location: Location, target: &Target) {
        let earliest = self.due.entry(location.target_id);
        let (_, due_ms) = earliest.or_insert_with(|| (target.clone(), u64::MAX));
        *due_ms = location.entry.time.min(*due_ms);
    }
}
