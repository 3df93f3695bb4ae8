//! Defines a schedule, which is a message that repeats, and works out its runs.
//!
//! A store holds only the next run of a schedule. That message holds the schedule's id, and its
//! envelope has a [`Repeat`]. The commit that ends the run stores the following one.
//!
//! Each run has a *planned* time, which the rule names and from which the following run is worked
//! out. A spread, a stall or an operator changes only the due time, so runs do not drift.

use serde::{Deserialize, Serialize};

use super::rule::Rule;
use super::target::Receipt;

/// With [`Missed::Skip`], a run that is later than this is not released.
const MISSED_AFTER_MS: u64 = 60_000;

/// This struct is part of the stores' formats, so its fields keep their order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repeat {
    pub rule: Rule,
    /// The zone is an IANA name, or `None` for UTC.
    pub zone: Option<String>,
    pub times: Option<u64>,
    pub until_ms: Option<u64>,
    pub missed: Missed,
    /// This is the message's own spread, which overrides a policy's.
    pub spread_ms: Option<u64>,
    /// The pending run was published, or worked out from the one before it, at this time.
    pub since_ms: u64,
    /// The last publish named this absolute time, before which nothing may run.
    pub not_before_ms: Option<u64>,
    /// If that publish came through the broker, this receipt shows whether it has been acked.
    pub delivery: Option<Receipt>,
    pub planned_ms: u64,
}

/// This says what becomes of the runs that fall due while nothing can be released.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Missed {
    /// The first of them is released late, and stands for the others.
    #[default]
    Once,
    All,
    Skip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextRun {
    pub since_ms: u64,
    pub number: u64,
    pub planned_ms: u64,
    pub due_ms: u64,
}

impl Missed {
    pub const ALL: [Self; 3] = [Self::Once, Self::All, Self::Skip];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Once => "once",
            Self::All => "all",
            Self::Skip => "skip",
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let is_named = |it: &Self| text.trim().eq_ignore_ascii_case(it.as_str());
        Self::ALL.into_iter().find(is_named)
    }
}

impl Repeat {
    /// Returns true if a publish of `self` leaves the timing of the pending schedule as it is.
    pub fn continues(&self, pending: &Self) -> bool {
        (&self.rule, &self.zone) == (&pending.rule, &pending.zone)
            && self.not_before_ms <= Some(pending.planned_ms)
    }

    /// Returns true if the schedule has not ended before this run.
    pub fn allows(&self, number: u64, planned_ms: u64) -> bool {
        self.times.is_none_or(|times| number <= times)
            && self.until_ms.is_none_or(|until_ms| planned_ms <= until_ms)
    }

    /// Returns the run that follows the pending one, which is released or skipped at `now_ms`. It
    /// gets the given number. `policy_spread_ms` applies unless the schedule has its own spread.
    pub fn following(&self, number: u64, now_ms: u64, policy_spread_ms: u64) -> Option<NextRun> {
        let spread_ms = self.spread_ms.unwrap_or(policy_spread_ms);
        let after_ms = match self.missed {
            Missed::All => self.planned_ms,
            // The pending run is not late for as long as its spread lasts.
            Missed::Once | Missed::Skip => {
                let on_time_ms = self.spread_within(self.planned_ms, spread_ms);
                self.planned_ms.max(now_ms.saturating_sub(on_time_ms))
            }
        };
        let planned_ms = self.planned_after(after_ms)?;
        self.allows(number, planned_ms).then(|| NextRun {
            since_ms: now_ms,
            number,
            planned_ms,
            due_ms: self.spread(planned_ms, spread_ms),
        })
    }

    /// Returns true if the pending run, which fell due at `due_ms`, is to be skipped.
    pub fn skips(&self, due_ms: u64, now_ms: u64) -> bool {
        let late_ms = now_ms.saturating_sub(due_ms);
        self.missed == Missed::Skip
            && late_ms >= self.gap_after(self.planned_ms).min(MISSED_AFTER_MS)
    }

    /// Returns the planned times of the runs after the pending one, which has this number.
    pub fn later_runs(&self, number: u64, now_ms: u64) -> impl Iterator<Item = u64> {
        let first = self.following(number + 1, now_ms, 0);
        let times =
            std::iter::successors(first.map(|it| it.planned_ms), |it| self.planned_after(*it));
        let numbered = (number + 1..).zip(times);
        numbered.map_while(|(number, time)| self.allows(number, time).then_some(time))
    }

    /// Returns a random due time for a run.
    pub fn spread(&self, planned_ms: u64, spread_ms: u64) -> u64 {
        planned_ms + fastrand::u64(..=self.spread_within(planned_ms, spread_ms))
    }

    /// Shortens a spread so that it ends before the following run.
    fn spread_within(&self, planned_ms: u64, spread_ms: u64) -> u64 {
        match spread_ms {
            0 => 0,
            _ => spread_ms.min(self.gap_after(planned_ms).saturating_sub(1)),
        }
    }

    fn gap_after(&self, planned_ms: u64) -> u64 {
        let next_ms = self.planned_after(planned_ms);
        next_ms.map_or(MISSED_AFTER_MS, |it| it - planned_ms)
    }

    fn planned_after(&self, after_ms: u64) -> Option<u64> {
        self.rule
            .next_ms(self.zone.as_deref(), self.planned_ms, after_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_ten_seconds(missed: Missed) -> Repeat {
        Repeat {
            rule: Rule::EveryMs(10_000),
            zone: None,
            times: None,
            until_ms: None,
            missed,
            spread_ms: None,
            since_ms: 0,
            not_before_ms: None,
            delivery: None,
            planned_ms: 10_007,
        }
    }

    #[test]
    fn a_late_release_causes_no_drift_and_only_all_makes_up_for_missed_runs() {
        for (missed, after_outage_ms, skips) in [
            (Missed::Once, 60_007, false),
            (Missed::All, 20_007, false),
            (Missed::Skip, 60_007, true),
        ] {
            let repeat = every_ten_seconds(missed);
            let next = |now_ms| repeat.following(2, now_ms, 0).unwrap().due_ms;
            assert_eq!(
                [0, 19_000, 55_000].map(next),
                [20_007, 20_007, after_outage_ms]
            );
            let skipped = [19_000, 55_000].map(|now_ms| repeat.skips(10_007, now_ms));
            assert_eq!(skipped, [false, skips]);
        }
    }

    #[test]
    fn a_spread_ends_before_the_following_run_and_costs_none() {
        let repeat = every_ten_seconds(Missed::Once);
        let next = |_| repeat.following(2, 20_100, 3_600_000).unwrap();
        let runs = Vec::from_iter((0..1000).map(next));
        assert!(runs.iter().all(|it| it.planned_ms == 20_007));
        assert!(runs.iter().all(|it| (20_007..30_007).contains(&it.due_ms)));
        assert!(runs.iter().any(|it| it.due_ms > 29_000));
    }

    #[test]
    fn a_schedule_ends_at_its_count_or_its_time() {
        let mut repeat = every_ten_seconds(Missed::Once);
        repeat.times = Some(3);
        assert_eq!(Vec::from_iter(repeat.later_runs(1, 0)), [20_007, 30_007]);
        repeat.until_ms = Some(20_007);
        assert_eq!(Vec::from_iter(repeat.later_runs(1, 0)), [20_007]);
        assert_eq!(repeat.following(4, 0, 0), None);
    }
}
