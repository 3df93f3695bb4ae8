//! The ways that a session ends. In each, what was accepted is stored first.

use super::handshake::Phase;
use super::{Session, queues};
use crate::amqp::{Close, Frame};
use crate::gateway::methods::{self, CONNECTION_CLOSE_OK_FRAME, Code};

#[derive(Debug, Default)]
pub struct Ending {
    /// What the client sends may not even be frames any more.
    pub ignores_client: bool,
    /// The gateway has closed the connection, and the client has not answered.
    awaits_client: bool,
    /// The broker's answer to a close is for the gateway.
    closed_upstream: bool,
    broker_is_done: bool,
    /// The client has sent a close, and got the answer.
    closed_by_client: bool,
    /// Nothing reaches the client any more, though what it sent may still wait for the store.
    client_is_lost: bool,
}

impl Session {
    /// Closes the connection once the client has its confirms.
    pub fn leave(&mut self) {
        self.core.is_leaving = true;
    }

    pub fn on_client_lost(&mut self) {
        self.ending.client_is_lost = true;
    }

    pub(super) fn has_lost_client(&self) -> bool {
        self.ending.client_is_lost || self.from_client.ended
    }

    /// Closes the connection now. What the client has sent, and is not handled yet, is dropped.
    pub fn abort(&mut self, close: Close) {
        self.say_farewell(close);
        self.ending.ignores_client = true;
        self.from_client.head = None;
        (self.errand, self.on_errand) = (None, false);
        self.close_upstream();
    }

    /// Aborts when the store or the broker cannot be relied on. The broker gets nothing that waits
    /// for the store, so it puts back what the client had acked.
    pub fn give_up(&mut self, close: Close) {
        self.abort(close);
        self.core.ledger = queues::Ledger::default();
        self.core.to_broker = queues::ToBroker::default();
        self.from_broker = queues::Inbox::default();
        self.from_broker.ended = true;
    }

    /// Whether it only waits for a peer to finish, which deserves no more than a moment.
    pub fn is_ending(&self) -> bool {
        self.core.to_client.muted || self.from_broker.ended
    }

    /// Whether the client has gone, and all that it sent is in the output or the store.
    pub fn has_no_more_for_broker(&self) -> bool {
        self.from_client.is_spent()
            && self.core.ledger.last_unstored().is_none()
            && self.core.to_broker.len() == 0
    }

    /// Whether nothing is left to do but to write the output.
    pub fn is_over(&self) -> bool {
        (self.ending.broker_is_done || self.from_broker.is_spent())
            && self.core.ledger.last_unstored().is_none()
            && (!self.ending.awaits_client || self.from_client.ended)
    }

    pub fn is_closed_by_client(&self) -> bool {
        self.ending.closed_by_client
    }

    pub(super) fn wind_down(&mut self) {
        if self.ending.ignores_client {
            self.ending.awaits_client &=
                !self.from_client.bytes.ends_with(CONNECTION_CLOSE_OK_FRAME);
            self.from_client.bytes.clear();
        }
        if self.from_client.is_spent() || self.from_broker.is_spent() {
            self.core.is_hung_up = true;
        }
        // A delivery that needs no ack is lost if the client does not get it.
        if (self.core.is_leaving || self.ending.client_is_lost) && !self.core.is_hung_up {
            for channel in self.channels.values_mut() {
                channel.consumers.cancel_all(channel.number);
                channel.settle_caught(&mut self.core);
            }
        }
        // The client's answer comes behind all that it has published without confirms.
        if self.core.is_leaving
            && !self.core.is_hung_up
            && !self.core.to_client.muted
            && self.channels.values().all(|it| it.is_settled())
        {
            self.say_farewell(Self::stopping());
        }
    }

    pub fn stopping() -> Close {
        Code::Forced.because("xdelay is stopping")
    }

    /// `is_request` tells a close from the answer to one.
    pub(super) fn on_client_close(&mut self, frame: &Frame, is_request: bool) {
        if std::mem::take(&mut self.ending.awaits_client) {
            if is_request {
                let out = &mut self.core.to_client.ready;
                methods::put_bare(out, 0, methods::CONNECTION_CLOSE_OK);
                self.ending.closed_by_client = true;
            }
            return self.close_upstream();
        }
        self.core.to_broker.gate(&self.core.ledger);
        self.core.to_broker.pass(frame);
        (self.core.is_hung_up, self.core.is_deaf) = (true, true);
    }

    pub(super) fn on_broker_close(&mut self, frame: &Frame, is_request: bool) {
        self.core.to_client.pass(frame);
        self.ending.closed_by_client |= !is_request && !self.core.to_client.muted;
        self.ending.broker_is_done |= self.ending.closed_upstream || !is_request;
        (self.core.is_hung_up, self.core.is_deaf) = (true, true);
        (self.errand, self.on_errand) = (None, false);
    }

    fn say_farewell(&mut self, close: Close) {
        if !self.core.to_client.muted {
            (self.core.to_client).end(|out| methods::put_close(out, 0, &close, (0, 0)));
            self.ending.awaits_client = true;
            self.core
                .refusals
                .extend((!self.core.is_leaving).then_some(close));
        }
    }

    fn close_upstream(&mut self) {
        let core = &mut self.core;
        if core.phase == Phase::Running && !core.is_hung_up {
            core.to_broker.gate(&core.ledger);
            methods::put_goodbye(core.to_broker.tail(), 0);
            self.ending.closed_upstream = true;
        } else if !self.ending.closed_upstream {
            self.ending.broker_is_done = true;
        }
        (core.is_hung_up, core.is_deaf) = (true, true);
    }
}
