//! Telling the store how a lane's releases ended.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, sleep_until};

use super::Shared;
use super::policy::{self, Setback};
use crate::clock;
use crate::message::{Reason, Target};
use crate::store::{Command, Stored};
use crate::telemetry::TargetMetrics;

/// Outcomes wait this long for company, which saves the store an fsync for each confirm.
const LINGER: Duration = Duration::from_millis(20);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Past either, the lane claims no more until the store has caught up.
const BACKLOG_COMMANDS: usize = 8192;
const BACKLOG_BYTES: usize = 1 << 20;

pub struct Settlement {
    shared: Arc<Shared>,
    metrics: Arc<TargetMetrics>,
    commands: Vec<Command>,
    bytes: usize,
    submit_at: Instant,
    submitted: Option<BoxFuture<'static, ()>>,
}

impl Settlement {
    pub fn new(shared: Arc<Shared>, target: &Target) -> Self {
        Self {
            metrics: shared.context.metrics.of(target),
            shared,
            commands: Vec::new(),
            bytes: 0,
            submit_at: Instant::now(),
            submitted: None,
        }
    }

    /// The broker has the message. A dead letter or a reply does not `count` as a release.
    pub fn confirmed(&mut self, sequence: u64, due_ms: u64, counts: bool) {
        if counts {
            self.metrics.released.inc();
            self.metrics.lag.observe(clock::since(due_ms).as_secs_f64());
        }
        self.push(Command::Done { sequence });
    }

    pub fn failed(&mut self, stored: Stored, setback: Setback, in_doubt: bool) {
        let Stored {
            sequence,
            receipt,
            record,
            ..
        } = stored;
        let (target, reason) = (record.target.clone(), setback.reason);
        let error = setback.error.clone();
        let attempts = self.shared.options.attempts;
        let Some(record) = policy::after_failure(record, setback, attempts, clock::now_ms()) else {
            return self.push(Command::Done { sequence });
        };
        let (vhost, exchange) = (&*target.vhost, &*target.exchange);
        let metrics = &self.shared.context.metrics;
        metrics.release_failed(&target, reason);
        if record.target == target {
            tracing::warn!(vhost, exchange, %receipt, error, "a release failed, and will be tried again");
        } else {
            metrics.dead_lettered(&target, reason);
            tracing::warn!(vhost, exchange, %receipt, error, "a message goes to the dead letters");
        }
        // A message that is too late says nothing of its target.
        if reason != Reason::TooLate {
            let released = (record.target != target).then(|| self.metrics.released.get());
            metrics.failures.record(&target, receipt, error, released);
        }
        self.push(Command::Defer {
            sequence,
            record,
            in_doubt,
        });
    }

    /// The message keeps its place, and uses up no attempt.
    pub fn put_back(&mut self, sequence: u64, in_doubt: bool) {
        self.push(Command::Unclaim { sequence, in_doubt });
    }

    pub fn is_idle(&self) -> bool {
        self.commands.is_empty() && self.submitted.is_none()
    }

    pub fn is_behind(&self) -> bool {
        self.commands.len() >= BACKLOG_COMMANDS || self.bytes >= BACKLOG_BYTES
    }

    /// Completes when a batch has been stored. Cancel safe. Not to be called when idle.
    pub async fn progress(&mut self) {
        if self.submitted.is_none() {
            if !self.is_behind() && self.submit_at > Instant::now() {
                sleep_until(self.submit_at).await;
            }
            let commands = std::mem::take(&mut self.commands);
            self.bytes = 0;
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

    /// Waits until the store has everything.
    pub async fn flush(&mut self) {
        while !self.is_idle() {
            self.submit_at = Instant::now();
            self.progress().await;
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
