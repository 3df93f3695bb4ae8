//! A Bloom filter over the names in the tables. Most ids that are looked up are new, and this says
//! so without reading a slot.
//!
//! It lives in memory only, at one to two bytes a name. Checkpoints build it a few parts at a time,
//! so a start does not wait for it, and a store without names has none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::entry::{Entry, HASH_BITS, HASH_INDEX};
use super::error::Error;
use super::memtable::Memtable;
use super::tables::Snapshot;
use crate::store::Position;

const PARTITIONS: usize = 64;
const PARTITION_SHIFT: u32 = HASH_BITS - PARTITIONS.ilog2();
/// A checkpoint starts on no further part once it has read this many names.
const BUILD_HASHES_MAX: usize = 400_000;
/// When full. It then lets about one absent name in thirty through.
const HASHES_PER_WORD: usize = 8;
const WORDS_MIN: usize = 64;

/// Each part covers a range of names. One that is not built lets every name through.
#[derive(Clone)]
pub struct BloomFilter([Option<Partition>; PARTITIONS]);

#[derive(Clone)]
struct Partition {
    /// Shared with the sieve that is in use, which more bits do not harm.
    words: Arc<[AtomicU64]>,
    /// Names that can be added before it is built anew, which also drops those that have gone.
    capacity_left: usize,
}

impl Default for BloomFilter {
    fn default() -> Self {
        Self([const { None }; PARTITIONS])
    }
}

impl BloomFilter {
    /// If not, the tables are certain to lack the name.
    pub fn may_contain(&self, name: u64) -> bool {
        self.0[partition_of(name)].as_ref().is_none_or(|part| {
            let (word, bits) = part.word_and_bits(name);
            word.load(Relaxed) & bits == bits
        })
    }

    /// The sieve for `snapshot`, which is the tables of this one with `layer` added.
    pub fn after(mut self, layer: &Memtable, snapshot: &Snapshot) -> Result<Self, Error> {
        let mut touched = [false; PARTITIONS];
        let (first, last) = (Entry::before(Position::at(0)), Entry::after(u64::MAX));
        for Entry { time: name, .. } in layer.scan(HASH_INDEX, first, last) {
            touched[partition_of(name)] = true;
            if let Some(part) = &mut self.0[partition_of(name)] {
                part.add(name);
            }
        }
        let mut read = 0;
        for (index, part) in self.0.iter_mut().enumerate() {
            if touched[index]
                && read < BUILD_HASHES_MAX
                && part.as_ref().is_none_or(|it| it.capacity_left == 0)
            {
                let first = (index as u64) << PARTITION_SHIFT;
                let last = first + (1 << PARTITION_SHIFT) - 1;
                let names = snapshot.scan(
                    HASH_INDEX,
                    Entry::before(Position::at(first)),
                    Entry::after(last),
                )?;
                let names: Vec<u64> = names
                    .map(|entry| Ok(entry?.time))
                    .collect::<Result<_, Error>>()?;
                read += names.len();
                *part = Some(Partition::new(&names));
            }
        }
        Ok(self)
    }
}

impl Partition {
    fn new(names: &[u64]) -> Self {
        let words = (2 * names.len() / HASHES_PER_WORD).max(WORDS_MIN);
        let mut part = Self {
            words: (0..words).map(|_| AtomicU64::new(0)).collect(),
            capacity_left: words * HASHES_PER_WORD,
        };
        names.iter().for_each(|&name| part.add(name));
        part
    }

    /// Only the checkpoint writes, and the store's lock publishes what it wrote.
    fn add(&mut self, name: u64) {
        let (word, bits) = self.word_and_bits(name);
        word.store(word.load(Relaxed) | bits, Relaxed);
        self.capacity_left = self.capacity_left.saturating_sub(1);
    }

    /// Names in order have their words in order, so that adding a layer is one sweep.
    fn word_and_bits(&self, name: u64) -> (&AtomicU64, u64) {
        let within = name & ((1 << PARTITION_SHIFT) - 1);
        let word = (within * self.words.len() as u64) >> PARTITION_SHIFT;
        let mixed = name.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = [58, 52, 46, 40].map(|shift| 1 << (mixed >> shift & 63));
        (
            &self.words[word as usize],
            bits.into_iter().fold(0, |all, bit| all | bit),
        )
    }
}

fn partition_of(name: u64) -> usize {
    (name >> PARTITION_SHIFT) as usize
}

#[cfg(test)]
mod tests {
    use redb::backends::InMemoryBackend;

    use super::*;
    use crate::message::Target;
    use crate::store::local::Engine;
    use crate::store::{Command, Outcome, Record};

    #[test]
    fn every_id_is_found_while_parts_are_built_added_to_and_built_again() {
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
        let parts = engine.state.lock().bloom.0.clone();
        assert!(
            parts
                .into_iter()
                .all(|it| it.unwrap().words.len() > WORDS_MIN)
        );
    }

    #[test]
    fn a_full_part_has_every_name_and_lets_few_others_through() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw =
            |count| Vec::from_iter((0..count).map(|_| random.u64(..1 << PARTITION_SHIFT)));
        let (first, later, absent) = (draw(20_000), draw(20_000), draw(20_000));
        let mut part = Partition::new(&first);
        later.iter().for_each(|&name| part.add(name));
        assert_eq!(part.capacity_left, 0);

        let mut sieve = BloomFilter::default();
        sieve.0[0] = Some(part);
        assert!(
            first
                .iter()
                .chain(&later)
                .all(|&name| sieve.may_contain(name))
        );
        let passed = absent
            .iter()
            .filter(|&&name| sieve.may_contain(name))
            .count();
        assert!(passed < absent.len() / 20, "{passed}");
    }
}
