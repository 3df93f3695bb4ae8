//! Handles the frames of one channel: methods here, and content in `publish.rs` and `deliver.rs`.

use super::channel::{Channel, ChannelMode, ChannelState, Fence, Transaction};
use super::confirms::Confirms;
use super::connection_state::ConnectionState;
use super::content::ContentState;
use super::control_task::ControlTask;
use super::interrupt::{FrameResult, Interrupt};
use crate::accept::Batch;
use crate::amqp::methods::{self, ExchangeMethod};
use crate::amqp::{Frame, FrameKind, Method};
use crate::gateway::mark_cache::LookupReason;
use crate::gateway::plugin_constants::PLUGIN_TYPE;

impl Channel {
    pub fn on_client(&mut self, frame: &Frame, connection: &mut ConnectionState) -> FrameResult {
        let in_message = !matches!(self.publish, ContentState::Idle);
        match (&self.state, frame.kind) {
            (ChannelState::Refusing(..), _) => Err(Interrupt::Wait),
            (_, FrameKind::Method) if in_message => Err(Interrupt::out_of_order()),
            (ChannelState::Open, FrameKind::Method) => self.on_client_method(frame, connection),
            (_, FrameKind::Method) => self.on_client_while_closing(frame, connection),
            (state, _) if in_message || *state == ChannelState::Open => {
                self.on_client_content(frame, connection)
            }
            _ => Ok(()),
        }
    }

    pub fn on_broker(&mut self, frame: &Frame, connection: &mut ConnectionState) -> FrameResult {
        if self.consumers.reply_address.awaits_return() && self.take_lookup_return(frame)? {
            return Ok(());
        }
        if frame.kind != FrameKind::Method {
            return self.on_broker_content(frame, connection);
        }
        let (id, fields) = methods::read_id(frame)?;
        match (id, &mut self.mode, &mut self.state) {
            (methods::DELIVER | methods::GET_OK | methods::RETURN, ..) => {
                self.delivery = ContentState::AwaitingHeader(frame.clone());
            }
            (methods::ACK | methods::NACK, ChannelMode::Confirm(confirms), _) => {
                let (Method::Ack(settle) | Method::Nack(settle)) = Method::parse(frame.payload())?
                else {
                    return Ok(());
                };
                connection.to_client.send(|out| {
                    confirms.on_broker(settle).for_each(|settle| match id {
                        methods::ACK => settle.put_ack(out, self.number),
                        _ => settle.put_nack(out, self.number),
                    });
                });
            }
            (methods::CHANNEL_FLOW_OK, ..) => {
                if self.on_flow_ok() {
                    connection.to_client.forward(frame);
                }
            }
            (methods::TX_COMMIT_OK, ChannelMode::Transaction(it), _) if it.own_commits > 0 => {
                it.own_commits -= 1;
            }
            (methods::TX_COMMIT_OK, ChannelMode::Transaction(transaction), _) => {
                transaction.is_committing = false;
                connection.to_client.forward(frame);
                self.send_pending_acks(connection);
            }
            // The broker's error is about an earlier frame, so it replaces the gateway's error.
            (methods::CHANNEL_CLOSE, _, ChannelState::Refusing(close, _)) => {
                *close = methods::read_close(fields)?;
                let out = connection.to_broker.tail();
                methods::put_without_fields(out, self.number, methods::CHANNEL_CLOSE_OK);
            }
            (methods::CHANNEL_CLOSE_OK, _, ChannelState::Refusing(close, failed_method)) => {
                connection
                    .to_client
                    .send(|out| methods::put_close(out, self.number, close, *failed_method));
                self.state = ChannelState::Refused;
                self.mode = ChannelMode::Plain;
            }
            (methods::CHANNEL_CLOSE, ..) => {
                self.begin_close(ChannelState::ClosedByBroker, connection);
                self.mode = ChannelMode::Plain;
                connection.to_client.forward(frame);
            }
            (
                methods::CHANNEL_CLOSE_OK,
                _,
                ChannelState::Closing | ChannelState::ClosedByBroker,
            ) => {
                self.state = ChannelState::Closed;
                connection.to_client.forward(frame);
            }
            _ => {
                if self.consumers.on_broker(id, fields)? {
                    connection.to_client.forward(frame);
                }
            }
        }
        Ok(())
    }

    fn on_client_method(&mut self, frame: &Frame, connection: &mut ConnectionState) -> FrameResult {
        let (id, _) = methods::read_id(frame)?;
        let is_acknowledgement = matches!(id, methods::ACK | methods::NACK | methods::REJECT);
        if self.is_transactional() && (id == methods::PUBLISH || is_acknowledgement) {
            // A reply address lookup needs a commit, so it has to precede the client's work.
            self.look_up_reply_address(connection)?;
        }
        let is_answered = !matches!(self.mode, ChannelMode::Plain);
        match (id, &mut self.mode) {
            // The confirm or `tx.commit-ok` might not reach the client, which would then send the
            // message again.
            (methods::PUBLISH | methods::TX_COMMIT, _) if connection.is_stopping && is_answered => {
                connection.discards_input = true;
                return Ok(());
            }
            (methods::PUBLISH, _) => {
                self.publish = ContentState::AwaitingHeader(frame.clone());
                return Ok(());
            }
            (
                methods::EXCHANGE_DECLARE
                | methods::EXCHANGE_DELETE
                | methods::EXCHANGE_BIND
                | methods::EXCHANGE_UNBIND,
                _,
            ) => self.on_exchange_change(frame, connection)?,
            (methods::CONFIRM_SELECT, mode @ ChannelMode::Plain) => {
                *mode = ChannelMode::Confirm(Confirms::default());
                connection.defer_until_durable();
                connection.to_broker.forward(frame);
                return Ok(());
            }
            (methods::TX_SELECT, mode @ ChannelMode::Plain) => {
                *mode = ChannelMode::Transaction(Transaction::default());
            }
            (methods::TX_COMMIT, ChannelMode::Transaction(_)) => {
                return self.commit(frame, connection);
            }
            (methods::TX_ROLLBACK, ChannelMode::Transaction(transaction)) => {
                transaction.held = Batch::default();
                (transaction.needs_free_space, transaction.has_forwarded_work) = (false, false);
                self.consumers
                    .pending_acks
                    .append(&mut transaction.own_acks);
                self.free_buffered_bytes(connection);
                self.forward(frame.wire(), connection);
                self.send_pending_acks(connection);
                return Ok(());
            }
            (_, ChannelMode::Transaction(transaction)) if is_acknowledgement => {
                transaction.has_forwarded_work = true;
            }
            (methods::CHANNEL_FLOW, _) => self.client_flows += 1,
            (methods::CHANNEL_CLOSE, _) => self.begin_close(ChannelState::Closing, connection),
            _ => {
                let frame = self.consumers.on_client(frame)?;
                self.forward(&frame, connection);
                return Ok(());
            }
        }
        self.forward(frame.wire(), connection);
        Ok(())
    }

    fn on_client_while_closing(
        &mut self,
        frame: &Frame,
        connection: &mut ConnectionState,
    ) -> FrameResult {
        match (methods::read_id(frame)?.0, &self.state) {
            (methods::CHANNEL_CLOSE, ChannelState::Refused) => {
                connection
                    .to_client
                    .send_method(self.number, methods::CHANNEL_CLOSE_OK);
            }
            (methods::CHANNEL_CLOSE_OK, ChannelState::Refused) => self.state = ChannelState::Closed,
            (methods::CHANNEL_CLOSE, _) => self.forward(frame.wire(), connection),
            (methods::CHANNEL_CLOSE_OK, ChannelState::ClosedByBroker) => {
                self.forward(frame.wire(), connection);
                self.state = ChannelState::Closed;
            }
            _ => {}
        }
        Ok(())
    }

    /// Starts a control task for a change to a delayed exchange. Returns `Ok` for any other change,
    /// which the caller forwards.
    fn on_exchange_change(
        &mut self,
        frame: &Frame,
        connection: &mut ConnectionState,
    ) -> FrameResult {
        let (change, _) = ExchangeMethod::parse(frame)?;
        let makes_delayed = match &change {
            ExchangeMethod::Declare(declare) if declare.passive => return Ok(()),
            ExchangeMethod::Declare(declare) => declare.kind == PLUGIN_TYPE,
            ExchangeMethod::Bind(it) | ExchangeMethod::Unbind(it)
                if it.source == it.destination =>
            {
                return Ok(());
            }
            _ => false,
        };
        // A declaration does not wait, because consumers must be able to start while the store is
        // unavailable.
        if !matches!(change, ExchangeMethod::Declare(_)) {
            connection.await_current_marks()?;
        }
        let is_binding = matches!(change, ExchangeMethod::Bind(_) | ExchangeMethod::Unbind(_));
        let (marks, exchange) = (&mut connection.marks, change.exchange());
        let target = if makes_delayed {
            marks.target(exchange)
        } else if is_binding {
            // The shim delays what comes by a binding, so its exchanges need no front.
            marks.marked_target(exchange)
        } else {
            marks.delayed_exchange(exchange).map(|it| it.target)
        };
        let Some(target) = target else {
            if is_binding
                && let Some(target) = connection
                    .marks
                    .target_to_look_up(change.exchange(), LookupReason::Bind)
            {
                self.await_fence(connection)?;
                return Err(Interrupt::run_task(ControlTask::LookUpMark(target, None)));
            }
            return Ok(());
        };
        self.await_fence(connection)?;
        // The reply to the change, like any reply, tells the client that its publishes are safe.
        connection.defer_until_durable();
        if matches!(change, ExchangeMethod::Delete(_)) {
            connection.permissions = Default::default();
        }
        let task = ControlTask::ChangeExchange(target, change);
        Err(Interrupt::run_task(task))
    }

    /// Commits to the store and then to the broker, so that a failure between the two causes a
    /// duplicate and not a loss. A transaction of only held publishes is answered without the
    /// broker.
    fn commit(&mut self, frame: &Frame, connection: &mut ConnectionState) -> FrameResult {
        match &self.mode {
            ChannelMode::Transaction(it) if it.commit_batch.is_some() => {
                return Err(Interrupt::Wait);
            }
            ChannelMode::Transaction(it) if !it.held.is_empty() => {
                connection.await_store(it.needs_free_space)?;
                // If the broker has refused a part of the transaction, none of it may be stored.
                self.await_fence(connection)?;
            }
            _ => {}
        }
        let ChannelMode::Transaction(transaction) = &mut self.mode else {
            return Ok(());
        };
        let batch = (!transaction.held.is_empty()).then(|| {
            debug_assert_eq!(
                self.fence,
                Fence::Clear,
                "a commit has overtaken the broker"
            );
            connection.commits.open.batch.append(&mut transaction.held);
            connection.commits.add_bytes(self.buffered_bytes)
        });
        transaction.needs_free_space = false;
        transaction.own_acks.clear();
        if std::mem::take(&mut transaction.has_forwarded_work) || batch.is_none() {
            transaction.is_committing = true;
            self.forward(frame.wire(), connection);
        } else {
            transaction.commit_batch = batch;
            // The broker could refuse a later publish, and close the channel before this reply.
            connection.defer_until_durable();
        }
        self.free_buffered_bytes(connection);
        Ok(())
    }
}
