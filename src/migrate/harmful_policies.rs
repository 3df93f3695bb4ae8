//! Finds the policies that harm xdelay's queues, and makes the policy that exempts those queues.
//!
//! A queue obeys one policy and one operator policy: of each kind, the match with the highest
//! priority. No queue argument can lift a policy's limit, so the remedy is a policy that outranks
//! it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::definitions::{Definitions, Entry};
use super::inventory::DelayedExchange;
use super::own_topology;
use super::policy_pattern::Pattern;
use crate::broker::topology::DELIVERY_LIMIT;
use crate::names::{self, OWN_PATTERN};
use crate::shell::quote;

/// An exemption has at least this priority, so that policies which the user adds later are likely
/// to rank below it.
pub const PRIORITY_MIN: i64 = 100;
/// These keys say where a queue's replicas live, so an exemption keeps them.
const KEPT_KEYS: [&str; 2] = ["queue-leader-locator", "target-group-size"];
/// The broker does not apply a policy to a quorum queue at all if it has one of these keys.
const KEYS_OF_OTHER_QUEUES: [&str; 11] = [
    "ha-mode",
    "ha-params",
    "ha-promote-on-failure",
    "ha-promote-on-shutdown",
    "ha-sync-mode",
    "initial-cluster-size",
    "max-age",
    "max-priority",
    "queue-master-locator",
    "queue-mode",
    "stream-max-segment-size-bytes",
];

/// The serialized names are those of the broker's runtime parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PolicyKind {
    Policy,
    OperatorPolicy,
}

/// An exemption is a policy that covers only xdelay's queues, and outranks the policies that would
/// harm them.
#[derive(Debug, Serialize)]
pub struct Exemption {
    pub kind: PolicyKind,
    /// The vhost is empty in the definitions of a single vhost.
    pub vhost: String,
    name: String,
    priority: i64,
    pattern: String,
    definition: Map<String, Value>,
    /// Each cause names a policy that the exemption outranks, and the harm that this policy would
    /// do.
    pub causes: Vec<String>,
}

/// Returns the vhosts in which, according to the definitions, xdelay has queues or will have them.
pub fn served_vhosts<'a>(
    definitions: &'a Definitions,
    exchanges: &'a [DelayedExchange],
) -> BTreeSet<&'a str> {
    let with_queues = own_topology::queues(definitions).map(|queue| queue.text("vhost"));
    exchanges
        .iter()
        .map(|it| &*it.vhost)
        .chain(with_queues)
        .collect()
}

/// Returns the exemptions that these vhosts need and do not have.
pub fn missing_exemptions<'a>(
    definitions: &Definitions,
    exchanges: &[DelayedExchange],
    vhosts: impl IntoIterator<Item = &'a str>,
) -> Vec<Exemption> {
    let mut missing = Vec::new();
    for vhost in vhosts {
        let queues = queues_in(definitions, exchanges, vhost);
        for kind in [PolicyKind::Policy, PolicyKind::OperatorPolicy] {
            let policies = Policy::all(definitions, kind, vhost);
            missing.extend(Exemption::against(&policies, &queues, kind, vhost));
        }
    }
    missing
}

/// Maps the name of each of xdelay's present and future queues to whether the queue has outdated
/// arguments.
fn queues_in(
    definitions: &Definitions,
    exchanges: &[DelayedExchange],
    vhost: &str,
) -> BTreeMap<String, bool> {
    let fronts = exchanges
        .iter()
        .filter(|it| it.vhost == vhost)
        .map(DelayedExchange::front);
    let fixed = names::FIXED_QUEUES.into_iter();
    let future = fixed
        .chain([names::CANARY, names::SETTINGS])
        .map(String::from);
    let present = own_topology::queues(definitions)
        .filter(|queue| queue.text("vhost") == vhost)
        .map(|queue| (queue.text("name").into(), own_topology::is_outdated(queue)));
    future
        .chain(fronts)
        .map(|name| (name, false))
        .chain(present)
        .collect()
}

impl Exemption {
    pub fn new(kind: PolicyKind, vhost: &str) -> Self {
        Self {
            kind,
            vhost: vhost.into(),
            name: names::INTAKE.into(),
            priority: PRIORITY_MIN,
            pattern: own_pattern(),
            // The broker refuses an empty policy, so the definition repeats a limit that the queues
            // already have as an argument.
            definition: Map::from_iter([("delivery-limit".into(), DELIVERY_LIMIT.into())]),
            causes: Vec::new(),
        }
    }

    /// Returns the exemption that outranks the harmful policies, or `None` if no policy does harm.
    fn against(
        policies: &[Policy],
        queues: &BTreeMap<String, bool>,
        kind: PolicyKind,
        vhost: &str,
    ) -> Option<Self> {
        let mut exemption = Self::new(kind, vhost);
        let mut reported = BTreeSet::new();
        for (queue, &is_outdated) in queues {
            for policy in in_force(policies, queue) {
                let harms = policy.harms(is_outdated);
                if !harms.is_empty() && reported.insert(policy.name) {
                    let verb = policy.pattern.as_ref().map_or("may cover", |_| "covers");
                    exemption.causes.push(format!(
                        "{kind} {:?} {verb} xdelay's queue {queue:?}, where {}",
                        policy.name,
                        harms.join(", and ")
                    ));
                }
            }
        }
        if exemption.causes.is_empty() {
            return None;
        }
        for policy in in_force(policies, names::INTAKE).filter(|it| it.pattern.is_some()) {
            let kept = policy
                .definition
                .iter()
                .filter(|(key, _)| KEPT_KEYS.contains(key));
            exemption
                .definition
                .extend(kept.map(|(&key, &value)| (key.into(), value.clone())));
        }
        // An earlier exemption is replaced. Any other policy of that name is the user's, and stays.
        let is_taken = |name: &str| policies.iter().any(|it| it.name == name && !it.is_own);
        let numbered = (2..).map(|number| format!("{}-{number}", names::INTAKE));
        let mut candidates = [exemption.name].into_iter().chain(numbered);
        exemption.name = candidates.find(|name| !is_taken(name))?;
        exemption.priority = policies
            .iter()
            .filter(|it| it.name != exemption.name)
            .map(|it| (it.priority as i64).saturating_add(1))
            .fold(PRIORITY_MIN, i64::max);
        Some(exemption)
    }

    /// Returns the shell command that sets the exemption.
    pub fn command(&self) -> String {
        let verb = match self.kind {
            PolicyKind::Policy => "set_policy",
            PolicyKind::OperatorPolicy => "set_operator_policy",
        };
        let definition = Value::from(self.definition.clone()).to_string();
        let words = [&self.name, &self.pattern, &definition].map(|word| quote(word));
        format!(
            "rabbitmqctl {verb} -p {} --apply-to queues --priority {} {}",
            quote(&self.vhost.replace(char::is_control, "\u{fffd}")),
            self.priority,
            words.join(" ")
        )
    }

    pub fn add_to(&self, definitions: &mut Definitions) {
        let mut policy = json!({
            "pattern": self.pattern, "apply-to": "queues", "priority": self.priority,
            "definition": self.definition,
        });
        let section = match self.kind {
            PolicyKind::Policy => "policies",
            PolicyKind::OperatorPolicy => {
                policy = json!({"component": self.kind, "value": policy});
                "parameters"
            }
        };
        policy["name"] = self.name.as_str().into();
        definitions.replace(section, &self.vhost, &["name", "component"], policy);
    }
}

impl fmt::Display for Exemption {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (kind, name, causes) = (self.kind, &self.name, self.causes.join("; "));
        write!(f, "the {kind} {name:?}, since {causes}")
    }
}

impl fmt::Display for PolicyKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Policy => "policy",
            Self::OperatorPolicy => "operator policy",
        })
    }
}

struct Policy<'a> {
    name: &'a str,
    /// The pattern is `None` if only the broker can read it.
    pattern: Option<Pattern>,
    /// This field is true if the policy has the pattern of an exemption.
    is_own: bool,
    priority: f64,
    fits_quorum_queues: bool,
    definition: BTreeMap<&'a str, &'a Value>,
}

impl<'a> Policy<'a> {
    fn all(definitions: &'a Definitions, kind: PolicyKind, vhost: &str) -> Vec<Self> {
        let is_here = |entry: &Entry| entry.text("vhost") == vhost;
        match kind {
            PolicyKind::Policy => definitions
                .section("policies")
                .filter(is_here)
                .map(|entry| Self::new(entry, entry.value, "definition"))
                .collect(),
            PolicyKind::OperatorPolicy => definitions
                .operator_policies()
                .filter(is_here)
                .map(|entry| Self::new(entry, &entry.value["value"], "value/definition"))
                .collect(),
        }
    }

    fn new(entry: Entry<'a>, policy: &Value, definition_path: &str) -> Self {
        let definition = BTreeMap::from_iter(entry.fields(definition_path));
        let pattern = policy["pattern"].as_str().unwrap_or_default();
        let apply_to = policy["apply-to"].as_str().unwrap_or("all");
        Self {
            name: entry.text("name"),
            pattern: Pattern::new(pattern),
            is_own: pattern == own_pattern(),
            priority: policy["priority"].as_f64().unwrap_or_default(),
            fits_quorum_queues: matches!(apply_to, "all" | "queues" | "quorum_queues")
                && !definition
                    .keys()
                    .any(|key| KEYS_OF_OTHER_QUEUES.contains(key)),
            definition,
        }
    }

    /// Describes what each harmful key of the policy does. The queues' arguments override the other
    /// keys, including `dead-letter-*`.
    fn harms(&self, is_outdated: bool) -> Vec<String> {
        let harm = |(&key, &value): (&&str, &&Value)| {
            let is_lower = |limit| (0..i64::from(DELIVERY_LIMIT)).contains(&limit);
            let effect = match key {
                "expires" => "deletes the queue with its messages",
                "message-ttl" => "can delay, reorder or lose messages",
                "max-length" | "max-length-bytes" => "refuses or loses messages at the limit",
                "overflow" if value != "reject-publish" => "lets the broker drop messages",
                "delivery-limit" if value.as_i64().is_some_and(is_lower) => {
                    "reorders messages, so that a cancel can miss"
                }
                "delayed-retry-type" if is_outdated && value != "disabled" => {
                    "holds redeliveries back"
                }
                _ => return None,
            };
            Some(format!("{key} {effect}"))
        };
        self.definition.iter().filter_map(harm).collect()
    }
}

/// Returns the policies that a queue may obey. There are several if they share the highest
/// priority, or if a pattern cannot be read.
fn in_force<'p, 'a>(
    policies: &'p [Policy<'a>],
    queue: &'p str,
) -> impl Iterator<Item = &'p Policy<'a>> {
    let matching = policies.iter().filter(move |policy| {
        policy.fits_quorum_queues && policy.pattern.as_ref().is_none_or(|it| it.matches(queue))
    });
    let highest = matching
        .clone()
        .filter(|it| it.pattern.is_some())
        .map(|it| it.priority)
        .fold(f64::MIN, f64::max);
    matching.filter(move |it| it.priority >= highest)
}

fn own_pattern() -> String {
    format!("^{OWN_PATTERN}$")
}
