//! This file wraps one connection to the database, and sends several queries in one round trip.

use std::future::{poll_fn, ready};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Row, Statement};
use tokio_util::task::AbortOnDropHandle;

use super::{Address, PgError};

/// Each host gets this long for the login, which the driver's own timeout does not cover.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Every connection sets these parameters. The statistics of a queue's table are always out of
/// date, and a plan made for an empty table must do for a full one. So the planner is left no
/// choice but the indexes. Warnings have to get through, because only a warning says that a commit
/// has not reached the standby.
const SESSION_PARAMETERS: &str = "
    SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET plan_cache_mode = force_generic_plan; SET jit = off;
    SET max_parallel_workers_per_gather = 0;
    SET default_transaction_isolation = 'read committed';
    SET statement_timeout = 0; SET lock_timeout = 0; SET client_min_messages = warning;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5";

/// This number is the first key of every advisory lock that xdelay takes. It spells "xdly" in
/// ASCII.
macro_rules! lock_class {
    () => {
        "2019847289"
    };
}

/// Makes a [`Query`] from a statement and its parameters.
macro_rules! query {
    ($sql:expr $(, $parameter:expr)* $(,)?) => {
        $crate::store::postgres::connection::Query {
            sql: $sql,
            parameters: vec![$(Box::new($parameter)),*],
        }
    };
}

pub(super) use {lock_class, query};

pub struct Query<'a> {
    pub sql: &'static str,
    pub parameters: Vec<Box<dyn ToSql + Send + Sync + 'a>>,
}

/// Dropping a connection closes its socket, even if queries are still running.
pub struct Connection {
    pub client: Client,
    /// This channel gives the payload of each notification, and finally the error that ended the
    /// connection.
    pub notifications: mpsc::UnboundedReceiver<Result<String, PgError>>,
    prepared: HashMap<&'static str, Statement>,
    _driver: AbortOnDropHandle<()>,
}

impl Connection {
    /// Connects under a `name` that shows in `pg_stat_activity`.
    pub async fn open(address: &Address, name: &str) -> Result<Self, PgError> {
        let mut config = address.config.current();
        config.application_name(name);
        let per_host = LOGIN_TIMEOUT + config.get_connect_timeout().copied().unwrap_or_default();
        let time_limit = per_host.saturating_mul(config.get_hosts().len() as u32);
        let (client, mut socket) =
            timeout(time_limit, config.connect(address.tls.current())).await??;
        let (sender, notifications) = mpsc::unbounded_channel();
        let driver = tokio::spawn(async move {
            let error = loop {
                match poll_fn(|context| socket.poll_message(context)).await {
                    Some(Ok(AsyncMessage::Notification(notification))) => {
                        let _ = sender.send(Ok(notification.payload().into()));
                    }
                    // A commit whose wait for the standby is cancelled reports success, and gives
                    // only this warning.
                    Some(Ok(AsyncMessage::Notice(warning)))
                        if warning.routine() == Some("SyncRepWaitForLSN") =>
                    {
                        break PgError::Transient(warning.message().into());
                    }
                    Some(Ok(_)) => {}
                    Some(Err(error)) => break error.into(),
                    None => break PgError::closed(),
                }
            };
            let _ = sender.send(Err(error));
        });
        let connection = Self {
            client,
            notifications,
            prepared: HashMap::default(),
            _driver: AbortOnDropHandle::new(driver),
        };
        timeout(time_limit, connection.script(SESSION_PARAMETERS)).await??;
        Ok(connection)
    }

    pub async fn script(&self, sql: &str) -> Result<(), PgError> {
        Ok(self.client.batch_execute(sql).await?)
    }

    pub async fn run(&mut self, query: Query<'_>) -> Result<Vec<Row>, PgError> {
        let [rows] = self.run_each([query]).await?;
        Ok(rows)
    }

    /// Runs a query that must return a row.
    pub async fn run_one(&mut self, query: Query<'_>) -> Result<Row, PgError> {
        self.run(query).await?.pop().ok_or_else(PgError::damaged)
    }

    /// Works like [`Self::run_all`], for a fixed number of queries.
    pub async fn run_each<const N: usize>(
        &mut self,
        queries: [Query<'_>; N],
    ) -> Result<[Vec<Row>; N], PgError> {
        let results = self.run_all(&queries).await?;
        results.try_into().map_err(|_| PgError::damaged())
    }

    /// Runs the queries in order, in one round trip, and returns the rows of each.
    pub async fn run_all(&mut self, queries: &[Query<'_>]) -> Result<Vec<Vec<Row>>, PgError> {
        for query in queries {
            if !self.prepared.contains_key(query.sql) {
                let statement = self.client.prepare(query.sql).await?;
                self.prepared.insert(query.sql, statement);
            }
        }
        let mut sent = Vec::with_capacity(queries.len());
        for query in queries {
            let mut result = Box::pin(self.send(query));
            // The driver sends a query when its future is first polled.
            sent.push(match (&mut result).now_or_never().transpose()? {
                Some(rows) => ready(Ok(rows)).left_future(),
                None => result.right_future(),
            });
        }
        let mut results = Vec::with_capacity(queries.len());
        for result in sent {
            results.push(result.await?);
        }
        Ok(results)
    }

    async fn send(&self, query: &Query<'_>) -> Result<Vec<Row>, tokio_postgres::Error> {
        let mut parameters: Vec<&(dyn ToSql + Sync)> = Vec::new();
        for parameter in &query.parameters {
            parameters.push(&**parameter);
        }
        let statement = &self.prepared[query.sql];
        self.client.query(statement, &parameters).await
    }
}
