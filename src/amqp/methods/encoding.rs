//! This file has the layout that all methods share: a method id, and then the method's fields.

use bytes::{BufMut, Bytes};

use super::id::MethodId;
use crate::amqp::field_table::{Table, Value};
use crate::amqp::frame::{Frame, FrameKind, put_frame};
use crate::amqp::primitives::{Malformed, Reader, put_long_string, put_short_string};

/// Returns the id of the method in a frame, and a reader for the method's fields.
pub fn read_id(frame: &Frame) -> Result<(MethodId, Reader<'_>), Malformed> {
    let mut fields = Reader(frame.payload());
    Ok(((fields.u16()?, fields.u16()?), fields))
}

/// Writes a method frame, whose fields are whatever `fields` writes.
pub fn put(out: &mut Vec<u8>, channel: u16, id: MethodId, fields: impl FnOnce(&mut Vec<u8>)) {
    put_frame(out, FrameKind::Method, channel, |out| {
        out.put_u16(id.0);
        out.put_u16(id.1);
        fields(out);
    });
}

pub fn put_without_fields(out: &mut Vec<u8>, channel: u16, id: MethodId) {
    put(out, channel, id, |_| ());
}

/// Encodes a table for a method's `arguments` field. The result has no length prefix.
pub fn table<'a>(fields: impl IntoIterator<Item = (&'a str, Value<'a>)>) -> Bytes {
    let encoded = Value::table(&Table::from_iter(fields));
    encoded.data.into_owned().into()
}

/// Packs consecutive `bit` fields into a byte. The first field is the lowest bit.
pub(super) fn pack_bits<const N: usize>(bits: [bool; N]) -> u8 {
    let from_highest = bits.into_iter().rev();
    from_highest.fold(0, |byte, bit| byte << 1 | u8::from(bit))
}

/// Reads the `bit` fields that [`pack_bits`] has packed.
pub(super) fn read_bits<const N: usize>(fields: &mut Reader<'_>) -> Result<[bool; N], Malformed> {
    let byte = fields.u8()?;
    Ok(std::array::from_fn(|index| byte >> index & 1 != 0))
}

/// An `OwnedMethod` is an encoded method that borrows no frame and belongs to no channel yet.
///
/// Each builder function appends a field, so call them in the order of the AMQP specification.
/// `Debug` shows only the id, because a login method holds a password.
#[derive(Clone)]
pub struct OwnedMethod {
    pub id: MethodId,
    fields: Vec<u8>,
}

impl OwnedMethod {
    pub fn new(id: MethodId) -> Self {
        let fields = Vec::new();
        Self { id, fields }
    }

    /// Copies the method out of a frame.
    pub fn parse(frame: &Frame) -> Result<Self, Malformed> {
        let (id, Reader(fields)) = read_id(frame)?;
        let fields = fields.to_vec();
        Ok(Self { id, fields })
    }

    /// Returns a reader for the fields, or fails if this is not the `expected` method.
    pub fn fields_of(&self, expected: MethodId) -> Result<Reader<'_>, Malformed> {
        match self.id == expected {
            true => Ok(Reader(&self.fields)),
            false => Err(Malformed("another reply than the expected one")),
        }
    }

    pub fn put(&self, out: &mut Vec<u8>, channel: u16) {
        put(out, channel, self.id, |out| out.put_slice(&self.fields));
    }

    /// Appends the unused 16-bit field that most requests begin with.
    pub(super) fn reserved(self) -> Self {
        self.number(0u16.to_be_bytes())
    }

    pub(super) fn number<const N: usize>(mut self, big_endian: [u8; N]) -> Self {
        self.fields.extend(big_endian);
        self
    }

    /// Appends a byte of `bit` fields. Any bit beyond those given, such as `no-wait`, is off.
    pub(super) fn bits<const N: usize>(self, bits: [bool; N]) -> Self {
        self.number([pack_bits(bits)])
    }

    pub(super) fn short_string(mut self, text: impl AsRef<[u8]>) -> Self {
        put_short_string(&mut self.fields, text.as_ref());
        self
    }

    /// Appends a long string or an encoded [`table`], which have the same layout.
    pub(super) fn long_string(mut self, bytes: impl AsRef<[u8]>) -> Self {
        put_long_string(&mut self.fields, bytes.as_ref());
        self
    }
}

impl std::fmt::Debug for OwnedMethod {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "method {:?}", self.id)
    }
}
