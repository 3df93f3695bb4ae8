//! These tests open the data folders, PostgreSQL schemas and exports of every format in
//! `tests/formats`.
//!
//! A sample there is never changed or removed once its format is released. Neither is [`line`],
//! which says what the samples hold. Each was written by the first version that had its format.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;
use xdelay::message::Target;
use xdelay::store::{self, MessageKey, Outcome, Pause, Record, Stored};

use crate::stores::{Home, apply, envelope, schedule};
use crate::support::*;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/formats");
const FILES: [&str; 4] = ["format", "store.redb", "journal.0", "journal.1"];
const DUMP: &str = "dump.sql";
const EXPORT: &str = "export.jsonl";
/// This many messages overfill a run of the wheel. The rest, and one cancel, are only in the
/// journal.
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
    let front = json!({ "front": { "vhost": "/", "exchange": "orders" } });
    let head = [json!({ "xdelay_export": 1 }), mark, front];
    head.into_iter().chain(numbers.map(line)).collect()
}

/// Starts a sidecar whose broker never answers, so that nothing leaves the store.
async fn sidecar(home: &Home) -> Sidecar {
    let setup = Sidecar::at(&format!("amqp://127.0.0.1:{}/%2f", free_port()));
    let setup = match home {
        Home::Folder(folder) => setup.data_dir(folder.path()),
        Home::Database(database) => setup.local().env("XDELAY_POSTGRES_URL", database.url()),
    };
    let mut sidecar = setup.spawn();
    sidecar.unready().await;
    sidecar
}

async fn import(sidecar: &Sidecar, text: impl AsRef<[u8]>) {
    let ran = sidecar.attempt(&["import"], text).await;
    assert!(ran.succeeded, "{ran:?}");
}

/// The import has paused everything, and this pauses one exchange too.
async fn pause_orders(sidecar: &Sidecar) {
    sidecar
        .ask(&["pause", "--vhost", "/", "--exchange", "orders"])
        .await;
}

pub async fn unpack(sample: &str) -> TempDir {
    let dir = scratch_dir();
    let mut tar = Command::new("tar");
    tar.arg("-xzf").arg(Path::new(SAMPLES).join(sample));
    output_of(tar.current_dir(dir.path())).await;
    dir
}

async fn database_of(sample: &str) -> Database {
    let (dir, database) = (unpack(sample).await, Database::new().await);
    database.load(&dir.path().join(DUMP)).await;
    database
}

/// Returns the names of the samples of one kind.
fn samples(kind: &str) -> Vec<String> {
    let names = fs::read_dir(SAMPLES).unwrap();
    let names = names.map(|it| it.unwrap().file_name().into_string().unwrap());
    let names = Vec::from_iter(names.filter(|name| name.starts_with(kind)));
    assert!(!names.is_empty(), "no sample of {kind}");
    names
}

async fn assert_whole_and_usable(home: Home) {
    let mut sidecar = sidecar(&home).await;
    let export = sidecar.ask(&["export"]).await;
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    let kept = || (0..COUNT).filter(|&n| n != CANCELLED);
    assert!(export.lines().map(parse).eq(export_of(kept())));

    let mut by_due = Vec::from_iter(kept().map(|n| line(n)["message"].clone()));
    by_due.sort_by_key(|message| message["due"].to_string());
    let listed = sidecar.pending("limit=1000").await;
    let receipts = |all: &[Value]| Vec::from_iter(all.iter().map(|it| it["receipt"].clone()));
    assert_eq!(receipts(&listed), receipts(&by_due[..1000]));
    sidecar.ask(&["cancel", "--id", "id-9"]).await;
    assert!(sidecar.pending("id=id-9").await.is_empty());
    sidecar.kill();

    // This second start finds the format that the first has left.
    let store = home.open().await;
    let pauses = store.config().keys::<Pause>();
    let paused = [Target::everything().clone(), Target::new("/", "orders")];
    assert!(pauses.eq(paused));
    // These messages have each shape that the sample has, in the tables and in the journal.
    for n in [0, 1, 2, 3, 4, 501, COUNT - 1] {
        assert_id_is_usable(&store, n).await;
    }
}

async fn assert_id_is_usable(store: &store::Store, n: usize) {
    let message = &line(n)["message"];
    let field = |name| message[name].as_str().unwrap().to_owned();
    let (target, id) = (Target::new("/", field("exchange")), field("id"));
    let on_key = |routing_key: &str| Record {
        target: target.clone(),
        due_ms: 7_000_000_000_000,
        id: Some(id.clone().into()),
        envelope: envelope(routing_key),
    };
    let holders = async || {
        let found = store.find_by_id(target.clone(), id.clone().into()).await;
        Vec::from_iter(found.unwrap().iter().map(|it: &Stored| it.receipt))
    };
    let receipt = field("receipt").parse().unwrap();
    assert_eq!(holders().await, [receipt]);
    assert!(
        store
            .find(MessageKey::Receipt(receipt))
            .await
            .unwrap()
            .is_some()
    );

    let (own, other) = (on_key(&field("routing_key")), on_key("other"));
    let change = match n % 2 {
        0 => store::Command::Cancel(own.key().unwrap()),
        _ => schedule((own, "new".into())),
    };
    apply(store, schedule((other, "new".into()))).await;
    assert_eq!(holders().await.len(), 2);
    let outcome = apply(store, change).await;
    assert!(matches!(outcome, Outcome::Removed(..) | Outcome::Stored(_)));
    assert_eq!(holders().await.len(), 1 + n % 2);
    assert_eq!(
        store.find(MessageKey::Receipt(receipt)).await.unwrap(),
        None
    );
}

#[tokio::test]
async fn a_data_folder_of_every_format_opens_whole_with_its_ids_usable() {
    let check = async |it: String| assert_whole_and_usable(Home::Folder(unpack(&it).await)).await;
    join_all(samples("folder").into_iter().map(check)).await;
}

#[tokio::test]
async fn a_schema_of_every_version_opens_whole_with_its_ids_usable() {
    for sample in samples("postgres") {
        assert_whole_and_usable(Home::Database(database_of(&sample).await)).await;
    }
}

#[tokio::test]
async fn an_export_of_every_format_imports_whole_with_its_ids_usable() {
    for sample in samples("export") {
        let text = fs::read(unpack(&sample).await.path().join(EXPORT)).unwrap();
        for home in [Home::folder().await, Home::database().await] {
            let mut sidecar = sidecar(&home).await;
            import(&sidecar, &text).await;
            pause_orders(&sidecar).await;
            sidecar.kill();
            assert_whole_and_usable(home).await;
        }
    }
}

#[tokio::test]
async fn an_instance_of_schema_1_cannot_hold_up_the_upgrade_or_work_behind_it() {
    let database = database_of("postgres-1.tar.gz").await;
    let connect = async || {
        let url = format!("{}?application_name=xdelay%20writer%200", database.url());
        let (client, socket) = tokio_postgres::connect(&url, tokio_postgres::NoTls)
            .await
            .unwrap();
        (client, tokio::spawn(socket))
    };
    // Each transaction on messages by the old version names this column.
    let read = "BEGIN; SELECT m.id FROM xdelay.messages AS m LIMIT 1";
    let (old, socket) = connect().await;
    old.batch_execute(read).await.unwrap();

    let _new = sidecar(&Home::Database(database.clone())).await;
    let _ = within("the old connection to end", socket).await;
    assert!(connect().await.0.batch_execute(read).await.is_err());
    let least = database.sql("SELECT least_version > 1 FROM xdelay.store");
    assert_eq!(least.await, "t");
}

/// Returns a sidecar that holds what every sample holds.
async fn filled(home: &Home) -> Sidecar {
    let sidecar = sidecar(home).await;
    for numbers in [0..IN_TABLES, IN_TABLES..COUNT] {
        // An export makes a checkpoint.
        sidecar.ask(&["export"]).await;
        let lines = export_of(numbers).into_iter().map(|it| format!("{it}\n"));
        import(&sidecar, String::from_iter(lines)).await;
    }
    let id = format!("id-{CANCELLED}");
    sidecar.ask(&["cancel", "--id", &id]).await;
    pause_orders(&sidecar).await;
    sidecar
}

/// Packs the files as a sample, unless there is one of that name. Returns the name if it is new.
async fn pack(name: String, dir: &Path, files: &[&str]) -> Option<String> {
    let sample = Path::new(SAMPLES).join(format!("{name}.tar.gz"));
    if sample.exists() {
        return None;
    }
    let mut tar = Command::new("tar");
    output_of(tar.arg("-czf").arg(&sample).args(files).current_dir(dir)).await;
    Some(name)
}

#[tokio::test]
async fn each_format_of_this_version_has_a_sample() {
    let mut new = Vec::new();
    for ending in ["killed", "stopped"] {
        let home = Home::folder().await;
        let mut sidecar = filled(&home).await;
        match ending {
            "killed" => sidecar.kill(),
            _ => assert!(sidecar.terminate().await.success()),
        }
        let folder = &sidecar.setup.data_dir;
        let format = fs::read_to_string(folder.join("format")).unwrap();
        new.extend(pack(format!("folder-{}-{ending}", format.trim()), folder, &FILES).await);
    }

    let (database, dir) = (Database::new().await, scratch_dir());
    let sidecar = filled(&Home::Database(database.clone())).await;
    fs::write(dir.path().join(DUMP), database.dump().await).unwrap();
    let version = database.sql("SELECT version FROM xdelay.store").await;
    new.extend(pack(format!("postgres-{version}"), dir.path(), &[DUMP]).await);

    let export = sidecar.ask(&["export"]).await;
    fs::write(dir.path().join(EXPORT), &export).unwrap();
    let head: Value = serde_json::from_str(export.lines().next().unwrap()).unwrap();
    let name = format!("export-{}", head["xdelay_export"]);
    new.extend(pack(name, dir.path(), &[EXPORT]).await);
    assert!(new.is_empty(), "a format is new: commit {new:?}");
}
