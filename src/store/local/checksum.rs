//! A checksum behind every value in the tables. It still tells a sound value when its page is damaged.

use redb::StorageError;

pub const CHECKSUM_BYTES: usize = 4;
const CRC_POLYNOMIAL: u32 = 0xedb8_8320;

pub fn with_checksum(key: &[u8], value: &[u8]) -> Vec<u8> {
    [value, &checksum(key, value)].concat()
}

/// The same, for a buffer that is used again.
pub fn append_checksum<'a>(key: &[u8], value: &'a mut Vec<u8>) -> &'a [u8] {
    value.extend(checksum(key, value));
    value
}

pub fn verify<'a>(key: &[u8], sealed: &'a [u8]) -> Result<&'a [u8], StorageError> {
    match sealed.split_last_chunk() {
        Some((value, stored)) if *stored == checksum(key, value) => Ok(value),
        _ => Err(StorageError::Corrupted("a checksum is wrong".into())),
    }
}

/// The one bit of a sealed value that could be what makes its checksum wrong.
pub fn suspect_bit(key: &[u8], sealed: &[u8]) -> Option<usize> {
    let (value, stored) = sealed.split_last_chunk()?;
    let [stored, actual] = [*stored, checksum(key, value)].map(u32::from_be_bytes);
    match stored ^ actual {
        0 => None,
        bit if bit.is_power_of_two() => {
            Some(8 * value.len() + bit.swap_bytes().trailing_zeros() as usize)
        }
        difference => locate_flipped_bit(difference, value.len()),
    }
}

/// The bit among the last `length` bytes under a CRC-32 that would change it by `difference`.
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
