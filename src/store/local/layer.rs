//! The changes of one journal generation, held in memory until they are in the tables.
//!
//! A message that comes and goes within one layer leaves nothing, and never reaches the tables.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::format::{Account, NAMES, Place};
use super::removals::Removals;
use super::wheel::Entry;
use crate::message::Target;
use crate::store::Setting;

/// About what the maps take for each message, beside its row.
const OVERHEAD: usize = 160;

#[derive(Debug, Default)]
pub struct Layer {
    /// By sequence.
    pub rows: BTreeMap<u64, Bytes>,
    /// The wheel entries of `rows`, by owner.
    pub entries: BTreeSet<(u64, Entry)>,
    /// Every name that `entries` has had, which is quicker to ask.
    pub names: HashSet<u64>,
    pub removed: Removals,
    /// The sequences of the older rows whose ids this layer takes out of the wheel of names.
    pub superseded: HashSet<u64>,
    pub settings: BTreeMap<(Setting, Target), Option<Bytes>>,
    /// The owners whose account changed. Their values are filled in when the layer is frozen.
    pub accounts: HashMap<u64, Option<Account>>,
    pub memory_bytes: usize,
}

impl Layer {
    pub fn add(&mut self, place: Place, row: Bytes) {
        self.memory_bytes += row.len() + OVERHEAD;
        self.rows.insert(place.entry.sequence, row);
        self.entries.extend(place.entries());
        self.names.extend(place.names.into_iter().flatten());
        self.accounts.insert(place.owner, None);
    }

    pub fn remove(&mut self, place: Place) {
        self.accounts.insert(place.owner, None);
        if let Some(row) = self.rows.remove(&place.entry.sequence) {
            self.memory_bytes -= row.len() + OVERHEAD;
            for entry in place.entries() {
                self.entries.remove(&entry);
            }
        } else {
            self.memory_bytes += self.removed.add(place);
        }
    }

    pub fn supersede(&mut self, id_entry: Entry) {
        if !self.entries.remove(&(NAMES, id_entry)) {
            self.superseded.insert(id_entry.sequence);
            self.memory_bytes += self.removed.add_entry(NAMES, id_entry);
        }
    }

    pub fn scan(&self, owner: u64, from: Entry, to: Entry) -> impl Iterator<Item = Entry> {
        let entries = self.entries.range((owner, from.min(to))..=(owner, to));
        entries.map(|&(_, entry)| entry)
    }

    pub fn is_empty(&self) -> bool {
        self.accounts.is_empty() && self.settings.is_empty()
    }
}
