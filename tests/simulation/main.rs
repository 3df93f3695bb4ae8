//! These tests run the local store and its release cycle under seeded faults, with a fake clock and
//! a fake disk.
//!
//! `XDELAY_TEST_SEEDS=17..18` runs other seeds, or replays one that failed.

mod bodies;
mod disk;
mod marks;
mod model;
mod reads;
mod recurring_jobs;
mod schedules;
mod traffic;
mod upgrade;
mod world;

use std::ops::Range;
use std::panic::{UnwindSafe, catch_unwind};

use disk::Fault;
use world::{Totals, World};

const SEEDS: Range<u64> = 0..200;
/// Each seed runs the sidecar this many times with a planned fault, and then once without.
const LIVES: usize = 8;

#[test]
fn the_promises_hold_through_random_faults() {
    let seeds = seeds();
    let run = |seed| naming(format!("seed {seed}"), move || simulate(seed).totals);
    let totals: Vec<Totals> = seeds.clone().map(run).collect();
    let sum = |count: fn(&Totals) -> u64| totals.iter().map(count).sum::<u64>();
    println!(
        "seeds {seeds:?}: {} crashes, {} commands, {} cancels, {} deliveries, {} of them repeated, \
        {} runs of jobs, {} of them scheduled behind an unconfirmed one, {} moves of large bodies",
        sum(|it| it.crashes),
        sum(|it| it.commands),
        sum(|it| it.cancels),
        sum(|it| it.deliveries),
        sum(|it| it.duplicates),
        sum(|it| it.job_runs),
        sum(|it| it.runs_behind_unconfirmed),
        sum(|it| it.large_bodies_moved),
    );
    assert!(sum(|it| it.crashes) > 0 && sum(|it| it.runs_behind_unconfirmed) > 0);
    assert!(sum(|it| it.large_bodies_moved) > 0);
}

#[test]
fn schedules_miss_no_run_and_give_none_two_receipts() {
    let run = |seed| naming(format!("seed {seed}"), move || schedules::simulate(seed));
    let (runs, crashes) = seeds()
        .map(run)
        .fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
    println!(
        "seeds {:?}: {runs} runs of schedules, {crashes} crashes",
        seeds()
    );
    assert!(runs > 0 && crashes > 0);
}

/// The steps run from the first write of a new store to the last write of a clean stop.
#[test]
fn the_promises_hold_through_a_fault_at_every_step() {
    for fault in [Fault::PowerCut, Fault::Kill, Fault::WriteError] {
        let strikes = |&step: &usize| {
            naming(format!("{fault:?} at step {step}"), move || {
                let mut world = World::new(0);
                world.live(Some((fault, step)), 50);
                let struck = world.totals.crashes == 1;
                // What a kill or an error left in the cache must not be built on.
                world.live(Some((Fault::PowerCut, 16)), 50);
                world.drain().unwrap();
                struck
            })
        };
        let steps = (0..).take_while(strikes).count();
        assert!(steps > 50, "only {steps} steps");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in [1, 7] {
        let [one, other] = [simulate(seed), simulate(seed)];
        assert_eq!(one.totals, other.totals);
        assert_eq!(one.disk.fingerprint(), other.disk.fingerprint());
    }
}

fn seeds() -> Range<u64> {
    std::env::var("XDELAY_TEST_SEEDS").map_or(SEEDS, |text| {
        let (first, end) = text.split_once("..").expect("seeds such as 0..1000");
        first.parse().unwrap()..end.parse().unwrap()
    })
}

fn simulate(seed: u64) -> World {
    use Fault::{Kill, PowerCut, ReadError, WriteError};

    let mut world = World::new(seed);
    for _ in 0..LIVES {
        let rng = &mut world.traffic.rng;
        let fault = rng.choice([PowerCut, PowerCut, PowerCut, Kill, WriteError, ReadError]);
        let fault = fault.map(|it| (it, rng.usize(..if it == ReadError { 30 } else { 100 })));
        let steps = if rng.u8(..8) == 0 { 20 } else { 100 };
        world.live(fault, steps);
    }
    world.drain().unwrap();
    world
}

fn naming<T>(case: String, run: impl FnOnce() -> T + UnwindSafe) -> T {
    catch_unwind(run).unwrap_or_else(|_| panic!("{case} failed"))
}
