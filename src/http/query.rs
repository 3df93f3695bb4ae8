//! Reads query strings and forms into typed structs.
//!
//! A struct's fields are both the parameters that a call accepts and those that the OpenAPI
//! document describes. Names ignore case, and every error names its parameter.

use std::fmt::Display;
use std::str::FromStr;

use axum::extract::FromRequestParts;
use axum::http::Method;
use axum::http::request::Parts;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer};
use utoipa::IntoParams;
use utoipa::openapi::path::{Parameter, ParameterIn};

use super::error::{HttpError, Result};
use crate::admin::change_pending::BulkFlags;
use crate::admin::filter::{DEFAULT_EXCHANGE, Filter, parse_name, parse_reason, parse_time};
use crate::admin::{Error, ErrorKind};
use crate::message::{Reason, Receipt};
use crate::store::TargetFilter;

/// For these parameters an empty value has a meaning: the default exchange, and the empty key.
const MAY_BE_EMPTY: [&str; 2] = ["exchange", "routing_key"];

pub type Pairs = Vec<(String, String)>;

/// This extractor shares a query string out among up to three structs. It refuses a parameter that
/// none of them has, since a misspelt filter must not widen a purge. A GET that has parameters may
/// leave values blank.
pub struct Query<A = NoParameters, B = NoParameters, C = NoParameters>(pub A, pub B, pub C);

#[derive(Deserialize)]
pub struct NoParameters {}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
pub struct FilterParameters {
    /// Matches only messages in this vhost.
    #[serde(deserialize_with = "name")]
    vhost: Option<String>,
    /// Matches only messages for this exchange. Empty or amq.default means the default exchange.
    #[serde(deserialize_with = "exchange")]
    exchange: Option<String>,
    /// Matches only messages with this routing key.
    routing_key: Option<String>,
    /// Matches only messages with this x-delay-id.
    #[serde(deserialize_with = "name")]
    id: Option<String>,
    /// Matches only the message with this receipt.
    #[serde(deserialize_with = "from_str")]
    #[param(value_type = Option<String>)]
    receipt: Option<Receipt>,
    /// Matches only messages due at or after this time: RFC 3339 with an offset, a Unix time, now,
    /// or a duration from now such as 30m.
    #[serde(deserialize_with = "time")]
    #[param(value_type = Option<String>)]
    due_after: Option<u64>,
    /// Matches only messages due before this time.
    #[serde(deserialize_with = "time")]
    #[param(value_type = Option<String>)]
    due_before: Option<u64>,
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default)]
pub struct BulkParameters {
    /// This flag has to be true when there is no filter, or when several messages have the id.
    #[serde(deserialize_with = "flag")]
    all: bool,
    /// Changes nothing, and only counts.
    #[serde(deserialize_with = "flag")]
    dry_run: bool,
}

impl From<FilterParameters> for Filter {
    fn from(given: FilterParameters) -> Self {
        Self {
            selection: TargetFilter {
                vhost: given.vhost,
                exchange: given.exchange,
            },
            routing_key: given.routing_key,
            id: given.id,
            receipt: given.receipt,
            due_after: given.due_after,
            due_before: given.due_before,
        }
    }
}

impl BulkParameters {
    /// Refuses a change that has neither a filter nor `all`.
    pub fn check(self, is_filtered: bool) -> Result<BulkFlags> {
        let Self { all, dry_run } = self;
        match is_filtered || all {
            true => Ok(BulkFlags { all, dry_run }),
            false => Err(HttpError::bad_request(
                "give a filter, or all=true for every message",
            )),
        }
    }
}

impl<A, B, C, S: Sync> FromRequestParts<S> for Query<A, B, C>
where
    A: IntoParams + DeserializeOwned,
    B: IntoParams + DeserializeOwned,
    C: IntoParams + DeserializeOwned,
{
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let mut pairs = query_pairs(&parts.uri);
        let has_parameters = !Self::into_params(|| None).is_empty();
        if has_parameters && matches!(parts.method, Method::GET | Method::HEAD) {
            pairs.retain(|(name, value)| {
                !value.trim().is_empty() || MAY_BE_EMPTY.contains(&&**name)
            });
        }
        let query = Self(take(&mut pairs)?, take(&mut pairs)?, take(&mut pairs)?);
        ensure_none_left(&pairs).map(|()| query)
    }
}

impl<A: IntoParams, B: IntoParams, C: IntoParams> IntoParams for Query<A, B, C> {
    fn into_params(place: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        [
            A::into_params(&place),
            B::into_params(&place),
            C::into_params(&place),
        ]
        .concat()
    }
}

impl IntoParams for NoParameters {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        Vec::new()
    }
}

pub fn query_pairs(uri: &axum::http::Uri) -> Pairs {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
        .into_owned()
        .collect()
}

/// Removes the parameters that `T` has from `pairs`, and deserializes them.
pub fn take<T: IntoParams + DeserializeOwned>(pairs: &mut Pairs) -> Result<T> {
    let mut fields = serde_json::Map::new();
    for Parameter { name, .. } in T::into_params(|| None) {
        for (_, value) in pairs.extract_if(.., |(given, _)| given.eq_ignore_ascii_case(&name)) {
            if fields.insert(name.clone(), value.into()).is_some() {
                return Err(HttpError::bad_request(format!("{name} is given twice")));
            }
        }
    }
    serde_path_to_error::deserialize(fields)
        .map_err(|error| HttpError::bad_request(format!("{} is {}", error.path(), error.inner())))
}

pub fn ensure_none_left(pairs: &Pairs) -> Result<()> {
    let Some((name, _)) = pairs.first() else {
        return Ok(());
    };
    let name = format!("{name:.64}");
    Err(HttpError::bad_request(format!(
        "this call has no parameter {name:?}"
    )))
}

/// Parses the receipt in a path. A malformed receipt names no message, and so is not found.
pub fn path_receipt(text: &str) -> Result<Receipt> {
    text.parse()
        .map_err(|cause| Error::new(ErrorKind::NotFound, cause).into())
}

// The functions below read one value each, for serde's `deserialize_with`.

type Field<'de, D, T> = std::result::Result<T, <D as Deserializer<'de>>::Error>;

fn parse_with<'de, D: Deserializer<'de>, T, E: Display>(
    input: D,
    parse: impl FnOnce(&str) -> std::result::Result<T, E>,
) -> Field<'de, D, T> {
    let text = String::deserialize(input)?;
    parse(&text).map_err(|cause| de::Error::custom(format!("{:?}: {cause}", format!("{text:.64}"))))
}

pub fn from_str<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    input: D,
) -> Field<'de, D, Option<T>> {
    parse_with(input, T::from_str).map(Some)
}

/// Refuses an empty name, which most often is a shell variable that is not set.
pub fn name<'de, D: Deserializer<'de>>(input: D) -> Field<'de, D, Option<String>> {
    parse_with(input, |text| match text {
        "" => Err("give a value, or leave it out"),
        _ => parse_name(text).map(Some),
    })
}

pub fn exchange<'de, D: Deserializer<'de>>(input: D) -> Field<'de, D, Option<String>> {
    parse_with(input, |text| match text {
        DEFAULT_EXCHANGE => Ok(Some(String::new())),
        _ => parse_name(text).map(Some),
    })
}

/// Reads a flag with no value, as in `?all`, as true.
pub fn flag<'de, D: Deserializer<'de>, T: From<bool>>(input: D) -> Field<'de, D, T> {
    parse_with(input, |text| match &*text.trim().to_ascii_lowercase() {
        "" | "true" | "1" | "yes" => Ok(true.into()),
        "false" | "0" | "no" => Ok(false.into()),
        _ => Err("give true or false"),
    })
}

pub fn limit<'de, D: Deserializer<'de>>(input: D) -> Field<'de, D, Option<usize>> {
    parse_with(input, |text| match text.trim().parse() {
        Ok(limit @ 1..) => Ok(Some(limit)),
        _ => Err("give a whole number from 1"),
    })
}

pub fn reason<'de, D: Deserializer<'de>>(input: D) -> Field<'de, D, Option<Reason>> {
    parse_with(input, parse_reason).map(Some)
}

fn time<'de, D: Deserializer<'de>>(input: D) -> Field<'de, D, Option<u64>> {
    parse_with(input, parse_time).map(Some)
}

#[cfg(test)]
mod tests {
    use axum::http::Request;

    use super::*;

    async fn read(method: &str, query: &str) -> std::result::Result<(Filter, bool), String> {
        let request = Request::builder().method(method).uri(format!("/?{query}"));
        let (mut parts, ()) = request.body(()).unwrap().into_parts();
        let query = Query::<FilterParameters, BulkParameters>::from_request_parts(&mut parts, &());
        let Query(filter, bulk, _) = query.await.map_err(|error| error.text)?;
        Ok((filter.into(), bulk.all))
    }

    #[tokio::test]
    async fn names_ignore_case_and_flags_have_several_spellings() {
        for query in ["all", "ALL=Yes", "all=+TRUE+", "All=1"] {
            assert!(read("POST", query).await.unwrap().1, "{query}");
        }
        for query in ["", "&", "all=no", "all=0", "all=False"] {
            assert!(!read("POST", query).await.unwrap().1, "{query}");
        }
        let (filter, _) = read("POST", "Exchange=amq.default&routing_key=a+b%2B")
            .await
            .unwrap();
        assert_eq!(filter.selection.exchange.as_deref(), Some(""));
        assert_eq!(filter.routing_key.as_deref(), Some("a b+"));
    }

    #[tokio::test]
    async fn only_a_get_may_leave_values_blank() {
        let (filter, _) = read("GET", "id=&vhost=+&other=&routing_key=")
            .await
            .unwrap();
        assert_eq!(filter.parameters(), [("routing_key", String::new())]);
        let refusal = read("POST", "id=").await.unwrap_err();
        assert_eq!(refusal, r#"id is "": give a value, or leave it out"#);
    }

    #[tokio::test]
    async fn every_refusal_names_its_parameter() {
        for (query, start) in [
            ("id=a&ID=a", "id is given twice"),
            (
                "due_after=1h&due_before=soon",
                r#"due_before is "soon": give"#,
            ),
            ("receipt=7", r#"receipt is "7": "#),
            (
                "id=a&dry_run=maybe",
                r#"dry_run is "maybe": give true or false"#,
            ),
            ("all&Exchnage=x", r#"this call has no parameter "Exchnage""#),
        ] {
            let refusal = read("POST", query).await.unwrap_err();
            assert!(refusal.starts_with(start), "{query}: {refusal}");
        }
    }
}
