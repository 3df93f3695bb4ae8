//! Turns the time at which a broker node took a message into a time on the sidecar's clock.
//!
//! A node's clock may be wrong by any amount, so only differences between its readings count. A
//! node that answers a poll has read its clock before the answer arrives. So the result can be too
//! late by the time that the answer took, but is never too early.
//!
//! The result must also keep the order of a publisher's messages. The offset between two clocks
//! therefore never falls in a step, but only at the steady rate of the drift that is allowed for.

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashMap;

use crate::amqp::{Table, Value};

/// Two clocks may drift apart by one part in this many.
const DRIFT_DIVISOR: i128 = 5000;
/// The quickest of this many answers counts, so that one slow answer changes nothing.
const SAMPLES: usize = 4;
/// A sample holds for this long after it was taken, and [`MARGIN_US`] covers the drift in that time.
const SAMPLE_VALID_US: i128 = 2_000_000;
const MARGIN_US: i128 = 3000;
/// A larger difference between the sidecar's two clocks is a step of its wall clock.
const STEP_MS: u64 = 50;
/// An offset that exceeds the recent samples by this much came from slow answers, and is dropped.
const EXCESS_MAX_US: i128 = 1_000_000;

/// A node's time is one reading of its clocks, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeTime {
    /// The time of a dead-lettering names no node, and is on the wall clock only.
    pub origin: Option<Origin>,
    pub wall_us: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub node: i64,
    /// The monotonic time counts only within the run of the node that has this number.
    pub boot: i64,
    pub monotonic_us: i64,
}

/// This is one reading of the sidecar's own clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub wall_ms: u64,
    pub instant: Instant,
}

#[derive(Debug, Default)]
pub struct Clocks(HashMap<i64, NodeClock>);

#[derive(Debug)]
struct NodeClock {
    last: Origin,
    last_wall_us: i64,
    sampled_at: Now,
    recent_offsets_us: VecDeque<i128>,
    offset_us: i128,
}

impl NodeTime {
    pub fn read(table: &Table<'_>) -> Option<Self> {
        let number = |name| table.get_exact(name).and_then(Value::as_integer);
        let origin = || {
            Some(Origin {
                node: number("node")?,
                boot: number("boot")?,
                monotonic_us: number("mono")?,
            })
        };
        Some(Self {
            origin: origin(),
            wall_us: number("wall")?,
        })
    }
}

impl Now {
    fn has_stepped_since(self, earlier: Self) -> bool {
        let elapsed_ms = self.instant.duration_since(earlier.instant).as_millis() as u64;
        self.wall_ms.abs_diff(earlier.wall_ms + elapsed_ms) > STEP_MS
    }
}

impl Clocks {
    /// Records a time that a node has read before `now`.
    pub fn sample(&mut self, time: NodeTime, now: Now) {
        let Some(origin) = time.origin else { return };
        let known = self.0.remove(&origin.node);
        let known = known.filter(|it| {
            it.last.boot == origin.boot
                && it.is_valid_at(origin.monotonic_us.into())
                && !now.has_stepped_since(it.sampled_at)
        });
        let (mut recent, previous_us) = match known {
            Some(it) => (it.recent_offsets_us, Some(it.offset_us)),
            None => (VecDeque::new(), None),
        };
        recent.truncate(SAMPLES - 1);
        let newest_us = i128::from(now.wall_ms) * 1000 - slowed(origin.monotonic_us.into());
        recent.push_front(newest_us);
        let best_us = recent.iter().copied().fold(newest_us, i128::min);
        let clock = NodeClock {
            last: origin,
            last_wall_us: time.wall_us,
            sampled_at: now,
            recent_offsets_us: recent,
            offset_us: previous_us
                .filter(|it| (best_us..best_us + EXCESS_MAX_US).contains(it))
                .unwrap_or(best_us),
        };
        self.0.insert(origin.node, clock);
    }

    /// Returns the latest time on the sidecar's clock at which the node's clock may have shown
    /// `time`. That is `now` if nothing better is known.
    pub fn latest_ms(&self, time: NodeTime, now: Now) -> u64 {
        let convert = |clock: &NodeClock| clock.latest_ms(time, now);
        let latest_ms = match time.origin {
            Some(origin) => self.0.get(&origin.node).map(convert),
            None => self.0.values().map(convert).max(),
        };
        latest_ms.unwrap_or(now.wall_ms)
    }
}

impl NodeClock {
    fn is_valid_at(&self, monotonic_us: i128) -> bool {
        monotonic_us <= i128::from(self.last.monotonic_us) + SAMPLE_VALID_US
    }

    fn latest_ms(&self, time: NodeTime, now: Now) -> u64 {
        let last_us = i128::from(self.last.monotonic_us);
        let monotonic_us = match time.origin {
            Some(origin) if origin.boot == self.last.boot => origin.monotonic_us.into(),
            _ => last_us + i128::from(time.wall_us) - i128::from(self.last_wall_us),
        };
        if !self.is_valid_at(monotonic_us) || now.has_stepped_since(self.sampled_at) {
            return now.wall_ms;
        }
        let latest_ms = (slowed(monotonic_us) + self.offset_us + MARGIN_US) / 1000 + 1;
        u64::try_from(latest_ms).map_or(now.wall_ms, |it| it.min(now.wall_ms))
    }
}

/// Returns a node's time on a clock that runs slower than the sidecar's can.
fn slowed(time_us: i128) -> i128 {
    time_us - time_us / DRIFT_DIVISOR
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const START_MS: u64 = 1_800_000_000_000;

    /// The node's wall clock is an hour behind, and its monotonic clock runs 100 ppm slow.
    fn node_time(real_ms: u64, boot: i64) -> NodeTime {
        let elapsed_us = real_ms as i64 * 1000 - real_ms as i64 / 10;
        NodeTime {
            origin: Some(Origin {
                node: 1,
                boot,
                monotonic_us: elapsed_us - boot * 576_460_751_000_000,
            }),
            wall_us: (START_MS as i64 - 3_600_000) * 1000 + elapsed_us,
        }
    }

    fn clock_at(start: Instant) -> impl Fn(u64) -> Now {
        move |real_ms| Now {
            wall_ms: START_MS + real_ms,
            instant: start + Duration::from_millis(real_ms),
        }
    }

    #[test]
    fn times_are_never_early_and_keep_their_order_whatever_the_polls_take() {
        let (now, mut random) = (clock_at(Instant::now()), fastrand::Rng::with_seed(1));
        let (mut clocks, mut previous_ms, mut real_ms) = (Clocks::default(), 0, 60_000);
        for _ in 0..50_000 {
            real_ms += if random.u8(..) == 0 { 600_000 } else { 250 };
            let took_ms = if random.u8(..) < 8 { 200 } else { 1 };
            clocks.sample(node_time(real_ms - took_ms, 1), now(real_ms));
            let sent_ms = real_ms - 5000;
            let found_ms = clocks.latest_ms(node_time(sent_ms, 1), now(real_ms)) - START_MS;
            assert!((sent_ms..sent_ms + 210).contains(&found_ms), "{found_ms}");
            let previous = clocks.latest_ms(node_time(sent_ms - 250, 1), now(real_ms)) - START_MS;
            assert!(previous >= previous_ms, "the message before it moved ahead");
            previous_ms = found_ms;
        }
    }

    #[test]
    fn a_time_from_an_earlier_boot_counts_by_the_wall_clock() {
        let (now, mut clocks) = (clock_at(Instant::now()), Clocks::default());
        assert_eq!(
            clocks.latest_ms(node_time(0, 1), now(9000)),
            START_MS + 9000
        );
        clocks.sample(node_time(9000, 2), now(9000));
        let found_ms = clocks.latest_ms(node_time(1000, 1), now(9000)) - START_MS;
        assert!((1000..1010).contains(&found_ms), "{found_ms}");
    }

    #[test]
    fn a_step_of_either_wall_clock_makes_nothing_early() {
        let (now, mut clocks) = (clock_at(Instant::now()), Clocks::default());
        clocks.sample(node_time(9000, 1), now(9000));
        let mut stepped_back = node_time(9100, 1);
        stepped_back.wall_us -= 60_000_000;
        assert_eq!(clocks.latest_ms(stepped_back, now(9100)), START_MS + 9100);
        let mut ahead = now(9100);
        ahead.wall_ms += 60_000;
        assert_eq!(clocks.latest_ms(node_time(9100, 1), ahead), ahead.wall_ms);
    }
}
