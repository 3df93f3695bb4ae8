//! Getting the messages out of damaged tables, and telling which ones are lost.
//!
//! The rows and the wheels each say which messages are pending, so either makes up for the other.
//! A row never changes. So if a wheel has a message whose row is cut off, any copy of that row in the
//! file will do, even one in a page that is no longer in use. If both have gaps, the accounts say how
//! many messages are unaccounted for, and a copy may as well be of a message that has left.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::catalog::Catalog;
use super::entry::HASH_INDEX;
use super::error::Error;
use super::format::{self, Location, Row, TargetTotals};
use super::raw_reader::{KeyValue, RawReader};
use super::redb_layout::Layout;
use super::rows::piece_lengths;
use super::tombstones::SequenceSet;
use super::wheel_slot;

/// A sequence, and the index of a piece or [`REST`].
type PartKey = (u64, u16);
/// What the pieces leave of a row comes behind them.
const REST: u16 = u16::MAX;

pub struct RowRecovery<'a> {
    reader: &'a RawReader<'a>,
    catalog: &'a Catalog,
    /// The rows that sound links lead to.
    reachable: SequenceSet,
    /// The other messages that the wheels have.
    missing: BTreeMap<u64, Location>,
    /// The rows with at least one entry in the wheel of names, and those with two.
    indexed: [SequenceSet; 2],
    are_wheels_complete: bool,
    copies: BTreeMap<PartKey, PartCopy>,
    /// By owner, how many messages neither the rows nor the wheels have.
    pub unaccounted: BTreeMap<u64, u64>,
}

pub enum Recovered {
    Pending {
        sequence: u64,
        row: Bytes,
        is_superseded: bool,
    },
    /// This is a sound row of a message that may have been released or cancelled.
    Uncertain { sequence: u64, row: Bytes },
    Lost {
        location: Location,
        /// What is left of the row, unchecked, with zeros for the pieces that are gone.
        remains: Bytes,
        /// Whether the index shows that its receipt is not the one of its sequence.
        has_explicit_receipt: bool,
    },
}

/// Where a search has found a part of a row.
struct PartCopy {
    offset: u64,
    length: usize,
    is_sound: bool,
}

struct Part {
    key: PartKey,
    bytes: Bytes,
    is_sound: bool,
}

impl<'a> RowRecovery<'a> {
    pub fn new(reader: &'a RawReader<'a>, catalog: &'a Catalog) -> Result<Self, Error> {
        let mut recovery = Self {
            reader,
            catalog,
            reachable: SequenceSet::default(),
            missing: BTreeMap::new(),
            indexed: Default::default(),
            are_wheels_complete: false,
            copies: BTreeMap::new(),
            unaccounted: BTreeMap::new(),
        };
        let (mut counts, are_rows_whole) = reader.track_gaps(|| recovery.read_rows())?;
        let ((), are_wheels_whole) = reader.track_gaps(|| recovery.read_wheels())?;
        let has_directory = catalog.directory.is_some();
        recovery.are_wheels_complete = are_wheels_whole && has_directory;
        if are_rows_whole && has_directory {
            return Ok(recovery);
        }
        if !recovery.are_wheels_complete {
            for location in recovery.missing.values() {
                *counts.entry(location.target_id).or_default() += 1;
            }
            let short = catalog.totals.iter().map(|(target_id, totals)| {
                let found = counts.get(target_id).copied().unwrap_or(0);
                (*target_id, totals.messages.saturating_sub(found))
            });
            recovery.unaccounted = short.filter(|(_, count)| *count > 0).collect();
        }
        recovery.search_copies()?;
        Ok(recovery)
    }

    /// Gives the messages in order of sequence, and then those of which nothing is left.
    pub fn for_each(
        &self,
        mut visit: impl FnMut(Recovered) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut seen = SequenceSet::default();
        let lost = |location: Location, parts: &[Part]| Recovered::Lost {
            location,
            remains: remains(parts, location.entry.size as usize),
            has_explicit_receipt: self.indexed[1].contains(location.entry.sequence),
        };
        self.for_each_row(|sequence, parts| {
            let missing = self.missing.get(&sequence);
            if missing.is_some() {
                seen.insert(sequence);
            }
            let row = join(parts).filter(|row| {
                let head = format::decode::<Row<'_>>(row);
                head.is_ok_and(|head| {
                    missing.is_none_or(|location| head.is_at(location, row.len()))
                })
            });
            match (row, missing) {
                (Some(row), _) if missing.is_some() || self.reachable.contains(sequence) => {
                    let head: Row<'_> = format::decode(&row)?;
                    let named = &self.indexed[usize::from(head.explicit_receipt.is_some())];
                    let lacks_id = head.id.is_some() && !named.contains(sequence);
                    visit(Recovered::Pending {
                        sequence,
                        row,
                        is_superseded: lacks_id && self.are_wheels_complete,
                    })
                }
                (Some(row), _) if self.may_lack(format::decode::<Row<'_>>(&row)?.target_id) => {
                    visit(Recovered::Uncertain { sequence, row })
                }
                (None, Some(location)) => visit(lost(*location, parts)),
                _ => Ok(()),
            }
        })?;
        let mut gone = self
            .missing
            .values()
            .filter(|it| !seen.contains(it.entry.sequence));
        gone.try_for_each(|location| visit(lost(*location, &[])))
    }

    /// Whether an owner may have messages that neither the rows nor the wheels lead to.
    fn may_lack(&self, target_id: u64) -> bool {
        self.unaccounted.contains_key(&target_id) || !self.catalog.is_exact
    }

    /// Gives the number of rows of each owner.
    fn read_rows(&mut self) -> Result<HashMap<u64, u64>, Error> {
        let (mut linked, mut counts) = (SequenceSet::default(), HashMap::default());
        self.for_each_row(|sequence, parts| {
            if let Some(Ok(row)) = join(parts).as_deref().map(format::decode::<Row<'_>>) {
                linked.insert(sequence);
                *counts.entry(row.target_id).or_default() += 1;
            }
            Ok(())
        })?;
        self.reachable = linked;
        Ok(counts)
    }

    fn read_wheels(&mut self) -> Result<(), Error> {
        for run in self.reader.walk(self.catalog.root("runs")) {
            let KeyValue { key, value, .. } = run?;
            let target_id = key
                .first_chunk()
                .map_or(HASH_INDEX, |it| u64::from_be_bytes(*it));
            for entry in wheel_slot::entries_in(&value) {
                if target_id == HASH_INDEX {
                    let is_second = self.indexed[0].contains(entry.sequence);
                    self.indexed[usize::from(is_second)].insert(entry.sequence);
                } else if !self.reachable.contains(entry.sequence) {
                    self.missing
                        .insert(entry.sequence, Location::without_hashes(target_id, entry));
                }
            }
        }
        Ok(())
    }

    fn search_copies(&mut self) -> Result<(), Error> {
        let wants_any = !self.are_wheels_complete;
        for layout in [8, 10].map(|width| Layout::keyed(Some(width))) {
            self.reader.search(layout, |pair| {
                let key @ (sequence, _) = part_key(&pair.key);
                let is_wanted = match self.missing.get(&sequence) {
                    Some(location) => {
                        let is_of_use = pair.is_sound || pair.is_in_damaged_page;
                        is_of_use && is_part_of(location.entry.size as usize, key.1, &pair)
                    }
                    None => {
                        let is_unlinked = wants_any && !self.reachable.contains(sequence);
                        is_unlinked && pair.is_sound && may_be_part(key.1, &pair.value)
                    }
                };
                let is_known = self.copies.get(&key).is_some_and(|it| it.is_sound);
                if is_wanted && !is_known {
                    let found = PartCopy {
                        offset: pair.offset,
                        length: pair.value.len(),
                        is_sound: pair.is_sound,
                    };
                    self.copies.insert(key, found);
                }
            })?;
        }
        Ok(())
    }

    /// Gives the parts of each row in order, from the tables and the copies together.
    fn for_each_row(
        &self,
        mut visit: impl FnMut(u64, &[Part]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let [rows, pieces] = ["rows", "pieces"].map(|table| {
            self.reader
                .walk(self.catalog.root(table))
                .map_ok(|it| Part {
                    key: part_key(&it.key),
                    bytes: it.value,
                    is_sound: true,
                })
        });
        let copies = self.copies.iter().map(|(key, found)| {
            Ok(Part {
                key: *key,
                bytes: self.reader.read(found.offset, found.length)?.into(),
                is_sound: found.is_sound,
            })
        });
        // An error comes first, and a sound part ahead of a damaged copy of it.
        type Read = Result<Part, Error>;
        let rank = |part: &Read| part.as_ref().ok().map(|it| (it.key, !it.is_sound));
        let in_order = |one: &Read, other: &Read| rank(one) <= rank(other);
        let parts = rows.merge_by(pieces, in_order).merge_by(copies, in_order);
        parts.process_results(|parts| {
            let parts = parts.dedup_by(|one, other| one.key == other.key);
            let rows = parts.chunk_by(|part| part.key.0);
            rows.into_iter()
                .try_for_each(|(sequence, row)| visit(sequence, &row.collect_vec()))
        })?
    }
}

fn part_key(key: &[u8]) -> PartKey {
    let (sequence, index) = key.split_first_chunk().unwrap_or((&[0; 8], &[]));
    let index = index.try_into().map_or(REST, u16::from_be_bytes);
    (u64::from_be_bytes(*sequence), index)
}

/// A search cannot tell which table a leaf is from. One with a single pair even passes its seal with
/// any width of key, and a target's number is the sequence of its first row. So the form has to fit.
fn is_part_of(row_bytes: usize, index: u16, pair: &KeyValue) -> bool {
    let pieces = piece_lengths(row_bytes).collect_vec();
    if index != REST {
        return pieces.get(usize::from(index)) == Some(&pair.value.len());
    }
    let count = (pieces.len() as u16).to_be_bytes();
    pair.value.len() == row_bytes - pieces.iter().sum::<usize>() + count.len()
        && (pair.value.ends_with(&count) || !pair.is_sound)
}

/// Like [`is_part_of`], for a row whose size is not known.
fn may_be_part(index: u16, value: &[u8]) -> bool {
    let is_account = || {
        matches!(
            postcard::take_from_bytes::<TargetTotals>(value),
            Ok((_, []))
        )
    };
    match index {
        REST => {
            piece_lengths(value.len().saturating_sub(2))
                .next()
                .is_none()
                && !is_account()
        }
        _ => piece_lengths(value.len()).next() == Some(value.len()),
    }
}

/// The row, if all its parts are there and sound.
fn join(parts: &[Part]) -> Option<Bytes> {
    let parts = Vec::from_iter(parts.iter().filter(|it| it.is_sound));
    let (last, pieces) = parts.split_last()?;
    let (rest, count) = last.bytes.split_last_chunk()?;
    let indexes = (0..u16::from_be_bytes(*count)).chain([REST]);
    let is_whole = parts.iter().map(|it| it.key.1).eq(indexes);
    let slices = pieces.iter().map(|it| &it.bytes[..]).chain([rest]);
    is_whole.then(|| slices.collect_vec().concat().into())
}

fn remains(parts: &[Part], row_bytes: usize) -> Bytes {
    if parts.is_empty() {
        return Bytes::new();
    }
    let mut row = Vec::with_capacity(row_bytes);
    let pieces = (0..).zip(piece_lengths(row_bytes));
    for (index, length) in pieces.chain([(REST, row_bytes)]) {
        let end = row_bytes.min(row.len() + length);
        if let Some(part) = parts.iter().find(|it| it.key.1 == index) {
            row.extend_from_slice(&part.bytes);
        }
        row.resize(end, 0);
    }
    row.into()
}
