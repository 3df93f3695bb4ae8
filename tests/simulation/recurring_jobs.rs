//! This file simulates jobs that schedule their own next run, with one id and `keep`.
//!
//! Their consumer drops repeated deliveries, as the docs advise. So a job ends for good if one of
//! its publishes is confirmed and then never delivered.

use bytes::Bytes;
use xdelay::message::Target;
use xdelay::store::{Command, Record};

use crate::traffic::Traffic;

/// No other message has this id. The jobs differ in their routing keys.
const ID: &str = "job";
const COUNT: usize = 3;

pub struct Jobs {
    pub runs: u64,
    jobs: Vec<Job>,
}

struct Job {
    target: Target,
    /// This is true if the job has run, and has no confirm yet for the publish of its next run.
    has_to_publish: bool,
    runs_left: u64,
}

impl Jobs {
    pub fn new(traffic: &mut Traffic) -> Self {
        let job = |_| Job {
            target: traffic.target(),
            has_to_publish: true,
            runs_left: u64::MAX,
        };
        Self {
            runs: 0,
            jobs: (0..COUNT).map(job).collect(),
        }
    }

    /// Takes the first delivery of any message, and runs the job if the message is for one.
    pub fn receive(&mut self, record: &Record) {
        if is_job(record) {
            let job = &mut self.jobs[usize::from(record.id_scope()[0])];
            job.runs_left = job.runs_left.saturating_sub(1);
            job.has_to_publish = job.runs_left > 0;
            self.runs += 1;
        }
    }

    /// Returns the commands that publish the next runs.
    pub fn publish(&mut self, traffic: &mut Traffic) -> Vec<Command> {
        let mut commands = Vec::new();
        for (number, job) in (0..).zip(&mut self.jobs) {
            if std::mem::take(&mut job.has_to_publish) {
                let due_ms = traffic.now_ms + traffic.rng.u64(..1000);
                let name = (vec![number].into(), Some(ID.into()));
                commands.push(Command::Schedule {
                    record: traffic.record(job.target.clone(), due_ms, name),
                    body: Bytes::new(),
                    keep_existing: true,
                    receipt: None,
                });
            }
        }
        commands
    }

    /// A publish that got no confirm is sent again.
    pub fn retry(&mut self, commands: &[Command]) {
        for command in commands {
            if let Command::Schedule { record, .. } = command {
                self.jobs[usize::from(record.id_scope()[0])].has_to_publish = true;
            }
        }
    }

    pub fn stop_after(&mut self, runs: u64) {
        self.jobs.iter_mut().for_each(|job| job.runs_left = runs);
    }

    pub fn has_to_publish(&self) -> bool {
        self.jobs.iter().any(|job| job.has_to_publish)
    }

    pub fn assert_finished(&self) {
        let ended = self.jobs.iter().filter(|job| job.runs_left > 0).count();
        assert!(ended == 0, "lost {ended} jobs, which no longer run");
    }
}

pub fn is_job(record: &Record) -> bool {
    record.id.as_deref() == Some(ID.as_bytes())
}
