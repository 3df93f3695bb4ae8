//! What a store should hold, as one sorted map.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use xdelay::message::{Envelope, Receipt, Target};
use xdelay::store::{Command, Key, Outcome, Record, Setting, Stored};

/// The due time, then the order of acceptance.
pub type Rank = (u64, u64);

#[derive(Clone, Default)]
pub struct Model {
    pub pending: BTreeMap<Rank, Message>,
    /// By the store's sequence.
    pub claims: BTreeMap<u64, Rank>,
    pub settings: BTreeMap<(Setting, Target), Bytes>,
    ids: HashMap<(Target, Bytes), Rank>,
    accepted: u64,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub record: Record,
    /// Unknown if the answer was lost to a crash.
    pub receipt: Option<Receipt>,
    pub claim: Option<u64>,
    pub in_doubt: bool,
}

impl Message {
    pub fn is(&self, stored: &Stored) -> bool {
        self.record == stored.record && self.receipt.is_none_or(|it| it == stored.receipt)
    }
}

impl Model {
    /// Carries out a command, and checks the store's `outcome` if there was one. Gives the message
    /// that a cancel took.
    pub fn apply(&mut self, command: &Command, outcome: Option<&Outcome>) -> Option<Message> {
        let given = match outcome {
            Some(Outcome::Stored(receipt)) => Some(*receipt),
            _ => None,
        };
        let mut cancelled = None;
        let expected = match command {
            Command::Schedule {
                record,
                keep_existing,
                receipt,
            } => self.schedule(record, *keep_existing, receipt.or(given), false),
            Command::Restore {
                record,
                receipt,
                in_doubt,
            } => match self.find(&Key::Receipt(*receipt)) {
                Some(_) => Some(Outcome::Kept(*receipt)),
                None => self.schedule(record, true, Some(*receipt), *in_doubt),
            },
            Command::Cancel(key) | Command::CancelInLine(key) => {
                self.withdraw(key, false, &mut cancelled)
            }
            Command::Purge(receipt) => self.withdraw(&Key::Receipt(*receipt), true, &mut None),
            Command::Reschedule { receipt, due_ms } => Some(self.reschedule(*receipt, *due_ms)),
            Command::Done { sequence } => self.settle(*sequence, false, |_, _, _| {}),
            Command::Defer {
                sequence,
                record,
                in_doubt,
            } => self.settle(*sequence, *in_doubt, |model, _, message| {
                model.add(record.clone(), message.receipt, message.in_doubt);
            }),
            Command::Unclaim { sequence, in_doubt } => {
                self.settle(*sequence, *in_doubt, Self::insert)
            }
            Command::Set {
                setting,
                target,
                value,
                if_absent,
            } => {
                let key = (*setting, target.clone());
                match value {
                    _ if *if_absent && self.settings.contains_key(&key) => None,
                    Some(value) => self.settings.insert(key, value.clone()),
                    None => self.settings.remove(&key),
                };
                Some(Outcome::Applied)
            }
        };
        if outcome.is_some() {
            assert_eq!(outcome, expected.as_ref(), "the outcome of {command:?}");
        }
        cancelled
    }

    pub fn find(&self, key: &Key) -> Option<Rank> {
        match key {
            Key::Id(target, id) => self.ids.get(&(target.clone(), id.clone())).copied(),
            Key::Receipt(receipt) => (self.pending.iter())
                .find_map(|(rank, it)| (it.receipt == Some(*receipt)).then_some(*rank)),
        }
    }

    /// The messages that a claim would come to, in order, due or not.
    pub fn line(&self, target: &Target) -> impl Iterator<Item = (&Rank, &Message)> {
        (self.pending.iter()).filter(|(_, it)| it.record.target == *target && it.claim.is_none())
    }

    pub fn hold(&mut self, rank: Rank, sequence: u64) {
        self.pending.get_mut(&rank).unwrap().claim = Some(sequence);
        self.claims.insert(sequence, rank);
    }

    pub fn matches(
        &self,
        messages: &[Stored],
        settings: &BTreeMap<(Setting, Target), Bytes>,
    ) -> bool {
        // A move to the same due time shows only in the order of acceptance.
        let orders = self.pending.keys().map(|(_, order)| *order);
        let mut pairs: Vec<_> = orders.zip(messages.iter().map(|it| it.sequence)).collect();
        pairs.sort_unstable();
        self.settings == *settings
            && pairs.is_sorted_by_key(|(_, sequence)| *sequence)
            && self.pending.len() == messages.len()
            && self.pending.values().zip(messages).all(|(a, b)| a.is(b))
    }

    fn schedule(
        &mut self,
        record: &Record,
        keep: bool,
        receipt: Option<Receipt>,
        in_doubt: bool,
    ) -> Option<Outcome> {
        let key = (record.id.clone()).map(|id| Key::Id(record.target.clone(), id));
        match key.and_then(|key| self.find(&key)) {
            Some(rank) if keep => return self.pending[&rank].receipt.map(Outcome::Kept),
            Some(rank) => drop(self.remove(rank)),
            None => {}
        }
        self.add(record.clone(), receipt, in_doubt);
        receipt.map(Outcome::Stored)
    }

    fn withdraw(&mut self, key: &Key, force: bool, taken: &mut Option<Message>) -> Option<Outcome> {
        let Some(rank) = self.find(key) else {
            return Some(Outcome::Missing);
        };
        let message = &self.pending[&rank];
        if message.claim.is_some() || (message.in_doubt && !force) {
            return Some(Outcome::InDoubt);
        }
        let message = taken.insert(self.remove(rank));
        Some(Outcome::Removed(
            message.receipt?,
            message.record.target.clone(),
        ))
    }

    fn reschedule(&mut self, receipt: Receipt, due_ms: u64) -> Outcome {
        let Some(rank) = self.find(&Key::Receipt(receipt)) else {
            return Outcome::Missing;
        };
        let message = &self.pending[&rank];
        if message.claim.is_some() || (message.in_doubt && due_ms > message.record.due_ms) {
            return Outcome::InDoubt;
        }
        let mut message = self.remove(rank);
        message.record.due_ms = due_ms;
        self.add(message.record, message.receipt, message.in_doubt);
        Outcome::Applied
    }

    /// Takes a claimed message out, and lets `then` put it somewhere.
    fn settle(
        &mut self,
        sequence: u64,
        in_doubt: bool,
        then: impl FnOnce(&mut Self, Rank, Message),
    ) -> Option<Outcome> {
        let Some(&rank) = self.claims.get(&sequence) else {
            return Some(Outcome::Missing);
        };
        let mut message = self.remove(rank);
        message.in_doubt |= in_doubt;
        then(self, rank, message);
        Some(Outcome::Applied)
    }

    fn add(&mut self, record: Record, receipt: Option<Receipt>, in_doubt: bool) {
        self.accepted += 1;
        let rank = (record.due_ms, self.accepted);
        let message = Message {
            record,
            receipt,
            claim: None,
            in_doubt,
        };
        self.insert(rank, message);
    }

    fn insert(&mut self, rank: Rank, message: Message) {
        if let Some(id) = message.record.id.clone() {
            self.ids.insert((message.record.target.clone(), id), rank);
        }
        self.pending.insert(rank, message);
    }

    fn remove(&mut self, rank: Rank) -> Message {
        let mut message = self.pending.remove(&rank).unwrap();
        if let Some(id) = message.record.id.clone() {
            self.ids.remove(&(message.record.target.clone(), id));
        }
        if let Some(sequence) = message.claim.take() {
            self.claims.remove(&sequence);
        }
        message
    }
}

/// What tells a publish from all others, wherever the store moves it.
pub fn serial(record: &Record) -> u64 {
    let key = Envelope::decode(&record.payload).unwrap().routing_key;
    u64::from_be_bytes(key[..].try_into().unwrap())
}
