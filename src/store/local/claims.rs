//! Which messages release has taken.
//!
//! Claims live in memory only. What survives a crash is the lease: a durable time, with a list of
//! the claimed messages that are due after it. It costs one write a second, where a mark would cost
//! one a message. The list is empty unless release has stalled or the clock has gone back.

use foldhash::HashMap;
use itertools::Itertools;

use super::entry::Entry;
use super::format::Location;
use crate::store::Position;

/// How far ahead of the clock a lease reaches. It is renewed halfway.
pub const LEASE_MS: u64 = 2000;

#[derive(Debug, Default)]
pub struct Claims {
    /// By sequence. A place has its names once the row has been read.
    claimed: HashMap<u64, Claim>,
    /// The due times of messages that were superseded while claimed, or put back with no word from
    /// the broker, by sequence.
    in_doubt: HashMap<u64, u64>,
    /// The lease's list as the journal has it: due times by sequence.
    pub listed: HashMap<u64, u64>,
    /// The lease that is on the disk and not about to be shortened.
    pub lease_ms: Option<u64>,
    /// The first sequence that the commit under way has rescheduled a message to. A crash would
    /// take that message back to a time which the lease may not cover, so it cannot be claimed yet.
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
        self.is_claimed(sequence) || self.in_doubt.contains_key(&sequence)
    }

    /// Leaves a claimed message in doubt, however it is put back.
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
        self.listed.remove(&sequence);
    }

    /// Puts in doubt what the last run has listed.
    pub fn resume(&mut self) {
        self.in_doubt.clone_from(&self.listed);
    }

    /// The sequence and due time of each message in doubt that this lease does not cover, in order.
    pub fn beyond_lease(&self, lease_ms: Option<u64>) -> Vec<(u64, u64)> {
        let claimed = self.claimed.values().map(|claim| claim.location.entry);
        let in_doubt = self.in_doubt.iter().map(|(it, due_ms)| (*it, *due_ms));
        let all = claimed.map(|it| (it.sequence, it.time)).chain(in_doubt);
        let beyond = all.filter(|(_, due_ms)| Some(*due_ms) > lease_ms);
        beyond.sorted_unstable().dedup().collect()
    }

    pub fn covers(&self, due_ms: u64) -> bool {
        Some(due_ms) <= self.lease_ms
    }

    pub fn needs_renewal(&self, now_ms: u64) -> bool {
        !self.covers(now_ms + LEASE_MS / 2)
    }
}
