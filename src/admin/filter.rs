//! The parameters of a call, and the filter that most calls share.

use std::fmt;
use std::str::FromStr;

use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;

use super::error::{Error, Result};
use crate::amqp::SHORT_STRING_MAX;
use crate::clock;
use crate::message::{Receipt, time};
use crate::store::{Position, TargetFilter};

/// What RabbitMQ's own tools call the exchange with no name.
pub const DEFAULT_EXCHANGE: &str = "amq.default";

/// A query string or a form. Each parameter is taken out once, and any that is left is an error:
/// a misspelt filter must not widen a purge.
#[derive(Clone, Debug, Default)]
pub struct Parameters(pub Vec<(String, String)>);

/// An absent field matches every message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub selection: TargetFilter,
    pub routing_key: Option<String>,
    pub id: Option<String>,
    pub receipt: Option<Receipt>,
    /// Inclusive.
    pub due_after: Option<u64>,
    /// Exclusive.
    pub due_before: Option<u64>,
}

/// Where a listing goes on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor(pub Position);

impl Parameters {
    /// Leaves out parameters with no value, but for those in `meaningful`.
    pub fn without_blanks(mut self, meaningful: &[&str]) -> Self {
        self.0
            .retain(|(name, value)| !value.trim().is_empty() || meaningful.contains(&&**name));
        self
    }

    /// As typed into a search form.
    pub fn trimmed(mut self) -> Self {
        for (_, value) in &mut self.0 {
            *value = value.trim().into();
        }
        self.without_blanks(&[])
    }

    pub fn take<T, E: fmt::Display>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        let named = |(key, _): &mut (String, String)| key.eq_ignore_ascii_case(name);
        let mut given = self.0.extract_if(.., named).map(|(_, value)| value);
        match (given.next(), given.next()) {
            (None, _) => Ok(None),
            (Some(value), None) => parse(&value).map(Some).map_err(|cause| {
                Error::invalid(format!("{name} is {:?}: {cause}", format!("{value:.64}")))
            }),
            _ => Err(Error::invalid(format!("{name} is given twice"))),
        }
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name, String::from_str)
    }

    /// A name that cannot be empty. An empty one most often is a shell variable that is not set.
    pub fn name(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name, |text| match text.is_empty() {
            true => Err("give a value, or leave it out"),
            false => parse_name(text),
        })
    }

    pub fn exchange(&mut self) -> Result<Option<String>> {
        let exchange = self.take("exchange", parse_name)?;
        Ok(exchange.map(|name| match &*name {
            DEFAULT_EXCHANGE => String::new(),
            _ => name,
        }))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        self.take(name, |text| match &*text.trim().to_ascii_lowercase() {
            "" | "true" | "1" | "yes" => Ok(true),
            "false" | "0" | "no" => Ok(false),
            _ => Err("give true or false"),
        })
    }

    pub fn limit(&mut self, max: usize) -> Result<Option<usize>> {
        self.take("limit", |text| match text.trim().parse::<usize>() {
            Ok(limit @ 1..) => Ok(limit.min(max)),
            _ => Err("give a whole number from 1"),
        })
    }

    pub fn cursor(&mut self) -> Result<Position> {
        let cursor = self.take("cursor", Cursor::from_str)?;
        Ok(cursor.unwrap_or_default().0)
    }

    pub fn filter(&mut self) -> Result<Filter> {
        Ok(Filter {
            selection: TargetFilter {
                vhost: self.name("vhost")?,
                exchange: self.exchange()?,
            },
            routing_key: self.text("routing_key")?,
            id: self.name("id")?,
            receipt: self.take("receipt", Receipt::from_str)?,
            due_after: self.take("due_after", parse_time)?,
            due_before: self.take("due_before", parse_time)?,
        })
    }

    pub fn finish(self) -> Result<()> {
        match self.0.first() {
            Some((name, _)) => Err(Error::invalid(format!(
                "this call has no parameter {:?}",
                format!("{name:.64}")
            ))),
            None => Ok(()),
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Parameters {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let Query(pairs) = Query::try_from_uri(&parts.uri).map_err(Error::invalid)?;
        Ok(Self(pairs))
    }
}

impl Filter {
    /// Checks all but the target.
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

    /// Whether it names messages by receipt or id.
    pub fn names_messages(&self) -> bool {
        self.receipt.is_some() || self.id.is_some()
    }

    /// Whether a change by it may reach several messages. An id does only with `all`.
    pub fn is_bulk(&self, all: bool) -> bool {
        self.receipt.is_none() && (all || self.id.is_none())
    }

    /// The parameters that give this filter.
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

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let position = text.trim().split_once('-').and_then(|(due_ms, sequence)| {
            Some(Position {
                due_ms: due_ms.parse().ok()?,
                sequence: sequence.parse().ok()?,
            })
        });
        position.map(Self).ok_or("give the `next` of the last page")
    }
}

/// A name that AMQP can carry.
pub fn parse_name(name: &str) -> std::result::Result<String, &'static str> {
    match name.len() <= SHORT_STRING_MAX {
        true => Ok(name.to_owned()),
        false => Err("a name has at most 255 bytes"),
    }
}

/// An exchange's name for people.
pub fn shown(exchange: &str) -> String {
    match exchange {
        "" => DEFAULT_EXCHANGE,
        name => name,
    }
    .into()
}

/// An instant as in `x-delay-until`, `now`, or a duration from now that has a unit.
pub fn parse_time(text: &str) -> std::result::Result<u64, String> {
    // Any other number is a year, a delay, or a date with no separators. Read as a Unix time, it
    // would release messages early or widen a purge.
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
