//! Keeps a message's `x-death` complete across a release.
//!
//! A release is a new publish, and RabbitMQ 4 starts `x-death` anew at the first death after a
//! publish. So a message that was dead-lettered to the sidecar leaves with a copy of its history in
//! [`out::DEATHS`], and the two are joined when the sidecar sees the message again.
//!
//! 1. [`join_and_flag`] joins them on the way in, and flags the stored message.
//! 2. [`attach_copy`] replaces the flag with the copy at release.
//! 3. [`restore`] joins them for a consumer on the gateway.
//!
//! Frameworks copy headers onto new messages. The copy therefore names the exchange and routing
//! key of its release, and counts only for a message that died after a publish to those.
//!
//! RabbitMQ 3 continues the history by itself, and then nothing may be added. A continued entry
//! keeps its `time`, but so does a new one within the same second. To tell them apart, a history's
//! oldest entry is dated back by one second when it is first kept.

use super::Reason;
use super::headers::out;
use crate::amqp::{Table, Value};

pub const DEATHS: &str = "x-death";
/// The broker writes this from RabbitMQ 3.13 on, whatever a publisher has sent.
pub const LAST_DEATH_EXCHANGE: &str = "x-last-death-exchange";
const FIRST_DEATH: [&str; 3] = [
    "x-first-death-queue",
    "x-first-death-reason",
    "x-first-death-exchange",
];
const REJECTED: &str = "rejected";
/// RabbitMQ 3 does not always show whether a message came back by a release or by a consumer's
/// publish. A cycle there ends at this count.
const UNPROVEN_CYCLE_COUNT: u32 = 100;

/// An entry of `x-death` says how often the message died in one queue for one reason.
#[derive(Clone, Debug)]
struct DeathEntry {
    queue: Vec<u8>,
    /// The reason is `None` for a reject.
    reason: Option<Reason>,
    count: u32,
    time: u64,
    exchange: Vec<u8>,
    routing_keys: Vec<Vec<u8>>,
    expiration: Option<u64>,
}

/// This struct describes what has happened to a message since its last release.
struct SinceRelease {
    /// The message was released to this exchange.
    exchange: Vec<u8>,
    /// This was the message's history at the release, newest entry first.
    before: Vec<DeathEntry>,
    /// These entries are new since the release, or have a higher count.
    new_deaths: Vec<DeathEntry>,
    /// This is true if the broker's record shows that the new deaths began with the release.
    follows_release: bool,
}

/// In a cycle, dead-lettering has led a message back to a queue, with no reject on the way.
#[derive(Debug)]
pub struct DeadLetterCycle {
    pub queue: String,
    pub reason: Reason,
}

/// Prepares a message that came through `exchange` to be stored, and returns the cycle that it is
/// in, if any. The broker would drop a message that is in a cycle, but cannot see one that passes
/// through the sidecar.
pub fn join_and_flag(headers: &mut Table<'_>, exchange: &[u8]) -> Option<DeadLetterCycle> {
    let since_release = join(headers);
    match &since_release {
        // The message has not died since its release, and no binding brought it, so a consumer has
        // copied the headers.
        Some(since_release)
            if since_release.new_deaths.is_empty() && since_release.exchange != exchange =>
        {
            return None;
        }
        Some(_) => {}
        None => {
            let mut entries = read_deaths(headers)?;
            let oldest = entries.last_mut()?;
            oldest.time = oldest.time.saturating_sub(1);
            headers.set(DEATHS, encode_deaths(&entries));
        }
    }
    headers.set(out::DEATHS, Value::new(b't', &[1]));
    since_release?.cycle()
}

/// Replaces the flag from [`join_and_flag`] with a copy of the history, for a release to this
/// exchange and routing key. Any other copy is a publisher's, and is removed.
pub fn attach_copy(headers: &mut Table<'_>, exchange: &[u8], routing_key: &[u8]) {
    let Some(is_flagged) = headers.get_exact(out::DEATHS).map(|it| it.kind == b't') else {
        return;
    };
    headers.remove(out::DEATHS);
    if is_flagged {
        let mut copy = Table::default();
        copy.set("exchange", Value::text(exchange));
        copy.set("routing-key", Value::text(routing_key));
        for name in FIRST_DEATH.into_iter().chain([DEATHS]) {
            let value = headers.get_exact(name).cloned();
            copy.0.extend(value.map(|value| (name.as_bytes(), value)));
        }
        let copy = Value::table(&copy).into_owned();
        headers.set(out::DEATHS, copy);
    }
}

/// Returns true if encoded properties may have a copy of the history. This does not parse them.
pub fn may_have_copy(properties: &[u8]) -> bool {
    properties
        .windows(out::DEATHS.len())
        .any(|it| it == out::DEATHS.as_bytes())
}

/// Completes `x-death` from the copy, and removes the copy. Returns true if there was a copy.
pub fn restore(headers: &mut Table<'_>) -> bool {
    let has_copy = headers.get_exact(out::DEATHS).is_some();
    join(headers);
    has_copy
}

/// Removes the copy, and adds it to `x-death` if the broker has started anew. Returns `None` if the
/// message has no copy of its own.
fn join(headers: &mut Table<'_>) -> Option<SinceRelease> {
    let copy = headers.get_exact(out::DEATHS)?.clone();
    headers.remove(out::DEATHS);
    let copy = copy.as_table()?;
    let (before, now) = (read_deaths(&copy)?, read_deaths(headers)?);
    let (exchange, key) = (
        field_bytes(&copy, "exchange")?,
        field_bytes(&copy, "routing-key")?,
    );
    let names_release =
        |it: &DeathEntry| it.exchange == exchange && it.routing_keys.first() == Some(&key);

    let is_continued = before.iter().all(|old| {
        old.find_in(&now)
            .is_some_and(|new| new.time == old.time && new.count >= old.count)
    });
    let mut since = now;
    if is_continued {
        since.retain(|new| new.find_in(&before).is_none_or(|old| new.count > old.count));
    }
    let mut follows_release = since.iter().any(names_release);
    if is_continued {
        // A continued entry has the exchange and keys of its first death. From RabbitMQ 3.13, a
        // separate header gives the exchange of the last death.
        follows_release |= since.first().is_some_and(|it| it.exchange != exchange)
            && field_bytes(headers, LAST_DEATH_EXCHANGE).as_ref() == Some(&exchange);
    } else if follows_release {
        headers.set(DEATHS, encode_deaths(&merge(&before, &since)));
        for name in FIRST_DEATH {
            if let Some(first) = field_bytes(&copy, name) {
                headers.set(name, Value::text(first));
            }
        }
    } else {
        return None;
    }
    Some(SinceRelease {
        exchange,
        before,
        new_deaths: since,
        follows_release,
    })
}

/// Returns the history that the broker would have written, had there been no release in between.
fn merge(before: &[DeathEntry], since: &[DeathEntry]) -> Vec<DeathEntry> {
    let newer = since.iter().map(|new| match new.find_in(before) {
        Some(old) => DeathEntry {
            count: old.count.saturating_add(new.count),
            ..old.clone()
        },
        None => new.clone(),
    });
    let older = before.iter().filter(|old| old.find_in(since).is_none());
    newer.chain(older.cloned()).collect()
}

impl SinceRelease {
    /// Returns the cycle that the message is in, by the broker's rule: the message has died in the
    /// same queue before, and no reject lies between.
    fn cycle(self) -> Option<DeadLetterCycle> {
        if self.new_deaths.iter().any(|it| it.reason.is_none()) {
            return None;
        }
        let automatic = || self.before.iter().take_while(|it| it.reason.is_some());
        let again = self.new_deaths.iter().find(|new| {
            (self.follows_release || new.count >= UNPROVEN_CYCLE_COUNT)
                && automatic().any(|old| old.queue == new.queue)
        })?;
        Some(DeadLetterCycle {
            queue: String::from_utf8_lossy(&again.queue).into_owned(),
            reason: again.reason?,
        })
    }
}

/// Parses the reason that the broker gives for a death. Returns `None` for a reject, and for a
/// reason that is unknown.
pub fn automatic_reason(reason: &str) -> Option<Reason> {
    let reasons = [Reason::Expired, Reason::Maxlen, Reason::DeliveryLimit];
    reasons.into_iter().find(|it| it.as_str() == reason)
}

impl DeathEntry {
    /// Parses an entry, if the broker could have written it. RabbitMQ 3.13 closes the connection of
    /// a publisher whose `x-death` has another reason or a malformed expiration.
    fn parse(value: &Value<'_>) -> Option<Self> {
        let fields = value.as_table()?;
        let keys = fields.get_exact("routing-keys")?.as_array()?;
        let keys = keys.iter().map(|key| key.as_bytes().map(Vec::from));
        Some(Self {
            queue: field_bytes(&fields, "queue")?,
            reason: match fields.get_exact("reason")?.as_str()? {
                REJECTED => None,
                reason => Some(automatic_reason(reason)?),
            },
            count: fields.get_exact("count")?.as_integer()?.try_into().ok()?,
            time: fields.get_exact("time")?.as_timestamp()?,
            exchange: field_bytes(&fields, "exchange")?,
            routing_keys: keys.collect::<Option<_>>()?,
            expiration: match fields.get_exact("original-expiration") {
                Some(expiration) => Some(expiration.as_str()?.parse().ok()?),
                None => None,
            },
        })
    }

    fn to_value(&self) -> Value<'static> {
        let keys = Vec::from_iter(self.routing_keys.iter().map(Value::text));
        let count = i64::from(self.count).to_be_bytes();
        let time = self.time.to_be_bytes();
        let reason = self.reason.map_or(REJECTED, Reason::as_str);
        let mut fields = Table::default();
        fields.set("count", Value::new(b'l', &count));
        fields.set("reason", Value::text(reason.as_bytes()));
        fields.set("queue", Value::text(&self.queue));
        fields.set("time", Value::new(b'T', &time));
        fields.set("exchange", Value::text(&self.exchange));
        fields.set("routing-keys", Value::array(&keys));
        if let Some(expiration) = self.expiration {
            let expiration = expiration.to_string().into_bytes();
            fields.set("original-expiration", Value::text(expiration));
        }
        Value::table(&fields).into_owned()
    }

    /// Returns the one of `entries` that has the same queue and reason.
    fn find_in<'a>(&self, entries: &'a [Self]) -> Option<&'a Self> {
        entries
            .iter()
            .find(|it| it.queue == self.queue && it.reason == self.reason)
    }
}

/// Reads `x-death`, unless it is empty, malformed, or too long for the broker to have written it.
fn read_deaths(table: &Table<'_>) -> Option<Vec<DeathEntry>> {
    const ENTRIES_MAX: usize = 64;
    let entries = table.get_exact(DEATHS)?.as_array()?;
    (1..=ENTRIES_MAX).contains(&entries.len()).then_some(())?;
    entries.iter().map(DeathEntry::parse).collect()
}

fn encode_deaths(entries: &[DeathEntry]) -> Value<'static> {
    Value::array(&Vec::from_iter(entries.iter().map(DeathEntry::to_value))).into_owned()
}

fn field_bytes(table: &Table<'_>, name: &str) -> Option<Vec<u8>> {
    table.get_exact(name)?.as_bytes().map(Vec::from)
}
