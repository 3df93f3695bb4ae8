//! These tests check the dashboard and the alert rules against a real Prometheus and Grafana's SDK.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use itertools::Itertools;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::gateway::{Gated, later};
use crate::support::*;

const DASHBOARD: &str = "dashboards/xdelay.json";
const ALERTS: &str = include_str!("../../dashboards/alerts.yml");

#[tokio::test]
async fn every_query_finds_data_in_a_loaded_sidecar() {
    // Only the local store knows its free disk.
    let vhost = Vhost::new().await;
    let setup = Sidecar::on(&vhost).local();
    let gated = Gated::start(&vhost, setup.args(["--release-attempts", "1"])).await;
    let prometheus = Prometheus::scraping(&[&gated.sidecar]).await;
    let (dashboard, vhost) = (dashboard(), &gated.vhost.name);
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.filter_map(|it| it["targets"].as_array()).flatten();
    let mut silent = Vec::from_iter(targets.map(|it| filled(&it["expr"], vhost)));
    assert!(silent.len() > 30);
    eventually("every query to find data", async || {
        let client = gated.gateway.client().await;
        let load = (0..50).flat_map(|_| [later(), later().delay(20), later().delay(HOUR_MS)]);
        let unroutable = Message::to("nowhere").delay(1);
        client.send_all(load.chain([unroutable])).await;
        let refused = client
            .publish(later().header("x-delay", text("soon")))
            .await;
        assert!(refused.unwrap().await.is_err());
        for query in std::mem::take(&mut silent) {
            if !prometheus
                .values(&query)
                .await
                .iter()
                .any(|it| it.is_finite())
            {
                silent.push(query);
            }
        }
        eprintln!("still without data: {:?}", silent.first());
        silent.is_empty()
    })
    .await;

    for variable in &dashboard["templating"]["list"].as_array().unwrap()[1..] {
        let query = filled(&variable["query"], vhost);
        let arguments = query.strip_prefix("label_values(").unwrap();
        let (series, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
        let found = prometheus.query(series).await;
        assert!(found.iter().any(|it| it["metric"][label].is_string()));
    }

    let scrape = gated.sidecar.metrics().await;
    let words = ALERTS.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for metric in words.filter(|word| word.starts_with("xdelay_")) {
        assert!(scrape.find(metric).is_some(), "an alert needs {metric}");
    }
    let file = prometheus.dir.path().join("scrape");
    fs::write(&file, scrape.0).unwrap();
    let mut check = promtool(&["check", "metrics"]);
    output_of(check.stdin(fs::File::open(file).unwrap())).await;
}

#[tokio::test]
async fn instances_that_share_a_store_count_once_and_other_stores_add_up() {
    let (vhost, database) = (Vhost::new().await, Database::new().await);
    let sharing = || Sidecar::on(&vhost).args(["--postgres-url", &database.url()]);
    let rig = Rig::start(&vhost, sharing()).await;
    let (peer, apart) = tokio::join!(sharing().start(), Rig::new());
    let far = Message::to("q").delay(HOUR_MS);
    rig.schedule(vec![far.clone(); 70]).await;
    apart.schedule(vec![far; 5]).await;
    rig.client
        .send(Message::to("q").header("x-delay", true))
        .await;
    let prometheus = Prometheus::scraping(&[&rig.sidecar, &peer, &apart.sidecar]).await;

    eventually("both instances to report the same", async || {
        let dead = "sum(xdelay_dead_letter_queue_messages)";
        prometheus.values("sum(xdelay_pending_messages)").await == [145.0]
            && prometheus.values(dead).await == [2.0]
    })
    .await;
    let dashboard = dashboard();
    let shown = async |title: &str| {
        let mut panels = dashboard["panels"].as_array().unwrap().iter();
        let panel = panels.find(|it| it["title"] == title).unwrap();
        let query = filled(&panel["targets"][0]["expr"], ".*");
        prometheus.values(&query).await
    };
    let total = async |title| shown(title).await.iter().sum::<f64>();
    assert_eq!(total("Instances").await, 3.0);
    assert_eq!(total("Pending, by exchange").await, 75.0);
    assert_eq!(total("Dead-letter queue").await, 1.0);
    assert_eq!(total("Dead-letter depth").await, 1.0);
    assert_eq!(shown("Store size").await.len(), 2);
    let bytes = "xdelay_pending_bytes";
    let bytes = peer.metric(bytes).await + apart.sidecar.metric(bytes).await;
    assert_eq!(total("Pending size, by exchange").await, bytes);
}

#[tokio::test]
async fn the_dashboard_fits_grafanas_schema_and_a_mistake_would_not() {
    let check = |file: PathBuf| {
        let mut check = python();
        check.arg("tests/deploy/check_dashboard.py").arg(file);
        check
    };
    output_of(&mut check(DASHBOARD.into())).await;

    let dir = scratch_dir();
    let file = dir.path().join("broken.json");
    let mistakes = [
        ("\"cellGap\"", "\"cellGaps\"", "cellGaps"),
        ("\"bottom\"", "\"below\"", "below"),
        ("\"percentunit\"", "\"cores\"", "CPU: no unit"),
    ];
    let good = fs::read_to_string(DASHBOARD).unwrap();
    let broken = mistakes
        .iter()
        .fold(good, |it, (right, wrong, _)| it.replace(right, wrong));
    fs::write(&file, broken).unwrap();
    let output = check(file).output().await.unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success());
    for (_, _, complaint) in mistakes {
        assert!(said.contains(complaint), "{said}");
    }
}

#[tokio::test]
async fn every_alert_has_a_passing_test_and_a_part_of_the_operations_page() {
    let tests = "dashboards/alerts.test.yml";
    output_of(&mut promtool(&["test", "rules", tests])).await;

    let after = |text: &str, key: &str| -> Vec<String> {
        let values = text.lines().filter_map(|it| it.trim().strip_prefix(key));
        values.map(str::to_lowercase).collect()
    };
    let alerts = after(ALERTS, "- alert: ");
    let link = "runbook_url: docs/operations.md#";
    assert_eq!(after(ALERTS, link), alerts);
    let fired = after(&fs::read_to_string(tests).unwrap(), link);
    let parts = after(include_str!("../../docs/operations.md"), "### ");
    let parts = parts.into_iter().filter(|it| it.starts_with("xdelay"));
    let alerts = BTreeSet::from_iter(alerts);
    assert_eq!(BTreeSet::from_iter(fired), alerts);
    assert_eq!(BTreeSet::from_iter(parts), alerts);
}

fn dashboard() -> Value {
    serde_json::from_str(&fs::read_to_string(DASHBOARD).unwrap()).unwrap()
}

/// Returns a query in the form that Grafana sends it.
fn filled(query: &Value, vhost: &str) -> String {
    let variables = [
        ("$instance", ".*"),
        ("$vhost", vhost),
        ("$exchange", ".*"),
        ("$__rate_interval", "1m"),
        ("$__range", "30m"),
    ];
    let query = query.as_str().unwrap().to_owned();
    variables
        .iter()
        .fold(query, |query, (name, value)| query.replace(name, value))
}

fn program(name: &str) -> Command {
    let folder = installed("XDELAY_TEST_PROMETHEUS", "prometheus");
    Command::new(folder.join(name))
}

fn promtool(args: &[&str]) -> tokio::process::Command {
    let mut command = program("promtool");
    command.args(args);
    command.into()
}

struct Prometheus {
    _process: Process,
    port: u16,
    dir: TempDir,
}

impl Prometheus {
    async fn scraping(sidecars: &[&Sidecar]) -> Self {
        let (dir, port) = (scratch_dir(), free_port());
        let address = |it: &&Sidecar| format!("127.0.0.1:{}", it.setup.http_port);
        let targets = Vec::from_iter(sidecars.iter().map(address));
        let config = json!({
            "global": { "scrape_interval": "1s" },
            "scrape_configs": [{ "job_name": "xdelay", "static_configs": [{ "targets": targets }] }],
        });
        fs::write(dir.path().join("prometheus.yml"), config.to_string()).unwrap();
        let mut command = program("prometheus");
        command
            .current_dir(dir.path())
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let _process = Process::spawn(&mut command, &dir.path().join("prometheus.log"));
        let url = format!("http://127.0.0.1:{port}/-/ready");
        let ready = async || {
            request("GET", &url, None, None)
                .await
                .is_ok_and(|it| it.status == 200)
        };
        eventually("Prometheus", ready).await;
        Self {
            _process,
            port,
            dir,
        }
    }

    async fn query(&self, query: &str) -> Vec<Value> {
        let encoded = query.bytes().map(|byte| format!("%{byte:02x}")).join("");
        let url = format!(
            "http://127.0.0.1:{}/api/v1/query?query={encoded}",
            self.port
        );
        let response = request("GET", &url, None, None).await.unwrap();
        assert_eq!(response.status, 200, "{query}: {response:?}");
        response.json()["data"]["result"]
            .as_array()
            .unwrap()
            .clone()
    }

    async fn values(&self, query: &str) -> Vec<f64> {
        let value = |series: &Value| series["value"][1].as_str().unwrap().parse().unwrap();
        self.query(query).await.iter().map(value).collect()
    }
}
