//! These tests cover `--management-url`, on brokers without the shim.
//!
//! A sidecar with that flag serves every vhost that is open to its user, so each test has a user of
//! its own.

use std::fs;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::doctor::{Report, cure, doctor};
use crate::gateway::tls::identity;
use crate::gateway::{PLUGIN_TYPE, assert_delayed, later, routing};
use crate::support::*;

const OFTEN: &str = "--management-interval=1s";
const ONCE: &str = "--management-interval=1h";

struct Managed {
    vhost: Vhost,
    /// xdelay logs in as this user, who has only the tag `management`.
    user: User,
    gateway: Vhost,
}

impl Managed {
    async fn new() -> Self {
        Self::on(Broker::shared().await).await
    }

    async fn on(broker: &Broker) -> Self {
        let vhost = broker.vhost().await;
        Self {
            user: vhost.user("management").await,
            gateway: vhost.via(free_port()),
            vhost,
        }
    }

    fn sidecar(&self, api_url: &str) -> SidecarSetup {
        Sidecar::at(&self.vhost.url_as(&self.user))
            .args([format!("--gateway-listen=127.0.0.1:{}", self.gateway.port)])
            .env("XDELAY_MANAGEMENT_URL", api_url)
    }

    async fn start(&self, interval: &str) -> Sidecar {
        let setup = self.sidecar(&self.vhost.management.url());
        setup.args([interval]).start().await
    }

    async fn doctor(&self, api_url: &str) -> Report {
        let dir = scratch_dir();
        let mut command: Command = doctor(&self.vhost.url_as(&self.user), dir.path());
        Report::of(command.args(["--management-url", api_url])).await
    }

    fn api_url_as(&self, User { name, password }: &User) -> String {
        let port = self.vhost.management.port;
        format!("http://{name}:{password}@127.0.0.1:{port}/#/queues")
    }
}

/// Declares `name` on the broker's port, as Terraform would, and binds the queue `q` to it.
async fn carrying_the_argument(client: &Client, name: &str) {
    client.exchange(name, "direct", routing("direct")).await;
    client.queue("q", table([])).await;
    client.bind("q", name, "q").await;
}

async fn marked(sidecar: &Sidecar) -> Vec<String> {
    let status = sidecar.api("GET", "status", None).await.json();
    let targets = status["targets"].as_array().unwrap().iter();
    let marked = targets.filter(|it| it["delayed_type"] == "direct");
    marked
        .map(|it| it["exchange"].as_str().unwrap().into())
        .collect()
}

/// Waits until the metric counts this many problems of a kind, and returns the status's problems.
async fn problems(sidecar: &Sidecar, kind: &str, count: usize) -> String {
    let selector = format!("xdelay_management_problems{{kind=\"{kind}\"}}");
    sidecar.await_metric(&selector, count).await;
    let status = sidecar.api("GET", "status", None).await.json();
    assert_eq!(status["ready"], true);
    status["problems"].to_string()
}

async fn assert_held(client: &Client, inbox: &mut Inbox, message: Message) {
    let sent_ms = now_ms();
    client.send(message.delay(300)).await;
    assert_delayed(&inbox.next().await, sent_ms, 300);
}

#[tokio::test]
async fn a_new_vhost_is_served_with_no_flag_and_no_gateway_client() {
    let managed = Managed::new().await;
    let sidecar = managed.start(OFTEN).await;
    let other = Vhost::new().await;
    other.permit(&managed.user, ".*", ".*", ".*").await;
    let up = format!("xdelay_intake_up{{vhost=\"{}\"}}", other.name);
    sidecar.await_metric(&up, 1).await;
    let client = other.client().await;
    let mut inbox = client.inbox("q").await;
    client.send(Message::to("q").delay(200)).await;
    inbox.next().await.assert_not_early();
    assert_eq!(problems(&sidecar, "vhost", 0).await, "[]");
}

#[tokio::test]
async fn a_scan_marks_an_exchange_with_the_argument_and_the_mark_outlives_the_api() {
    let managed = Managed::new().await;
    let direct = managed.vhost.client().await;
    carrying_the_argument(&direct, "later").await;
    direct.exchange("plain", "direct", table([])).await;
    direct.bind("q", "plain", "q").await;
    let proxy = Proxy::to(managed.vhost.management.port).await;
    let setup = managed.sidecar(&format!("127.0.0.1:{}", proxy.port));
    let mut sidecar = setup.start().await;
    eventually("the mark", async || marked(&sidecar).await == ["later"]).await;

    proxy.refuse();
    sidecar.restart().await;
    let client = managed.gateway.client().await;
    let mut inbox = client.consume("q").await;
    assert_held(&client, &mut inbox, later()).await;
    assert_held(&direct, &mut inbox, later()).await;
    assert_eq!(sidecar.metric("xdelay_bypassed_total").await, 1.0);
    client.send(later().through("plain").delay(HOUR_MS)).await;
    assert_eq!(inbox.next().await.exchange, "plain");
    for kind in ["direct", PLUGIN_TYPE] {
        client.exchange("later", kind, routing("direct")).await;
    }
    assert_held(&client, &mut inbox, later()).await;
}

#[tokio::test]
async fn a_publish_or_a_bind_between_two_scans_is_not_early() {
    let managed = Managed::new().await;
    let direct = managed.vhost.client().await;
    carrying_the_argument(&direct, "first").await;
    let sidecar = managed.start(ONCE).await;
    eventually("the scan", async || marked(&sidecar).await == ["first"]).await;

    let client = managed.gateway.client().await;
    let mut inbox = direct.consume("q").await;
    for name in ["later", "é /?#%2f"] {
        carrying_the_argument(&direct, name).await;
        assert_held(&client, &mut inbox, later().through(name)).await;
    }
    carrying_the_argument(&direct, "bound").await;
    client.exchange("events", "fanout", table([])).await;
    for (destination, source) in [("bound", "events"), ("events", "amq.fanout")] {
        let (options, arguments) = Default::default();
        let (destination, source) = (destination.into(), source.into());
        let channel = &client.channel;
        let bind = channel.exchange_bind(destination, source, "".into(), options, arguments);
        bind.await.unwrap();
    }
    assert_held(&client, &mut inbox, later().through("amq.fanout")).await;
}

#[tokio::test]
async fn one_clients_odd_arguments_hide_no_other_exchange() {
    let managed = Managed::new().await;
    let direct = managed.vhost.client().await;
    let deep = (0..130).fold(json!("end"), |inner, _| json!({"in": inner}));
    for key in ["note", "x-delayed-type"] {
        let path = format!("exchanges/{}/deep-{key}", managed.vhost.name);
        let exchange = json!({"type": "fanout", "arguments": {key: deep}});
        managed.vhost.management.put(&path, exchange).await;
    }
    carrying_the_argument(&direct, "later").await;
    let sidecar = managed.start(OFTEN).await;
    eventually("the mark", async || marked(&sidecar).await == ["later"]).await;
    assert_eq!(problems(&sidecar, "api", 0).await, "[]");
}

#[tokio::test]
async fn harmful_policies_are_named_until_the_doctors_commands_have_run() {
    let (broker, managed) = (Broker::shared().await, Managed::new().await);
    let (vhost, api_url) = (&managed.vhost, managed.vhost.management.url());
    vhost.policy("^work", json!({"message-ttl": 5})).await;
    let sidecar = managed.start(OFTEN).await;
    for (kind, key) in [("policies", "expires"), ("operator-policies", "max-length")] {
        let policy = json!({"pattern": ".*", "apply-to": "queues", "definition": {key: HOUR_MS}});
        let path = format!("{kind}/{}/for-all", vhost.name);
        vhost.management.put(&path, policy).await;
    }
    let named = problems(&sidecar, "policy", 2).await;
    let report = managed.doctor(&api_url).await;
    for harm in ["expires deletes", "max-length refuses"] {
        assert!(named.contains(harm), "{named}");
        cure(broker, report.has("fail", "policies", harm)).await;
    }
    assert_eq!(problems(&sidecar, "policy", 0).await, "[]");
    assert_eq!(sidecar.logs().matches("expires deletes").count(), 1);
    let report = managed.doctor(&api_url).await;
    report.has("ok", "management", "vhosts: 1");
    assert!(report.passed);
}

#[tokio::test]
async fn a_vhost_that_either_user_cannot_see_is_named() {
    let (broker, managed) = (Broker::shared().await, Managed::new().await);
    let (closed, unrelated) = (Vhost::new().await, Vhost::new().await);
    carrying_the_argument(&closed.client().await, "later").await;
    let reader = closed.user("management").await;
    unrelated.permit(&reader, "^$", "^$", "^$").await;
    let api_url = managed.api_url_as(&reader);
    let sidecar = managed.sidecar(&api_url).args([OFTEN]).start().await;
    let named = problems(&sidecar, "vhost", 2).await;
    let report = managed.doctor(&api_url).await;
    for vhost in [&closed, &managed.vhost] {
        let quoted = format!("{:?}", vhost.name);
        assert!(named.contains(&quoted.replace('"', "\\\"")), "{named}");
        cure(broker, report.has("fail", "management", &quoted)).await;
    }
    assert_eq!(problems(&sidecar, "vhost", 0).await, "[]");
    eventually("the mark", async || marked(&sidecar).await == ["later"]).await;
    assert!(!sidecar.logs().contains(&reader.password));
}

#[tokio::test]
async fn a_refused_login_is_named_without_its_password_and_stops_nothing() {
    let (broker, managed) = (Broker::shared().await, Managed::new().await);
    let untagged = managed.vhost.user("").await;
    let api_url = managed.api_url_as(&untagged);
    let setup = managed.sidecar(&api_url).args([OFTEN, "--log-level=debug"]);
    let sidecar = setup.start().await;
    let named = problems(&sidecar, "api", 1).await;
    assert!(
        named.contains("give the user the tag management"),
        "{named}"
    );
    let client = managed.gateway.client().await;
    let mut inbox = client.inbox("q").await;
    client.delayed_exchange("later", "direct").await;
    client.bind("q", "later", "q").await;
    assert_held(&client, &mut inbox, later()).await;

    let report = managed.doctor(&api_url).await;
    let finding = report.has("fail", "management", &untagged.name);
    cure(broker, finding).await;
    assert_eq!(problems(&sidecar, "api", 0).await, "[]");
    for output in [named, finding.to_string(), sidecar.logs()] {
        assert!(!output.contains(&untagged.password), "{output}");
        assert!(!output.contains("Basic "), "{output}");
    }
}

#[tokio::test]
async fn an_api_that_does_not_answer_holds_up_neither_a_publish_nor_a_stop() {
    let managed = Managed::new().await;
    let proxy = Proxy::to(managed.vhost.management.port).await;
    proxy.hold_replies();
    let setup = managed.sidecar(&format!("http://127.0.0.1:{}", proxy.port));
    let mut sidecar = setup.start().await;
    let client = managed.gateway.client().await;
    let mut inbox = client.inbox("q").await;
    client.exchange("later", "direct", table([])).await;
    client.bind("q", "later", "q").await;
    client.send(later().delay(HOUR_MS).body("plain")).await;
    assert_eq!(inbox.next().await.text(), "plain");
    sidecar.await_log("counts as an ordinary one").await;
    assert!(sidecar.terminate().await.success());
}

#[tokio::test]
async fn a_wrong_url_gets_a_message_that_names_the_cause() {
    let managed = Managed::new().await;
    let (api, amqp_port) = (managed.vhost.management.url(), managed.vhost.port);
    for (url, cause) in [
        (format!("127.0.0.1:{}", free_port()), "rabbitmq_management"),
        (format!("127.0.0.1:{amqp_port}"), "--management-url"),
        (format!("{api}/rabbitmq"), "check the port and the path"),
    ] {
        managed.doctor(&url).await.has("fail", "management", cause);
    }
    let mut sidecar = managed.sidecar("http://me:12/s3cret@127.0.0.1").spawn();
    assert!(!sidecar.process.exited().await.success());
    let logs = sidecar.logs();
    assert!(logs.contains("percent-encoded") && !logs.contains("s3cret"));
}

#[tokio::test]
async fn a_redirect_is_named_and_not_followed() {
    let managed = Managed::new().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = listener.local_addr().unwrap().to_string();
    let redirect = async {
        let mut socket = BufReader::new(listener.accept().await.unwrap().0);
        let mut request = String::new();
        while socket.read_line(&mut request).await.unwrap() > "\r\n".len() {}
        let answer = format!(
            "HTTP/1.1 307 Elsewhere\r\nlocation: {}/api/exchanges\r\ncontent-length: 0\r\n\r\n",
            managed.vhost.management.url()
        );
        socket.write_all(answer.as_bytes()).await.unwrap();
    };
    let (report, ()) = tokio::join!(managed.doctor(&url), redirect);
    report.has("fail", "management", "it redirects");
}

#[tokio::test]
async fn https_needs_a_trusted_certificate() {
    let (keys, server, port) = (scratch_dir(), identity(), free_port());
    let [cert, key] = ["cert", "key"].map(|it| keys.path().join(it));
    fs::write(&cert, server.cert.pem()).unwrap();
    fs::write(&key, server.signing_key.serialize_pem()).unwrap();
    let config = format!(
        "management.ssl.ip = 127.0.0.1\nmanagement.ssl.port = {port}\n\
         management.ssl.certfile = {0}\nmanagement.ssl.cacertfile = {0}\n\
         management.ssl.keyfile = {1}\nmanagement.path_prefix = /mq",
        cert.display(),
        key.display()
    );
    let broker = Broker::private().config(&config).start().await;
    let (dir, url) = (scratch_dir(), format!("https://localhost:{port}/mq/"));
    let mut command = doctor(&broker.url(), dir.path());
    let report = Report::of(command.args(["--management-url", &url])).await;
    report.has("fail", "management", "--management-ca-file");
    let mut command = doctor(&broker.url(), dir.path());
    command.args(["--management-url", &url, "--management-ca-file"]);
    let report = Report::of(command.arg(cert)).await;
    report.has("ok", "management", "vhosts: 1");
}
