//! This file simulates a disk with a page cache, which fails at a chosen step.
//!
//! The disk promises only that a sector is written whole or not at all, and that a sync which
//! succeeds has stored the writes since the last one.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::{fmt, io};

use fastrand::Rng;
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

const SECTOR: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Any part of what was not synced is lost.
    PowerCut,
    /// The process ends, and the cache lives on.
    Kill,
    /// One write stops short, or one sync fails. As on Linux, the cache then still shows what
    /// that sync dropped, and the next one does not try again.
    WriteError,
    ReadError,
}

#[derive(Clone)]
pub struct Disk(Arc<Mutex<State>>);

struct State {
    rng: Rng,
    files: [Contents; 3],
    /// This is the next fault, with the number of steps that come before it.
    planned: Option<(Fault, usize)>,
    struck: Option<Fault>,
    meanwhile: Option<Box<dyn FnOnce() + Send>>,
    transferred: Transferred,
}

#[derive(Default, Hash)]
struct Contents {
    cached: Vec<u8>,
    stored: Vec<u8>,
    dirty: BTreeSet<usize>,
}

/// This counts the bytes that were read and written, over all files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transferred {
    pub read: usize,
    pub written: usize,
}

pub struct File(Disk, usize);

impl Disk {
    pub fn new(rng: Rng) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng,
            files: Default::default(),
            planned: None,
            struck: None,
            meanwhile: None,
            transferred: Transferred::default(),
        })))
    }

    pub fn file(&self, number: usize) -> File {
        File(self.clone(), number)
    }

    pub fn plan(&self, fault: Option<(Fault, usize)>) {
        self.0.lock().planned = fault;
    }

    pub fn has_struck(&self) -> bool {
        self.0.lock().struck.is_some()
    }

    /// Runs `work` as the next write begins, as another thread might.
    pub fn during_write(&self, work: Option<Box<dyn FnOnce() + Send>>) {
        self.0.lock().meanwhile = work;
    }

    /// Prepares the disk for the next process. Returns the fault that the last process met.
    pub fn recover(&self) -> Option<Fault> {
        let state = &mut *self.0.lock();
        if state.struck == Some(Fault::PowerCut) {
            for file in &mut state.files {
                file.write_back_some(&mut state.rng);
                file.cached.clone_from(&file.stored);
            }
        }
        state.struck.take()
    }

    /// Returns the bytes that were read and written while `work` ran.
    pub fn measure(&self, work: impl FnOnce()) -> Transferred {
        self.0.lock().transferred = Transferred::default();
        work();
        self.0.lock().transferred
    }

    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.0.lock().files.hash(&mut hasher);
        hasher.finish()
    }
}

impl State {
    fn alive(&self) -> io::Result<()> {
        match self.struck {
            Some(Fault::PowerCut | Fault::Kill) => Err(io::Error::other("the process is gone")),
            _ => Ok(()),
        }
    }

    /// Counts a step towards the planned fault.
    fn step(&mut self, is_read: bool) -> io::Result<()> {
        match &mut self.planned {
            Some((fault, _)) if is_read != (*fault == Fault::ReadError) => {}
            Some((_, steps @ 1..)) => *steps -= 1,
            Some(_) => {
                self.struck = self.planned.take().map(|(fault, _)| fault);
                return Err(io::Error::other("a simulated fault"));
            }
            None => {}
        }
        Ok(())
    }
}

impl Contents {
    fn write_back(&mut self, keep: impl FnMut(&usize) -> bool) {
        for sector in std::mem::take(&mut self.dirty).into_iter().filter(keep) {
            let end = ((sector + 1) * SECTOR).min(self.stored.len().min(self.cached.len()));
            let range = (sector * SECTOR).min(end)..end;
            self.stored[range.clone()].copy_from_slice(&self.cached[range]);
        }
    }

    fn write_back_some(&mut self, rng: &mut Rng) {
        if rng.bool() {
            resize(&mut self.stored, self.cached.len());
        }
        let share = [0.0, 0.1, 0.5, 0.9, 1.0][rng.usize(..5)];
        self.write_back(|_| rng.f64() < share);
    }

    fn touch(&mut self, start: usize, end: usize) {
        self.dirty.extend(start / SECTOR..end.div_ceil(SECTOR));
    }
}

impl StorageBackend for File {
    fn len(&self) -> Result<u64, BackendError> {
        let state = self.0.0.lock();
        state.alive()?;
        Ok(state.files[self.1].cached.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let mut state = self.0.0.lock();
        state.alive()?;
        state.step(true)?;
        state.transferred.read += out.len();
        let range = offset as usize..offset as usize + out.len();
        let bytes = state.files[self.1].cached.get(range);
        out.copy_from_slice(bytes.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        let mut state = self.0.0.lock();
        state.alive()?;
        state.step(false)?;
        let (file, length) = (&mut state.files[self.1], length as usize);
        file.touch(file.cached.len(), length.min(file.stored.len()));
        resize(&mut file.cached, length);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let state = &mut *self.0.0.lock();
        state.alive()?;
        let result = state.step(false);
        let file = &mut state.files[self.1];
        if result.is_ok() {
            resize(&mut file.stored, file.cached.len());
            file.write_back(|_| true);
        } else if state.struck == Some(Fault::WriteError) {
            file.write_back_some(&mut state.rng);
        }
        Ok(result?)
    }

    fn write(&self, offset: u64, mut bytes: &[u8]) -> Result<(), BackendError> {
        let meanwhile = self.0.0.lock().meanwhile.take();
        meanwhile.into_iter().for_each(|work| work());
        let state = &mut *self.0.0.lock();
        state.alive()?;
        let (result, start) = (state.step(false), offset as usize);
        if result.is_err() {
            let end = (start + state.rng.usize(..=bytes.len())) / SECTOR * SECTOR;
            bytes = &bytes[..end.saturating_sub(start)];
        }
        state.transferred.written += bytes.len();
        let (file, end) = (&mut state.files[self.1], start + bytes.len());
        if end > file.cached.len() {
            resize(&mut file.cached, end);
        }
        file.cached[start..end].copy_from_slice(bytes);
        file.touch(start, end);
        Ok(result?)
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "file {}", self.1)
    }
}

/// `Vec::resize` goes byte by byte in a debug build.
fn resize(bytes: &mut Vec<u8>, length: usize) {
    bytes.truncate(length);
    bytes.extend_from_slice(&vec![0; length - bytes.len()]);
}
