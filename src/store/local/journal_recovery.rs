//! This file reads the journals of a damaged store for a repair or a salvage, past any gaps in
//! them.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;

use super::catalog_recovery::Catalog;
use super::error::Error;
use super::format::{Change, RestartState};
use super::journal::Journal;
use super::row::Row;
use super::tombstones::SequenceSet;
use crate::message::Target;
use crate::store::{Position, SettingKind};

#[derive(Default)]
pub struct JournalScan {
    /// The journals have added these rows and not removed them. The map is by sequence.
    pub added: BTreeMap<u64, Row>,
    /// The journals have added these bodies and not removed them. The map is by key.
    pub bodies: HashMap<u64, Bytes>,
    pub removed: SequenceSet,
    pub targets: HashMap<u64, Target>,
    pub settings: BTreeMap<(SettingKind, Target), Option<Bytes>>,
    /// If the journals are not complete, any message may have been released, cancelled or moved in
    /// a gap.
    pub is_complete: bool,
    /// These sequences were added in a gap, as far as the sequences around the gap tell.
    pub skipped: Vec<u64>,
    /// This many bytes of a last commit were dropped, because that commit never finished.
    pub unfinished_bytes: usize,
    restart: RestartState,
    lease_list: HashMap<u64, u64>,
    /// The gaps since the last known sequence could hold at most this many messages.
    hidden_max: u64,
}

impl JournalScan {
    pub fn read(journal: &mut Journal, catalog: &Catalog) -> Result<Self, Error> {
        let mut scan = Self::default();
        let mut generations = Vec::new();
        if let Some(header) = &catalog.header {
            scan.restart = header.restart.clone();
            scan.lease_list.extend(header.lease_list.iter().copied());
            scan.is_complete = journal.continues(header, catalog.seed)?;
            generations.extend([1, 2].map(|ahead| header.generation + ahead));
        }
        if !scan.is_complete {
            // The expected generations may be gone, so the scan also takes any others that the
            // files hold.
            generations.extend(journal.generations()?);
            generations.sort_unstable();
            generations.dedup();
        }
        let mut length = 0;
        for generation in generations {
            let contents = journal.read(generation)?;
            let mut end = 0;
            for frame in &contents.frames {
                scan.note_gap(frame.start - end);
                end = frame.end;
                for change in contents.changes(frame) {
                    match change? {
                        Change::Follows(expected) if length > 0 => {
                            scan.note_gap((expected as usize).saturating_sub(length));
                        }
                        change => scan.apply(change)?,
                    }
                }
            }
            scan.note_gap(contents.synced.saturating_sub(end));
            scan.unfinished_bytes += contents.unfinished_bytes;
            length = end;
        }
        Ok(scan)
    }

    /// Returns true if a start would put the message at this position in doubt.
    pub fn is_in_doubt(&self, position: Position) -> bool {
        Some(position.due_ms) <= self.restart.lease_ms
            || self.restart.is_in_doubt(position)
            || self.lease_list.contains_key(&position.sequence)
    }

    /// Returns the row's body, unless only the tables can have it.
    pub fn body_of(&self, row: &Row) -> Option<Bytes> {
        row.body.load(|key| Ok(self.bodies.get(&key).cloned())).ok()
    }

    fn note_gap(&mut self, bytes: usize) {
        self.is_complete &= bytes == 0;
        self.hidden_max += bytes as u64;
    }

    fn apply(&mut self, change: Change) -> Result<(), Error> {
        match change {
            Change::RestartState(restart) => {
                self.note_sequence(restart.next_sequence);
                self.restart = restart;
            }
            Change::LeaseList(listed) => self.lease_list = listed.into_iter().collect(),
            Change::AddTarget(target_id, target) => drop(self.targets.insert(target_id, target)),
            Change::Add(location, row) => {
                let sequence = location.entry.sequence;
                self.note_sequence(sequence);
                self.restart.next_sequence = sequence + 1;
                self.added.insert(sequence, Row::decode(sequence, row)?);
            }
            Change::Remove(location) => {
                self.added.remove(&location.entry.sequence);
                self.removed.insert(location.entry.sequence);
            }
            Change::AddBody(key, body) => drop(self.bodies.insert(key, body)),
            Change::RemoveBody(key) => drop(self.bodies.remove(&key)),
            Change::Set(setting, target, value) => {
                self.settings.insert((setting, target), value);
            }
            Change::Supersede(_) | Change::Follows(_) | Change::Check(_) => {}
        }
        Ok(())
    }

    /// Notes the sequences that are missing ahead of this one. Sequences rise by one for each
    /// message, and a start skips far more of them than a gap could hold.
    fn note_sequence(&mut self, sequence: u64) {
        let next = self.restart.next_sequence;
        if sequence.saturating_sub(next) <= std::mem::take(&mut self.hidden_max) {
            self.skipped.extend(next..sequence);
        }
    }
}
