//! This file gets the messages out of damaged tables, and tells which ones are lost.
//!
//! The rows and the wheels each say which messages are pending, so either makes up for the other.
//! Rows and bodies never change. So if a pending message's row or body cannot be reached, any copy
//! of it in the file will do, even one in a page that is no longer in use. If both the rows and the
//! wheels have gaps, the targets' totals say how many messages are unaccounted for, and a copy may
//! as well be of a message that has left.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;
use redb::TableHandle;

use super::blobs::{has_pieces, piece_lengths, split_rest};
use super::body::{self, BODIES, FIRST_BODY_KEY};
use super::catalog_recovery::Catalog;
use super::damage_report::LostMessage;
use super::error::Error;
use super::format::{Location, TargetTotals};
use super::raw_reader::{KeyValue, RawReader};
use super::redb_layout::Layout;
use super::row::{ROWS, Row};
use super::tables::WHEEL;
use super::tombstones::SequenceSet;
use super::wheel_entry::HASH_INDEX;
use super::wheel_slot;

/// A part is named by the key of its blob, and by the index of a piece or [`REST`].
type PartKey = (u64, u16);
/// The rest of a blob sorts behind its pieces.
const REST: u16 = u16::MAX;

const ALL_ROWS: RangeInclusive<u64> = 0..=FIRST_BODY_KEY - 1;
const ALL_BODIES: RangeInclusive<u64> = FIRST_BODY_KEY..=u64::MAX;

pub struct RowRecovery<'a> {
    reader: &'a RawReader<'a>,
    catalog: &'a Catalog,
    /// These are the keys of the whole rows and bodies that sound page references lead to.
    reachable: SequenceSet,
    /// The wheels have these messages, whose rows are not reachable.
    missing: BTreeMap<u64, Location>,
    /// The first set has the rows with at least one entry in the hash index, and the second those
    /// with two.
    indexed: [SequenceSet; 2],
    are_wheels_complete: bool,
    copies: BTreeMap<PartKey, PartCopy>,
    /// This counts, by target id, the messages that neither the rows nor the wheels have.
    pub unaccounted: BTreeMap<u64, u64>,
}

pub enum Recovered {
    /// The message is pending, and its row and its body are sound.
    Pending(Row, Bytes),
    /// The message is sound, but may have been released or cancelled.
    Uncertain(Row, Bytes),
    Lost(LostMessage),
}

/// A search has found a part of a blob at this place in the file.
struct PartCopy {
    offset: u64,
    length: usize,
    is_sound: bool,
}

/// A part is a piece or the rest of a blob.
struct Part {
    key: PartKey,
    bytes: Bytes,
    is_sound: bool,
}

impl Recovered {
    pub fn sequence(&self) -> u64 {
        match self {
            Self::Pending(row, _) | Self::Uncertain(row, _) => row.sequence,
            Self::Lost(lost) => lost.location.entry.sequence,
        }
    }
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
        let (mut counts, are_blobs_complete) = reader.track_gaps(|| recovery.read_blobs())?;
        let ((), are_wheels_complete) = reader.track_gaps(|| recovery.read_wheels())?;
        let has_directory = catalog.directory.is_some();
        recovery.are_wheels_complete = are_wheels_complete && has_directory;
        if are_blobs_complete && has_directory {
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

    /// Visits the messages in order of sequence. A repair depends on that order, because a wheel
    /// takes its entries only in it.
    pub fn for_each(
        &self,
        mut visit: impl FnMut(Recovered) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut all_missing = self.missing.iter().peekable();
        self.for_each_blob(ALL_ROWS, |sequence, parts| {
            // Nothing is left of the row of a missing message that the walk has passed.
            while let Some((_, location)) = all_missing.next_if(|it| *it.0 < sequence) {
                visit(self.lost_row(*location, &[])?)?;
            }
            let missing = all_missing.next_if(|it| *it.0 == sequence).map(|it| it.1);
            let row =
                sound_row(sequence, parts).filter(|row| missing.is_none_or(|it| row.is_at(it)));
            let is_pending = missing.is_some() || self.reachable.contains(sequence);
            match (row, missing) {
                (Some(row), _) if is_pending || self.may_lack(row.target_id) => {
                    match (self.body_of(&row)?, is_pending) {
                        (Ok(body), true) => visit(Recovered::Pending(row, body)),
                        (Ok(body), false) => visit(Recovered::Uncertain(row, body)),
                        (Err(lost), true) => visit(Recovered::Lost(lost)),
                        (Err(_), false) => Ok(()),
                    }
                }
                (None, Some(location)) => visit(self.lost_row(*location, parts)?),
                _ => Ok(()),
            }
        })?;
        all_missing.try_for_each(|(_, location)| visit(self.lost_row(*location, &[])?))
    }

    /// Returns the body of a sound row, or else describes the message as lost.
    pub fn body_of(&self, row: &Row) -> Result<Result<Bytes, LostMessage>, Error> {
        let parts = self.body_parts(row.body.key())?;
        let lost = |_| LostMessage::with_row(row.clone(), &remains(&parts, row.body.length()));
        Ok(row.body.load(|_| Ok(join_sound(&parts))).map_err(lost))
    }

    /// Returns true if the hash index is certain to lack the id of a row in the tables.
    pub fn is_superseded(&self, row: &Row) -> bool {
        let indexed = &self.indexed[usize::from(row.explicit_receipt.is_some())];
        row.id.is_some() && !indexed.contains(row.sequence) && self.are_wheels_complete
    }

    fn lost_row(&self, location: Location, parts: &[Part]) -> Result<Recovered, Error> {
        let (sequence, size) = (location.entry.sequence, location.entry.size as usize);
        let mut bytes = remains(parts, size);
        let row = Row::decode(sequence, bytes.clone().into()).ok();
        let row = row.filter(|row| row.is_at(&location));
        // Without its row, a body can still be found if its message has never moved.
        let key = row
            .as_ref()
            .map_or(Some(body::key_for(sequence)), |it| it.body.key());
        bytes.extend(remains(&self.body_parts(key)?, size));
        Ok(Recovered::Lost(LostMessage {
            location,
            row,
            remains: bytes,
            has_explicit_receipt: self.indexed[1].contains(sequence),
        }))
    }

    fn body_parts(&self, key: Option<u64>) -> Result<Vec<Part>, Error> {
        key.map_or(Ok(Vec::new()), |key| self.parts(key..=key).collect())
    }

    /// Returns true if a target may have messages that neither the rows nor the wheels lead to.
    fn may_lack(&self, target_id: u64) -> bool {
        self.unaccounted.contains_key(&target_id) || !self.catalog.is_exact
    }

    /// Notes which rows and bodies are reachable. Returns the number of such rows by target id.
    fn read_blobs(&mut self) -> Result<HashMap<u64, u64>, Error> {
        let (mut reachable, mut counts) = (SequenceSet::default(), HashMap::default());
        self.for_each_blob(ALL_ROWS, |sequence, parts| {
            if let Some(row) = sound_row(sequence, parts) {
                reachable.insert(sequence);
                *counts.entry(row.target_id).or_default() += 1;
            }
            Ok(())
        })?;
        self.for_each_blob(ALL_BODIES, |key, parts| {
            if join_sound(parts).is_some() {
                reachable.insert(key);
            }
            Ok(())
        })?;
        self.reachable = reachable;
        Ok(counts)
    }

    fn read_wheels(&mut self) -> Result<(), Error> {
        for run in self.reader.walk(self.catalog.root(WHEEL.name())) {
            let KeyValue { key, value, .. } = run?;
            let (target_id, _) = part_key(&key);
            for entry in wheel_slot::entries_in(&value) {
                if target_id == HASH_INDEX {
                    let is_second = self.indexed[0].contains(entry.sequence);
                    self.indexed[usize::from(is_second)].insert(entry.sequence);
                } else if !self.reachable.contains(entry.sequence) {
                    let location = Location::without_hashes(target_id, entry);
                    self.missing.insert(entry.sequence, location);
                }
            }
        }
        Ok(())
    }

    fn search_copies(&mut self) -> Result<(), Error> {
        for layout in [8, 10].map(|width| Layout::keyed(Some(width))) {
            self.reader.search(layout, |pair| {
                let key @ (blob, index) = part_key(&pair.key);
                // Any body may be needed, because a row in a journal can refer to it.
                let is_wanted = match self.missing.contains_key(&blob) || blob >= FIRST_BODY_KEY {
                    true => pair.is_sound || pair.is_in_damaged_page,
                    false => pair.is_sound && !self.are_wheels_complete,
                };
                let is_known = self.reachable.contains(blob)
                    || self.copies.get(&key).is_some_and(|it| it.is_sound);
                if is_wanted && !is_known && may_be_part(index, &pair) {
                    let copy = PartCopy {
                        offset: pair.offset,
                        length: pair.value.len(),
                        is_sound: pair.is_sound,
                    };
                    self.copies.insert(key, copy);
                }
            })?;
        }
        Ok(())
    }

    fn for_each_blob(
        &self,
        keys: RangeInclusive<u64>,
        mut visit: impl FnMut(u64, &[Part]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.parts(keys).process_results(|parts| {
            let blobs = parts.chunk_by(|part| part.key.0);
            let mut blobs = blobs.into_iter();
            blobs.try_for_each(|(key, parts)| visit(key, &parts.collect_vec()))
        })?
    }

    /// Returns the parts of some rows or some bodies in order, from the tables and the copies.
    fn parts(&self, keys: RangeInclusive<u64>) -> impl Iterator<Item = Result<Part, Error>> {
        let (first, last) = keys.into_inner();
        let tables = if first < FIRST_BODY_KEY { ROWS } else { BODIES };
        let [rests, pieces] = [tables.rests.name(), tables.pieces.name()].map(|table| {
            let pairs = self
                .reader
                .walk_range(self.catalog.root(table), first..=last);
            let parts = pairs.map_ok(|it| Part {
                key: part_key(&it.key),
                bytes: it.value,
                is_sound: true,
            });
            parts.filter_ok(move |part| (first..=last).contains(&part.key.0))
        });
        let copies = self.copies.range((first, 0)..=(last, REST));
        let copies = copies.map(|(key, copy)| {
            Ok(Part {
                key: *key,
                bytes: self.reader.read(copy.offset, copy.length)?.into(),
                is_sound: copy.is_sound,
            })
        });
        // An error sorts first, and a sound part sorts ahead of a damaged copy of it.
        type Read = Result<Part, Error>;
        let rank = |part: &Read| part.as_ref().ok().map(|it| (it.key, !it.is_sound));
        let in_order = move |one: &Read, other: &Read| rank(one) <= rank(other);
        let parts = rests.merge_by(pieces, in_order).merge_by(copies, in_order);
        parts.dedup_by(|one, other| matches!((one, other), (Ok(a), Ok(b)) if a.key == b.key))
    }
}

fn part_key(key: &[u8]) -> PartKey {
    let (blob, index) = key.split_first_chunk().unwrap_or((&[0; 8], &[]));
    let index = index.try_into().map_or(REST, u16::from_be_bytes);
    (u64::from_be_bytes(*blob), index)
}

/// Returns true if a pair has the form of a part.
///
/// A search cannot tell which table a leaf is from, and the only pair in a leaf passes its checksum
/// with any width of key. A target's id is the sequence of its first row, so the target's totals
/// and the runs of its wheel could otherwise pass for that row.
fn may_be_part(index: u16, KeyValue { key, value, .. }: &KeyValue) -> bool {
    if index != REST {
        return piece_lengths(value.len()).next() == Some(value.len());
    }
    let totals = postcard::take_from_bytes::<TargetTotals>(value);
    let is_totals = matches!(totals, Ok((totals, [])) if totals.messages > 0);
    let is_other = || is_totals || wheel_slot::is_run(&[&key[..], value].concat());
    split_rest(value).is_some_and(|(rest, _)| !has_pieces(rest.len()))
        && (part_key(key).0 >= FIRST_BODY_KEY || !is_other())
}

fn sound_row(sequence: u64, parts: &[Part]) -> Option<Row> {
    Row::decode(sequence, join_sound(parts)?).ok()
}

fn join_sound(parts: &[Part]) -> Option<Bytes> {
    join(parts.iter().filter(|it| it.is_sound).collect()).map(Bytes::from)
}

/// Returns the blob, if none of its parts is missing.
fn join(parts: Vec<&Part>) -> Option<Vec<u8>> {
    let (last, pieces) = parts.split_last()?;
    let (rest, count) = split_rest(&last.bytes)?;
    let is_complete = parts.iter().map(|it| it.key.1).eq((0..count).chain([REST]));
    let slices = pieces.iter().map(|it| &it.bytes[..]).chain([rest]);
    is_complete.then(|| slices.collect_vec().concat())
}

/// Returns what is left of a blob. If parts are missing, it is padded with zeros to `blob_bytes`.
fn remains(parts: &[Part], blob_bytes: usize) -> Vec<u8> {
    let mut blob = join(parts.iter().collect()).unwrap_or_default();
    if blob.is_empty() && !parts.is_empty() {
        let pieces = (0..).zip(piece_lengths(blob_bytes));
        for (index, length) in pieces.chain([(REST, blob_bytes)]) {
            let end = blob_bytes.min(blob.len() + length);
            if let Some(part) = parts.iter().find(|it| it.key.1 == index) {
                blob.extend_from_slice(&part.bytes);
            }
            blob.resize(end, 0);
        }
    }
    blob
}
