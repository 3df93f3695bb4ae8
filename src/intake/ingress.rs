//! What a delivery asks for, by the road that it came in on.

use std::hash::Hash;
use std::sync::Arc;

use bytes::Bytes;

use super::binding_cycle;
use super::last_death::Death;
use super::late_redelivery;
use super::request_order::{ArrivalStamp, OrderedGroup, RequestKind, RequestOrder};
use crate::accept::{Batch, ReplyTo};
use crate::amqp::{Content, Properties, Property, SHORT_STRING_MAX, Value};
use crate::broker::Delivered;
use crate::message::death_history::{DeadLetterCycle, LAST_DEATH_EXCHANGE};
use crate::message::headers::out;
use crate::message::{Action, Invalid, Message, Reason, RequestHeaders, Route, Schedule, Target};
use crate::message::{check_properties, check_target, death_history, headers};
use crate::{clock, names};

/// RabbitMQ 3 builds on the `x-death` that a publisher sends. From this version on, the broker
/// states the exchange of the last death itself.
const VERSION_WITH_TRUSTED_EXCHANGE: (u32, u32) = (3, 13);
/// From this version on, the broker writes all of `x-death` itself.
const VERSION_WITH_TRUSTED_DEATHS: (u32, u32) = (4, 0);
/// A dead letter that returns to a full queue pushes another one out.
const FULL_QUEUE_PAUSE_MS: u64 = 60_000;

pub struct Interpreter {
    /// The broker's major and minor version.
    pub broker_version: (u32, u32),
    pub vhost: Arc<str>,
    pub has_intake: bool,
    pub max_delay_ms: u64,
    pub retry_backoff_ms: Vec<u64>,
}

pub struct Arrival<'a> {
    pub queue: &'a [u8],
    /// Where it was published, which for a binding is not the front.
    pub exchange: Bytes,
    pub routing_key: Bytes,
    pub properties: Properties<'a>,
    pub body: Bytes,
    pub arrival_ms: u64,
    /// Known only from an arrival stamp.
    pub sent: Option<ArrivalStamp>,
    pub redelivered: bool,
}

impl Interpreter {
    /// Adds exactly one step to the batch, whose commit allows the delivery's ack.
    pub fn admit(&self, mut arrival: Arrival<'_>, order: &mut RequestOrder, batch: &mut Batch) {
        let table = &mut arrival.properties.headers;
        headers::QUEUE_ADDED.iter().for_each(|it| table.remove(it));
        if self.broker_version < VERSION_WITH_TRUSTED_EXCHANGE {
            // These brokers do not write the header, so it is a publisher's.
            table.remove(LAST_DEATH_EXCHANGE);
        }
        let death = match arrival.queue {
            queue if queue == names::EXPIRED.as_bytes() => {
                self.undo_expiry(&mut arrival, names::EXPIRED)
            }
            queue if queue == names::HELD.as_bytes() => self.undo_both_expiries(&mut arrival),
            _ => None,
        };
        if let Some(death) = death.as_ref().filter(|it| it.queue == names::DEAD) {
            return self.former_dead_letter(death, arrival, batch);
        }
        let queue = death
            .as_ref()
            .map_or(arrival.queue, |it| it.queue.as_bytes());
        match queue.strip_prefix(names::FRONT_PREFIX.as_bytes()) {
            Some(exchange) => {
                let exchange = String::from_utf8_lossy(exchange);
                self.front(&exchange, arrival, order, batch)
            }
            None if self.has_intake && queue == names::INTAKE.as_bytes() => {
                self.request(None, arrival, order, batch)
            }
            // The exchange is internal, so only dead-lettering gives a delivery its name.
            None if queue == names::RETRY.as_bytes() && arrival.exchange == queue => {
                self.retry(arrival, batch)
            }
            None => self.untrusted(arrival, batch),
        }
    }

    /// Makes a message what it was before one of the sidecar's queues dead-lettered it to the internal
    /// exchange `via`. Gives `None` if a publisher may have made that history up to gain a right.
    fn undo_expiry(&self, arrival: &mut Arrival<'_>, via: &str) -> Option<Death> {
        let death = Death::last(&arrival.properties.headers)?;
        if arrival.exchange != via || !names::is_own(death.queue.as_bytes()) {
            return None;
        }
        // What comes out of these two queues is trusted for the exchange that it went in by.
        let is_exchange_true = self.broker_version >= VERSION_WITH_TRUSTED_DEATHS
            || (self.broker_version >= VERSION_WITH_TRUSTED_EXCHANGE && death.is_exchange_current);
        if [names::RETRY, names::EXPIRED].contains(&&*death.queue) && !is_exchange_true {
            return None;
        }
        // A policy's `dead-letter-routing-key` replaces the key.
        if let Some(key) = death
            .routing_key
            .as_ref()
            .filter(|key| arrival.routing_key != **key)
        {
            // A source exchange has checked the publisher's key against its topic permissions.
            let has_source = death.queue.starts_with(names::FRONT_PREFIX)
                && !names::is_own(death.exchange.as_bytes());
            if has_source && self.broker_version < VERSION_WITH_TRUSTED_DEATHS {
                return None;
            }
            arrival.routing_key = key.clone().into();
        }
        death.undo(&mut arrival.properties);
        arrival.exchange = death.exchange.clone().into();
        Some(death)
    }

    fn undo_both_expiries(&self, arrival: &mut Arrival<'_>) -> Option<Death> {
        let second = self.undo_expiry(arrival, names::HELD_ROUTE)?;
        (second.queue == names::EXPIRED).then(|| self.undo_expiry(arrival, names::EXPIRED))?
    }

    /// A dead letter that a policy took out of its queue goes back there.
    fn former_dead_letter(&self, death: &Death, mut arrival: Arrival<'_>, batch: &mut Batch) {
        arrival.properties.take(Property::Expiration);
        let target = self.target(names::DEAD);
        match &*death.reason {
            // A consumer of the dead letters has chosen to drop it.
            "rejected" => batch.discard(),
            "maxlen" => batch.return_dead_letter(target, arrival.message(), FULL_QUEUE_PAUSE_MS),
            _ => batch.return_dead_letter(target, arrival.message(), 0),
        }
    }

    fn front(
        &self,
        exchange: &str,
        mut arrival: Arrival<'_>,
        order: &mut RequestOrder,
        batch: &mut Batch,
    ) {
        match binding_cycle::record_hop(
            &mut arrival.properties.headers,
            &arrival.exchange,
            exchange,
        ) {
            Ok(()) => self.request(Some(exchange), arrival, order, batch),
            Err(Invalid(error)) => batch.dead_letter(
                self.target(exchange),
                arrival.message(),
                Reason::Invalid,
                error,
            ),
        }
    }

    /// A schedule or a cancel. On a front, the exchange is fixed.
    fn request(
        &self,
        front: Option<&str>,
        mut arrival: Arrival<'_>,
        order: &mut RequestOrder,
        batch: &mut Batch,
    ) {
        let cycle =
            death_history::join_and_flag(&mut arrival.properties.headers, &arrival.exchange);
        let table = &arrival.properties.headers;
        let request = RequestHeaders(table);
        let (exchange, key) = match front {
            Some(exchange) => (Ok(Some(exchange)), Ok(None)),
            None => (request.exchange(), request.routing_key()),
        };
        let target = self.target(exchange.clone().ok().flatten().unwrap_or_default());
        let mut message = arrival.message();
        if let Ok(Some(key)) = key {
            message.envelope.routing_key = Bytes::copy_from_slice(key);
        }
        let action = exchange.and(key).and_then(|_| {
            let action = request.action(arrival.arrival_ms, self.max_delay_ms)?;
            if matches!(action, Action::Schedule(_)) {
                check_target(&target.exchange, &message.envelope.routing_key, table)?;
                check_properties(&arrival.properties)?;
            }
            Ok(action)
        });
        if let (Ok(Action::Schedule(_)), Some(DeadLetterCycle { queue, reason })) = (&action, cycle)
        {
            let error = format!(
                "dead-lettering led it back to the queue {queue:?} with no reject on the way, which would go on for ever"
            );
            return batch.dead_letter(target, message, reason, error);
        }
        let has_id = !matches!(
            action,
            Ok(Action::Schedule(Schedule { id: None, .. })) | Err(_)
        );
        if has_id && front.is_some_and(|it| arrival.exchange != names::front(it)) {
            let source = String::from_utf8_lossy(&arrival.exchange).into();
            message.envelope.route = Route::Bound { source };
        }
        let scope = message.envelope.id_scope();
        let mut is_overtaken = false;
        let action = action.and_then(|action| {
            is_overtaken = arrival.is_overtaken(front, (&target, &scope), &action, order)?;
            Ok(action)
        });
        match action {
            Ok(Action::Schedule(Schedule { id: Some(id), .. })) if is_overtaken => {
                let (vhost, exchange) = (&*target.vhost, &*target.exchange);
                let id = &*String::from_utf8_lossy(&id);
                tracing::info!(
                    vhost,
                    exchange,
                    id,
                    "dropped a message whose cancel or replacement came first"
                );
                batch.discard()
            }
            Ok(Action::Schedule(schedule)) => batch.schedule(target, schedule, message),
            Ok(Action::Cancel(id)) => {
                // A front's user has no right to the default exchange, and must not borrow one.
                let reply_to = ReplyTo::of(&arrival.properties)
                    .filter(|to| !names::is_own(&to.queue) && (front.is_none() || to.is_private()));
                match is_overtaken {
                    true => batch.cancel_nothing(target, id, reply_to),
                    false => batch.cancel(target, scope, id, reply_to),
                }
            }
            Err(Invalid(error)) => batch.dead_letter(target, message, Reason::Invalid, error),
        }
    }

    /// A message that a queue dead-lettered goes back to that queue, later.
    fn retry(&self, mut arrival: Arrival<'_>, batch: &mut Batch) {
        let table = &arrival.properties.headers;
        let Some(death) = Death::last(table).filter(|it| !names::is_own(it.queue.as_bytes()))
        else {
            return self.untrusted(arrival, batch);
        };
        // Frameworks copy headers onto new messages. Only the way back leaves them meaning anything.
        let by_way_back = death.exchange.starts_with(names::BACK_PREFIX);
        let came_back = by_way_back
            || death.exchange.is_empty()
            || (death.count > 1 && !death.is_exchange_current);
        let text = |name| table.get(name).and_then(Value::as_str);
        let attempts = text(out::ATTEMPT)
            .filter(|_| came_back)
            .and_then(|it| it.parse().ok())
            .unwrap_or(0u32);
        // Publishers use the default exchange too, so a header that came through it proves nothing.
        let exchange = text(out::EXCHANGE)
            .filter(|_| by_way_back)
            .unwrap_or(&death.exchange);
        let usable = !names::is_own(exchange.as_bytes()) && exchange.len() <= SHORT_STRING_MAX;
        let target = self.target(if usable { exchange } else { "" });

        death.restore_expiration(&mut arrival.properties);
        // What did not die of a reject is a dead letter below, so no cycle goes on from here.
        death_history::join_and_flag(&mut arrival.properties.headers, &arrival.exchange);
        let mut message = arrival.message();
        if let Some(key) = death.routing_key {
            message.envelope.routing_key = key.into();
        }
        let (reason, error) = match &*death.reason {
            "expired" => (Reason::Expired, "it expired".into()),
            "maxlen" => (Reason::Maxlen, "it overflowed".into()),
            "delivery_limit" => (
                Reason::DeliveryLimit,
                "it reached the delivery limit".into(),
            ),
            _ => (
                Reason::RetriesExhausted,
                format!("it was rejected after {attempts} retries"),
            ),
        };
        let error = format!("{error} in the queue {:?}", death.queue);
        let pause_ms = self
            .retry_backoff_ms
            .get(attempts as usize)
            .filter(|_| reason == Reason::RetriesExhausted);
        message.envelope.route = Route::Queue {
            name: death.queue,
            attempt: pause_ms.map(|_| attempts + 1),
        };
        match pause_ms {
            Some(pause_ms) => {
                let schedule = Schedule {
                    due_ms: arrival.arrival_ms.saturating_add(*pause_ms),
                    ..Schedule::default()
                };
                batch.schedule(target, schedule, message);
            }
            None => batch.dead_letter(target, message, reason, error),
        }
    }

    /// The dead letter's target is the sidecar's own queue, so that no replay delivers it.
    fn untrusted(&self, arrival: Arrival<'_>, batch: &mut Batch) {
        let queue = String::from_utf8_lossy(arrival.queue);
        let error = format!(
            "it came to {queue} through the exchange {:?}, with no x-death that can be trusted: to retry rejects, make {} itself the queue's dead-letter exchange; to delay a message, publish it to {} with {}",
            String::from_utf8_lossy(&arrival.exchange),
            names::RETRY,
            names::INTAKE,
            headers::DELAY,
        );
        batch.dead_letter(
            self.target(&queue),
            arrival.message(),
            Reason::Invalid,
            error,
        );
    }

    pub fn target(&self, exchange: &str) -> Target {
        Target::new(self.vhost.clone(), exchange)
    }
}

impl<'a> Arrival<'a> {
    pub fn new(delivered: &'a Delivered, properties: Properties<'a>) -> Self {
        Self {
            queue: &delivered.consumer_tag,
            exchange: delivered.exchange.clone(),
            routing_key: delivered.routing_key.clone(),
            properties,
            body: delivered.content.body.clone(),
            arrival_ms: clock::arrival_ms(),
            sent: None,
            redelivered: delivered.redelivered,
        }
    }

    /// Whether a request that was sent later, for the same id in the same `scope`, has come first.
    /// It fails for a redelivery of which that is likely, but not known.
    fn is_overtaken(
        &self,
        front: Option<&str>,
        scope: impl Hash,
        action: &Action,
        order: &mut RequestOrder,
    ) -> Result<bool, Invalid> {
        let (id, act) = match action {
            Action::Cancel(id) => (Some(id), RequestKind::Cancel),
            Action::Schedule(it) if it.keep_existing => (it.id.as_ref(), RequestKind::Keep),
            Action::Schedule(it) => (it.id.as_ref(), RequestKind::Replace),
        };
        let Some(id) = id else {
            return Ok(false);
        };
        let priority = self.properties.get(Property::Priority);
        let priority = priority.and_then(|it| it.first().copied());
        let key = (self.queue, front, priority, &scope, id);
        if order.redeliveries.is_overtaken(key, act, self.redelivered) {
            return Err(Invalid(late_redelivery::OVERTAKEN.into()));
        }
        Ok(self.sent.is_some_and(|sent| {
            let queue = front.map_or_else(|| names::INTAKE.into(), names::front);
            let stream = OrderedGroup {
                priority,
                has_expired: self.queue != queue.as_bytes(),
            };
            order.is_overtaken((queue, stream), (scope, id), act, sent)
        }))
    }

    fn message(&self) -> Message {
        let content = Content {
            properties: self.properties.encode().into(),
            body: self.body.clone(),
        };
        Message::new(self.routing_key.clone(), content)
    }
}
