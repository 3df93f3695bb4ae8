//! Decides whether a client's publish is forwarded to the broker or held for the store.

use std::hash::BuildHasher;

use bytes::Bytes;

use super::body::PartialBody;
use super::buffers::MESSAGE_OVERHEAD;
use super::channel::{Channel, ChannelMode, Fence};
use super::connection_state::ConnectionState;
use super::consumers::DIRECT_REPLY_TO;
use super::content::{ContentState, HeldPublish};
use super::control_task::ControlTask;
use super::interrupt::{FrameResult, Interrupt};
use crate::accept::{Ingress, Request};
use crate::amqp::{Frame, FrameKind, Method, Properties, Property, Publish, Value};
use crate::amqp::{header_fits, parse_content_header};
use crate::broker::DryRun;
use crate::gateway::mark_cache::{DelayedExchange, LookupReason, PublishTerms, may_be_delayed};
use crate::gateway::memory_budget::MemoryUse;
use crate::message::{ADDED_HEADERS_MAX, Action, RequestHeaders, apply_default_delay};

/// A header frame's payload starts with the class `basic` and a weight of zero.
const BASIC_HEADER: &[u8] = &[0, 60, 0, 0];
/// A channel remembers at most this many exchanges to which it has forwarded publishes.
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
                self.publish = self.begin_publish(&method.clone(), frame, connection)?;
            }
            (&ContentState::Forwarding(left), FrameKind::Body) => {
                self.publish = ContentState::after(left, frame.payload().len())?;
            }
            (ContentState::Collecting(_), FrameKind::Body) => {}
            _ => return Err(Interrupt::out_of_order()),
        }
        if matches!(self.publish, ContentState::Collecting(_)) {
            return self.collect_publish(frame, connection);
        }
        connection.to_broker.forward(frame);
        self.fence = Fence::Needed;
        self.send_pending_acks(connection);
        Ok(())
    }

    /// Starts to hold or to forward a publish, and returns the state in which its header is taken.
    fn begin_publish(
        &mut self,
        method: &Frame,
        header: &Frame,
        connection: &mut ConnectionState,
    ) -> Result<ContentState<HeldPublish>, Interrupt> {
        let Method::Publish(publish) = Method::parse(method.payload())? else {
            return Err(Interrupt::out_of_order());
        };
        let (body_bytes, encoded) = parse_content_header(header.payload())?;
        let frames = [method, header];
        if let Some(held) = self.decide_publish(frames, publish, encoded, body_bytes, connection)? {
            self.buffered_bytes += held.body.message_bytes;
            connection.buffered_bytes += held.body.message_bytes;
            return Ok(ContentState::Collecting(held));
        }
        match &mut self.mode {
            ChannelMode::Plain => {}
            ChannelMode::Confirm(confirms) => confirms.forward(),
            ChannelMode::Transaction(transaction) => transaction.has_forwarded_work = true,
        }
        if self.forwarded_exchanges.len() < EXCHANGES_MAX {
            let hash = self.forwarded_exchanges.hasher().hash_one(publish.exchange);
            self.has_new_exchange |= self.forwarded_exchanges.insert(hash);
        }
        connection.forwarded_publishes += 1;
        connection.to_broker.forward(method);
        ContentState::after(body_bytes, 0)
    }

    /// Returns the held publish, or `None` if the publish is to be forwarded. After an interrupt it
    /// is called again for the same publish.
    fn decide_publish(
        &mut self,
        [method, header]: [&Frame; 2],
        publish: Publish<'_>,
        encoded: &[u8],
        body_bytes: u64,
        connection: &mut ConnectionState,
    ) -> Result<Option<Box<HeldPublish>>, Interrupt> {
        // The broker refuses `immediate` itself.
        if publish.immediate || !may_be_delayed(publish.exchange) {
            return Ok(None);
        }
        let delayed = connection.marks.delayed_exchange(publish.exchange);
        let mut properties = match Properties::parse(encoded) {
            Err(_) if delayed.is_none() => return Ok(None),
            properties => properties?,
        };
        let terms = delayed.as_ref().map_or(PublishTerms::NONE, |it| it.terms);
        let default_ms = terms
            .default_delay_ms
            .filter(|_| delayed.as_ref().is_some_and(|it| it.is_marked));
        let table = &mut properties.headers;
        let mut is_changed = default_ms
            .is_some_and(|it| apply_default_delay(table, Value::integer(it as i64), false));
        let (headers, arrival_ms) = (RequestHeaders(table), connection.now.arrival_ms);
        let action = headers.action(arrival_ms, terms.delay_limits);
        if matches!(&action, Ok(Action::Schedule(it)) if it.due_ms <= arrival_ms)
            && !headers.has_options()
        {
            return Ok(None);
        }
        let Some(DelayedExchange {
            target, is_marked, ..
        }) = delayed
        else {
            connection.await_current_marks()?;
            let reason = LookupReason::Publish;
            let Some(target) = connection.marks.target_to_look_up(publish.exchange, reason) else {
                return Ok(None);
            };
            // The lookup waits until the broker has processed the channel's earlier frames, because
            // the client may have declared the exchange without waiting for the reply.
            self.await_fence(connection)?;
            let dry_run = DryRun::new(publish.exchange, publish.routing_key, &properties);
            let task = ControlTask::LookUpMark(target, Some(dry_run));
            return Err(Interrupt::run_task(task));
        };
        let action = action.map_err(Interrupt::precondition_failed)?;
        // An earlier request for the same id may wait in the shim's queue. Only that queue keeps
        // the two in order, so the gateway holds none. Only the shim knows its default delay.
        if !is_marked && (action.id().is_some() || headers.names_no_time(false)) {
            return Ok(None);
        }
        // The broker drops what follows a publish that it refuses, so this one must not be stored
        // either. A fence for every forwarded publish would cost a round trip each, so only the
        // first to an exchange gets one. A transaction waits for all of them at its commit.
        if (self.has_new_exchange || self.fence == Fence::Sent) && !self.is_transactional() {
            self.await_fence(connection)?;
        }
        if properties.get(Property::ReplyTo) == Some(DIRECT_REPLY_TO) {
            let address = self.await_reply_address(connection)?;
            properties.set(Property::ReplyTo, address.to_vec());
            is_changed = true;
        }
        let encoded = match is_changed {
            true => Bytes::from(properties.encode()),
            false => header.share(encoded),
        };
        let header_bytes = encoded.len();
        let routing_key = method.share(publish.routing_key);
        let mut request = Request::new(Ingress::Gateway, target, routing_key, encoded);
        request.envelope.is_from_shim = !is_marked;
        let entry = request
            .check(action, &properties)
            .map_err(Interrupt::precondition_failed)?;
        let bytes = self.check_size(header_bytes, body_bytes, connection)?;
        let body = PartialBody::new(body_bytes as usize, bytes);
        let held = Box::new(HeldPublish { entry, body });
        self.authorize(&held, publish, &properties, body_bytes as usize, connection)?;
        if !self.is_transactional() {
            connection.await_store(!held.entry.is_cancel())?;
        }
        // The header is the last frame of an empty message, and cannot wait once it is taken.
        if body_bytes == 0 {
            connection.await_memory(self.memory_use(), bytes)?;
        }
        if !held.entry.is_cancel() {
            let (target, stored_bytes) = (
                &held.entry.request().target,
                header_bytes as u64 + body_bytes,
            );
            let admitted = connection.marks.admit(target, terms, stored_bytes);
            admitted.map_err(Interrupt::precondition_failed)?;
        }
        Ok(Some(held))
    }

    fn memory_use(&self) -> MemoryUse {
        match self.mode {
            ChannelMode::Transaction(_) => MemoryUse::Transaction,
            _ => MemoryUse::Store,
        }
    }

    /// Refuses a message whose body or properties are too large, or that would take the connection's
    /// buffered bytes over their limit. Otherwise returns the message's size in a batch.
    fn check_size(
        &self,
        header_bytes: usize,
        body_bytes: u64,
        connection: &ConnectionState,
    ) -> Result<usize, Interrupt> {
        let message_max = connection.limits.max_message_bytes;
        let buffered_max = connection.limits.max_transaction_bytes;
        if body_bytes > message_max as u64 {
            return Err(Interrupt::precondition_failed(format_args!(
                "message size {body_bytes} is larger than the {message_max} bytes of --gateway-max-message-bytes"
            )));
        }
        if !header_fits(header_bytes + ADDED_HEADERS_MAX, connection.frame_max) {
            return Err(Interrupt::precondition_failed(format_args!(
                "properties of {header_bytes} bytes leave no room in a frame of {} for the {ADDED_HEADERS_MAX} that release may add: send fewer headers, or raise frame_max",
                connection.frame_max
            )));
        }
        let bytes = header_bytes + body_bytes as usize + MESSAGE_OVERHEAD;
        let is_alone = connection.buffered_bytes == 0 && !self.is_transactional();
        if !is_alone && connection.buffered_bytes + bytes > buffered_max {
            return Err(Interrupt::precondition_failed(format_args!(
                "this connection's uncommitted delayed messages pass the {buffered_max} bytes of --gateway-max-transaction-bytes: commit sooner"
            )));
        }
        Ok(bytes)
    }

    fn collect_publish(&mut self, frame: &Frame, connection: &mut ConnectionState) -> FrameResult {
        let memory_use = self.memory_use();
        let push = |it: &mut HeldPublish| it.body.push(frame, memory_use, connection);
        let Some((held, body)) = self.publish.collect(push)? else {
            return Ok(());
        };
        let bytes = held.body.message_bytes;
        if let ChannelMode::Transaction(transaction) = &mut self.mode {
            transaction.needs_free_space |= !held.entry.is_cancel();
            self.uncommitted_bytes += bytes;
            connection.uncommitted_bytes += bytes;
            transaction.held.push(held.entry, body);
            return Ok(());
        }
        connection.commits.open.batch.push(held.entry, body);
        let batch = connection.commits.add_bytes(bytes);
        if let ChannelMode::Confirm(confirms) = &mut self.mode {
            confirms.hold(batch);
        }
        self.free_buffered_bytes(connection);
        Ok(())
    }
}
