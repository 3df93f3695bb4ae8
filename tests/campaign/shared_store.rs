//! Runs campaigns against three instances and a PostgreSQL primary with a synchronous standby, each
//! on its own host.

use std::collections::BTreeMap;
use std::ops::Range;

use rustix::process::Signal;

use crate::deployment::{Deployment, ORDERS};
use crate::faults::{self, Fault, wait};
use crate::network_namespaces::{Host, Network};
use crate::support::*;
use crate::{Plan, setting};

const INSTANCES: usize = 3;
const EVERYONE: &str = "0.0.0.0/0";
/// An outage lasts from a moment to well past the 3 s after which an instance is given up.
const OUTAGE_MS: Range<u64> = 1000..9000;
const CONFIG: &str =
    "synchronous_standby_names = '*'\nwal_keep_size = 512MB\nwal_retrieve_retry_interval = 500ms";

pub struct SharedStoreHosts {
    pub network: Network,
    /// Each sidecar has one of these hosts.
    pub hosts: Vec<Host>,
    /// The primary comes first.
    servers: [(Postgres, Host); 2],
}

/// This type names what an instance is cut off from.
#[derive(Clone, Copy, Debug)]
enum Unreachable {
    Anyone,
    Database,
    /// The applications are unreachable too, because they are on the broker's host.
    Broker,
}

impl SharedStoreHosts {
    pub async fn new(instances: usize) -> Self {
        let mut network = Network::new().await;
        let mut hosts = Vec::new();
        for _ in 0..instances {
            hosts.push(network.host().await);
        }
        let (first, second) = (network.host().await, network.host().await);
        let mut primary = Postgres::stopped(CONFIG).await;
        let rules = "host all all samenet trust\nhost replication all samenet trust";
        primary.give("pg_hba.conf", rules);
        primary.move_to(&first.address, primary.port, first.launcher());
        primary.restart().await;
        let standby = follow(&primary, &second, free_port()).await;
        Self {
            network,
            hosts,
            servers: [(primary, first), (standby, second)],
        }
    }

    pub fn url(&self) -> String {
        let [first, second] = self
            .servers
            .each_ref()
            .map(|(it, _)| format!("{}:{}", it.host, it.port));
        format!("postgres://xdelay@{first},{second}/postgres")
    }

    async fn cut_off(&self, instance: usize, from: Unreachable) {
        let [first, second] = self.servers.each_ref().map(|(_, host)| &host.address);
        let addresses = match from {
            Unreachable::Anyone => EVERYONE.into(),
            Unreachable::Database => format!("{first},{second}"),
            Unreachable::Broker => self.network.address.clone(),
        };
        self.hosts[instance].cut_off(&addresses).await;
    }

    /// Promotes the standby. After `overlap_ms`, the old primary makes way for a new standby.
    async fn fail_over(&mut self, overlap_ms: Range<u64>) {
        self.servers.swap(0, 1);
        let [(primary, _), (old, host)] = &mut self.servers;
        primary.promote().await;
        wait(overlap_ms).await;
        old.crash().await;
        host.heal().await;
        *old = follow(primary, host, old.port).await;
    }
}

async fn follow(primary: &Postgres, host: &Host, port: u16) -> Postgres {
    let mut standby = primary.standby().await;
    standby.move_to(&host.address, port, host.launcher());
    standby.restart().await;
    standby
}

fn shared_hosts(deployment: &mut Deployment) -> &mut SharedStoreHosts {
    deployment.shared_hosts.as_mut().unwrap()
}

fn partition(name: &'static str, from: Unreachable) -> Fault {
    Fault::new(name, 2, async move |deployment| {
        let (shared_hosts, instance) = (shared_hosts(deployment), fastrand::usize(..INSTANCES));
        shared_hosts.cut_off(instance, from).await;
        wait(OUTAGE_MS).await;
        shared_hosts.hosts[instance].heal().await;
    })
}

fn all_faults() -> Vec<Fault> {
    let own = [
        partition("instance cut off", Unreachable::Anyone),
        partition("instance cut off from the database", Unreachable::Database),
        partition("instance cut off from the broker", Unreachable::Broker),
        Fault::new("instance lost", 2, async |deployment| {
            let sidecar = deployment.any_sidecar();
            sidecar.kill();
            wait(OUTAGE_MS).await;
            sidecar.respawn();
        }),
        Fault::new("instance frozen", 2, async |deployment| {
            faults::freeze(deployment, OUTAGE_MS).await
        }),
        Fault::new("rolling restart", 1, async |deployment| {
            for sidecar in &mut deployment.sidecars {
                sidecar.ready().await;
                sidecar.terminate().await;
                sidecar.restart().await;
            }
        }),
        // The ledger makes no allowance for this step, because instances follow the database's
        // clock.
        Fault::new(
            "one clock stepped by up to an hour",
            1,
            async |deployment| {
                deployment.set_clock_of(fastrand::usize(..INSTANCES), fastrand::i64(-3600..3600));
                wait(2000..3000).await;
            },
        ),
        Fault::new("primary crashed and restarted", 1, async |deployment| {
            shared_hosts(deployment).servers[0].0.restart().await;
        }),
        Fault::new("standby cut off", 1, async |deployment| {
            let host = &shared_hosts(deployment).servers[1].1;
            host.cut_off(EVERYONE).await;
            wait(2000..14_000).await;
            host.heal().await;
        }),
        Fault::new("primary lost, standby promoted", 1, async |deployment| {
            let shared_hosts = shared_hosts(deployment);
            let (primary, host) = &mut shared_hosts.servers[0];
            host.cut_off(EVERYONE).await;
            primary.crash().await;
            shared_hosts.fail_over(0..3000).await;
        }),
        // For a while there are two primaries, and the instances reach both.
        Fault::new(
            "standby promoted beside a live primary",
            1,
            async |deployment| {
                let shared_hosts = shared_hosts(deployment);
                let [(_, primary), (_, standby)] = &shared_hosts.servers;
                primary.cut_off(&standby.address).await;
                shared_hosts.fail_over(2000..14_000).await;
            },
        ),
    ];
    let quick = faults::quick()
        .into_iter()
        .map(|it| Fault { weight: 2, ..it });
    quick.chain(own).collect()
}

fn plan(faults: Vec<Fault>) -> Plan {
    Plan {
        instances: INSTANCES,
        ..Plan::new(faults, 66, 1_000_000)
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long, and needs root"]
async fn campaign() {
    plan(all_faults()).run().await;
}

#[derive(Clone, Copy, Debug)]
enum Loss {
    Signal(Signal),
    CutOff(Unreachable),
}

/// Takes an instance away while every target has a message due each 50 ms. The worst lateness is
/// then how long its targets went unserved.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "timed, and needs root"]
async fn takeover() {
    let mut deployment = Deployment::start(&plan(Vec::new())).await;
    let client = deployment.vhost.client().await;
    let targets = Vec::from_iter((0..30).map(|n| format!("target-{n}")));
    for target in &targets {
        client.exchange(target, "fanout", Default::default()).await;
        client.bind(ORDERS, target, "").await;
    }
    let mut inbox = client.consume(ORDERS).await;
    let losses = [
        ("SIGTERM", Loss::Signal(Signal::TERM), 1000),
        ("killed", Loss::Signal(Signal::KILL), 5000),
        ("frozen", Loss::Signal(Signal::STOP), 5000),
        ("cut off", Loss::CutOff(Unreachable::Anyone), 5000),
        (
            "cut off from the database",
            Loss::CutOff(Unreachable::Database),
            5000,
        ),
        (
            "cut off from the broker",
            Loss::CutOff(Unreachable::Broker),
            5000,
        ),
    ];
    let mut missed = Vec::new();
    for (name, loss, limit_ms) in losses.repeat(setting("XDELAY_TEST_ROUNDS", 3)) {
        let (start_ms, count) = (now_ms() + 1500, 40 * targets.len());
        let message = |n: usize| {
            let due_ms = start_ms + (50 * n / targets.len()) as i64;
            Message::to("")
                .target(&targets[n % targets.len()])
                .until(due_ms)
                .number(n)
        };
        client.send_all((0..count).map(message)).await;
        deployment.sidecars[0]
            .await_metric("xdelay_pending_messages", count)
            .await;
        sleep_until_ms(start_ms + fastrand::i64(500..1000)).await;
        let victim = fastrand::usize(..INSTANCES);
        assert!(
            deployment.sidecars[victim]
                .metric("xdelay_released_total")
                .await
                > 0.0
        );
        match loss {
            Loss::Signal(signal) => deployment.sidecars[victim].process.signal(signal),
            Loss::CutOff(from) => shared_hosts(&mut deployment).cut_off(victim, from).await,
        }

        let (mut lateness_ms, mut arrivals) = (BTreeMap::new(), 0);
        while lateness_ms.len() < count {
            let arrival = inbox.next().await;
            arrival.assert_not_early();
            arrivals += 1;
            lateness_ms
                .entry(arrival.number())
                .or_insert(arrival.at_ms() - arrival.due_ms());
        }
        deployment.sidecars[victim].kill();
        shared_hosts(&mut deployment).hosts[victim].heal().await;
        deployment.sidecars[victim].restart().await;
        deployment.sidecars[0]
            .await_metric("xdelay_pending_messages", 0)
            .await;
        // Once this marker has come through, the intake has a reader again.
        client.send(Message::to(ORDERS).body("marker")).await;
        let duplicates = arrivals - count + inbox.before("marker").await.len();

        let worst_ms = lateness_ms.into_values().max().unwrap();
        println!("{name}: at worst {worst_ms} ms late, {duplicates} duplicates");
        if worst_ms >= limit_ms || (name == "SIGTERM" && duplicates > 0) {
            missed.push(name);
        }
    }
    assert_eq!(missed, [""; 0]);
}
