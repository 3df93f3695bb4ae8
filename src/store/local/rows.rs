//! The messages in the redb file, by sequence.
//!
//! redb rounds a page up to a power of two, and common bodies are a power of two already. So the
//! front of a large row is cut into pieces that each fill a page, and only the rest stays under
//! its sequence, followed by the number of pieces.

use std::ops::Bound;

use bytes::Bytes;
use redb::{ReadOnlyTable, ReadTransaction, TableDefinition, WriteTransaction};

use super::checksum::{append_checksum, verify};
use super::entry::HASH_INDEX;
use super::error::Error;
use super::memtable::Memtable;
use super::redb_layout::PAGE_BYTES;

type Sequence = &'static [u8; 8];
/// The sequence and the piece's index.
type PieceKey = &'static [u8; 10];
type Blob = &'static [u8];
type Read = Result<(u64, Bytes), Error>;

pub const ROWS: TableDefinition<Sequence, Blob> = TableDefinition::new("rows");
pub const PIECES: TableDefinition<PieceKey, Blob> = TableDefinition::new("pieces");

const LARGEST_PAGE: usize = 256 << 10;
/// Left in a piece's page for its key, its checksum and redb's own fields.
const MARGIN: usize = 32;

const MISSING_PIECE: Error = Error::Damaged("a part of a message is missing");

pub struct Rows {
    rows: ReadOnlyTable<Sequence, Blob>,
    pieces: ReadOnlyTable<PieceKey, Blob>,
}

impl Rows {
    pub fn open(transaction: &ReadTransaction) -> Result<Self, Error> {
        Ok(Self {
            rows: transaction.open_table(ROWS)?,
            pieces: transaction.open_table(PIECES)?,
        })
    }

    pub fn get(&self, sequence: u64) -> Result<Option<Bytes>, Error> {
        let rest = self.rows.get_owned(&sequence.to_be_bytes())?;
        rest.map(|it| self.join(sequence, it.value())).transpose()
    }

    /// The rows from this sequence on.
    pub fn starting_at(&self, first: u64) -> Result<impl Iterator<Item = Read>, Error> {
        Ok(self.rows.range_owned(&first.to_be_bytes()..)?.map(|pair| {
            let (sequence, rest) = pair?;
            let sequence = u64::from_be_bytes(*sequence.value());
            Ok((sequence, self.join(sequence, rest.value())?))
        }))
    }

    fn join(&self, sequence: u64, sealed: &[u8]) -> Result<Bytes, Error> {
        let value = verify(&sequence.to_be_bytes(), sealed)?;
        let (rest, count) = value.split_last_chunk().ok_or(MISSING_PIECE)?;
        if *count == [0; 2] {
            return Ok(Bytes::copy_from_slice(rest));
        }
        let (mut row, count) = (Vec::new(), u16::from_be_bytes(*count));
        for key in (0..count).map(|index| piece_key(sequence, index)) {
            let piece = self.pieces.get_owned(&key)?.ok_or(MISSING_PIECE)?;
            let piece = verify(&key, piece.value())?;
            if row.is_empty() {
                // No piece is longer than the first.
                row.reserve_exact(piece.len() * usize::from(count) + rest.len());
            }
            row.extend_from_slice(piece);
        }
        row.extend_from_slice(rest);
        row.shrink_to_fit();
        Ok(row.into())
    }
}

/// Removes the rows that a layer has removed, and adds those that it has added.
pub fn write(transaction: &WriteTransaction, memtable: &Memtable) -> Result<(), Error> {
    let mut rows = transaction.open_table(ROWS)?;
    let mut pieces = transaction.open_table(PIECES)?;
    for range in memtable.tombstones.ranges() {
        let [first, last] = [range.start(), range.end()].map(|it| it.to_be_bytes());
        let stays =
            |key: &[u8; 8], _: &[u8]| !memtable.tombstones.contains(u64::from_be_bytes(*key));
        rows.retain_in(&first..=&last, stays)?;
    }
    for (_, entry) in memtable
        .tombstones
        .sorted_entries()
        .iter()
        .filter(|(target_id, _)| *target_id != HASH_INDEX)
    {
        for (index, _) in (0..).zip(piece_lengths(entry.size as usize)) {
            pieces.remove(&piece_key(entry.sequence, index))?;
        }
    }

    // Sequences only rise, so new rows go at the end, where a cursor packs its pages full.
    let mut rows_end = rows.upper_bound_mut(Bound::<Sequence>::Unbounded)?;
    let mut value = Vec::new();
    let mut insert = |sequence: u64, mut rest: &[u8]| {
        let mut count = 0;
        for length in piece_lengths(rest.len()) {
            let (key, piece) = (piece_key(sequence, count), &rest[..length]);
            piece.clone_into(&mut value);
            pieces.insert(&key, append_checksum(&key, &mut value))?;
            (rest, count) = (&rest[length..], count + 1);
        }
        let key = sequence.to_be_bytes();
        rest.clone_into(&mut value);
        value.extend(count.to_be_bytes());
        Ok::<_, Error>(rows_end.insert_before(&key, append_checksum(&key, &mut value))?)
    };
    for (sequence, row) in &memtable.rows {
        insert(*sequence, row)?;
    }
    Ok(rows_end.close()?)
}

/// Part of the format. What the pieces leave of a row is less than the smallest page.
pub fn piece_lengths(mut row_bytes: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let page = LARGEST_PAGE.min(1 << (row_bytes + MARGIN).ilog2());
        (page >= PAGE_BYTES).then(|| {
            row_bytes -= page - MARGIN;
            page - MARGIN
        })
    })
}

fn piece_key(sequence: u64, index: u16) -> [u8; 10] {
    let mut key = [0; 10];
    key[..8].copy_from_slice(&sequence.to_be_bytes());
    key[8..].copy_from_slice(&index.to_be_bytes());
    key
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use redb::backends::InMemoryBackend;
    use redb::{Database, ReadableDatabase, ReadableTableMetadata};

    use super::super::entry::Entry;
    use super::super::format::Location;
    use super::*;

    fn location(sequence: u64, size: usize) -> Location {
        let entry = Entry {
            time: 0,
            sequence,
            size: size as u32,
        };
        Location {
            target_id: 1,
            entry,
            hashes: [None; 2],
        }
    }

    fn database() -> Database {
        let backend = InMemoryBackend::new();
        Database::builder().create_with_backend(backend).unwrap()
    }

    fn apply(database: &Database, memtable: &Memtable) -> Rows {
        let transaction = database.begin_write().unwrap();
        write(&transaction, memtable).unwrap();
        transaction.commit().unwrap();
        Rows::open(&database.begin_read().unwrap()).unwrap()
    }

    fn adding(sizes: impl IntoIterator<Item = usize>) -> Memtable {
        let mut memtable = Memtable::default();
        for (sequence, size) in (0..).zip(sizes) {
            let mut row = vec![0; size];
            fastrand::Rng::with_seed(sequence).fill(&mut row);
            memtable.add(location(sequence, size), row.into());
        }
        memtable
    }

    #[test]
    fn rows_at_every_page_boundary_come_back_whole_and_leave_nothing() {
        let edges = (12..=20).map(|bits| (1 << bits) - MARGIN);
        let mut left = adding(edges.flat_map(|edge| [1, edge - 1, edge, edge + 1, edge + 100]));
        let database = database();
        let mut rows = apply(&database, &left);
        for every in [3, 2, 1] {
            let stored: std::collections::BTreeMap<_, _> =
                rows.starting_at(0).unwrap().try_collect().unwrap();
            assert!(stored == left.rows);
            let mut memtable = Memtable::default();
            for (sequence, row) in left
                .rows
                .extract_if(.., |sequence, _| sequence % every == 0)
            {
                assert!(rows.get(sequence).unwrap().as_ref() == Some(&row));
                memtable.remove(location(sequence, row.len()));
            }
            rows = apply(&database, &memtable);
        }
        assert!(rows.rows.is_empty().unwrap() && rows.pieces.is_empty().unwrap());
    }

    #[test]
    fn a_row_just_over_a_power_of_two_wastes_little() {
        for size in [4 << 10, 64 << 10, 1 << 20].map(|body| body + 60) {
            let count = (4 << 20) / size;
            let database = database();
            let rows = apply(&database, &adding(vec![size; count]));
            let tables = [rows.rows.stats().unwrap(), rows.pieces.stats().unwrap()];
            let wasted: u64 = tables.iter().map(|it| it.fragmented_bytes()).sum();
            assert!(wasted < (size * count / 20) as u64, "{wasted} for {size}");
        }
    }
}
