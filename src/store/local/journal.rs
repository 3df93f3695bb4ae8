//! Writes and replays the journal, which makes a commit one write and one fsync.
//!
//! A generation is the commits that go into one checkpoint. Two files take turns, with one
//! generation each. They are overwritten in place, since an fsync that need not record a new length
//! is quicker. [`super::journal_frames`] describes their format.
//!
//! A journal whose last frames are wiped out looks like a shorter journal. So a third file records
//! where the synced frames end. That file is never synced, and may lag behind after a power cut.
//!
//! Invariants:
//! - A generation's frames follow each other from offset 0, without gaps.
//! - A frame is synced before the next frame is written.
//! - A frame holds exactly one commit, so a rotation never finds changes that are not committed.
//! - No commit follows a failed commit.
//! - Generations are replayed in the order in which they were written.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use itertools::{Itertools, chain};
use redb::StorageBackend;

use super::checksum::{CHECKSUM_BYTES, verify, with_checksum};
use super::damage_report;
use super::error::Error;
use super::format::{self, Change, Header};
use super::hash_seed::Seed;
use super::journal_frames::{self, Generation, HEAD_BYTES, Tag};
use crate::stored_encoding;

/// A journal file grows in steps of this many bytes.
const GROWTH_BYTES: u64 = 1 << 20;
/// A body of at least this size is written from its own buffer, and is not copied into the frame
/// first.
const LARGE_BODY_BYTES: usize = 32 << 10;
/// After a commit, the frame's buffer shrinks to at most this size.
const KEPT_BYTES: usize = 4 << 20;

pub type JournalFiles = [Box<dyn StorageBackend>; 2];

pub struct Journal {
    files: JournalFiles,
    end_file: Option<File>,
    seed: u64,
    /// This is false for format 2, whose frames have no [`Change::Check`].
    has_checks: bool,
    pub generation: u64,
    /// The current generation has this many bytes, and the next frame is written at this offset.
    pub length: u64,
    /// This holds the error of a commit that failed. That commit's changes may still be in `frame`.
    pub failure: Option<String>,
    /// The current generation's file is at least this long.
    file_length: u64,
    frame: Vec<u8>,
    /// Each large body is paired with the offset in `frame` at which it belongs.
    large_bodies: Vec<(usize, Bytes)>,
}

impl Journal {
    /// Creates a journal on these files. The caller must call [`Self::follow`] before it reads or
    /// writes.
    pub fn new(files: JournalFiles, end_file: Option<File>) -> Self {
        Self {
            files,
            end_file,
            seed: 0,
            has_checks: false,
            generation: 0,
            length: 0,
            failure: None,
            file_length: 0,
            frame: vec![0; HEAD_BYTES],
            large_bodies: Vec::new(),
        }
    }

    /// Positions the journal at the start of the generation that follows the tables with this
    /// `header`. [`Self::replay`] then moves to that generation's end.
    pub fn follow(&mut self, header: &Header, seed: Option<Seed>) {
        (self.seed, self.has_checks) = (header.id, false);
        self.generation = header.generation + 1;
        seed.inspect(|seed| self.use_seed(*seed));
    }

    /// Tags frames with this seed from the next frame on. A generation has one tag, so a journal
    /// that has frames must rotate next.
    pub fn use_seed(&mut self, seed: Seed) {
        (self.seed, self.has_checks) = (seed.journal, true);
    }

    /// Calls [`Self::follow`], and returns true if the journal holds the generation that follows
    /// these tables, or has never been used.
    pub fn continues(&mut self, header: &Header, seed: Option<Seed>) -> Result<bool, Error> {
        self.follow(header, seed);
        let is_unused = self.generation == 1 && self.generations()?.is_empty();
        Ok(is_unused || !self.read(self.generation)?.frames.is_empty())
    }

    pub fn file_bytes(&self) -> Result<u64, Error> {
        Ok(self.files[0].len()? + self.files[1].len()?)
    }

    /// Returns the generation of the first frame in each file that has one.
    pub fn generations(&self) -> Result<Vec<u64>, Error> {
        let tags = [self.first_tag(0)?, self.first_tag(1)?].map(u64::from_be_bytes);
        let tags = tags.into_iter().filter(|tag| *tag != 0);
        Ok(tags.map(|tag| tag ^ self.seed).collect())
    }

    pub fn read(&self, generation: u64) -> Result<Generation, Error> {
        let (tag, other) = (self.tag(generation), generation ^ 1);
        // A salvage that lacks the seed cannot tell odd generations from even ones, so the tag
        // chooses the file.
        let file = self.file(match self.first_tag(other)? == tag {
            true => other,
            false => generation,
        });
        let mut bytes = vec![0; file.len()? as usize];
        file.read(0, &mut bytes)?;
        let synced = match self.read_end() {
            Some((last, length)) if last == generation => length as usize,
            end => end.is_some_and(|(last, _)| last > generation).into(),
        };
        Ok(Generation::parse(bytes, tag, synced))
    }

    /// Passes each change of `generation` to `apply`. If that generation has any commits, later
    /// commits are appended to it.
    pub fn replay(
        &mut self,
        generation: u64,
        mut apply: impl FnMut(Change) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (scanned, file) = (self.read(generation)?, self.file(generation));
        if !scanned.is_complete() {
            return Err(Error::Damaged("a part of its journal is missing"));
        }
        debug_assert!(
            scanned.frames.is_empty() || generation >= self.generation,
            "a generation is replayed after a later one"
        );
        for frame in &scanned.frames {
            scanned.changes(frame).try_for_each(|it| apply(it?))?;
        }
        if scanned.unfinished_bytes > 0 {
            tracing::warn!(
                bytes = scanned.unfinished_bytes,
                "discarded the end of the journal, a commit that never finished"
            );
        }
        // New commits will build on the last one, which may be only in the page cache. If its sync
        // failed, another sync stores it only after it has been written again.
        if let Some(last) = scanned.frames.last() {
            for frame in scanned.corrected.iter().chain([last]) {
                file.write(frame.start as u64, &scanned.bytes[frame.clone()])?;
            }
            file.sync_data()?;
            (self.generation, self.length) = (generation, last.end as u64);
        }
        scanned
            .corrected
            .iter()
            .for_each(|it| damage_report::log_correction("the journal", it.start as u64));
        Ok(())
    }

    /// Adds a change to the next commit.
    pub fn push(&mut self, change: &Change) {
        match change {
            Change::AddBody(key, body) if body.len() >= LARGE_BODY_BYTES => {
                let without = Change::AddBody(*key, Bytes::new());
                stored_encoding::append_head(&mut self.frame, &without, body.len());
                self.large_bodies.push((self.frame.len(), body.clone()));
            }
            _ => stored_encoding::append(&mut self.frame, change),
        }
    }

    /// Makes the pushed changes durable. Returns true if there were any.
    pub fn commit(&mut self) -> Result<bool, Error> {
        debug_assert!(self.failure.is_none(), "a commit follows a failed commit");
        if self.frame.len() == HEAD_BYTES {
            return Ok(false);
        }
        if self.has_checks {
            self.push(&journal_frames::check(self.parts(HEAD_BYTES)));
        }
        let changes: usize = self.parts(HEAD_BYTES).map(<[u8]>::len).sum();
        let tag = self.tag(self.generation);
        self.frame[..8].copy_from_slice(&tag);
        self.frame[8..16].copy_from_slice(&(changes as u64).to_be_bytes());
        let checksum = journal_frames::checksum(self.length, &self.frame, self.parts(HEAD_BYTES));
        self.frame[16..HEAD_BYTES].copy_from_slice(&checksum.to_be_bytes());

        let end = self.length + (HEAD_BYTES + changes) as u64;
        if end > self.file_length {
            self.file_length = self.file(self.generation).len()?;
        }
        if end > self.file_length {
            self.file_length = end.next_multiple_of(GROWTH_BYTES);
            self.file(self.generation).set_len(self.file_length)?;
            // Writing zeros allocates the new blocks at once. With a hole, each later commit would
            // have to allocate its own.
            self.frame
                .resize(self.frame.len() + (self.file_length - end) as usize, 0);
        }
        let (file, mut offset) = (self.file(self.generation), self.length);
        for part in self.parts(0).filter(|part| !part.is_empty()) {
            file.write(offset, part)?;
            offset += part.len() as u64;
        }
        debug_assert!(
            (end..=self.file_length).contains(&offset),
            "a frame was cut short, or ends beyond its file"
        );
        file.sync_data()?;
        self.length = end;
        self.write_end();
        self.large_bodies.clear();
        self.frame.truncate(HEAD_BYTES);
        self.frame.shrink_to(KEPT_BYTES);
        Ok(true)
    }

    /// Starts the next generation in the other file. The generation that this overwrites must
    /// already be in the tables.
    pub fn rotate(&mut self) -> Result<(), Error> {
        debug_assert!(
            self.frame.len() == HEAD_BYTES,
            "a rotation would move uncommitted changes to the next generation"
        );
        self.push(&Change::Follows(self.length));
        (self.generation, self.length, self.file_length) = (self.generation + 1, 0, 0);
        self.commit().map(drop)
    }

    /// Returns the pieces of the frame from offset `start` on, with the large bodies inserted where
    /// they belong.
    fn parts(&self, start: usize) -> impl Iterator<Item = &[u8]> {
        let offsets = self.large_bodies.iter().map(|(location, _)| *location);
        let cuts = chain!([start], offsets, [self.frame.len()]).tuple_windows();
        let bodies = self.large_bodies.iter().map(|(_, body)| &body[..]);
        cuts.map(|(from, to)| &self.frame[from..to])
            .interleave(bodies)
    }

    fn file(&self, generation: u64) -> &dyn StorageBackend {
        &*self.files[(generation % 2) as usize]
    }

    fn tag(&self, generation: u64) -> Tag {
        (self.seed ^ generation).to_be_bytes()
    }

    /// Returns the tag at the start of the generation's file, or zeros if the file is empty.
    fn first_tag(&self, generation: u64) -> Result<Tag, Error> {
        let (file, mut tag) = (self.file(generation), Tag::default());
        if file.len()? >= tag.len() as u64 {
            file.read(0, &mut tag)?;
        }
        Ok(tag)
    }

    /// Records where the synced frames end. A failed write is ignored, because it leaves an older
    /// end, which is still a true lower bound.
    fn write_end(&self) {
        if let Some(file) = &self.end_file {
            let end = [self.generation, self.length].map(u64::to_be_bytes);
            let _ = file.write_all_at(&with_checksum(&self.tag(0), end.as_flattened()), 0);
        }
    }

    /// Returns the generation and length that [`Self::write_end`] recorded. The checksum covers the
    /// seed, so a record from another store is ignored.
    fn read_end(&self) -> Option<(u64, u64)> {
        let mut checksummed = [0; 16 + CHECKSUM_BYTES];
        self.end_file
            .as_ref()?
            .read_exact_at(&mut checksummed, 0)
            .ok()?;
        let end: [[u8; 8]; 2] = format::decode(verify(&self.tag(0), &checksummed).ok()?).ok()?;
        Some(end.map(u64::from_be_bytes).into())
    }
}
