//! This module defines [`Backend`], the interface between the sidecar and its two stores.
//!
//! A store keeps three things: messages by target and due time, [settings](Setting), and the [ack
//! counters](IntakeReader) of the intake.
//!
//! A store never talks to the broker, and parses no frames, properties or bodies. Of an envelope it
//! reads the scope of the id, which is mostly the routing key, and the state of a schedule. It does know some AMQP terms: a
//! target is a vhost and an exchange, the settings describe exchanges and vhosts, and an ack
//! counter is a delivery tag that the store compares with the number of a receipt.

mod command;
pub mod local;
pub mod postgres;
mod query;
mod rules;
mod runs;
mod setting;
mod settings_cache;
mod wake_queue;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use tokio::sync::watch;

use crate::message::{Receipt, Target};
pub use command::{Command, Loaded, MessageKey, Outcome, Position, Record, Stored};
pub use query::{
    ClaimRequest, ClaimedBatch, DiskUsage, ListPage, ListQuery, TargetFilter, TargetStats,
};
use setting::SettingKind;
pub use setting::{
    AutoDelete, DefaultDelay, EncodedSetting, Front, IntakeReader, Mark, MissingVhost, Pause,
    ServedVhost, Setting, StoredPolicy,
};
pub use settings_cache::Config;
pub use wake_queue::WakeQueue;

pub type Store = Arc<dyn Backend>;

/// This future gives the result of a call. Dropping it does not withdraw a submitted command.
pub type StoreFuture<T> = BoxFuture<'static, Result<T, StoreError>>;

pub trait Backend: Send + Sync {
    /// Applies the commands in order and atomically, and returns one outcome for each once they are
    /// durable. Batches take effect in the order of the calls, whenever their futures are polled.
    /// After an error, the batch may or may not have been applied.
    ///
    /// The queue of batches has no bound of its own. Callers must limit what they have in flight,
    /// and must submit no new messages while the store is [`Health::Full`].
    fn submit(&self, commands: Vec<Command>) -> StoreFuture<Vec<Outcome>>;

    /// Claims the first due messages of a target that are not claimed yet, in order. Each stays
    /// claimed until [`Command::Done`], [`Command::Defer`] or [`Command::Unclaim`]. Only one caller
    /// at a time may claim from a target. The batch is empty while another instance releases to the
    /// target.
    fn claim(&self, claim: ClaimRequest) -> StoreFuture<ClaimedBatch>;

    fn find(&self, key: MessageKey) -> StoreFuture<Option<Stored>>;

    /// Finds a message and reads its body. Only this method, a claim and an export return bodies.
    fn load(&self, receipt: Receipt) -> StoreFuture<Option<Loaded>>;

    /// Returns the target's messages that hold this id, in any order. Each scope of the id has at
    /// most one.
    fn find_by_id(&self, target: Target, id: bytes::Bytes) -> StoreFuture<Vec<Stored>>;

    /// Returns one page of pending messages, ordered by [`Position`].
    fn list(&self, query: ListQuery) -> StoreFuture<ListPage>;

    /// Counts messages by due time. `edges_ms` must ascend, and each count covers the span from the
    /// previous edge, or from zero, up to but not including its own edge.
    fn timeline(&self, targets: TargetFilter, edges_ms: Vec<u64>) -> StoreFuture<Vec<u64>>;

    /// Returns the totals of every target that has messages. The cost does not grow with the number
    /// of messages.
    fn target_stats(&self) -> StoreFuture<Vec<TargetStats>>;

    /// Returns the bytes of every target that has messages. It reads less than [`Self::target_stats`].
    fn target_bytes(&self) -> StoreFuture<Vec<(Target, u64)>>;

    /// Returns every target that has messages at one instant. [`Backend::target_stats`] may miss a
    /// target whose only message is replaced during the read.
    fn targets(&self) -> StoreFuture<Vec<Target>> {
        let stats = self.target_stats();
        Box::pin(async { Ok(stats.await?.into_iter().map(|it| it.target).collect()) })
    }

    fn disk_usage(&self) -> StoreFuture<DiskUsage>;

    /// Streams every message that was pending at one instant, in order of acceptance.
    fn export(&self) -> BoxStream<'static, Result<Vec<Loaded>, StoreError>>;

    /// Returns the id that tells this store from any other. Instances that share a store get the
    /// same id.
    fn id(&self) -> u64;

    /// Returns true if other instances may use this store at the same time.
    fn is_shared(&self) -> bool;

    /// Tells the store whether this instance can release. A shared store assigns it no targets
    /// until it can.
    fn set_can_release(&self, _can_release: bool) {}

    /// Lets this instance go on claiming from a target that a shared store would assign to another
    /// instance. The other instance could claim nothing anyway until the claims here have ended.
    fn set_pinned(&self, _target: &Target, _is_pinned: bool) {}

    /// Waits until every other instance has finished, or given up, what it has submitted so far.
    fn wait_for_other_instances(&self) -> StoreFuture<()> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Returns the queue that tells release when to claim from which target.
    fn wake_queue(&self) -> &WakeQueue;

    /// Returns this instance's copy of the settings. By the time that a [`Command::Set`] has its
    /// outcome, the change is in the copy of every instance that [is current](Config::is_current).
    fn config(&self) -> &Config;

    /// Returns the vhost's readers that have an ack counter, in any order.
    fn intake_readers(&self, vhost: Arc<str>) -> StoreFuture<Vec<IntakeReader>>;

    fn health(&self) -> watch::Receiver<Health>;

    /// Finishes the submitted commands, and lets the next start know that nothing was in flight.
    fn close(&self) -> StoreFuture<()>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Ready,
    /// The store has no space for new messages. Everything else goes on.
    Full,
    /// Every call fails for now, and the store is trying to recover.
    Unavailable(String),
    /// Every call will fail until the process starts again.
    Failed(String),
}

impl Health {
    /// Returns true if the store serves calls.
    pub fn is_up(&self) -> bool {
        matches!(self, Self::Ready | Self::Full)
    }
}

/// A call to the store has failed. [`Health`] says whether later calls can succeed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);
