//! Replacing damaged tables with new ones that have all that could be read.
//!
//! 1. The rows go into a new file, and the wheels are made anew from them. A lost message keeps its
//!    entry in its target's wheel and its share of the account, so the journals fit either file.
//! 2. The report is made durable.
//! 3. The new file replaces the damaged one.
//! 4. An ordinary commit removes the lost messages.
//!
//! A repair never guesses. If it cannot tell which messages are pending, it leaves the folder as it
//! is, for `xdelay salvage`.

use std::fs::File;

use parking_lot::Mutex;
use redb::backends::FileBackend;

use super::catalog::Catalog;
use super::damage_report::{DamageReport, Loss};
use super::error::Error;
use super::folder::Folder;
use super::format::{self, Header, Location, Row, TargetTotals};
use super::journal_scan::JournalScan;
use super::memtable::Memtable;
use super::raw_reader::RawReader;
use super::row_recovery::{Recovered, RowRecovery};
use super::seed::Seed;
use super::state::StoreState;
use super::tables::Tables;

/// The rows are written in layers of this size.
const MEMTABLE_BYTES: usize = 8 << 20;

/// Repairs the tables of a store that has not opened. Gives the messages that are lost.
pub fn before_start(folder: &Folder) -> Result<Vec<Location>, Error> {
    let file = FileBackend::new(File::open(folder.tables_path())?);
    let reader = RawReader::new(&file)?;
    let mut journal = folder.journal()?;
    let catalog = Catalog::find(&reader, |header, seed| journal.continues(header, seed))?;
    let scan = JournalScan::read(&mut journal, &catalog)?;
    if !scan.is_complete {
        return Err(Error::Damaged("a part of its journal is missing"));
    }
    let has_left = |sequence| scan.removed.contains(sequence);
    rebuild(folder, &reader, &catalog, has_left).map(|(_, lost)| lost)
}

/// Repairs the tables of a running store. The caller keeps checkpoints from running meanwhile.
pub fn while_running(
    folder: &Folder,
    tables: &Tables,
    state: &Mutex<StoreState>,
) -> Result<(Tables, Vec<Location>), Error> {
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
    let has_left = |sequence| state.lock().is_removed(sequence);
    rebuild(folder, &reader, &catalog, has_left)
}

/// Takes the first three steps. `has_left` says whether a journal has removed a message. A crash may
/// undo that removal, so the message keeps its wheel entry, and the next repair then reports it.
fn rebuild(
    folder: &Folder,
    reader: &RawReader<'_>,
    catalog: &Catalog,
    has_left: impl Fn(u64) -> bool,
) -> Result<(Tables, Vec<Location>), Error> {
    let Some(header) = catalog.header.as_ref().filter(|_| catalog.is_exact) else {
        return Err(Error::Damaged("its list of tables or targets is lost"));
    };
    let totals = catalog.totals.values();
    if !folder.has_space_to_copy(totals.fold((0, 0), TargetTotals::add_to))? {
        return Err(Error::Damaged(
            "its disk needs room for a second copy to repair it",
        ));
    }
    tracing::warn!("the store is damaged: copying all that can be read to a new file");
    let recovery = RowRecovery::new(reader, catalog)?;
    if !recovery.unaccounted.is_empty() {
        return Err(Error::Damaged("messages are lost along with their index"));
    }
    let mut lost = Vec::new();
    let tables = folder.replace_tables(|file| {
        let tables = Tables::on(file)?;
        let mut report = DamageReport::begin(folder.path())?;
        // The upgrade of a store of format 2 makes its names again.
        let seed = catalog.seed.unwrap_or(Seed::new(0));
        let mut memtable = Memtable::default();
        recovery.for_each(|recovered| {
            match recovered {
                Recovered::Pending {
                    sequence,
                    row,
                    is_superseded,
                } => {
                    let head: Row<'_> = format::decode(&row)?;
                    let mut location = head.location(seed, sequence, row.len());
                    location.hashes[0].take_if(|_| is_superseded);
                    memtable.add(location, row);
                }
                Recovered::Lost {
                    location,
                    remains,
                    has_explicit_receipt,
                } => {
                    memtable
                        .entries
                        .insert((location.target_id, location.entry));
                    if !has_left(location.entry.sequence) {
                        let target = catalog.totals.get(&location.target_id).map(|it| &it.target);
                        let origin = Some(header.id).filter(|_| !has_explicit_receipt);
                        report.add(&Loss::of(location, target, origin, &remains))?;
                        lost.push(location);
                    }
                }
                Recovered::Uncertain { .. } => {}
            }
            match memtable.memory_bytes < MEMTABLE_BYTES {
                true => Ok(()),
                false => tables.add(&std::mem::take(&mut memtable)),
            }
        })?;
        memtable
            .totals
            .extend(catalog.totals.iter().map(|(k, v)| (*k, Some(v.clone()))));
        memtable.settings.extend(
            catalog
                .settings
                .clone()
                .into_iter()
                .map(|(k, v)| (k, Some(v))),
        );
        tables.add(&memtable)?;
        tables.finish(header, catalog.seed)?;
        report.finish(reader).map(|()| Some(tables))
    })?;
    Ok((tables.ok_or(Error::Damaged("a repair broke off"))?, lost))
}

#[cfg(any())] // PORT
mod tests;
