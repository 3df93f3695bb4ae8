//! The outcome writer tells the store, in batches, how the releases of one lane ended.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, sleep_until};

use super::context::ReleaseContext;
use super::lane_queue::TargetHealth;
use super::retry::{self, ReleaseError};
use super::retry_slots::RetrySlots;
use super::window::Outcome;
use crate::clock;
use crate::message::{Envelope, NextRun, Reason, Target};
use crate::store::{Command, Record, Stored};
use crate::telemetry::TargetMetrics;

/// Outcomes are collected for this long, which saves the store an fsync for each confirm.
const LINGER: Duration = Duration::from_millis(20);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const POSTPONE_MS: u64 = 30_000;
/// When unwritten outcomes pass either limit, the lane stops claiming until the store has caught
/// up.
const BACKLOG_COMMANDS: usize = 8192;
const BACKLOG_BYTES: usize = 1 << 20;
/// A commit takes no more outcomes once it has this many bytes. A stalled queue can confirm thousands
/// of large runs at once, and the store copies the body of each.
const COMMIT_BYTES: usize = 4 << 20;

pub struct OutcomeWriter {
    pub health: TargetHealth,
    pub retry_slots: RetrySlots,
    /// This is true while the store may lack an `Unclaim` command.
    has_put_back: bool,
    shared: Arc<ReleaseContext>,
    metrics: Arc<TargetMetrics>,
    commands: Vec<Command>,
    bytes: usize,
    submit_at: Instant,
    submitted: Option<BoxFuture<'static, ()>>,
}

impl OutcomeWriter {
    pub fn new(shared: Arc<ReleaseContext>, target: &Target, retry_slots: RetrySlots) -> Self {
        Self {
            health: TargetHealth::Unknown,
            retry_slots,
            has_put_back: false,
            metrics: shared.context.metrics.of(target),
            shared,
            commands: Vec::new(),
            bytes: 0,
            submit_at: Instant::now(),
            submitted: None,
        }
    }

    pub fn add(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Confirmed {
                sequence,
                first_due_ms,
                is_release: counts,
                next_run,
                bytes: body_bytes,
            } => {
                if counts {
                    self.metrics.released.inc();
                    self.metrics
                        .lag
                        .observe(clock::since(first_due_ms).as_secs_f64());
                }
                self.health = TargetHealth::Working;
                self.end(sequence, next_run, body_bytes);
            }
            Outcome::Failed {
                stored,
                error: release_error,
                in_doubt,
            } => self.failed(stored, release_error, in_doubt),
            Outcome::PutBack { sequence, in_doubt } => {
                self.has_put_back = true;
                self.push(Command::Unclaim { sequence, in_doubt });
            }
            Outcome::Postponed(stored) => {
                let now_ms = clock::now_ms();
                let due_ms = self.retry_slots.reserve(now_ms + POSTPONE_MS, now_ms);
                let record = retry::postponed(stored.record, due_ms);
                self.defer(stored.sequence, record, stored.body_bytes, false);
            }
        }
    }

    fn failed(&mut self, stored: Stored, release_error: ReleaseError, in_doubt: bool) {
        let Stored {
            sequence,
            receipt,
            record,
            body_bytes,
            ..
        } = stored;
        let (target, reason) = (record.target.clone(), release_error.reason);
        let error = release_error.error.clone();
        let policy = self.shared.context.policies.for_exchange(&target);
        let (attempts, now_ms) = (policy.release_attempts, clock::now_ms());
        let counts = !release_error.is_skipped_run || stored.in_doubt;
        let spread_ms = policy.delay_limits.spread_ms;
        let (record, next_run) = retry::part_from_schedule(record, counts, now_ms, spread_ms);
        if release_error.is_skipped_run {
            self.metrics.skipped_runs.inc();
            return self.end(sequence, next_run, body_bytes);
        }
        let goes_to_exchange =
            || Envelope::decode(&record.envelope).is_ok_and(|it| it.goes_to_exchange());
        if reason == Reason::Unroutable && policy.drops_unroutable && goes_to_exchange() {
            self.metrics.unroutable_dropped.inc();
            return self.end(sequence, next_run, body_bytes);
        }
        let Some(mut record) = retry::after_failure(record, release_error, attempts, now_ms) else {
            return self.end(sequence, None, body_bytes);
        };
        let (vhost, exchange) = (&*target.vhost, &*target.exchange);
        let metrics = &self.shared.context.metrics;
        metrics.release_failed(&target, reason);
        if record.target == target {
            record.due_ms = self.retry_slots.reserve(record.due_ms, now_ms);
            // A return or a nack concerns one routing key, and the other routing keys of the target
            // may work.
            let is_whole_target = matches!(reason, Reason::NoExchange | Reason::Refused);
            if is_whole_target && self.health == TargetHealth::Unknown {
                self.health = TargetHealth::Failing;
            }
            tracing::warn!(vhost, exchange, %receipt, error, "a release failed, and will be tried again");
        } else {
            metrics.dead_lettered(&target, reason);
            tracing::warn!(vhost, exchange, %receipt, error, "a message goes to the dead letters");
        }
        // A message that is too late does not show that its target is failing.
        if reason != Reason::TooLate {
            let released = (record.target != target).then(|| self.metrics.released.get());
            metrics.failures.record(&target, receipt, error, released);
        }
        let Some(next) = next_run else {
            return self.defer(sequence, record, body_bytes, in_doubt);
        };
        let failed = Some(Box::new((record, in_doubt)));
        self.push(Command::EndRun {
            sequence,
            next,
            body_bytes,
            failed,
        });
    }

    /// Removes a message, and stores the next run if it has one.
    fn end(&mut self, sequence: u64, next_run: Option<NextRun>, body_bytes: usize) {
        self.push(match next_run {
            Some(next) => Command::EndRun {
                sequence,
                next,
                body_bytes,
                failed: None,
            },
            None => Command::Done { sequence },
        });
    }

    /// The body counts toward the backlog, because the store has to copy a body that shares its
    /// row. Every body does so in a row of format 2, however large it is.
    fn defer(&mut self, sequence: u64, record: Record, body_bytes: usize, in_doubt: bool) {
        self.bytes += body_bytes;
        self.push(Command::Defer {
            sequence,
            record,
            in_doubt,
        });
    }

    pub fn is_idle(&self) -> bool {
        self.commands.is_empty() && self.submitted.is_none()
    }

    pub fn is_behind(&self) -> bool {
        self.commands.len() >= BACKLOG_COMMANDS || self.bytes >= BACKLOG_BYTES
    }

    /// Completes when a batch has been stored. This method is cancel safe, and must not be called
    /// while the writer is idle.
    pub async fn progress(&mut self) {
        if self.submitted.is_none() {
            if !self.is_behind() && self.submit_at > Instant::now() {
                sleep_until(self.submit_at).await;
            }
            let (mut count, mut bytes) = (0, 0);
            while count < self.commands.len() && bytes < COMMIT_BYTES {
                (count, bytes) = (count + 1, bytes + self.commands[count].bytes());
            }
            let rest = self.commands.split_off(count);
            self.bytes = rest.iter().map(Command::bytes).sum();
            let commands = std::mem::replace(&mut self.commands, rest);
            let store = self.shared.context.store.clone();
            let submit = async move {
                // These commands do no harm when they are applied twice.
                while store.submit(commands.clone()).await.is_err() {
                    sleep(RETRY_PAUSE).await;
                }
            };
            self.submitted = Some(submit.boxed());
        }
        if let Some(submitted) = &mut self.submitted {
            submitted.await;
        }
        self.submitted = None;
    }

    /// Waits until the store has every outcome.
    pub async fn flush(&mut self) {
        while !self.is_idle() {
            self.submit_at = Instant::now();
            self.progress().await;
        }
    }

    /// Waits until the store has taken back every message that the lane has put back.
    pub async fn flush_put_backs(&mut self) {
        if std::mem::take(&mut self.has_put_back) {
            self.flush().await;
        }
    }

    fn push(&mut self, command: Command) {
        if self.commands.is_empty() {
            self.submit_at = Instant::now() + LINGER;
        }
        self.bytes += command.bytes();
        self.commands.push(command);
    }
}
