//! Manages the data folder: creates and locks its files, tracks the free space, and replaces the
//! redb file with a smaller copy.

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

/// The store stops accepting messages below this much free space, which leaves enough for the
/// messages in flight and for checkpoints. The reserve counts as free space.
pub const MIN_FREE_BYTES: u64 = 2 * RESERVE_FILE_BYTES;
/// The tables spend about this many bytes on a message, in addition to its row.
const OVERHEAD_BYTES: u64 = 64;
/// The tables are copied to a new file once their size exceeds four times their content by this
/// much.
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
        // A new file's name is durable only once its folder is synced, and the folder's name only
        // once its parent is.
        File::open(path)?.sync_all()?;
        match File::open(path.join("..")) {
            // If the parent is unreadable, someone else set it up, and created the data folder in
            // it.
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

    /// Returns the number of bytes that can still be written: the disk's free space plus the
    /// reserve.
    pub fn writable_bytes(&self) -> io::Result<u64> {
        Ok(self.free_bytes()? + self.reserve.bytes()?)
    }

    /// Refills the reserve if the disk has space for it. Returns true if the disk is nearly full,
    /// or the store has reached its size limit.
    pub fn is_full(&self, totals: (u64, u64)) -> io::Result<bool> {
        let (free, reserve) = (self.free_bytes()?, self.reserve.bytes()?);
        if reserve < RESERVE_FILE_BYTES && free + reserve >= MIN_FREE_BYTES {
            self.reserve.refill();
        }
        let used = used_bytes(totals);
        // The redb file keeps its size when messages leave, so some space inside it is reusable.
        // The estimate allows for pages that are half empty.
        let reusable = self.size_of(TABLES)?.saturating_sub(2 * used);
        Ok(
            free + reserve + reusable.min(RESERVE_FILE_BYTES) < MIN_FREE_BYTES
                || self.max_bytes.is_some_and(|max| used >= max),
        )
    }

    /// Returns true if the tables' file is so much larger than its content that a copy is
    /// worthwhile.
    pub fn is_mostly_empty(&self, totals: (u64, u64)) -> io::Result<bool> {
        Ok(self.size_of(TABLES)? >= 4 * used_bytes(totals) + SLACK_BYTES)
    }

    /// Returns true if the disk has space for a copy of the tables. The copy may use half of the
    /// reserve, and leaves the rest to the journals.
    pub fn has_space_to_copy(&self, totals: (u64, u64)) -> io::Result<bool> {
        Ok(self.writable_bytes()? >= 2 * used_bytes(totals) + RESERVE_FILE_BYTES / 2)
    }

    /// Lets `fill` write tables to a new file. If `fill` returns tables, the new file replaces the
    /// old one.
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

/// Reads the format's number. Returns `None` if the file holds no known number, and an error if the
/// format is newer than this version.
pub fn read_format(mut file: &File) -> Result<Option<u32>, Error> {
    let mut text = Vec::new();
    file.read_to_end(&mut text)?;
    match String::from_utf8_lossy(&text).trim().parse() {
        Ok(known @ FIRST_VERSION..=VERSION) => Ok(Some(known)),
        Ok(newer) if newer > VERSION => Err(Error::Newer(newer)),
        _ => Ok(None),
    }
}

/// Reads the format's number, or writes it if the file is empty. Returns `None` if the number is
/// damaged, and the tables then show the format themselves.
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
