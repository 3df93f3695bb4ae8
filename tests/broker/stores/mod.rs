//! The stores: through their common seam, and where a rule shows to clients, through a broker.

mod alike;
mod each;
mod ids;
mod secret;
mod shared;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use tempfile::TempDir;
use xdelay::message::{Envelope, Receipt, Target};
use xdelay::store::local::{self, Local};
use xdelay::store::postgres::{self, Address};
use xdelay::store::*;
use xdelay::telemetry::Metrics;

use crate::support::{Database, eventually, scratch_dir};

/// Where a store's data is.
pub enum Home {
    Folder(TempDir),
    Database(Database),
}

impl Home {
    pub async fn folder() -> Self {
        Self::Folder(scratch_dir())
    }

    pub async fn database() -> Self {
        Self::Database(Database::new().await)
    }

    /// The only store on this data, ready to claim from.
    pub async fn open(&self) -> Store {
        self.open_with(None).await
    }

    async fn open_with(&self, max_bytes: Option<u64>) -> Store {
        let mut store: Option<Store> = None;
        match self {
            Self::Folder(folder) => {
                eventually("the last store to let go", async || {
                    match Local::open(folder.path(), max_bytes, Metrics::default().commit_seconds) {
                        Err(local::Error::Locked) => {}
                        opened => store = Some(Arc::new(opened.unwrap())),
                    }
                    store.is_some()
                })
                .await;
            }
            Self::Database(database) => {
                let writers = "SELECT count(*) FROM pg_stat_activity
                    WHERE datname = current_database() AND application_name LIKE 'xdelay writer%'";
                let alone = async || database.sql(writers).await == "0";
                eventually("the last store to let go", alone).await;
                store = Some(connect(&database.url(), max_bytes).await.unwrap());
            }
        }
        let store = store.unwrap();
        volunteer(&store, true).await;
        store
    }
}

async fn connect(url: &str, max_bytes: Option<u64>) -> Result<Store, postgres::PgError> {
    let (address, timer) = (
        Address::parse(url).unwrap(),
        Metrics::default().commit_seconds,
    );
    Ok(Arc::new(
        postgres::Postgres::open(address, max_bytes, timer).await?,
    ))
}

/// Returns once every instance knows.
async fn volunteer(store: &Store, willing: bool) {
    store.set_can_release(willing);
    store.wait_for_other_instances().await.unwrap();
}

fn target() -> Target {
    Target::new("/", "jobs")
}

fn record(due_ms: u64, body: &str) -> Record {
    Record {
        target: target(),
        due_ms,
        id: None,
        payload: payload("", body.as_bytes()),
    }
}

pub fn payload(routing_key: &str, body: &[u8]) -> Bytes {
    let envelope = Envelope {
        routing_key: Bytes::copy_from_slice(routing_key.as_bytes()),
        body: Bytes::copy_from_slice(body),
        ..Envelope::default()
    };
    envelope.encode()
}

fn named(id: &'static str, due_ms: u64, body: &str) -> Record {
    Record {
        id: Some(id.into()),
        ..record(due_ms, body)
    }
}

pub fn schedule(record: Record) -> Command {
    Command::Schedule {
        record,
        keep_existing: false,
        receipt: None,
    }
}

fn keep(record: Record) -> Command {
    Command::Schedule {
        record,
        keep_existing: true,
        receipt: None,
    }
}

fn cancel(id: &'static str) -> Command {
    Command::Cancel(MessageKey::id(target(), "".into(), id.into()))
}

fn mark(value: Option<&'static str>, if_absent: bool) -> Command {
    Command::Set {
        setting: SettingKind::Mark,
        target: target(),
        value: value.map(Bytes::from),
        if_absent,
    }
}

pub async fn apply(store: &Store, command: Command) -> Outcome {
    store.submit(vec![command]).await.unwrap().remove(0)
}

async fn add(store: &Store, record: Record) -> Receipt {
    match apply(store, schedule(record)).await {
        Outcome::Stored(receipt) => receipt,
        other => panic!("not stored: {other:?}"),
    }
}

async fn claim(store: &Store, now_ms: u64, max_messages: usize) -> Vec<Stored> {
    let claim = ClaimRequest {
        target: target(),
        now_ms,
        max_messages,
        max_bytes: 64 << 20,
    };
    store.claim(claim).await.unwrap().messages
}

async fn export(store: &Store) -> Vec<Stored> {
    store.export().try_concat().await.unwrap()
}

fn bodies(messages: &[Stored]) -> Vec<String> {
    let body = |it: &Stored| Envelope::decode(&it.record.payload).unwrap().body;
    let bodies = messages.iter().map(|it| String::from_utf8(body(it).into()));
    bodies.map(Result::unwrap).collect()
}
