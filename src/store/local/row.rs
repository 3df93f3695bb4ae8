//! This file encodes and decodes a row, which is the stored form of one message.
//!
//! A row is keyed by its sequence and never changes: to move a message is to remove its row and add
//! another. In postcard, a row is the target id, the due time, the id, the explicit receipt, the
//! doubt, the envelope and the [`Body`].
//!
//! A row of format 2 ends behind the sixth field, which holds the envelope and the body together.
//! Such a row stays as it is until its message moves or leaves.

use bytes::Bytes;
use redb::TableDefinition;

use super::blobs::BlobTables;
use super::body::Body;
use super::error::Error;
use super::format::{self, Location, UNREADABLE};
use super::hash_seed::Seed;
use super::wheel_entry::Entry;
use crate::message::{Envelope, Receipt, Target};
use crate::store::{Record, Stored};
use crate::stored_encoding::encode;

pub const ROWS: BlobTables = BlobTables {
    rests: TableDefinition::new("rows"),
    pieces: TableDefinition::new("pieces"),
};

#[derive(Clone, Debug)]
pub struct Row {
    pub sequence: u64,
    pub encoded: Bytes,
    pub target_id: u64,
    pub due_ms: u64,
    pub id: Option<Bytes>,
    /// Without an explicit receipt, the receipt is the store's id and the row's sequence.
    pub explicit_receipt: Option<Receipt>,
    pub in_doubt: bool,
    envelope: Bytes,
    pub body: Body,
}

impl Row {
    pub fn new(
        sequence: u64,
        target_id: u64,
        record: Record,
        body: Body,
        explicit_receipt: Option<Receipt>,
        in_doubt: bool,
    ) -> Self {
        let head = (target_id, record.due_ms, &record.id, explicit_receipt);
        Self {
            sequence,
            encoded: encode(&(head, in_doubt, &record.envelope, &body)).into(),
            target_id,
            due_ms: record.due_ms,
            id: record.id,
            explicit_receipt,
            in_doubt,
            envelope: record.envelope,
            body,
        }
    }

    pub fn decode(sequence: u64, encoded: Bytes) -> Result<Self, Error> {
        let ((target_id, due_ms, id, explicit_receipt, in_doubt, envelope), rest) =
            postcard::take_from_bytes(&encoded).or(Err(UNREADABLE))?;
        let envelope = encoded.slice_ref(envelope);
        let (envelope, body) = if rest.is_empty() {
            let (envelope, body) = Envelope::split_legacy_payload(&envelope);
            (envelope, Body::Inline(body))
        } else {
            match format::decode(rest)? {
                Body::Inline(body) => (envelope, Body::Inline(encoded.slice_ref(body))),
                Body::Apart { key, length } => (envelope, Body::Apart { key, length }),
            }
        };
        Ok(Self {
            sequence,
            encoded,
            target_id,
            due_ms,
            id,
            explicit_receipt,
            in_doubt,
            envelope,
            body,
        })
    }

    /// Returns the row's entry in its target's wheel. The size includes a body that is stored
    /// apart, so that the totals and a claim's byte budget count the whole message.
    pub fn entry(&self) -> Entry {
        let apart_bytes = self.body.key().map_or(0, |_| self.body.length());
        Entry {
            time: self.due_ms,
            sequence: self.sequence,
            size: self.encoded.len().saturating_add(apart_bytes) as u32,
        }
    }

    /// Returns true if this is the row that a wheel has at `location`.
    pub fn is_at(&self, location: &Location) -> bool {
        (self.target_id, self.entry()) == (location.target_id, location.entry)
    }

    pub fn location(&self, seed: Seed) -> Location {
        let id_hash = |id| seed.id_hash(self.target_id, Envelope::id_scope_in(&self.envelope), id);
        Location {
            target_id: self.target_id,
            entry: self.entry(),
            hashes: [
                self.id.as_deref().map(id_hash),
                self.explicit_receipt.map(|it| seed.receipt_hash(it)),
            ],
        }
    }

    pub fn receipt(&self, store_id: u64) -> Receipt {
        self.explicit_receipt.unwrap_or(Receipt {
            origin: store_id,
            number: self.sequence,
        })
    }

    /// Returns the message with only the doubt that is written in the row.
    pub fn to_stored(&self, store_id: u64, target: &Target) -> Stored {
        Stored {
            receipt: self.receipt(store_id),
            sequence: self.sequence,
            in_doubt: self.in_doubt,
            record: Record {
                target: target.clone(),
                due_ms: self.due_ms,
                id: self.id.clone(),
                envelope: self.envelope.clone(),
            },
            body_bytes: self.body.length(),
        }
    }
}
