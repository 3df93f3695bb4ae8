//! Reads the rule of a schedule as people write it, and works out the times that the rule names.

use std::cell::RefCell;
use std::fmt;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use foldhash::HashMap;
use itertools::Itertools;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ZonedDateTime};
use serde::{Deserialize, Serialize};

use super::time;

pub const PERIOD_MIN_MS: u64 = 1000;
const TEXT_MAX: usize = 512;
/// A search for the next run gives up after this many years. The rarest date, 29 February on a given
/// weekday, comes at least that often.
const SEARCH_YEARS: i16 = 40;
/// Each thread keeps this many parsed rules, of about 5 kB each.
const CACHED_MAX: usize = 128;

const FORMS: &str = "a cron rule of five fields, or six with seconds first; @hourly, @daily, @weekly, @monthly or @yearly; or a period such as every 10m";
/// Each field of a cron rule has a name, and the values that an error suggests.
const FIELDS: [(&str, &str); 6] = [
    ("second", "0-59"),
    ("minute", "0-59"),
    ("hour", "0-23"),
    ("day of the month", "1-31, L or 15W"),
    ("month", "1-12 or JAN-DEC"),
    ("day of the week", "0-7, MON-SUN, FRI#2 or FRI#L"),
];
const LONG_NAMES: &str = "JANUARY FEBRUARY MARCH APRIL JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY SUNDAY";

/// A rule is part of the stores' formats. The variants keep their order, and new ones go last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rule {
    /// The text is in upper case, with single spaces, and is known to parse.
    Cron(String),
    EveryMs(u64),
}

impl Rule {
    /// Returns the rule, and the time zone that a leading `CRON_TZ=` names. An error says what to
    /// give instead.
    pub fn parse(text: &str) -> Result<(Self, Option<String>), String> {
        if text.len() > TEXT_MAX {
            return Err(format!("give a rule of at most {TEXT_MAX} bytes"));
        }
        let upper = text.trim().trim_matches(['"', '\'']).to_ascii_uppercase();
        let upper = upper.split(',').map(str::trim).join(",");
        let mut words = Vec::from_iter(upper.split_whitespace());
        let zone = match words.first().and_then(|it| it.split_once('=')) {
            Some(("CRON_TZ" | "TZ", name)) => Some(parse_zone(name)?),
            _ => None,
        };
        words.drain(..usize::from(zone.is_some()));
        let rule = match words[..] {
            ["EVERY" | "@EVERY", ..] => Self::EveryMs(parse_period(text)?),
            [name] if name.starts_with('@') => match parser(name).parse(name) {
                Ok(_) => Self::Cron(name.into()),
                Err(_) => return Err(format!("give {FORMS}")),
            },
            // Quartz has a seventh field, for the year.
            [_, _, _, _, _, _, "*" | "?"] => parse_fields(&words[..6])?,
            _ if (5..=6).contains(&words.len()) => parse_fields(&words)?,
            _ => return Err(format!("it has {} fields: give {FORMS}", words.len())),
        };
        Ok((rule, zone))
    }

    /// Returns the first time after `after_ms` that the rule names, if there is one. A period counts
    /// from `anchor_ms`, which is the time of any run.
    pub fn next_ms(&self, zone: Option<&str>, anchor_ms: u64, after_ms: u64) -> Option<u64> {
        let next_ms = match self {
            Self::EveryMs(_) if after_ms < anchor_ms => anchor_ms,
            Self::EveryMs(period_ms) => {
                let periods = (after_ms - anchor_ms).checked_div(*period_ms)? + 1;
                anchor_ms.checked_add(periods.checked_mul(*period_ms)?)?
            }
            Self::Cron(text) => {
                let after = in_zone(after_ms - after_ms % 1000, zone)?;
                let next = with_parsed(text, after.year(), |cron| {
                    cron.find_next_occurrence(&after, false).ok()
                })?;
                next.timestamp().as_millisecond().try_into().ok()?
            }
        };
        (next_ms <= time::LAST_DUE_MS).then_some(next_ms)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cron(text) if text.starts_with('@') => f.write_str(&text.to_ascii_lowercase()),
            Self::Cron(text) => f.write_str(text),
            Self::EveryMs(period_ms) => {
                let period = SignedDuration::from_millis(*period_ms as i64);
                write!(f, "every {period:#}")
            }
        }
    }
}

/// Returns the IANA name of a time zone in its usual spelling.
pub fn parse_zone(text: &str) -> Result<String, String> {
    let given = text.split_whitespace().join("_").to_ascii_lowercase();
    let found = TimeZone::get(if given == "z" { "UTC" } else { &given });
    if let Some(name) = found.as_ref().ok().and_then(TimeZone::iana_name) {
        return Ok(name.into());
    }
    let distance = |name: &String| {
        let name = name.to_ascii_lowercase();
        let city = name.rsplit('/').next().unwrap_or_default();
        strsim::osa_distance(&given, &name).min(strsim::osa_distance(&given, city))
    };
    let names = jiff::tz::db().available().map(|it| it.to_string());
    // An offset is near the names under Etc/, whose signs are the other way round.
    let nearest = (given.len() <= 40 && !given.contains(['+', '-', ':']))
        .then(|| names.min_by_key(distance).filter(|it| distance(it) <= 2));
    Err(format!(
        "the time zone is unknown: give an IANA name, such as {}",
        nearest.flatten().as_deref().unwrap_or("Europe/Berlin")
    ))
}

/// Returns a time in a zone, which is UTC by default.
pub fn in_zone(time_ms: u64, zone: Option<&str>) -> Option<ZonedDateTime> {
    let zone = zone.map_or(Some(TimeZone::UTC), |it| TimeZone::get(it).ok())?;
    let time = Timestamp::from_millisecond(time_ms.try_into().ok()?).ok()?;
    Some(time.to_zoned_datetime(zone))
}

/// Reads what follows the word `every`. The letter case matters here, because `M` may mean months.
fn parse_period(text: &str) -> Result<u64, String> {
    let start = text.to_ascii_lowercase().find("every").unwrap_or(0) + "every".len();
    let period = text[start..].trim().trim_end_matches(['"', '\'']);
    let period_ms = match period.starts_with(|first: char| first.is_ascii_alphabetic()) {
        true => time::parse_duration(period).or(time::parse_duration(&format!("1 {period}"))),
        false => time::parse_duration(period),
    };
    match period_ms.map(|it| u64::try_from(it).unwrap_or(0)) {
        Some(..PERIOD_MIN_MS) => Err("give a period of at least 1s".into()),
        Some(period_ms) => Ok(period_ms),
        None => Err(format!("after every, give {}", time::DURATION_FORMS)),
    }
}

fn parse_fields(fields: &[&str]) -> Result<Rule, String> {
    let mut text = fields.join(" ");
    if text.contains(|letter: char| letter.is_ascii_alphabetic()) {
        for name in LONG_NAMES.split(' ') {
            text = text.replace(name, &name[..3]);
        }
    }
    let rule = Rule::Cron(text.clone());
    let now_ms = Timestamp::now().as_millisecond() as u64;
    if rule.next_ms(None, 0, now_ms).is_some() {
        return Ok(rule);
    }
    // The parser does not say which field it refuses, so each is tried alone.
    let first = FIELDS.len() - fields.len();
    for (index, field) in (first..).zip(text.split(' ')) {
        let mut alone = ["*"; FIELDS.len()];
        alone[index] = field;
        if parser(&text).parse(&alone.join(" ")).is_err() {
            let (name, values) = FIELDS[index];
            return Err(format!(
                "its {name} is {field:?}: give *, or values from {values} in lists, rising ranges and steps"
            ));
        }
    }
    let (day, month) = (fields[3 - first], fields[4 - first]);
    Err(format!(
        "it can never run, because the day of the month {day:?} does not come in the month {month:?}"
    ))
}

/// Returns the parser for a rule's fields. A rule at fixed times of day runs once on a day when the
/// clocks change. Any other rule follows the time that passes.
fn parser(text: &str) -> CronParser {
    let is_open = |item: &str| item.contains('*') || (item.contains('/') && !item.contains('-'));
    let times = text.rsplit(' ').skip(3).take(2);
    let rule = match text.starts_with('@') || times.flat_map(|it| it.split(',')).any(is_open) {
        true => FixedTimeRule::NoWildcard,
        false => FixedTimeRule::All,
    };
    let builder = CronParser::builder().sloppy_ranges(true);
    builder.fixed_time_rule(rule).build()
}

/// Calls `search` with the rule, limited to [`SEARCH_YEARS`] from `year`. Many schedules share a rule,
/// and parsing it takes longer than a search.
fn with_parsed<T>(text: &str, year: i16, search: impl FnOnce(&Cron) -> Option<T>) -> Option<T> {
    thread_local!(static CACHE: RefCell<HashMap<String, (i16, Cron)>> = RefCell::default());
    CACHE.with_borrow_mut(|cache| {
        if let Some((_, cron)) = cache.get(text).filter(|it| it.0 == year) {
            return search(cron);
        }
        let years = format!("{year}-{}", year + SEARCH_YEARS);
        let bounded = match text.split(' ').count() {
            1 => text.into(),
            5 => format!("0 {text} {years}"),
            _ => format!("{text} {years}"),
        };
        let cron = parser(text).parse(&bounded).ok()?;
        let found = search(&cron);
        if cache.len() >= CACHED_MAX {
            cache.clear();
        }
        cache.insert(text.into(), (year, cron));
        found
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(rule: &str, after: &str, count: usize) -> Vec<String> {
        let (rule, zone) = Rule::parse(rule).unwrap();
        let after_ms = time::parse_instant(after).unwrap() as u64;
        let next = |it: &u64| rule.next_ms(zone.as_deref(), after_ms, *it);
        let times = std::iter::successors(next(&after_ms), next).take(count);
        let local = times.map(|it| in_zone(it, zone.as_deref()).unwrap());
        Vec::from_iter(local.map(|it| it.strftime("%m-%d %H:%M%:z").to_string()))
    }

    #[test]
    fn a_rule_is_read_in_every_spelling() {
        for (text, shown, zone) in [
            ("  0 9  * *\tmon-fri\r\n", "0 9 * * MON-FRI", None),
            ("'0 0 9 ? * Monday, friday *'", "0 0 9 ? * MON,FRI", None),
            ("0 0/15 * * * ?", "0 0/15 * * * ?", None),
            ("0 0 L february *", "0 0 L FEB *", None),
            (
                "cron_tz=europe/berlin @DAILY",
                "@daily",
                Some("Europe/Berlin"),
            ),
            ("TZ=utc @every 1h30m", "every 1h 30m", Some("UTC")),
            ("Every  10 minutes", "every 10m", None),
            ("every hour", "every 1h", None),
            ("every PT2S", "every 2s", None),
        ] {
            let (rule, found) = Rule::parse(text).unwrap();
            assert_eq!((&*rule.to_string(), found.as_deref()), (shown, zone));
            assert_eq!(Rule::parse(shown), Ok((rule, None)));
        }
        assert_eq!(
            parse_zone(" america/new york"),
            Ok("America/New_York".into())
        );
    }

    #[test]
    fn a_refusal_names_the_field() {
        for (text, cause) in [
            ("60 * * * *", "its minute is \"60\""),
            ("60 * * * * *", "its second is \"60\""),
            ("0 24 * * *", "its hour"),
            ("0 0 0 * *", "its day of the month"),
            ("0 0 1 13 *", "its month"),
            ("0 0 * * FUN", "its day of the week"),
            ("*/0 * * * *", "its minute"),
            ("0 0 30 2 *", "day of the month \"30\" does not come in"),
            ("0 0 31 4,6 ?", "never run"),
            ("* * * *", "4 fields"),
            ("0 0 0 1 1 * 2030", "7 fields"),
            ("", "0 fields"),
            ("@reboot", "@hourly"),
            ("every 999ms", "at least 1s"),
            ("every -5s", "at least 1s"),
            ("every 1M", "months"),
            ("every", "after every"),
            ("CRON_TZ=Berlin @daily", "such as Europe/Berlin"),
            ("CRON_TZ=Asia/Tokio @daily", "such as Asia/Tokyo"),
        ] {
            let error = Rule::parse(text).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn a_fixed_time_runs_once_on_the_days_that_the_clocks_change() {
        let rule = "CRON_TZ=Europe/Berlin 30 2 * * *";
        assert_eq!(
            runs(rule, "2030-03-30T12:00:00Z", 2),
            ["03-31 03:00+02:00", "04-01 02:30+02:00"]
        );
        assert_eq!(
            runs(rule, "2030-10-26T12:00:00Z", 2),
            ["10-27 02:30+02:00", "10-28 02:30+01:00"]
        );
        assert_eq!(
            runs("TZ=Europe/Berlin 30 * * * *", "2030-10-27T00:00:00Z", 2),
            ["10-27 02:30+02:00", "10-27 02:30+01:00"]
        );
    }

    #[test]
    fn a_period_keeps_to_its_anchor() {
        let next = |after_ms| Rule::EveryMs(1000).next_ms(None, 5250, after_ms);
        assert_eq!([0, 5250, 9249].map(next), [5250, 6250, 9250].map(Some));
        assert_eq!(Rule::EveryMs(u64::MAX).next_ms(None, 5, 5), None);
    }
}
