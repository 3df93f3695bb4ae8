//! Caches the wheel entries that a claim has read and the next claim may need. Starting a scan
//! reads a whole slot on each level, which is too slow to do every millisecond.

use foldhash::HashMap;

use super::tables::EntryRange;

/// The cache holds at most this many entries for one target, and `TOTAL_MAX` for all targets. When
/// the cache is full, each target may still keep one entry.
const TARGET_MAX: usize = 4096;
const TOTAL_MAX: usize = 32 * TARGET_MAX;

#[derive(Default)]
pub struct ReadAhead {
    by_target: HashMap<u64, EntryRange>,
    entries: usize,
}

impl ReadAhead {
    /// Returns the number of entries that the next cached range may have.
    pub fn capacity(&self) -> usize {
        TOTAL_MAX.saturating_sub(self.entries).clamp(1, TARGET_MAX)
    }

    pub fn take(&mut self, target_id: u64) -> Option<EntryRange> {
        let range = self.by_target.remove(&target_id)?;
        self.entries -= range.entries.len();
        Some(range)
    }

    /// Replaces the target's cached range, or only removes the old range if the new one does not
    /// fit.
    pub fn keep(&mut self, target_id: u64, range: EntryRange) {
        self.take(target_id);
        if range.entries.len() <= self.capacity() {
            self.entries += range.entries.len();
            self.by_target.insert(target_id, range);
        }
    }
}
