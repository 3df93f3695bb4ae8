//! Which instances are there, which of them releases a target, and what they tell each other.
//!
//! An instance is a member for as long as its one writing connection lasts, which holds an advisory
//! lock. The server ends that connection when it falls silent. So no clock is compared, and an
//! instance that has lost its place has lost the means to write with it.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::PgError;
use super::columns::{bigint, unsigned};
use super::connection::{Connection, Query, lock_class, query};
use crate::message::Target;

/// How long a member may say nothing, and so the longest that a lost one holds anything up.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

const SERVER: &str = "
    SELECT current_setting('server_version_num')::integer, current_setting('fsync')::boolean";
/// Whatever the database's default, a commit waits for the disk and the synchronous standbys.
const CONFIGURE: &str = "
    SELECT set_config('idle_session_timeout', $1, false),
        set_config('idle_in_transaction_session_timeout', $1, false),
        set_config('tcp_user_timeout', $1, false),
        set_config('tcp_keepalives_idle', '1', false),
        set_config('tcp_keepalives_interval', '1', false),
        CASE WHEN current_setting('synchronous_commit') <> 'remote_apply'
            THEN set_config('synchronous_commit', 'on', false) END";
/// The timeouts miss this instance's earlier connections, if they wait for a lock or a standby, and
/// any instance that froze halfway through sending a statement or reading its answer.
const EVICT: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()
        AND application_name LIKE 'xdelay writer %'
        AND (application_name = current_setting('application_name')
            OR state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite')
                AND state_change < now() - interval '9 seconds')";
const JOIN: &str = concat!(
    "WITH joined AS (INSERT INTO xdelay.members DEFAULT VALUES RETURNING session)
    SELECT session, pg_advisory_lock(",
    lock_class!(),
    ", session)::text FROM joined"
);
const LIVE: &str = concat!(
    "SELECT session, volunteer, settings_version FROM xdelay.members
    WHERE session = $1 OR NOT pg_try_advisory_xact_lock_shared(",
    lock_class!(),
    ", session)"
);
const DELETE_DEPARTED: &str = concat!(
    "DELETE FROM xdelay.members WHERE session IN (SELECT session FROM xdelay.members
        WHERE session <> $1 AND pg_try_advisory_xact_lock_shared(",
    lock_class!(),
    ", session) FOR UPDATE SKIP LOCKED)"
);
const REPORT: &str =
    "UPDATE xdelay.members SET volunteer = $2, settings_version = $3 WHERE session = $1";
const LEAVE: &str = "DELETE FROM xdelay.members WHERE session = $1";
const NOTIFY: &str = "SELECT pg_notify('xdelay', $1)::text";

pub struct Members {
    pub own_id: i32,
    releasers: Vec<i32>,
    /// The latest change of settings that every member has seen.
    pub settings_version: u64,
}

/// Only ever a hint: the next survey finds out the same. New kinds go last.
#[derive(Serialize, Deserialize)]
pub enum Notification {
    /// Members or settings have changed.
    Poll,
    Due(Target, u64),
}

/// Makes a new connection fit to be a member's.
pub async fn configure(connection: &mut Connection) -> Result<(), PgError> {
    let server = connection.run_one(query!(SERVER)).await?;
    if server.try_get::<_, i32>(0)? < 14_00_00 {
        return Err(PgError::Fatal("it needs PostgreSQL 14 or later".into()));
    }
    if !server.try_get::<_, bool>(1)? {
        tracing::warn!("PostgreSQL has fsync off, so a power cut can lose messages");
    }
    let configure = query!(CONFIGURE, IDLE_TIMEOUT.as_millis().to_string());
    connection.run_each([configure, evict()]).await.map(drop)
}

pub fn evict() -> Query<'static> {
    query!(EVICT)
}

impl Members {
    pub async fn join(connection: &mut Connection) -> Result<Self, PgError> {
        connection.script("LISTEN xdelay").await?;
        Ok(Self {
            own_id: connection.run_one(query!(JOIN)).await?.try_get(0)?,
            releasers: Vec::new(),
            settings_version: 0,
        })
    }

    pub async fn refresh(&mut self, connection: &mut Connection) -> Result<(), PgError> {
        let rows = connection.run(query!(LIVE, self.own_id)).await?;
        (self.releasers, self.settings_version) = (Vec::new(), u64::MAX);
        for row in rows {
            if row.try_get(1)? {
                self.releasers.push(row.try_get(0)?);
            }
            self.settings_version = self.settings_version.min(unsigned(&row, 2)?);
        }
        Ok(())
    }

    /// The volunteer with the highest hash has a target, so one that comes or goes moves only its
    /// own share. Two may disagree for a moment: the target's row still lets only one release.
    pub fn is_mine(&self, target: &Target) -> bool {
        let name = crate::encoding::encode(target);
        let rank = |id: &&i32| SipHasher13::new_with_keys(**id as u64, 0).hash(&name);
        self.releasers.iter().max_by_key(rank) == Some(&self.own_id)
    }

    pub fn report(&self, can_release: bool, settings_version: u64) -> Query<'static> {
        query!(REPORT, self.own_id, can_release, bigint(settings_version))
    }

    pub fn delete_departed(&self) -> Query<'static> {
        query!(DELETE_DEPARTED, self.own_id)
    }

    pub fn leave(&self) -> Query<'static> {
        query!(LEAVE, self.own_id)
    }
}

impl Notification {
    pub fn read(payload: &str) -> Self {
        let bytes = BASE64_STANDARD.decode(payload).unwrap_or_default();
        postcard::from_bytes(&bytes).unwrap_or(Self::Poll)
    }

    /// Every member gets it when the transaction commits, the sender too.
    pub fn send(&self) -> Query<'static> {
        query!(
            NOTIFY,
            BASE64_STANDARD.encode(crate::encoding::encode(self))
        )
    }
}
