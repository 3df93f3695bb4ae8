//! The data folder: its files, its lock, and the room that is left.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::damage_report;
use super::error::Error;
use super::files::{FORMAT, JOURNAL_END, JOURNALS, RESERVE, TABLES, TABLES_COPY, private_file};
use super::format::{FIRST_VERSION, VERSION};
use super::journal::Journal;
use super::reserve::{RESERVE_FILE_BYTES, Reserve, ReserveBackedFile};
use super::tables::Tables;
use crate::store::DiskUsage;

/// Left for the messages in flight and for checkpoints. The ballast is part of it.
pub const MIN_FREE_BYTES: u64 = 2 * RESERVE_FILE_BYTES;
/// About what the tables spend on a message, beside its row.
const OVERHEAD_BYTES: u64 = 64;
/// The tables are copied to a new file once they take this much more than four times their content.
const SLACK_BYTES: u64 = 32 << 20;

pub struct Folder {
    path: PathBuf,
    max_bytes: Option<u64>,
    reserve: Arc<Reserve>,
    lock: File,
    /// This is false until the format file names the current format.
    is_format_current: bool,
}

impl Folder {
    pub fn open(path: &Path, max_bytes: Option<u64>) -> Result<Self, Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let lock = private_file(&path.join(FORMAT))?;
        lock.try_lock()?;
        let format = check_format(&lock, path)?;
        for name in [TABLES, JOURNALS[0], JOURNALS[1], JOURNAL_END] {
            private_file(&path.join(name))?;
        }
        let folder = Self {
            path: path.into(),
            max_bytes,
            reserve: Reserve::new(private_file(&path.join(RESERVE))?).into(),
            lock,
            is_format_current: format == Some(VERSION),
        };
        // A new file's name is durable only once its folder is, and likewise the folder's.
        File::open(path)?.sync_all()?;
        match File::open(path.join("..")) {
            // A parent that hides its names was set up by someone else, with the folder in it.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            parent => parent?.sync_all()?,
        }
        let _ = fs::remove_file(path.join(TABLES_COPY));
        Ok(folder)
    }

    /// Writes the current format's number to the format file, once the store has opened in it.
    pub fn update_format(&self) -> io::Result<()> {
        match self.is_format_current {
            true => Ok(()),
            false => write_format(&self.lock),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn tables_path(&self) -> PathBuf {
        self.path.join(TABLES)
    }

    pub fn usage(&self) -> io::Result<DiskUsage> {
        let sizes = JOURNALS.iter().chain([&TABLES]).map(|it| self.size_of(it));
        Ok(DiskUsage {
            store_bytes: sizes.sum::<io::Result<_>>()?,
            free_bytes: Some(self.free_bytes()?),
            damaged_messages: damage_report::damaged_messages(&self.path),
            repairs: damage_report::repairs(),
        })
    }

    /// What writes can still take: the disk's free room, and the ballast.
    pub fn writable_bytes(&self) -> io::Result<u64> {
        Ok(self.free_bytes()? + self.reserve.bytes()?)
    }

    /// Takes the ballast back if there is room for it, and says whether there is too little left.
    pub fn is_full(&self, totals: (u64, u64)) -> io::Result<bool> {
        let (free, ballast) = (self.free_bytes()?, self.reserve.bytes()?);
        if ballast < RESERVE_FILE_BYTES && free + ballast >= MIN_FREE_BYTES {
            self.reserve.refill();
        }
        let used = used_bytes(totals);
        // The file keeps its size when messages leave, and its pages may be half empty.
        let inside = self.size_of(TABLES)?.saturating_sub(2 * used);
        Ok(
            free + ballast + inside.min(RESERVE_FILE_BYTES) < MIN_FREE_BYTES
                || self.max_bytes.is_some_and(|max| used >= max),
        )
    }

    /// Returns true if the tables' file is so much larger than its content that a copy is worthwhile.
    pub fn is_mostly_empty(&self, totals: (u64, u64)) -> io::Result<bool> {
        Ok(self.size_of(TABLES)? >= 4 * used_bytes(totals) + SLACK_BYTES)
    }

    /// A copy may borrow half of the ballast, and leaves the rest to the journals.
    pub fn has_space_to_copy(&self, totals: (u64, u64)) -> io::Result<bool> {
        Ok(self.writable_bytes()? >= 2 * used_bytes(totals) + RESERVE_FILE_BYTES / 2)
    }

    /// Puts the tables that `fill` writes to a new file, if it gives any, in the place of the old.
    pub fn replace_tables(
        &self,
        fill: impl FnOnce(ReserveBackedFile) -> Result<Option<Tables>, Error>,
    ) -> Result<Option<Tables>, Error> {
        let path = self.path.join(TABLES_COPY);
        let filled = match self.file(TABLES_COPY) {
            Ok(file) => fill(file),
            Err(error) => {
                tracing::warn!("cannot make a new file for the store: {error}");
                Ok(None)
            }
        };
        if matches!(filled, Ok(Some(_))) {
            fs::rename(path, self.tables_path())?;
            File::open(&self.path)?.sync_all()?;
        } else {
            let _ = fs::remove_file(path);
        }
        filled
    }

    pub fn journal(&self) -> io::Result<Journal> {
        let [first, second] = JOURNALS.map(|name| self.file(name));
        let end = private_file(&self.path.join(JOURNAL_END))?;
        Ok(Journal::new(
            [Box::new(first?), Box::new(second?)],
            Some(end),
        ))
    }

    pub fn file(&self, name: &str) -> io::Result<ReserveBackedFile> {
        Ok(self.reserve.back(private_file(&self.path.join(name))?))
    }

    fn size_of(&self, name: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.path.join(name))?.blocks() * 512)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::statvfs(&self.path)?;
        Ok(disk.f_bavail * disk.f_frsize)
    }
}

fn used_bytes((messages, bytes): (u64, u64)) -> u64 {
    bytes + messages * OVERHEAD_BYTES
}

/// `None` if the file names no format.
pub fn read_format(mut file: &File) -> Result<Option<u32>, Error> {
    let mut text = Vec::new();
    file.read_to_end(&mut text)?;
    match String::from_utf8_lossy(&text).trim().parse() {
        Ok(known @ FIRST_VERSION..=VERSION) => Ok(Some(known)),
        Ok(newer) if newer > VERSION => Err(Error::Newer(newer)),
        _ => Ok(None),
    }
}

/// `None` if the file is damaged. The tables then tell the format themselves.
fn check_format(file: &File, folder: &Path) -> Result<Option<u32>, Error> {
    match (read_format(file)?, file.metadata()?.len()) {
        (None, 0) => Ok(write_format(file).map(|()| Some(VERSION))?),
        (None, 2) if folder.join(TABLES).exists() => Ok(None),
        (None, _) => Err(Error::Damaged("its format file is unreadable")),
        (known, _) => Ok(known),
    }
}

fn write_format(file: &File) -> io::Result<()> {
    file.write_all_at(format!("{VERSION}\n").as_bytes(), 0)?;
    file.sync_all()
}
