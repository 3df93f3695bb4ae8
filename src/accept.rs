//! What every road does with a message once it has read it: store it, count it, answer a cancel.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;

use crate::amqp::{Properties, Property, Value};
use crate::clock;
use crate::message::headers::out;
use crate::message::{Envelope, Failure, Reason, Receipt, Route, Schedule, Target};
use crate::store::{Answer, Command, Key, Outcome, Record, Store};
use crate::telemetry::Metrics;

/// Messages that are stored together, in the order that they were added.
#[derive(Debug, Default)]
pub struct Batch {
    commands: Vec<Command>,
    /// What to do after the commit, one for each command.
    sequels: Vec<Sequel>,
}

/// Where the outcome of a cancel goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplyTo {
    pub queue: Bytes,
    pub correlation_id: Option<Bytes>,
}

#[derive(Debug)]
enum Sequel {
    Accepted(Target),
    Dead(Target, Reason),
    Cancel(Target, Bytes, Option<ReplyTo>),
}

impl Batch {
    pub fn schedule(&mut self, target: Target, schedule: Schedule, mut envelope: Envelope) {
        envelope.max_lateness_ms = schedule.max_lateness_ms;
        self.sequels.push(Sequel::Accepted(target.clone()));
        self.commands.push(Command::Schedule {
            record: Record {
                target,
                due_ms: schedule.due_ms,
                id: schedule.id,
                payload: envelope.encode(),
            },
            keep_existing: schedule.keep_existing,
            receipt: None,
        });
    }

    pub fn cancel(&mut self, target: Target, id: Bytes, reply_to: Option<ReplyTo>) {
        (self.commands).push(Command::Cancel(Key::Id(target.clone(), id.clone())));
        self.sequels.push(Sequel::Cancel(target, id, reply_to));
    }

    /// Sends a message that was meant for `target` to the dead letters.
    pub fn dead(&mut self, target: Target, mut envelope: Envelope, reason: Reason, error: String) {
        let due_ms = clock::now_ms();
        envelope.failure = Some(Box::new(Failure {
            reason,
            error,
            attempts: 0,
            exchange: target.exchange.to_string(),
            due_ms,
        }));
        self.commands.push(at_once(target.dead(), &envelope));
        self.sequels.push(Sequel::Dead(target, reason));
    }

    /// Says that what was added last came from one of the broker's queues. A message with an id
    /// gets `given` as its receipt, and then the answer is true.
    pub fn came_by_queue(&mut self, given: Receipt) -> bool {
        match self.commands.last_mut() {
            Some(Command::Schedule {
                record, receipt, ..
            }) if record.id.is_some() => {
                *receipt = Some(given);
                return true;
            }
            Some(last) => {
                if let Command::Cancel(key) = last {
                    *last = Command::CancelInLine(key.clone());
                }
            }
            None => {}
        }
        false
    }

    pub fn append(&mut self, other: &mut Self) {
        self.commands.append(&mut other.commands);
        self.sequels.append(&mut other.sequels);
    }

    /// The messages that it stores.
    #[cfg(test)]
    pub fn envelopes(&self) -> impl Iterator<Item = Envelope> {
        self.commands.iter().filter_map(|command| match command {
            Command::Schedule { record, .. } => Envelope::decode(&record.payload).ok(),
            _ => None,
        })
    }

    pub fn len(&self) -> usize {
        self.commands.len()
    }

    pub fn is_empty(&self) -> bool {
        self.commands.is_empty()
    }

    /// Whether what was added last can wait until then. A message with an id cannot: it may
    /// replace one that is due sooner.
    pub fn can_last_wait(&self, until_ms: u64) -> bool {
        matches!(self.commands.last(), Some(Command::Schedule { record, .. })
            if record.due_ms > until_ms && record.id.is_none())
    }

    /// Hands the batch to the store now. The answer comes once all of it is durable.
    pub fn submit(self, store: &Store, metrics: &Arc<Metrics>) -> Answer<()> {
        let outcomes = store.submit(self.commands);
        let (store, metrics) = (store.clone(), metrics.clone());
        async move {
            let replies = conclude(self.sequels, outcomes.await?, &metrics);
            if !replies.is_empty() {
                store.submit(replies).await?;
            }
            Ok(())
        }
        .boxed()
    }
}

impl ReplyTo {
    pub fn of(properties: &Properties<'_>) -> Option<Self> {
        let owned = |property| properties.get(property).map(Bytes::copy_from_slice);
        Some(Self {
            queue: owned(Property::ReplyTo).filter(|queue| !queue.is_empty())?,
            correlation_id: owned(Property::CorrelationId),
        })
    }

    /// Whether the broker made the name up, so that only its owner is likely to know it.
    pub fn is_private(&self) -> bool {
        self.queue.starts_with(b"amq.")
    }

    /// The reply goes through the store, and so is sent like any other message.
    fn reply(self, target: &Target, id: &[u8], outcome: &str) -> Command {
        let mut properties = Properties::default();
        properties.set(Property::ContentType, b"text/plain");
        if let Some(correlation_id) = &self.correlation_id {
            properties.set(Property::CorrelationId, &**correlation_id);
        }
        properties.headers.set(out::ID, Value::text(id));
        (properties.headers).set(out::OUTCOME, Value::text(outcome.as_bytes()));
        let envelope = Envelope {
            route: Route::Reply,
            routing_key: self.queue,
            properties: properties.encode().into(),
            body: outcome.to_owned().into(),
            ..Envelope::default()
        };
        at_once(Target::new(target.vhost.clone(), ""), &envelope)
    }
}

/// Counts what was committed, and gives the replies that are owed.
fn conclude(sequels: Vec<Sequel>, outcomes: Vec<Outcome>, metrics: &Metrics) -> Vec<Command> {
    let mut replies = Vec::new();
    for (sequel, outcome) in sequels.into_iter().zip(outcomes) {
        match (sequel, outcome) {
            (Sequel::Accepted(_), Outcome::Kept(_)) => {}
            (Sequel::Accepted(target), _) => metrics.of(&target).accepted.inc(),
            (Sequel::Dead(target, reason), _) => metrics.dead_lettered(&target, reason),
            (Sequel::Cancel(target, id, reply_to), outcome) => {
                let counters = metrics.of(&target);
                let (counter, word) = match outcome {
                    Outcome::Removed(..) => (&counters.cancelled, "cancelled"),
                    Outcome::InDoubt | Outcome::Unacked => (&counters.cancel_missed, "too-late"),
                    _ => (&counters.cancel_missed, "not-found"),
                };
                counter.inc();
                replies.extend(reply_to.map(|to| to.reply(&target, &id, word)));
            }
        }
    }
    replies
}

fn at_once(target: Target, envelope: &Envelope) -> Command {
    Command::Schedule {
        record: Record {
            target,
            due_ms: clock::now_ms(),
            id: None,
            payload: envelope.encode(),
        },
        keep_existing: false,
        receipt: None,
    }
}
