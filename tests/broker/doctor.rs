//! `xdelay doctor` finds each problem, and the commands that it prints cure them.

use std::path::Path;

use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::*;

pub struct Report {
    pub passed: bool,
    findings: Vec<Value>,
}

impl Report {
    pub async fn of(command: &mut Command) -> Self {
        let output = command.arg("--json").output().await.unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).expect("JSON");
        Self {
            passed: output.status.success(),
            findings: report["findings"].as_array().unwrap().clone(),
        }
    }

    fn all(&self, level: &str, check: &str) -> Vec<&Value> {
        let fits = |it: &&Value| it["level"] == level && it["check"] == check;
        self.findings.iter().filter(fits).collect()
    }

    #[track_caller]
    pub fn has(&self, level: &str, check: &str, words: &str) -> &Value {
        let mut found = self.all(level, check).into_iter();
        let found = found.find(|it| it["text"].as_str().unwrap().contains(words));
        found.unwrap_or_else(|| panic!("no {level} {check} with {words:?}: {:#?}", self.findings))
    }
}

pub fn doctor(url: &str, data_dir: &Path) -> Command {
    let mut command = xdelay();
    command.args(["doctor", "--amqp-url", url, "--data-dir"]);
    command.arg(data_dir);
    command
}

/// Pastes a finding's fix into a shell, and runs the `rabbitmqctl` calls that it comes to.
pub async fn cure(broker: &Broker, finding: &Value) {
    let lines = finding["fix"].as_array().unwrap().iter();
    let fix = Vec::from_iter(lines.map(|it| it.as_str().unwrap())).join("\n");
    let script = format!("rabbitmqctl() {{ printf '%s\\0' \"$@\"; echo; }}\n{fix}");
    let calls = output_of(Command::new("sh").args(["-ec", &script])).await;
    assert!(!calls.is_empty(), "{finding}");
    for call in calls.lines() {
        broker
            .ctl(&Vec::from_iter(call.split_terminator('\0')))
            .await;
    }
}

#[tokio::test]
async fn it_creates_nothing_and_leaves_a_running_sidecar_alone() {
    let (vhost, dir) = (Vhost::new().await, scratch_dir());
    let data_dir = dir.path().join("new/data");
    let report = Report::of(&mut doctor(&vhost.url(), &data_dir)).await;
    assert!(report.passed);
    report.has("ok", "version", "RabbitMQ");
    report.has("warn", "topology", "not declared yet: x-delayed,");
    report.has("warn", "stamps", "no stamp");
    assert!(vhost.client().await.inspect(INTAKE).await.is_none());
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);

    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost)).await;
    rig.client
        .send(Message::to("q").header("x-delay", text("soon")))
        .await;
    let dead = async || rig.client.depth(DEAD_LETTERS).await == 1;
    eventually("a dead letter", dead).await;
    let mut command = doctor(&vhost.url(), &rig.sidecar.setup.data_dir);
    let report = Report::of(command.args(["--exchange", "amq.default, absent"])).await;
    assert!(report.passed);
    report.has("ok", "topology", "a sidecar reads the intake");
    report.has("ok", "permissions", "may release to \"\"");
    report.has("ok", "permissions", "impersonator");
    report.has("warn", "topology", "absent");
    report.has("warn", "dead-letters", ": 1");
    rig.assert_idle().await;
    assert_eq!(rig.client.depth(DEAD_LETTERS).await, 1);

    rig.sidecar.terminate().await;
    let report = Report::of(&mut doctor(&vhost.url(), &data_dir)).await;
    report.has("warn", "topology", "no sidecar reads");
}

#[tokio::test]
async fn it_warns_of_an_intake_that_reaches_everything_and_of_plain_ports() {
    let (vhost, dir) = (Vhost::new().await, scratch_dir());
    let examine =
        async |url: &str, args: &[&str]| Report::of(doctor(url, dir.path()).args(args)).await;
    // The doctor listens on neither address.
    let plain = ["--http-listen", "0.0.0.0:1", "--gateway-listen", "[::]:2"];
    let report = examine(&vhost.url(), &plain).await;
    assert!(report.passed);
    for words in ["every exchange", "plain HTTP", "without TLS"] {
        report.has("warn", "exposure", words);
    }

    let narrow = vhost.user("").await;
    vhost.permit(&narrow, ".*", "^x-delayed", ".*").await;
    let local = [
        "--http-listen",
        "LocalHost:1",
        "--gateway-listen",
        "[::1]:2",
    ];
    for (url, args) in [
        (vhost.url_as(&narrow), &local[..]),
        (vhost.url(), &["--no-intake"]),
    ] {
        assert_eq!(
            examine(&url, args).await.all("warn", "exposure"),
            [&Value::Null; 0]
        );
    }
}

#[tokio::test]
async fn its_commands_cure_permissions_and_topology() {
    let (broker, vhost, dir) = (Broker::shared().await, Vhost::new().await, scratch_dir());
    let (client, user) = (vhost.client().await, vhost.user("").await);
    let target = "it's (a+b).$HOME";
    client.exchange(target, "fanout", Default::default()).await;
    client.exchange(INTAKE, "topic", Default::default()).await;
    client.queue(INTAKE, Default::default()).await;
    client.queue(DEAD_LETTERS, Default::default()).await;
    client.send(Message::to(DEAD_LETTERS).through("")).await;
    let url = vhost.url_as(&user);
    let examine = async || Report::of(doctor(&url, dir.path()).args(["--exchange", target])).await;

    // The pattern matches every `x-delayed.*` name but not `x-delayed` itself. The loop tries it as
    // each of the three permissions.
    let most = "^x-delayed[.]";
    for [configure, write, read] in [[most, ".*", ".*"], [".*", most, ".*"], [".*", ".*", most]] {
        vhost.permit(&user, configure, write, read).await;
        let report = examine().await;
        assert!(!report.passed);
        report.has("fail", "permissions", "'x-delayed'");
    }
    vhost.permit(&user, ".*", "^x-delayed", ".*").await;
    let report = examine().await;
    let occupied = report.has("fail", "topology", "queue 'x-delayed.dead'");
    assert!(!occupied["fix"].to_string().contains("delete"));
    client.delete_queue(DEAD_LETTERS).await;
    cure(broker, report.has("fail", "permissions", target)).await;
    cure(broker, report.has("fail", "topology", "queue 'x-delayed'")).await;
    cure(
        broker,
        report.has("fail", "topology", "exchange 'x-delayed'"),
    )
    .await;

    assert!(examine().await.passed);
    let mut rig = Rig::start(&vhost, Sidecar::at(&url)).await;
    client.bind("q", target, "").await;
    client.send(Message::to("q").target(target).delay(1)).await;
    assert_eq!(rig.inbox.next().await.exchange, target);
}

#[tokio::test]
async fn a_canary_shows_the_policies_that_remove_messages() {
    let examine = async |definition| {
        let (vhost, dir) = (Vhost::new().await, scratch_dir());
        vhost.policy(".*", definition).await;
        let report = Report::of(&mut doctor(&vhost.url(), dir.path())).await;
        assert!(!report.passed);
        let finding = report.has("fail", "policies", "removes messages");
        cure(Broker::shared().await, finding).await;
        let report = Report::of(&mut doctor(&vhost.url(), dir.path())).await;
        report.has("ok", "policies", "--definitions");
        let queues = format!("queues/{}", vhost.name);
        assert_eq!(vhost.management.get(&queues).await, json!([]));
    };
    tokio::join!(
        examine(json!({"overflow": "drop-head"})),
        examine(json!({"message-ttl": 500})),
    );
}

#[tokio::test]
async fn the_canary_of_a_stopped_sidecar_shows_an_earlier_loss() {
    let (mut rig, dir) = (Rig::new().await, scratch_dir());
    let has = async |count| {
        let canary = rig.client.inspect("x-delayed.canary").await;
        canary.is_some_and(|it| it.message_count() == count)
    };
    eventually("the canary", async || has(2).await).await;
    rig.sidecar.kill();
    let policy = json!({"max-length": 0, "overflow": "drop-head"});
    rig.vhost.policy("canary", policy).await;
    eventually("its loss", async || has(0).await).await;
    let report = Report::of(&mut doctor(&rig.vhost.url(), dir.path())).await;
    report.has("fail", "policies", "x-delayed.canary");
}

#[tokio::test]
async fn definitions_name_each_harmful_policy_and_its_cure() {
    let (broker, vhost, dir) = (Broker::shared().await, Vhost::new().await, scratch_dir());
    for (kind, name, priority, definition) in [
        (
            "policies",
            "day",
            250,
            json!({"message-ttl": 86_400_000, "queue-leader-locator": "balanced"}),
        ),
        ("policies", "outranked", 3, json!({"expires": 86_400_000})),
        (
            "operator-policies",
            "cap",
            0,
            json!({"max-length": 500_000}),
        ),
    ] {
        let policy = json!({
            "pattern": r"^(?!amq\.)", "apply-to": "queues", "priority": priority,
            "definition": definition,
        });
        let path = format!("{kind}/{}/{name}", vhost.name);
        vhost.management.put(&path, policy).await;
    }
    // The shared broker's other vhosts have policies of their own.
    let examine = async || {
        let mut all = vhost.management.get("definitions").await;
        for section in ["exchanges", "queues"] {
            all[section] = json!([]);
        }
        let file = dir.path().join("definitions.json");
        std::fs::write(&file, all.to_string()).unwrap();
        let mut command = doctor(&vhost.url(), dir.path());
        Report::of(command.arg("--definitions").arg(file)).await
    };
    let report = examine().await;
    assert!(!report.passed);
    let day = report.has("fail", "policies", r#"policy "day" covers"#);
    assert!(!day.to_string().contains("outranked"), "{day}");
    cure(broker, day).await;
    let cap = report.has("fail", "policies", r#"operator policy "cap""#);
    cure(broker, cap).await;
    examine().await.has("ok", "policies", "no policy harms");

    let _sidecar = Sidecar::on(&vhost).start().await;
    let exempt = json!({"delivery-limit": i32::MAX, "queue-leader-locator": "balanced"});
    let path = format!("queues/{}/{INTAKE}", vhost.name);
    eventually("the intake to be exempt", async || {
        vhost.management.get(&path).await["effective_policy_definition"] == exempt
    })
    .await;
}

#[tokio::test]
async fn the_definitions_of_one_vhost_are_read_from_the_management_api() {
    let (vhost, dir) = (Vhost::new().await, scratch_dir());
    let (port, name) = (vhost.management.port, &vhost.name);
    let url = format!("http://guest:guest@127.0.0.1:{port}/api/definitions/{name}");
    let mut command = doctor(&vhost.url(), dir.path());
    command.args(["--front", "orders", "--definitions", &url]);
    vhost.policy("orders$", json!({"expires": 600_000})).await;
    let report = Report::of(&mut command).await;
    let finding = report.has("fail", "policies", "x-delayed.to.orders");
    assert!(finding["fix"].to_string().contains(&format!("-p {name} ")));
}

#[tokio::test]
async fn it_reports_the_queues_of_the_last_release() {
    let (vhost, dir) = (Vhost::new().await, scratch_dir());
    let client = vhost.client().await;
    let mut arguments = vec![
        ("x-queue-type", text("quorum")),
        ("x-delivery-limit", i32::MAX.into()),
    ];
    client.queue(DEAD_LETTERS, table(arguments.clone())).await;
    arguments.extend([
        ("x-dead-letter-exchange", text("x-delayed.expired")),
        ("x-dead-letter-strategy", text("at-least-once")),
        ("x-overflow", text("reject-publish")),
    ]);
    client.queue(INTAKE, table(arguments)).await;
    let report = Report::of(&mut doctor(&vhost.url(), dir.path())).await;
    assert!(report.passed);
    report.has("warn", "topology", r#""x-delayed.dead" has the arguments"#);
    // An older broker ignores the arguments that the intake lacks.
    let broker = Broker::shared().await;
    if broker.version().await >= (4, 3) {
        let intake = report.has("warn", "topology", r#""x-delayed" has the arguments"#);
        cure(broker, intake).await;
    }

    let _sidecar = Sidecar::on(&vhost).start().await;
    eventually("both queues to be current", async || {
        let report = Report::of(&mut doctor(&vhost.url(), dir.path())).await;
        report.all("ok", "topology").len() == 1
    })
    .await;
}

#[tokio::test]
async fn with_no_intake_it_demands_none_and_fails_on_one_that_is_left() {
    let (mut rig, dir) = (Rig::new().await, scratch_dir());
    let url = rig.vhost.url();
    let examine = async || Report::of(doctor(&url, dir.path()).arg("--no-intake")).await;
    rig.sidecar.terminate().await;
    let report = examine().await;
    let empty = report.has("fail", "topology", "nobody reads");

    rig.client.send(Message::to("q").delay(1)).await;
    let report = examine().await;
    let occupied = report.has("fail", "topology", "nobody reads");
    assert!(!occupied["fix"].to_string().contains("delete"));

    cure(Broker::shared().await, empty).await;
    let _sidecar = Sidecar::on(&rig.vhost).args(["--no-intake"]).start().await;
    let report = examine().await;
    assert!(report.passed);
    report.has("ok", "topology", "complete");
    assert!(rig.client.inspect(INTAKE).await.is_none());
}

#[tokio::test]
async fn it_names_each_node_login_vhost_and_folder_that_fails() {
    let (vhost, dir) = (Vhost::new().await, scratch_dir());
    let (mut user, silent) = (vhost.user("").await, free_port());
    user.password = "wrong-secret".into();
    let nodes = [vhost.via(silent).url(), vhost.url_as(&user), vhost.url()].join(",");
    let file = dir.path().join("file");
    std::fs::write(&file, "").unwrap();
    let mut command = doctor(&nodes, &file.join("data"));
    command.args(["--vhost", "no such vhost"]);

    let output = command.output().await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        text.contains("rabbitmqctl add_vhost 'no such vhost'\n"),
        "{text}"
    );
    assert!(text.ends_with("error: 4 of the checks failed\n"), "{text}");
    assert!(!text.contains(&user.password));
    let report = Report::of(&mut command).await;
    assert!(!report.passed);
    report.has("fail", "broker", &format!("127.0.0.1:{silent}"));
    report.has("fail", "broker", &user.name);
    report.has("fail", "disk", "file/data");
    report.has("ok", "permissions", &vhost.name);
}

#[tokio::test]
async fn it_sees_stamps_a_wrong_clock_and_an_alarm() {
    // Older brokers cannot stamp arrivals, and the doctor then cannot see their clock.
    let stamps = Broker::shared().await.version().await >= (3, 12);
    let compose = include_str!("../../deploy/compose/rabbitmq.conf");
    let setting = compose
        .lines()
        .find(|it| it.starts_with("message_interceptors"));
    let setting = if stamps { setting.unwrap() } else { "" };
    let broker = Broker::private().config(setting).start().await;
    let dir = scratch_dir();
    let mut behind = doctor(&broker.url(), dir.path());
    behind.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
    behind.envs([("FAKETIME", "-1h"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]);
    let report = Report::of(&mut behind).await;
    report.has(if stamps { "ok" } else { "warn" }, "stamps", "stamp");
    report.has("warn", "clock", if stamps { "s behind" } else { "cannot" });

    broker.set_alarm(true).await;
    eventually("the doctor to see the alarm", async || {
        let report = Report::of(&mut doctor(&broker.url(), dir.path())).await;
        !report.passed && report.has("fail", "broker", "alarm").is_object()
    })
    .await;
}

#[tokio::test]
async fn with_postgres_it_examines_the_database_in_place_of_the_disk() {
    let (vhost, database) = (Vhost::new().await, Database::new().await);
    let examine = async |url: &str| {
        let mut command = doctor(&vhost.url(), Path::new("/dev/null/unused"));
        Report::of(command.args(["--postgres-url", url])).await
    };
    assert!(examine(&database.url()).await.passed);
    let report = examine(&database.via(free_port()).url()).await;
    report.has("fail", "database", "connect");

    let role = "CREATE ROLE \"doctor's\" LOGIN PASSWORD 'secret'";
    database.sql(role).await;
    let url = database.url();
    let url = format!(
        "postgres://doctor%27s:secret@{}",
        url.split_once('@').unwrap().1
    );
    let report = examine(&url).await;
    let fix = report.has("fail", "database", "schema")["fix"][1].as_str();
    let words = shlex::split(fix.unwrap()).unwrap();
    database.sql(words.last().unwrap()).await;
    assert!(examine(&url).await.passed);
    Sidecar::on(&vhost)
        .args(["--postgres-url", &url])
        .start()
        .await;
}

#[tokio::test]
async fn health_follows_the_process_and_with_ready_the_broker() {
    let vhost = Vhost::new().await;
    let mut working = Sidecar::on(&vhost).start().await;
    let mut alone = Sidecar::on(&vhost.via(free_port())).spawn();
    alone.unready().await;
    let health = async |sidecar: &Sidecar, args: &[&str]| {
        let mut command = xdelay();
        let address = format!("127.0.0.1:{}", sidecar.setup.http_port);
        command.env("XDELAY_HTTP_LISTEN", address);
        // The doctor must not send its request through an HTTP proxy that the environment names.
        command.env("ALL_PROXY", format!("http://127.0.0.1:{}", free_port()));
        let output = command.arg("health").args(args).output().await.unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat());
        (output.status.code().unwrap(), said.unwrap())
    };
    assert_eq!(health(&working, &["--ready"]).await, (0, "ready\n".into()));
    assert_eq!(health(&alone, &[]).await, (0, "ok\n".into()));
    let (code, said) = health(&alone, &["--ready", "--json"]).await;
    assert!(
        code == 1 && said.contains(r#""ok":false"#) && said.contains("broker"),
        "{said}"
    );
    working.kill();
    let (code, said) = health(&working, &[]).await;
    assert!(code == 1 && said.contains("no answer"), "{said}");
}
