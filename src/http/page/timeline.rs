//! Computes the overview's bar chart of how many messages fall due when.

use jiff::Timestamp;

use super::html::{Result, overview_link};
use crate::admin::Admin;
use crate::admin::filter::Filter;
use crate::admin::status::Status;
use crate::clock;
use crate::message::Target;
use crate::store::TargetFilter;

const MINUTE_MS: u64 = 60_000;
const HOUR_MS: u64 = 60 * MINUTE_MS;
const LABELS: u64 = 6;

/// Each range has a name, a number of bars, the width of a bar, and the format of its label. One
/// more bar comes ahead of these, for the interval that has begun already.
const RANGES: [(&str, u64, u64, &str); 4] = [
    ("1 hour", 60, MINUTE_MS, "%H:%M"),
    ("24 hours", 48, HOUR_MS / 2, "%H:%M"),
    ("7 days", 42, 4 * HOUR_MS, "%a %H:%M"),
    ("30 days", 30, 24 * HOUR_MS, "%b %-d"),
];

pub struct Timeline {
    pub bars: Vec<Bar>,
    pub peak: u64,
    pub overdue: u64,
    /// This many messages are due after the last bar.
    pub later: u64,
    /// Each entry has the name of a range, its link, and whether it is the range shown.
    pub ranges: Vec<(&'static str, String, bool)>,
}

pub struct Bar {
    pub messages: u64,
    pub percent: u64,
    pub start: String,
    pub is_labelled: bool,
    pub link: String,
}

impl Timeline {
    pub async fn load(
        admin: &Admin,
        selection: &TargetFilter,
        range: Option<&str>,
        status: &Status,
    ) -> Result<Self> {
        let chosen = RANGES.into_iter().find(|(name, ..)| Some(*name) == range);
        let (chosen, bars, width_ms, format) = chosen.unwrap_or(RANGES[1]);
        let now_ms = clock::now_ms();
        let edge = |index: u64| ((now_ms / width_ms + index) * width_ms).max(now_ms);
        let edges: Vec<_> = (0..=bars + 1).map(edge).collect();
        let counts = admin
            .count_by_due_time(selection.clone(), edges.clone())
            .await?;
        let (overdue, counts) = counts.split_first().unwrap_or((&0, &[]));
        let peak = counts.iter().copied().max().unwrap_or(0);

        let link_with = |due_after, due_before, range: &str| {
            let filter = Filter {
                selection: selection.clone(),
                due_after,
                due_before,
                ..Filter::default()
            };
            overview_link([filter.parameters(), vec![("range", range.into())]].concat())
        };
        let bar = |(index, (&messages, edges)): (u64, (&u64, &[u64]))| {
            let start = Timestamp::from_millisecond(edges[0] as i64).unwrap_or_default();
            Bar {
                messages,
                percent: (100 * messages).div_ceil(peak.max(1)),
                start: start.strftime(format).to_string(),
                is_labelled: index.is_multiple_of(bars / LABELS) && index < bars,
                link: link_with(Some(edges[0]), Some(edges[1]), chosen),
            }
        };
        let pending: u64 = status
            .targets
            .iter()
            .filter(|it| selection.matches(&Target::new(&*it.vhost, &*it.exchange)))
            .map(|it| it.pending_messages)
            .sum();
        let ranges = RANGES.map(|(name, ..)| (name, link_with(None, None, name), name == chosen));
        Ok(Self {
            bars: (0..)
                .zip(counts.iter().zip(edges.windows(2)))
                .map(bar)
                .collect(),
            peak,
            overdue: *overdue,
            later: pending.saturating_sub(overdue + counts.iter().sum::<u64>()),
            ranges: ranges.into(),
        })
    }
}
