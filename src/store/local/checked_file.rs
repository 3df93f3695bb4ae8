//! Wraps the redb file, and verifies each page's checksum as redb reads the page.
//!
//! redb stores a checksum for each page, but tests it only when it repairs a file. Given a damaged
//! page, redb may panic, miss a key, follow a reference to an old page, or copy the damage under a
//! new checksum. So this wrapper never gives it a damaged page.
//!
//! redb reaches a page only through its parent. So every page that redb reads was either written
//! since the file was opened, or is referenced by a page that redb has read. In both cases the
//! wrapper has seen what the checksum must be.

use std::io;

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};
use xxhash_rust::xxh3::xxh3_128;

use super::bit_correction::correct_page;
use super::damage_report;
use super::redb_layout::{HEADER_BYTES, Layout, PAGE_BYTES, Page, PageRef, Roots};

/// The low byte of an entry is `UNKNOWN`, or `WRITTEN` for a page that was written since the file
/// was opened, or else `FIRST_LAYOUT` plus the index of the page's layout.
const UNKNOWN: u8 = 0;
const WRITTEN: u8 = 1;
const FIRST_LAYOUT: u8 = 2;

#[derive(Debug)]
pub struct CheckedFile<F> {
    file: F,
    expected: Mutex<ExpectedChecksums>,
    /// This is a copy of the page that lists the tables. During a checkpoint, nothing in the file
    /// could replace that page.
    directory: Mutex<Vec<u8>>,
}

#[derive(Debug, Default)]
struct ExpectedChecksums {
    /// Each 4 KiB of the file has an entry, whose upper 56 bits come from the checksum of the page
    /// that starts there.
    entries: Vec<u64>,
    layouts: Vec<Layout>,
}

impl<F: StorageBackend> CheckedFile<F> {
    pub fn new(file: F) -> Self {
        Self {
            file,
            expected: Mutex::default(),
            directory: Mutex::default(),
        }
    }

    /// Keeps a copy of the list of tables that redb's file `header` points to.
    fn keep_directory(&self, header: &[u8]) -> Result<(), BackendError> {
        if let Some([Some(current), _]) = Roots::of(header)
            && let Some(reference) = current.tables
        {
            let mut page = vec![0; reference.length];
            self.file.read(reference.offset, &mut page)?;
            if Page::new(&page, reference.layout).checksum() == Some(reference.checksum) {
                *self.directory.lock() = page;
            }
        }
        Ok(())
    }

    /// Repairs a damaged page from the copy of the directory, or by correcting one bit. Returns
    /// true if the page is then intact.
    fn restore(&self, page: &mut [u8], is_sound: impl Fn(&[u8]) -> bool) -> bool {
        let directory = self.directory.lock().clone();
        if directory.len() == page.len() && is_sound(&directory) {
            page.copy_from_slice(&directory);
            return true;
        }
        correct_page(page, is_sound)
    }
}

impl ExpectedChecksums {
    fn entry(&mut self, offset: u64) -> &mut u64 {
        let index = offset as usize / PAGE_BYTES;
        if index >= self.entries.len() {
            self.entries.resize(index + 1, UNKNOWN.into());
        }
        &mut self.entries[index]
    }

    fn add_references(&mut self, references: impl IntoIterator<Item = PageRef>) {
        for reference in references {
            let known = self.layouts.iter().position(|it| *it == reference.layout);
            let index = known.unwrap_or_else(|| {
                self.layouts.push(reference.layout);
                self.layouts.len() - 1
            });
            let entry = self.entry(reference.offset);
            if *entry as u8 != WRITTEN {
                *entry = pack(reference.checksum, FIRST_LAYOUT + index as u8);
            }
        }
    }

    /// Returns a page's entry if its checksum is known, with the page's layout unless it was
    /// written since the file was opened.
    fn get(&self, offset: u64) -> Option<(u64, Option<Layout>)> {
        let entry = *self.entries.get(offset as usize / PAGE_BYTES)?;
        let index = (entry as u8).checked_sub(FIRST_LAYOUT);
        let layout = index.map(|index| self.layouts[usize::from(index)]);
        (entry as u8 != UNKNOWN).then_some((entry, layout))
    }
}

impl<F: StorageBackend> StorageBackend for CheckedFile<F> {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let damaged = || io::Error::from(io::ErrorKind::InvalidData);
        self.file.read(offset, out)?;
        if offset < PAGE_BYTES as u64 {
            if offset == 0 && out.len() >= HEADER_BYTES {
                // The current commit comes last, so that its checksums replace those of the older
                // commit.
                let commits = Roots::of(out).ok_or_else(damaged)?.into_iter().rev();
                let references = commits.flatten().flat_map(|it| [it.tables, it.system]);
                self.expected.lock().add_references(references.flatten());
                self.keep_directory(out)?;
            }
            return Ok(());
        }
        let (entry, layout) = self.expected.lock().get(offset).ok_or_else(damaged)?;
        let is_sound = |bytes: &[u8]| {
            let checksum = match layout {
                Some(layout) => Page::new(bytes, layout).checksum(),
                None => Some(xxh3_128(bytes)),
            };
            checksum.is_some_and(|it| pack(it, entry as u8) == entry)
        };
        if !is_sound(out) {
            if !self.restore(out, is_sound) {
                return Err(damaged().into());
            }
            self.file.write(offset, out)?;
            damage_report::log_correction("the tables", offset);
        }
        if let Some(layout) = layout {
            self.expected
                .lock()
                .add_references(Page::new(out, layout).references());
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let entry = pack(xxh3_128(data), WRITTEN);
        *self.expected.lock().entry(offset) = entry;
        self.file.write(offset, data)?;
        match offset {
            0 => self.keep_directory(data),
            _ => Ok(()),
        }
    }

    fn len(&self) -> Result<u64, BackendError> {
        self.file.len()
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.file.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.file.sync_data()
    }
}

fn pack(checksum: u128, kind: u8) -> u64 {
    (checksum as u64) << 8 | u64::from(kind)
}
