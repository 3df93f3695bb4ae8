//! Builds the messages of a run. A body starts with the message's number and the microsecond at
//! which it is due.

use std::io::Write;
use std::sync::LazyLock;
use std::time::SystemTime;

use xdelay::amqp::{Properties, Property, Publish, Value};
use xdelay::broker::Channel;
use xdelay::message::rule;
use xdelay::names::INTAKE;

use crate::contender::{Contender, LADDER_LEVELS, WAITING, ladder_level, target};
use crate::routing::{KEY, Routing};
use crate::workloads::{Delay, FollowUp, Row};

/// These placeholders stand in the encoded properties for the values that differ from message to
/// message.
const DELAY_SLOT: &[u8; 8] = b"<delay >";
const ID_SLOT: &[u8; 8] = b"<id    >";
const TTL_SLOT: &[u8; 10] = b"<ttl     >";

const ZONE: &str = "Europe/Berlin";

static HEADER_NAMES: LazyLock<Vec<String>> =
    LazyLock::new(|| (0..100).map(|index| format!("header-{index}")).collect());

/// A template is one message that is encoded once, and then patched for each publish.
#[derive(Clone)]
pub struct MessageTemplate {
    contender: Contender,
    row: Row,
    /// The messages of a burst are all due at this time.
    instant_ms: u64,
    random: fastrand::Rng,
    exchange: String,
    key: Vec<u8>,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
    delay_at: Option<usize>,
    id_at: Option<usize>,
    ttl_at: Option<usize>,
}

pub fn now_us() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.as_micros() as u64
}

/// Returns the number and the due time of a message that has arrived.
pub fn read(body: &[u8]) -> Option<(u64, u64)> {
    let [number, due_us] = body.as_chunks().0.first_chunk()?.map(u64::from_be_bytes);
    Some((number, due_us))
}

impl MessageTemplate {
    pub fn new(contender: Contender, row: &Row, instant_ms: u64) -> Self {
        let exchange = target(row.first_target);
        let mut properties = Properties::default();
        properties.set(Property::DeliveryMode, &[2]);
        let headers = &mut properties.headers;
        for name in &HEADER_NAMES[..row.headers] {
            headers.set(name, Value::text(b"a value of some length"));
        }
        if row.repeats {
            let time = rule::in_zone(instant_ms, Some(ZONE)).unwrap_or_default();
            let daily = time.strftime("%-S %-M %-H * * *").to_string();
            headers.set("x-delay-repeat", Value::text(daily.into_bytes()));
            headers.set("x-delay-timezone", ZONE.into());
        }
        if row.repeats || matches!(row.follow_up, FollowUp::Cancel | FollowUp::Operate) {
            headers.set("x-delay-id", Value::new(b'l', ID_SLOT));
        }
        if contender == Contender::Intake {
            headers.set("x-delay-exchange", Value::text(exchange.as_bytes()));
        }
        let slot = Value::new(b'l', DELAY_SLOT);
        match (contender, &row.delay) {
            (_, Delay::None) | (Contender::Ladder, _) => {}
            (Contender::Ttl, _) => properties.set(Property::Expiration, TTL_SLOT),
            (_, Delay::Burst | Delay::FarBurst) if contender.is_xdelay() => {
                headers.set("x-delay-until", Value::integer(instant_ms as i64));
            }
            // A contender without delays sends the header too, so that the messages have the same
            // size.
            _ => headers.set("x-delay", slot),
        }
        let properties = properties.encode();
        let place = |slot: &[u8]| memchr::memmem::find(&properties, slot);
        let mut random = fastrand::Rng::new();
        let mut body = vec![0; row.body_bytes];
        random.fill(&mut body);
        let (exchange, key) = match contender {
            Contender::Intake => (INTAKE.into(), KEY),
            Contender::Ttl => (String::new(), WAITING),
            _ => (exchange, KEY),
        };
        Self {
            delay_at: place(DELAY_SLOT),
            id_at: place(ID_SLOT),
            ttl_at: place(TTL_SLOT),
            contender,
            row: row.clone(),
            instant_ms,
            random,
            exchange,
            key: key.into(),
            properties,
            body,
        }
    }

    /// Turns the template into one that cancels a message's id.
    pub fn into_cancel(self) -> Self {
        let mut properties = Properties::default();
        let headers = &mut properties.headers;
        headers.set("x-delay-cancel", Value::new(b'l', ID_SLOT));
        headers.set("x-delay-exchange", Value::text(target(0).into_bytes()));
        let properties = properties.encode();
        Self {
            id_at: memchr::memmem::find(&properties, ID_SLOT),
            delay_at: None,
            properties,
            body: vec![0; 16],
            ..self
        }
    }

    /// Patches the template into the message with this number, sent now. Returns its due time.
    pub fn fill_in(&mut self, number: u64) -> u64 {
        let now_us = now_us();
        let mut delay_ms = match &self.row.delay {
            Delay::None => 0,
            Delay::Near(range) | Delay::Far(range) => {
                // The message's number is the seed, so that every contender gets the same delays.
                self.random.seed(number);
                self.random.u64(range.clone())
            }
            Delay::Burst | Delay::FarBurst => self.instant_ms.saturating_sub(now_us / 1000),
        };
        if self.contender == Contender::Ladder {
            delay_ms = delay_ms.next_multiple_of(1000).max(1000);
            self.address_ladder(delay_ms / 1000);
        } else if self.row.routing != Routing::OneKey {
            self.key.clear();
            self.row.routing.write_key(number, &mut self.key);
        } else if self.row.targets > 1 && self.contender != Contender::Intake {
            self.exchange = target(number % self.row.targets);
        }
        for (at, value) in [(self.delay_at, delay_ms), (self.id_at, number)] {
            at.inspect(|&at| self.properties[at..at + 8].copy_from_slice(&value.to_be_bytes()));
        }
        if let Some(at) = self.ttl_at {
            let _ = write!(&mut self.properties[at..], "{delay_ms:010}");
        }
        let due_us = match self.row.delay {
            _ if !self.contender.delays() => now_us,
            Delay::Burst | Delay::FarBurst => self.instant_ms * 1000,
            _ => now_us + delay_ms * 1000,
        };
        self.body[..8].copy_from_slice(&number.to_be_bytes());
        self.body[8..16].copy_from_slice(&due_us.to_be_bytes());
        due_us
    }

    pub fn publish(&self, channel: &mut Channel) {
        let publish = Publish::to(self.exchange.as_bytes(), &self.key);
        channel.publish(publish, &self.properties, &self.body);
    }

    /// Addresses the message to the level of the highest bit of its delay, which saves the broker
    /// the levels above.
    fn address_ladder(&mut self, seconds: u64) {
        self.exchange = ladder_level(seconds.ilog2());
        self.key.clear();
        for level in (0..LADDER_LEVELS).rev() {
            self.key.extend([b'0' + (seconds >> level & 1) as u8, b'.']);
        }
        self.key.extend(KEY.as_bytes());
    }
}
