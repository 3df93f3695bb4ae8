//! Formats the report on a broker's delayed exchanges that `xdelay migrate report` prints.

use std::fmt;

use serde::Serialize;

use super::inventory::{DelayedExchange, Remedy};

const ADVICE: &str = "If the broker still has the old plugin, run `xdelay migrate shim`. \
    The lines that say \"without the shim\" matter only to `xdelay migrate swap`.";

#[derive(Serialize)]
pub struct Report {
    pub exchanges: Vec<DelayedExchange>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for exchange in &self.exchanges {
            describe(exchange, f)?;
        }
        match self.exchanges.iter().filter(|it| it.needs_plugin).count() {
            0 => writeln!(f, "No exchange needs the plugin."),
            count => writeln!(
                f,
                "Exchanges that need the plugin or the shim: {count}.\n{ADVICE}"
            ),
        }
    }
}

fn describe(exchange: &DelayedExchange, f: &mut fmt::Formatter) -> fmt::Result {
    let state = if exchange.needs_plugin {
        "needs the plugin or the shim"
    } else {
        "needs no plugin"
    };
    writeln!(
        f,
        "{exchange} ({}) {state}",
        exchange.routing.escape_debug()
    )?;
    for binding in &exchange.bindings {
        let kind = binding.destination_type.escape_debug();
        writeln!(
            f,
            "  routes {:?} to {kind} {:?}",
            binding.routing_key, binding.destination
        )?;
    }
    for policy in &exchange.policies {
        writeln!(f, "  matches policy {policy:?}")?;
    }
    for shovel in &exchange.shovels_out {
        writeln!(f, "  is read by shovel {shovel:?}")?;
    }
    for bypass in &exchange.bypasses {
        let remedy = match bypass.kind.remedy() {
            _ if bypass.by_front => "leads to the front",
            Remedy::Front => "moves to the front",
            Remedy::FrontByRedeclaring => "must name the front, also in the code that declares it",
            Remedy::Gateway => "stays, so consumers must connect through the gateway",
        };
        writeln!(f, "  without the shim: {bypass} {remedy}")?;
    }
    for obstacle in &exchange.obstacles {
        match exchange.shim_obstacles.contains(obstacle) {
            true => writeln!(f, "  in the way: {obstacle}")?,
            false => writeln!(f, "  in the way without the shim: {obstacle}")?,
        }
    }
    writeln!(f)
}
