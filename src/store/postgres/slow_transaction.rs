//! This file tells a slow transaction from a database that is unavailable.
//!
//! A publisher's transaction is stored in one commit, however large it is, and other instances'
//! writes to its targets wait for it. An instance that gave up on either would fail all of its
//! publishers.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::PgError;
use super::connection::query;
use super::instance::Instance;
use super::timeouts::QUERY_TIMEOUT;

/// No transaction gets more than this beyond its usual time.
const MAX_EXTENSION: Duration = Duration::from_secs(300);
const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// This statement returns true if the writer named `$1` has just begun or ended a statement, or has
/// a reason to be slow: its size (`$2`), or the locks of other writers. None of those writers may
/// be waiting for a standby or for its client. The server itself ends a writer that stays idle.
const IS_WORKING: &str = "
    WITH working AS (
        SELECT pid, application_name, is_recent, pg_blocking_pids(pid) AS blockers
        FROM pg_stat_activity,
            LATERAL (SELECT state_change > now() - interval '5 seconds' AS is_recent) AS age
        WHERE datname = current_database() AND application_name LIKE 'xdelay writer %'
            AND (is_recent OR state <> 'active'
                OR coalesce(wait_event, '') NOT IN ('SyncRep', 'ClientRead', 'ClientWrite')))
    SELECT EXISTS (SELECT FROM working WHERE application_name = $1
        AND blockers <@ ARRAY(SELECT pid FROM working) AND (is_recent OR $2 OR blockers <> '{}'))";

impl Instance {
    /// Lets the writer's transaction run for its `usual` time, and beyond that for as long as
    /// another connection sees the server at work on it.
    pub(super) async fn while_working<T>(
        &self,
        usual: Duration,
        is_large: bool,
        transaction: impl Future<Output = Result<T, PgError>>,
    ) -> Result<T, PgError> {
        let watch = async {
            sleep(usual).await;
            while let Ok(Ok(true)) = timeout(QUERY_TIMEOUT, self.is_working(is_large)).await {
                tracing::warn!(
                    "PostgreSQL is slow over a transaction, and other writes wait for it"
                );
                sleep(CHECK_PERIOD).await;
            }
        };
        tokio::select! {
            biased;
            outcome = timeout(usual + MAX_EXTENSION, transaction) => outcome?,
            () = watch => Err(PgError::timed_out()),
        }
    }

    async fn is_working(&self, is_large: bool) -> Result<bool, PgError> {
        let mut connection = self.reader().await?;
        let row = connection
            .run_one(query!(IS_WORKING, self.writer_name(), is_large))
            .await?;
        self.idle_readers.lock().push(connection);
        Ok(row.try_get(0)?)
    }
}
