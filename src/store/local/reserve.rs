//! Reserves disk space in a file, and gives the space to the store's writes when something else
//! fills the disk.
//!
//! The store needs free space even to delete a message. With the reserve, it keeps releasing on a
//! full disk.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;
use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};
use rustix::fs::{FallocateFlags, fallocate};

/// The reserve is large enough for both journals at their largest, and for two checkpoints.
pub const RESERVE_FILE_BYTES: u64 = 128 << 20;
const STEP_BYTES: u64 = 4 << 20;

/// The reserve is a file that has allocated blocks and no content.
#[derive(Debug)]
pub struct Reserve(Mutex<File>);

/// When the disk is full, a write to this file shrinks the [`Reserve`] and tries again.
#[derive(Debug)]
pub struct ReserveBackedFile {
    file: FileBackend,
    reserve: Arc<Reserve>,
}

impl Reserve {
    pub fn new(file: File) -> Self {
        Self(file.into())
    }

    pub fn bytes(&self) -> io::Result<u64> {
        Ok(self.0.lock().metadata()?.len())
    }

    /// Grows the reserve to its full size. Some file systems cannot allocate space in advance, and
    /// on those a full disk ends the process.
    pub fn refill(&self) {
        let _ = fallocate(
            &*self.0.lock(),
            FallocateFlags::empty(),
            0,
            RESERVE_FILE_BYTES,
        );
    }

    pub fn back(self: &Arc<Self>, file: File) -> ReserveBackedFile {
        ReserveBackedFile {
            file: FileBackend::new(file),
            reserve: self.clone(),
        }
    }

    /// Frees one step of the reserve. Returns false if the reserve was already empty.
    fn shrink(&self) -> io::Result<bool> {
        let file = self.0.lock();
        let bytes = file.metadata()?.len();
        file.set_len(bytes.saturating_sub(STEP_BYTES))?;
        Ok(bytes > 0)
    }
}

impl StorageBackend for ReserveBackedFile {
    fn len(&self) -> Result<u64, BackendError> {
        self.file.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.file.set_len(len)
    }

    /// A failed sync is never retried, because the operating system may have dropped the data.
    fn sync_data(&self) -> Result<(), BackendError> {
        self.file.sync_data()
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        loop {
            match self.file.write(offset, data) {
                Err(BackendError::Io(error))
                    if matches!(
                        error.kind(),
                        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                    ) && self.reserve.shrink()? => {}
                outcome => return outcome,
            }
        }
    }
}
