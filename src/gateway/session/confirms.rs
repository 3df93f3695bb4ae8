//! The confirm numbers of one channel.
//!
//! The client numbers all its publishes, and the broker only those that reach it. Each is settled
//! exactly once, and a `multiple` never reaches past one that is still open.

use std::collections::VecDeque;

use crate::amqp::Settle;

#[derive(Debug, Default)]
pub struct Confirms {
    published: u64,
    passed_on: u64,
    /// Open publishes, in order: the client's number beside the batch that stores the message.
    held: VecDeque<(u64, u64)>,
    /// Open publishes, in order: the client's number beside the broker's.
    passed: VecDeque<(u64, u64)>,
    /// The client's numbers that are being settled. Kept for its allocation.
    settling: Vec<u64>,
}

impl Confirms {
    /// A publish goes to the store in this batch. Batch numbers never fall.
    pub fn hold(&mut self, batch: u64) {
        self.published += 1;
        self.held.push_back((self.published, batch));
    }

    /// A publish goes to the broker.
    pub fn pass(&mut self) {
        self.published += 1;
        self.passed_on += 1;
        self.passed.push_back((self.published, self.passed_on));
    }

    /// A publish of the gateway's own goes to the broker. The client does not get its confirm.
    pub fn skip(&mut self) {
        self.passed_on += 1;
    }

    /// Every batch up to this one is durable. Gives the acks for the client.
    pub fn on_durable(&mut self, batch: u64) -> impl Iterator<Item = Settle> {
        let count = self.held.partition_point(|&(_, it)| it <= batch);
        (self.settling).extend(self.held.drain(..count).map(|(number, _)| number));
        self.settle()
    }

    /// Turns an ack or a nack of the broker's into those for the client.
    pub fn on_broker(&mut self, settle: Settle) -> impl Iterator<Item = Settle> {
        let last = match settle.tag {
            0 if settle.multiple => u64::MAX,
            tag => tag,
        };
        let first = if settle.multiple { 0 } else { last };
        let start = self.passed.partition_point(|&(_, it)| it < first);
        let end = self.passed.partition_point(|&(_, it)| it <= last);
        (self.settling).extend(self.passed.drain(start..end).map(|(number, _)| number));
        self.settle()
    }

    pub fn are_settled(&self) -> bool {
        self.held.is_empty() && self.passed.is_empty()
    }

    pub fn shrink(&mut self) {
        self.held.shrink_to_fit();
        self.passed.shrink_to_fit();
        self.settling.shrink_to_fit();
    }

    /// One frame for all that lie below the first open publish, and one for each of the others.
    fn settle(&mut self) -> impl Iterator<Item = Settle> {
        let open = [self.held.front(), self.passed.front()].into_iter();
        let first_open = open.flatten().map(|&(number, _)| number).min();
        let below = (self.settling).partition_point(|&it| first_open.is_none_or(|open| it < open));
        let numbers = self.settling.drain(..).enumerate();
        (numbers.skip(below.saturating_sub(1))).map(move |(index, tag)| Settle {
            tag,
            multiple: index > 0 && index < below,
            requeue: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Settles as a client does, and gives the publishes that the frames meant.
    fn apply(open: &mut BTreeSet<u64>, frames: impl Iterator<Item = Settle>) -> Vec<u64> {
        let mut settled = Vec::new();
        for frame in frames {
            assert!(open.contains(&frame.tag), "{frame:?} is not open");
            let first = if frame.multiple { 0 } else { frame.tag };
            settled.extend(open.extract_if(first..=frame.tag, |_| true));
        }
        settled
    }

    #[test]
    fn the_client_hears_of_exactly_the_publishes_that_are_settled() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut confirms = Confirms::default();
            let mut open = BTreeSet::new();
            let (mut held, mut passed) = (Vec::new(), Vec::new());
            let (mut published, mut passed_on, mut batch, mut durable) = (0, 0, 1, 0);
            for _ in 0..400 {
                let (settled, expected): (_, Vec<(u64, u64)>) = match random.u8(..10) {
                    0..6 => {
                        published += 1;
                        open.insert(published);
                        if random.bool() {
                            confirms.hold(batch);
                            held.push((published, batch));
                        } else {
                            confirms.pass();
                            passed_on += 1;
                            passed.push((published, passed_on));
                        }
                        continue;
                    }
                    6 => {
                        batch += 1;
                        durable = random.u64(durable..batch);
                        let stored = held.extract_if(.., |it| it.1 <= durable).collect();
                        (apply(&mut open, confirms.on_durable(durable)), stored)
                    }
                    _ => {
                        let (tag, multiple) = (random.u64(1..passed_on + 2), random.bool());
                        let covered = |it: &mut (u64, u64)| it.1 == tag || multiple && it.1 < tag;
                        let requeue = false;
                        let frames = confirms.on_broker(Settle {
                            tag,
                            multiple,
                            requeue,
                        });
                        let settled = apply(&mut open, frames);
                        (settled, passed.extract_if(.., covered).collect())
                    }
                };
                let expected: Vec<_> = expected.iter().map(|it| it.0).collect();
                assert_eq!(settled, expected, "seed {seed}");
                assert_eq!(confirms.are_settled(), open.is_empty(), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_run_of_held_publishes_takes_one_frame() {
        let mut confirms = Confirms::default();
        (0..1000).for_each(|_| confirms.hold(1));
        let frames: Vec<_> = confirms.on_durable(1).collect();
        assert!(matches!(
            frames[..],
            [Settle {
                tag: 1000,
                multiple: true,
                ..
            }]
        ));
    }
}
