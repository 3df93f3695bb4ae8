//! What the channels of a session share, and the things that a frame may have to wait for.

use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;

use super::handshake::{FIRST_FRAME_MAX, Phase};
use super::queues::{Ledger, ToBroker, ToClient};
use super::rights::Rights;
use super::spare::Spare;
use super::streak::Streak;
use super::{Admission, BodySpace, Errand, Login, Now, Rules};
use crate::amqp::{Close, FrameCodec, Malformed};
use crate::gateway::PLUGIN_TRUST;
use crate::gateway::marks::Marks;
use crate::gateway::methods::{self, Code};
use crate::gateway::room::Purpose;
use crate::message::Target;
use crate::store::Health;

pub type Step = Result<(), Halt>;

/// Why a frame is not done with.
#[derive(Debug)]
pub enum Halt {
    /// It is handled again after the next event.
    Wait,
    /// It waits for the outcome of this.
    Errand(Box<Errand>),
    /// It closes its channel.
    Refuse(Close),
    /// It closes the connection.
    Abort(Close),
}

impl From<Malformed> for Halt {
    fn from(Malformed(cause): Malformed) -> Self {
        Self::Abort(Code::Frame.because(cause))
    }
}

pub struct Core {
    pub rules: Rules,
    pub admission: Admission,
    pub now: Now,
    pub phase: Phase,
    /// What the broker has got from the client in the handshake, while another node may need it.
    pub login: Option<Login>,
    pub needs_other_node: bool,
    /// How many channels the client may have open.
    pub channel_max: u16,
    pub frame_max: usize,
    pub heartbeat_seconds: u16,
    pub to_client: ToClient,
    pub to_broker: ToBroker,
    pub ledger: Ledger,
    pub spare: Spare,
    pub rights: Rights,
    pub marks: Marks,
    pub streak: Streak,
    pub health: Health,
    /// Held messages that are not in the ledger: unfinished ones, and open transactions.
    pub buffered_bytes: usize,
    /// The part of them that is whole messages in open transactions.
    pub uncommitted_bytes: usize,
    /// For each [`Purpose`], the most that it may hold, and the size of a message that waits for more.
    pub room_bytes: [usize; 2],
    pub wanted_bytes: [Option<usize>; 2],
    pub bodies: Option<(BodySpace, Waker)>,
    /// Whole messages that are being read back from the temporary file.
    pub loading_bytes: usize,
    /// A body waits until there is space for it, in memory or in the temporary file.
    pub awaits_space: bool,
    pub marks_are_current: bool,
    /// Whether an exchange was the plugin's, and when.
    pub plugins: HashMap<Target, (bool, Instant)>,
    /// The exchange that a delivery waits to hear that of.
    pub inquiry: Option<Target>,
    pub hears_blocked: bool,
    pub is_bunny: bool,
    pub blocked_by_broker: bool,
    pub blocked_by_store: bool,
    /// The sidecar is stopping.
    pub is_leaving: bool,
    /// The client's frames are dropped, but for those that close the connection.
    pub is_deaf: bool,
    /// The broker acts on no more frames.
    pub is_hung_up: bool,
    /// For the log and the metrics.
    pub refusals: Vec<Close>,
    pub passed_publishes: u64,
}

impl Core {
    pub fn new(rules: Rules, admission: Admission, marks: Marks, now: Now) -> Self {
        Self {
            rules,
            admission,
            now,
            phase: Phase::StartOk,
            login: None,
            needs_other_node: false,
            channel_max: 0,
            frame_max: FIRST_FRAME_MAX,
            heartbeat_seconds: 0,
            to_client: ToClient::default(),
            to_broker: ToBroker::default(),
            ledger: Ledger::default(),
            spare: Spare::default(),
            rights: Rights::default(),
            marks,
            streak: Streak::default(),
            health: Health::Ready,
            buffered_bytes: 0,
            uncommitted_bytes: 0,
            room_bytes: [usize::MAX; 2],
            wanted_bytes: [None; 2],
            bodies: None,
            loading_bytes: 0,
            awaits_space: false,
            marks_are_current: true,
            plugins: HashMap::default(),
            inquiry: None,
            hears_blocked: false,
            is_bunny: false,
            blocked_by_broker: false,
            blocked_by_store: false,
            is_leaving: false,
            is_deaf: false,
            is_hung_up: false,
            refusals: Vec::new(),
            passed_publishes: 0,
        }
    }

    pub fn codec(&self) -> FrameCodec {
        FrameCodec {
            frame_max: self.frame_max,
        }
    }

    /// Waits until the store takes more from the client. A cancel needs no room.
    pub fn await_store(&mut self, needs_room: bool) -> Step {
        if self.health != Health::Ready && (needs_room || self.health != Health::Full) {
            self.block(true);
            return Err(Halt::Wait);
        }
        self.block(false);
        // Only a message that comes alone waits for the memory that connections share.
        let may_overlap = self.ledger.has_one_batch() && self.buffered_bytes == 0;
        let has_room = self.ledger.has_room() || may_overlap;
        has_room.then_some(()).ok_or(Halt::Wait)
    }

    /// Waits for the memory that connections share. A transaction that has some does not wait for
    /// more, since two such transactions could wait for each other.
    pub fn await_memory(&mut self, purpose: Purpose, bytes: usize) -> Step {
        if (purpose == Purpose::Transaction && self.uncommitted_bytes > 0)
            || self.ledger.bytes() + bytes <= self.room_bytes[purpose as usize]
        {
            return Ok(());
        }
        self.wanted_bytes[purpose as usize].get_or_insert(bytes);
        Err(Halt::Wait)
    }

    pub fn awaits_memory(&self) -> bool {
        self.wanted_bytes != [None; 2] || self.awaits_space || self.loading_bytes > 0
    }

    pub fn await_room_for_caught(&self) -> Step {
        let has_room = self.health == Health::Ready && self.ledger.has_room();
        has_room.then_some(()).ok_or(Halt::Wait)
    }

    pub fn await_current_marks(&mut self) -> Step {
        if self.marks_are_current {
            return Ok(());
        }
        self.block(true);
        Err(Halt::Errand(Box::new(Errand::AwaitMarks)))
    }

    pub fn is_plugins(&mut self, target: &Target) -> Result<bool, Halt> {
        match self.plugins.get(target) {
            Some(&(answer, at)) if self.now.instant - at <= PLUGIN_TRUST => Ok(answer),
            _ => {
                self.inquiry = Some(target.clone());
                Err(Halt::Wait)
            }
        }
    }

    /// The client is told that it is blocked while the store or the broker holds it up.
    pub fn block(&mut self, blocked: bool) {
        let changed = std::mem::replace(&mut self.blocked_by_store, blocked) != blocked;
        if !changed || !self.hears_blocked || self.blocked_by_broker {
            return;
        }
        let reason = match self.health {
            Health::Full => "xdelay's store is full",
            _ => "xdelay's store is away",
        };
        self.to_client.tell(|out| match blocked {
            true => methods::put(out, 0, methods::BLOCKED, |out| {
                methods::put_short(out, reason.as_bytes());
            }),
            false => methods::put_bare(out, 0, methods::UNBLOCKED),
        });
    }
}
