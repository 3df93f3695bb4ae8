//! This file holds the changes of one journal generation in memory, until a checkpoint writes them
//! to the tables.
//!
//! A message that comes and goes within one memtable leaves nothing, and never reaches the tables.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::format::{Location, TargetTotals};
use super::tombstones::Tombstones;
use super::wheel_entry::{Entry, HASH_INDEX};
use crate::message::Target;
use crate::store::SettingKind;

/// The maps take about this much memory for each row or body, beside its bytes.
const OVERHEAD_BYTES: usize = 160;

#[derive(Debug, Default)]
pub struct Memtable {
    /// The encoded rows are keyed by sequence.
    pub rows: BTreeMap<u64, Bytes>,
    /// These are the bodies that are stored apart from their rows, by key.
    pub bodies: BTreeMap<u64, Bytes>,
    /// These are the wheel entries of `rows`, each with the target id of its wheel.
    pub entries: BTreeSet<(u64, Entry)>,
    /// This set has every hash that `entries` has ever had, and is quicker to ask.
    pub hashes: HashSet<u64>,
    pub tombstones: Tombstones,
    /// This memtable takes the ids of these older rows out of the hash index.
    pub superseded: HashSet<u64>,
    pub settings: BTreeMap<(SettingKind, Target), Option<Bytes>>,
    /// The totals of these targets have changed. The values are filled in when the memtable is
    /// frozen, and stay `None` for a target that has no messages left.
    pub totals: HashMap<u64, Option<TargetTotals>>,
    pub memory_bytes: usize,
}

impl Memtable {
    pub fn add(&mut self, location: Location, row: Bytes) {
        self.memory_bytes += row.len() + OVERHEAD_BYTES;
        self.rows.insert(location.entry.sequence, row);
        self.entries.extend(location.entries());
        self.hashes.extend(location.hashes.into_iter().flatten());
        self.totals.insert(location.target_id, None);
    }

    pub fn remove(&mut self, location: Location) {
        self.totals.insert(location.target_id, None);
        if let Some(row) = self.rows.remove(&location.entry.sequence) {
            self.memory_bytes -= row.len() + OVERHEAD_BYTES;
            for entry in location.entries() {
                self.entries.remove(&entry);
            }
        } else {
            self.memory_bytes += self.tombstones.add(location);
        }
    }

    pub fn add_body(&mut self, key: u64, body: Bytes) {
        self.memory_bytes += body.len() + OVERHEAD_BYTES;
        self.bodies.insert(key, body);
    }

    pub fn remove_body(&mut self, key: u64) {
        match self.bodies.remove(&key) {
            Some(body) => self.memory_bytes -= body.len() + OVERHEAD_BYTES,
            None => self.memory_bytes += self.tombstones.add_body(key),
        }
    }

    pub fn supersede(&mut self, id_entry: Entry) {
        if !self.entries.remove(&(HASH_INDEX, id_entry)) {
            self.superseded.insert(id_entry.sequence);
            self.memory_bytes += self.tombstones.add_entry(HASH_INDEX, id_entry);
        }
    }

    pub fn scan(&self, target_id: u64, from: Entry, to: Entry) -> impl Iterator<Item = Entry> {
        let entries = self
            .entries
            .range((target_id, from.min(to))..=(target_id, to));
        entries.map(|&(_, entry)| entry)
    }

    pub fn is_empty(&self) -> bool {
        self.totals.is_empty() && self.settings.is_empty()
    }
}
