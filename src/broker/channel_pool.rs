//! This file pools the channels on which one vhost's messages are released, and opens their
//! connections.
//!
//! The broker ends a whole connection when it refuses to open a channel, which would repeat every
//! unconfirmed release there. So a connection opens all its channels before it carries a message,
//! and the pool grows by adding connections.
//!
//! A shared connection has many channels, for different callers. An exclusive connection has one
//! channel, so whatever blocks or ends that connection concerns one caller only.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::connection_monitor::ConnectionMonitor;
use super::reconnect::RetryPause;
use super::{BrokerError, Channel, Connection, Endpoint};
use crate::amqp::methods::{self, ReplyCode};

/// All shared connections together have at most this many channels.
const CHANNELS_MAX: usize = 256;
const FIRST_CHANNELS: usize = 2;
const SHARED_MAX: usize = 8;
/// Backlogs may use this many exclusive connections. [`ChannelRequest::Exclusive`] may use two
/// more.
const EXCLUSIVE_MAX: usize = 4;
/// A new connection opens and then closes this many extra channels, to prove that the broker's
/// limit for the user still leaves channels for xdelay's other work.
const HEADROOM: usize = 8;
/// The pool grows when a caller has waited this long for a channel.
const GROW_AFTER: Duration = Duration::from_millis(5);
const EXCLUSIVE_WAIT_MAX: Duration = Duration::from_secs(1);
/// A connection is closed when it has been unused for this long. One shared connection always
/// stays.
const IDLE_MAX: Duration = Duration::from_secs(30);
/// The pool waits this long after the broker has refused a connection that releases can do without.
const REFUSAL_PAUSE: Duration = Duration::from_secs(10);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

/// A `ChannelRequest` says on which kind of connection a caller wants its channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChannelRequest {
    Shared,
    /// The caller gets an exclusive connection if one is idle. Otherwise the caller gets a shared
    /// one, and the pool opens an exclusive one for a later request.
    ExclusiveIfIdle,
    /// The caller gets an exclusive connection, unless none can be had within a second.
    Exclusive,
    /// A caller whose other channels are stalled gets one more on a shared connection. Such callers
    /// leave half of the shared channels idle.
    Additional,
}

pub struct ChannelPool {
    endpoint: Arc<Endpoint>,
    monitor: Arc<ConnectionMonitor>,
    state: Mutex<PoolState>,
    changed: Notify,
    /// This lock is fair, so callers get their channels in the order in which they asked.
    waiters: tokio::sync::Mutex<()>,
}

/// A `PooledChannel` is in confirm mode. If it is dropped without [`Self::check_in`], the channel
/// closes.
pub struct PooledChannel {
    pub channel: Channel,
    pub is_exclusive: bool,
    guard: CheckOutGuard,
}

/// A `CheckOutGuard` keeps a channel counted as checked out of its connection, until the guard is
/// dropped.
struct CheckOutGuard {
    pool: Arc<ChannelPool>,
    entry_id: u64,
}

#[derive(Default)]
struct PoolState {
    /// Connections are listed in the order in which they were opened. The earliest are used first,
    /// so that the latest can fall idle.
    connections: Vec<PoolEntry>,
    last_id: u64,
    /// The first element is for shared connections, and the second for exclusive ones.
    growth: [Growth; 2],
    /// A new connection asks for at most this many channels, because the broker has refused more.
    batch_max: Option<usize>,
}

struct PoolEntry {
    id: u64,
    connection: Connection,
    is_exclusive: bool,
    idle: Vec<Channel>,
    checked_out: usize,
    used_at: Instant,
}

#[derive(Default)]
struct Growth {
    is_opening: bool,
    pause: RetryPause,
}

impl ChannelPool {
    pub(super) fn new(endpoint: Arc<Endpoint>, monitor: Arc<ConnectionMonitor>) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            monitor,
            state: Mutex::default(),
            changed: Notify::new(),
            waiters: Default::default(),
        })
    }

    /// Waits for a channel. This fails only if there is no shared connection and none can be
    /// opened. It is cancel safe.
    pub async fn check_out(
        self: &Arc<Self>,
        request: ChannelRequest,
    ) -> Result<PooledChannel, BrokerError> {
        let exclusive = match request {
            ChannelRequest::ExclusiveIfIdle => self.try_exclusive(EXCLUSIVE_MAX).ok().flatten(),
            ChannelRequest::Exclusive => {
                let pooled = self.retry_until_some(|| self.try_exclusive(EXCLUSIVE_MAX + 2));
                let pooled = timeout(EXCLUSIVE_WAIT_MAX, pooled).await;
                pooled.ok().and_then(Result::ok)
            }
            ChannelRequest::Shared | ChannelRequest::Additional => None,
        };
        if let Some(pooled) = exclusive {
            return Ok(pooled);
        }
        let grow_at = Instant::now() + GROW_AFTER;
        let _waiting = match request {
            ChannelRequest::Additional => None,
            _ => Some(self.waiters.lock().await),
        };
        let attempt = |may_grow| {
            let mut state = self.state.lock();
            let (idle, checked_out) = state.shared_channels();
            if (request != ChannelRequest::Additional || idle > checked_out)
                && let Some(pooled) = self.take(&mut state, false)
            {
                return Ok(Some(pooled));
            }
            match idle + checked_out {
                0 => self.grow(&mut state, false)?,
                _ if may_grow => drop(self.grow(&mut state, false)),
                _ => {}
            }
            Ok(None)
        };
        match tokio::time::timeout_at(grow_at, self.retry_until_some(|| attempt(false))).await {
            Ok(pooled) => pooled,
            Err(_) => self.retry_until_some(|| attempt(true)).await,
        }
    }

    /// Returns a shared connection, and opens one if there is none.
    pub async fn shared_connection(self: &Arc<Self>) -> Result<Connection, BrokerError> {
        let attempt = || {
            let mut state = self.state.lock();
            let connection = state
                .open_entries(false)
                .next()
                .map(|it| it.connection.clone());
            if connection.is_none() {
                self.grow(&mut state, false)?;
            }
            Ok(connection)
        };
        self.retry_until_some(attempt).await
    }

    pub(super) async fn close(&self) {
        let connections = std::mem::take(&mut self.state.lock().connections);
        futures_util::future::join_all(connections.iter().map(|it| it.connection.close())).await;
    }

    /// Repeats `attempt` after each change of the pool, and whenever a retry pause may have ended.
    async fn retry_until_some<T>(
        &self,
        attempt: impl Fn() -> Result<Option<T>, BrokerError>,
    ) -> Result<T, BrokerError> {
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(found) = attempt()? {
                return Ok(found);
            }
            let _ = timeout(RECONNECT_PAUSE, changed).await;
        }
    }

    fn try_exclusive(self: &Arc<Self>, most: usize) -> Result<Option<PooledChannel>, BrokerError> {
        let mut state = self.state.lock();
        let checked_out = state
            .open_entries(true)
            .filter(|it| it.checked_out > 0)
            .count();
        if checked_out >= most {
            return Ok(None);
        }
        let pooled = self.take(&mut state, true);
        if pooled.is_none() {
            self.grow(&mut state, true)?;
        }
        Ok(pooled)
    }

    fn take(self: &Arc<Self>, state: &mut PoolState, is_exclusive: bool) -> Option<PooledChannel> {
        let entry = state
            .open_entries(is_exclusive)
            .find(|it| !it.idle.is_empty())?;
        let channel = entry.idle.pop()?;
        entry.checked_out += 1;
        let guard = CheckOutGuard {
            pool: self.clone(),
            entry_id: entry.id,
        };
        Some(PooledChannel {
            channel,
            is_exclusive,
            guard,
        })
    }

    /// Starts to open a connection, if the pool's bounds allow one more. During the pause after a
    /// failure, this returns that failure's error.
    fn grow(
        self: &Arc<Self>,
        state: &mut PoolState,
        is_exclusive: bool,
    ) -> Result<(), BrokerError> {
        let (idle, checked_out) = state.shared_channels();
        let have = idle + checked_out;
        let (channels, headroom) = match (is_exclusive, have, state.batch_max) {
            (true, ..) => (1, HEADROOM),
            (false, 0, _) => (FIRST_CHANNELS, 0),
            _ if state.open_entries(false).count() >= SHARED_MAX => (0, 0),
            (false, _, batch_max) => {
                let wanted = (3 * have).min(CHANNELS_MAX.saturating_sub(have));
                (wanted.min(batch_max.unwrap_or(usize::MAX)), HEADROOM)
            }
        };
        let growth = &mut state.growth[usize::from(is_exclusive)];
        growth.pause.check()?;
        if !growth.is_opening && channels > 0 {
            growth.is_opening = true;
            let pool = self.clone();
            tokio::spawn(pool.run_connection(is_exclusive, channels, headroom));
        }
        Ok(())
    }

    /// Opens a connection, and keeps it in the pool until it ends or falls idle.
    async fn run_connection(self: Arc<Self>, is_exclusive: bool, channels: usize, headroom: usize) {
        let opened = self.open(channels, headroom).await;
        let added = self.state.lock().add(opened, is_exclusive, channels);
        self.changed.notify_waiters();
        let (id, connection) = match added {
            Ok(added) => added,
            Err(error) => {
                let vhost = &*self.monitor.vhost;
                return tracing::warn!(vhost, "cannot open a connection for releases: {error}");
            }
        };
        let close_when_idle = async {
            while !self.state.lock().remove_if_idle(id) {
                sleep(IDLE_MAX).await;
            }
            connection.close().await;
        };
        tokio::join!(self.monitor.watch_alarms(&connection), async {
            tokio::select! { () = close_when_idle => {} _ = connection.closed() => {} }
        });
        {
            let mut state = self.state.lock();
            state.connections.retain(|it| it.id != id);
            // The broker may allow, without this connection, what it refused while the connection
            // was open.
            state.batch_max = None;
            state.growth[0].pause = RetryPause::default();
        }
        self.changed.notify_waiters();
    }

    async fn open(
        &self,
        channels: usize,
        headroom: usize,
    ) -> Result<(Connection, Vec<Channel>), BrokerError> {
        let connection = Connection::open(&self.endpoint, &self.monitor.vhost, "release").await?;
        let open = async |_| {
            let mut channel = connection.channel().await?;
            channel.call(methods::select_confirms()).await?;
            Ok::<_, BrokerError>(channel)
        };
        let count = (channels + headroom).min(connection.negotiated.channel_max.into());
        let mut opened = try_join_all((0..count).map(open)).await?;
        opened.truncate(channels);
        Ok((connection, opened))
    }
}

impl PoolState {
    fn open_entries(&mut self, is_exclusive: bool) -> impl Iterator<Item = &mut PoolEntry> {
        self.connections.iter_mut().filter(move |it| {
            it.is_exclusive == is_exclusive && it.connection.close_reason().is_none()
        })
    }

    /// Returns how many channels of shared connections are idle, and how many are checked out.
    fn shared_channels(&mut self) -> (usize, usize) {
        self.open_entries(false).fold((0, 0), |sum, it| {
            (sum.0 + it.idle.len(), sum.1 + it.checked_out)
        })
    }

    fn add(
        &mut self,
        opened: Result<(Connection, Vec<Channel>), BrokerError>,
        is_exclusive: bool,
        asked: usize,
    ) -> Result<(u64, Connection), BrokerError> {
        let is_only = !is_exclusive && self.open_entries(false).next().is_none();
        let kind = usize::from(is_exclusive);
        self.growth[kind] = Growth::default();
        let (connection, idle) = opened.inspect_err(|error| {
            let pause = match is_only {
                true => RECONNECT_PAUSE,
                false => self.on_growth_failure(error, asked),
            };
            self.growth[kind].pause = RetryPause::after(error, pause);
        })?;
        self.last_id += 1;
        self.connections.push(PoolEntry {
            id: self.last_id,
            connection: connection.clone(),
            is_exclusive,
            idle,
            checked_out: 0,
            used_at: Instant::now(),
        });
        Ok((self.last_id, connection))
    }

    /// Returns the pause after a failure to open a connection that releases can do without. At one
    /// of the broker's limits, the next attempt asks for half as many channels.
    fn on_growth_failure(&mut self, error: &BrokerError, asked: usize) -> Duration {
        match error {
            BrokerError::ConnectionClosed(close) if close.limit().is_some() && asked > 1 => {
                self.batch_max = Some(asked / 2);
                RECONNECT_PAUSE
            }
            BrokerError::ConnectionClosed(close) if close.code == ReplyCode::NotAllowed as u16 => {
                REFUSAL_PAUSE
            }
            _ => RECONNECT_PAUSE,
        }
    }

    /// Removes the connection if it has been idle for too long. Returns true if it is no longer in
    /// the pool.
    fn remove_if_idle(&mut self, id: u64) -> bool {
        let first = self.open_entries(false).next().map(|it| it.id);
        let is_idle = |it: &PoolEntry| it.checked_out == 0 && it.used_at.elapsed() >= IDLE_MAX;
        self.connections
            .retain(|it| it.id != id || first == Some(id) || !is_idle(it));
        self.connections.iter().all(|it| it.id != id)
    }
}

impl PooledChannel {
    /// Returns the channel to the pool. Call this only when the broker owes no confirm or reply on
    /// it.
    pub fn check_in(self) {
        let mut state = self.guard.pool.state.lock();
        let mut connections = state.connections.iter_mut();
        if let Some(entry) = connections.find(|it| it.id == self.guard.entry_id) {
            entry.idle.push(self.channel);
        }
    }
}

impl Drop for CheckOutGuard {
    fn drop(&mut self) {
        self.pool.state.lock().connections.retain_mut(|it| {
            if it.id == self.entry_id {
                (it.checked_out, it.used_at) = (it.checked_out - 1, Instant::now());
            }
            // A connection that has lost all its channels is of no more use.
            let is_spent = it.checked_out == 0 && it.idle.is_empty();
            if is_spent {
                it.connection.begin_close();
            }
            !is_spent
        });
        self.pool.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_limit_halves_the_channels_and_every_other_530_gets_the_long_pause() {
        let limit = "number of channels opened for user 'u' has reached the maximum";
        let refused = |text| BrokerError::ConnectionClosed(ReplyCode::NotAllowed.because(text));
        for (error, asked, expected) in [
            (refused(limit), 6, (RECONNECT_PAUSE, Some(3))),
            (refused(limit), 1, (REFUSAL_PAUSE, None)),
            (refused("vhost v not found"), 6, (REFUSAL_PAUSE, None)),
            (BrokerError::Lost("".into()), 6, (RECONNECT_PAUSE, None)),
        ] {
            let mut state = PoolState::default();
            let pause = state.on_growth_failure(&error, asked);
            assert_eq!((pause, state.batch_max), expected, "{error}");
        }
    }
}
