//! Works out what a delivery asks for, by the queue that it came from. This file does no I/O.
//!
//! [`Interpreter::interpret`] tells the ways in apart. A new way in through the broker needs an arm
//! there, an [`Ingress`], and its queue among the vhost's `consumed_queues`.

use std::sync::Arc;

use bytes::Bytes;

use super::binding_cycle;
use super::last_death::Death;
use super::late_redelivery::{self, Redeliveries};
use super::request_order::{ArrivalStamp, OrderedGroup, RequestKind, RequestOrder};
use crate::accept::{Entry, Ingress, Request};
use crate::amqp::{Properties, Property, SHORT_STRING_MAX, Value};
use crate::broker::Delivered;
use crate::context::Context;
use crate::message::death_history::{self, DeadLetterCycle, LAST_DEATH_EXCHANGE};
use crate::message::headers::{self, out};
use crate::message::{Action, Invalid, Reason, RequestHeaders, Route, Schedule, Target};
use crate::message::{apply_default_delay, time};
use crate::shim::answer::QueueRole;
use crate::shim::notes::{self, Notes};
use crate::store::DefaultDelay;
use crate::{clock, names};

/// RabbitMQ 3 builds on the `x-death` that a publisher sends. From this version on, the broker
/// states the exchange of the last death itself.
const VERSION_WITH_TRUSTED_EXCHANGE: (u32, u32) = (3, 13);
/// From this version on, the broker writes all of `x-death` itself.
const VERSION_WITH_TRUSTED_DEATHS: (u32, u32) = (4, 0);
/// From this version on, the shim writes a note on each delivery.
const VERSION_WITH_ROUTED_NOTE: (u32, u32) = (4, 2);
/// A dead letter that returns to a full queue pushes another one out, so it waits this long first.
const FULL_QUEUE_PAUSE_MS: u64 = 60_000;

pub struct Interpreter {
    /// This is the broker's major and minor version.
    pub broker_version: (u32, u32),
    pub vhost: Arc<str>,
    pub has_intake: bool,
    pub context: Arc<Context>,
    /// The delay of the last delivery from the shim counts from this time, if the shim gave one.
    pub last_start_ms: Option<u64>,
    pub order: RequestOrder,
    pub redeliveries: Redeliveries,
}

/// An arrival is a delivery from one of the sidecar's queues, with its properties parsed.
pub struct Arrival<'a> {
    pub queue: &'a [u8],
    /// The message was published to this exchange. After a binding, that is not the front.
    pub exchange: Bytes,
    pub routing_key: Bytes,
    pub properties: Properties<'a>,
    /// A delay counts from this time.
    pub arrival_ms: u64,
    pub tag: u64,
    pub stamp: Option<ArrivalStamp>,
    pub redelivered: bool,
}

impl Interpreter {
    /// Returns what to store before the delivery is acked, or `None` if it is to be dropped.
    pub fn interpret(&mut self, mut arrival: Arrival<'_>) -> Option<Entry> {
        let table = &mut arrival.properties.headers;
        headers::QUEUE_ADDED.iter().for_each(|it| table.remove(it));
        let notes = Notes::take(table);
        if self.broker_version < VERSION_WITH_TRUSTED_EXCHANGE {
            // These brokers do not write the header, so it is a publisher's.
            table.remove(LAST_DEATH_EXCHANGE);
        }
        // An expired message is treated as if it had come from the queue in which it expired.
        let delivered_from = String::from_utf8_lossy(arrival.queue);
        let expiry = match &*delivered_from {
            names::EXPIRED => self.undo_expiry(&mut arrival, names::EXPIRED),
            names::HELD => self.undo_both_expiries(&mut arrival),
            _ => None,
        };
        let queue = expiry.as_ref().map_or(&*delivered_from, |it| &it.queue);
        match (queue, queue.strip_prefix(names::FRONT_PREFIX), &expiry) {
            (_, Some(exchange), _) => self.on_front(queue, exchange, arrival),
            _ if names::is_shim_queue(queue) => self.on_shim(queue, &notes, arrival),
            (names::INTAKE, ..) if self.has_intake => self.on_intake(arrival),
            // The retry exchange is internal, so only dead-lettering gives a delivery its name.
            (names::RETRY, ..) if arrival.exchange == names::RETRY => Some(self.on_retry(arrival)),
            (names::DEAD, _, Some(death)) => self.on_removed_dead_letter(death, arrival),
            _ => Some(self.on_untrusted(&arrival)),
        }
    }

    /// Makes a message what it was before one of the sidecar's queues dead-lettered it to the
    /// internal exchange `via`. Returns `None` if a publisher may have made that history up to gain
    /// a right.
    fn undo_expiry(&self, arrival: &mut Arrival<'_>, via: &str) -> Option<Death> {
        let death = Death::last(&arrival.properties.headers)?;
        if arrival.exchange != via || !names::is_own(death.queue.as_bytes()) {
            return None;
        }
        // A message from one of these two queues is trusted because of the exchange that it went in
        // by.
        let are_deaths_trusted = self.broker_version >= VERSION_WITH_TRUSTED_DEATHS;
        let is_exchange_trusted = are_deaths_trusted
            || (self.broker_version >= VERSION_WITH_TRUSTED_EXCHANGE && death.is_exchange_current);
        if [names::RETRY, names::EXPIRED].contains(&&*death.queue) && !is_exchange_trusted {
            return None;
        }
        // A policy's `dead-letter-routing-key` replaces the key, so the published key is put back.
        if let Some(key) = &death.routing_key
            && arrival.routing_key != *key
        {
            // A source exchange has checked the publisher's key against its topic permissions, and
            // a made-up key would get around that check.
            let has_source = names::is_front_or_shim_queue(&death.queue)
                && !names::is_own(death.exchange.as_bytes());
            if has_source && !are_deaths_trusted {
                return None;
            }
            arrival.routing_key = key.clone().into();
        }
        death.undo(&mut arrival.properties);
        arrival.exchange = death.exchange.clone().into();
        Some(death)
    }

    /// Restores a message that expired first in its own queue, and then in [`names::EXPIRED`].
    fn undo_both_expiries(&self, arrival: &mut Arrival<'_>) -> Option<Death> {
        let second = self.undo_expiry(arrival, names::HELD_ROUTE)?;
        (second.queue == names::EXPIRED).then(|| self.undo_expiry(arrival, names::EXPIRED))?
    }

    /// On the intake, the headers name the target exchange, and may replace the routing key.
    fn on_intake(&mut self, mut arrival: Arrival<'_>) -> Option<Entry> {
        let cycle = arrival.join_death_history();
        let headers = RequestHeaders(&arrival.properties.headers);
        let (exchange, key) = (headers.exchange(), headers.routing_key());
        let target = self.target(exchange.clone().ok().flatten().unwrap_or_default());
        let mut request = arrival.request(Ingress::Intake, target);
        if let Ok(Some(key)) = key {
            request.envelope.routing_key = Bytes::copy_from_slice(key);
        }
        let action = exchange
            .and(key)
            .and_then(|_| self.action(&request.target, &arrival));
        let entry = request.check_or_dead_letter(action, &arrival.properties);
        self.put_in_order(
            end_cycle(entry, cycle),
            (names::INTAKE, arrival.priority()),
            &arrival,
        )
    }

    /// On a front, the target is the front's exchange, whatever the headers say.
    fn on_front(&mut self, front: &str, exchange: &str, mut arrival: Arrival<'_>) -> Option<Entry> {
        let (target, table) = (self.target(exchange), &mut arrival.properties.headers);
        if let Err(Invalid(error)) = binding_cycle::record_hop(table, &arrival.exchange, exchange) {
            let request = arrival.request(Ingress::Front, target);
            return Some(request.dead_letter(Reason::Invalid, error));
        }
        if let Some(DefaultDelay { delay_ms }) = self.context.store.config().setting(&target) {
            let is_dead_lettered = Death::last(table).is_some();
            apply_default_delay(table, Value::integer(delay_ms as i64), is_dead_lettered);
        }
        let cycle = arrival.join_death_history();
        let action = self.action(&target, &arrival);
        let mut request = arrival.request(Ingress::Front, target);
        if action.as_ref().is_ok_and(|it| it.id().is_some()) && arrival.exchange != front {
            let source = String::from_utf8_lossy(&arrival.exchange).into();
            request.envelope.route = Route::Bound { source };
        }
        let entry = request.check_or_dead_letter(action, &arrival.properties);
        self.put_in_order(
            end_cycle(entry, cycle),
            (front, arrival.priority()),
            &arrival,
        )
    }

    /// In the shim's queue for a vhost, the target is the exchange that the delivery names. Its other
    /// queues are each for one target.
    fn on_shim(&mut self, queue: &str, notes: &Notes, mut arrival: Arrival<'_>) -> Option<Entry> {
        let source = String::from_utf8_lossy(&arrival.exchange).into_owned();
        let shim = &self.context.shim;
        // Anybody may publish to a queue through the default exchange, which the shim never serves.
        // A message that asks for nothing came by a binding to the queue, and so would its release.
        let is_request = RequestHeaders(&arrival.properties.headers).is_request();
        let is_routed =
            |it: &QueueRole| !source.is_empty() && (is_request || it.default_delay.is_some());
        let Some(role) = shim.role_of(queue).filter(is_routed) else {
            return Some(self.on_untrusted(&arrival));
        };
        let exchange = role.exchange.unwrap_or_else(|| source.clone());
        // The queue has ordered the message by the priority that it had there.
        let priority = arrival.priority();
        let facts = notes.apply(role.is_direct, &mut arrival.properties);
        // A direct publish with headers from another message has a note if it is a request, so this
        // death is its own.
        let died = || notes::last_death_time(&arrival.properties.headers);
        let needs_death =
            role.is_direct && is_request && self.broker_version < VERSION_WITH_ROUTED_NOTE;
        let time = facts.time.or_else(|| died().filter(|_| needs_death));
        if let Some(time) = time {
            arrival.arrival_ms = shim.start_ms(time, arrival.arrival_ms);
            self.last_start_ms = Some(arrival.arrival_ms);
            let (stamp_ms, tag) = (time.wall_us.max(0) as u64 / 1000, arrival.tag);
            arrival.stamp = Some(ArrivalStamp { stamp_ms, tag });
        }
        // Whoever may fill a queue that dead-letters to the exchange need not have a right on it.
        let source = match source == exchange {
            true if facts.is_from_channel => None,
            true => Death::last(&arrival.properties.headers).map(|it| it.exchange),
            false => Some(source),
        };
        if let Some(default) = role.default_delay {
            let table = &mut arrival.properties.headers;
            let is_dead_lettered = !facts.is_from_channel && Death::last(table).is_some();
            // Each release can lead on to another default, and so round a cycle of bindings.
            if !role.is_direct
                && !is_dead_lettered
                && let Err(Invalid(error)) =
                    binding_cycle::record_hop(table, &arrival.exchange, &exchange)
            {
                let request = arrival.request(Ingress::Unknown, self.target(&exchange));
                return Some(request.dead_letter(Reason::Invalid, error));
            }
            apply_default_delay(table, Value::text(default.into_bytes()), is_dead_lettered);
        }
        let cycle = arrival.join_death_history();
        let ingress = Ingress::Shim {
            may_reply_anywhere: facts.may_reply_anywhere,
            is_from_channel: facts.is_from_channel,
        };
        let target = self.target(&exchange);
        let action = self.action(&target, &arrival);
        if facts.is_from_bunny && action.is_ok() {
            notes::negate_in_64_bits(&mut arrival.properties.headers);
        }
        let mut request = arrival.request(ingress, target);
        request.envelope.is_from_shim = true;
        if let Some(source) = source
            && action.as_ref().is_ok_and(|it| it.id().is_some())
        {
            request.envelope.route = Route::Bound { source };
        }
        let entry = request.check_or_dead_letter(action, &arrival.properties);
        self.put_in_order(end_cycle(entry, cycle), (queue, priority), &arrival)
    }

    /// Sends a rejected message back to its queue after a pause, while it has retries left. A
    /// message that its queue dead-lettered for another reason becomes a dead letter.
    fn on_retry(&self, mut arrival: Arrival<'_>) -> Entry {
        let table = &arrival.properties.headers;
        let Some(death) = Death::last(table).filter(|it| !names::is_own(it.queue.as_bytes()))
        else {
            return self.on_untrusted(&arrival);
        };
        // Frameworks copy headers onto new messages, so the sidecar's headers count only on a
        // message that the sidecar may have sent back to its queue.
        let by_return_exchange = death.exchange.starts_with(names::BACK_PREFIX);
        let may_be_retry = by_return_exchange
            || death.exchange.is_empty()
            || (death.count > 1 && !death.is_exchange_current);
        let text = |name| table.get(name).and_then(Value::as_str);
        let attempts = text(out::ATTEMPT).filter(|_| may_be_retry);
        let attempts = attempts.and_then(|it| it.parse().ok()).unwrap_or(0u32);
        // Publishers use the default exchange too, so a header that came through it proves nothing.
        let exchange = text(out::EXCHANGE).filter(|_| by_return_exchange);
        let exchange = exchange.unwrap_or(&death.exchange);
        let is_usable = !names::is_own(exchange.as_bytes()) && exchange.len() <= SHORT_STRING_MAX;
        let target = self.target(if is_usable { exchange } else { "" });

        death.restore_expiration(&mut arrival.properties);
        // Only a reject leads to a retry, so no dead-letter cycle can go on from here.
        arrival.join_death_history();
        let mut request = arrival.request(Ingress::Retry, target);
        if let Some(key) = death.routing_key {
            request.envelope.routing_key = key.into();
        }
        let automatic = death_history::automatic_reason(&death.reason);
        let pause = self.retry_pause_ms(&death.queue, attempts, &request.target, &arrival);
        let pause_ms = pause
            .clone()
            .unwrap_or(None)
            .filter(|_| automatic.is_none());
        request.envelope.route = Route::Queue {
            name: death.queue.clone(),
            attempt: pause_ms.map(|_| attempts + 1),
        };
        if let Some(pause_ms) = pause_ms {
            let schedule = Schedule::at(
                arrival
                    .arrival_ms
                    .saturating_add(pause_ms)
                    .min(time::LAST_DUE_MS),
            );
            let action = Ok(Action::Schedule(schedule));
            return request.check_or_dead_letter(action, &arrival.properties);
        }
        let cause = match automatic {
            Some(Reason::Expired) => "it expired",
            Some(Reason::Maxlen) => "it overflowed",
            Some(_) => "it reached the delivery limit",
            None => &match pause {
                Ok(_) => format!("it was rejected after {attempts} retries"),
                Err(Invalid(error)) => format!("it has no retry ({error}), and was rejected"),
            },
        };
        let error = format!("{cause} in the queue {:?}", death.queue);
        request.dead_letter(automatic.unwrap_or(Reason::RetriesExhausted), error)
    }

    /// Returns the pause before the retry that follows this many, or `None` if there is no such retry.
    fn retry_pause_ms(
        &self,
        queue: &str,
        retries: u32,
        target: &Target,
        arrival: &Arrival<'_>,
    ) -> Result<Option<u64>, Invalid> {
        let (policies, headers) = (
            &self.context.policies,
            RequestHeaders(&arrival.properties.headers),
        );
        let own = headers.read(headers::RETRY_BACKOFF, time::PAUSES_FORMS, time::pauses)?;
        let max_delay_ms = || policies.for_exchange(target).delay_limits.max_delay_ms;
        if own.iter().flatten().any(|&it| it > max_delay_ms()) {
            return Err(Invalid(format!(
                "{} is past the longest delay",
                headers::RETRY_BACKOFF
            )));
        }
        let policy = policies.for_queue(&self.vhost, queue);
        let pauses = own.as_deref().unwrap_or(&policy.retry_backoff_ms);
        Ok(pauses.get(retries as usize).map(|&pause_ms| {
            let jitter_ms = pause_ms as f64 * policy.retry_jitter * fastrand::f64();
            pause_ms.saturating_add(jitter_ms as u64)
        }))
    }

    /// Sends a dead letter back to the dead-letter queue if a policy took it out of there.
    fn on_removed_dead_letter(&self, death: &Death, mut arrival: Arrival<'_>) -> Option<Entry> {
        let pause_ms = match &*death.reason {
            // A consumer of the dead letters has chosen to drop this one.
            "rejected" => return None,
            "maxlen" => FULL_QUEUE_PAUSE_MS,
            _ => 0,
        };
        arrival.properties.take(Property::Expiration);
        let request = arrival.request(Ingress::DeadLetterQueue, self.target(names::DEAD));
        Some(request.return_dead_letter(pause_ms))
    }

    /// Makes a dead letter of a message of unknown origin. Its target is the sidecar's own queue,
    /// so that no replay delivers it.
    fn on_untrusted(&self, arrival: &Arrival<'_>) -> Entry {
        let queue = String::from_utf8_lossy(arrival.queue);
        let error = format!(
            "it came to {queue} through the exchange {:?}, with no x-death that can be trusted: to retry rejects, make {} itself the queue's dead-letter exchange; to delay a message, publish it to {} with {}",
            String::from_utf8_lossy(&arrival.exchange),
            names::RETRY,
            names::INTAKE,
            headers::DELAY,
        );
        let request = arrival.request(Ingress::Unknown, self.target(&queue));
        request.dead_letter(Reason::Invalid, error)
    }

    /// Keeps a request from undoing one for the same id that was sent later, but delivered earlier.
    /// The request was published to `queue` with that priority, and may have expired there.
    fn put_in_order(
        &mut self,
        entry: Entry,
        (queue, priority): (&str, Option<u8>),
        arrival: &Arrival<'_>,
    ) -> Option<Entry> {
        let Some((id, kind)) = entry.action().and_then(RequestKind::of) else {
            return Some(entry);
        };
        let Request {
            target, envelope, ..
        } = entry.request();
        let scoped_id = (target, envelope.id_scope(), id);
        let key = (arrival.queue, queue, priority, &scoped_id);
        if self
            .redeliveries
            .is_overtaken(key, kind, arrival.redelivered)
        {
            return Some(entry.dead_letter(Reason::Invalid, late_redelivery::OVERTAKEN.into()));
        }
        let group = OrderedGroup {
            priority,
            has_expired: arrival.queue != queue.as_bytes(),
        };
        let is_overtaken = |stamp| {
            self.order
                .is_overtaken((queue.into(), group), &scoped_id, kind, stamp)
        };
        if !arrival.stamp.is_some_and(is_overtaken) {
            return Some(entry);
        }
        if kind != RequestKind::Cancel {
            tracing::info!(
                vhost = &*target.vhost,
                exchange = &*target.exchange,
                id = &*String::from_utf8_lossy(id),
                "dropped a message whose cancel or replacement came first"
            );
        }
        entry.overtaken()
    }

    fn action(&self, target: &Target, arrival: &Arrival<'_>) -> Result<Action, Invalid> {
        let limits = self.context.policies.for_exchange(target).delay_limits;
        RequestHeaders(&arrival.properties.headers).action(arrival.arrival_ms, limits)
    }

    pub fn target(&self, exchange: &str) -> Target {
        Target::new(self.vhost.clone(), exchange)
    }
}

/// Makes a dead letter of a message that would otherwise go round a dead-letter cycle again.
fn end_cycle(entry: Entry, cycle: Option<DeadLetterCycle>) -> Entry {
    let (Some(Action::Schedule(_)), Some(DeadLetterCycle { queue, reason })) =
        (entry.action(), cycle)
    else {
        return entry;
    };
    let error = format!(
        "dead-lettering led it back to the queue {queue:?} with no reject on the way, which would go on for ever"
    );
    entry.dead_letter(reason, error)
}

impl<'a> Arrival<'a> {
    pub fn new(delivered: &'a Delivered, properties: Properties<'a>) -> Self {
        Self {
            queue: &delivered.consumer_tag,
            exchange: delivered.exchange.clone(),
            routing_key: delivered.routing_key.clone(),
            properties,
            arrival_ms: clock::arrival_ms(),
            tag: delivered.tag,
            stamp: None,
            redelivered: delivered.redelivered,
        }
    }

    fn priority(&self) -> Option<u8> {
        self.properties.get(Property::Priority)?.first().copied()
    }

    fn join_death_history(&mut self) -> Option<DeadLetterCycle> {
        death_history::join_and_flag(&mut self.properties.headers, &self.exchange)
    }

    fn request(&self, ingress: Ingress, target: Target) -> Request {
        let properties = self.properties.encode().into();
        Request::new(ingress, target, self.routing_key.clone(), properties)
    }
}
