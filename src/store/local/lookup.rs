//! This file finds messages in the tables and the memtables together.
//!
//! A read of the tables may wait for the disk, so these functions unlock the state for that read.
//! Whatever a caller knew of the state before one of these calls may have changed after it.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::MutexGuard;

use super::error::Error;
use super::row::Row;
use super::state::StoreState;
use super::tables::Snapshot;
use super::wheel_entry::{Entry, HASH_INDEX};
use crate::store::{MessageKey, Position, Stored};

/// A long scan merges at most this many entries under one hold of the state's lock.
pub const SCAN_BATCH: usize = 4096;

pub type StateGuard<'a> = MutexGuard<'a, StoreState>;

/// Runs `read` on the tables with the state unlocked, and again if the tables were replaced
/// meanwhile.
pub fn from_tables<T>(
    state: &mut StateGuard<'_>,
    read: impl Fn(&Snapshot) -> Result<T, Error>,
) -> Result<T, Error> {
    loop {
        let (snapshot, read) = (state.snapshot.clone(), &read);
        let used = Arc::downgrade(&snapshot);
        // The closure drops the snapshot outside the lock, since its last owner may have a file to
        // close.
        let found = MutexGuard::unlocked(state, move || read(&snapshot))?;
        if used.as_ptr() == Arc::as_ptr(&state.snapshot) {
            return Ok(found);
        }
    }
}

pub fn row(state: &mut StateGuard<'_>, sequence: u64) -> Result<Option<Bytes>, Error> {
    let row = match state.memtable_row(sequence) {
        None => from_tables(state, |tables| tables.rows.get(sequence))?,
        recent => recent,
    };
    Ok(row.filter(|_| !state.is_removed(sequence)))
}

pub fn find(state: &mut StateGuard<'_>, key: &MessageKey) -> Result<Option<(Row, Stored)>, Error> {
    if let MessageKey::Receipt(receipt) = key
        && receipt.origin == state.id
        && let Some(row) = row(state, receipt.number)?
        && let Some(found) = with_key(state, key, [(receipt.number, row)])?
    {
        return Ok(Some(found));
    }
    // A target whose only message is replaced gets a new target id, which changes the hashes of its
    // ids. So the lookup repeats until the hash stays the same.
    let mut tried = None;
    while let Some(hash) = hash_of(state, key).filter(|hash| tried != Some(*hash)) {
        if let Some(found) = find_by_hash(state, key, hash)? {
            return Ok(Some(found));
        }
        tried = Some(hash);
    }
    Ok(None)
}

fn hash_of(state: &StoreState, key: &MessageKey) -> Option<u64> {
    Some(match key {
        MessageKey::Id(target, routing_key, id) => {
            state
                .seed
                .id_hash(*state.target_ids.get(target)?, routing_key, id)
        }
        MessageKey::Receipt(receipt) => state.seed.receipt_hash(*receipt),
    })
}

fn find_by_hash(
    state: &mut StateGuard<'_>,
    key: &MessageKey,
    hash: u64,
) -> Result<Option<(Row, Stored)>, Error> {
    let in_memtables =
        |state: &StoreState| with_key(state, key, state.memtable_rows_with_hash(hash));
    let found = in_memtables(state)?;
    if found.is_some() || !state.bloom.may_contain(hash) {
        return Ok(found);
    }
    let rows = from_tables(state, |tables| {
        let range = tables.read_range(HASH_INDEX, Position::at(hash), hash, |_, _| false)?;
        let mut rows = Vec::new();
        for Entry { sequence, .. } in range.entries {
            rows.push((sequence, tables.rows.get(sequence)?.ok_or(MISSING_ROW)?));
        }
        Ok(rows)
    })?;
    // The message may have been replaced during the read, and its new row is then in a memtable.
    with_key(state, key, rows)?.map_or_else(|| in_memtables(state), |found| Ok(Some(found)))
}

/// Returns up to `count` of a target's entries, from `from` up to and including `until_ms`.
pub fn entries(
    state: &mut StateGuard<'_>,
    target_id: u64,
    mut from: Position,
    until_ms: u64,
    count: usize,
) -> Result<Vec<Entry>, Error> {
    let (mut found, mut batch) = (Vec::new(), count.min(SCAN_BATCH));
    loop {
        let enough = |read, _| read >= batch;
        let range = from_tables(state, |it| it.read_range(target_id, from, until_ms, enough))?;
        let before = found.len();
        found.extend(state.scan(target_id, &range, from).take(count - before));
        // Moving the cursor saves later scans from walking past the same cancelled messages again.
        if let Some(first) = found.get(before).map(|it| it.position()).or(range.rest())
            && let Some(target) = state.targets.get_mut(&target_id)
            && target.cursor >= from
        {
            target.cursor = target.cursor.max(first);
        }
        match range.rest() {
            Some(rest) if found.len() < count => (from, batch) = (rest, SCAN_BATCH.min(8 * batch)),
            _ => return Ok(found),
        }
    }
}

/// Returns the pending message with this key, if it is among these rows.
///
/// A hash index that a repair has rebuilt may also lead to superseded messages. Those are in doubt,
/// and were mostly accepted earlier than the holder of the id, so they rank lower.
fn with_key(
    state: &StoreState,
    key: &MessageKey,
    rows: impl IntoIterator<Item = (u64, Bytes)>,
) -> Result<Option<(Row, Stored)>, Error> {
    let mut found: Option<(Row, Stored)> = None;
    let rank = |it: &Stored| (!it.in_doubt, it.sequence);
    for (sequence, row) in rows.into_iter().filter(|it| !state.is_removed(it.0)) {
        let row = Row::decode(sequence, row)?;
        let stored = state.stored(&row)?;
        let fits = match key {
            MessageKey::Receipt(receipt) => stored.receipt == *receipt,
            MessageKey::Id(..) => {
                stored.record.key().as_ref() == Some(key) && !state.is_superseded(sequence)
            }
        };
        if fits
            && found
                .as_ref()
                .is_none_or(|(_, it)| rank(it) < rank(&stored))
        {
            found = Some((row, stored));
        }
    }
    Ok(found)
}

pub const MISSING_ROW: Error = Error::Damaged("the wheel and the messages disagree");

#[cfg(test)]
mod tests;
