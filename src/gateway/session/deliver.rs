//! Forwards a message from the broker to the client, or intercepts it because it is early.
//!
//! A release negates `x-delay`. So a delivery that names a marked exchange and still asks for a
//! delay has bypassed the gateway. It is stored for its queue, and acked on the consumer's behalf.

use bytes::Bytes;

use super::body::PartialBody;
use super::buffers::MESSAGE_OVERHEAD;
use super::bunny;
use super::channel::{Channel, ChannelState};
use super::connection_state::ConnectionState;
use super::content::{ContentState, InterceptedDelivery};
use super::interrupt::{FrameResult, Interrupt};
use crate::accept::{Ingress, Request};
use crate::amqp::methods;
use crate::amqp::{
    Frame, FrameKind, Method, Properties, header_fits, parse_content_header, put_frame, put_header,
};
use crate::gateway::mark_cache::DelayedExchange;
use crate::gateway::memory_budget::MemoryUse;
use crate::message::{Action, Invalid, RequestHeaders, Route, Schedule, death_history, headers};
use crate::names;
use crate::store::Health;

/// This header marks a delivery from a stream, which is never intercepted: a stream keeps a message
/// whatever its consumer does, and other consumers read it too.
const STREAM_OFFSET: &str = "x-stream-offset";

impl Channel {
    pub fn on_broker_content(
        &mut self,
        frame: &Frame,
        connection: &mut ConnectionState,
    ) -> FrameResult {
        let mut amended = None;
        match (&self.delivery, frame.kind) {
            (ContentState::AwaitingHeader(method), FrameKind::Header) => {
                let (body_bytes, properties) = parse_content_header(frame.payload())?;
                if let Some(intercepted) =
                    self.intercept(method, properties, body_bytes as usize, connection)?
                {
                    self.delivery = ContentState::Collecting(intercepted.into());
                    return self.collect_delivery(frame, connection);
                }
                if methods::read_id(method)?.0 == methods::GET_OK {
                    self.consumers.finish_get();
                }
                amended = amend_header(frame, connection);
                let renamed = restore_original_exchange(method, properties);
                connection.to_client.begin_message();
                let wire = renamed.as_deref().unwrap_or(method.wire());
                connection.to_client.forward_bytes(wire);
                self.delivery = ContentState::after(body_bytes, 0)?;
            }
            (&ContentState::Forwarding(left), FrameKind::Body) => {
                self.delivery = ContentState::after(left, frame.payload().len())?;
            }
            (ContentState::Collecting(_), FrameKind::Body) => {
                return self.collect_delivery(frame, connection);
            }
            _ => return Err(Interrupt::out_of_order()),
        }
        let wire = amended.as_deref().unwrap_or(frame.wire());
        connection.to_client.forward_bytes(wire);
        if matches!(self.delivery, ContentState::Idle) {
            connection.to_client.end_message();
        }
        Ok(())
    }

    /// Returns the intercepted delivery, or `None` if the delivery is to be forwarded. After an
    /// interrupt it is called again for the same delivery.
    fn intercept(
        &self,
        method: &Frame,
        encoded: &[u8],
        body_bytes: usize,
        connection: &mut ConnectionState,
    ) -> Result<Option<InterceptedDelivery>, Interrupt> {
        let (Method::Deliver(delivery) | Method::GetOk(delivery)) =
            Method::parse(method.payload())?
        else {
            return Ok(None);
        };
        let delayed = connection.marks.delayed_exchange(delivery.exchange);
        let Some(DelayedExchange { target, terms, .. }) = delayed.filter(|it| it.is_marked) else {
            return Ok(None);
        };
        let Ok(mut properties) = Properties::parse(encoded) else {
            return Ok(None);
        };
        let (table, now_ms) = (&mut properties.headers, connection.now.arrival_ms);
        let schedule = match RequestHeaders(table).action(now_ms, terms.delay_limits) {
            Ok(Action::Schedule(Schedule { repeat: Some(_), .. })) => Err(Invalid(
                "it is a schedule that bypassed the gateway: send it through the gateway or to the exchange's front".into(),
            )),
            // The copies in several queues would replace each other if they kept an id.
            Ok(Action::Schedule(it)) if it.due_ms > now_ms => Ok(Schedule { id: None, ..it }),
            // A consumer would take the cancel for the very message that it was meant to stop.
            Ok(Action::Cancel(_)) => Err(Invalid(
                "it is a cancel that bypassed the gateway, and has cancelled nothing: send it through the gateway or to the exchange's front".into(),
            )),
            Ok(_) => return Ok(None),
            // A released message can have an invalid `x-delay` that `x-delay-until` overrode.
            Err(_) if table.get(headers::out::RECEIPT).is_some() => return Ok(None),
            Err(invalid) => Err(invalid),
        };
        let subscription = self.consumers.subscription(delivery.consumer_tag);
        let Some(subscription) = subscription.filter(|it| !names::is_own(&it.queue)) else {
            return Ok(None);
        };
        // Some versions of the plugin leave `x-delay` positive on what they have delayed.
        if table.get_exact(STREAM_OFFSET).is_some() || connection.is_plugin_exchange(&target)? {
            return Ok(None);
        }
        let is_ready = connection.health == Health::Ready;
        Interrupt::wait_unless(is_ready && connection.commits.has_capacity())?;
        headers::QUEUE_ADDED.iter().for_each(|it| table.remove(it));
        // A dead-letter cycle is ignored here: the broker itself ends a cycle that has no front,
        // and a message is intercepted only once.
        death_history::join_and_flag(table, delivery.exchange);
        let encoded = Bytes::from(properties.encode());
        let bytes = body_bytes.saturating_add(encoded.len() + MESSAGE_OVERHEAD);
        // The header is the last frame of an empty message, and cannot wait once it is taken.
        if body_bytes == 0 {
            connection.await_memory(MemoryUse::Store, bytes)?;
        }
        let routing_key = method.share(delivery.routing_key);
        let mut request = Request::new(Ingress::Intercepted, target, routing_key, encoded);
        request.envelope.route = Route::Queue {
            name: String::from_utf8_lossy(&subscription.queue).into_owned(),
            attempt: None,
        };
        Ok(Some(InterceptedDelivery {
            tag_to_ack: (!subscription.no_ack).then_some(delivery.tag),
            is_get: delivery.consumer_tag.is_empty(),
            entry: request.check_or_dead_letter(schedule.map(Action::Schedule), &properties),
            body: PartialBody::new(body_bytes, bytes),
        }))
    }

    fn collect_delivery(&mut self, frame: &Frame, connection: &mut ConnectionState) -> FrameResult {
        let push = |it: &mut InterceptedDelivery| it.body.push(frame, MemoryUse::Store, connection);
        let Some((intercepted, body)) = self.delivery.collect(push)? else {
            return Ok(());
        };
        if intercepted.is_get {
            self.consumers.repeat_get(self.number);
        }
        // A delivery that cannot be acked any more is requeued, and is intercepted the next time.
        let can_ack = self.state == ChannelState::Open
            && !self.consumers.is_recovering
            && !connection.is_broker_closing;
        if intercepted.tag_to_ack.is_none() || can_ack {
            self.consumers.pending_acks.extend(intercepted.tag_to_ack);
            connection.commits.add_bytes(intercepted.body.message_bytes);
            let (commit, entry) = (&mut connection.commits.open, intercepted.entry);
            commit.bypassed.push(entry.request().target.clone());
            commit.batch.push(entry, body);
        }
        self.send_pending_acks(connection);
        Ok(())
    }
}

/// Returns a header frame with the death history restored and, for Ruby's Bunny client, `x-delay`
/// in 64 bits. Returns `None` if the client gets the broker's frame unchanged.
fn amend_header(frame: &Frame, connection: &ConnectionState) -> Option<Vec<u8>> {
    let (body_bytes, encoded) = parse_content_header(frame.payload()).ok()?;
    if !connection.is_bunny && !death_history::may_have_copy(encoded) {
        return None;
    }
    let mut properties = Properties::parse(encoded).ok()?;
    let is_restored = death_history::restore(&mut properties.headers);
    let is_widened = connection.is_bunny && bunny::widen_delay(&mut properties.headers).is_some();
    let amended = (is_restored || is_widened).then(|| properties.encode())?;
    header_fits(amended.len(), connection.frame_max).then(|| {
        let mut out = Vec::new();
        put_header(&mut out, frame.channel, &amended, body_bytes as usize);
        out
    })
}

/// Returns the method frame of an intercepted or retried message that is back in its queue, with
/// the exchange that the message first came through. Frameworks republish to the exchange that a
/// delivery names.
///
/// The header with that exchange is trusted only on a delivery from one of the sidecar's own return
/// exchanges, where release has set it.
fn restore_original_exchange(method: &Frame, encoded: &[u8]) -> Option<Vec<u8>> {
    let payload = method.payload();
    let (id, mut fields) = methods::read_id(method).ok()?;
    if id == methods::DELIVER {
        let _consumer_tag = fields.short_string().ok()?;
    }
    let _tag_and_redelivered = fields.take(9).ok()?;
    let ahead = &payload[..payload.len() - fields.0.len()];
    let exchange = fields.short_string().ok()?;
    exchange.strip_prefix(names::BACK_PREFIX.as_bytes())?;

    let table = Properties::parse(encoded).ok()?.headers;
    // Unless the broker has recorded a death, a retry's first exchange may be a publisher's claim.
    if table.get_exact(headers::out::ATTEMPT).is_some() {
        table.get_exact(death_history::LAST_DEATH_EXCHANGE)?;
    }
    let first = table.get_exact(headers::out::EXCHANGE)?.as_bytes()?;
    let length = u8::try_from(first.len()).ok()?;
    let mut out = Vec::new();
    put_frame(&mut out, FrameKind::Method, method.channel, |out| {
        out.extend([ahead, &[length], first, fields.0].concat());
    });
    Some(out)
}
