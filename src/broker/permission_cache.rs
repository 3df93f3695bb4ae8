//! Remembers for a short time which publishes the broker has allowed, to save repeated dry runs.
//!
//! The cache holds no refusals, so a permission that an operator grants takes effect at once. A
//! permission that an operator revokes takes effect within the TTL.
//!
//! All entries expire together, one TTL after the cache was last emptied. The cache is also emptied
//! as a whole when it is over its capacity. The caller passes in the time, so that a state machine
//! without a clock can use the cache.

use std::hash::Hash;
use std::time::{Duration, Instant};

use foldhash::HashMap;

/// A key `K` names something that the broker has allowed, and `V` is any detail of that permission.
#[derive(Debug)]
pub struct PermissionCache<K, V, const CAPACITY: usize> {
    entries: HashMap<K, V>,
    /// The TTL counts from this time. Entries that were inserted without it count as expired.
    started_at: Option<Instant>,
    /// The caller chooses the unit of `size` and `CAPACITY`, such as entries or bytes.
    size: usize,
}

impl<K, V, const CAPACITY: usize> Default for PermissionCache<K, V, CAPACITY> {
    fn default() -> Self {
        Self {
            entries: HashMap::default(),
            started_at: None,
            size: 0,
        }
    }
}

impl<K: Eq + Hash, V, const CAPACITY: usize> PermissionCache<K, V, CAPACITY> {
    /// Empties the cache if its entries are older than `ttl`.
    pub fn expire(&mut self, now: Instant, ttl: Duration) {
        if self.started_at.is_none_or(|at| now - at > ttl) {
            self.clear();
        }
    }

    /// Prepares the cache for a batch of lookups and inserts. Returns true if a new TTL period has
    /// begun, because the cache was unused, expired or over its capacity.
    ///
    /// Only this method enforces the capacity. An insert never evicts an entry of its own batch,
    /// which would make a publish that waits for that entry ask the broker again without end.
    pub fn refresh(&mut self, now: Instant, ttl: Duration) -> bool {
        self.expire(now, ttl);
        if self.size > CAPACITY {
            self.clear();
        }
        let is_new = self.started_at.is_none();
        self.started_at.get_or_insert(now);
        is_new
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key)
    }

    pub fn contains(&self, key: &K) -> bool {
        self.entries.contains_key(key)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds or replaces an entry. A new key counts as `size` towards the capacity.
    pub fn insert(&mut self, key: K, value: V, size: usize) {
        if self.entries.insert(key, value).is_none() {
            self.size += size;
        }
    }

    /// Drops every entry and frees the memory.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.entries.shrink_to_fit();
        (self.started_at, self.size) = (None, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TTL: Duration = Duration::from_secs(5);

    #[test]
    fn later_inserts_do_not_keep_an_entry_past_its_ttl() {
        let (mut cache, start) = (PermissionCache::<_, _, 10>::default(), Instant::now());
        assert!(cache.refresh(start, TTL));
        cache.insert("first", (), 1);
        assert!(!cache.refresh(start + TTL, TTL));
        cache.insert("second", (), 1);
        assert!(cache.contains(&"first"));
        cache.expire(start + TTL + Duration::from_millis(1), TTL);
        assert!(cache.is_empty());
    }

    #[test]
    fn a_batch_over_the_capacity_stays_whole_until_the_next_batch() {
        let (mut cache, now) = (PermissionCache::<_, _, 10>::default(), Instant::now());
        cache.refresh(now, TTL);
        (0..3).for_each(|key| cache.insert(key, (), 6));
        cache.expire(now, TTL);
        assert!((0..3).all(|key| cache.contains(&key)));
        assert!(cache.refresh(now, TTL) && cache.is_empty());
    }
}
