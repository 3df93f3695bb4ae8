//! Builds the arguments of the applications' queues.

use lapin::types::FieldTable;

use crate::support::*;

pub fn quorum() -> FieldTable {
    table([
        ("x-queue-type", text("quorum")),
        ("x-delivery-limit", i32::MAX.into()),
    ])
}

/// Returns the arguments of a quorum queue that dead-letters at least once.
pub fn dead_lettering_to(exchange: &str) -> FieldTable {
    let mut arguments = quorum();
    for (name, value) in [
        ("x-dead-letter-exchange", exchange),
        ("x-dead-letter-strategy", "at-least-once"),
        ("x-overflow", "reject-publish"),
    ] {
        arguments.insert(name.into(), text(value));
    }
    arguments
}
