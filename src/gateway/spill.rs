//! Spills bytes to a temporary file when they have arrived and cannot be forwarded or stored yet.
//!
//! A client decides how long such bytes stay: it can stop in the middle of a body, or leave its
//! deliveries unread. If the bytes waited in shared memory, that client would block all others. All
//! connections share one file, which is divided into blocks. The file has no name, and no publish
//! in it has been confirmed.
//!
//! One thread does all I/O on the file, so a slow disk blocks no async task.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

pub const BLOCK_BYTES: usize = 64 << 10;
const FILE_BYTES_MAX: u64 = 4 << 30;
/// The file leaves this much of its disk free, which is more than the store needs to keep accepting
/// messages.
const DISK_FREE_MIN: u64 = 512 << 20;
/// When the file has no space for a block, the write is retried after this long.
const RETRY_DELAY: Duration = Duration::from_millis(250);

type FileJob = Box<dyn FnOnce(&mut BlockFile) + Send>;

/// This handle sends jobs to the thread that owns the temporary file.
#[derive(Clone)]
pub struct SpillFile(mpsc::Sender<FileJob>);

/// The file's thread owns this state. Each block is identified by its offset in the file.
struct BlockFile {
    /// The file is `None` if no folder is writable, which can happen to a sidecar with a shared
    /// store.
    file: Option<File>,
    free: BTreeSet<u64>,
    end: u64,
}

/// A spill queue is a first-in, first-out queue of bytes in the temporary file. It runs one job at
/// a time on the file's thread.
pub struct SpillQueue {
    file: SpillFile,
    /// Blocks that do not fit in the file stay in memory, within this budget.
    fallback: Option<Arc<Semaphore>>,
    /// The contents move to the file's thread while `job` runs, and this field is empty meanwhile.
    contents: Contents,
    job: Option<oneshot::Receiver<Contents>>,
    bytes: usize,
    last_write: Instant,
}

/// These fields hold a queue's bytes, from the oldest to the newest.
#[derive(Default)]
struct Contents {
    loaded: Option<io::Result<Vec<u8>>>,
    blocks: VecDeque<Block>,
    /// The tail is shorter than a block, unless the file had no space for it.
    tail: Vec<u8>,
}

enum Block {
    InFile(u64),
    InMemory(Vec<u8>, OwnedSemaphorePermit),
}

impl SpillFile {
    /// Creates the file in the first of the `folders` that is writable, and starts its thread.
    pub fn create(folders: &[&Path]) -> Self {
        let mut disk = BlockFile {
            file: folders.iter().find_map(|it| tempfile::tempfile_in(it).ok()),
            free: BTreeSet::new(),
            end: 0,
        };
        let (jobs, queued) = mpsc::channel::<FileJob>();
        std::thread::spawn(move || queued.iter().for_each(|job| job(&mut disk)));
        Self(jobs)
    }

    fn run(&self, job: impl FnOnce(&mut BlockFile) + Send + 'static) {
        // The send cannot fail, because the thread runs for as long as any sender exists.
        let _ = self.0.send(Box::new(job));
    }
}

impl BlockFile {
    /// Writes a block and returns its offset. The lowest free offset is used, so that the end of
    /// the file becomes free first.
    fn write(&mut self, block: &[u8]) -> io::Result<u64> {
        let file = self
            .file
            .as_ref()
            .ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        let offset = self.free.first().copied().unwrap_or(self.end);
        if offset == self.end {
            let disk = rustix::fs::fstatvfs(file)?;
            if offset >= FILE_BYTES_MAX || disk.f_bavail * disk.f_frsize < DISK_FREE_MIN {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        file.write_all_at(block, offset)?;
        self.free.remove(&offset);
        self.end = self.end.max(offset + BLOCK_BYTES as u64);
        Ok(offset)
    }

    /// Moves the whole blocks of the tail to the file, or else to the `fallback` memory.
    fn store(&mut self, contents: &mut Contents, fallback: Option<Arc<Semaphore>>) {
        let in_memory = |block: &[u8]| {
            let permit = fallback.clone()?.try_acquire_many_owned(BLOCK_BYTES as u32);
            permit.ok().map(|it| Block::InMemory(block.to_vec(), it))
        };
        let keep = |block| match self.write(block) {
            Ok(offset) => Some(Block::InFile(offset)),
            Err(error) => in_memory(block).or_else(|| {
                tracing::warn!(
                    "gateway clients wait for memory, because the temporary file takes no more \
                     ({error}): give xdelay a data folder with free disk space"
                );
                None
            }),
        };
        let before = contents.blocks.len();
        contents
            .blocks
            .extend(contents.tail.chunks_exact(BLOCK_BYTES).map_while(keep));
        contents.tail = contents.tail[(contents.blocks.len() - before) * BLOCK_BYTES..].to_vec();
    }

    /// Reads up to `count` of the oldest blocks into `out`, and leaves the result in `loaded`.
    fn load(&mut self, contents: &mut Contents, count: usize, mut out: Vec<u8>) {
        let mut oldest = std::iter::from_fn(|| contents.blocks.pop_front()).take(count);
        let outcome = oldest.try_for_each(|block| match block {
            Block::InMemory(bytes, _permit) => {
                out.extend_from_slice(&bytes);
                Ok(())
            }
            Block::InFile(offset) => {
                self.free.insert(offset);
                let start = out.len();
                out.extend_from_slice(&[0; BLOCK_BYTES]);
                let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
                file.read_exact_at(&mut out[start..], offset)
            }
        });
        if contents.blocks.is_empty() {
            out.append(&mut contents.tail);
        }
        contents.loaded = Some(outcome.map(|()| out));
        self.truncate();
    }

    fn discard(&mut self, contents: Contents) {
        for block in contents.blocks {
            if let Block::InFile(offset) = block {
                self.free.insert(offset);
            }
        }
        self.truncate();
    }

    fn truncate(&mut self) {
        let old_end = self.end;
        while self.end > 0 && self.free.remove(&(self.end - BLOCK_BYTES as u64)) {
            self.end -= BLOCK_BYTES as u64;
        }
        if let Some(file) = self.file.as_ref().filter(|_| self.end < old_end) {
            let _ = file.set_len(self.end);
        }
    }
}

impl SpillQueue {
    pub fn new(file: SpillFile, fallback: Option<Arc<Semaphore>>) -> Self {
        Self {
            file,
            fallback,
            contents: Contents::default(),
            job: None,
            bytes: 0,
            last_write: Instant::now(),
        }
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Appends all of `bytes` and returns true. While the file has no space, this appends nothing
    /// and returns false, and the caller has to try again later without being woken.
    pub fn poll_push(&mut self, cx: &mut Context<'_>, bytes: &mut Vec<u8>) -> Poll<bool> {
        ready!(self.poll_job(cx));
        let is_refused = self.contents.tail.len() >= BLOCK_BYTES;
        if !is_refused {
            self.bytes += bytes.len();
            self.contents.tail.append(&mut std::mem::take(bytes));
        } else if self.last_write.elapsed() < RETRY_DELAY {
            return Poll::Ready(false);
        }
        self.last_write = Instant::now();
        let fallback = self.fallback.clone();
        self.start(move |disk, contents| disk.store(contents, fallback));
        match is_refused {
            true => self.poll_push(cx, bytes),
            false => Poll::Ready(true),
        }
    }

    /// Removes the oldest bytes and returns them in a vector of this `capacity`, with as many whole
    /// blocks as fit. The last block comes together with the tail. After an error, some of the
    /// queue's bytes are lost.
    pub fn poll_pop(&mut self, cx: &mut Context<'_>, capacity: usize) -> Poll<io::Result<Vec<u8>>> {
        loop {
            ready!(self.poll_job(cx));
            if let Some(loaded) = self.contents.loaded.take() {
                return Poll::Ready(loaded.inspect(|it| self.bytes -= it.len()));
            }
            let out = Vec::with_capacity(capacity);
            self.start(move |disk, contents| disk.load(contents, capacity / BLOCK_BYTES, out));
        }
    }

    fn start(&mut self, work: impl FnOnce(&mut BlockFile, &mut Contents) + Send + 'static) {
        let (mut contents, (done, job)) = (std::mem::take(&mut self.contents), oneshot::channel());
        self.job = Some(job);
        self.file.run(move |disk| {
            work(disk, &mut contents);
            if let Err(contents) = done.send(contents) {
                disk.discard(contents);
            }
        });
    }

    fn poll_job(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(job) = &mut self.job {
            self.contents = ready!(job.poll_unpin(cx)).unwrap_or_else(|_| Contents {
                loaded: Some(Err(io::ErrorKind::BrokenPipe.into())),
                ..Contents::default()
            });
            self.job = None;
        }
        Poll::Ready(())
    }
}

impl Drop for SpillQueue {
    fn drop(&mut self) {
        let returned = self.job.take().and_then(|mut job| {
            job.close();
            job.try_recv().ok()
        });
        let contents = returned.unwrap_or_else(|| std::mem::take(&mut self.contents));
        self.file.run(|disk| disk.discard(contents));
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    async fn push(spill: &mut SpillQueue, bytes: &[u8]) -> bool {
        let mut bytes = bytes.to_vec();
        poll_fn(|cx| spill.poll_push(cx, &mut bytes)).await
    }

    async fn pop(spill: &mut SpillQueue, blocks: usize) -> Vec<u8> {
        poll_fn(|cx| spill.poll_pop(cx, blocks * BLOCK_BYTES))
            .await
            .unwrap()
    }

    #[tokio::test]
    async fn queues_that_share_the_file_keep_their_bytes_apart_and_leave_it_empty() {
        let file = SpillFile::create(&[&std::env::temp_dir()]);
        let mut random = fastrand::Rng::with_seed(1);
        let mut queues = [(); 3].map(|()| (SpillQueue::new(file.clone(), None), Vec::new()));
        for _ in 0..300 {
            let (spill, model) = &mut queues[random.usize(..3)];
            if random.bool() {
                let mut bytes = vec![0; random.usize(..5 * BLOCK_BYTES)];
                random.fill(&mut bytes);
                assert!(push(spill, &bytes).await);
                model.append(&mut bytes);
            } else {
                let out = pop(spill, random.usize(1..4)).await;
                assert!(model.starts_with(&out) && out.is_empty() == model.is_empty());
                model.drain(..out.len());
            }
            assert_eq!(spill.len(), model.len());
        }
        assert!(push(&mut queues[0].0, &[0; BLOCK_BYTES]).await);
        drop(queues);
        let (tell, length) = oneshot::channel();
        file.run(|disk| drop(tell.send(disk.file.as_ref().unwrap().metadata())));
        assert_eq!(length.await.unwrap().unwrap().len(), 0);
    }

    #[tokio::test]
    async fn without_a_file_a_queue_keeps_to_its_fallback_budget_and_loses_nothing() {
        let budget = Arc::new(Semaphore::new(BLOCK_BYTES));
        let mut spill = SpillQueue::new(SpillFile::create(&[]), Some(budget.clone()));
        let blocks = [1, 2, 3].map(|byte| vec![byte; BLOCK_BYTES]);
        assert!(push(&mut spill, &blocks[0]).await && push(&mut spill, &blocks[1]).await);
        assert!(!push(&mut spill, &blocks[2]).await);
        budget.add_permits(BLOCK_BYTES);
        tokio::time::sleep(RETRY_DELAY).await;
        assert!(push(&mut spill, &blocks[2]).await);
        assert!(pop(&mut spill, 3).await == blocks.concat());
        assert_eq!(budget.available_permits(), 2 * BLOCK_BYTES);
    }
}
