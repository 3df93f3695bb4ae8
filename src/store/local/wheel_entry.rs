//! This file defines an entry of a timing wheel, which points to one message's row.
//!
//! Each target has a wheel that orders its messages by due time. One more wheel, the *hash index*,
//! finds messages by id or by explicit receipt, and has hashes in the place of times.

use serde::{Deserialize, Serialize};

use crate::store::Position;

/// The hash index is stored under this target id, which no target has.
pub const HASH_INDEX: u64 = 0;
/// A hash has this many bits, so that all hashes fit the first level of a wheel.
pub const HASH_BITS: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    /// This is the due time in milliseconds, or a hash in the hash index.
    pub time: u64,
    pub sequence: u64,
    /// This is the number of bytes that the row and its body take together.
    pub size: u32,
}

impl Entry {
    pub fn position(self) -> Position {
        Position {
            due_ms: self.time,
            sequence: self.sequence,
        }
    }

    /// Returns a bound that sorts ahead of any real entry at `position`.
    pub fn before(position: Position) -> Self {
        Self {
            time: position.due_ms,
            sequence: position.sequence,
            size: 0,
        }
    }

    /// Returns a bound that sorts behind any real entry at `time`.
    pub fn after(time: u64) -> Self {
        Self {
            time,
            sequence: u64::MAX,
            size: u32::MAX,
        }
    }
}
