//! This file rebuilds the hash index, which is the main work of the upgrade from format 2.
//!
//! Format 2 has no seed: the store's id keys its hashes and its journal, and the hash of an id does
//! not depend on the routing key. The upgrade takes three steps.
//!
//! 1. Checkpoints move all that the journals hold into the tables, still in format 2.
//! 2. The next journal is opened under the seed. Format 2 takes that file for an unused one.
//! 3. One commit of the tables stores the seed, a new hash index, and the generation that makes the
//!    new journal the current one.
//!
//! Until that commit the store is of format 2, and the next start begins again. The rows are not
//! rewritten, so the upgrade needs no space for a second copy of them.

use itertools::Itertools;

use super::blobs::BlobReader;
use super::error::Error;
use super::hash_seed::Seed;
use super::row::Row;
use super::wheel;
use super::wheel_entry::HASH_INDEX;
use super::wheel_slot::Runs;

/// The index is built from this many hashes at a time, which take 24 bytes of memory each.
const HASHES_AT_ONCE: usize = 512 << 10;

/// Replaces the hash index with one that is made from the rows.
pub fn rebuild_hash_index(runs: &mut Runs<'_>, rows: &BlobReader, seed: Seed) -> Result<(), Error> {
    if !wheel::clear(runs, HASH_INDEX)? {
        return Ok(());
    }
    for rows in &rows.starting_at(0)?.chunks(HASHES_AT_ONCE / 2) {
        let mut hashes = Vec::new();
        for pair in rows {
            let (sequence, bytes) = pair?;
            let location = Row::decode(sequence, bytes)?.location(seed);
            let entries = location
                .entries()
                .filter(|(target_id, _)| *target_id == HASH_INDEX);
            hashes.extend(entries.map(|(_, entry)| entry));
        }
        hashes.sort_unstable();
        wheel::add(runs, HASH_INDEX, hashes)?;
    }
    Ok(())
}
