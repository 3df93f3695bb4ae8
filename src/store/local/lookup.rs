//! Finding messages in the tables and the layers together.
//!
//! A read of the tables may wait for the disk, so the store's lock is given up for it. Whatever a
//! caller knew of the state before one of these calls may have changed after it.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::MutexGuard;

use super::Fault;
use super::format::{NAMES, Place};
use super::state::State;
use super::tables::Snapshot;
use super::wheel::Entry;
use crate::store::{Key, Position, Stored};

/// The most entries that a long scan looks at under one hold of the lock.
pub const STRIDE: usize = 4096;

pub type Locked<'a> = MutexGuard<'a, State>;

/// What `read` finds in the tables that are the current ones when the lock is back.
pub fn from_tables<T>(
    state: &mut Locked<'_>,
    read: impl Fn(&Snapshot) -> Result<T, Fault>,
) -> Result<T, Fault> {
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

pub fn row(state: &mut Locked<'_>, sequence: u64) -> Result<Option<Bytes>, Fault> {
    let row = match state.recent_row(sequence) {
        None => from_tables(state, |tables| tables.rows.get(sequence))?,
        recent => recent,
    };
    Ok(row.filter(|_| !state.is_removed(sequence)))
}

pub fn find(state: &mut Locked<'_>, key: &Key) -> Result<Option<(Place, Stored)>, Fault> {
    if let Key::Receipt(receipt) = key
        && receipt.origin == state.id
        && let Some(row) = row(state, receipt.number)?
        && let Some(found) = with_key(state, key, [(receipt.number, row)])?
    {
        return Ok(Some(found));
    }
    // A target whose only message is replaced gets a new number, and so its ids new names.
    let mut tried = None;
    while let Some(name) = name_of(state, key).filter(|name| tried != Some(*name)) {
        if let Some(found) = find_named(state, key, name)? {
            return Ok(Some(found));
        }
        tried = Some(name);
    }
    Ok(None)
}

fn name_of(state: &State, key: &Key) -> Option<u64> {
    Some(match key {
        Key::Id(target, routing_key, id) => {
            (state.seed).id_name(*state.owners.get(target)?, routing_key, id)
        }
        Key::Receipt(receipt) => state.seed.alias_name(*receipt),
    })
}

fn find_named(
    state: &mut Locked<'_>,
    key: &Key,
    name: u64,
) -> Result<Option<(Place, Stored)>, Fault> {
    let recent = |state: &State| with_key(state, key, state.recent_rows_named(name));
    let found = recent(state)?;
    if found.is_some() || !state.sieve.may_hold(name) {
        return Ok(found);
    }
    let rows = from_tables(state, |tables| {
        let named = tables.stretch(NAMES, Position::at(name), name, |_, _| false)?;
        let read = |it: &Entry| Ok((it.sequence, tables.rows.get(it.sequence)?.ok_or(NO_ROW)?));
        (named.entries.iter().map(read)).collect::<Result<Vec<_>, _>>()
    })?;
    // It may have been replaced meanwhile.
    with_key(state, key, rows)?.map_or_else(|| recent(state), |found| Ok(Some(found)))
}

/// Up to `count` of an owner's entries, from `from` up to and including `until_ms`.
pub fn entries(
    state: &mut Locked<'_>,
    owner: u64,
    mut from: Position,
    until_ms: u64,
    count: usize,
) -> Result<Vec<Entry>, Fault> {
    let (mut found, mut stride) = (Vec::new(), count.min(STRIDE));
    loop {
        let enough = |read, _| read >= stride;
        let stretch = from_tables(state, |it| it.stretch(owner, from, until_ms, enough))?;
        let before = found.len();
        found.extend(state.scan(owner, &stretch, from).take(count - before));
        // Later scans need not walk past the same cancelled messages again.
        if let Some(first) = (found.get(before).map(|it| it.position())).or(stretch.rest())
            && let Some(book) = state.books.get_mut(&owner)
            && book.cursor >= from
        {
            book.cursor = book.cursor.max(first);
        }
        match stretch.rest() {
            Some(rest) if found.len() < count => (from, stride) = (rest, STRIDE.min(8 * stride)),
            _ => return Ok(found),
        }
    }
}

/// The pending message with this key, if it is among these rows. An index that a repair has made
/// anew may also have superseded ones. Those are in doubt, and were mostly accepted earlier.
fn with_key(
    state: &State,
    key: &Key,
    rows: impl IntoIterator<Item = (u64, Bytes)>,
) -> Result<Option<(Place, Stored)>, Fault> {
    let mut found: Option<(Place, Stored)> = None;
    let rank = |it: &Stored| (!it.in_doubt, it.sequence);
    for (sequence, row) in rows.into_iter().filter(|it| !state.is_removed(it.0)) {
        let (place, stored) = state.unpack(sequence, &row)?;
        let fits = match key {
            Key::Receipt(receipt) => stored.receipt == *receipt,
            Key::Id(..) => {
                stored.record.key().as_ref() == Some(key) && !state.is_superseded(sequence)
            }
        };
        if fits
            && found
                .as_ref()
                .is_none_or(|(_, it)| rank(it) < rank(&stored))
        {
            found = Some((place, stored));
        }
    }
    Ok(found)
}

pub const NO_ROW: Fault = Fault::Damaged("the wheel and the messages disagree");

#[cfg(test)]
mod tests;
