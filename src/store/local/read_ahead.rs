//! What claims have read of the wheels and may need next. Opening a wheel reads a whole slot on
//! each level, which is too dear to do every millisecond.

use foldhash::HashMap;

use super::tables::EntryRange;

/// The most entries for one owner, and for all. Beyond that, each may keep one.
const TARGET_MAX: usize = 4096;
const TOTAL_MAX: usize = 32 * TARGET_MAX;

#[derive(Default)]
pub struct ReadAhead {
    by_target: HashMap<u64, EntryRange>,
    entries: usize,
}

impl ReadAhead {
    /// How many entries the next stretch may have.
    pub fn capacity(&self) -> usize {
        TOTAL_MAX.saturating_sub(self.entries).clamp(1, TARGET_MAX)
    }

    pub fn take(&mut self, owner: u64) -> Option<EntryRange> {
        let stretch = self.by_target.remove(&owner)?;
        self.entries -= stretch.entries.len();
        Some(stretch)
    }

    pub fn keep(&mut self, owner: u64, stretch: EntryRange) {
        self.take(owner);
        if stretch.entries.len() <= self.capacity() {
            self.entries += stretch.entries.len();
            self.by_target.insert(owner, stretch);
        }
    }
}
