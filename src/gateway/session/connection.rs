//! What the channels of a session share, and the things that a frame may have to wait for.

use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;

use super::buffers::{BodyBuffers, BrokerOutput, ClientOutput, PendingCommits};
use super::control_channel::ControlChannel;
use super::control_task::ControlTask;
use super::interrupt::{FrameResult, Interrupt};
use super::login::{Login, LoginPolicy};
use super::permissions::Permissions;
use crate::amqp::methods::{self, Tuning};
use crate::amqp::{Close, FrameCodec};
use crate::gateway::mark_cache::MarkCache;
use crate::gateway::memory_budget::MemoryUse;
use crate::gateway::plugin::PLUGIN_CACHE_TTL;
use crate::message::Target;
use crate::store::Health;

/// The frame size until one is agreed. A login token can be large.
pub const FIRST_FRAME_MAX: usize = 128 << 10;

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

/// The method that is due next.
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
    /// What the broker has got from the client in the handshake, while another node may need it.
    pub login: Option<Login>,
    pub needs_other_node: bool,
    /// How many channels the client may have open.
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
    /// Held messages that are not in the ledger: unfinished ones, and open transactions.
    pub buffered_bytes: usize,
    /// The part of them that is whole messages in open transactions.
    pub uncommitted_bytes: usize,
    /// For each [`Purpose`], the most that it may hold, and the size of a message that waits for more.
    pub budget_bytes: [usize; 2],
    pub wanted_bytes: [Option<usize>; 2],
    pub body_buffers: Option<(BodyBuffers, Waker)>,
    /// Whole messages that are being read back from the temporary file.
    pub loading_bytes: usize,
    /// A body waits until there is space for it, in memory or in the temporary file.
    pub awaits_body_buffer: bool,
    pub marks_are_current: bool,
    /// Whether an exchange was the plugin's, and when.
    pub plugin_checks: HashMap<Target, (bool, Instant)>,
    /// The exchange that a delivery waits to hear that of.
    pub pending_plugin_check: Option<Target>,
    pub supports_blocked: bool,
    pub is_bunny: bool,
    pub blocked_by_broker: bool,
    pub blocked_by_store: bool,
    /// The sidecar is stopping.
    pub is_stopping: bool,
    /// The client's frames are dropped, but for those that close the connection.
    pub discards_input: bool,
    /// The broker acts on no more frames.
    pub is_broker_closing: bool,
    /// For the log and the metrics.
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

    /// Records that the connection to the broker is closing, so that no more frames are sent on it.
    pub fn begin_close(&mut self) {
        (self.is_broker_closing, self.discards_input) = (true, true);
    }

    /// Waits until the store takes more from the client. A cancel needs no room.
    pub fn await_store(&mut self, needs_free_space: bool) -> FrameResult {
        if self.health != Health::Ready && (needs_free_space || self.health != Health::Full) {
            self.set_blocked(true);
            return Err(Interrupt::Wait);
        }
        self.set_blocked(false);
        // Only a message that comes alone waits for the memory that connections share.
        let may_overlap = self.commits.has_one_batch() && self.buffered_bytes == 0;
        Interrupt::wait_unless(self.commits.has_capacity() || may_overlap)
    }

    /// Waits for the memory that connections share. A transaction that has some does not wait for
    /// more, since two such transactions could wait for each other.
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

    pub fn await_store_for_intercepted(&self) -> FrameResult {
        Interrupt::wait_unless(self.health == Health::Ready && self.commits.has_capacity())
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

    /// The client is told that it is blocked while the store or the broker holds it up.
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
