//! What every road does with a message once it has read it: store it, count it, answer a cancel.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;

use crate::amqp::{Properties, Property, Value};
use crate::clock;
use crate::message::headers::out;
use crate::message::{Envelope, Failure, Message, Reason, Receipt, Route, Schedule, Target};
use crate::store::{Command, MessageKey, Outcome, Record, Store, StoreFuture};
use crate::telemetry::Metrics;

/// Messages that are stored together, and act in the order that they were added.
#[derive(Debug, Default)]
pub struct Batch {
    /// Each with what to do after the commit.
    steps: Vec<(Command, AfterCommit)>,
}

/// Where the outcome of a cancel goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplyTo {
    pub queue: Bytes,
    pub correlation_id: Option<Bytes>,
}

#[derive(Debug)]
enum AfterCommit {
    Accepted(Target),
    Dead(Target, Reason),
    Cancel(Target, Bytes, Option<ReplyTo>),
    Nothing,
}

impl Batch {
    pub fn schedule(&mut self, target: Target, schedule: Schedule, mut message: Message) {
        message.envelope.max_lateness_ms = schedule.max_lateness_ms;
        let sequel = AfterCommit::Accepted(target.clone());
        let (envelope, body) = message.encode();
        let command = Command::Schedule {
            record: Record {
                target,
                due_ms: schedule.due_ms,
                id: schedule.id,
                envelope,
            },
            body,
            keep_existing: schedule.keep_existing,
            receipt: None,
        };
        self.steps.push((command, sequel));
    }

    pub fn cancel(
        &mut self,
        target: Target,
        routing_key: Bytes,
        id: Bytes,
        reply_to: Option<ReplyTo>,
    ) {
        let command = Command::Cancel(MessageKey::id(target.clone(), routing_key, id.clone()));
        self.steps
            .push((command, AfterCommit::Cancel(target, id, reply_to)));
    }

    /// Sends a message that was meant for `target` to the dead letters.
    pub fn dead_letter(
        &mut self,
        target: Target,
        mut message: Message,
        reason: Reason,
        error: String,
    ) {
        let due_ms = clock::now_ms();
        message.envelope.failure = Some(Box::new(Failure {
            reason,
            error,
            attempts: 0,
            exchange: target.exchange.to_string(),
            due_ms,
        }));
        let command = at_once(target.dead_letters(), message);
        self.steps
            .push((command, AfterCommit::Dead(target, reason)));
    }

    /// Sends a dead letter back to its queue as it is. It has been counted already.
    pub fn return_dead_letter(&mut self, target: Target, mut message: Message, pause_ms: u64) {
        let due_ms = clock::now_ms() + pause_ms;
        message.envelope.route = Route::Queue {
            name: crate::names::DEAD.into(),
            attempt: None,
        };
        message.envelope.failure = Some(Box::new(Failure {
            reason: Reason::Expired,
            error: "a policy removed it from the dead-letter queue".into(),
            attempts: 0,
            exchange: String::new(),
            due_ms,
        }));
        let mut command = at_once(target, message);
        if let Command::Schedule { record, .. } = &mut command {
            record.due_ms = due_ms;
        }
        self.steps.push((command, AfterCommit::Nothing));
    }

    /// Adds a step with no effect, for a delivery that only has to be acked in its turn.
    pub fn discard(&mut self) {
        self.push_without_effect(AfterCommit::Nothing);
    }

    /// Answers a cancel as one that has found no message.
    pub fn cancel_nothing(&mut self, target: Target, id: Bytes, reply_to: Option<ReplyTo>) {
        self.push_without_effect(AfterCommit::Cancel(target, id, reply_to));
    }

    fn push_without_effect(&mut self, sequel: AfterCommit) {
        let (origin, number) = (0, 0);
        let nobody = MessageKey::Receipt(Receipt { origin, number });
        self.steps.push((Command::Cancel(nobody), sequel));
    }

    /// Says that what was added last came from one of the broker's queues. A message with an id
    /// gets `given` as its receipt, and then the answer is true.
    pub fn came_by_queue(&mut self, given: Receipt) -> bool {
        self.put_cancel_in_line();
        match self.steps.last_mut() {
            Some((
                Command::Schedule {
                    record, receipt, ..
                },
                _,
            )) if record.id.is_some() => {
                *receipt = Some(given);
                true
            }
            _ => false,
        }
    }

    /// If a cancel was added last, says that it came from one of the broker's queues.
    pub fn put_cancel_in_line(&mut self) {
        if let Some((last, _)) = self.steps.last_mut()
            && let Command::Cancel(key) = last
        {
            *last = Command::CancelFromIntake(key.clone());
        }
    }

    /// The id of what was added last, if that is a message with one.
    pub fn last_scheduled_id(&self) -> Option<Bytes> {
        match self.steps.last()? {
            (Command::Schedule { record, .. }, _) => record.id.clone(),
            _ => None,
        }
    }

    /// The id of what was added last, if that is a cancel.
    pub fn last_cancelled_id(&self) -> Option<Bytes> {
        match self.steps.last()? {
            (_, AfterCommit::Cancel(_, id, _)) => Some(id.clone()),
            _ => None,
        }
    }

    pub fn append(&mut self, other: &mut Self) {
        self.steps.append(&mut other.steps);
    }

    /// The messages that it stores.
    #[cfg(test)]
    pub fn messages(&self) -> impl Iterator<Item = Message> {
        self.steps.iter().filter_map(|(command, _)| match command {
            Command::Schedule { record, body, .. } => Some(Message {
                envelope: Envelope::decode(&record.envelope).ok()?,
                body: body.clone(),
            }),
            _ => None,
        })
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Whether what was added last can wait until then. A message with an id cannot: it may
    /// replace one that is due sooner.
    pub fn can_last_wait(&self, until_ms: u64) -> bool {
        self.steps.last().and_then(plain_due_ms) > Some(until_ms)
    }

    /// Hands the batch to the store now. The answer comes once all of it is durable.
    pub fn submit(self, store: &Store, metrics: &Arc<Metrics>) -> StoreFuture<()> {
        let (commands, sequels) = self.by_due_time().unzip();
        let outcomes = store.submit(commands);
        let (store, metrics) = (store.clone(), metrics.clone());
        async move {
            let replies = conclude(sequels, outcomes.await?, &metrics);
            if !replies.is_empty() {
                store.submit(replies).await?;
            }
            Ok(())
        }
        .boxed()
    }

    /// A store keeps messages as they come, and reads and removes neighbours much more cheaply.
    /// Those with no id act the same in any order that keeps ties as they are.
    fn by_due_time(mut self) -> impl Iterator<Item = (Command, AfterCommit)> {
        for plain in self.steps.split_mut(|step| plain_due_ms(step).is_none()) {
            plain.sort_by_cached_key(plain_due_ms);
        }
        self.steps.into_iter()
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
        properties
            .headers
            .set(out::OUTCOME, Value::text(outcome.as_bytes()));
        let envelope = Envelope {
            route: Route::Reply,
            routing_key: self.queue,
            properties: properties.encode().into(),
            ..Envelope::default()
        };
        let body = outcome.to_owned().into();
        at_once(
            Target::new(target.vhost.clone(), ""),
            Message { envelope, body },
        )
    }
}

/// The due time of a message with no id.
fn plain_due_ms((command, _): &(Command, AfterCommit)) -> Option<u64> {
    match command {
        Command::Schedule { record, .. } if record.id.is_none() => Some(record.due_ms),
        _ => None,
    }
}

/// Counts what was committed, and gives the replies that are owed.
fn conclude(sequels: Vec<AfterCommit>, outcomes: Vec<Outcome>, metrics: &Metrics) -> Vec<Command> {
    let mut replies = Vec::new();
    for (sequel, outcome) in sequels.into_iter().zip(outcomes) {
        match (sequel, outcome) {
            (AfterCommit::Accepted(_), Outcome::Kept(_)) | (AfterCommit::Nothing, _) => {}
            (AfterCommit::Accepted(target), _) => metrics.of(&target).accepted.inc(),
            (AfterCommit::Dead(target, reason), _) => metrics.dead_lettered(&target, reason),
            (AfterCommit::Cancel(target, id, reply_to), outcome) => {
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

fn at_once(target: Target, message: Message) -> Command {
    let (envelope, body) = message.encode();
    Command::Schedule {
        record: Record {
            target,
            due_ms: clock::now_ms(),
            id: None,
            envelope,
        },
        body,
        keep_existing: false,
        receipt: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sorting_keeps_ties_in_order_and_moves_nothing_past_an_id() {
        let mut batch = Batch::default();
        let dues = [
            (3, None),
            (1, None),
            (1, None),
            (9, Some("id")),
            (2, Some("id")),
            (1, None),
        ];
        for (number, (due_ms, id)) in (0u8..).zip(dues) {
            let schedule = Schedule {
                due_ms,
                id: id.map(Bytes::from),
                ..Schedule::default()
            };
            let envelope = Message::new(vec![number].into(), Default::default());
            batch.schedule(Target::new("/", ""), schedule, envelope);
        }
        let steps = batch.by_due_time().collect();
        let sorted = Batch { steps };
        assert!(
            sorted
                .messages()
                .map(|it| it.envelope.routing_key[0])
                .eq([1, 2, 0, 3, 4, 5])
        );
    }
}
