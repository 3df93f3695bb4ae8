//! Works around the Ruby client Bunny, which reads a signed 32-bit field as unsigned. Bunny would
//! take a negated `x-delay` for 49 days, and a consumer that copies headers would ask for that
//! delay. It reads a 64-bit field as signed.

use crate::amqp::{Table, Value};
use crate::message::headers;

pub const PRODUCT: &str = "Bunny";

/// Rewrites a released message's delay in 64 bits. Returns `None` if the headers are unchanged.
pub fn widen_delay(table: &mut Table<'_>) -> Option<()> {
    table.get(headers::out::RECEIPT)?;
    let (_, delay) = table.0.iter_mut().find(|(name, it)| {
        name.eq_ignore_ascii_case(headers::DELAY.as_bytes()) && it.kind == b'I'
    })?;
    *delay = Value::new(b'l', delay.as_integer()?.to_be_bytes().to_vec());
    Some(())
}
