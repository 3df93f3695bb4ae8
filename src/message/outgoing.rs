//! Builds the properties with which a message is released.

use std::borrow::Cow;

use super::headers::{self, out};
use super::request_headers::parse_id;
use super::{Envelope, Receipt, Route, time};
use crate::amqp::{Malformed, Properties, Property, Value};
use crate::{clock, names};

/// Release adds at most this many bytes to the properties of a message that reaches its target. A
/// message that was dead-lettered to the sidecar also gets a copy of its
/// [history](super::death_history).
pub const ADDED_HEADERS_MAX: usize = 512;

/// This struct describes a stored message that is being released.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    pub envelope: &'a Envelope,
    pub exchange: &'a str,
    pub receipt: Receipt,
    pub due_ms: u64,
    pub id: Option<&'a [u8]>,
    /// The broker takes only this `user_id` from the sidecar. With `None`, it takes any.
    pub only_user: Option<&'a str>,
}

impl Envelope {
    /// Returns true if the message has been in the dead-letter queue before, and so has all the
    /// headers of a dead letter already.
    pub fn is_returning_dead_letter(&self) -> bool {
        matches!(&self.route, Route::Queue { name, .. } if name == names::DEAD)
    }
}

impl<'a> Outgoing<'a> {
    /// Returns the properties with which the message goes to its target.
    pub fn delivery(self) -> Result<Properties<'a>, Malformed> {
        if self.envelope.route == Route::Reply || self.envelope.is_returning_dead_letter() {
            return Properties::parse(&self.envelope.properties);
        }
        let mut properties = self.with_common_headers()?;
        let table = &mut properties.headers;
        table.0.retain(|(name, _)| !headers::is_consumed(name));
        // A message from the old plugin may have any name with the prefix, and the shim would hand
        // such a message back.
        if self.envelope.is_from_shim {
            table.0.retain(|(name, _)| !headers::has_prefix(name));
        }
        for (name, value) in &mut table.0 {
            if name.eq_ignore_ascii_case(headers::DELAY.as_bytes()) {
                negate(value);
            }
        }
        if let Route::Queue { attempt, .. } = self.envelope.route {
            // The first publish has already sent the copies to the other queues.
            table.0.retain(|(name, _)| !matches!(*name, b"CC" | b"BCC"));
            table.set(out::EXCHANGE, Value::text(self.exchange.as_bytes()));
            if let Some(attempt) = attempt {
                table.set(out::ATTEMPT, Value::text(attempt.to_string().into_bytes()));
            }
        }
        Ok(properties)
    }

    /// Returns the properties for a queue that only the default exchange can reach. After the first
    /// retry, only the message's own header still names the exchange that it first came through.
    pub fn delivery_by_default_exchange(self) -> Result<Properties<'a>, Malformed> {
        let mut properties = self.delivery()?;
        let stored = Properties::parse(&self.envelope.properties)?.headers;
        if let ("", Some(first)) = (self.exchange, stored.get(out::EXCHANGE)) {
            properties.headers.set(out::EXCHANGE, first.clone());
        }
        Ok(properties)
    }

    /// Returns the published properties with the headers that deliveries and dead letters share.
    pub(super) fn with_common_headers(self) -> Result<Properties<'a>, Malformed> {
        let mut properties = Properties::parse(&self.envelope.properties)?;
        let foreign = self
            .only_user
            .zip(properties.get(Property::UserId))
            .is_some_and(|(own, given)| own.as_bytes() != given);
        let moved_user = foreign.then(|| properties.take(Property::UserId)).flatten();
        let due = clock::format(self.envelope.first_due_ms(self.due_ms));
        let table = &mut properties.headers;
        table.set(out::DUE, Value::text(due.into_bytes()));
        table.set(
            out::RECEIPT,
            Value::text(self.receipt.to_string().into_bytes()),
        );
        // A consumer trusts these two headers, so a publisher's own must not pass for the
        // sidecar's.
        table.remove(out::ID);
        table.remove(out::USER_ID);
        // A retry is still the same run, in the same group.
        if !matches!(self.envelope.route, Route::Queue { .. }) {
            table.remove(out::RUN);
            table.remove(out::GROUP);
        }
        // A run that has failed has left the id to the following run.
        let of_run = || {
            parse_id(
                table
                    .get(headers::ID)
                    .filter(|_| self.envelope.run.is_some())?,
            )
        };
        if let Some(id) = self
            .id
            .map(Cow::from)
            .or_else(|| Some(of_run()?.to_vec().into()))
        {
            table.set(out::ID, Value::text(id));
        }
        if let Some(run) = self.envelope.run {
            table.set(out::RUN, Value::text(run.to_string().into_bytes()));
        }
        if let Some(group) = &self.envelope.group {
            table.set(out::GROUP, Value::text(&**group));
        }
        if let Some(user) = moved_user {
            table.set(out::USER_ID, Value::text(user));
        }
        Ok(properties)
    }
}

/// Negates a positive delay, as the plugin does, so that a republished copy is not delayed again.
/// Any other value that the shim would hand back to the sidecar becomes a plain one.
fn negate(value: &mut Value<'_>) {
    if value.is_null() || time::plainly_means_now(value) {
        return;
    }
    // A message that an older version stored may have `M` for minutes.
    let delay_ms = time::duration(value)
        .or_else(|| time::parse_duration(&value.as_str()?.to_ascii_lowercase()));
    let delay_ms = delay_ms.unwrap_or(0).saturating_abs();
    *value = match value.as_bytes() {
        Some(_) => Value::new(value.kind, (-delay_ms).to_string().into_bytes()),
        None => Value::integer(-delay_ms),
    };
}
