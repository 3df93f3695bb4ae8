//! One client's connection, as a state machine without I/O. Only a large body may pass through a file.
//!
//! Its driver fills the two inboxes, reports events, calls [`Session::advance`], and carries out
//! what the session then has for the two peers, the store and the errands.
//!
//! Invariants:
//! - Each side's frames are handled in order. One that cannot be handled yet holds up its side.
//! - The client hears that a message is safe, and the broker gets a later ack, commit or close, only
//!   once that message is durable.
//! - Every buffer has a bound, past which the session asks for no more input.

mod authorize;
mod body;
mod buffers;
mod bunny;
mod channel;
mod confirms;
mod connection;
mod consumers;
mod control_channel;
mod deliver;
mod dispatch;
mod handshake;
mod login;
mod memory;
mod permissions;
mod publish;
mod reply_to;
mod shutdown;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;

use self::connection::{ConnectionState, FrameResult, Interrupt};
use super::mark_cache::MarkCache;
use super::methods::ExchangeMethod;
use crate::amqp::{Close, HEARTBEAT};
use crate::broker::DryRun;
use crate::message::Target;
use crate::store::Health;
pub use body::BodyBuffers;
pub use buffers::{Commit, InputBuffer};
use channel::Channel;
pub use control_channel::{ControlReply, ControlRequest};
pub use handshake::FIRST_FRAME_MAX;
use handshake::HandshakePhase;
pub use login::{Login, LoginPolicy};
use permissions::PermissionCheck;

/// What may wait in each buffer.
const BUFFER_BYTES_MAX: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_delay_ms: u64,
    pub max_message_bytes: usize,
    pub max_transaction_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Read after the input, so that no delay counts from too early.
    pub arrival_ms: u64,
    pub instant: Instant,
}

/// What a peer did in one heartbeat period.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerActivity {
    pub has_sent: bool,
    pub has_received: bool,
}

/// Work that takes several steps with the broker or the store. The client's input waits for it.
#[derive(Clone, Debug)]
pub enum ControlTask {
    /// The task checks that xdelay's user may release a body of this size to each of these targets,
    /// with the routing key beside it.
    CheckRelease(Vec<(Target, Bytes)>, usize),
    ChangeExchange(Target, ExchangeMethod),
    AwaitMarks,
    /// The client has logged in to this vhost.
    ServeVhost(Arc<str>),
    /// The exchange has no mark, and a bind or this publish waits to learn whether it is delayed.
    LookUpMark(Target, Option<DryRun>),
}

#[derive(Clone, Debug)]
pub enum TaskOutcome {
    /// xdelay's user may release bodies of up to this size to all the targets that were checked.
    ReleaseAllowed(usize),
    MarksAreCurrent,
    Changed,
    /// The change needs nothing from the gateway after all.
    Forward,
    Refused(Close),
    Failed(Close),
}

pub struct Session {
    pub from_client: InputBuffer,
    pub from_broker: InputBuffer,
    connection: ConnectionState,
    /// A map has room for at least four entries, and most connections have one channel.
    channels: HashMap<u16, Box<Channel>>,
    next_task: Option<ControlTask>,
    awaits_task: bool,
    /// The client's waiting frame is the header of a publish that this check has to allow.
    permission_check: Option<Box<PermissionCheck>>,
    control_reply: Option<ControlReply>,
    shutdown: shutdown::Shutdown,
}

impl Session {
    pub fn new(rules: Limits, admission: LoginPolicy, marks: MarkCache, now: Now) -> Self {
        Self {
            from_client: InputBuffer::default(),
            from_broker: InputBuffer::default(),
            connection: ConnectionState::new(rules, admission, marks, now),
            channels: HashMap::default(),
            next_task: None,
            awaits_task: false,
            permission_check: None,
            control_reply: None,
            shutdown: shutdown::Shutdown::default(),
        }
    }

    /// Handles all the input that it can.
    pub fn advance(&mut self, now: Now) {
        self.connection.now = now;
        (
            self.connection.wanted_bytes,
            self.connection.awaits_body_buffer,
        ) = ([None; 2], false);
        self.connection.loading_bytes = 0;
        let congested = self.connection.to_client.ready.len() >= BUFFER_BYTES_MAX / 2;
        self.connection.permissions.expire(now.instant, congested);
        self.handle_broker_input();
        self.handle_client_input();
        self.advance_shutdown();
    }

    /// Whether to read from the client, and from the broker.
    pub fn wants_input(&self) -> (bool, bool) {
        // Reading ahead of a frame that waits shows a hang-up, lets a client that reads between its
        // writes get on, and lets one check of rights serve many publishes. Hundreds of connections
        // may be waiting for memory or for their first check, and those read nothing.
        let core = &self.connection;
        let reads_ahead = core.blocked_by_store
            || core.to_client.ready.len() >= BUFFER_BYTES_MAX
            || (core.permissions.has_answers() && !core.awaits_memory());
        let limit = if reads_ahead { BUFFER_BYTES_MAX } else { 0 };
        (
            self.from_client.wants_input(limit),
            self.from_broker.wants_input(0),
        )
    }

    /// What to write to the client, and to the broker. The driver takes away what it writes.
    pub fn output(&mut self) -> (&mut Vec<u8>, &mut Vec<u8>) {
        (
            &mut self.connection.to_client.ready,
            &mut self.connection.to_broker.ready,
        )
    }

    /// The next batch to store. Report each with [`Self::on_durable`], in order.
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

    /// Call it after reading input. On a shared store the marks are not current while another
    /// instance could have told a client of one that this instance has not heard of.
    pub fn on_marks(&mut self, are_current: bool, have_changed: bool) {
        self.connection.marks_are_current = are_current;
        if have_changed {
            self.connection.marks.clear();
        }
    }

    /// Report its outcome with [`Self::on_task_outcome`].
    pub fn take_task(&mut self) -> Option<ControlTask> {
        self.next_task.take()
    }

    /// Asks the broker on an errand's behalf. The answer comes from [`Self::take_control_reply`].
    pub fn send_control_request(&mut self, question: &ControlRequest) {
        let core = &mut self.connection;
        core.control_channel
            .send(question, core.to_broker.tail(), core.frame_max);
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

    /// The exchange of which a delivery needs to know whether it is still the plugin's.
    pub fn pending_plugin_check(&self) -> Option<&Target> {
        self.connection.pending_plugin_check.as_ref()
    }

    pub fn on_plugin_checked(&mut self, is_plugins: bool, now: Now) {
        if let Some(target) = self.connection.pending_plugin_check.take() {
            let plugins = &mut self.connection.plugin_checks;
            plugins.retain(|_, (_, at)| now.instant - *at <= super::plugin::PLUGIN_CACHE_TTL);
            plugins.insert(target, (is_plugins, now.instant));
        }
    }

    /// How often to call [`Self::send_heartbeats`], once that is known.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        let seconds = self.connection.heartbeat_seconds;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()) / 3)
    }

    /// Sends a heartbeat for a peer whose frames the gateway has kept from the other one.
    pub fn send_heartbeats(&mut self, client: PeerActivity, broker: PeerActivity) {
        let client_lives = client.has_sent || self.from_client.waiting_frame.is_some();
        if client_lives && !broker.has_received && self.connection.to_broker.ready.is_empty() {
            self.connection.to_broker.ready.extend_from_slice(HEARTBEAT);
        }
        let broker_lives = broker.has_sent || self.from_broker.waiting_frame.is_some();
        if broker_lives && !client.has_received && self.connection.to_client.ready.is_empty() {
            self.connection
                .to_client
                .send(|out| out.extend_from_slice(HEARTBEAT));
        }
    }

    pub fn is_running(&self) -> bool {
        self.connection.phase == HandshakePhase::Running
    }

    pub fn is_blocked(&self) -> bool {
        self.connection.blocked_by_store
    }

    /// The errors that the gateway has given, and how many publishes it has passed on, since the
    /// last call.
    pub fn take_report(&mut self) -> (Vec<Close>, u64) {
        let refusals = std::mem::take(&mut self.connection.refusals);
        (
            refusals,
            std::mem::take(&mut self.connection.forwarded_publishes),
        )
    }
}
