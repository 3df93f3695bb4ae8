//! The order in which an exchange's mark is set, removed and looked up.
//!
//! The exchange is on the broker and its mark is in the store, so no step changes both. A publish
//! that passes while a delayed exchange has no mark arrives early. Three rules prevent that:
//!
//! - A delete leaves the mark alone if a declare overlapped it, since the exchange may be back.
//! - A publish that asks for a delay passes an unmarked exchange only after a look-up has shown
//!   that it exists, that no declare of it is under way, and that the broker has no mark either.
//! - Instances on one store cannot see each other's declares. There a delete puts the mark back if
//!   the exchange is back, and a look-up waits for [`SHARED_STORE_GRACE`] after a mark has gone.
//!
//! Nothing here does I/O itself, so the simulation can run the steps in any order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockWriteGuard, RwLock};

use crate::store::Config;

/// How long a declare at another instance may take to put a mark back.
const SHARED_STORE_GRACE: Duration = Duration::from_secs(2);
/// A client can stall its own declare or delete, and holds up other clients only this long by that.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// One exchange, as the store and the broker have it.
pub trait ExchangeAccess {
    type Error;

    /// The store's mark, whose value is the routing type.
    fn mark(&self) -> Option<Bytes>;

    /// When this instance last saw the store's mark go.
    fn unmarked_at(&self) -> Option<Instant>;

    fn is_store_shared(&self) -> bool;

    fn set_mark(&self, mark: Option<Bytes>) -> impl Future<Output = Result<(), Self::Error>>;

    fn exists(&self) -> impl Future<Output = Result<bool, Self::Error>>;

    fn has_broker_mark(&self) -> impl Future<Output = Result<bool, Self::Error>>;

    fn set_broker_mark(&self, is_marked: bool) -> impl Future<Output = ()>;

    /// Waits a moment before something is looked at again.
    fn pause(&self) -> impl Future<Output = ()>;
}

/// What one instance knows of the work on one exchange.
#[derive(Default)]
pub struct MarkProtocol {
    /// Declares share it. Removing the mark needs it alone, and never waits for it.
    declare_lock: Arc<RwLock<()>>,
    /// Putting the broker's mark holds it, and a delete takes it in order to begin.
    broker_mark_lock: tokio::sync::Mutex<()>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    declares: OperationCount,
    deletes: OperationCount,
    /// When the look-up began that last found an ordinary exchange.
    ordinary_at: Option<Instant>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct OperationCount {
    begun: u64,
    ended: u64,
}

/// Counts a declare or a delete as ended when it is dropped, as it is when its client hangs up.
struct OperationGuard<'a>(&'a MarkProtocol, fn(&mut Progress) -> &mut OperationCount);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExchangeKind {
    Delayed,
    Ordinary,
    Missing,
}

impl MarkProtocol {
    /// Runs `declare`, which gives the routing type, and marks the exchange.
    pub async fn declare<E: ExchangeAccess>(
        &self,
        exchange: &E,
        declare: impl Future<Output = Result<Bytes, E::Error>>,
    ) -> Result<(), E::Error> {
        let _shared = self.declare_lock.read().await;
        let _under_way = self.begin(|it| &mut it.declares);
        let kind = declare.await?;
        let was_marked = exchange.mark().is_some();
        exchange.set_mark(Some(kind)).await?;
        // The broker logs an error for a look at a missing mark, so a new exchange gets none.
        if !was_marked || !matches!(exchange.has_broker_mark().await, Ok(true)) {
            self.put_broker_mark(exchange).await;
        }
        Ok(())
    }

    /// Runs `delete` and removes the mark, unless the exchange may be back. If the mark has gone,
    /// declares wait until the guard is dropped.
    pub async fn delete<E: ExchangeAccess>(
        &self,
        exchange: &E,
        delete: impl Future<Output = Result<(), E::Error>>,
    ) -> Result<Option<OwnedRwLockWriteGuard<()>>, E::Error> {
        let turn = self.broker_mark_lock.lock().await;
        let _under_way = self.begin(|it| &mut it.deletes);
        drop(turn);
        let declares_ended = self.progress.lock().declares.ended;
        delete.await?;
        let is_shared = exchange.is_store_shared();
        if is_shared && exchange.exists().await? {
            return Ok(None);
        }
        let mark = exchange.mark();
        let Some(alone) = self.unmark(exchange, declares_ended).await? else {
            return Ok(None);
        };
        if !is_shared {
            return Ok(Some(alone));
        }
        // The answer comes by the client's connection, which must not hold up other clients.
        drop(alone);
        if exchange.exists().await? {
            exchange.set_mark(mark.or(Some(Bytes::new()))).await?;
            exchange.set_broker_mark(true).await;
            return Ok(None);
        }
        Ok(self.exclude_declares(declares_ended))
    }

    /// Runs `declare`, which shows that the exchange is an ordinary one now, and removes the mark
    /// that an earlier exchange of its name has left.
    pub async fn declare_ordinary<E: ExchangeAccess>(
        &self,
        exchange: &E,
        declare: impl Future<Output = Result<(), E::Error>>,
    ) -> Result<(), E::Error> {
        let declares_ended = self.progress.lock().declares.ended;
        declare.await?;
        self.unmark(exchange, declares_ended).await.map(drop)
    }

    /// Finds out what an exchange is. If only the broker has a mark, the store gets one, with an
    /// empty routing type.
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
                // A mark that came meanwhile has the routing type, and stays.
                let mark = exchange.mark().unwrap_or_default();
                exchange.set_mark(Some(mark)).await?;
            } else if is_unchanged() && self.progress.lock().deletes == deletes {
                self.progress.lock().ordinary_at = Some(began);
                return Ok(ExchangeKind::Ordinary);
            }
        }
        Ok(ExchangeKind::Delayed)
    }

    /// Whether a recent look-up has found an ordinary exchange, and no mark has gone since.
    pub fn is_known_ordinary(&self, unmarked_at: Option<Instant>) -> bool {
        let found_at = self.progress.lock().ordinary_at;
        found_at.is_some_and(|at| {
            at.elapsed() < Config::MARK_REMOVAL_RETENTION && unmarked_at < Some(at)
        })
    }

    /// RabbitMQ 4.2 can keep a binding that races with the delete of its exchange, and then fails
    /// the next delete with 541. So the broker's mark is put between the deletes.
    async fn put_broker_mark(&self, exchange: &impl ExchangeAccess) {
        let deadline = Instant::now() + CLIENT_TIMEOUT;
        let _turn = self.broker_mark_lock.lock().await;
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
        let alone = self.exclude_declares(declares_ended);
        if alone.is_some() {
            // In the other order, a look-up would bring the store's mark back from the broker's.
            exchange.set_broker_mark(false).await;
            exchange.set_mark(None).await?;
        }
        Ok(alone)
    }

    /// Keeps declares out, if none has been under way since this many had ended.
    fn exclude_declares(&self, declares_ended: u64) -> Option<OwnedRwLockWriteGuard<()>> {
        let alone = self.declare_lock.clone().try_write_owned().ok()?;
        (self.progress.lock().declares.ended == declares_ended).then_some(alone)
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

/// Whether a declare at another instance may be about to put back a mark that has gone.
fn is_in_grace(exchange: &impl ExchangeAccess) -> bool {
    exchange.is_store_shared() && is_recent(exchange.unmarked_at())
}

pub fn is_recent(unmarked_at: Option<Instant>) -> bool {
    unmarked_at.is_some_and(|at| at.elapsed() < SHARED_STORE_GRACE)
}
