//! Keeps a message from going round a cycle of bindings for ever.
//!
//! The broker routes a publish through each exchange once. A binding to a front ends that publish,
//! and the release starts a new one, so the message has to carry where it has been.

use crate::amqp::{Table, Value};
use crate::message::headers::{self, out};
use crate::message::{Invalid, time};
use crate::names;

/// Records that a message that was published to `source` has come to the front of `target`. Fails
/// if the message has been through `target` already.
pub fn record_hop(table: &mut Table<'_>, source: &[u8], target: &str) -> Result<(), Invalid> {
    if names::is_own(source) {
        return Ok(());
    }
    // A consumer may copy the headers onto a new message, which starts anew.
    let is_delayed = table.get(headers::DELAY).and_then(time::duration) > Some(0);
    let is_release = table.get(out::RECEIPT).is_some() && !is_delayed;
    let [source, here] = [source, target.as_bytes()].map(Value::text);
    let trail = table.get(out::VIA).and_then(Value::as_array);
    let trail = trail.filter(|trail| is_release && trail.last() == Some(&source));
    let mut trail = trail.unwrap_or_else(|| vec![source]);
    if trail.contains(&here) {
        return Err(Invalid(format!(
            "a cycle of bindings led it back to {target:?}, which has routed it already: remove one of them"
        )));
    }
    trail.push(here);
    let trail = Value::array(&trail).into_owned();
    table.remove(out::VIA);
    if is_release {
        table.set(out::VIA, trail);
    }
    Ok(())
}
