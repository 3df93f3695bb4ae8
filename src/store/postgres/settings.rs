//! This file writes the table of settings, and keeps this instance's [`Config`] up to date with it.

use std::collections::BTreeMap;

use super::PgError;
use super::columns::{self, bigint, unsigned};
use super::connection::{Connection, Query, query};
use crate::store::{Config, EncodedSetting};

/// The row lock that this statement takes makes changes commit in the order of their versions.
const NEXT_VERSION: &str = "
    UPDATE xdelay.store SET settings_version = settings_version + 1 RETURNING settings_version";
const SET: &str = "
    INSERT INTO xdelay.settings AS old SELECT $1, $2, $3, $4, settings_version FROM xdelay.store
    ON CONFLICT (kind, vhost, exchange) DO UPDATE
    SET value = excluded.value, version = excluded.version WHERE NOT $5 OR old.value IS NULL";
const CHANGES_SINCE: &str = "
    SELECT kind, vhost, exchange, value FROM xdelay.settings WHERE version > $1";
const DELETE_CLEARED: &str = "
    DELETE FROM xdelay.settings WHERE ctid = ANY(ARRAY(SELECT ctid FROM xdelay.settings
        WHERE value IS NULL AND version <= (SELECT min(settings_version) FROM xdelay.members)
        FOR UPDATE SKIP LOCKED))";

/// Raises the version of the settings, and returns it. A transaction calls this before its [`set`]
/// queries, which write that version.
pub async fn next_version(connection: &mut Connection) -> Result<u64, PgError> {
    unsigned(&connection.run_one(query!(NEXT_VERSION)).await?, 0)
}

pub fn set(setting: &EncodedSetting, if_absent: bool) -> Query<'_> {
    query!(
        SET,
        crate::stored_encoding::encode(&setting.kind),
        setting.target.vhost.as_bytes(),
        setting.target.exchange.as_bytes(),
        setting.value.as_deref(),
        if_absent,
    )
}

/// Applies the changes that came after version `seen`. Without a version, it replaces the whole
/// copy.
pub async fn update(
    connection: &mut Connection,
    config: &Config,
    seen: Option<u64>,
) -> Result<(), PgError> {
    let rows = connection.run(query!(CHANGES_SINCE, bigint(seen.unwrap_or(0))));
    let mut changes = BTreeMap::new();
    for row in rows.await? {
        // A later xdelay may have kinds that this one does not know.
        if let Ok(setting) = postcard::from_bytes(row.try_get(0)?) {
            let key = (setting, columns::target(&row, 1)?);
            changes.insert(key, columns::bytes(&row, 3)?);
        }
    }
    if seen.is_none() {
        for key in config.encoded_keys() {
            changes.entry(key).or_default();
        }
    }
    for ((kind, target), value) in changes {
        config.apply(EncodedSetting {
            kind,
            target,
            value,
        });
    }
    Ok(())
}

/// Returns the query that deletes the rows of cleared settings, once every member has seen them.
pub fn delete_cleared() -> Query<'static> {
    query!(DELETE_CLEARED)
}
