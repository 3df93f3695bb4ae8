//! This file reads and writes the table of ack counters, which [`IntakeReader`] explains.
//!
//! No instance keeps a copy of the counters, so a change needs no notification. A transaction reads
//! them once it has locked its targets. A reader commits its counter before its first message, so a
//! cancel on any instance that can see a message also sees the counter that guards it.

use std::sync::Arc;

use tokio_postgres::Row;

use super::columns::unsigned;
use super::connection::{Connection, Query, query};
use super::error::PgError;
use crate::store::IntakeReader;

const READ: &str = "SELECT vhost, origin, tag FROM xdelay.ack_counters WHERE vhost = ANY($1)";
const SET: &str = "
    INSERT INTO xdelay.ack_counters VALUES ($1, $2, $3)
    ON CONFLICT (vhost, origin) DO UPDATE SET tag = excluded.tag";
const DELETE: &str = "DELETE FROM xdelay.ack_counters WHERE vhost = $1 AND origin = $2";

/// Returns the statement that selects the counters of these vhosts, as rows for [`decode`].
pub fn select(vhosts: Vec<&[u8]>) -> Query<'_> {
    query!(READ, vhosts)
}

pub fn decode(row: &Row) -> Result<(IntakeReader, u64), PgError> {
    let vhost = str::from_utf8(row.try_get(0)?).map_err(|_| PgError::damaged())?;
    let (vhost, origin) = (vhost.into(), unsigned(row, 1)?);
    Ok((IntakeReader { vhost, origin }, unsigned(row, 2)?))
}

pub async fn readers(
    connection: &mut Connection,
    vhost: Arc<str>,
) -> Result<Vec<IntakeReader>, PgError> {
    let rows = connection.run(select(vec![vhost.as_bytes()])).await?;
    rows.iter().map(|row| Ok(decode(row)?.0)).collect()
}

pub fn set(reader: &IntakeReader, tag: Option<u64>) -> Query<'_> {
    let (vhost, origin) = (reader.vhost.as_bytes(), reader.origin as i64);
    match tag {
        Some(tag) => query!(SET, vhost, origin, tag as i64),
        None => query!(DELETE, vhost, origin),
    }
}
