//! This file reads the server's configuration for `xdelay doctor`. It creates no tables, and does
//! not become a member.

use super::connection::{Connection, query};
use super::{Address, PgError};

const INSPECT: &str = "
    SELECT current_setting('server_version'), current_setting('fsync')::boolean,
        current_setting('transaction_read_only')::boolean,
        CASE WHEN to_regnamespace('xdelay') IS NULL THEN
            CASE WHEN NOT has_database_privilege(current_database(), 'CREATE') THEN
                format('CREATE SCHEMA xdelay AUTHORIZATION %I', current_user) END
        WHEN NOT has_schema_privilege('xdelay', 'USAGE') THEN
            format('GRANT ALL ON SCHEMA xdelay TO %I', current_user) END,
        current_database()::text, current_setting('synchronous_standby_names') <> '',
        current_setting('full_page_writes')::boolean";

pub struct Inspection {
    pub version: String,
    pub has_fsync: bool,
    pub is_read_only: bool,
    /// If the role can neither use nor create the schema, this statement would give it the schema.
    pub missing_grant: Option<String>,
    pub database: String,
    pub awaits_standby: bool,
    pub writes_full_pages: bool,
}

pub async fn inspect(address: &Address) -> Result<Inspection, PgError> {
    let mut connection = Connection::open(address, "xdelay doctor").await?;
    let row = connection.run_one(query!(INSPECT)).await?;
    Ok(Inspection {
        version: row.try_get(0)?,
        has_fsync: row.try_get(1)?,
        is_read_only: row.try_get(2)?,
        missing_grant: row.try_get(3)?,
        database: row.try_get(4)?,
        awaits_standby: row.try_get(5)?,
        writes_full_pages: row.try_get(6)?,
    })
}
