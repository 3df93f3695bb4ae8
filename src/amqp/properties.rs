//! This file reads and writes a message's properties. A property that is not changed is written
//! back byte for byte.

use std::borrow::Cow;

use super::field_table::Table;
use super::primitives::{Malformed, Reader, put_short_string};

/// A `Property` is any property but the headers. Its number is its position on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    ContentType = 0,
    ContentEncoding = 1,
    DeliveryMode = 3,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
    ClusterId,
}

const PROPERTY_COUNT: usize = 14;
const HEADERS_INDEX: usize = 2;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Properties<'a> {
    pub headers: Table<'a>,
    /// The entry at [`HEADERS_INDEX`] records only that a headers table was present, so that an
    /// empty table is written back too.
    fields: [Option<Cow<'a, [u8]>>; PROPERTY_COUNT],
}

impl<'a> Properties<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(bytes);
        let flags = reader.u16()?;
        let mut properties = Self::default();
        for index in (0..PROPERTY_COUNT).filter(|&index| flags & flag(index) != 0) {
            let data = match fixed_width(index) {
                Some(width) => reader.take(width)?,
                None if index == HEADERS_INDEX => {
                    properties.headers = Table::parse(reader.long_string()?)?;
                    &[]
                }
                None => reader.short_string()?,
            };
            properties.fields[index] = Some(data.into());
        }
        Ok(properties)
    }

    /// Returns true if the encoded properties in `bytes` include `property`. Only the flags are
    /// read.
    pub fn has(bytes: &[u8], property: Property) -> bool {
        Reader(bytes)
            .u16()
            .is_ok_and(|flags| flags & flag(property as usize) != 0)
    }

    /// Returns the content of a string property, or the big-endian bytes of a numeric one.
    pub fn get(&self, property: Property) -> Option<&[u8]> {
        self.fields[property as usize].as_deref()
    }

    pub fn set(&mut self, property: Property, data: impl Into<Cow<'a, [u8]>>) {
        self.fields[property as usize] = Some(data.into());
    }

    pub fn take(&mut self, property: Property) -> Option<Cow<'a, [u8]>> {
        self.fields[property as usize].take()
    }

    pub fn all_but_headers(&self) -> impl Iterator<Item = Option<&[u8]>> {
        let others = self
            .fields
            .iter()
            .enumerate()
            .filter(|it| it.0 != HEADERS_INDEX);
        others.map(|(_, field)| field.as_deref())
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(256);
        out.extend_from_slice(&[0, 0]);
        let mut flags = 0;
        for (index, field) in self.fields.iter().enumerate() {
            match field {
                _ if index == HEADERS_INDEX && (field.is_some() || !self.headers.0.is_empty()) => {
                    self.headers.put(&mut out);
                }
                None => continue,
                Some(data) if fixed_width(index).is_some() => out.extend_from_slice(data),
                Some(data) => put_short_string(&mut out, data),
            }
            flags |= flag(index);
        }
        out[..2].copy_from_slice(&flags.to_be_bytes());
        out
    }
}

fn flag(index: usize) -> u16 {
    0x8000 >> index
}

/// Returns the size of the delivery mode, the priority or the timestamp. No other property has a
/// fixed size.
fn fixed_width(index: usize) -> Option<usize> {
    match index {
        3 | 4 => Some(1),
        9 => Some(8),
        _ => None,
    }
}
