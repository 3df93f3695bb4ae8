//! The journal, which makes a commit one write and one fsync.
//!
//! Two files take turns, a generation each. They are overwritten in place, since an fsync that
//! need not record a new length is quicker. [`super::journal_frames`] has their format.
//!
//! A journal whose last frames are wiped out looks like a shorter one. So a third file notes where
//! the synced frames end. It is never synced, and so may lag behind after a power cut.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use itertools::{Itertools, chain};
use redb::StorageBackend;

use super::checksum::{CHECKSUM_BYTES, verify, with_checksum};
use super::damage_report;
use super::error::Error;
use super::format::{self, Change, Header};
use super::journal_frames::{self, Generation, HEAD_BYTES, Tag};
use super::seed::Seed;
use crate::encoding;

/// A file grows in steps of this many bytes.
const GROWTH_BYTES: u64 = 1 << 20;
/// A body of this size is written from where it lies, and not copied into the frame first.
const LARGE_BODY_BYTES: usize = 32 << 10;
/// A frame's buffer that grew past this is not kept.
const KEPT_BYTES: usize = 4 << 20;

pub type JournalFiles = [Box<dyn StorageBackend>; 2];

pub struct Journal {
    files: JournalFiles,
    end_file: Option<File>,
    seed: u64,
    /// Format 2 has no [`Change::Check`].
    has_checks: bool,
    pub generation: u64,
    /// Bytes in this generation.
    pub length: u64,
    /// The error of a commit that broke off. Its changes may still be in `frame`.
    pub failure: Option<String>,
    /// The length of this generation's file is at least this.
    file_length: u64,
    frame: Vec<u8>,
    /// Each with its place in `frame`.
    large_bodies: Vec<(usize, Bytes)>,
}

impl Journal {
    /// [`Self::follow`] comes next.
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

    /// Turns to the start of the generation behind these tables. [`Self::replay`] moves on to its end.
    pub fn follow(&mut self, header: &Header, seed: Option<Seed>) {
        (self.seed, self.has_checks) = (header.id, false);
        self.generation = header.generation + 1;
        seed.inspect(|seed| self.use_seed(*seed));
    }

    /// It takes effect with the next frame, and so belongs just ahead of a rotation.
    pub fn use_seed(&mut self, seed: Seed) {
        (self.seed, self.has_checks) = (seed.journal, true);
    }

    /// Follows these tables, and says whether their next generation is there.
    pub fn continues(&mut self, header: &Header, seed: Option<Seed>) -> Result<bool, Error> {
        self.follow(header, seed);
        let is_unused = self.generation == 1 && self.generations()?.is_empty();
        Ok(is_unused || !self.read(self.generation)?.frames.is_empty())
    }

    pub fn file_bytes(&self) -> Result<u64, Error> {
        Ok(self.files[0].len()? + self.files[1].len()?)
    }

    /// The generations that the files start with.
    pub fn generations(&self) -> Result<Vec<u64>, Error> {
        let tags = [self.first_tag(0)?, self.first_tag(1)?].map(u64::from_be_bytes);
        let tags = tags.into_iter().filter(|tag| *tag != 0);
        Ok(tags.map(|tag| tag ^ self.seed).collect())
    }

    pub fn read(&self, generation: u64) -> Result<Generation, Error> {
        let (tag, other) = (self.tag(generation), generation ^ 1);
        // Without the seed, a salvage cannot tell odd generations from even ones.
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

    /// Applies `generation`. If it has any commits, later ones are added behind them.
    pub fn replay(
        &mut self,
        generation: u64,
        mut apply: impl FnMut(Change) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (contents, file) = (self.read(generation)?, self.file(generation));
        if !contents.is_complete() {
            return Err(Error::Damaged("a part of its journal is missing"));
        }
        for frame in &contents.frames {
            contents.changes(frame).try_for_each(|it| apply(it?))?;
        }
        if contents.unfinished_bytes > 0 {
            tracing::warn!(
                bytes = contents.unfinished_bytes,
                "discarded the end of the journal, a commit that never finished"
            );
        }
        // The last commit is about to be built on, and may be in the cache only. If its sync
        // failed, the system has to be given it again before another sync would store it.
        if let Some(last) = contents.frames.last() {
            for frame in contents.corrected.iter().chain([last]) {
                file.write(frame.start as u64, &contents.bytes[frame.clone()])?;
            }
            file.sync_data()?;
            (self.generation, self.length) = (generation, last.end as u64);
        }
        contents
            .corrected
            .iter()
            .for_each(|it| damage_report::log_correction("the journal", it.start as u64));
        Ok(())
    }

    /// Adds a change to the commit that is being put together.
    pub fn push(&mut self, change: &Change) {
        match change {
            Change::AddBody(key, body) if body.len() >= LARGE_BODY_BYTES => {
                let without = Change::AddBody(*key, Bytes::new());
                encoding::append_head(&mut self.frame, &without, body.len());
                self.large_bodies.push((self.frame.len(), body.clone()));
            }
            _ => encoding::append(&mut self.frame, change),
        }
    }

    /// Makes the pushed changes durable. Says whether there were any.
    pub fn commit(&mut self) -> Result<bool, Error> {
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
            // Zeros claim the blocks now, which a hole would leave to each later commit.
            self.frame
                .resize(self.frame.len() + (self.file_length - end) as usize, 0);
        }
        let (file, mut offset) = (self.file(self.generation), self.length);
        for part in self.parts(0).filter(|part| !part.is_empty()) {
            file.write(offset, part)?;
            offset += part.len() as u64;
        }
        file.sync_data()?;
        self.length = end;
        self.write_end();
        self.large_bodies.clear();
        self.frame.truncate(HEAD_BYTES);
        self.frame.shrink_to(KEPT_BYTES);
        Ok(true)
    }

    /// Turns to the other file, whose generation has to be in the tables by now.
    pub fn rotate(&mut self) -> Result<(), Error> {
        self.push(&Change::Follows(self.length));
        (self.generation, self.length, self.file_length) = (self.generation + 1, 0, 0);
        self.commit().map(drop)
    }

    /// The frame from `start` on, with the large bodies in their places.
    fn parts(&self, start: usize) -> impl Iterator<Item = &[u8]> {
        let places = self.large_bodies.iter().map(|(place, _)| *place);
        let cuts = chain!([start], places, [self.frame.len()]).tuple_windows();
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

    /// Zeros if the generation's file is empty.
    fn first_tag(&self, generation: u64) -> Result<Tag, Error> {
        let (file, mut tag) = (self.file(generation), Tag::default());
        if file.len()? >= tag.len() as u64 {
            file.read(0, &mut tag)?;
        }
        Ok(tag)
    }

    /// A failure leaves an older end, which is still true.
    fn write_end(&self) {
        if let Some(file) = &self.end_file {
            let end = [self.generation, self.length].map(u64::to_be_bytes);
            let _ = file.write_all_at(&with_checksum(&self.tag(0), end.as_flattened()), 0);
        }
    }

    /// The seal ties it to the seed, so that the end of another store's journal does not count.
    fn read_end(&self) -> Option<(u64, u64)> {
        let mut sealed = [0; 16 + CHECKSUM_BYTES];
        self.end_file.as_ref()?.read_exact_at(&mut sealed, 0).ok()?;
        let end: [[u8; 8]; 2] = format::decode(verify(&self.tag(0), &sealed).ok()?).ok()?;
        Some(end.map(u64::from_be_bytes).into())
    }
}
