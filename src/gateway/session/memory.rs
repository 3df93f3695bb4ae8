//! What a session tells its driver about memory, and what it gives back.

use std::task::Waker;

use super::buffers::{BUFFER_BYTES_MAX, BodyBuffers};
use super::channel::{Channel, ChannelMode, ChannelState, Fence};
use super::state::Session;

use crate::gateway::memory_budget::{MemoryNeed, MemoryUse};
use crate::store::Health;

/// What may wait for the client beside deliveries: confirms, and other replies of the gateway's own.
const REPLY_BYTES: usize = 256 << 10;

impl Session {
    /// Until this is called, bodies are collected in memory without a limit. The `waker` asks for
    /// [`Self::advance`] when the temporary file has finished something.
    pub fn collect_bodies_in(&mut self, buffers: BodyBuffers, waker: Waker) {
        self.connection.body_buffers = Some((buffers, waker));
    }

    pub fn memory_demand(&self, memory_use: MemoryUse) -> MemoryNeed {
        MemoryNeed {
            uncommitted_bytes: match memory_use {
                MemoryUse::Store => 0,
                MemoryUse::Transaction => self.connection.uncommitted_bytes,
            },
            unstored_bytes: self.connection.commits.bytes() + self.connection.loading_bytes,
            wanted_bytes: self.connection.wanted_bytes[memory_use as usize],
        }
    }

    /// How much it may hold for this purpose. Until it is told, that has no limit.
    pub fn on_memory_budget(&mut self, memory_use: MemoryUse, bytes: usize) {
        self.connection.budget_bytes[memory_use as usize] = bytes;
    }

    /// Whether to read from the client, and from the broker.
    pub fn wants_input(&self) -> (bool, bool) {
        // Reading ahead of a frame that waits shows a hang-up, lets a client that reads between its
        // writes get on, and lets one check of rights serve many publishes. Hundreds of connections
        // may be waiting for memory or for their first check, and those read nothing.
        let connection = &self.connection;
        let reads_ahead = connection.blocked_by_store
            || connection.to_client.ready.len() >= BUFFER_BYTES_MAX
            || (connection.permissions.has_answers() && !connection.awaits_memory());
        let limit = if reads_ahead { BUFFER_BYTES_MAX } else { 0 };
        let from_client = self.from_client.wants_input(limit);
        (from_client, self.from_broker.wants_input(0))
    }

    /// Whether the client's input waits until some of its output is taken away, because the
    /// broker's reply is behind deliveries that the client has not read. A client that reads only
    /// between its writes would never get on unless the driver kept that output somewhere.
    pub fn needs_read_ahead(&self) -> bool {
        if self.connection.to_client.ready.len() < BUFFER_BYTES_MAX
            || self.connection.blocked_by_store
        {
            return false;
        }
        let waiting = self.from_client.waiting_frame.as_ref();
        let channel = waiting.and_then(|frame| self.channels.get(&frame.channel));
        let awaits = |it: &Channel| {
            it.fence == Fence::Sent
                || matches!(it.state, ChannelState::Refusing(..))
                || it.consumers.reply_address.awaits_return()
        };
        self.is_client_paused()
            || self.connection.control_channel.is_busy()
            || channel.is_some_and(|it| awaits(it))
            || (waiting.is_some() && !self.can_buffer_replies())
    }

    /// Whether nothing moves in either direction until the client reads.
    pub fn is_stuck(&self) -> bool {
        self.needs_read_ahead() && !self.wants_input().0 && !self.connection.blocked_by_broker
    }

    pub(super) fn can_buffer_replies(&self) -> bool {
        self.connection.to_client.len() < BUFFER_BYTES_MAX + self.connection.frame_max + REPLY_BYTES
    }

    /// How much it keeps for a client that has hung up, if that waits for a store that is full or away.
    pub fn abandoned_bytes(&self) -> Option<usize> {
        let connection = &self.connection;
        let waits = connection.blocked_by_store || self.from_broker.waiting_frame.is_some();
        let is_abandoned = connection.health != Health::Ready && waits && self.has_lost_client();
        is_abandoned.then(|| {
            let unread = self.from_client.bytes.len() + self.from_broker.bytes.len();
            unread + connection.uncommitted_bytes + connection.to_client.len()
        })
    }

    pub fn free_empty_buffers(&mut self) {
        self.connection.to_client.free_if_empty();
        if self.connection.to_broker.ready.is_empty() {
            self.connection.to_broker.ready = Vec::new();
        }
    }

    /// Whether [`Self::on_tick`] and [`Self::advance`] have something to do even if no input comes.
    pub fn needs_ticks(&self) -> bool {
        let connection = &self.connection;
        connection.awaits_body_buffer
            || connection.permissions.has_answers()
            || self.needs_read_ahead()
            || self.may_miss_hang_up()
    }

    /// `is_quiet` says that neither peer has sent anything since the last tick.
    pub fn on_tick(&mut self, is_quiet: bool) {
        if self.may_miss_hang_up() && self.connection.to_client.len() == 0 {
            // The write fails if the client has gone.
            self.connection.to_client.send_heartbeat();
        }
        if !is_quiet {
            return;
        }
        self.connection.marks.clear_and_free();
        self.connection.plugin_checks = Default::default();
        for channel in self.channels.values_mut() {
            channel.consumers.pending_acks.shrink_to_fit();
            match &mut channel.mode {
                ChannelMode::Plain => {}
                ChannelMode::Confirm(confirms) => confirms.shrink(),
                ChannelMode::Transaction(it) if it.held.is_empty() => it.held = Default::default(),
                ChannelMode::Transaction(_) => {}
            }
        }
    }

    /// The end of the client's stream is behind input that has to stay unread for now.
    fn may_miss_hang_up(&self) -> bool {
        self.connection.blocked_by_store && !self.wants_input().0 && !self.has_lost_client()
    }
}
