//! Reads what still depends on the plugin on a live broker, and decides whether it is safe to
//! disable the plugin, or whether the shim has replaced it.

use std::fmt;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::calls::{CHANGE_OVER, PLUGIN, TOPOLOGY};
use super::definitions::Definitions;
use super::harmful_policies::{missing_exemptions, served_vhosts};
use super::installation::{Installation, Owner};
use super::inventory::{DelayedExchange, delayed_exchanges};
use crate::rabbitmqctl::Rabbitmqctl;

pub struct PluginStatus {
    pub nodes: Vec<Node>,
    /// The installations are in the order of the nodes.
    pub(super) installations: Vec<Installation>,
    /// These definitions are enough to find delayed exchanges, bypasses and harmful policies, but
    /// not to boot from.
    pub definitions: Definitions,
}

#[derive(Deserialize, Serialize)]
pub struct Node {
    pub node: String,
    pub plugin_enabled: bool,
    pub pending: u64,
    #[serde(deserialize_with = "jiff::fmt::serde::timestamp::millisecond::optional::deserialize")]
    pub last_due: Option<Timestamp>,
    /// The node imports these definitions files when it starts, and they still name the plugin's
    /// exchange type.
    pub unconverted_boot_files: Vec<String>,
    /// These boot files bind to the front of an exchange that has the plugin's type.
    pub swapped_boot_files: Vec<String>,
}

impl Node {
    /// Returns the reasons why this node cannot do without the plugin yet.
    fn reasons(&self, has_shim: bool) -> impl Iterator<Item = String> {
        let Self { node, pending, .. } = self;
        let holding = (*pending > 0).then(|| {
            let last = self.last_due.map(|due| format!(", the last due at {due}"));
            let without_shim = match has_shim {
                true => "",
                false => ", and so does `xdelay migrate pending` after a swap",
            };
            format!(
                "the plugin on {node} holds {pending} messages{}; `xdelay migrate shim` moves \
                 them{without_shim}",
                last.unwrap_or_default()
            )
        });
        let (files, harm, command) = match has_shim {
            true => (
                &self.swapped_boot_files,
                "its bindings to fronts would deliver each message a second time",
                "convert --shim",
            ),
            false => (
                &self.unconverted_boot_files,
                "would not start without the plugin",
                "convert",
            ),
        };
        let booting = files.iter().map(move |file| {
            format!(
                "{node} boots from {file:?}, and {harm}; replace that file with what \
                 `xdelay migrate {command}` makes of it"
            )
        });
        holding.into_iter().chain(booting)
    }
}

impl PluginStatus {
    /// Reads the status, and fails unless every node of the cluster replies.
    pub fn read(broker: &Rabbitmqctl) -> Result<Self> {
        let (nodes, installations, definitions) = broker.eval(&[
            PLUGIN.call("status", ()),
            CHANGE_OVER.call("status", ()),
            TOPOLOGY.call("definitions", ()),
        ])?;
        Ok(Self {
            nodes,
            installations,
            definitions,
        })
    }

    /// Returns true if the shim has the type `x-delayed-message` on every node.
    pub fn has_shim_type(&self) -> bool {
        self.installations.iter().all(|it| it.owner == Owner::Shim)
    }

    /// Returns true if the old plugin has the type `x-delayed-message` on every node.
    pub fn has_old_type(&self) -> bool {
        self.installations.iter().all(|it| it.owner == Owner::Old)
    }

    pub fn pending(&self) -> u64 {
        self.nodes.iter().map(|node| node.pending).sum()
    }
}

/// This result says whether the plugin can be disabled, which deletes the messages that it holds.
#[derive(Serialize)]
pub struct DisableCheck {
    pub safe: bool,
    /// This field is true if the shim has the type on any node.
    shim: bool,
    reasons: Vec<String>,
    nodes: Vec<Node>,
}

impl DisableCheck {
    pub fn new(status: PluginStatus) -> Result<Self> {
        let mut reasons = Vec::new();
        let exchanges = delayed_exchanges(&status.definitions)?;
        let shim = status
            .installations
            .iter()
            .any(|it| it.owner == Owner::Shim);
        let installations = status.installations.iter().filter(|_| shim);
        reasons.extend(installations.filter_map(Installation::unfinished));
        reasons.extend(exchanges.iter().flat_map(|it| unserved(it, shim)));
        let vhosts = served_vhosts(&status.definitions, &exchanges);
        for exemption in missing_exemptions(&status.definitions, &exchanges, vhosts) {
            let (vhost, causes) = (&exemption.vhost, exemption.causes.join("; "));
            let command = exemption.command();
            reasons.push(format!("in vhost {vhost:?}, {causes}; run `{command}`"));
        }
        reasons.extend(status.nodes.iter().flat_map(|it| it.reasons(shim)));
        Ok(Self {
            safe: reasons.is_empty(),
            shim,
            reasons,
            nodes: status.nodes,
        })
    }
}

/// Returns the reasons why an exchange would not delay its messages without the old plugin.
fn unserved(exchange: &DelayedExchange, has_shim: bool) -> Vec<String> {
    const ADVICE: &str = "run `xdelay migrate shim`, or `xdelay migrate swap` to use no plugin";
    match (exchange.needs_plugin, has_shim) {
        (true, true) => Vec::new(),
        (true, false) => vec![format!("{exchange} is still the plugin's; {ADVICE}")],
        (false, _) => (exchange.bypasses_to_repoint())
            .map(|bypass| format!("{bypass} leads to {exchange} with no delay; {ADVICE}"))
            .collect(),
    }
}

impl fmt::Display for DisableCheck {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.reasons
            .iter()
            .try_for_each(|reason| writeln!(f, "Not yet: {reason}."))?;
        match (self.safe, self.nodes.iter().any(|node| node.plugin_enabled)) {
            (false, _) => Ok(()),
            (true, _) if self.shim => writeln!(
                f,
                "The shim serves x-delayed-message on every node, and the old plugin is disabled."
            ),
            (true, true) => writeln!(
                f,
                "It is safe to disable the plugin: no exchange uses it, and it holds no message on any node."
            ),
            (true, false) => writeln!(
                f,
                "The plugin is disabled on every node, and no exchange needs it."
            ),
        }
    }
}
