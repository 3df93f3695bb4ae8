//! Claims, lists and counts. Each holds the store's lock briefly, and reads the tables outside it.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::format::{self, Row};
use super::state::{NO_ACCOUNT, unpack};
use super::wheel::Entry;
use super::{Engine, Fault};
use crate::store::{Claim, Claimed, Key, Page, Position, Query, Selection, Stored, Tally};

/// Entries read under one hold of the lock, in a long scan.
const STRIDE: usize = 4096;
const EXPORT_BATCH_BYTES: usize = 1 << 20;

impl Engine {
    /// `None` if a message is due that the lease does not cover: renew it, and claim again.
    pub fn claim(&self, claim: &Claim) -> Result<Option<Claimed>, Fault> {
        let mut state = self.state.lock();
        let Some(&owner) = state.owners.get(&claim.target) else {
            return Ok(Some(Claimed::default()));
        };
        let cursor = state.book(owner)?.cursor;
        let (mut taken, mut bytes, mut next) = (Vec::new(), 0, None);
        let mut is_unsettled = false;
        for entry in state.scan(owner, cursor, u64::MAX)? {
            let entry = entry?;
            if state.claims.is_held(entry.sequence) {
                continue;
            }
            bytes += entry.size as usize;
            is_unsettled = (state.claims.unsettled).is_some_and(|first| entry.sequence >= first);
            if is_unsettled
                || entry.time > claim.now_ms
                || taken.len() == claim.max_messages
                || bytes > claim.max_bytes
            {
                next = Some(entry);
                break;
            }
            if !state.claims.covers(entry.time) {
                return Ok(None);
            }
            let doubted = state.doubts(entry.position());
            taken.push((entry, state.recent_row(entry.sequence), doubted));
        }
        state.book(owner)?.cursor = next.map_or(Position::at(u64::MAX), Entry::position);
        for (entry, ..) in &taken {
            state.claims.hold(owner, *entry);
        }
        let snapshot = Arc::clone(&state.snapshot);
        drop(state);

        let read = |(entry, row, doubted): (Entry, Option<Bytes>, bool)| {
            let row = row.map_or_else(|| snapshot.rows.get(entry.sequence)?.ok_or(NO_ROW), Ok)?;
            let (place, mut stored) = unpack(self.id, &claim.target, entry.sequence, &row)?;
            stored.in_doubt |= doubted;
            Ok((place, stored))
        };
        let read: Result<(Vec<_>, Vec<_>), Fault> = taken.into_iter().map(read).collect();
        let (places, messages) = read?;
        let mut state = self.state.lock();
        places
            .into_iter()
            .for_each(|place| state.claims.note(place));
        Ok(Some(Claimed {
            messages,
            // The commit that is under way posts to the agenda when it is done.
            next: next
                .filter(|_| !is_unsettled)
                .map(|entry| (entry.time, entry.size as usize)),
        }))
    }

    /// Whether the lease will soon hold claims up.
    pub fn wants_lease(&self, now_ms: u64) -> bool {
        self.state.lock().claims.wants_renewal(now_ms)
    }

    pub fn find(&self, key: &Key) -> Result<Option<Stored>, Fault> {
        Ok(self.state.lock().find(key)?.map(|(_, stored)| stored))
    }

    pub fn list(&self, query: &Query) -> Result<Page, Fault> {
        let wanted = query.max_messages.saturating_add(1);
        let mut first: Vec<Entry> = Vec::new();
        for (floor, owner) in self.selected(&query.selection) {
            // Once the page is full, a target matters only if it has something earlier.
            let until_ms = (first.get(wanted - 1)).map_or(query.until_ms, |last| last.time);
            if floor.due_ms > until_ms {
                break;
            }
            let more = self.entries(owner, query.from.max(floor), until_ms, wanted)?;
            first = first.into_iter().merge(more).take(wanted).collect();
        }
        let (mut page, mut bytes) = (Page::default(), 0);
        for (index, entry) in first.into_iter().enumerate() {
            if index == query.max_messages || bytes > query.max_bytes {
                page.next = Some(entry.position());
                break;
            }
            bytes += entry.size as usize;
            let found = self.state.lock().get(entry.sequence)?;
            page.messages.extend(found.map(|(_, stored)| stored));
        }
        Ok(page)
    }

    pub fn timeline(&self, selection: &Selection, edges_ms: &[u64]) -> Result<Vec<u64>, Fault> {
        let mut counts = vec![0; edges_ms.len()];
        let Some(until_ms) = edges_ms.last().and_then(|last| last.checked_sub(1)) else {
            return Ok(counts);
        };
        for (mut from, owner) in self.selected(selection) {
            while let entries @ [.., last] = &self.entries(owner, from, until_ms, STRIDE)?[..] {
                let mut counted = 0;
                for (count, edge) in counts.iter_mut().zip(edges_ms) {
                    let before = entries.partition_point(|entry| entry.time < *edge);
                    *count += before.saturating_sub(counted) as u64;
                    counted = before;
                }
                from = last.position().next();
            }
        }
        Ok(counts)
    }

    pub fn tallies(&self) -> Result<Vec<Tally>, Fault> {
        let mut tallies = Vec::new();
        for (floor, owner) in self.selected(&Selection::default()) {
            let mut state = self.state.lock();
            let Some(first) = state.scan(owner, floor, u64::MAX)?.next().transpose()? else {
                continue;
            };
            let book = state.book(owner)?;
            // The next scan need not walk past the same cancelled messages again.
            if book.cursor >= floor {
                book.cursor = book.cursor.max(first.position());
            }
            tallies.push(Tally {
                target: book.account.target.clone(),
                messages: book.account.messages,
                bytes: book.account.bytes,
                first_due_ms: first.time,
            });
        }
        Ok(tallies)
    }

    /// Gives `send` everything as of the last checkpoint, until it returns false.
    pub fn export(&self, mut send: impl FnMut(Vec<Stored>) -> bool) -> Result<(), Fault> {
        let snapshot = Arc::clone(&self.state.lock().snapshot);
        let accounts: HashMap<_, _> = snapshot.accounts()?.into_iter().collect();
        let mut send = |mut batch: Vec<Stored>| {
            let state = self.state.lock();
            (batch.iter_mut()).for_each(|it| it.in_doubt |= state.doubts(it.position()));
            drop(state);
            send(batch)
        };
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for row in snapshot.rows.all()? {
            let (sequence, row) = row?;
            let account = accounts.get(&format::decode::<Row<'_>>(&row)?.owner);
            let target = &account.ok_or(NO_ACCOUNT)?.target;
            batch.push(unpack(self.id, target, sequence, &row)?.1);
            bytes += row.len();
            if bytes >= EXPORT_BATCH_BYTES {
                bytes = 0;
                if !send(std::mem::take(&mut batch)) {
                    return Ok(());
                }
            }
        }
        send(batch);
        Ok(())
    }

    /// The messages and their bytes, over all targets.
    pub fn totals(&self) -> (u64, u64) {
        let state = self.state.lock();
        let accounts = state.books.values().map(|book| &book.account);
        accounts.fold((0, 0), |(messages, bytes), account| {
            (messages + account.messages, bytes + account.bytes)
        })
    }

    /// For each selected target, a position that none of its messages is ahead of, and its number.
    /// The earliest comes first.
    fn selected(&self, selection: &Selection) -> Vec<(Position, u64)> {
        let state = self.state.lock();
        let claimed = state.claims.firsts();
        let floor =
            |owner, cursor: Position| claimed.get(owner).map_or(cursor, |it| cursor.min(*it));
        let mut selected: Vec<_> = (state.books.iter())
            .filter(|(_, book)| selection.matches(&book.account.target))
            .map(|(owner, book)| (floor(owner, book.cursor), *owner))
            .collect();
        drop(state);
        selected.sort_unstable();
        selected
    }

    fn entries(
        &self,
        owner: u64,
        from: Position,
        until_ms: u64,
        count: usize,
    ) -> Result<Vec<Entry>, Fault> {
        let state = self.state.lock();
        let entries = state.scan(owner, from, until_ms)?.take(count).collect();
        parking_lot::MutexGuard::unlock_fair(state);
        entries
    }
}

const NO_ROW: Fault = Fault::Damaged("the wheel and the messages disagree");
