//! Defines the format of the journal's frames, and parses the frames of one generation.
//!
//! Each commit is one frame, which consists of this head followed by the commit's changes:
//!
//! | Bytes | Field |
//! |---|---|
//! | 8 | tag: the store's secret seed, exclusive-or the generation |
//! | 8 | length of the changes |
//! | 4 | CRC-32 of the frame's offset, the fields above and the changes |
//!
//! From format 3 on, the last change is a [`Change::Check`] of the other changes.
//!
//! Each frame is synced before the next is written. So an invalid frame is a commit that never
//! finished, unless an intact frame follows it or it is known to have been synced. Old message
//! bodies lie beyond the last frame, and only the secret seed keeps such a body from passing for a
//! frame.

use std::ops::Range;

use itertools::chain;
use xxhash_rust::xxh3::Xxh3Default;

use super::bit_correction::correct;
use super::checksum::locate_flipped_bit;
use super::error::Error;
use super::format::Change;
use crate::stored_encoding::encode;

pub const HEAD_BYTES: usize = 20;
/// An encoded [`Change::Check`] has this size.
const CHECK_BYTES: usize = 9;

pub type Tag = [u8; 8];

/// This type holds one generation of the journal, as it was read from its file.
#[derive(Default)]
pub struct Generation {
    pub bytes: Vec<u8>,
    /// These ranges of `bytes` are the intact frames, including their heads.
    pub frames: Vec<Range<usize>>,
    /// A flipped bit was corrected in each of these frames.
    pub corrected: Vec<Range<usize>>,
    /// The generation is known to have been at least this long.
    pub synced: usize,
    /// This is the size of the invalid frame that follows the last intact frame, or zero.
    pub unfinished_bytes: usize,
}

impl Generation {
    pub fn parse(bytes: Vec<u8>, tag: Tag, synced: usize) -> Self {
        let mut generation = Self {
            bytes,
            synced,
            ..Self::default()
        };
        let (bytes, mut start) = (&mut generation.bytes, 0);
        loop {
            if frame_at(bytes, start, tag).is_none() && correct_frame(bytes, start, tag) {
                generation.corrected.extend(frame_at(bytes, start, tag));
            }
            let later = memchr::memmem::find_iter(&bytes[start..], &tag);
            let mut starts = chain([start], later.map(|offset| start + offset));
            let Some(frame) = starts.find_map(|start| frame_at(bytes, start, tag)) else {
                break;
            };
            start = frame.end;
            generation.frames.push(frame);
        }
        if bytes[start..].starts_with(&tag) {
            generation.unfinished_bytes = claimed_end(bytes, start).unwrap_or(bytes.len()) - start;
        }
        generation
    }

    pub fn end(&self) -> usize {
        self.frames.last().map_or(0, |frame| frame.end)
    }

    /// Returns true if the intact frames include every commit that finished.
    pub fn is_complete(&self) -> bool {
        let length: usize = self.frames.iter().map(Range::len).sum();
        length == self.end() && length >= self.synced
    }

    pub fn changes(&self, frame: &Range<usize>) -> impl Iterator<Item = Result<Change, Error>> {
        let mut rest = &self.bytes[frame.start + HEAD_BYTES..frame.end];
        std::iter::from_fn(move || {
            let taken = (!rest.is_empty()).then(|| postcard::take_from_bytes(rest))?;
            rest = taken.as_ref().map_or(&[], |(_, rest)| rest);
            let unreadable = Error::Damaged("the journal has an unreadable change");
            Some(taken.map(|(change, _)| change).or(Err(unreadable)))
        })
    }
}

pub fn checksum<'a>(offset: u64, head: &[u8], changes: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&offset.to_be_bytes());
    hasher.update(&head[..16]);
    changes.into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}

/// Returns the second checksum of a frame's changes, which confirms a bit correction.
pub fn check<'a>(changes: impl IntoIterator<Item = &'a [u8]>) -> Change {
    let mut hasher = Xxh3Default::new();
    changes.into_iter().for_each(|part| hasher.update(part));
    Change::Check(hasher.digest().to_be_bytes())
}

fn frame_at(bytes: &[u8], start: usize, tag: Tag) -> Option<Range<usize>> {
    let end = claimed_end(bytes, start).filter(|_| bytes[start..].starts_with(&tag))?;
    (difference(bytes, start..end) == 0).then_some(start..end)
}

/// Returns the end that the frame's head states, unless that lies beyond the file.
fn claimed_end(bytes: &[u8], start: usize) -> Option<usize> {
    let length = u64::from_be_bytes(*bytes.get(start + 8..)?.first_chunk()?);
    let end = (start + HEAD_BYTES).checked_add(length.try_into().ok()?)?;
    (end <= bytes.len()).then_some(end)
}

/// Returns the exclusive-or of a frame's stored and computed checksums.
fn difference(bytes: &[u8], frame: Range<usize>) -> u32 {
    let (offset, (head, changes)) = (frame.start as u64, bytes[frame].split_at(HEAD_BYTES));
    let stored = head.last_chunk().map_or(0, |it| u32::from_be_bytes(*it));
    stored ^ checksum(offset, head, [changes])
}

/// Corrects one flipped bit in the frame at `start`. Returns true if the frame is then intact.
fn correct_frame(bytes: &mut [u8], start: usize, tag: Tag) -> bool {
    let Some(&found) = bytes
        .get(start..start + HEAD_BYTES)
        .and_then(<[u8]>::first_chunk)
    else {
        return false;
    };
    let wrong = u64::from_le_bytes(found) ^ u64::from_le_bytes(tag);
    let suspects = match wrong.count_ones() {
        0 => {
            let in_changes = claimed_end(bytes, start).and_then(|end| {
                locate_flipped_bit(difference(bytes, start..end), end - start - HEAD_BYTES)
            });
            Vec::from_iter(chain(
                in_changes.map(|bit| 8 * HEAD_BYTES + bit),
                64..8 * HEAD_BYTES,
            ))
        }
        1 => vec![wrong.trailing_zeros() as usize],
        _ => return false,
    };
    let is_sound = |bytes: &[u8]| {
        frame_at(bytes, start, tag).is_some_and(|frame| {
            let changes = &bytes[start + HEAD_BYTES..frame.end];
            let (changes, last) = changes.split_at(changes.len().saturating_sub(CHECK_BYTES));
            encode(&check([changes])) == last
        })
    };
    correct(bytes, suspects.iter().map(|bit| 8 * start + bit), is_sound)
}
