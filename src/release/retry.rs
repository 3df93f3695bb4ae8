//! These functions decide whether a message whose release failed is retried or dead-lettered.
//!
//! A release that no queue took is tried again after pauses that double. A nack is different where
//! an exchange may have routed to several queues: the other queues have taken the message, and each
//! attempt gives them another copy. Such a message is sent only [`COPIES_MAX`] times, over the same
//! span of time.

use crate::amqp::{Close, Properties};
use crate::message::{Envelope, Failure, NextRun, Reason, Route, Target, headers};
use crate::store::{Record, Stored};

/// The pause doubles up to 2^12 s, a little over an hour.
const DOUBLINGS_MAX: u32 = 12;
/// A dead letter is tried for ever, at pauses of up to 2^6 s.
const DEAD_DOUBLINGS_MAX: u32 = 6;
/// A message from the shim waits for ever for a missing right, at pauses of up to 2^3 s.
const RIGHT_DOUBLINGS_MAX: u32 = 3;
pub const PAUSE_MAX_MS: u64 = 1000 << DOUBLINGS_MAX;

const COPIES_MAX: u32 = 3;
/// The second copy waits long enough for a queue to elect a leader, or to work off a burst.
const SECOND_COPY_PAUSE_MS: u64 = 15_000;
const OTHERS_MAY_HAVE_IT: &str = "; after a nack, other queues may have it already";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReleaseError {
    pub reason: Reason,
    pub error: String,
    /// This is true if the broker refused the release because the sidecar's user lacks a right.
    lacks_right: bool,
    /// This is true for a missed run of a schedule, which is neither retried nor dead-lettered.
    pub is_skipped_run: bool,
}

impl ReleaseError {
    pub fn new(reason: Reason, error: impl ToString) -> Self {
        Self {
            reason,
            error: error.to_string(),
            lacks_right: false,
            is_skipped_run: false,
        }
    }

    pub fn refusal(close: &Close) -> Self {
        match close.code {
            404 => Self::new(Reason::NoExchange, close),
            code => Self {
                lacks_right: code == 403,
                ..Self::new(Reason::Refused, close)
            },
        }
    }

    /// Returns true if the broker refused a publish because its exchange is internal.
    pub fn is_about_internal_exchange(&self) -> bool {
        self.lacks_right && self.error.contains("cannot publish to internal exchange")
    }
}

/// Returns an error if the message is later than its publisher or else its policy allows, or is a
/// missed run that its schedule skips.
pub fn too_late(
    record: &Record,
    envelope: &Envelope,
    policy_limit_ms: Option<u64>,
    now_ms: u64,
) -> Option<ReleaseError> {
    let due_ms = envelope.first_due_ms(record.due_ms);
    if envelope
        .repeat
        .as_ref()
        .is_some_and(|it| it.skips(due_ms, now_ms))
    {
        return Some(ReleaseError {
            is_skipped_run: true,
            ..ReleaseError::new(Reason::TooLate, "the run was missed")
        });
    }
    let (source, limit_ms) = match envelope.max_lateness_ms {
        _ if record.target.is_dead_letters() => return None,
        Some(limit_ms) => (headers::MAX_LATENESS, limit_ms),
        None if envelope.goes_to_exchange() => ("the policy's max_lateness", policy_limit_ms?),
        None => return None,
    };
    let late_ms = now_ms.saturating_sub(due_ms);
    (late_ms > limit_ms).then(|| {
        let error = format!("{late_ms} ms late, and {source} is {limit_ms} ms");
        ReleaseError::new(Reason::TooLate, error)
    })
}

/// Parts a failed run from its schedule, which goes on without it. Returns the record of the run
/// alone, and the next run. `counts` is as in [`Envelope::next_run`].
pub fn part_from_schedule(
    record: Record,
    counts: bool,
    now_ms: u64,
    policy_spread_ms: u64,
) -> (Record, Option<NextRun>) {
    let decoded = record.repeats().then(|| Envelope::decode(&record.envelope));
    let Some(Ok(mut envelope)) = decoded else {
        return (record, None);
    };
    let next = envelope.next_run(counts, now_ms, policy_spread_ms);
    envelope.repeat = None;
    let (id, envelope) = (None, envelope.encode());
    (
        Record {
            id,
            envelope,
            ..record
        },
        next,
    )
}

/// Returns true if the last attempt may have made the broker close a connection. A refused message
/// is in doubt only in that case. A dead letter keeps its first reason, so any failed attempt of a
/// dead letter counts.
pub fn has_ended_a_connection(stored: &Stored, envelope: &Envelope) -> bool {
    let was_refused = |failure: &Failure| {
        failure.attempts > 0
            && (failure.reason == Reason::Refused || stored.record.target.is_dead_letters())
    };
    stored.in_doubt && envelope.failure.as_deref().is_some_and(was_refused)
}

/// Returns the record with a later due time. The envelope keeps the time that the publisher asked
/// for.
pub fn postponed(record: Record, due_ms: u64) -> Record {
    let envelope = Envelope::decode(&record.envelope).map(|mut envelope| {
        envelope
            .failure
            .get_or_insert_with(|| first_failure(&record, Reason::Refused));
        envelope.encode()
    });
    Record {
        due_ms,
        envelope: envelope.unwrap_or(record.envelope),
        ..record
    }
}

/// Returns the record that replaces a failed record: either a retry or a dead letter. Returns
/// `None` for the reply to a cancel, which is sent only once.
pub fn after_failure(
    record: Record,
    error: ReleaseError,
    attempts_max: u32,
    now_ms: u64,
) -> Option<Record> {
    let Ok(mut envelope) = Envelope::decode(&record.envelope) else {
        return Some(Record {
            target: record.target.dead_letters(),
            due_ms: now_ms + PAUSE_MAX_MS,
            id: None,
            ..record
        });
    };
    if envelope.route == Route::Reply {
        return None;
    }
    let was_nacked = envelope
        .failure
        .as_ref()
        .is_some_and(|it| it.reason == Reason::Nacked);
    let makes_copies = (was_nacked || error.reason == Reason::Nacked)
        && may_reach_several_queues(&record.target, &envelope);
    let failure = envelope
        .failure
        .get_or_insert_with(|| first_failure(&record, error.reason));
    let earlier = failure.attempts;
    failure.attempts = earlier.saturating_add(1);
    let pause_ms = if record.target.is_dead_letters() {
        Some(1000 << earlier.min(DEAD_DOUBLINGS_MAX))
    } else {
        (failure.reason, failure.error) = (error.reason, error.error);
        if makes_copies {
            failure.error += OTHERS_MAY_HAVE_IT;
        }
        if error.lacks_right && envelope.is_from_shim {
            // The publisher had its right, so the message waits until the sidecar has one too. The
            // count stays low enough for that right to be noticed soon.
            failure.attempts = if was_nacked {
                earlier
            } else {
                earlier.min(RIGHT_DOUBLINGS_MAX - 1) + 1
            };
            failure.reason = if was_nacked {
                Reason::Nacked
            } else {
                failure.reason
            };
            Some(doubling_pause_ms(earlier))
        } else if failure.attempts >= attempts_max || error.reason == Reason::TooLate {
            None
        } else if makes_copies {
            // From the first nack on, `attempts` counts copies. The reason stays `Nacked` to record
            // that.
            failure.attempts = if was_nacked { failure.attempts } else { 1 };
            failure.reason = Reason::Nacked;
            pause_after_copy_ms(failure.attempts, attempts_max)
        } else {
            Some(doubling_pause_ms(earlier))
        }
    };
    let (target, id) = match pause_ms {
        Some(_) if !record.target.is_dead_letters() => (record.target, record.id),
        Some(_) => (record.target, None),
        None => {
            (failure.reason, failure.attempts) = (error.reason, 0);
            (record.target.dead_letters(), None)
        }
    };
    Some(Record {
        target,
        due_ms: now_ms + pause_ms.unwrap_or(0),
        id,
        envelope: envelope.encode(),
    })
}

fn first_failure(record: &Record, reason: Reason) -> Box<Failure> {
    Box::new(Failure {
        reason,
        error: String::new(),
        attempts: 0,
        exchange: record.target.exchange.to_string(),
        due_ms: record.due_ms,
    })
}

fn doubling_pause_ms(earlier_attempts: u32) -> u64 {
    1000 << earlier_attempts.min(DOUBLINGS_MAX)
}

/// Returns the pause before the next copy, or `None` after the last copy. The last copy is sent
/// when the last of `attempts_max` ordinary attempts would be, or after the longest pause if that
/// is sooner.
fn pause_after_copy_ms(copies: u32, attempts_max: u32) -> Option<u64> {
    let pauses = 0..attempts_max.saturating_sub(1).min(DOUBLINGS_MAX + 1);
    let span_ms: u64 = pauses.map(doubling_pause_ms).sum();
    let first_ms = (span_ms / 3).clamp(1000, SECOND_COPY_PAUSE_MS);
    match copies {
        COPIES_MAX.. => None,
        1 => Some(first_ms),
        _ => Some(span_ms.saturating_sub(first_ms).min(PAUSE_MAX_MS)),
    }
}

/// AMQP cannot list an exchange's bindings, so only the default exchange is known to reach a single
/// queue.
fn may_reach_several_queues(target: &Target, envelope: &Envelope) -> bool {
    let has_more_keys = || {
        let headers = Properties::parse(&envelope.properties).map(|it| it.headers);
        headers.is_ok_and(|it| it.get_exact("CC").or(it.get_exact("BCC")).is_some())
    };
    envelope.goes_to_exchange() && (!target.exchange.is_empty() || has_more_keys())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails a message for each of `reasons` in turn, repeating the last reason, until the message
    /// is a dead letter. Returns the time of each attempt in seconds, and the failure of the dead
    /// letter.
    fn attempts(exchange: &str, reasons: &[Reason], attempts_max: u32) -> (Vec<u64>, Failure) {
        let mut record = Record {
            target: Target::new("/", exchange),
            due_ms: 0,
            id: None,
            envelope: Envelope::default().encode(),
        };
        let mut seconds = Vec::new();
        while !record.target.is_dead_letters() {
            let (reason, now_ms) = (reasons[seconds.len().min(reasons.len() - 1)], record.due_ms);
            seconds.push(now_ms / 1000);
            record =
                after_failure(record, ReleaseError::new(reason, ""), attempts_max, now_ms).unwrap();
        }
        let failure = Envelope::decode(&record.envelope).unwrap().failure;
        (seconds, *failure.unwrap())
    }

    #[test]
    fn a_nack_that_may_leave_copies_is_tried_three_times_over_the_usual_span() {
        let seconds = |exchange, max| attempts(exchange, &[Reason::Nacked], max).0;
        assert_eq!(seconds("", 10), [0, 1, 3, 7, 15, 31, 63, 127, 255, 511]);
        assert_eq!(seconds("orders", 10), [0, 15, 511]);
        assert_eq!(seconds("orders", u32::MAX), [0, 15, 4111]);
        assert_eq!(seconds("orders", 3), [0, 1, 3]);
        assert_eq!(seconds("orders", 2), [0, 1]);
        assert_eq!(seconds("orders", 1), [0]);
    }

    #[test]
    fn other_failures_neither_add_copies_nor_hide_them() {
        use Reason::{Nacked, NoExchange, Unroutable};
        let (seconds, _) = attempts("orders", &[NoExchange, NoExchange, Nacked], 10);
        assert_eq!(seconds, [0, 1, 3, 18, 514]);
        let (seconds, failure) = attempts("orders", &[Nacked, Unroutable], 10);
        assert_eq!((seconds.len(), failure.reason), (3, Unroutable));
        assert_eq!(failure.error, OTHERS_MAY_HAVE_IT);
    }

    #[test]
    fn pauses_double_until_the_message_is_a_dead_letter_with_its_first_due_time() {
        let mut record = Record {
            target: Target::new("/", "orders"),
            due_ms: 500,
            id: Some("order-42".into()),
            envelope: Envelope::default().encode(),
        };
        let mut times = Vec::new();
        while !record.target.is_dead_letters() {
            let (error, now_ms) = (
                ReleaseError::new(Reason::Unroutable, "no route"),
                record.due_ms,
            );
            record = after_failure(record, error, 4, now_ms).unwrap();
            times.push(record.due_ms);
        }
        assert_eq!(times, [1500, 3500, 7500, 7500]);

        let refused = ReleaseError::new(Reason::Refused, "too large");
        let record = after_failure(record, refused, 1, 9000).unwrap();
        let failure = Envelope::decode(&record.envelope).unwrap().failure.unwrap();
        assert_eq!((record.due_ms, record.id), (10_000, None));
        assert_eq!((failure.reason, failure.due_ms), (Reason::Unroutable, 500));
        assert_eq!(failure.exchange, "orders");
    }
}
