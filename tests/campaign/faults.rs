//! Defines the faults that a campaign injects into the sidecar, the network and the broker. Each
//! fault also removes its own cause, and repairs nothing else.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use rustix::process::Signal;
use serde_json::json;

use crate::await_ledger;
use crate::healthy::Period;
use crate::ledger::{Ledger, Road};
use crate::site::{ORDERS, Site};
use crate::support::*;

/// An outage of this length outlasts the two heartbeats after which either side gives a connection
/// up.
const PAST_HEARTBEATS_MS: Range<u64> = 22_000..25_000;
const BRIEFLY_MS: Range<u64> = 200..3000;

type Strike = dyn for<'a> Fn(&'a mut Site) -> LocalBoxFuture<'a, ()>;

#[derive(Clone)]
pub struct Fault {
    pub name: &'static str,
    /// The weight says how often the fault occurs in one round through all faults.
    pub weight: usize,
    pub period: fn(&'static str) -> Period,
    pub strike: Rc<Strike>,
}

impl Fault {
    pub fn new(
        name: &'static str,
        weight: usize,
        strike: impl AsyncFn(&mut Site) + 'static,
    ) -> Self {
        let strike = Rc::new(strike);
        Self {
            name,
            weight,
            period: Period::Everyone,
            strike: Rc::new(move |site| {
                let strike = strike.clone();
                async move { strike(site).await }.boxed_local()
            }),
        }
    }

    /// Makes a fault of another target, message or client, which must not make the healthy target
    /// late.
    pub fn of_another(
        name: &'static str,
        weight: usize,
        strike: impl AsyncFn(&mut Site) + 'static,
    ) -> Self {
        Self {
            period: Period::Another,
            ..Self::new(name, weight, strike)
        }
    }
}

/// Returns the faults that are over in a moment.
pub fn quick() -> Vec<Fault> {
    vec![
        Fault::new("sidecar killed", 12, async |site| {
            site.any_sidecar().respawn()
        }),
        Fault::new("connections cut mid-frame", 5, async |site| {
            site.proxy.tear();
            wait(300..600).await;
            site.proxy.cut();
        }),
        Fault::new("confirms lost", 4, async |site| {
            site.proxy.hold_replies();
            wait(100..600).await;
            site.proxy.cut();
        }),
        Fault::new("deletes race declares", 2, async |site| {
            for sidecar in &mut site.sidecars {
                sidecar.ready().await;
            }
            let early = delete_while_declaring(&site.load.gateway_urls, 10).await;
            assert_eq!(early, 0, "messages of an hour's delay have arrived");
        }),
    ]
}

/// Returns the quick faults, plus one that applies only when the store is a data folder.
pub fn quick_with_a_folder() -> Vec<Fault> {
    let mut faults = quick();
    faults.push(Fault::new("data folder lost", 2, lose_folder));
    faults
}

pub fn all() -> Vec<Fault> {
    let slow = [
        Fault::new("sidecar killed as it starts", 3, async |site| {
            let sidecar = site.any_sidecar();
            for _ in 0..3 {
                sidecar.respawn();
                wait(0..100).await;
            }
        }),
        Fault::new("sidecar terminated", 2, async |site| {
            let sidecar = site.any_sidecar();
            sidecar.terminate().await;
            sidecar.respawn();
        }),
        Fault::new("sidecar frozen", 2, async |site| {
            freeze(site, BRIEFLY_MS).await
        }),
        Fault::new("sidecar frozen past its heartbeats", 1, async |site| {
            freeze(site, 31_000..33_000).await;
        }),
        Fault::new("black hole", 2, async |site| {
            black_hole(site, BRIEFLY_MS).await
        }),
        Fault::new("black hole past the heartbeats", 1, async |site| {
            black_hole(site, PAST_HEARTBEATS_MS).await;
        }),
        Fault::new("broker killed", 1, async |site| {
            site.any_broker().restart().await
        }),
        Fault::new("memory alarm", 1, async |site| {
            let broker = site.any_broker();
            broker.set_alarm(true).await;
            wait(BRIEFLY_MS).await;
            broker.set_alarm(false).await;
        }),
        Fault::new("disk alarm", 1, async |site| {
            let broker = site.any_broker();
            broker.ctl(&["set_disk_free_limit", "1000000GB"]).await;
            wait(BRIEFLY_MS).await;
            broker.ctl(&["set_disk_free_limit", "50MB"]).await;
        }),
        Fault::new("queues deleted", 1, delete_queues),
        Fault::new("password changed", 1, async |site| {
            let path = format!("users/{}", site.user.name);
            for password in ["another", &site.user.password] {
                let account = json!({ "password": password, "tags": "" });
                site.vhost.management.put(&path, account).await;
                site.proxy.cut();
                wait(BRIEFLY_MS).await;
            }
        }),
        Fault::new("permission revoked", 1, async |site| {
            site.vhost
                .permit(&site.user, ".*", "^x-delayed", ".*")
                .await;
            // The connections are cut because an open channel caches its permissions.
            site.proxy.cut();
            wait(1000..4000).await;
            site.vhost.permit(&site.user, ".*", ".*", ".*").await;
        }),
        Fault::new("clock stepped back, then forward", 2, async |site| {
            let seconds = fastrand::choice([2, 1800]).unwrap();
            site.load.ledger.lock().set_clock_lag(seconds * 1000);
            for offset in [-seconds, 0] {
                site.set_clock(offset);
                wait(3000..3500).await;
            }
            site.load.ledger.lock().set_clock_lag(0);
        }),
    ];
    quick_with_a_folder().into_iter().chain(slow).collect()
}

/// Returns the faults for a broker that has several nodes.
pub fn of_a_cluster() -> Vec<Fault> {
    vec![
        Fault::new("node lost", 12, async |site| {
            let node = fastrand::usize(..site.brokers.len());
            site.brokers[node].kill();
            let next = site.load.ledger.lock().issued();
            let works = |ledger: &Ledger| ledger.has_reached(&Road::ALL, next);
            await_ledger(site, "every road to work without the node", works).await;
            site.brokers[node].restart().await;
        }),
        // With another cookie for each peer, neither side can connect again.
        Fault::new("node partitioned", 12, async |site| {
            let peers = "N <- rabbit_nodes:list_members(), N /= node()";
            let broker = site.any_broker();
            let cut = format!(
                "Peers = [N || {peers}], \
                 [{{erlang:set_cookie(N, cut), erlang:disconnect_node(N)}} || N <- Peers], \
                 timer:sleep({}), \
                 [{{erlang:set_cookie(N, erlang:get_cookie()), net_adm:ping(N)}} || N <- Peers].",
                fastrand::u32(5000..15_000)
            );
            broker.ctl(&["eval", &cut]).await;
        }),
        Fault::new("sidecar killed", 6, async |site| {
            site.any_sidecar().respawn()
        }),
        Fault::new("connections cut", 6, async |site| site.proxy.cut()),
    ]
}

pub async fn wait(milliseconds: Range<u64>) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(milliseconds))).await;
}

pub async fn freeze(site: &mut Site, milliseconds: Range<u64>) {
    let process = &site.any_sidecar().process;
    process.signal(Signal::STOP);
    wait(milliseconds).await;
    process.signal(Signal::CONT);
}

async fn black_hole(site: &mut Site, milliseconds: Range<u64>) {
    site.proxy.black_hole();
    wait(milliseconds).await;
    site.proxy.restore();
}

/// Deletes the data folder, after waiting until no message is pending in it. No client declares its
/// exchange again, and yet messages that are published afterwards must not be early.
async fn lose_folder(site: &mut Site) {
    let load = site.load.clone();
    let _stopped = tokio::join!(load.broker_roads.write(), load.gateway_road.write());
    await_ledger(site, "all roads to empty", |it| it.owed(&Road::ALL) == 0).await;
    let sidecar = site.any_sidecar();
    sidecar.kill();
    std::fs::remove_dir_all(&sidecar.setup.data_dir).unwrap();
    sidecar.respawn();
    restart_chains(site).await;
}

/// Starts the recurring jobs again, after a fault that was allowed to lose a job's next run.
async fn restart_chains(site: &Site) {
    let client = site.vhost.client().await;
    for chain in &site.load.chains {
        chain.start(&client).await;
    }
}

/// Deletes xdelay's queues while the gateway's traffic goes on. The other ways in are drained
/// first, because a message that waits in a deleted queue was never accepted.
async fn delete_queues(site: &mut Site) {
    let load = site.load.clone();
    let _stopped = load.broker_roads.write().await;
    let roads = [Road::Intake, Road::Front, Road::Retry];
    await_ledger(site, "the broker's roads to empty", |it| {
        it.owed(&roads) == 0
    })
    .await;
    let (vhost, front) = (&site.vhost, format!("{INTAKE}.to.{ORDERS}"));
    let queues = [
        "x-delayed.owner",
        "x-delayed.owner.alive",
        "x-delayed.expired",
        "x-delayed.retry",
        &front,
        INTAKE,
    ];
    for queue in queues {
        let path = format!("queues/{}/{queue}", vhost.name);
        vhost.management.delete(&path).await;
    }
    // A bind that races with the delete can leave a binding with no queue behind it.
    let lists_all = async |kind: &str, field: &str| {
        let listed = vhost
            .management
            .get(&format!("{kind}/{}", vhost.name))
            .await;
        let listed = listed.as_array().unwrap();
        queues[2..]
            .iter()
            .all(|queue| listed.iter().any(|it| it[field] == *queue))
    };
    let bound = async || lists_all("queues", "name").await && lists_all("bindings", "source").await;
    eventually("the sidecar to declare its queues again", bound).await;
    restart_chains(site).await;
}
