//! This module is the store in a data folder: a journal, memtables and a timing-wheel index over
//! redb.
//!
//! A commit is one append to the journal, and a change to a memtable. When the memtable has grown,
//! another thread writes it to redb in one transaction, which is a checkpoint. Reads see redb
//! through the memtables.
//!
//! This file implements [`Backend`], by sending writes to `writer` and reads to blocking threads.
//! Both call the `engine`, which is the place to start reading. `row`, `body` and `format` say what
//! is stored. `repair` and `salvage` deal with damage.

mod bit_correction;
mod blobs;
mod bloom;
mod body;
mod catalog_recovery;
mod checked_file;
mod checksum;
mod claims;
mod commit;
mod damage_report;
mod deferred_writes;
mod engine;
mod error;
mod files;
mod folder;
mod format;
mod hash_index_rebuild;
mod hash_seed;
mod journal;
mod journal_frames;
mod journal_recovery;
mod lookup;
mod memtable;
mod raw_reader;
mod read_ahead;
mod reads;
mod redb_layout;
mod repair;
mod reserve;
mod row;
mod row_recovery;
mod salvage;
mod startup;
mod state;
mod tables;
mod tombstones;
mod wheel;
mod wheel_entry;
mod wheel_slot;
mod writer;

use std::path::Path;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use prometheus::Histogram;
use tokio::sync::{Semaphore, oneshot, watch};

pub use damage_report::Loss;
pub use engine::Engine;
pub use error::Error;
pub use folder::MIN_FREE_BYTES;
pub use salvage::{Salvaged, salvage};

use super::{
    Backend, ClaimRequest, ClaimedBatch, Command, Config, DiskUsage, Health, IntakeReader,
    ListPage, ListQuery, Loaded, MessageKey, Outcome, StoreError, StoreFuture, Stored,
    TargetFilter, TargetStats, WakeQueue,
};
use crate::message::{Receipt, Target};
use writer::{Inner, WriterRequest};

/// Each running claim takes a thread with memory of its own, and thousands of targets may be due.
const CLAIMS_AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Local {
    inner: Arc<Inner>,
    requests: mpsc::Sender<WriterRequest>,
}

impl Local {
    pub fn open(
        path: &Path,
        max_bytes: Option<u64>,
        commit_seconds: Histogram,
    ) -> Result<Self, Error> {
        let (folder, engine) = startup::open_folder(path, max_bytes)?;
        let inner = Arc::new(Inner {
            engine,
            folder,
            health: watch::Sender::new(Health::Ready),
            claim_permits: Semaphore::new(CLAIMS_AT_ONCE),
        });
        let requests = writer::spawn(inner.clone(), commit_seconds)?;
        Ok(Self { inner, requests })
    }

    fn request<T: Send + 'static>(
        &self,
        request: impl FnOnce(oneshot::Sender<T>) -> WriterRequest,
    ) -> StoreFuture<T> {
        let (sender, reply) = oneshot::channel();
        let _ = self.requests.send(request(sender));
        let stopped = |_| StoreError("the store has stopped".into());
        reply.map(move |reply| reply.map_err(stopped)).boxed()
    }

    /// Runs a read on a blocking thread. If the read meets damage, it runs again after a repair.
    fn read<T: Send + 'static>(
        &self,
        read: impl Fn(&Inner) -> Result<T, Error> + Send + 'static,
    ) -> StoreFuture<T> {
        self.read_once(move |inner| inner.engine.with_repair(|| read(inner)))
    }

    fn read_once<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Inner) -> Result<T, Error> + Send + 'static,
    ) -> StoreFuture<T> {
        let inner = self.inner.clone();
        tokio::task::spawn_blocking(move || read(&inner).map_err(|error| inner.fail(error)))
            .map(|reply| reply.map_err(|error| StoreError(error.to_string()))?)
            .boxed()
    }
}

impl Backend for Local {
    fn submit(&self, commands: Vec<Command>) -> StoreFuture<Vec<Outcome>> {
        self.request(|reply| WriterRequest::Commit(commands, reply))
    }

    fn claim(&self, claim: ClaimRequest) -> StoreFuture<ClaimedBatch> {
        let store = self.clone();
        let now_ms = claim.now_ms;
        let lease = move |done| WriterRequest::Lease(now_ms, done);
        async move {
            loop {
                let permit = store.inner.claim_permits.acquire().await;
                let claim = claim.clone();
                let attempt = store.read(move |Inner { engine, .. }| {
                    Ok((engine.claim(&claim)?, engine.needs_lease(now_ms)))
                });
                let attempt = attempt.await?;
                drop(permit);
                match attempt {
                    (Some(claimed), needs_lease) => {
                        if needs_lease && !claimed.messages.is_empty() {
                            drop(store.request(lease));
                        }
                        return Ok(claimed);
                    }
                    (None, _) => store.request(lease).await?,
                }
            }
        }
        .boxed()
    }

    fn find(&self, key: MessageKey) -> StoreFuture<Option<Stored>> {
        self.read(move |inner| inner.engine.find(&key))
    }

    fn load(&self, receipt: Receipt) -> StoreFuture<Option<Loaded>> {
        self.read(move |it| it.engine.load(receipt))
    }

    fn find_by_id(&self, target: Target, id: Bytes) -> StoreFuture<Vec<Stored>> {
        self.read(move |inner| inner.engine.find_by_id(&target, &id))
    }

    fn list(&self, query: ListQuery) -> StoreFuture<ListPage> {
        self.read(move |inner| inner.engine.list(&query))
    }

    fn timeline(&self, filter: TargetFilter, edges_ms: Vec<u64>) -> StoreFuture<Vec<u64>> {
        self.read(move |inner| inner.engine.timeline(&filter, &edges_ms))
    }

    fn target_stats(&self) -> StoreFuture<Vec<TargetStats>> {
        self.read(|inner| inner.engine.target_stats())
    }

    fn target_bytes(&self) -> StoreFuture<Vec<(Target, u64)>> {
        let state = self.inner.engine.state.lock();
        let totals = state.targets.values().map(|it| &it.totals);
        let bytes = totals.map(|it| (it.target.clone(), it.bytes)).collect();
        std::future::ready(Ok(bytes)).boxed()
    }

    fn targets(&self) -> StoreFuture<Vec<Target>> {
        self.read(|inner| Ok(inner.engine.targets()))
    }

    fn disk_usage(&self) -> StoreFuture<DiskUsage> {
        self.read(|inner| Ok(inner.folder.usage()?))
    }

    fn export(&self) -> BoxStream<'static, Result<Vec<Loaded>, StoreError>> {
        let (sender, mut batches) = tokio::sync::mpsc::channel(2);
        let store = self.clone();
        tokio::spawn(async move {
            let batches = sender.clone();
            let send = move |batch| batches.blocking_send(Ok(batch)).is_ok();
            let export = async {
                store.request(WriterRequest::Flush).await?;
                store.read_once(|inner| inner.engine.export(send)).await
            };
            if let Err(error) = export.await {
                let _ = sender.send(Err(error)).await;
            }
        });
        stream::poll_fn(move |context| batches.poll_recv(context)).boxed()
    }

    fn id(&self) -> u64 {
        self.inner.engine.id
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn wake_queue(&self) -> &WakeQueue {
        &self.inner.engine.wake_queue
    }

    fn config(&self) -> &Config {
        &self.inner.engine.config
    }

    fn intake_readers(&self, vhost: Arc<str>) -> StoreFuture<Vec<IntakeReader>> {
        self.read(move |inner| {
            let state = inner.engine.state.lock();
            let readers = state.settings.keys().filter_map(IntakeReader::decode);
            Ok(readers.filter(|reader| reader.vhost == vhost).collect())
        })
    }

    fn health(&self) -> watch::Receiver<Health> {
        self.inner.health.subscribe()
    }

    fn close(&self) -> StoreFuture<()> {
        self.request(WriterRequest::Close)
    }
}
