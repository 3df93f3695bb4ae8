//! A campaign runs real processes under load, injects faults, and checks every message against a
//! ledger.
//!
//! The short campaign is part of the suite. `scripts/faults` runs the long ones, which take their
//! size from `XDELAY_TEST_FAULTS` and `XDELAY_TEST_MESSAGES`. `XDELAY_TEST_FAULT` selects faults
//! for `scripts/faults isolation` by a part of their names. The broker has the shim from RabbitMQ
//! 3.13 on, unless `XDELAY_TEST_NO_SHIM` is set.

#[path = "../support/mod.rs"]
mod support;

mod deployment;
mod faults;
mod flood;
mod healthy_target;
mod isolated_faults;
mod ledger;
mod load;
mod network_namespaces;
mod queue_arguments;
mod recurring_jobs;
mod schedules;
mod shared_store;
mod shim_topology;
mod soak;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tokio::task::JoinSet;

use deployment::{Deployment, ORDERS, STUCK, WORK};
use faults::Fault;
use healthy_target::Period;
use ledger::{Ingress, Ledger, Report};
use load::{Publisher, consume};
use support::*;

/// One fault may repeat at most this many messages. For each of five targets, that is a window of
/// releases, and as many again that are confirmed and not yet deleted. For each of five queues, it
/// is one prefetch.
const DUPLICATES_MAX: usize = 5 * 2 * 2048 + 5 * 2000;

pub struct Plan {
    pub faults: Vec<Fault>,
    pub fault_count: usize,
    pub messages: usize,
    pub max_delay_ms: i64,
    pub ways_in: Vec<Ingress>,
    /// If there is more than one RabbitMQ node, the nodes form a cluster behind HAProxy.
    pub nodes: usize,
    /// If there is more than one sidecar, each gets a host of its own, and they share a store in
    /// PostgreSQL.
    pub instances: usize,
    pub sidecar_args: Vec<String>,
    /// If this field is true, the lateness of a healthy target is measured throughout.
    pub has_healthy_target: bool,
}

impl Plan {
    /// Plans for one node, one sidecar and all ways in that the broker allows. Environment variables
    /// can override the two counts.
    pub fn new(faults: Vec<Fault>, fault_count: usize, messages: usize) -> Self {
        let has_shim = can_load_shim() && std::env::var_os("XDELAY_TEST_NO_SHIM").is_none();
        let is_open = |ingress: &Ingress| has_shim || !ingress.needs_shim();
        Self {
            faults,
            fault_count: setting("XDELAY_TEST_FAULTS", fault_count),
            messages: setting("XDELAY_TEST_MESSAGES", messages),
            max_delay_ms: 4000,
            ways_in: Ingress::ALL.into_iter().filter(is_open).collect(),
            nodes: 1,
            instances: 1,
            sidecar_args: Vec::new(),
            has_healthy_target: false,
        }
    }

    /// Runs the campaign. Returns the most milliseconds by which another target's fault made the
    /// healthy target late.
    pub async fn run(self) -> i64 {
        let (mut deployment, started) = (Deployment::start(&self).await, Instant::now());
        let traffic = Traffic::start(&deployment, &self);
        let (share, mut injected) = (self.messages / self.fault_count, Vec::new());
        for fault in self.order().take(self.fault_count) {
            if self.has_healthy_target {
                deployment.load.healthy.begin(Period::Quiet).await;
            }
            let allowance = deployment.load.allowance.fetch_add(share, Relaxed) + share;
            let issued = allowance - fastrand::usize(..=share / 2);
            await_ledger(&mut deployment, "the load", |it| it.issued() >= issued).await;
            deployment.load.healthy.note((fault.period)(fault.name));
            deployment.load.ledger.lock().note_fault();
            injected.push(fault.name);
            let seconds = started.elapsed().as_secs();
            println!(
                "{seconds} s, {issued} messages, fault {}: {}",
                injected.len(),
                fault.name
            );
            (fault.inject)(&mut deployment).await;
            await_every_way_in(&mut deployment, "again").await;
            let (load, ended_ms) = (deployment.load.clone(), now_ms());
            // A schedule may be a few runs behind, so this does not wait for the next second.
            let go_on = |_: &Ledger| load.schedules.go_on_after(&load.ways_in, ended_ms - 1000);
            await_ledger(&mut deployment, "the schedules to go on", go_on).await;
            for job in &load.jobs {
                // A job that has ended may still have a run or two in its queue.
                let wanted = job.runs.load(Relaxed) + 3;
                let goes_on = |_: &Ledger| job.runs.load(Relaxed) >= wanted;
                await_ledger(&mut deployment, &format!("{} to go on", job.queue), goes_on).await;
            }
        }
        await_ledger(&mut deployment, "the load", |it| {
            it.issued() >= self.messages
        })
        .await;
        println!("{} s in all", started.elapsed().as_secs());
        for (name, count) in injected.into_iter().counts().into_iter().sorted() {
            println!("{count:4} x {name}");
        }
        traffic.finish(&mut deployment).await;
        deployment.load.healthy.report()
    }

    /// Returns endless rounds through all faults. Each round starts with one fault of every kind.
    fn order(&self) -> impl Iterator<Item = &Fault> {
        let round = || {
            let repeats = self
                .faults
                .iter()
                .flat_map(|it| std::iter::repeat_n(it, it.weight - 1));
            let mut parts = [self.faults.iter().collect_vec(), repeats.collect()];
            parts.iter_mut().for_each(|part| fastrand::shuffle(part));
            parts.concat()
        };
        std::iter::repeat_with(round).flatten()
    }
}

/// `Traffic` owns the tasks that make the load.
pub struct Traffic {
    publishers: JoinSet<()>,
    _consumers: JoinSet<()>,
    _jobs: JoinSet<()>,
    _healthy: JoinSet<()>,
}

impl Traffic {
    pub fn start(deployment: &Deployment, plan: &Plan) -> Self {
        let publishers = plan
            .ways_in
            .iter()
            .map(|&ingress| Publisher::run(deployment.load.clone(), ingress));
        let registering = schedules::ways_with_schedules(&plan.ways_in)
            .map(|ingress| schedules::register(deployment.load.clone(), ingress));
        let (mut publishers, mut readers) = (JoinSet::from_iter(publishers), JoinSet::new());
        publishers.extend(registering);
        readers.spawn(schedules::receive(deployment.load.clone()));
        let consumers =
            [ORDERS, WORK, STUCK, DEAD_LETTERS].map(|it| consume(deployment.load.clone(), it));
        let jobs = (0..deployment.load.jobs.len())
            .map(|it| recurring_jobs::run(deployment.load.clone(), it));
        readers.extend(consumers);
        let mut healthy = JoinSet::new();
        if plan.has_healthy_target {
            healthy.extend(
                (0..deployment.load.healthy.ways_in.len())
                    .map(|it| healthy_target::send(deployment.load.clone(), it)),
            );
            healthy.spawn(healthy_target::receive(deployment.load.clone()));
        }
        Self {
            _healthy: healthy,
            _jobs: jobs.collect(),
            publishers,
            _consumers: readers,
        }
    }

    /// Waits until every message has arrived, and asserts that the ledger shows no broken promise.
    pub async fn finish(self, deployment: &mut Deployment) -> Report {
        deployment.load.ending.store(true, Relaxed);
        within("the publishers to end", self.publishers.join_all()).await;
        await_ledger(deployment, "lost messages", |it| {
            it.owed(&Ingress::ALL) == 0
        })
        .await;
        // A cancel that had no effect would leave its message pending.
        let sidecar = &deployment.sidecars[0];
        let emptied = sidecar.await_metric("xdelay_pending_messages", 0);
        if tokio::time::timeout(test_timeout() * 3 / 4, emptied)
            .await
            .is_err()
        {
            panic!(
                "messages are still pending: {}",
                sidecar.ask(&["list"]).await
            );
        }
        // A cancelled message may be on its way to the consumer still.
        let client = deployment.vhost.client().await;
        eventually("the queue to empty", async || {
            client.depth(ORDERS).await == 0
        })
        .await;
        let schedules = &deployment.load.schedules;
        eventually("the last runs", async || {
            client.depth(schedules::RUNS).await == 0
        })
        .await;
        schedules.assert_kept();
        let report = deployment.load.ledger.lock().report();
        println!("{report}");
        for job in &deployment.load.jobs {
            println!("{} runs of {}", job.runs.load(Relaxed), job.queue);
        }
        let broken = [
            report.lost,
            report.early,
            report.changed,
            report.delivered_after_cancel,
        ];
        assert_eq!(broken, [0; 4], "a promise is broken");
        if deployment.load.has_shim() {
            let strays = client.depth(shim_topology::ELSEWHERE).await;
            assert_eq!(strays, 0, "messages took a binding that does not match");
        }
        assert!(report.most_duplicates_of_a_fault <= DUPLICATES_MAX);
        assert!(report.cancelled > 0);
        report
    }
}

/// Waits until `holds` is true. Fails if a sidecar ends, or if the backlog does not shrink for the
/// test timeout.
pub async fn await_ledger(
    deployment: &mut Deployment,
    what: &str,
    holds: impl Fn(&Ledger) -> bool,
) {
    let (mut least, mut since) = (usize::MAX, Instant::now());
    loop {
        for sidecar in &mut deployment.sidecars {
            assert_eq!(sidecar.process.status(), None, "a sidecar has ended");
        }
        {
            let ledger = deployment.load.ledger.lock();
            let owed = ledger.owed(&Ingress::ALL);
            if holds(&ledger) {
                return;
            } else if owed < least {
                (least, since) = (owed, Instant::now());
            }
            assert!(
                since.elapsed() < test_timeout(),
                "gave up waiting for {what}\n{}\nthe first that is missing: {:?}",
                ledger.report(),
                ledger.first_owed(),
            );
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Waits until each way in has delivered a message that was published after this call.
pub async fn await_every_way_in(deployment: &mut Deployment, when: &str) {
    let load = deployment.load.clone();
    let next = load.ledger.lock().issued();
    let works = |ledger: &Ledger| ledger.has_reached(&load.ways_in, next);
    await_ledger(deployment, &format!("every way in to work {when}"), works).await;
}

pub fn setting(variable: &str, default: usize) -> usize {
    std::env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_and_cuts_under_load_break_no_promise() {
    let plan = Plan::new(faults::quick_with_a_folder(), 8, 12_000);
    Plan {
        max_delay_ms: 1000,
        ..plan
    }
    .run()
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: scripts/faults campaign"]
async fn one_node() {
    run_with_a_healthy_target(
        [faults::all(), isolated_faults::all()].concat(),
        200,
        5_000_000,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: scripts/faults isolation"]
async fn isolation() {
    let mut faults = isolated_faults::all();
    let wanted = std::env::var("XDELAY_TEST_FAULT").unwrap_or_default();
    faults.retain(|it| it.name.contains(&wanted));
    run_with_a_healthy_target(faults, 22, 500_000).await;
}

async fn run_with_a_healthy_target(faults: Vec<Fault>, fault_count: usize, messages: usize) {
    let plan = Plan {
        has_healthy_target: true,
        ..Plan::new(faults, fault_count, messages)
    };
    let late_ms = plan.run().await;
    assert!(
        late_ms <= 1000,
        "another's fault made a target {late_ms} ms late"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: scripts/faults cluster"]
async fn three_nodes() {
    let plan = Plan::new(faults::of_a_cluster(), 20, 200_000);
    Plan { nodes: 3, ..plan }.run().await;
}
