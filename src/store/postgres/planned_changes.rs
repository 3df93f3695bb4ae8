//! This file works out a transaction's changes in memory, from the rows that it has locked and
//! read.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::PgError;
use super::columns::Metadata;
use crate::message::{Receipt, Target};
use crate::store::rules::{FoundClaim, Pending, Rules, Status};
use crate::store::{
    ClaimedBatch, EncodedSetting, IntakeReader, Loaded, MessageKey, Position, Record,
};

/// This struct is a row of `xdelay.targets`.
#[derive(Debug)]
pub struct TargetRow {
    pub target: Target,
    pub messages: i64,
    pub bytes: i64,
    /// The holder is the member id of the instance that last claimed from the target, and `claimed`
    /// counts that instance's open claims.
    pub holder: Option<i32>,
    pub claimed: i64,
    /// No unclaimed message comes before this position. It is `None` if every message is claimed.
    pub next: Option<Position>,
    /// This is true if `next` has moved to an earlier position, of which the releasing instance
    /// must be told.
    pub needs_wake: bool,
}

/// An entry is a message that the transaction has read or added.
pub struct Entry {
    pub meta: Metadata,
    /// The table has this row. A message that the transaction adds has none.
    pub original: Option<Metadata>,
    /// The envelope is here only if it has to be written.
    pub envelope: Option<Bytes>,
    /// A message that repeats has its current envelope here, unless it was read only for a claim.
    pub repeating_envelope: Option<Bytes>,
    /// Only a message that the transaction adds, or a run that it ends, has its body here.
    pub body: Option<Bytes>,
    pub removed: bool,
}

/// A candidate for a claim is an unclaimed message, with its envelope and body if the claim takes
/// it.
pub type Candidate = (Metadata, Option<(Bytes, Bytes)>);

#[derive(Default)]
pub struct Plan {
    pub member_id: i32,
    /// New receipts get this origin.
    pub origin: u64,
    /// These unused sequences are enough for every command. The highest comes first.
    pub sequences: Vec<i64>,
    /// The locked targets are keyed by their `number`.
    pub targets: HashMap<i64, TargetRow>,
    pub target_numbers: HashMap<Target, i64>,
    pub entries: Vec<Entry>,
    pub index: Index,
    /// These ack counters were read for the locked vhosts, if a command can depend on them.
    pub ack_counters: HashMap<IntakeReader, u64>,
    /// Every instance writes its counters in this order, so that no two transactions deadlock.
    pub ack_changes: BTreeMap<IntakeReader, Option<u64>>,
    /// Each change of a setting comes with its `if_absent` flag.
    pub setting_changes: Vec<(EncodedSetting, bool)>,
}

/// Each map gives a place in [`Plan::entries`]. The entry there may have been removed.
#[derive(Default)]
pub struct Index {
    sequences: HashMap<u64, usize>,
    receipts: HashMap<Receipt, usize>,
    ids: HashMap<(i64, Bytes, Bytes), usize>,
}

impl TargetRow {
    /// Ends the claims of a holder that is gone. Its messages are in doubt, and will be released
    /// again.
    pub fn drop_holder(&mut self) {
        (self.holder, self.claimed) = (None, 0);
        self.rewind_to(Position::default());
    }

    /// Returns the position where a claim by this member starts. Returns `None` if no message is
    /// unclaimed, or if another member has open claims.
    pub fn claim_start(&self, member_id: i32) -> Option<Position> {
        self.next
            .filter(|_| self.claimed == 0 || self.holder == Some(member_id))
    }

    /// Returns true if the message has an open claim.
    fn holds(&self, meta: &Metadata) -> bool {
        meta.holder.is_some() && meta.holder == self.holder
    }

    fn rewind_to(&mut self, position: Position) {
        if self.next.is_none_or(|next| position < next) {
            (self.next, self.needs_wake) = (Some(position), true);
        }
    }
}

impl Plan {
    /// Adds a row that the transaction has read, unless the plan has it already, and returns its
    /// place.
    pub fn load(&mut self, meta: Metadata) -> usize {
        if let Some(&place) = self.index.sequences.get(&meta.sequence) {
            return place;
        }
        self.index
            .sequences
            .insert(meta.sequence, self.entries.len());
        self.index.receipts.insert(meta.receipt, self.entries.len());
        self.push(Entry {
            original: Some(meta.clone()),
            meta,
            envelope: None,
            repeating_envelope: None,
            body: None,
            removed: false,
        })
    }

    /// Claims the candidates that come with their content. `rows` must be the target's first
    /// unclaimed messages, in order.
    pub fn claim(&mut self, number: i64, rows: Vec<Candidate>) -> ClaimedBatch {
        let (mut messages, mut left) = (Vec::new(), None);
        let target = self.target_mut(number).target.clone();
        for (meta, content) in rows {
            let Some((envelope, body)) = content else {
                left = Some(meta);
                break;
            };
            let stored = meta.stored(target.clone(), envelope);
            messages.push(Loaded { stored, body });
            let place = self.load(meta);
            let meta = &mut self.entries[place].meta;
            (meta.in_doubt, meta.holder) = (meta.may_be_sent(), Some(self.member_id));
        }
        let member_id = self.member_id;
        let target_row = self.target_mut(number);
        target_row.holder = Some(member_id);
        target_row.claimed += messages.len() as i64;
        (target_row.next, target_row.needs_wake) = (left.as_ref().map(Metadata::position), false);
        ClaimedBatch {
            messages,
            next: left.map(|meta| (meta.due_ms, meta.size())),
        }
    }

    /// Asserts what must hold of the rows before they are written. Only debug builds call this.
    pub fn assert_invariants(&self) {
        for target in self.targets.values() {
            assert!(
                (0..=target.messages).contains(&target.claimed),
                "{target:?}"
            );
            assert!(
                target.bytes >= 0 && (target.messages > 0 || target.bytes == 0),
                "{target:?}"
            );
            assert!(target.claimed == 0 || target.holder.is_some(), "{target:?}");
        }
        let live = self.entries.iter().filter(|entry| !entry.removed);
        let metas = live.map(|entry| &entry.meta);
        for meta in metas.clone() {
            let target = &self.targets[&meta.target];
            let is_reachable = target.next.is_some_and(|next| next <= meta.position());
            assert!(
                target.holds(meta) || is_reachable,
                "no claim would find a message"
            );
            assert!(!meta.is_superseded() || meta.in_doubt);
        }
        assert!(metas.clone().map(|meta| meta.sequence).all_unique());
        assert!(metas.clone().map(|meta| meta.receipt).all_unique());
        assert!(metas.filter_map(Metadata::held_id).all_unique());
    }

    /// Returns the metadata of an unclaimed message under a new sequence, and counts the message in
    /// its target.
    fn new_metadata(
        &mut self,
        record: &Record,
        body_bytes: usize,
        receipt: Option<Receipt>,
        status: Status,
    ) -> Result<Metadata, PgError> {
        let sequence = self.next_sequence()?;
        let holds_id = record.id.is_some() && status != Status::Superseded;
        let meta = Metadata {
            sequence,
            target: self.target_numbers[&record.target],
            due_ms: record.due_ms,
            receipt: receipt.unwrap_or(Receipt {
                origin: self.origin,
                number: sequence,
            }),
            holder: None,
            in_doubt: status != Status::Unsent,
            id: record.id.clone(),
            routing_key: holds_id.then(|| Bytes::copy_from_slice(record.id_scope())),
            envelope_bytes: record.envelope.len(),
            body_bytes,
        };
        let target = self.target_mut(meta.target);
        target.messages += 1;
        target.bytes += meta.size() as i64;
        target.rewind_to(meta.position());
        Ok(meta)
    }

    fn push(&mut self, entry: Entry) -> usize {
        let place = self.entries.len();
        if let Some(id) = entry.meta.held_id() {
            self.index.ids.insert(id, place);
        }
        self.entries.push(entry);
        place
    }

    fn next_sequence(&mut self) -> Result<u64, PgError> {
        Ok(self.sequences.pop().ok_or_else(PgError::damaged)? as u64)
    }

    fn target_mut(&mut self, number: i64) -> &mut TargetRow {
        self.targets
            .get_mut(&number)
            .expect("a plan is carried out once its targets are locked")
    }
}

impl Rules for Plan {
    type Place = usize;
    type Claim = usize;
    type Error = PgError;

    fn find(&mut self, key: &MessageKey) -> Result<Option<Pending<usize>>, PgError> {
        let place = match key {
            MessageKey::Receipt(receipt) => self.index.receipts.get(receipt),
            MessageKey::Id(target, routing_key, id) => {
                self.index
                    .ids
                    .get(&(self.target_numbers[target], routing_key.clone(), id.clone()))
            }
        };
        let place = place.copied().filter(|&it| !self.entries[it].removed);
        Ok(place.map(|place| {
            let meta = &self.entries[place].meta;
            let target_row = &self.targets[&meta.target];
            Pending {
                place,
                receipt: meta.receipt,
                target: target_row.target.clone(),
                due_ms: meta.due_ms,
                claimed: target_row.holds(meta),
                in_doubt: meta.may_be_sent(),
                repeating_envelope: self.entries[place].repeating_envelope.clone(),
            }
        }))
    }

    fn insert(
        &mut self,
        record: Record,
        body: Bytes,
        receipt: Option<Receipt>,
        status: Status,
    ) -> Result<Receipt, PgError> {
        if let Some(receipt) = receipt {
            self.index.receipts.insert(receipt, self.entries.len());
        }
        let meta = self.new_metadata(&record, body.len(), receipt, status)?;
        let receipt = meta.receipt;
        self.push(Entry {
            meta,
            original: None,
            repeating_envelope: record.repeats().then(|| record.envelope.clone()),
            envelope: Some(record.envelope),
            body: Some(body),
            removed: false,
        });
        Ok(receipt)
    }

    fn delete(&mut self, place: usize) -> Result<(), PgError> {
        self.entries[place].removed = true;
        let meta = self.entries[place].meta.clone();
        let target_row = self.target_mut(meta.target);
        target_row.messages -= 1;
        target_row.bytes -= meta.size() as i64;
        target_row.claimed -= i64::from(target_row.holds(&meta));
        Ok(())
    }

    fn supersede(&mut self, place: usize) -> Result<(), PgError> {
        let meta = &mut self.entries[place].meta;
        if let Some(id) = meta.held_id() {
            self.index.ids.remove(&id);
        }
        (meta.in_doubt, meta.routing_key) = (true, None);
        Ok(())
    }

    fn shift(&mut self, place: usize, due_ms: u64) -> Result<(), PgError> {
        let sequence = self.next_sequence()?;
        let meta = &mut self.entries[place].meta;
        (meta.in_doubt, meta.holder) = (meta.may_be_sent(), None);
        (meta.due_ms, meta.sequence) = (due_ms, sequence);
        let (target, position) = (meta.target, meta.position());
        self.target_mut(target).rewind_to(position);
        Ok(())
    }

    fn find_claim(&self, sequence: u64) -> Option<FoundClaim<usize>> {
        let claim = *self.index.sequences.get(&sequence)?;
        let Entry { meta, removed, .. } = &self.entries[claim];
        let is_own = meta.holder.filter(|_| !removed)? == self.member_id;
        Some(FoundClaim { claim, is_own })
    }

    fn delete_claimed(&mut self, place: usize) -> Result<(), PgError> {
        self.delete(place)
    }

    fn unclaim(&mut self, place: usize, in_doubt: bool) -> Result<(), PgError> {
        let meta = &mut self.entries[place].meta;
        (meta.in_doubt, meta.holder) = (meta.in_doubt || in_doubt, None);
        let (number, position) = (meta.target, meta.position());
        let target = self.target_mut(number);
        target.claimed -= 1;
        target.rewind_to(position);
        Ok(())
    }

    fn take_claimed(&mut self, place: usize) -> Result<Option<(usize, Status)>, PgError> {
        let meta = &self.entries[place].meta;
        Ok(Some((
            place,
            Status::of(meta.in_doubt, meta.is_superseded()),
        )))
    }

    fn read_schedule(&mut self, place: &usize) -> Result<Option<(Record, Bytes)>, PgError> {
        let entry = &self.entries[*place];
        let content = entry.repeating_envelope.clone().zip(entry.body.clone());
        let content = content.filter(|_| !entry.meta.is_superseded());
        Ok(content.map(|(envelope, body)| {
            let target = self.targets[&entry.meta.target].target.clone();
            (entry.meta.stored(target, envelope).record, body)
        }))
    }

    /// Keeps the entry, so that its row is updated and its body stays where it is.
    fn replace(&mut self, place: usize, record: Record, status: Status) -> Result<(), PgError> {
        self.delete(place)?;
        let old = self.entries[place].meta.clone();
        let meta = self.new_metadata(&record, old.body_bytes, Some(old.receipt), status)?;
        debug_assert!(meta.routing_key.is_none() || meta.held_id() == old.held_id());
        if let (Some(id), None) = (old.held_id(), &meta.routing_key) {
            self.index.ids.remove(&id);
        }
        let entry = &mut self.entries[place];
        entry.repeating_envelope = record.repeats().then(|| record.envelope.clone());
        (entry.meta, entry.envelope, entry.removed) = (meta, Some(record.envelope), false);
        Ok(())
    }

    fn set(&mut self, setting: EncodedSetting, if_absent: bool) -> Result<(), PgError> {
        self.setting_changes.push((setting, if_absent));
        Ok(())
    }

    fn acked(&self, reader: &IntakeReader) -> Option<u64> {
        let stored = || self.ack_counters.get(reader).copied();
        self.ack_changes.get(reader).copied().unwrap_or_else(stored)
    }

    fn set_acked(&mut self, reader: IntakeReader, tag: Option<u64>) -> Result<(), PgError> {
        self.ack_changes.insert(reader, tag);
        Ok(())
    }
}
