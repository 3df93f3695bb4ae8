//! Tells the driver when to read and how much memory the session needs, and frees unused memory.

use std::task::Waker;

use super::buffers::{BUFFER_BYTES_MAX, BodyBuffers};
use super::channel::{Channel, ChannelMode, ChannelState, Fence};
use super::state::Session;

use crate::gateway::memory_budget::{MemoryNeed, MemoryUse};
use crate::store::Health;

/// The gateway's own replies, such as confirms, may exceed the client's output limit by this much.
const REPLY_BYTES: usize = 256 << 10;

impl Session {
    /// Sets where bodies are collected. Until then they are collected in memory without a limit.
    /// The `waker` asks for [`Self::advance`] when a read or write of the temporary file has
    /// finished.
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

    /// Sets how many bytes the session may hold for this use. Until then there is no limit.
    pub fn on_memory_budget(&mut self, memory_use: MemoryUse, bytes: usize) {
        self.connection.budget_bytes[memory_use as usize] = bytes;
    }

    /// Returns whether to read from the client, and whether to read from the broker.
    pub fn wants_input(&self) -> (bool, bool) {
        // Reading past a waiting frame detects a hang-up, unblocks a client that reads only between
        // its writes, and lets one permission check serve many publishes. A connection that waits
        // for memory or for its first check does not read ahead, because there may be hundreds of
        // them.
        let connection = &self.connection;
        let reads_ahead = connection.blocked_by_store
            || connection.to_client.ready.len() >= BUFFER_BYTES_MAX
            || (connection.permissions.has_answers() && !connection.awaits_memory());
        let limit = if reads_ahead { BUFFER_BYTES_MAX } else { 0 };
        let from_client = self.from_client.wants_input(limit);
        (from_client, self.from_broker.wants_input(0))
    }

    /// Returns true if the client's input waits for a reply that is behind deliveries which the
    /// client has not read. A client that reads only between its writes would then deadlock, unless
    /// the driver moves that output to the temporary file.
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

    /// Returns true if nothing moves in either direction until the client reads.
    pub fn is_stuck(&self) -> bool {
        self.needs_read_ahead() && !self.wants_input().0 && !self.connection.blocked_by_broker
    }

    pub(super) fn can_buffer_replies(&self) -> bool {
        self.connection.to_client.len() < BUFFER_BYTES_MAX + self.connection.frame_max + REPLY_BYTES
    }

    /// Returns the bytes kept for a client that has hung up, while the store is full or
    /// unavailable.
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

    /// Returns true if [`Self::on_tick`] and [`Self::advance`] have work even without new input.
    pub fn needs_ticks(&self) -> bool {
        let connection = &self.connection;
        connection.awaits_body_buffer
            || connection.permissions.has_answers()
            || self.needs_read_ahead()
            || self.may_miss_hang_up()
    }

    /// Probes for a hang-up, and frees memory if `is_quiet`, which means that neither peer has sent
    /// anything since the last tick.
    pub fn on_tick(&mut self, is_quiet: bool) {
        if self.may_miss_hang_up() && self.connection.to_client.len() == 0 {
            // Writing the heartbeat fails if the client has hung up.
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

    /// Returns true if a hang-up would go unnoticed, because the client's input is not being read.
    fn may_miss_hang_up(&self) -> bool {
        self.connection.blocked_by_store && !self.wants_input().0 && !self.has_lost_client()
    }
}
