//! Holds the store's secret seed, which keys the hashes in the hash index and the tags of the
//! journal's frames.
//!
//! The store's id cannot serve as the key, because every receipt shows it. A publisher who knew the
//! key could send a body that passes for a frame of the journal, or choose ids that crowd one slot
//! of the index.

use std::hash::Hasher;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::wheel_entry::{HASH_BITS, HASH_INDEX};
use crate::message::Receipt;

/// These low bits of an id's hash also depend on the routing key, and the other bits do not. So the
/// messages with one id are neighbours in the index, and still have different hashes.
const ROUTING_KEY_MASK: u64 = (1 << (HASH_BITS / 2)) - 1;

/// A seed does not implement `Debug`, so that it cannot reach a log.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Seed {
    pub journal: u64,
    hashes: u64,
}

impl Seed {
    pub fn new(random: u128) -> Self {
        Self {
            journal: random as u64,
            hashes: (random >> 64) as u64,
        }
    }

    pub fn id_hash(self, target_id: u64, routing_key: &[u8], id: &[u8]) -> u64 {
        let mut hasher = self.hasher(target_id, id);
        let first = finish(&hasher) & !ROUTING_KEY_MASK;
        hasher.write(routing_key);
        first | finish(&hasher) & ROUTING_KEY_MASK
    }

    /// Returns the range of hashes that an id can have, with any routing key. Other ids can hash
    /// into the same range.
    pub fn id_hashes(self, target_id: u64, id: &[u8]) -> RangeInclusive<u64> {
        let hash = finish(&self.hasher(target_id, id));
        hash & !ROUTING_KEY_MASK..=hash | ROUTING_KEY_MASK
    }

    pub fn receipt_hash(self, receipt: Receipt) -> u64 {
        let bytes = [receipt.origin, receipt.number].map(u64::to_be_bytes);
        finish(&self.hasher(HASH_INDEX, bytes.as_flattened()))
    }

    /// Starts a hash of `bytes`. Their length is hashed first, so that moving a byte between an id
    /// and its routing key changes the hash.
    fn hasher(self, target_id: u64, bytes: &[u8]) -> SipHasher13 {
        let mut hasher = SipHasher13::new_with_keys(self.hashes, target_id);
        hasher.write(&(bytes.len() as u64).to_be_bytes());
        hasher.write(bytes);
        hasher
    }
}

fn finish(hasher: &SipHasher13) -> u64 {
    hasher.finish() >> (u64::BITS - HASH_BITS)
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    const COUNT: usize = 100_000;

    /// Returns the size of the largest group of equal hashes. A lookup reads every row in such a
    /// group.
    fn most_with_one_hash(hash: impl Fn(&[u8]) -> u64) -> usize {
        let hashes = (0..COUNT).map(|number| hash(number.to_string().as_bytes()));
        hashes.counts().into_values().max().unwrap()
    }

    #[test]
    fn few_messages_share_a_hash_whether_they_share_an_id_or_a_routing_key() {
        let seed = Seed::new(u128::MAX / 7);
        assert_eq!(most_with_one_hash(|id| seed.id_hash(1, b"key", id)), 1);
        assert!(most_with_one_hash(|key| seed.id_hash(1, key, b"id")) <= 6);
        assert!(most_with_one_hash(|id| *seed.id_hashes(1, id).start()) <= 6);
    }

    #[test]
    fn ids_that_collide_in_one_store_do_not_in_another() {
        let [one, other] = [1 << 64, 2 << 64].map(Seed::new);
        let ids = (0..COUNT).map(|number| number.to_string().into_bytes());
        let groups = ids.into_group_map_by(|id| one.id_hashes(1, id));
        let pairs = Vec::from_iter(groups.values().filter(|ids| ids.len() > 1));
        let collides =
            |ids: &&&Vec<Vec<u8>>| other.id_hashes(1, &ids[0]) == other.id_hashes(1, &ids[1]);
        assert!(pairs.len() > 1000);
        assert_eq!(pairs.iter().filter(collides).count(), 0);
    }
}
