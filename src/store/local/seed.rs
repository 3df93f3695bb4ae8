//! The store's secret, which keys its hashes and the tags of its journal.
//!
//! The store's id is in every receipt. If a publisher could work out either from it, a body could
//! pass for a frame of the journal, and ids could be chosen to crowd one slot of the index.

use std::hash::Hasher;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::entry::{HASH_BITS, HASH_INDEX};
use crate::message::Receipt;

/// The low bits of an id's name, which also depend on its routing key. The others depend on the id
/// alone. So one id's messages are neighbours in the index, and still have names of their own.
const ROUTING_KEY_MASK: u64 = (1 << (HASH_BITS / 2)) - 1;

/// It has no `Debug`, so that it cannot reach a log.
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

    pub fn id_hash(self, owner: u64, routing_key: &[u8], id: &[u8]) -> u64 {
        let mut hasher = self.hasher(owner, id);
        let first = finish(&hasher) & !ROUTING_KEY_MASK;
        hasher.write(routing_key);
        first | finish(&hasher) & ROUTING_KEY_MASK
    }

    /// The names that an id has with any routing key. Other ids have some of them too.
    pub fn id_hashes(self, owner: u64, id: &[u8]) -> RangeInclusive<u64> {
        let name = finish(&self.hasher(owner, id));
        name & !ROUTING_KEY_MASK..=name | ROUTING_KEY_MASK
    }

    pub fn receipt_hash(self, alias: Receipt) -> u64 {
        let bytes = [alias.origin, alias.number].map(u64::to_be_bytes);
        finish(&self.hasher(HASH_INDEX, bytes.as_flattened()))
    }

    /// The length comes first, so that no byte can move between an id and its routing key.
    fn hasher(self, owner: u64, bytes: &[u8]) -> SipHasher13 {
        let mut hasher = SipHasher13::new_with_keys(self.hashes, owner);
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

    /// A lookup reads every row that has its name.
    fn most_with_one_hash(name: impl Fn(&[u8]) -> u64) -> usize {
        let names = (0..COUNT).map(|number| name(number.to_string().as_bytes()));
        names.counts().into_values().max().unwrap()
    }

    #[test]
    fn few_messages_share_a_name_whether_they_share_an_id_or_a_routing_key() {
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
