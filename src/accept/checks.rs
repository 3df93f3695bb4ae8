//! Checks a message's names, target and properties. A message that fails could never be released.

use std::borrow::Cow;

use crate::amqp::{Properties, Property, SHORT_STRING_MAX, Table, Value};
use crate::message::time::EXPIRATION_MAX_MS;
use crate::message::{Invalid, describe, headers};
use crate::names;

/// Refuses a name that does not fit an AMQP short string.
pub fn check_length(field: &str, name: &[u8]) -> Result<(), Invalid> {
    if name.len() <= SHORT_STRING_MAX {
        return Ok(());
    }
    let error = format!("{field} is longer than {SHORT_STRING_MAX} bytes");
    Err(Invalid(error))
}

/// Refuses the sidecar's own exchanges and queues, from which a released message would come in
/// again.
pub fn check_target(exchange: &str, routing_key: &[u8], table: &Table<'_>) -> Result<(), Invalid> {
    if !exchange.is_empty() {
        return check_not_own(exchange.as_bytes());
    }
    let copies = headers::COPIES.map(|name| table.get_exact(name).and_then(Value::as_array));
    let copies = copies.iter().flatten().flatten();
    let mut queues = copies.filter_map(Value::as_bytes).chain([routing_key]);
    queues.try_for_each(check_not_own)
}

pub(super) fn check_not_own(name: &[u8]) -> Result<(), Invalid> {
    // The broker drops line breaks from the names that it is given.
    let is_line_break = |byte: &u8| b"\r\n".contains(byte);
    let mut name = Cow::from(name);
    if name.iter().any(is_line_break) {
        name.to_mut().retain(|byte| !is_line_break(byte));
    }
    if !names::is_own(&name) {
        return Ok(());
    }
    Err(Invalid(format!(
        "the target is {}, which is xdelay's own: give one of your exchanges in {}, or one of your queues in {}",
        describe(&Value::text(name)),
        headers::EXCHANGE,
        headers::ROUTING_KEY,
    )))
}

/// Refuses a header that the broker cannot read, over which it would end the connection.
pub(super) fn check_readable(table: &Table<'_>) -> Result<(), Invalid> {
    match table.0.iter().find(|it| !it.1.is_readable_by_broker()) {
        Some((name, _)) => Err(Invalid(format!(
            "the broker cannot read the header {:?}: send no NaN, infinity or unknown field type",
            String::from_utf8_lossy(name)
        ))),
        None => Ok(()),
    }
}

pub(super) fn check_copies(table: &Table<'_>) -> Result<(), Invalid> {
    let is_no_array = |name: &&str| table.get_exact(name).is_some_and(|it| it.kind != b'A');
    match headers::COPIES.into_iter().find(is_no_array) {
        Some(name) => Err(Invalid(format!(
            "the header {name} is no array: send an array of routing keys"
        ))),
        None => Ok(()),
    }
}

pub(super) fn check_expiration(properties: &Properties<'_>) -> Result<(), Invalid> {
    let valid = 0..=EXPIRATION_MAX_MS as i64;
    let expiration = properties.get(Property::Expiration);
    match expiration.map(String::from_utf8_lossy) {
        Some(text) if !text.parse().is_ok_and(|it| valid.contains(&it)) => Err(Invalid(format!(
            "invalid expiration '{}': send milliseconds, up to ten years",
            text.escape_debug()
        ))),
        _ => Ok(()),
    }
}
