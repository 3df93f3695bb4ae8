//! Defers all writes to the redb file, in memory, until the store is known to be intact.
//!
//! redb writes to a file as it opens it, and repairs what it can by going back one commit. In a
//! damaged store, that would destroy data that an operator may need.

use std::sync::Arc;

use parking_lot::RwLock;
use redb::{BackendError, StorageBackend};

#[derive(Clone, Debug)]
pub struct DeferredWrites {
    file: Arc<dyn StorageBackend>,
    /// This list holds the deferred operations in order, and is `None` once they have been applied.
    deferred: Arc<RwLock<Option<Vec<FileOperation>>>>,
}

#[derive(Debug)]
enum FileOperation {
    Write(u64, Vec<u8>),
    SetLen(u64),
    Sync,
}

impl DeferredWrites {
    pub fn new(file: impl StorageBackend) -> Self {
        Self {
            file: Arc::new(file),
            deferred: Arc::new(Some(Vec::new()).into()),
        }
    }

    /// Applies the deferred operations to the file. Later operations go to the file directly.
    pub fn apply(&self) -> Result<(), BackendError> {
        let mut deferred = self.deferred.write();
        for operation in deferred.iter().flatten() {
            match operation {
                FileOperation::Write(offset, data) => self.file.write(*offset, data)?,
                FileOperation::SetLen(len) => self.file.set_len(*len)?,
                FileOperation::Sync => self.file.sync_data()?,
            }
        }
        *deferred = None;
        Ok(())
    }

    /// Defers an operation and returns true, or returns false if operations are no longer deferred.
    fn defer(&self, operation: impl FnOnce() -> FileOperation) -> bool {
        let mut deferred = self.deferred.write();
        deferred
            .as_mut()
            .map(|deferred| deferred.push(operation()))
            .is_some()
    }
}

impl StorageBackend for DeferredWrites {
    fn len(&self) -> Result<u64, BackendError> {
        let deferred = self.deferred.read();
        let set = deferred
            .iter()
            .flatten()
            .rev()
            .find_map(|operation| match operation {
                FileOperation::SetLen(len) => Some(*len),
                _ => None,
            });
        set.map_or_else(|| self.file.len(), Ok)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        if self.deferred.read().is_none() {
            return self.file.read(offset, out);
        }
        let end = offset.saturating_add(out.len() as u64);
        if end > self.len()? {
            return Err(std::io::Error::from(std::io::ErrorKind::UnexpectedEof).into());
        }
        let index = |position: u64| (position.clamp(offset, end) - offset) as usize;
        let (on_disk, beyond) = out.split_at_mut(index(self.file.len()?));
        if !on_disk.is_empty() {
            self.file.read(offset, on_disk)?;
        }
        beyond.fill(0);
        for operation in self.deferred.read().iter().flatten() {
            match operation {
                FileOperation::Write(start, data) => {
                    let overlap = &mut out[index(*start)..index(start + data.len() as u64)];
                    let skipped = (offset.saturating_sub(*start) as usize).min(data.len());
                    overlap.copy_from_slice(&data[skipped..][..overlap.len()]);
                }
                FileOperation::SetLen(len) => out[index(*len)..].fill(0),
                FileOperation::Sync => {}
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        match self.defer(|| FileOperation::SetLen(len)) {
            true => Ok(()),
            false => self.file.set_len(len),
        }
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        match self.defer(|| FileOperation::Sync) {
            true => Ok(()),
            false => self.file.sync_data(),
        }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        match self.defer(|| FileOperation::Write(offset, data.into())) {
            true => Ok(()),
            false => self.file.write(offset, data),
        }
    }
}
