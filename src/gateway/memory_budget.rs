//! The memory that all connections together spend on whole messages on their way to the store.
//!
//! Open transactions have a pool of their own, because their clients decide when they end. What is in
//! the other pool waits only for the disk.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Sleep, sleep};

/// A round size of bodies, and room for their headers. A larger message has all of it to itself.
const POOL_BYTES: usize = 17 << 20;
/// What a connection may hold without asking, so that small messages never wait for large ones.
const ALLOWANCE_BYTES: usize = 64 << 10;
/// The least that is asked for at a time.
const STEP_BYTES: usize = 256 << 10;
/// A client that takes longer to finish a transaction stops holding up the others.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(5);

/// What a message needs memory for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryUse {
    Store,
    Transaction,
}

/// A pool for each [`MemoryUse`].
pub struct MemoryPools([Arc<Semaphore>; 2]);

/// One connection's share of a pool.
pub struct MemoryBudget {
    memory_use: MemoryUse,
    pool: Arc<Semaphore>,
    bytes: usize,
    permit: Option<OwnedSemaphorePermit>,
    /// How much is being asked for, and the answer.
    request: Option<(usize, BoxFuture<'static, Option<OwnedSemaphorePermit>>)>,
    expiry: Option<Pin<Box<Sleep>>>,
}

/// What a session has in memory for one purpose, and the size of the message that it has no room for.
#[derive(Clone, Copy, Debug)]
pub struct MemoryNeed {
    pub uncommitted_bytes: usize,
    pub unstored_bytes: usize,
    pub wanted_bytes: Option<usize>,
}

impl Default for MemoryPools {
    fn default() -> Self {
        Self([(); 2].map(|()| Semaphore::new(POOL_BYTES).into()))
    }
}

impl MemoryBudget {
    pub fn new(pools: &MemoryPools, purpose: MemoryUse) -> Self {
        Self {
            memory_use: purpose,
            pool: pools.0[purpose as usize].clone(),
            bytes: ALLOWANCE_BYTES,
            permit: None,
            request: None,
            expiry: None,
        }
    }

    pub fn memory_use(&self) -> MemoryUse {
        self.memory_use
    }

    /// How much the session may hold.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Gives back what is not used, and asks for what is wanted. Says whether that was granted.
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
        self.request.take_if(|(asked, _)| *asked < wanted);
        let (_, asking) = self.request.get_or_insert_with(|| {
            let permits = wanted.min(POOL_BYTES) as u32;
            let answer = self.pool.clone().acquire_many_owned(permits);
            (wanted, answer.map(Result::ok).boxed())
        });
        let Poll::Ready(granted) = asking.poll_unpin(cx) else {
            return false;
        };
        self.request = None;
        self.bytes += wanted;
        match (&mut self.permit, granted) {
            (Some(share), Some(granted)) => share.merge(granted),
            (share, granted) => *share = granted,
        }
        true
    }

    fn keep_permits(&mut self, bytes: usize) {
        let share = self.permit.take().filter(|_| bytes > 0);
        self.permit = share.and_then(|mut share| share.split(bytes.min(share.num_permits())));
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    async fn adjust(
        room: &mut MemoryBudget,
        uncommitted: usize,
        unstored: usize,
        wanted: Option<usize>,
    ) -> bool {
        let need = MemoryNeed {
            uncommitted_bytes: uncommitted,
            unstored_bytes: unstored,
            wanted_bytes: wanted,
        };
        poll_fn(|cx| Poll::Ready(room.adjust(cx, need))).await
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
