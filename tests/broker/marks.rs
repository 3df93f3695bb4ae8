//! A delayed exchange stays one, and keeps its front, through a lost store and through deletes.

use serde_json::Value;

use crate::gateway::bare_client::declare;
use crate::gateway::*;
use crate::support::*;

const FRONT: &str = "x-delayed.to.later";
const REPLACED: &str = "xdelay_store_replaced";

/// For this name with a prefix, RabbitMQ closes the connection instead of answering 404.
fn long_name() -> String {
    "单".repeat(76)
}

/// Binds the new fanout exchange `events` into `later`.
async fn bind_events(client: &Client) {
    client
        .exchange("events", "fanout", Default::default())
        .await;
    let (options, arguments) = Default::default();
    let (to, from) = ("later".into(), "events".into());
    let bind = client
        .channel
        .exchange_bind(to, from, "".into(), options, arguments);
    bind.await.unwrap();
}

/// Waits until the broker's copy of the settings has this text.
async fn await_copy(vhost: &Vhost, needle: &str) {
    let client = vhost.client().await;
    let has_it = async || {
        let channel = client.connection.create_channel().await.unwrap();
        let got = channel.basic_get("x-delayed.settings".into(), Default::default());
        let got = got.await.ok().flatten();
        let _ = channel.close(200, "".into()).await;
        got.is_some_and(|it| String::from_utf8_lossy(&it.data).contains(needle))
    };
    eventually("the broker's copy of the settings", has_it).await;
}

/// Starts a sidecar with a store of its own, and gives its gateway. It waits for nothing.
fn spawn_new_store(home: &Vhost, used: &Vhost) -> (Sidecar, Vhost) {
    let gateway = used.via(free_port());
    let address = format!("127.0.0.1:{}", gateway.port);
    let setup = Sidecar::on(home).args(["--gateway-listen", &address]);
    (setup.spawn(), gateway)
}

async fn first_client(gateway: &Vhost) -> Client {
    let listens = async || {
        tokio::net::TcpStream::connect(("127.0.0.1", gateway.port))
            .await
            .is_ok()
    };
    eventually("the gateway to listen", listens).await;
    gateway.client().await
}

async fn exchange_names(vhost: &Vhost) -> Vec<String> {
    let listed = vhost
        .management
        .get(&format!("exchanges/{}", vhost.name))
        .await;
    let name = |it: &Value| it["name"].as_str().unwrap().to_owned();
    listed.as_array().unwrap().iter().map(name).collect()
}

#[tokio::test]
async fn a_new_store_delays_from_its_first_publish_even_without_the_list_of_names() {
    let mut gated = Gated::new().await;
    gated.sidecar.kill();
    gated.direct.delete_queue("x-delayed.settings").await;
    let mut inbox = gated.direct.consume("q").await;

    let (sidecar, gateway) = spawn_new_store(&gated.vhost, &gated.vhost);
    let client = first_client(&gateway).await;
    client.send(later().delay(HOUR_MS)).await;
    client.send(later().body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());
    sidecar.await_metric(PENDING, 1).await;

    let mut bare = bare_client::Bare::connect(&gateway).await;
    let ordinary = declare("later", "direct", Default::default(), |_| ());
    assert_eq!(bare.call(ordinary).await.unwrap_err().code, 406);
    client
        .exchange("later", PLUGIN_TYPE, routing("direct"))
        .await;
    let status = sidecar.ask_json(&["status"]).await;
    assert_eq!(status["targets"][0]["delayed_type"], "direct");
}

#[tokio::test]
async fn a_new_store_reads_the_fronts_of_every_vhost_and_says_that_it_is_new() {
    let (home, other) = (Vhost::new().await, Vhost::new().await);
    let mut gated = Gated::start(&other, Sidecar::on(&home)).await;
    bind_events(&gated.client).await;
    assert_eq!(gated.sidecar.metric(REPLACED).await, 0.0);
    if gated.direct.inspect("x-delayed.settings").await.is_some() {
        await_copy(&other, "bindings").await;
        await_copy(&home, &other.name).await;
    }
    gated.sidecar.kill();
    let mut inbox = gated.direct.consume("q").await;
    let sent = now_ms();
    gated
        .direct
        .send(Message::to("q").through("events").delay(300))
        .await;

    // No client comes to the gateway, so only the broker can tell of the other vhost.
    let (mut sidecar, _) = spawn_new_store(&home, &other);
    assert_delayed(&inbox.next().await, sent, 300);
    sidecar.await_metric(REPLACED, 2).await;
    sidecar.await_log("another store served this vhost").await;
    sidecar.restart().await;
    sidecar.await_metric(REPLACED, 2).await;
    let status = sidecar.ask_json(&["status"]).await;
    assert!(
        status["problems"][0]
            .as_str()
            .unwrap()
            .contains("another store")
    );
    assert_eq!(status["targets"][0]["delayed_type"], "direct");
}

#[tokio::test]
async fn a_new_store_intercepts_what_waits_for_its_first_consumer() {
    let mut gated = Gated::new().await;
    if gated.direct.inspect("x-delayed.settings").await.is_some() {
        await_copy(&gated.vhost, "later").await;
    }
    gated.sidecar.kill();
    gated.direct.send(later().delay(HOUR_MS)).await;
    gated.direct.send(later().body("marker")).await;

    let (_sidecar, gateway) = spawn_new_store(&gated.vhost, &gated.vhost);
    let client = first_client(&gateway).await;
    assert!(client.consume("q").await.before("marker").await.is_empty());
}

#[tokio::test]
async fn two_stores_delay_each_others_exchanges_and_the_first_reads_the_seconds_front() {
    let gated = Gated::new().await;
    let mut inbox = gated.direct.consume("q").await;
    let (mut second, gateway) = spawn_new_store(&gated.vhost, &gated.vhost);
    second.unready().await;
    let client = first_client(&gateway).await;
    client
        .exchange("news", PLUGIN_TYPE, routing("fanout"))
        .await;
    client.bind("q", "news", "").await;
    gated
        .client
        .exchange("late", PLUGIN_TYPE, routing("fanout"))
        .await;
    gated.client.bind("q", "late", "").await;

    let hour = |exchange| Message::to("q").through(exchange).delay(HOUR_MS);
    gated.client.send(hour("news")).await;
    client.send_all([hour("later"), hour("late")]).await;
    client.send(later().body("marker")).await;
    assert!(inbox.before("marker").await.is_empty());

    bind_events(&client).await;
    let sent = now_ms();
    client
        .send(Message::to("q").through("events").delay(300))
        .await;
    assert_delayed(&inbox.next().await, sent, 300);
    assert_eq!(gated.sidecar.metric(REPLACED).await, 0.0);
}

#[tokio::test]
async fn the_brokers_mark_goes_with_its_exchange_and_a_made_up_list_adds_nothing() {
    let mut gated = Gated::new().await;
    let mark = "x-delayed.mark.later".to_owned();
    assert!(exchange_names(&gated.vhost).await.contains(&mark));
    await_copy(&gated.vhost, "later").await;
    gated.sidecar.kill();
    gated.direct.delete_exchange("later").await;
    assert!(!exchange_names(&gated.vhost).await.contains(&mark));
    gated
        .direct
        .exchange("later", "direct", Default::default())
        .await;
    gated.direct.bind("q", "later", "q").await;
    let closed = Vhost::new().await;
    let made_up = serde_json::json!({
        "marks": { long_name(): "" },
        "fronts": { "later": "", long_name(): "" },
        "vhosts": [closed.name],
    });
    let made_up = Message::to("")
        .through("x-delayed.settings")
        .body(made_up.to_string());
    gated.direct.send(made_up).await;

    let (_sidecar, gateway) = spawn_new_store(&gated.vhost, &gated.vhost);
    let client = first_client(&gateway).await;
    client.send(later().delay(HOUR_MS)).await;
    assert_eq!(client.consume("q").await.next().await.exchange, "later");
    assert!(client.inspect(FRONT).await.is_none());
    assert!(closed.client().await.inspect(INTAKE).await.is_none());
}

#[tokio::test]
async fn an_exchange_that_is_ordinary_again_stays_so() {
    let gated = Gated::new().await;
    gated.direct.delete_exchange("later").await;
    gated
        .direct
        .exchange("later", "fanout", Default::default())
        .await;
    gated.direct.bind("q", "later", "").await;
    // A mark stays on the broker if it is not bound, as after a restart that took its exchange.
    let options = lapin::options::ExchangeDeclareOptions {
        durable: true,
        auto_delete: true,
        internal: true,
        ..Default::default()
    };
    let (name, kind) = ("x-delayed.mark.later".into(), lapin::ExchangeKind::Fanout);
    let mark = gated
        .direct
        .channel
        .exchange_declare(name, kind, options, Default::default());
    mark.await.unwrap();

    let mut inbox = gated.direct.consume("q").await;
    for _ in 0..2 {
        gated
            .client
            .exchange("later", "fanout", Default::default())
            .await;
        gated.client.send(later().delay(HOUR_MS)).await;
        gated.client.send(later().body("marker")).await;
        assert_eq!(inbox.before("marker").await.len(), 1);
    }
}

#[tokio::test]
async fn a_look_up_of_a_long_name_ends_no_connection() {
    let (gated, name) = (Gated::new().await, long_name());
    gated
        .direct
        .exchange(&name, "fanout", Default::default())
        .await;
    gated.direct.bind("q", &name, "").await;
    gated
        .client
        .send(later().through(&name).delay(HOUR_MS))
        .await;
    assert_eq!(gated.direct.consume("q").await.next().await.exchange, name);
    assert!(!gated.sidecar.logs().contains("INTERNAL_ERROR"));
}

#[tokio::test]
async fn a_login_does_not_take_a_vhost_from_the_sidecar_that_is_given_it() {
    let (mut rig, home) = (Rig::new().await, Vhost::new().await);
    await_copy(&rig.vhost, r#""is_configured":true"#).await;
    rig.sidecar.terminate().await;
    let (other, gateway) = spawn_new_store(&home, &rig.vhost);
    drop(first_client(&gateway).await);
    other.await_log("another sidecar").await;
    rig.sidecar.restart().await;
    rig.schedule([Message::to("q").delay(HOUR_MS)]).await;
}

#[tokio::test]
async fn an_imported_mark_reaches_the_broker() {
    let rig = Rig::new().await;
    rig.fanout("later").await;
    import(&rig.sidecar, &rig.vhost).await;
    let mark = "x-delayed.mark.later".to_owned();
    let is_there = async || exchange_names(&rig.vhost).await.contains(&mark);
    eventually("the broker's mark", is_there).await;
}

#[tokio::test]
async fn a_delay_for_a_missing_exchange_gets_the_brokers_own_error() {
    let gated = Gated::new().await;
    let message = Message::to("").through("missing").delay(1);
    let close = gated.bare().await.refusal_of(message).await;
    assert!(close.code == 404 && close.text.contains("no exchange 'missing'"));
}

#[tokio::test]
async fn nothing_is_early_while_deletes_race_declares() {
    let gated = Gated::new().await;
    assert_eq!(delete_while_declaring(&[gated.gateway.url()], 100).await, 0);
    gated.assert_pending(0).await;
}

#[tokio::test]
async fn nothing_is_early_while_deletes_race_declares_at_other_instances() {
    let (vhost, database) = tokio::join!(Vhost::new(), Database::new());
    let setup = || Sidecar::on(&vhost).env("XDELAY_POSTGRES_URL", database.url());
    let one = Gated::start(&vhost, setup()).await;
    let other = Gated::start(&vhost, setup()).await;
    let urls = [one.gateway.url(), other.gateway.url()];
    assert_eq!(delete_while_declaring(&urls, 40).await, 0);
}

/// Tells the sidecar of `later` and its front, as `xdelay migrate swap` does.
async fn import(sidecar: &Sidecar, vhost: &Vhost) {
    let mut lines = Vec::new();
    let target = xdelay::message::Target::new(&*vhost.name, "later");
    use xdelay::backup::line::{Line, VERSION};
    for line in [
        Line::Version(VERSION),
        Line::mark(&target, b"direct"),
        Line::front(&target),
    ] {
        line.put(&mut lines);
    }
    let ran = sidecar.attempt(&["import", "--no-pause", "-"], lines).await;
    assert!(ran.succeeded, "{ran:?}");
}

#[tokio::test]
async fn a_front_from_a_swap_outlives_its_exchange_and_its_bindings_do_not() {
    let gated = Gated::new().await;
    bind_events(&gated.client).await;
    import(&gated.sidecar, &gated.vhost).await;
    let dead_letters = table([
        ("x-dead-letter-exchange", text(FRONT)),
        ("x-dead-letter-routing-key", text("q")),
        ("x-message-ttl", 0.into()),
    ]);
    gated.direct.queue("carts", dead_letters).await;

    gated.client.delete_exchange("later").await;
    gated
        .client
        .exchange("later", PLUGIN_TYPE, routing("direct"))
        .await;
    gated.client.bind("q", "later", "q").await;
    assert!(gated.direct.inspect(FRONT).await.is_some());

    let mut inbox = gated.direct.consume("q").await;
    let mut unbound = Message::to("q").through("events").body("unbound");
    unbound.mandatory = false;
    gated.direct.send(unbound).await;
    let sent = now_ms();
    gated
        .direct
        .send(Message::to("carts").through("").delay(300))
        .await;
    assert_delayed(&inbox.next().await, sent, 300);
}
