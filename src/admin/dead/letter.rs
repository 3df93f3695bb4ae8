//! One dead letter, and the message that it was.

use std::sync::Arc;

use bytes::Bytes;

use super::{DeadFilter, DeadLetter};
use crate::admin::view::{self, lossy_text};
use crate::amqp::{Content, Properties, Property, SHORT_STRING_MAX, Table, Value};
use crate::clock;
use crate::message::headers::{self, out};
use crate::message::{
    Action, Envelope, Invalid, Message, Reason, Receipt, RequestHeaders, Route, Target,
};
use crate::message::{check_target, time};
use crate::store::Record;

/// What dead-lettering added. Without the attempt, retries start anew.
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

pub struct Letter<'a> {
    vhost: &'a Arc<str>,
    content: &'a Content,
    properties: Properties<'a>,
    max_delay_ms: u64,
    only_user: Option<&'a str>,
}

impl<'a> Letter<'a> {
    pub fn new(
        vhost: &'a Arc<str>,
        content: &'a Content,
        max_delay_ms: u64,
        only_user: Option<&'a str>,
    ) -> Self {
        Self {
            vhost,
            content,
            properties: Properties::parse(&content.properties).unwrap_or_default(),
            max_delay_ms,
            only_user,
        }
    }

    pub fn matches(&self, filter: &DeadFilter) -> bool {
        let DeadFilter { common, reason } = filter;
        let key = self.header(out::ROUTING_KEY).unwrap_or_default();
        let exchange = self.header(out::EXCHANGE).unwrap_or_default();
        let due_ms = self.due_ms().unwrap_or(0);
        common.matches(key, self.id().as_deref(), self.receipt(), due_ms)
            && common
                .selection
                .exchange
                .as_ref()
                .is_none_or(|it| it.as_bytes() == exchange)
            && reason.is_none_or(|reason| self.died_of(reason))
    }

    pub fn view(&self, in_full: bool) -> DeadLetter {
        let shown = |name| self.header(name).map(lossy_text);
        let Content { properties, body } = self.content;
        DeadLetter {
            receipt: self.receipt().map(|it| it.to_string()),
            id: self.id().as_deref().map(lossy_text),
            vhost: self.vhost.to_string(),
            exchange: shown(out::EXCHANGE).unwrap_or_default(),
            routing_key: shown(out::ROUTING_KEY).unwrap_or_default(),
            queue: shown(out::QUEUE),
            due: self.due_ms().map(clock::format),
            reason: shown(out::REASON).unwrap_or_default(),
            error: shown(out::ERROR).unwrap_or_default(),
            body_bytes: body.len(),
            obstacle: self.revive().err(),
            content: in_full.then(|| view::Content::new(properties, body)),
        }
    }

    /// The message as it was published, due now, or why it cannot be sent again.
    pub fn revive(&self) -> Result<(Record, Bytes), String> {
        if self.died_of(Reason::Unreadable) {
            return Err(
                "xdelay could not read it: its body is the whole message, to publish again by hand"
                    .into(),
            );
        }
        let name = |header| {
            self.header(header)
                .filter(|it| it.len() <= SHORT_STRING_MAX)
        };
        let exchange = name(out::EXCHANGE).and_then(|it| str::from_utf8(it).ok());
        let (Some(exchange), Some(key)) = (exchange, name(out::ROUTING_KEY)) else {
            return Err("xdelay did not put it there, so it names no target".into());
        };
        let properties = self.as_published();
        let queue = name(out::QUEUE);
        let checked = match queue {
            Some(queue) => check_target("", queue, &Table::default()),
            None => check_target(exchange, key, &properties.headers),
        };
        let due_ms = checked.and_then(|()| self.new_due_ms(&properties.headers));
        let envelope = Envelope {
            route: queue.map_or(Route::Exchange, |queue| Route::Queue {
                name: lossy_text(queue),
                attempt: None,
            }),
            routing_key: Bytes::copy_from_slice(key),
            properties: properties.encode().into(),
            ..Envelope::default()
        };
        let body = self.content.body.clone();
        let (envelope, body) = Message { envelope, body }.encode();
        let record = Record {
            target: Target::new(self.vhost.clone(), exchange),
            due_ms: due_ms.map_err(|Invalid(cause)| cause)?,
            id: self.id().filter(|_| queue.is_none()),
            envelope,
        };
        Ok((record, body))
    }

    /// An invalid message has not had its delay yet, and must not come early. Nor has a letter that
    /// still has `x-opt-delivery-time`, which the older version that wrote it ignored.
    fn new_due_ms(&self, published: &Table<'_>) -> Result<u64, Invalid> {
        let now_ms = clock::now_ms();
        let ignored = self.properties.headers.get(headers::DELIVERY_TIME);
        if !self.died_of(Reason::Invalid) && ignored.is_none() {
            return Ok(now_ms);
        }
        let request = RequestHeaders(published);
        request.exchange().and(request.routing_key())?;
        match request.action(self.due_ms().unwrap_or(now_ms), self.max_delay_ms)? {
            Action::Schedule(schedule) => Ok(schedule.due_ms.max(now_ms)),
            Action::Cancel(_) => Err(Invalid("it is a cancel, and not a message".into())),
        }
    }

    fn as_published(&self) -> Properties<'_> {
        let mut properties = self.properties.clone();
        let short = |name| self.header(name).filter(|it| it.len() <= SHORT_STRING_MAX);
        if let Some(expiration) = short(out::EXPIRATION) {
            properties.set(Property::Expiration, expiration);
        }
        // Only a name that release would have moved there: anyone could have written the header.
        let moved = |user: &&[u8]| self.only_user.is_some_and(|own| own.as_bytes() != *user);
        if let Some(user) = short(out::USER_ID).filter(moved) {
            properties.set(Property::UserId, user);
        }
        ADDED
            .iter()
            .chain(&headers::QUEUE_ADDED)
            .for_each(|it| properties.headers.remove(it));
        for (name, _) in &mut properties.headers.0 {
            if *name == out::BCC.as_bytes() {
                *name = b"BCC";
            } else if *name == out::DELIVERY_TIME.as_bytes() {
                *name = headers::DELIVERY_TIME.as_bytes();
            }
        }
        properties
    }

    fn header(&self, name: &str) -> Option<&[u8]> {
        self.properties.headers.get(name).and_then(Value::as_bytes)
    }

    fn died_of(&self, reason: Reason) -> bool {
        self.header(out::REASON) == Some(reason.as_str().as_bytes())
    }

    fn receipt(&self) -> Option<Receipt> {
        str::from_utf8(self.header(out::RECEIPT)?)
            .ok()?
            .parse()
            .ok()
    }

    fn due_ms(&self) -> Option<u64> {
        let due = self.properties.headers.get(out::DUE)?;
        time::instant(due)?.try_into().ok()
    }

    fn id(&self) -> Option<Bytes> {
        crate::message::parse_id(self.properties.headers.get(headers::ID)?)
    }
}
