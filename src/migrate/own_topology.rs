//! Adds and repairs the entries for xdelay's own exchanges and queues in a broker's definitions.

use serde_json::{Value, json};

use super::definitions::{Definitions, Entry};
use crate::broker::topology;
use crate::names;

/// Returns xdelay's queues in the definitions, except for the temporary ones.
pub(super) fn queues(definitions: &Definitions) -> impl Iterator<Item = Entry<'_>> {
    definitions.section("queues").filter(|queue| {
        let name = queue.text("name");
        names::is_own(name.as_bytes()) && !name.starts_with(names::TEMPORARY_PREFIX)
    })
}

/// Returns true if the queue has the arguments of xdelay 0.2, which declared it or converted its
/// definition.
pub(super) fn is_outdated(queue: Entry) -> bool {
    let (name, present) = (queue.text("name"), &queue.value["arguments"]);
    (names::FIXED_QUEUES.contains(&name) || name.starts_with(names::FRONT_PREFIX))
        && present["x-delivery-limit"] == topology::DELIVERY_LIMIT
        && topology::queue_arguments(name)
            .iter()
            .any(|(key, _)| present[key].is_null())
}

/// Adds a front with its queue, so that nothing is dropped before the sidecar first connects.
pub fn add_front(definitions: &mut Definitions, vhost: &str, front: &str) {
    let queue = json!({
        "name": front, "durable": true, "auto_delete": false, "arguments": arguments(front),
    });
    let binding = json!({
        "source": front, "destination": front, "destination_type": "queue", "routing_key": "",
        "arguments": {},
    });
    definitions.add("queues", vhost, &["name"], queue);
    definitions.add("exchanges", vhost, &["name"], fanout(front));
    definitions.add("bindings", vhost, &["source", "destination"], binding);
}

/// Repairs the entries that a running sidecar has left in exported definitions, so that they can be
/// imported.
pub fn refresh(definitions: &mut Definitions) {
    let outdated: Vec<_> = queues(definitions)
        .filter(|queue| is_outdated(*queue))
        .map(|queue| (queue.pointer("arguments"), arguments(queue.text("name"))))
        .collect();
    for (pointer, arguments) in outdated {
        definitions.set(&pointer, arguments);
    }

    // These exchanges and queues last only as long as one of the sidecar's connections.
    let is_transient =
        |name: &str| name.starts_with(names::TEMPORARY_PREFIX) || name == names::HELD_ROUTE;
    for section in ["exchanges", "queues", "bindings"] {
        definitions.remove(section, |entry| {
            let ends = ["name", "source", "destination"].into_iter();
            ends.filter_map(|key| entry[key].as_str()).any(is_transient)
        });
    }

    // `rabbitmqctl` exports the bindings of internal exchanges without the exchanges, and an import
    // then fails.
    let is_internal = |name: &str| {
        [names::EXPIRED, names::RETRY].contains(&name) || name.starts_with(names::MARK_PREFIX)
    };
    let internal: Vec<_> = definitions
        .section("bindings")
        .filter(|binding| is_internal(binding.text("source")))
        .map(|binding| ["vhost", "source"].map(|key| binding.text(key).to_owned()))
        .collect();
    for [vhost, name] in internal {
        let mut exchange = fanout(&name);
        exchange["internal"] = true.into();
        exchange["auto_delete"] = name.starts_with(names::MARK_PREFIX).into();
        definitions.add("exchanges", &vhost, &["name"], exchange);
    }
}

fn fanout(name: &str) -> Value {
    json!({
        "name": name, "type": "fanout", "durable": true, "auto_delete": false, "internal": false,
        "arguments": {},
    })
}

fn arguments(queue: &str) -> Value {
    let mut arguments = json!({"x-queue-type": "quorum"});
    for (name, value) in topology::queue_arguments(queue) {
        arguments[name] = match (value.as_integer(), value.as_str()) {
            (Some(number), _) => number.into(),
            (_, Some(text)) => text.into(),
            _ => unreachable!("xdelay's queues have no argument such as {value:?}"),
        };
    }
    arguments
}
