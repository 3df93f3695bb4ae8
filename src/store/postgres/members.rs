//! This file tracks the instances that share the store, assigns targets to them, and defines their
//! notifications.
//!
//! An instance is a *member* for as long as its one writing connection lasts, because that
//! connection holds an advisory lock. The server ends the connection when it stays idle. So no
//! clocks are compared, and an instance that is no longer a member cannot write either. The tables
//! call a member's id its `session`, and call a member that can release a `volunteer`.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::PgError;
use super::columns::{bigint, unsigned};
use super::connection::{Connection, Query, lock_class, query};
use crate::message::Target;

/// The server ends a member's connection that is idle for this long, so a lost member holds nothing
/// up for longer.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

const SERVER: &str = "
    SELECT current_setting('server_version_num')::integer, current_setting('fsync')::boolean";
/// This statement sets the timeouts, and makes commits wait for the disk and the synchronous
/// standbys, whatever the database's default is.
const CONFIGURE: &str = "
    SELECT set_config('idle_session_timeout', $1, false),
        set_config('idle_in_transaction_session_timeout', $1, false),
        set_config('tcp_user_timeout', $1, false),
        set_config('tcp_keepalives_idle', '1', false),
        set_config('tcp_keepalives_interval', '1', false),
        CASE WHEN current_setting('synchronous_commit') <> 'remote_apply'
            THEN set_config('synchronous_commit', 'on', false) END";
/// This statement ends the connections that the timeouts miss. Those are this instance's earlier
/// connections, which may wait for a lock or a standby, and the connection of any instance that
/// froze while it sent a statement or read a result.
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
    /// These members can release.
    releasers: Vec<i32>,
    /// Every member has reported at least this version of the settings.
    pub settings_version: u64,
}

/// A notification is only a hint, because the next poll finds out the same. New variants go last.
#[derive(Serialize, Deserialize)]
pub enum Notification {
    /// Members or settings have changed.
    Poll,
    /// The target has a message that is due at this time.
    Due(Target, u64),
}

/// Checks the server, and prepares a new connection to become a member's.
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

    /// Returns true if the target is assigned to this member. Of the members that can release, the
    /// one with the highest hash gets the target, so a member that comes or goes moves only its own
    /// share. Two members may disagree for a moment, but the target's row still lets only one
    /// release.
    pub fn is_mine(&self, target: &Target) -> bool {
        let name = crate::stored_encoding::encode(target);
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

    /// Returns the query that sends this notification. Every member, the sender too, gets it when
    /// the transaction commits.
    pub fn send(&self) -> Query<'static> {
        query!(
            NOTIFY,
            BASE64_STANDARD.encode(crate::stored_encoding::encode(self))
        )
    }
}
