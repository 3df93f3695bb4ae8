//! Reads the shim's answer to a poll, which `erlang/xdelay_shim_poll.erl` writes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::clocks::NodeTime;
use crate::amqp::{Malformed, Table, Value};
use crate::message::Target;

/// This map has each of the shim's queues in a vhost.
pub type Queues = BTreeMap<String, QueueRole>;

/// A queue's role says which messages the shim routes to it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueRole {
    /// The vhost's own queue is for any exchange. Every other queue is for one.
    pub exchange: Option<String>,
    /// This is true if the messages were published or dead-lettered straight to their exchange.
    pub is_direct: bool,
    /// The exchange had this `x-delayed-default` when the messages reached it.
    pub default_delay: Option<String>,
}

#[derive(Debug, Default)]
pub struct Answer {
    pub clocks: Vec<NodeTime>,
    /// This map has only the queues that the sidecar's user may read.
    pub queues: BTreeMap<Arc<str>, Queues>,
    /// In these vhosts messages wait in queues that the user may not read, and nobody else does.
    pub closed: BTreeSet<Arc<str>>,
    /// An audit names some of the delayed exchanges that the user may not write to.
    pub unwritable: Vec<Target>,
    /// An audit names some of the ordinary exchanges that have the argument `x-delayed-type`.
    pub ordinary: Vec<Target>,
    /// An audit counts the running nodes on which the shim is not enabled.
    pub nodes_without_shim: i64,
    /// A question for types gets only this list, in the order of its exchanges.
    pub types: Vec<ExchangeType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExchangeType {
    Shim,
    /// The exchange has the shim's type, but the sidecar's user may not write to it.
    Unwritable,
    /// The exchange is an ordinary one, or the old plugin's.
    Other,
    Missing,
}

impl ExchangeType {
    pub fn is_shim(self) -> bool {
        matches!(self, Self::Shim | Self::Unwritable)
    }

    fn read(value: &Value<'_>) -> Self {
        match value.as_str() {
            Some("shim") => Self::Shim,
            Some("unwritable") => Self::Unwritable,
            Some("missing") => Self::Missing,
            _ => Self::Other,
        }
    }
}

impl Answer {
    pub fn parse(body: &[u8]) -> Result<Self, Malformed> {
        let table = Table::parse(body)?;
        let list = |name| {
            let items = table.get_exact(name).and_then(Value::as_array);
            items.unwrap_or_default()
        };
        let (clocks, queues, closed) = (list("clocks"), list("queues"), list("closed"));
        let clocks = clocks.iter().filter_map(Value::as_table);
        let targets = |name| {
            let target = |entry: &Value<'_>| {
                let entry = entry.as_table()?;
                let text = |name| entry.get_exact(name).and_then(Value::as_str);
                Some(Target::new(text("vhost")?, text("exchange")?))
            };
            list(name).iter().filter_map(target).collect()
        };
        let mut answer = Self {
            unwritable: targets("unwritable"),
            ordinary: targets("ordinary"),
            clocks: clocks.filter_map(|it| NodeTime::read(&it)).collect(),
            closed: BTreeSet::from_iter(closed.iter().filter_map(Value::as_str).map(Arc::from)),
            nodes_without_shim: table
                .get_exact("nodes-without-shim")
                .and_then(Value::as_integer)
                .unwrap_or(0),
            types: list("types").iter().map(ExchangeType::read).collect(),
            ..Self::default()
        };
        for entry in queues.iter().filter_map(Value::as_table) {
            let text = |name| entry.get_exact(name).and_then(Value::as_str);
            if let (Some(vhost), Some(queue)) = (text("vhost"), text("queue")) {
                let queues = answer.queues.entry(vhost.into()).or_default();
                let role = QueueRole {
                    exchange: text("exchange").map(String::from),
                    is_direct: text("exchange").is_none() || text("way") == Some("direct"),
                    default_delay: text("default").map(String::from),
                };
                queues.insert(queue.into(), role);
            }
        }
        Ok(answer)
    }
}
