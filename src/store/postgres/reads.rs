//! This file has the lookups, listings, counts and exports. They run beside the writing connection,
//! and lock no rows.

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio_postgres::Row;

use super::PgError;
use super::columns::{
    self, AFTER_METADATA, Metadata, array, bigint, by_receipt, metadata, unsigned,
};
use super::connection::{Connection, query};
use crate::message::{Receipt, Target};
use crate::store::{
    DiskUsage, ListPage, ListQuery, Loaded, MessageKey, Stored, TargetFilter, TargetStats,
};

/// This condition is true if the target `t` has messages, and matches the filter in `$1` and `$2`.
macro_rules! selected {
    () => {
        "t.messages > 0 AND coalesce(t.vhost = $1, true) AND coalesce(t.exchange = $2, true)"
    };
}

/// This clause selects the columns that [`stored`] reads.
macro_rules! select_stored {
    () => {
        concat!("SELECT ", metadata!(), ", m.envelope, t.vhost, t.exchange ")
    };
}

/// This statement selects the messages of the target `$1` and `$2` that have the id `$3` and meet
/// the condition. The offset keeps the planner from starting its join at the messages.
macro_rules! by_id {
    ($condition:literal) => {
        concat!(
            select_stored!(),
            "FROM xdelay.targets AS t, LATERAL (
                SELECT * FROM xdelay.messages WHERE target = t.number AND delay_id = $3 AND ",
            $condition,
            " OFFSET 0) AS m WHERE t.vhost = $1 AND t.exchange = $2"
        )
    };
}

/// This is the `FROM` clause for the message with the receipt `$1` and `$2`.
macro_rules! from_receipt {
    () => {
        concat!(
            "FROM (SELECT $1::bigint AS origin, $2::bigint AS number) AS wanted, LATERAL ",
            by_receipt!(),
            " AS m JOIN xdelay.targets AS t ON t.number = m.target"
        )
    };
}

const BY_RECEIPT: &str = concat!(select_stored!(), from_receipt!());
const LOAD: &str = concat!(select_stored!(), ", m.body ", from_receipt!());
const BY_ID: &str = by_id!("routing_key = $4");
const BY_ID_ALONE: &str = by_id!("routing_key IS NOT NULL");
/// This statement selects one message more than a page can hold. Messages beyond the page come
/// without their envelope.
const LIST: &str = concat!(
    "SELECT ",
    metadata!(),
    ", CASE WHEN count(*) OVER so_far <= $6::bigint
        AND sum(size) OVER so_far - size <= $7::bigint THEN envelope END, vhost, exchange
    FROM (SELECT m.*, octet_length(envelope) + octet_length(body) AS size, t.vhost, t.exchange
        FROM xdelay.targets AS t, LATERAL (
            SELECT * FROM xdelay.messages
            WHERE target = t.number AND due_ms >= 0 AND (due_ms, sequence) >= ($3, $4)
                AND due_ms <= $5
            ORDER BY due_ms, sequence LIMIT $6::bigint + 1) AS m
        WHERE ",
    selected!(),
    " ORDER BY due_ms, sequence LIMIT $6::bigint + 1) AS m
    WINDOW so_far AS (ORDER BY due_ms, sequence ROWS UNBOUNDED PRECEDING)
    ORDER BY due_ms, sequence"
);
const TIMELINE: &str = concat!(
    "SELECT (SELECT coalesce(sum((SELECT count(*) FROM xdelay.messages
            WHERE target = t.number AND due_ms >= 0 AND due_ms >= span.from_ms
                AND due_ms < span.until_ms)), 0)::bigint
        FROM xdelay.targets AS t WHERE ",
    selected!(),
    ") FROM unnest($3::bigint[], $4::bigint[]) WITH ORDINALITY AS span (from_ms, until_ms, place)
    ORDER BY place"
);
const TARGET_STATS: &str = "
    SELECT vhost, exchange, messages, bytes, m.due_ms FROM xdelay.targets AS t, LATERAL (
        SELECT due_ms FROM xdelay.messages WHERE target = t.number AND due_ms >= 0
        ORDER BY due_ms LIMIT 1) AS m
    WHERE messages > 0";
const TARGET_BYTES: &str = "SELECT vhost, exchange, bytes FROM xdelay.targets WHERE messages > 0";
const DISK_USAGE: &str = "
    SELECT pg_total_relation_size('xdelay.messages') + pg_total_relation_size('xdelay.targets')";
const EXPORT: &str = concat!(
    select_stored!(),
    ", m.body FROM xdelay.messages AS m, LATERAL (
        SELECT vhost, exchange FROM xdelay.targets WHERE number = m.target LIMIT 1) AS t
    ORDER BY m.sequence"
);

const EXPORT_BATCH: usize = 256;

pub async fn find(connection: &mut Connection, key: MessageKey) -> Result<Option<Stored>, PgError> {
    let query = match &key {
        MessageKey::Receipt(it) => query!(BY_RECEIPT, it.origin as i64, it.number as i64),
        MessageKey::Id(target, routing_key, id) => {
            let (vhost, exchange) = (target.vhost.as_bytes(), target.exchange.as_bytes());
            query!(BY_ID, vhost, exchange, &**id, &**routing_key)
        }
    };
    connection.run(query).await?.first().map(stored).transpose()
}

pub async fn load(
    connection: &mut Connection,
    receipt: Receipt,
) -> Result<Option<Loaded>, PgError> {
    let query = query!(LOAD, receipt.origin as i64, receipt.number as i64);
    connection.run(query).await?.first().map(loaded).transpose()
}

pub async fn find_by_id(
    connection: &mut Connection,
    target: Target,
    id: Bytes,
) -> Result<Vec<Stored>, PgError> {
    let (vhost, exchange) = (target.vhost.as_bytes(), target.exchange.as_bytes());
    let rows = connection
        .run(query!(BY_ID_ALONE, vhost, exchange, &*id))
        .await?;
    rows.iter().map(stored).collect()
}

pub async fn list(connection: &mut Connection, query: ListQuery) -> Result<ListPage, PgError> {
    let (vhost, exchange) = names(&query.targets);
    let query = query!(
        LIST,
        vhost,
        exchange,
        bigint(query.from.due_ms),
        bigint(query.from.sequence),
        bigint(query.until_ms),
        bigint(query.max_messages).min(i64::MAX - 1),
        bigint(query.max_bytes),
    );
    let mut page = ListPage::default();
    for row in connection.run(query).await? {
        if row.try_get::<_, Option<&[u8]>>(AFTER_METADATA)?.is_none() {
            page.next = Some(Metadata::read(&row)?.position());
            break;
        }
        page.messages.push(stored(&row)?);
    }
    Ok(page)
}

pub async fn timeline(
    connection: &mut Connection,
    targets: TargetFilter,
    edges_ms: Vec<u64>,
) -> Result<Vec<u64>, PgError> {
    let (vhost, exchange) = names(&targets);
    let ends = array(&edges_ms, |edge| bigint(*edge));
    let starts: Vec<_> = [0].iter().chain(&ends).take(ends.len()).copied().collect();
    let query = query!(TIMELINE, vhost, exchange, starts, ends);
    let rows = connection.run(query).await?;
    rows.iter().map(|row| unsigned(row, 0)).collect()
}

pub async fn target_stats(connection: &mut Connection) -> Result<Vec<TargetStats>, PgError> {
    let stats = |row: &Row| {
        Ok(TargetStats {
            target: columns::target(row, 0)?,
            messages: unsigned(row, 2)?,
            bytes: unsigned(row, 3)?,
            first_due_ms: unsigned(row, 4)?,
        })
    };
    let rows = connection.run(query!(TARGET_STATS)).await?;
    rows.iter().map(stats).collect()
}

pub async fn target_bytes(connection: &mut Connection) -> Result<Vec<(Target, u64)>, PgError> {
    let rows = connection.run(query!(TARGET_BYTES)).await?;
    let bytes = |row| Ok((columns::target(row, 0)?, unsigned(row, 2)?));
    rows.iter().map(bytes).collect()
}

pub async fn disk_usage(connection: &mut Connection) -> Result<DiskUsage, PgError> {
    Ok(DiskUsage {
        store_bytes: unsigned(&connection.run_one(query!(DISK_USAGE)).await?, 0)?,
        ..DiskUsage::default()
    })
}

/// Streams every message from one statement, and so from one snapshot. The server sends no faster
/// than the stream is read.
pub async fn export(
    connection: Connection,
) -> Result<impl Stream<Item = Result<Vec<Loaded>, PgError>>, PgError> {
    let rows = connection.client.query_raw(EXPORT, [0_i32; 0]).await?;
    let messages = rows.map(move |row| {
        let _open = &connection;
        loaded(&row?)
    });
    Ok(messages.try_ready_chunks(EXPORT_BATCH).map_err(|it| it.1))
}

fn stored(row: &Row) -> Result<Stored, PgError> {
    let envelope = Bytes::copy_from_slice(row.try_get(AFTER_METADATA)?);
    Ok(Metadata::read(row)?.stored(columns::target(row, AFTER_METADATA + 1)?, envelope))
}

/// Reads a row that has the body behind the columns of [`stored`].
fn loaded(row: &Row) -> Result<Loaded, PgError> {
    let body = Bytes::copy_from_slice(row.try_get(AFTER_METADATA + 3)?);
    stored(row).map(|stored| Loaded { stored, body })
}

fn names(targets: &TargetFilter) -> (Option<&[u8]>, Option<&[u8]>) {
    (
        targets.vhost.as_deref().map(str::as_bytes),
        targets.exchange.as_deref().map(str::as_bytes),
    )
}
