//! A message from the broker: passed on to the client, or caught because it is early.
//!
//! A release negates `x-delay`. So a delivery that names a delayed exchange, and still asks for a
//! delay, came round the gateway. It is stored for its queue, and acked in the consumer's place.

use bytes::Bytes;

use super::body::Body;
use super::channel::{Channel, Life, Mode, OUT_OF_TURN, Transit};
use super::consumers::Source;
use super::queues::MESSAGE_OVERHEAD;
use super::{Core, Halt, Step, bunny};
use crate::amqp::{
    Content, Frame, FrameKind, Method, Properties, Reader, Settle, content_header, header_fits,
    put_frame, put_header,
};
use crate::gateway::methods;
use crate::gateway::room::Purpose;
use crate::message::{
    Action, Envelope, Invalid, Reason, Request, Route, Schedule, Target, headers, history,
};
use crate::names;

/// A stream keeps a message whatever its consumer does, and other consumers read it too.
const STREAM_OFFSET: &str = "x-stream-offset";

/// A delivery that the client does not get.
#[derive(Debug)]
pub struct Caught {
    target: Target,
    source: Source,
    tag: u64,
    is_get: bool,
    routing_key: Bytes,
    properties: Bytes,
    schedule: Result<Schedule, Invalid>,
    body: Body,
}

impl Channel {
    pub fn on_broker_content(&mut self, frame: &Frame, core: &mut Core) -> Step {
        let mut amended = None;
        match (&self.download, frame.kind) {
            (Transit::Announced(method), FrameKind::Header) => {
                let (body_bytes, properties) = content_header(frame.payload())?;
                if let Some(caught) = self.catch(method, properties, body_bytes as usize, core)? {
                    self.download = Transit::Taking(caught);
                    return self.keep(frame, core);
                }
                if methods::split(method)?.0 == methods::GET_OK {
                    self.consumers.answer_get();
                }
                amended = amend_header(frame, core);
                let renamed = name_first_exchange(method, properties);
                core.to_client.begin_message();
                (core.to_client).pass_bytes(renamed.as_deref().unwrap_or(method.wire()));
                self.download = Transit::after(body_bytes, 0)?;
            }
            (&Transit::Passing(left), FrameKind::Body) => {
                self.download = Transit::after(left, frame.payload().len())?;
            }
            (Transit::Taking(_), FrameKind::Body) => return self.keep(frame, core),
            _ => return Err(OUT_OF_TURN.into()),
        }
        (core.to_client).pass_bytes(amended.as_deref().unwrap_or(frame.wire()));
        if matches!(self.download, Transit::Idle) {
            core.to_client.end_message();
        }
        Ok(())
    }

    /// Sends the broker what it is owed for caught messages, unless the channel is busy. The acks
    /// are in line ahead of any `multiple` of the client's that covers them.
    pub fn settle_caught(&mut self, core: &mut Core) {
        let (acks, others) = (
            &mut self.consumers.acks_owed,
            &mut self.consumers.methods_owed,
        );
        if (acks.is_empty() && others.is_empty())
            || self.life != Life::Open
            || matches!(self.upload, Transit::Passing(_))
            || matches!(&self.mode, Mode::Transaction(it) if it.is_committing)
        {
            return;
        }
        core.to_broker.gate(&core.ledger);
        let out = core.to_broker.tail();
        for &tag in &*acks {
            let (multiple, requeue) = (false, false);
            let ack = Settle {
                tag,
                multiple,
                requeue,
            };
            ack.put_ack(out, self.number);
        }
        match &mut self.mode {
            Mode::Transaction(it) if it.has_clients_work => it.own_acks.append(acks),
            // An idle consumer would never commit them, and they would use up its prefetch.
            Mode::Transaction(transaction) if !acks.is_empty() => {
                methods::put_bare(out, self.number, methods::COMMIT);
                transaction.own_commits += 1;
            }
            _ => {}
        }
        acks.clear();
        out.append(others);
    }

    /// Whether to catch a delivery. It may be asked again for the same one, after a wait.
    fn catch(
        &self,
        method: &Frame,
        encoded: &[u8],
        body_bytes: usize,
        core: &mut Core,
    ) -> Result<Option<Caught>, Halt> {
        let (Method::Deliver(delivery) | Method::GetOk(delivery)) =
            Method::parse(method.payload())?
        else {
            return Ok(None);
        };
        let Some(target) = core.marks.delayed(delivery.exchange) else {
            return Ok(None);
        };
        let Ok(mut properties) = Properties::parse(encoded) else {
            return Ok(None);
        };
        let (table, now_ms) = (&mut properties.headers, core.now.arrival_ms);
        let schedule = match Request(table).action(now_ms, core.rules.max_delay_ms) {
            // The copies in several queues would replace each other if they kept an id.
            Ok(Action::Schedule(it)) if it.due_ms > now_ms => Ok(Schedule { id: None, ..it }),
            // A consumer would take the cancel for the very message that it was meant to stop.
            Ok(Action::Cancel(_)) => Err(Invalid(
                "it is a cancel that came round the gateway, and has cancelled nothing: send it through the gateway or to the exchange's front".into(),
            )),
            Ok(_) => {
                if table.get_exact(headers::out::RECEIPT).is_some() {
                    core.streak.on_release();
                }
                return Ok(None);
            }
            // A release has an `x-delay` that nobody read if `x-delay-until` was given too.
            Err(_) if table.get(headers::out::RECEIPT).is_some() => return Ok(None),
            Err(invalid) => Err(invalid),
        };
        let source = self.consumers.source(delivery.consumer_tag);
        let Some(source) = source.filter(|it| !names::is_own(&it.queue)) else {
            return Ok(None);
        };
        // Some versions of the plugin leave `x-delay` positive on what they have delayed.
        if table.get_exact(STREAM_OFFSET).is_some() || core.is_plugins(&target)? {
            return Ok(None);
        }
        core.await_room_for_caught()?;
        headers::QUEUE_ADDED.iter().for_each(|it| table.remove(it));
        // The broker itself ends a cycle that has no front, and a message is caught only once.
        history::keep(table, delivery.exchange);
        let properties = Bytes::from(properties.encode());
        let bytes = body_bytes.saturating_add(properties.len() + MESSAGE_OVERHEAD);
        // The header is the last frame of an empty message, and cannot wait once it is taken.
        if body_bytes == 0 {
            core.await_memory(Purpose::Store, bytes)?;
        }
        Ok(Some(Caught {
            target,
            source,
            tag: delivery.tag,
            is_get: delivery.consumer_tag.is_empty(),
            routing_key: method.share(delivery.routing_key),
            properties,
            schedule,
            body: Body::new(body_bytes, bytes),
        }))
    }

    fn keep(&mut self, frame: &Frame, core: &mut Core) -> Step {
        let push = |it: &mut Caught| it.body.push(frame, Purpose::Store, core);
        let Some((caught, body)) = self.download.collect(push)? else {
            return Ok(());
        };
        if caught.is_get {
            self.consumers.repeat_get(self.number);
        }
        // What can no longer be acked goes back to its queue, and is caught the next time.
        let can_ack = self.life == Life::Open && !self.consumers.is_recovering && !core.is_hung_up;
        if caught.source.no_ack || can_ack {
            (self.consumers.acks_owed).extend((!caught.source.no_ack).then_some(caught.tag));
            caught.store(body, core);
        }
        self.settle_caught(core);
        Ok(())
    }
}

impl Caught {
    fn store(self, body: Bytes, core: &mut Core) {
        let properties = self.properties;
        core.ledger.charge(self.body.message_bytes);
        let mut envelope = Envelope::new(self.routing_key, Content { properties, body });
        envelope.route = Route::Queue {
            name: String::from_utf8_lossy(&self.source.queue).into_owned(),
            attempt: None,
        };
        let commit = &mut core.ledger.open;
        commit.bypassed.push(self.target.clone());
        match self.schedule {
            Ok(schedule) => commit.batch.schedule(self.target, schedule, envelope),
            Err(Invalid(error)) => {
                (commit.batch).dead(self.target, envelope, Reason::Invalid, error)
            }
        }
    }
}

/// The header frame that the client gets, unless it is the broker's.
fn amend_header(frame: &Frame, core: &Core) -> Option<Vec<u8>> {
    let (body_bytes, encoded) = content_header(frame.payload()).ok()?;
    if !core.is_bunny && !history::may_have_copy(encoded) {
        return None;
    }
    let mut properties = Properties::parse(encoded).ok()?;
    let is_restored = history::restore(&mut properties.headers);
    let is_widened = core.is_bunny && bunny::widen_delay(&mut properties.headers).is_some();
    let amended = (is_restored || is_widened).then(|| properties.encode())?;
    header_fits(amended.len(), core.frame_max).then(|| {
        let mut out = Vec::new();
        put_header(&mut out, frame.channel, &amended, body_bytes as usize);
        out
    })
}

/// The method of a catch or a retry that has come back to its queue, with the exchange that the
/// message first came through. Frameworks republish to the exchange that a delivery names.
///
/// The header is believed only on the sidecar's own way back, where release has set it.
fn name_first_exchange(method: &Frame, encoded: &[u8]) -> Option<Vec<u8>> {
    let payload = method.payload();
    let mut fields = Reader(payload);
    if fields.take(4).ok()? == [0, 60, 0, 60] {
        let _consumer_tag = fields.short_string().ok()?;
    }
    let _tag_and_redelivered = fields.take(9).ok()?;
    let ahead = &payload[..payload.len() - fields.0.len()];
    (fields.short_string().ok()?).strip_prefix(names::BACK_PREFIX.as_bytes())?;

    let table = Properties::parse(encoded).ok()?.headers;
    // Without the broker's own word for it, a retry's first exchange may be a publisher's claim.
    if table.get_exact(headers::out::ATTEMPT).is_some() {
        table.get_exact(history::LAST_DEATH_EXCHANGE)?;
    }
    let first = table.get_exact(headers::out::EXCHANGE)?.as_bytes()?;
    let length = u8::try_from(first.len()).ok()?;
    let mut out = Vec::new();
    put_frame(&mut out, FrameKind::Method, method.channel, |out| {
        out.extend([ahead, &[length], first, fields.0].concat());
    });
    Some(out)
}
