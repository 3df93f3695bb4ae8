//! These tests cover the commands `export` and `import`.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::Duration;

use lapin::types::{AMQPValue, DecimalValue, FieldArray};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::{fields, named};
use crate::support::*;

const HEAD: &str = r#"{"xdelay_export":1}"#;

/// Returns an export's line with the least that a message needs, and whatever `changes` sets.
fn line(vhost: &Vhost, changes: Value) -> String {
    let mut message = json!({
        "vhost": vhost.name, "exchange": "", "routing_key": "q",
        "due": "2035-01-01T00:00:00Z", "properties": "AAA=", "body": "aGk=",
    });
    for (name, value) in changes.as_object().unwrap() {
        message[name] = value.clone();
    }
    json!({ "message": message }).to_string()
}

async fn import(sidecar: &Sidecar, flags: &[&str], text: &str) -> Value {
    let ran = sidecar
        .attempt(&[&["import", "--json"], flags].concat(), text)
        .await;
    assert!(ran.succeeded, "{ran:?}");
    serde_json::from_str(&ran.stdout).unwrap()
}

#[tokio::test]
async fn a_store_comes_through_export_and_import_unchanged_and_a_second_import_adds_nothing() {
    let mut rig = Rig::new().await;
    let typed = named("typed", HOUR_MS)
        .body(Vec::from_iter(0..=255))
        .header("u", 7u16)
        .header("f", 1.5f32)
        .header(
            "D",
            DecimalValue {
                scale: 2,
                value: 314,
            },
        )
        .header("T", AMQPValue::Timestamp(9))
        .header("A", FieldArray::from(vec![text("x"), AMQPValue::Void]))
        .header("x-delay-max-lateness", text("1d"));
    let plain = (0..1500).map(|number| Message::to("q").delay(2 * HOUR_MS).number(number));
    let large = named("large", 3 * HOUR_MS).body(vec![7; 2 << 20]);
    rig.schedule(plain.chain([typed.clone(), large])).await;
    let vhost = &rig.vhost;
    let failure = json!({
        "reason": "nacked", "error": "full", "attempts": 2, "exchange": "e",
        "due": "2020-01-01T00:00:00.000Z",
    });
    let unusual = [
        json!({ "routing_key": null, "routing_key_base64": "/wA=", "id_base64": "/g==" }),
        json!({ "queue": "work", "attempt": 3, "exchange": "e", "failure": failure }),
        json!({ "exchange": "x-delayed.dead", "failure": failure, "properties": "/w==" }),
        json!({ "reply": true }),
    ];
    let mark = json!({ "mark": { "vhost": vhost.name, "exchange": "e", "type": "topic" } });
    let front = json!({ "front": { "vhost": vhost.name, "exchange": "e" } });
    let lines = unusual
        .clone()
        .map(|changes| line(vhost, changes))
        .join("\n");
    import(
        &rig.sidecar,
        &["--no-pause"],
        &format!("{HEAD}\n{mark}\n{front}\n{lines}"),
    )
    .await;
    rig.sidecar
        .ask(&["reschedule", "--id", "typed", "--delay", "10m"])
        .await;

    let folder = scratch_dir();
    let file = folder.path().join("backup.jsonl");
    let path = file.to_str().unwrap();
    assert_eq!(
        rig.sidecar.ask_json(&["export", path]).await["messages"],
        1506
    );
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let first = std::fs::read_to_string(&file).unwrap();
    let lines: Vec<Value> = first.lines().map(|it| it.parse().unwrap()).collect();
    assert_eq!(lines[..3], [HEAD.parse().unwrap(), mark, front]);
    for (changes, line) in unusual.iter().zip(&lines[1504..]) {
        for (name, value) in changes.as_object().unwrap() {
            assert_eq!(&line["message"][name], value);
        }
    }
    assert_eq!(rig.sidecar.ask_json(&["import", path]).await["added"], 0);
    rig.sidecar.kill();
    assert!(
        rig.sidecar
            .refusal(&["export", path])
            .await
            .contains("is not written")
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);

    let database = Database::new().await.url();
    let mut shared = Sidecar::on(&rig.vhost)
        .args(["--postgres-url", &database])
        .start()
        .await;
    assert_eq!(shared.ask_json(&["import", path]).await["added"], 1506);
    assert_eq!(shared.ask_json(&["import", path]).await["skipped"], 1506);
    assert!(shared.ask(&["export"]).await == first);
    assert!(shared.terminate().await.success());

    rig.sidecar = Sidecar::on(&rig.vhost).start().await;
    assert_eq!(rig.sidecar.ask_json(&["import", path]).await["added"], 1506);
    rig.sidecar.restart().await;
    assert_eq!(
        rig.sidecar.ask_json(&["import", path]).await["skipped"],
        1506
    );
    assert!(rig.sidecar.ask(&["export"]).await == first);

    rig.sidecar.ask(&["resume"]).await;
    rig.sidecar.ask(&["release", "--id", "typed"]).await;
    let arrival = rig.inbox.next().await;
    assert_eq!(arrival.body, typed.body);
    let sent = typed.properties.headers().as_ref().unwrap().inner();
    for name in ["u", "f", "D", "T", "A"] {
        assert_eq!(arrival.header(name), sent.get(name));
    }
    assert_eq!(
        lines[1508]["message"]["receipt"],
        arrival.header_text("x-delayed-receipt")
    );
}

#[tokio::test]
async fn an_import_pauses_releases_unless_told_not_to() {
    let mut rig = Rig::new().await;
    let overdue = line(&rig.vhost, json!({ "due": "2020-01-01T00:00:00Z" }));
    let text = format!("{HEAD}\n{overdue}\n");
    let rehearsal = import(&rig.sidecar, &["--dry-run"], &text).await;
    assert_eq!(
        (&rehearsal["messages"], &rehearsal["added"]),
        (&json!(1), &json!(0))
    );
    assert_eq!(
        import(&rig.sidecar, &["--no-pause"], &text).await["paused"],
        false
    );
    assert_eq!(rig.inbox.next().await.text(), "hi");
    rig.await_pending(0).await;

    assert_eq!(import(&rig.sidecar, &[], &text).await["paused"], true);
    rig.inbox.assert_silent(Duration::from_millis(200)).await;
    assert_eq!(fields(&rig.sidecar.pending("").await, "state"), ["paused"]);
    rig.sidecar.ask(&["resume"]).await;
    assert_eq!(rig.inbox.next().await.text(), "hi");
}

#[tokio::test]
async fn equal_lines_without_receipts_stay_two_messages_however_the_file_is_saved() {
    let rig = Rig::new().await;
    let twin = line(&rig.vhost, json!({ "unknown": 1 }));
    let clean = format!("{HEAD}\n{twin}\n{twin}\n");
    assert_eq!(import(&rig.sidecar, &[], &clean).await["added"], 2);
    let edited = format!("\u{feff}{HEAD}\r\n\r\n {twin} \r\n\r\n{twin}");
    assert_eq!(import(&rig.sidecar, &[], &edited).await["skipped"], 2);
    assert_eq!(rig.sidecar.pending("").await.len(), 2);
}

#[tokio::test]
async fn a_bad_line_is_named_by_its_number_and_its_fault() {
    let rig = Rig::new().await;
    let refusal = async |text: String| {
        let ran = rig.sidecar.attempt(&["import"], text).await;
        assert!(!ran.succeeded, "{ran:?}");
        ran.stderr
    };
    let line = |changes| line(&rig.vhost, changes);
    let good = line(json!({}));
    for (text, told) in [
        (String::new(), "line 1: the input is empty"),
        (good.clone(), "line 1: an export starts with"),
        ("x".repeat(1 << 20), "line 1: an export starts with"),
        (r#"{"xdelay_export":2}"#.into(), "the file has format 2"),
    ] {
        assert!(refusal(text).await.contains(told), "{told}");
    }
    assert_eq!(rig.sidecar.ask_json(&["status"]).await["paused"], false);
    for (bad, told) in [
        (good[..40].to_owned(), "cut short"),
        (r#"{"massage":{}}"#.into(), "massage"),
        (line(json!({ "due": "2035-01-01" })), "due is not a time"),
        (line(json!({ "body": "a b" })), "body is not base64"),
        (
            line(json!({ "properties": "/w==" })),
            "properties is malformed",
        ),
        (line(json!({ "receipt": "abc" })), "32 hexadecimal digits"),
        (line(json!({ "routing_key": null })), "neither routing_key"),
        (
            line(json!({ "routing_key": "k".repeat(256) })),
            "longer than 255",
        ),
        (line(json!({ "vhost": "" })), "vhost is empty"),
        (line(json!({ "exchange": "x-delayed" })), "xdelay's own"),
        (line(json!({ "queue": "x-delayed" })), "xdelay's own"),
    ] {
        let refusal = refusal(format!("{HEAD}\n\n{good}\n{bad}\n{good}\n")).await;
        assert!(
            refusal.contains("line 4: ") && refusal.contains(told),
            "{refusal}"
        );
    }
    assert_eq!(rig.sidecar.pending("").await.len(), 1);

    let [ahead, behind] = [3000, 100_000].map(|count| format!("{good}\n").repeat(count));
    let refusal = refusal(format!("{HEAD}\n{ahead}oops\n{behind}")).await;
    assert!(
        refusal.contains("line 3002: ") && refusal.contains("2999"),
        "{refusal}"
    );
    rig.await_pending(3000).await;
}

#[tokio::test]
async fn a_fault_in_the_first_line_is_named_for_what_it_is() {
    let rig = Rig::new().await;
    let message = line(&rig.vhost, json!({}));
    let utf16 = Vec::from_iter("\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes));
    for (text, told) in [
        (message.as_bytes(), "that line is missing"),
        (br#"{"xdelay_export":"1"}"#, "expected u32"),
        (br#"{"xdelay_export":1"#, "cut short"),
        (br#"{"rabbit_version":"4.2.5"}"#, "rabbit_version"),
        (b"{\n  \"xdelay_export\": 1\n}", "one object on each line"),
        (b"\x1f\x8b\x08\x00", "compressed"),
        (&utf16, "UTF-16"),
    ] {
        let refusal = rig.sidecar.attempt(&["import"], text).await.stderr;
        let named = [told, "compressed", "UTF-16"].map(|cause| refusal.contains(cause));
        let expected = [true, told == "compressed", told == "UTF-16"];
        assert_eq!(named, expected, "{refusal}");
    }
}

#[tokio::test]
async fn a_message_for_a_vhost_that_does_not_exist_is_refused() {
    let rig = Rig::new().await;
    let [good, bad] = [json!({}), json!({ "vhost": "mispelt" })].map(|it| line(&rig.vhost, it));
    for (args, kept) in [(&["import", "--dry-run"][..], 0), (&["import"], 1)] {
        let text = format!("{HEAD}\n{good}\n{bad}\n{good}");
        let ran = rig.sidecar.attempt(args, text).await;
        let told = ran.stderr.contains(r#"line 3: the vhost "mispelt""#);
        assert!(!ran.succeeded && told, "{ran:?}");
        assert_eq!(rig.sidecar.pending("").await.len(), kept);
    }
    let mark = json!({ "mark": { "vhost": "deleted", "exchange": "e", "type": "topic" } });
    let text = format!("{HEAD}\n{mark}");
    let ran = rig.sidecar.attempt(&["import", "--dry-run"], text).await;
    let warned = ran.stderr.contains("deleted") && !ran.stdout.contains("is good");
    assert!(ran.succeeded && warned, "{ran:?}");
}

#[tokio::test]
async fn an_export_is_of_one_instant_while_messages_are_replaced() {
    const COUNT: usize = 400;
    let rig = Rig::new().await;
    let round = |round: usize| {
        let body = format!("{round:<6000}");
        (0..COUNT).map(move |id| named(&id.to_string(), HOUR_MS).body(&*body))
    };
    rig.schedule(round(0)).await;
    let replacing = async {
        for number in 1.. {
            rig.schedule(round(number)).await;
        }
    };
    let exporting = async {
        for _ in 0..3 {
            let text = rig.sidecar.ask(&["export"]).await;
            let lines = text.lines().skip(1).map(|it| it.parse::<Value>().unwrap());
            let messages = Vec::from_iter(lines.map(|mut line| line["message"].take()));
            let ids = fields(&messages, "id");
            let ids = Vec::from_iter(ids.iter().map(|id| id.parse::<usize>().unwrap()));
            // The export has the rest of one round of ids, and then the start of the next.
            assert_eq!(
                ids,
                Vec::from_iter((0..COUNT).map(|nth| (ids[0] + nth) % COUNT))
            );
        }
    };
    tokio::select! {
        () = replacing => unreachable!(),
        () = exporting => {}
    }
}

#[tokio::test]
async fn an_import_stops_at_a_full_store() {
    let rig = Rig::with(&["--max-store-bytes", "1kB"]).await;
    let lines = format!("{}\n", line(&rig.vhost, json!({}))).repeat(100);
    let text = format!("{HEAD}\n{lines}");
    eventually("a refusal", async || {
        let ran = rig.sidecar.attempt(&["import"], &text).await;
        ran.stderr.contains("the store is full")
    })
    .await;
    assert_eq!(rig.sidecar.pending("").await.len(), 100);
}

#[tokio::test]
async fn a_copy_of_the_folder_takes_an_export_of_what_came_after_it() {
    let (vhost, folders) = (Vhost::new().await, scratch_dir());
    let [original, copy] = ["original", "copy"].map(|name| folders.path().join(name));
    let mut rig = Rig::start(&vhost, Sidecar::on(&vhost).data_dir(&original)).await;
    rig.sidecar.terminate().await;
    let mut cp = tokio::process::Command::new("cp");
    output_of(cp.arg("-a").args([&original, &copy])).await;
    rig.sidecar.restart().await;
    rig.schedule([Message::to("q").delay(HOUR_MS)]).await;
    let export = rig.sidecar.ask(&["export"]).await;
    rig.sidecar.terminate().await;

    rig.sidecar = Sidecar::on(&vhost).data_dir(&copy).start().await;
    rig.schedule([Message::to("q").delay(HOUR_MS)]).await;
    assert_eq!(import(&rig.sidecar, &[], &export).await["added"], 1);
}

#[tokio::test]
async fn an_export_that_broke_off_in_a_pipe_is_refused_by_import() {
    let mut rig = Rig::new().await;
    let large = |_| Message::to("q").delay(HOUR_MS).body(vec![7; 1 << 20]);
    rig.schedule((0..40).map(large)).await;
    let mut export = rig.sidecar.command(&["export"]);
    let export = export.stdout(Stdio::piped()).stderr(Stdio::null());
    let mut export = export.spawn().unwrap();
    let (mut pipe, mut text) = (export.stdout.take().unwrap(), vec![0; 1]);
    pipe.read_exact(&mut text).await.unwrap();
    rig.sidecar.restart().await;
    pipe.read_to_end(&mut text).await.unwrap();
    assert!(!export.wait().await.unwrap().success());
    let check = rig.sidecar.attempt(&["import", "--dry-run"], text).await;
    assert!(check.stderr.contains("cut short"), "{check:?}");
}
