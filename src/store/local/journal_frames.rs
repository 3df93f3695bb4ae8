//! The frames of a journal. A commit is one frame:
//!
//! | Bytes | Field |
//! |---|---|
//! | 8 | tag: the store's secret seed, exclusive-or the generation |
//! | 8 | length of the changes |
//! | 4 | CRC-32 of the frame's offset, the fields above and the changes |
//!
//! From format 3 on, the last change is a [`Change::Check`] of the others.
//!
//! Each frame is synced before the next is written. So a bad frame is a commit that never finished,
//! unless a good one follows it or it is known to have been synced. Old bodies lie beyond the last
//! frame, and only the secret keeps one of them from passing for a frame.

use std::ops::Range;

use itertools::chain;
use xxhash_rust::xxh3::Xxh3Default;

use super::bit_correction::correct;
use super::checksum::locate_flipped_bit;
use super::error::Error;
use super::format::Change;
use crate::encoding::encode;

pub const HEAD_BYTES: usize = 20;
/// The size of an encoded [`Change::Check`].
const CHECK_BYTES: usize = 9;

pub type Tag = [u8; 8];

/// One generation, as it was read from its file.
#[derive(Default)]
pub struct Generation {
    pub bytes: Vec<u8>,
    /// The good frames, each with its head.
    pub frames: Vec<Range<usize>>,
    /// The frames in which a flipped bit was corrected.
    pub corrected: Vec<Range<usize>>,
    /// The generation is known to have been at least this long.
    pub synced: usize,
    /// The size of a bad frame behind the last good one.
    pub unfinished_bytes: usize,
}

impl Generation {
    pub fn parse(bytes: Vec<u8>, tag: Tag, synced: usize) -> Self {
        let mut contents = Self {
            bytes,
            synced,
            ..Self::default()
        };
        let (bytes, mut start) = (&mut contents.bytes, 0);
        loop {
            if frame_at(bytes, start, tag).is_none() && correct_frame(bytes, start, tag) {
                contents.corrected.extend(frame_at(bytes, start, tag));
            }
            let later = memchr::memmem::find_iter(&bytes[start..], &tag);
            let mut starts = chain([start], later.map(|offset| start + offset));
            let Some(frame) = starts.find_map(|start| frame_at(bytes, start, tag)) else {
                break;
            };
            start = frame.end;
            contents.frames.push(frame);
        }
        if bytes[start..].starts_with(&tag) {
            contents.unfinished_bytes = claimed_end(bytes, start).unwrap_or(bytes.len()) - start;
        }
        contents
    }

    pub fn end(&self) -> usize {
        self.frames.last().map_or(0, |frame| frame.end)
    }

    /// Whether it has every commit that finished.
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

pub fn check<'a>(changes: impl IntoIterator<Item = &'a [u8]>) -> Change {
    let mut hasher = Xxh3Default::new();
    changes.into_iter().for_each(|part| hasher.update(part));
    Change::Check(hasher.digest().to_be_bytes())
}

fn frame_at(bytes: &[u8], start: usize, tag: Tag) -> Option<Range<usize>> {
    let end = claimed_end(bytes, start).filter(|_| bytes[start..].starts_with(&tag))?;
    (difference(bytes, start..end) == 0).then_some(start..end)
}

/// Where a frame ends by its head, if the file is that long.
fn claimed_end(bytes: &[u8], start: usize) -> Option<usize> {
    let length = u64::from_be_bytes(*bytes.get(start + 8..)?.first_chunk()?);
    let end = (start + HEAD_BYTES).checked_add(length.try_into().ok()?)?;
    (end <= bytes.len()).then_some(end)
}

/// The bits in which a frame's checksum is wrong.
fn difference(bytes: &[u8], frame: Range<usize>) -> u32 {
    let (offset, (head, changes)) = (frame.start as u64, bytes[frame].split_at(HEAD_BYTES));
    let stored = head.last_chunk().map_or(0, |it| u32::from_be_bytes(*it));
    stored ^ checksum(offset, head, [changes])
}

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
