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

mod body;
mod bunny;
mod channel;
mod confirms;
mod consumers;
mod core;
mod deliver;
mod dispatch;
mod ending;
mod handshake;
mod login;
mod memory;
mod publish;
mod queues;
mod reply_to;
mod rights;
mod spare;
mod streak;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::core::{Core, Halt, Step};
use super::marks::Marks;
use super::methods::Change;
use crate::amqp::{Close, HEARTBEAT};
use crate::broker::Probe;
use crate::message::Target;
use crate::store::Health;
pub use body::BodySpace;
use channel::Channel;
pub use handshake::FIRST_FRAME_MAX;
use handshake::Phase;
pub use login::{Admission, Login};
pub use queues::{Commit, Inbox};
pub use rights::Vetting;
pub use spare::{Question, Reply};

/// What may wait in each buffer.
const BACKLOG_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub max_delay_ms: u64,
    pub message_max: usize,
    pub transaction_max: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Read after the input, so that no delay counts from too early.
    pub arrival_ms: u64,
    pub instant: Instant,
}

/// What a peer did in one heartbeat period.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    pub has_spoken: bool,
    pub has_heard: bool,
}

/// Work that takes several steps with the broker or the store. The client's input waits for it.
#[derive(Clone, Debug)]
pub enum Errand {
    Vet(Vetting),
    Change(Target, Change),
    AwaitMarks,
    /// The client has logged in to this vhost.
    ServeVhost(Arc<str>),
    /// The exchange has no mark, and a bind or this publish waits to learn whether it is delayed.
    LookUp(Target, Option<Probe>),
}

#[derive(Clone, Debug)]
pub enum Outcome {
    /// With as much of what was ahead as the broker would take.
    Vetted(Vetting),
    MarksAreCurrent,
    Changed,
    /// The change needs nothing from the gateway after all.
    Pass,
    Refused(Close),
    Failed(Close),
}

pub struct Session {
    pub from_client: Inbox,
    pub from_broker: Inbox,
    core: Core,
    /// A map has room for at least four entries, and most connections have one channel.
    channels: HashMap<u16, Box<Channel>>,
    errand: Option<Errand>,
    on_errand: bool,
    reply: Option<Reply>,
    ending: ending::Ending,
}

impl Session {
    pub fn new(rules: Rules, admission: Admission, marks: Marks, now: Now) -> Self {
        Self {
            from_client: Inbox::default(),
            from_broker: Inbox::default(),
            core: Core::new(rules, admission, marks, now),
            channels: HashMap::default(),
            errand: None,
            on_errand: false,
            reply: None,
            ending: ending::Ending::default(),
        }
    }

    /// Handles all the input that it can.
    pub fn advance(&mut self, now: Now) {
        self.core.now = now;
        (self.core.wanted_bytes, self.core.awaits_space) = ([None; 2], false);
        self.core.loading_bytes = 0;
        let congested = self.core.to_client.ready.len() >= BACKLOG_BYTES / 2;
        self.core.rights.expire(now.instant, congested);
        self.read_broker();
        self.read_client();
        self.wind_down();
    }

    /// Whether to read from the client, and from the broker.
    pub fn wants_input(&self) -> (bool, bool) {
        // Reading ahead of a frame that waits shows a hang-up, lets a client that reads between its
        // writes get on, and lets one check of rights serve many publishes. Hundreds of connections
        // may be waiting for memory or for their first check, and those read nothing.
        let core = &self.core;
        let reads_ahead = core.blocked_by_store
            || core.to_client.ready.len() >= BACKLOG_BYTES
            || (core.rights.has_answers() && !core.awaits_memory());
        let limit = if reads_ahead { BACKLOG_BYTES } else { 0 };
        (
            self.from_client.has_room(limit),
            self.from_broker.has_room(0),
        )
    }

    /// How many deliveries since the last call could have waited for a moment.
    pub fn take_unhurried(&mut self) -> u32 {
        self.core.streak.take_unhurried()
    }

    /// What to write to the client, and to the broker. The driver takes away what it writes.
    pub fn output(&mut self) -> (&mut Vec<u8>, &mut Vec<u8>) {
        (
            &mut self.core.to_client.ready,
            &mut self.core.to_broker.ready,
        )
    }

    /// The next batch to store. Report each with [`Self::on_durable`], in order.
    pub fn take_commit(&mut self) -> Option<Commit> {
        self.core.ledger.take()
    }

    pub fn on_durable(&mut self) {
        let batch = self.core.ledger.on_durable();
        self.core.to_broker.open_gates(batch);
        for channel in self.channels.values_mut() {
            channel.on_durable(batch, &mut self.core);
        }
    }

    pub fn on_health(&mut self, health: Health) {
        self.core.health = health;
    }

    /// Call it after reading input. On a shared store the marks are not current while another
    /// instance could have told a client of one that this instance has not heard of.
    pub fn on_marks(&mut self, are_current: bool, have_changed: bool) {
        self.core.marks_are_current = are_current;
        if have_changed {
            self.core.marks.forget();
        }
    }

    /// Report its outcome with [`Self::on_outcome`].
    pub fn take_errand(&mut self) -> Option<Errand> {
        self.errand.take()
    }

    /// Asks the broker on an errand's behalf. The answer comes from [`Self::take_reply`].
    pub fn ask(&mut self, question: &Question) {
        let core = &mut self.core;
        (core.spare).ask(question, core.to_broker.tail(), core.frame_max);
    }

    pub fn take_reply(&mut self) -> Option<Reply> {
        self.reply.take()
    }

    pub fn on_outcome(&mut self, outcome: Outcome, now: Now) {
        if !std::mem::take(&mut self.on_errand) {
            return;
        }
        match outcome {
            Outcome::Vetted(vetted) => self.core.rights.learn(vetted, now.instant),
            Outcome::MarksAreCurrent => self.core.marks.forget(),
            Outcome::Failed(close) => self.abort(close),
            Outcome::Changed | Outcome::Pass | Outcome::Refused(_) => {
                self.core.marks.forget();
                if let Some(frame) = self.from_client.head.take() {
                    self.conclude(&frame, outcome);
                }
            }
        }
    }

    /// The exchange of which a delivery needs to know whether it is still the plugin's.
    pub fn inquiry(&self) -> Option<&Target> {
        self.core.inquiry.as_ref()
    }

    pub fn on_inquired(&mut self, is_plugins: bool, now: Now) {
        if let Some(target) = self.core.inquiry.take() {
            let plugins = &mut self.core.plugins;
            plugins.retain(|_, (_, at)| now.instant - *at <= super::PLUGIN_TRUST);
            plugins.insert(target, (is_plugins, now.instant));
        }
    }

    /// How often to call [`Self::keep_alive`], once that is known.
    pub fn pulse(&self) -> Option<Duration> {
        let seconds = self.core.heartbeat_seconds;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()) / 3)
    }

    /// Sends a heartbeat for a peer whose frames the gateway has kept from the other one.
    pub fn keep_alive(&mut self, client: Activity, broker: Activity) {
        let client_lives = client.has_spoken || self.from_client.head.is_some();
        if client_lives && !broker.has_heard && self.core.to_broker.ready.is_empty() {
            self.core.to_broker.ready.extend_from_slice(HEARTBEAT);
        }
        let broker_lives = broker.has_spoken || self.from_broker.head.is_some();
        if broker_lives && !client.has_heard && self.core.to_client.ready.is_empty() {
            (self.core.to_client).tell(|out| out.extend_from_slice(HEARTBEAT));
        }
    }

    pub fn is_running(&self) -> bool {
        self.core.phase == Phase::Running
    }

    pub fn is_blocked(&self) -> bool {
        self.core.blocked_by_store
    }

    /// The errors that the gateway has given, and how many publishes it has passed on, since the
    /// last call.
    pub fn take_report(&mut self) -> (Vec<Close>, u64) {
        let refusals = std::mem::take(&mut self.core.refusals);
        (refusals, std::mem::take(&mut self.core.passed_publishes))
    }
}
