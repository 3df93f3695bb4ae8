//! Reads what still depends on the plugin on a live broker, and decides whether it is safe to
//! disable the plugin.

use std::fmt;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::calls::{PLUGIN, TOPOLOGY};
use super::definitions::Definitions;
use super::harmful_policies::{missing_exemptions, served_vhosts};
use super::inventory::delayed_exchanges;
use crate::rabbitmqctl::Rabbitmqctl;

pub struct PluginStatus {
    pub nodes: Vec<Node>,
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
}

impl Node {
    /// Returns the reasons why this node cannot do without the plugin yet.
    fn reasons(&self) -> impl Iterator<Item = String> {
        let Self { node, pending, .. } = self;
        let holding = (*pending > 0).then(|| {
            let last = self.last_due.map(|due| format!(", the last due at {due}"));
            format!(
                "the plugin on {node} holds {pending} messages{}; wait for them, or run \
                 `xdelay migrate pending`",
                last.unwrap_or_default()
            )
        });
        let booting = self.unconverted_boot_files.iter().map(move |file| {
            format!(
                "{node} boots from {file:?}, and would not start without the plugin; replace that \
                 file with what `xdelay migrate convert` makes of it"
            )
        });
        holding.into_iter().chain(booting)
    }
}

impl PluginStatus {
    /// Reads the status, and fails unless every node of the cluster replies.
    pub fn read(broker: &Rabbitmqctl) -> Result<Self> {
        let calls = [PLUGIN.call("status", ()), TOPOLOGY.call("definitions", ())];
        let (nodes, definitions) = broker.eval(&calls)?;
        Ok(Self { nodes, definitions })
    }

    pub fn pending(&self) -> u64 {
        self.nodes.iter().map(|node| node.pending).sum()
    }
}

/// This result says whether the plugin can be disabled, which deletes the messages that it holds.
#[derive(Serialize)]
pub struct DisableCheck {
    pub safe: bool,
    reasons: Vec<String>,
    nodes: Vec<Node>,
}

impl DisableCheck {
    pub fn new(status: PluginStatus) -> Result<Self> {
        let mut reasons = Vec::new();
        let exchanges = delayed_exchanges(&status.definitions)?;
        for exchange in &exchanges {
            if exchange.needs_plugin {
                reasons.push(format!(
                    "{exchange} is still the plugin's; run `xdelay migrate swap`"
                ));
                continue;
            }
            let bypasses = exchange.bypasses_to_repoint();
            reasons.extend(bypasses.map(|bypass| {
                format!("{bypass} leads to {exchange} with no delay; run `xdelay migrate swap`")
            }));
        }
        let vhosts = served_vhosts(&status.definitions, &exchanges);
        for exemption in missing_exemptions(&status.definitions, &exchanges, vhosts) {
            let (vhost, causes) = (&exemption.vhost, exemption.causes.join("; "));
            let command = exemption.command();
            reasons.push(format!("in vhost {vhost:?}, {causes}; run `{command}`"));
        }
        reasons.extend(status.nodes.iter().flat_map(Node::reasons));
        Ok(Self {
            safe: reasons.is_empty(),
            reasons,
            nodes: status.nodes,
        })
    }
}

impl fmt::Display for DisableCheck {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.reasons
            .iter()
            .try_for_each(|reason| writeln!(f, "Not yet: {reason}."))?;
        match (self.safe, self.nodes.iter().any(|node| node.plugin_enabled)) {
            (false, _) => Ok(()),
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
