//! Retry slots spread a target's retries over time, so that they never form a backlog ahead of
//! first attempts.
//!
//! Time is cut into slots that each take a fixed number of retries. A retry whose slot is full goes
//! into the next slot that is not full.

use std::collections::BTreeMap;

/// One target gets at most this many retries a second, or half of its release rate if that is less.
const RATE_MAX: f64 = 2000.0;
const SLOT_MIN_MS: f64 = 50.0;

pub struct RetrySlots {
    pub release_rate: Option<f64>,
    slot_ms: u64,
    capacity: u32,
    /// Each slot maps to its number of retries, and to the next slot that may not be full.
    slots: BTreeMap<u64, (u32, u64)>,
}

impl RetrySlots {
    pub fn new(release_rate: Option<f64>) -> Self {
        let rate = release_rate.map_or(RATE_MAX, |rate| (rate / 2.0).min(RATE_MAX));
        let capacity = (rate * SLOT_MIN_MS / 1000.0).ceil();
        Self {
            release_rate,
            slot_ms: (capacity * 1000.0 / rate).ceil() as u64,
            capacity: capacity as u32,
            slots: BTreeMap::new(),
        }
    }

    /// Returns true if a future slot is full.
    pub fn is_crowded(&self, now_ms: u64) -> bool {
        let mut ahead = self.slots.range(now_ms / self.slot_ms + 1..);
        ahead.any(|(_, &(count, _))| count >= self.capacity)
    }

    /// Reserves a place in the first free slot at or after `wanted_ms`, and returns the due time of
    /// the retry.
    pub fn reserve(&mut self, wanted_ms: u64, now_ms: u64) -> u64 {
        while let Some(past) = self
            .slots
            .first_entry()
            .filter(|it| *it.key() < now_ms / self.slot_ms)
        {
            past.remove();
        }
        let (mut slot, mut passed) = (wanted_ms / self.slot_ms, Vec::new());
        while let Some(&(_, next)) = self.slots.get(&slot).filter(|it| it.0 >= self.capacity) {
            passed.push(std::mem::replace(&mut slot, next));
        }
        for full in passed {
            self.slots.insert(full, (self.capacity, slot));
        }
        self.slots.entry(slot).or_insert((0, slot + 1)).0 += 1;
        wanted_ms.max(slot * self.slot_ms)
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn a_few_retries_keep_their_times_and_many_are_spread_whatever_their_pauses() {
        let mut slots = RetrySlots::new(None);
        assert_eq!(
            [1007, 512_003, 1007].map(|it| slots.reserve(it, 7)),
            [1007, 512_003, 1007]
        );

        let reserve = |number: u64| {
            let (now_ms, pause_ms) = (number / 20, 1000 << (number % 9));
            let due_ms = slots.reserve(now_ms + pause_ms, now_ms);
            assert!(due_ms >= now_ms + pause_ms);
            due_ms / 1000
        };
        let by_second = (0..400_000).map(reserve).counts();
        assert_eq!(by_second.values().max(), Some(&2000));
    }

    #[test]
    fn retries_take_half_of_a_release_rate() {
        let mut slots = RetrySlots::new(Some(1.0));
        assert_eq!([(); 3].map(|()| slots.reserve(1000, 0)), [1000, 2000, 4000]);
    }
}
