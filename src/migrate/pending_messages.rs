//! Moves the messages that wait inside the plugin to xdelay.
//!
//! The plugin keeps running meanwhile. A batch is read, stored by xdelay, and only then deleted
//! from the plugin, so a stop at any point loses nothing. A message's receipt is the same on every
//! run, so the next run stores nothing twice. Messages that are due within a margin are left for
//! the plugin to deliver, so that its timers do not fire for a message while it is in both places.

use std::fmt;
use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::*;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::calls::PLUGIN;
use super::inventory::{DelayedExchange, delayed_exchanges};
use super::plugin_status::PluginStatus;
use crate::backup::Imported;
use crate::backup::line::{self, Line};
use crate::message::{Envelope, Target};
use crate::rabbitmqctl::Rabbitmqctl;
use crate::store::{Loaded, Record, Stored};

/// Batches are large because each one starts `rabbitmqctl` twice, which takes about a second.
const BATCH_MESSAGES: usize = 10_000;
const BATCH_BYTES: usize = 16 << 20;

#[derive(Default, Serialize)]
pub struct Moved {
    pub moved: usize,
    /// These messages arrive twice: xdelay stored them, but the plugin delivered them before they
    /// could be deleted from it.
    pub doubled: usize,
    /// These messages are still in the plugin, which will deliver them within the margin.
    pub left: u64,
    /// These messages were deleted, because their vhost is gone and they could reach no queue.
    #[serde(skip_serializing_if = "is_zero")]
    pub dropped: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// Returns the first lines of an export. Importing those lines makes xdelay record the exchanges as
/// delayed, and create their fronts.
pub fn export_head(exchanges: &[DelayedExchange]) -> Vec<u8> {
    let mut export = Vec::new();
    Line::Version(line::VERSION).put(&mut export);
    for exchange in exchanges {
        let target = Target::new(&*exchange.vhost, &*exchange.name);
        Line::mark(&target, exchange.routing.as_bytes()).put(&mut export);
        if exchange.needs_front() {
            Line::front(&target).put(&mut export);
        }
    }
    export
}

/// Writes an export of every pending message, and leaves the messages in the plugin.
pub fn export(broker: &Rabbitmqctl, out: &mut impl Write) -> Result<()> {
    let status = PluginStatus::read(broker)?;
    out.write_all(&export_head(&delayed_exchanges(&status.definitions)?))?;
    for_each_batch(broker, &status, None, |_, batch| {
        Ok(out.write_all(&append(Vec::new(), &batch.messages)?)?)
    })
}

/// Moves the messages that are due after the margin. `import` must return only once its messages
/// are durable.
pub fn move_to_sidecar(
    broker: &Rabbitmqctl,
    status: &PluginStatus,
    margin_ms: u64,
    mut import: impl FnMut(&[u8]) -> Result<Imported>,
) -> Result<Moved> {
    // The shim or the swap has to come first, because either stops the plugin from filling up again.
    for exchange in delayed_exchanges(&status.definitions)? {
        ensure!(
            !exchange.needs_plugin || status.has_shim_type(),
            "{exchange} is still the plugin's; run `xdelay migrate shim`, or `xdelay migrate swap` first"
        );
    }
    // An empty import reveals a wrong address or token before any message is at stake.
    import(&export_head(&[]))?;

    let mut total = Moved::default();
    for_each_batch(broker, status, Some(margin_ms), |node, batch| {
        let receipts = Vec::from_iter(batch.messages.iter().map(|message| &message.receipt));
        let routable = Vec::from_iter(batch.messages.iter().filter(|it| it.has_vhost));
        let imported = import(&append(export_head(&[]), routable.iter().copied())?)?;
        let (stored, sent) = (imported.added + imported.skipped, routable.len());
        ensure!(stored == sent as u64, "xdelay stored {stored} of {sent}");
        let request = json!({
            "node": node, "after": batch.after, "through": batch.through, "receipts": receipts,
        });
        let (forgotten,) = broker.eval(&[PLUGIN.call("forget", request)])?;
        total.moved += sent;
        total.dropped += receipts.len() - sent;
        total.doubled += receipts.len().saturating_sub(forgotten);
        Ok(())
    })
    .context(
        "the move stopped, and nothing is lost; run it again soon, or up to one batch arrives twice",
    )?;
    let after = PluginStatus::read(broker)?;
    ensure!(
        after.has_shim_type() || !status.has_shim_type(),
        "the old plugin has the type again on a node, which may have restarted"
    );
    total.left = after.pending();
    Ok(total)
}

fn for_each_batch(
    broker: &Rabbitmqctl,
    status: &PluginStatus,
    mut margin_ms: Option<u64>,
    mut handle: impl FnMut(&str, &Batch) -> Result<()>,
) -> Result<()> {
    for node in status.nodes.iter().filter(|node| node.pending > 0) {
        let mut after = Some(0);
        while after.is_some() {
            let started = Instant::now();
            let request = json!({
                "node": node.node,
                "after": after,
                "margin_ms": margin_ms,
                "max_messages": BATCH_MESSAGES,
                "max_bytes": BATCH_BYTES,
            });
            let (batch,): (Batch,) = broker.eval(&[PLUGIN.call("read", request)])?;
            if !batch.messages.is_empty() {
                handle(&node.node, &batch)?;
            }
            // The margin grows on a busy broker, because the next batch must be deleted before any
            // message in it is due.
            let needed_ms = 3 * started.elapsed().as_millis() as u64;
            margin_ms = margin_ms.map(|margin_ms| margin_ms.max(needed_ms));
            after = batch.more.then_some(batch.through);
        }
    }
    Ok(())
}

/// A batch holds the messages of one node whose due times, by that node's clock, are in `(after,
/// through]`.
#[derive(Deserialize)]
struct Batch {
    after: u64,
    through: u64,
    more: bool,
    messages: Vec<PluginMessage>,
}

/// The routing key, the properties and the body are in base64.
#[derive(Deserialize)]
struct PluginMessage {
    vhost: String,
    has_vhost: bool,
    exchange: String,
    due_ms: u64,
    receipt: String,
    routing_key: String,
    properties: String,
    body: String,
}

fn append<'a>(
    mut export: Vec<u8>,
    messages: impl IntoIterator<Item = &'a PluginMessage>,
) -> Result<Vec<u8>> {
    for message in messages {
        line::put_message(&message.stored()?, &mut export);
    }
    Ok(export)
}

impl PluginMessage {
    fn stored(&self) -> Result<Loaded> {
        let decode = |base64: &str| BASE64_STANDARD.decode(base64).map(Bytes::from);
        let envelope = Envelope {
            routing_key: decode(&self.routing_key)?,
            properties: decode(&self.properties)?,
            is_from_shim: true,
            ..Envelope::default()
        };
        let body = decode(&self.body)?;
        let stored = Stored {
            receipt: self.receipt.parse().map_err(|cause| anyhow!("{cause}"))?,
            sequence: 0,
            in_doubt: false,
            record: Record {
                target: Target::new(&*self.vhost, &*self.exchange),
                due_ms: self.due_ms,
                id: None,
                envelope: envelope.encode(),
            },
            body_bytes: body.len(),
        };
        Ok(Loaded { stored, body })
    }
}

impl fmt::Display for Moved {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { doubled, left, .. } = self;
        writeln!(f, "Messages moved to xdelay: {}.", self.moved)?;
        if *doubled > 0 {
            writeln!(f, "Delivered by the plugin too, so twice: {doubled}.")?;
        }
        if self.dropped > 0 {
            writeln!(f, "Dropped, as their vhost is gone: {}.", self.dropped)?;
        }
        if *left > 0 {
            writeln!(f, "Due soon, and left for the plugin to deliver: {left}.")?;
        }
        Ok(())
    }
}
