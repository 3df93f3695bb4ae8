//! Writes a failed message as a dead letter, and turns a dead letter back into that message.
//!
//! A dead letter has the message's body and its headers as published. Headers from [`out`] say
//! where it was going and why it failed. Whatever the broker would act on or strip is moved to such
//! a header too. [`Outgoing::dead_letter`] writes this format, and [`DeadLetterView::undo`] undoes
//! it.

use bytes::Bytes;

use super::envelope::{Envelope, Failure, Reason, Route};
use super::headers::{self, out};
use super::outgoing::Outgoing;
use super::request::{Action, DelayLimits, Schedule};
use super::request_headers::{Invalid, RequestHeaders, parse_id};
use super::target::{Receipt, Target};
use super::time;
use crate::amqp::{Content, Malformed, Properties, Property, SHORT_STRING_MAX, Table, Value};
use crate::names;

/// A replay removes these headers. Without the attempt, the message's retries start anew.
const ADDED: [&str; 10] = [
    out::DUE,
    out::RECEIPT,
    out::ATTEMPT,
    out::USER_ID,
    out::EXCHANGE,
    out::ROUTING_KEY,
    out::QUEUE,
    out::REASON,
    out::ERROR,
    out::EXPIRATION,
];

/// A view reads the properties of a message in the dead-letter queue. Anyone who may write to that
/// queue could have put the message there, so every header may be missing or made up.
#[derive(Debug)]
pub struct DeadLetterView<'a>(Properties<'a>);

/// This is the message that a dead letter was made from, without its body.
#[derive(Debug, PartialEq, Eq)]
pub struct Original<'a> {
    pub exchange: &'a str,
    pub route: Route,
    pub routing_key: &'a [u8],
    pub properties: Properties<'a>,
}

impl<'a> Outgoing<'a> {
    /// Returns the properties with which the message goes to the dead-letter queue.
    pub fn dead_letter(self, failure: &'a Failure) -> Result<Properties<'a>, Malformed> {
        let mut properties = self.with_common_headers()?;
        let expiration = properties.take(Property::Expiration);
        let table = &mut properties.headers;
        for name in [out::EXPIRATION, out::QUEUE, out::DEATHS, out::DELIVERY_TIME] {
            table.remove(name);
        }
        if let Some(expiration) = expiration {
            table.set(out::EXPIRATION, Value::text(expiration));
        }
        for (name, value) in &mut table.0 {
            repair_header(name, value);
            if name == b"BCC" {
                *name = out::BCC.as_bytes();
            } else if name.eq_ignore_ascii_case(headers::DELIVERY_TIME.as_bytes()) {
                *name = out::DELIVERY_TIME.as_bytes();
            }
        }
        if let Route::Queue { name, .. } = &self.envelope.route {
            table.set(out::QUEUE, Value::text(name.as_bytes()));
        }
        table.set(out::REASON, Value::text(failure.reason.as_str().as_bytes()));
        table.set(out::ERROR, Value::text(failure.error.as_bytes()));
        table.set(out::EXCHANGE, Value::text(failure.exchange.as_bytes()));
        table.set(out::ROUTING_KEY, Value::text(&*self.envelope.routing_key));
        Ok(properties)
    }
}

impl<'a> DeadLetterView<'a> {
    /// Parses a dead letter's properties. Unreadable properties count as empty.
    pub fn parse(properties: &'a [u8]) -> Self {
        Self(Properties::parse(properties).unwrap_or_default())
    }

    /// Undoes [`Outgoing::dead_letter`], or says why the message cannot be sent again. `only_user`
    /// has the same meaning as in [`Outgoing`].
    pub fn undo(&self, only_user: Option<&str>) -> Result<Original<'_>, Invalid> {
        if self.has_reason(Reason::Unreadable) {
            let error =
                "xdelay could not read it: its body is the whole message, to publish again by hand";
            return Err(Invalid(error.into()));
        }
        let short = |name| self.text(name).filter(|it| it.len() <= SHORT_STRING_MAX);
        let exchange = short(out::EXCHANGE).and_then(|it| str::from_utf8(it).ok());
        let (Some(exchange), Some(routing_key)) = (exchange, short(out::ROUTING_KEY)) else {
            let error = "xdelay did not put it there, so it names no target";
            return Err(Invalid(error.into()));
        };
        let mut properties = self.0.clone();
        if let Some(expiration) = short(out::EXPIRATION) {
            properties.set(Property::Expiration, expiration);
        }
        // Anyone could have written the header, so it counts only if release would have moved the
        // name.
        let was_moved = |user: &&[u8]| only_user.is_some_and(|own| own.as_bytes() != *user);
        if let Some(user) = short(out::USER_ID).filter(was_moved) {
            properties.set(Property::UserId, user);
        }
        for name in ADDED.iter().chain(&headers::QUEUE_ADDED) {
            properties.headers.remove(name);
        }
        for (name, _) in &mut properties.headers.0 {
            if *name == out::BCC.as_bytes() {
                *name = b"BCC";
            } else if *name == out::DELIVERY_TIME.as_bytes() {
                *name = headers::DELIVERY_TIME.as_bytes();
            }
        }
        let route = self.queue().map_or(Route::Exchange, |queue| Route::Queue {
            name: String::from_utf8_lossy(queue).into(),
            attempt: None,
        });
        Ok(Original {
            exchange,
            route,
            routing_key,
            properties,
        })
    }

    /// Returns when a replay of the message is due, given its headers as published. That is now,
    /// unless the message has not had its delay yet. A message that was invalid or over a quota has
    /// not, and neither has a letter that still has `x-opt-delivery-time`, which version 0.2 ignored.
    /// Only such a message can be a whole schedule.
    pub fn replay_schedule(
        &self,
        published: &Table<'_>,
        now_ms: u64,
        max_delay_ms: u64,
    ) -> Result<Schedule, Invalid> {
        let ignored_time = self.0.headers.get(headers::DELIVERY_TIME);
        let was_refused = self.has_reason(Reason::Invalid) || self.has_reason(Reason::OverQuota);
        if self.run().is_some() || (!was_refused && ignored_time.is_none()) {
            let group = published.get(headers::GROUP).and_then(parse_id);
            return Ok(Schedule {
                group,
                ..Schedule::at(now_ms)
            });
        }
        let request = RequestHeaders(published);
        request.exchange().and(request.routing_key())?;
        let limits = DelayLimits::up_to(max_delay_ms);
        match request.action(self.due_ms().unwrap_or(now_ms), limits)? {
            Action::Schedule(schedule) => Ok(Schedule {
                due_ms: schedule.due_ms.max(now_ms),
                max_lateness_ms: None,
                ..schedule
            }),
            Action::Cancel(_) => Err(Invalid("it is a cancel, and not a message".into())),
        }
    }

    pub fn exchange(&self) -> &[u8] {
        self.text(out::EXCHANGE).unwrap_or_default()
    }

    pub fn routing_key(&self) -> &[u8] {
        self.text(out::ROUTING_KEY).unwrap_or_default()
    }

    /// Returns the queue of a message that was going back to one queue alone.
    pub fn queue(&self) -> Option<&[u8]> {
        self.text(out::QUEUE)
    }

    pub fn reason(&self) -> &[u8] {
        self.text(out::REASON).unwrap_or_default()
    }

    pub fn has_reason(&self, reason: Reason) -> bool {
        self.reason() == reason.as_str().as_bytes()
    }

    pub fn error(&self) -> &[u8] {
        self.text(out::ERROR).unwrap_or_default()
    }

    pub fn receipt(&self) -> Option<Receipt> {
        self.0.headers.get(out::RECEIPT)?.as_str()?.parse().ok()
    }

    pub fn due_ms(&self) -> Option<u64> {
        let due = self.0.headers.get(out::DUE)?;
        time::instant(due)?.try_into().ok()
    }

    pub fn id(&self) -> Option<Bytes> {
        parse_id(self.0.headers.get(headers::ID)?)
    }

    /// Returns the number of the run, if the letter is one run of a schedule.
    pub fn run(&self) -> Option<u64> {
        let run = self.0.headers.get(out::RUN)?.as_str()?.parse().ok();
        run.filter(|_| self.0.headers.get(headers::REPEAT).is_some())
    }

    fn text(&self, name: &str) -> Option<&[u8]> {
        self.0.headers.get(name).and_then(Value::as_bytes)
    }
}

impl Failure {
    /// Returns the failure of a message for `target` of which no release has been attempted.
    pub fn new(reason: Reason, error: String, target: &Target, due_ms: u64) -> Box<Self> {
        Box::new(Self {
            reason,
            error,
            attempts: 0,
            exchange: target.exchange.to_string(),
            due_ms,
        })
    }
}

/// Addresses a finished dead letter, which a policy has removed from its queue, back to that queue.
/// Release then sends it with its headers unchanged. Returns the reason that the store shows for
/// it.
pub fn prepare_return(envelope: &mut Envelope, due_ms: u64) -> Reason {
    envelope.route = Route::Queue {
        name: names::DEAD.into(),
        attempt: None,
    };
    let error = "a policy removed it from the dead-letter queue".into();
    let failure = Failure::new(Reason::Expired, error, &Target::new("", ""), due_ms);
    envelope.failure.insert(failure).reason
}

/// Returns the content of the dead letter for a message whose AMQP 0-9-1 properties are unreadable.
/// Its body is those properties, followed by the message's body.
pub fn wrap_unreadable(content: &Content) -> Content {
    let mut properties = Properties::default();
    let length = Value::integer(content.properties.len() as i64);
    properties.headers.set(out::PROPERTIES_BYTES, length);
    let body = [&content.properties[..], &content.body].concat();
    wrap(properties, "application/vnd.xdelay.amqp-0-9-1", body)
}

/// Returns the content of the dead letter for a message that can be read only over AMQP 1.0. Its
/// body is the message's sections.
pub fn wrap_amqp1(sections: Vec<u8>) -> Content {
    let content_type = "application/vnd.xdelay.amqp-1-0";
    wrap(Properties::default(), content_type, sections)
}

fn wrap(mut properties: Properties<'_>, content_type: &'static str, body: Vec<u8>) -> Content {
    properties.set(Property::ContentType, content_type.as_bytes());
    properties.set(Property::DeliveryMode, &[2]);
    Content {
        properties: properties.encode().into(),
        body: body.into(),
    }
}

/// Changes a header that the broker would refuse into one that it takes, and keeps its bytes.
fn repair_header(name: &[u8], value: &mut Value<'_>) {
    if !value.is_readable_by_broker() {
        *value = Value::new(b'x', value.data.to_vec());
    }
    if name == b"CC" && value.kind != b'A' {
        *value = Value::array(std::slice::from_ref(value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DUE_MS: u64 = 1_800_000_000_000;
    const RECEIPT: Receipt = Receipt {
        origin: 1,
        number: 2,
    };

    fn write(route: Route, published: &Properties<'_>, reason: Reason) -> Vec<u8> {
        let envelope = Envelope {
            route,
            routing_key: "key".into(),
            properties: published.encode().into(),
            ..Envelope::default()
        };
        let outgoing = Outgoing {
            envelope: &envelope,
            exchange: names::DEAD,
            receipt: RECEIPT,
            due_ms: DUE_MS,
            id: None,
            only_user: Some("xdelay"),
        };
        let failure = Failure::new(reason, "why".into(), &Target::new("/", "orders"), DUE_MS);
        outgoing.dead_letter(&failure).unwrap().encode()
    }

    #[test]
    fn undoing_a_dead_letter_gives_the_message_as_it_was_published() {
        let mut published = Properties::default();
        published.set(Property::Expiration, b"5000");
        published.set(Property::UserId, b"alice");
        for (name, value) in [
            (headers::DELAY, Value::integer(7)),
            (headers::ID, Value::text(b"42")),
            (headers::DELIVERY_TIME, Value::integer(DUE_MS as i64)),
            ("BCC", Value::array(&[Value::text(b"audit")])),
            ("own", Value::text(b"value")),
        ] {
            published.headers.set(name, value);
        }
        let to_queue = Route::Queue {
            name: "mail".into(),
            attempt: None,
        };
        for route in [Route::Exchange, to_queue] {
            let written = write(route.clone(), &published, Reason::Unroutable);
            let view = DeadLetterView::parse(&written);
            assert_eq!(view.0.get(Property::Expiration), None);
            assert_eq!(view.0.get(Property::UserId), None);
            assert_eq!(view.0.headers.get("BCC"), None);
            assert_eq!(view.0.headers.get(headers::DELIVERY_TIME), None);
            assert!(view.has_reason(Reason::Unroutable) && view.error() == b"why");
            assert_eq!(
                (view.receipt(), view.due_ms()),
                (Some(RECEIPT), Some(DUE_MS))
            );
            assert_eq!(view.id(), Some("42".into()));

            let original = view.undo(Some("xdelay")).unwrap();
            assert_eq!(
                (original.exchange, original.routing_key),
                ("orders", &b"key"[..])
            );
            assert_eq!(original.route, route);
            assert_eq!(original.properties.encode(), published.encode());
        }
    }

    #[test]
    fn only_a_message_that_has_not_had_its_delay_waits_in_a_replay() {
        let mut published = Properties::default();
        published.headers.set(headers::DELAY, Value::integer(900));
        for (reason, wait_ms) in [(Reason::Invalid, 900), (Reason::Unroutable, 1)] {
            let written = write(Route::Exchange, &published, reason);
            let view = DeadLetterView::parse(&written);
            let due_ms = view
                .replay_schedule(&published.headers, DUE_MS + 1, 1000)
                .map(|it| it.due_ms);
            assert_eq!(due_ms, Ok(DUE_MS + wait_ms));
        }
    }
}
