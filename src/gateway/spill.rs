//! A temporary file for bytes that have arrived and cannot go on yet.
//!
//! A client decides how long such bytes stay: it can stop in the middle of a body, or leave its
//! deliveries unread. If they waited in shared memory, that client would hold up all others.
//! All connections share one file, in blocks. It has no name, and nothing in it is confirmed.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::block_in_place;

pub const BLOCK_BYTES: usize = 64 << 10;
const FILE_BYTES_MAX: u64 = 4 << 30;
/// The file leaves this much of its disk free, which is more than the store needs to go on.
const DISK_FREE_MIN: u64 = 512 << 20;

pub struct SpillFile {
    /// A sidecar with a shared store may have no folder that it can write to.
    file: Option<File>,
    blocks: Mutex<Blocks>,
}

/// Each block is known by its offset in the file.
#[derive(Default)]
struct Blocks {
    free: BTreeSet<u64>,
    end: u64,
}

/// A queue of bytes, in whole blocks.
pub struct Spill {
    file: Arc<SpillFile>,
    blocks: VecDeque<Block>,
}

enum Block {
    InFile(u64),
    InMemory(Vec<u8>, OwnedSemaphorePermit),
}

impl SpillFile {
    /// Makes the file in the first of the folders that takes it.
    pub fn create(folders: &[&Path]) -> Arc<Self> {
        Arc::new(Self {
            file: folders.iter().find_map(|it| tempfile::tempfile_in(it).ok()),
            blocks: Mutex::default(),
        })
    }

    fn write(&self, block: &[u8]) -> io::Result<u64> {
        let file = self
            .file
            .as_ref()
            .ok_or(io::ErrorKind::ReadOnlyFilesystem)?;
        let offset = self.allocate(file)?;
        (file.write_all_at(block, offset)).inspect_err(|_| self.free([offset]))?;
        Ok(offset)
    }

    fn read(&self, offset: u64, block: &mut [u8]) -> io::Result<()> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let outcome = file.read_exact_at(block, offset);
        self.free([offset]);
        outcome
    }

    /// Takes the lowest free block, so that the end of the file comes free first.
    fn allocate(&self, file: &File) -> io::Result<u64> {
        let mut blocks = self.blocks.lock();
        if let Some(offset) = blocks.free.pop_first() {
            return Ok(offset);
        }
        let (offset, disk) = (blocks.end, rustix::fs::fstatvfs(file)?);
        if offset >= FILE_BYTES_MAX || disk.f_bavail * disk.f_frsize < DISK_FREE_MIN {
            return Err(io::ErrorKind::StorageFull.into());
        }
        blocks.end += BLOCK_BYTES as u64;
        Ok(offset)
    }

    fn free(&self, offsets: impl IntoIterator<Item = u64>) {
        let Blocks { free, end } = &mut *self.blocks.lock();
        free.extend(offsets);
        let old_end = *end;
        while *end > 0 && free.remove(&(*end - BLOCK_BYTES as u64)) {
            *end -= BLOCK_BYTES as u64;
        }
        if let Some(file) = self.file.as_ref().filter(|_| *end < old_end) {
            let _ = file.set_len(*end);
        }
    }
}

impl Spill {
    pub fn new(file: Arc<SpillFile>) -> Self {
        let blocks = VecDeque::new();
        Self { file, blocks }
    }

    pub fn len(&self) -> usize {
        self.blocks.len() * BLOCK_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Takes whole blocks from the front of `bytes`, as far as the file has room, and then as far
    /// as the `fallback` budget has. Says whether it took any.
    pub fn push(&mut self, bytes: &mut Vec<u8>, fallback: Option<&Arc<Semaphore>>) -> bool {
        let in_memory = |block: &[u8]| {
            let permit = fallback?.clone().try_acquire_many_owned(BLOCK_BYTES as u32);
            permit.ok().map(|it| Block::InMemory(block.to_vec(), it))
        };
        let keep = |block| {
            match self.file.write(block) {
            Ok(offset) => Some(Block::InFile(offset)),
            Err(error) => in_memory(block).or_else(|| {
                tracing::warn!(
                    "gateway clients wait for memory, because the temporary file takes no more ({error}): give xdelay a data folder with free disk space"
                );
                None
            }),
        }
        };
        let before = self.len();
        block_in_place(|| (self.blocks).extend(bytes.chunks_exact(BLOCK_BYTES).map_while(keep)));
        bytes.drain(..self.len() - before);
        self.len() > before
    }

    /// Moves the oldest blocks to the end of `out`. After an error the queue has a gap.
    pub fn pop(&mut self, count: usize, out: &mut Vec<u8>) -> io::Result<()> {
        let mut oldest = std::iter::from_fn(|| self.blocks.pop_front()).take(count);
        block_in_place(|| {
            oldest.try_for_each(|block| match block {
                Block::InMemory(bytes, _permit) => {
                    out.extend_from_slice(&bytes);
                    Ok(())
                }
                Block::InFile(offset) => {
                    let start = out.len();
                    out.extend_from_slice(&[0; BLOCK_BYTES]);
                    self.file.read(offset, &mut out[start..])
                }
            })
        })?;
        if self.is_empty() {
            self.blocks = VecDeque::new();
        }
        Ok(())
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        if !self.is_empty() {
            let offsets = self.blocks.drain(..).filter_map(|block| match block {
                Block::InFile(offset) => Some(offset),
                Block::InMemory(..) => None,
            });
            block_in_place(|| self.file.free(offsets));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_that_share_the_file_keep_their_bytes_apart_and_leave_it_empty() {
        let file = SpillFile::create(&[&std::env::temp_dir()]);
        let mut random = fastrand::Rng::with_seed(1);
        let mut queues = [(); 3].map(|()| (Spill::new(file.clone()), Vec::new()));
        for _ in 0..200 {
            let (spill, model) = &mut queues[random.usize(..3)];
            let mut bytes = vec![0; random.usize(..4 * BLOCK_BYTES)];
            random.fill(&mut bytes);
            let whole = bytes.len() / BLOCK_BYTES * BLOCK_BYTES;
            model.extend_from_slice(&bytes[..whole]);
            let rest = bytes[whole..].to_vec();
            assert_eq!(spill.push(&mut bytes, None), whole > 0);
            assert!(bytes == rest);
            let mut out = Vec::new();
            spill.pop(random.usize(..4), &mut out).unwrap();
            assert!(model.starts_with(&out));
            model.drain(..out.len());
            assert_eq!(spill.len(), model.len());
        }
        drop(queues);
        assert_eq!(file.file.as_ref().unwrap().metadata().unwrap().len(), 0);
    }

    #[test]
    fn without_a_file_a_queue_keeps_to_its_fallback_budget() {
        let budget = Arc::new(Semaphore::new(2 * BLOCK_BYTES));
        let mut spill = Spill::new(SpillFile::create(&[]));
        let mut bytes = [[1; BLOCK_BYTES], [2; BLOCK_BYTES], [3; BLOCK_BYTES]].concat();
        assert!(!spill.push(&mut bytes, None));
        assert!(spill.push(&mut bytes, Some(&budget)) && bytes == [3; BLOCK_BYTES]);
        let mut out = Vec::new();
        spill.pop(1, &mut out).unwrap();
        assert!(out == [1; BLOCK_BYTES]);
        assert!(spill.push(&mut bytes, Some(&budget)) && bytes.is_empty());
    }
}
