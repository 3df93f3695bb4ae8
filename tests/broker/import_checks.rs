//! These tests check that an import refuses lines that would close a connection or exhaust memory.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lapin::types::AMQPValue;
use serde_json::{Value as Json, json};
use xdelay::amqp::{Properties, Property, Table, Value};
use xdelay::message::headers::out;

use crate::support::*;

const HEAD: &str = r#"{"xdelay_export":1}"#;

fn message(vhost: &Vhost, properties: &Properties<'_>) -> Json {
    json!({
        "vhost": vhost.name, "exchange": "", "routing_key": "q", "due": "2020-01-01T00:00:00Z",
        "properties": BASE64_STANDARD.encode(properties.encode()), "body": "BODY",
    })
}

fn export(message: Json) -> String {
    format!("{HEAD}\n{}\n", json!({ "message": message }))
}

fn with_header<'a>(name: &'a str, value: Value<'a>) -> Properties<'a> {
    let mut properties = Properties::default();
    properties.headers.set(name, value);
    properties
}

#[tokio::test]
async fn a_message_whose_properties_the_broker_refuses_is_imported_as_a_dead_letter() {
    let mut rig = Rig::new().await;
    let nan = Value::new(b'd', f64::NAN.to_be_bytes().to_vec());
    let nested = Value::table(&Table(vec![(
        b"in",
        Value::array(std::slice::from_ref(&nan)),
    )]));
    let mut expiring = Properties::default();
    expiring.set(Property::Expiration, b"soon");
    let import = ["import", "--no-pause"];
    let mut letters = rig.client.dead_letters().await;
    for (properties, cause) in [
        (with_header("odd", nested), "the header \"odd\""),
        (with_header("odd", Value::new(b'U', &[0, 1])), "odd"),
        (with_header("odd", Value::new(b'A', b"?")), "odd"),
        (with_header("CC", Value::text(b"q")), "CC"),
        (expiring, "invalid expiration"),
        (with_header("nan", nan), "nan"),
    ] {
        let mut message = message(&rig.vhost, &properties);
        let ran = rig.sidecar.attempt(&import, export(message.clone())).await;
        assert!(
            ran.succeeded && ran.stderr.contains("`invalid` dead letter"),
            "{ran:?}"
        );
        let letter = letters.next().await;
        let text = |name| match letter.header(name) {
            Some(AMQPValue::LongString(text)) => text.to_string(),
            other => panic!("{name}: {other:?}"),
        };
        assert_eq!(text(out::REASON), "invalid");
        assert!(text(out::ERROR).contains(cause), "{cause}");

        message["exchange"] = DEAD_LETTERS.into();
        message["failure"] = json!({
            "reason": "invalid", "error": "", "attempts": 0, "exchange": "", "due": message["due"],
        });
        let ran = rig.sidecar.attempt(&import, export(message)).await;
        assert!(ran.succeeded, "{ran:?}");
        if let Some(kept) = letters.next().await.header("nan") {
            assert_eq!(
                *kept,
                AMQPValue::ByteArray(f64::NAN.to_be_bytes()[..].into())
            );
        }
    }
    rig.assert_idle().await;
}

#[tokio::test]
async fn a_long_line_is_refused_early_and_an_export_of_a_large_message_comes_back() {
    let rig = Rig::new().await;
    let line = export(message(&rig.vhost, &Properties::default()));
    let with_body = |mebibytes: usize| line.replace("BODY", &"A".repeat(mebibytes << 20));
    let ran = rig
        .sidecar
        .attempt(&["import", "--dry-run"], with_body(300))
        .await;
    assert!(ran.stderr.contains("line 2: it is too long"), "{ran:?}");
    let status = std::fs::read_to_string(format!("/proc/{}/status", rig.sidecar.process.id()));
    let status = status.unwrap();
    let peak_kib = status
        .split("VmHWM:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next();
    let peak_kib: usize = peak_kib.unwrap().parse().unwrap();
    println!("a peak of {peak_kib} KiB");
    assert!(peak_kib < 150 << 10, "{peak_kib} KiB");

    let import = ["import", "--max-message-bytes=20MiB"];
    let ran = rig.sidecar.attempt(&import, with_body(25)).await;
    assert!(ran.succeeded, "{ran:?}");
    let export = rig.sidecar.ask(&["export"]).await;
    let ran = rig.sidecar.attempt(&["import"], export).await;
    assert!(ran.stdout.contains("skipped 1 message"), "{ran:?}");
}
