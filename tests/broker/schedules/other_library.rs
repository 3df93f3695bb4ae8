//! This test compares the times of seeded cron rules with those of cronsim, an independent library
//! that follows Debian's cron.

use fastrand::Rng;
use itertools::Itertools;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;
use xdelay::message::rule::Rule;

use crate::support::*;

const RULES: u64 = 10_000;
const RUNS: usize = 6;
/// These zones change their clocks at midnight, by half an hour, by two hours, for Ramadan, or never.
const ZONES: [&str; 10] = [
    "UTC",
    "Europe/Berlin",
    "America/New_York",
    "America/Santiago",
    "America/Havana",
    "Australia/Lord_Howe",
    "Pacific/Chatham",
    "Africa/Casablanca",
    "Antarctica/Troll",
    "Asia/Kolkata",
];

#[derive(Debug)]
struct Case {
    fields: Vec<String>,
    zone: &'static str,
    after: i64,
}

impl Case {
    /// Returns a rule, and a start shortly before a change of the clocks in 2024 or 2025.
    fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let zone = ZONES[seed as usize % ZONES.len()];
        let time = Timestamp::from_second(rng.i64(1_704_067_200..1_751_328_000)).unwrap();
        let rules = TimeZone::get(zone).unwrap();
        let change = rules.following(time).next();
        let change = change.map_or(time, |it| it.timestamp());
        let ahead = rng.choice([600, 7200, 7200, 200_000]).unwrap();
        let last_hour = rng.choice([4, 4, 23]).unwrap();
        let day = |rng: &mut Rng, range, special: &[&str]| match rng.u8(..12) {
            0 => rng.choice(special).unwrap().to_string(),
            1..3 => field(rng, range),
            _ => "*".into(),
        };
        let mut fields = vec![
            field(rng, (0, 59)),
            field(rng, (0, last_hour)),
            day(rng, (1, 31), &["L", "LW", "29-31"]),
            day(rng, (1, 12), &["MAR-NOV", "feb,oct"]),
            day(rng, (0, 6), &["MON-FRI", "7", "SUN#2", "5L", "sat,sun"]),
        ];
        if rng.u8(..5) == 0 {
            fields.insert(0, field(rng, (0, 59)));
        }
        let after = change.as_second() - rng.i64(0..ahead);
        Self {
            fields,
            zone,
            after,
        }
    }

    fn own_runs(&self) -> Vec<i64> {
        let Ok((rule, _)) = Rule::parse(&self.fields.join(" ")) else {
            return Vec::new();
        };
        let next = |it: &u64| rule.next_ms(Some(self.zone), 0, *it);
        let runs = std::iter::successors(next(&(self.after as u64 * 1000)), next);
        runs.take(RUNS).map(|it| it as i64 / 1000).collect()
    }

    /// Debian's cron wants both day fields to match if one starts with `*/`, where the docs say that
    /// either will do. A range in place of the star asks it for the same.
    fn with_either_day(&self) -> Vec<String> {
        let (mut fields, day) = (self.fields.clone(), self.fields.len() - 3);
        fields[day] = fields[day].replace("*/", "1-31/");
        fields[day + 2] = fields[day + 2].replace("*/", "0-6/");
        fields
    }
}

fn field(rng: &mut Rng, (first, last): (u32, u32)) -> String {
    let low = rng.u32(first..last);
    let (high, step) = (rng.u32(low + 1..=last), rng.u32(2..=last / 2));
    match rng.u8(..10) {
        0 | 1 => "*".into(),
        2 => format!("*/{step}"),
        3 => format!("{low}-{high}"),
        4 => format!("{low}-{high}/{step}"),
        5 => format!("{low},{high}"),
        _ => rng.u32(first..=last).to_string(),
    }
}

/// Returns the cases whose runs cronsim gives otherwise, for these fields and arguments.
async fn differing(cases: Vec<Case>, fields: fn(&Case) -> Vec<String>, args: &[&str]) -> Vec<Case> {
    let line = |it: &Case| json!([fields(it).join(" "), it.zone, it.after, RUNS]).to_string();
    let mut program = python();
    program
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/clients/next_runs.py"
        ))
        .args(args);
    let output = CommandOutput::of(program, cases.iter().map(line).join("\n")).await;
    assert!(output.succeeded, "{}", output.stderr);
    let differs = |(case, runs): &(Case, &str)| {
        case.own_runs() != serde_json::from_str::<Vec<i64>>(runs).unwrap()
    };
    let compared = cases.into_iter().zip_eq(output.stdout.lines());
    compared.filter(differs).map(|(case, _)| case).collect()
}

#[tokio::test]
async fn next_runs_agree_with_another_library_across_changes_of_the_clocks() {
    let cases = differing(
        (0..RULES).map(Case::new).collect(),
        |it| it.fields.clone(),
        &[],
    )
    .await;
    println!("{} of {RULES} differ", cases.len());
    let cases = differing(cases, Case::with_either_day, &[]).await;
    // cronsim has no rule for a fixed time with seconds. It also steps by whole hours, and so misses
    // runs where the clocks change by half an hour or at a quarter to, and it steps over a day that has
    // no midnight.
    let kinds = cases.iter().counts_by(|it| match it.zone {
        _ if it.fields.len() == 6 => "six fields",
        "Australia/Lord_Howe" | "Pacific/Chatham" => "an uneven change",
        "America/Santiago" | "America/Havana" => "a change at midnight",
        _ => panic!("nothing explains {it:?}"),
    });
    println!(
        "{} differ apart from the day fields: {kinds:?}",
        cases.len()
    );
    let cases = differing(cases, Case::with_either_day, &["local"]).await;
    assert!(cases.is_empty(), "the docs do not explain {cases:?}");
}
