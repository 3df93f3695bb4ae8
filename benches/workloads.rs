//! Defines the workloads, each of which is a row in the benchmark's results.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::contender::Contender::{self, *};
use crate::routing::Routing;

const HOUR_MS: u64 = 3_600_000;
const SECONDS: Delay = Delay::Near(1000..3000);
/// These delays start an hour ahead, so that nothing falls due during a run.
const DAY: Delay = Delay::Far(HOUR_MS..25 * HOUR_MS);
const WEEK: Delay = Delay::Far(HOUR_MS..169 * HOUR_MS);

#[derive(Clone, Debug, PartialEq)]
pub enum Delay {
    /// The message asks for no delay. Its exchange is an ordinary one, except with the shim.
    None,
    /// The delay is drawn evenly from this range of milliseconds, and the run waits for the
    /// messages to arrive.
    Near(Range<u64>),
    /// The delay is drawn in the same way as a near one, but the run ends once the messages are
    /// accepted.
    Far(Range<u64>),
    /// All messages are due one second after the time for publishing is up.
    Burst,
    /// All messages are due at one instant, a day ahead.
    FarBurst,
}

/// The style says how a publisher learns that its messages are safe.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    Confirms,
    /// The publisher commits each window of messages.
    Transactions,
    /// The publisher uses confirms, and opens a new connection for each window.
    Reconnecting,
}

/// The follow-up is what a run does once its messages are accepted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FollowUp {
    Nothing,
    /// The run cancels nine messages in ten, by id.
    Cancel,
    /// The run kills the sidecar, starts it again, and measures the store's size.
    Restart,
    /// The run measures what the sidecar uses while it has nothing to do.
    Idle,
    /// The run imports, exports and searches the backlog, while the row's messages go on.
    Operate,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub name: &'static str,
    pub about: &'static str,
    pub contenders: &'static [Contender],
    /// Publishing ends after `messages` messages or `seconds` seconds, whichever comes first.
    pub messages: u64,
    pub seconds: f64,
    /// xdelay starts with this many pending messages. The other contenders start empty.
    pub backlog: u64,
    pub delay: Delay,
    /// Publishers send this many messages a second, regardless of confirms. Without a rate they
    /// send as fast as the window allows.
    pub rate: Option<f64>,
    /// Each connection has at most this many unconfirmed messages.
    pub window: usize,
    pub connections: usize,
    pub style: Style,
    pub body_bytes: usize,
    pub headers: usize,
    pub targets: u64,
    /// The targets are numbered, and this is the number of the first.
    pub first_target: u64,
    pub routing: Routing,
    pub tls: bool,
    pub slow_fsync: bool,
    /// If this is true, each message is a daily schedule.
    pub repeats: bool,
    /// xdelay starts with this many policies.
    pub policies: usize,
    pub follow_up: FollowUp,
}

const BASE: Row = Row {
    name: "",
    about: "",
    contenders: &[Gateway, Shim, Plugin, Broker],
    messages: 100_000,
    seconds: 60.0,
    backlog: 0,
    delay: Delay::Near(50..150),
    rate: None,
    window: 1000,
    connections: 1,
    style: Style::Confirms,
    body_bytes: 256,
    headers: 0,
    targets: 1,
    first_target: 0,
    routing: Routing::OneKey,
    tls: false,
    slow_fsync: false,
    repeats: false,
    policies: 0,
    follow_up: FollowUp::Nothing,
};

const ACCEPT: Row = Row {
    messages: u64::MAX,
    seconds: 4.0,
    delay: WEEK,
    ..BASE
};

const PACED: Row = Row {
    messages: u64::MAX,
    seconds: 10.0,
    backlog: 1_000_000,
    delay: SECONDS,
    ..BASE
};

/// These messages go on beside the requests of `POST /messages`.
pub const BESIDE_POSTS: Row = Row {
    seconds: f64::INFINITY,
    backlog: 0,
    rate: Some(2000.0),
    ..PACED
};

const DEEP: Row = Row {
    contenders: &[Gateway],
    backlog: 10_000_000,
    follow_up: FollowUp::Restart,
    ..ACCEPT
};

const UNDELAYED: Row = Row {
    contenders: &[Shim, Ordinary, Broker],
    messages: 150_000,
    delay: Delay::None,
    ..BASE
};

/// Each line is a name, a description, and what differs from the row named at its end.
macro_rules! rows {
    ($($name:literal, $about:literal, { $($field:ident: $value:expr,)* ..$base:ident };)*) => {
        &[$(Row { name: $name, about: $about, $($field: $value,)* ..$base }),*]
    };
}

const MAIN: &[Row] = rows! {
    "store", "the store alone, due over a day",
        { contenders: &[Store], messages: 1_000_000, delay: DAY, ..BASE };
    "intake", "the shim and the intake beside a quorum queue with a consumer, due over a day",
        { contenders: &[Shim, Intake, QuorumConsumed], delay: DAY, ..ACCEPT };
    "accept", "accepting with 1,000 unconfirmed, due over a week",
        { contenders: &[Gateway, Shim, Intake, Plugin, Broker, Quorum, Ttl, Ladder], ..ACCEPT };
    "accept-single", "accepting one at a time",
        { contenders: &[Gateway, Shim, Intake, Plugin, Quorum], window: 1, seconds: 2.0, ..ACCEPT };
    "end-to-end", "flat out from publisher to consumer, delays of 1 to 3 s",
        { contenders: &[Gateway, Shim, Intake, Plugin, Broker, Ttl, Ladder], messages: 300_000, delay: SECONDS, ..BASE };
    "end-to-end-short", "the same with delays of 50 to 150 ms",
        { contenders: &[Gateway, Shim, Intake, Plugin, Broker], ..BASE };
    "lateness-2k", "2,000 a second, delays of 1 to 3 s",
        { contenders: &[Gateway, Shim, Intake, Plugin, Broker], rate: Some(2000.0), ..PACED };
    "lateness-5k", "5,000 a second, delays of 1 to 3 s",
        { contenders: &[Gateway, Shim, Plugin, Broker], rate: Some(5000.0), ..PACED };
    "lateness", "10,000 a second, delays of 1 to 3 s",
        { contenders: &[Gateway, Shim, Intake, Plugin, Broker, Ttl, Ladder], rate: Some(10_000.0), ..PACED };
    "burst", "all due at one instant",
        { contenders: &[Gateway, Broker], messages: 1_000_000, seconds: 8.0, delay: Delay::Burst, ..BASE };
    "undelayed", "ordinary messages, flat out",
        { contenders: &[Gateway, Broker], ..UNDELAYED };
    "undelayed-paced", "ordinary messages, 500 a second",
        { contenders: &[Gateway, Broker], seconds: 3.0, rate: Some(500.0), delay: Delay::None, ..BASE };
};

const SHIM: &[Row] = rows! {
    "shim-direct", "ordinary messages, direct routing by one binding", { ..UNDELAYED };
    "shim-direct-10k", "ordinary messages, direct routing by 10,000 bindings",
        { routing: Routing::ManyKeys, ..UNDELAYED };
    "shim-topic-10k", "ordinary messages, topic routing by 10,000 bindings, half with wildcards",
        { routing: Routing::ManyTopics, ..UNDELAYED };
};

const SCHEDULING: &[Row] = rows! {
    "schedules", "100,000 schedules due at one instant, with 1M more pending",
        { contenders: &[Schedules, Gateway], backlog: 1_000_000, seconds: 5.0, delay: Delay::Burst, ..BASE };
    "policies-accept", "accepting with 1,000 policies and with none", { contenders: &[Policies, Gateway], ..ACCEPT };
    "policies-burst", "releasing with 1,000 policies and with none",
        { contenders: &[Policies, Gateway], messages: 200_000, seconds: 3.0, delay: Delay::Burst, ..BASE };
    "post-batches", "POST with 1,000 in each request on two connections, beside 2,000 a second that fall due",
        { contenders: &[Http], connections: 2, seconds: 5.0, ..BASE };
    "post-single", "POST with one in each request on 64 connections, beside the same",
        { contenders: &[Http], connections: 64, window: 1, seconds: 5.0, ..BASE };
};

const LARGE: &[Row] = rows! {
    "deep", "accepting on top of a backlog that is due over a week", { ..DEEP };
    "deep-instant", "accepting on top of a backlog that is due at one instant",
        { delay: Delay::FarBurst, ..DEEP };
    "operator", "import, export, lookups and ids, beside 2,000 a second with delays of 1 to 3 s",
        { backlog: 5_000_000, rate: Some(2000.0), seconds: 5.0, follow_up: FollowUp::Operate, ..PACED };
    "idle", "a minute with nothing to do", { backlog: 100_000, messages: 1, follow_up: FollowUp::Idle, ..DEEP };
};

const WIDE: &[Row] = rows! {
    "body-16", "bodies of 16 B", { body_bytes: 16, ..BASE };
    "body-4k", "bodies of 4 KiB", { body_bytes: 4 << 10, messages: 40_000, ..BASE };
    "body-64k", "bodies of 64 KiB", { body_bytes: 64 << 10, messages: 8000, window: 200, ..BASE };
    "body-8m", "bodies of 8 MiB", { body_bytes: 8 << 20, messages: 64, window: 4, ..BASE };
    "headers", "50 headers", { headers: 50, messages: 30_000, ..BASE };
    "connections", "1,000 publishing connections, with one unconfirmed each",
        { connections: 1000, window: 1, messages: 50_000, ..BASE };
    "reconnecting", "a connection for each message, eight at a time",
        { style: Style::Reconnecting, connections: 8, window: 1, messages: 2000, ..BASE };
    "keys", "a new routing key for each message, on a topic exchange", { routing: Routing::FreshKeys, ..BASE };
    "cancels", "an id on each message, and nine in ten cancelled",
        { contenders: &[Gateway], messages: 300_000, seconds: 8.0, delay: Delay::Burst, follow_up: FollowUp::Cancel, ..BASE };
    "transactions", "transactions of ten messages",
        { style: Style::Transactions, window: 10, messages: 30_000, ..BASE };
    "tls", "TLS on every connection", { tls: true, ..BASE };
    "slow-fsync", "each fsync of xdelay takes 5 ms longer", { slow_fsync: true, ..BASE };
    "targets", "10,000 target exchanges", { targets: 10_000, ..BASE };
};

const GROUPS: [(&str, &[Row]); 5] = [
    ("main", MAIN),
    ("shim", SHIM),
    ("scheduling", SCHEDULING),
    ("large", LARGE),
    ("wide", WIDE),
];

impl Delay {
    pub fn is_far(&self) -> bool {
        matches!(self, Self::Far(_) | Self::FarBurst)
    }
}

impl Row {
    /// Returns the workload that puts this row's backlog in place. The backlog shares the row's
    /// target, unless that may be an ordinary exchange.
    pub fn filling(&self) -> Self {
        let (first_target, routing) = match self.delay {
            Delay::None => (self.targets, Routing::OneKey),
            _ => (0, self.routing),
        };
        Self {
            first_target,
            routing,
            messages: self.backlog,
            seconds: f64::INFINITY,
            window: 4000,
            repeats: self.repeats,
            body_bytes: self.body_bytes,
            delay: Some(self.delay.clone())
                .filter(Delay::is_far)
                .unwrap_or(WEEK),
            ..BASE
        }
    }
}

pub fn select(names: &[String]) -> Result<Vec<Row>> {
    let mut selected = Vec::new();
    for name in names {
        let before = selected.len();
        for (group, rows) in GROUPS {
            let named = |row: &&Row| [row.name, group, "all"].contains(&&**name);
            selected.extend(rows.iter().filter(named).cloned());
        }
        ensure!(selected.len() > before, "no row is {name:?}\n\n{}", help());
    }
    Ok(selected)
}

pub fn help() -> String {
    let groups = GROUPS.map(|(group, rows)| {
        let line = |row: &Row| format!("  {:16} {}", row.name, row.about);
        format!("Rows in `{group}`:\n{}", rows.iter().map(line).join("\n"))
    });
    format!("{}\n\n`all` runs every row.", groups.join("\n\n"))
}
