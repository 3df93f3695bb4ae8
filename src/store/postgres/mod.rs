//! The store in PostgreSQL, which any number of instances share.
//!
//! Each instance writes on one connection, in transactions that lock their targets, read the rows
//! that they name, work out the changes in memory and write them in bulk. A target is released by
//! whichever instance has claims on it that are not settled, and `members` says who goes next.

mod address;
mod columns;
mod connection;
mod fault;
mod gather;
mod inspect;
mod members;
mod mirror;
mod plan;
mod progress;
mod reads;
mod schema;
mod session;
mod tls;
mod write;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use parking_lot::Mutex;
use prometheus::Histogram;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

pub use address::Address;
pub use fault::Fault;
pub use inspect::inspect;

use super::{
    Agenda, Answer, Backend, Claim, Claimed, Command, Health, Key, Outcome, Page, Query, Selection,
    Settings, StoreError, Stored, Tally, Usage,
};
use crate::message::Target;
use connection::Connection;
use session::Session;
use writer::Job;

/// How long the database may take over a transaction before it counts as away.
const PATIENCE: Duration = Duration::from_secs(10);
const ROW_WEIGHT: usize = 1024;
/// A transaction of a greater [`weight`] may be silent, or slow, for longer than others.
const BULKY_BYTES: usize = 8 << 20;
const READERS: usize = 3;
const READER_NAME: &str = "xdelay reader";

pub struct Postgres {
    id: u64,
    shared: Arc<Shared>,
    jobs: mpsc::UnboundedSender<Job>,
}

struct Shared {
    address: Address,
    /// Tells this process's connections from those of others.
    instance: u64,
    max_bytes: Option<u64>,
    commit_seconds: Histogram,
    agenda: Agenda,
    settings: Settings,
    health: watch::Sender<Health>,
    volunteer: AtomicBool,
    /// See [`Backend::keep`].
    kept: Mutex<foldhash::HashSet<Target>>,
    idle_readers: Mutex<Vec<Connection>>,
    reading: Semaphore,
}

impl Postgres {
    /// Waits for as long as the database cannot be reached. From then on, [`crate::clock`] follows
    /// the database's.
    pub async fn open(
        address: Address,
        max_bytes: Option<u64>,
        commit_seconds: Histogram,
    ) -> Result<Self, Fault> {
        let shared = Arc::new(Shared {
            address,
            instance: random()?,
            max_bytes,
            commit_seconds,
            agenda: Agenda::default(),
            settings: Settings::default(),
            health: watch::Sender::new(Health::Ready),
            volunteer: AtomicBool::new(false),
            kept: Mutex::default(),
            idle_readers: Mutex::default(),
            reading: Semaphore::new(READERS),
        });
        let session = loop {
            match Session::start(&shared, None).await {
                Err(fault @ Fault::Lost(_)) => shared.lose(&fault),
                outcome => break outcome?,
            }
            tokio::time::sleep(writer::RETRY_PAUSE).await;
        };
        let (id, (jobs, queue)) = (session.store_id, mpsc::unbounded_channel());
        tokio::spawn(writer::run(shared.clone(), session, queue));
        Ok(Self { id, shared, jobs })
    }

    fn ask<T: Send + 'static>(&self, job: impl FnOnce(oneshot::Sender<T>) -> Job) -> Answer<T> {
        let (sender, answer) = oneshot::channel();
        let _ = self.jobs.send(job(sender));
        let health = self.health();
        answer.map_err(move |_| away(&health.borrow())).boxed()
    }

    fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Connection) -> BoxFuture<'_, Result<T, Fault>> + Send + 'static,
    ) -> Answer<T> {
        let (shared, mut health) = (self.shared.clone(), self.health());
        let read = async move {
            let _turn = shared.reading.acquire().await;
            let mut connection = shared.reader().await?;
            let answer = read(&mut connection).await?;
            shared.idle_readers.lock().push(connection);
            Ok(answer)
        };
        async move {
            tokio::select! {
                biased;
                _ = health.wait_for(|it| !it.is_up()).map(drop) => Err(away(&health.borrow())),
                answer = read => answer.map_err(store_error),
            }
        }
        .boxed()
    }
}

impl Backend for Postgres {
    fn submit(&self, commands: Vec<Command>) -> Answer<Vec<Outcome>> {
        self.ask(|answer| Job::Commit(commands, answer))
    }

    fn claim(&self, claim: Claim) -> Answer<Claimed> {
        self.ask(|answer| Job::Claim(claim, answer))
    }

    fn find(&self, key: Key) -> Answer<Option<Stored>> {
        self.read(|connection| reads::find(connection, key).boxed())
    }

    fn find_by_id(&self, target: Target, id: Bytes) -> Answer<Vec<Stored>> {
        self.read(|connection| reads::find_by_id(connection, target, id).boxed())
    }

    fn list(&self, query: Query) -> Answer<Page> {
        self.read(|connection| reads::list(connection, query).boxed())
    }

    fn timeline(&self, selection: Selection, edges_ms: Vec<u64>) -> Answer<Vec<u64>> {
        self.read(|connection| reads::timeline(connection, selection, edges_ms).boxed())
    }

    fn tallies(&self) -> Answer<Vec<Tally>> {
        self.read(|connection| reads::tallies(connection).boxed())
    }

    fn usage(&self) -> Answer<Usage> {
        self.read(|connection| reads::usage(connection).boxed())
    }

    fn export(&self) -> BoxStream<'static, Result<Vec<Stored>, StoreError>> {
        let shared = self.shared.clone();
        let export = async move {
            reads::export(Connection::open(&shared.address, READER_NAME).await?).await
        };
        export.try_flatten_stream().map_err(store_error).boxed()
    }

    fn id(&self) -> u64 {
        self.id
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn volunteer(&self, willing: bool) {
        if self.shared.volunteer.swap(willing, Ordering::Relaxed) != willing {
            let _ = self.jobs.send(Job::Report(None));
        }
    }

    fn keep(&self, target: &Target, keeps: bool) {
        let mut kept = self.shared.kept.lock();
        match keeps {
            true => kept.insert(target.clone()),
            false => kept.remove(target),
        };
    }

    fn catch_up(&self) -> Answer<()> {
        self.ask(Job::CatchUp).map_ok(drop).boxed()
    }

    fn agenda(&self) -> &Agenda {
        &self.shared.agenda
    }

    fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    fn health(&self) -> watch::Receiver<Health> {
        self.shared.health.subscribe()
    }

    fn close(&self) -> Answer<()> {
        self.ask(Job::Close)
    }
}

impl Shared {
    /// The name of the writing connection in `pg_stat_activity`.
    fn writer_name(&self) -> String {
        format!("xdelay writer {:016x}", self.instance)
    }

    async fn reader(&self) -> Result<Connection, Fault> {
        let idle = std::iter::from_fn(|| self.idle_readers.lock().pop())
            .find(|connection| !connection.client.is_closed());
        match idle {
            Some(connection) => Ok(connection),
            None => Connection::open(&self.address, READER_NAME).await,
        }
    }

    fn lose(&self, fault: &Fault) {
        self.settings.vouch(Instant::now());
        self.settings.note_spread(u64::MAX);
        self.set_health(Health::Away(format!("PostgreSQL is away: {fault}")));
        // They may lead to a server that is no longer the primary.
        self.idle_readers.lock().clear();
    }

    fn set_health(&self, new: Health) {
        self.health.send_if_modified(|health| {
            match (&*health, &new) {
                _ if *health == new => return false,
                (_, Health::Away(cause)) => tracing::warn!("{cause}"),
                (_, Health::Full) => tracing::warn!(
                    "the store is full and takes no new messages: raise --max-store-bytes"
                ),
                (Health::Full, Health::Ready) => tracing::info!("the store has room again"),
                (_, Health::Ready) => tracing::info!("PostgreSQL answers"),
                (_, Health::Failed(_)) => {}
            }
            *health = new;
            true
        });
    }
}

/// What commands cost the network and both ends, in bytes. A row costs work however small it is.
fn weight(commands: &[Command]) -> usize {
    commands.iter().map(|it| it.bytes() + ROW_WEIGHT).sum()
}

/// What a slow network is allowed for this many bytes.
fn transfer_time(bytes: usize) -> Duration {
    Duration::from_secs((bytes >> 22).min(600) as u64)
}

fn random() -> Result<u64, Fault> {
    getrandom::u64().map_err(|error| Fault::Unusable(error.to_string()))
}

fn away(health: &Health) -> StoreError {
    match health {
        Health::Away(cause) | Health::Failed(cause) => StoreError(cause.clone()),
        Health::Ready | Health::Full => StoreError("the connection to PostgreSQL ended".into()),
    }
}

fn store_error(fault: Fault) -> StoreError {
    StoreError(format!("PostgreSQL: {fault}"))
}
