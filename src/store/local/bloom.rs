//! Keeps a Bloom filter over the hash index in the tables. Most ids that are looked up are new, and
//! the filter shows that without reading a slot.
//!
//! The filter lives only in memory, at one to two bytes for each hash. Checkpoints build it a few
//! partitions at a time, so a start does not wait for it, and a store with an empty hash index has
//! none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::error::Error;
use super::memtable::Memtable;
use super::tables::Snapshot;
use super::wheel_entry::{Entry, HASH_BITS, HASH_INDEX};
use crate::store::Position;

const PARTITIONS: usize = 64;
const PARTITION_SHIFT: u32 = HASH_BITS - PARTITIONS.ilog2();
/// A checkpoint builds no further partition once it has read this many hashes.
const BUILD_HASHES_MAX: usize = 400_000;
/// A full partition has this many hashes for each word, and then gives a false positive for about
/// one absent hash in thirty.
const HASHES_PER_WORD: usize = 8;
const WORDS_MIN: usize = 64;

/// Each partition covers a range of hashes. A partition that is not built yet reports every hash as
/// possibly present.
#[derive(Clone)]
pub struct BloomFilter([Option<Partition>; PARTITIONS]);

#[derive(Clone)]
struct Partition {
    /// A checkpoint shares these words with the filter that is in use. Setting more bits does that
    /// filter no harm.
    words: Arc<[AtomicU64]>,
    /// This many more hashes can be added before the partition is rebuilt. A rebuild also drops the
    /// hashes that have left the tables.
    capacity_left: usize,
}

impl Default for BloomFilter {
    fn default() -> Self {
        Self([const { None }; PARTITIONS])
    }
}

impl BloomFilter {
    /// Returns false only if the tables certainly lack the hash.
    pub fn may_contain(&self, hash: u64) -> bool {
        self.0[partition_of(hash)].as_ref().is_none_or(|partition| {
            let (word, bits) = partition.word_and_bits(hash);
            word.load(Relaxed) & bits == bits
        })
    }

    /// Returns the filter for `snapshot`, which must be this filter's tables with `memtable` added.
    pub fn after(mut self, memtable: &Memtable, snapshot: &Snapshot) -> Result<Self, Error> {
        let mut touched = [false; PARTITIONS];
        let (first, last) = (Entry::before(Position::at(0)), Entry::after(u64::MAX));
        for Entry { time: hash, .. } in memtable.scan(HASH_INDEX, first, last) {
            touched[partition_of(hash)] = true;
            if let Some(partition) = &mut self.0[partition_of(hash)] {
                partition.add(hash);
            }
        }
        let mut read = 0;
        for (index, partition) in self.0.iter_mut().enumerate() {
            if touched[index]
                && read < BUILD_HASHES_MAX
                && partition.as_ref().is_none_or(|it| it.capacity_left == 0)
            {
                let first = (index as u64) << PARTITION_SHIFT;
                let last = first + (1 << PARTITION_SHIFT) - 1;
                let hashes = snapshot.scan(
                    HASH_INDEX,
                    Entry::before(Position::at(first)),
                    Entry::after(last),
                )?;
                let hashes: Vec<u64> = hashes
                    .map(|entry| Ok(entry?.time))
                    .collect::<Result<_, Error>>()?;
                read += hashes.len();
                *partition = Some(Partition::new(&hashes));
            }
        }
        Ok(self)
    }
}

impl Partition {
    fn new(hashes: &[u64]) -> Self {
        let words = (2 * hashes.len() / HASHES_PER_WORD).max(WORDS_MIN);
        let mut partition = Self {
            words: (0..words).map(|_| AtomicU64::new(0)).collect(),
            capacity_left: words * HASHES_PER_WORD,
        };
        hashes.iter().for_each(|&hash| partition.add(hash));
        partition
    }

    /// Adds a hash. Relaxed ordering is enough, because only the checkpoint writes, and the store's
    /// lock publishes its writes.
    fn add(&mut self, hash: u64) {
        let (word, bits) = self.word_and_bits(hash);
        word.store(word.load(Relaxed) | bits, Relaxed);
        self.capacity_left = self.capacity_left.saturating_sub(1);
    }

    /// Returns the word and the bits that stand for a hash. Ascending hashes map to ascending
    /// words, so adding a memtable is one pass over the memory.
    fn word_and_bits(&self, hash: u64) -> (&AtomicU64, u64) {
        let within = hash & ((1 << PARTITION_SHIFT) - 1);
        let word = (within * self.words.len() as u64) >> PARTITION_SHIFT;
        let mixed = hash.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = [58, 52, 46, 40].map(|shift| 1 << (mixed >> shift & 63));
        (
            &self.words[word as usize],
            bits.into_iter().fold(0, |all, bit| all | bit),
        )
    }
}

fn partition_of(hash: u64) -> usize {
    (hash >> PARTITION_SHIFT) as usize
}

#[cfg(test)]
mod tests {
    use redb::backends::InMemoryBackend;

    use super::*;
    use crate::message::Target;
    use crate::store::local::Engine;
    use crate::store::{Command, Outcome, Record};

    #[test]
    fn every_id_is_found_while_partitions_are_built_added_to_and_built_again() {
        const ROUND: usize = PARTITIONS * WORDS_MIN * HASHES_PER_WORD * 2 / 5;
        let file = InMemoryBackend::new;
        let engine = Engine::open(file(), [Box::new(file()), Box::new(file())], 1, 1).unwrap();
        let schedule = |number: usize| Command::Schedule {
            record: Record {
                target: Target::new("/", ""),
                due_ms: number as u64,
                id: Some(number.to_string().into()),
                envelope: Default::default(),
            },
            body: Default::default(),
            keep_existing: true,
            receipt: None,
        };
        for end in [ROUND, 2 * ROUND, 3 * ROUND] {
            engine.commit((end - ROUND..end).map(schedule)).unwrap();
            engine.freeze().unwrap();
            engine.checkpoint().unwrap();
            let again = engine.commit((0..end).step_by(7).map(schedule)).unwrap();
            assert!(again.iter().all(|it| matches!(it, Outcome::Kept(_))));
        }
        let partitions = engine.state.lock().bloom.0.clone();
        assert!(
            partitions
                .into_iter()
                .all(|it| it.unwrap().words.len() > WORDS_MIN)
        );
    }

    #[test]
    fn a_full_partition_has_every_hash_and_lets_few_others_through() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw =
            |count| Vec::from_iter((0..count).map(|_| random.u64(..1 << PARTITION_SHIFT)));
        let (first, later, absent) = (draw(20_000), draw(20_000), draw(20_000));
        let mut partition = Partition::new(&first);
        later.iter().for_each(|&hash| partition.add(hash));
        assert_eq!(partition.capacity_left, 0);

        let mut filter = BloomFilter::default();
        filter.0[0] = Some(partition);
        assert!(
            first
                .iter()
                .chain(&later)
                .all(|&hash| filter.may_contain(hash))
        );
        let passed = absent
            .iter()
            .filter(|&&hash| filter.may_contain(hash))
            .count();
        assert!(passed < absent.len() / 20, "{passed}");
    }
}
