//! Collects the figures of each run, and prints them as a Markdown table.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use itertools::Itertools;

use crate::contender::Contender;

/// The figures are listed in the order of the table's columns. The ratio column compares the first
/// figure that a row has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Figure {
    Rate,
    Cancels,
    First,
    P99,
    Median,
    P999,
    Worst,
    PeakMemory,
    Disk,
    Restart,
    IdleCpu,
    IdleWrites,
    SidecarCpu,
    DatabaseCpu,
    BrokerCpu,
    ClientCpu,
    OtherCpu,
    Messages,
}

#[derive(Default)]
pub struct Outcome {
    figures: BTreeMap<Figure, f64>,
    pub lateness_us: Option<Histogram<u64>>,
    pub lost: u64,
    pub early: u64,
    /// These messages arrived twice, or arrived although they were cancelled.
    pub surplus: u64,
}

#[derive(Default)]
pub struct Table(pub BTreeMap<Contender, Vec<Outcome>>);

impl Figure {
    fn title(self) -> &'static str {
        match self {
            Self::Rate => "messages/s",
            Self::Cancels => "cancels/s",
            Self::First => "first, ms late",
            Self::P99 => "p99, ms late",
            Self::Median => "p50",
            Self::P999 => "p99.9",
            Self::Worst => "worst",
            Self::PeakMemory => "peak RAM, MB",
            Self::Disk => "disk / message bytes",
            Self::Restart => "ready after kill -9, ms",
            Self::IdleCpu => "idle, % of a core",
            Self::IdleWrites => "idle, bytes written",
            Self::SidecarCpu => "xdelay µs",
            Self::DatabaseCpu => "PostgreSQL µs",
            Self::BrokerCpu => "broker µs",
            Self::ClientCpu => "clients µs",
            Self::OtherCpu => "other load, % of a core",
            Self::Messages => "messages",
        }
    }
}

impl Outcome {
    pub fn note(&mut self, figure: Figure, value: f64) {
        self.figures.insert(figure, value);
    }

    pub fn rate(&mut self, figure: Figure, count: u64, time: Duration) {
        self.note(figure, count as f64 / time.as_secs_f64());
    }

    /// Checks the number of pending messages, in a run in which no message arrives.
    pub fn count(&mut self, held: u64, expected: u64) {
        self.lost += expected.saturating_sub(held);
        self.surplus += held.saturating_sub(expected);
    }

    pub fn note_lateness(&mut self, lateness_us: Histogram<u64>) {
        let quantiles = [
            (Figure::Median, 0.5),
            (Figure::P99, 0.99),
            (Figure::P999, 0.999),
            (Figure::Worst, 1.0),
        ];
        for (figure, quantile) in quantiles {
            self.note(figure, lateness_us.value_at_quantile(quantile) as f64 / 1e3);
        }
        self.lateness_us = Some(lateness_us);
    }
}

impl Table {
    pub fn add(&mut self, contender: Contender, outcome: Outcome) {
        self.0.entry(contender).or_default().push(outcome);
    }

    pub fn wrong_messages_of_xdelay(&self) -> u64 {
        let own = self.0.iter().filter(|(it, _)| it.is_xdelay());
        own.flat_map(|(_, runs)| wrong_messages(runs)).sum()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (figure, value) in &self.figures {
            write!(f, "{} {}; ", figure.title(), rounded(*value))?;
        }
        let (lost, early, surplus) = (self.lost, self.early, self.surplus);
        write!(f, "{lost} lost, {early} early, {surplus} doubled")
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcomes = self.0.values().flatten();
        let figures: BTreeSet<_> = outcomes.flat_map(|it| it.figures.keys()).collect();
        let (Some(&&main), Some((leader, leading))) = (figures.first(), self.0.first_key_value())
        else {
            return writeln!(f, "Nothing ran.");
        };
        let titles = figures.iter().map(|it| it.title()).join(" | ");
        let ratio = format!("{leader} ÷ this");
        writeln!(f, "| | {titles} | {ratio} | lost, early, doubled |")?;
        writeln!(f, "|---|{}", "--:|".repeat(figures.len() + 2))?;
        for (contender, runs) in &self.0 {
            let cell = |&&figure: &&Figure| match spread(runs, figure) {
                Some([least, median, most]) if figure == main && runs.len() > 1 => {
                    let [least, median, most] = [least, median, most].map(rounded);
                    format!("{median} ({least} to {most})")
                }
                Some([_, median, _]) => rounded(median),
                None => String::new(),
            };
            let cells = figures.iter().map(cell).join(" | ");
            let ratio = spread(leading, main)
                .zip(spread(runs, main))
                .map_or_else(String::new, |(first, this)| rounded(first[1] / this[1]));
            let wrong_messages = wrong_messages(runs).iter().join(", ");
            writeln!(f, "| {contender} | {cells} | {ratio} | {wrong_messages} |")?;
        }
        Ok(())
    }
}

/// Returns the least, the median and the greatest value of a figure.
fn spread(runs: &[Outcome], figure: Figure) -> Option<[f64; 3]> {
    let values = runs.iter().filter_map(|it| it.figures.get(&figure));
    let values: Vec<f64> = values.copied().sorted_by(f64::total_cmp).collect();
    let last = values.len().checked_sub(1)?;
    let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
    Some([values[0], median, values[last]])
}

fn wrong_messages(runs: &[Outcome]) -> [u64; 3] {
    let sum = |count: fn(&Outcome) -> u64| runs.iter().map(count).sum();
    [sum(|it| it.lost), sum(|it| it.early), sum(|it| it.surplus)]
}

/// Formats a value with three significant digits, and commas between thousands.
fn rounded(value: f64) -> String {
    match value {
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => {
            let unit = 10f64.powi(value.log10() as i32 - 2);
            let digits = format!("{:.0}", (value / unit).round() * unit);
            let groups = digits.as_bytes().rchunks(3).rev();
            groups.map(String::from_utf8_lossy).join(",")
        }
    }
}
