//! This file makes the record of a schedule's next run, for the rules of both stores.

use bytes::Bytes;

use super::command::Record;
use crate::message::{Envelope, NextRun};

/// This is what becomes of a pending schedule that is published again with the same rule.
pub enum Continuation {
    Run(Record),
    /// The limits of the new publish leave no further run.
    End,
}

/// Returns the record of the run that follows the one in `record`.
pub fn next_run(record: Record, next: NextRun) -> Option<Record> {
    let envelope = Envelope::decode(&record.envelope).ok()?;
    Some(with_run(&record, envelope, next))
}

/// Gives a new publish the timing of the pending schedule, or returns `None` if the publish starts
/// anew. The pending run is given by its envelope, its due time and whether it is claimed. A claimed
/// run cannot change any more, so the publish then becomes the run after it.
pub fn continuation(
    published: &Record,
    (pending, due_ms, is_claimed): (&Bytes, u64, bool),
) -> Option<Continuation> {
    let mut envelope = Envelope::decode(&published.envelope).ok()?;
    let pending = Envelope::decode(pending).ok()?;
    let (repeat, old) = (envelope.repeat.as_mut()?, pending.repeat?);
    if !repeat.continues(&old) {
        return None;
    }
    // A policy's spread is unknown here, but the first run of the new publish has had its share.
    let offset_ms = published.due_ms.saturating_sub(repeat.planned_ms);
    let (number, planned_ms) = (pending.run?, old.planned_ms);
    repeat.planned_ms = planned_ms;
    let run = match is_claimed {
        true => repeat.following(number + 1, repeat.since_ms, offset_ms),
        false => repeat.allows(number, planned_ms).then_some(NextRun {
            since_ms: repeat.since_ms,
            number,
            planned_ms,
            due_ms,
        }),
    };
    Some(run.map_or(Continuation::End, |run| {
        Continuation::Run(with_run(published, envelope, run))
    }))
}

/// Returns true if the run with this envelope is the last that its schedule's limits allow.
pub fn is_last(envelope: &Bytes) -> bool {
    let next = Envelope::decode(envelope).map(|it| it.next_run(true, 0, 0));
    !matches!(next, Ok(Some(_)))
}

/// Takes the schedule out of a superseded run, in which it means nothing any more.
pub fn without_schedule(envelope: Bytes) -> Bytes {
    match Envelope::repeats_in(&envelope).then(|| Envelope::decode(&envelope)) {
        Some(Ok(decoded)) => Envelope {
            repeat: None,
            ..decoded
        }
        .encode(),
        _ => envelope,
    }
}

fn with_run(record: &Record, mut envelope: Envelope, run: NextRun) -> Record {
    if let Some(repeat) = &mut envelope.repeat {
        (repeat.planned_ms, repeat.since_ms) = (run.planned_ms, run.since_ms);
    }
    (envelope.run, envelope.failure) = (Some(run.number), None);
    Record {
        target: record.target.clone(),
        due_ms: run.due_ms,
        id: record.id.clone(),
        envelope: envelope.encode(),
    }
}
