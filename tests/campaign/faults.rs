//! Defines the faults that a campaign injects into the sidecar, the network and the broker. Each
//! fault also removes its own cause, and repairs nothing else.

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use rustix::process::Signal;
use serde_json::json;

use crate::deployment::{Deployment, ORDERS};
use crate::healthy_target::Period;
use crate::ledger::Ingress;
use crate::support::*;
use crate::{await_every_way_in, await_ledger, shim_topology};

/// An outage of this length outlasts the two heartbeats after which either side gives a connection
/// up.
const PAST_HEARTBEATS_MS: Range<u64> = 22_000..25_000;
const BRIEFLY_MS: Range<u64> = 200..3000;

type Inject = dyn for<'a> Fn(&'a mut Deployment) -> LocalBoxFuture<'a, ()>;

#[derive(Clone)]
pub struct Fault {
    pub name: &'static str,
    /// The weight says how often the fault occurs in one round through all faults.
    pub weight: usize,
    pub period: fn(&'static str) -> Period,
    pub inject: Rc<Inject>,
}

impl Fault {
    pub fn new(
        name: &'static str,
        weight: usize,
        inject: impl AsyncFn(&mut Deployment) + 'static,
    ) -> Self {
        let inject = Rc::new(inject);
        Self {
            name,
            weight,
            period: Period::Everyone,
            inject: Rc::new(move |deployment| {
                let inject = inject.clone();
                async move { inject(deployment).await }.boxed_local()
            }),
        }
    }

    /// Makes a fault of another target, message or client, which must not make the healthy target
    /// late.
    pub fn of_another(
        name: &'static str,
        weight: usize,
        inject: impl AsyncFn(&mut Deployment) + 'static,
    ) -> Self {
        Self {
            period: Period::Another,
            ..Self::new(name, weight, inject)
        }
    }
}

/// Returns the faults that are over in a moment.
pub fn quick() -> Vec<Fault> {
    vec![
        Fault::new("sidecar killed", 12, async |deployment| {
            deployment.any_sidecar().respawn()
        }),
        Fault::new("connections cut mid-frame", 5, async |deployment| {
            deployment.proxy.tear();
            wait(300..600).await;
            deployment.proxy.cut();
        }),
        Fault::new("confirms lost", 4, async |deployment| {
            deployment.proxy.hold_replies();
            wait(100..600).await;
            deployment.proxy.cut();
        }),
        Fault::new("deletes race declares", 2, async |deployment| {
            for sidecar in &mut deployment.sidecars {
                sidecar.ready().await;
            }
            let early = delete_while_declaring(&deployment.load.gateway_urls, 10).await;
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
        Fault::new("sidecar killed as it starts", 3, async |deployment| {
            let sidecar = deployment.any_sidecar();
            for _ in 0..3 {
                sidecar.respawn();
                wait(0..100).await;
            }
        }),
        Fault::new("sidecar terminated", 2, async |deployment| {
            let sidecar = deployment.any_sidecar();
            sidecar.terminate().await;
            sidecar.respawn();
        }),
        Fault::new("sidecar frozen", 2, async |deployment| {
            freeze(deployment, BRIEFLY_MS).await
        }),
        Fault::new(
            "sidecar frozen past its heartbeats",
            1,
            async |deployment| {
                freeze(deployment, 31_000..33_000).await;
            },
        ),
        Fault::new("black hole", 2, async |deployment| {
            black_hole(deployment, BRIEFLY_MS).await
        }),
        Fault::new("black hole past the heartbeats", 1, async |deployment| {
            black_hole(deployment, PAST_HEARTBEATS_MS).await;
        }),
        Fault::new("broker killed", 1, async |deployment| {
            deployment.any_broker().restart().await
        }),
        Fault::new("memory alarm", 1, async |deployment| {
            let broker = deployment.any_broker();
            broker.set_alarm(true).await;
            wait(BRIEFLY_MS).await;
            broker.set_alarm(false).await;
        }),
        Fault::new("disk alarm", 1, async |deployment| {
            let broker = deployment.any_broker();
            broker.ctl(&["set_disk_free_limit", "1000000GB"]).await;
            wait(BRIEFLY_MS).await;
            broker.ctl(&["set_disk_free_limit", "50MB"]).await;
        }),
        Fault::new("queues deleted", 1, delete_queues),
        Fault::new("password changed", 1, async |deployment| {
            let path = format!("users/{}", deployment.user.name);
            for password in ["another", &deployment.user.password] {
                let account = json!({ "password": password, "tags": "" });
                deployment.vhost.management.put(&path, account).await;
                deployment.proxy.cut();
                wait(BRIEFLY_MS).await;
            }
        }),
        Fault::new("permission revoked", 1, async |deployment| {
            deployment
                .vhost
                .permit(&deployment.user, ".*", "^x-delayed", ".*")
                .await;
            // The connections are cut because an open channel caches its permissions.
            deployment.proxy.cut();
            wait(1000..4000).await;
            deployment
                .vhost
                .permit(&deployment.user, ".*", ".*", ".*")
                .await;
        }),
        Fault::new("clock stepped back, then forward", 2, async |deployment| {
            let seconds = fastrand::choice([2, 1800]).unwrap();
            deployment.load.ledger.lock().set_clock_lag(seconds * 1000);
            for offset in [-seconds, 0] {
                deployment.set_clock(offset);
                wait(3000..3500).await;
            }
            deployment.load.ledger.lock().set_clock_lag(0);
        }),
    ];
    quick_with_a_folder().into_iter().chain(slow).collect()
}

/// Returns the faults for a broker that has several nodes.
pub fn of_a_cluster() -> Vec<Fault> {
    let of_nodes = [
        Fault::new("node lost", 12, async |deployment| {
            let node = fastrand::usize(..deployment.brokers.len());
            deployment.brokers[node].kill();
            await_every_way_in(deployment, "without the node").await;
            deployment.brokers[node].restart().await;
        }),
        Fault::new("rolling restart of the nodes", 4, async |deployment| {
            for node in 0..deployment.brokers.len() {
                deployment.brokers[node].terminate().await;
                await_every_way_in(deployment, "without the node").await;
                deployment.brokers[node].restart().await;
            }
        }),
        // With another cookie for each peer, neither side can connect again.
        Fault::new("node partitioned", 12, async |deployment| {
            let peers = "N <- rabbit_nodes:list_members(), N /= node()";
            let broker = deployment.any_broker();
            let cut = format!(
                "Peers = [N || {peers}], \
                 [{{erlang:set_cookie(N, cut), erlang:disconnect_node(N)}} || N <- Peers], \
                 timer:sleep({}), \
                 [{{erlang:set_cookie(N, erlang:get_cookie()), net_adm:ping(N)}} || N <- Peers].",
                fastrand::u32(5000..15_000)
            );
            broker.ctl(&["eval", &cut]).await;
        }),
        Fault::new("connections cut", 6, async |deployment| {
            deployment.proxy.cut()
        }),
    ];
    of_nodes.into_iter().chain(quick()).collect()
}

pub async fn wait(milliseconds: Range<u64>) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(milliseconds))).await;
}

pub async fn freeze(deployment: &mut Deployment, milliseconds: Range<u64>) {
    let process = &deployment.any_sidecar().process;
    process.signal(Signal::STOP);
    wait(milliseconds).await;
    process.signal(Signal::CONT);
}

async fn black_hole(deployment: &mut Deployment, milliseconds: Range<u64>) {
    deployment.proxy.black_hole();
    wait(milliseconds).await;
    deployment.proxy.restore();
}

/// Deletes the data folder, after waiting until no message is pending in it. No client declares its
/// exchange again, and yet messages that are published afterwards must not be early.
async fn lose_folder(deployment: &mut Deployment) {
    let load = deployment.load.clone();
    let _stopped = tokio::join!(
        load.broker_publish_lock.write(),
        load.gateway_publish_lock.write()
    );
    await_ledger(deployment, "all ways in to empty", |it| {
        it.owed(&Ingress::ALL) == 0
    })
    .await;
    await_ledger(deployment, "the failed runs", |_| {
        load.schedules.missing().is_none()
    })
    .await;
    load.schedules.lost_folders.fetch_add(1, Relaxed);
    let sidecar = deployment.any_sidecar();
    sidecar.kill();
    std::fs::remove_dir_all(&sidecar.setup.data_dir).unwrap();
    sidecar.respawn();
    restart_jobs(deployment).await;
}

/// Starts the recurring jobs again, after a fault that was allowed to lose a job's next run.
async fn restart_jobs(deployment: &Deployment) {
    let client = deployment.vhost.client().await;
    for job in &deployment.load.jobs {
        job.start(&client).await;
    }
}

/// Deletes xdelay's queues. The ways in through them are drained first, because a message that waits
/// in a deleted queue was never accepted. The gateway's traffic goes on, unless the broker has the
/// shim, whose queue takes the gateway's messages that have an id.
async fn delete_queues(deployment: &mut Deployment) {
    let load = deployment.load.clone();
    let _stopped = load.broker_publish_lock.write().await;
    let mut ways_in = load.ways_in.clone();
    let mut _gateway_stopped = None;
    if load.has_shim() {
        _gateway_stopped = Some(load.gateway_publish_lock.write().await);
    } else {
        ways_in.retain(|&it| it != Ingress::Gateway);
    }
    await_ledger(deployment, "the broker's ways in to empty", |it| {
        it.owed(&ways_in) == 0
    })
    .await;
    let (vhost, front) = (&deployment.vhost, format!("{INTAKE}.to.{ORDERS}"));
    let queues = [
        "x-delayed.owner",
        "x-delayed.owner.alive",
        "x-delayed.expired",
        "x-delayed.retry",
        &front,
        INTAKE,
    ];
    // The shim declares its own queues again, at the next message that it routes to them.
    let of_the_shim = shim_topology::QUEUES
        .into_iter()
        .filter(|_| load.has_shim());
    for queue in queues.into_iter().chain(of_the_shim) {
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
    restart_jobs(deployment).await;
}
