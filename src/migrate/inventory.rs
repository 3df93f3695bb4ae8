//! Finds the delayed exchanges in definitions, and everything that touches them.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail, ensure};
use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::PLUGIN_TYPE;
use super::definition_checks::exchange_type_error;
use super::definitions::{Definitions, Entry, vhost_suffix};
use super::exchange_graph::ExchangeGraph;
use crate::amqp::SHORT_STRING_MAX;
use crate::names::{self, behind_front};

/// A delayed exchange either has the plugin's type, or has been swapped and still has
/// `x-delayed-type` among its arguments.
#[derive(Debug, Default, Serialize)]
pub struct DelayedExchange {
    /// The vhost is empty in the definitions of a single vhost.
    pub vhost: String,
    pub name: String,
    /// The exchange routes as an exchange of this type does, such as `topic`.
    #[serde(rename = "type")]
    pub routing: String,
    pub needs_plugin: bool,
    /// These bindings have the exchange as their source.
    pub bindings: Vec<Binding>,
    pub policies: Vec<String>,
    /// These shovels read from the exchange.
    pub shovels_out: Vec<String>,
    #[serde(rename = "side_roads")]
    pub bypasses: Vec<Bypass>,
    /// Each obstacle says what must change before xdelay can serve the exchange without the shim.
    pub obstacles: Vec<String>,
    /// These of the obstacles are in the shim's way too.
    pub shim_obstacles: Vec<String>,
    #[serde(skip)]
    pub type_pointer: String,
}

#[derive(Debug, Serialize)]
pub struct Binding {
    pub destination_type: String,
    pub destination: String,
    pub routing_key: String,
}

/// A bypass is a way into a delayed exchange that does not pass through the gateway.
#[derive(Debug, Serialize)]
pub struct Bypass {
    pub kind: BypassKind,
    /// The bypass starts from the exchange, queue, policy or shovel of this name.
    pub name: String,
    pub vhost: String,
    /// This field is true if the bypass already leads to the exchange's front.
    pub by_front: bool,
    /// This JSON pointer locates the place where the bypass names the delayed exchange.
    #[serde(skip)]
    pub pointer: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum BypassKind {
    Binding,
    DeadLetterArgument,
    DeadLetterPolicy,
    AlternateArgument,
    AlternatePolicy,
    Shovel,
    /// A shovel that gives a host or an AMQP 1.0 address may mean an exchange on another broker.
    RemoteShovel,
    Federation,
}

/// A remedy says how the messages of a bypass keep their delay without the plugin.
#[derive(Clone, Copy, PartialEq)]
pub enum Remedy {
    /// The bypass is pointed at the front.
    Front,
    /// The bypass has to be pointed at the front by a new declare, because a live broker cannot
    /// change an argument.
    FrontByRedeclaring,
    /// The bypass stays. Its deliveries name the delayed exchange, so the gateway can hold them
    /// back.
    Gateway,
}

/// Returns the delayed exchanges in the definitions, sorted by vhost and name.
pub fn delayed_exchanges(definitions: &Definitions) -> Result<Vec<DelayedExchange>> {
    let mut found = Inventory::default();
    for exchange in definitions.section("exchanges") {
        found.add_exchange(exchange)?;
    }
    for binding in definitions.section("bindings") {
        found.add_binding(binding);
    }
    for queue in definitions.section("queues") {
        let path = "arguments/x-dead-letter-exchange";
        found.add_bypass(BypassKind::DeadLetterArgument, queue, path);
    }
    for exchange in definitions.section("exchanges") {
        if found.named_by(exchange, "name").is_none() {
            let path = "arguments/alternate-exchange";
            found.add_bypass(BypassKind::AlternateArgument, exchange, path);
        }
    }
    for policy in definitions.section("policies") {
        found.add_policy(policy);
    }
    for parameter in definitions.section("parameters") {
        if parameter.text("component") == "shovel" {
            found.add_shovel(parameter);
        }
    }
    let graph = ExchangeGraph::new(definitions);
    let mut exchanges = Vec::from_iter(found.0.into_values());
    for exchange in exchanges.iter_mut().filter(|it| it.needs_front()) {
        exchange.check_front(&graph);
    }
    Ok(exchanges)
}

impl DelayedExchange {
    pub fn front(&self) -> String {
        names::front(&self.name)
    }

    pub fn needs_front(&self) -> bool {
        self.bypasses
            .iter()
            .any(|bypass| bypass.by_front || bypass.kind.remedy() != Remedy::Gateway)
    }

    /// Returns the bypasses that still lead straight to the exchange, and not to its front.
    pub fn direct_bypasses(&self) -> impl Iterator<Item = &Bypass> {
        self.bypasses.iter().filter(|bypass| !bypass.by_front)
    }

    /// Returns the direct bypasses that lose their delay unless they are pointed at the front.
    pub fn bypasses_to_repoint(&self) -> impl Iterator<Item = &Bypass> {
        self.direct_bypasses()
            .filter(|it| it.kind.remedy() != Remedy::Gateway)
    }

    /// Returns the bypasses that lead to the front, and that a live broker can point at the exchange.
    pub fn bypasses_to_point_back(&self) -> impl Iterator<Item = &Bypass> {
        let is_movable = |it: &&Bypass| it.by_front && it.kind.remedy() == Remedy::Front;
        self.bypasses.iter().filter(is_movable)
    }

    fn check_front(&mut self, graph: &ExchangeGraph) {
        if self.front().len() > SHORT_STRING_MAX {
            self.obstacles
                .push("its name is too long to make a front's name from".into());
        }
        if let Some(last) = graph.last_in_cycle(&self.vhost, &self.name) {
            self.obstacles.push(format!(
                "it routes to exchange {last:?}, which routes back to it, so that messages would go \
                 round its front for ever; remove one of the bindings"
            ));
        }
    }
}

impl BypassKind {
    pub fn remedy(self) -> Remedy {
        match self {
            Self::Binding | Self::DeadLetterPolicy | Self::AlternatePolicy | Self::Shovel => {
                Remedy::Front
            }
            Self::AlternateArgument => Remedy::FrontByRedeclaring,
            Self::DeadLetterArgument | Self::RemoteShovel | Self::Federation => Remedy::Gateway,
        }
    }
}

impl fmt::Display for DelayedExchange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "exchange {:?}{}", self.name, vhost_suffix(&self.vhost))
    }
}

impl fmt::Display for Bypass {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bypass = match self.kind {
            BypassKind::Binding => "the binding from exchange",
            BypassKind::DeadLetterArgument => "the dead-letter argument of queue",
            BypassKind::DeadLetterPolicy => "the dead-letter exchange of policy",
            BypassKind::AlternateArgument => "the alternate-exchange argument of exchange",
            BypassKind::AlternatePolicy => "the alternate exchange of policy",
            BypassKind::Shovel => "the shovel",
            BypassKind::RemoteShovel => "the possibly remote shovel",
            BypassKind::Federation => "the federation of policy",
        };
        write!(f, "{bypass} {:?}", self.name)
    }
}

#[derive(Default)]
struct Inventory<'a>(BTreeMap<(&'a str, &'a str), DelayedExchange>);

impl<'a> Inventory<'a> {
    fn named_by(&mut self, entry: Entry<'a>, path: &str) -> Option<&mut DelayedExchange> {
        self.0.get_mut(&(entry.text("vhost"), entry.text(path)))
    }

    fn add_exchange(&mut self, entry: Entry<'a>) -> Result<()> {
        let (declared, routing) = (entry.text("type"), entry.text("arguments/x-delayed-type"));
        let needs_plugin = declared == PLUGIN_TYPE;
        if !needs_plugin && (routing.is_empty() || declared != routing) {
            return Ok(());
        }
        let (vhost, name) = (entry.text("vhost"), entry.text("name"));
        if !needs_plugin && name.starts_with(names::MARK_PREFIX) {
            return Ok(());
        }
        let mut exchange = DelayedExchange {
            vhost: vhost.into(),
            name: name.into(),
            routing: routing.into(),
            needs_plugin,
            type_pointer: entry.pointer("type"),
            ..Default::default()
        };
        ensure!(
            !name.is_empty(),
            "{} is missing or not text",
            entry.pointer("name")
        );
        ensure!(
            !matches!(routing, "" | PLUGIN_TYPE),
            "{exchange} does not say how it routes: its argument x-delayed-type must be a type \
             such as \"direct\" or \"topic\""
        );
        let name_error = names::is_own(name.as_bytes())
            .then(|| "xdelay uses that name itself; rename the exchange".into());
        exchange.shim_obstacles =
            Vec::from_iter(exchange_type_error(routing).into_iter().chain(name_error));
        exchange.obstacles = exchange.shim_obstacles.clone();
        if entry.value["internal"] == true {
            exchange.obstacles.push(
                "it is internal, so xdelay could not publish to it; declare it without that flag"
                    .into(),
            );
        }
        match self.0.insert((vhost, name), exchange) {
            Some(earlier) => bail!("{earlier} is defined twice"),
            None => Ok(()),
        }
    }

    fn add_binding(&mut self, entry: Entry<'a>) {
        // A mark only records that its destination is delayed. No message passes through it.
        if entry.text("source").starts_with(names::MARK_PREFIX) {
            return;
        }
        // A message that leaves a delayed exchange has had its delay, so a binding from there is no
        // bypass of the next exchange.
        if let Some(source) = self.named_by(entry, "source") {
            source.bindings.push(Binding {
                destination_type: entry.text("destination_type").into(),
                destination: entry.text("destination").into(),
                routing_key: entry.text("routing_key").into(),
            });
        } else if entry.text("destination_type") == "exchange" {
            self.add_bypass(BypassKind::Binding, entry, "destination");
        }
    }

    fn add_bypass(&mut self, kind: BypassKind, entry: Entry<'a>, path: &str) {
        let key = (entry.text("vhost"), behind_front(entry.text(path)));
        if let Some(target) = self.0.get_mut(&key) {
            target.bypasses.push(Bypass::new(kind, entry, path));
        }
    }

    fn add_policy(&mut self, entry: Entry<'a>) {
        for (kind, path) in [
            (
                BypassKind::DeadLetterPolicy,
                "definition/dead-letter-exchange",
            ),
            (BypassKind::AlternatePolicy, "definition/alternate-exchange"),
        ] {
            self.add_bypass(kind, entry, path);
        }
        let federation = [
            "definition/federation-upstream",
            "definition/federation-upstream-set",
        ]
        .into_iter()
        .find(|path| !entry.text(path).is_empty());
        let applies = entry.policy_matcher();
        for (_, exchange) in self
            .0
            .iter_mut()
            .filter(|((vhost, name), _)| applies(vhost, name))
        {
            exchange.policies.push(entry.text("name").into());
            exchange
                .bypasses
                .extend(federation.map(|path| Bypass::new(BypassKind::Federation, entry, path)));
        }
    }

    /// Adds a shovel to the exchanges that it touches. The shovel's URIs give the vhosts,
    /// regardless of the vhost in which the shovel is defined.
    fn add_shovel(&mut self, entry: Entry<'a>) {
        let source = ShovelEnd::new(entry, "src-uri");
        let destination = ShovelEnd::new(entry, "dest-uri");
        let address = entry.text("value/dest-address");
        let addressed = address
            .strip_prefix("/exchanges/")
            .or(address.strip_prefix("/exchange/"));
        let addressed = addressed
            .and_then(|rest| rest.split('/').next())
            .map(decode);

        for ((vhost, name), exchange) in &mut self.0 {
            if source.is_in(vhost) && entry.text("value/src-exchange") == *name {
                exchange.shovels_out.push(entry.text("name").into());
            }
            let named = destination.is_in(vhost)
                && behind_front(entry.text("value/dest-exchange")) == *name;
            let kind = match named && destination.is_local {
                true => BypassKind::Shovel,
                false if named || addressed.as_deref() == Some(name) => BypassKind::RemoteShovel,
                false => continue,
            };
            exchange
                .bypasses
                .push(Bypass::new(kind, entry, "value/dest-exchange"));
        }
    }
}

impl Bypass {
    fn new(kind: BypassKind, entry: Entry, path: &str) -> Self {
        let name_key = match kind {
            BypassKind::Binding => "source",
            _ => "name",
        };
        Self {
            kind,
            name: entry.text(name_key).into(),
            vhost: entry.text("vhost").into(),
            by_front: entry.text(path).starts_with(names::FRONT_PREFIX),
            pointer: entry.pointer(path),
        }
    }
}

struct ShovelEnd {
    vhost: String,
    is_local: bool,
}

impl ShovelEnd {
    fn new(shovel: Entry, key: &str) -> Self {
        let uris = &shovel.value["value"][key];
        let uri = uris.as_str().or(uris[0].as_str()).unwrap_or_default();
        let rest = uri.split_once("://").map_or(uri, |(_, rest)| rest);
        let rest = rest.split('?').next().unwrap_or(rest);
        let (authority, vhost) = rest.split_once('/').unwrap_or((rest, ""));
        Self {
            vhost: decode(if vhost.is_empty() { "/" } else { vhost }),
            is_local: authority.is_empty() || authority.ends_with('@'),
        }
    }

    fn is_in(&self, vhost: &str) -> bool {
        vhost.is_empty() || vhost == self.vhost
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
