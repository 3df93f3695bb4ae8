//! Finds what would stop a broker from importing definitions, apart from the plugin's exchange
//! type.
//!
//! Other plugins can add exchange types and policy keys. So an entry that no broker accepts is an
//! error, and an entry that depends on a plugin gets only a note.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::Value;

use super::definitions::{Definitions, Entry};

const CORE_TYPES: [&str; 4] = ["direct", "fanout", "topic", "headers"];
/// RabbitMQ without plugins knows these policy keys, those in [`NUMBER_KEYS`], and the mirroring
/// keys.
const TEXT_KEYS: &str = "alternate-exchange dead-letter-exchange dead-letter-routing-key \
    dead-letter-strategy delayed-retry-type max-age overflow queue-leader-locator \
    queue-master-locator queue-mode";
const NUMBER_KEYS: &str = "consumer-disconnected-timeout consumer-timeout delayed-retry-max \
    delayed-retry-min delivery-limit expires initial-cluster-size max-in-memory-bytes \
    max-in-memory-length max-length max-length-bytes message-ttl queue-version \
    stream-filter-size-bytes stream-max-segment-size-bytes target-group-size";

/// The user chooses whether the policy keys that mirror classic queues are kept or dropped.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Mirroring {
    /// For RabbitMQ 3
    Keep,
    /// For RabbitMQ 4, which has no mirrored queues
    Drop,
}

/// Returns an error message if no broker could have this exchange type. The types that plugins add
/// start with `x-`.
pub fn exchange_type_error(kind: &str) -> Option<String> {
    if CORE_TYPES.contains(&kind) || kind.starts_with("x-") {
        return None;
    }
    let distance = |known: &&str| strsim::osa_distance(&kind.to_lowercase(), known);
    let advice = match CORE_TYPES.into_iter().find(|known| distance(known) <= 2) {
        Some(near) => format!("did you mean {near:?}?"),
        None => format!("write {}, or a plugin's type", CORE_TYPES.join(", ")),
    };
    Some(format!("RabbitMQ has no exchange type {kind:?}; {advice}"))
}

/// Removes the mirroring keys, and the policies that have no other key. Returns a note for each
/// changed policy.
pub fn drop_mirroring(definitions: &mut Definitions) -> Vec<String> {
    let (mut notes, mut changes) = (Vec::new(), Vec::new());
    for (policy, path, keys) in policies(definitions) {
        if keys.iter().any(|(key, _)| is_mirroring(key)) {
            let rest = keys.into_iter().filter(|(key, _)| !is_mirroring(key));
            let rest: Vec<_> = rest.map(|(key, value)| (key, value.clone())).collect();
            let (fate, definition) = match rest.is_empty() {
                true => ("is left out", Value::Null),
                false => ("has lost its ha-* keys", Value::from_iter(rest)),
            };
            let policy_name = policy.describe("policy");
            notes.push(format!(
                "The {policy_name} {fate}: each of its classic queues has one replica."
            ));
            changes.push((policy.pointer(path), definition));
        }
    }
    for (pointer, definition) in changes {
        definitions.set(&pointer, definition);
    }
    definitions.remove("policies", |it| it.get("definition") == Some(&Value::Null));
    definitions.remove("parameters", |it| {
        it["component"] == "operator_policy" && it["value"].get("definition") == Some(&Value::Null)
    });
    notes
}

/// Fails with a list of all the errors in the definitions, or returns notes on what the importing
/// broker must have.
pub fn check(definitions: &Definitions, mirroring: Option<Mirroring>) -> Result<Vec<String>> {
    let (mut errors, mut of_plugins) = (Vec::new(), BTreeSet::new());
    for exchange in definitions.section("exchanges") {
        let kind = exchange.text("type");
        match exchange_type_error(kind) {
            Some(error) => errors.push(format!("{}: {error}", exchange.describe("exchange"))),
            None if CORE_TYPES.contains(&kind) => {}
            None => _ = of_plugins.insert(format!("the exchange type {kind:?}")),
        }
    }
    for (policy, _, keys) in policies(definitions) {
        let priority = policy
            .value
            .get("value")
            .unwrap_or(policy.value)
            .get("priority");
        let policy = policy.describe("policy");
        if priority.is_some_and(|it| !it.is_number()) {
            errors.push(format!("{policy} needs a number for its priority"));
        }
        if keys.is_empty() {
            errors.push(format!(
                "{policy} has an empty definition; remove the policy"
            ));
        }
        let mirror = keys.iter().find(|(key, _)| is_mirroring(key));
        if let (Some((key, _)), None) = (mirror, mirroring) {
            errors.push(format!(
                "{policy} mirrors classic queues with {key:?}, which RabbitMQ 4 refuses; add \
                 --mirroring drop for RabbitMQ 4, or --mirroring keep for RabbitMQ 3"
            ));
        }
        for (key, value) in keys {
            let is_among = |known: &str| known.split(' ').contains(&key);
            if is_among(NUMBER_KEYS) {
                if !value.is_i64() && !value.is_u64() {
                    errors.push(format!(
                        "{policy} needs a whole number for {key:?}, with no quotes and no point"
                    ));
                }
            } else if !is_among(TEXT_KEYS) && !is_mirroring(key) {
                of_plugins.insert(format!("the policy key {key:?}"));
            }
        }
    }
    ensure!(
        errors.is_empty(),
        "a broker would refuse these definitions:\n  {}",
        errors.join("\n  ")
    );
    let note = |what| format!("The broker needs the plugin that adds {what}.");
    let notes = of_plugins.into_iter().map(note);
    Ok(notes.chain(dangling_bindings(definitions)).collect())
}

/// Returns a note for each source or destination of a binding that the definitions lack. This is no
/// error, because the broker may have that exchange or queue already.
fn dangling_bindings(definitions: &Definitions) -> Vec<String> {
    let mut known = HashSet::new();
    for (kind, section) in [("exchange", "exchanges"), ("queue", "queues")] {
        let entries = definitions.section(section);
        known.extend(entries.map(|it| (kind, it.text("vhost"), it.text("name"))));
    }
    let mut notes = Vec::new();
    for binding in definitions.section("bindings") {
        let (vhost, destination) = (binding.text("vhost"), binding.text("destination"));
        for (kind, name) in [
            ("exchange", binding.text("source")),
            (binding.text("destination_type"), destination),
        ] {
            let is_built_in = kind == "exchange" && (name.is_empty() || name.starts_with("amq."));
            if !is_built_in && known.insert((kind, vhost, name)) {
                let (kind, place) = (kind.escape_debug(), binding.vhost_suffix());
                notes.push(format!(
                    "A binding needs {kind} {name:?}{place}, which the definitions lack. Add it, \
                     unless the broker has it."
                ));
            }
        }
    }
    notes
}

/// Returns each policy and operator policy, with the path to its definition and the keys and values
/// there.
fn policies(
    definitions: &Definitions,
) -> impl Iterator<Item = (Entry<'_>, &'static str, Vec<(&str, &Value)>)> {
    let ordinary = definitions.section("policies").map(|it| (it, "definition"));
    let of_operator = definitions
        .operator_policies()
        .map(|it| (it, "value/definition"));
    ordinary
        .chain(of_operator)
        .map(|(policy, path)| (policy, path, policy.fields(path)))
}

fn is_mirroring(key: &str) -> bool {
    key.starts_with("ha-")
}
