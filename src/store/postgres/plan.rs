//! What a transaction does, worked out in memory from the rows that it has locked and read.

use std::collections::BTreeMap;

use bytes::Bytes;
use foldhash::HashMap;

use super::PgError;
use super::columns::Head;
use crate::message::{Receipt, Target};
use crate::store::rules::{FoundClaim, Pending, Rules, Status};
use crate::store::{ClaimedBatch, EncodedSetting, IntakeReader, MessageKey, Position, Record};

/// A target's row.
#[derive(Debug)]
pub struct TargetRow {
    pub target: Target,
    pub messages: i64,
    pub bytes: i64,
    pub holder: Option<i32>,
    pub claimed: i64,
    /// No unclaimed message is ahead of this.
    pub next: Option<Position>,
    /// Whether whoever releases the target has to look sooner than it knows.
    pub needs_wake: bool,
}

/// A message that the transaction has read or made.
pub struct Entry {
    pub head: Head,
    pub source: Source,
    pub removed: bool,
}

pub enum Source {
    /// The row as the table has it.
    Table(Head),
    New(Bytes),
}

#[derive(Default)]
pub struct Plan {
    pub member_id: i32,
    /// Of the receipts that it gives out.
    pub origin: u64,
    /// Enough for every command, highest first.
    pub sequences: Vec<i64>,
    /// By number.
    pub targets: HashMap<i64, TargetRow>,
    pub target_numbers: HashMap<Target, i64>,
    pub entries: Vec<Entry>,
    pub index: Index,
    /// These are the bodies of the deferred messages, by sequence.
    pub bodies: HashMap<u64, Bytes>,
    /// These ack counters were read for the locked vhosts, if a command can depend on them.
    pub ack_counters: HashMap<IntakeReader, u64>,
    /// Every instance writes its counters in this order, so that no two transactions deadlock.
    pub ack_changes: BTreeMap<IntakeReader, Option<u64>>,
    /// Each change of a setting comes with its `if_absent` flag.
    pub setting_changes: Vec<(EncodedSetting, bool)>,
}

/// Places in `entries`. Some lead to one that was removed.
#[derive(Default)]
pub struct Index {
    sequences: HashMap<u64, usize>,
    receipts: HashMap<Receipt, usize>,
    ids: HashMap<(i64, Bytes, Bytes), usize>,
}

impl TargetRow {
    /// Its holder is gone. What that had claimed is in doubt, and is released again.
    pub fn drop_holder(&mut self) {
        (self.holder, self.claimed) = (None, 0);
        self.rewind_to(Position::default());
    }

    /// Where a claim by `session` starts, unless there is nothing or another has messages out.
    pub fn claim_start(&self, session: i32) -> Option<Position> {
        self.next
            .filter(|_| self.claimed == 0 || self.holder == Some(session))
    }

    fn holds(&self, head: &Head) -> bool {
        head.holder.is_some() && head.holder == self.holder
    }

    fn rewind_to(&mut self, position: Position) {
        if self.next.is_none_or(|next| position < next) {
            (self.next, self.needs_wake) = (Some(position), true);
        }
    }
}

impl Plan {
    /// Takes note of a row, and gives its place.
    pub fn load(&mut self, head: Head) -> usize {
        if let Some(&place) = self.index.sequences.get(&head.sequence) {
            return place;
        }
        self.index
            .sequences
            .insert(head.sequence, self.entries.len());
        self.index.receipts.insert(head.receipt, self.entries.len());
        self.push(head.clone(), Source::Table(head))
    }

    /// `rows` are the target's first unclaimed messages, with a payload for those to be taken.
    pub fn claim(&mut self, number: i64, rows: Vec<(Head, Option<Bytes>)>) -> ClaimedBatch {
        let (mut messages, mut left) = (Vec::new(), None);
        let target = self.target_mut(number).target.clone();
        for (head, payload) in rows {
            let Some(payload) = payload else {
                left = Some(head);
                break;
            };
            messages.push(head.stored(target.clone(), payload));
            let place = self.load(head);
            let head = &mut self.entries[place].head;
            (head.in_doubt, head.holder) = (head.may_be_sent(), Some(self.member_id));
        }
        let session = self.member_id;
        let account = self.target_mut(number);
        account.holder = Some(session);
        account.claimed += messages.len() as i64;
        (account.next, account.needs_wake) = (left.as_ref().map(Head::position), false);
        ClaimedBatch {
            messages,
            next: left.map(|head| (head.due_ms, head.size)),
        }
    }

    fn add(
        &mut self,
        record: Record,
        body: Bytes,
        receipt: Option<Receipt>,
        status: Status,
    ) -> Result<Receipt, PgError> {
        let sequence = self.next_sequence()?;
        if let Some(receipt) = receipt {
            self.index.receipts.insert(receipt, self.entries.len());
        }
        let receipt = receipt.unwrap_or(Receipt {
            origin: self.origin,
            number: sequence,
        });
        let payload = crate::store::packed::pack(&record.envelope, body);
        let holds_id = record.id.is_some() && status != Status::Superseded;
        let head = Head {
            sequence,
            target: self.target_numbers[&record.target],
            due_ms: record.due_ms,
            receipt,
            holder: None,
            in_doubt: status != Status::Unsent,
            routing_key: holds_id.then(|| Bytes::copy_from_slice(record.id_scope())),
            id: record.id,
            size: payload.len(),
        };
        let account = self.target_mut(head.target);
        account.messages += 1;
        account.bytes += head.size as i64;
        account.rewind_to(head.position());
        self.push(head, Source::New(payload));
        Ok(receipt)
    }

    fn push(&mut self, head: Head, source: Source) -> usize {
        let place = self.entries.len();
        if let Some(id) = head.held_id() {
            self.index.ids.insert(id, place);
        }
        self.entries.push(Entry {
            head,
            source,
            removed: false,
        });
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
            let head = &self.entries[place].head;
            let account = &self.targets[&head.target];
            Pending {
                place,
                receipt: head.receipt,
                target: account.target.clone(),
                due_ms: head.due_ms,
                claimed: account.holds(head),
                in_doubt: head.may_be_sent(),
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
        self.add(record, body, receipt, status)
    }

    fn delete(&mut self, place: usize) -> Result<(), PgError> {
        self.entries[place].removed = true;
        let head = self.entries[place].head.clone();
        let account = self.target_mut(head.target);
        account.messages -= 1;
        account.bytes -= head.size as i64;
        account.claimed -= i64::from(account.holds(&head));
        Ok(())
    }

    fn supersede(&mut self, place: usize) -> Result<(), PgError> {
        let head = &mut self.entries[place].head;
        if let Some(id) = head.held_id() {
            self.index.ids.remove(&id);
        }
        (head.in_doubt, head.routing_key) = (true, None);
        Ok(())
    }

    fn shift(&mut self, place: usize, due_ms: u64) -> Result<(), PgError> {
        let sequence = self.next_sequence()?;
        let head = &mut self.entries[place].head;
        (head.in_doubt, head.holder) = (head.may_be_sent(), None);
        (head.due_ms, head.sequence) = (due_ms, sequence);
        let (target, position) = (head.target, head.position());
        self.target_mut(target).rewind_to(position);
        Ok(())
    }

    fn find_claim(&self, sequence: u64) -> Option<FoundClaim<usize>> {
        let claim = *self.index.sequences.get(&sequence)?;
        let Entry { head, removed, .. } = &self.entries[claim];
        let is_own = head.holder.filter(|_| !removed)? == self.member_id;
        Some(FoundClaim { claim, is_own })
    }

    fn delete_claimed(&mut self, place: usize) -> Result<(), PgError> {
        self.delete(place)
    }

    fn unclaim(&mut self, place: usize, in_doubt: bool) -> Result<(), PgError> {
        let head = &mut self.entries[place].head;
        (head.in_doubt, head.holder) = (head.in_doubt || in_doubt, None);
        let (number, position) = (head.target, head.position());
        let target = self.target_mut(number);
        target.claimed -= 1;
        target.rewind_to(position);
        Ok(())
    }

    fn take_claimed(&mut self, place: usize) -> Result<Option<(usize, Status)>, PgError> {
        let head = &self.entries[place].head;
        let is_superseded = head.id.is_some() && head.routing_key.is_none();
        Ok(Some((place, Status::of(head.in_doubt, is_superseded))))
    }

    fn replace(&mut self, place: usize, record: Record, status: Status) -> Result<(), PgError> {
        let Head {
            sequence, receipt, ..
        } = self.entries[place].head;
        self.delete(place)?;
        let body = self.bodies.remove(&sequence).ok_or_else(PgError::damaged)?;
        self.add(record, body, Some(receipt), status).map(drop)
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
