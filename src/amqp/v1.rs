//! This file has as much of AMQP 1.0's encoding as it takes to receive a message as bytes.

use bytes::BufMut;

use super::primitives::{Malformed, Reader, put_length_prefixed};

pub const SASL_HEADER: &[u8; 8] = b"AMQP\x03\x01\x00\x00";
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x01\x00\x00";

/// These constants are the descriptor codes of AMQP 1.0's performatives, outcomes and sections.
pub mod kind {
    pub const OPEN: u8 = 0x10;
    pub const BEGIN: u8 = 0x11;
    pub const ATTACH: u8 = 0x12;
    pub const FLOW: u8 = 0x13;
    pub const TRANSFER: u8 = 0x14;
    pub const DISPOSITION: u8 = 0x15;
    pub const DETACH: u8 = 0x16;
    pub const END: u8 = 0x17;
    pub const CLOSE: u8 = 0x18;
    pub const ACCEPTED: u8 = 0x24;
    pub const RELEASED: u8 = 0x26;
    pub const SOURCE: u8 = 0x28;
    pub const TARGET: u8 = 0x29;
    pub const SASL_MECHANISMS: u8 = 0x40;
    pub const SASL_INIT: u8 = 0x41;
    pub const SASL_OUTCOME: u8 = 0x44;
    pub const HEADER: u8 = 0x70;
    pub const MESSAGE_ANNOTATIONS: u8 = 0x72;
}

/// A `Field` is a value that xdelay writes. A list carries its descriptor code.
#[derive(Clone, Copy, Debug)]
pub enum Field<'a> {
    Null,
    Bool(bool),
    Uint(u32),
    Binary(&'a [u8]),
    Text(&'a str),
    Symbol(&'a str),
    List(u8, &'a [Field<'a>]),
}

/// A `DecodedValue` is a value that has been read one level deep, so a list's fields are still
/// encoded.
#[derive(Clone, Copy, Debug)]
pub struct DecodedValue<'a> {
    /// `kind` is the last byte of the value's descriptor, or zero if the value has no descriptor.
    pub kind: u8,
    format: u8,
    pub data: &'a [u8],
}

impl Field<'_> {
    pub fn put(&self, out: &mut Vec<u8>) {
        let mut put_bytes = |format, bytes: &[u8]| {
            out.put_u8(format);
            put_length_prefixed(out, |out| out.put_slice(bytes));
        };
        match *self {
            Self::Binary(bytes) => put_bytes(0xb0, bytes),
            Self::Text(text) => put_bytes(0xb1, text.as_bytes()),
            Self::Symbol(text) => put_bytes(0xb3, text.as_bytes()),
            Self::Null => out.put_u8(0x40),
            Self::Bool(value) => out.put_u8(if value { 0x41 } else { 0x42 }),
            Self::Uint(number) => {
                out.put_u8(0x70);
                out.put_u32(number);
            }
            Self::List(kind, fields) => {
                out.put_slice(&[0, 0x53, kind, 0xd0]);
                put_length_prefixed(out, |out| {
                    out.put_u32(fields.len() as u32);
                    fields.iter().for_each(|field| field.put(out));
                });
            }
        }
    }
}

impl<'a> DecodedValue<'a> {
    pub const NULL: Self = Self {
        kind: 0,
        format: 0x40,
        data: &[],
    };

    pub fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let mut kind = 0;
        let mut format = reader.u8()?;
        if format == 0 {
            kind = *data(reader.u8()?, reader)?.last().unwrap_or(&0);
            format = reader.u8()?;
        }
        let data = data(format, reader)?;
        Ok(Self { kind, format, data })
    }

    /// Returns a field of this list. The result is null if the list is too short, or if this is no
    /// list.
    pub fn field(self, index: usize) -> Self {
        let count_bytes = match self.format {
            0xc0 => 1,
            0xd0 => 4,
            _ => return Self::NULL,
        };
        let mut reader = Reader(self.data.get(count_bytes..).unwrap_or_default());
        let mut fields = std::iter::from_fn(|| Self::read(&mut reader).ok());
        fields.nth(index).unwrap_or(Self::NULL)
    }

    pub fn is_null(self) -> bool {
        self.format == Self::NULL.format
    }

    pub fn is_true(self) -> bool {
        self.format == 0x41 || (self.format == 0x56 && self.data == [1])
    }

    /// Returns the value of an unsigned number. Null counts as zero.
    pub fn number(self) -> u32 {
        self.data
            .iter()
            .fold(0, |number, &byte| number << 8 | u32::from(byte))
    }
}

/// Reads a value's bytes. The upper half of the format code gives the width of the value, or of its
/// size prefix.
fn data<'a>(format: u8, reader: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    match format >> 4 {
        0x4 => Ok(&[]),
        width @ 0x5..=0x9 => reader.take(1 << (width - 0x5)),
        0xa | 0xc | 0xe => reader.short_string(),
        0xb | 0xd | 0xf => reader.long_string(),
        _ => Err(Malformed("an unknown format code")),
    }
}

/// Writes a frame on channel 0.
pub fn put_frame(out: &mut Vec<u8>, kind: u8, fields: &[Field<'_>], payload: &[u8]) {
    let mut frame = vec![2, u8::from(kind == kind::SASL_INIT), 0, 0];
    Field::List(kind, fields).put(&mut frame);
    out.put_u32((4 + frame.len() + payload.len()) as u32);
    out.put_slice(&frame);
    out.put_slice(payload);
}

/// Returns an encoded message without its header and annotations, which change from one delivery to
/// the next.
pub fn bare_message(message: &[u8]) -> &[u8] {
    let mut reader = Reader(message);
    loop {
        let rest = reader.0;
        match DecodedValue::read(&mut reader).map(|section| section.kind) {
            Ok(kind::HEADER..=kind::MESSAGE_ANNOTATIONS) => {}
            _ => return rest,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_bytes_cause_a_panic(bytes: Vec<u8>, index in 0..9usize) {
            prop_assert!(bytes.ends_with(bare_message(&bytes)));
            if let Ok(item) = DecodedValue::read(&mut Reader(&bytes)) {
                item.field(index).number();
            }
        }
    }
}
