//! The seam between the sidecar and its storage.
//!
//! A store keeps payloads by target and due time. Of a payload it reads only the routing key.

mod command;
mod config;
pub mod local;
pub mod postgres;
mod query;
mod rules;
mod setting;
mod wake_queue;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use tokio::sync::watch;

use crate::message::{Receipt, Target};
pub use command::{Command, Loaded, MessageKey, Outcome, Position, Record, Stored};
pub use config::Config;
pub use query::{
    ClaimRequest, ClaimedBatch, DiskUsage, ListPage, ListQuery, TargetFilter, TargetStats,
};
pub use setting::{
    AutoDelete, EncodedSetting, Front, IntakeReader, Mark, MissingVhost, Pause, ServedVhost,
    Setting, SettingKind,
};
pub use wake_queue::WakeQueue;

pub type Store = Arc<dyn Backend>;

/// An answer on its way. Dropping it does not withdraw a submitted command.
pub type StoreFuture<T> = BoxFuture<'static, Result<T, StoreError>>;

pub trait Backend: Send + Sync {
    /// Applies the commands in order and as a whole, and gives one outcome for each once they are
    /// durable. Batches act in the order of the calls, not of the polls. After an error the batch
    /// may or may not have been applied.
    ///
    /// The queue behind this has no bound of its own: callers limit what they have in flight, and
    /// bring no new messages while [`Health::Full`].
    fn submit(&self, commands: Vec<Command>) -> StoreFuture<Vec<Outcome>>;

    /// Takes the first due messages of a target that are not claimed yet, in order. Each stays
    /// claimed until [`Command::Done`], [`Command::Defer`] or [`Command::Unclaim`]. One caller at
    /// a time claims from a target. Nothing is given while another instance releases to it.
    fn claim(&self, claim: ClaimRequest) -> StoreFuture<ClaimedBatch>;

    fn find(&self, key: MessageKey) -> StoreFuture<Option<Stored>>;

    /// Finds a message and reads its body. Only this, a claim and an export return bodies.
    fn load(&self, receipt: Receipt) -> StoreFuture<Option<Loaded>>;

    /// The target's messages that hold this id, at most one for each routing key, in any order.
    fn find_by_id(&self, target: Target, id: bytes::Bytes) -> StoreFuture<Vec<Stored>>;

    /// Pending messages by position.
    fn list(&self, query: ListQuery) -> StoreFuture<ListPage>;

    /// How many messages fall due before each of the ascending `edges_ms`, and not before the edge
    /// ahead of it.
    fn timeline(&self, targets: TargetFilter, edges_ms: Vec<u64>) -> StoreFuture<Vec<u64>>;

    /// Every target that has messages. Its cost does not grow with their number.
    fn target_stats(&self) -> StoreFuture<Vec<TargetStats>>;

    /// Every target that has messages at one instant. [`Backend::target_stats`] may miss a target whose
    /// only message is replaced while it reads.
    fn targets(&self) -> StoreFuture<Vec<Target>> {
        let stats = self.target_stats();
        Box::pin(async { Ok(stats.await?.into_iter().map(|it| it.target).collect()) })
    }

    fn disk_usage(&self) -> StoreFuture<DiskUsage>;

    /// Every message that was pending at one instant, in order of acceptance.
    fn export(&self) -> BoxStream<'static, Result<Vec<Loaded>, StoreError>>;

    /// Tells this store from any other. Instances that share a store have the same.
    fn id(&self) -> u64;

    /// Whether other instances may use this store at the same time.
    fn is_shared(&self) -> bool;

    /// Says whether this instance can release. A shared store gives it no targets until it can.
    fn set_can_release(&self, _can_release: bool) {}

    /// While this instance keeps a target, it goes on claiming from it, though a shared store would
    /// hand it to another. That one could claim nothing until the claims here are settled.
    fn set_pinned(&self, _target: &Target, _is_pinned: bool) {}

    /// Answers once every other instance has finished, or given up, what it has submitted so far.
    fn wait_for_other_instances(&self) -> StoreFuture<()> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// Says when to claim from which target.
    fn wake_queue(&self) -> &WakeQueue;

    /// Holds a change by the time that its [`Command::Set`] is answered, on every instance whose
    /// settings are current.
    fn config(&self) -> &Config;

    /// Returns the vhost's readers that have an ack counter, in any order.
    fn intake_readers(&self, vhost: Arc<str>) -> StoreFuture<Vec<IntakeReader>>;

    fn health(&self) -> watch::Receiver<Health>;

    /// Finishes what was submitted, and lets the next start know that nothing was in flight.
    fn close(&self) -> StoreFuture<()>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Ready,
    /// No room for new messages. Everything else goes on.
    Full,
    /// Nothing works for now, and the store is trying to mend that.
    Unavailable(String),
    /// Nothing will work until the process starts again.
    Failed(String),
}

impl Health {
    /// Whether the store answers.
    pub fn is_up(&self) -> bool {
        matches!(self, Self::Ready | Self::Full)
    }
}

/// The store could not answer. [`Health`] says whether it will again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);
