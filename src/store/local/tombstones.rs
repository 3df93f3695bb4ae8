//! This file records what a memtable has removed from an older memtable or from the tables.
//!
//! A checkpoint rewrites each page that loses a row. The more tombstones a memtable can hold, the
//! more of them share a page, so they are kept small.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use itertools::Itertools;
use parking_lot::{Mutex, MutexGuard};

use super::format::Location;
use super::redb_layout::PAGE_BYTES;
use super::wheel_entry::Entry;
use super::wheel_slot::run_page_bytes;

const GROUP: u64 = u64::BITS as u64;
/// The first tombstone in a page counts as this much of the memtable's memory, which is more than
/// it takes. So scattered removals start a checkpoint before it has many pages to rewrite.
const PAGE_CHARGE_BYTES: usize = 128;
/// Blobs whose keys are this close are removed in one pass over their pages.
const NEARBY: u64 = 16;

#[derive(Debug, Default)]
pub struct Tombstones {
    /// A checkpoint has to rewrite at most about this many bytes of the tables for these
    /// tombstones.
    pub rewritten_bytes: u64,
    pub rows: SequenceSet,
    pub bodies: SequenceSet,
    /// These wheel entries are removed, each with its target id. The lock lets a checkpoint sort
    /// them in place.
    entries: Mutex<Vec<(u64, Entry)>>,
}

/// This set of sequences or body keys takes one bit for each, in groups of 64 neighbours.
#[derive(Debug, Default)]
pub struct SequenceSet(HashMap<u64, u64>);

impl SequenceSet {
    /// Returns true if the sequence was not in the set before.
    pub fn insert(&mut self, sequence: u64) -> bool {
        let bits = self.0.entry(sequence / GROUP).or_default();
        std::mem::replace(bits, *bits | 1 << (sequence % GROUP)) != *bits
    }

    pub fn contains(&self, sequence: u64) -> bool {
        let bits = self.0.get(&(sequence / GROUP));
        bits.is_some_and(|bits| bits >> (sequence % GROUP) & 1 == 1)
    }

    /// Returns ranges that together cover the set, in order. A range may have small gaps.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u64>> {
        let sequences = self.0.iter().sorted_unstable().flat_map(|(group, bits)| {
            let set = (0..GROUP).filter(move |bit| bits >> bit & 1 == 1);
            set.map(move |bit| group * GROUP + bit)
        });
        let alone = sequences.map(|sequence| sequence..=sequence);
        alone.coalesce(|one, next| match next.start() - one.end() <= NEARBY {
            true => Ok(*one.start()..=*next.end()),
            false => Err((one, next)),
        })
    }
}

impl Tombstones {
    /// Removes a row and its entries. Returns the memory that the tombstones take.
    pub fn add(&mut self, location: Location) -> usize {
        let Entry { sequence, size, .. } = location.entry;
        let (bits, bit) = (
            self.rows.0.entry(sequence / GROUP).or_default(),
            sequence % GROUP,
        );
        // The row's neighbours are assumed to be of its own size.
        let in_page = (PAGE_BYTES as u64 / (u64::from(size) + 1)).clamp(1, GROUP);
        let page = u64::MAX >> (GROUP - in_page) << (bit - bit % in_page);
        let new_pages = usize::from(*bits & page == 0);
        *bits |= 1 << bit;
        self.rewritten_bytes += (new_pages * PAGE_BYTES) as u64;
        let entries = location
            .entries()
            .map(|(target_id, entry)| self.add_entry(target_id, entry));
        entries.sum::<usize>() + new_pages * PAGE_CHARGE_BYTES
    }

    /// Removes an entry from a wheel, and leaves its row. Returns the memory that the tombstone
    /// takes.
    pub fn add_entry(&mut self, target_id: u64, entry: Entry) -> usize {
        // Each entry counts a page, because neighbouring rows may have their entries anywhere in
        // the wheels.
        self.rewritten_bytes += run_page_bytes(target_id) as u64;
        self.entries.get_mut().push((target_id, entry));
        size_of::<(u64, Entry)>()
    }

    /// Removes a body. Returns the memory that the tombstone takes.
    pub fn add_body(&mut self, key: u64) -> usize {
        self.bodies.insert(key);
        // A body shares one page with others. Its pieces are freed without being rewritten.
        self.rewritten_bytes += PAGE_BYTES as u64;
        PAGE_CHARGE_BYTES
    }

    pub fn sorted_entries(&self) -> MutexGuard<'_, Vec<(u64, Entry)>> {
        let mut entries = self.entries.lock();
        entries.sort_unstable();
        entries
    }
}

#[cfg(test)]
mod tests {
    use redb::StorageBackend;
    use redb::backends::InMemoryBackend;

    use super::super::deferred_writes::DeferredWrites;
    use crate::message::Target;
    use crate::store::local::Engine;
    use crate::store::{Command, MessageKey, Record};

    #[test]
    fn the_estimate_covers_what_neighbours_with_ids_and_scattered_times_rewrite() {
        let (file, target) = (InMemoryBackend::new, Target::new("/", ""));
        let tables = DeferredWrites::new(file());
        tables.apply().unwrap();
        let engine =
            Engine::open(tables.clone(), [Box::new(file()), Box::new(file())], 1, 1).unwrap();
        let checkpoint = || {
            engine.freeze().and_then(|()| engine.checkpoint()).unwrap();
            let mut content = vec![0; tables.len().unwrap() as usize];
            tables.read(0, &mut content).unwrap();
            content
        };
        let id = |number: u64| number.to_string().into();
        let schedule = |number| Command::Schedule {
            record: Record {
                target: target.clone(),
                due_ms: number * 7919 % 20_000,
                id: Some(id(number)),
                envelope: Default::default(),
            },
            body: Default::default(),
            keep_existing: false,
            receipt: None,
        };
        engine.commit((0..20_000).map(schedule)).unwrap();
        let before = checkpoint();
        let cancel =
            |number| Command::Cancel(MessageKey::Id(target.clone(), "".into(), id(number)));
        engine.commit((0..40).map(cancel)).unwrap();
        let estimate = engine.state.lock().active.tombstones.rewritten_bytes;
        let after = checkpoint();
        let pages = after.chunks(4096).enumerate();
        let is_new = |(index, page): &(usize, &[u8])| {
            before.chunks(4096).nth(*index).unwrap_or(&[0; 4096]) != *page
        };
        let rewritten = pages.filter(is_new).count() as u64 * 4096;
        assert!(
            (estimate / 4..=estimate).contains(&rewritten),
            "{rewritten} of {estimate}"
        );
    }
}
