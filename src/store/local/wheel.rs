//! Implements the hierarchical timing wheel, an index of [`Entry`] by time that is cheap to write
//! in any order.
//!
//! Each target has a wheel of its own. A slot on level 0 spans about a year, and each level below
//! cuts a slot into 32, down to one millisecond. New entries go into level 0. A slot that overflows
//! *cascades*: all its entries move to the level below. So a write touches few slots.
//!
//! Unlike in the usual timing wheel, a slot does not cascade when its time nears. A scan merges all
//! levels, so no entry has to move before it is read, and the clock plays no part.
//!
//! # Invariants
//!
//! - An entry is in exactly one slot, on any level, and that slot's span includes the entry's time.
//! - The entries that a slot receives have higher sequences than those that it holds. This is true
//!   below level 0 because a cascade leaves no older entry behind.
//! - A slot on the last level never cascades.
//!
//! # Example
//!
//! Take a small wheel whose slots span 100, 10 and 1 ms, and hold three entries each.
//!
//! ```text
//!                     level 0                   level 1
//! add 125, 172, 121   100..200: 121 125 172
//! add 128                                       120..130: 121 125 128    170..180: 172
//! add 123             100..200: 123             120..130: 121 125 128    170..180: 172
//! remove 125          100..200: 123             120..130: 121 128        170..180: 172
//! ```
//!
//! Adding 128 overflows the slot on level 0, so all four entries cascade. 123 then goes into the
//! emptied slot, and the full slot below is not touched. The removal looks for 125 on level 0, and
//! then finds it on level 1. A scan from 120 merges both levels, and returns 121, 123, 128 and 172.

use std::iter::Peekable;

use itertools::{Itertools, KMerge};
use redb::{ReadOnlyTable, ReadableTable, StorageError};

use super::wheel_entry::Entry;
use super::wheel_slot::{self, Key, LAST_LEVEL, Run, RunKey, Runs, Slot};

/// Adds entries to a target's wheel. The entries must be sorted, and must have higher sequences
/// than all that were added before.
pub fn add(table: &mut Runs<'_>, target_id: u64, entries: Vec<Entry>) -> Result<(), StorageError> {
    descend(table, target_id, 0, entries, Slot::add)
}

/// Removes entries from a target's wheel, and ignores those that the wheel lacks. The entries must
/// be sorted.
pub fn remove(
    table: &mut Runs<'_>,
    target_id: u64,
    entries: Vec<Entry>,
) -> Result<(), StorageError> {
    descend(table, target_id, 0, entries, Slot::remove)
}

/// Removes a target's whole wheel. Returns true if the wheel had any entries.
pub fn clear(table: &mut Runs<'_>, target_id: u64) -> Result<bool, StorageError> {
    let ([first, last], mut had_any) = (ends(target_id), false);
    table.retain_in(&first..=&last, |_, _| {
        had_any = true;
        false
    })?;
    Ok(had_any)
}

/// Returns the number of levels, counted from level 0, on which a target's wheel may have entries.
pub fn depth(table: &ReadOnlyTable<RunKey, Run>, target_id: u64) -> Result<u8, StorageError> {
    let [first, last] = ends(target_id);
    let last = table.range(&first..=&last)?.next_back().transpose()?;
    Ok(last.map_or(0, |(key, _)| wheel_slot::level_of(key.value()) + 1))
}

/// Returns the entries from `from` to `to` inclusive, in order. If a run is unreadable, its error
/// comes before any entry that might sort behind that run's entries.
pub fn scan(
    table: &ReadOnlyTable<RunKey, Run>,
    target_id: u64,
    depth: u8,
    from: Entry,
    to: Entry,
) -> Result<impl Iterator<Item = Result<Entry, StorageError>> + use<>, StorageError> {
    let level = |level| {
        let [first, last] = [from, to].map(|entry| Slot::of(target_id, level, entry.time));
        let start = match level {
            LAST_LEVEL => first.run_of(table, from.sequence)?.map(|(key, _)| key),
            _ => None,
        };
        let runs = table.range_owned(&start.unwrap_or(first.first_key())..=&last.last_key())?;
        let runs = runs.map(move |run| {
            let (key, run) = run?;
            Ok((*key.value(), wheel_slot::read(key.value(), run, from)?))
        });
        Ok(runs.peekable().batching(merge_slot).flatten_ok())
    };
    let levels: Result<Vec<_>, StorageError> = (0..depth).map(level).collect();
    let merged = levels?.into_iter().kmerge_by(comes_first);
    Ok(merged.take_while(move |entry| !entry.as_ref().is_ok_and(|entry| *entry > to)))
}

/// Returns the first and the last key that a run in a target's wheel can have.
fn ends(target_id: u64) -> [Key; 2] {
    let (first, last) = (
        Slot::of(target_id, 0, 0),
        Slot::of(target_id, LAST_LEVEL, u64::MAX),
    );
    [first.first_key(), last.last_key()]
}

/// Orders the items of a merge, with errors first.
fn comes_first<E>(one: &Result<Entry, E>, other: &Result<Entry, E>) -> bool {
    one.as_ref().ok() < other.as_ref().ok()
}

/// Merges the next run with the runs that interleave with it. An unreadable run might be one of
/// those, so it fails the merge.
fn merge_slot<R: Iterator<Item = Entry>, I: Iterator<Item = Result<(Key, R), StorageError>>>(
    runs: &mut Peekable<I>,
) -> Option<Result<KMerge<R>, StorageError>> {
    Some(runs.next()?.and_then(|(first, run)| {
        let more = runs.peeking_take_while(
            |next| !matches!(next, Ok((key, _)) if !wheel_slot::interleave(&first, key)),
        );
        let slot_runs = [Ok(run)].into_iter().chain(more.map_ok(|(_, run)| run));
        slot_runs.process_results(|slot_runs| slot_runs.kmerge())
    }))
}

/// Calls `step` on each slot of `level` with the entries that the slot covers. The entries that
/// `step` returns go to the level below.
fn descend(
    table: &mut Runs<'_>,
    target_id: u64,
    level: u8,
    entries: Vec<Entry>,
    step: impl Fn(Slot, &mut Runs<'_>, &[Entry]) -> Result<Vec<Entry>, StorageError> + Copy,
) -> Result<(), StorageError> {
    debug_assert!(entries.is_sorted(), "a wheel was given unsorted entries");
    let slot = |entry: &Entry| Slot::of(target_id, level, entry.time);
    for part in entries.chunk_by(|one, next| slot(one) == slot(next)) {
        let onward = step(slot(&part[0]), table, part)?;
        if level < LAST_LEVEL {
            descend(table, target_id, level + 1, onward, step)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use fastrand::Rng;
    use redb::backends::InMemoryBackend;
    use redb::{Database, ReadableDatabase, ReadableTableMetadata};

    use super::super::tables::WHEEL;
    use super::super::wheel_entry::HASH_INDEX;
    use super::*;
    use crate::store::Position;

    /// This time is a slot boundary on every level.
    const EDGE: u64 = 53 << 35;

    /// This model pairs a wheel with the entries that the wheel should have.
    struct ModelledWheel {
        database: Database,
        target_id: u64,
        entries: BTreeSet<Entry>,
        sequence: u64,
        random: Rng,
    }

    impl ModelledWheel {
        fn new(target_id: u64, seed: u64) -> Self {
            let database = Database::builder().create_with_backend(InMemoryBackend::new());
            Self {
                database: database.unwrap(),
                target_id,
                entries: BTreeSet::new(),
                sequence: 0,
                random: Rng::with_seed(seed),
            }
        }

        /// Returns new entries around [`EDGE`], and adds them to the expected entries.
        fn draw(&mut self, count: usize, width: u64) -> Vec<Entry> {
            let mut draw = |_| {
                self.sequence += self.random.u64(1..3);
                Entry {
                    time: EDGE - width / 2 + self.random.u64(..width),
                    sequence: self.sequence,
                    size: self.random.u32(1..),
                }
            };
            let drawn = (0..count).map(&mut draw).sorted().collect_vec();
            self.entries.extend(&drawn);
            drawn
        }

        /// Adds and removes at random, then removes all, and compares scans at each step.
        fn churn(mut self) {
            for round in (0..12).rev() {
                let count = self.random.choice([1, 200, 801, 3000, 40_000]).unwrap();
                let width = self.random.choice([1, 1, 2, 64, 1 << 16, 1 << 37]).unwrap();
                let added = self.draw(count * usize::from(round > 0), width);
                let odds = if round > 0 { 1 << (1 + round % 6) } else { 1 };
                let older = |it: &Entry| added.binary_search(it).is_err();
                let goes = |it: &Entry| older(it) && self.random.u32(..odds) == 0;
                let removed = self.entries.extract_if(.., goes).collect();

                let transaction = self.database.begin_write().unwrap();
                let mut table = transaction.open_table(WHEEL).unwrap();
                remove(&mut table, self.target_id, removed).unwrap();
                add(&mut table, self.target_id, added).unwrap();
                assert_eq!(table.is_empty().unwrap(), round == 0);
                drop(table);
                transaction.commit().unwrap();
                self.compare();
            }
        }

        fn compare(&mut self) {
            let reading = self.database.begin_read().unwrap();
            let table = reading.open_table(WHEEL).unwrap();
            let depth = depth(&table, self.target_id).unwrap();
            let some = self.random.choose_multiple(&self.entries, 4).into_iter();
            let parts = some.map(|it| (Entry::before(it.position().next()), it.time + 1));
            for (from, until) in parts.chain([(Entry::before(Position::at(0)), u64::MAX)]) {
                let to = Entry::after(until);
                let scanned = scan(&table, self.target_id, depth, from, to).unwrap();
                let expected = self.entries.range(from..=to).copied();
                assert!(scanned.map(Result::unwrap).eq(expected));
            }
        }
    }

    #[test]
    fn a_scan_gives_what_was_added_and_not_removed_through_cascades_to_every_level() {
        for seed in 0..8 {
            ModelledWheel::new(HASH_INDEX + seed % 2, seed).churn();
        }
    }
}
