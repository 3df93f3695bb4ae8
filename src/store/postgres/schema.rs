//! Making the tables, and bringing them up to date.

use std::time::Duration;

use itertools::Itertools;
use tokio::time::timeout;

use super::columns::array;
use super::connection::{Connection, lock_class, step};
use super::{PgError, QUERY_TIMEOUT};
use crate::message::Envelope;

/// Only ever add to this list. A migration that older code cannot work with must raise
/// [`LEAST_VERSION`], and so ends rolling upgrades from that code.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
];
/// An xdelay has to know this many migrations to work beside this one.
const LEAST_VERSION: i32 = 2;
/// A migration may read or rewrite every message.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3600);

/// Instances that start together take turns here. Sessions are numbered from 1.
const LOCK: &str = concat!(
    "BEGIN; SELECT pg_advisory_xact_lock(",
    lock_class!(),
    ", 0)"
);
const EXISTS: &str = "
    SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'xdelay'),
        EXISTS (SELECT FROM pg_tables WHERE schemaname = 'xdelay' AND tablename = 'store')";
const READ: &str = "SELECT id, version, least_version FROM xdelay.store";
const START: &str = "INSERT INTO xdelay.store VALUES ($1, 1, $2, 0)";
const RECORD: &str = "UPDATE xdelay.store SET version = $1, least_version = $2";
/// An instance reads `least_version` when it connects, which waits for the lock above.
const DISCONNECT_OTHERS: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()
        AND (application_name LIKE 'xdelay writer %' OR application_name = 'xdelay reader')";
const PAYLOADS_WITH_IDS: &str = "
    SELECT sequence, substring(payload FOR 1024) FROM xdelay.messages
    WHERE sequence > $1 AND delay_id IS NOT NULL ORDER BY sequence LIMIT 5000";
const SET_ROUTING_KEYS: &str = "
    UPDATE xdelay.messages AS m SET routing_key = given.routing_key
    FROM unnest($1::bigint[], $2::bytea[]) AS given (sequence, routing_key)
    WHERE m.sequence = given.sequence";

/// The row of `xdelay.store`.
struct StoreRow {
    id: i64,
    version: i32,
    least_version: i32,
}

/// Gives the store's id, which is `fresh_id` if there was no store. It is one transaction, so a
/// migration that breaks off leaves the tables as they were.
pub async fn prepare(connection: &mut Connection, fresh_id: u64) -> Result<u64, PgError> {
    let found = timeout(QUERY_TIMEOUT, lock_and_read(connection, fresh_id)).await??;
    if found.least_version as usize > MIGRATIONS.len() {
        return Err(PgError::Fatal(format!(
            "its tables have version {}, from a later xdelay: run that version or a newer one",
            found.version
        )));
    }
    timeout(MIGRATION_TIMEOUT, migrate(connection, &found)).await??;
    timeout(QUERY_TIMEOUT, connection.script("COMMIT")).await??;
    Ok(found.id as u64)
}

async fn lock_and_read(connection: &mut Connection, fresh_id: u64) -> Result<StoreRow, PgError> {
    connection.script(LOCK).await?;
    let exists = connection.one(step!(EXISTS)).await?;
    // A role may have been given the schema, and no right to make one.
    if !exists.try_get::<_, bool>(0)? {
        connection.script("CREATE SCHEMA xdelay").await?;
    }
    if !exists.try_get::<_, bool>(1)? {
        connection.script(MIGRATIONS[0]).await?;
        connection
            .run(step!(START, fresh_id as i64, LEAST_VERSION))
            .await?;
    }
    let store = connection.one(step!(READ)).await?;
    Ok(StoreRow {
        id: store.try_get(0)?,
        version: store.try_get(1)?,
        least_version: store.try_get(2)?,
    })
}

async fn migrate(connection: &mut Connection, found: &StoreRow) -> Result<(), PgError> {
    if found.least_version < LEAST_VERSION {
        tracing::info!("upgrading the tables, which stops every instance of an earlier version");
        connection.run(step!(DISCONNECT_OTHERS)).await?;
    }
    for (version, migration) in (1..).zip(MIGRATIONS).skip(found.version as usize) {
        connection.script(migration).await?;
        if version == 2 {
            fill_routing_keys(connection).await?;
        }
        connection
            .run(step!(RECORD, version, LEAST_VERSION))
            .await?;
    }
    Ok(())
}

async fn fill_routing_keys(connection: &mut Connection) -> Result<(), PgError> {
    let mut after = 0_i64;
    loop {
        let rows = connection.run(step!(PAYLOADS_WITH_IDS, after)).await?;
        let sequences: Vec<i64> = rows.iter().map(|row| row.try_get(0)).try_collect()?;
        let payloads: Vec<&[u8]> = rows.iter().map(|row| row.try_get(1)).try_collect()?;
        let Some(&last) = sequences.last() else {
            return Ok(());
        };
        let keys = array(&payloads, |payload| Envelope::id_scope_in(payload));
        connection
            .run(step!(SET_ROUTING_KEYS, sequences, keys))
            .await?;
        after = last;
    }
}
