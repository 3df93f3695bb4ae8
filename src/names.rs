//! The sidecar's own exchanges and queues.

use siphasher::sip128::SipHasher13;

use crate::amqp::SHORT_STRING_MAX;

/// The fanout exchange and the queue that publishers schedule through.
pub const INTAKE: &str = "x-delayed";
/// Catches what reaches its `expiration` while it waits in one of the sidecar's queues.
pub const EXPIRED: &str = "x-delayed.expired";
/// Gets what has expired in [`EXPIRED`] too, by way of [`HELD_ROUTE`].
pub const HELD: &str = "x-delayed.held";
/// An exchange that exists only while a sidecar reads [`HELD`].
pub const HELD_ROUTE: &str = "x-delayed.held.route";
/// Holds two messages, which only a policy would remove.
pub const CANARY: &str = "x-delayed.canary";
/// An exchange that is never declared.
pub const NOWHERE: &str = "x-delayed.nowhere";
/// The dead-letter exchange that users give their queues to have rejects come back later.
pub const RETRY: &str = "x-delayed.retry";
pub const DEAD: &str = "x-delayed.dead";
/// These two stay empty. Their consumer is the sidecar that reads this vhost's queues.
pub const OWNER: &str = "x-delayed.owner";
pub const OWNER_ALIVE: &str = "x-delayed.owner.alive";
/// Holds the names of a vhost's marks and fronts, for a sidecar that starts with a new store.
pub const SETTINGS: &str = "x-delayed.settings";
/// With a queue's name appended, a fanout exchange that leads to that queue alone.
pub const BACK_PREFIX: &str = "x-delayed.back.";
/// With an exchange's name appended, the front for that exchange.
pub const FRONT_PREFIX: &str = "x-delayed.to.";
/// With an exchange's name appended, the broker's record that it is a delayed exchange.
pub const MARK_PREFIX: &str = "x-delayed.mark.";
pub const TEMPORARY_PREFIX: &str = "x-delayed.probe.";

/// Each of these names is a fanout exchange that leads to a quorum queue of the same name, as each front is.
pub const FIXED_QUEUES: [&str; 5] = [INTAKE, EXPIRED, HELD, RETRY, DEAD];
/// This regular expression matches the names for which [`is_own`] is true.
pub const OWN_PATTERN: &str = "x-delayed([.].*)?";

pub fn is_own(name: &[u8]) -> bool {
    name.strip_prefix(INTAKE.as_bytes())
        .is_some_and(|rest| matches!(rest.first(), None | Some(b'.')))
}

pub fn front(exchange: &str) -> String {
    format!("{FRONT_PREFIX}{exchange}")
}

/// Returns the exchange that a front leads to. Any other name is returned unchanged.
pub fn behind_front(name: &str) -> &str {
    name.strip_prefix(FRONT_PREFIX).unwrap_or(name)
}

pub fn back(queue: &str) -> String {
    prefixed(BACK_PREFIX, queue, SHORT_STRING_MAX)
}

pub fn mark(exchange: &str) -> String {
    // RabbitMQ cuts the text of a 404 to 255 characters, and ends the connection if those take more
    // than 255 bytes.
    let limit = if exchange.is_ascii() {
        SHORT_STRING_MAX
    } else {
        100
    };
    prefixed(MARK_PREFIX, exchange, limit)
}

/// A hash stands for a name that would make the result longer than `limit` bytes.
fn prefixed(prefix: &str, name: &str, limit: usize) -> String {
    if prefix.len() + name.len() <= limit {
        return format!("{prefix}{name}");
    }
    let hash = SipHasher13::new().hash(name.as_bytes()).as_u128();
    format!("{prefix}{hash:032x}")
}

/// A new name for a queue or an exchange that is needed for a short time.
pub fn temporary() -> String {
    format!("{TEMPORARY_PREFIX}{:016x}", getrandom::u64().unwrap_or(0))
}
