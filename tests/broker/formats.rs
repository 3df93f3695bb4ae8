//! Stores that earlier versions wrote, one for each format, in `tests/formats`.
//!
//! An archive there is never changed or removed. Neither is [`line`], which says what it holds.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::*;

const ARCHIVES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats");
const FILES: [&str; 4] = ["format", "store.redb", "journal.0", "journal.1"];
/// Enough to overfill a value of the wheel. The rest, and one cancel, are only in the journal.
const IN_TABLES: usize = 1_000;
const COUNT: usize = 1_010;
const CANCELLED: usize = 7;

fn line(n: usize) -> Value {
    let due = jiff::Timestamp::from_second(7_000_000_000 + (n * 7_919 % COUNT) as i64);
    let repeats = if n % 500 == 1 { 30_000 } else { 1 };
    let mut message = json!({
        "vhost": "/",
        "exchange": if n.is_multiple_of(100) { "" } else { "orders" },
        "routing_key": format!("key.{n}"),
        "due": format!("{:.3}", due.unwrap()),
        "receipt": format!("{:032x}", n + 1),
        "id": format!("id-{n}"),
        "properties": "EAAC",
        "body": STANDARD.encode(format!("body {n}").repeat(repeats)),
    });
    match n % 250 {
        2 => message["max_lateness_ms"] = 5_000.into(),
        3 => (message["queue"], message["attempt"]) = ("invoices".into(), 2.into()),
        4 => {
            message["failure"] = json!({
                "reason": "no-exchange",
                "error": "404",
                "attempts": 3,
                "exchange": "orders",
                "due": "2027-01-01T00:00:00.000Z",
            });
        }
        _ => {}
    }
    json!({ "message": message })
}

fn export_of(numbers: impl Iterator<Item = usize>) -> Vec<Value> {
    let mark = json!({ "mark": { "vhost": "/", "exchange": "orders", "type": "topic" } });
    let head = [json!({ "xdelay_export": 1 }), mark];
    head.into_iter().chain(numbers.map(line)).collect()
}

/// Its broker never answers, so nothing leaves the store.
async fn sidecar(folder: &Path) -> Sidecar {
    let url = format!("amqp://127.0.0.1:{}/%2f", free_port());
    let mut sidecar = Sidecar::at(&url).data_dir(folder).spawn();
    sidecar.unready().await;
    sidecar
}

async fn import(sidecar: &Sidecar, numbers: impl Iterator<Item = usize>) {
    let lines = export_of(numbers).into_iter().map(|it| format!("{it}\n"));
    let ran = sidecar.attempt(&["import"], String::from_iter(lines)).await;
    assert!(ran.succeeded, "{ran:?}");
}

async fn assert_whole(folder: &Path) {
    let sidecar = sidecar(folder).await;
    let export = sidecar.ask(&["export"]).await;
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    let kept = || (0..COUNT).filter(|&n| n != CANCELLED);
    assert!(export.lines().map(parse).eq(export_of(kept())));

    let mut by_due = Vec::from_iter(kept().map(|n| line(n)["message"].clone()));
    by_due.sort_by_key(|message| message["due"].to_string());
    let listed = sidecar.pending("limit=1000").await;
    let receipts = |all: &[Value]| Vec::from_iter(all.iter().map(|it| it["receipt"].clone()));
    assert_eq!(receipts(&listed), receipts(&by_due[..1000]));
    assert!(listed.iter().all(|message| message["state"] == "paused"));
    for n in [0, 501, COUNT - 1] {
        assert_eq!(sidecar.pending(&format!("id=id-{n}")).await.len(), 1);
    }
}

#[tokio::test]
async fn a_store_of_every_format_opens_whole() {
    for archive in fs::read_dir(ARCHIVES).unwrap() {
        let dir = scratch_dir();
        let mut tar = Command::new("tar");
        tar.arg("-xzf").arg(archive.unwrap().path());
        output_of(tar.current_dir(dir.path())).await;
        // The second start finds the format that the first has left.
        for _ in 0..2 {
            assert_whole(dir.path()).await;
        }
    }
}

#[tokio::test]
async fn the_format_of_this_version_has_an_archive() {
    let dir = scratch_dir();
    let mut sidecar = sidecar(dir.path()).await;
    import(&sidecar, 0..IN_TABLES).await;
    // An export makes a checkpoint.
    sidecar.ask(&["export"]).await;
    import(&sidecar, IN_TABLES..COUNT).await;
    let id = format!("id-{CANCELLED}");
    sidecar.ask(&["cancel", "--id", &id]).await;
    sidecar.kill();

    let format = fs::read_to_string(dir.path().join("format")).unwrap();
    let archive = Path::new(ARCHIVES).join(format!("{}.tar.gz", format.trim()));
    if !archive.exists() {
        let mut tar = Command::new("tar");
        tar.arg("-czf").arg(&archive).args(FILES);
        output_of(tar.current_dir(dir.path())).await;
        panic!("the format is new: commit {}", archive.display());
    }
    assert_whole(dir.path()).await;
}
