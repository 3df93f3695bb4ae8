//! What claims have read of the wheels and may need next. Opening a wheel reads a whole slot on
//! each level, which is too dear to do every millisecond.

use foldhash::HashMap;

use super::tables::Stretch;

/// The most entries for one owner, and for all. Beyond that, each may keep one.
const OWNER_MAX: usize = 4096;
const TOTAL_MAX: usize = 32 * OWNER_MAX;

#[derive(Default)]
pub struct Ahead {
    by_owner: HashMap<u64, Stretch>,
    entries: usize,
}

impl Ahead {
    /// How many entries the next stretch may have.
    pub fn room(&self) -> usize {
        TOTAL_MAX.saturating_sub(self.entries).clamp(1, OWNER_MAX)
    }

    pub fn take(&mut self, owner: u64) -> Option<Stretch> {
        let stretch = self.by_owner.remove(&owner)?;
        self.entries -= stretch.entries.len();
        Some(stretch)
    }

    pub fn keep(&mut self, owner: u64, stretch: Stretch) {
        self.take(owner);
        if stretch.entries.len() <= self.room() {
            self.entries += stretch.entries.len();
            self.by_owner.insert(owner, stretch);
        }
    }
}
