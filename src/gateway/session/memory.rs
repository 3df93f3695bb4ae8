//! What a session tells its driver about memory, and what it gives back.

use std::task::Waker;

use super::channel::{Channel, Fence, Life, Mode};
use super::{BACKLOG_BYTES, BodySpace, Session};
use crate::amqp::HEARTBEAT;
use crate::gateway::room::{Need, Purpose};
use crate::store::Health;

/// What may wait for the client beside deliveries: confirms, and other replies of the gateway's own.
const REPLY_BYTES: usize = 256 << 10;

impl Session {
    /// Until this is called, bodies are collected in memory without a limit. The `waker` asks for
    /// [`Self::advance`] when the temporary file has finished something.
    pub fn collect_bodies_in(&mut self, space: BodySpace, waker: Waker) {
        self.core.bodies = Some((space, waker));
    }

    pub fn need(&self, purpose: Purpose) -> Need {
        Need {
            uncommitted_bytes: match purpose {
                Purpose::Store => 0,
                Purpose::Transaction => self.core.uncommitted_bytes,
            },
            unstored_bytes: self.core.ledger.bytes() + self.core.loading_bytes,
            wanted_bytes: self.core.wanted_bytes[purpose as usize],
        }
    }

    /// How much it may hold for this purpose. Until it is told, that has no limit.
    pub fn on_room(&mut self, purpose: Purpose, bytes: usize) {
        self.core.room_bytes[purpose as usize] = bytes;
    }

    /// Whether the client's input waits until some of its output is taken away, because the
    /// broker's reply is behind deliveries that the client has not read. A client that reads only
    /// between its writes would never get on unless the driver kept that output somewhere.
    pub fn needs_read_ahead(&self) -> bool {
        if self.core.to_client.ready.len() < BACKLOG_BYTES || self.core.blocked_by_store {
            return false;
        }
        let head = self.from_client.head.as_ref();
        let channel = head.and_then(|frame| self.channels.get(&frame.channel));
        let awaits = |it: &Channel| {
            it.fence == Fence::Sent
                || matches!(it.life, Life::Refusing(..))
                || it.consumers.reply_address.is_asked()
        };
        self.on_errand
            || self.core.spare.is_busy()
            || channel.is_some_and(|it| awaits(it))
            || (head.is_some() && !self.has_room_for_replies())
    }

    /// Whether nothing moves in either direction until the client reads.
    pub fn is_stuck(&self) -> bool {
        self.needs_read_ahead() && !self.wants_input().0 && !self.core.blocked_by_broker
    }

    pub(super) fn has_room_for_replies(&self) -> bool {
        self.core.to_client.len() < BACKLOG_BYTES + self.core.frame_max + REPLY_BYTES
    }

    /// How much it keeps for a client that has hung up, if that waits for a store that is full or away.
    pub fn abandoned_bytes(&self) -> Option<usize> {
        let core = &self.core;
        let waits = core.blocked_by_store || self.from_broker.head.is_some();
        let is_abandoned = core.health != Health::Ready && waits && self.has_lost_client();
        is_abandoned.then(|| {
            let unread = self.from_client.bytes.len() + self.from_broker.bytes.len();
            unread + core.uncommitted_bytes + core.to_client.len()
        })
    }

    pub fn free_empty_buffers(&mut self) {
        self.core.to_client.free_if_empty();
        if self.core.to_broker.ready.is_empty() {
            self.core.to_broker.ready = Vec::new();
        }
    }

    /// Whether [`Self::on_tick`] and [`Self::advance`] have something to do even if no input comes.
    pub fn needs_ticks(&self) -> bool {
        let core = &self.core;
        core.awaits_space
            || core.rights.has_answers()
            || self.needs_read_ahead()
            || self.may_miss_hang_up()
    }

    /// `is_quiet` says that neither peer has sent anything since the last tick.
    pub fn on_tick(&mut self, is_quiet: bool) {
        if self.may_miss_hang_up() && self.core.to_client.len() == 0 {
            // The write fails if the client has gone.
            (self.core.to_client).tell(|out| out.extend_from_slice(HEARTBEAT));
        }
        if !is_quiet {
            return;
        }
        self.core.marks.shrink();
        self.core.plugins = Default::default();
        for channel in self.channels.values_mut() {
            channel.consumers.acks_owed.shrink_to_fit();
            match &mut channel.mode {
                Mode::Plain => {}
                Mode::Confirm(confirms) => confirms.shrink(),
                Mode::Transaction(it) if it.held.is_empty() => it.held = Default::default(),
                Mode::Transaction(_) => {}
            }
        }
    }

    /// The end of the client's stream is behind input that has to stay unread for now.
    fn may_miss_hang_up(&self) -> bool {
        self.core.blocked_by_store && !self.wants_input().0 && !self.has_lost_client()
    }
}
