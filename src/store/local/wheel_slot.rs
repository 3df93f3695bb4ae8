//! Stores one slot of a timing wheel as a list of runs. A run is one redb value of sorted entries.
//!
//! Each run has higher sequences than the runs before it. So adding to a slot rewrites only its
//! last run, however large the wheel is, and an entry's sequence tells which run holds it.

use itertools::Itertools;
use redb::{OwnedAccessGuard, ReadableTable, StorageError, Table};

use super::checksum::{verify, with_checksum};
use super::wheel_entry::{Entry, HASH_INDEX};

/// A run's key is its slot's target id, level and time prefix, followed by the run's first sequence
/// and its index in the slot. All numbers are big-endian.
pub type Key = [u8; SLOT_BYTES + 9];
pub type RunKey = &'static Key;
pub type Run = &'static [u8];
pub type Runs<'a> = Table<'a, RunKey, Run>;
type Packed = [u8; 20];

/// A slot on this level spans one millisecond. It may have any number of runs, which are in order
/// without a merge.
pub const LAST_LEVEL: u8 = 7;
const BITS_PER_LEVEL: u8 = 5;
const SLOT_BYTES: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    target_id: u64,
    level: u8,
    prefix: u64,
}

/// A slot cascades when it would need more than `runs_max` runs of `run_max` entries.
struct SlotLimits {
    run_max: usize,
    runs_max: usize,
}

impl Slot {
    pub fn of(target_id: u64, level: u8, time: u64) -> Self {
        Self {
            target_id,
            level,
            prefix: time >> ((LAST_LEVEL - level) * BITS_PER_LEVEL),
        }
    }

    /// Adds entries to the slot, and returns the entries that cascade, in order. These are either
    /// none, or all that the slot had and was given.
    pub fn add(self, table: &mut Runs<'_>, adding: &[Entry]) -> Result<Vec<Entry>, StorageError> {
        let SlotLimits { run_max, runs_max } = self.limits();
        let last_run = self.run_of(table, u64::MAX)?;
        debug_assert!(
            last_run.as_ref().is_none_or(|(_, run)| {
                let newest = run.iter().map(|entry| entry.sequence).max();
                adding.iter().all(|entry| Some(entry.sequence) > newest)
            }),
            "a slot was given an entry that is older than one it holds"
        );
        let (last, run_index, mut entries) = match last_run {
            Some((key @ [.., run_index], run)) if run.len() < run_max => {
                (Some(key), run_index.into(), run)
            }
            Some(([.., run_index], _)) => (None, usize::from(run_index) + 1, Vec::new()),
            None => (None, 0, Vec::new()),
        };
        let runs = run_index + (entries.len() + adding.len()).div_ceil(run_max);
        if runs <= runs_max || self.level == LAST_LEVEL {
            entries.extend(adding);
            self.put(table, last, run_index, entries)?;
            return Ok(Vec::new());
        }
        let mut entries = adding.to_vec();
        for run in table.extract_if(&self.first_key()..=&self.last_key(), |_, _| true)? {
            let (key, run) = run?;
            entries.append(&mut unpack(key.value(), run.value())?);
        }
        entries.sort();
        Ok(entries)
    }

    /// Removes entries from the slot. Returns those that the slot did not have, in order.
    pub fn remove(self, table: &mut Runs<'_>, gone: &[Entry]) -> Result<Vec<Entry>, StorageError> {
        let (mut left, mut absent) = (gone.to_vec(), Vec::new());
        left.sort_unstable_by_key(|entry| entry.sequence);
        while let Some(newest) = left.last()
            && let Some((key, run)) = self.run_of(table, newest.sequence)?
        {
            let is_older = |entry: &Entry| self.key(entry.sequence, u8::MAX) < key;
            let mut sought = left.split_off(left.partition_point(is_older));
            sought.sort_unstable();
            let lacked = missing_from(&sought, &run).collect_vec();
            if lacked.len() < sought.len() {
                write(table, &key, missing_from(&run, &sought))?;
            }
            absent.extend(lacked);
        }
        absent.append(&mut left);
        absent.sort_unstable();
        Ok(absent)
    }

    /// Writes entries as runs, numbered from `run_index`. If `key` is given, the first run replaces
    /// the run with that key.
    fn put(
        self,
        table: &mut Runs<'_>,
        mut key: Option<Key>,
        run_index: usize,
        mut entries: Vec<Entry>,
    ) -> Result<(), StorageError> {
        debug_assert!(
            entries
                .iter()
                .all(|entry| Self::of(self.target_id, self.level, entry.time) == self),
            "an entry lies outside its slot's span"
        );
        let run_max = self.limits().run_max;
        if entries.len() > run_max {
            entries.sort_unstable_by_key(|entry| entry.sequence);
        }
        for (run_index, run) in (run_index..).zip(entries.chunks_mut(run_max)) {
            let first = run.iter().map(|entry| entry.sequence).min().unwrap_or(0);
            let fresh = self.key(first, run_index.try_into().unwrap_or(u8::MAX));
            run.sort();
            write(table, &key.take().unwrap_or(fresh), run.iter())?;
        }
        Ok(())
    }

    /// Returns the only run of this slot that can hold an entry with this sequence.
    pub fn run_of(
        self,
        table: &impl ReadableTable<RunKey, Run>,
        sequence: u64,
    ) -> Result<Option<(Key, Vec<Entry>)>, StorageError> {
        let (first, last) = (self.first_key(), self.key(sequence, u8::MAX));
        let run = table.range(&first..=&last)?.next_back().transpose()?;
        run.map(|(key, run)| Ok((*key.value(), unpack(key.value(), run.value())?)))
            .transpose()
    }

    pub fn first_key(self) -> Key {
        self.key(0, 0)
    }

    pub fn last_key(self) -> Key {
        self.key(u64::MAX, u8::MAX)
    }

    fn key(self, first_sequence: u64, run_index: u8) -> Key {
        let mut key = [run_index; _];
        key[..8].copy_from_slice(&self.target_id.to_be_bytes());
        key[8] = self.level;
        key[9..SLOT_BYTES].copy_from_slice(&self.prefix.to_be_bytes());
        key[SLOT_BYTES..SLOT_BYTES + 8].copy_from_slice(&first_sequence.to_be_bytes());
        key
    }

    fn limits(self) -> SlotLimits {
        // A full run fills a page of 4 KiB. More runs make cascades cheaper and scans slower. The
        // limit varies between slots, because under an even load a whole level would otherwise
        // cascade in one checkpoint.
        let of_times = |fewest: usize| SlotLimits {
            run_max: 200,
            runs_max: fewest + self.prefix as usize % (2 * fewest),
        };
        match (self.target_id, self.level) {
            // Hashes are looked up one by one, and a lookup should read only one page on each
            // level.
            (HASH_INDEX, _) => SlotLimits {
                run_max: 800,
                runs_max: 1,
            },
            // Slots that span hours or more have entries in any store, and every scan reads them,
            // so they are kept small.
            (_, 0..=2) => of_times(8),
            _ => of_times(64),
        }
    }
}

/// Returns the size of the page that a full run in this target's wheel takes.
pub fn run_page_bytes(target_id: u64) -> usize {
    (Slot::of(target_id, 0, 0).limits().run_max * size_of::<Packed>()).next_power_of_two()
}

pub fn level_of(key: &Key) -> u8 {
    key[8]
}

/// Returns true if these bytes are a run's key followed by entries of that run's slot.
pub fn is_run(pair: &[u8]) -> bool {
    let Some((key, run)) = pair.split_first_chunk::<{ size_of::<Key>() }>() else {
        return false;
    };
    let is_in_slot = |entry: Entry| {
        Slot::of(0, level_of(key), entry.time).first_key()[8..SLOT_BYTES] == key[8..SLOT_BYTES]
    };
    level_of(key) <= LAST_LEVEL && entries_in(run).next().is_some_and(is_in_slot)
}

/// Returns true if two runs have to be merged to be read in order.
pub fn interleave(one: &Key, other: &Key) -> bool {
    level_of(one) < LAST_LEVEL && one[..SLOT_BYTES] == other[..SLOT_BYTES]
}

/// Verifies a run's checksum, and returns its entries from `from` on.
pub fn read(
    key: &Key,
    run: OwnedAccessGuard<Run>,
    from: Entry,
) -> Result<impl Iterator<Item = Entry> + use<>, StorageError> {
    let (entries, _) = verify(key, run.value())?.as_chunks();
    let first = entries.partition_point(|packed| unpack_entry(packed) < from);
    Ok((first..entries.len()).map(move |index| unpack_entry(&run.value().as_chunks().0[index])))
}

fn unpack(key: &[u8], run: &[u8]) -> Result<Vec<Entry>, StorageError> {
    Ok(entries_in(verify(key, run)?).collect())
}

/// Returns the entries of a run whose checksum has been removed.
pub fn entries_in(run: &[u8]) -> impl Iterator<Item = Entry> {
    run.as_chunks().0.iter().map(unpack_entry)
}

fn pack<'a>(key: &[u8], entries: impl Iterator<Item = &'a Entry>) -> Vec<u8> {
    let pack = |entry: &Entry| {
        let mut packed = Packed::default();
        packed[..8].copy_from_slice(&entry.time.to_be_bytes());
        packed[8..16].copy_from_slice(&entry.sequence.to_be_bytes());
        packed[16..].copy_from_slice(&entry.size.to_be_bytes());
        packed
    };
    with_checksum(key, entries.map(pack).collect_vec().as_flattened())
}

fn unpack_entry(&[wide @ .., a, b, c, d]: &Packed) -> Entry {
    let wide = u128::from_be_bytes(wide);
    Entry {
        time: (wide >> 64) as u64,
        sequence: wide as u64,
        size: u32::from_be_bytes([a, b, c, d]),
    }
}

/// Writes a run, or removes it if it has no entries.
fn write<'a>(
    table: &mut Runs<'_>,
    key: &Key,
    entries: impl Iterator<Item = &'a Entry>,
) -> Result<(), StorageError> {
    let mut entries = entries.peekable();
    match entries.peek() {
        None => table.remove(key).map(drop),
        Some(_) => table.insert(key, &*pack(key, entries)).map(drop),
    }
}

/// Returns the `entries` that `other` lacks. Both lists must be sorted.
fn missing_from<'a>(entries: &'a [Entry], other: &'a [Entry]) -> impl Iterator<Item = &'a Entry> {
    debug_assert!(
        entries.is_sorted() && other.is_sorted(),
        "a run or a removal is unsorted"
    );
    let pairs = entries.iter().merge_join_by(other, Ord::cmp);
    pairs.filter_map(|pair| pair.just_left())
}
