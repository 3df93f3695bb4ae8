//! Asks the shim which exchanges have its type, and keeps the answers that are in use up to date.
//!
//! Such an exchange needs no mark, because the shim delays whatever the gateway forwards to it. An
//! answer that is missing or out of date therefore makes no message early.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::future::join_all;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::amqp::SHORT_STRING_MAX;
use crate::broker::BrokerError;
use crate::context::Context;
use crate::message::Target;
use crate::shim::answer::ExchangeType;
use crate::shim::session::Session;
use crate::vhosts::VhostState;

const REFRESH_PERIOD: Duration = Duration::from_secs(1);
/// An answer is dropped when no client has needed it for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// A poll of this age still shows that the broker has no shim.
const POLL_AGE_MAX: Duration = Duration::from_secs(1);
/// Clients choose the exchange names, so at most this many answers are kept.
const KNOWN_MAX: usize = 16_384;
/// This much of a frame is left for the parts of a question that are not names.
const FRAME_RESERVE: usize = 256;

/// A vhost's session takes one question at a time, and is `None` until it is needed.
type SharedSession = Arc<tokio::sync::Mutex<Option<Session>>>;

pub struct ShimExchanges {
    context: Arc<Context>,
    known: Mutex<HashMap<Target, Known>>,
    sessions: Mutex<HashMap<Arc<str>, SharedSession>>,
    changed: watch::Sender<()>,
    is_poll_overdue: AtomicBool,
}

struct Known {
    /// The type is `None` if the shim has not answered.
    kind: Option<ExchangeType>,
    used_at: Instant,
}

impl ShimExchanges {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            known: Mutex::default(),
            sessions: Mutex::default(),
            changed: watch::Sender::default(),
            is_poll_overdue: AtomicBool::default(),
        }
    }

    /// Returns true if the broker has the shim. After a start or a lost connection this waits for a
    /// poll, but only once if the polls keep failing.
    pub async fn has_shim(&self) -> bool {
        let shim = &self.context.shim;
        if !shim.is_present() {
            let limit = match self.is_poll_overdue.load(Ordering::Relaxed) {
                true => Duration::ZERO,
                false => ANSWER_TIMEOUT,
            };
            let poll = timeout(limit, shim.await_recent_poll(POLL_AGE_MAX)).await;
            self.is_poll_overdue.store(poll.is_err(), Ordering::Relaxed);
        }
        shim.is_present()
    }

    /// Returns the outcome of the last question about an exchange, or `None` if there was none.
    pub fn last_answer(&self, target: &Target) -> Option<Option<ExchangeType>> {
        let mut known = self.known.lock();
        let known = known.get_mut(target)?;
        // The lack of an answer is not kept alive, so that the question is asked again.
        if known.kind.is_some() {
            known.used_at = Instant::now();
        }
        Some(known.kind)
    }

    /// Returns the exchange's type as it is now, or `None` if no shim answers.
    pub async fn ask_once(&self, target: &Target) -> Option<ExchangeType> {
        if !self.context.shim.is_present() {
            return None;
        }
        let names = std::slice::from_ref(&target.exchange);
        self.ask_in(&target.vhost, names).await?.first().copied()
    }

    /// Works like `ask_once`, and keeps the answer up to date for as long as it is in use.
    pub async fn ask(&self, target: &Target) -> Option<ExchangeType> {
        if !self.has_shim().await {
            return None;
        }
        let kind = self.ask_once(target).await;
        let (mut known, used_at) = (self.known.lock(), Instant::now());
        if known.len() >= KNOWN_MAX {
            known.clear();
            self.changed.send_replace(());
        }
        known.insert(target.clone(), Known { kind, used_at });
        kind
    }

    pub async fn has_shim_type(&self, target: &Target) -> bool {
        self.ask(target).await.is_some_and(ExchangeType::is_shim)
    }

    /// Drops the answer about an exchange that a client has changed.
    pub fn forget(&self, target: &Target) {
        if self.known.lock().remove(target).is_some() {
            self.changed.send_replace(());
        }
    }

    /// Returns a receiver that wakes when a connection has to read the answers again.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Repeats the questions whose answers are in use, so that no publish has to wait for that.
    pub async fn keep_refreshing(&self) {
        loop {
            sleep(REFRESH_PERIOD).await;
            let has_shim = self.context.shim.is_present();
            let (had_answers, by_vhost) = {
                let mut known = self.known.lock();
                let had_answers = !known.is_empty();
                known.retain(|_, it| has_shim && it.used_at.elapsed() < IDLE_TIMEOUT);
                let answered = known.iter().filter(|(_, it)| it.kind.is_some());
                let names = answered.map(|(it, _)| (it.vhost.clone(), it.exchange.clone()));
                (had_answers, names.into_group_map())
            };
            self.sessions
                .lock()
                .retain(|vhost, it| by_vhost.contains_key(vhost) || Arc::strong_count(it) > 1);
            let refreshes = by_vhost.iter().map(|(vhost, it)| self.refresh(vhost, it));
            join_all(refreshes).await;
            // The connections then read their answers again, which also shows which are in use.
            if had_answers {
                self.changed.send_replace(());
            }
        }
    }

    /// Leaves the last answers in place if the shim gives no new ones.
    async fn refresh(&self, vhost: &Arc<str>, names: &[Arc<str>]) {
        let kinds = self.ask_in(vhost, names).await.unwrap_or_default();
        let mut known = self.known.lock();
        for (name, kind) in names.iter().zip(kinds) {
            if let Some(known) = known.get_mut(&Target::new(vhost.clone(), name.clone())) {
                known.kind = Some(kind);
            }
        }
    }

    async fn ask_in(&self, vhost: &Arc<str>, names: &[Arc<str>]) -> Option<Vec<ExchangeType>> {
        if self.context.vhost_states.state(vhost) == Some(VhostState::Denied) {
            return None;
        }
        let shared = Arc::clone(self.sessions.lock().entry(vhost.clone()).or_default());
        let questions = async {
            let mut idle = shared.lock().await;
            // A session whose question fails or is abandoned is dropped, with the reply to come.
            let mut session = match idle.take() {
                Some(session) => session,
                None => {
                    let permit = self.context.control_connections.acquire(vhost).await?;
                    Session::open(&permit.connection).await?
                }
            };
            let names_max = (session.frame_max() - FRAME_RESERVE) / (SHORT_STRING_MAX + 2);
            let mut kinds = Vec::new();
            for names in names.chunks(names_max) {
                kinds.extend(session.exchange_types(names).await?);
            }
            // An answer that is missing may still come, and would pass for the next one.
            *idle = (kinds.len() == names.len()).then_some(session);
            Ok::<_, BrokerError>(kinds)
        };
        let kinds = timeout(ANSWER_TIMEOUT, questions).await.ok()?;
        let kinds = kinds.inspect_err(|error| tracing::debug!("cannot ask the shim: {error}"));
        kinds.ok().filter(|it| it.len() == names.len())
    }
}
