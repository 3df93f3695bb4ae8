//! These tests run `xdelay migrate shim` while clients publish and consume.

use std::fs;
use std::time::Instant;

use serde_json::{Value, json};

use super::old_plugin::{self, OldPlugin};
use super::traffic::{EXCHANGE, Traffic};
use super::{Outcome, on_broker};
use crate::support::*;

/// This `rabbitmqctl` fails once it has run as often as the file `$0` has lines.
const FAILING: &str = r#"[ -s "$0" ] && sed -i 1d "$0" && exec "$@""#;

struct Cluster {
    nodes: Vec<Broker>,
    sidecar: Sidecar,
    _plugins: Vec<OldPlugin>,
}

/// These steps share one test, since each needs the step before and a broker takes long to boot.
#[tokio::test(flavor = "multi_thread")]
async fn a_live_broker_changes_to_the_shim_and_back() {
    let mut cluster = Cluster::start(vec![OldPlugin::stand_in().await]).await;
    let traffic = Traffic::start(&cluster.nodes, (0, 0..1), 1..3000).await;
    cluster.hold_in_other_vhosts().await;
    cluster.assert_refusals().await;

    // The run stops after xdelay has stored the batch, and before the plugin has deleted it.
    let stopped = cluster.migrate_with_calls(7).await;
    stopped.assert_refused("run this again");
    assert_eq!(cluster.sidecar.pending("vhost=other").await.len(), 1);
    let done = cluster.migrate("shim").await.printed();
    assert!(done.contains("moved to xdelay: 1.\nDropped, as their vhost is gone: 1."));
    assert_eq!(cluster.sidecar.pending("vhost=other").await.len(), 1);

    cluster.migrate("shim --undo").await.printed();
    assert!(!cluster.is_delayed_by_xdelay().await);
    cluster.migrate("shim").await.printed();
    cluster.change_another_plugin().await;
    assert_eq!(traffic.finish().await, 0);
    cluster.assert_shim_serves_alone_after_restart().await;
}

/// A channel remembers the old plugin's module, whose functions fail once that plugin is disabled.
#[tokio::test(flavor = "multi_thread")]
async fn a_channel_that_has_outlived_the_old_plugin_works_with_the_shim() {
    let cluster = Cluster::start(vec![OldPlugin::stand_in().await]).await;
    let client = Client::connect(&cluster.nodes[0].url()).await;
    client.delayed_exchange(EXCHANGE, "direct").await;
    client.send(held(EXCHANGE, 0)).await;
    cluster.migrate("swap --watch 1ms").await.printed();
    cluster.set_plugin("disable", old_plugin::NAME).await;

    cluster.migrate("shim").await.printed();
    client.delayed_exchange(EXCHANGE, "direct").await;
    client.delayed_exchange("new", "topic").await;
    client.send(held("new", HOUR_MS)).await;
    assert!(cluster.is_delayed_by_xdelay().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_header_with_one_of_xdelays_names_is_in_the_way_and_its_message_still_arrives() {
    let cluster = Cluster::start(vec![OldPlugin::stand_in().await]).await;
    let client = Client::connect(&cluster.nodes[0].url()).await;
    client.delayed_exchange(EXCHANGE, "direct").await;
    let mut inbox = client.inbox("probe").await;
    client.bind("probe", EXCHANGE, "probe").await;
    let message = held(EXCHANGE, HOUR_MS).header("X-Delay-Reason", text("retry"));
    client.send(message).await;

    let refused = cluster.migrate("shim").await;
    refused.assert_refused(r#"have the header "X-Delay-Reason""#);
    refused.assert_refused("nothing was changed");
    cluster.migrate("shim --headers-renamed").await.printed();
    let mut release = cluster.command(&format!("release --exchange {EXCHANGE}"));
    Outcome::of(&mut release, "").await.printed();
    assert_eq!(inbox.next().await.header("X-Delay-Reason"), None);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes, and needs XDELAY_TEST_OLD_PLUGIN; XDELAY_TEST_NODES may give a cluster's size"]
async fn the_real_plugin_hands_over_a_hundred_thousand_messages() {
    let mut cluster = Cluster::with_real_plugin().await;
    cluster.assert_refused_with_a_node_down().await;
    let traffic = Traffic::start(&cluster.nodes, (100_000, 180_000..300_000), 1..40_000).await;
    for step in ["shim --dry-run", "shim", "shim", "shim --undo", "shim"] {
        let started = Instant::now();
        let printed = cluster.migrate(step).await.printed();
        println!("{step} took {:.1?}:\n{printed}", started.elapsed());
        assert_eq!(cluster.is_delayed_by_xdelay().await, step == "shim");
    }
    cluster.change_another_plugin().await;
    traffic.finish().await;
    cluster.assert_shim_serves_alone_after_restart().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes, and needs XDELAY_TEST_OLD_PLUGIN; XDELAY_TEST_NODES may give a cluster's size"]
async fn the_real_plugin_hands_over_after_a_stop_at_each_step_and_a_restart() {
    let mut cluster = Cluster::with_real_plugin().await;
    let traffic = Traffic::start(&cluster.nodes, (1000, 60_000..200_000), 1..30_000).await;
    for calls in 4.. {
        if cluster.migrate_with_calls(calls).await.succeeded {
            break;
        }
        assert!(calls < 30, "the command never ends");
    }
    traffic.finish().await;

    // A node that restarts with both plugins enabled keeps its messages, and uses the old plugin.
    cluster.migrate("shim --undo").await.printed();
    let client = Client::connect(&cluster.nodes[0].url()).await;
    client.send(held(EXCHANGE, HOUR_MS)).await;
    let stopped = cluster.migrate_with_calls(4).await;
    stopped.assert_refused("The shim has the type");
    cluster.restart_nodes().await;
    assert!(!cluster.is_delayed_by_xdelay().await);
    cluster.migrate("shim").await.printed();
    assert_eq!(cluster.sidecar.pending("").await.len(), 1);
    cluster.assert_shim_serves_alone_after_restart().await;
    cluster.migrate("shim --undo").await.printed();
    assert!(!cluster.is_delayed_by_xdelay().await);
}

fn held(exchange: &str, delay_ms: i64) -> Message {
    let mut message = Message::to("probe").through(exchange).delay(delay_ms);
    message.mandatory = false;
    message
}

impl Cluster {
    async fn with_real_plugin() -> Self {
        let size = std::env::var("XDELAY_TEST_NODES").map_or(1, |it| it.parse().unwrap());
        Self::start(Vec::from_iter((0..size).map(|_| OldPlugin::real()))).await
    }

    async fn start(plugins: Vec<OldPlugin>) -> Self {
        let mut nodes = Vec::<Broker>::new();
        for plugin in &plugins {
            let setup = plugin.on(Broker::private());
            let setup = nodes.iter().take(1).fold(setup, BrokerSetup::joining);
            nodes.push(setup.start().await);
        }
        Self {
            sidecar: Sidecar::at(&nodes[0].url()).start().await,
            nodes,
            _plugins: plugins,
        }
    }

    /// Leaves one message in the vhost `other`, and one in a vhost that is then deleted.
    async fn hold_in_other_vhosts(&self) {
        let (node, management) = (&self.nodes[0], &self.nodes[0].management);
        for vhost in ["other", "gone"] {
            management.put(&format!("vhosts/{vhost}"), json!({})).await;
            self.permit(vhost, ".*").await;
            let client = Client::connect(&node.url().replace("%2f", vhost)).await;
            client.delayed_exchange("mail", "direct").await;
            client.send(held("mail", HOUR_MS)).await;
        }
        management.delete("vhosts/gone").await;
    }

    async fn assert_refusals(&mut self) {
        let before = self.enabled_plugins();
        let dry_run = self.migrate("shim --dry-run").await.printed();
        assert!(dry_run.contains("give the shim the type"), "{dry_run}");

        self.permit("other", "^x-delayed").await;
        let cause = r#""guest" lacks the write permission on the exchange "mail""#;
        self.migrate("shim").await.assert_refused(cause);
        self.permit("other", ".*").await;

        let client = Client::connect(&self.nodes[0].url().replace("%2f", "other")).await;
        client.delayed_exchange("x-delayed", "direct").await;
        let cause = "xdelay uses that name itself";
        self.migrate("shim").await.assert_refused(cause);
        client.delete_exchange("x-delayed").await;

        let elsewhere = Sidecar::on(&Broker::shared().await.vhost().await);
        let own = std::mem::replace(&mut self.sidecar, elsewhere.start().await);
        let cause = "is not connected to this broker";
        self.migrate("shim").await.assert_refused(cause);
        self.sidecar.kill();
        let cause = "xdelay has to run first";
        self.migrate("shim").await.assert_refused(cause);
        self.sidecar = own;
        assert_eq!(self.enabled_plugins(), before);
    }

    async fn assert_refused_with_a_node_down(&mut self) {
        let before = self.enabled_plugins();
        for index in 2..self.nodes.len() {
            self.nodes[index].terminate().await;
            self.migrate("shim").await.assert_refused("is not running");
            self.nodes[index].restart().await;
        }
        assert_eq!(self.enabled_plugins(), before);
    }

    async fn permit(&self, vhost: &str, write: &str) {
        let patterns = json!({"configure": ".*", "write": write, "read": ".*"});
        let path = format!("permissions/{vhost}/guest");
        self.nodes[0].management.put(&path, patterns).await;
    }

    /// Any change of plugins would run the cleanup of one that is disabled and still running.
    async fn change_another_plugin(&self) {
        self.set_plugin("enable", "rabbitmq_random_exchange").await;
    }

    async fn set_plugin(&self, verb: &str, name: &str) {
        for node in &self.nodes {
            let mut command = tokio::process::Command::from(node.command("rabbitmq-plugins"));
            output_of(command.args([verb, name])).await;
        }
    }

    async fn assert_shim_serves_alone_after_restart(&mut self) {
        assert!(!self.enabled_plugins().contains(old_plugin::NAME));
        self.restart_nodes().await;
        assert!(self.is_delayed_by_xdelay().await);
        let check: Value =
            serde_json::from_str(&self.migrate("check --json").await.printed()).unwrap();
        assert_eq!(check["shim"], true);
    }

    async fn restart_nodes(&mut self) {
        for node in &mut self.nodes {
            node.terminate().await;
            node.restart().await;
        }
        self.sidecar.ready().await;
    }

    /// Publishes on each node, and returns true if xdelay delivers all, or false if it delivers none.
    async fn is_delayed_by_xdelay(&self) -> bool {
        let mut answers = Vec::new();
        for node in &self.nodes {
            let client = Client::connect(&node.url()).await;
            let mut inbox = client.inbox("probe").await;
            client.bind("probe", EXCHANGE, "probe").await;
            let sent_ms = now_ms();
            client.send(held(EXCHANGE, 300)).await;
            let arrival = inbox.next().await;
            assert!(arrival.at_ms() >= sent_ms + 299, "early: {arrival:?}");
            answers.push(arrival.header("x-delayed-receipt").is_some());
            client.delete_queue("probe").await;
        }
        assert!(answers.iter().all(|it| *it == answers[0]), "{answers:?}");
        answers[0]
    }

    fn enabled_plugins(&self) -> String {
        let read = |node: &Broker| fs::read_to_string(node.dir().join("enabled_plugins")).unwrap();
        self.nodes.iter().map(read).collect()
    }

    async fn migrate(&self, words: &str) -> Outcome {
        Outcome::of(&mut self.command(&format!("migrate {words}")), "").await
    }

    /// Runs the change-over with a `rabbitmqctl` that works only this many times.
    async fn migrate_with_calls(&self, calls: usize) -> Outcome {
        let (folder, ctl) = (scratch_dir(), self.nodes[0].command("rabbitmqctl"));
        let counter = folder.path().join("calls");
        fs::write(&counter, "\n".repeat(calls)).unwrap();
        let (counter, ctl) = (counter.display(), ctl.get_program().display());
        let mut command = self.command("migrate shim");
        command.env(
            "XDELAY_RABBITMQCTL",
            format!("sh -c '{FAILING}' '{counter}' '{ctl}'"),
        );
        Outcome::of(&mut command, "").await
    }

    fn command(&self, words: &str) -> tokio::process::Command {
        let mut command = on_broker(&self.nodes[0], words);
        command.env("XDELAY_DATA_DIR", &self.sidecar.setup.data_dir);
        command
    }
}
