//! Works out what a publisher asks for from a message's headers.

use std::time::Duration;

use bytes::Bytes;
use jiff::SignedDuration;

use super::headers::{self, out};
use super::repeat::Repeat;
use super::repeat_request::Start;
use super::request_headers::{ID_FORMS, Invalid, RequestHeaders, describe, parse_id};
use super::time;
use crate::amqp::{Table, Value};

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
    pub group: Option<Bytes>,
    /// If the message repeats, the due time is that of its first run.
    pub repeat: Option<Box<Repeat>>,
}

/// The flags and the policies of a target decide these values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DelayLimits {
    pub max_delay_ms: u64,
    /// This spread applies to a delayed message that has none of its own.
    pub spread_ms: u64,
}

impl DelayLimits {
    pub fn up_to(max_delay_ms: u64) -> Self {
        let spread_ms = 0;
        Self {
            max_delay_ms,
            spread_ms,
        }
    }
}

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
    pub fn action(self, arrival_ms: u64, limits: DelayLimits) -> Result<Action, Invalid> {
        if !self.has_options() {
            let (due_ms, _) = self.due_ms(arrival_ms, limits)?;
            let spread_ms = if due_ms > arrival_ms {
                limits.spread_ms
            } else {
                0
            };
            return Ok(Action::Schedule(Schedule::at(spread(due_ms, spread_ms))));
        }
        self.check_names()?;
        if let Some(id) = self.read(headers::CANCEL, ID_FORMS, parse_id)? {
            return Ok(Action::Cancel(id));
        }
        let length = time::unsigned_duration;
        let if_exists = |value: &Value<'_>| match &*value.as_str()?.trim().to_ascii_lowercase() {
            "keep" => Some(true),
            "replace" => Some(false),
            _ => None,
        };
        let (due_ms, start) = self.due_ms(arrival_ms, limits)?;
        let mut repeat = self.repeat(arrival_ms, start)?.map(Box::new);
        let own_spread_ms = self.read(headers::SPREAD, time::DURATION_FORMS, length)?;
        if let Some(spread_ms) = own_spread_ms {
            let last_ms = due_ms.saturating_add(spread_ms);
            self.check_delay(headers::SPREAD, arrival_ms, last_ms, limits)?;
        }
        let spread_ms = own_spread_ms.unwrap_or(limits.spread_ms);
        let due_ms = match &mut repeat {
            Some(repeat) => {
                self.check_delay(headers::REPEAT, arrival_ms, repeat.planned_ms, limits)?;
                repeat.spread_ms = own_spread_ms;
                repeat.spread(repeat.planned_ms, spread_ms)
            }
            None if due_ms > arrival_ms || own_spread_ms.is_some() => spread(due_ms, spread_ms),
            None => due_ms,
        };
        Ok(Action::Schedule(Schedule {
            due_ms,
            max_lateness_ms: self.read(headers::MAX_LATENESS, time::DURATION_FORMS, length)?,
            id: self.read(headers::ID, ID_FORMS, parse_id)?,
            keep_existing: self.read(headers::IF_EXISTS, "keep or replace", if_exists)?
                == Some(true),
            group: self.read(headers::GROUP, ID_FORMS, parse_id)?,
            repeat,
        }))
    }

    /// Returns true if any of xdelay's headers is there, other than `x-delay` itself.
    pub fn has_options(self) -> bool {
        self.0.0.iter().any(|(name, value)| {
            let is_time = name.eq_ignore_ascii_case(headers::DELIVERY_TIME.as_bytes());
            (is_time || headers::has_prefix(name)) && !value.is_null()
        })
    }

    /// Returns true if the shim would hand a message with these headers to the sidecar, whatever
    /// its exchange.
    pub fn is_request(self) -> bool {
        self.has_options() || (self.0.all(headers::DELAY)).any(|it| !time::plainly_means_now(it))
    }

    /// Returns true if an exchange's default delay would apply to the message.
    ///
    /// A message that is being dead-lettered has had its `x-delay`, and so has a copy of a released
    /// message. Without the default, a consumer that rejects or republishes it would get it back at
    /// once, for ever.
    pub fn names_no_time(self, is_dead_lettered: bool) -> bool {
        let has = |name| self.0.get(name).is_some();
        let is_spent = |delay: &Value<'_>| {
            time::plainly_means_now(delay)
                && (is_dead_lettered || (has(out::RECEIPT) && time::duration(delay) < Some(0)))
        };
        let others = [
            headers::UNTIL,
            headers::DELIVERY_TIME,
            headers::REPEAT,
            headers::CANCEL,
        ];
        self.0.all(headers::DELAY).all(is_spent) && !others.into_iter().any(has)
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

    /// Returns the due time before any spread, and what it means as the start of a schedule.
    fn due_ms(self, arrival_ms: u64, limits: DelayLimits) -> Result<(u64, Start), Invalid> {
        let positive = |number: i64| u64::try_from(number).ok().filter(|&it| it > 0);
        let (name, start) = match self.until()? {
            Some((name, until)) => (name, positive(until).map(Start::At)),
            None => {
                let delay = self.read(headers::DELAY, time::DURATION_FORMS, time::duration)?;
                let end = |delay_ms| Start::After(arrival_ms.saturating_add(delay_ms));
                (headers::DELAY, delay.and_then(positive).map(end))
            }
        };
        let due_ms = match start {
            Some(Start::At(time_ms) | Start::After(time_ms)) => time_ms.max(arrival_ms),
            _ => arrival_ms,
        };
        self.check_delay(name, arrival_ms, due_ms, limits)?;
        Ok((due_ms, start.unwrap_or(Start::Now)))
    }

    /// Refuses a due time that is past the longest delay, and names the header that led to it.
    fn check_delay(
        self,
        name: &str,
        arrival_ms: u64,
        due_ms: u64,
        DelayLimits { max_delay_ms, .. }: DelayLimits,
    ) -> Result<(), Invalid> {
        if due_ms - arrival_ms <= max_delay_ms && due_ms <= time::LAST_DUE_MS {
            return Ok(());
        }
        let limit = SignedDuration::try_from(Duration::from_millis(max_delay_ms));
        Err(Invalid(format!(
            "{name} is {}, which is past the longest delay: give at most {max_delay_ms} ms ({:#}), or raise --max-delay or the policy's max_delay",
            self.0.get(name).map(describe).unwrap_or_default(),
            limit.unwrap_or(SignedDuration::MAX),
        )))
    }
}

/// Writes an exchange's default delay into `x-delay`, if the message [names no
/// time](RequestHeaders::names_no_time). Returns true if it did.
pub fn apply_default_delay<'a>(
    table: &mut Table<'a>,
    default: Value<'a>,
    is_dead_lettered: bool,
) -> bool {
    let applies = RequestHeaders(table).names_no_time(is_dead_lettered);
    if applies {
        // Spring reads `x-delay` only as a number.
        let delay = time::duration(&default).map_or(default, Value::integer);
        table.set(headers::DELAY, delay);
    }
    applies
}

fn spread(due_ms: u64, spread_ms: u64) -> u64 {
    match spread_ms {
        0 => due_ms,
        _ => (due_ms + fastrand::u64(..=spread_ms)).min(time::LAST_DUE_MS),
    }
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
        match RequestHeaders(&Table(fields.collect())).action(NOW, DelayLimits::up_to(10 * YEAR))? {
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

    #[test]
    fn a_schedule_starts_no_sooner_than_its_delay_or_its_time() {
        let first = |rule: &'static str, start: Option<(&'static str, i64)>| {
            let mut fields = vec![("x-delay-repeat", rule.into()), ("x-delay-id", "a".into())];
            fields.extend(start.map(|(name, value)| (name, Value::integer(value))));
            delay(&fields).unwrap()
        };
        let until = |offset_ms: i64| Some(("x-delay-until", NOW as i64 + offset_ms));
        assert_eq!(first("every 1m", None), 60_000);
        assert_eq!(first("every 1m", Some(("x-delay", 5))), 5);
        assert_eq!(first("every 1m", until(-70_000)), 50_000);
        assert_eq!(first("* * * * *", None), 60_000);
        assert_eq!(first("* * * * *", until(120_000)), 120_000);
        assert_eq!(first("* * * * *", Some(("x-delay", 120_001))), 180_000);
    }

    #[test]
    fn a_schedule_that_lacks_something_or_can_never_run_is_refused() {
        let (id, daily) = (("x-delay-id", "a"), ("x-delay-repeat", "@daily"));
        let in_gap = ("x-delay-repeat", "TZ=America/New_York */5 2 * 3 SUN#2");
        for (fields, cause) in [
            (&[daily][..], "needs x-delay-id"),
            (&[id, ("x-delay-timezone", "UTC")], "needs x-delay-repeat"),
            (&[id, daily, ("x-delay-repeat-times", "0")], "from 1"),
            (
                &[id, daily, ("x-delay-missed", "some")],
                "once, all or skip",
            ),
            (
                &[id, daily, ("x-delay-repeat-until", "1700000000")],
                "never run",
            ),
            (&[id, in_gap], "its hour"),
            (&[id, in_gap, ("x-delay-timezone", "UTC")], "one of them"),
            (&[id, ("x-delay-repeat", "every 5000d")], "longest delay"),
            (&[("x-delay-spread", "5000d")], "longest delay"),
        ] {
            let fields = Vec::from_iter(fields.iter().map(|&(name, it)| (name, it.into())));
            let Invalid(text) = delay(&fields).unwrap_err();
            assert!(text.contains(cause), "{text}");
        }
    }
}
