//! This file runs the real store between simulated publishers, consumers, broker, clock and disk.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, mpsc};

use fastrand::Rng;
use xdelay::message::{Reason, Receipt};
use xdelay::release::retry::{self, ReleaseError};
use xdelay::store::local::{Engine, Error};
use xdelay::store::{ClaimRequest, ClaimedBatch, Command, Loaded, Outcome, Stored};

use crate::disk::{self, Disk};
use crate::model::{Delivered, Model, Verdict, serial};
use crate::reads;
use crate::recurring_jobs::{Jobs, is_job};
use crate::traffic::{STORE_ID, Traffic};

/// A crash may put in doubt what is due up to this long after the last claim.
const LEASE_MS: u64 = 2000;
const SECRET: u128 = 0x243f_6a88_85a3_08d3_1319_8a2e_0370_7344;

pub struct World {
    pub disk: Disk,
    pub traffic: Traffic,
    pub totals: Totals,
    model: Model,
    /// A failed commit may have lasted in spite of the error, and then one of these models is the
    /// true one.
    alternatives: Vec<Model>,
    jobs: Jobs,
    /// These messages are claimed and published, with no reply from the broker yet.
    in_flight: Vec<Stored>,
    /// These two sets hold serials, which is how the broker and the publishers know messages.
    delivered: Delivered,
    cancelled: HashSet<u64>,
    receipts: HashMap<Receipt, u64>,
    /// This run of the sidecar may leave messages in doubt up to this due time.
    doubt_until_ms: u64,
    bursts_left: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub crashes: u64,
    pub commands: u64,
    pub deliveries: u64,
    pub duplicates: u64,
    pub cancels: u64,
    pub job_runs: u64,
    /// This counts the runs of jobs that were published while the run before was still owed.
    pub runs_behind_unconfirmed: u64,
    /// This counts the retries and reschedules of messages whose bodies are larger than a page.
    pub large_bodies_moved: u64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let disk = Disk::new(rng.fork());
        let mut traffic = Traffic::new(rng);
        Self {
            disk,
            bursts_left: if seed % 8 == 7 { 3 } else { 0 },
            jobs: Jobs::new(&mut traffic),
            traffic,
            totals: Totals::default(),
            model: Model::default(),
            alternatives: Vec::new(),
            in_flight: Vec::new(),
            delivered: HashSet::new(),
            cancelled: HashSet::new(),
            receipts: HashMap::new(),
            doubt_until_ms: 0,
        }
    }

    /// Runs the sidecar up to the planned fault, or else for `steps` steps and a clean stop.
    pub fn live(&mut self, fault: Option<(disk::Fault, usize)>, steps: usize) {
        self.disk.plan(fault);
        let result = self.start().and_then(|engine| {
            (0..steps).try_for_each(|_| self.step(&engine))?;
            self.settle(&engine, self.in_flight.len())?;
            self.end_lease(&engine)
        });
        if let Err(error) = result {
            let caused = self.disk.has_struck() && !matches!(error, Error::Damaged(_));
            assert!(caused, "the store needs a manual step: {error}");
        }
        self.totals.crashes += u64::from(self.disk.recover().is_some());
    }

    /// Releases everything without faults. The wake queue alone has to lead to every message that
    /// is left, and every job has to run a few times more.
    pub fn drain(&mut self) -> Result<(), Error> {
        self.disk.plan(None);
        let engine = self.start()?;
        self.jobs.stop_after(3);
        while !self.model.owed.is_empty() || self.jobs.has_to_publish() {
            let last_ms = self.model.owed.keys().last().map_or(0, |rank| rank.0);
            self.traffic.now_ms = self.traffic.now_ms.max(last_ms);
            self.release(&engine)?;
            self.run_jobs(&engine)?;
            self.settle(&engine, self.in_flight.len())?;
        }
        self.jobs.assert_finished();
        self.totals.job_runs = self.jobs.runs;
        assert_eq!(engine.totals(), (0, 0));
        self.flush(&engine)
    }

    /// Opens the store, which has to hold all that it acknowledged, and a commit whole or not at
    /// all.
    fn start(&mut self) -> Result<Arc<Engine>, Error> {
        let journals = [1, 2].map(|number| Box::new(self.disk.file(number)) as _);
        let engine = Engine::open(self.disk.file(0), journals, STORE_ID, SECRET)?;
        let view = reads::view(&engine)?;
        self.alternatives.push(std::mem::take(&mut self.model));
        let restart = |it: &mut Model| it.restart(&view, self.doubt_until_ms, &self.delivered);
        retain_kept(&mut self.alternatives, restart);
        self.model = std::mem::take(&mut self.alternatives).remove(0);
        self.in_flight.clear();
        self.doubt_until_ms = 0;
        Ok(engine.into())
    }

    fn step(&mut self, engine: &Arc<Engine>) -> Result<(), Error> {
        let traffic = &mut self.traffic;
        match traffic.rng.u8(..34) {
            0 if self.bursts_left > 0 => {
                self.bursts_left -= 1;
                let burst = traffic.burst();
                self.commit(engine, burst)
            }
            0..10 => {
                let count = 0..traffic.rng.usize(1..8);
                let commands = count.map(|_| traffic.command(&self.model)).collect();
                self.commit(engine, commands)
            }
            10..14 => {
                traffic.tick();
                Ok(())
            }
            14..18 => self.release(engine),
            // A consumer is often quicker than the broker's confirm.
            18..21 => self.release(engine).and_then(|()| self.run_jobs(engine)),
            21..26 => {
                let count = traffic.rng.usize(..=self.in_flight.len());
                self.settle(engine, count)
            }
            26..28 => engine.freeze(),
            28 => engine.checkpoint(),
            29 if traffic.one_in(4) => self.flush(engine),
            29 => self.end_lease(engine),
            30..32 => self.run_jobs(engine),
            _ => reads::check(engine, &self.model, traffic),
        }
    }

    /// Ends the lease. From here on, a crash may put in doubt only what is in flight now, even if
    /// that is unclaimed later.
    fn end_lease(&mut self, engine: &Engine) -> Result<(), Error> {
        engine.end_lease()?;
        let due = self.in_flight.iter().map(|it| it.record.due_ms);
        self.doubt_until_ms = due.max().unwrap_or(0);
        Ok(())
    }

    fn flush(&mut self, engine: &Engine) -> Result<(), Error> {
        engine.checkpoint()?;
        engine.freeze()?;
        engine.checkpoint()?;
        reads::check_export(engine, &self.model)
    }

    /// Commits the commands. At times a claim gets in while the commit is in memory and not yet
    /// durable.
    fn commit(&mut self, engine: &Arc<Engine>, commands: Vec<Command>) -> Result<(), Error> {
        let (sender, raced) = mpsc::channel();
        if self.traffic.one_in(3) {
            let (engine, target) = (engine.clone(), self.traffic.target());
            let claim = self.claim_on(target);
            let race = move || sender.send((engine.claim(&claim), claim)).unwrap();
            self.disk.during_write(Some(Box::new(race)));
        }
        let result = engine.commit(commands.clone());
        self.disk.during_write(None);

        self.totals.commands += commands.len() as u64;
        for command in &commands {
            if let Command::Restore {
                record,
                receipt,
                in_doubt,
                ..
            } = command
            {
                self.receipts.remove(receipt);
                // A restored message in doubt counts as released by the store that it comes from.
                self.delivered.extend(in_doubt.then(|| serial(record)));
            }
        }
        match &result {
            Ok(outcomes) => commands
                .iter()
                .zip(outcomes)
                .for_each(|it| self.hear(it.0, it.1)),
            Err(_) => self.alternatives = self.model.guess(&commands, &self.delivered),
        }
        if let Ok((claimed, claim)) = raced.try_recv() {
            let claimed = claimed?.unwrap_or_default();
            let release = |it: &mut Model| it.release(&claim, &claimed.messages, &self.delivered);
            match result {
                Ok(_) => assert_kept(release(&mut self.model)),
                Err(_) => retain_kept(&mut self.alternatives, release),
            }
            self.publish(engine, &claim, claimed);
        }
        result.map(drop)
    }

    fn hear(&mut self, command: &Command, outcome: &Outcome) {
        let meant = self.model.meant_by(command);
        let is_move = matches!(command, Command::Defer { .. } | Command::Reschedule { .. });
        let is_large = meant.is_some_and(|rank| self.model.owed[&rank].body.len() > 4096);
        self.totals.large_bodies_moved +=
            u64::from(is_move && is_large && *outcome == Outcome::Applied);
        match (outcome, meant.map(|rank| &self.model.owed[&rank].record)) {
            (Outcome::Removed(..), Some(record)) if !matches!(command, Command::Purge(_)) => {
                self.cancelled.insert(serial(record));
                self.totals.cancels += 1;
            }
            (Outcome::Stored(_), Some(record)) if is_job(record) => {
                self.totals.runs_behind_unconfirmed += 1;
            }
            _ => {}
        }
        assert_kept(self.model.hear(command, outcome, &self.delivered));
    }

    fn run_jobs(&mut self, engine: &Arc<Engine>) -> Result<(), Error> {
        let commands = self.jobs.publish(&mut self.traffic);
        self.commit(engine, commands.clone())
            .inspect_err(|_| self.jobs.retry(&commands))
    }

    fn release(&mut self, engine: &Engine) -> Result<(), Error> {
        let now_ms = self.traffic.now_ms;
        let Ok(target) = engine.wake_queue.pop_due(now_ms) else {
            let mut due = self.model.owed.range(..(now_ms + 1, 0));
            let stalled = due.find(|(_, it)| it.release.is_none());
            assert!(
                stalled.is_none(),
                "due, and not in the wake queue: {stalled:?}"
            );
            return Ok(());
        };
        let claim = self.claim_on(target);
        let claimed = match engine.claim(&claim)? {
            Some(claimed) => claimed,
            None => {
                self.doubt_until_ms = self.doubt_until_ms.max(now_ms + LEASE_MS);
                engine.renew_lease(now_ms)?;
                engine
                    .claim(&claim)?
                    .expect("a fresh lease covers what is due")
            }
        };
        let (count, next) = (claimed.messages.len(), claimed.next);
        assert_kept(
            self.model
                .release(&claim, &claimed.messages, &self.delivered),
        );
        self.publish(engine, &claim, claimed);
        let left = self
            .model
            .line(&claim.target)
            .next()
            .map(|(rank, _)| rank.0);
        assert_eq!(next.map(|(due_ms, _)| due_ms), left, "the next due time");
        let is_full = count == claim.max_messages || claim.max_bytes < usize::MAX;
        assert!(
            is_full || left.is_none_or(|due_ms| due_ms > now_ms),
            "a claim stopped short"
        );
        Ok(())
    }

    fn claim_on(&mut self, target: xdelay::message::Target) -> ClaimRequest {
        let rng = &mut self.traffic.rng;
        ClaimRequest {
            target,
            now_ms: self.traffic.now_ms,
            max_messages: rng.usize(1..=8 + self.model.owed.len() / 2),
            max_bytes: [
                rng.usize(..2000),
                rng.usize(..30_000),
                usize::MAX,
                usize::MAX,
            ][rng.usize(..4)],
        }
    }

    /// Sends claimed messages to the broker. Most of them reach it, and their consumers.
    fn publish(&mut self, engine: &Engine, claim: &ClaimRequest, claimed: ClaimedBatch) {
        for Loaded { stored, .. } in claimed.messages {
            let serial = serial(&stored.record);
            let is_cancelled = self.cancelled.contains(&serial);
            assert!(!is_cancelled, "delivered after its cancel: {stored:?}");
            let owner = *self.receipts.entry(stored.receipt).or_insert(serial);
            assert_eq!(owner, serial, "two have the receipt {}", stored.receipt);
            let arrives = !self.traffic.one_in(5);
            if arrives {
                self.totals.deliveries += 1;
                match self.delivered.insert(serial) {
                    true => self.jobs.receive(&stored.record),
                    false => self.totals.duplicates += 1,
                }
            }
            self.in_flight.push(Stored {
                in_doubt: arrives,
                ..stored
            });
        }
        if let Some((due_ms, _)) = claimed.next {
            engine.wake_queue.wake_at(&claim.target, due_ms);
        }
    }

    /// Tells the store how the first `count` publishes ended. Those in doubt reached the broker.
    fn settle(&mut self, engine: &Arc<Engine>, count: usize) -> Result<(), Error> {
        let traffic = &mut self.traffic;
        let settle = |Stored {
                          sequence,
                          in_doubt,
                          record,
                          ..
                      }| {
            if in_doubt && !traffic.one_in(8) {
                Command::Done { sequence }
            } else if traffic.rng.bool() {
                Command::Unclaim { sequence, in_doubt }
            } else {
                // A job that became a dead letter would have an excuse to end.
                let (reason, attempts) = match is_job(&record) {
                    true => (Reason::Unroutable, u32::MAX),
                    false => (Reason::Nacked, 2),
                };
                let error = ReleaseError::new(reason, "refused");
                let record = retry::after_failure(record, error, attempts, traffic.now_ms).unwrap();
                Command::Defer {
                    sequence,
                    record,
                    in_doubt,
                }
            }
        };
        let commands = self.in_flight.drain(..count).map(settle).collect();
        self.commit(engine, commands)
    }
}

#[track_caller]
fn assert_kept(verdict: Verdict) {
    if let Err(broken) = verdict {
        panic!("{broken}");
    }
}

/// Keeps the models by which no promise is broken, and fails if there is none.
#[track_caller]
fn retain_kept(models: &mut Vec<Model>, judge: impl Fn(&mut Model) -> Verdict) {
    let mut verdict = Ok(());
    models.retain_mut(|model| {
        verdict = judge(model);
        verdict.is_ok()
    });
    if models.is_empty() {
        assert_kept(verdict);
    }
}
