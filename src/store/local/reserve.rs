//! Room on the disk that is set aside for when something else fills it.
//!
//! A store needs room even to delete. With this in hand it goes on releasing on a full disk.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;
use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};
use rustix::fs::{FallocateFlags, fallocate};

/// Enough for both journals at their largest, and for two checkpoints.
pub const RESERVE_FILE_BYTES: u64 = 128 << 20;
const STEP_BYTES: u64 = 4 << 20;

/// A file with no content.
#[derive(Debug)]
pub struct Reserve(Mutex<File>);

/// A file whose writes take room from the ballast when the disk has none.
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

    /// Some file systems cannot set room aside. There, a full disk ends the process.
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

    /// Says whether there was anything left to give up.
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

    /// Never tried again: after a failed sync, the system may have dropped the data.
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
