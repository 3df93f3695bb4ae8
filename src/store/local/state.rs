//! This file holds the store's current state: the tables, seen through the two memtables.
//!
//! The store keeps these invariants. Debug assertions check them, so the simulation trips on a
//! breach.
//!
//! - Sequences only rise, and each row is added once and removed once.
//! - A target has totals and a wheel only while it has messages, and its totals add up its rows'
//!   sizes.
//! - At most one memtable is frozen, and checkpoints write the generations in order.
//! - No row, body or wheel entry stays in the tables after its message has left.
//! - A message has at most one claim. Each claimed message is due by the time of the
//!   [lease](super::claims) or is in its list, so a restart knows that it may have been sent.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::bloom::BloomFilter;
use super::claims::Claims;
use super::error::Error;
use super::format::{Change, Header, Location, RestartState, TargetTotals};
use super::hash_seed::Seed;
use super::memtable::Memtable;
use super::read_ahead::ReadAhead;
use super::row::Row;
use super::tables::{EntryRange, Snapshot};
use super::wheel_entry::{Entry, HASH_INDEX};
use crate::message::Target;
use crate::store::{Position, SettingKind, Stored};

pub struct StoreState {
    pub id: u64,
    pub seed: Seed,
    pub restart: RestartState,
    pub active: Memtable,
    /// The next checkpoint writes this memtable, along with this header.
    pub frozen: Option<Arc<(Memtable, Header)>>,
    pub snapshot: Arc<Snapshot>,
    /// The filter covers the hashes in `snapshot`.
    pub bloom: BloomFilter,
    /// Claims keep here what they have read of the wheels in `snapshot`.
    pub read_ahead: ReadAhead,
    pub target_ids: HashMap<Target, u64>,
    pub targets: HashMap<u64, TargetState>,
    pub settings: BTreeMap<(SettingKind, Target), Bytes>,
    pub claims: Claims,
    /// A repair has lost these messages, which stay hidden until a commit removes them. The map is
    /// by sequence.
    pub lost: BTreeMap<u64, Location>,
}

/// The store keeps this in memory for each target that has messages.
pub struct TargetState {
    pub totals: TargetTotals,
    /// No unclaimed message is ahead of this position, so a claim's scan can start there.
    pub cursor: Position,
}

impl StoreState {
    pub fn new(header: Header, seed: Seed, snapshot: Snapshot) -> Result<Self, Error> {
        let totals = snapshot.totals()?;
        let settings = snapshot.settings()?.into_iter();
        let mut state = Self {
            id: header.id,
            seed,
            restart: header.restart,
            active: Memtable::default(),
            frozen: None,
            snapshot: snapshot.into(),
            bloom: BloomFilter::default(),
            read_ahead: ReadAhead::default(),
            target_ids: HashMap::default(),
            targets: HashMap::default(),
            settings: settings
                .map(|(kind, target, value)| ((kind, target), value))
                .collect(),
            claims: Claims::default(),
            lost: BTreeMap::new(),
        };
        state.claims.lease_list.extend(header.lease_list);
        for (target_id, totals) in totals {
            state.add_target(target_id, totals);
        }
        Ok(state)
    }

    /// Applies a change. Stored data changes in no other way, both in a commit and in the replay of
    /// a journal.
    pub fn apply(&mut self, change: Change) -> Result<(), Error> {
        match change {
            Change::Follows(_) | Change::Check(_) => {}
            Change::RestartState(restart) => {
                debug_assert!(
                    restart.next_sequence >= self.restart.next_sequence,
                    "the sequence has gone back"
                );
                self.restart = restart;
            }
            Change::AddTarget(target_id, target) => {
                let totals = TargetTotals {
                    target,
                    messages: 0,
                    bytes: 0,
                };
                self.add_target(target_id, totals);
            }
            Change::Add(location, row) => {
                debug_assert!(
                    location.entry.sequence >= self.restart.next_sequence,
                    "a sequence is used twice"
                );
                let target = self.target_mut(location.target_id)?;
                target.totals.messages += 1;
                target.totals.bytes += u64::from(location.entry.size);
                target.cursor = target.cursor.min(location.entry.position());
                self.restart.next_sequence = location.entry.sequence + 1;
                self.active.add(location, row);
            }
            Change::Remove(location) => {
                let totals = &mut self.target_mut(location.target_id)?.totals;
                totals.messages -= 1;
                totals.bytes -= u64::from(location.entry.size);
                debug_assert_eq!(
                    totals.messages == 0,
                    totals.bytes == 0,
                    "a target's bytes have drifted"
                );
                if totals.messages == 0
                    && let Some(target) = self.targets.remove(&location.target_id)
                {
                    self.target_ids.remove(&target.totals.target);
                    self.read_ahead.take(location.target_id);
                }
                self.claims.remove(location.entry.sequence);
                self.lost.remove(&location.entry.sequence);
                debug_assert!(
                    !self.is_removed(location.entry.sequence),
                    "a row is removed twice"
                );
                self.active.remove(location);
            }
            Change::AddBody(key, body) => self.active.add_body(key, body),
            Change::RemoveBody(key) => self.active.remove_body(key),
            Change::Set(setting, target, value) => {
                let key = (setting, target);
                match value.clone() {
                    Some(value) => self.settings.insert(key.clone(), value),
                    None => self.settings.remove(&key),
                };
                self.active.settings.insert(key, value);
            }
            Change::Supersede(id_entry) => self.active.supersede(id_entry),
            Change::LeaseList(listed) => self.claims.lease_list = listed.into_iter().collect(),
        }
        Ok(())
    }

    /// Freezes the active memtable for a checkpoint, as the end of `generation`.
    pub fn freeze(&mut self, generation: u64) {
        debug_assert!(self.frozen.is_none(), "a frozen memtable would be dropped");
        let mut memtable = std::mem::take(&mut self.active);
        for (target_id, totals) in &mut memtable.totals {
            *totals = self
                .targets
                .get(target_id)
                .map(|target| target.totals.clone());
        }
        let header = Header {
            id: self.id,
            generation,
            restart: self.restart.clone(),
            lease_list: self
                .claims
                .lease_list
                .clone()
                .into_iter()
                .sorted()
                .collect(),
        };
        self.frozen = Some(Arc::new((memtable, header)));
    }

    /// Switches to the tables of a later checkpoint or of another file. Returns the old snapshot.
    pub fn replace_snapshot(&mut self, snapshot: Snapshot) -> Arc<Snapshot> {
        self.read_ahead = ReadAhead::default();
        std::mem::replace(&mut self.snapshot, snapshot.into())
    }

    /// Unclaims the messages that a claim has taken and could not read.
    pub fn undo_claim(&mut self, target_id: u64, taken: &[Entry]) {
        taken
            .iter()
            .for_each(|entry| self.claims.unclaim(entry.sequence, false));
        if let (Some(target), Some(first)) = (self.targets.get_mut(&target_id), taken.first()) {
            target.cursor = target.cursor.min(first.position());
        }
    }

    /// Merges a range of the current tables with the memtables. Returns the target's entries in
    /// order, from `from` to the end of that range.
    pub fn scan(
        &self,
        target_id: u64,
        range: &EntryRange,
        from: Position,
    ) -> impl Iterator<Item = Entry> {
        let scan_memtable =
            move |memtable| Memtable::scan(memtable, target_id, Entry::before(from), range.to);
        let frozen = self.memtables().skip(1).flat_map(scan_memtable);
        let stored = range.entries_from(from).iter().copied();
        let entries = scan_memtable(&self.active).merge(frozen).merge(stored);
        entries.filter(|entry| !self.is_removed(entry.sequence))
    }

    /// Returns the encoded row if a memtable has it.
    pub fn memtable_row(&self, sequence: u64) -> Option<Bytes> {
        self.memtables()
            .find_map(|memtable| memtable.rows.get(&sequence).cloned())
    }

    pub fn memtable_rows_with_hash(&self, hash: u64) -> impl Iterator<Item = (u64, Bytes)> {
        let (from, to) = (Entry::before(Position::at(hash)), Entry::after(hash));
        let memtables = self.memtables().filter(move |it| it.hashes.contains(&hash));
        let entries = memtables.flat_map(move |memtable| memtable.scan(HASH_INDEX, from, to));
        entries.filter_map(|it| Some((it.sequence, self.memtable_row(it.sequence)?)))
    }

    /// Returns the row's body if it is stored apart and a memtable has it.
    pub fn memtable_body(&self, row: &Row) -> Option<Bytes> {
        let key = row.body.key()?;
        self.memtables().find_map(|it| it.bodies.get(&key).cloned())
    }

    /// Returns the rows that are newer than the tables of this generation, and whose bodies only
    /// those tables have. These are the rows of large messages that have moved.
    pub fn moved_rows(&self, generation: u64) -> Result<Vec<Row>, Error> {
        let frozen = self
            .frozen
            .as_deref()
            .filter(|it| it.1.generation > generation);
        let newer = || [&self.active].into_iter().chain(frozen.map(|it| &it.0));
        let rows = newer().flat_map(|memtable| &memtable.rows);
        rows.filter(|(sequence, _)| !self.is_removed(**sequence))
            .map(|(sequence, row)| Row::decode(*sequence, row.clone()))
            .filter_ok(|row| {
                let is_in_tables = |key| newer().all(|it| !it.bodies.contains_key(&key));
                row.body.key().is_some_and(is_in_tables)
            })
            .collect()
    }

    /// Returns the message of a row that has not been removed, with all its doubt.
    pub fn stored(&self, row: &Row) -> Result<Stored, Error> {
        let target = self.targets.get(&row.target_id).ok_or(MISSING_TARGET)?;
        let mut stored = row.to_stored(self.id, &target.totals.target);
        stored.in_doubt |= self.is_in_doubt(stored.position());
        Ok(stored)
    }

    pub fn is_removed(&self, sequence: u64) -> bool {
        self.memtables()
            .any(|it| it.tombstones.rows.contains(sequence))
            || self.lost.contains_key(&sequence)
    }

    /// Returns true if a memtable has taken the row's id out of an older memtable or the tables.
    pub fn is_superseded(&self, sequence: u64) -> bool {
        self.memtables().any(|it| it.superseded.contains(&sequence))
    }

    /// Returns true if a claim or a crash has put the message in doubt. Its row may hold more
    /// doubt.
    pub fn is_in_doubt(&self, position: Position) -> bool {
        self.claims.is_in_doubt(position.sequence) || self.restart.is_in_doubt(position)
    }

    pub fn target_mut(&mut self, target_id: u64) -> Result<&mut TargetState, Error> {
        self.targets.get_mut(&target_id).ok_or(MISSING_TARGET)
    }

    fn add_target(&mut self, target_id: u64, totals: TargetTotals) {
        self.target_ids.insert(totals.target.clone(), target_id);
        let target = TargetState {
            totals,
            cursor: Position::default(),
        };
        self.targets.insert(target_id, target);
    }

    fn memtables(&self) -> impl Iterator<Item = &Memtable> {
        let frozen = self.frozen.as_deref().map(|(memtable, _)| memtable);
        [&self.active].into_iter().chain(frozen)
    }
}

pub const MISSING_TARGET: Error = Error::Damaged("a message has no target");
