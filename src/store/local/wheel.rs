//! The hierarchical timing wheel: an index of [`Entry`] that is cheap to write in any order.
//!
//! Each owner has a wheel of its own. The first level cuts time into slots of about a year, and
//! each next level cuts a slot into 32, down to the millisecond.
//!
//! - An entry is in exactly one of the slots that cover it, on any level.
//! - New entries go into the first level. A slot that is full cascades, whole, into the level
//!   below. So a write touches few slots, and what a slot gets is newer than what it has.
//! - Slots cascade when they fill, and not when their time comes. A scan merges the levels, so
//!   nothing has to move before it is read, and the clock plays no part.

use std::iter::Peekable;

use itertools::{Itertools, KMerge};
use redb::{ReadOnlyTable, ReadableTable, StorageError};

use super::entry::Entry;
use super::wheel_slot::{self, Key, LAST_LEVEL, Run, RunKey, Runs, Slot};

/// The entries are sorted, and have higher sequences than all that were added before.
pub fn add(table: &mut Runs<'_>, owner: u64, entries: Vec<Entry>) -> Result<(), StorageError> {
    descend(table, owner, 0, entries, Slot::add)
}

/// The entries are sorted. Those that the wheel lacks are passed over.
pub fn remove(table: &mut Runs<'_>, owner: u64, entries: Vec<Entry>) -> Result<(), StorageError> {
    descend(table, owner, 0, entries, Slot::remove)
}

/// Removes the owner's whole wheel. Says whether it had any entries.
pub fn clear(table: &mut Runs<'_>, owner: u64) -> Result<bool, StorageError> {
    let ([first, last], mut had_any) = (ends(owner), false);
    table.retain_in(&first..=&last, |_, _| {
        had_any = true;
        false
    })?;
    Ok(had_any)
}

/// How many levels of the owner's wheel may have entries.
pub fn depth(table: &ReadOnlyTable<RunKey, Run>, owner: u64) -> Result<u8, StorageError> {
    let [first, last] = ends(owner);
    let last = table.range(&first..=&last)?.next_back().transpose()?;
    Ok(last.map_or(0, |(key, _)| wheel_slot::level_of(key.value()) + 1))
}

/// The entries from `from` to `to`, in order. An error comes ahead of anything that it hides.
pub fn scan(
    table: &ReadOnlyTable<RunKey, Run>,
    owner: u64,
    depth: u8,
    from: Entry,
    to: Entry,
) -> Result<impl Iterator<Item = Result<Entry, StorageError>> + use<>, StorageError> {
    let level = |level| {
        let [first, last] = [from, to].map(|entry| Slot::of(owner, level, entry.time));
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

/// The first and the last key that a run of the owner's can have.
fn ends(owner: u64) -> [Key; 2] {
    let (first, last) = (Slot::of(owner, 0, 0), Slot::of(owner, LAST_LEVEL, u64::MAX));
    [first.first_key(), last.last_key()]
}

fn comes_first<E>(one: &Result<Entry, E>, other: &Result<Entry, E>) -> bool {
    one.as_ref().ok() < other.as_ref().ok()
}

/// Merges the next run with those that interleave with it. One that cannot be read may be such.
fn merge_slot<R: Iterator<Item = Entry>, I: Iterator<Item = Result<(Key, R), StorageError>>>(
    runs: &mut Peekable<I>,
) -> Option<Result<KMerge<R>, StorageError>> {
    Some(runs.next()?.and_then(|(first, run)| {
        let more = runs.peeking_take_while(
            |next| !matches!(next, Ok((key, _)) if !wheel_slot::interleave(&first, key)),
        );
        let row = [Ok(run)].into_iter().chain(more.map_ok(|(_, run)| run));
        row.process_results(|row| row.kmerge())
    }))
}

/// Gives each slot its part of the entries, and the level below whatever the slot gives back.
fn descend(
    table: &mut Runs<'_>,
    owner: u64,
    level: u8,
    entries: Vec<Entry>,
    step: impl Fn(Slot, &mut Runs<'_>, &[Entry]) -> Result<Vec<Entry>, StorageError> + Copy,
) -> Result<(), StorageError> {
    let slot = |entry: &Entry| Slot::of(owner, level, entry.time);
    for part in entries.chunk_by(|one, next| slot(one) == slot(next)) {
        let onward = step(slot(&part[0]), table, part)?;
        if level < LAST_LEVEL {
            descend(table, owner, level + 1, onward, step)?;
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

    use super::super::entry::HASH_INDEX;
    use super::super::tables::WHEEL;
    use super::*;
    use crate::store::Position;

    /// A boundary that the slots of all levels share.
    const EDGE: u64 = 53 << 35;

    /// A wheel, and the entries that it should have.
    struct ModelledWheel {
        database: Database,
        owner: u64,
        entries: BTreeSet<Entry>,
        sequence: u64,
        random: Rng,
    }

    impl ModelledWheel {
        fn new(owner: u64, seed: u64) -> Self {
            let database = Database::builder().create_with_backend(InMemoryBackend::new());
            Self {
                database: database.unwrap(),
                owner,
                entries: BTreeSet::new(),
                sequence: 0,
                random: Rng::with_seed(seed),
            }
        }

        /// New entries around the edge, which the wheel is then expected to have.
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
                remove(&mut table, self.owner, removed).unwrap();
                add(&mut table, self.owner, added).unwrap();
                assert_eq!(table.is_empty().unwrap(), round == 0);
                drop(table);
                transaction.commit().unwrap();
                self.compare();
            }
        }

        fn compare(&mut self) {
            let reading = self.database.begin_read().unwrap();
            let table = reading.open_table(WHEEL).unwrap();
            let depth = depth(&table, self.owner).unwrap();
            let some = self.random.choose_multiple(&self.entries, 4).into_iter();
            let parts = some.map(|it| (Entry::before(it.position().next()), it.time + 1));
            for (from, until) in parts.chain([(Entry::before(Position::at(0)), u64::MAX)]) {
                let to = Entry::after(until);
                let scanned = scan(&table, self.owner, depth, from, to).unwrap();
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
