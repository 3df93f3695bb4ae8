//! This file runs an instance's transactions and polls on its writing connection.
//!
//! A [`WriterConnection`] is one member of the store. After an error the instance opens a new one,
//! and so becomes a new member with no claims.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use itertools::Itertools;
use tokio::time::timeout;

use super::columns::{self, bigint, unsigned};
use super::connection::{Connection, query};
use super::instance::{Instance, random};
use super::lock_and_read::ReadSet;
use super::members::{self, IDLE_TIMEOUT, Members, Notification};
use super::planned_changes::Plan;
use super::timeouts::QUERY_TIMEOUT;
use super::{PgError, schema, settings, write_back};
use crate::clock;
use crate::message::Target;
use crate::store::rules::Rules;
use crate::store::{ClaimRequest, ClaimedBatch, Command, Health, Loaded, Outcome};

/// Polling this often also keeps the server from ending the connection as idle.
const POLL_PERIOD: Duration = Duration::from_millis(250);
/// A message that is due later than this needs no notification, because a poll finds it in time.
const HORIZON_MS: u64 = 1000;
const CLEANUP_PERIOD: Duration = Duration::from_secs(60);

const CLOCK_AND_VERSION: &str = "
    SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint, settings_version
    FROM xdelay.store";
const UPCOMING: &str = "
    SELECT vhost, exchange, CASE WHEN claimed > 0 AND holder <> $1 THEN 0 ELSE next_due_ms END
    FROM xdelay.targets WHERE next_due_ms <= $2 OR claimed > 0 AND holder <> $1";
const TOTAL_BYTES: &str = "SELECT coalesce(sum(bytes), 0)::bigint FROM xdelay.targets";
const DELETE_EMPTY_TARGETS: &str = "
    DELETE FROM xdelay.targets WHERE number = ANY(ARRAY(
        SELECT number FROM xdelay.targets WHERE messages = 0 FOR UPDATE SKIP LOCKED))";

pub struct WriterConnection {
    pub store_id: u64,
    pub members: Members,
    /// This instance's copy of the settings has this version, once it has been read.
    pub settings_version: Option<u64>,
    pub poll_at: Instant,
    pub instance: Arc<Instance>,
    connection: Connection,
    /// Each connection has a new origin for its receipts, so that no receipt comes twice, even from
    /// a restored database.
    origin: u64,
    /// This map gives the target of each message that this member has claimed, by sequence.
    claimed_targets: HashMap<u64, Target>,
    evict_at: Instant,
    cleanup_at: Instant,
}

/// This struct holds the results of one transaction.
pub struct Committed {
    pub outcomes: Vec<Outcome>,
    pub claimed: Vec<ClaimedBatch>,
    /// The transaction made this version of the settings, or 0 if it made none.
    pub settings_version: u64,
}

impl WriterConnection {
    /// Connects, migrates the tables and joins the members. With a `store_id`, it fails if the
    /// database holds another store.
    pub async fn start(instance: &Arc<Instance>, store_id: Option<u64>) -> Result<Self, PgError> {
        let mut connection = Connection::open(&instance.address, &instance.writer_name()).await?;
        timeout(QUERY_TIMEOUT, members::configure(&mut connection)).await??;
        let found_id = schema::prepare(&mut connection, random()?).await?;
        if store_id.is_some_and(|id| id != found_id) {
            let cause = "the database has another store than it had, or had lost it";
            return Err(PgError::Fatal(cause.into()));
        }
        let start = async move {
            let mut writer = Self {
                store_id: found_id,
                members: Members::join(&mut connection).await?,
                settings_version: None,
                poll_at: Instant::now(),
                instance: instance.clone(),
                connection,
                origin: random()?,
                claimed_targets: HashMap::default(),
                evict_at: Instant::now() + IDLE_TIMEOUT,
                cleanup_at: Instant::now(),
            };
            let health = writer.read_shared_state().await?;
            writer.report(writer.settings_version.unwrap_or(0)).await?;
            instance.set_health(health);
            Ok(writer)
        };
        timeout(QUERY_TIMEOUT, start).await?
    }

    /// Waits for a notification, and acts on it. This method is cancel safe.
    pub async fn listen(&mut self) -> Result<(), PgError> {
        let payload = self.connection.notifications.recv().await;
        match Notification::read(&payload.ok_or_else(PgError::closed)??) {
            Notification::Poll => self.poll_at = Instant::now(),
            Notification::Due(target, due_ms) => drop(self.wake_if_mine(&target, due_ms)),
        }
        Ok(())
    }

    /// Reads the clock, the settings, the members and the targets that are due soon.
    pub async fn poll(&mut self) -> Result<(), PgError> {
        let health = self.read_shared_state().await?;
        self.instance.set_health(health);
        Ok(())
    }

    async fn read_shared_state(&mut self) -> Result<Health, PgError> {
        let (instance, asked) = (self.instance.clone(), Instant::now());
        self.poll_at = asked + POLL_PERIOD;
        let store = self.connection.run_one(query!(CLOCK_AND_VERSION)).await?;
        let time = Duration::from_micros(unsigned(&store, 0)?);
        (instance.on_clock_reading)(clock::Reading { time, asked });

        let version = unsigned(&store, 1)?;
        if Some(version) != self.settings_version {
            instance.config.set_version(version);
            let seen = self.settings_version.replace(version);
            settings::update(&mut self.connection, &instance.config, seen).await?;
        }
        // This instance stays a member at least until that time, and no change of a setting gets
        // its outcome before every member has seen it.
        instance.config.set_current_until(asked + IDLE_TIMEOUT);

        self.members.refresh(&mut self.connection).await?;
        instance
            .config
            .set_propagated_version(self.members.settings_version);
        if asked >= self.evict_at {
            self.evict_at = asked + IDLE_TIMEOUT;
            self.connection.run(members::evict()).await?;
        }
        let horizon_ms = bigint(clock::now_ms() + HORIZON_MS);
        let upcoming = query!(UPCOMING, self.members.own_id, horizon_ms);
        for row in self.connection.run(upcoming).await? {
            self.wake_if_mine(&columns::target(&row, 0)?, unsigned(&row, 2)?);
        }
        if asked >= self.cleanup_at {
            self.cleanup_at = asked + CLEANUP_PERIOD;
            let departed = self.members.delete_departed();
            let cleanup = [
                departed,
                settings::delete_cleared(),
                query!(DELETE_EMPTY_TARGETS),
            ];
            self.connection.run_each(cleanup).await?;
        }
        let full = match instance.max_bytes {
            Some(max) => unsigned(&self.connection.run_one(query!(TOTAL_BYTES)).await?, 0)? >= max,
            None => false,
        };
        Ok(if full { Health::Full } else { Health::Ready })
    }

    /// Tells the other members whether this instance can release, and which settings it has seen.
    pub async fn report(&mut self, settings_version: u64) -> Result<(), PgError> {
        let can_release = self.instance.can_release.load(Ordering::Relaxed);
        let report = self.members.report(can_release, settings_version);
        let queries = [report, Notification::Poll.send()];
        self.connection.run_each(queries).await?;
        self.members.refresh(&mut self.connection).await
    }

    pub async fn leave(&mut self) -> Result<(), PgError> {
        let queries = [self.members.leave(), Notification::Poll.send()];
        self.connection.run_each(queries).await.map(drop)
    }

    /// Makes the claims and then carries out the commands, in one transaction. `new_version` raises
    /// the version of the settings, and must be true if a command changes a setting.
    pub async fn commit(
        &mut self,
        commands: Vec<Command>,
        claims: &[ClaimRequest],
        new_version: bool,
    ) -> Result<Committed, PgError> {
        let _timer = self.instance.commit_seconds.start_timer();
        let mut plan = Plan {
            member_id: self.members.own_id,
            origin: self.origin,
            ..Plan::default()
        };
        let read_set = ReadSet::of(&commands, claims, &self.claimed_targets);
        let claimed = read_set
            .lock_and_read(&mut self.connection, &mut plan)
            .await?;
        self.track_claims(&commands, &claimed);

        let outcomes = commands.into_iter().map(|it| plan.execute(it));
        let outcomes = outcomes.try_collect()?;
        let (mut notifications, mut settings_version) = (Vec::new(), 0);
        debug_assert!(new_version || plan.setting_changes.is_empty());
        if new_version {
            settings_version = settings::next_version(&mut self.connection).await?;
            notifications.push(Notification::Poll.send());
        }

        let horizon_ms = clock::now_ms() + HORIZON_MS;
        for row in plan.targets.values() {
            let Some(next) = row.next else { continue };
            // If the target is assigned to another member, that member has been waiting for the
            // claims here to end.
            let handed_over = row.claimed == 0
                && row.holder == Some(plan.member_id)
                && !self.members.is_mine(&row.target);
            // This instance can be woken before the commit, because its next claim runs after the
            // commit.
            if (row.needs_wake || handed_over)
                && !self.wake_if_mine(&row.target, next.due_ms)
                && next.due_ms <= horizon_ms
            {
                notifications.push(Notification::Due(row.target.clone(), next.due_ms).send());
            }
        }
        let mut queries = write_back::queries(&plan);
        queries.extend(notifications);
        queries.push(query!("COMMIT"));
        self.connection.run_all(&queries).await?;
        Ok(Committed {
            outcomes,
            claimed,
            settings_version,
        })
    }

    fn track_claims(&mut self, commands: &[Command], claimed: &[ClaimedBatch]) {
        for Loaded { stored, .. } in claimed.iter().flat_map(|batch| &batch.messages) {
            let target = stored.record.target.clone();
            self.claimed_targets.insert(stored.sequence, target);
        }
        for command in commands {
            if let Command::Done { sequence }
            | Command::Defer { sequence, .. }
            | Command::EndRun { sequence, .. }
            | Command::Unclaim { sequence, .. } = command
            {
                self.claimed_targets.remove(sequence);
            }
        }
    }

    /// Adds the target to the wake queue and returns true, if the target is assigned to this
    /// instance.
    fn wake_if_mine(&self, target: &Target, due_ms: u64) -> bool {
        let mine = self.members.is_mine(target);
        if mine {
            self.instance.wake_queue.wake_at(target, due_ms);
        }
        mine
    }
}
