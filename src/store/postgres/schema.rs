//! This file creates the tables, and migrates them from earlier versions.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;

use super::PgError;
use super::columns::array;
use super::connection::{Connection, lock_class, query};
use super::timeouts::QUERY_TIMEOUT;
use crate::message::Envelope;

/// A released migration never changes, and new ones go last. A migration that older code cannot
/// work with must raise [`LEAST_VERSION`], which ends rolling upgrades from that code.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
];
/// An xdelay has to know this many migrations to work beside this one.
const LEAST_VERSION: i32 = 2;
/// A migration may read or rewrite every message.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3600);

/// Instances that start together take turns on this lock. Its key of 0 is free, because members'
/// ids start at 1.
const LOCK: &str = concat!(
    "BEGIN; SELECT pg_advisory_xact_lock(",
    lock_class!(),
    ", 0)"
);
const EXISTS: &str = "
    SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'xdelay'),
        EXISTS (SELECT FROM pg_tables WHERE schemaname = 'xdelay' AND tablename = 'store')";
const READ: &str = "SELECT id, version, least_version FROM xdelay.store";
const CREATE_STORE: &str = "INSERT INTO xdelay.store VALUES ($1, 1, $2, 0)";
const SET_VERSION: &str = "UPDATE xdelay.store SET version = $1, least_version = $2";
/// This statement makes the other instances reconnect. Each then waits for [`LOCK`], and reads the
/// new `least_version`.
const DISCONNECT_OTHERS: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()
        AND (application_name LIKE 'xdelay writer %' OR application_name = 'xdelay reader')";
/// This statement reads the next 1,000 payloads of version 1, or fewer if they pass 8 MiB.
const READ_PAYLOADS: &str = "
    SELECT sequence, body FROM (
        SELECT *, sum(octet_length(body)) OVER (ORDER BY sequence) - octet_length(body) AS ahead
        FROM (SELECT sequence, body FROM xdelay.messages
            WHERE sequence > $1 ORDER BY sequence LIMIT 1000) AS batch) AS m
    WHERE ahead < 8388608 ORDER BY sequence";
/// A body is the tail of its payload, so it need not be sent back.
const SPLIT_PAYLOADS: &str = "
    UPDATE xdelay.messages AS m
    SET envelope = new.envelope, body = substring(body FROM octet_length(body) - body_bytes + 1),
        routing_key = CASE WHEN delay_id IS NOT NULL THEN new.id_scope END
    FROM unnest($1::bigint[], $2::bytea[], $3::integer[], $4::bytea[])
        AS new (sequence, envelope, body_bytes, id_scope)
    WHERE m.ctid = (SELECT ctid FROM xdelay.messages WHERE sequence = new.sequence)";
const RECOUNT_BYTES: &str = "
    UPDATE xdelay.targets AS t SET bytes = (
        SELECT coalesce(sum(octet_length(envelope) + octet_length(body)), 0)
        FROM xdelay.messages WHERE target = t.number AND due_ms >= 0)";

/// This struct is the one row of `xdelay.store`.
struct StoreRow {
    id: i64,
    version: i32,
    least_version: i32,
}

/// Creates or migrates the tables, and returns the store's id, which is `fresh_id` for a new store.
/// All of this is one transaction, so a migration that breaks off leaves the tables as they were.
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
    let exists = connection.run_one(query!(EXISTS)).await?;
    // The role may have been given the schema without the right to create one.
    if !exists.try_get::<_, bool>(0)? {
        connection.script("CREATE SCHEMA xdelay").await?;
    }
    if !exists.try_get::<_, bool>(1)? {
        connection.script(MIGRATIONS[0]).await?;
        connection
            .run(query!(CREATE_STORE, fresh_id as i64, LEAST_VERSION))
            .await?;
    }
    let store = connection.run_one(query!(READ)).await?;
    Ok(StoreRow {
        id: store.try_get(0)?,
        version: store.try_get(1)?,
        least_version: store.try_get(2)?,
    })
}

async fn migrate(connection: &mut Connection, found: &StoreRow) -> Result<(), PgError> {
    if found.least_version < LEAST_VERSION {
        tracing::info!("upgrading the tables, which stops every instance of an earlier version");
        connection.run(query!(DISCONNECT_OTHERS)).await?;
    }
    for (version, migration) in (1..).zip(MIGRATIONS).skip(found.version as usize) {
        connection.script(migration).await?;
        if version == 2 {
            split_payloads(connection).await?;
        }
        connection
            .run(query!(SET_VERSION, version, LEAST_VERSION))
            .await?;
    }
    Ok(())
}

/// Rewrites every message of version 1 as an envelope, a body and the scope of its id.
async fn split_payloads(connection: &mut Connection) -> Result<(), PgError> {
    let mut after = 0_i64;
    loop {
        let mut batch = Vec::new();
        for row in connection.run(query!(READ_PAYLOADS, after)).await? {
            let payload = Bytes::copy_from_slice(row.try_get(1)?);
            let (envelope, body) = Envelope::split_legacy_payload(&payload);
            after = row.try_get(0)?;
            batch.push((after, envelope, body.len() as i32));
        }
        if batch.is_empty() {
            return connection.script(RECOUNT_BYTES).await;
        }
        let split = query!(
            SPLIT_PAYLOADS,
            array(&batch, |(sequence, ..)| *sequence),
            array(&batch, |(_, envelope, _)| &**envelope),
            array(&batch, |(.., body_bytes)| *body_bytes),
            array(&batch, |(_, envelope, _)| Envelope::id_scope_in(envelope)),
        );
        connection.run(split).await?;
    }
}
