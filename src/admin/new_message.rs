//! Defines a message as a caller of the API writes it, and turns it into an entry for the store.
//!
//! The fields that time the message become its headers, so they are checked and released exactly as
//! those of a message that came over AMQP.

use std::borrow::Cow;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value as Json};
use utoipa::ToSchema;

use super::view::PROPERTIES;
use crate::accept::{Entry, Ingress, Request, check_length};
use crate::amqp::{Properties, Property, Table, Value, header_fits};
use crate::context::Context;
use crate::message::{ADDED_HEADERS_MAX, Action, Invalid, RequestHeaders, Target, describe};
use crate::message::{headers, time};

/// RabbitMQ 4 takes no larger body by default.
const BODY_BYTES_MAX: usize = 16 << 20;
/// This is RabbitMQ's default size of a frame, which the properties have to fit.
const FRAME_MAX: usize = 128 << 10;
const PERSISTENT: &[u8] = &[2];

/// A message has a body or body_base64, and an exchange or a routing key. With none of delay, until
/// and repeat, it is due now. The fields from delay on take what the x-delay headers take.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewMessage<'a> {
    /// The default is the vhost of --amqp-url.
    #[serde(borrow)]
    vhost: Option<Cow<'a, str>>,
    /// Empty, absent or amq.default means the default exchange, where the routing key names a queue.
    #[serde(borrow)]
    exchange: Option<Cow<'a, str>>,
    routing_key: Option<String>,
    /// A string is sent as its text. Any other value is sent as JSON, with that content type.
    #[serde(borrow)]
    #[schema(value_type = Option<Json>)]
    body: Option<&'a RawValue>,
    body_base64: Option<String>,
    #[schema(value_type = Option<Object>)]
    headers: Option<Map<String, Json>>,
    /// These are AMQP properties, such as content_type and message_id. delivery_mode is 2 by default.
    #[schema(value_type = Option<Object>)]
    properties: Option<Map<String, Json>>,
    delay: Option<Json>,
    until: Option<Json>,
    id: Option<Json>,
    if_exists: Option<Json>,
    group: Option<Json>,
    spread: Option<Json>,
    max_lateness: Option<Json>,
    repeat: Option<Json>,
    timezone: Option<Json>,
    repeat_times: Option<Json>,
    repeat_until: Option<Json>,
    missed: Option<Json>,
}

impl NewMessage<'_> {
    /// Checks the message, and returns its entry and its body. `last_target` saves the messages of a
    /// batch an allocation for each name.
    pub fn into_entry(
        self,
        context: &Context,
        arrival_ms: u64,
        last_target: Option<&Target>,
    ) -> Result<(Entry, Bytes), Invalid> {
        let target = self.target(&context.configured_vhosts[0], last_target)?;
        let (body, is_json) = self.body()?;
        let mut properties = Properties::default();
        properties.set(Property::DeliveryMode, PERSISTENT);
        if is_json {
            properties.set(Property::ContentType, b"application/json");
        }
        for (name, json) in self.properties.iter().flatten() {
            set_property(&mut properties, name, json)?;
        }
        self.add_headers(&mut properties.headers)?;
        let limits = context.policies.for_exchange(&target).delay_limits;
        let action = RequestHeaders(&properties.headers).action(arrival_ms, limits)?;
        if let Action::Cancel(_) = action {
            return Err(refuse(
                "to cancel a message, send DELETE /api/v1/messages?id=ID",
            ));
        }
        let encoded = properties.encode();
        if !header_fits(encoded.len() + ADDED_HEADERS_MAX, FRAME_MAX) {
            return Err(refuse(
                "headers and properties do not fit a frame of 128 KiB",
            ));
        }
        let key = Bytes::copy_from_slice(self.routing_key.as_deref().unwrap_or("").as_bytes());
        let request = Request::new(Ingress::Http, target, key, encoded.into());
        Ok((request.check(action, &properties)?, body))
    }

    fn target(&self, default_vhost: &Arc<str>, last: Option<&Target>) -> Result<Target, Invalid> {
        let exchange = self.exchange.as_deref().map_or("", str::trim);
        let exchange = if exchange == "amq.default" {
            ""
        } else {
            exchange
        };
        if exchange.is_empty() && self.routing_key.as_deref().is_none_or(str::is_empty) {
            return Err(refuse(
                "give exchange, or the name of a queue as routing_key",
            ));
        }
        let vhost = self.vhost.as_deref().map(str::trim);
        let vhost = vhost.filter(|it| !it.is_empty()).unwrap_or(default_vhost);
        check_length("vhost", vhost.as_bytes())?;
        let same = last.filter(|it| (&*it.vhost, &*it.exchange) == (vhost, exchange));
        Ok(same
            .cloned()
            .unwrap_or_else(|| Target::new(vhost, exchange)))
    }

    /// Returns the body, and true if it was given as JSON other than a string.
    fn body(&self) -> Result<(Bytes, bool), Invalid> {
        let (body, is_json) = match (self.body.map(RawValue::get), &self.body_base64) {
            (Some(json), None) if json.starts_with('"') => {
                let text = serde_json::from_str::<String>(json);
                (
                    text.map_err(|it| refuse(format!("body: {it}")))?.into(),
                    false,
                )
            }
            (Some(json), None) => (json.as_bytes().to_vec(), true),
            (None, Some(text)) => {
                let text = String::from_iter(text.split_ascii_whitespace());
                let bytes = STANDARD_PAD_INDIFFERENT.decode(&text);
                let bytes = bytes.or_else(|_| URL_SAFE_PAD_INDIFFERENT.decode(&text));
                (
                    bytes.map_err(|_| refuse("body_base64 is not base64"))?,
                    false,
                )
            }
            _ => return Err(refuse("give body, or else body_base64")),
        };
        match body.len() {
            0..=BODY_BYTES_MAX => Ok((body.into(), is_json)),
            _ => Err(refuse("the body is larger than 16 MiB")),
        }
    }

    fn add_headers<'a>(&'a self, table: &mut Table<'a>) -> Result<(), Invalid> {
        if self.delay.is_some() && self.until.is_some() {
            return Err(refuse("give delay or until, and not both"));
        }
        if let Some(fields) = &self.headers {
            let given = Table::from_json(fields).map_err(|it| refuse(format!("headers: {it}")))?;
            table.0.extend(given.0);
        }
        for (name, json) in [
            (headers::DELAY, &self.delay),
            (headers::UNTIL, &self.until),
            (headers::ID, &self.id),
            (headers::IF_EXISTS, &self.if_exists),
            (headers::GROUP, &self.group),
            (headers::SPREAD, &self.spread),
            (headers::MAX_LATENESS, &self.max_lateness),
            (headers::REPEAT, &self.repeat),
            (headers::TIMEZONE, &self.timezone),
            (headers::REPEAT_TIMES, &self.repeat_times),
            (headers::REPEAT_UNTIL, &self.repeat_until),
            (headers::MISSED, &self.missed),
        ] {
            let Some(json) = json else { continue };
            let mut value = Value::from_json(json).map_err(|it| refuse(format!("{name}: {it}")))?;
            // Spring reads `x-delay` only as a number.
            if name == headers::DELAY {
                value = time::duration(&value).map_or(value, Value::integer);
            }
            table.0.push((name.as_bytes(), value));
        }
        let is_given = |name: &&str| table.get(name).is_some();
        match [headers::EXCHANGE, headers::ROUTING_KEY]
            .into_iter()
            .find(is_given)
        {
            Some(name) => Err(refuse(format!(
                "in place of {name}, give exchange and routing_key"
            ))),
            None => Ok(()),
        }
    }
}

fn set_property<'a>(
    properties: &mut Properties<'a>,
    name: &str,
    json: &'a Json,
) -> Result<(), Invalid> {
    // Clients spell these names as content_type, content-type and contentType.
    let plain = |name: &str| name.replace(['_', '-'], "").to_ascii_lowercase();
    let exact = PROPERTIES.iter().find(|it| it.0 == name);
    let Some(&(name, property)) =
        exact.or_else(|| PROPERTIES.iter().find(|it| plain(it.0) == plain(name)))
    else {
        let (given, known) = (describe(&name.into()), PROPERTIES.map(|it| it.0).join(", "));
        return Err(refuse(format!(
            "the property {given} is unknown: give any of {known}"
        )));
    };
    let value = Value::from_json(json).map_err(|it| refuse(format!("{name}: {it}")))?;
    if value.is_null() {
        return Ok(());
    }
    let number = time::whole_number(&value);
    let (data, forms) = match property {
        Property::DeliveryMode => {
            let mode = number.filter(|it| (1..=2).contains(it));
            (mode.map(|it| vec![it as u8]), "1 or 2")
        }
        Property::Priority => {
            let priority = number.and_then(|it| u8::try_from(it).ok());
            (priority.map(|it| vec![it]), "0 to 255")
        }
        Property::Timestamp => {
            let seconds = number.or_else(|| Some(time::instant(&value)? / 1000));
            let seconds = seconds.filter(|&it| it >= 0);
            (
                seconds.map(|it| it.to_be_bytes().into()),
                "a Unix time in seconds",
            )
        }
        _ => {
            let text = value.as_bytes().map(Vec::from);
            let text = text.or_else(|| Some(number?.to_string().into()));
            (
                text.filter(|it| check_length(name, it).is_ok()),
                "text of up to 255 bytes",
            )
        }
    };
    let data =
        data.ok_or_else(|| refuse(format!("{name} is {}: give {forms}", describe(&value))))?;
    properties.set(property, data);
    Ok(())
}

fn refuse(cause: impl Into<String>) -> Invalid {
    Invalid(cause.into())
}
