//! Recognizes redeliveries of stored messages after the broker has crashed a reader's channel.
//!
//! A queue requeues what the reader has not acked, and delivers that first and in the same order.
//! Two messages can be the same, so a match of content alone proves nothing. A redelivery counts as
//! a repeat only where one is certain to come:
//!
//! - A delivery that was never acked comes again.
//! - A delivery whose ack was in transit may not come again. It has come again if it arrives ahead
//!   of one that was never acked. Where that cannot be shown, it is stored a second time.
//!
//! For example, `a b` were acked and `c` was not. If `a` comes first, `a b c` are repeats. If `c`
//! comes first, only `c` is. Had `c` been acked too, nothing would count as a repeat.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

/// This map holds, by queue, the deliveries that an earlier reader stored and that may come again.
#[derive(Debug, Default)]
pub struct ExpectedRepeats(BTreeMap<Bytes, ExpectedInQueue>);

#[derive(Debug, Default)]
struct ExpectedInQueue {
    fingerprints: VecDeque<u64>,
    /// This many deliveries at the front of `fingerprints` had their ack in transit.
    uncertain: usize,
}

#[derive(Debug)]
pub struct Repeats {
    expected: ExpectedRepeats,
    /// This map holds, by queue, the deliveries whose ack the broker is not known to have
    /// processed.
    deliveries: BTreeMap<Bytes, VecDeque<Delivery>>,
}

#[derive(Debug)]
struct Delivery {
    tag: u64,
    fingerprint: u64,
    is_repeat: bool,
}

impl ExpectedRepeats {
    /// Forgets the deliveries whose ack was in transit. Call this if the broker may have
    /// dead-lettered some messages, because then no later delivery is certain to come again.
    pub fn forget_uncertain(&mut self) {
        for expected in self.0.values_mut() {
            expected
                .fingerprints
                .drain(..std::mem::take(&mut expected.uncertain));
        }
    }

    fn is_next(&mut self, queue: &[u8], fingerprint: u64, redelivered: bool) -> bool {
        let Some(expected) = self.0.get_mut(queue) else {
            return false;
        };
        let uncertain = std::mem::take(&mut expected.uncertain);
        let is_provable = redelivered && uncertain < expected.fingerprints.len();
        // The last match is chosen, because it leaves the fewest repeats to expect.
        let mut candidates = expected.fingerprints.iter().take(uncertain + 1);
        let Some(index) = candidates
            .rposition(|it| *it == fingerprint)
            .filter(|_| is_provable)
        else {
            self.0.remove(queue);
            return false;
        };
        expected.fingerprints.drain(..=index);
        true
    }
}

impl Repeats {
    pub fn new(expected: ExpectedRepeats) -> Self {
        Self {
            expected,
            deliveries: BTreeMap::new(),
        }
    }

    /// Records a delivery, and returns true if an earlier reader has stored it.
    pub fn on_delivery(
        &mut self,
        queue: &[u8],
        tag: u64,
        fingerprint: u64,
        redelivered: bool,
    ) -> bool {
        let is_repeat = self.expected.is_next(queue, fingerprint, redelivered);
        let delivery = Delivery {
            tag,
            fingerprint,
            is_repeat,
        };
        match self.deliveries.get_mut(queue) {
            Some(deliveries) => deliveries.push_back(delivery),
            None => {
                _ = self
                    .deliveries
                    .insert(Bytes::copy_from_slice(queue), [delivery].into())
            }
        }
        is_repeat
    }

    /// Returns true if the loss of an ack up to `tag` could be proved for every queue.
    pub fn would_show_lost_ack(&self, tag: u64) -> bool {
        self.deliveries
            .values()
            .all(|it| it.back().is_none_or(|last| last.tag > tag))
    }

    /// Forgets the deliveries up to `tag`, whose acks the broker has processed.
    pub fn forget_up_to(&mut self, tag: u64) {
        self.deliveries.retain(|_, deliveries| {
            deliveries.drain(..deliveries.partition_point(|it| it.tag <= tag));
            !deliveries.is_empty()
        });
    }

    /// Returns the repeats that the next reader has to expect.
    pub fn into_expected(mut self, last_stored: u64, last_acked: u64) -> ExpectedRepeats {
        for (queue, deliveries) in self.deliveries {
            let stored = deliveries
                .iter()
                .take_while(|it| it.tag <= last_stored || it.is_repeat);
            let expected = self.expected.0.entry(queue).or_default();
            let still_to_come = std::mem::take(&mut expected.fingerprints);
            expected.fingerprints = stored
                .map(|it| it.fingerprint)
                .chain(still_to_come)
                .collect();
            expected.uncertain = deliveries.partition_point(|it| it.tag <= last_acked);
        }
        self.expected
    }
}
