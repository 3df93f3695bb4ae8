//! Plans and makes the change from the old plugin to the shim on a live broker, and back.
//!
//! Every step leaves a broker that delays correctly, and may be repeated:
//!
//! 1. The shim starts on every node, and xdelay reads its queues.
//! 2. The shim gets the type, so that the old plugin takes no more messages.
//! 3. The [pending messages](super::pending_messages) move, and the old plugin delivers those that
//!    are due soon.
//! 4. The old plugin, now empty, is disabled.
//! 5. The exchanges that were [swapped](super::swap) get the type back.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use base64::prelude::*;
use itertools::Itertools;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::calls::{CHANGE_OVER, PLUGIN};
use super::installation::{Installation, OLD_PLUGIN_NAME, Owner};
use super::inventory::{DelayedExchange, delayed_exchanges};
use super::plugin_status::PluginStatus;
use super::{PLUGIN_TYPE, rights, swap};
use crate::admin::status::Status;
use crate::message::{Target, headers};
use crate::names::is_own;
use crate::rabbitmqctl::Rabbitmqctl;
use crate::shim::package::{self, FILE_NAME, PLUGIN_NAME};

/// The wait for the old plugin ends when it has delivered no overdue message for this long.
const DELIVERY_TIMEOUT_MS: u64 = 30_000;

const RENAME_ADVICE: &str = "xdelay would act on it in a new message, or make that a dead letter; \
    have the publishers rename it, and then add --headers-renamed";

#[derive(Default, Serialize)]
pub struct Plan {
    steps: Vec<String>,
    /// This part of the plan is for the exchanges that were swapped.
    adopt: swap::Plan,
    /// The notes name what the plan leaves to the operator.
    notes: Vec<String>,
    /// The plan is not applied while it has any obstacle.
    pub obstacles: Vec<String>,
    #[serde(skip)]
    vhosts: Vec<String>,
    #[serde(skip)]
    needs_archive: bool,
}

impl Plan {
    pub fn forward(
        broker: &Rabbitmqctl,
        status: &PluginStatus,
        sidecar: &Status,
        headers_renamed: bool,
    ) -> Result<Self> {
        let mut plan = Self::default();
        let exchanges = plan.choose_exchanges(status, sidecar)?;
        for exchange in &exchanges {
            let obstacles = exchange.shim_obstacles.iter();
            plan.obstacles
                .extend(obstacles.map(|it| format!("{exchange}: {it}")));
        }
        plan.adopt = swap::Plan::back(&exchanges);
        plan.adopt.drop_unchanged();
        for (installation, node) in status.installations.iter().zip(&status.nodes) {
            plan.add_node(installation, node.pending);
        }

        // The old plugin may hold messages for an exchange that has been deleted.
        let (held, found): (Vec<(String, String)>, _) = broker.eval(&[
            PLUGIN.call("exchanges", ()),
            PLUGIN.call("headers", reserved_headers()),
        ])?;
        // A run that has stopped halfway has to finish, whatever the headers.
        match headers_renamed || status.has_shim_type() {
            true => plan
                .notes
                .extend(header_warnings(found, "they lose it at release")),
            false => plan.obstacles.extend(header_warnings(found, RENAME_ADVICE)),
        }
        let declared = exchanges.into_iter().map(|it| (it.vhost, it.name));
        let names = declared.chain(held).unique();
        let targets = Vec::from_iter(names.map(|(vhost, name)| Target::new(vhost, name)));
        plan.vhosts = Vec::from_iter(targets.iter().map(|it| it.vhost.to_string()).unique());
        plan.obstacles
            .extend(rights::obstacles(broker, &sidecar.instance, &targets)?);
        // The shim's own problems, such as a closed vhost, must not keep a second run from finishing.
        let problems = sidecar.problems.iter();
        let problems = problems.map(|it| format!("xdelay has a problem: {it}"));
        match sidecar.ready && status.has_shim_type() {
            true => plan.notes.extend(problems),
            false => plan.obstacles.extend(problems),
        }
        if sidecar.paused {
            let obstacle = "xdelay is paused, and would deliver nothing; run `xdelay resume`";
            plan.obstacles.push(obstacle.into());
        }
        Ok(plan)
    }

    pub fn undo(status: &PluginStatus) -> Self {
        let mut plan = Self::default();
        for it in &status.installations {
            plan.obstacles.extend(it.obstacles_to_old());
            if it.owner != Owner::Old || !it.old.enabled {
                let node = &it.node;
                let step = format!("On {node}, enable the old plugin and give it the type");
                plan.steps.push(step);
            }
            plan.note_environment(it, OLD_PLUGIN_NAME);
        }
        plan.notes.push(format!(
            "keep xdelay running until `xdelay status` shows nothing pending and the queues \
             x-delayed.shim* are empty; then run `rabbitmq-plugins disable {PLUGIN_NAME}` on each node"
        ));
        plan
    }

    /// Returns the exchanges that the shim will serve. An ordinary exchange is among them only if it
    /// has `x-delayed-type` and a mark or a front, because clients may declare any other with its ordinary type.
    fn choose_exchanges(
        &mut self,
        status: &PluginStatus,
        sidecar: &Status,
    ) -> Result<Vec<DelayedExchange>> {
        let marked = sidecar
            .targets
            .iter()
            .filter(|it| it.delayed_type.is_some());
        let marked = BTreeSet::from_iter(marked.map(|it| (&*it.vhost, &*it.exchange)));
        let mut exchanges = delayed_exchanges(&status.definitions)?;
        exchanges.retain(|it| {
            let has_front = it.bypasses.iter().any(|bypass| bypass.by_front);
            it.needs_plugin || has_front || marked.contains(&(&*it.vhost, &*it.name))
        });
        let chosen = BTreeSet::from_iter(exchanges.iter().map(|it| (&*it.vhost, &*it.name)));
        for entry in status.definitions.section("exchanges") {
            let key = (entry.text("vhost"), entry.text("name"));
            let seems_delayed = marked.contains(&key)
                || !(entry.text("arguments/x-delayed-type").is_empty() || is_own(key.1.as_bytes()));
            if seems_delayed && !chosen.contains(&key) {
                self.notes.push(format!(
                    "the {} stays an ordinary one, and delays only through the gateway; for the \
                     shim, declare it anew as {PLUGIN_TYPE}",
                    entry.describe("exchange")
                ));
            }
        }
        Ok(exchanges)
    }

    fn add_node(&mut self, it: &Installation, pending: u64) {
        let node = &it.node;
        let steps = [
            (!it.shim.installed).then(|| format!("put {FILE_NAME} in {:?}", it.folder.name)),
            (!it.shim.enabled || !it.shim.running).then(|| "enable the shim".into()),
            (it.owner != Owner::Shim).then(|| "give the shim the type".into()),
            (pending > 0).then(|| format!("move {pending} pending messages to xdelay")),
            (it.old.enabled || it.old.running).then(|| "disable the old plugin".into()),
        ];
        let steps = steps.into_iter().flatten().join(", ");
        self.steps
            .extend((!steps.is_empty()).then(|| format!("On {node}, {steps}")));
        self.needs_archive |= !it.shim.installed;
        self.obstacles.extend(it.obstacles_to_shim());
        self.note_environment(it, &format!("{PLUGIN_NAME} in place of {OLD_PLUGIN_NAME}"));
    }

    fn note_environment(&mut self, it: &Installation, plugin: &str) {
        self.notes.extend(it.is_list_from_environment.then(|| {
            let node = &it.node;
            format!("before {node} restarts, name {plugin} in its RABBITMQ_ENABLED_PLUGINS")
        }));
    }

    /// Takes steps 1 and 2.
    pub fn give_type_to_shim(&self, broker: &Rabbitmqctl) -> Result<()> {
        let archive = self.needs_archive.then(|| package::build(broker));
        let archive = BASE64_STANDARD.encode(archive.transpose()?.unwrap_or_default());
        let request = json!({"file": FILE_NAME, "archive": archive, "vhosts": self.vhosts});
        let start = CHANGE_OVER.call("start_shim", request);
        let give = CHANGE_OVER.call("give_to_shim", ());
        broker.eval::<IgnoredAny>(&[start, give]).map(drop)
    }

    /// Waits until the old plugin has delivered the messages that were left to it, and then takes
    /// steps 4 and 5.
    pub fn finish(&self, broker: &Rabbitmqctl) -> Result<()> {
        let wait = PLUGIN.call("await_empty", DELIVERY_TIMEOUT_MS);
        let stop = CHANGE_OVER.call("stop_old", ());
        let [retype, repoint] = self.adopt.calls_back();
        let calls = [wait, stop, retype, repoint];
        broker.eval::<IgnoredAny>(&calls).map(drop)
    }
}

/// Returns a pattern for the header names that mean something to xdelay, and nothing to the old
/// plugin. It matches printable characters only.
fn reserved_headers() -> String {
    format!("^({}[ -~]*|{}$)", headers::PREFIX, headers::DELIVERY_TIME)
}

fn header_warnings(found: Vec<[String; 3]>, advice: &str) -> impl Iterator<Item = String> {
    found.into_iter().map(move |[vhost, exchange, header]| {
        format!(
            "messages for exchange {exchange:?} in vhost {vhost:?} have the header {header:?}, \
             which the old plugin ignores; {advice}"
        )
    })
}

/// Gives the type back to the old plugin. The shim stays enabled, so that xdelay finds its queues.
pub fn undo(broker: &Rabbitmqctl) -> Result<()> {
    let give = CHANGE_OVER.call("give_to_old", ());
    broker.eval::<IgnoredAny>(&[give]).map(drop)
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let lines = |start: &str, lines: &[String]| {
            String::from_iter(lines.iter().map(|it| format!("{start}{it}.\n")))
        };
        write!(
            f,
            "{}{}{}{}",
            lines("", &self.steps),
            self.adopt,
            lines("Note: ", &self.notes),
            lines("In the way: ", &self.obstacles)
        )
    }
}
