//! This queue decides which of a vhost's targets gets a lane next. It does no I/O.
//!
//! Publishers choose the names of targets, so tens of thousands of targets that do not exist may be
//! due at once. Each [`TargetHealth`] has its own queue, and its own small limit on lanes that are
//! starting. So missing targets and their retries never delay a target that is known to work.

use std::collections::VecDeque;

use foldhash::HashSet;

use crate::message::Target;

/// This many lanes may be starting at once, for each [`TargetHealth`] in its order.
const STARTING_MAX: [usize; 3] = [64, 16, 2];
const WORKING_MAX: usize = 1 << 16;

/// A target's health is what its last lane found out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TargetHealth {
    /// The broker confirmed a message.
    Working,
    #[default]
    Unknown,
    /// The broker confirmed no message, and a refused message waits for another attempt.
    Failing,
}

#[derive(Default)]
pub struct LaneQueue {
    /// Each [`TargetHealth`] has one queue, at the index of its variant.
    queues: [VecDeque<Target>; 3],
    starting: [usize; 3],
    queued: HashSet<Target>,
    working: HashSet<Target>,
    /// This set needs no bound: each failing target has a message in the store, so a later lane can
    /// remove the target from the set.
    failing: HashSet<Target>,
    takes_newest: bool,
}

impl LaneQueue {
    pub fn push(&mut self, target: Target) {
        if self.queued.insert(target.clone()) {
            let health = match () {
                () if self.working.contains(&target) => TargetHealth::Working,
                () if self.failing.contains(&target) => TargetHealth::Failing,
                () => TargetHealth::Unknown,
            };
            self.queues[health as usize].push_back(target);
        }
    }

    /// Returns a target whose lane may start. The lane counts as starting until [`Self::started`]
    /// is called.
    pub fn pop(&mut self) -> Option<(Target, TargetHealth)> {
        let may_start = |&health: &TargetHealth| {
            let index = health as usize;
            self.starting[index] < STARTING_MAX[index] && !self.queues[index].is_empty()
        };
        let by_priority = [
            TargetHealth::Working,
            TargetHealth::Unknown,
            TargetHealth::Failing,
        ];
        let health = by_priority.into_iter().find(may_start)?;
        let queue = &mut self.queues[health as usize];
        // A new target that falls due behind a flood of other new targets must not wait for all of
        // them, and the older targets must not wait for ever. So the two ends of the queue take
        // turns.
        self.takes_newest ^= health == TargetHealth::Unknown;
        let target = match health == TargetHealth::Unknown && self.takes_newest {
            true => queue.pop_back()?,
            false => queue.pop_front()?,
        };
        self.queued.remove(&target);
        self.starting[health as usize] += 1;
        Some((target, health))
    }

    pub fn started(&mut self, health: TargetHealth) {
        self.starting[health as usize] -= 1;
    }

    /// Records the health that a lane found. A working target counts as working until a lane finds
    /// it failing.
    pub fn ended(&mut self, target: Target, health: TargetHealth) {
        self.failing.remove(&target);
        match health {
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
        let mut queue = LaneQueue::default();
        queue.ended(target("orders"), TargetHealth::Working);
        for number in 0..50_000 {
            if number % 2 == 0 {
                queue.ended(target(number), TargetHealth::Failing);
            }
            queue.push(target(number));
        }
        assert_eq!(std::iter::from_fn(|| queue.pop()).count(), 16 + 2);

        queue.push(target("orders"));
        assert_eq!(queue.pop(), Some((target("orders"), TargetHealth::Working)));
        queue.push(target("new"));
        let next_two = [(); 2].map(|()| {
            queue.started(TargetHealth::Unknown);
            queue.pop().unwrap().0
        });
        assert!(next_two.contains(&target("new")) && next_two.contains(&target(17)));
    }

    #[test]
    fn a_target_is_queued_once_and_forgotten_when_it_no_longer_fails() {
        let mut queue = LaneQueue::default();
        queue.ended(target("mail"), TargetHealth::Failing);
        queue.push(target("mail"));
        queue.push(target("mail"));
        assert_eq!(queue.pop(), Some((target("mail"), TargetHealth::Failing)));
        assert_eq!(queue.pop(), None);
        queue.ended(target("mail"), TargetHealth::Unknown);
        assert!(queue.failing.is_empty() && queue.queued.is_empty());
    }
}
