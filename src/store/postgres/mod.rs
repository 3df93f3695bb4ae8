//! This module is the store in PostgreSQL, which any number of instances can share.
//!
//! Each instance writes on one connection, and `writer` groups its requests into transactions. A
//! transaction has three parts: `lock_and_read` locks the targets and reads the rows that the
//! commands name, `planned_changes` works out the changes in memory, and `write_back` writes them
//! in bulk.
//!
//! Only the instance that has open claims on a target can claim more from it. Once those claims
//! have ended, `members` decides which instance is next.

mod ack_counters;
mod columns;
mod connection;
mod error;
mod instance;
mod lock_and_read;
mod members;
mod planned_changes;
mod reads;
mod schema;
mod server_config;
mod settings;
mod slow_transaction;
mod timeouts;
mod tls;
mod url;
mod write_back;
mod writer;
mod writer_connection;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use prometheus::Histogram;
use tokio::sync::{mpsc, oneshot, watch};

pub use error::PgError;
pub use server_config::inspect;
pub use url::Address;

use super::{
    Backend, ClaimRequest, ClaimedBatch, Command, Config, DiskUsage, Health, IntakeReader,
    ListPage, ListQuery, Loaded, MessageKey, Outcome, StoreError, StoreFuture, Stored,
    TargetFilter, TargetStats, WakeQueue,
};
use crate::clock::Reading;
use crate::message::{Receipt, Target};
use connection::Connection;
use instance::{Instance, READER_NAME};
use writer::Request;
use writer_connection::WriterConnection;

pub struct Postgres {
    id: u64,
    instance: Arc<Instance>,
    requests: mpsc::UnboundedSender<Request>,
}

impl Postgres {
    /// Opens the store, and waits for as long as the database cannot be reached.
    ///
    /// The store passes each reading of the database's clock to `on_clock_reading`. A reading comes
    /// before this function returns, and before the store serves again after a reconnect.
    pub async fn open(
        address: Address,
        max_bytes: Option<u64>,
        commit_seconds: Histogram,
        on_clock_reading: fn(Reading),
    ) -> Result<Self, PgError> {
        let instance = Arc::new(Instance::new(
            address,
            max_bytes,
            commit_seconds,
            on_clock_reading,
        )?);
        let connection = loop {
            match WriterConnection::start(&instance, None).await {
                Err(error @ PgError::Transient(_)) => instance.set_unavailable(&error),
                outcome => break outcome?,
            }
            tokio::time::sleep(writer::RETRY_PAUSE).await;
        };
        let (id, (requests, queue)) = (connection.store_id, mpsc::unbounded_channel());
        tokio::spawn(writer::run(instance.clone(), connection, queue));
        Ok(Self {
            id,
            instance,
            requests,
        })
    }

    /// Sends a request to the writer task, and returns the future of its reply.
    fn request<T: Send + 'static>(
        &self,
        request: impl FnOnce(oneshot::Sender<T>) -> Request,
    ) -> StoreFuture<T> {
        let (sender, reply) = oneshot::channel();
        let _ = self.requests.send(request(sender));
        let health = self.health();
        reply
            .map_err(move |_| unavailable(&health.borrow()))
            .boxed()
    }

    /// Runs a read on a pooled connection. The read fails as soon as the store is unavailable.
    fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Connection) -> BoxFuture<'_, Result<T, PgError>> + Send + 'static,
    ) -> StoreFuture<T> {
        let (instance, mut health) = (self.instance.clone(), self.health());
        let read = async move {
            let _permit = instance.reader_permits.acquire().await;
            let mut connection = instance.reader().await?;
            let reply = read(&mut connection).await?;
            instance.idle_readers.lock().push(connection);
            Ok(reply)
        };
        async move {
            tokio::select! {
                biased;
                _ = health.wait_for(|it| !it.is_up()).map(drop) => Err(unavailable(&health.borrow())),
                reply = read => reply.map_err(store_error),
            }
        }
        .boxed()
    }
}

impl Backend for Postgres {
    fn submit(&self, commands: Vec<Command>) -> StoreFuture<Vec<Outcome>> {
        self.request(|reply| Request::Commit(commands, reply))
    }

    fn claim(&self, claim: ClaimRequest) -> StoreFuture<ClaimedBatch> {
        self.request(|reply| Request::Claim(claim, reply))
    }

    fn find(&self, key: MessageKey) -> StoreFuture<Option<Stored>> {
        self.read(|connection| reads::find(connection, key).boxed())
    }

    fn load(&self, receipt: Receipt) -> StoreFuture<Option<Loaded>> {
        self.read(move |connection| reads::load(connection, receipt).boxed())
    }

    fn find_by_id(&self, target: Target, id: Bytes) -> StoreFuture<Vec<Stored>> {
        self.read(|connection| reads::find_by_id(connection, target, id).boxed())
    }

    fn list(&self, query: ListQuery) -> StoreFuture<ListPage> {
        self.read(|connection| reads::list(connection, query).boxed())
    }

    fn timeline(&self, targets: TargetFilter, edges_ms: Vec<u64>) -> StoreFuture<Vec<u64>> {
        self.read(|connection| reads::timeline(connection, targets, edges_ms).boxed())
    }

    fn target_stats(&self) -> StoreFuture<Vec<TargetStats>> {
        self.read(|connection| reads::target_stats(connection).boxed())
    }

    fn target_bytes(&self) -> StoreFuture<Vec<(Target, u64)>> {
        self.read(|connection| reads::target_bytes(connection).boxed())
    }

    fn disk_usage(&self) -> StoreFuture<DiskUsage> {
        self.read(|connection| reads::disk_usage(connection).boxed())
    }

    fn export(&self) -> BoxStream<'static, Result<Vec<Loaded>, StoreError>> {
        let instance = self.instance.clone();
        let export = async move {
            reads::export(Connection::open(&instance.address, READER_NAME).await?).await
        };
        export.try_flatten_stream().map_err(store_error).boxed()
    }

    fn id(&self) -> u64 {
        self.id
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn set_can_release(&self, can_release: bool) {
        if self
            .instance
            .can_release
            .swap(can_release, Ordering::Relaxed)
            != can_release
        {
            let _ = self.requests.send(Request::Report(None));
        }
    }

    fn set_pinned(&self, target: &Target, is_pinned: bool) {
        let mut pinned = self.instance.pinned_targets.lock();
        match is_pinned {
            true => pinned.insert(target.clone()),
            false => pinned.remove(target),
        };
    }

    fn wait_for_other_instances(&self) -> StoreFuture<()> {
        self.request(Request::Barrier).map_ok(drop).boxed()
    }

    fn wake_queue(&self) -> &WakeQueue {
        &self.instance.wake_queue
    }

    fn config(&self) -> &Config {
        &self.instance.config
    }

    fn intake_readers(&self, vhost: Arc<str>) -> StoreFuture<Vec<IntakeReader>> {
        self.read(|connection| ack_counters::readers(connection, vhost).boxed())
    }

    fn health(&self) -> watch::Receiver<Health> {
        self.instance.health.subscribe()
    }

    fn close(&self) -> StoreFuture<()> {
        self.request(Request::Close)
    }
}

fn unavailable(health: &Health) -> StoreError {
    match health {
        Health::Unavailable(cause) | Health::Failed(cause) => StoreError(cause.clone()),
        Health::Ready | Health::Full => StoreError("the connection to PostgreSQL ended".into()),
    }
}

fn store_error(error: PgError) -> StoreError {
    StoreError(format!("PostgreSQL: {error}"))
}
