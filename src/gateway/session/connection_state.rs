//! Holds the state that a session's channels share, and decides when a frame has to wait for the
//! store, for memory, for the marks or for a plugin check.

use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;

use super::buffers::{BodyBuffers, BrokerOutput, ClientOutput, PendingCommits};
use super::control_channel::{ControlChannel, ControlRequest};
use super::control_task::ControlTask;
use super::interrupt::{FrameResult, Interrupt};
use super::login_restrictions::{Login, LoginPolicy};
use super::permission_cache::Permissions;
use crate::amqp::methods::{self, Tuning};
use crate::amqp::{Close, FrameCodec};
use crate::gateway::mark_cache::MarkCache;
use crate::gateway::memory_budget::MemoryUse;
use crate::gateway::plugin_constants::PLUGIN_CACHE_TTL;
use crate::message::Target;
use crate::store::Health;

/// This frame size applies until one is negotiated. It is large because a login token can be.
pub const FIRST_FRAME_MAX: usize = 128 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_message_bytes: usize,
    pub max_transaction_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// The driver reads this time after the input, so that no delay starts too early.
    pub arrival_ms: u64,
    pub instant: Instant,
}

/// A phase is named for the handshake method that is expected next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandshakePhase {
    StartOk,
    Tune,
    TuneOk(Tuning),
    Open,
    OpenOk,
    Running,
}

pub struct ConnectionState {
    pub limits: Limits,
    pub login_policy: LoginPolicy,
    pub now: Now,
    pub phase: HandshakePhase,
    /// The client's login is kept during the handshake, in case it has to be sent to another node.
    pub login: Option<Login>,
    pub needs_other_node: bool,
    /// The client may have this many channels open.
    pub channel_max: u16,
    pub frame_max: usize,
    pub heartbeat_seconds: u16,
    pub to_client: ClientOutput,
    pub to_broker: BrokerOutput,
    pub commits: PendingCommits,
    pub control_channel: ControlChannel,
    pub permissions: Permissions,
    pub marks: MarkCache,
    pub health: Health,
    /// These bytes are held publishes that are incomplete or in an open transaction.
    pub buffered_bytes: usize,
    /// This part of `buffered_bytes` is complete messages in open transactions.
    pub uncommitted_bytes: usize,
    /// For each [`MemoryUse`], the session may hold `budget_bytes`, and `wanted_bytes` is the size
    /// of a message that waits for a larger budget.
    pub budget_bytes: [usize; 2],
    pub wanted_bytes: [Option<usize>; 2],
    pub body_buffers: Option<(BodyBuffers, Waker)>,
    /// These bytes are complete messages that are being read back from the temporary file.
    pub loading_bytes: usize,
    /// A body waits until there is space for it, in memory or in the temporary file.
    pub awaits_body_buffer: bool,
    pub marks_are_current: bool,
    /// This cache records whether an exchange had the plugin's type, and when that was checked.
    pub plugin_checks: HashMap<Target, (bool, Instant)>,
    /// A delivery waits until it is known whether this exchange has the plugin's type.
    pub pending_plugin_check: Option<Target>,
    pub supports_blocked: bool,
    pub is_bunny: bool,
    pub blocked_by_broker: bool,
    pub blocked_by_store: bool,
    /// The sidecar is stopping.
    pub is_stopping: bool,
    /// The client's frames are dropped, except for those that close the connection.
    pub discards_input: bool,
    /// The broker acts on no more frames.
    pub is_broker_closing: bool,
    /// The driver takes `refusals` and `forwarded_publishes` for the log and the metrics.
    pub refusals: Vec<Close>,
    pub forwarded_publishes: u64,
}

impl ConnectionState {
    pub fn new(limits: Limits, login_policy: LoginPolicy, marks: MarkCache, now: Now) -> Self {
        Self {
            limits,
            login_policy,
            now,
            phase: HandshakePhase::StartOk,
            login: None,
            needs_other_node: false,
            channel_max: 0,
            frame_max: FIRST_FRAME_MAX,
            heartbeat_seconds: 0,
            to_client: ClientOutput::default(),
            to_broker: BrokerOutput::default(),
            commits: PendingCommits::default(),
            control_channel: ControlChannel::default(),
            permissions: Permissions::default(),
            marks,
            health: Health::Ready,
            buffered_bytes: 0,
            uncommitted_bytes: 0,
            budget_bytes: [usize::MAX; 2],
            wanted_bytes: [None; 2],
            body_buffers: None,
            loading_bytes: 0,
            awaits_body_buffer: false,
            marks_are_current: true,
            plugin_checks: HashMap::default(),
            pending_plugin_check: None,
            supports_blocked: false,
            is_bunny: false,
            blocked_by_broker: false,
            blocked_by_store: false,
            is_stopping: false,
            discards_input: false,
            is_broker_closing: false,
            refusals: Vec::new(),
            forwarded_publishes: 0,
        }
    }

    pub fn codec(&self) -> FrameCodec {
        FrameCodec {
            frame_max: self.frame_max,
        }
    }

    /// Holds back all later frames for the broker until every pending batch is durable.
    pub fn defer_until_durable(&mut self) {
        self.to_broker.defer_until_durable(&self.commits);
    }

    pub fn send_control_request(&mut self, request: &ControlRequest) {
        let out = self.to_broker.tail();
        self.control_channel.send(request, out, self.frame_max);
    }

    /// Records that the broker connection is closing, so that no more client frames are forwarded.
    pub fn begin_close(&mut self) {
        (self.is_broker_closing, self.discards_input) = (true, true);
    }

    /// Makes the frame wait until the store can take more from the client. A cancel needs no free
    /// space.
    pub fn await_store(&mut self, needs_free_space: bool) -> FrameResult {
        if self.health != Health::Ready && (needs_free_space || self.health != Health::Full) {
            self.set_blocked(true);
            return Err(Interrupt::Wait);
        }
        self.set_blocked(false);
        // The next message may be read while one batch of any size is being stored, unless other
        // messages are buffered too.
        let may_overlap = self.commits.has_one_batch() && self.buffered_bytes == 0;
        Interrupt::wait_unless(self.commits.has_capacity() || may_overlap)
    }

    /// Makes the frame wait until the memory budget covers `bytes` more. A connection with
    /// uncommitted messages does not wait for more transaction memory, since two such connections
    /// could deadlock.
    pub fn await_memory(&mut self, memory_use: MemoryUse, bytes: usize) -> FrameResult {
        if (memory_use == MemoryUse::Transaction && self.uncommitted_bytes > 0)
            || self.commits.bytes() + bytes <= self.budget_bytes[memory_use as usize]
        {
            return Ok(());
        }
        self.wanted_bytes[memory_use as usize].get_or_insert(bytes);
        Err(Interrupt::Wait)
    }

    pub fn awaits_memory(&self) -> bool {
        self.wanted_bytes != [None; 2] || self.awaits_body_buffer || self.loading_bytes > 0
    }

    pub fn await_current_marks(&mut self) -> FrameResult {
        if self.marks_are_current {
            return Ok(());
        }
        self.set_blocked(true);
        Err(Interrupt::run_task(ControlTask::AwaitMarks))
    }

    pub fn is_plugin_exchange(&mut self, target: &Target) -> Result<bool, Interrupt> {
        match self.plugin_checks.get(target) {
            Some(&(answer, at)) if self.now.instant - at <= PLUGIN_CACHE_TTL => Ok(answer),
            _ => {
                self.pending_plugin_check = Some(target.clone());
                Err(Interrupt::Wait)
            }
        }
    }

    /// Records whether the store blocks the client. The client is told that it is blocked for as
    /// long as either the store or the broker blocks it.
    pub fn set_blocked(&mut self, blocked: bool) {
        let changed = std::mem::replace(&mut self.blocked_by_store, blocked) != blocked;
        if !changed || !self.supports_blocked || self.blocked_by_broker {
            return;
        }
        let reason = match self.health {
            Health::Full => "xdelay's store is full",
            _ => "xdelay's store is away",
        };
        self.to_client.send(|out| match blocked {
            true => methods::put(out, 0, methods::CONNECTION_BLOCKED, |out| {
                methods::put_short_string(out, reason.as_bytes());
            }),
            false => methods::put_without_fields(out, 0, methods::CONNECTION_UNBLOCKED),
        });
    }
}
