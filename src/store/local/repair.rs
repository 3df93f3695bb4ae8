//! This file replaces damaged tables with new ones that have all that could be read.
//!
//! 1. The rows and their bodies go into a new file, and the wheels are made anew from the rows. A
//!    lost message keeps its entry in its target's wheel and its share of the totals, so that the
//!    journals fit either file.
//! 2. The report of the lost messages is made durable.
//! 3. The new file replaces the damaged one.
//! 4. An ordinary commit removes the lost messages.
//!
//! A large message that has moved since the last checkpoint has its row in a journal and its body
//! in the tables. It survives the loss of its old row, and is lost with its body. A body that no
//! row refers to is not copied.
//!
//! A repair never guesses. If it cannot tell which messages are pending, it leaves the folder as it
//! is, for `xdelay salvage`.

use std::fs::File;

use parking_lot::Mutex;
use redb::backends::FileBackend;

use super::catalog_recovery::Catalog;
use super::damage_report::{DamageReport, Loss, LostMessage};
use super::error::Error;
use super::folder::Folder;
use super::format::{Header, Location, TargetTotals};
use super::hash_seed::Seed;
use super::journal_recovery::JournalScan;
use super::memtable::Memtable;
use super::raw_reader::RawReader;
use super::row::Row;
use super::row_recovery::{Recovered, RowRecovery};
use super::state::StoreState;
use super::tables::Tables;
use super::tombstones::SequenceSet;
use crate::message::Target;

/// The new tables are written in memtables of this size.
const MEMTABLE_BYTES: usize = 8 << 20;

/// This says which messages a repair could not keep.
#[derive(Default)]
pub struct Losses {
    rows: Vec<Location>,
    /// The new tables have these bodies. A row that needs any other body from them is lost.
    kept_bodies: SequenceSet,
}

/// A repair needs to know this of the changes that are newer than the tables.
trait NewerChanges {
    fn has_removed(&self, sequence: u64) -> bool;

    /// Returns what [`StoreState::moved_rows`] describes.
    fn moved_rows(&self, generation: u64) -> Result<Vec<Row>, Error>;

    fn target(&self, target_id: u64) -> Option<Target>;
}

/// Repairs the tables of a store that has not opened.
pub fn before_start(folder: &Folder) -> Result<Losses, Error> {
    let file = FileBackend::new(File::open(folder.tables_path())?);
    let reader = RawReader::new(&file)?;
    let mut journal = folder.journal()?;
    let catalog = Catalog::find(&reader, |header, seed| journal.continues(header, seed))?;
    let scan = JournalScan::read(&mut journal, &catalog)?;
    if !scan.is_complete {
        return Err(Error::Damaged("a part of its journal is missing"));
    }
    rebuild(folder, &reader, &catalog, &scan).map(|(_, losses)| losses)
}

/// Repairs the tables of a running store. The caller keeps checkpoints from running meanwhile.
pub fn while_running(
    folder: &Folder,
    tables: &Tables,
    state: &Mutex<StoreState>,
) -> Result<(Tables, Losses), Error> {
    let file = FileBackend::new(File::open(folder.tables_path())?);
    let reader = RawReader::new(&file)?;
    // redb may fail a checkpoint that it has committed, if a reader meets damage meanwhile.
    let frozen = state.lock().frozen.as_ref().map(|it| it.1.generation);
    let committed = Catalog::committed_generation(&reader)?.filter(|it| Some(*it) == frozen);
    let is_current = |header: &Header| {
        header.generation == tables.generation() || Some(header.generation) == committed
    };
    let mut catalog = Catalog::find(&reader, |header, _| Ok(is_current(header)))?;
    catalog.header.take_if(|header| !is_current(header));
    rebuild(folder, &reader, &catalog, state)
}

/// Takes the first three steps.
fn rebuild(
    folder: &Folder,
    reader: &RawReader<'_>,
    catalog: &Catalog,
    newer: &impl NewerChanges,
) -> Result<(Tables, Losses), Error> {
    let Some(header) = catalog.header.as_ref().filter(|_| catalog.is_exact) else {
        return Err(Error::Damaged("its list of tables or targets is lost"));
    };
    let totals = catalog.totals.values().fold((0, 0), TargetTotals::add_to);
    if !folder.has_space_to_copy(totals)? {
        return Err(Error::Damaged(
            "its disk needs space for a second copy to repair it",
        ));
    }
    tracing::warn!("the store is damaged: copying all that can be read to a new file");
    let recovery = RowRecovery::new(reader, catalog)?;
    if !recovery.unaccounted.is_empty() {
        return Err(Error::Damaged("messages are lost along with their index"));
    }
    let mut losses = Losses::default();
    let tables = folder.replace_tables(|file| {
        let (tables, mut memtable) = (Tables::on(file)?, Memtable::default());
        let mut report = DamageReport::begin(folder.path())?;
        let mut add_to_report = |lost: &LostMessage| {
            let target_id = lost.location.target_id;
            let target = catalog.totals.get(&target_id).map(|it| it.target.clone());
            let target = target.or_else(|| newer.target(target_id));
            report.add(&Loss::of(lost, target.as_ref(), Some(header.id)))
        };
        let mut keep_body = |memtable: &mut Memtable, row: &Row, body| {
            if let Some(key) = row.body.key().filter(|key| losses.kept_bodies.insert(*key)) {
                memtable.add_body(key, body);
            }
            match memtable.memory_bytes < MEMTABLE_BYTES {
                true => Ok(()),
                false => tables.add(&std::mem::take(memtable)),
            }
        };
        // The upgrade of a store of format 2 makes its hashes again.
        let seed = catalog.seed.unwrap_or(Seed::new(0));
        let mut reported_bodies = SequenceSet::default();
        recovery.for_each(|recovered| match recovered {
            Recovered::Pending(row, body) => {
                let mut location = row.location(seed);
                location.hashes[0].take_if(|_| recovery.is_superseded(&row));
                memtable.add(location, row.encoded.clone());
                keep_body(&mut memtable, &row, body)
            }
            Recovered::Lost(lost) => {
                // A crash may undo a removal. So the message keeps its wheel entry in any case, and
                // the next repair would then report it.
                let location = lost.location;
                memtable
                    .entries
                    .insert((location.target_id, location.entry));
                if !newer.has_removed(location.entry.sequence) {
                    add_to_report(&lost)?;
                    losses.rows.push(location);
                    if let Some(key) = lost.row.and_then(|row| row.body.key()) {
                        reported_bodies.insert(key);
                    }
                }
                Ok(())
            }
            Recovered::Uncertain(..) => Ok(()),
        })?;
        // These rows come last, so that they include each message that has moved during the copy.
        for row in newer.moved_rows(header.generation)? {
            match recovery.body_of(&row)? {
                Ok(body) => keep_body(&mut memtable, &row, body)?,
                Err(_)
                    if row
                        .body
                        .key()
                        .is_some_and(|it| reported_bodies.contains(it)) => {}
                Err(lost) => add_to_report(&lost)?,
            }
        }
        for (target_id, totals) in catalog.totals.clone() {
            memtable.totals.insert(target_id, Some(totals));
        }
        for (key, value) in catalog.settings.clone() {
            memtable.settings.insert(key, Some(value));
        }
        tables.add(&memtable)?;
        tables.finish(header, catalog.seed)?;
        report.finish(reader).map(|()| Some(tables))
    })?;
    Ok((tables.ok_or(Error::Damaged("a repair broke off"))?, losses))
}

impl Losses {
    /// Hides the lost messages until a commit removes them, unless they have left meanwhile.
    /// `generation` is that of the new tables.
    pub fn set_aside(mut self, state: &mut StoreState, generation: u64) -> Result<(), Error> {
        for row in state.moved_rows(generation)? {
            if !row
                .body
                .key()
                .is_some_and(|it| self.kept_bodies.contains(it))
            {
                self.rows.push(row.location(state.seed));
            }
        }
        self.rows.retain(|it| !state.is_removed(it.entry.sequence));
        let by_sequence = self.rows.into_iter().map(|it| (it.entry.sequence, it));
        state.lost.extend(by_sequence);
        Ok(())
    }
}

impl NewerChanges for JournalScan {
    fn has_removed(&self, sequence: u64) -> bool {
        self.removed.contains(sequence)
    }

    fn moved_rows(&self, _: u64) -> Result<Vec<Row>, Error> {
        let moved = self
            .added
            .values()
            .filter(|row| self.body_of(row).is_none());
        Ok(moved.cloned().collect())
    }

    fn target(&self, target_id: u64) -> Option<Target> {
        self.targets.get(&target_id).cloned()
    }
}

impl NewerChanges for Mutex<StoreState> {
    fn has_removed(&self, sequence: u64) -> bool {
        self.lock().is_removed(sequence)
    }

    fn moved_rows(&self, generation: u64) -> Result<Vec<Row>, Error> {
        self.lock().moved_rows(generation)
    }

    fn target(&self, target_id: u64) -> Option<Target> {
        Some(self.lock().targets.get(&target_id)?.totals.target.clone())
    }
}

#[cfg(test)]
mod tests;
