//! Parses the pages of a redb file, following redb's `docs/design.md`.
//!
//! The file is a tree of trees. Its header references a directory of tables, the directory
//! references each table's root, and a branch references its children. Each reference includes the
//! checksum of the page that it points to. This module is safe to use on any bytes, and returns
//! `None` where they make no sense.

use std::ops::{Range, RangeInclusive};

use xxhash_rust::xxh3::xxh3_128;

pub const PAGE_BYTES: usize = 4 << 10;
pub const HEADER_BYTES: usize = 320;

const LEAF: u8 = 1;
const BRANCH: u8 = 2;
const REGION_PAGES: u32 = 1 << 20;

/// A layout gives the widths of a tree's keys and values, where those are fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    key: Option<usize>,
    value: Option<usize>,
    /// This is true for a directory, a tree whose values define tables.
    is_directory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageRef {
    pub offset: u64,
    pub length: usize,
    pub checksum: u128,
    pub layout: Layout,
}

/// These references point to the two directories of one redb commit.
pub struct Roots {
    pub tables: Option<PageRef>,
    /// This directory lists redb's internal tables.
    pub system: Option<PageRef>,
}

#[derive(Clone, Copy)]
pub struct Page<'a> {
    bytes: &'a [u8],
    layout: Layout,
}

impl Layout {
    pub const DIRECTORY: Self = Self {
        is_directory: true,
        ..Self::keyed(None)
    };

    /// Returns the layout of a table with this key width. The values in all of xdelay's tables vary
    /// in width.
    pub const fn keyed(key: Option<usize>) -> Self {
        Self {
            key,
            value: None,
            is_directory: false,
        }
    }
}

impl PageRef {
    fn new(number: [u8; 8], checksum: [u8; 16], layout: Layout) -> Self {
        let (number, mask) = (u64::from_le_bytes(number), u64::from(REGION_PAGES) - 1);
        let (order, region) = (number >> 59, number >> 20 & mask);
        let page = 1 + region * u64::from(REGION_PAGES) + ((number & mask >> order) << order);
        Self {
            offset: page * PAGE_BYTES as u64,
            length: PAGE_BYTES << order,
            checksum: u128::from_le_bytes(checksum),
            layout,
        }
    }

    /// Reads the reference to a tree's root, or returns `None` if the tree is empty.
    fn root(bytes: &[u8], flag: usize, at: usize, layout: Layout) -> Option<Self> {
        let reference = Self::new(field(bytes, at)?, field(bytes, at + 8)?, layout);
        (*bytes.get(flag)? != 0).then_some(reference)
    }

    /// Returns the root of the table that a directory's value defines, or `None` if the table is
    /// empty.
    pub fn of_table(definition: &[u8]) -> Option<Self> {
        let width = |at| Some(number(definition, at + 1).filter(|_| definition[at] != 0));
        let layout = Layout {
            key: width(42)?,
            value: width(47)?,
            is_directory: false,
        };
        Self::root(definition, 9, 10, layout)
    }
}

impl Roots {
    /// Reads the roots of the current commit and of the other commit from the file's header. A
    /// commit whose checksum is wrong is `None`. The whole result is `None` unless the file has the
    /// page and region sizes that xdelay uses.
    pub fn of(header: &[u8]) -> Option<[Option<Self>; 2]> {
        let header = header.get(..HEADER_BYTES)?;
        let sizes = [12, 16, 20].map(|at| number(header, at));
        let commit = |index: u8| {
            let slot = &header[64 + 128 * usize::from(index & 1)..][..128];
            (xxh3_128(&slot[..112]).to_le_bytes() == slot[112..]).then(|| Self {
                tables: PageRef::root(slot, 1, 8, Layout::DIRECTORY),
                system: PageRef::root(slot, 2, 40, Layout::DIRECTORY),
            })
        };
        (sizes == [PAGE_BYTES, 0, REGION_PAGES as usize].map(Some))
            .then(|| [header[9], !header[9]].map(commit))
    }
}

impl<'a> Page<'a> {
    pub fn new(bytes: &'a [u8], layout: Layout) -> Self {
        Self { bytes, layout }
    }

    pub fn is_leaf(self) -> bool {
        self.bytes.first() == Some(&LEAF)
    }

    /// Returns the offset at which the page's content ends. The first 4 KiB of a large page are
    /// enough to compute it.
    pub fn end(self) -> Option<usize> {
        let last = self.count().checked_sub(1)?;
        match *self.bytes.first()? {
            LEAF => self.value_end(last),
            BRANCH => {
                let ends = 8 + 24 * (self.count() + 1);
                match self.layout.key {
                    Some(width) => Some(ends + width * self.count()),
                    None => number(self.bytes, ends + 4 * last),
                }
            }
            _ => None,
        }
    }

    pub fn checksum(self) -> Option<u128> {
        Some(xxh3_128(self.bytes.get(..self.end()?)?))
    }

    /// Returns the byte ranges of each key and its value, if the page is a leaf.
    pub fn pairs(self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let count = if self.is_leaf() { self.count() } else { 0 };
        (0..count).filter_map(move |index| {
            let (key, value) = match index.checked_sub(1) {
                Some(before) => (self.key_end(before)?, self.value_end(before)?),
                None => (self.keys_start(), self.key_end(count - 1)?),
            };
            let (key, value) = (key..self.key_end(index)?, value..self.value_end(index)?);
            self.bytes.get(key.clone())?;
            self.bytes.get(value.clone())?;
            Some((key, value))
        })
    }

    /// Returns the children of a branch in order, except those that cannot have a key whose first
    /// eight bytes are in the range.
    pub fn children(self, keys: RangeInclusive<u64>) -> impl DoubleEndedIterator<Item = PageRef> {
        let is_branch = self.bytes.first() == Some(&BRANCH);
        let count = if is_branch { self.count() + 1 } else { 0 };
        // No key of a child is above the separator of the same index. The last child has none.
        let separator = move |index: usize| {
            let width = self
                .layout
                .key
                .filter(|width| *width >= 8 && index + 1 < count)?;
            field(self.bytes, 8 + 24 * count + width * index).map(u64::from_be_bytes)
        };
        let may_have_keys = move |index: &usize| {
            let (before, last) = (index.checked_sub(1).and_then(separator), separator(*index));
            before.is_none_or(|it| it <= *keys.end()) && last.is_none_or(|it| it >= *keys.start())
        };
        (0..count).filter(may_have_keys).filter_map(move |index| {
            let number = field(self.bytes, 8 + 16 * count + 8 * index)?;
            let checksum = field(self.bytes, 8 + 16 * index)?;
            Some(PageRef::new(number, checksum, self.layout))
        })
    }

    /// Returns every page that this page references: a branch's children, or the table roots in a
    /// directory's leaf.
    pub fn references(self) -> impl Iterator<Item = PageRef> {
        let definitions = self.layout.is_directory.then(|| self.pairs());
        let table = move |(_, value)| PageRef::of_table(&self.bytes[value]);
        self.children(0..=u64::MAX)
            .chain(definitions.into_iter().flatten().filter_map(table))
    }

    fn count(self) -> usize {
        field(self.bytes, 2).map_or(0, |it| u16::from_le_bytes(it).into())
    }

    /// Returns the size of a leaf's list of end offsets, for its keys or for its values. A fixed
    /// `width` needs no list.
    fn list_bytes(self, width: Option<usize>) -> usize {
        width.map_or(4 * self.count(), |_| 0)
    }

    fn keys_start(self) -> usize {
        4 + self.list_bytes(self.layout.key) + self.list_bytes(self.layout.value)
    }

    fn key_end(self, index: usize) -> Option<usize> {
        match self.layout.key {
            Some(width) => Some(self.keys_start() + width * (index + 1)),
            None => number(self.bytes, 4 + 4 * index),
        }
    }

    fn value_end(self, index: usize) -> Option<usize> {
        match self.layout.value {
            Some(width) => Some(self.key_end(self.count() - 1)? + width * (index + 1)),
            None => number(self.bytes, 4 + self.list_bytes(self.layout.key) + 4 * index),
        }
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    field(bytes, at).map(|it| u32::from_le_bytes(it) as usize)
}
