//! The data folder: its files, its lock, and the room that is left.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::ballast::{BALLAST_BYTES, Ballast};
use super::format::{FIRST_VERSION, VERSION};
use super::journal::Files;
use super::{Engine, Fault};
use crate::store::Usage;

/// Holds the format's number, as text. It is also the lock.
const FORMAT: &str = "format";
const TABLES: &str = "store.redb";
const TABLES_COPY: &str = "store.redb.new";
const JOURNALS: [&str; 2] = ["journal.0", "journal.1"];
const BALLAST: &str = "reserve";

/// Left for the messages in flight and for checkpoints. The ballast is part of it.
pub const RESERVE_BYTES: u64 = 2 * BALLAST_BYTES;
/// About what the tables spend on a message, beside its row.
const OVERHEAD_BYTES: u64 = 64;
/// The tables are copied to a new file once they take this much more than four times their content.
const SLACK_BYTES: u64 = 32 << 20;

pub struct Folder {
    path: PathBuf,
    max_bytes: Option<u64>,
    ballast: Arc<Ballast>,
    _lock: File,
}

impl Folder {
    pub fn open(path: &Path, max_bytes: Option<u64>) -> Result<(Self, Engine), Fault> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let lock = private_file(&path.join(FORMAT))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Fault::Locked,
            TryLockError::Error(error) => error.into(),
        })?;
        let format = check_format(&lock)?;
        let ballast = Arc::new(Ballast::new(private_file(&path.join(BALLAST))?));
        let file = |name| private_file(&path.join(name)).map(|file| ballast.cushion(file));
        let (tables, first, second) = (file(TABLES)?, file(JOURNALS[0])?, file(JOURNALS[1])?);
        // A new file's name is durable only once its folder is, and likewise the folder's.
        File::open(path)?.sync_all()?;
        match File::open(path.join("..")) {
            // A parent that hides its names was set up by someone else, with the folder in it.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            parent => parent?.sync_all()?,
        }
        let random = || getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
        let secret = u128::from(random()?) << 64 | u128::from(random()?);
        let journals: Files = [Box::new(first), Box::new(second)];
        let engine = Engine::open(tables, journals, random()?, secret)?;
        if format < VERSION {
            write_format(&lock)?;
        }
        let _ = fs::remove_file(path.join(TABLES_COPY));
        let folder = Self {
            path: path.into(),
            max_bytes,
            ballast,
            _lock: lock,
        };
        Ok((folder, engine))
    }

    pub fn usage(&self) -> io::Result<Usage> {
        let sizes = JOURNALS.iter().chain([&TABLES]).map(|it| self.size_of(it));
        Ok(Usage {
            store_bytes: sizes.sum::<io::Result<_>>()?,
            free_bytes: Some(self.free_bytes()?),
        })
    }

    /// What writes can still take: the disk's free room, and the ballast.
    pub fn room_bytes(&self) -> io::Result<u64> {
        Ok(self.free_bytes()? + self.ballast.bytes()?)
    }

    /// Takes the ballast back if there is room for it, and says whether there is too little left.
    pub fn is_full(&self, engine: &Engine) -> io::Result<bool> {
        let (free, ballast) = (self.free_bytes()?, self.ballast.bytes()?);
        if ballast < BALLAST_BYTES && free + ballast >= RESERVE_BYTES {
            self.ballast.refill();
        }
        let used = used_bytes(engine);
        // The file keeps its size when messages leave, and its pages may be half empty.
        let inside = self.size_of(TABLES)?.saturating_sub(2 * used);
        Ok(free + ballast + inside.min(BALLAST_BYTES) < RESERVE_BYTES
            || self.max_bytes.is_some_and(|max| used >= max))
    }

    /// Gives room back to the disk if the tables are mostly empty, by copying them to a new file.
    /// Nothing else may write to the tables meanwhile. Says false if a copy was given up.
    pub fn shrink(&self, engine: &Engine, go_on: impl Fn(u64) -> bool) -> Result<bool, Fault> {
        let used = used_bytes(engine);
        if self.size_of(TABLES)? < 4 * used + SLACK_BYTES {
            return Ok(true);
        }
        // The copy may borrow half of the reserve, and leaves the rest to the journals.
        if self.room_bytes()? < 2 * used + BALLAST_BYTES / 2 {
            return Ok(false);
        }
        let path = self.path.join(TABLES_COPY);
        let copy = || engine.copy_tables(self.ballast.cushion(private_file(&path)?), go_on);
        let Some(copy) = copy().unwrap_or_else(|fault| {
            tracing::warn!("cannot shrink the store: {fault}");
            None
        }) else {
            let _ = fs::remove_file(path);
            return Ok(false);
        };
        fs::rename(path, self.path.join(TABLES))?;
        File::open(&self.path)?.sync_all()?;
        engine.adopt_tables(copy).map(|()| true)
    }

    fn size_of(&self, name: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.path.join(name))?.blocks() * 512)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.path)?;
        Ok(disk.f_bavail * disk.f_frsize)
    }
}

fn used_bytes(engine: &Engine) -> u64 {
    let (messages, bytes) = engine.totals();
    bytes + messages * OVERHEAD_BYTES
}

fn check_format(file: &File) -> Result<u32, Fault> {
    match io::read_to_string(file)?.trim() {
        "" => Ok(write_format(file).map(|()| VERSION)?),
        text => match text.parse() {
            Ok(known @ FIRST_VERSION..=VERSION) => Ok(known),
            Ok(newer) if newer > VERSION => Err(Fault::Newer(newer)),
            _ => Err(Fault::Damaged("its format file is unreadable")),
        },
    }
}

fn write_format(file: &File) -> io::Result<()> {
    file.write_all_at(format!("{VERSION}\n").as_bytes(), 0)?;
    file.sync_all()
}

fn private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    options.mode(0o600).open(path)
}
