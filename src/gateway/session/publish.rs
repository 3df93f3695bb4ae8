//! A client's publish: passed on to the broker, or held for the store.

use std::hash::BuildHasher;

use bytes::Bytes;

use super::body::Body;
use super::channel::{Channel, Fence, Mode, OUT_OF_TURN, Transit};
use super::reply_to::DIRECT_REPLY_TO;
use super::rights::Vetting;
use super::{Core, Errand, Halt, Step};
use crate::accept::ReplyTo;
use crate::amqp::{Content, Frame, FrameKind, Method, Properties, Property, Publish};
use crate::amqp::{content_header, header_fits};
use crate::broker::Probe;
use crate::gateway::marks::{Purpose, may_be_delayed};
use crate::gateway::methods::Code;
use crate::gateway::room;
use crate::message::{
    ADDED_HEADERS_MAX, Action, Envelope, Request, Target, check_readable, headers,
};
use crate::names;

/// How a header frame starts: with the class `basic`, and a weight of zero.
const BASIC_HEADER: &[u8] = &[0, 60, 0, 0];
/// How many exchanges a channel remembers having passed publishes on to.
const EXCHANGES_MAX: usize = 128;

/// A publish that will be stored, once its body is whole.
#[derive(Debug)]
pub struct Held {
    target: Target,
    routing_key: Bytes,
    action: Action,
    reply_to: Option<ReplyTo>,
    properties: Bytes,
    body: Body,
}

impl Channel {
    pub fn on_client_content(&mut self, frame: &Frame, core: &mut Core) -> Step {
        match (&self.upload, frame.kind) {
            (Transit::Announced(method), FrameKind::Header)
                if frame.payload().starts_with(BASIC_HEADER) =>
            {
                let method = method.clone();
                let Method::Publish(publish) = Method::parse(method.payload())? else {
                    return Err(OUT_OF_TURN.into());
                };
                let (body_bytes, properties) = content_header(frame.payload())?;
                match self.choose([&method, frame], publish, properties, body_bytes, core)? {
                    Some(held) => {
                        self.buffered_bytes += held.body.message_bytes;
                        core.buffered_bytes += held.body.message_bytes;
                        self.upload = Transit::Taking(held);
                        self.take(frame, core)
                    }
                    None => {
                        match &mut self.mode {
                            Mode::Plain => {}
                            Mode::Confirm(confirms) => confirms.pass(),
                            Mode::Transaction(transaction) => transaction.has_clients_work = true,
                        }
                        self.note_exchange(publish.exchange);
                        core.passed_publishes += 1;
                        core.to_broker.pass(&method);
                        self.pass_content(frame, Transit::after(body_bytes, 0)?, core)
                    }
                }
            }
            (&Transit::Passing(left), FrameKind::Body) => {
                self.pass_content(frame, Transit::after(left, frame.payload().len())?, core)
            }
            (Transit::Taking(_), FrameKind::Body) => self.take(frame, core),
            _ => Err(OUT_OF_TURN.into()),
        }
    }

    fn note_exchange(&mut self, exchange: &[u8]) {
        if self.passed_to.len() < EXCHANGES_MAX {
            let hash = self.passed_to.hasher().hash_one(exchange);
            self.has_new_exchange |= self.passed_to.insert(hash);
        }
    }

    /// The broker drops what follows a publish that it refuses. Waiting for its verdict on each one
    /// would cost a round trip a message, so a held publish waits only behind the likeliest to be
    /// refused: the first to an exchange. A transaction waits for all of them at its commit.
    fn await_first_publishes(&mut self, core: &mut Core) -> Step {
        let must_wait = self.has_new_exchange || self.fence == Fence::Sent;
        if must_wait && !matches!(self.mode, Mode::Transaction(_)) {
            self.await_fence(core)?;
        }
        Ok(())
    }

    fn pass_content(&mut self, frame: &Frame, next: Transit<Held>, core: &mut Core) -> Step {
        core.to_broker.pass(frame);
        self.fence = Fence::Needed;
        self.upload = next;
        self.settle_caught(core);
        Ok(())
    }

    /// Whether to hold a publish. It may be asked again for the same one, after a wait.
    fn choose(
        &mut self,
        [method, header]: [&Frame; 2],
        publish: Publish<'_>,
        encoded: &[u8],
        body_bytes: u64,
        core: &mut Core,
    ) -> Result<Option<Held>, Halt> {
        // The broker refuses `immediate` itself.
        if publish.immediate || !may_be_delayed(publish.exchange) {
            return Ok(None);
        }
        let target = core.marks.delayed(publish.exchange);
        let mut properties = match Properties::parse(encoded) {
            Err(_) if target.is_none() => return Ok(None),
            properties => properties?,
        };
        let action =
            Request(&properties.headers).action(core.now.arrival_ms, core.rules.max_delay_ms);
        if matches!(&action, Ok(Action::Schedule(it)) if it.due_ms <= core.now.arrival_ms)
            && (headers::CONSUMED.iter()).all(|name| properties.headers.get(name).is_none())
        {
            return Ok(None);
        }
        let Some(target) = target else {
            core.await_current_marks()?;
            let Some(target) = core.marks.to_look_up(publish.exchange, Purpose::Publish) else {
                return Ok(None);
            };
            // The client may have declared the exchange just before, without waiting for the reply.
            self.await_fence(core)?;
            let probe = Probe::new(publish.exchange, publish.routing_key, &properties);
            return Err(Halt::Errand(Box::new(Errand::LookUp(target, Some(probe)))));
        };
        let action = action.map_err(refusal)?;
        self.await_first_publishes(core)?;
        let mut changed = None;
        if properties.get(Property::ReplyTo) == Some(DIRECT_REPLY_TO) {
            properties.set(Property::ReplyTo, self.await_reply_address(core)?.to_vec());
            changed = Some(Bytes::from(properties.encode()));
        }
        check_readable(&properties).map_err(refusal)?;
        let header_bytes = changed.as_deref().unwrap_or(encoded).len();
        let bytes = self.check_size(header_bytes, body_bytes, core)?;
        let is_cancel = matches!(action, Action::Cancel(_));
        let reply_to = is_cancel.then(|| ReplyTo::of(&properties)).flatten();
        let held = Held {
            target,
            routing_key: method.share(publish.routing_key),
            action,
            reply_to: reply_to.filter(|to| !names::is_own(&to.queue)),
            properties: changed.unwrap_or_else(|| header.share(encoded)),
            body: Body::new(body_bytes as usize, bytes),
        };
        self.await_rights(&held, publish, &properties, body_bytes as usize, core)?;
        if !matches!(self.mode, Mode::Transaction(_)) {
            core.await_store(!is_cancel)?;
        }
        // The header is the last frame of an empty message, and cannot wait once it is taken.
        if body_bytes == 0 {
            core.await_memory(self.memory_purpose(), bytes)?;
        }
        Ok(Some(held))
    }

    fn memory_purpose(&self) -> room::Purpose {
        match self.mode {
            Mode::Transaction(_) => room::Purpose::Transaction,
            _ => room::Purpose::Store,
        }
    }

    /// Gives the memory that the message takes.
    fn check_size(&self, header_bytes: usize, body_bytes: u64, core: &Core) -> Result<usize, Halt> {
        let (message_max, buffered_max) = (core.rules.message_max, core.rules.transaction_max);
        if body_bytes > message_max as u64 {
            return Err(refusal(format_args!(
                "message size {body_bytes} is larger than the {message_max} bytes of --gateway-max-message-bytes"
            )));
        }
        if !header_fits(header_bytes + ADDED_HEADERS_MAX, core.frame_max) {
            return Err(refusal(format_args!(
                "properties of {header_bytes} bytes leave no room in a frame of {} for the {ADDED_HEADERS_MAX} that release may add: send fewer headers, or raise frame_max",
                core.frame_max
            )));
        }
        let bytes = header_bytes + body_bytes as usize + super::queues::MESSAGE_OVERHEAD;
        let is_alone = core.buffered_bytes == 0 && !matches!(self.mode, Mode::Transaction(_));
        if !is_alone && core.buffered_bytes + bytes > buffered_max {
            return Err(refusal(format_args!(
                "this connection's uncommitted delayed messages pass the {buffered_max} bytes of --gateway-max-transaction-bytes: commit sooner"
            )));
        }
        Ok(bytes)
    }

    fn await_rights(
        &mut self,
        held: &Held,
        publish: Publish<'_>,
        properties: &Properties<'_>,
        body_bytes: usize,
        core: &mut Core,
    ) -> Step {
        let own = Probe::new(publish.exchange, publish.routing_key, properties);
        // The answer to a cancel is published for the client, which needs the right to do that.
        let reply = |to: &ReplyTo| Probe::new(b"", &to.queue, &Properties::default());
        let probes: &[Probe] = match &held.reply_to {
            Some(to) => &[own, reply(to)],
            None => &[own],
        };
        if core.rights.cover(probes, body_bytes) {
            return Ok(());
        }
        // A fence's reply waits behind the channel's deliveries, so it is not sent without need.
        if self.has_passed_change || self.fence == Fence::Sent {
            self.await_fence(core)?;
        }
        Err(Halt::Errand(Box::new(Errand::Vet(Vetting {
            target: held.target.clone(),
            body_bytes,
            needed: probes.to_vec(),
            ahead: Vec::new(),
        }))))
    }

    fn take(&mut self, frame: &Frame, core: &mut Core) -> Step {
        let purpose = self.memory_purpose();
        let push = |it: &mut Held| it.body.push(frame, purpose, core);
        let Some((held, body)) = self.upload.collect(push)? else {
            return Ok(());
        };
        let (properties, bytes) = (held.properties, held.body.message_bytes);
        let content = Content { properties, body };
        let batch = match &mut self.mode {
            Mode::Transaction(transaction) => {
                transaction.needs_room |= matches!(held.action, Action::Schedule(_));
                self.uncommitted_bytes += bytes;
                core.uncommitted_bytes += bytes;
                &mut transaction.held
            }
            _ => &mut core.ledger.open.batch,
        };
        match held.action {
            Action::Schedule(schedule) => {
                batch.schedule(
                    held.target,
                    schedule,
                    Envelope::new(held.routing_key, content),
                );
            }
            Action::Cancel(id) => batch.cancel(held.target, held.routing_key, id, held.reply_to),
        }
        match &mut self.mode {
            Mode::Transaction(_) => return Ok(()),
            Mode::Confirm(confirms) => confirms.hold(core.ledger.charge(bytes)),
            Mode::Plain => _ = core.ledger.charge(bytes),
        }
        self.release_buffer(core);
        Ok(())
    }
}

fn refusal(cause: impl std::fmt::Display) -> Halt {
    Halt::Refuse(Code::Precondition.because(cause))
}
