//! Finding one flipped bit, and flipping it back.
//!
//! A CRC-32 says where the bit would be. Heavier damage can point to a bit by chance, so a
//! correction counts only if a second and longer checksum then holds.

use super::checksum;
use super::redb_layout::{Layout, PAGE_BYTES, Page};

/// The widths of the keys of rows, pieces and runs, whose values fill the large pages.
const KEY_WIDTHS: [usize; 3] = [8, 10, 26];
/// A large page has few values. This covers their keys, and where the values end.
const LARGE_HEAD_BYTES: usize = 64;

/// Flips each of these bits in turn, and keeps the first that makes the bytes sound.
pub fn correct(
    bytes: &mut [u8],
    bits: impl IntoIterator<Item = usize>,
    is_sound: impl Fn(&[u8]) -> bool,
) -> bool {
    bits.into_iter().any(|bit| {
        bytes[bit / 8] ^= 1 << (bit % 8);
        let found = is_sound(bytes);
        bytes[bit / 8] ^= u8::from(!found) << (bit % 8);
        found
    })
}

pub fn correct_page(page: &mut [u8], is_sound: impl Fn(&[u8]) -> bool) -> bool {
    let mut suspects = Vec::new();
    for layout in KEY_WIDTHS.map(|width| Layout::keyed(Some(width))) {
        for (key, value) in Page::new(page, layout).pairs() {
            let bit = checksum::suspect_bit(&page[key], &page[value.clone()]);
            suspects.extend(bit.map(|bit| 8 * value.start + bit));
        }
    }
    let head = match page.len() {
        PAGE_BYTES => PAGE_BYTES,
        length => length.min(LARGE_HEAD_BYTES),
    };
    correct(page, suspects.into_iter().chain(0..8 * head), is_sound)
}
