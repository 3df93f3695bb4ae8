//! This file stores byte strings of any size in redb under a number. Rows and bodies are such
//! blobs.
//!
//! redb rounds a page up to a power of two, and common bodies are a power of two already. So the
//! start of a large blob is cut into *pieces* that each fill a page. Only the *rest* of the blob is
//! stored under its key, followed by the number of pieces. A small blob has no pieces.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;
use redb::{
    ReadOnlyTable, ReadTransaction, ReadableTable, ReadableTableMetadata, TableDefinition,
    WriteTransaction,
};

use super::checksum::{CHECKSUM_BYTES, append_checksum, verify};
use super::error::Error;
use super::redb_layout::PAGE_BYTES;
use super::tombstones::SequenceSet;

type RestKey = &'static [u8; 8];
/// A piece's key is the key of its blob, followed by the piece's index.
type PieceKey = &'static [u8; 10];
type Value = &'static [u8];

const LARGEST_PAGE_BYTES: usize = 256 << 10;
/// A piece leaves this much of its page for its key, its checksum and redb's own fields.
const MARGIN_BYTES: usize = 32;

pub const MISSING_PART: Error = Error::Damaged("a part of a message is missing");

/// These two tables hold the blobs of one kind.
pub struct BlobTables {
    pub rests: TableDefinition<'static, RestKey, Value>,
    pub pieces: TableDefinition<'static, PieceKey, Value>,
}

/// A reader sees the blobs of one kind as one commit of redb left them.
pub struct BlobReader {
    rests: ReadOnlyTable<RestKey, Value>,
    pieces: ReadOnlyTable<PieceKey, Value>,
}

impl BlobTables {
    pub fn open(&self, transaction: &ReadTransaction) -> Result<BlobReader, Error> {
        Ok(BlobReader {
            rests: transaction.open_table(self.rests)?,
            pieces: transaction.open_table(self.pieces)?,
        })
    }

    /// Removes the blobs that have these keys, and ignores keys that have no blob.
    pub fn remove(&self, transaction: &WriteTransaction, keys: &SequenceSet) -> Result<(), Error> {
        let mut rests = transaction.open_table(self.rests)?;
        let mut piece_keys = Vec::new();
        for range in keys.ranges() {
            let [first, last] = [range.start(), range.end()].map(|it| it.to_be_bytes());
            rests.retain_in(&first..=&last, |key, value| {
                let key = u64::from_be_bytes(*key);
                let is_removed = keys.contains(key);
                let value = &value[..value.len().saturating_sub(CHECKSUM_BYTES)];
                if is_removed && let Some((_, count)) = split_rest(value) {
                    piece_keys.extend((0..count).map(|index| piece_key(key, index)));
                }
                !is_removed
            })?;
        }
        let mut pieces = transaction.open_table(self.pieces)?;
        for key in piece_keys {
            pieces.remove(&key)?;
        }
        Ok(())
    }

    pub fn add(
        &self,
        transaction: &WriteTransaction,
        blobs: &BTreeMap<u64, Bytes>,
    ) -> Result<(), Error> {
        let mut rests = transaction.open_table(self.rests)?;
        let mut pieces = transaction.open_table(self.pieces)?;
        let mut write_pieces = |key: u64, mut rest: &[u8], value: &mut Vec<u8>| {
            let mut count = 0;
            for length in piece_lengths(rest.len()) {
                let key = piece_key(key, count);
                rest[..length].clone_into(value);
                pieces.insert(&key, append_checksum(&key, value))?;
                (rest, count) = (&rest[length..], count + 1);
            }
            rest.clone_into(value);
            value.extend(count.to_be_bytes());
            append_checksum(&key.to_be_bytes(), value);
            Ok::<_, Error>(key.to_be_bytes())
        };
        let last = rests
            .last()?
            .map(|(key, _)| u64::from_be_bytes(*key.value()));
        let (first_new, mut value) = (last.map_or(0, |last| last + 1), Vec::new());
        // Only a repair adds blobs out of order.
        for (key, blob) in blobs.range(..first_new) {
            rests.insert(&write_pieces(*key, blob, &mut value)?, &value[..])?;
        }
        // Keys otherwise rise, so new blobs go at the end, where a cursor packs its pages full.
        let mut end = rests.upper_bound_mut(Bound::<RestKey>::Unbounded)?;
        for (key, blob) in blobs.range(first_new..) {
            end.insert_before(&write_pieces(*key, blob, &mut value)?, &value[..])?;
        }
        Ok(end.close()?)
    }
}

impl BlobReader {
    pub fn get(&self, key: u64) -> Result<Option<Bytes>, Error> {
        let rest = self.rests.get_owned(&key.to_be_bytes())?;
        rest.map(|it| self.join(key, it.value())).transpose()
    }

    /// Returns the blobs from this key on, in order and with their keys.
    pub fn starting_at(
        &self,
        first: u64,
    ) -> Result<impl Iterator<Item = Result<(u64, Bytes), Error>>, Error> {
        Ok(self.rests.range_owned(&first.to_be_bytes()..)?.map(|pair| {
            let (key, rest) = pair?;
            let key = u64::from_be_bytes(*key.value());
            Ok((key, self.join(key, rest.value())?))
        }))
    }

    pub fn count(&self) -> Result<u64, Error> {
        let count = self.rests.len()?;
        debug_assert!(count > 0 || self.pieces.is_empty()?, "a piece has leaked");
        Ok(count)
    }

    fn join(&self, key: u64, value: &[u8]) -> Result<Bytes, Error> {
        let (rest, count) = split_rest(verify(&key.to_be_bytes(), value)?).ok_or(MISSING_PART)?;
        if count == 0 {
            return Ok(Bytes::copy_from_slice(rest));
        }
        let mut blob = Vec::new();
        for key in (0..count).map(|index| piece_key(key, index)) {
            let piece = self.pieces.get_owned(&key)?.ok_or(MISSING_PART)?;
            let piece = verify(&key, piece.value())?;
            if blob.is_empty() {
                // No piece is longer than the first.
                blob.reserve_exact(piece.len() * usize::from(count) + rest.len());
            }
            blob.extend_from_slice(piece);
        }
        blob.extend_from_slice(rest);
        blob.shrink_to_fit();
        Ok(blob.into())
    }
}

/// Returns the lengths of a blob's pieces, which leave a rest of less than a page. These lengths
/// are part of the format.
pub fn piece_lengths(mut blob_bytes: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let page = LARGEST_PAGE_BYTES.min(1 << (blob_bytes + MARGIN_BYTES).ilog2());
        (page >= PAGE_BYTES).then(|| {
            blob_bytes -= page - MARGIN_BYTES;
            page - MARGIN_BYTES
        })
    })
}

pub fn has_pieces(blob_bytes: usize) -> bool {
    blob_bytes + MARGIN_BYTES >= PAGE_BYTES
}

/// Splits the value under a blob's key, less its checksum, into the rest and the number of pieces.
pub fn split_rest(value: &[u8]) -> Option<(&[u8], u16)> {
    let (rest, count) = value.split_last_chunk()?;
    Some((rest, u16::from_be_bytes(*count)))
}

fn piece_key(blob_key: u64, index: u16) -> [u8; 10] {
    let mut key = [0; 10];
    key[..8].copy_from_slice(&blob_key.to_be_bytes());
    key[8..].copy_from_slice(&index.to_be_bytes());
    key
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use redb::backends::InMemoryBackend;
    use redb::{Database, ReadableDatabase};

    use super::super::row::ROWS;
    use super::*;

    type Blobs = BTreeMap<u64, Bytes>;

    fn database() -> Database {
        let backend = InMemoryBackend::new();
        Database::builder().create_with_backend(backend).unwrap()
    }

    fn apply(database: &Database, removed: &SequenceSet, added: &Blobs) -> BlobReader {
        let transaction = database.begin_write().unwrap();
        ROWS.remove(&transaction, removed).unwrap();
        ROWS.add(&transaction, added).unwrap();
        transaction.commit().unwrap();
        ROWS.open(&database.begin_read().unwrap()).unwrap()
    }

    fn blobs_of(sizes: impl IntoIterator<Item = usize>) -> Blobs {
        let blob = |(key, size)| {
            let mut blob = vec![0; size];
            fastrand::Rng::with_seed(key).fill(&mut blob);
            (key, blob.into())
        };
        (0..).zip(sizes).map(blob).collect()
    }

    #[test]
    fn blobs_at_every_page_boundary_come_back_whole_and_leave_nothing() {
        let edges = (12..=20).map(|bits| (1 << bits) - MARGIN_BYTES);
        let mut left = blobs_of(edges.flat_map(|edge| [1, edge - 1, edge, edge + 1, edge + 100]));
        let database = database();
        // The second half of the blobs goes in between those of the first.
        let (even, odd) = left.clone().into_iter().partition(|(key, _)| key % 2 == 0);
        apply(&database, &SequenceSet::default(), &odd);
        let mut reader = apply(&database, &SequenceSet::default(), &even);
        for every in [3, 2, 1] {
            let stored: Blobs = reader.starting_at(0).unwrap().try_collect().unwrap();
            assert!(stored == left);
            let mut removed = SequenceSet::default();
            for (key, blob) in left.extract_if(.., |key, _| key % every == 0) {
                assert!(reader.get(key).unwrap() == Some(blob));
                removed.insert(key);
            }
            reader = apply(&database, &removed, &Blobs::new());
        }
        assert!(reader.rests.is_empty().unwrap() && reader.pieces.is_empty().unwrap());
    }

    #[test]
    fn a_blob_just_over_a_power_of_two_wastes_little() {
        for size in [4 << 10, 64 << 10, 1 << 20].map(|body| body + 60) {
            let count = (4 << 20) / size;
            let (database, blobs) = (database(), blobs_of(vec![size; count]));
            let reader = apply(&database, &SequenceSet::default(), &blobs);
            let tables = [
                reader.rests.stats().unwrap(),
                reader.pieces.stats().unwrap(),
            ];
            let wasted: u64 = tables.iter().map(|it| it.fragmented_bytes()).sum();
            assert!(wasted < (size * count / 20) as u64, "{wasted} for {size}");
        }
    }
}
