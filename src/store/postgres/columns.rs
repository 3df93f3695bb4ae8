//! This file converts between the tables' columns and the store's types.

use bytes::Bytes;
use tokio_postgres::Row;

use super::PgError;
use crate::message::{Receipt, Target};
use crate::store::{Position, Record, Stored, runs};

/// A query of `xdelay.messages AS m` selects these columns first, for [`Metadata::read`].
macro_rules! metadata {
    () => {
        "m.sequence, m.target, m.due_ms, m.origin, m.number, m.holder, m.in_doubt, m.delay_id,
        m.routing_key, octet_length(m.envelope), octet_length(m.body)"
    };
}

/// This subquery finds the message whose receipt is `wanted.origin` and `wanted.number`. Most
/// messages still have the sequence that their number came from, so only the others need an index
/// by receipt.
macro_rules! by_receipt {
    () => {
        "((SELECT * FROM xdelay.messages WHERE sequence = wanted.number
            AND number = sequence AND origin = wanted.origin LIMIT 1)
        UNION ALL (SELECT * FROM xdelay.messages WHERE number = wanted.number
            AND number <> sequence AND origin = wanted.origin LIMIT 1))"
    };
}

pub(super) use {by_receipt, metadata};

/// This is the index of the first column after those of [`metadata`].
pub const AFTER_METADATA: usize = 11;

/// The metadata is a message's row without the envelope and the body.
#[derive(Clone, Debug)]
pub struct Metadata {
    pub sequence: u64,
    /// This is the `number` of the target's row.
    pub target: i64,
    pub due_ms: u64,
    pub receipt: Receipt,
    /// This member has claimed the message. The claim is open only if the member is also the
    /// target's holder.
    pub holder: Option<i32>,
    pub in_doubt: bool,
    pub id: Option<Bytes>,
    /// This is the scope of the id, which a row has only while the message holds its id.
    pub routing_key: Option<Bytes>,
    pub envelope_bytes: usize,
    pub body_bytes: usize,
}

impl Metadata {
    pub fn read(row: &Row) -> Result<Self, PgError> {
        Ok(Self {
            sequence: unsigned(row, 0)?,
            target: row.try_get(1)?,
            due_ms: unsigned(row, 2)?,
            receipt: Receipt {
                origin: unsigned(row, 3)?,
                number: unsigned(row, 4)?,
            },
            holder: row.try_get(5)?,
            in_doubt: row.try_get(6)?,
            id: bytes(row, 7)?,
            routing_key: bytes(row, 8)?,
            envelope_bytes: row.try_get::<_, i32>(9)? as usize,
            body_bytes: row.try_get::<_, i32>(10)? as usize,
        })
    }

    pub fn size(&self) -> usize {
        self.envelope_bytes + self.body_bytes
    }

    pub fn position(&self) -> Position {
        Position {
            due_ms: self.due_ms,
            sequence: self.sequence,
        }
    }

    pub fn is_superseded(&self) -> bool {
        self.id.is_some() && self.routing_key.is_none()
    }

    pub fn may_be_sent(&self) -> bool {
        self.in_doubt || self.holder.is_some()
    }

    /// Returns the target's number, the routing key and the id, if the message holds an id.
    pub fn held_id(&self) -> Option<(i64, Bytes, Bytes)> {
        Some((self.target, self.routing_key.clone()?, self.id.clone()?))
    }

    pub fn stored(&self, target: Target, envelope: Bytes) -> Stored {
        Stored {
            body_bytes: self.body_bytes,
            receipt: self.receipt,
            sequence: self.sequence,
            in_doubt: self.may_be_sent(),
            record: Record {
                target,
                due_ms: self.due_ms,
                id: self.id.clone(),
                envelope: match self.is_superseded() {
                    true => runs::without_schedule(envelope),
                    false => envelope,
                },
            },
        }
    }
}

/// Converts a time or a count, and saturates so that the order is kept. The parts of a receipt are
/// cast instead, which keeps their bits.
pub fn bigint(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub fn unsigned(row: &Row, column: usize) -> Result<u64, PgError> {
    Ok(row.try_get::<_, i64>(column)? as u64)
}

pub fn bytes(row: &Row, column: usize) -> Result<Option<Bytes>, PgError> {
    let value: Option<&[u8]> = row.try_get(column)?;
    Ok(value.map(Bytes::copy_from_slice))
}

/// Reads a target, whose vhost is in `column` and whose exchange is in the next column.
pub fn target(row: &Row, column: usize) -> Result<Target, PgError> {
    let name = |column| str::from_utf8(row.try_get(column)?).map_err(|_| PgError::damaged());
    Ok(Target::new(name(column)?, name(column + 1)?))
}

/// Collects one field of each item, as an array parameter for `unnest`.
pub fn array<'a, T, U>(items: &'a [T], field: impl FnMut(&'a T) -> U) -> Vec<U> {
    items.iter().map(field).collect()
}
