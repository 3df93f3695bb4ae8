//! Reads the headers that make a message a schedule, and finds its first run.

use super::repeat::{Missed, Repeat};
use super::request_headers::{Invalid, RequestHeaders};
use super::rule::{self, Rule};
use super::{headers, time};
use crate::amqp::Value;
use crate::clock;

/// A publish names this start for a schedule, if any.
#[derive(Clone, Copy)]
pub(super) enum Start {
    Now,
    /// This is the end of `x-delay`, which is another time at each publish.
    After(u64),
    At(u64),
}

impl RequestHeaders<'_> {
    /// Returns the schedule that the headers ask for, with the planned time of its first run.
    pub(super) fn repeat(self, arrival_ms: u64, start: Start) -> Result<Option<Repeat>, Invalid> {
        let parse = |value: &Value<'_>| Rule::parse(value.as_str().unwrap_or_default());
        let Some((rule, leading_zone)) = self.read_with_cause(headers::REPEAT, parse)? else {
            let is_given = |name: &&str| self.0.get(name).is_some();
            return match headers::OF_REPEAT.into_iter().find(is_given) {
                Some(name) => Err(Invalid(format!("{name} needs {}", headers::REPEAT))),
                None => Ok(None),
            };
        };
        if self.0.get(headers::ID).is_none() {
            return Err(Invalid(format!(
                "{} needs {}, by which the schedule can be changed and cancelled",
                headers::REPEAT,
                headers::ID
            )));
        }
        let parse = |value: &Value<'_>| rule::parse_zone(value.as_str().unwrap_or_default());
        let zone = match (
            leading_zone,
            self.read_with_cause(headers::TIMEZONE, parse)?,
        ) {
            (Some(one), Some(another)) if one != another => {
                return Err(Invalid(format!(
                    "{} starts with the zone {one}, and {} is {another}: give one of them",
                    headers::REPEAT,
                    headers::TIMEZONE
                )));
            }
            (one, another) => one.or(another).filter(|it| it != "UTC"),
        };
        let count = |value: &Value<'_>| {
            let number = time::whole_number(value)?;
            u64::try_from(number).ok().filter(|&it| it > 0)
        };
        let missed = |value: &Value<'_>| Missed::parse(value.as_str()?);
        let until = self.read(headers::REPEAT_UNTIL, time::INSTANT_FORMS, time::instant)?;
        let (anchor_ms, after_ms) = match start {
            Start::Now => (arrival_ms, arrival_ms),
            Start::After(start_ms) | Start::At(start_ms) => {
                (start_ms, start_ms.max(arrival_ms).saturating_sub(1))
            }
        };
        let Some(planned_ms) = rule.next_ms(zone.as_deref(), anchor_ms, after_ms) else {
            let cause = match rule {
                Rule::Cron(_) => "its hour does not come on its days in that time zone",
                Rule::EveryMs(_) => "its period is too long",
            };
            let name = headers::REPEAT;
            return Err(Invalid(format!("{name} can never run, because {cause}")));
        };
        let repeat = Repeat {
            rule,
            zone,
            times: self.read(headers::REPEAT_TIMES, "a whole number from 1", count)?,
            // Many clients send zero for a time that is not set.
            until_ms: until
                .filter(|&it| it > 0)
                .map(|it| time::LAST_DUE_MS.min(it as u64)),
            missed: (self.read(headers::MISSED, "once, all or skip", missed)?).unwrap_or_default(),
            spread_ms: None,
            since_ms: arrival_ms,
            not_before_ms: matches!(start, Start::At(_)).then_some(anchor_ms),
            delivery: None,
            planned_ms,
        };
        if !repeat.allows(1, planned_ms) {
            return Err(Invalid(format!(
                "the schedule can never run, because {} is before its first run, at {}",
                headers::REPEAT_UNTIL,
                clock::format(planned_ms)
            )));
        }
        Ok(Some(repeat))
    }
}
