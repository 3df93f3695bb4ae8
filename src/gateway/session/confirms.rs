//! Translates the confirm numbers of one channel.
//!
//! The client numbers all its publishes, and the broker only those that reach it. Each publish is
//! confirmed exactly once, and a `multiple` never covers one that is still unconfirmed.

use std::collections::VecDeque;

use crate::amqp::Acknowledgement;

#[derive(Debug, Default)]
pub struct Confirms {
    published_count: u64,
    forwarded_count: u64,
    /// Each unconfirmed held publish has the client's number and its batch number here, in order.
    held: VecDeque<(u64, u64)>,
    /// Each unconfirmed forwarded publish has the client's number and the broker's here, in order.
    forwarded: VecDeque<(u64, u64)>,
    /// This scratch buffer has the client's numbers that are being confirmed.
    settling: Vec<u64>,
}

impl Confirms {
    /// Records a publish that goes to the store in this batch. Batch numbers never decrease.
    pub fn hold(&mut self, batch: u64) {
        debug_assert!(self.held.back().is_none_or(|&(_, last)| last <= batch));
        self.published_count += 1;
        self.held.push_back((self.published_count, batch));
    }

    /// Records a publish that goes to the broker.
    pub fn forward(&mut self) {
        self.published_count += 1;
        self.forwarded_count += 1;
        self.forwarded
            .push_back((self.published_count, self.forwarded_count));
    }

    /// Records a publish of the gateway's own, whose confirm the client does not get.
    pub fn skip(&mut self) {
        self.forwarded_count += 1;
    }

    /// Returns the acks for the client now that every batch up to this one is durable.
    pub fn on_durable(&mut self, batch: u64) -> impl Iterator<Item = Acknowledgement> {
        let count = self.held.partition_point(|&(_, it)| it <= batch);
        self.settling
            .extend(self.held.drain(..count).map(|(number, _)| number));
        self.settle()
    }

    /// Translates an ack or a nack from the broker into those for the client.
    pub fn on_broker(&mut self, settle: Acknowledgement) -> impl Iterator<Item = Acknowledgement> {
        let last = match settle.tag {
            0 if settle.multiple => u64::MAX,
            tag => tag,
        };
        let first = if settle.multiple { 0 } else { last };
        let start = self.forwarded.partition_point(|&(_, it)| it < first);
        let end = self.forwarded.partition_point(|&(_, it)| it <= last);
        self.settling
            .extend(self.forwarded.drain(start..end).map(|(number, _)| number));
        self.settle()
    }

    pub fn oldest_batch(&self) -> Option<u64> {
        self.held.front().map(|&(_, batch)| batch)
    }

    pub fn are_settled(&self) -> bool {
        self.held.is_empty() && self.forwarded.is_empty()
    }

    pub fn shrink(&mut self) {
        self.held.shrink_to_fit();
        self.forwarded.shrink_to_fit();
        self.settling.shrink_to_fit();
    }

    /// Returns one confirm for all numbers in `settling` that are below the first unconfirmed
    /// publish, and one for each of the others.
    fn settle(&mut self) -> impl Iterator<Item = Acknowledgement> {
        let open = [self.held.front(), self.forwarded.front()].into_iter();
        let first_open = open.flatten().map(|&(number, _)| number).min();
        debug_assert!(self.settling.is_sorted_by(|a, b| a < b));
        debug_assert!(
            first_open.is_none_or(|it| !self.settling.contains(&it)),
            "a publish is both confirmed and unconfirmed"
        );
        let below = self
            .settling
            .partition_point(|&it| first_open.is_none_or(|open| it < open));
        let numbers = self.settling.drain(..).enumerate();
        numbers
            .skip(below.saturating_sub(1))
            .map(move |(index, tag)| Acknowledgement {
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

    /// Applies the confirms as a client does, and returns the publishes that they covered.
    fn apply(open: &mut BTreeSet<u64>, frames: impl Iterator<Item = Acknowledgement>) -> Vec<u64> {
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
                            confirms.forward();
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
                        let frames = confirms.on_broker(Acknowledgement {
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
            [Acknowledgement {
                tag: 1000,
                multiple: true,
                ..
            }]
        ));
    }
}
