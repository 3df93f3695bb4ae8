//! Rewrites definitions so that a broker with no plugin, or with the shim, boots from them.

use anyhow::{Result, bail};
use itertools::Itertools;

use super::definition_checks::{self, Mirroring};
use super::definitions::{Definitions, vhost_suffix};
use super::harmful_policies::{missing_exemptions, served_vhosts};
use super::inventory::{DelayedExchange, delayed_exchanges};
use super::{PLUGIN_TYPE, own_topology};

/// Converts the definitions in place, for a broker with no plugin. Returns notes for the user on any
/// further changes, and on what the importing broker must have.
///
/// The arguments of the user's queues stay as they are, because clients declare those queues again,
/// and the broker refuses a declare that differs.
pub fn convert(definitions: &mut Definitions, mirroring: Option<Mirroring>) -> Result<Vec<String>> {
    let exchanges = delayed_exchanges(definitions)?;
    for exchange in &exchanges {
        if let Some(obstacle) = exchange.obstacles.first() {
            bail!("cannot convert {exchange}: {obstacle}");
        }
        definitions.set(&exchange.type_pointer, &*exchange.routing);
        for bypass in exchange.bypasses_to_repoint() {
            definitions.set(&bypass.pointer, exchange.front());
        }
        if exchange.needs_front() {
            own_topology::add_front(definitions, &exchange.vhost, &exchange.front());
        }
    }
    finish(definitions, &exchanges, mirroring)
}

/// Works like [`convert`], for a broker with the shim. Only exchanges that were swapped change.
pub fn convert_for_shim(
    definitions: &mut Definitions,
    mirroring: Option<Mirroring>,
) -> Result<Vec<String>> {
    for exchange in delayed_exchanges(definitions)? {
        if let Some(obstacle) = exchange.shim_obstacles.first() {
            bail!("cannot convert {exchange}: {obstacle}");
        }
        definitions.set(&exchange.type_pointer, PLUGIN_TYPE);
        for bypass in exchange.bypasses_to_point_back() {
            definitions.set(&bypass.pointer, &*exchange.name);
        }
    }
    finish(definitions, &[], mirroring)
}

fn finish(
    definitions: &mut Definitions,
    exchanges: &[DelayedExchange],
    mirroring: Option<Mirroring>,
) -> Result<Vec<String>> {
    own_topology::refresh(definitions);
    // Mirroring is dropped before the exemptions are worked out, because a policy that loses its
    // mirroring keys starts to cover quorum queues.
    let mut notes = match mirroring {
        Some(Mirroring::Drop) => definition_checks::drop_mirroring(definitions),
        _ => Vec::new(),
    };
    let vhosts = served_vhosts(definitions, exchanges);
    for exemption in missing_exemptions(definitions, exchanges, vhosts) {
        exemption.add_to(definitions);
        notes.push(format!(
            "Added{}: {exemption}.",
            vhost_suffix(&exemption.vhost)
        ));
    }
    notes.extend(definition_checks::check(definitions, mirroring)?);
    Ok(notes)
}

/// Returns the flags that `xdelay run` needs in order to serve these exchanges, quoted for a POSIX
/// shell.
pub fn run_flags(exchanges: &[DelayedExchange]) -> String {
    let mut flags = Vec::new();
    for exchange in exchanges {
        flags.push(("delayed-exchange", globset::escape(&exchange.name)));
        if exchange.needs_front() {
            flags.push(("front", exchange.name.clone()));
            flags.extend((!exchange.vhost.is_empty()).then(|| ("vhost", exchange.vhost.clone())));
        }
    }
    let flag = |(name, value): (&str, String)| {
        let printable = value.replace(char::is_control, "\u{fffd}");
        let quoted = shlex::try_quote(&printable).unwrap_or_default();
        format!("--{name}={quoted}")
    };
    flags.into_iter().sorted().dedup().map(flag).join(" ")
}
