//! Orders the steps that set, remove and look up an exchange's mark.
//!
//! The exchange is on the broker and its mark is in the store, so no single step changes both. A
//! publish that is forwarded while a delayed exchange has no mark arrives early. Three rules
//! prevent that:
//!
//! - A delete leaves the mark alone if a declare overlapped it, since the exchange may exist again.
//! - A publish that asks for a delay is forwarded to an unmarked exchange only after a lookup has
//!   shown that the exchange exists, that no declare of it is in progress, and that the broker has
//!   no mark for it either.
//! - Instances that share a store cannot see each other's declares. On such a store, a delete
//!   restores the mark if the exchange exists again, and a lookup waits for [`SHARED_STORE_GRACE`]
//!   after a mark was removed.
//!
//! All I/O goes through [`ExchangeAccess`], so the simulation can interleave the steps in any
//! order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockWriteGuard, RwLock};

use crate::store::Config;

/// A declare at another instance may take this long to restore a mark.
const SHARED_STORE_GRACE: Duration = Duration::from_secs(2);
/// A client can stall its own declare or delete. Other clients wait at most this long for it.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// The protocol reads and changes one exchange's state, in the store and on the broker, through
/// this trait.
pub trait ExchangeAccess {
    type Error;

    /// Returns the store's mark, whose value is the exchange's routing type.
    fn mark(&self) -> Option<Bytes>;

    /// Returns the time at which this instance last saw the store's mark removed.
    fn unmarked_at(&self) -> Option<Instant>;

    fn is_store_shared(&self) -> bool;

    fn set_mark(&self, mark: Option<Bytes>) -> impl Future<Output = Result<(), Self::Error>>;

    fn exists(&self) -> impl Future<Output = Result<bool, Self::Error>>;

    fn has_broker_mark(&self) -> impl Future<Output = Result<bool, Self::Error>>;

    fn set_broker_mark(&self, is_marked: bool) -> impl Future<Output = ()>;

    /// Waits briefly before a condition is polled again.
    fn pause(&self) -> impl Future<Output = ()>;
}

/// An instance has one of these for each exchange, to coordinate its clients' declares, deletes and
/// lookups.
#[derive(Default)]
pub struct MarkProtocol {
    /// Declares hold this lock for reading. Removing the mark needs it for writing, and is skipped
    /// if the lock is taken.
    declare_lock: Arc<RwLock<()>>,
    /// This lock is held while the broker's mark is set, so that no delete begins meanwhile.
    broker_mark_lock: tokio::sync::Mutex<()>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    declares: OperationCount,
    deletes: OperationCount,
    /// The latest lookup that found an ordinary exchange began at this time.
    ordinary_at: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct OperationCount {
    begun: u64,
    ended: u64,
}

/// This guard counts a declare or a delete as ended when it is dropped, which also happens when the
/// client hangs up.
struct OperationGuard<'a>(&'a MarkProtocol, fn(&mut Progress) -> &mut OperationCount);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExchangeKind {
    Delayed,
    Ordinary,
    Missing,
}

impl MarkProtocol {
    /// Runs `declare`, which returns the routing type, and marks the exchange.
    pub async fn declare<E: ExchangeAccess>(
        &self,
        exchange: &E,
        declare: impl Future<Output = Result<Bytes, E::Error>>,
    ) -> Result<(), E::Error> {
        let _shared = self.declare_lock.read().await;
        let _in_progress = self.begin(|it| &mut it.declares);
        let kind = declare.await?;
        let was_marked = exchange.mark().is_some();
        exchange.set_mark(Some(kind)).await?;
        // The broker logs an error when it is asked for a missing mark, so it is not asked about a
        // new exchange.
        if !was_marked || !matches!(exchange.has_broker_mark().await, Ok(true)) {
            self.put_broker_mark(exchange).await;
        }
        Ok(())
    }

    /// Runs `delete` and removes the mark, unless the exchange may exist again. If the mark was
    /// removed, this returns a guard, and declares wait until the guard is dropped.
    pub async fn delete<E: ExchangeAccess>(
        &self,
        exchange: &E,
        delete: impl Future<Output = Result<(), E::Error>>,
    ) -> Result<Option<OwnedRwLockWriteGuard<()>>, E::Error> {
        let guard = self.broker_mark_lock.lock().await;
        let _in_progress = self.begin(|it| &mut it.deletes);
        drop(guard);
        let declares_ended = self.progress.lock().declares.ended;
        delete.await?;
        let is_shared = exchange.is_store_shared();
        if is_shared && exchange.exists().await? {
            return Ok(None);
        }
        let mark = exchange.mark();
        let Some(exclusive) = self.unmark(exchange, declares_ended).await? else {
            return Ok(None);
        };
        if !is_shared {
            return Ok(Some(exclusive));
        }
        // The lock is dropped first, because the next reply comes over the client's connection, and
        // a slow client must not block others.
        drop(exclusive);
        if exchange.exists().await? {
            exchange.set_mark(mark.or(Some(Bytes::new()))).await?;
            exchange.set_broker_mark(true).await;
            return Ok(None);
        }
        Ok(self.exclude_declares(declares_ended))
    }

    /// Runs `declare`, whose success shows that the exchange is an ordinary one or the shim's, and
    /// removes the mark that an earlier exchange of that name has left.
    pub async fn declare_ordinary<E: ExchangeAccess>(
        &self,
        exchange: &E,
        declare: impl Future<Output = Result<(), E::Error>>,
    ) -> Result<(), E::Error> {
        let declares_ended = self.progress.lock().declares.ended;
        declare.await?;
        self.unmark(exchange, declares_ended).await.map(drop)
    }

    /// Finds out whether an exchange is delayed, ordinary or missing. If only the broker has a
    /// mark, the store gets one too, with an empty routing type.
    pub async fn look_up<E: ExchangeAccess>(&self, exchange: &E) -> Result<ExchangeKind, E::Error> {
        let deadline = Instant::now() + CLIENT_TIMEOUT;
        while exchange.mark().is_none() {
            let began = Instant::now();
            if !exchange.exists().await? {
                return Ok(ExchangeKind::Missing);
            }
            let is_declaring = self.progress.lock().declares.is_in_progress();
            if (is_declaring && Instant::now() < deadline) || is_in_grace(exchange) {
                exchange.pause().await;
                continue;
            }
            let deletes = self.progress.lock().deletes;
            let is_unchanged = || exchange.mark().is_none() && exchange.unmarked_at() < Some(began);
            if is_unchanged() && exchange.has_broker_mark().await? {
                // A mark that was set meanwhile is kept, because it has the routing type.
                let mark = exchange.mark().unwrap_or_default();
                exchange.set_mark(Some(mark)).await?;
            } else if is_unchanged() && self.progress.lock().deletes == deletes {
                self.progress.lock().ordinary_at = Some(began);
                return Ok(ExchangeKind::Ordinary);
            }
        }
        Ok(ExchangeKind::Delayed)
    }

    /// Returns true if a recent lookup found an ordinary exchange, and no mark has been removed
    /// since.
    pub fn is_known_ordinary(&self, unmarked_at: Option<Instant>) -> bool {
        let found_at = self.progress.lock().ordinary_at;
        found_at.is_some_and(|at| {
            at.elapsed() < Config::MARK_REMOVAL_RETENTION && unmarked_at < Some(at)
        })
    }

    /// Sets the broker's mark at a time when no delete is in progress. The mark is a binding, and
    /// RabbitMQ 4.2 can keep a binding that races with the delete of its exchange, and then fails
    /// the next delete with 541.
    async fn put_broker_mark(&self, exchange: &impl ExchangeAccess) {
        let deadline = Instant::now() + CLIENT_TIMEOUT;
        let _guard = self.broker_mark_lock.lock().await;
        while self.progress.lock().deletes.is_in_progress() && Instant::now() < deadline {
            exchange.pause().await;
        }
        exchange.set_broker_mark(true).await;
    }

    async fn unmark<E: ExchangeAccess>(
        &self,
        exchange: &E,
        declares_ended: u64,
    ) -> Result<Option<OwnedRwLockWriteGuard<()>>, E::Error> {
        let exclusive = self.exclude_declares(declares_ended);
        if exclusive.is_some() {
            // The broker's mark is removed first, or a lookup could restore the store's mark from
            // it.
            exchange.set_broker_mark(false).await;
            exchange.set_mark(None).await?;
            // Until then, the task that repairs missing marks may have declared it again.
            if exchange.mark().is_none() {
                exchange.set_broker_mark(false).await;
            }
        }
        Ok(exclusive)
    }

    /// Locks declares out, provided that none is in progress and that exactly `declares_ended` have
    /// ended.
    fn exclude_declares(&self, declares_ended: u64) -> Option<OwnedRwLockWriteGuard<()>> {
        let exclusive = self.declare_lock.clone().try_write_owned().ok()?;
        (self.progress.lock().declares.ended == declares_ended).then_some(exclusive)
    }

    fn begin(&self, count: fn(&mut Progress) -> &mut OperationCount) -> OperationGuard<'_> {
        count(&mut self.progress.lock()).begun += 1;
        OperationGuard(self, count)
    }
}

impl OperationCount {
    fn is_in_progress(self) -> bool {
        self.begun > self.ended
    }
}

impl Drop for OperationGuard<'_> {
    fn drop(&mut self) {
        self.1(&mut self.0.progress.lock()).ended += 1;
    }
}

/// Returns true if a declare at another instance may be about to restore a mark that was removed.
fn is_in_grace(exchange: &impl ExchangeAccess) -> bool {
    exchange.is_store_shared() && is_recent(exchange.unmarked_at())
}

/// Returns true if a mark was removed less than [`SHARED_STORE_GRACE`] ago.
pub fn is_recent(unmarked_at: Option<Instant>) -> bool {
    unmarked_at.is_some_and(|at| at.elapsed() < SHARED_STORE_GRACE)
}
