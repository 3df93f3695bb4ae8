//! One life of an instance's writing connection: its transactions and its surveys.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use itertools::Itertools;
use tokio::time::timeout;

use super::columns::{self, bigint, unsigned};
use super::connection::{Connection, step};
use super::gather::Needs;
use super::members::{self, Members, Notice, SILENCE};
use super::plan::Plan;
use super::{Fault, Shared, mirror, random, schema, write};
use crate::clock;
use crate::message::Target;
use crate::store::{Claim, Claimed, Command, Health, Outcome};

/// A survey is also what keeps the connection from falling silent.
const SURVEY_PERIOD: Duration = Duration::from_millis(250);
/// What falls due later than this is left to a survey to find, and needs no notice.
const HORIZON_MS: u64 = 1000;
const SWEEP_PERIOD: Duration = Duration::from_secs(60);

const STORE: &str = "
    SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint, settings_version
    FROM xdelay.store";
const UPCOMING: &str = "
    SELECT vhost, exchange, CASE WHEN claimed > 0 AND holder <> $1 THEN 0 ELSE next_due_ms END
    FROM xdelay.targets WHERE next_due_ms <= $2 OR claimed > 0 AND holder <> $1";
const BYTES: &str = "SELECT coalesce(sum(bytes), 0)::bigint FROM xdelay.targets";
const FORGET_TARGETS: &str = "
    DELETE FROM xdelay.targets WHERE number = ANY(ARRAY(
        SELECT number FROM xdelay.targets WHERE messages = 0 FOR UPDATE SKIP LOCKED))";

pub struct Session {
    pub store_id: u64,
    pub members: Members,
    /// The version of this instance's copy of the settings.
    pub settings_version: Option<u64>,
    pub survey_at: Instant,
    pub shared: Arc<Shared>,
    connection: Connection,
    /// New for each session, so that no receipt comes twice, even from a restored database.
    origin: u64,
    /// The targets of the messages that it has claimed, by sequence.
    held: HashMap<u64, Target>,
    evict_at: Instant,
    sweep_at: Instant,
}

/// What one transaction gave.
pub struct Committed {
    pub outcomes: Vec<Outcome>,
    pub claimed: Vec<Claimed>,
    /// The version of the settings that it made, or else 0.
    pub settings_version: u64,
}

impl Session {
    /// With a `store_id`, no other store will do.
    pub async fn start(shared: &Arc<Shared>, store_id: Option<u64>) -> Result<Self, Fault> {
        let mut connection = Connection::open(&shared.address, &shared.writer_name()).await?;
        timeout(super::PATIENCE, members::configure(&mut connection)).await??;
        let found_id = schema::prepare(&mut connection, random()?).await?;
        if store_id.is_some_and(|id| id != found_id) {
            let cause = "the database has another store than it had, or had lost it";
            return Err(Fault::Unusable(cause.into()));
        }
        let start = async move {
            let mut session = Self {
                store_id: found_id,
                members: Members::join(&mut connection).await?,
                settings_version: None,
                survey_at: Instant::now(),
                shared: shared.clone(),
                connection,
                origin: random()?,
                held: HashMap::default(),
                evict_at: Instant::now() + SILENCE,
                sweep_at: Instant::now(),
            };
            let health = session.look_around().await?;
            session
                .report(session.settings_version.unwrap_or(0))
                .await?;
            shared.set_health(health);
            Ok(session)
        };
        timeout(super::PATIENCE, start).await?
    }

    /// Waits for a notice, and acts on it. Cancel safe.
    pub async fn listen(&mut self) -> Result<(), Fault> {
        let payload = self.connection.notices.recv().await;
        match Notice::read(&payload.ok_or_else(Fault::closed)??) {
            Notice::Survey => self.survey_at = Instant::now(),
            Notice::Due(target, due_ms) => drop(self.post(&target, due_ms)),
        }
        Ok(())
    }

    /// Reads the clock, the settings, the members and what falls due soon.
    pub async fn survey(&mut self) -> Result<(), Fault> {
        let health = self.look_around().await?;
        self.shared.set_health(health);
        Ok(())
    }

    async fn look_around(&mut self) -> Result<Health, Fault> {
        let (shared, asked) = (self.shared.clone(), Instant::now());
        self.survey_at = asked + SURVEY_PERIOD;
        let store = self.connection.one(step!(STORE)).await?;
        clock::follow(Duration::from_micros(unsigned(&store, 0)?), asked);

        let version = unsigned(&store, 1)?;
        if Some(version) != self.settings_version {
            shared.settings.note_version(version);
            let seen = self.settings_version.replace(version);
            mirror::update(&mut self.connection, &shared.settings, seen).await?;
        }
        // Until then this is a member, and no change is answered that it has not seen.
        shared.settings.vouch(asked + SILENCE);

        self.members.refresh(&mut self.connection).await?;
        shared.settings.note_spread(self.members.settings_version);
        if asked >= self.evict_at {
            self.evict_at = asked + SILENCE;
            self.connection.run(members::evict()).await?;
        }
        let horizon_ms = bigint(clock::now_ms() + HORIZON_MS);
        let upcoming = step!(UPCOMING, self.members.session, horizon_ms);
        for row in self.connection.run(upcoming).await? {
            self.post(&columns::target(&row, 0)?, unsigned(&row, 2)?);
        }
        if asked >= self.sweep_at {
            self.sweep_at = asked + SWEEP_PERIOD;
            let lost = self.members.forget_the_lost();
            let sweep = [lost, mirror::forget_the_cleared(), step!(FORGET_TARGETS)];
            self.connection.each(sweep).await?;
        }
        let full = match shared.max_bytes {
            Some(max) => unsigned(&self.connection.one(step!(BYTES)).await?, 0)? >= max,
            None => false,
        };
        Ok(if full { Health::Full } else { Health::Ready })
    }

    /// Tells the others whether this instance takes targets, and which settings it has seen.
    pub async fn report(&mut self, settings_version: u64) -> Result<(), Fault> {
        let volunteer = self.shared.volunteer.load(Ordering::Relaxed);
        let report = self.members.report(volunteer, settings_version);
        let steps = [report, Notice::Survey.send()];
        self.connection.each(steps).await?;
        self.members.refresh(&mut self.connection).await
    }

    pub async fn leave(&mut self) -> Result<(), Fault> {
        let steps = [self.members.leave(), Notice::Survey.send()];
        self.connection.each(steps).await.map(drop)
    }

    /// Makes the claims and then carries out the commands, in one transaction. With `new_version`
    /// the settings get one, even if none changes.
    pub async fn commit(
        &mut self,
        commands: Vec<Command>,
        claims: &[Claim],
        new_version: bool,
    ) -> Result<Committed, Fault> {
        let _timer = self.shared.commit_seconds.start_timer();
        let mut plan = Plan {
            session: self.members.session,
            origin: self.origin,
            ..Plan::default()
        };
        let needs = Needs::of(&commands, claims, &self.held);
        let claimed = needs.gather(&mut self.connection, &mut plan).await?;
        self.track(&commands, &claimed);

        let mut others: Vec<_> = commands.iter().filter_map(mirror::set).collect();
        let mut settings_version = 0;
        if new_version || !others.is_empty() {
            settings_version = mirror::next_version(&mut self.connection).await?;
            others.push(Notice::Survey.send());
        }
        let settings = &self.shared.settings;
        let outcomes = commands.into_iter().map(|it| plan.execute(it, settings));
        let outcomes = outcomes.try_collect()?;

        let horizon_ms = clock::now_ms() + HORIZON_MS;
        for account in plan.accounts.values() {
            let Some(next) = account.next else { continue };
            // The one whose turn it is has been waiting for these claims to be settled.
            let handed_over = account.claimed == 0
                && account.holder == Some(plan.session)
                && !self.members.is_mine(&account.target);
            // A claim of this instance comes after the commit, so the post can come before it.
            if (account.sooner || handed_over)
                && !self.post(&account.target, next.due_ms)
                && next.due_ms <= horizon_ms
            {
                others.push(Notice::Due(account.target.clone(), next.due_ms).send());
            }
        }
        let mut steps = write::steps(&plan);
        steps.extend(others);
        steps.push(step!("COMMIT"));
        self.connection.all(&steps).await?;
        Ok(Committed {
            outcomes,
            claimed,
            settings_version,
        })
    }

    fn track(&mut self, commands: &[Command], claimed: &[Claimed]) {
        for stored in claimed.iter().flat_map(|claimed| &claimed.messages) {
            (self.held).insert(stored.sequence, stored.record.target.clone());
        }
        for command in commands {
            if let Command::Done { sequence }
            | Command::Defer { sequence, .. }
            | Command::Unclaim { sequence, .. } = command
            {
                self.held.remove(sequence);
            }
        }
    }

    /// Whether the target is this instance's.
    fn post(&self, target: &Target, due_ms: u64) -> bool {
        let mine = self.members.is_mine(target);
        if mine {
            self.shared.agenda.post(target, due_ms);
        }
        mine
    }
}
