//! Reads and removes the notes that `erlang/xdelay_shim_notes.erl` writes on a message, and gives
//! the message back what the broker or the shim has taken from it.

use super::clocks::NodeTime;
use crate::amqp::{Properties, Property, Table, Value};
use crate::message::death_history::DEATHS;
use crate::message::headers::DELAY;

const PUBLISHED: &str = "x-delayed-published";
const ROUTED: &str = "x-delayed-routed";

/// The notes are encoded field tables. A publisher can write headers of the same names. The shim
/// overwrites a forged `x-delayed-routed`, and keeps a forged `x-delayed-published` out of the
/// queues for direct publishes, so that note counts only there.
#[derive(Default)]
pub struct Notes {
    published: Option<Value<'static>>,
    routed: Option<Value<'static>>,
}

#[derive(Default)]
pub struct Facts {
    /// The message reached the delayed exchange at this time or before it.
    pub time: Option<NodeTime>,
    /// The message was published straight to the delayed exchange, over AMQP 0-9-1.
    pub is_from_channel: bool,
    /// The publisher may write to the default exchange, and so may have a cancel answered anywhere.
    pub may_reply_anywhere: bool,
    /// The publisher is Bunny, so its consumer is likely to need the negated delay in 64 bits.
    pub is_from_bunny: bool,
}

impl Notes {
    pub fn take(headers: &mut Table<'_>) -> Self {
        let mut take = |name| {
            let note = headers.get_exact(name)?.clone().into_owned();
            headers.remove(name);
            Some(note)
        };
        Self {
            published: take(PUBLISHED),
            routed: take(ROUTED),
        }
    }

    pub fn apply(&self, is_direct_queue: bool, properties: &mut Properties<'_>) -> Facts {
        let published = parse(&self.published).filter(|_| is_direct_queue);
        if let Some(note) = published {
            restore(&note, properties);
            return Facts {
                time: NodeTime::read(&note),
                is_from_channel: true,
                may_reply_anywhere: note.get_exact("may-reply").is_some(),
                is_from_bunny: note.get_exact("bunny").is_some(),
            };
        }
        let routed = parse(&self.routed);
        let keys = routed.as_ref().and_then(|it| it.get_exact("keys"));
        if let Some(keys) = keys.and_then(Value::as_array) {
            set_copies(&mut properties.headers, keys.get(1..).unwrap_or_default());
        }
        Facts {
            time: routed.as_ref().and_then(NodeTime::read),
            ..Facts::default()
        }
    }
}

/// Returns a time by which the message was last dead-lettered. An entry of `x-death` has the time of
/// its first death, in whole seconds.
pub fn last_death_time(headers: &Table<'_>) -> Option<NodeTime> {
    let deaths = headers.get_exact(DEATHS)?.as_array()?;
    let death = deaths.first()?.as_table()?;
    (death.get_exact("count")?.as_integer()? == 1).then_some(())?;
    let seconds = i64::try_from(death.get_exact("time")?.as_timestamp()?).ok()?;
    Some(NodeTime {
        origin: None,
        wall_us: seconds.checked_add(1)?.checked_mul(1_000_000)?,
    })
}

/// Negates a positive number in `x-delay` ahead of the release, which would make it 32 bits.
pub fn negate_in_64_bits(headers: &mut Table<'_>) {
    let delay_ms = headers.get(DELAY).and_then(Value::as_integer);
    if let Some(delay_ms) = delay_ms.filter(|&it| it > 0) {
        headers.set(DELAY, Value::new(b'l', (-delay_ms).to_be_bytes().to_vec()));
    }
}

fn parse<'a>(note: &'a Option<Value<'_>>) -> Option<Table<'a>> {
    Table::parse(note.as_ref()?.as_bytes()?).ok()
}

fn restore(note: &Table<'_>, properties: &mut Properties<'_>) {
    if let Some(keys) = note.get_exact("BCC") {
        properties
            .headers
            .0
            .push((b"BCC", keys.clone().into_owned()));
    }
    if let Some(priority) = note.get_exact("priority").and_then(Value::as_integer) {
        properties.set(Property::Priority, vec![priority as u8]);
    }
    if let Some(expiration) = note.get_exact("expiration").and_then(Value::as_bytes) {
        properties.set(Property::Expiration, expiration.to_vec());
    }
}

/// Makes `CC` and `BCC` name exactly the further keys that the broker routed the message with. A
/// queue's dead-letter routing key replaces those in `CC`, although the header stays.
fn set_copies(headers: &mut Table<'_>, keys: &[Value<'_>]) {
    let bytes = |keys: &[Value<'_>]| -> Vec<Vec<u8>> {
        let keys = keys.iter().filter_map(Value::as_bytes);
        keys.map(Vec::from).collect()
    };
    let shown = headers.get_exact("CC").and_then(Value::as_array);
    let (shown, keys) = (bytes(&shown.unwrap_or_default()), bytes(keys));
    let blind = keys.strip_prefix(&*shown);
    let is_stale = |name: &[u8]| name == b"BCC" || (name == b"CC" && blind.is_none());
    headers.0.retain(|(name, _)| !is_stale(name));
    let blind = Vec::from_iter(blind.unwrap_or(&keys).iter().map(Value::text));
    if !blind.is_empty() {
        headers.0.push((b"BCC", Value::array(&blind).into_owned()));
    }
}
