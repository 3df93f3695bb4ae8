//! A client's publish: passed on to the broker, or held for the store.

use std::hash::BuildHasher;

use bytes::Bytes;

use super::body::PartialBody;
use super::channel::{Channel, ChannelMode, Fence};
use super::connection::ConnectionState;
use super::consumers::DIRECT_REPLY_TO;
use super::content::{ContentState, HeldPublish};
use super::control_task::ControlTask;
use super::interrupt::{FrameResult, Interrupt, OUT_OF_ORDER};
use super::permissions::PermissionCheck;
use crate::accept::{Ingress, Request};
use crate::amqp::methods::ReplyCode;
use crate::amqp::{Frame, FrameKind, Method, Properties, Property, Publish};
use crate::amqp::{header_fits, parse_content_header};
use crate::broker::DryRun;
use crate::gateway::mark_cache::{LookupReason, may_be_delayed};
use crate::gateway::memory_budget;
use crate::message::{ADDED_HEADERS_MAX, Action, RequestHeaders, headers};

/// How a header frame starts: with the class `basic`, and a weight of zero.
const BASIC_HEADER: &[u8] = &[0, 60, 0, 0];
/// How many exchanges a channel remembers having passed publishes on to.
const EXCHANGES_MAX: usize = 128;

impl Channel {
    pub fn on_client_content(
        &mut self,
        frame: &Frame,
        connection: &mut ConnectionState,
    ) -> FrameResult {
        match (&self.publish, frame.kind) {
            (ContentState::AwaitingHeader(method), FrameKind::Header)
                if frame.payload().starts_with(BASIC_HEADER) =>
            {
                let method = method.clone();
                let Method::Publish(publish) = Method::parse(method.payload())? else {
                    return Err(OUT_OF_ORDER.into());
                };
                let (body_bytes, properties) = parse_content_header(frame.payload())?;
                match self.decide_publish(
                    [&method, frame],
                    publish,
                    properties,
                    body_bytes,
                    connection,
                )? {
                    Some(held) => {
                        self.buffered_bytes += held.body.message_bytes;
                        connection.buffered_bytes += held.body.message_bytes;
                        self.publish = ContentState::Collecting(held);
                        self.collect_publish(frame, connection)
                    }
                    None => {
                        match &mut self.mode {
                            ChannelMode::Plain => {}
                            ChannelMode::Confirm(confirms) => confirms.forward(),
                            ChannelMode::Transaction(transaction) => {
                                transaction.has_forwarded_work = true
                            }
                        }
                        self.record_forwarded_exchange(publish.exchange);
                        connection.forwarded_publishes += 1;
                        connection.to_broker.forward(&method);
                        self.forward_content(frame, ContentState::after(body_bytes, 0)?, connection)
                    }
                }
            }
            (&ContentState::Forwarding(left), FrameKind::Body) => self.forward_content(
                frame,
                ContentState::after(left, frame.payload().len())?,
                connection,
            ),
            (ContentState::Collecting(_), FrameKind::Body) => {
                self.collect_publish(frame, connection)
            }
            _ => Err(OUT_OF_ORDER.into()),
        }
    }

    fn record_forwarded_exchange(&mut self, exchange: &[u8]) {
        if self.forwarded_exchanges.len() < EXCHANGES_MAX {
            let hash = self.forwarded_exchanges.hasher().hash_one(exchange);
            self.has_new_exchange |= self.forwarded_exchanges.insert(hash);
        }
    }

    /// The broker drops what follows a publish that it refuses. Waiting for its verdict on each one
    /// would cost a round trip a message, so a held publish waits only behind the likeliest to be
    /// refused: the first to an exchange. A transaction waits for all of them at its commit.
    fn await_first_publishes(&mut self, connection: &mut ConnectionState) -> FrameResult {
        let must_wait = self.has_new_exchange || self.fence == Fence::Sent;
        if must_wait && !matches!(self.mode, ChannelMode::Transaction(_)) {
            self.await_fence(connection)?;
        }
        Ok(())
    }

    fn forward_content(
        &mut self,
        frame: &Frame,
        next: ContentState<HeldPublish>,
        connection: &mut ConnectionState,
    ) -> FrameResult {
        connection.to_broker.forward(frame);
        self.fence = Fence::Needed;
        self.publish = next;
        self.send_pending_acks(connection);
        Ok(())
    }

    /// Whether to hold a publish. It may be asked again for the same one, after a wait.
    fn decide_publish(
        &mut self,
        [method, header]: [&Frame; 2],
        publish: Publish<'_>,
        encoded: &[u8],
        body_bytes: u64,
        connection: &mut ConnectionState,
    ) -> Result<Option<HeldPublish>, Interrupt> {
        // The broker refuses `immediate` itself.
        if publish.immediate || !may_be_delayed(publish.exchange) {
            return Ok(None);
        }
        let target = connection.marks.delayed_target(publish.exchange);
        let mut properties = match Properties::parse(encoded) {
            Err(_) if target.is_none() => return Ok(None),
            properties => properties?,
        };
        let action = RequestHeaders(&properties.headers)
            .action(connection.now.arrival_ms, connection.limits.max_delay_ms);
        if matches!(&action, Ok(Action::Schedule(it)) if it.due_ms <= connection.now.arrival_ms)
            && headers::CONSUMED
                .iter()
                .all(|name| properties.headers.get(name).is_none())
        {
            return Ok(None);
        }
        let Some(target) = target else {
            connection.await_current_marks()?;
            let Some(target) = connection
                .marks
                .target_to_look_up(publish.exchange, LookupReason::Publish)
            else {
                return Ok(None);
            };
            // The client may have declared the exchange just before, without waiting for the reply.
            self.await_fence(connection)?;
            let dry_run = DryRun::new(publish.exchange, publish.routing_key, &properties);
            return Err(Interrupt::RunTask(Box::new(ControlTask::LookUpMark(
                target,
                Some(dry_run),
            ))));
        };
        let action = action.map_err(refusal)?;
        self.await_first_publishes(connection)?;
        let mut changed = None;
        if properties.get(Property::ReplyTo) == Some(DIRECT_REPLY_TO) {
            properties.set(
                Property::ReplyTo,
                self.await_reply_address(connection)?.to_vec(),
            );
            changed = Some(Bytes::from(properties.encode()));
        }
        let encoded = changed.unwrap_or_else(|| header.share(encoded));
        let header_bytes = encoded.len();
        let request = Request::new(
            Ingress::Gateway,
            target,
            method.share(publish.routing_key),
            encoded,
        );
        let entry = request.check(action, &properties).map_err(refusal)?;
        let bytes = self.check_size(header_bytes, body_bytes, connection)?;
        let held = HeldPublish {
            entry,
            body: PartialBody::new(body_bytes as usize, bytes),
        };
        self.authorize(&held, publish, &properties, body_bytes as usize, connection)?;
        if !matches!(self.mode, ChannelMode::Transaction(_)) {
            connection.await_store(!held.entry.is_cancel())?;
        }
        // The header is the last frame of an empty message, and cannot wait once it is taken.
        if body_bytes == 0 {
            connection.await_memory(self.memory_use(), bytes)?;
        }
        Ok(Some(held))
    }

    fn memory_use(&self) -> memory_budget::MemoryUse {
        match self.mode {
            ChannelMode::Transaction(_) => memory_budget::MemoryUse::Transaction,
            _ => memory_budget::MemoryUse::Store,
        }
    }

    /// Gives the memory that the message takes.
    fn check_size(
        &self,
        header_bytes: usize,
        body_bytes: u64,
        connection: &ConnectionState,
    ) -> Result<usize, Interrupt> {
        let (message_max, buffered_max) = (
            connection.limits.max_message_bytes,
            connection.limits.max_transaction_bytes,
        );
        if body_bytes > message_max as u64 {
            return Err(refusal(format_args!(
                "message size {body_bytes} is larger than the {message_max} bytes of --gateway-max-message-bytes"
            )));
        }
        if !header_fits(header_bytes + ADDED_HEADERS_MAX, connection.frame_max) {
            return Err(refusal(format_args!(
                "properties of {header_bytes} bytes leave no room in a frame of {} for the {ADDED_HEADERS_MAX} that release may add: send fewer headers, or raise frame_max",
                connection.frame_max
            )));
        }
        let bytes = header_bytes + body_bytes as usize + super::buffers::MESSAGE_OVERHEAD;
        let is_alone =
            connection.buffered_bytes == 0 && !matches!(self.mode, ChannelMode::Transaction(_));
        if !is_alone && connection.buffered_bytes + bytes > buffered_max {
            return Err(refusal(format_args!(
                "this connection's uncommitted delayed messages pass the {buffered_max} bytes of --gateway-max-transaction-bytes: commit sooner"
            )));
        }
        Ok(bytes)
    }

    fn authorize(
        &mut self,
        held: &HeldPublish,
        publish: Publish<'_>,
        properties: &Properties<'_>,
        body_bytes: usize,
        connection: &mut ConnectionState,
    ) -> FrameResult {
        let own = DryRun::new(publish.exchange, publish.routing_key, properties);
        // The answer to a cancel is published for the client, which needs the right to do that.
        let reply = |queue| DryRun::new(b"", queue, &Properties::default());
        let dry_runs: &[DryRun] = match held.entry.reply_queue() {
            Some(queue) => &[own, reply(queue)],
            None => &[own],
        };
        if connection.permissions.allow(dry_runs, body_bytes) {
            return Ok(());
        }
        // A fence's reply waits behind the channel's deliveries, so it is not sent without need.
        if self.has_forwarded_change || self.fence == Fence::Sent {
            self.await_fence(connection)?;
        }
        Err(Interrupt::Authorize(Box::new(PermissionCheck {
            body_bytes,
            needed: dry_runs.to_vec(),
            ahead: Vec::new(),
        })))
    }

    fn collect_publish(&mut self, frame: &Frame, connection: &mut ConnectionState) -> FrameResult {
        let memory_use = self.memory_use();
        let push = |it: &mut HeldPublish| it.body.push(frame, memory_use, connection);
        let Some((held, body)) = self.publish.collect(push)? else {
            return Ok(());
        };
        let bytes = held.body.message_bytes;
        let batch = match &mut self.mode {
            ChannelMode::Transaction(transaction) => {
                transaction.needs_free_space |= !held.entry.is_cancel();
                self.uncommitted_bytes += bytes;
                connection.uncommitted_bytes += bytes;
                &mut transaction.held
            }
            _ => &mut connection.commits.open.batch,
        };
        batch.push(held.entry, body);
        match &mut self.mode {
            ChannelMode::Transaction(_) => return Ok(()),
            ChannelMode::Confirm(confirms) => confirms.hold(connection.commits.add_bytes(bytes)),
            ChannelMode::Plain => _ = connection.commits.add_bytes(bytes),
        }
        self.free_buffered_bytes(connection);
        Ok(())
    }
}

fn refusal(cause: impl std::fmt::Display) -> Interrupt {
    Interrupt::Refuse(ReplyCode::PreconditionFailed.because(cause))
}
