//! Both stores still keep an envelope and its body in one value, which this file packs.

use bytes::Bytes;

use crate::encoding::encode_with_tail;
use crate::message::Envelope;

const PACKED: u8 = 0xff;

pub fn pack(envelope: &Bytes, body: Bytes) -> Bytes {
    encode_with_tail(&(PACKED, envelope, Bytes::new()), body)
}

pub fn unpack(payload: &Bytes) -> (Bytes, Bytes) {
    match postcard::from_bytes::<(u8, &[u8], &[u8])>(payload) {
        Ok((PACKED, envelope, body)) => (payload.slice_ref(envelope), payload.slice_ref(body)),
        _ => Envelope::split_released(payload),
    }
}
