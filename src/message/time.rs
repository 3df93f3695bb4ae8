//! Reads durations and instants as people and client libraries write them.
//!
//! Results are milliseconds, rounded up. Numbers too large for 64 bits saturate, so that the check
//! against the longest delay refuses them.

use jiff::{Span, SpanRelativeTo, Timestamp};

use crate::amqp::Value;

pub const DURATION_FORMS: &str =
    "milliseconds, or a duration such as 30m (not M, which may mean months), 1h 30m, 2d or PT30M";
pub const INSTANT_FORMS: &str = "RFC 3339 with an offset, such as 2030-01-31T09:00:00Z, or a Unix time from 2001 on, in seconds or milliseconds";
pub const MILLISECOND_INSTANT_FORMS: &str = "a Unix time from 2001 on, in milliseconds";

pub const PAUSES_FORMS: &str = "up to 1,000 durations with commas between them, such as 5s,1m,1h";
const PAUSES_MAX: usize = 1000;

/// This is the end of the year 9998, past which a due time could not be written as RFC 3339.
pub const LAST_DUE_MS: u64 = 253_370_764_799_999;

/// The broker takes no `expiration` beyond ten years.
pub const EXPIRATION_MAX_MS: u64 = 315_360_000_000;

/// A Unix time below this number is in seconds. The number means 1973 in milliseconds, and the year
/// 5138 in seconds.
const SECONDS_BELOW: f64 = 1e11;

/// This is the start of 2001. A smaller number is more likely a delay, or a time in another unit.
const FIRST_UNIX_TIME_MS: i64 = 978_307_200_000;

pub fn duration(value: &Value<'_>) -> Option<i64> {
    value
        .as_integer()
        .or_else(|| round_up(value.as_fraction()?))
        .or_else(|| parse_duration(value.as_str()?))
}

/// Reads a count, which some clients can only send as a double or as text.
pub fn whole_number(value: &Value<'_>) -> Option<i64> {
    let whole = || value.as_fraction().filter(|it| it.fract() == 0.0);
    let number = value.as_integer().or_else(|| Some(whole()? as i64));
    number.or_else(|| value.as_str()?.trim().parse().ok())
}

/// Reads a duration that must not be negative.
pub fn unsigned_duration(value: &Value<'_>) -> Option<u64> {
    duration(value)?.try_into().ok()
}

/// Reads the pauses before retries: a list of durations, or a text with commas between them.
pub fn pauses(value: &Value<'_>) -> Option<Vec<u64>> {
    let pauses: Option<Vec<u64>> = match (value.as_array(), value.as_str()) {
        (Some(items), _) => items.iter().map(unsigned_duration).collect(),
        (_, Some(text)) => text
            .split(',')
            .map(|it| unsigned_duration(&it.into()))
            .collect(),
        _ => unsigned_duration(value).map(|it| vec![it]),
    };
    pauses.filter(|it| it.len() <= PAUSES_MAX)
}

pub fn instant(value: &Value<'_>) -> Option<i64> {
    let number = value
        .as_timestamp()
        .map(|seconds| seconds as f64)
        .or_else(|| value.as_integer().map(|number| number as f64))
        .or_else(|| value.as_fraction());
    match number {
        Some(number) => unix_time(number),
        None => parse_instant(value.as_str()?),
    }
}

/// Reads an instant as [`instant`] does, except that a plain number is always milliseconds.
pub fn millisecond_instant(value: &Value<'_>) -> Option<i64> {
    let number = value
        .as_integer()
        .map(|number| number as f64)
        .or_else(|| value.as_fraction())
        .or_else(|| value.as_str()?.trim().parse().ok());
    number.map_or_else(|| instant(value), unix_milliseconds)
}

pub fn parse_duration(text: &str) -> Option<i64> {
    let text = text.trim();
    if let Ok(number) = text.parse::<f64>() {
        return round_up(number);
    }
    // A comma is a decimal point to some and a thousands separator to others.
    let mut pairs = text.as_bytes().windows(2);
    if pairs.any(|pair| pair[0].is_ascii_digit() && pair[1] == b',') {
        return None;
    }
    if may_mean_months(text) {
        return None;
    }
    let span: Span = text.to_ascii_lowercase().parse().ok()?;
    let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    Some(nanoseconds_to_ms(duration.as_nanos()))
}

pub fn parse_instant(text: &str) -> Option<i64> {
    let text = text.trim();
    if let Ok(number) = text.parse::<f64>() {
        return unix_time(number);
    }
    // Go, Ruby and `date` put a space before the offset, or write the zone as UTC.
    let text = text
        .to_ascii_uppercase()
        .replace(" +", "+")
        .replace(" -", "-")
        .replace(" Z", "Z");
    let text = match text.strip_suffix("UTC").map(str::trim_end) {
        Some(time) if time.parse::<Timestamp>().is_ok() => time.to_owned(),
        Some(time) => format!("{time}Z"),
        None => text,
    };
    let time: Timestamp = text.parse().ok()?;
    Some(nanoseconds_to_ms(time.as_nanosecond()))
}

/// Parses a duration that is given as a setting, and refuses a negative one.
pub fn parse_duration_flag(text: &str) -> Result<u64, String> {
    parse_duration(text)
        .and_then(|milliseconds| u64::try_from(milliseconds).ok())
        .ok_or_else(|| format!("give {DURATION_FORMS}"))
}

/// Returns true if a unit is `M` alone, with neither hours nor the `T` of ISO 8601 before it.
fn may_mean_months(text: &str) -> bool {
    let mut units = text.split(|letter: char| !letter.is_ascii_alphabetic());
    let before = text.split('M').next().unwrap_or_default();
    units.any(|unit| unit == "M") && !before.contains(['h', 'H', 't', 'T'])
}

fn unix_time(number: f64) -> Option<i64> {
    unix_milliseconds(number * if number < SECONDS_BELOW { 1e3 } else { 1.0 })
}

/// Returns a Unix time rounded up, or `None` if it is before 2001. Zero is accepted, because many
/// clients send it for a time that is not set.
fn unix_milliseconds(number: f64) -> Option<i64> {
    round_up(number).filter(|&time_ms| number == 0.0 || time_ms >= FIRST_UNIX_TIME_MS)
}

fn round_up(milliseconds: f64) -> Option<i64> {
    milliseconds.is_finite().then(|| milliseconds.ceil() as i64)
}

fn nanoseconds_to_ms(nanoseconds: i128) -> i64 {
    i64::try_from(-(-nanoseconds).div_euclid(1_000_000)).unwrap_or(i64::MAX)
}

/// Returns true for the values of `x-delay` that the shim routes at once: a number up to zero, the
/// text `0`, or a text that starts like a negative number. The shim cannot read an AMQP decimal.
pub fn plainly_means_now(value: &Value<'_>) -> bool {
    match value.as_bytes() {
        Some(text) => matches!(text, b"0" | [b'-', b'0'..=b'9', ..]),
        None => value.kind != b'D' && duration(value).is_some_and(|it| it <= 0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_in_every_spelling() {
        for (text, expected) in [
            ("5000", 5000),
            (" 5000 \r\n", 5000),
            ("5000.0", 5000),
            ("5e3", 5000),
            ("300.5", 301),
            ("-5", -5),
            ("30m", 1_800_000),
            ("30 MIN", 1_800_000),
            ("30MS", 30),
            ("1H 30M", 5_400_000),
            ("1h 30m", 5_400_000),
            ("1 hour, 30 minutes", 5_400_000),
            ("2d", 172_800_000),
            ("PT30M", 1_800_000),
            ("pt0.0001s", 1),
            ("1e300", i64::MAX),
        ] {
            assert_eq!(parse_duration(text), Some(expected), "{text:?}");
        }
    }

    #[test]
    fn unclear_durations_are_refused() {
        for text in ["", "abc", "1,500", "1,500s", "NaN", "inf", "1 month", "P1Y"] {
            assert_eq!(parse_duration(text), None, "{text:?}");
        }
        for text in ["1M", "1 M", "-1M", "1.5M", "1M 30s", "1d 1M", "P1M"] {
            assert_eq!(parse_duration(text), None, "{text:?}");
        }
    }

    #[test]
    fn a_unix_time_is_zero_or_from_2001_on() {
        for text in ["3600", "-1", "0.0001", "978307199", "978307199999"] {
            assert_eq!(parse_instant(text), None, "{text:?}");
        }
        assert_eq!(parse_instant("0"), Some(0));
        assert_eq!(parse_instant("978307200"), Some(FIRST_UNIX_TIME_MS));
    }

    #[test]
    fn instants_need_an_offset_and_may_be_spelled_loosely() {
        for text in [
            "2030-01-01T00:00:00Z",
            "2030-01-01t00:00:00z",
            "2030-01-01 01:00:00+01:00",
            "2029-12-31 19:00:00 -0500",
            "2030-01-01 00:00:00 UTC",
            "2030-01-01 00:00:00 +0000 UTC",
            "2029-12-31T23:59:59.9991Z",
            "1893456000",
            "1893456000000",
        ] {
            assert_eq!(parse_instant(text), Some(1_893_456_000_000), "{text:?}");
        }
        for text in ["2030-01-01T00:00:00", "2030-01-01", "tomorrow", ""] {
            assert_eq!(parse_instant(text), None, "{text:?}");
        }
    }
}
