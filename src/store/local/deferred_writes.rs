//! Opening a file without changing it, until the store has proved sound.
//!
//! redb writes as it opens, and repairs what it can by going back a commit. On a damaged store
//! that would destroy what an operator may need.

use std::sync::Arc;

use parking_lot::RwLock;
use redb::{BackendError, StorageBackend};

#[derive(Clone, Debug)]
pub struct DeferredWrites {
    file: Arc<dyn StorageBackend>,
    /// What has been held back, in order. `None` once the file has passed.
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

    /// Carries out what was held back, and from now on everything at once.
    pub fn apply(&self) -> Result<(), BackendError> {
        let mut held = self.deferred.write();
        for step in held.iter().flatten() {
            match step {
                FileOperation::Write(offset, data) => self.file.write(*offset, data)?,
                FileOperation::SetLen(len) => self.file.set_len(*len)?,
                FileOperation::Sync => self.file.sync_data()?,
            }
        }
        *held = None;
        Ok(())
    }

    fn defer(&self, step: impl FnOnce() -> FileOperation) -> bool {
        let mut held = self.deferred.write();
        held.as_mut().map(|held| held.push(step())).is_some()
    }
}

impl StorageBackend for DeferredWrites {
    fn len(&self) -> Result<u64, BackendError> {
        let held = self.deferred.read();
        let set = held.iter().flatten().rev().find_map(|step| match step {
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
        for step in self.deferred.read().iter().flatten() {
            match step {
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
