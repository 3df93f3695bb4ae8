//! Turns the plugin's exchanges into ordinary ones on a live broker, and back.
//!
//! Every step leaves a broker that delays correctly, so a swap that stops anywhere can be run again
//! or undone. The gateway and the fronts take over first, while the plugin still delays any message
//! that gets past them. The exchange's type changes last, once the plugin is seen to get no more
//! messages.

use std::fmt;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Serialize;
use serde::de::IgnoredAny;

use super::PLUGIN_TYPE;
use super::calls::{PLUGIN, TOPOLOGY};
use super::harmful_policies::Exemption;
use super::inventory::{Bypass, BypassKind, DelayedExchange, Remedy};
use super::plugin_status::Node;
use crate::rabbitmqctl::Rabbitmqctl;

#[derive(Default, Serialize)]
pub struct Plan {
    pub exempt: Vec<Exemption>,
    pub repoint: Vec<Repoint>,
    pub retype: Vec<Retype>,
    /// The plan is not applied while it has any obstacle.
    pub obstacles: Vec<String>,
}

#[derive(Serialize)]
pub struct Repoint {
    kind: BypassKind,
    vhost: String,
    name: String,
    from: String,
    to: String,
    #[serde(skip)]
    description: String,
}

#[derive(Serialize)]
pub struct Retype {
    vhost: String,
    exchange: String,
    from: String,
    to: String,
}

impl Plan {
    pub fn forward(
        exchanges: &[DelayedExchange],
        exempt: Vec<Exemption>,
        consumers_on_gateway: bool,
    ) -> Self {
        let mut plan = Self {
            exempt,
            ..Self::default()
        };
        for exchange in exchanges {
            let front = exchange.front();
            let mut obstacles = exchange.obstacles.clone();
            for bypass in exchange.direct_bypasses() {
                match bypass.kind.remedy() {
                    Remedy::Front => plan.repoint(bypass, &exchange.name, &front),
                    Remedy::FrontByRedeclaring => obstacles.push(format!(
                        "{bypass} cannot be changed on a live broker; declare that exchange anew, with {front:?}"
                    )),
                    Remedy::Gateway if consumers_on_gateway || !exchange.needs_plugin => {}
                    Remedy::Gateway => obstacles.push(format!(
                        "{bypass} leads to it, and only the gateway can hold those messages back; \
                         move its consumers there and add --consumers-on-gateway"
                    )),
                }
            }
            plan.obstacles.extend(
                obstacles
                    .iter()
                    .map(|obstacle| format!("{exchange}: {obstacle}")),
            );
            // An exchange that already has this type is retyped too, because an interrupted run may
            // have left its routes unindexed.
            plan.retype(exchange, &exchange.routing);
        }
        plan
    }

    pub fn undo(exchanges: &[DelayedExchange], nodes: &[Node]) -> Self {
        let mut plan = Self::back(exchanges);
        for Node { node, .. } in nodes.iter().filter(|node| !node.plugin_enabled) {
            plan.obstacles.push(format!(
                "the plugin is disabled on {node}; enable it, or run `xdelay migrate shim`"
            ));
        }
        plan
    }

    /// Returns the plan that gives the exchanges the plugin's type, and points their bypasses at
    /// them.
    pub(super) fn back(exchanges: &[DelayedExchange]) -> Self {
        let mut plan = Self::default();
        for exchange in exchanges {
            plan.retype(exchange, PLUGIN_TYPE);
            for bypass in exchange.bypasses_to_point_back() {
                plan.repoint(bypass, &exchange.front(), &exchange.name);
            }
        }
        plan
    }

    pub(super) fn drop_unchanged(&mut self) {
        self.retype.retain(|step| step.from != step.to);
    }

    /// Applies the plan. xdelay must already have marks for the exchanges. If `watch_ms` is given,
    /// the types change only after the plugin has taken no message for that long.
    pub fn apply(&self, broker: &Rabbitmqctl, watch_ms: Option<u64>) -> Result<()> {
        // The exemptions come first, so that no policy harms the first messages that reach a front.
        let exempt = TOPOLOGY.call("exempt", &self.exempt);
        let repoint = TOPOLOGY.call("repoint", &self.repoint);
        let retype = TOPOLOGY.call("retype", &self.retype);
        let Some(watch_ms) = watch_ms else {
            return broker
                .eval::<IgnoredAny>(&[exempt, repoint, retype])
                .map(drop);
        };
        let ((), (), busy): ((), (), Vec<(String, String)>) =
            broker.eval(&[exempt, repoint, PLUGIN.call("watch", watch_ms)])?;
        let busy = self
            .retype
            .iter()
            .filter(|step| busy.contains(&(step.vhost.clone(), step.exchange.clone())))
            .map(|step| format!("{:?} in vhost {:?}", step.exchange, step.vhost))
            .join(", ");
        ensure!(
            busy.is_empty(),
            "the plugin still takes messages for {busy}, which would arrive early after a swap. \
             No exchange was swapped. Move their publishers to the gateway and run this again"
        );
        broker.eval::<IgnoredAny>(&[retype]).map(drop)
    }

    pub fn apply_undo(&self, broker: &Rabbitmqctl) -> Result<()> {
        broker.eval::<IgnoredAny>(&self.calls_back()).map(drop)
    }

    /// Returns the calls for a plan that leads back to the plugin's type. The exchanges get that
    /// type before any bypass is pointed at them.
    pub(super) fn calls_back(&self) -> [serde_json::Value; 2] {
        let retype = TOPOLOGY.call("retype", &self.retype);
        [retype, TOPOLOGY.call("repoint", &self.repoint)]
    }

    fn repoint(&mut self, bypass: &Bypass, from: &str, to: &str) {
        self.repoint.push(Repoint {
            kind: bypass.kind,
            vhost: bypass.vhost.clone(),
            name: bypass.name.clone(),
            from: from.into(),
            to: to.into(),
            description: bypass.to_string(),
        });
    }

    fn retype(&mut self, exchange: &DelayedExchange, to: &str) {
        let from = match exchange.needs_plugin {
            true => PLUGIN_TYPE,
            false => &exchange.routing,
        };
        self.retype.push(Retype {
            vhost: exchange.vhost.clone(),
            exchange: exchange.name.clone(),
            from: from.into(),
            to: to.into(),
        });
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for exemption in &self.exempt {
            writeln!(f, "In vhost {:?}, add {exemption}.", exemption.vhost)?;
        }
        for step in &self.repoint {
            let (vhost, bypass, to) = (&step.vhost, &step.description, &step.to);
            writeln!(f, "In vhost {vhost:?}, point {bypass} at {to:?}.")?;
        }
        for step in &self.retype {
            let (vhost, name, to) = (&step.vhost, &step.exchange, &step.to);
            write!(f, "In vhost {vhost:?}, ")?;
            match step.from == step.to {
                true => writeln!(f, "exchange {name:?} has the type {to:?} already.")?,
                false => writeln!(f, "give exchange {name:?} the type {to:?}.")?,
            }
        }
        self.obstacles
            .iter()
            .try_for_each(|obstacle| writeln!(f, "In the way: {obstacle}."))
    }
}
