//! Writes and parses one line of an export. Readers skip fields that they do not know, so a new
//! optional field needs no new version.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::accept::{self, Entry, Exported, Ingress, Request};
use crate::clock;
use crate::message::rule::{self, Rule};
use crate::message::{
    Envelope, Failure, Invalid, Missed, Reason, Receipt, Repeat, Route, Target, time,
};
use crate::policy::Policy;
use crate::store::{DefaultDelay, Loaded, StoredPolicy};

pub const VERSION: u32 = 1;
/// RabbitMQ 4 takes no larger body by default. The line of a larger message starts with its size.
pub const USUAL_SIZE_MAX: u64 = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "nearly every line is a message")]
pub enum Line<'a> {
    #[serde(rename = "xdelay_export")]
    Version(u32),
    Mark {
        vhost: String,
        exchange: String,
        #[serde(rename = "type")]
        kind: String,
    },
    Front {
        vhost: String,
        exchange: String,
    },
    DefaultDelay {
        vhost: String,
        exchange: String,
        delay_ms: u64,
    },
    Policy(Box<Policy>),
    #[serde(borrow)]
    Message(Message<'a>),
    /// This line ends an export that lacks messages, because the disk has damaged them.
    Damaged {
        messages: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Message<'a> {
    /// The size comes first, so that [`announced_size`] finds it in the start of a line.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    #[serde(borrow)]
    vhost: Cow<'a, str>,
    #[serde(borrow)]
    exchange: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routing_key: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routing_key_base64: Option<String>,
    #[serde(borrow)]
    due: Cow<'a, str>,
    receipt: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_lateness_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    group_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    run: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    repeat: Option<Box<ExportedRepeat>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    attempt: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    reply: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    in_doubt: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    from_shim: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    failure: Option<FailedRelease>,
    #[serde(borrow)]
    properties: Cow<'a, str>,
    #[serde(borrow)]
    body: Cow<'a, str>,
}

#[derive(Debug, Serialize, Deserialize)]
struct FailedRelease {
    reason: Reason,
    error: String,
    attempts: u32,
    exchange: String,
    due: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct ExportedRepeat {
    rule: String,
    timezone: Option<String>,
    /// The rule has named this time for the run, and the next run is worked out from it.
    planned: String,
    #[serde(default)]
    missed: Missed,
    #[serde(skip_serializing_if = "Option::is_none")]
    times: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    until: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    spread_ms: Option<u64>,
}

impl<'a> Line<'a> {
    pub fn default_delay(target: &Target, DefaultDelay { delay_ms }: DefaultDelay) -> Self {
        Self::DefaultDelay {
            vhost: target.vhost.to_string(),
            exchange: target.exchange.to_string(),
            delay_ms,
        }
    }

    pub fn policy(name: String, stored: &StoredPolicy) -> Option<Self> {
        Some(Self::Policy(Policy::from_stored(name, stored)?.into()))
    }

    pub fn mark(target: &Target, kind: &[u8]) -> Self {
        Self::Mark {
            vhost: target.vhost.to_string(),
            exchange: target.exchange.to_string(),
            kind: String::from_utf8_lossy(kind).into(),
        }
    }

    pub fn front(target: &Target) -> Self {
        Self::Front {
            vhost: target.vhost.to_string(),
            exchange: target.exchange.to_string(),
        }
    }

    /// Appends the line that counts the damaged messages, unless there are none.
    pub fn put_damaged(messages: u64, out: &mut Vec<u8>) {
        if messages > 0 {
            Self::Damaged { messages }.put(out);
        }
    }

    pub fn parse(text: &'a [u8]) -> Result<Self, String> {
        let text = str::from_utf8(text).map_err(|_| "it is not UTF-8")?;
        serde_json::from_str(text).map_err(|error| {
            // The error from serde has a line number of its own, and may quote a value of any
            // length.
            let cause = error.to_string().replace(" line 1 column", " column");
            match error.is_eof() {
                true => "it ends early: was the file cut short?".into(),
                false => cause.chars().take(200).collect(),
            }
        })
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        serde_json::to_writer(&mut *out, self).expect("a vector takes any write");
        out.push(b'\n');
    }
}

pub fn damage_warning(messages: u64) -> Option<String> {
    let ending = if messages == 1 { "" } else { "s" };
    (messages > 0).then(|| format!("the export lacks {messages} damaged message{ending}"))
}

pub fn put_message(Loaded { stored, body }: &Loaded, out: &mut Vec<u8>) {
    let record = &stored.record;
    let decoded = Envelope::decode(&record.envelope);
    // One damaged message must not cost the backup of all the others. Its bytes become a body.
    let (target, body) = match decoded {
        Ok(_) => (&record.target, body),
        Err(_) => (
            &record.target.dead_letters(),
            &[&record.envelope[..], body].concat().into(),
        ),
    };
    let envelope = decoded.unwrap_or_else(|error| Envelope {
        failure: Some(Failure::new(
            Reason::Invalid,
            error.to_string(),
            &record.target,
            record.due_ms,
        )),
        properties: Bytes::from_static(&[0, 0]),
        ..Envelope::default()
    });
    let (routing_key, routing_key_base64) = text_or_base64(&envelope.routing_key);
    let (id, id_base64) = record.id.as_deref().map(text_or_base64).unwrap_or_default();
    let (group, group_base64) = envelope
        .group
        .as_deref()
        .map(text_or_base64)
        .unwrap_or_default();
    let reply = envelope.route == Route::Reply;
    let (queue, attempt, source) = match envelope.route {
        Route::Queue { name, attempt } => (Some(name), attempt, None),
        Route::Bound { source } => (None, None, Some(source)),
        Route::Exchange | Route::Reply => (None, None, None),
    };
    let size = (envelope.properties.len() + body.len()) as u64;
    let message = Message {
        size: (size > USUAL_SIZE_MAX).then_some(size),
        vhost: (*target.vhost).into(),
        exchange: (*target.exchange).into(),
        routing_key,
        routing_key_base64,
        due: clock::format(record.due_ms).into(),
        receipt: Some(stored.receipt.to_string()),
        id,
        id_base64,
        max_lateness_ms: envelope.max_lateness_ms,
        group,
        group_base64,
        run: envelope.run,
        repeat: envelope.repeat.map(|it| ExportedRepeat::new(*it).into()),
        queue,
        attempt,
        source,
        reply,
        in_doubt: stored.in_doubt,
        from_shim: envelope.is_from_shim,
        failure: envelope.failure.map(|failure| FailedRelease {
            reason: failure.reason,
            error: failure.error,
            attempts: failure.attempts,
            exchange: failure.exchange,
            due: clock::format(failure.due_ms),
        }),
        properties: STANDARD.encode(&envelope.properties).into(),
        body: STANDARD.encode(body).into(),
    };
    Line::Message(message).put(out);
}

/// Returns the size of the properties and the body, in bytes, if the start of a line states it.
pub fn announced_size(start: &[u8]) -> Option<u64> {
    let start = start
        .get(..64)?
        .iter()
        .filter(|it| !it.is_ascii_whitespace());
    let start = String::from_iter(start.map(|&byte| char::from(byte)));
    let (size, _) = start
        .strip_prefix(r#"{"message":{"size":"#)?
        .split_once(',')?;
    size.parse().ok()
}

impl Message<'_> {
    /// Checks the message, and returns its entry and its body. The flag is true if the message has
    /// become a dead letter. `default_receipt` gives the receipt for a line that has none.
    pub fn into_entry(
        self,
        default_receipt: impl FnOnce() -> Receipt,
    ) -> Result<(Entry, Bytes, bool), String> {
        let attempt = self.attempt;
        let envelope = Envelope {
            route: match (self.queue, self.source) {
                (Some(name), _) => Route::Queue { name, attempt },
                _ if self.reply => Route::Reply,
                (None, Some(source)) => Route::Bound { source },
                (None, None) => Route::Exchange,
            },
            routing_key: read_name("routing_key", self.routing_key, self.routing_key_base64)?
                .ok_or("it has neither routing_key nor routing_key_base64")?,
            max_lateness_ms: self.max_lateness_ms,
            is_from_shim: self.from_shim,
            group: read_name("group", self.group, self.group_base64)?,
            run: self.run.or(self.repeat.as_ref().map(|_| 1)),
            repeat: self.repeat.map(|it| it.into_repeat()).transpose()?,
            failure: self.failure.map(FailedRelease::into_failure).transpose()?,
            properties: decode("properties", &self.properties)?,
            ..Envelope::default()
        };
        let receipt = self.receipt.map(|it| it.parse()).transpose()?;
        let exported = Exported {
            due_ms: instant(&self.due)?,
            id: read_name("id", self.id, self.id_base64)?.filter(|id| !id.is_empty()),
            receipt: receipt.unwrap_or_else(default_receipt),
            in_doubt: self.in_doubt,
        };
        if envelope.repeat.is_some() && exported.id.is_none() {
            return Err("it has repeat, which needs an id".into());
        }
        let request = Request {
            ingress: Ingress::Import,
            target: target(&self.vhost, &self.exchange)?,
            envelope,
        };
        let (entry, is_invalid) = request
            .check_exported(exported)
            .map_err(|Invalid(cause)| cause)?;
        Ok((entry, decode("body", &self.body)?, is_invalid))
    }
}

impl ExportedRepeat {
    fn new(repeat: Repeat) -> Self {
        Self {
            rule: repeat.rule.to_string(),
            timezone: repeat.zone,
            planned: clock::format(repeat.planned_ms),
            missed: repeat.missed,
            times: repeat.times,
            until: repeat.until_ms.map(clock::format),
            spread_ms: repeat.spread_ms,
        }
    }

    fn into_repeat(self) -> Result<Box<Repeat>, String> {
        let refuse = |cause| format!("repeat is not usable: {cause}");
        let (rule, leading_zone) = Rule::parse(&self.rule).map_err(refuse)?;
        let zone = self.timezone.as_deref().map(rule::parse_zone).transpose();
        Ok(Box::new(Repeat {
            rule,
            zone: zone
                .map_err(refuse)?
                .or(leading_zone)
                .filter(|it| it != "UTC"),
            times: self.times,
            until_ms: self.until.as_deref().map(instant).transpose()?,
            missed: self.missed,
            spread_ms: self.spread_ms,
            since_ms: 0,
            not_before_ms: None,
            delivery: None,
            planned_ms: instant(&self.planned)?,
        }))
    }
}

impl FailedRelease {
    fn into_failure(self) -> Result<Box<Failure>, String> {
        Ok(Box::new(Failure {
            reason: self.reason,
            error: self.error,
            attempts: self.attempts,
            exchange: self.exchange,
            due_ms: instant(&self.due)?,
        }))
    }
}

pub fn target(vhost: &str, exchange: &str) -> Result<Target, String> {
    for (field, name) in [("vhost", vhost), ("exchange", exchange)] {
        accept::check_length(field, name.as_bytes()).map_err(|Invalid(cause)| cause)?;
    }
    match vhost.is_empty() {
        true => Err("vhost is empty: the default one is \"/\"".into()),
        false => Ok(Target::new(vhost, exchange)),
    }
}

/// Returns a name as text if it is UTF-8, and as base64 otherwise.
fn text_or_base64(name: &[u8]) -> (Option<Cow<'_, str>>, Option<String>) {
    match str::from_utf8(name) {
        Ok(text) => (Some(text.into()), None),
        Err(_) => (None, Some(STANDARD.encode(name))),
    }
}

fn read_name(
    field: &str,
    text: Option<Cow<'_, str>>,
    base64: Option<String>,
) -> Result<Option<Bytes>, String> {
    let name = match (text, base64) {
        (None, None) => return Ok(None),
        (Some(text), None) => text.into_owned().into(),
        (None, Some(base64)) => decode(&format!("{field}_base64"), &base64)?,
        (Some(_), Some(_)) => return Err(format!("it has both {field} and {field}_base64")),
    };
    Ok(Some(name))
}

fn decode(field: &str, base64: &str) -> Result<Bytes, String> {
    let bytes = STANDARD_PAD_INDIFFERENT.decode(base64.trim());
    bytes
        .map(Bytes::from)
        .map_err(|_| format!("{field} is not base64"))
}

fn instant(text: &str) -> Result<u64, String> {
    let time = time::parse_instant(text).filter(|&time| time <= time::LAST_DUE_MS as i64);
    let time = time.ok_or_else(|| format!("due is not a time: give {}", time::INSTANT_FORMS))?;
    Ok(time.try_into().unwrap_or(0))
}
