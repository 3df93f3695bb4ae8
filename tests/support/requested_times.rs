//! This file records the release times that a test asked for, by the test's own clock and its own
//! reading of the headers.
//!
//! Messages carry no test header, so an arrival is matched to its publish by the body. Where
//! several messages have the same body, the nth to arrive may not come before the nth time that was
//! asked for.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{LazyLock, Mutex};

use jiff::{Span, SpanRelativeTo, Timestamp};
use lapin::types::AMQPValue;
use tokio::runtime::{Handle, Id};

use super::message::Message;
use super::wait::now_ms;

/// Each test has a runtime of its own, whose id keeps its bodies apart from those of other tests.
static SENT: LazyLock<Mutex<HashMap<(Id, u64), SameBody>>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct SameBody {
    /// This sorted list has the times that were asked for.
    asked_ms: Vec<i64>,
    /// This sorted list has the time at which each receipt was first seen.
    arrived_ms: Vec<i64>,
    receipts: HashMap<String, i64>,
}

impl Message {
    /// Records the time that this message asks for. Call it just before a publish that does not go
    /// through `Client`, which does so by itself.
    pub fn note_sent(&self) {
        if let Some(asked_ms) = self.asked_ms() {
            with(&self.body, |same| insert(&mut same.asked_ms, asked_ms));
        }
    }

    fn asked_ms(&self) -> Option<i64> {
        let header = |wanted: &str| {
            let mut headers = self.properties.headers().iter().flatten();
            let found = headers.find(|(name, _)| name.as_str().eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value)
        };
        header("x-delay-until")
            .and_then(instant_ms)
            .or_else(|| Some(number(header("x-opt-delivery-time")?)? as i64))
            .or_else(|| Some(now_ms().saturating_add(duration_ms(header("x-delay")?)?)))
    }
}

/// Returns the earliest time at which this arrival may have come, or `None` if no publish asked for
/// one.
pub fn earliest_ms(body: &[u8], receipt: &str, at_ms: i64) -> Option<i64> {
    with(body, |same| {
        let first_ms = *same.receipts.entry(receipt.into()).or_insert_with(|| {
            insert(&mut same.arrived_ms, at_ms);
            at_ms
        });
        let earlier = same.arrived_ms.partition_point(|&it| it < first_ms);
        same.asked_ms.get(earlier).or(same.asked_ms.last()).copied()
    })
}

fn with<T>(body: &[u8], action: impl FnOnce(&mut SameBody) -> T) -> T {
    let mut hasher = DefaultHasher::new();
    body.hash(&mut hasher);
    let key = (Handle::current().id(), hasher.finish());
    action(SENT.lock().unwrap().entry(key).or_default())
}

fn insert(sorted: &mut Vec<i64>, value: i64) {
    sorted.insert(sorted.partition_point(|&it| it <= value), value);
}

fn duration_ms(value: &AMQPValue) -> Option<i64> {
    number(value).map(|it| it as i64).or_else(|| {
        let span: Span = as_text(value)?.parse().ok()?;
        let duration = span.to_duration(SpanRelativeTo::days_are_24_hours());
        duration.ok()?.as_millis().try_into().ok()
    })
}

fn instant_ms(value: &AMQPValue) -> Option<i64> {
    match number(value) {
        Some(seconds) if seconds < 1e11 => Some((seconds * 1e3) as i64),
        Some(milliseconds) => Some(milliseconds as i64),
        None => Some(as_text(value)?.parse::<Timestamp>().ok()?.as_millisecond()),
    }
}

fn number(value: &AMQPValue) -> Option<f64> {
    Some(match *value {
        AMQPValue::ShortShortInt(it) => it.into(),
        AMQPValue::ShortShortUInt(it) => it.into(),
        AMQPValue::ShortInt(it) => it.into(),
        AMQPValue::ShortUInt(it) => it.into(),
        AMQPValue::LongInt(it) => it.into(),
        AMQPValue::LongUInt(it) => it.into(),
        AMQPValue::LongLongInt(it) => it as f64,
        AMQPValue::Timestamp(it) => it as f64,
        AMQPValue::Float(it) => it.into(),
        AMQPValue::Double(it) => it,
        AMQPValue::DecimalValue(it) => f64::from(it.value) / 10f64.powi(it.scale.into()),
        _ => as_text(value)?.parse().ok()?,
    })
}

fn as_text(value: &AMQPValue) -> Option<&str> {
    let bytes = match value {
        AMQPValue::LongString(it) => it.as_bytes(),
        AMQPValue::ByteArray(it) => it.as_slice(),
        _ => return None,
    };
    Some(str::from_utf8(bytes).ok()?.trim())
}
