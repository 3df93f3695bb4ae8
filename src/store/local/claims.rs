//! This file tracks the messages that release has claimed, and the lease that covers them.
//!
//! After a crash, the store has to know which messages the broker may already have, because a
//! cancel of those cannot be promised. Claims live in memory only, since a write for each would be
//! slow. What survives is the *lease*: a durable time, with a list of the claimed messages that are
//! due after that time. The lease costs one write a second. Its list is empty unless release has
//! stalled or the clock has gone back.
//!
//! # Example
//!
//! Message A is due at 10.0 s, B at 12.5 s and C at 14.0 s.
//!
//! 1. At 10.0 s release asks for A. No lease covers A, so the store first syncs a lease until 12.0
//!    s, and then hands A out.
//! 2. At 11.1 s release claims another message. Less than half of the lease is left, so the store
//!    renews it until 13.1 s, and the claim does not wait for that.
//! 3. At 11.5 s the process crashes. The next start finds the lease, and puts in doubt what is
//!    stored and due by 13.1 s. That is A, which the broker may have, and B, which was never
//!    claimed. Both are released when due, and a cancel of either is too late. A cancel of C is
//!    still certain, and so is one of any message that is accepted after the start.
//!
//! Suppose instead that there is no crash, and that the broker never confirms A. Two seconds after
//! the last renewal, the store ends the lease and lists A. A crash then puts only A in doubt.

use foldhash::HashMap;
use itertools::Itertools;

use super::format::Location;
use super::wheel_entry::Entry;
use crate::store::Position;

/// A lease reaches this far ahead of the clock, and is renewed halfway.
pub const LEASE_MS: u64 = 2000;

#[derive(Debug, Default)]
pub struct Claims {
    /// The claims are keyed by sequence.
    claimed: HashMap<u64, Claim>,
    /// These messages were superseded while claimed, or unclaimed without a reply from the broker.
    /// The map gives their due times by sequence.
    in_doubt: HashMap<u64, u64>,
    /// This is the lease's list as the journal has it, with due times by sequence.
    pub lease_list: HashMap<u64, u64>,
    /// A claim may rely on a lease until this time, which is durable and not about to be shortened.
    pub lease_ms: Option<u64>,
    /// The commit in progress has rescheduled a message to this sequence or stored the next run of
    /// a schedule there, and perhaps more at later ones. A crash would take such a message back to a
    /// due time that the lease may not cover, or to another receipt, so it cannot be claimed yet.
    pub first_unsynced_move: Option<u64>,
}

/// A claim has all that is needed to remove its message, so that the row is not read again.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub location: Location,
    pub body_key: Option<u64>,
}

impl Claims {
    /// Claims a message whose row has not been read yet. [`Self::complete`] follows that read.
    pub fn insert(&mut self, target_id: u64, entry: Entry) {
        debug_assert!(self.covers(entry.time), "the lease does not cover a claim");
        debug_assert!(
            !self.is_claimed(entry.sequence),
            "a message is claimed twice"
        );
        let (location, body_key) = (Location::without_hashes(target_id, entry), None);
        self.claimed
            .insert(entry.sequence, Claim { location, body_key });
    }

    pub fn complete(&mut self, claim: Claim) {
        if let Some(known) = self.claimed.get_mut(&claim.location.entry.sequence) {
            *known = claim;
        }
    }

    pub fn get(&self, sequence: u64) -> Option<Claim> {
        self.claimed.get(&sequence).copied()
    }

    /// Returns the first claimed position of each target that has one, by target id.
    pub fn first_positions(&self) -> HashMap<u64, Position> {
        let mut firsts = HashMap::default();
        for Claim { location, .. } in self.claimed.values() {
            let position = location.entry.position();
            let first = firsts.entry(location.target_id).or_insert(position);
            *first = position.min(*first);
        }
        firsts
    }

    pub fn is_claimed(&self, sequence: u64) -> bool {
        self.claimed.contains_key(&sequence)
    }

    pub fn is_in_doubt(&self, sequence: u64) -> bool {
        self.is_claimed(sequence) || self.has_lasting_doubt(sequence)
    }

    /// Returns true if the message stays in doubt when its claim ends.
    pub fn has_lasting_doubt(&self, sequence: u64) -> bool {
        self.in_doubt.contains_key(&sequence)
    }

    /// Puts a claimed message in doubt, which it stays in when its claim ends.
    pub fn put_in_doubt(&mut self, sequence: u64) {
        if let Some(claim) = self.claimed.get(&sequence) {
            self.in_doubt.insert(sequence, claim.location.entry.time);
        }
    }

    pub fn unclaim(&mut self, sequence: u64, in_doubt: bool) {
        if in_doubt {
            self.put_in_doubt(sequence);
        }
        self.claimed.remove(&sequence);
    }

    pub fn remove(&mut self, sequence: u64) {
        self.claimed.remove(&sequence);
        self.in_doubt.remove(&sequence);
        self.lease_list.remove(&sequence);
    }

    /// Puts in doubt the messages that the previous run has left in the lease's list.
    pub fn resume(&mut self) {
        self.in_doubt.clone_from(&self.lease_list);
    }

    /// Returns the sequence and due time of each claimed or doubtful message that this lease would
    /// not cover, in order.
    pub fn beyond_lease(&self, lease_ms: Option<u64>) -> Vec<(u64, u64)> {
        let claimed = self.claimed.values().map(|claim| claim.location.entry);
        let in_doubt = self.in_doubt.iter().map(|(it, due_ms)| (*it, *due_ms));
        let all = claimed.map(|it| (it.sequence, it.time)).chain(in_doubt);
        let beyond = all.filter(|(_, due_ms)| Some(*due_ms) > lease_ms);
        beyond.sorted_unstable().dedup().collect()
    }

    /// Returns true if a crash would leave every claimed or doubtful message in doubt.
    pub fn are_all_durable(&self) -> bool {
        let beyond = self.beyond_lease(self.lease_ms);
        beyond
            .iter()
            .all(|(it, _)| self.lease_list.contains_key(it))
    }

    pub fn covers(&self, due_ms: u64) -> bool {
        Some(due_ms) <= self.lease_ms
    }

    pub fn needs_renewal(&self, now_ms: u64) -> bool {
        !self.covers(now_ms + LEASE_MS / 2)
    }
}
