//! This file serves claims, lookups, listings, counts and exports. Each holds the state's lock
//! briefly, and reads the tables outside it.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::claims::Claim;
use super::engine::Engine;
use super::error::Error;
use super::lookup::{self, MISSING_ROW, SCAN_BATCH};
use super::row::Row;
use super::state::{MISSING_TARGET, StoreState};
use super::tables::{EntryRange, Snapshot};
use super::wheel_entry::{Entry, HASH_INDEX};
use crate::clock;
use crate::message::{Receipt, Target};
use crate::store::{
    ClaimRequest, ClaimedBatch, ListPage, ListQuery, Loaded, MessageKey, Position, Stored,
    TargetFilter, TargetStats, runs,
};

/// A claim reads the wheel up to this far ahead of the clock, for the claims that follow it.
const READ_AHEAD_MS: u64 = 1000;
const EXPORT_BATCH_BYTES: usize = 1 << 20;

/// A plan says which entries a claim would take, and which entry it would leave as the first.
#[derive(Default)]
struct ClaimPlan {
    taken: Vec<Entry>,
    next: Option<Entry>,
    /// This is true if `next` cannot be claimed until the commit in progress is durable.
    awaits_sync: bool,
}

/// A read of a row begins under the state's lock, with what only the state knows of the message. It
/// finishes outside the lock, in the snapshot of the same moment.
struct RowRead {
    sequence: u64,
    memtable_row: Option<Bytes>,
    in_doubt: bool,
}

impl Engine {
    /// Claims due messages. Returns `None` if the lease does not cover one of them: the caller then
    /// has to renew the lease and claim again.
    pub fn claim(&self, claim: &ClaimRequest) -> Result<Option<ClaimedBatch>, Error> {
        let mut state = self.state.lock();
        let (mut fresh, mut least) = (None, 0);
        let (target_id, plan) = loop {
            let Some(&target_id) = state.target_ids.get(&claim.target) else {
                return Ok(Some(ClaimedBatch::default()));
            };
            let cursor = state.target_mut(target_id)?.cursor;
            let range = match fresh.take() {
                Some((read_for, range)) if read_for == target_id => Some(range),
                _ => state.read_ahead.take(target_id),
            };
            if let Some(range) = range.filter(|it| it.from <= cursor) {
                if let Some(plan) = ClaimPlan::of(&state, target_id, &range, cursor, claim) {
                    state.read_ahead.keep(target_id, range);
                    break (target_id, plan);
                }
                least = 2 * range.entries_from(cursor).len();
            }
            let capacity = state.read_ahead.capacity();
            let enough = |count, last: Entry| {
                let is_far = last.time.saturating_sub(claim.now_ms) > READ_AHEAD_MS;
                count > least && (is_far || (count > claim.max_messages && count >= capacity))
            };
            let read = |tables: &Snapshot| tables.read_range(target_id, cursor, u64::MAX, enough);
            fresh = Some((target_id, lookup::from_tables(&mut state, read)?));
        };
        if plan
            .taken
            .last()
            .is_some_and(|last| !state.claims.covers(last.time))
        {
            return Ok(None);
        }
        let begin = |entry: &Entry| RowRead::with_body(&state, *entry);
        let row_reads: Vec<_> = plan.taken.iter().map(begin).try_collect()?;
        state.target_mut(target_id)?.cursor =
            plan.next.map_or(Position::at(u64::MAX), Entry::position);
        for entry in &plan.taken {
            state.claims.insert(target_id, *entry);
        }
        let snapshot = Arc::clone(&state.snapshot);
        drop(state);

        let read = |(row_read, body): (RowRead, _)| {
            let (row, stored) = row_read
                .finish(self, &claim.target, &snapshot)?
                .ok_or(MISSING_ROW)?;
            let (location, body_key) = (row.location(self.seed), row.body.key());
            let body = load_body(&row, body, &snapshot)?;
            Ok((Claim { location, body_key }, Loaded { stored, body }))
        };
        let read: Result<(Vec<_>, Vec<_>), Error> = row_reads.into_iter().map(read).collect();
        let mut state = self.state.lock();
        let (claims, messages) = read.inspect_err(|_| state.undo_claim(target_id, &plan.taken))?;
        claims.into_iter().for_each(|it| state.claims.complete(it));
        Ok(Some(ClaimedBatch {
            messages,
            // If the next message awaits a commit, that commit wakes the target when it is durable.
            next: plan
                .next
                .filter(|_| !plan.awaits_sync)
                .map(|entry| (entry.time, entry.size as usize)),
        }))
    }

    /// Returns true if the lease has to be renewed, or it would soon hold claims up.
    pub fn needs_lease(&self, now_ms: u64) -> bool {
        self.state.lock().claims.needs_renewal(now_ms)
    }

    pub fn find(&self, key: &MessageKey) -> Result<Option<Stored>, Error> {
        Ok(lookup::find(&mut self.state.lock(), key)?.map(|(_, stored)| stored))
    }

    pub fn load(&self, receipt: Receipt) -> Result<Option<Loaded>, Error> {
        let mut state = self.state.lock();
        let Some((row, stored)) = lookup::find(&mut state, &MessageKey::Receipt(receipt))? else {
            return Ok(None);
        };
        let (body, snapshot) = (state.memtable_body(&row), Arc::clone(&state.snapshot));
        drop(state);
        let body = load_body(&row, body, &snapshot)?;
        Ok(Some(Loaded { stored, body }))
    }

    pub fn find_by_id(&self, target: &Target, id: &[u8]) -> Result<Vec<Stored>, Error> {
        let mut state = self.state.lock();
        let (target_id, range) = loop {
            let Some(&target_id) = state.target_ids.get(target) else {
                return Ok(Vec::new());
            };
            let (first, last) = self.seed.id_hashes(target_id, id).into_inner();
            let read =
                |it: &Snapshot| it.read_range(HASH_INDEX, Position::at(first), last, |_, _| false);
            let range = lookup::from_tables(&mut state, read)?;
            // A target that was empty meanwhile has a new target id, and so its ids have new
            // hashes.
            if state.target_ids.get(target) == Some(&target_id) {
                break (target_id, range);
            }
        };
        let entries = state.scan(HASH_INDEX, &range, range.from);
        let holders = entries.filter(|entry| !state.is_superseded(entry.sequence));
        let row_reads =
            Vec::from_iter(holders.map(|it| (it, RowRead::without_doubt(&state, it.sequence))));
        let snapshot = Arc::clone(&state.snapshot);
        drop(state);

        let mut found = Vec::new();
        for (entry, row_read) in row_reads {
            let (row, stored) = row_read
                .finish(self, target, &snapshot)?
                .ok_or(MISSING_ROW)?;
            let location = row.location(self.seed);
            let is_indexed = location.target_id == target_id && location.id_entry() == Some(entry);
            if is_indexed && stored.record.id.as_deref() == Some(id) {
                found.push(stored);
            }
        }
        self.add_doubts(found.iter_mut());
        Ok(found)
    }

    pub fn list(&self, query: &ListQuery) -> Result<ListPage, Error> {
        let wanted = query.max_messages.saturating_add(1);
        let mut first: Vec<(Entry, u64)> = Vec::new();
        for (floor, target_id) in self.selected(&query.targets) {
            // Once the page is full, a further target matters only if it has an earlier message.
            let until_ms = first
                .get(wanted - 1)
                .map_or(query.until_ms, |(last, _)| last.time);
            if floor.due_ms > until_ms {
                break;
            }
            let more = self.entries(target_id, query.from.max(floor), until_ms, wanted)?;
            let more = more.into_iter().map(|entry| (entry, target_id));
            first = first.into_iter().merge(more).take(wanted).collect();
        }
        let (mut page, mut row_reads, mut bytes) = (ListPage::default(), Vec::new(), 0);
        let state = self.state.lock();
        for (index, (entry, target_id)) in first.into_iter().enumerate() {
            if index == query.max_messages || bytes > query.max_bytes {
                page.next = Some(entry.position());
                break;
            }
            bytes += entry.size as usize;
            if let (Some(target), false) = (
                state.targets.get(&target_id),
                state.is_removed(entry.sequence),
            ) {
                row_reads.push((RowRead::of(&state, entry), target.totals.target.clone()));
            }
        }
        let snapshot = Arc::clone(&state.snapshot);
        drop(state);
        for (row_read, target) in row_reads {
            let found = row_read.finish(self, &target, &snapshot)?;
            page.messages.extend(found.map(|(_, stored)| stored));
        }
        Ok(page)
    }

    pub fn timeline(&self, filter: &TargetFilter, edges_ms: &[u64]) -> Result<Vec<u64>, Error> {
        let mut counts = vec![0; edges_ms.len()];
        let Some(until_ms) = edges_ms.last().and_then(|last| last.checked_sub(1)) else {
            return Ok(counts);
        };
        for (mut from, target_id) in self.selected(filter) {
            while let entries @ [.., last] =
                &self.entries(target_id, from, until_ms, SCAN_BATCH)?[..]
            {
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

    pub fn targets(&self) -> Vec<Target> {
        self.state.lock().target_ids.keys().cloned().collect()
    }

    pub fn target_stats(&self) -> Result<Vec<TargetStats>, Error> {
        let mut target_stats = Vec::new();
        for (floor, target_id) in self.selected(&TargetFilter::default()) {
            let mut state = self.state.lock();
            let first = lookup::entries(&mut state, target_id, floor, u64::MAX, 1)?;
            let (Some(first), Some(target)) = (first.first(), state.targets.get(&target_id)) else {
                continue;
            };
            target_stats.push(TargetStats {
                target: target.totals.target.clone(),
                messages: target.totals.messages,
                bytes: target.totals.bytes,
                first_due_ms: first.time,
            });
        }
        Ok(target_stats)
    }

    /// Passes every message as of the last checkpoint to `send` in batches, until `send` returns
    /// false. After a repair the export goes on in the new tables, which may have later messages
    /// too.
    pub fn export(&self, mut send: impl FnMut(Vec<Loaded>) -> bool) -> Result<(), Error> {
        let mut next = 0;
        self.with_repair(|| self.export_from(&mut next, &mut send))
    }

    fn export_from(
        &self,
        next: &mut u64,
        send: &mut impl FnMut(Vec<Loaded>) -> bool,
    ) -> Result<(), Error> {
        let snapshot = Arc::clone(&self.state.lock().snapshot);
        let totals: HashMap<_, _> = snapshot.totals()?.into_iter().collect();
        let mut send = |mut batch: Vec<Loaded>| {
            self.add_doubts(batch.iter_mut().map(|it| &mut it.stored));
            send(batch)
        };
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for row in snapshot.rows.starting_at(*next)? {
            let (sequence, row) = row?;
            let row = Row::decode(sequence, row)?;
            let target = &totals.get(&row.target_id).ok_or(MISSING_TARGET)?.target;
            let (mut stored, body) = (
                row.to_stored(self.id, target),
                load_body(&row, None, &snapshot)?,
            );
            // Only a run that has been due can be superseded.
            let may_be_superseded =
                stored.record.repeats() && (row.in_doubt || row.due_ms <= clock::now_ms());
            if may_be_superseded && !self.holds_id(&row, &snapshot)? {
                stored.record.envelope = runs::without_schedule(stored.record.envelope);
            }
            batch.push(Loaded { stored, body });
            bytes += row.entry().size as usize;
            if bytes >= EXPORT_BATCH_BYTES {
                (bytes, *next) = (0, sequence + 1);
                if !send(std::mem::take(&mut batch)) {
                    return Ok(());
                }
            }
        }
        send(batch);
        Ok(())
    }

    fn holds_id(&self, row: &Row, tables: &Snapshot) -> Result<bool, Error> {
        let Some(entry) = row.location(self.seed).id_entry() else {
            return Ok(false);
        };
        let range =
            tables.read_range(HASH_INDEX, Position::at(entry.time), entry.time, |_, _| {
                false
            })?;
        Ok(range.entries.contains(&entry))
    }

    /// Adds the doubt that comes from claims and crashes, which is not written in the rows.
    fn add_doubts<'a>(&self, messages: impl Iterator<Item = &'a mut Stored>) {
        let state = self.state.lock();
        messages.for_each(|it| it.in_doubt |= state.is_in_doubt(it.position()));
    }

    /// Returns the id of each selected target, with a position that none of its messages is ahead
    /// of. The earliest position comes first.
    fn selected(&self, filter: &TargetFilter) -> Vec<(Position, u64)> {
        let state = self.state.lock();
        let claimed = state.claims.first_positions();
        let floor = |target_id, cursor: Position| {
            claimed.get(target_id).map_or(cursor, |it| cursor.min(*it))
        };
        let mut selected: Vec<_> = state
            .targets
            .iter()
            .filter(|(_, target)| filter.matches(&target.totals.target))
            .map(|(target_id, target)| (floor(target_id, target.cursor), *target_id))
            .collect();
        drop(state);
        selected.sort_unstable();
        selected
    }

    fn entries(
        &self,
        target_id: u64,
        from: Position,
        until_ms: u64,
        count: usize,
    ) -> Result<Vec<Entry>, Error> {
        lookup::entries(&mut self.state.lock(), target_id, from, until_ms, count)
    }
}

impl ClaimPlan {
    /// Plans a claim, or returns `None` if the range of entries is too short to tell.
    fn of(
        state: &StoreState,
        target_id: u64,
        range: &EntryRange,
        cursor: Position,
        claim: &ClaimRequest,
    ) -> Option<Self> {
        let (mut plan, mut bytes) = (Self::default(), 0);
        let entries = state.scan(target_id, range, cursor);
        for entry in entries.filter(|entry| !state.claims.is_claimed(entry.sequence)) {
            bytes += entry.size as usize;
            plan.awaits_sync = state
                .claims
                .first_unsynced_move
                .is_some_and(|it| entry.sequence >= it);
            if plan.awaits_sync
                || entry.time > claim.now_ms
                || plan.taken.len() == claim.max_messages
                || bytes > claim.max_bytes
            {
                plan.next = Some(entry);
                return Some(plan);
            }
            plan.taken.push(entry);
        }
        range.rest().is_none().then_some(plan)
    }
}

impl RowRead {
    fn of(state: &StoreState, entry: Entry) -> Self {
        Self {
            in_doubt: state.is_in_doubt(entry.position()),
            ..Self::without_doubt(state, entry.sequence)
        }
    }

    /// Begins the read of a message whose due time, and so whose doubt, only its row can tell.
    fn without_doubt(state: &StoreState, sequence: u64) -> Self {
        Self {
            sequence,
            memtable_row: state.memtable_row(sequence),
            in_doubt: false,
        }
    }

    /// Begins a read, and also returns the message's body if that is stored apart and a memtable
    /// has it.
    fn with_body(state: &StoreState, entry: Entry) -> Result<(Self, Option<Bytes>), Error> {
        let read = Self::of(state, entry);
        // A body is never newer than its row, so a row in the tables has its body there too.
        let body = match &read.memtable_row {
            Some(row) if row.len() < entry.size as usize => {
                state.memtable_body(&Row::decode(entry.sequence, row.clone())?)
            }
            _ => None,
        };
        Ok((read, body))
    }

    fn finish(
        self,
        engine: &Engine,
        target: &Target,
        snapshot: &Snapshot,
    ) -> Result<Option<(Row, Stored)>, Error> {
        let from_tables = || snapshot.rows.get(self.sequence).transpose();
        let Some(row) = self.memtable_row.map(Ok).or_else(from_tables) else {
            return Ok(None);
        };
        let row = Row::decode(self.sequence, row?)?;
        let mut stored = row.to_stored(engine.id, target);
        stored.in_doubt |= self.in_doubt;
        Ok(Some((row, stored)))
    }
}

/// Returns a row's body. The memtable's body and the snapshot have to be from the same moment.
fn load_body(row: &Row, memtable_body: Option<Bytes>, tables: &Snapshot) -> Result<Bytes, Error> {
    row.body.load(|key| match memtable_body {
        None => tables.bodies.get(key),
        found => Ok(found),
    })
}
