//! Finds a single flipped bit in a page or a journal frame, and flips it back.
//!
//! A CRC-32 shows where the bit would be. Heavier damage can point to a bit by chance, so a
//! correction counts only if a second, longer checksum then matches.

use super::checksum;
use super::redb_layout::{Layout, PAGE_BYTES, Page};

/// The table of a damaged page is unknown, so each key width of a table with large pages is tried:
/// that of rows, of the pieces in `blobs.rs`, and of the runs in `wheel_slot.rs`.
const KEY_WIDTHS: [usize; 3] = [8, 10, 26];
/// A large page has few values, so this many bytes at its start cover their keys and end offsets.
const LARGE_HEAD_BYTES: usize = 64;

/// Flips each of the `bits` in turn, and keeps the first flip that makes the bytes pass the check.
/// Returns false, with the bytes unchanged, if no flip does.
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

/// Corrects one flipped bit in a redb page, and returns true on success. The bits that the values'
/// own checksums point to are tried first, then every bit of a small page or of a large page's
/// start.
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
