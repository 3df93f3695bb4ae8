//! This file runs the two threads that write: one commits to the journal, and the other makes
//! checkpoints.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use prometheus::Histogram;
use tokio::sync::{Semaphore, oneshot, watch};

use super::claims::LEASE_MS;
use super::engine::Engine;
use super::error::Error;
use super::folder::Folder;
use crate::clock;
use crate::store::{Command, Health, Outcome, StoreError};
use crate::thread_priority::Priority;

/// The free disk space is checked this often, while the store is in use or full.
const SPACE_PERIOD: Duration = Duration::from_millis(100);
/// A lease is compared with the clock this often.
const LEASE_PERIOD: Duration = Duration::from_millis(100);
/// After this long without a request, a checkpoint moves what the journal holds to the tables.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// A checkpoint starts after this long in any case, so that removed messages give up their disk
/// space.
const MEMTABLE_AGE: Duration = Duration::from_secs(60);
/// A commit takes no more batches once it has this many bytes of messages.
const COMMIT_BYTES: usize = 4 << 20;
/// A shrink that has copied this much gives way to the next checkpoint. The shrink is tried again
/// after a pause, or when the store is idle.
const SHRINK_BYTES: u64 = 16 << 20;
const SHRINK_PAUSE: Duration = Duration::from_secs(60);

const CHECKPOINT_ABORTED: Error = Error::Damaged("a checkpoint broke off");

pub enum WriterRequest {
    Commit(Vec<Command>, oneshot::Sender<Vec<Outcome>>),
    /// Renews the lease for a claim at this time.
    Lease(u64, oneshot::Sender<()>),
    /// Makes a checkpoint of everything that has been committed.
    Flush(oneshot::Sender<()>),
    Close(oneshot::Sender<()>),
}

/// The store's handle, its two threads and its reads all share these parts.
pub struct Inner {
    pub engine: Engine,
    pub folder: Arc<Folder>,
    pub health: watch::Sender<Health>,
    pub claim_permits: Semaphore,
}

impl Inner {
    /// Fails the store for good. Memory may be ahead of the disk, so only a restart can recover.
    pub fn fail(&self, error: Error) -> StoreError {
        self.health.send_if_modified(|health| {
            let is_first = !matches!(health, Health::Failed(_));
            if is_first {
                *health = Health::Failed(error.to_string());
            }
            is_first
        });
        StoreError(error.to_string())
    }
}

struct Writer {
    inner: Arc<Inner>,
    commit_seconds: Histogram,
    /// This channel hands each checkpoint to the thread that runs them.
    checkpoints: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    /// The running checkpoint reports here whether it gave up a shrink. The flag tells the
    /// checkpoint that the writer is waiting for it.
    checkpoint: Option<(Receiver<bool>, Arc<AtomicBool>)>,
    shrink_after: Instant,
    rotated: Instant,
    /// The lease was last renewed at this time. There is no time once the lease has ended.
    leased: Option<Instant>,
    space_checked: Instant,
    writable_bytes: u64,
}

/// Starts both threads. If the writer drops a request without a reply, the store has failed or
/// closed.
pub fn spawn(
    inner: Arc<Inner>,
    commit_seconds: Histogram,
) -> Result<mpsc::Sender<WriterRequest>, Error> {
    let (requests, queue) = mpsc::channel();
    let (checkpoints, to_run) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
    thread::Builder::new()
        .name("checkpoint".into())
        .spawn(move || {
            Priority::Bulk.apply_to_this_thread();
            to_run.into_iter().for_each(|checkpoint| checkpoint());
        })?;
    let mut writer = Writer {
        inner,
        commit_seconds,
        checkpoints,
        checkpoint: None,
        shrink_after: Instant::now(),
        rotated: Instant::now(),
        leased: None,
        space_checked: Instant::now(),
        writable_bytes: 0,
    };
    writer.check_space()?;
    thread::Builder::new()
        .name("journal".into())
        .spawn(move || {
            Priority::Commits.apply_to_this_thread();
            let closed = writer.run(&queue).unwrap_or_else(|error| {
                writer.inner.fail(error);
                None
            });
            writer.await_checkpoint();
            drop(writer);
            closed.map(|done| done.send(()))
        })?;
    Ok(requests)
}

impl Writer {
    /// Serves requests until the store stops. After a request to close, returns the sender of its
    /// reply.
    fn run(
        &mut self,
        queue: &Receiver<WriterRequest>,
    ) -> Result<Option<oneshot::Sender<()>>, Error> {
        if self.inner.engine.is_frozen() {
            self.start_checkpoint()?;
        }
        let (mut held_over, mut worked) = (None, Instant::now());
        loop {
            let timeout = match *self.inner.health.borrow() {
                Health::Ready if self.leased.is_some() => LEASE_PERIOD,
                Health::Ready if self.inner.engine.is_dirty() => {
                    IDLE_TIMEOUT.saturating_sub(worked.elapsed())
                }
                Health::Ready => Duration::MAX,
                Health::Full => SPACE_PERIOD,
                Health::Unavailable(_) | Health::Failed(_) => return Ok(None),
            };
            let request = held_over
                .take()
                .map_or_else(|| queue.recv_timeout(timeout), Ok);
            if request.is_ok() {
                worked = Instant::now();
            }
            self.end_stale_lease()?;
            // A full store counts as idle at once, since a checkpoint may free some space.
            let is_idle =
                worked.elapsed() >= IDLE_TIMEOUT || *self.inner.health.borrow() == Health::Full;
            match request {
                Ok(first @ WriterRequest::Commit(..)) => held_over = self.commit(first, queue)?,
                Ok(WriterRequest::Lease(now_ms, done)) => {
                    if self.inner.engine.needs_lease(now_ms) {
                        self.inner.engine.renew_lease(now_ms)?;
                        self.leased = Some(Instant::now());
                    }
                    let _ = done.send(());
                }
                Ok(WriterRequest::Flush(done)) => {
                    self.rotate()?;
                    self.await_checkpoint();
                    if !self.inner.engine.is_frozen() {
                        let _ = done.send(());
                    }
                }
                Ok(WriterRequest::Close(done)) => {
                    return self.inner.engine.end_lease().map(|()| Some(done));
                }
                Err(RecvTimeoutError::Timeout) if is_idle && self.inner.engine.is_dirty() => {
                    self.await_checkpoint();
                    self.shrink_after = Instant::now();
                    self.rotate()?;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
            }
            let is_old = self.rotated.elapsed() > MEMTABLE_AGE && self.inner.engine.is_dirty();
            if is_old || self.inner.engine.needs_checkpoint(self.writable_bytes) {
                self.rotate()?;
            }
            if self.space_checked.elapsed() >= SPACE_PERIOD {
                self.check_space()?;
            }
        }
    }

    /// Ends a lease that release has stopped renewing, or that was taken before the clock went
    /// back. A crash would otherwise put in doubt what is accepted later, and due within that
    /// lease.
    fn end_stale_lease(&mut self) -> Result<(), Error> {
        let Some(age) = self.leased.map(|since| since.elapsed()) else {
            return Ok(());
        };
        let is_ahead = || self.inner.engine.lease_ms() > Some(clock::now_ms() + LEASE_MS);
        if age >= Duration::from_millis(LEASE_MS) || (age >= LEASE_PERIOD && is_ahead()) {
            self.leased = None;
            self.inner.engine.end_lease()?;
        }
        Ok(())
    }

    /// Commits the batches that queued up during the last commit. Returns the first request that it
    /// has taken from the queue and left out.
    fn commit(
        &mut self,
        first: WriterRequest,
        queue: &Receiver<WriterRequest>,
    ) -> Result<Option<WriterRequest>, Error> {
        let (mut batches, mut replies, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut requests = [first].into_iter().chain(queue.try_iter());
        let next = loop {
            match requests.next() {
                Some(WriterRequest::Commit(commands, reply)) if bytes < COMMIT_BYTES => {
                    bytes += commands.iter().map(Command::bytes).sum::<usize>();
                    replies.push((commands.len(), reply));
                    batches.push(commands);
                }
                other => break other,
            }
        };
        let timer = self.commit_seconds.start_timer();
        let outcomes = self.inner.engine.commit(batches.into_iter().flatten())?;
        drop(timer);
        let mut outcomes = outcomes.into_iter();
        for (count, reply) in replies {
            let _ = reply.send(outcomes.by_ref().take(count).collect());
        }
        Ok(next)
    }

    /// Freezes the active memtable and starts its checkpoint. This first waits for the previous
    /// checkpoint, which is what slows publishers down to the disk's speed.
    fn rotate(&mut self) -> Result<(), Error> {
        self.await_checkpoint();
        if self.inner.engine.is_frozen() {
            return Ok(());
        }
        self.inner.engine.freeze()?;
        self.rotated = Instant::now();
        self.start_checkpoint()
    }

    fn start_checkpoint(&mut self) -> Result<(), Error> {
        let inner = self.inner.clone();
        let may_shrink = Instant::now() >= self.shrink_after;
        let awaited = Arc::new(AtomicBool::new(false));
        let flag = awaited.clone();
        let checkpoint = move |inner: &Inner| {
            let Inner { engine, folder, .. } = inner;
            let go_on = |copied| copied < SHRINK_BYTES || !flag.load(Ordering::Relaxed);
            let gave_up = engine.with_repair(|| {
                engine.checkpoint()?;
                Ok(may_shrink && !engine.shrink(folder, go_on)?)
            });
            gave_up.map_err(|error| inner.fail(error)) == Ok(true)
        };
        let (sender, outcome) = mpsc::channel();
        self.checkpoint = Some((outcome, awaited));
        let run = Box::new(move || {
            let gave_up = checkpoint(&inner);
            // Once the outcome is sent, nothing on this thread may keep the folder locked.
            drop(inner);
            let _ = sender.send(gave_up);
        });
        self.checkpoints.send(run).map_err(|_| CHECKPOINT_ABORTED)
    }

    fn await_checkpoint(&mut self) {
        let Some((outcome, awaited)) = self.checkpoint.take() else {
            return;
        };
        awaited.store(true, Ordering::Relaxed);
        match outcome.recv() {
            Ok(true) => self.shrink_after = Instant::now() + SHRINK_PAUSE,
            Ok(false) => {}
            Err(_) => drop(self.inner.fail(CHECKPOINT_ABORTED)),
        }
    }

    fn check_space(&mut self) -> Result<(), Error> {
        self.space_checked = Instant::now();
        self.writable_bytes = self.inner.folder.writable_bytes()?;
        let full = self.inner.folder.is_full(self.inner.engine.totals())?;
        self.inner.health.send_if_modified(|health| {
            match (&*health, full) {
                (Health::Ready, true) => tracing::warn!(
                    "the store is full and takes no new messages: free disk space, or raise --max-store-bytes"
                ),
                (Health::Full, false) => tracing::info!("the store has room again"),
                _ => return false,
            }
            *health = if full { Health::Full } else { Health::Ready };
            true
        });
        Ok(())
    }
}
