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
    claimed: HashMap<u64, Location>,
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

impl Claims {
    pub fn insert(&mut self, target_id: u64, entry: Entry) {
        self.claimed
            .insert(entry.sequence, Location::without_hashes(target_id, entry));
    }

    /// Saves [`super::Engine`] from reading the row again to remove it.
    pub fn set_location(&mut self, location: Location) {
        if let Some(known) = self.claimed.get_mut(&location.entry.sequence) {
            *known = location;
        }
    }

    pub fn location(&self, sequence: u64) -> Option<Location> {
        self.claimed.get(&sequence).copied()
    }

    /// The first claimed position of each owner that has one.
    pub fn first_positions(&self) -> HashMap<u64, Position> {
        let mut firsts = HashMap::default();
        for Location {
            target_id, entry, ..
        } in self.claimed.values()
        {
            let first = firsts.entry(*target_id).or_insert(entry.position());
            *first = entry.position().min(*first);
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
        if let Some(location) = self.claimed.get(&sequence) {
            self.in_doubt.insert(sequence, location.entry.time);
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
        let held = self
            .claimed
            .iter()
            .map(|(sequence, location)| (sequence, &location.entry.time));
        let all = held
            .chain(&self.in_doubt)
            .map(|(it, due_ms)| (*it, *due_ms));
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
