//! Bunny reads a signed 32-bit field as an unsigned one. It would take a negated `x-delay` for 49
//! days, and a consumer that copies headers would ask for that. It reads 64 bits as signed.

use crate::amqp::{Table, Value};
use crate::message::headers;

pub const PRODUCT: &str = "Bunny";

/// Gives a released message its delay in 64 bits. Gives `None` if the headers stay as they are.
pub fn widen_delay(table: &mut Table<'_>) -> Option<()> {
    table.get(headers::out::RECEIPT)?;
    let (_, delay) = table.0.iter_mut().find(|(name, it)| {
        name.eq_ignore_ascii_case(headers::DELAY.as_bytes()) && it.kind == b'I'
    })?;
    *delay = Value::new(b'l', delay.as_integer()?.to_be_bytes().to_vec());
    Some(())
}
