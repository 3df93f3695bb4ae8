//! Which of a vhost's targets gets a lane next. It does no I/O.
//!
//! Publishers choose the names, so tens of thousands of targets that do not exist may be due at
//! once. Only a few lanes of each [`TargetHealth`] are starting at a time, and each standing has its own
//! queue. So neither those targets nor their retries keep a target waiting that is known to work.

use std::collections::VecDeque;

use foldhash::HashSet;

use crate::message::Target;

/// How many lanes of each standing may be starting.
const STARTING_MAX: [usize; 3] = [64, 16, 2];
const WORKING_MAX: usize = 1 << 16;

/// What a target's last lane found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TargetHealth {
    /// The broker confirmed a message.
    Working,
    #[default]
    Unknown,
    /// The broker confirmed none, and one that it refused waits for another attempt.
    Failing,
}

#[derive(Default)]
pub struct LaneQueue {
    /// By standing.
    queues: [VecDeque<Target>; 3],
    starting: [usize; 3],
    queued: HashSet<Target>,
    working: HashSet<Target>,
    /// Each of these has a message in the store, and so gets another lane that may take it out.
    failing: HashSet<Target>,
    takes_newest: bool,
}

impl LaneQueue {
    pub fn push(&mut self, target: Target) {
        if self.queued.insert(target.clone()) {
            let standing = match () {
                () if self.working.contains(&target) => TargetHealth::Working,
                () if self.failing.contains(&target) => TargetHealth::Failing,
                () => TargetHealth::Unknown,
            };
            self.queues[standing as usize].push_back(target);
        }
    }

    /// A target whose lane may start. It counts as starting until [`Self::started`].
    pub fn pop(&mut self) -> Option<(Target, TargetHealth)> {
        let may_start = |&standing: &TargetHealth| {
            let index = standing as usize;
            self.starting[index] < STARTING_MAX[index] && !self.queues[index].is_empty()
        };
        let standings = [
            TargetHealth::Working,
            TargetHealth::Unknown,
            TargetHealth::Failing,
        ];
        let standing = standings.into_iter().find(may_start)?;
        let queue = &mut self.queues[standing as usize];
        // A new target that falls due behind a flood of others must not wait for all of them, and
        // those must not wait for ever. So the two ends of their queue take turns.
        self.takes_newest ^= standing == TargetHealth::Unknown;
        let target = match standing == TargetHealth::Unknown && self.takes_newest {
            true => queue.pop_back()?,
            false => queue.pop_front()?,
        };
        self.queued.remove(&target);
        self.starting[standing as usize] += 1;
        Some((target, standing))
    }

    pub fn started(&mut self, standing: TargetHealth) {
        self.starting[standing as usize] -= 1;
    }

    /// Notes what a lane found. A target that works stays so until a lane finds it failing.
    pub fn ended(&mut self, target: Target, standing: TargetHealth) {
        self.failing.remove(&target);
        match standing {
            TargetHealth::Working => {
                if self.working.len() >= WORKING_MAX {
                    self.working.clear();
                }
                self.working.insert(target);
            }
            TargetHealth::Unknown => {}
            TargetHealth::Failing => {
                self.working.remove(&target);
                self.failing.insert(target);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(name: impl ToString) -> Target {
        Target::new("/", name.to_string())
    }

    #[test]
    fn a_flood_of_new_and_failing_targets_keeps_no_other_waiting() {
        let mut admission = LaneQueue::default();
        admission.ended(target("orders"), TargetHealth::Working);
        for number in 0..50_000 {
            if number % 2 == 0 {
                admission.ended(target(number), TargetHealth::Failing);
            }
            admission.push(target(number));
        }
        assert_eq!(std::iter::from_fn(|| admission.pop()).count(), 16 + 2);

        admission.push(target("orders"));
        assert_eq!(
            admission.pop(),
            Some((target("orders"), TargetHealth::Working))
        );
        admission.push(target("new"));
        let next_two = [(); 2].map(|()| {
            admission.started(TargetHealth::Unknown);
            admission.pop().unwrap().0
        });
        assert!(next_two.contains(&target("new")) && next_two.contains(&target(17)));
    }

    #[test]
    fn a_target_is_queued_once_and_forgotten_when_it_no_longer_fails() {
        let mut admission = LaneQueue::default();
        admission.ended(target("mail"), TargetHealth::Failing);
        admission.push(target("mail"));
        admission.push(target("mail"));
        assert_eq!(
            admission.pop(),
            Some((target("mail"), TargetHealth::Failing))
        );
        assert_eq!(admission.pop(), None);
        admission.ended(target("mail"), TargetHealth::Unknown);
        assert!(admission.failing.is_empty() && admission.queued.is_empty());
    }
}
