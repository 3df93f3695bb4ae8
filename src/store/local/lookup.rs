//! Finding messages in the tables and the layers together.
//!
//! A read of the tables may wait for the disk, so the store's lock is given up for it. Whatever a
//! caller knew of the state before one of these calls may have changed after it.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::MutexGuard;

use super::entry::{Entry, HASH_INDEX};
use super::error::Error;
use super::row::Row;
use super::state::StoreState;
use super::tables::Snapshot;
use crate::store::{MessageKey, Position, Stored};

/// The most entries that a long scan looks at under one hold of the lock.
pub const SCAN_BATCH: usize = 4096;

pub type StateGuard<'a> = MutexGuard<'a, StoreState>;

/// What `read` finds in the tables that are the current ones when the lock is back.
pub fn from_tables<T>(
    state: &mut StateGuard<'_>,
    read: impl Fn(&Snapshot) -> Result<T, Error>,
) -> Result<T, Error> {
    loop {
        let (snapshot, read) = (state.snapshot.clone(), &read);
        let used = Arc::downgrade(&snapshot);
        // The last owner of a snapshot may have a file to close.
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
    // A target whose only message is replaced gets a new number, and so its ids new names.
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
    let recent = |state: &StoreState| with_key(state, key, state.memtable_rows_with_hash(hash));
    let found = recent(state)?;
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
    // It may have been replaced meanwhile.
    with_key(state, key, rows)?.map_or_else(|| recent(state), |found| Ok(Some(found)))
}

/// Up to `count` of an owner's entries, from `from` up to and including `until_ms`.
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
        // Later scans need not walk past the same cancelled messages again.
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

/// The pending message with this key, if it is among these rows. An index that a repair has made
/// anew may also have superseded ones. Those are in doubt, and were mostly accepted earlier.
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
