//! Parses and checks the new due time of a reschedule. Input that could mean two things is refused.

use super::error::{Error, Result};
use super::filter::parse_time;
use crate::clock;
use crate::context::Context;
use crate::message::time;

/// A due time may be this far in the past, since `now` has passed by the time that it reaches the
/// sidecar.
const PAST_TOLERANCE_MS: u64 = 2000;
const PLUS_IS_UNCLEAR: &str = "a + may count from now or from the due time: leave it out, or shift with --by (in the API, by)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Moves each message to this time.
    To(u64),
    /// Shifts each message by this many milliseconds from its own due time.
    By(i64),
}

impl Move {
    /// Parses the parameters `due` and `by`, of which a caller has to give exactly one.
    pub fn parse(due: Option<&str>, by: Option<&str>) -> Result<Self> {
        let refuse = |name, cause| Error::invalid(format!("{name} is not usable: {cause}"));
        match (due, by) {
            (Some(due), None) => parse_due(due).map(Self::To).map_err(|it| refuse("due", it)),
            (None, Some(by)) => parse_shift(by).map(Self::By).map_err(|it| refuse("by", it)),
            _ => Err(Error::invalid(
                "give due, the new time, or else by, how far to shift",
            )),
        }
    }

    /// Returns the new due time of a message that is due at `due_ms`.
    pub fn apply(self, due_ms: u64) -> u64 {
        match self {
            Self::To(due_ms) => due_ms,
            Self::By(shift_ms) => due_ms.saturating_add_signed(shift_ms),
        }
    }

    /// Refuses to move a message that is due at `due_ms` into the past, or past the longest delay.
    pub(super) fn check(self, context: &Context, due_ms: u64) -> Result<()> {
        let (new_ms, now_ms) = (self.apply(due_ms), clock::now_ms());
        let postpones = matches!(self, Self::By(1..));
        let problem = if new_ms.saturating_sub(now_ms) > context.policies.defaults.max_delay_ms
            || new_ms > time::LAST_DUE_MS
        {
            "is past the longest delay: give an earlier time, or raise --max-delay"
        } else if new_ms + PAST_TOLERANCE_MS < now_ms && !postpones {
            "is in the past: to send messages now, release them"
        } else {
            return Ok(());
        };
        let due = clock::format(new_ms);
        Err(Error::invalid(format!("the new due time {due} {problem}")))
    }
}

/// Parses a new due time as [`parse_time`] does, but refuses a form such as `+1h`.
pub fn parse_due(text: &str) -> std::result::Result<u64, String> {
    // In a query string, a + arrives as a space.
    if text.starts_with(['+', ' ']) && parse_shift(text).is_ok() {
        return Err(PLUS_IS_UNCLEAR.into());
    }
    parse_time(text)
}

/// Parses a duration from now, which has a unit and no sign.
pub fn parse_delay(text: &str) -> std::result::Result<u64, String> {
    if text.trim_start().starts_with('+') {
        return Err(PLUS_IS_UNCLEAR.into());
    }
    let delay_ms = u64::try_from(parse_shift(text)?);
    delay_ms.map_err(|_| "that is in the past: to make messages earlier, use --by".into())
}

/// Parses a duration that has a unit and may be negative.
pub fn parse_shift(text: &str) -> std::result::Result<i64, String> {
    // A bare number may mean any unit, and 09:00:00 may mean nine o'clock.
    let is_clear = text.trim().parse::<f64>().is_err() && !text.contains(':');
    time::parse_duration(text)
        .filter(|_| is_clear)
        .ok_or_else(|| "give a duration with its unit, such as 30s, 30m (not M), 2h or 2d".into())
}
