//! Reads a redb file without redb, and skips any damage in it. This module never writes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
use redb::StorageBackend;

use super::bit_correction::correct_page;
use super::checksum::{CHECKSUM_BYTES, verify};
use super::error::Error;
use super::redb_layout::{HEADER_BYTES, Layout, PAGE_BYTES, Page, PageRef, Roots};

/// A search assumes that no page is larger than this. Rows are cut into pieces of half this size.
const SEARCHED_PAGE_MAX: usize = 512 << 10;
/// Trying to correct a page takes milliseconds, so the reader stops trying once this many pages
/// have proved uncorrectable.
const CORRECTIONS_MAX: usize = 32;

/// A directory maps the name of each table that is not empty to the table's root.
pub type Directory = BTreeMap<Bytes, PageRef>;

pub struct RawReader<'a> {
    file: &'a dyn StorageBackend,
    length: u64,
    /// This map holds the offset and length of each damaged page that was met.
    damaged: RefCell<BTreeMap<u64, usize>>,
    /// This counter rises each time that a walk has to skip something.
    gaps: Cell<u64>,
    /// These branches had a flipped bit, which takes too long to find again for each lookup of a
    /// body.
    corrected: RefCell<BTreeMap<(u64, u128), Bytes>>,
}

/// This type holds a key and its value, without the value's checksum.
pub struct KeyValue {
    pub key: Bytes,
    pub value: Bytes,
    /// The value starts at this offset in the file.
    pub offset: u64,
    pub is_sound: bool,
    /// This is true if a walk has found damage in the page that holds the value.
    pub is_in_damaged_page: bool,
}

impl<'a> RawReader<'a> {
    pub fn new(file: &'a dyn StorageBackend) -> Result<Self, Error> {
        Ok(Self {
            file,
            length: file.len()?,
            damaged: RefCell::default(),
            gaps: Cell::new(0),
            corrected: RefCell::default(),
        })
    }

    /// Reads `length` bytes at `offset`, or fewer if the file ends first.
    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.length.saturating_sub(offset).min(length as u64) as usize];
        if !bytes.is_empty() {
            self.file.read(offset, &mut bytes)?;
        }
        Ok(bytes)
    }

    /// Runs `read`, and returns its result together with true if its walks skipped nothing.
    pub fn track_gaps<T>(
        &self,
        read: impl FnOnce() -> Result<T, Error>,
    ) -> Result<(T, bool), Error> {
        let before = self.gaps.get();
        Ok((read()?, self.gaps.get() == before))
    }

    pub fn damaged_pages(&self) -> BTreeMap<u64, usize> {
        self.damaged.borrow().clone()
    }

    /// Returns the directory that the file's header points to, if both are intact. A directory is
    /// always a single leaf.
    pub fn directory(&self) -> Result<Option<Directory>, Error> {
        let Some([Some(current), _]) = Roots::of(&self.read(0, HEADER_BYTES)?) else {
            self.note_gap(0, PAGE_BYTES);
            return Ok(None);
        };
        let page = current
            .tables
            .map(|reference| self.page(reference))
            .transpose()?;
        Ok(page.flatten().map(|page| directory_in(&page)))
    }

    /// Returns every directory in the file, including those of old commits.
    pub fn search_directories(&self) -> Result<Vec<Directory>, Error> {
        let mut found = Vec::new();
        self.search_leaves(Layout::DIRECTORY, |_, page| {
            found.extend(Some(directory_in(&page)).filter(|it| it.contains_key(&b"meta"[..])));
        })?;
        Ok(found)
    }

    /// Returns the intact pairs of a table, in key order. They are current, because verified
    /// references lead to them.
    pub fn walk(&self, root: Option<PageRef>) -> impl Iterator<Item = Result<KeyValue, Error>> {
        self.walk_range(root, 0..=u64::MAX)
    }

    /// Walks a table like [`Self::walk`], but skips the leaves that cannot have a key whose first
    /// eight bytes are in the range.
    pub fn walk_range(
        &self,
        root: Option<PageRef>,
        keys: RangeInclusive<u64>,
    ) -> impl Iterator<Item = Result<KeyValue, Error>> {
        let (mut references, mut pairs) = (Vec::from_iter(root), Vec::new().into_iter());
        std::iter::from_fn(move || {
            loop {
                if let Some(pair) = pairs.next() {
                    return Some(Ok(pair));
                }
                let reference = references.pop()?;
                let page = match self.page(reference) {
                    Ok(page) => page.unwrap_or_default(),
                    Err(error) => return Some(Err(error)),
                };
                references.extend(
                    Page::new(&page, reference.layout)
                        .children(keys.clone())
                        .rev(),
                );
                let mut all =
                    Vec::from_iter(self.pairs_in(&page, reference.offset, reference.layout));
                if all.iter().any(|pair| !pair.is_sound) {
                    self.note_gap(reference.offset, reference.length);
                    all.retain(|pair| pair.is_sound);
                }
                pairs = all.into_iter();
            }
        })
    }

    /// Visits every pair in the file that has this layout. Many of them come from pages that are no
    /// longer in use.
    pub fn search(&self, layout: Layout, mut visit: impl FnMut(KeyValue)) -> Result<(), Error> {
        self.search_leaves(layout, |offset, page| {
            self.pairs_in(&page, offset, layout).for_each(&mut visit);
        })
    }

    fn search_leaves(
        &self,
        layout: Layout,
        mut visit: impl FnMut(u64, Bytes),
    ) -> Result<(), Error> {
        for offset in (0..self.length).step_by(PAGE_BYTES) {
            let start = self.read(offset, PAGE_BYTES)?;
            let page = Page::new(&start, layout);
            match page.end().filter(|_| page.is_leaf()) {
                Some(end) if (PAGE_BYTES..=SEARCHED_PAGE_MAX).contains(&end) => {
                    visit(offset, self.read(offset, end)?.into());
                }
                Some(_) => visit(offset, start.into()),
                None => {}
            }
        }
        Ok(())
    }

    fn page(&self, reference: PageRef) -> Result<Option<Bytes>, Error> {
        let key = (reference.offset, reference.checksum);
        if let Some(page) = self.corrected.borrow().get(&key) {
            return Ok(Some(page.clone()));
        }
        let mut bytes = self.read(reference.offset, reference.length)?;
        let is_sound =
            |it: &[u8]| Page::new(it, reference.layout).checksum() == Some(reference.checksum);
        let may_correct = || {
            let damaged = self.damaged.borrow();
            damaged.len() < CORRECTIONS_MAX && !damaged.contains_key(&reference.offset)
        };
        if is_sound(&bytes) {
            return Ok(Some(bytes.into()));
        }
        if may_correct() && correct_page(&mut bytes, is_sound) {
            if !Page::new(&bytes, reference.layout).is_leaf() {
                self.corrected
                    .borrow_mut()
                    .insert(key, bytes.clone().into());
            }
            return Ok(Some(bytes.into()));
        }
        self.note_gap(reference.offset, reference.length);
        Ok(None)
    }

    fn pairs_in(
        &self,
        page: &Bytes,
        offset: u64,
        layout: Layout,
    ) -> impl Iterator<Item = KeyValue> {
        let is_in_damaged_page = self.damaged.borrow().contains_key(&offset);
        let pair = move |(key, checksummed): (Range<usize>, Range<usize>)| {
            let is_sound = verify(&page[key.clone()], &page[checksummed.clone()]).is_ok();
            KeyValue {
                key: page.slice(key),
                offset: offset + checksummed.start as u64,
                value: page.slice(
                    checksummed.start..checksummed.end - checksummed.len().min(CHECKSUM_BYTES),
                ),
                is_sound,
                is_in_damaged_page,
            }
        };
        Page::new(page, layout).pairs().map(pair)
    }

    fn note_gap(&self, offset: u64, length: usize) {
        self.damaged.borrow_mut().insert(offset, length);
        self.gaps.update(|gaps| gaps + 1);
    }
}

fn directory_in(page: &Bytes) -> Directory {
    let table = |(name, definition): (Range<usize>, Range<usize>)| {
        Some((page.slice(name), PageRef::of_table(&page[definition])?))
    };
    Page::new(page, Layout::DIRECTORY)
        .pairs()
        .filter_map(table)
        .collect()
}
