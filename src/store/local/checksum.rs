//! Appends a checksum to every value in the tables, and verifies it. The checksum also covers the
//! key, and identifies an intact value even in a damaged page.

use redb::StorageError;

pub const CHECKSUM_BYTES: usize = 4;
const CRC_POLYNOMIAL: u32 = 0xedb8_8320;

pub fn with_checksum(key: &[u8], value: &[u8]) -> Vec<u8> {
    [value, &checksum(key, value)].concat()
}

/// Appends the checksum in place, so that the caller can reuse its buffer.
pub fn append_checksum<'a>(key: &[u8], value: &'a mut Vec<u8>) -> &'a [u8] {
    value.extend(checksum(key, value));
    value
}

/// Returns the value without its checksum, or an error if the checksum does not match.
pub fn verify<'a>(key: &[u8], checksummed: &'a [u8]) -> Result<&'a [u8], StorageError> {
    match checksummed.split_last_chunk() {
        Some((value, stored)) if *stored == checksum(key, value) => Ok(value),
        _ => Err(StorageError::Corrupted("a checksum is wrong".into())),
    }
}

/// Returns the one bit of a stored value, or of its checksum, whose flip would explain a mismatch.
pub fn suspect_bit(key: &[u8], checksummed: &[u8]) -> Option<usize> {
    let (value, stored) = checksummed.split_last_chunk()?;
    let [stored, actual] = [*stored, checksum(key, value)].map(u32::from_be_bytes);
    match stored ^ actual {
        0 => None,
        bit if bit.is_power_of_two() => {
            Some(8 * value.len() + bit.swap_bytes().trailing_zeros() as usize)
        }
        difference => locate_flipped_bit(difference, value.len()),
    }
}

/// Returns the index of the bit, within the last `length` bytes of a CRC-32's input, whose flip
/// would change the CRC by `difference`.
pub fn locate_flipped_bit(difference: u32, length: usize) -> Option<usize> {
    let mut change = 1;
    (0..8 * length).rev().find(|_| {
        change = (change >> 1) ^ ((change & 1) * CRC_POLYNOMIAL);
        change == difference
    })
}

fn checksum(key: &[u8], value: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    hasher.finalize().to_be_bytes()
}
