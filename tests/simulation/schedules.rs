//! This file runs schedules on the real store through crashes, failed releases, repeated publishes
//! and cancels. No run may be missing, be early, drift, or have two receipts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use fastrand::Rng;
use xdelay::message::rule::Rule;
use xdelay::message::{Envelope, Missed, Reason, Receipt, Repeat, Target};
use xdelay::release::retry::{self, ReleaseError};
use xdelay::store::local::{Engine, Error};
use xdelay::store::{ClaimRequest, Command, Loaded, MessageKey, Outcome, Record, Stored};

use crate::disk::{Disk, Fault};

const START_MS: u64 = 1_800_000_000_000;
const PERIOD_MS: u64 = 1000;
const SCHEDULES: u8 = 4;
/// This schedule is cancelled at some point, and the others go on to the end.
const CANCELLED: u8 = 0;

struct World {
    rng: Rng,
    disk: Disk,
    now_ms: u64,
    /// Each claimed run has a flag that says whether it has reached the broker.
    in_flight: Vec<(Stored, bool)>,
    /// These maps are keyed by schedule and run.
    receipts: BTreeMap<(u8, u64), Receipt>,
    delivered: BTreeSet<(u8, u64)>,
    is_cancelling: bool,
    /// Once the cancel is answered, no run may be claimed that has not been claimed before.
    is_cancelled: bool,
}

/// Returns the runs that were delivered, and the crashes.
pub fn simulate(seed: u64) -> (usize, usize) {
    let mut rng = Rng::with_seed(seed);
    let mut world = World {
        disk: Disk::new(rng.fork()),
        rng,
        now_ms: START_MS,
        in_flight: Vec::new(),
        receipts: BTreeMap::new(),
        delivered: BTreeSet::new(),
        is_cancelling: false,
        is_cancelled: false,
    };
    let engine = world.start().unwrap();
    let publishes = Vec::from_iter((0..SCHEDULES).map(|it| world.publish(it)));
    engine.commit(publishes).unwrap();
    drop(engine);
    world.disk.recover();
    let mut crashes = 0;
    for _ in 0..8 {
        let fault = world.rng.choice([
            Fault::PowerCut,
            Fault::PowerCut,
            Fault::Kill,
            Fault::WriteError,
        ]);
        world
            .disk
            .plan(fault.map(|it| (it, world.rng.usize(..100))));
        let life = world
            .start()
            .and_then(|it| (0..150).try_for_each(|_| world.step(&it)));
        assert!(life.is_ok() || world.disk.has_struck(), "{life:?}");
        crashes += usize::from(world.disk.recover().is_some());
    }
    world.disk.plan(None);
    world.drain();
    (world.delivered.len(), crashes)
}

fn target() -> Target {
    Target::new("/", "jobs")
}

fn id(schedule: u8) -> Bytes {
    vec![schedule].into()
}

impl World {
    fn start(&mut self) -> Result<Arc<Engine>, Error> {
        self.in_flight.clear();
        let journals = [1, 2].map(|number| Box::new(self.disk.file(number)) as _);
        Engine::open(self.disk.file(0), journals, 1, 1).map(Arc::new)
    }

    fn step(&mut self, engine: &Arc<Engine>) -> Result<(), Error> {
        match self.rng.u8(..20) {
            0..3 => self.now_ms += self.rng.u64(..1500),
            3..8 => self.release(engine)?,
            8..13 => {
                let count = self.rng.usize(..=self.in_flight.len());
                self.settle(engine, count, true)?;
            }
            13..16 => {
                let schedule = self.rng.u8(u8::from(self.is_cancelling)..SCHEDULES);
                let publish = self.publish(schedule);
                let outcomes = self.commit(engine, vec![publish])?;
                assert!(
                    matches!(outcomes[0], Outcome::Continued(_, Some(_))),
                    "{outcomes:?}"
                );
            }
            16 if self.is_cancelling || self.rng.u8(..10) == 0 => self.cancel(engine)?,
            17 => engine.freeze()?,
            18 => engine.checkpoint()?,
            _ => engine.end_lease()?,
        }
        Ok(())
    }

    /// Releases until every schedule has caught up, and checks that none has ended or lacks a run.
    fn drain(&mut self) {
        let engine = self.start().unwrap();
        self.cancel(&engine).unwrap();
        self.now_ms += 10 * PERIOD_MS;
        while self.release(&engine).is_ok() && !self.in_flight.is_empty() {
            self.settle(&engine, self.in_flight.len(), false).unwrap();
        }
        let last_run = (self.now_ms - START_MS) / PERIOD_MS;
        for schedule in 1..SCHEDULES {
            let missing = (1..=last_run).find(|&run| !self.delivered.contains(&(schedule, run)));
            assert_eq!(missing, None, "a run of schedule {schedule} is missing");
        }
        assert_eq!(engine.totals().0, u64::from(SCHEDULES) - 1);
    }

    /// Returns a publish of the schedule, with a body that is sometimes stored apart.
    fn publish(&mut self, schedule: u8) -> Command {
        let planned_ms = self.now_ms + PERIOD_MS;
        let repeat = Repeat {
            rule: Rule::EveryMs(PERIOD_MS),
            zone: None,
            times: None,
            until_ms: None,
            missed: Missed::All,
            spread_ms: Some(0),
            since_ms: self.now_ms,
            not_before_ms: None,
            delivery: None,
            planned_ms,
        };
        let (run, repeat) = (Some(1), Some(repeat.into()));
        let envelope = Envelope {
            run,
            repeat,
            ..Envelope::default()
        }
        .encode();
        Command::Schedule {
            record: Record {
                target: target(),
                due_ms: planned_ms,
                id: Some(id(schedule)),
                envelope,
            },
            body: vec![schedule; self.rng.choice([1, 100, 10_000]).unwrap()].into(),
            keep_existing: false,
            receipt: None,
        }
    }

    fn cancel(&mut self, engine: &Arc<Engine>) -> Result<(), Error> {
        self.is_cancelling = true;
        let cancel = Command::Cancel(MessageKey::Id(target(), "".into(), id(CANCELLED)));
        let outcomes = self.commit(engine, vec![cancel])?;
        assert!(
            matches!(outcomes[0], Outcome::Removed(..) | Outcome::Missing),
            "{outcomes:?}"
        );
        self.is_cancelled = true;
        Ok(())
    }

    fn claim_request(&mut self) -> ClaimRequest {
        ClaimRequest {
            target: target(),
            now_ms: self.now_ms,
            max_messages: self.rng.usize(1..5),
            max_bytes: usize::MAX,
        }
    }

    fn release(&mut self, engine: &Engine) -> Result<(), Error> {
        engine.renew_lease(self.now_ms)?;
        let claimed = engine.claim(&self.claim_request())?.unwrap();
        self.send(claimed.messages);
        Ok(())
    }

    /// Commits, while a claim tries to take what is not durable yet.
    fn commit(
        &mut self,
        engine: &Arc<Engine>,
        commands: Vec<Command>,
    ) -> Result<Vec<Outcome>, Error> {
        let (sender, raced) = mpsc::channel();
        let (racer, claim) = (engine.clone(), self.claim_request());
        self.disk.during_write(Some(Box::new(move || {
            sender.send(racer.claim(&claim)).unwrap()
        })));
        let outcomes = engine.commit(commands);
        self.disk.during_write(None);
        if let Ok(claimed) = raced.try_recv() {
            self.send(claimed?.unwrap_or_default().messages);
        }
        outcomes
    }

    fn send(&mut self, claimed: Vec<Loaded>) {
        for Loaded { stored, body } in claimed {
            let envelope = Envelope::decode(&stored.record.envelope).unwrap();
            let key @ (schedule, run) = (body[0], envelope.run.unwrap());
            assert!(
                body.iter().all(|it| *it == schedule) && [1, 100, 10_000].contains(&body.len())
            );
            let due_ms = envelope.first_due_ms(stored.record.due_ms);
            assert_eq!(due_ms, START_MS + run * PERIOD_MS, "a run has drifted");
            assert!(due_ms <= self.now_ms, "a run is early");
            let is_over = self.is_cancelled && schedule == CANCELLED;
            assert!(
                !is_over || self.receipts.contains_key(&key),
                "a run came after its cancel"
            );
            let receipt = *self.receipts.entry(key).or_insert(stored.receipt);
            assert_eq!(receipt, stored.receipt, "the run {key:?} has two receipts");
            let arrives = self.rng.u8(..5) > 0;
            self.delivered.extend(arrives.then_some(key));
            self.in_flight.push((stored, arrives));
        }
    }

    /// Tells the store how the first `count` releases ended, as a lane does.
    fn settle(&mut self, engine: &Arc<Engine>, count: usize, may_defer: bool) -> Result<(), Error> {
        let mut commands = Vec::new();
        for (
            Stored {
                sequence,
                record,
                body_bytes,
                ..
            },
            arrived,
        ) in self.in_flight.drain(..count)
        {
            let (alone, next) = retry::part_from_schedule(record, true, self.now_ms, 0);
            let error = ReleaseError::new(Reason::Unroutable, "no route");
            let mut record = retry::after_failure(alone, error, u32::MAX, self.now_ms).unwrap();
            record.due_ms = self.now_ms + 500;
            let in_doubt = false;
            commands.push(match (arrived, next) {
                (true, Some(next)) => Command::EndRun {
                    sequence,
                    next,
                    body_bytes,
                    failed: None,
                },
                (true, None) => Command::Done { sequence },
                _ if !may_defer || self.rng.bool() => Command::Unclaim { sequence, in_doubt },
                (_, Some(next)) => Command::EndRun {
                    sequence,
                    next,
                    body_bytes,
                    failed: Some(Box::new((record, in_doubt))),
                },
                (_, None) => Command::Defer {
                    sequence,
                    record,
                    in_doubt,
                },
            });
        }
        self.commit(engine, commands).map(drop)
    }
}
