//! Starts the processes under test: the brokers, a load balancer if there are several brokers, a
//! proxy, and the sidecars.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::Plan;
use crate::healthy_target::{HEALTHY, HealthyTarget};
use crate::ledger::Ingress;
use crate::load::Load;
use crate::queue_arguments::{dead_lettering_to, quorum};
use crate::recurring_jobs::RecurringJob;
use crate::schedules::RUNS;
use crate::shared_store::SharedStoreHosts;
use crate::shim_topology;
use crate::support::*;

/// This name belongs to a queue, and to an exchange that leads to the queue and has a front.
pub const ORDERS: &str = "orders";
/// This exchange is declared through the gateway.
pub const DELAYED: &str = "delayed";
/// Messages that are rejected from this queue are retried.
pub const WORK: &str = "work";
/// This name belongs to a queue that loses its majority, and to the exchange that leads to it.
pub const STUCK: &str = "stuck";
pub const RETRY_PAUSE_MS: i64 = 500;
pub const ADMIN_TOKEN: &str = "the-token-of-the-campaign";

const URL_FILE: &str = "amqp-url";
const LOOPBACK: &str = "127.0.0.1";
/// The broker would otherwise wait three minutes before it repeats a dead-lettering.
const PROMPT_DEAD_LETTERS: &str = "-rabbit dead_letter_worker_publisher_confirm_timeout 15000";

pub struct Deployment {
    pub sidecars: Vec<Sidecar>,
    /// The proxy stands between all sidecars and the broker. Applications connect to the broker
    /// directly.
    pub proxy: Proxy,
    pub brokers: Vec<Broker>,
    pub vhost: Vhost,
    /// The sidecars log in as this user.
    pub user: User,
    pub load: Arc<Load>,
    pub shared_hosts: Option<SharedStoreHosts>,
    _balancer: Option<Process>,
    scratch: TempDir,
}

impl Deployment {
    pub async fn start(plan: &Plan) -> Self {
        let scratch = scratch_dir();
        let has_shim = plan.ways_in.contains(&Ingress::Shim);
        let node = || {
            let setup = Broker::private().env("SERVER_ADDITIONAL_ERL_ARGS", PROMPT_DEAD_LETTERS);
            if has_shim { setup.shim() } else { setup }
        };
        let mut brokers = vec![node().start().await];
        // The vhost is created before the other nodes join, so that each node has started it by the
        // time that the node listens.
        let mut vhost = brokers[0].vhost().await;
        for _ in 1..plan.nodes {
            brokers.push(node().joining(&brokers[0]).start().await);
        }
        let (user, application) = (vhost.user("").await, vhost.user("").await);
        let jobs = RecurringJob::on(&plan.ways_in);
        let client = vhost.client().await;
        declare(&client, &jobs).await;
        if has_shim {
            shim_topology::declare(&client, &jobs).await;
        }
        let mut balancer = None;
        if plan.nodes > 1 {
            vhost.port = free_port();
            balancer = Some(balance(vhost.port, &brokers, &scratch).await);
        }
        let shared_hosts = match plan.instances {
            1 => None,
            instances => Some(SharedStoreHosts::new(instances).await),
        };
        let here = shared_hosts
            .as_ref()
            .map_or(LOOPBACK, |it| &it.network.address);
        let proxy = Proxy::on(here, vhost.port).await;
        let url = |host, port, user| vhost.via(port).url_as(user).replace(LOOPBACK, host);
        let url_file = scratch.path().join(URL_FILE);
        fs::write(&url_file, url(here, proxy.port, &user)).unwrap();

        let (mut sidecars, mut gateway_urls) = (Vec::new(), Vec::new());
        for instance in 0..plan.instances {
            let clock = scratch.path().join(format!("clock-{instance}"));
            fs::write(&clock, "+0").unwrap();
            let mut setup = Sidecar::setup()
                .env("XDELAY_AMQP_URL_FILE", &url_file)
                .args([
                    "--front",
                    ORDERS,
                    "--retry-backoff",
                    &RETRY_PAUSE_MS.to_string(),
                ])
                .args(&plan.sidecar_args)
                .env("XDELAY_ADMIN_TOKEN", ADMIN_TOKEN);
            let mut host = LOOPBACK;
            if let Some(shared_hosts) = &shared_hosts {
                host = &shared_hosts.hosts[instance].address;
                setup = setup.under(shared_hosts.hosts[instance].launcher());
                setup = setup.env("XDELAY_POSTGRES_URL", shared_hosts.url());
                setup.http_host = host.into();
            }
            if !plan.faults.is_empty() {
                setup = setup
                    .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
                    .env("FAKETIME_TIMESTAMP_FILE", &clock)
                    .env("FAKETIME_CACHE_DURATION", "1")
                    .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
            }
            if plan.ways_in.contains(&Ingress::Gateway) {
                let port = free_port();
                setup = setup.args(["--gateway-listen", &format!("{host}:{port}")]);
                gateway_urls.push(url(host, port, &application) + "?heartbeat=10");
            }
            sidecars.push(setup.start().await);
        }
        if let Some(url) = gateway_urls.first() {
            let client = Client::connect(url).await;
            let direct = table([("x-delayed-type", text("direct"))]);
            for exchange in [DELAYED, HEALTHY] {
                client
                    .exchange(exchange, "x-delayed-message", direct.clone())
                    .await;
            }
            client.bind(HEALTHY, HEALTHY, HEALTHY).await;
            client.bind(ORDERS, DELAYED, ORDERS).await;
            client.bind(RUNS, DELAYED, RUNS).await;
            for job in &jobs {
                client.bind(job.queue, DELAYED, job.queue).await;
            }
        }

        let cancel = format!("/api/v1/messages?vhost={}", vhost.name);
        let load = Load {
            ledger: Default::default(),
            allowance: 0.into(),
            broker_publish_lock: Default::default(),
            gateway_publish_lock: Default::default(),
            jobs,
            schedules: Default::default(),
            healthy: HealthyTarget::on(&plan.ways_in),
            ways_in: plan.ways_in.clone(),
            ending: false.into(),
            max_delay_ms: plan.max_delay_ms,
            broker_url: vhost.url_as(&application),
            gateway_urls,
            cancel_urls: sidecars.iter().map(|it| it.url(&cancel)).collect(),
        };
        Self {
            sidecars,
            proxy,
            brokers,
            vhost,
            user,
            load: load.into(),
            shared_hosts,
            _balancer: balancer,
            scratch,
        }
    }

    /// Gives a sidecar on this host the user's current password.
    pub fn write_url(&self) {
        let url = self.vhost.via(self.proxy.port).url_as(&self.user);
        fs::write(self.scratch.path().join(URL_FILE), url).unwrap();
    }

    pub fn any_sidecar(&mut self) -> &mut Sidecar {
        fastrand::choice(&mut self.sidecars).unwrap()
    }

    pub fn any_broker(&mut self) -> &mut Broker {
        fastrand::choice(&mut self.brokers).unwrap()
    }

    /// Steps the clock of all sidecars, which takes effect within two seconds.
    pub fn set_clock(&self, offset_seconds: i64) {
        (0..self.sidecars.len()).for_each(|instance| self.set_clock_of(instance, offset_seconds));
    }

    pub fn set_clock_of(&self, instance: usize, offset_seconds: i64) {
        let [next, clock] =
            ["next", &format!("clock-{instance}")].map(|name| self.scratch.path().join(name));
        fs::write(&next, format!("{offset_seconds:+}")).unwrap();
        fs::rename(next, clock).unwrap();
    }
}

/// Declares the applications' queues as quorum queues, because a classic queue loses confirmed
/// messages when the broker is killed.
async fn declare(client: &Client, jobs: &[RecurringJob]) {
    for name in [ORDERS, STUCK] {
        client.queue(name, quorum()).await;
        client.exchange(name, "direct", Default::default()).await;
        client.bind(name, name, name).await;
    }
    client.queue(RUNS, quorum()).await;
    client.queue(HEALTHY, Default::default()).await;
    for job in jobs {
        client.queue(job.queue, quorum()).await;
        job.start(client).await;
    }
    client
        .queue(WORK, dead_lettering_to("x-delayed.retry"))
        .await;
}

async fn balance(port: u16, brokers: &[Broker], scratch: &TempDir) -> Process {
    let mut config = format!(
        "global\n maxconn 200\nlisten amqp\n bind 127.0.0.1:{port}\n mode tcp\n balance roundrobin\n \
         timeout connect 5s\n timeout client 3h\n timeout server 3h\n"
    );
    for Broker { port, .. } in brokers {
        config += &format!(" server node-{port} 127.0.0.1:{port} check\n");
    }
    let [path, log] = ["haproxy.cfg", "haproxy.log"].map(|name| scratch.path().join(name));
    fs::write(&path, config).unwrap();
    let process = Process::spawn(Command::new("haproxy").args(["-db", "-f"]).arg(path), &log);
    let listens = async || TcpStream::connect(("127.0.0.1", port)).await.is_ok();
    eventually("HAProxy to listen", listens).await;
    process
}
