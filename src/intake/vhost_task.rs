//! Runs one vhost's task, which connects, takes the lock, reads, and reconnects after errors.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::cancels_when_full::read_cancels;
use super::queue_upkeep::{self, REDECLARE_PERIOD, Redeclarer};
use super::reader::Consumer;
use super::reader_lock::{self, FOREIGN_READER_WARNING, Lock, Ownership};
use super::reconnect_state::Recovery;
use super::settings_backup_in_broker::SettingsCopy;
use super::shared_state::{VhostIntake, store_failed};
use super::{policy_protection, queue_checks};
use crate::amqp::Close;
use crate::broker::{self, BrokerError, Channel, Connection, topology};
use crate::names;
use crate::store::{Command, Front, Health, Mark, ServedVhost, StoreError};
use crate::telemetry::Role;
use crate::vhosts::VhostState;

const STANDBY_PERIOD: Duration = Duration::from_secs(1);
const PEER_PERIOD: Duration = Duration::from_millis(250);
/// The broker may take this long to free the lock of a lost connection.
const UNLOCK_TIMEOUT: Duration = Duration::from_secs(3);
/// The reader gets this long for its last acks when its connection has to end.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);
/// A poison search gets this long to finish when its connection has to end. A search that breaks
/// off leaves its queue out of order.
const SEARCH_FINISH_TIMEOUT: Duration = Duration::from_secs(5);
/// A reader waits this long for the previous reader's consumers to go. The consumers of a lost node
/// are counted until that node is back.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);
/// A reader waits this long to hear of the shim's queues and of the broker's clocks.
const FIRST_POLL_TIMEOUT: Duration = Duration::from_secs(2);

impl VhostIntake {
    /// Serves the vhost until the sidecar stops or the vhost need not be served. Returns its name.
    pub async fn run(self) -> Arc<str> {
        tokio::select! {
            () = self.keep_reading() => self.vhost.clone(),
            never = queue_checks::keep_checking(&self) => never,
        }
    }

    async fn keep_reading(&self) {
        let (stop, vhost) = (&self.context.stop, &*self.vhost);
        let mut pauses = broker::backoff();
        let mut recovery = Recovery::default();
        loop {
            let started = Instant::now();
            let Err(error) = self.run_connection(&mut recovery).await else {
                return;
            };
            if let Some(state) = self.reason_to_leave(&error)
                && self.leave(state).await.is_ok()
            {
                tracing::warn!(vhost, "this vhost is not served: {error}");
                return;
            }
            tracing::warn!(vhost, "cannot read the intake: {error}");
            self.set_reader_status(Err(error.to_string()));
            // A missing right or a conflicting declare will refuse the next attempt too.
            if let BrokerError::ChannelClosed(Close {
                code: 403 | 406, ..
            }) = error
            {
                self.context.shim.release_limits.lift(vhost);
            }
            if started.elapsed() > REDECLARE_PERIOD || recovery.take_progress() {
                pauses = broker::backoff();
            }
            let pause = tokio::time::sleep(pauses.next().unwrap_or_default());
            if stop.run_until_cancelled(pause).await.is_none() {
                return;
            }
        }
    }

    /// Returns the state in which to stop serving the vhost after this error, or `None` to go on. A
    /// vhost that no flag names is left if it is gone, or if it is closed to the sidecar's user and
    /// has no mark, front or readable queue of the shim. A vhost that was served stays served if
    /// only some of the permissions are missing.
    fn reason_to_leave(&self, error: &BrokerError) -> Option<VhostState> {
        let settings = self.context.store.config();
        let has_marks = !settings.settings_in::<Mark>(&self.vhost).is_empty();
        let has_fronts = !settings.settings_in::<Front>(&self.vhost).is_empty();
        let has_shim_queues = !self.context.shim.queues(&self.vhost).is_empty();
        let was_served = settings.has_served(&self.vhost);
        match error {
            _ if self.context.configured_vhosts.contains(&self.vhost) => None,
            BrokerError::ConnectionClosed(close) if close.is_vhost_missing() => {
                Some(VhostState::Missing)
            }
            _ if has_marks || has_fronts || has_shim_queues => None,
            BrokerError::ConnectionClosed(close) if close.is_vhost_refused() => {
                Some(VhostState::Denied)
            }
            BrokerError::ChannelClosed(Close { code: 403, .. }) if !was_served => {
                Some(VhostState::Denied)
            }
            _ => None,
        }
    }

    async fn leave(&self, state: VhostState) -> Result<(), StoreError> {
        let context = &self.context;
        if context.store.config().has_served(&self.vhost) {
            let command = Command::clear::<ServedVhost>(&self.vhost);
            context.store.submit(vec![command]).await?;
        }
        context.vhost_states.set(&self.vhost, state);
        context.shim.release_limits.lift(&self.vhost);
        context.readiness.forget(&self.vhost, Role::Intake);
        queue_upkeep::remove_gauges(&context.metrics, &self.vhost);
        Ok(())
    }

    /// Opens one connection and serves the vhost on it. Returns `Ok` only when the sidecar stops or
    /// its store has failed.
    async fn run_connection(&self, recovery: &mut Recovery) -> Result<(), BrokerError> {
        let stop = &self.context.stop;
        let open = Connection::open(&self.context.endpoint, &self.vhost, "intake");
        let Some(connection) = stop.run_until_cancelled(open).await.transpose()? else {
            return Ok(());
        };
        self.outages.on_connect(&connection.negotiated);
        let started = Instant::now();
        let outcome = self.serve(&connection, recovery).await;
        if let Some(error) = connection.close_reason() {
            recovery.on_error(&error, started.elapsed());
        }
        connection.close().await;
        outcome
    }

    async fn serve(
        &self,
        connection: &Connection,
        recovery: &mut Recovery,
    ) -> Result<(), BrokerError> {
        let stop = &self.context.stop;
        let mut copy = SettingsCopy::new(self.context.clone(), self.vhost.clone());
        let mut redeclarer = Redeclarer::new(self);
        let mut outage = std::pin::pin!(self.outages.await_another());
        let (mut control, lock) = tokio::select! {
            biased;
            () = stop.cancelled() => return Ok(()),
            error = &mut outage => return Err(error),
            locked = self.await_lock(connection, recovery, &mut copy, &mut redeclarer) => locked?,
        };
        let update_copy = async {
            self.outages.await_up(names::SETTINGS).await;
            copy.keep_updating(connection).await
        };
        let end = stop.child_token();
        let finish_timeout = match recovery.suspects_poison() {
            true => SEARCH_FINISH_TIMEOUT,
            false => FINISH_TIMEOUT,
        };
        let mut consume = std::pin::pin!(self.consume(connection, recovery, &end));
        let error = tokio::select! {
            outcome = &mut consume => return outcome,
            Err(error) = keep_redeclaring(redeclarer, &mut control, lock) => error,
            error = outage => error,
            never = update_copy => never,
            never = policy_protection::watch_canary(&self.context, &self.vhost, connection) => never,
        };
        end.cancel();
        let _ = tokio::time::timeout(finish_timeout, consume).await;
        Err(error)
    }

    /// Waits until this sidecar is the one that reads the vhost's queues.
    async fn await_lock(
        &self,
        connection: &Connection,
        recovery: &Recovery,
        copy: &mut SettingsCopy,
        redeclarer: &mut Redeclarer<'_>,
    ) -> Result<(Channel, Lock), BrokerError> {
        recovery.search_settings(self).await?;
        // A store that has served the vhost has its settings already.
        let skips_copy = self.outages.is_down(names::SETTINGS)
            && self.context.store.config().has_served(&self.vhost);
        let mut health = self.context.store.health();
        let connected_at = Instant::now();
        let is_claimed = !skips_copy && copy.is_claimed_by_another(connection).await?;
        loop {
            let _ = health.wait_for(Health::is_up).await;
            let mut control = connection.channel().await?;
            let ownership = match is_claimed {
                true => Ownership::Foreign,
                false => reader_lock::acquire(&mut control, &self.context.store).await?,
            };
            let pause = match ownership {
                Ownership::Ours(lock) => {
                    // The last reader may still be storing what the broker now delivers again.
                    self.context
                        .store
                        .wait_for_other_instances()
                        .await
                        .map_err(store_failed)?;
                    if !skips_copy {
                        copy.restore(connection).await?;
                    }
                    redeclarer.run(&mut control).await?;
                    self.context
                        .vhost_states
                        .set(&self.vhost, VhostState::Ready);
                    return Ok((control, lock));
                }
                Ownership::Peer => {
                    if redeclarer.is_due() {
                        redeclarer.run(&mut control).await?;
                    }
                    drop(control);
                    self.context.shim.release_limits.lift(&self.vhost);
                    self.set_reader_status(Ok(()));
                    PEER_PERIOD
                }
                Ownership::Foreign => {
                    // The channel may have a consumer on the lock's queues, which must not stay.
                    drop(control);
                    copy.update(connection, false).await;
                    // Just after an error, the holder may be this sidecar's own last connection.
                    let has_failed =
                        self.context.vhost_states.state(&self.vhost) == Some(VhostState::Impaired);
                    if !has_failed || connected_at.elapsed() > UNLOCK_TIMEOUT {
                        self.context.shim.release_limits.lift(&self.vhost);
                        self.set_reader_status(Err(FOREIGN_READER_WARNING.into()));
                        tracing::warn!(vhost = &*self.vhost, "{}", FOREIGN_READER_WARNING);
                    }
                    STANDBY_PERIOD
                }
            };
            // Two sidecars that start together see each other, and must not retry at the same time.
            let jitter = broker::backoff().next().unwrap_or_default();
            tokio::time::sleep(pause + jitter).await;
        }
    }

    /// Reads until `end` is cancelled. While the store is full, it reads only the cancels.
    async fn consume(
        &self,
        connection: &Connection,
        recovery: &mut Recovery,
        end: &CancellationToken,
    ) -> Result<(), BrokerError> {
        let mut health = self.context.store.health();
        let first_poll = self.context.shim.await_first_poll();
        let _ = tokio::time::timeout(FIRST_POLL_TIMEOUT, first_poll).await;
        end.run_until_cancelled(queue_checks::check_before_reading(
            self,
            &connection.negotiated,
        ))
        .await;
        let mut is_first = true;
        while !end.is_cancelled() {
            let current_health = health.borrow_and_update().clone();
            // A connection's first ordinary reader starts at once, and checks for late
            // redeliveries.
            let must_wait = match current_health {
                Health::Ready => !is_first || recovery.suspects_poison(),
                _ => current_health == Health::Full,
            };
            is_first = false;
            if must_wait {
                match end
                    .run_until_cancelled(self.await_handover(connection))
                    .await
                {
                    Some(outcome) => outcome?,
                    None => break,
                }
            }
            match current_health {
                Health::Ready => {
                    let deadline = async {
                        end.cancelled().await;
                        tokio::time::sleep(SEARCH_FINISH_TIMEOUT).await;
                    };
                    tokio::select! {
                        search = recovery.search(self) => search?,
                        () = deadline => {}
                    }
                    if !end.is_cancelled() {
                        let consumer = Consumer::start(self, connection, recovery).await?;
                        consumer.run(end).await?;
                    }
                }
                Health::Full => {
                    self.context.shim.release_limits.lift(&self.vhost);
                    self.set_reader_status(Ok(()));
                    recovery.take_expected(&[]);
                    // An unreadable message can be removed only when the store has space for it.
                    match recovery.suspects_poison() {
                        true => _ = end.run_until_cancelled(health.changed()).await,
                        false => {
                            read_cancels(self, connection, recovery.consumers_max(), end).await?
                        }
                    }
                }
                // Another instance may still reach the store, and can then take the queues.
                Health::Unavailable(cause) => return Err(BrokerError::Lost(cause)),
                Health::Failed(_) => break,
            }
        }
        Ok(())
    }

    /// Waits until the queues have requeued what the last reader held. Before that, a new consumer
    /// would get later messages first, and so a cancel ahead of its message.
    async fn await_handover(&self, connection: &Connection) -> Result<(), BrokerError> {
        let all = async {
            for queue in self.working_queues() {
                topology::await_consumers(connection, &queue, 0).await?;
            }
            Ok(())
        };
        tokio::time::timeout(HANDOVER_TIMEOUT, all)
            .await
            .unwrap_or(Ok(()))
    }
}

async fn keep_redeclaring(
    mut redeclarer: Redeclarer<'_>,
    control: &mut Channel,
    mut lock: Lock,
) -> Result<(), BrokerError> {
    loop {
        // The only event that can come on this channel is its end.
        match tokio::time::timeout(REDECLARE_PERIOD, control.next()).await {
            Ok(event) => drop(event?),
            Err(_) => {
                lock.check(control).await?;
                redeclarer.run(control).await?;
            }
        }
    }
}
