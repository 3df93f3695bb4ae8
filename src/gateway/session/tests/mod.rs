//! Tests a session with a simulated client, broker and store, which take turns in a seeded order.

mod simulated_broker;
mod simulated_client;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{BufMut, BytesMut};
use fastrand::Rng;
use globset::GlobSet;

use super::channel::{ChannelState, Fence};
use super::permission_cache::PermissionCheck;
use super::*;
use crate::amqp::methods::{self, ExchangeMethod, MethodId, ReplyCode};
use crate::amqp::{Frame, FrameCodec, FrameKind, Properties, Publish, Value, put_content};
use crate::gateway::mark_cache::{LookupReason, MarkCache, MarkLookup, PublishTerms};
use crate::gateway::memory_budget::MemoryUse;
use crate::message::Invalid;
use simulated_broker::Broker;
use simulated_client::Client;

const FRAME_MAX: usize = 4096;
const DELAYED: &[u8] = b"later";
/// The simulated broker refuses a publish with this routing key.
const FORBIDDEN: &[u8] = b"forbidden";

/// The ground truth records what has really happened to each message, by the message's number.
#[derive(Default)]
struct GroundTruth {
    /// The session has submitted this many messages, and `durable` has those that are stored.
    submitted: usize,
    durable: Vec<u64>,
    /// The broker has enqueued these publishes, and has rejected those in `nacked`.
    enqueued: Vec<u64>,
    nacked: Vec<u64>,
}

struct Simulation {
    random: Rng,
    session: Session,
    client: Client,
    broker: Broker,
    truth: GroundTruth,
    commits: VecDeque<Vec<u64>>,
    now: Now,
}

/// This lookup has a mark only for [`DELAYED`], and never asks the broker.
struct OneMark;

impl MarkLookup for OneMark {
    fn is_marked(&self, target: &Target) -> bool {
        target.exchange.as_bytes() == DELAYED
    }

    fn is_shim_exchange(&self, _: &Target) -> bool {
        false
    }

    fn terms(&self, _: &Target) -> PublishTerms {
        PublishTerms::NONE
    }

    fn admit(&self, _: &Target, _: u64, _: u64) -> Result<(), Invalid> {
        Ok(())
    }

    fn needs_lookup(&self, _: &Target, _: LookupReason) -> bool {
        false
    }
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let now = Now {
            arrival_ms: 1_800_000_000_000,
            instant: Instant::now(),
        };
        let limits = Limits {
            max_message_bytes: 20_000,
            max_transaction_bytes: 1 << 20,
        };
        let marks = MarkCache::new(GlobSet::empty().into(), Arc::new(OneMark));
        Self {
            random: Rng::with_seed(seed),
            session: Session::new(limits, LoginPolicy::default(), marks, now),
            client: Client::new(),
            broker: Broker::new(),
            truth: GroundTruth::default(),
            commits: VecDeque::new(),
            now,
        }
    }

    /// Lets one party take one step. With `busy`, the client and the broker also start new work.
    fn step(&mut self, busy: bool) {
        let (random, session) = (&mut self.random, &mut self.session);
        let (reads_client, reads_broker) = session.wants_input();
        match random.u8(..12) {
            0 | 1 if busy => self.client.act(random),
            2 => self.broker.act(random, busy),
            3 if reads_client => {
                move_some_bytes(random, &mut self.client.out, &mut session.from_client.bytes)
            }
            4 if reads_broker => {
                move_some_bytes(random, &mut self.broker.out, &mut session.from_broker.bytes)
            }
            5 => {
                move_some_bytes(random, session.output().0, &mut self.client.unread);
                self.client.read(&self.truth);
            }
            6 => {
                move_some_bytes(random, session.output().1, &mut self.broker.unread);
                self.broker.read(&mut self.truth, &self.client, random);
            }
            7 => self.commits.extend(session.take_commit().map(|commit| {
                self.truth.submitted += commit.batch.len();
                commit.batch.messages().map(|it| number(&it.body)).collect()
            })),
            8 if !self.commits.is_empty() => {
                self.truth.durable.extend(self.commits.pop_front().unwrap());
                session.on_durable();
            }
            9 => session.on_health(match busy && random.u8(..8) == 0 {
                true => Health::Full,
                false => Health::Ready,
            }),
            10 => {
                self.now.instant += Duration::from_millis(random.u64(..20));
                for memory_use in [MemoryUse::Store, MemoryUse::Transaction] {
                    let is_used_up = busy && random.u8(..4) == 0;
                    session.on_memory_budget(memory_use, if is_used_up { 0 } else { usize::MAX });
                }
                session.on_tick(true);
            }
            _ => self.run_tasks(),
        }
        self.session.advance(self.now);
    }

    fn run_tasks(&mut self) {
        let session = &mut self.session;
        session.on_plugin_checked(false, self.now);
        let outcome = match session.take_task() {
            Some(ControlTask::CheckRelease(_, bytes)) => TaskOutcome::ReleaseAllowed(bytes),
            Some(ControlTask::ServeVhost(_)) => TaskOutcome::MarksAreCurrent,
            _ => return,
        };
        session.on_task_outcome(outcome, self.now);
    }

    /// Takes steps until all parties have finished the work that they have begun.
    fn settle(&mut self) {
        for _ in 0..100_000 {
            if self.is_quiet() {
                return;
            }
            self.step(false);
        }
        panic!("the session is stuck");
    }

    fn is_quiet(&self) -> bool {
        let session = &self.session;
        (self.client.has_all_replies() && self.broker.is_idle())
            && (session.from_client.waiting_frame.is_none()
                && session.from_broker.waiting_frame.is_none())
            && (session.connection.to_broker.len() == 0
                && session.connection.to_client.ready.is_empty())
            && session.connection.commits.last_unstored().is_none()
    }
}

/// Moves a random number of bytes, which may end in the middle of a frame.
fn move_some_bytes(random: &mut Rng, from: &mut Vec<u8>, to: &mut BytesMut) {
    let count = match random.bool() {
        true => from.len(),
        false => random.usize(..=from.len()),
    };
    to.extend_from_slice(&from[..count]);
    from.drain(..count);
}

fn next_frame(unread: &mut BytesMut) -> Option<Frame> {
    let frame_max = FRAME_MAX;
    FrameCodec { frame_max }.split(unread).unwrap()
}

/// Writes the content of message `number`, whose body starts with that number.
fn put_message(
    out: &mut Vec<u8>,
    channel: u16,
    number: u64,
    delay: Option<Value<'_>>,
    bytes: usize,
) {
    let mut properties = Properties::default();
    delay
        .into_iter()
        .for_each(|it| properties.headers.set("x-delay", it));
    let mut body = number.to_be_bytes().to_vec();
    body.resize(bytes.max(8), 0);
    put_content(out, channel, &properties.encode(), &body, FRAME_MAX);
}

fn number(body: &[u8]) -> u64 {
    u64::from_be_bytes(*body.first_chunk().unwrap())
}

fn put_tuning(out: &mut Vec<u8>, id: MethodId, channel_max: u16) {
    methods::put(out, 0, id, |out| {
        out.put_u16(channel_max);
        out.put_u32(FRAME_MAX as u32);
        out.put_u16(0);
    });
}

/// This guard prints the seed when an assertion fails.
struct SeedReporter(u64);

impl Drop for SeedReporter {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}", self.0);
        }
    }
}

/// The client and the broker check each frame on arrival, so a crash at any time would be safe.
#[test]
fn nothing_is_lost_early_or_confirmed_wrongly_in_any_order_of_events() {
    let (mut stored, mut intercepted, mut refused) = (0, 0, 0);
    for seed in 0..200 {
        let _seed = SeedReporter(seed);
        let mut world = Simulation::new(seed);
        (0..2000).for_each(|_| world.step(true));
        world.settle();
        world.client.close();
        world.settle();
        assert!(world.session.is_finished());
        assert_eq!(world.session.connection.buffered_bytes, 0);
        world.client.check_the_store(&world.truth);
        stored += world.truth.submitted;
        intercepted += world.broker.acked_early;
        refused += world.client.refusals;
    }
    assert!(
        stored > 2000 && intercepted > 200 && refused > 100,
        "{stored} {intercepted} {refused}"
    );
}

#[test]
fn garbage_from_a_client_ends_in_an_error_and_never_in_a_panic() {
    for seed in 0..1000 {
        let _seed = SeedReporter(seed);
        let mut world = Simulation::new(seed);
        (0..seed % 200).for_each(|_| world.step(true));
        (0..20).for_each(|_| world.client.act(&mut world.random));
        let mut bytes = std::mem::take(&mut world.client.out);
        bytes.truncate(2000);
        for _ in 0..bytes.len().min(3) {
            let place = world.random.usize(..bytes.len());
            bytes[place] = world.random.u8(..);
        }
        let session = &mut world.session;
        session.from_client.bytes.extend_from_slice(&bytes);
        session.advance(world.now);
        assert_eq!(session.is_closing(), session.connection.to_client.is_closed);
        assert!(!session.is_closing() || !session.take_report().0.is_empty());
    }
}

#[test]
fn a_store_that_does_not_answer_stops_the_reading() {
    let mut world = Simulation::new(0);
    world.client.open_plain_channel();
    world.settle();
    let mut read = 0;
    while world.session.wants_input().0 {
        world.client.publish_held(10_000);
        read += world.client.out.len();
        while !world.client.out.is_empty() && world.session.wants_input().0 {
            world.commits.clear();
            world.step(false);
        }
        assert!(read < 4 << 20, "it has read {read} bytes");
    }
}

#[test]
fn a_delay_waits_while_the_marks_may_be_out_of_date() {
    let mut world = Simulation::new(0);
    world.client.open_plain_channel();
    world.settle();
    let session = &mut world.session;
    session.on_marks(false, false);
    for (delay, passes) in [(None, true), (Some(Value::integer(5)), false)] {
        let mut out = Vec::new();
        Publish::to(b"unheard-of", b"key").put(&mut out, 1);
        put_message(&mut out, 1, 0, delay, 8);
        session.from_client.bytes.extend_from_slice(&out);
        session.advance(world.now);
        assert_eq!(std::mem::take(session.output().1) == out, passes);
    }
    assert!(matches!(session.take_task(), Some(ControlTask::AwaitMarks)));
    session.on_task_outcome(TaskOutcome::MarksAreCurrent, world.now);
    session.on_marks(true, true);
    session.advance(world.now);
    assert!(!session.output().1.is_empty());
}

#[test]
fn a_fence_clears_only_with_its_own_reply_which_the_client_never_gets() {
    let mut world = Simulation::new(0);
    world.client.open_plain_channel();
    world.settle();
    let (session, now) = (&mut world.session, world.now);
    let mut flow = Vec::new();
    methods::put(&mut flow, 1, methods::CHANNEL_FLOW, |out| out.push(1));
    let mut flow_ok = Vec::new();
    methods::put(&mut flow_ok, 1, methods::CHANNEL_FLOW_OK, |out| out.push(1));
    // The client's own `channel.flow` and a fence take turns, and none has its reply yet.
    for _ in 0..2 {
        session.from_client.bytes.extend_from_slice(&flow);
        session.advance(now);
        let channel = session.channels.get_mut(&1).unwrap();
        assert!(channel.await_fence(&mut session.connection).is_err());
    }
    assert_eq!(*session.output().1, flow.repeat(4));
    for reply in 1..=4 {
        session.from_broker.bytes.extend_from_slice(&flow_ok);
        session.advance(now);
        assert_eq!(session.channels[&1].fence == Fence::Clear, reply == 4);
    }
    assert_eq!(*session.output().0, flow_ok.repeat(2));
}

#[test]
fn replies_that_wait_behind_half_a_delivery_stop_the_reading() {
    let mut world = Simulation::new(0);
    world.client.open_plain_channel();
    world.settle();
    let session = &mut world.session;
    session.channels.get_mut(&1).unwrap().state = ChannelState::Refused;
    session.connection.to_client.begin_message();
    session.connection.to_client.ready = vec![0; 2 * BUFFER_BYTES_MAX + FRAME_MAX - 100];
    let mut closes = Vec::new();
    (0..100).for_each(|_| methods::put_normal_close(&mut closes, 1));
    session.from_client.bytes.extend_from_slice(&closes);
    session.advance(world.now);
    assert!(session.from_client.waiting_frame.is_some());
}

#[test]
fn a_publish_that_the_sidecar_could_not_release_is_refused_and_not_stored() {
    let mut world = Simulation::new(0);
    world.client.open_plain_channel();
    world.settle();
    let (session, broker) = (&mut world.session, &mut world.broker);
    let mut out = Vec::new();
    for key in [b"a", b"b"] {
        Publish::to(DELAYED, key).put(&mut out, 1);
        put_message(&mut out, 1, 0, Some(Value::integer(5)), 8);
    }
    session.from_client.bytes.extend_from_slice(&out);
    // The first refusal may be for the second publish, so the first publish is checked again alone.
    for _ in 0..2 {
        session.advance(world.now);
        assert!(session.take_report().0.is_empty());
        assert!(session.take_task().is_none(), "the client is checked first");
        broker.unread.extend(session.output().1.drain(..));
        broker.read(&mut world.truth, &world.client, &mut world.random);
        session.from_broker.bytes.extend(broker.out.drain(..));
        session.advance(world.now);
        let task = session.take_task();
        assert!(matches!(task, Some(ControlTask::CheckRelease(_, 8))));
        let refusal = ReplyCode::AccessRefused.because("no");
        session.on_task_outcome(TaskOutcome::Refused(refusal), world.now);
    }
    session.advance(world.now);
    assert_eq!(session.take_report().0[0].code, 403);
    assert!(session.take_commit().is_none());
}

#[test]
fn large_dry_runs_are_not_remembered_by_the_thousand() {
    let dry_run = |number: u8| crate::broker::DryRun {
        exchange: DELAYED.into(),
        routing_key: vec![number].into(),
        properties: vec![0; 100_000].into(),
    };
    let (mut permissions, now) = (permission_cache::Permissions::default(), Instant::now());
    for number in 0..100 {
        let check = PermissionCheck {
            body_bytes: 0,
            needed: vec![dry_run(number)],
            ahead: Vec::new(),
        };
        permissions.insert(check, now);
        assert!(permissions.allow(&[dry_run(number)], 0));
    }
    assert!(!permissions.allow(&[dry_run(0)], 0));
}

#[test]
fn no_reply_overtakes_a_held_message_on_its_way_to_the_disk() {
    let declare = ExchangeMethod::Declare(methods::Declare {
        name: DELAYED.into(),
        ..Default::default()
    });
    for is_task in [true, false] {
        let mut world = Simulation::new(0);
        world.client.open_plain_channel();
        world.settle();
        let session = &mut world.session;
        session.channels.get_mut(&1).unwrap().fence = Fence::Clear;
        session.connection.commits.add_bytes(1);
        let mut request = Vec::new();
        match is_task {
            true => declare.put(&mut request, 1),
            false => methods::put_without_fields(&mut request, 1, methods::CONFIRM_SELECT),
        }
        session.from_client.bytes.extend_from_slice(&request);
        session.advance(world.now);
        if session.take_task().is_some() {
            session.send_control_request(&ControlRequest::Change(declare.clone()));
        }
        assert!(session.output().1.is_empty());
        session.take_commit().unwrap();
        session.on_durable();
        assert!(!session.output().1.is_empty());
    }
}
