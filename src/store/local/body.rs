//! This file decides where a message's body is stored: in its row, or apart from it under a key.
//!
//! A body of less than a page stays in its row, where it costs no write or read of its own. A
//! larger body is stored once, and its row holds only the key. A retry or a reschedule copies that
//! key into the new row, so neither these nor a listing touch the body. The commit that removes a
//! message also removes its body.

use bytes::Bytes;
use redb::TableDefinition;
use serde::{Deserialize, Serialize};

use super::blobs::{BlobTables, MISSING_PART, has_pieces};
use super::error::Error;

pub const BODIES: BlobTables = BlobTables {
    rests: TableDefinition::new("bodies"),
    pieces: TableDefinition::new("body pieces"),
};

/// Every sequence is below this key, so a search of a damaged file can tell a body from a row.
pub const FIRST_BODY_KEY: u64 = 1 << 63;

/// A row holds one of these. The variants keep their order, and new ones go last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body<Content = Bytes> {
    Inline(Content),
    Apart { key: u64, length: usize },
}

impl Body {
    /// Takes a large body out of the new row that has this sequence. The caller has to store the
    /// returned bytes under the returned key.
    pub fn move_out_if_large(&mut self, sequence: u64) -> Option<(u64, Bytes)> {
        let (key, length) = (key_for(sequence), self.length());
        let content = match self {
            Self::Inline(content) if has_pieces(length) => std::mem::take(content),
            _ => return None,
        };
        *self = Self::Apart { key, length };
        // A slice would keep its whole buffer alive. Bytes that fill their buffer are not copied.
        Some((key, Vec::from(content).into_boxed_slice().into()))
    }

    /// Returns the content. If the body is stored apart, `get` has to find it by its key.
    pub fn load(
        &self,
        get: impl FnOnce(u64) -> Result<Option<Bytes>, Error>,
    ) -> Result<Bytes, Error> {
        match self {
            Self::Inline(content) => Ok(content.clone()),
            Self::Apart { key, length } => get(*key)?
                .filter(|content| content.len() == *length)
                .ok_or(MISSING_PART),
        }
    }

    pub fn length(&self) -> usize {
        match self {
            Self::Inline(content) => content.len(),
            Self::Apart { length, .. } => *length,
        }
    }

    pub fn key(&self) -> Option<u64> {
        match self {
            Self::Inline(_) => None,
            Self::Apart { key, .. } => Some(*key),
        }
    }
}

/// Returns the key of a body that is first stored along with the row of this sequence.
pub fn key_for(sequence: u64) -> u64 {
    FIRST_BODY_KEY | sequence
}
