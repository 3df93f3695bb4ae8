//! The sidecar's own exchanges and queues.

/// The fanout exchange and the queue that publishers schedule through.
pub const INTAKE: &str = "x-delayed";
/// Catches what reaches its `expiration` while it waits in one of the sidecar's queues.
pub const EXPIRED: &str = "x-delayed.expired";
/// The dead-letter exchange that users give their queues to have rejects come back later.
pub const RETRY: &str = "x-delayed.retry";
pub const DEAD: &str = "x-delayed.dead";
/// These two stay empty. Their consumer is the sidecar that reads this vhost's queues.
pub const OWNER: &str = "x-delayed.owner";
pub const OWNER_ALIVE: &str = "x-delayed.owner.alive";
/// With a queue's name appended, a fanout exchange that leads to that queue alone.
pub const BACK_PREFIX: &str = "x-delayed.back.";
/// With an exchange's name appended, the front for that exchange.
pub const FRONT_PREFIX: &str = "x-delayed.to.";

pub fn is_own(name: &[u8]) -> bool {
    name.strip_prefix(INTAKE.as_bytes())
        .is_some_and(|rest| matches!(rest.first(), None | Some(b'.')))
}

pub fn front(exchange: &str) -> String {
    format!("{FRONT_PREFIX}{exchange}")
}
