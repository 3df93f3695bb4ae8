//! These tests cover `xdelay publish`, mistakes on the command line, and the sidecar's logs and
//! health.

use std::fs::{self, File};

use crate::support::*;

fn publish(vhost: &Vhost, args: &[&str]) -> tokio::process::Command {
    let mut command = xdelay();
    command.args(["publish", "--amqp-url", &vhost.url()]);
    command.args(args).stdin(std::process::Stdio::null());
    command
}

/// Runs a command that must fail by itself, and returns its error message.
async fn complaint(command: &mut tokio::process::Command) -> String {
    let output = within("a refusal", command.output()).await.unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{text}");
    assert!(!text.contains("s3cret"), "{text}");
    // The argument parser adds a reminder of the usage, after an empty line.
    text.split("\n\n").next().unwrap().trim().to_owned()
}

#[tokio::test]
async fn publish_schedules_an_argument_or_standard_input() {
    let mut rig = Rig::new().await;
    let sent = now_ms();
    let args = ["--routing-key", "q", "--delay", "300ms", "--id", "a", "hi"];
    output_of(&mut publish(&rig.vhost, &args)).await;
    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.text(), "hi");
    assert_eq!(arrival.header_text("x-delayed-id"), "a");
    assert_eq!(arrival.properties.delivery_mode(), &Some(2));
    assert!(arrival.at_ms() >= sent + 300);

    let dir = scratch_dir();
    let input = dir.path().join("input");
    fs::write(&input, b"\xff\x00\r\n").unwrap();
    rig.fanout("orders").await;
    let due = jiff::Timestamp::from_millisecond(now_ms() + 500).unwrap();
    let args = ["--exchange", "orders", "--routing-key", "new", "--until"];
    let mut command = publish(&rig.vhost, &args);
    command.arg(due.to_string());
    output_of(command.stdin(File::open(input).unwrap())).await;
    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.body, b"\xff\x00\r\n");
    assert_eq!(
        (&*arrival.exchange, &*arrival.routing_key),
        ("orders", "new")
    );
    assert!(arrival.at >= due);
}

#[tokio::test]
async fn publish_fails_with_the_reason() {
    let vhost = Vhost::new().await;
    let nobody = vhost.via(free_port());
    let (port, long_key) = (nobody.port.to_string(), "k".repeat(256));
    for (vhost, [key, flag, time], expected) in [
        (&vhost, ["q", "--delay", "soon"], "30m"),
        (&vhost, ["q", "--until", "2031-01-01T09:00"], "offset"),
        (&vhost, [&long_key, "--delay", "1s"], "255"),
        (&vhost, ["q", "--delay", "1s"], "xdelay run"),
        (&nobody, ["q", "--delay", "1s"], &port),
    ] {
        let args = ["--routing-key", key, flag, time, "body"];
        let text = complaint(&mut publish(vhost, &args)).await;
        assert!(text.contains(expected), "{text}");
        assert_eq!(text.lines().count(), 1, "{text}");
    }
}

#[tokio::test]
async fn a_bad_setting_gets_one_line_that_names_it() {
    let dir = scratch_dir();
    fs::write(dir.path().join("file"), "text").unwrap();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    let nobody = format!("guest:s3cret@127.0.0.1:{}", free_port());
    let with_scheme = |scheme| format!("{scheme}://{nobody}");
    for (flag, value, expected) in [
        ("--no-such-flag", "1", "--no-such-flag"),
        ("--amqp-url", &with_scheme("http"), "amqp://"),
        ("--amqp-url", &nobody, "amqp://"),
        ("--amqp-url", "amqp://guest:s3cret@127.0.0.1:port", "port"),
        ("--max-delay", "long", "--max-delay"),
        ("--release-rate", "0", "--release-rate"),
        ("--release-attempts", "0", "--release-attempts"),
        ("--log-format", "xml", "json"),
        ("--http-listen", &taken, &taken),
        ("--data-dir", "file", "--data-dir"),
        ("--data-dir", "file/below", "--data-dir"),
        ("--amqp-ca-file", "missing.pem", "missing.pem"),
        ("--amqp-ca-file", "file", "certificate"),
    ] {
        let mut command = xdelay();
        command.current_dir(dir.path()).args(["run", flag, value]);
        command.env("XDELAY_AMQP_URL", with_scheme("amqps"));
        command.env("XDELAY_HTTP_LISTEN", "127.0.0.1:0");
        let text = complaint(&mut command).await;
        assert!(text.contains(expected), "{flag} {value}: {text}");
        let lines = text.lines().filter(|it| !it.contains("[possible values"));
        assert_eq!(lines.count(), 1, "{flag} {value}: {text}");
    }
}

#[tokio::test]
async fn a_wrong_password_is_explained_and_tried_until_it_is_right() {
    let vhost = Vhost::new().await;
    let mut user = vhost.user("").await;
    user.password = "s3cret-to-come".into();
    let mut sidecar = Sidecar::at(&vhost.url_as(&user)).spawn();
    sidecar.await_log("password").await;
    let reason = sidecar.unready().await;
    assert!(
        reason.contains("password") && !reason.contains("s3cret"),
        "{reason}"
    );

    let account = serde_json::json!({ "password": user.password, "tags": "" });
    let path = format!("users/{}", user.name);
    vhost.management.put(&path, account).await;
    sidecar.ready().await;
    assert!(!sidecar.logs().contains("s3cret"), "{}", sidecar.logs());
}

#[tokio::test]
async fn a_missing_right_is_explained() {
    let vhost = Vhost::new().await;
    let user = vhost.user("").await;
    vhost.permit(&user, "^$", ".*", ".*").await;
    let mut sidecar = Sidecar::at(&vhost.url_as(&user)).spawn();
    sidecar.await_log("ACCESS_REFUSED").await;
    assert!(sidecar.unready().await.contains(INTAKE));
    vhost.permit(&user, ".*", ".*", ".*").await;
    sidecar.ready().await;
}

#[tokio::test]
async fn the_url_may_come_from_a_file_and_help_hides_it() {
    let vhost = Vhost::new().await;
    let url = vhost.url_as(&vhost.user("").await);
    let dir = scratch_dir();
    let file = dir.path().join("url");
    fs::write(&file, format!("{url}\r\n")).unwrap();
    let setup = Sidecar::setup().env("XDELAY_AMQP_URL_FILE", &file);
    Rig::start(&vhost, setup).await.assert_idle().await;

    let help = output_of(xdelay().args(["run", "--help"]).env("XDELAY_AMQP_URL", url)).await;
    assert!(help.contains("XDELAY_AMQP_URL") && !help.contains("s3cret"));
}

#[tokio::test]
async fn json_logs_hold_no_secret_and_no_body_and_thin_out_repeats() {
    const FAULTS: usize = 300;
    let vhost = Vhost::new().await;
    let setup = Sidecar::at(&vhost.url_as(&vhost.user("").await))
        .args(["--log-format", "json", "--release-attempts", "1"])
        .env("XDELAY_ADMIN_TOKEN", "s3cret-token-of-some-length");
    let mut rig = Rig::start(&vhost, setup).await;
    let mut dead = rig.client.dead_letters().await;
    let messages = [
        Message::to("q").header("x-delay", text("abc")),
        Message::to("nowhere\n{"),
        Message::to("q").target("missing"),
    ];
    let messages = messages.into_iter().cycle().take(FAULTS);
    rig.client
        .send_all(messages.map(|m| m.body("s3cret body")))
        .await;
    dead.take(FAULTS).await;
    assert!(rig.sidecar.terminate().await.success());

    let logs = rig.sidecar.logs();
    assert!(!logs.contains("s3cret"), "{logs}");
    let level = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].clone();
    let levels: Vec<_> = logs.lines().map(level).collect();
    assert!(levels.iter().any(|level| level == "WARN"), "{logs}");
    assert!(levels.len() < FAULTS / 5, "{logs}");
}

#[tokio::test]
async fn metrics_follow_the_messages() {
    let mut rig = Rig::new().await;
    rig.fanout("orders").await;
    let message = |delay| Message::to("").target("orders").delay(delay);
    rig.schedule([10, 10, HOUR_MS].map(message)).await;
    rig.inbox.take(2).await;
    let invalid = message(i64::MAX);
    rig.client.send(invalid).await;

    let labels = format!(r#"{{vhost="{}",exchange="orders"}}"#, rig.vhost.name);
    for (name, labels, value) in [
        ("xdelay_accepted_total", &*labels, 3),
        ("xdelay_released_total", &labels, 2),
        ("xdelay_release_lag_seconds_count", &labels, 2),
        ("xdelay_pending_messages", &labels, 1),
        ("xdelay_oldest_overdue_seconds", &labels, 0),
        ("xdelay_dead_lettered_total", &labels, 1),
        ("xdelay_dead_letter_queue_messages", "", 1),
        ("xdelay_intake_queue_messages", "", 0),
        ("xdelay_cancelled_total", &labels, 0),
        ("xdelay_cancel_missed_total", &labels, 0),
        ("xdelay_bypassed_total", &labels, 0),
        ("xdelay_broker_connected", "", 1),
        ("xdelay_build_info", "", 1),
    ] {
        let selector = format!("{name}{labels}");
        let reads = async || rig.sidecar.metrics().await.find(&selector) == Some(value.into());
        eventually(&selector, reads).await;
    }
    assert!(rig.sidecar.metric("xdelay_store_bytes").await > 0.0);
    assert_eq!(rig.sidecar.get("/healthz").await.status, 200);
}
