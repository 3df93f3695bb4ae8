//! Describes which of the two plugins a node has, and what keeps that from changing.

use serde::{Deserialize, Serialize};

use crate::shell::quote;
use crate::shim::package::PLUGIN_NAME;

pub const OLD_PLUGIN_NAME: &str = "rabbitmq_delayed_message_exchange";

#[derive(Deserialize, Serialize)]
pub struct Installation {
    pub node: String,
    pub owner: Owner,
    pub old: PluginState,
    pub shim: PluginState,
    /// The shim goes into this one of the node's plugin folders.
    pub folder: Path,
    /// This file lists the plugins that the node starts with.
    pub list: Path,
    /// The node rewrites that file from `RABBITMQ_ENABLED_PLUGINS` at each start.
    pub is_list_from_environment: bool,
}

/// The owner is the plugin that routes the messages of `x-delayed-message` exchanges.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    Old,
    Shim,
    Other,
    Nobody,
}

#[derive(Deserialize, Serialize)]
pub struct PluginState {
    pub installed: bool,
    pub enabled: bool,
    pub running: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Path {
    pub name: String,
    pub writable: bool,
}

impl Installation {
    /// Returns what keeps the shim from getting the type on this node.
    pub fn obstacles_to_shim(&self) -> impl Iterator<Item = String> {
        let (node, folder) = (&self.node, &self.folder.name);
        let read_only = (!self.shim.installed && !self.folder.writable).then(|| {
            format!(
                "{node} cannot write to its plugins folder; put the shim there, as root or in its \
                 image, with `xdelay shim build --output {}`",
                quote(folder)
            )
        });
        read_only
            .into_iter()
            .chain(self.common_obstacles(PLUGIN_NAME, &self.shim))
    }

    /// Returns what keeps the old plugin from getting the type back on this node.
    pub fn obstacles_to_old(&self) -> impl Iterator<Item = String> {
        let missing = (!self.old.installed).then(|| {
            let (node, folder) = (&self.node, &self.folder.name);
            format!("{node} does not have {OLD_PLUGIN_NAME}; put its .ez file in {folder:?}")
        });
        missing
            .into_iter()
            .chain(self.common_obstacles(OLD_PLUGIN_NAME, &self.old))
    }

    fn common_obstacles(&self, name: &str, state: &PluginState) -> Vec<String> {
        let (node, list) = (&self.node, &self.list.name);
        let read_only = (!state.enabled && !self.list.writable).then(|| {
            format!(
                "{node} cannot write to {list:?}; add {name} to that list, and remove nothing from it"
            )
        });
        let foreign = (self.owner == Owner::Other).then(|| {
            format!("on {node}, x-delayed-message belongs to a plugin that xdelay does not know")
        });
        read_only.into_iter().chain(foreign).collect()
    }

    /// Returns why the shim does not serve alone on this node, now and after a restart.
    pub fn unfinished(&self) -> Option<String> {
        let (node, list) = (&self.node, &self.list.name);
        let is_live = self.owner == Owner::Shim && self.shim.running && !self.old.running;
        if is_live && self.old.enabled && !self.list.writable {
            return Some(format!(
                "{node} would give the type back to the old plugin at its next start; remove \
                 {OLD_PLUGIN_NAME} from {list:?}, which the node cannot write to"
            ));
        }
        (!is_live || self.old.enabled || !self.shim.enabled || !self.shim.installed).then(|| {
            format!("the change to the shim is not complete on {node}; run `xdelay migrate shim`")
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read_only_node(owner: &str, old_runs: bool, has_shim: bool) -> Installation {
        let node = json!({
            "node": "rabbit@a", "owner": owner, "is_list_from_environment": false,
            "old": {"installed": true, "enabled": true, "running": old_runs},
            "shim": {"installed": has_shim, "enabled": has_shim, "running": has_shim},
            "folder": {"name": "/my plugins", "writable": false},
            "list": {"name": "/etc/enabled_plugins", "writable": false},
        });
        serde_json::from_value(node).unwrap()
    }

    #[test]
    fn a_node_with_read_only_files_is_told_each_step() {
        let obstacles = Vec::from_iter(read_only_node("old", true, false).obstacles_to_shim());
        assert!(obstacles[0].contains("`xdelay shim build --output '/my plugins'`"));
        assert!(obstacles[1].contains("add xdelay_shim to that list"));
        let prepared = read_only_node("old", true, true);
        assert_eq!(prepared.obstacles_to_shim().count(), 0);
        let changed_over = read_only_node("shim", false, true).unfinished().unwrap();
        assert!(changed_over.contains("remove rabbitmq_delayed_message_exchange from"));
    }
}
