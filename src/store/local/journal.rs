//! The journal, which makes a commit one write and one fsync.
//!
//! Two files take turns, a generation each. They are overwritten in place, since an fsync that
//! need not record a new length is quicker. A commit is one frame:
//!
//! | Bytes | Field |
//! |---|---|
//! | 8 | tag: the store's secret seed, exclusive-or the generation |
//! | 8 | length of the changes |
//! | 4 | CRC-32 of the frame's offset, the fields above and the changes |
//!
//! Each frame is synced before the next is written. So a bad frame is a commit that never finished,
//! unless a good one follows it. Old bodies lie beyond the last frame, and only the secret keeps one
//! of them from passing for a frame.

use std::ops::Range;

use bytes::Bytes;
use itertools::{Itertools, chain};
use redb::StorageBackend;

use super::Fault;
use super::format::Change;
use crate::encoding;

const HEAD: usize = 20;
/// A file grows in steps of this many bytes.
const STEP: u64 = 1 << 20;
/// A row of this size is written from where it lies, and not copied into the frame first.
const LARGE_ROW_BYTES: usize = 32 << 10;
/// A frame's buffer that grew past this is not kept.
const KEPT_BYTES: usize = 4 << 20;

pub type Files = [Box<dyn StorageBackend>; 2];

pub struct Journal {
    files: Files,
    /// A change takes effect with the next frame, and so belongs just ahead of a rotation.
    pub seed: u64,
    pub generation: u64,
    /// Bytes in this generation.
    pub length: u64,
    /// The length of this generation's file is at least this.
    room: u64,
    frame: Vec<u8>,
    /// Each with its place in `frame`.
    large_rows: Vec<(usize, Bytes)>,
}

impl Journal {
    /// Starts at the beginning of `generation`. [`Self::replay`] moves on to its end.
    pub fn new(files: Files, seed: u64, generation: u64) -> Self {
        Self {
            files,
            seed,
            generation,
            length: 0,
            room: 0,
            frame: vec![0; HEAD],
            large_rows: Vec::new(),
        }
    }

    /// Reads `generation`. If it has any commits, later ones are added behind them.
    pub fn replay(
        &mut self,
        generation: u64,
        mut apply: impl FnMut(Change) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let file = self.file(generation);
        let mut bytes = vec![0; file.len()? as usize];
        file.read(0, &mut bytes)?;
        let tag = self.tag(generation);
        let (mut last, mut end) = (0, 0);
        while let Some(frame) = frame_at(&bytes, end, tag) {
            (last, end) = (end, frame.end);
            let mut rest = &bytes[frame];
            while !rest.is_empty() {
                let change;
                (change, rest) = postcard::take_from_bytes(rest)
                    .map_err(|_| Fault::Damaged("the journal has an unreadable change"))?;
                apply(change)?;
            }
        }
        let mut later = memchr::memmem::find_iter(&bytes[end..], &tag);
        if later.any(|offset| frame_at(&bytes, end + offset, tag).is_some()) {
            return Err(Fault::Damaged("a commit in the journal fails its checksum"));
        }
        if end > 0 {
            // The last commit is about to be built on, and may be in the cache only. If its sync
            // failed, the system has to be given it again before another sync would store it.
            file.write(last as u64, &bytes[last..end])?;
            file.sync_data()?;
            (self.generation, self.length) = (generation, end as u64);
        }
        Ok(())
    }

    /// Adds a change to the commit that is being put together.
    pub fn push(&mut self, change: &Change) {
        match change {
            Change::Add(place, row) if row.len() >= LARGE_ROW_BYTES => {
                let without = Change::Add(*place, Bytes::new());
                encoding::append_head(&mut self.frame, &without, row.len());
                self.large_rows.push((self.frame.len(), row.clone()));
            }
            _ => encoding::append(&mut self.frame, change),
        }
    }

    /// Makes the pushed changes durable. Says whether there were any.
    pub fn commit(&mut self) -> Result<bool, Fault> {
        if self.frame.len() == HEAD {
            return Ok(false);
        }
        let changes: usize = self.parts(HEAD).map(<[u8]>::len).sum();
        let tag = self.tag(self.generation);
        self.frame[..8].copy_from_slice(&tag);
        self.frame[8..16].copy_from_slice(&(changes as u64).to_be_bytes());
        let checksum = checksum(self.length, &self.frame, self.parts(HEAD));
        self.frame[16..HEAD].copy_from_slice(&checksum);

        let end = self.length + (HEAD + changes) as u64;
        if end > self.room {
            self.room = self.file(self.generation).len()?;
        }
        if end > self.room {
            self.room = end.next_multiple_of(STEP);
            self.file(self.generation).set_len(self.room)?;
            // Zeros claim the blocks now, which a hole would leave to each later commit.
            (self.frame).resize(self.frame.len() + (self.room - end) as usize, 0);
        }
        let (file, mut offset) = (self.file(self.generation), self.length);
        for part in self.parts(0).filter(|part| !part.is_empty()) {
            file.write(offset, part)?;
            offset += part.len() as u64;
        }
        file.sync_data()?;
        self.length = end;
        self.large_rows.clear();
        self.frame.truncate(HEAD);
        self.frame.shrink_to(KEPT_BYTES);
        Ok(true)
    }

    /// Turns to the other file, whose generation has to be in the tables by now.
    pub fn rotate(&mut self) -> Result<(), Fault> {
        self.push(&Change::Follows(self.length));
        (self.generation, self.length, self.room) = (self.generation + 1, 0, 0);
        self.commit().map(drop)
    }

    /// The frame from `start` on, with the large rows in their places.
    fn parts(&self, start: usize) -> impl Iterator<Item = &[u8]> {
        let places = self.large_rows.iter().map(|(place, _)| *place);
        let cuts = chain!([start], places, [self.frame.len()]).tuple_windows();
        let rows = self.large_rows.iter().map(|(_, row)| &row[..]);
        (cuts.map(|(from, to)| &self.frame[from..to])).interleave(rows)
    }

    fn file(&self, generation: u64) -> &dyn StorageBackend {
        &*self.files[(generation % 2) as usize]
    }

    fn tag(&self, generation: u64) -> [u8; 8] {
        (self.seed ^ generation).to_be_bytes()
    }
}

/// Where the changes are, if a whole frame with this tag starts at `offset`.
fn frame_at(bytes: &[u8], offset: usize, tag: [u8; 8]) -> Option<Range<usize>> {
    let length = bytes.get(offset..)?.strip_prefix(&tag)?.first_chunk()?;
    let end = (offset + HEAD).checked_add(u64::from_be_bytes(*length).try_into().ok()?)?;
    let frame = bytes.get(offset..end)?;
    let checksum = checksum(offset as u64, frame, [&frame[HEAD..]]);
    (frame[16..HEAD] == checksum).then_some(offset + HEAD..end)
}

fn checksum<'a>(offset: u64, head: &[u8], changes: impl IntoIterator<Item = &'a [u8]>) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&offset.to_be_bytes());
    hasher.update(&head[..16]);
    changes.into_iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_be_bytes()
}
