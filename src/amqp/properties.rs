//! A message's properties, which are written back byte for byte unless they are changed.

use std::borrow::Cow;

use super::field_table::Table;
use super::reader::{Malformed, Reader, put_short_string};

/// The properties beside the headers, numbered by their place on the wire.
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
    /// At [`HEADERS_INDEX`] this only records that there was a table, since it may have been empty.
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

    /// Whether encoded properties have this one, without reading the others.
    pub fn has(bytes: &[u8], property: Property) -> bool {
        Reader(bytes)
            .u16()
            .is_ok_and(|flags| flags & flag(property as usize) != 0)
    }

    /// A string's content, or a number's big-endian bytes.
    pub fn get(&self, property: Property) -> Option<&[u8]> {
        self.fields[property as usize].as_deref()
    }

    pub fn set(&mut self, property: Property, data: impl Into<Cow<'a, [u8]>>) {
        self.fields[property as usize] = Some(data.into());
    }

    pub fn take(&mut self, property: Property) -> Option<Cow<'a, [u8]>> {
        self.fields[property as usize].take()
    }

    /// Every property but the headers.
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

fn fixed_width(index: usize) -> Option<usize> {
    match index {
        3 | 4 => Some(1),
        9 => Some(8),
        _ => None,
    }
}
