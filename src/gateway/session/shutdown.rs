//! Ends a session. The messages that it has accepted are stored first, unless the store or the
//! broker has failed.

use super::buffers;
use super::connection_state::HandshakePhase;
use super::state::Session;
use crate::amqp::methods::{self, CONNECTION_CLOSE_OK_FRAME, ReplyCode};
use crate::amqp::{Close, Frame};

impl Session {
    /// Closes the connection once the client has its confirms.
    pub fn stop(&mut self) {
        self.connection.is_stopping = true;
    }

    pub fn on_client_lost(&mut self) {
        self.shutdown.client_is_lost = true;
    }

    pub(super) fn has_lost_client(&self) -> bool {
        self.shutdown.client_is_lost || self.from_client.ended
    }

    /// Closes the connection now, and drops the client's frames that have not been handled.
    pub fn abort(&mut self, close: Close) {
        self.send_close(close);
        self.shutdown.ignores_client = true;
        self.from_client.waiting_frame = None;
        self.drop_task_and_check();
        self.close_broker_connection();
    }

    /// Aborts when the store or the broker has failed. The frames that wait for the store are
    /// dropped, so the broker requeues the deliveries that they would have acked.
    pub fn fail(&mut self, close: Close) {
        self.abort(close);
        self.connection.commits = buffers::PendingCommits::default();
        self.connection.to_broker = buffers::BrokerOutput::default();
        self.from_broker = buffers::InputBuffer::default();
        self.from_broker.ended = true;
    }

    /// Returns true if the session only waits for a peer to finish, which gets a short timeout.
    pub fn is_closing(&self) -> bool {
        self.connection.to_client.is_closed || self.from_broker.ended
    }

    /// Returns true if the client's stream has ended, and all that it sent is written or durable.
    pub fn has_no_more_for_broker(&self) -> bool {
        self.from_client.is_drained()
            && self.connection.commits.last_unstored().is_none()
            && self.connection.to_broker.len() == 0
    }

    /// Returns true if nothing is left to do but to write the output.
    pub fn is_finished(&self) -> bool {
        (self.shutdown.broker_is_done || self.from_broker.is_drained())
            && self.connection.commits.last_unstored().is_none()
            && (!self.shutdown.awaits_client || self.from_client.ended)
    }

    pub fn is_closed_by_client(&self) -> bool {
        self.shutdown.closed_by_client
    }

    pub(super) fn advance_shutdown(&mut self) {
        if self.shutdown.ignores_client {
            self.shutdown.awaits_client &=
                !self.from_client.bytes.ends_with(CONNECTION_CLOSE_OK_FRAME);
            self.from_client.bytes.clear();
        }
        if self.from_client.is_drained() || self.from_broker.is_drained() {
            self.connection.is_broker_closing = true;
        }
        if self.connection.is_broker_closing {
            return;
        }
        // Consumers are cancelled, because a no-ack delivery is lost if it never reaches the client.
        if self.connection.is_stopping || self.shutdown.client_is_lost {
            for channel in self.channels.values_mut() {
                channel.consumers.cancel_all(channel.number);
                channel.send_pending_acks(&mut self.connection);
            }
        }
        // The client's `close-ok` arrives after all its publishes, even those without confirms.
        if self.connection.is_stopping && self.channels.values().all(|it| it.is_settled()) {
            self.send_close(Self::stopping_error());
        }
    }

    pub fn stopping_error() -> Close {
        ReplyCode::ConnectionForced.because("xdelay is stopping")
    }

    /// Handles the client's `connection.close` if `is_request`, and otherwise its `close-ok`.
    pub(super) fn on_client_close(&mut self, frame: &Frame, is_request: bool) {
        if std::mem::take(&mut self.shutdown.awaits_client) {
            if is_request {
                let out = &mut self.connection.to_client.ready;
                methods::put_without_fields(out, 0, methods::CONNECTION_CLOSE_OK);
                self.shutdown.closed_by_client = true;
            }
            return self.close_broker_connection();
        }
        self.connection.defer_until_durable();
        self.connection.to_broker.forward(frame);
        self.connection.begin_close();
    }

    pub(super) fn on_broker_close(&mut self, frame: &Frame, is_request: bool) {
        self.connection.to_client.forward(frame);
        self.shutdown.closed_by_client |= !is_request && !self.connection.to_client.is_closed;
        self.shutdown.broker_is_done |= self.shutdown.sent_close_to_broker || !is_request;
        self.connection.begin_close();
        self.drop_task_and_check();
    }

    fn send_close(&mut self, close: Close) {
        let to_client = &mut self.connection.to_client;
        if !std::mem::replace(&mut to_client.is_closed, true) {
            // The close is written even between the frames of a message.
            methods::put_close(&mut to_client.ready, 0, &close, (0, 0));
            self.shutdown.awaits_client = true;
            if !self.connection.is_stopping {
                self.connection.refusals.push(close);
            }
        }
    }

    fn close_broker_connection(&mut self) {
        let connection = &mut self.connection;
        if connection.phase == HandshakePhase::Running && !connection.is_broker_closing {
            connection.defer_until_durable();
            methods::put_normal_close(connection.to_broker.tail(), 0);
            self.shutdown.sent_close_to_broker = true;
        } else if !self.shutdown.sent_close_to_broker {
            self.shutdown.broker_is_done = true;
        }
        connection.begin_close();
    }
}
