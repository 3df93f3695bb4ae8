//! Limits the memory of connections that may be dropped, such as those that have not logged in, by
//! evicting some of them.
//!
//! No connection waits for this budget, because idle connections could then keep all others out.
//! When the budget is exceeded, connections are evicted until the rest fit.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub struct EvictingBudget {
    limit_bytes: usize,
    /// Shares are compared in whole steps of this size. Among equal shares, the oldest is evicted
    /// first.
    step_bytes: usize,
    shares: Mutex<Shares>,
}

#[derive(Default)]
struct Shares {
    total_bytes: usize,
    last_number: u64,
    /// The first share in this map is the next to be evicted.
    by_rank: BTreeMap<Rank, (usize, CancellationToken)>,
}

/// A rank orders shares for eviction: first by size in steps, and then by age.
type Rank = (Reverse<usize>, u64);

/// A share is one connection's part of a budget. Dropping the share returns its bytes.
pub struct BudgetShare {
    budget: Arc<EvictingBudget>,
    rank: Mutex<Rank>,
}

impl EvictingBudget {
    pub fn oldest_first(limit_bytes: usize) -> Arc<Self> {
        Self::largest_first(limit_bytes, usize::MAX)
    }

    pub fn largest_first(limit_bytes: usize, step_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            limit_bytes,
            step_bytes,
            shares: Mutex::default(),
        })
    }

    /// Takes a share of `bytes`. Evicting the share cancels `evicted`, and the connection then has
    /// to end.
    pub fn share(self: &Arc<Self>, bytes: usize, evicted: CancellationToken) -> BudgetShare {
        let mut shares = self.shares.lock();
        shares.last_number += 1;
        let number = shares.last_number;
        BudgetShare {
            budget: self.clone(),
            rank: self.insert(&mut shares, number, bytes, evicted).into(),
        }
    }

    /// Evicts the first share in rank. Returns false if the budget has no shares.
    pub fn evict_one(&self) -> bool {
        self.shares.lock().evict_one()
    }

    fn insert(
        &self,
        shares: &mut Shares,
        number: u64,
        bytes: usize,
        evicted: CancellationToken,
    ) -> Rank {
        let rank = (Reverse(bytes / self.step_bytes), number);
        shares.by_rank.insert(rank, (bytes, evicted));
        shares.total_bytes += bytes;
        // The last share is never evicted, even if it is larger than the whole budget.
        while shares.total_bytes > self.limit_bytes && shares.by_rank.len() > 1 {
            shares.evict_one();
        }
        rank
    }
}

impl Shares {
    fn remove(&mut self, rank: Rank) -> Option<(usize, CancellationToken)> {
        let (bytes, evicted) = self.by_rank.remove(&rank)?;
        self.total_bytes -= bytes;
        Some((bytes, evicted))
    }

    fn evict_one(&mut self) -> bool {
        let first = self.by_rank.keys().next().copied();
        let share = first.and_then(|rank| self.remove(rank));
        share.map(|(_, evicted)| evicted.cancel()).is_some()
    }
}

impl BudgetShare {
    pub fn grow(&self, more_bytes: usize) {
        let (mut rank, mut shares) = (self.rank.lock(), self.budget.shares.lock());
        if let Some((bytes, evicted)) = shares.remove(*rank) {
            *rank = self
                .budget
                .insert(&mut shares, rank.1, bytes + more_bytes, evicted);
        }
    }
}

impl Drop for BudgetShare {
    fn drop(&mut self) {
        self.budget.shares.lock().remove(*self.rank.get_mut());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_share_is_evicted_first_and_then_the_oldest() {
        let budget = EvictingBudget::largest_first(100, 40);
        let tokens = [(); 5].map(|()| CancellationToken::new());
        let evicted = || tokens.each_ref().map(|it| u8::from(it.is_cancelled()));
        let share = |index: usize, bytes| budget.share(bytes, tokens[index].clone());
        let (_oldest, dropped, large) = (share(0, 10), share(1, 30), share(2, 30));
        large.grow(30);
        assert_eq!(evicted(), [0; 5]);
        let _newer = share(3, 35);
        assert_eq!(evicted(), [0, 0, 1, 0, 0]);
        large.grow(1000);
        let _newest = share(4, 35);
        assert_eq!(evicted(), [1, 0, 1, 0, 0]);
        drop(dropped);
        assert_eq!([(); 3].map(|()| budget.evict_one()), [true, true, false]);
        assert_eq!(evicted(), [1, 0, 1, 1, 1]);
    }
}
