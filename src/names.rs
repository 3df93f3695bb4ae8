//! Names the exchanges and queues that xdelay declares on the broker.

use siphasher::sip128::SipHasher13;

use crate::amqp::SHORT_STRING_MAX;

/// Publishers schedule messages through the intake, which is a fanout exchange and a queue of this
/// name.
pub const INTAKE: &str = "x-delayed";
/// This queue gets the messages that reach their `expiration` while they wait in one of xdelay's
/// queues.
pub const EXPIRED: &str = "x-delayed.expired";
/// This queue gets the messages that have expired in [`EXPIRED`] too, by way of [`HELD_ROUTE`].
pub const HELD: &str = "x-delayed.held";
/// This exchange leads to [`HELD`], and exists only while a sidecar reads that queue.
pub const HELD_ROUTE: &str = "x-delayed.held.route";
/// This queue holds two messages that only a policy would remove, so their loss reveals such a
/// policy.
pub const CANARY: &str = "x-delayed.canary";
/// No exchange of this name is ever declared.
pub const NOWHERE: &str = "x-delayed.nowhere";
/// Users make this the dead-letter exchange of their queues, so that rejected messages come back
/// later.
pub const RETRY: &str = "x-delayed.retry";
pub const DEAD: &str = "x-delayed.dead";
/// The two owner queues stay empty and serve as a lock: the sidecar that consumes from both is the
/// one that reads the vhost's queues.
pub const OWNER: &str = "x-delayed.owner";
pub const OWNER_ALIVE: &str = "x-delayed.owner.alive";
/// This queue holds the names of a vhost's marks and fronts, for a sidecar that starts with a new
/// store.
pub const SETTINGS: &str = "x-delayed.settings";
/// This prefix and a queue's name make the name of a fanout exchange that leads to that queue
/// alone.
pub const BACK_PREFIX: &str = "x-delayed.back.";
/// This prefix and an exchange's name make the name of that exchange's front.
pub const FRONT_PREFIX: &str = "x-delayed.to.";
/// This prefix and an exchange's name make the name of its mark on the broker, which records that
/// the exchange is a delayed one.
pub const MARK_PREFIX: &str = "x-delayed.mark.";
/// The shim declares this queue in each vhost that has a delayed exchange. The names of its other
/// queues start with this name too.
pub const SHIM: &str = "x-delayed.shim";
/// This prefix and an exchange's name make the name of the shim's queue for that exchange alone. For
/// a long or non-ASCII name, the shim uses a hash instead.
pub const SHIM_FOR_EXCHANGE_PREFIX: &str = "x-delayed.shim.to.";
/// This prefix and an internal exchange's name make the name of a fanout exchange that leads to it.
const INTO_PREFIX: &str = "x-delayed.into.";
pub const TEMPORARY_PREFIX: &str = "x-delayed.probe.";

/// Each of these names is a fanout exchange that leads to a quorum queue of the same name, as each
/// front is.
pub const FIXED_QUEUES: [&str; 5] = [INTAKE, EXPIRED, HELD, RETRY, DEAD];
/// This regular expression matches the names for which [`is_own`] is true.
pub const OWN_PATTERN: &str = "x-delayed([.].*)?";

pub fn is_own(name: &[u8]) -> bool {
    name.strip_prefix(INTAKE.as_bytes())
        .is_some_and(|rest| matches!(rest.first(), None | Some(b'.')))
}

pub fn is_shim_queue(name: &str) -> bool {
    name.starts_with(SHIM)
}

/// Returns true for the queues of which a vhost may have any number, and that come and go.
pub fn is_front_or_shim_queue(name: &str) -> bool {
    name.starts_with(FRONT_PREFIX) || is_shim_queue(name)
}

pub fn into(exchange: &str) -> String {
    prefixed(INTO_PREFIX, exchange, SHORT_STRING_MAX)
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
    // RabbitMQ cuts the text of a 404, which contains this name, to 255 characters, and ends the
    // connection if those characters take more than 255 bytes.
    let limit = if exchange.is_ascii() {
        SHORT_STRING_MAX
    } else {
        100
    };
    prefixed(MARK_PREFIX, exchange, limit)
}

/// Joins the prefix and the name. If the result would exceed `limit` bytes, a hash replaces the
/// name.
fn prefixed(prefix: &str, name: &str, limit: usize) -> String {
    if prefix.len() + name.len() <= limit {
        return format!("{prefix}{name}");
    }
    let hash = SipHasher13::new().hash(name.as_bytes()).as_u128();
    format!("{prefix}{hash:032x}")
}

/// Returns a new random name for a queue or an exchange that is needed only for a short time.
pub fn temporary() -> String {
    format!("{TEMPORARY_PREFIX}{:016x}", getrandom::u64().unwrap_or(0))
}
