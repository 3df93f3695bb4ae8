//! This file gives the wall-clock time, in milliseconds since the Unix epoch.
//!
//! [`now_ms`] rounds down and [`arrival_ms`] rounds up, so that rounding never makes a message
//! early. A process can [`follow`] another clock, as instances that share a store follow the
//! database's. The two functions then also allow for the round trip to that clock.

use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use parking_lot::RwLock;

/// Two clocks are assumed to drift apart by no more than one part in this many.
const DRIFT_DIVISOR: u32 = 2000;

static FOLLOWED: RwLock<Option<Followed>> = RwLock::new(None);

/// Another clock showed `time`, counted from the Unix epoch, at some instant after it was `asked`.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub time: Duration,
    pub asked: Instant,
}

/// At the instant `at`, the followed clock showed a time between `earliest` and `latest`.
#[derive(Clone, Copy, Debug)]
struct Followed {
    at: Instant,
    earliest: Duration,
    latest: Duration,
    /// Arrival times never go below this floor. Otherwise a more exact reading could turn them
    /// back, and a message would overtake an earlier one.
    floor: Duration,
}

/// Returns the time to compare a due time with.
pub fn now_ms() -> u64 {
    bounds().0.as_millis() as u64
}

/// Returns the time to count a delay from.
pub fn arrival_ms() -> u64 {
    bounds().1.as_nanos().div_ceil(1_000_000) as u64
}

/// Returns how long ago `time_ms` was, or zero if that time is still to come.
pub fn since(time_ms: u64) -> Duration {
    bounds().0.saturating_sub(Duration::from_millis(time_ms))
}

/// Returns how long it is until `time_ms`, or zero if that time has passed.
pub fn until(time_ms: u64) -> Duration {
    Duration::from_millis(time_ms).saturating_sub(bounds().0)
}

/// Makes the whole process keep the time of the clock that has just given this reading.
pub fn follow(Reading { time, asked }: Reading) {
    let mut followed = FOLLOWED.write();
    *followed = Some(Followed::new(*followed, time, asked, Instant::now()));
}

/// Formats a time as RFC 3339 in UTC, with milliseconds.
pub fn format(time_ms: u64) -> String {
    let time = i64::try_from(time_ms).ok();
    let time = time.and_then(|time| Timestamp::from_millisecond(time).ok());
    format!("{:.3}", time.unwrap_or(Timestamp::MAX))
}

/// Returns a lower and an upper bound of the current time.
fn bounds() -> (Duration, Duration) {
    match &*FOLLOWED.read() {
        Some(followed) => {
            let (earliest, latest) = followed.bounds(Instant::now());
            (earliest, latest.max(followed.floor))
        }
        None => {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            (now, now)
        }
    }
}

impl Followed {
    fn new(before: Option<Self>, reading: Duration, asked: Instant, at: Instant) -> Self {
        let mut new = Self {
            at,
            earliest: reading,
            latest: reading + (at - asked),
            floor: Duration::ZERO,
        };
        // A slow reply gives wide bounds, so the earlier bounds still narrow them. If the two do
        // not overlap, the clock has stepped, and only the new bounds count.
        if let Some(before) = before
            && let (earliest, latest) = before.bounds(at)
            && earliest <= new.latest
            && new.earliest <= latest
        {
            new.earliest = new.earliest.max(earliest);
            new.latest = new.latest.min(latest);
            new.floor = before.floor.max(latest);
        }
        new
    }

    fn bounds(&self, now: Instant) -> (Duration, Duration) {
        let passed = now - self.at;
        let drift = passed / DRIFT_DIVISOR;
        (self.earliest + passed - drift, self.latest + passed + drift)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_followed_clock_is_narrowed_by_quick_answers_and_reset_by_a_step() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let read = |before, reading, asked, answered| {
            Followed::new(before, ms(reading), start + ms(asked), start + ms(answered))
        };
        let slow = read(None, 5_090, 0, 100);
        assert_eq!((slow.earliest, slow.latest), (ms(5_090), ms(5_190)));

        let quick = read(Some(slow), 5_100, 100, 101);
        assert_eq!((quick.earliest, quick.latest), (ms(5_100), ms(5_101)));
        assert!(quick.floor >= slow.latest);

        let slow_again = read(Some(quick), 5_300, 200, 400);
        assert!(slow_again.latest - slow_again.earliest < ms(2));

        let stepped = read(Some(slow_again), 1_000, 500, 501);
        assert_eq!((stepped.latest, stepped.floor), (ms(1_001), ms(0)));
    }
}
