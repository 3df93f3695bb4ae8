//! These tests use a broker that stamps arrivals, and asks for client certificates.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tokio::sync::OnceCell;

use crate::support::*;

struct Configured {
    broker: Broker,
    /// Older brokers cannot stamp arrivals.
    stamps: bool,
    tls_port: u16,
    keys: TempDir,
}

async fn configured() -> &'static Configured {
    static CONFIGURED: OnceCell<Configured> = OnceCell::const_new();
    let start = async || {
        let (keys, tls_port) = (scratch_dir(), free_port());
        let write = |name: &str, pem: String| fs::write(keys.path().join(name), pem).unwrap();
        let authority = new_authority("test authority");
        write("ca.pem", authority.pem());
        write("stranger.pem", new_authority("stranger").pem());
        for name in ["server", "client"] {
            let key = KeyPair::generate().unwrap();
            let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            let certificate = params.signed_by(&key, &authority).unwrap();
            write(&format!("{name}.pem"), certificate.pem());
            write(&format!("{name}.key"), key.serialize_pem());
        }
        let folder = keys.path().display();
        let mut config = format!(
            "listeners.ssl.1 = 127.0.0.1:{tls_port}\n\
             ssl_options.cacertfile = {folder}/ca.pem\n\
             ssl_options.certfile = {folder}/server.pem\n\
             ssl_options.keyfile = {folder}/server.key\n\
             ssl_options.verify = verify_peer\n\
             ssl_options.fail_if_no_peer_cert = true\n\
             auth_mechanisms.1 = PLAIN\n\
             auth_mechanisms.2 = EXTERNAL\n\
             ssl_cert_login_from = common_name\n"
        );
        let stamps = Broker::shared().await.version().await >= (3, 12);
        if stamps {
            config += "message_interceptors.incoming.set_header_timestamp.overwrite = true";
        }
        let setup = Broker::private().plugin("rabbitmq_auth_mechanism_ssl");
        let setup = setup.plugin("rabbitmq_shovel");
        Configured {
            broker: setup.config(&config).start().await,
            stamps,
            tls_port,
            keys,
        }
    };
    CONFIGURED.get_or_init(start).await
}

fn new_authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

impl Configured {
    fn over_tls(&self, vhost: &Vhost, host: &str, files: &[(&str, &str)]) -> SidecarSetup {
        let (port, name) = (self.tls_port, &vhost.name);
        let setup = Sidecar::at(&format!("amqps://guest:guest@{host}:{port}/{name}"));
        files.iter().fold(setup, |setup, (flag, file)| {
            setup.args([flag]).args([self.keys.path().join(file)])
        })
    }
}

const CA: (&str, &str) = ("--amqp-ca-file", "ca.pem");
const CERTIFICATE: (&str, &str) = ("--amqp-cert-file", "client.pem");
const KEY: (&str, &str) = ("--amqp-key-file", "client.key");

#[tokio::test]
async fn tls_works_with_an_own_authority_and_a_client_certificate() {
    let configured = configured().await;
    let vhost = configured.broker.vhost().await;
    let setup = configured.over_tls(&vhost, "localhost", &[CA, CERTIFICATE, KEY]);
    let mut rig = Rig::start(&vhost, setup).await;
    let message = Message::to("q").delay(100).body(vec![7; 300_000]);
    rig.client.send_all(vec![message; 20]).await;
    for arrival in rig.inbox.take(20).await {
        assert!(arrival.body == [7; 300_000]);
    }
}

#[tokio::test]
async fn after_a_login_by_certificate_the_user_in_the_url_counts_as_another() {
    let configured = configured().await;
    let vhost = configured.broker.vhost().await;
    let account = serde_json::json!({ "password": "unused", "tags": "" });
    vhost.management.put("users/client", account).await;
    let user = User {
        name: "client".into(),
        password: String::new(),
    };
    vhost.permit(&user, ".*", ".*", ".*").await;
    let by_certificate = Vhost {
        name: format!("{}?auth_mechanism=external", vhost.name),
        ..vhost.clone()
    };
    let setup = configured.over_tls(&by_certificate, "localhost", &[CA, CERTIFICATE, KEY]);
    let mut rig = Rig::start(&vhost, setup).await;
    let message = Message::to("q").with(|it| it.with_user_id("guest".into()));
    rig.client.send(message).await;
    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.header_text("x-delayed-user-id"), "guest");
}

#[tokio::test]
async fn tls_fails_for_another_authority_another_name_or_no_client_certificate() {
    let configured = configured().await;
    let vhost = configured.broker.vhost().await;
    for (host, files) in [
        ("localhost", &[(CA.0, "stranger.pem"), CERTIFICATE, KEY][..]),
        ("localhost", &[CERTIFICATE, KEY]),
        ("127.0.0.1", &[CA, CERTIFICATE, KEY]),
        ("localhost", &[CA]),
    ] {
        let mut sidecar = configured.over_tls(&vhost, host, files).spawn();
        let told = async || {
            sidecar
                .unready()
                .await
                .to_lowercase()
                .contains("certificate")
        };
        eventually("/readyz to blame a certificate", told).await;
    }
    assert!(vhost.client().await.inspect(INTAKE).await.is_none());
}

/// Publishes while the sidecar is stopped. Returns the arrival, and the time of the restart.
async fn published_during_a_stop(rig: &mut Rig, message: Message) -> (Arrival, i64) {
    assert!(rig.sidecar.terminate().await.success());
    rig.client.send(message).await;
    let restart = now_ms() + 100;
    sleep_until_ms(restart).await;
    rig.sidecar.restart().await;
    (rig.inbox.next().await, restart)
}

fn stamped_long_ago(delay: i64) -> Message {
    let message = Message::to("q").delay(delay);
    let message = message.header("timestamp_in_ms", now_ms() - HOUR_MS);
    message.with(|properties| properties.with_timestamp(1_000))
}

#[tokio::test]
async fn a_shovel_that_keeps_an_old_stamp_makes_nothing_early() {
    let broker = &configured().await.broker;
    let vhost = broker.vhost().await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost)).await;
    rig.client.queue("parked", table([])).await;
    assert!(rig.sidecar.terminate().await.success());
    let message = Message::to("parked").through("").delay(1_000);
    rig.client.send(message).await;
    sleep_until_ms(now_ms() + 1_000).await;

    // Only a local shovel keeps the stamp, and older brokers have none.
    let is_local = broker.version().await >= (4, 2);
    let protocol = if is_local { "local" } else { "amqp091" };
    let uri = format!("amqp:///{}", vhost.name);
    let shovel = serde_json::json!({ "value": {
        "src-protocol": protocol, "src-uri": uri, "src-queue": "parked",
        "dest-protocol": protocol, "dest-uri": uri,
        "dest-exchange": INTAKE, "dest-exchange-key": "q",
    }});
    let shovelled = now_ms();
    let path = format!("parameters/shovel/{}/late", vhost.name);
    vhost.management.put(&path, shovel).await;
    rig.sidecar.restart().await;
    let waited = rig.inbox.next().await.at_ms() - shovelled;
    assert!(waited >= 1_000, "after {waited} ms");
}

#[tokio::test]
async fn a_stamp_that_the_broker_does_not_overwrite_is_not_trusted() {
    let mut rig = Rig::new().await;
    let (arrival, restart) = published_during_a_stop(&mut rig, stamped_long_ago(500)).await;
    assert!(arrival.at_ms() >= restart + 500, "{arrival:?}");
    assert!(arrival.header("timestamp_in_ms").is_some());
}

#[tokio::test]
async fn a_stamp_from_before_the_message_came_to_the_intake_is_not_trusted() {
    let vhost = configured().await.broker.vhost().await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost)).await;
    let arguments = table([
        ("x-message-ttl", 1_000.into()),
        ("x-dead-letter-exchange", text(INTAKE)),
        ("x-dead-letter-routing-key", text("q")),
    ]);
    rig.client.queue("first", arguments).await;
    let sent = now_ms();
    let message = Message::to("first").through("").delay(1_000);
    rig.client.send(message).await;
    assert!(rig.inbox.next().await.at_ms() >= sent + 2_000);
}

fn request(header: &str, id: &str, priority: u8) -> Message {
    let message = Message::to("q").delay(HOUR_MS).header(header, text(id));
    message.with(|it| it.with_priority(priority))
}

fn schedule(id: &str, priority: u8) -> Message {
    request("x-delay-id", id, priority).body(format!("{id} {priority}"))
}

fn cancel(id: &str, priority: u8) -> Message {
    request("x-delay-cancel", id, priority)
}

/// Sends each message with a stamp of its own.
async fn send_apart(rig: &Rig, messages: impl IntoIterator<Item = Message>) {
    for message in messages {
        rig.client.send(message).await;
        sleep_until_ms(now_ms() + 2).await;
    }
}

/// Starts the sidecar, lets it read its backlog, and gives the sorted bodies of what is then
/// pending.
async fn pending_after_the_backlog(rig: &mut Rig) -> Vec<String> {
    // Each priority keeps its own order, so a message behind each shows that all have been read.
    let last = [0, 9].map(|it| Message::to("q").with(|last| last.with_priority(it)));
    rig.client.send_all(last).await;
    rig.sidecar.restart().await;
    rig.inbox.take(2).await;
    rig.sidecar.ask(&["release", "--all"]).await;
    rig.await_pending(0).await;
    rig.client.send(Message::to("q").body("marker")).await;
    let arrivals = rig.inbox.before("marker").await;
    let mut bodies = Vec::from_iter(arrivals.iter().map(|it| it.text().to_owned()));
    bodies.sort();
    bodies
}

#[tokio::test]
async fn requests_for_an_id_act_in_the_order_sent_whatever_their_priorities() {
    let vhost = configured().await.broker.vhost().await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost)).await;
    assert!(rig.sidecar.terminate().await.success());
    // Before RabbitMQ 4.3 a low priority gets every third delivery, and these messages use those
    // turns up.
    let ahead = (0..8).map(|_| cancel("none", 0));
    rig.client.send_all(ahead).await;
    let keep = |message: Message| message.header("x-delay-if-exists", text("keep"));
    let no_priority = Message::to("q").header("x-delay-cancel", text("plain"));
    let pairs = [
        [schedule("cancelled", 0), cancel("cancelled", 9)],
        [schedule("plain", 0), no_priority],
        [schedule("replaced", 0), schedule("replaced", 9)],
        [cancel("before", 0), schedule("before", 9)],
        [cancel("after", 9), schedule("after", 0)],
        [cancel("kept", 0), keep(schedule("kept", 9))],
    ];
    send_apart(&rig, pairs.into_iter().flatten()).await;
    let pending = pending_after_the_backlog(&mut rig).await;
    assert_eq!(pending, ["after 0", "before 9", "kept 9", "replaced 9"]);
}

#[tokio::test]
async fn a_cancel_takes_a_message_that_expires_in_the_intake_and_so_comes_behind_it() {
    let vhost = configured().await.broker.vhost().await;
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost)).await;
    assert!(rig.sidecar.terminate().await.success());
    // A message expires only at the head of its queue, where the first one stays until the restart.
    let expiring = |message: Message| message.with(|it| it.with_expiration("200".into()));
    let messages = [
        schedule("first", 0),
        expiring(schedule("cancelled", 0)),
        cancel("cancelled", 0),
        expiring(schedule("last", 0)),
    ];
    send_apart(&rig, messages).await;
    sleep_until_ms(now_ms() + 200).await;
    rig.sidecar.restart().await;
    let ids = async || {
        let pending = rig.sidecar.pending("").await;
        Vec::from_iter(
            pending
                .iter()
                .map(|it| it["id"].as_str().unwrap().to_owned()),
        )
    };
    eventually("the last one", async || {
        ids().await.contains(&"last".into())
    })
    .await;
    let mut left = ids().await;
    // Without stamps nothing shows the order, and either may come first.
    let has_stamps = configured().await.stamps;
    left.retain(|id| has_stamps || id != "cancelled");
    assert_eq!(left, ["first", "last"]);
}

#[tokio::test]
async fn the_tls_parameters_of_a_url_are_used_and_the_others_are_named() {
    let configured = configured().await;
    let vhost = configured.broker.vhost().await;
    let (port, name) = (configured.tls_port, &vhost.name);
    let keys = configured.keys.path().display();
    // The certificate names localhost, and not this address.
    let url = format!(
        "amqps://guest:guest@127.0.0.1:{port}/{name}?cacertfile={keys}/ca.pem\
         &certfile={keys}/client.pem&keyfile={keys}/client.key&server_name_indication=localhost\
         &verify=verify_peer&heartbeat=9&depth=2&hartbeat=5&password=hunter2"
    );
    let mut publish = xdelay();
    publish.args([
        "publish",
        "--delay=1ms",
        "--routing-key=q",
        "--amqp-url",
        &url,
    ]);
    let sidecar = Sidecar::at(&url).spawn();
    sidecar.await_log("xdelay started").await;
    let said = |text: &str| {
        let named = ["depth", "hartbeat", "password"].map(|name| text.contains(name));
        assert_eq!(named, [true; 3], "{text}");
        assert_eq!(text.matches("is ignored").count(), 3, "{text}");
        assert!(!text.contains("hunter2"), "{text}");
    };
    said(&sidecar.logs());
    sidecar.await_metric("xdelay_intake_up", 1).await;
    let mut inbox = vhost.client().await.inbox("q").await;
    let published = CommandOutput::of(publish, "hello").await;
    assert!(published.succeeded, "{published:?}");
    said(&published.stderr);
    assert_eq!(inbox.next().await.text(), "hello");
}
