//! These tests check that xdelay removes the marks of exchanges and vhosts that the broker has
//! deleted.

use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;
use xdelay::store::local::Local;
use xdelay::store::{Backend, Command, MissingVhost};

use crate::gateway::*;
use crate::support::*;

async fn declare_auto_delete(client: &Client, name: &str) {
    let options = ExchangeDeclareOptions {
        auto_delete: true,
        durable: true,
        ..Default::default()
    };
    let kind = ExchangeKind::Custom(PLUGIN_TYPE.into());
    let declare = client
        .channel
        .exchange_declare(name.into(), kind, options, routing("fanout"));
    declare.await.unwrap();
    client.queue(name, Default::default()).await;
    client.bind(name, name, "").await;
}

/// Returns the vhost and the exchange of each mark in the store.
async fn marks(sidecar: &Sidecar) -> Vec<String> {
    let export = sidecar.ask(&["export"]).await;
    let lines = export
        .lines()
        .map(|it| it.parse::<serde_json::Value>().unwrap());
    let name = |line: serde_json::Value| {
        let [vhost, exchange] = ["vhost", "exchange"].map(|it| line["mark"][it].as_str());
        Some(format!("{}/{}", vhost?, exchange?))
    };
    lines.filter_map(name).collect()
}

#[tokio::test]
async fn only_the_mark_of_an_auto_delete_exchange_that_is_gone_is_swept() {
    let gated = Gated::new().await;
    for name in ["alive", "brief"] {
        declare_auto_delete(&gated.client, name).await;
    }
    let through_brief = || Message::to("").through("brief").delay(HOUR_MS);
    gated.client.send(through_brief()).await;
    gated.direct.delete_exchange("later").await;
    gated.direct.delete_queue("brief").await;
    let name = &gated.vhost.name;
    let kept = ["alive", "later"].map(|it| format!("{name}/{it}"));
    eventually("the sweep", async || marks(&gated.sidecar).await == kept).await;
    let exchanges = gated
        .vhost
        .management
        .get(&format!("exchanges/{name}"))
        .await;
    assert!(!exchanges.to_string().contains("brief"), "{exchanges}");

    declare_auto_delete(&gated.client, "brief").await;
    gated.client.send(through_brief()).await;
    gated.assert_pending(2).await;
}

#[tokio::test]
async fn a_deleted_vhost_leaves_status_at_once_and_the_store_after_a_day() {
    let home = Vhost::new().await;
    let [gone, pending, closed] = [Vhost::new().await, Vhost::new().await, Vhost::new().await];
    let user = home.user("").await;
    for vhost in [&gone, &pending, &closed] {
        vhost.permit(&user, ".*", ".*", ".*").await;
    }
    let mut gated = Gated::start(&pending, Sidecar::at(&home.url_as(&user)).local()).await;
    gated.client.send(later().delay(HOUR_MS)).await;
    for vhost in [&gone, &closed] {
        let client = vhost.via(gated.gateway.port).client().await;
        client
            .exchange("later", PLUGIN_TYPE, routing("direct"))
            .await;
    }
    let sidecar = &mut gated.sidecar;
    tokio::join!(gone.delete(), pending.delete());
    sidecar.await_log("is not served").await;
    sidecar.ask(&["dead", "list"]).await;
    let is_hidden = async || {
        let status = sidecar.ask_json(&["status"]).await;
        status["targets"].as_array().unwrap().len() == 2
    };
    eventually("the vhost to leave status", is_hidden).await;
    assert_eq!(marks(sidecar).await.len(), 3);

    let permissions = format!("permissions/{}/{}", closed.name, user.name);
    closed.management.delete(&permissions).await;
    assert!(sidecar.terminate().await.success());
    let timer = xdelay::telemetry::Metrics::default().commit_seconds;
    let store = Local::open(&sidecar.setup.data_dir, None, timer).unwrap();
    let since_ms = (now_ms() - 24 * HOUR_MS) as u64;
    let missing_for_a_day =
        |vhost: &Vhost| Command::set(&vhost.name.as_str().into(), MissingVhost { since_ms });
    let commands = [&gone, &pending, &closed].map(missing_for_a_day);
    store.submit(commands.into()).await.unwrap();
    store.close().await.unwrap();
    drop(store);
    sidecar.restart().await;
    let mut kept = [&pending, &closed].map(|it| format!("{}/later", it.name));
    kept.sort();
    eventually("the sweep", async || marks(sidecar).await == kept).await;
    gated.assert_pending(1).await;
}
