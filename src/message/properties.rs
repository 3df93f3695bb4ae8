//! What RabbitMQ refuses in a message's properties, whatever the target and the user.
//!
//! Every way in makes this check, since a message that fails it could never be released. The gateway
//! makes only its first part, and has the broker make the rest, so that clients get its own words.

use super::Invalid;
use crate::amqp::{Properties, Property, Value};

/// The longest `expiration` that the broker takes, which is ten years.
const EXPIRATION_MAX_MS: i64 = 315_360_000_000;

/// The broker ends the connection over a header that it cannot read.
pub fn check_readable(properties: &Properties<'_>) -> Result<(), Invalid> {
    for (name, value) in &properties.headers.0 {
        if !value.is_readable_by_broker() {
            return Err(Invalid(format!(
                "the broker cannot read the header {:?}: send no NaN, infinity or unknown field type",
                String::from_utf8_lossy(name)
            )));
        }
    }
    Ok(())
}

pub fn check_properties(properties: &Properties<'_>) -> Result<(), Invalid> {
    check_readable(properties)?;
    for name in ["CC", "BCC"] {
        if properties
            .headers
            .get_exact(name)
            .is_some_and(|it| it.kind != b'A')
        {
            return Err(Invalid(format!(
                "the header {name} is no array: send an array of routing keys"
            )));
        }
    }
    let is_valid = |text: &str| {
        text.parse()
            .is_ok_and(|it| (0..=EXPIRATION_MAX_MS).contains(&it))
    };
    let expiration = properties.get(Property::Expiration);
    match expiration.map(String::from_utf8_lossy) {
        Some(text) if !is_valid(&text) => Err(Invalid(format!(
            "invalid expiration '{}': send milliseconds, up to ten years",
            text.escape_debug()
        ))),
        _ => Ok(()),
    }
}

/// Changes a dead letter's header that fails the check into one that passes, and keeps its bytes.
pub(super) fn make_acceptable(name: &[u8], value: &mut Value<'_>) {
    if !value.is_readable_by_broker() {
        *value = Value::new(b'x', value.data.to_vec());
    }
    if name == b"CC" && value.kind != b'A' {
        *value = Value::array(std::slice::from_ref(value));
    }
}
