//! Picks from the management API's lists what matters to xdelay.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::message::{Target, time};
use crate::migrate::PLUGIN_TYPE;
use crate::migrate::definitions::Definitions;
use crate::{amqp, names};

/// The status and the doctor say this of a vhost that the API shows, and that xdelay cannot serve.
pub const CLOSED: &str =
    "an exchange carries x-delayed-type, but xdelay's user has no permissions in this vhost";
/// The status and the doctor say this of a vhost that xdelay serves, and that the API does not show.
pub const HIDDEN: &str = "the user of --management-url has no permissions in this vhost, so its exchanges and policies are not checked";

#[derive(Debug, Deserialize)]
pub struct Exchange {
    vhost: Arc<str>,
    name: Arc<str>,
    #[serde(rename = "type")]
    pub kind: String,
    pub auto_delete: bool,
    #[serde(default)]
    arguments: Arguments,
}

/// Clients choose the arguments, and one that is nested too deeply would make the whole list
/// unreadable. So no value is parsed.
#[derive(Debug, Default, Deserialize)]
struct Arguments {
    #[serde(default, rename = "x-delayed-type")]
    routing_type: Option<IgnoredAny>,
    #[serde(default, rename = "x-delayed-default")]
    default_delay: Value,
}

pub struct Listing {
    /// The API shows these vhosts to its user.
    pub vhosts: BTreeSet<Arc<str>>,
    /// These exchanges [need a mark](Exchange::needs_mark).
    pub to_mark: Vec<Target>,
    /// The definitions have only what is needed to judge the policies.
    pub definitions: Definitions,
}

impl Exchange {
    pub fn default_delay_ms(&self) -> Option<u64> {
        let given = amqp::Value::from_json(&self.arguments.default_delay).ok()?;
        time::unsigned_duration(&given)
    }

    /// Returns true for an ordinary exchange that carries `x-delayed-type`. The broker itself delays
    /// at an exchange of the plugin's type.
    pub fn needs_mark(&self) -> bool {
        self.arguments.routing_type.is_some()
            && self.kind != PLUGIN_TYPE
            && !names::is_own(self.name.as_bytes())
    }
}

impl Listing {
    /// Every vhost has the default exchange, so `exchanges` names the vhosts too. It also names the
    /// fronts' queues, which spares the broker a list of all its queues.
    pub fn new(exchanges: Vec<Exchange>, policies: Vec<Value>, of_operators: Vec<Value>) -> Self {
        let vhosts = BTreeSet::from_iter(exchanges.iter().map(|it| it.vhost.clone()));
        let to_mark = exchanges.iter().filter(|it| it.needs_mark());
        let to_mark = to_mark.map(|it| Target::new(it.vhost.clone(), it.name.clone()));
        let fronts = exchanges
            .iter()
            .filter(|it| it.name.starts_with(names::FRONT_PREFIX))
            .map(|it| json!({"vhost": it.vhost, "name": it.name}));
        let parameters = of_operators.iter().map(|it| {
            json!({"component": "operator_policy", "vhost": it["vhost"], "name": it["name"], "value": it})
        });
        let definitions = Definitions::from(json!({
            "vhosts": Vec::from_iter(vhosts.iter().map(|it| json!({"name": it}))),
            "queues": Vec::from_iter(fronts),
            "policies": policies,
            "parameters": Vec::from_iter(parameters),
        }));
        Self {
            vhosts,
            to_mark: to_mark.collect(),
            definitions,
        }
    }

    pub fn has_exchange_to_mark(&self, vhost: &str) -> bool {
        self.to_mark.iter().any(|it| &*it.vhost == vhost)
    }
}
