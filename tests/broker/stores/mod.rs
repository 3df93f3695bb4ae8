//! These tests cover both stores through the `Backend` trait, and through a broker where clients
//! can see a rule.

mod contract;
mod equivalence;
mod forged_frames;
mod ids;
mod postgres_tables;
mod runs;
mod shared_database;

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

/// A home is the folder or the database that holds a store's data.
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

    /// Opens the only store on this data, ready to claim from.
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
        set_can_release(&store, true).await;
        store
    }
}

async fn connect(url: &str, max_bytes: Option<u64>) -> Result<Store, postgres::PgError> {
    let (address, timer) = (
        Address::parse(url).unwrap(),
        Metrics::default().commit_seconds,
    );
    Ok(Arc::new(
        postgres::Postgres::open(address, max_bytes, timer, |_| {}).await?,
    ))
}

/// Sets whether the store can release, and returns once every instance knows.
async fn set_can_release(store: &Store, can_release: bool) {
    store.set_can_release(can_release);
    store.wait_for_other_instances().await.unwrap();
}

fn target() -> Target {
    Target::new("/", "jobs")
}

/// A new message is a record with its body.
pub type NewMessage = (Record, Bytes);

fn record(due_ms: u64, body: &str) -> NewMessage {
    let record = Record {
        target: target(),
        due_ms,
        id: None,
        envelope: envelope(""),
    };
    (record, body.to_owned().into())
}

pub fn envelope(routing_key: &str) -> Bytes {
    let envelope = Envelope {
        routing_key: Bytes::copy_from_slice(routing_key.as_bytes()),
        ..Envelope::default()
    };
    envelope.encode()
}

fn named(id: &'static str, due_ms: u64, body: &str) -> NewMessage {
    let (mut record, body) = record(due_ms, body);
    record.id = Some(id.into());
    (record, body)
}

pub fn schedule((record, body): NewMessage) -> Command {
    Command::Schedule {
        record,
        body,
        keep_existing: false,
        receipt: None,
    }
}

fn keep((record, body): NewMessage) -> Command {
    Command::Schedule {
        record,
        body,
        keep_existing: true,
        receipt: None,
    }
}

fn cancel(id: &'static str) -> Command {
    Command::Cancel(MessageKey::Id(target(), "".into(), id.into()))
}

fn reader() -> IntakeReader {
    let (vhost, origin) = (target().vhost, u64::MAX);
    IntakeReader { vhost, origin }
}

fn set_acked(tag: Option<u64>) -> Command {
    let reader = reader();
    Command::SetAcked { reader, tag }
}

/// Schedules a message that [`reader`] got under this delivery tag.
fn delivered(number: u64, (record, body): NewMessage) -> Command {
    let origin = reader().origin;
    Command::Schedule {
        record,
        body,
        keep_existing: false,
        receipt: Some(Receipt { origin, number }),
    }
}

fn mark_of(routing_type: &'static str) -> Mark {
    let routing_type = routing_type.into();
    Mark { routing_type }
}

fn mark(routing_type: Option<&'static str>, if_absent: bool) -> Command {
    match routing_type.map(mark_of) {
        Some(mark) if if_absent => Command::set_if_absent(&target(), mark),
        mark => Command::set_or_clear(&target(), mark),
    }
}

pub async fn apply(store: &Store, command: Command) -> Outcome {
    store.submit(vec![command]).await.unwrap().remove(0)
}

async fn add(store: &Store, message: NewMessage) -> Receipt {
    match apply(store, schedule(message)).await {
        Outcome::Stored(receipt) => receipt,
        other => panic!("not stored: {other:?}"),
    }
}

async fn claim(store: &Store, now_ms: u64, max_messages: usize) -> Vec<Loaded> {
    let claim = ClaimRequest {
        target: target(),
        now_ms,
        max_messages,
        max_bytes: 64 << 20,
    };
    store.claim(claim).await.unwrap().messages
}

async fn export(store: &Store) -> Vec<Loaded> {
    store.export().try_concat().await.unwrap()
}

async fn load(store: &Store, messages: Vec<Stored>) -> Vec<Loaded> {
    let loads = messages.iter().map(|it| store.load(it.receipt));
    let loaded = futures_util::future::try_join_all(loads).await.unwrap();
    let loaded = Vec::from_iter(loaded.into_iter().flatten());
    assert!(loaded.iter().map(|it| &it.stored).eq(&messages));
    loaded
}

fn bodies(messages: &[Loaded]) -> Vec<String> {
    let body = |it: &Loaded| String::from_utf8(it.body.to_vec()).unwrap();
    messages.iter().map(body).collect()
}
