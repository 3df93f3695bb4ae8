//! Reads single headers of a request, and words the refusal of a bad one.

use bytes::Bytes;

use super::headers;
use crate::amqp::{SHORT_STRING_MAX, Table, Value};

pub(super) const ID_FORMS: &str = "text of 1 to 255 bytes, or an integer";
const NAME_FORMS: &str = "text of up to 255 bytes";

/// This error says why a request cannot be acted on. For a bad header, the text names the header,
/// its value, and what would be valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// This view reads a message's headers as a request.
#[derive(Clone, Copy, Debug)]
pub struct RequestHeaders<'a>(pub &'a Table<'a>);

impl<'a> RequestHeaders<'a> {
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
    pub(super) fn check_names(self) -> Result<(), Invalid> {
        let unknown = self.0.0.iter().find(|(name, value)| {
            headers::has_prefix(name) && !value.is_null() && !headers::is_consumed(name)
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

    /// Parses a header. A refusal says that `forms` would be valid.
    pub fn read<T: PartialEq>(
        self,
        name: &str,
        forms: &str,
        parse: impl Fn(&'a Value<'a>) -> Option<T>,
    ) -> Result<Option<T>, Invalid> {
        self.read_with_cause(name, |it| parse(it).ok_or_else(|| format!("give {forms}")))
    }

    /// Parses a header. If it is given twice, as it can be in two letter cases, the values must
    /// agree.
    pub(super) fn read_with_cause<T: PartialEq>(
        self,
        name: &str,
        parse: impl Fn(&'a Value<'a>) -> Result<T, String>,
    ) -> Result<Option<T>, Invalid> {
        let mut found = None;
        for value in self.0.all(name) {
            let refuse = |cause: &str| Invalid(format!("{name} is {}: {cause}", describe(value)));
            let parsed = parse(value).map_err(|cause| refuse(&cause))?;
            if found.as_ref().is_some_and(|first| *first != parsed) {
                return Err(refuse(
                    "give it once; the message has it with another value too",
                ));
            }
            found = Some(parsed);
        }
        Ok(found)
    }
}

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
