//! Defines the forms in which the API, the commands and the page show a message.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use utoipa::ToSchema;

use crate::amqp::{Properties, Property, Value};
use crate::clock;
use crate::message::{Envelope, Missed, Route, headers, parse_id, rule};
use crate::store::{Config, Stored};

/// Headers are shown to this depth. The bytes in `properties_base64` have the rest.
const NESTING_MAX: usize = 16;
const NEXT_RUNS: usize = 5;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Message)]
pub struct Summary {
    pub receipt: String,
    pub id: Option<String>,
    pub vhost: String,
    pub exchange: String,
    pub routing_key: String,
    #[schema(format = DateTime)]
    pub due: String,
    #[schema(inline)]
    pub state: State,
    pub body_bytes: usize,
    /// If the message is a retry, it goes back to this one queue.
    pub queue: Option<String>,
    pub failed_attempts: u32,
    /// This field and `error` describe the last failed release.
    pub reason: Option<String>,
    pub error: Option<String>,
    pub group: Option<String>,
    /// If the message is a run of a schedule, this is its number.
    pub run: Option<u64>,
    /// If the message is a schedule, this is its rule. The fields below have values only then.
    pub repeat: Option<String>,
    pub timezone: Option<String>,
    /// These are the times of up to five runs, from the pending one on, in the schedule's time zone.
    #[serde(default)]
    pub next_runs: Vec<String>,
    pub repeat_times: Option<u64>,
    #[schema(format = DateTime)]
    pub repeat_until: Option<String>,
    #[schema(inline)]
    pub missed: Option<Missed>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Waiting,
    Paused,
    /// A release failed, and another is to come.
    Failing,
    /// The broker may have the message already.
    InDoubt,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Content {
    #[schema(value_type = Object)]
    pub properties: BTreeMap<String, Json>,
    #[schema(value_type = Object)]
    pub headers: BTreeMap<String, Json>,
    /// This is the AMQP content header from the property flags on, with the headers' exact types.
    pub properties_base64: String,
    /// The body is here if it is UTF-8.
    pub body: Option<String>,
    /// The body is here if it is not UTF-8.
    pub body_base64: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Detail {
    #[serde(flatten)]
    pub summary: Summary,
    #[serde(flatten)]
    pub content: Content,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Listing {
    pub messages: Vec<Summary>,
    pub next: Option<String>,
}

/// These fields tell one message from the others that have its id.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Match {
    pub receipt: Option<String>,
    pub vhost: String,
    pub exchange: String,
    pub routing_key: String,
    #[schema(format = DateTime)]
    pub due: Option<String>,
}

impl Match {
    pub fn new(stored: &Stored, envelope: &Envelope) -> Self {
        Self {
            receipt: Some(stored.receipt.to_string()),
            vhost: stored.record.target.vhost.to_string(),
            exchange: stored.record.target.exchange.to_string(),
            routing_key: lossy_text(&envelope.routing_key),
            due: Some(clock::format(stored.record.due_ms)),
        }
    }
}

impl Summary {
    pub fn new(stored: &Stored, envelope: &Envelope, config: &Config) -> Self {
        let (record, failure) = (&stored.record, envelope.failure.as_deref());
        let repeat = envelope.repeat.as_deref();
        let of_run = || {
            parse_id(
                Properties::parse(&envelope.properties)
                    .ok()?
                    .headers
                    .get(headers::ID)?,
            )
        };
        let id = record
            .id
            .clone()
            .or_else(|| envelope.run.and_then(|_| of_run()));
        Self {
            receipt: stored.receipt.to_string(),
            id: id.as_deref().map(lossy_text),
            vhost: record.target.vhost.to_string(),
            exchange: record.target.exchange.to_string(),
            routing_key: lossy_text(&envelope.routing_key),
            due: clock::format(record.due_ms),
            state: match failure {
                _ if stored.in_doubt => State::InDoubt,
                _ if config.is_paused(&record.target) => State::Paused,
                Some(_) => State::Failing,
                None => State::Waiting,
            },
            body_bytes: stored.body_bytes,
            queue: match &envelope.route {
                Route::Queue { name, .. } => Some(name.clone()),
                Route::Exchange | Route::Bound { .. } | Route::Reply => None,
            },
            failed_attempts: failure.map_or(0, |it| it.attempts),
            reason: failure.map(|it| it.reason.as_str().into()),
            error: failure.map(|it| it.error.clone()),
            group: envelope.group.as_deref().map(lossy_text),
            run: envelope.run,
            repeat: repeat.map(|it| it.rule.to_string()),
            timezone: repeat.map(|it| it.zone.clone().unwrap_or("UTC".into())),
            next_runs: next_runs(record.due_ms, envelope).unwrap_or_default(),
            repeat_times: repeat.and_then(|it| it.times),
            repeat_until: repeat.and_then(|it| it.until_ms).map(clock::format),
            missed: repeat.map(|it| it.missed),
        }
    }

    /// Returns a schedule's rule with its time zone, such as `0 9 * * MON-FRI, Europe/Berlin`.
    pub fn rule_in_zone(&self) -> Option<String> {
        Some(format!(
            "{}, {}",
            self.repeat.as_ref()?,
            self.timezone.as_ref()?
        ))
    }

    /// Returns the number of a run, with the limits of its schedule.
    pub fn run_with_limits(&self) -> Option<String> {
        let mut text = self.run?.to_string();
        text.extend(self.repeat_times.map(|times| format!(" of {times}")));
        text.extend(
            self.repeat_until
                .iter()
                .map(|until| format!(", until {until}")),
        );
        Some(text)
    }
}

fn next_runs(due_ms: u64, envelope: &Envelope) -> Option<Vec<String>> {
    let repeat = envelope.repeat.as_ref()?;
    let later = repeat.later_runs(envelope.run?, clock::now_ms().max(due_ms));
    let format = |time_ms| {
        let time = rule::in_zone(time_ms, repeat.zone.as_deref())?;
        Some(
            time.timestamp()
                .display_with_offset(time.offset())
                .to_string(),
        )
    };
    [due_ms]
        .into_iter()
        .chain(later)
        .take(NEXT_RUNS)
        .map(format)
        .collect()
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Paused => "paused",
            Self::Failing => "failing",
            Self::InDoubt => "in-doubt",
        }
    }
}

impl Content {
    pub fn new(encoded: &[u8], body: &[u8]) -> Self {
        let parsed = Properties::parse(encoded).unwrap_or_default();
        let property = |(name, property): (&str, Property)| {
            let data = parsed.get(property)?;
            let value = match property {
                Property::DeliveryMode | Property::Priority | Property::Timestamp => {
                    let digits = data.iter().map(|&byte| u64::from(byte));
                    digits.fold(0, |number, byte| number << 8 | byte).into()
                }
                _ => lossy_text(data).into(),
            };
            Some((name.to_owned(), value))
        };
        let header = |(name, value): &(&[u8], Value<'_>)| {
            (lossy_text(name), header_to_json(value, NESTING_MAX))
        };
        let body_text = str::from_utf8(body).ok();
        Self {
            properties: PROPERTIES.into_iter().filter_map(property).collect(),
            headers: parsed.headers.0.iter().map(header).collect(),
            properties_base64: BASE64_STANDARD.encode(encoded),
            body: body_text.map(String::from),
            body_base64: body_text.is_none().then(|| BASE64_STANDARD.encode(body)),
        }
    }
}

pub(super) const PROPERTIES: [(&str, Property); 13] = [
    ("content_type", Property::ContentType),
    ("content_encoding", Property::ContentEncoding),
    ("delivery_mode", Property::DeliveryMode),
    ("priority", Property::Priority),
    ("correlation_id", Property::CorrelationId),
    ("reply_to", Property::ReplyTo),
    ("expiration", Property::Expiration),
    ("message_id", Property::MessageId),
    ("timestamp", Property::Timestamp),
    ("type", Property::Type),
    ("user_id", Property::UserId),
    ("app_id", Property::AppId),
    ("cluster_id", Property::ClusterId),
];

pub fn lossy_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn header_to_json(value: &Value<'_>, depth: usize) -> Json {
    match (value.kind, depth.checked_sub(1)) {
        (b'A' | b'F', None) => "...".into(),
        (b'A', Some(depth)) => {
            let items = value.as_array().unwrap_or_default();
            items
                .iter()
                .map(|item| header_to_json(item, depth))
                .collect()
        }
        (b'F', Some(depth)) => {
            let fields = value.as_table().unwrap_or_default().0.into_iter();
            fields
                .map(|(name, item)| (lossy_text(name), header_to_json(&item, depth)))
                .collect()
        }
        (b't', _) => (*value.data != [0]).into(),
        _ => value
            .as_bytes()
            .map(|bytes| lossy_text(bytes).into())
            .or_else(|| value.as_integer().map(Json::from))
            .or_else(|| value.as_fraction().map(Json::from))
            .or_else(|| value.as_timestamp().map(Json::from))
            .unwrap_or_default(),
    }
}

/// Formats a duration in its two largest units, such as `3d 4h`.
pub fn format_duration(milliseconds: u64) -> String {
    let seconds = milliseconds / 1000;
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    match (days, hours, minutes, seconds) {
        (0, 0, 0, 0) => format!("{milliseconds}ms"),
        (0, 0, 0, _) => format!("{seconds}s"),
        (0, 0, ..) => format!("{minutes}m {}s", seconds % 60),
        (0, ..) => format!("{hours}h {}m", minutes % 60),
        _ => format!("{days}d {}h", hours % 24),
    }
}

/// Formats an RFC 3339 time relative to now, such as `in 5m 3s` or `2s ago`.
pub fn relative(time: &str) -> String {
    let ahead = time.parse().map_or(SignedDuration::ZERO, |time| {
        jiff::Timestamp::now().duration_until(time)
    });
    let span = format_duration(ahead.unsigned_abs().as_millis() as u64);
    match ahead.is_negative() {
        true => format!("{span} ago"),
        false => format!("in {span}"),
    }
}
