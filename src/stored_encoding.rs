//! This file encodes stored values with postcard.

use serde::Serialize;

const INFALLIBLE: &str = "stored types have known lengths, and a vector grows";

/// Encodes a value into one allocation of the exact size.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::with_capacity(size(value));
    append(&mut out, value);
    out
}

pub fn append(out: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, out).expect(INFALLIBLE);
}

/// Appends a value whose last field is empty bytes, as if that field had `tail_bytes` bytes. The
/// caller writes those bytes itself, which saves a copy of them.
pub fn append_head(out: &mut Vec<u8>, value: &impl Serialize, tail_bytes: usize) {
    append(out, value);
    out.pop();
    append(out, &tail_bytes);
}

fn size(value: &impl Serialize) -> usize {
    postcard::experimental::serialized_size(value).expect(INFALLIBLE)
}
