//! Defines a policy as users write it, and checks its values.

use bytesize::ByteSize;
use globset::Glob;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use utoipa::ToSchema;

use crate::amqp::{SHORT_STRING_MAX, Value};
use crate::message::{describe, time};
use crate::store::StoredPolicy;

/// A policy sets any of its keys for the exchanges or the queues that it matches. A duration is
/// milliseconds, or a text such as 30m.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// The name is that in the call's path, and need not be sent.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// This glob selects vhosts. The default is all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vhost: Option<String>,
    /// This glob selects exchanges. The default exchange is amq.default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exchange: Option<String>,
    /// This glob selects queues, for the two keys of retries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// If several policies set a key, the one with the highest priority wins. The default is 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<Json>,
    /// Each exchange gets at most this many messages a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release_rate: Option<Json>,
    /// A release is tried this often before its message is dead-lettered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release_attempts: Option<Json>,
    /// A delayed message is due at a random point up to this duration after its time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spread: Option<Json>,
    /// A message that is later than this duration is dead-lettered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_lateness: Option<Json>,
    /// A delay that is longer than this duration is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_delay: Option<Json>,
    /// An exchange takes no new messages while its pending ones have this size, such as 2GB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bytes: Option<Json>,
    /// A release that reaches no queue is tried again with retry, and is counted and dropped with drop.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unroutable: Option<Json>,
    /// These are the pauses before the retries of a rejected message, such as 5s,1m,1h.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_backoff: Option<Json>,
    /// Up to this share of each pause, from 0 to 1, is added to it at random.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_jitter: Option<Json>,
}

/// This is a policy whose values have been checked.
#[derive(Debug)]
pub(super) struct Checked {
    pub name: String,
    pub priority: i64,
    pub vhost: Glob,
    pub exchange: Glob,
    pub queue: Glob,
    pub for_exchanges: ExchangeKeys,
    pub for_queues: QueueKeys,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct ExchangeKeys {
    pub release_rate: Option<f64>,
    pub release_attempts: Option<u32>,
    pub spread_ms: Option<u64>,
    pub max_lateness_ms: Option<u64>,
    pub max_delay_ms: Option<u64>,
    pub max_bytes: Option<u64>,
    pub drops_unroutable: Option<bool>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct QueueKeys {
    pub retry_backoff_ms: Option<Vec<u64>>,
    pub retry_jitter: Option<f64>,
}

const RATE_FORMS: &str = "messages a second, at least 0.001; leave it out for no limit";

impl Policy {
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        match serde_json::from_slice(json) {
            Ok(json) => Self::from_json(json),
            Err(error) => Err(format!("the policy is not JSON: {error}")),
        }
    }

    pub(super) fn from_json(json: Json) -> Result<Self, String> {
        if !json.is_object() {
            return Err(
                r#"a policy is an object, such as {"exchange": "orders", "release_rate": 200}"#
                    .into(),
            );
        }
        serde_path_to_error::deserialize(json)
            .map_err(|it| it.to_string().chars().take(500).collect())
    }

    /// Returns `None` if the policy has a key that this version does not know.
    pub fn from_stored(name: String, stored: &StoredPolicy) -> Option<Self> {
        let policy = serde_json::from_slice(&stored.json).ok()?;
        Some(Self { name, ..policy })
    }

    /// Checks the policy, and returns the setting that stores it.
    pub fn to_stored(&self, is_from_file: bool) -> Result<StoredPolicy, String> {
        self.check()?;
        let json = serde_json::to_vec(self).map_err(|error| error.to_string())?;
        let json = json.into();
        Ok(StoredPolicy { is_from_file, json })
    }

    pub(super) fn check(&self) -> Result<Checked, String> {
        check_name(&self.name)?;
        let (for_exchanges, for_queues) = (self.exchange_keys()?, self.queue_keys()?);
        let sets_exchanges = for_exchanges != ExchangeKeys::default();
        let sets_queues = for_queues != QueueKeys::default();
        let problem = match (&self.exchange, &self.queue) {
            _ if !sets_exchanges && !sets_queues => {
                "the policy sets nothing: give a key such as release_rate or retry_backoff"
            }
            (Some(_), None) if sets_queues => {
                "retry_backoff and retry_jitter are for queues: give queue in place of exchange"
            }
            (None, Some(_)) if sets_exchanges => {
                "only retry_backoff and retry_jitter are for queues: give exchange for the other keys"
            }
            _ => "",
        };
        if !problem.is_empty() {
            return Err(problem.into());
        }
        let exchange = self.exchange.as_deref().map(str::trim);
        let exchange = exchange.map(|it| if it == "amq.default" { "" } else { it });
        let priority = read(
            "priority",
            &self.priority,
            "a whole number",
            time::whole_number,
        )?;
        Ok(Checked {
            name: self.name.clone(),
            priority: priority.unwrap_or(0),
            vhost: glob("vhost", self.vhost.as_deref())?,
            exchange: glob("exchange", exchange)?,
            queue: glob("queue", self.queue.as_deref())?,
            for_exchanges,
            for_queues,
        })
    }

    fn exchange_keys(&self) -> Result<ExchangeKeys, String> {
        let duration = |key, given| {
            let in_range = |value: &Value<'_>| {
                time::unsigned_duration(value).filter(|&it| it <= time::LAST_DUE_MS)
            };
            read(key, given, time::DURATION_FORMS, in_range)
        };
        let rate = |value: &Value<'_>| parse_rate(&as_text(value)?).ok();
        let count = |value: &Value<'_>| {
            let count = u32::try_from(time::whole_number(value)?).ok();
            count.filter(|&it| it > 0)
        };
        let size = |value: &Value<'_>| {
            let size = as_text(value)?.parse::<ByteSize>().ok()?.as_u64();
            (size > 0).then_some(size)
        };
        let drops = |value: &Value<'_>| match &*as_text(value)?.to_ascii_lowercase() {
            "drop" => Some(true),
            "retry" => Some(false),
            _ => None,
        };
        let (attempts, sizes) = (&self.release_attempts, "a size above 0, such as 2GB");
        Ok(ExchangeKeys {
            release_rate: read("release_rate", &self.release_rate, RATE_FORMS, rate)?,
            release_attempts: read("release_attempts", attempts, "a whole number from 1", count)?,
            spread_ms: duration("spread", &self.spread)?,
            max_lateness_ms: duration("max_lateness", &self.max_lateness)?,
            max_delay_ms: duration("max_delay", &self.max_delay)?,
            max_bytes: read("max_bytes", &self.max_bytes, sizes, size)?,
            drops_unroutable: read("unroutable", &self.unroutable, "retry or drop", drops)?,
        })
    }

    fn queue_keys(&self) -> Result<QueueKeys, String> {
        let share = |value: &Value<'_>| {
            let text = as_text(value)?;
            let share: f64 = match text.strip_suffix('%') {
                Some(percent) => percent.trim().parse::<f64>().ok()? / 100.0,
                None => text.parse().ok()?,
            };
            (0.0..=1.0).contains(&share).then_some(share)
        };
        let (backoff, shares) = (&self.retry_backoff, "a share from 0 to 1, such as 0.2");
        Ok(QueueKeys {
            retry_backoff_ms: read("retry_backoff", backoff, time::PAUSES_FORMS, time::pauses)?,
            retry_jitter: read("retry_jitter", &self.retry_jitter, shares, share)?,
        })
    }
}

pub fn check_name(name: &str) -> Result<(), String> {
    let is_plain = !name.contains(char::is_control) && name.trim() == name;
    match is_plain && (1..=SHORT_STRING_MAX).contains(&name.len()) {
        true => Ok(()),
        false => Err("give the policy a name of 1 to 255 bytes, with no control characters".into()),
    }
}

pub fn parse_rate(text: &str) -> Result<f64, String> {
    let rate = text.trim().trim_end_matches("/s").trim().parse().ok();
    let rate = rate.filter(|rate| (0.001..1e9).contains(rate));
    rate.ok_or_else(|| format!("give {RATE_FORMS}"))
}

/// Parses a key with the function that would parse a header.
fn read<T>(
    key: &str,
    given: &Option<Json>,
    forms: &str,
    parse: impl Fn(&Value<'_>) -> Option<T>,
) -> Result<Option<T>, String> {
    let parse = |given| {
        let value = Value::from_json(given).map_err(|cause| format!("{key}: {cause}"))?;
        parse(&value).ok_or_else(|| format!("{key} is {}: give {forms}", describe(&value)))
    };
    given.as_ref().map(parse).transpose()
}

fn as_text(value: &Value<'_>) -> Option<String> {
    let number = || value.as_fraction().map(|it| it.to_string());
    let number = || value.as_integer().map(|it| it.to_string()).or_else(number);
    value.as_str().map(|it| it.trim().into()).or_else(number)
}

fn glob(key: &str, pattern: Option<&str>) -> Result<Glob, String> {
    let pattern = pattern.map_or("*", str::trim);
    let problem = match Glob::new(pattern) {
        _ if pattern.len() > SHORT_STRING_MAX => format!("is longer than {SHORT_STRING_MAX} bytes"),
        _ if pattern.is_empty() && key != "exchange" => "is empty: leave it out for all".into(),
        // RabbitMQ's policies take a regular expression, which as a glob would match nothing.
        _ if pattern.starts_with('^') || pattern.ends_with('$') || pattern == ".*" => {
            format!(
                "is {pattern:?}, which looks like a regular expression: give a glob, such as * or orders.*"
            )
        }
        Ok(glob) => return Ok(glob),
        Err(error) => format!("is {pattern:?}, which is no glob: {}", error.kind()),
    };
    Err(format!("{key} {problem}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(mut given: Json) -> Result<Checked, String> {
        given["name"] = "a".into();
        Policy::from_json(given)?.check()
    }

    #[test]
    fn numbers_and_texts_mean_the_same() {
        let typed = check(json!({
            "release_rate": " 200/s", "spread": "10 MIN", "max_bytes": "2 gb", "unroutable": "Drop ",
            "retry_backoff": "5s, 1m", "retry_jitter": "20%", "release_attempts": "3",
        }));
        let plain = check(json!({
            "release_rate": 200, "spread": 600_000, "max_bytes": 2_000_000_000, "unroutable": "drop",
            "retry_backoff": [5000, "1m"], "retry_jitter": 0.2, "release_attempts": 3,
        }));
        let (typed, plain) = (typed.unwrap(), plain.unwrap());
        assert_eq!(typed.for_exchanges, plain.for_exchanges);
        assert_eq!(typed.for_queues, plain.for_queues);
        assert_eq!(plain.for_queues.retry_backoff_ms, Some(vec![5000, 60_000]));
    }

    #[test]
    fn a_refusal_names_the_key() {
        for (given, cause) in [
            (json!({"exchange": "a"}), "sets nothing"),
            (json!({"rate": 1}), "release_rate"),
            (json!({"release_rate": 0}), "release_rate is 0"),
            (json!({"release_attempts": 1.5}), "release_attempts"),
            (json!({"spread": "1M"}), "spread is \"1M\""),
            (json!({"max_delay": -1}), "max_delay"),
            (json!({"max_bytes": "much"}), "max_bytes"),
            (json!({"max_bytes": -5}), "max_bytes"),
            (json!({"unroutable": true}), "retry or drop"),
            (json!({"retry_backoff": "5s,,1m"}), "retry_backoff"),
            (json!({"retry_jitter": 20}), "from 0 to 1"),
            (json!({"exchange": "a", "retry_jitter": 1}), "give queue"),
            (json!({"queue": "a", "spread": 1}), "give exchange"),
            (json!({"exchange": "[a", "spread": 1}), "no glob"),
            (
                json!({"exchange": "^a$", "spread": 1}),
                "regular expression",
            ),
        ] {
            let error = check(given).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
