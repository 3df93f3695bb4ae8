//! Limits the memory that all connections together spend on whole messages on their way to the
//! store.
//!
//! Open transactions have a pool of their own, because their clients decide when they end. A
//! message in the other pool waits only for the store.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep};

/// Each pool holds 16 MiB of bodies and 1 MiB for their headers. A message that is larger gets the
/// whole pool to itself.
const POOL_BYTES: usize = 17 << 20;
/// A connection may hold this much without drawing on a pool, so that small messages never wait for
/// large ones.
const ALLOWANCE_BYTES: usize = 64 << 10;
/// A connection draws at least this much from a pool at a time.
const STEP_BYTES: usize = 256 << 10;
/// A transaction that stays open for longer than this gives its permits back, so that it stops
/// blocking other clients.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(5);

/// A message needs memory either until the store has it, or until its transaction ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryUse {
    Store,
    Transaction,
}

/// All connections share these pools, one for each [`MemoryUse`].
pub struct MemoryPools([Arc<Semaphore>; 2]);

/// A budget is the part of one pool that one connection may use.
pub struct MemoryBudget {
    memory_use: MemoryUse,
    pool: Arc<Semaphore>,
    bytes: usize,
    permit: Option<OwnedSemaphorePermit>,
    /// While the connection waits for the pool, this holds the number of bytes requested and the
    /// pending grant.
    request: Option<(usize, BoxFuture<'static, Option<OwnedSemaphorePermit>>)>,
    expiry: Option<Pin<Box<Sleep>>>,
}

/// A session reports with this type what it holds in memory for one [`MemoryUse`], and what more it
/// needs.
#[derive(Clone, Copy, Debug)]
pub struct MemoryNeed {
    /// These bytes are whole messages in open transactions.
    pub uncommitted_bytes: usize,
    /// These bytes wait only for the store or for the temporary file.
    pub unstored_bytes: usize,
    /// This is the size of the message that does not fit in the budget, if there is one.
    pub wanted_bytes: Option<usize>,
}

impl Default for MemoryPools {
    fn default() -> Self {
        Self([(); 2].map(|()| Semaphore::new(POOL_BYTES).into()))
    }
}

impl MemoryBudget {
    pub fn new(pools: &MemoryPools, memory_use: MemoryUse) -> Self {
        Self {
            memory_use,
            pool: pools.0[memory_use as usize].clone(),
            bytes: ALLOWANCE_BYTES,
            permit: None,
            request: None,
            expiry: None,
        }
    }

    pub fn memory_use(&self) -> MemoryUse {
        self.memory_use
    }

    /// Returns the number of bytes that the session may hold.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns unused memory to the pool, and requests the memory that the session wants. Returns
    /// true if a request was granted.
    pub fn adjust(&mut self, cx: &mut Context<'_>, need: MemoryNeed) -> bool {
        self.bytes = ALLOWANCE_BYTES.max(need.uncommitted_bytes + need.unstored_bytes);
        self.keep_permits(self.bytes - ALLOWANCE_BYTES);
        if self.permit.is_none() || need.unstored_bytes > 0 {
            self.expiry = None;
        } else {
            let expiry = self
                .expiry
                .get_or_insert_with(|| Box::pin(sleep(TRANSACTION_TIMEOUT)));
            if expiry.poll_unpin(cx).is_ready() {
                self.keep_permits(0);
            }
        }

        let Some(wanted) = need.wanted_bytes.map(|bytes| bytes.max(STEP_BYTES)) else {
            self.request = None;
            return false;
        };
        self.request.take_if(|(requested, _)| *requested < wanted);
        let (_, request) = self.request.get_or_insert_with(|| {
            let permits = wanted.min(POOL_BYTES) as u32;
            let grant = self.pool.clone().acquire_many_owned(permits);
            (wanted, grant.map(Result::ok).boxed())
        });
        let Poll::Ready(granted) = request.poll_unpin(cx) else {
            return false;
        };
        self.request = None;
        self.bytes += wanted;
        match (&mut self.permit, granted) {
            (Some(permit), Some(granted)) => permit.merge(granted),
            (permit, granted) => *permit = granted,
        }
        true
    }

    fn keep_permits(&mut self, bytes: usize) {
        let permit = self.permit.take().filter(|_| bytes > 0);
        self.permit = permit.and_then(|mut permit| permit.split(bytes.min(permit.num_permits())));
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    async fn adjust(
        budget: &mut MemoryBudget,
        uncommitted: usize,
        unstored: usize,
        wanted: Option<usize>,
    ) -> bool {
        let need = MemoryNeed {
            uncommitted_bytes: uncommitted,
            unstored_bytes: unstored,
            wanted_bytes: wanted,
        };
        poll_fn(|cx| Poll::Ready(budget.adjust(cx, need))).await
    }

    #[tokio::test]
    async fn a_large_message_waits_for_another_to_be_stored_but_not_for_a_stalled_client() {
        let pools = MemoryPools::default();
        let [one, other] = &mut [(); 2].map(|()| MemoryBudget::new(&pools, MemoryUse::Transaction));
        let large = 2 * POOL_BYTES;
        assert!(adjust(one, 0, 0, Some(large)).await && one.bytes() >= large);
        adjust(one, 0, large, None).await;
        assert!(!adjust(other, 0, 0, Some(large)).await);
        adjust(one, 0, 0, None).await;
        assert!(adjust(other, 0, 0, Some(large)).await);

        adjust(other, large, 0, None).await;
        assert!(!adjust(one, 0, 0, Some(large)).await);
        sleep(TRANSACTION_TIMEOUT + Duration::from_millis(10)).await;
        adjust(other, large, 0, None).await;
        assert!(adjust(one, 0, 0, Some(large)).await);
    }
}
