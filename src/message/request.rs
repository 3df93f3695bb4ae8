//! Reads what a publisher asks for from a message's headers.

use std::time::Duration;

use bytes::Bytes;
use jiff::SignedDuration;

use super::{headers, time};
use crate::amqp::{SHORT_STRING_MAX, Table, Value};

/// An action is what the `x-delay*` headers of one message ask for, once they have been checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Schedule(Schedule),
    /// Cancels the pending message with this id.
    Cancel(Bytes),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// The due time is never before the arrival, and is equal to it when there is no delay.
    pub due_ms: u64,
    pub max_lateness_ms: Option<u64>,
    pub id: Option<Bytes>,
    /// This is true if a pending message with the same id stays, and is not replaced.
    pub keep_existing: bool,
}

/// This error says why a request cannot be acted on. For a bad header, the text names the header,
/// its value, and what would be valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// This view reads a message's headers as a request.
#[derive(Clone, Copy, Debug)]
pub struct RequestHeaders<'a>(pub &'a Table<'a>);

impl Action {
    /// Returns the id that the message has, or that the cancel names.
    pub fn id(&self) -> Option<&Bytes> {
        match self {
            Self::Schedule(schedule) => schedule.id.as_ref(),
            Self::Cancel(id) => Some(id),
        }
    }
}

impl Schedule {
    /// Returns a schedule with no id and no limit on lateness.
    pub fn at(due_ms: u64) -> Self {
        Self {
            due_ms,
            ..Self::default()
        }
    }
}

impl<'a> RequestHeaders<'a> {
    pub fn action(self, arrival_ms: u64, max_delay_ms: u64) -> Result<Action, Invalid> {
        self.check_names()?;
        if let Some(id) = self.read(headers::CANCEL, ID_FORMS, parse_id)? {
            return Ok(Action::Cancel(id));
        }
        let lateness = |value: &Value<'_>| u64::try_from(time::duration(value)?).ok();
        let if_exists = |value: &Value<'_>| match &*value.as_str()?.trim().to_ascii_lowercase() {
            "keep" => Some(true),
            "replace" => Some(false),
            _ => None,
        };
        Ok(Action::Schedule(Schedule {
            due_ms: self.due_ms(arrival_ms, max_delay_ms)?,
            max_lateness_ms: self.read(headers::MAX_LATENESS, time::DURATION_FORMS, lateness)?,
            id: self.read(headers::ID, ID_FORMS, parse_id)?,
            keep_existing: self.read(headers::IF_EXISTS, "keep or replace", if_exists)?
                == Some(true),
        }))
    }

    /// Returns true if the shim would hand a message with these headers to the sidecar.
    pub fn is_request(self) -> bool {
        self.0.0.iter().any(|(name, value)| {
            let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
            !value.is_null()
                && (headers::has_prefix(name)
                    || is(headers::DELIVERY_TIME)
                    || (is(headers::DELAY) && !time::plainly_means_now(value)))
        })
    }

    /// Returns the target exchange that the headers name.
    pub fn exchange(self) -> Result<Option<&'a str>, Invalid> {
        self.read(headers::EXCHANGE, NAME_FORMS, |value| {
            // The broker drops line breaks from the names it is given, and so finds the exchange.
            let name = value.as_str()?.trim_matches(['\r', '\n']);
            (name.len() <= SHORT_STRING_MAX).then_some(name)
        })
    }

    pub fn routing_key(self) -> Result<Option<&'a [u8]>, Invalid> {
        self.read(headers::ROUTING_KEY, NAME_FORMS, |value| {
            value.as_bytes().filter(|key| key.len() <= SHORT_STRING_MAX)
        })
    }

    /// Refuses an unknown `x-delay-*` header. A misspelt one would send its message out early.
    fn check_names(self) -> Result<(), Invalid> {
        let is = |name: &[u8], known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        let unknown = self.0.0.iter().find(|(name, value)| {
            headers::has_prefix(name)
                && !value.is_null()
                && !headers::CONSUMED.iter().any(|known| is(name, known))
        });
        let Some(&(name, _)) = unknown else {
            return Ok(());
        };
        let given = String::from_utf8_lossy(name).to_ascii_lowercase();
        let nearest = headers::CONSUMED
            .into_iter()
            .chain([headers::DELAY])
            .min_by_key(|known| strsim::osa_distance(&given, known));
        Err(Invalid(format!(
            "the header {} is unknown, and the nearest known one is {}: give that, or a name that does not start with {}",
            describe(&Value::text(name)),
            nearest.unwrap_or(headers::DELAY),
            headers::PREFIX,
        )))
    }

    /// Returns the name of the header that gives an absolute due time, and that time.
    fn until(self) -> Result<Option<(&'static str, i64)>, Invalid> {
        let (own, other) = (headers::UNTIL, headers::DELIVERY_TIME);
        let until = self.read(own, time::INSTANT_FORMS, time::instant)?;
        let forms = time::MILLISECOND_INSTANT_FORMS;
        match (until, self.read(other, forms, time::millisecond_instant)?) {
            (Some(one), Some(another)) if one != another => Err(Invalid(format!(
                "{own} and {other} name different times: give one of them"
            ))),
            (Some(time_ms), _) => Ok(Some((own, time_ms))),
            (None, time_ms) => Ok(time_ms.map(|time_ms| (other, time_ms))),
        }
    }

    fn due_ms(self, arrival_ms: u64, max_delay_ms: u64) -> Result<u64, Invalid> {
        let positive = |number: i64| u64::try_from(number).unwrap_or(0);
        let (name, due_ms) = match self.until()? {
            Some((name, until)) => (name, positive(until).max(arrival_ms)),
            None => {
                let delay = self.read(headers::DELAY, time::DURATION_FORMS, time::duration)?;
                let delay_ms = delay.map_or(0, positive);
                (headers::DELAY, arrival_ms.saturating_add(delay_ms))
            }
        };
        if due_ms - arrival_ms <= max_delay_ms && due_ms <= time::LAST_DUE_MS {
            return Ok(due_ms);
        }
        let limit = SignedDuration::try_from(Duration::from_millis(max_delay_ms));
        Err(Invalid(format!(
            "{name} is {}, which is past the longest delay: give at most {max_delay_ms} ms ({:#}), or raise --max-delay",
            self.0.get(name).map(describe).unwrap_or_default(),
            limit.unwrap_or(SignedDuration::MAX),
        )))
    }

    /// Parses a header. If it is given twice, as it can be in two letter cases, the values must
    /// agree.
    fn read<T: PartialEq>(
        self,
        name: &str,
        forms: &str,
        parse: impl Fn(&'a Value<'a>) -> Option<T>,
    ) -> Result<Option<T>, Invalid> {
        let mut found = None;
        for value in self.0.all(name) {
            let refuse = |advice| Invalid(format!("{name} is {}: give {advice}", describe(value)));
            let parsed = parse(value).ok_or_else(|| refuse(forms))?;
            if found.as_ref().is_some_and(|first| *first != parsed) {
                return Err(refuse("it once; the message has it with another value too"));
            }
            found = Some(parsed);
        }
        Ok(found)
    }
}

const ID_FORMS: &str = "text of 1 to 255 bytes, or an integer";
const NAME_FORMS: &str = "text of up to 255 bytes";

pub fn parse_id(value: &Value<'_>) -> Option<Bytes> {
    let id = match value.as_integer() {
        Some(number) => number.to_string().into(),
        None => Bytes::copy_from_slice(value.as_bytes()?),
    };
    (1..=SHORT_STRING_MAX).contains(&id.len()).then_some(id)
}

/// Returns a value as text for an error, shortened and with control characters escaped.
pub fn describe(value: &Value<'_>) -> String {
    const SHOWN: usize = 48;
    if let Some(text) = value.as_bytes() {
        let shown = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]);
        return format!("{shown:?}{}", if text.len() > SHOWN { "..." } else { "" });
    }
    value
        .as_integer()
        .map(|number| number.to_string())
        .or_else(|| value.as_fraction().map(|number| format!("{number:?}")))
        .or_else(|| value.as_timestamp().map(|time| format!("timestamp {time}")))
        .unwrap_or_else(|| match value.kind {
            b't' => format!("the boolean {}", *value.data != [0]),
            b'A' => "a list".into(),
            _ => "a table".into(),
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 1_800_000_000_000;
    const YEAR: u64 = 365 * 86_400_000;

    fn delay(fields: &[(&'static str, Value<'static>)]) -> Result<u64, Invalid> {
        let fields = fields
            .iter()
            .map(|(key, value)| (key.as_bytes(), value.clone()));
        match RequestHeaders(&Table(fields.collect())).action(NOW, 10 * YEAR)? {
            Action::Schedule(schedule) => Ok(schedule.due_ms - NOW),
            Action::Cancel(_) => panic!("not a schedule"),
        }
    }

    #[test]
    fn every_number_type_gives_the_same_delay() {
        for value in [
            Value::new(b'u', 60_000u16.to_be_bytes().to_vec()),
            Value::new(b'I', 60_000i32.to_be_bytes().to_vec()),
            Value::new(b'i', 60_000u32.to_be_bytes().to_vec()),
            Value::new(b'l', 60_000i64.to_be_bytes().to_vec()),
            Value::new(b'L', 60_000i64.to_be_bytes().to_vec()),
            Value::new(b'f', 60_000f32.to_be_bytes().to_vec()),
            Value::new(b'd', 59_999.1f64.to_be_bytes().to_vec()),
            Value::new(b'D', [&[2][..], &6_000_000i32.to_be_bytes()].concat()),
            Value::new(b'x', b"60000"),
            Value::text(b"1m"),
        ] {
            assert_eq!(
                delay(&[("X-Delay", value.clone())]),
                Ok(60_000),
                "{value:?}"
            );
        }
    }

    #[test]
    fn absent_null_negative_and_past_mean_now() {
        assert_eq!(delay(&[]), Ok(0));
        assert_eq!(delay(&[("x-delay", Value::new(b'V', b""))]), Ok(0));
        assert_eq!(delay(&[("x-delay", Value::integer(i64::MIN))]), Ok(0));
        assert_eq!(delay(&[("x-delay-other", Value::new(b'V', b""))]), Ok(0));
        for time in [0, 1_700_000_000] {
            let past = ("x-delay-until", Value::integer(time));
            assert_eq!(delay(&[("x-delay", Value::integer(9)), past]), Ok(0));
        }
    }

    #[test]
    fn an_unknown_header_is_refused_with_the_nearest_known_one() {
        for (name, nearest) in [
            ("x-delay-untill", "x-delay-until"),
            ("X-Delay-Cancle", "x-delay-cancel"),
            ("x-delay-routing_key", "x-delay-routing-key"),
            ("x-delay-", "x-delay"),
        ] {
            let Invalid(text) = delay(&[(name, Value::integer(1))]).unwrap_err();
            assert!(text.contains(&format!("one is {nearest}:")), "{text}");
        }
        assert_eq!(delay(&[("x-delayed-due", Value::integer(1))]), Ok(0));
    }

    #[test]
    fn a_delivery_time_is_milliseconds_and_agrees_with_the_other_spelling() {
        let at = |name, time: u64| (name, Value::integer(time as i64));
        let later = at("x-opt-delivery-time", NOW + 5000);
        let [same, other] = [5, 6].map(|seconds| at("x-delay-until", NOW / 1000 + seconds));
        assert_eq!(delay(&[at("x-delay", 1), later.clone()]), Ok(5000));
        assert_eq!(delay(&[later.clone(), same]), Ok(5000));
        assert!(delay(&[later, other]).is_err());
        assert!(delay(&[at("x-opt-delivery-time", NOW / 1000 + 5)]).is_err());
    }

    #[test]
    fn a_refusal_names_the_header_the_value_and_the_remedy() {
        let Invalid(text) = delay(&[("x-delay", Value::text(b"1,500"))]).unwrap_err();
        assert!(
            text.starts_with("x-delay is \"1,500\": give milliseconds"),
            "{text}"
        );
        let Invalid(text) = delay(&[("x-delay", Value::integer(i64::MAX))]).unwrap_err();
        assert!(text.contains("9223372036854775807") && text.contains("--max-delay"));
    }

    #[test]
    fn a_header_given_twice_must_agree() {
        let first = ("x-delay", Value::integer(5));
        assert_eq!(
            delay(&[first.clone(), ("X-DELAY", Value::text(b"5"))]),
            Ok(5)
        );
        assert!(delay(&[first, ("X-DELAY", Value::integer(6))]).is_err());
    }
}
