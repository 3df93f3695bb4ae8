//! Feeds a gateway session any frames from either peer, and events in any order. The session must
//! never panic, and must send only whole frames.

#![no_main]

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use globset::GlobSet;
use xdelay::amqp::{Close, FrameCodec, FrameKind, Properties, Property, Value};
use xdelay::amqp::{put_content, put_frame};
use xdelay::gateway::mark_cache::{LookupReason, MarkCache, MarkLookup, PublishTerms};
use xdelay::gateway::session::{ControlTask, Limits, LoginPolicy, Now, Session, TaskOutcome};
use xdelay::message::{Invalid, Target};
use xdelay::store::Health;

const TUNING: &[u8] = b"\0\x08\0\0\x10\0\0\x0a";
/// This tuple says whether the client sends the method, and has its class, its id and its fields.
type Method = (bool, [u8; 2], &'static [u8]);
const HANDSHAKE: [Method; 6] = [
    (false, [10, 10], b"\0\x09\0\0\0\0\0\0\0\x05PLAIN\0\0\0\0"),
    (true, [10, 11], b"\0\0\0\0\x05PLAIN\0\0\0\x04\0a\0b\0"),
    (false, [10, 30], TUNING),
    (true, [10, 31], TUNING),
    (true, [10, 40], b"\x01/\0\0"),
    (false, [10, 41], b"\0"),
];
/// These methods are well formed, so that the fuzzer gets past the parsers.
const METHODS: [Method; 24] = [
    (true, [20, 10], b"\0"),
    (true, [85, 10], b"\0"),
    (true, [90, 10], b""),
    (true, [90, 20], b""),
    (true, [90, 30], b""),
    (true, [60, 40], b"\0\0\x05later\x01k\0"),
    (true, [60, 20], b"\0\0\x01q\x01c\0\0\0\0\0"),
    (true, [60, 70], b"\0\0\x01q\0"),
    (true, [60, 80], b"\0\0\0\0\0\0\0\x01\x01"),
    (
        true,
        [40, 10],
        b"\0\0\x05later\x11x-delayed-message\0\0\0\0\0",
    ),
    (true, [20, 40], b"\0\xc8\0\0\0\0\0"),
    (true, [20, 41], b""),
    (false, [60, 21], b"\x01c"),
    (false, [60, 60], b"\x01c\0\0\0\0\0\0\0\x01\0\x05later\x01k"),
    (
        false,
        [60, 71],
        b"\0\0\0\0\0\0\0\x01\0\x05later\x01k\0\0\0\0",
    ),
    (false, [60, 80], b"\0\0\0\0\0\0\0\x01\x01"),
    (false, [90, 21], b""),
    (false, [20, 21], b"\x01"),
    (false, [20, 40], b"\x01\x96\0\0\0\0\0"),
    (false, [20, 41], b""),
    (false, [20, 11], b"\0\0\0\0"),
    (false, [90, 31], b""),
    (
        true,
        [60, 20],
        b"\0\0\x15amq.rabbitmq.reply-to\x01r\x02\0\0\0\0",
    ),
    (false, [60, 50], b"\x01\x38\0\0\x13amq.xdelay.reply-to"),
];

// The byte 0xff separates steps. Each step is an action, a number that varies it, and any bytes.
libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let mut driver = Driver::new();
    if script.first().is_some_and(|&byte| byte != 0) {
        for method in HANDSHAKE {
            driver.method(method, 0);
        }
        driver.method(METHODS[0], 1);
    }
    for step in script.split(|&byte| byte == 0xff) {
        if let [action, number, bytes @ ..] = step {
            driver.step(*action, *number, bytes);
        }
    }
});

struct Driver {
    session: Session,
    now: Now,
    commits: usize,
}

/// The exchange `later` has a mark, and every other one is looked up.
struct OneMark;

impl MarkLookup for OneMark {
    fn is_marked(&self, target: &Target) -> bool {
        &*target.exchange == "later"
    }

    fn terms(&self, _: &Target) -> PublishTerms {
        PublishTerms::NONE
    }

    fn admit(&self, _: &Target, _: u64, _: u64) -> Result<(), Invalid> {
        Ok(())
    }

    fn is_shim_exchange(&self, _: &Target) -> bool {
        false
    }

    fn needs_lookup(&self, _: &Target, _: LookupReason) -> bool {
        true
    }
}

impl Driver {
    fn new() -> Self {
        let limits = Limits {
            max_message_bytes: 200,
            max_transaction_bytes: 2000,
        };
        let marks = MarkCache::new(GlobSet::empty().into(), Arc::new(OneMark));
        let login_policy = LoginPolicy {
            local_users: Some(vec!["guest".into()]),
        };
        let now = Now {
            arrival_ms: 1_800_000_000_000,
            instant: Instant::now(),
        };
        Self {
            session: Session::new(limits, login_policy, marks, now),
            now,
            commits: 0,
        }
    }

    fn step(&mut self, action: u8, number: u8, bytes: &[u8]) {
        let (from_client, channel) = (
            number & 1 == 0,
            [1, 1, 2, 0, u16::MAX][usize::from(number >> 1) % 5],
        );
        let mut out = Vec::new();
        match action % 37 {
            index @ 0..20 => return self.method(METHODS[usize::from(index)], channel),
            index @ 32..36 => return self.method(METHODS[usize::from(index - 12)], channel),
            36 => {
                let mut properties = Properties::default();
                properties.headers.set("x-delay", Value::integer(1000));
                properties.set(Property::ReplyTo, b"amq.rabbitmq.reply-to");
                put_content(&mut out, channel, &properties.encode(), bytes, 16);
            }
            index @ 20..23 => {
                let kind = [FrameKind::Method, FrameKind::Header, FrameKind::Body];
                put_frame(&mut out, kind[usize::from(index - 20)], channel, |it| {
                    it.extend(bytes)
                });
            }
            23 => out.extend(bytes),
            24..27 => {
                let mut properties = Properties::default();
                let name = ["x-delay", "x-delay-cancel", "other"][usize::from(action % 37 - 24)];
                properties.headers.set(name, Value::text(bytes));
                put_content(&mut out, channel, &properties.encode(), bytes, 16);
            }
            27 if self.commits > 0 => {
                self.commits -= 1;
                self.session.on_durable();
            }
            28 if from_client => self.session.on_health(Health::Full),
            28 => self.session.on_health(Health::Ready),
            29 => self.session.on_marks(from_client, channel == 1),
            30 if number == 0 => self.session.stop(),
            30 => self.now.instant += Duration::from_millis(u64::from(number) * 20),
            _ => self.run_task(number),
        }
        self.feed(from_client, &out);
    }

    fn run_task(&mut self, number: u8) {
        let refusal = Close {
            code: 403,
            text: "no".into(),
        };
        let outcome = match (self.session.take_task(), number % 4) {
            (None, _) => return self.session.on_plugin_checked(number == 0, self.now),
            (Some(ControlTask::AwaitMarks | ControlTask::ServeVhost(_)), _)
            | (Some(ControlTask::LookUpMark(..)), 2..)
            | (Some(ControlTask::LookUpMark(_, Some(_))), 1) => TaskOutcome::MarksAreCurrent,
            (_, 0) => TaskOutcome::Refused(refusal),
            (Some(ControlTask::CheckRelease(_, bytes)), _) => TaskOutcome::ReleaseAllowed(bytes),
            (_, 1) => TaskOutcome::Forward,
            _ => TaskOutcome::Changed,
        };
        self.session.on_task_outcome(outcome, self.now);
    }

    fn method(&mut self, (from_client, [class, method], fields): Method, channel: u16) {
        let (mut out, payload) = (Vec::new(), [&[0, class, 0, method], fields].concat());
        put_frame(&mut out, FrameKind::Method, channel, |it| {
            it.extend(payload)
        });
        self.feed(from_client, &out);
    }

    fn feed(&mut self, from_client: bool, bytes: &[u8]) {
        let session = &mut self.session;
        match from_client {
            true => session.from_client.bytes.extend_from_slice(bytes),
            false => session.from_broker.bytes.extend_from_slice(bytes),
        }
        session.advance(self.now);
        self.commits += usize::from(session.take_commit().is_some());
        let (to_client, to_broker) = session.output();
        for output in [to_client, to_broker] {
            let mut frames = BytesMut::from(&std::mem::take(output)[..]);
            let frame_max = usize::MAX;
            while (FrameCodec { frame_max })
                .split(&mut frames)
                .unwrap()
                .is_some()
            {}
            assert!(frames.is_empty());
        }
    }
}
