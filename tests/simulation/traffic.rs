//! This file generates the commands of publishers and operators, and keeps the simulated time.

use bytes::Bytes;
use fastrand::Rng;
use xdelay::message::{Envelope, Receipt, Target};
use xdelay::store::{Command, Mark, MessageKey, Record};

use crate::model::Model;
use crate::recurring_jobs::is_job;

pub const STORE_ID: u64 = 0x9e37_79b9_7f4a_7c15;
/// There are so few ids and routing keys that commands often meet on one.
const IDS: u32 = 5;
const ROUTING_KEYS: u32 = 3;

pub struct Traffic {
    pub rng: Rng,
    pub now_ms: u64,
    targets: Vec<Target>,
    published: u64,
}

impl Traffic {
    pub fn new(mut rng: Rng) -> Self {
        let targets = [("/", ""), ("/", "orders"), ("shop", "orders")];
        let targets = targets[..rng.usize(1..=3)].iter();
        Self {
            // The clock starts just ahead of a boundary that the slots of all levels share.
            now_ms: (53 << 35) - rng.u64(..20_000),
            targets: targets
                .map(|&(vhost, name)| Target::new(vhost, name))
                .collect(),
            published: 0,
            rng,
        }
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.rng.u32(..times) == 0
    }

    pub fn target(&mut self) -> Target {
        self.rng.choice(&self.targets).unwrap().clone()
    }

    /// Returns a time that is past, near, far, or at the edge of a slot on any level of the wheel.
    pub fn time(&mut self) -> u64 {
        let slot_ms = 1 << (5 * self.rng.u32(..8));
        match self.rng.u8(..8) {
            0 => self.now_ms - self.rng.u64(..100),
            1..=4 => self.now_ms + self.rng.u64(..3000),
            5 => self.now_ms + self.rng.u64(..slot_ms * 8),
            _ => (self.now_ms + 1).next_multiple_of(slot_ms) + self.rng.u64(..3) - 1,
        }
    }

    pub fn tick(&mut self) {
        self.now_ms = match self.rng.u8(..16) {
            0 => self.now_ms - self.rng.u64(..10_000),
            1 => self.time(),
            _ => self.now_ms + self.rng.u64(..1500),
        };
    }

    /// Returns a random key, which is mostly that of a pending message.
    pub fn key(&mut self, model: &Model) -> MessageKey {
        match self.rng.bool() {
            true => MessageKey::Receipt(self.receipt(model)),
            false => MessageKey::Id(self.target(), self.id(ROUTING_KEYS), self.id(IDS)),
        }
    }

    pub fn command(&mut self, model: &Model) -> Command {
        match self.rng.u8(..20) {
            0..=2 => Command::Cancel(self.key(model)),
            3 => Command::Purge(self.receipt(model)),
            4..=6 => Command::Reschedule {
                receipt: self.receipt(model),
                due_ms: if self.rng.bool() {
                    self.now_ms
                } else {
                    self.time()
                },
            },
            7 => Command::Restore {
                record: self.any_record(),
                body: self.body(),
                receipt: match self.rng.bool() {
                    true => self.receipt(model),
                    false => self.unused_receipt(),
                },
                in_doubt: self.one_in(4),
            },
            8 => {
                let (target, routing_type) = (self.target(), self.id(3));
                match self.rng.u8(..3) {
                    0 => Command::set(&target, Mark { routing_type }),
                    1 => Command::set_if_absent(&target, Mark { routing_type }),
                    _ => Command::clear::<Mark>(&target),
                }
            }
            _ => Command::Schedule {
                record: self.any_record(),
                body: self.body(),
                keep_existing: self.one_in(3),
                receipt: None,
            },
        }
    }

    /// Schedules enough messages to overfill a run or a slot, spread over a millisecond or up to
    /// years.
    pub fn burst(&mut self) -> Vec<Command> {
        let (target, width_ms) = (self.target(), 1 << (5 * self.rng.u32(..8)));
        let (first_ms, naming) = (self.time() - width_ms.min(1024) / 2, self.rng.u8(..4));
        let count = self.rng.choice([250, 250, 900, 3300]).unwrap();
        let schedule = |_| {
            let due_ms = first_ms + self.rng.u64(..width_ms);
            let name = match naming {
                0 => (self.id(1), Some(self.id(10_000))),
                1 => (self.id(10_000), Some(self.id(1))),
                _ => (self.id(1), None),
            };
            Command::Schedule {
                record: self.record(target.clone(), due_ms, name),
                body: Bytes::new(),
                keep_existing: false,
                receipt: None,
            }
        };
        (0..count).map(schedule).collect()
    }

    fn any_record(&mut self) -> Record {
        let (target, due_ms) = (self.target(), self.time());
        let name = (self.id(ROUTING_KEYS), self.rng.bool().then(|| self.id(IDS)));
        self.record(target, due_ms, name)
    }

    fn body(&mut self) -> Bytes {
        let size = match self.rng.u16(..2000) {
            // This body makes a journal file grow.
            0 => 1 << 20,
            1..10 => self.rng.usize(..100_000),
            10..200 => self.rng.usize(..20_000),
            // The store keeps a body apart from its row from about this size on.
            200..240 => self.rng.usize(4060..4068),
            _ => self.rng.usize(..300),
        };
        vec![self.rng.u8(..); size].into()
    }

    pub fn record(
        &mut self,
        target: Target,
        due_ms: u64,
        (routing_key, id): (Bytes, Option<Bytes>),
    ) -> Record {
        self.published += 1;
        let envelope = Envelope {
            routing_key,
            properties: self.published.to_be_bytes().to_vec().into(),
            ..Envelope::default()
        };
        Record {
            target,
            due_ms,
            id,
            envelope: envelope.encode(),
        }
    }

    fn id(&mut self, choices: u32) -> Bytes {
        self.rng.u32(..choices).to_string().into()
    }

    /// Operators leave the jobs alone, so that nothing excuses the end of one.
    fn receipt(&mut self, model: &Model) -> Receipt {
        let index = self.rng.usize(..=model.owed.len());
        let message = model.owed.values().nth(index);
        let receipt = message
            .filter(|it| !is_job(&it.record))
            .and_then(|it| it.receipt);
        receipt.unwrap_or_else(|| self.unused_receipt())
    }

    /// Returns a receipt from another store, or from a later state of this one.
    fn unused_receipt(&mut self) -> Receipt {
        Receipt {
            origin: STORE_ID + self.rng.u64(..2),
            number: self.rng.u64(1 << 40..1 << 60),
        }
    }
}
