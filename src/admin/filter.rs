//! Defines the filter that chooses messages and the cursor of a listing, and parses their values.

use std::fmt;
use std::str::FromStr;

use crate::amqp::SHORT_STRING_MAX;
use crate::clock;
use crate::message::{Reason, Receipt, time};
use crate::store::{Position, TargetFilter};

/// RabbitMQ's own tools give this name to the exchange that has none.
pub const DEFAULT_EXCHANGE: &str = "amq.default";

/// A filter chooses the messages that match all of its fields. An absent field matches every
/// message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub selection: TargetFilter,
    pub routing_key: Option<String>,
    pub id: Option<String>,
    pub receipt: Option<Receipt>,
    /// This bound is inclusive.
    pub due_after: Option<u64>,
    /// This bound is exclusive.
    pub due_before: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeadFilter {
    pub common: Filter,
    pub reason: Option<Reason>,
}

/// A cursor says where the next page of a listing begins.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor(pub Position);

impl Filter {
    /// Returns true if a message matches every field but `selection`, which the caller has to
    /// check.
    pub fn matches(
        &self,
        routing_key: &[u8],
        id: Option<&[u8]>,
        receipt: Option<Receipt>,
        due_ms: u64,
    ) -> bool {
        self.routing_key
            .as_ref()
            .is_none_or(|it| it.as_bytes() == routing_key)
            && self.id.as_ref().is_none_or(|it| Some(it.as_bytes()) == id)
            && self.receipt.is_none_or(|it| Some(it) == receipt)
            && self.due_after.is_none_or(|it| due_ms >= it)
            && self.due_before.is_none_or(|it| due_ms < it)
    }

    /// Returns true if the filter names messages by receipt or id.
    pub fn names_messages(&self) -> bool {
        self.receipt.is_some() || self.id.is_some()
    }

    /// Returns true if a change by this filter may reach several messages. A change by id may do so
    /// only with `all`.
    pub fn is_bulk(&self, all: bool) -> bool {
        self.receipt.is_none() && (all || self.id.is_none())
    }

    /// Returns the query parameters that express this filter.
    pub fn parameters(&self) -> Vec<(&'static str, String)> {
        let fields = [
            ("vhost", self.selection.vhost.clone()),
            ("exchange", self.selection.exchange.as_deref().map(shown)),
            ("routing_key", self.routing_key.clone()),
            ("id", self.id.clone()),
            ("receipt", self.receipt.map(|it| it.to_string())),
            ("due_after", self.due_after.map(clock::format)),
            ("due_before", self.due_before.map(clock::format)),
        ];
        let given = |(name, value): (_, Option<_>)| Some((name, value?));
        fields.into_iter().filter_map(given).collect()
    }
}

impl DeadFilter {
    pub fn parameters(&self) -> Vec<(&'static str, String)> {
        let mut parameters = self.common.parameters();
        parameters.extend(self.reason.map(|it| ("reason", it.as_str().into())));
        parameters
    }
}

pub fn parse_reason(text: &str) -> Result<Reason, String> {
    let plain = |name: &str| name.trim().to_ascii_lowercase().replace('_', "-");
    Reason::ALL
        .into_iter()
        .find(|reason| plain(reason.as_str()) == plain(text))
        .ok_or_else(|| format!("give one of {}", Reason::ALL.map(Reason::as_str).join(", ")))
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.parameters()).finish()
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0.due_ms, self.0.sequence)
    }
}

impl FromStr for Cursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let position = text.trim().split_once('-').and_then(|(due_ms, sequence)| {
            Some(Position {
                due_ms: due_ms.parse().ok()?,
                sequence: sequence.parse().ok()?,
            })
        });
        position.map(Self).ok_or("give the `next` of the last page")
    }
}

/// Accepts a name if it is short enough for AMQP.
pub fn parse_name(name: &str) -> Result<String, &'static str> {
    match name.len() <= SHORT_STRING_MAX {
        true => Ok(name.to_owned()),
        false => Err("a name has at most 255 bytes"),
    }
}

/// Returns an exchange's name as people see it, which is never empty.
pub fn shown(exchange: &str) -> String {
    match exchange {
        "" => DEFAULT_EXCHANGE,
        name => name,
    }
    .into()
}

/// Parses an instant as in `x-delay-until`, the word `now`, or a duration from now that has a unit.
pub fn parse_time(text: &str) -> Result<u64, String> {
    // A number outside these ranges is a year, a delay, or a date with no separators. Read as a
    // Unix time, it would release messages early or widen a purge.
    let is_likely = |it: f64| it == 0.0 || (1e9..1e10).contains(&it) || (1e12..1e13).contains(&it);
    if text.trim().parse().is_ok_and(|number| !is_likely(number)) {
        return Err("as a Unix time that is before 2001 or after 2286: write a duration with its unit, such as 30m, or RFC 3339".into());
    }
    let now_ms = clock::now_ms() as i64;
    let time = text
        .trim()
        .eq_ignore_ascii_case("now")
        .then_some(now_ms)
        .or_else(|| time::parse_instant(text))
        // jiff reads 09:00:00 as nine hours, and people mean nine o'clock.
        .or_else(|| {
            time::parse_duration(text)
                .filter(|_| !text.contains(':'))?
                .checked_add(now_ms)
        });
    let time = time.map(|time| u64::try_from(time).unwrap_or(0));
    time.filter(|&time| time <= time::LAST_DUE_MS)
        .ok_or_else(|| {
            let forms = time::INSTANT_FORMS;
            format!("give {forms}; or now, or a duration from now such as 30m")
        })
}
