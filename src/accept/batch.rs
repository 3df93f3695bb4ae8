//! Stores checked entries in one commit, counts them in the metrics, and replies to the cancels.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, future};

use super::arena::Arena;
use super::cancel_reply::{CancelOutcome, ReplyTo};
use super::entry::{Effect, Entry, Request};
use crate::clock;
use crate::message::{Action, Message, Reason, Receipt, Schedule, Target};
use crate::store::{Command, MessageKey, Outcome, Record, Store, StoreFuture};
use crate::telemetry::Metrics;

/// No message has this receipt, so a cancel of it finds nothing.
const NO_MESSAGE: Receipt = Receipt {
    origin: 0,
    number: 0,
};

/// The entries of a batch are stored together, and act in the order in which they were pushed.
#[derive(Debug, Default)]
pub struct Batch {
    /// Each command is paired with the index of its entry, because [`Self::submit`] sorts them.
    commands: Vec<(usize, Command)>,
    after_commit: Vec<AfterCommit>,
    arena: Arena,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryResult {
    /// The message, or its dead letter, is durable.
    Stored {
        receipt: Receipt,
        due_ms: u64,
    },
    /// The message was dropped, because the pending message with this receipt stays in its place.
    Kept(Receipt),
    /// The limits in the message have ended the pending schedule, whose next run had this receipt.
    Ended(Receipt),
    Cancel(CancelOutcome),
}

/// This is what remains to be done for an entry once it is durable.
#[derive(Debug)]
enum AfterCommit {
    CountAccepted(Target),
    CountDeadLetter(Target, Reason),
    /// The cancel of this id is counted, and gets its reply if it asked for one.
    AnswerCancel(Target, Bytes, Option<ReplyTo>),
    Nothing,
}

impl Batch {
    /// Adds an entry with the body of its message. The body of a cancel is ignored.
    pub fn push(&mut self, entry: Entry, body: Bytes) {
        let Request {
            ingress,
            target,
            envelope,
        } = entry.request;
        let mut message = Message { envelope, body };
        let (command, after_commit) = match entry.effect {
            Effect::Action(Action::Schedule(mut schedule)) => {
                let envelope = &mut message.envelope;
                envelope.max_lateness_ms = schedule.max_lateness_ms;
                envelope.group = schedule.group.take();
                if let Some(mut repeat) = schedule.repeat.take() {
                    repeat.delivery = entry.receipt;
                    (envelope.run, envelope.repeat) = (Some(1), Some(repeat));
                }
                let parts = self.arena.encode(message);
                let command = schedule_command(target.clone(), schedule, parts, entry.receipt);
                (command, AfterCommit::CountAccepted(target))
            }
            Effect::Action(Action::Cancel(id)) => {
                let key = MessageKey::Id(target.clone(), message.envelope.id_scope(), id.clone());
                let command = match ingress.is_queued() {
                    true => Command::CancelFromIntake(key),
                    false => Command::Cancel(key),
                };
                let answer = AfterCommit::AnswerCancel(target, id, entry.reply_to);
                (command, answer)
            }
            Effect::CancelNothing(id) => (
                Command::Cancel(MessageKey::Receipt(NO_MESSAGE)),
                AfterCommit::AnswerCancel(target, id, entry.reply_to),
            ),
            Effect::DeadLetter { due_ms, reason } => (
                schedule_command(
                    target.dead_letters(),
                    Schedule::at(due_ms),
                    message.encode(),
                    None,
                ),
                AfterCommit::CountDeadLetter(target, reason),
            ),
            Effect::Restore(exported) => {
                let (envelope, body) = self.arena.encode(message);
                let record = Record {
                    target,
                    due_ms: exported.due_ms,
                    id: exported.id,
                    envelope,
                };
                let command = Command::Restore {
                    record,
                    body,
                    receipt: exported.receipt,
                    in_doubt: exported.in_doubt,
                };
                (command, AfterCommit::Nothing)
            }
        };
        self.commands.push((self.len(), command));
        self.after_commit.push(match ingress.is_counted() {
            true => after_commit,
            false => AfterCommit::Nothing,
        });
    }

    /// Moves all entries of `other` to the end of this batch.
    pub fn append(&mut self, other: &mut Self) {
        let commands = other.commands.drain(..).map(|(_, command)| command);
        self.commands.extend((self.len()..).zip(commands));
        self.after_commit.append(&mut other.after_commit);
    }

    pub fn len(&self) -> usize {
        self.commands.len()
    }

    pub fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }

    /// Hands the batch to the store at once, without waiting to be polled. The future resolves when
    /// all entries are durable, to one result for each entry in the order of the pushes.
    pub fn submit(
        mut self,
        store: &Store,
        metrics: &Arc<Metrics>,
    ) -> StoreFuture<Vec<EntryResult>> {
        if self.is_empty() {
            return future::ok(Vec::new()).boxed();
        }
        self.sort_by_due_time();
        let entries = self.commands.iter().map(|(index, it)| (*index, due_ms(it)));
        let entries = Vec::from_iter(entries);
        let outcomes = store.submit(self.commands.into_iter().map(|it| it.1).collect());
        let (store, metrics) = (store.clone(), metrics.clone());
        async move {
            let mut results = vec![EntryResult::Cancel(CancelOutcome::NotFound); entries.len()];
            for ((index, due_ms), outcome) in entries.into_iter().zip(outcomes.await?) {
                results[index] = EntryResult::new(outcome, due_ms);
            }
            let finished = self.after_commit.into_iter().zip(&results);
            let replies =
                Vec::from_iter(finished.filter_map(|(it, result)| it.run(*result, &metrics)));
            if !replies.is_empty() {
                store.submit(replies).await?;
            }
            Ok(results)
        }
        .boxed()
    }

    /// Sorts each run of messages that have no id, since those act the same in any order that keeps
    /// ties as they are. A store keeps messages in the order in which they come, and release reads
    /// and removes neighbours much more cheaply.
    pub(super) fn sort_by_due_time(&mut self) {
        let has_id_or_cancels = |(_, command): &(usize, Command)| !matches!(command, Command::Schedule { record, .. } if record.id.is_none());
        for run in self.commands.split_mut(has_id_or_cancels) {
            run.sort_by_cached_key(|(_, command)| due_ms(command));
        }
    }

    /// Returns the messages that the batch schedules.
    #[cfg(test)]
    pub fn messages(&self) -> impl Iterator<Item = Message> {
        self.commands
            .iter()
            .filter_map(|(_, command)| match command {
                Command::Schedule { record, body, .. } => Some(Message {
                    envelope: crate::message::Envelope::decode(&record.envelope).ok()?,
                    body: body.clone(),
                }),
                _ => None,
            })
    }
}

impl EntryResult {
    fn new(outcome: Outcome, due_ms: u64) -> Self {
        match outcome {
            Outcome::Stored(receipt) => Self::Stored { receipt, due_ms },
            Outcome::Continued(receipt, Some(due_ms)) => Self::Stored { receipt, due_ms },
            Outcome::Continued(receipt, None) => Self::Ended(receipt),
            Outcome::Kept(receipt) => Self::Kept(receipt),
            Outcome::Removed(..) => Self::Cancel(CancelOutcome::Cancelled),
            Outcome::InDoubt | Outcome::Unacked => Self::Cancel(CancelOutcome::TooLate),
            Outcome::Missing | Outcome::Applied => Self::Cancel(CancelOutcome::NotFound),
        }
    }
}

impl AfterCommit {
    /// Counts the entry, and returns the command that stores a cancel's reply. A reply goes through
    /// the store, so that release sends it like any other message.
    #[inline]
    fn run(self, result: EntryResult, metrics: &Metrics) -> Option<Command> {
        match (self, result) {
            (Self::CountAccepted(target), EntryResult::Stored { .. }) => {
                metrics.of(&target).accepted.inc();
            }
            (Self::CountDeadLetter(target, reason), _) => metrics.dead_lettered(&target, reason),
            (Self::AnswerCancel(target, id, reply_to), EntryResult::Cancel(outcome)) => {
                match outcome {
                    CancelOutcome::Cancelled => metrics.of(&target).cancelled.inc(),
                    _ => metrics.of(&target).cancel_missed.inc(),
                }
                let reply = reply_to?.reply(&id, outcome);
                let (target, now) = (Target::new(target.vhost, ""), Schedule::at(clock::now_ms()));
                return Some(schedule_command(target, now, reply.encode(), None));
            }
            _ => {}
        }
        None
    }
}

fn schedule_command(
    target: Target,
    schedule: Schedule,
    (envelope, body): (Bytes, Bytes),
    receipt: Option<Receipt>,
) -> Command {
    let record = Record {
        target,
        due_ms: schedule.due_ms,
        id: schedule.id,
        envelope,
    };
    Command::Schedule {
        record,
        body,
        keep_existing: schedule.keep_existing,
        receipt,
    }
}

/// Returns the due time of the command's message, or zero for a cancel.
fn due_ms(command: &Command) -> u64 {
    match command {
        Command::Schedule { record, .. } | Command::Restore { record, .. } => record.due_ms,
        _ => 0,
    }
}
