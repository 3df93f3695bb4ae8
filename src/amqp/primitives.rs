//! This file reads AMQP's numbers and strings from a peer's bytes with bounds checks, and writes
//! its strings.

/// A short string, such as a name, a routing key or a property, has at most this many bytes.
pub const SHORT_STRING_MAX: usize = 255;

/// `Malformed` reports bytes that break the protocol. Its text says what is wrong with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed AMQP: {0}")]
pub struct Malformed(pub &'static str);

/// A `Reader` holds the bytes that are still unread. A read past their end fails, and never panics.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

const TRUNCATED: Malformed = Malformed("a field runs past the end of its frame");

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(TRUNCATED)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| TRUNCATED)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    pub fn short_string(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u8()?;
        self.take(length.into())
    }

    pub fn long_string(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u32()?;
        self.take(length as usize)
    }
}

/// Writes a short string. Callers check outside input against the limit. A longer text is cut, so
/// that the frame stays well formed, and UTF-8 is cut between characters.
pub fn put_short_string(out: &mut Vec<u8>, text: &[u8]) {
    let mut length = text.len();
    if length > SHORT_STRING_MAX {
        let utf8 = str::from_utf8(text);
        length = utf8.map_or(SHORT_STRING_MAX, |it| {
            it.floor_char_boundary(SHORT_STRING_MAX)
        });
    }
    out.push(length as u8);
    out.extend_from_slice(&text[..length]);
}

pub fn put_long_string(out: &mut Vec<u8>, bytes: &[u8]) {
    put_length_prefixed(out, |out| out.extend_from_slice(bytes));
}

/// Writes whatever `fill` writes, preceded by its length as a 32-bit number.
pub(super) fn put_length_prefixed(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    fill(out);
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}
