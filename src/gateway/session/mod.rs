//! Handles one client's connection, as a state machine without I/O. The only exception is that a
//! large body may pass through the temporary file.
//!
//! The driver (`io/driver.rs`) calls [`Session::new`] and [`Session::collect_bodies_in`] once, and
//! then repeats these steps until [`Session::is_finished`]:
//!
//! 1. It reads into `from_client` and `from_broker`, as far as [`Session::wants_input`] allows.
//! 2. It reports the state of the process: `on_health`, `on_marks` and `on_memory_budget`.
//! 3. It calls [`Session::advance`], which handles the frames.
//! 4. It starts the work that the session asks for, and reports the results as they arrive:
//!    - `take_commit` is answered by `on_durable`, or by `fail`.
//!    - `take_task` is answered by `on_task_outcome`. Meanwhile the task may call
//!      `send_control_request`, and gets the reply from `take_control_reply`.
//!    - `pending_plugin_check` is answered by `on_plugin_checked`.
//!    - `refused_login` is answered by `on_other_node`.
//!    - `memory_demand` is answered by the next `on_memory_budget`.
//! 5. It writes [`Session::output`] to the two sockets.
//!
//! Timers call `send_heartbeats` and `on_tick`, and `stop`, `abort` and `fail` end the session
//! early. Each event must be followed by `advance`, because only `advance` retries a waiting frame.
//!
//! A frame goes from `dispatch.rs` to `channel_methods.rs`, and content goes on to `publish.rs` or
//! `deliver.rs`. A handler that cannot finish returns an `Interrupt`. A publish that goes to the
//! store is called held, and `authorize.rs` describes its permission check.
//!
//! The session keeps these invariants:
//! - Each peer's frames are handled in order. A frame that has to wait blocks the ones behind it.
//! - The client is told that a message is safe, and the broker gets a later ack, commit or close,
//!   only once that message is durable.
//! - Every buffer has a limit, past which the session asks for no more input.

mod authorize;
mod body;
mod buffers;
mod bunny;
mod channel;
mod channel_methods;
mod confirms;
mod connection_state;
mod consumers;
mod content;
mod control_channel;
mod control_task;
mod deliver;
mod dispatch;
mod handshake;
mod interrupt;
mod login_restrictions;
mod memory;
mod permission_cache;
mod publish;
mod reply_to;
mod shutdown;
mod state;
#[cfg(test)]
mod tests;

use std::time::Duration;

use crate::amqp::{Close, HEARTBEAT};
use crate::message::Target;
use crate::store::Health;
use buffers::BUFFER_BYTES_MAX;
pub use buffers::{BodyBuffers, Commit, InputBuffer};
use connection_state::HandshakePhase;
pub use connection_state::{FIRST_FRAME_MAX, Limits, Now};
pub use control_channel::{ControlReply, ControlRequest};
pub use control_task::{ControlTask, TaskOutcome};
pub use login_restrictions::{Login, LoginPolicy};
pub use state::Session;

/// The driver reports with this type whether it has read bytes from a peer (`has_sent`) and written
/// bytes to it (`has_received`) in one heartbeat interval.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerActivity {
    pub has_sent: bool,
    pub has_received: bool,
}

impl Session {
    /// Handles frames from both input buffers until each is used up or has a frame that must wait.
    pub fn advance(&mut self, now: Now) {
        let connection = &mut self.connection;
        connection.now = now;
        connection.wanted_bytes = [None; 2];
        connection.awaits_body_buffer = false;
        connection.loading_bytes = 0;
        let congested = connection.to_client.ready.len() >= BUFFER_BYTES_MAX / 2;
        connection.permissions.expire(now.instant, congested);
        self.handle_broker_input();
        self.handle_client_input();
        self.advance_shutdown();
        if cfg!(debug_assertions) {
            self.check_invariants();
        }
    }

    /// Returns the output for the client and for the broker. The driver removes what it writes.
    pub fn output(&mut self) -> (&mut Vec<u8>, &mut Vec<u8>) {
        (
            &mut self.connection.to_client.ready,
            &mut self.connection.to_broker.ready,
        )
    }

    /// Returns the next batch to store. The driver reports each with [`Self::on_durable`], in
    /// order.
    pub fn take_commit(&mut self) -> Option<Commit> {
        self.connection.commits.take()
    }

    pub fn on_durable(&mut self) {
        let batch = self.connection.commits.on_durable();
        self.connection.to_broker.on_durable(batch);
        for channel in self.channels.values_mut() {
            channel.on_durable(batch, &mut self.connection);
        }
    }

    pub fn on_health(&mut self, health: Health) {
        self.connection.health = health;
    }

    /// Takes the state of the marks, which the driver reports after each read. On a shared store
    /// the marks are not current while another instance may have told a client of a mark that this
    /// instance has not seen.
    pub fn on_marks(&mut self, are_current: bool, have_changed: bool) {
        self.connection.marks_are_current = are_current;
        if have_changed {
            self.connection.marks.clear();
        }
    }

    /// Returns the next control task to run. Its outcome goes to [`Self::on_task_outcome`].
    pub fn take_task(&mut self) -> Option<ControlTask> {
        self.next_task.take()
    }

    /// Sends a control task's request, whose reply comes from [`Self::take_control_reply`].
    pub fn send_control_request(&mut self, request: &ControlRequest) {
        self.connection.send_control_request(request);
    }

    pub fn take_control_reply(&mut self) -> Option<ControlReply> {
        self.control_reply.take()
    }

    pub fn on_task_outcome(&mut self, outcome: TaskOutcome, now: Now) {
        if !std::mem::take(&mut self.awaits_task) {
            return;
        }
        match outcome {
            TaskOutcome::ReleaseAllowed(bytes) => self.on_release_allowed(bytes, now.instant),
            TaskOutcome::Refused(close) if self.permission_check.is_some() => {
                self.on_permission_refused(close)
            }
            TaskOutcome::MarksAreCurrent => self.connection.marks.clear(),
            TaskOutcome::Failed(close) => self.abort(close),
            TaskOutcome::Changed | TaskOutcome::Forward | TaskOutcome::Refused(_) => {
                self.finish_waiting_frame(outcome)
            }
        }
    }

    /// Returns the exchange for which a waiting delivery needs a plugin check.
    pub fn pending_plugin_check(&self) -> Option<&Target> {
        self.connection.pending_plugin_check.as_ref()
    }

    pub fn on_plugin_checked(&mut self, is_plugin: bool, now: Now) {
        if let Some(target) = self.connection.pending_plugin_check.take() {
            let checks = &mut self.connection.plugin_checks;
            checks.retain(|_, (_, at)| {
                now.instant - *at <= super::plugin_constants::PLUGIN_CACHE_TTL
            });
            checks.insert(target, (is_plugin, now.instant));
        }
    }

    /// Returns how often to call [`Self::send_heartbeats`], once heartbeats have been negotiated.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        let seconds = self.connection.heartbeat_seconds;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()) / 3)
    }

    /// Sends a heartbeat on behalf of a live peer if none of its frames has reached the other peer.
    pub fn send_heartbeats(&mut self, client: PeerActivity, broker: PeerActivity) {
        let is_client_alive = client.has_sent || self.from_client.waiting_frame.is_some();
        if is_client_alive && !broker.has_received && self.connection.to_broker.ready.is_empty() {
            self.connection.to_broker.ready.extend_from_slice(HEARTBEAT);
        }
        let is_broker_alive = broker.has_sent || self.from_broker.waiting_frame.is_some();
        if is_broker_alive && !client.has_received && self.connection.to_client.ready.is_empty() {
            self.connection.to_client.send_heartbeat();
        }
    }

    pub fn is_running(&self) -> bool {
        self.connection.phase == HandshakePhase::Running
    }

    pub fn is_blocked(&self) -> bool {
        self.connection.blocked_by_store
    }

    /// Returns the gateway's refusals and the number of forwarded publishes since the last call.
    pub fn take_report(&mut self) -> (Vec<Close>, u64) {
        let refusals = std::mem::take(&mut self.connection.refusals);
        let forwarded = std::mem::take(&mut self.connection.forwarded_publishes);
        (refusals, forwarded)
    }
}
