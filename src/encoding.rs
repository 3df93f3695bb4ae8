//! Writing stored values with postcard.
//!
//! A message is wrapped several times, each time as the last field of a value. Fresh memory costs
//! far more than a copy, so a large one stays in the memory that it has.

use bytes::Bytes;
use serde::Serialize;

/// A smaller tail may be a slice of a much larger buffer, which it would keep alive.
const IN_PLACE_BYTES: usize = 512 << 10;

const INFALLIBLE: &str = "stored types have known lengths, and a vector grows";

/// In one allocation of the exact size.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::with_capacity(size(value));
    append(&mut out, value);
    out
}

pub fn append(out: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, out).expect(INFALLIBLE);
}

/// For a value that ends in empty bytes: writes what comes ahead of those, had they `tail_bytes`.
pub fn append_head(out: &mut Vec<u8>, value: &impl Serialize, tail_bytes: usize) {
    append(out, value);
    out.pop();
    append(out, &tail_bytes);
}

/// Encodes a value that ends in empty bytes, with `tail` in their place.
pub fn encode_with_tail(value: &impl Serialize, tail: Bytes) -> Bytes {
    let head_bytes = size(value) - 1 + size(&tail.len());
    let in_place = tail.len() >= IN_PLACE_BYTES && tail.is_unique();
    let mut head = Vec::with_capacity(head_bytes + if in_place { 0 } else { tail.len() });
    append_head(&mut head, value, tail.len());
    if !in_place {
        head.extend_from_slice(&tail);
        return head.into();
    }
    let mut whole = Vec::from(tail);
    whole.reserve_exact(head_bytes);
    whole.splice(..0, head);
    whole.shrink_to_fit();
    whole.into()
}

pub fn size(value: &impl Serialize) -> usize {
    postcard::experimental::serialized_size(value).expect(INFALLIBLE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_of_any_size_is_encoded_as_the_last_field_whether_or_not_it_is_shared() {
        for length in [0, 1, 127, 128, IN_PLACE_BYTES - 1, IN_PLACE_BYTES] {
            let tail = || Bytes::from_iter((0..length + 9).map(|it| it as u8)).slice(9..);
            let (shared, value) = (tail(), ("head", Bytes::new()));
            for tail in [tail(), shared.clone()] {
                assert!(encode_with_tail(&value, tail) == encode(&("head", &shared)));
            }
        }
    }
}
