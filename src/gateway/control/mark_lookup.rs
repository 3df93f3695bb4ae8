//! Looks up whether an exchange is delayed when the store has no mark for it, and connects the mark
//! protocol to the real store and broker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::error::TaskError;
use super::mark_protocol::{self, ExchangeAccess, ExchangeKind};
use super::runner::TaskRunner;
use super::shared_state::Control;
use crate::broker::{BrokerError, Connection, DryRun, marks, topology};
use crate::gateway::mark_cache::{LookupReason, MarkLookup, PublishTerms};
use crate::gateway::session::{ControlRequest, TaskOutcome};
use crate::message::{Invalid, Target};
use crate::names;
use crate::shim::answer::ExchangeType;
use crate::store::{DefaultDelay, Mark};
use crate::vhosts::VhostState;

const LOOKUP_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// After this long without the broker's reply, a lookup fails, and a declare continues without the
/// broker's mark.
const BROKER_MARK_TIMEOUT: Duration = Duration::from_secs(5);
/// A client's login continues after this long, even if xdelay's queues do not exist in its vhost
/// yet.
const VHOST_START_TIMEOUT: Duration = Duration::from_secs(10);

/// This type gives the mark protocol access to one exchange in the real store and on the real
/// broker.
pub(super) struct LiveExchange<'a> {
    pub control: &'a Control,
    pub target: &'a Target,
    pub existence_check: ExistenceCheck<'a>,
}

/// The broker can be asked in these ways whether an exchange exists.
pub(super) enum ExistenceCheck<'a> {
    /// The client's user declares the exchange passively.
    PassiveDeclare(&'a TaskRunner<'a>),
    /// The client's user makes a dry run of the publish that waits for the lookup. If the exchange
    /// is missing, the client gets the broker's own refusal.
    DryRun(&'a TaskRunner<'a>, DryRun),
    /// No client is involved, so xdelay's own user asks.
    OwnUser,
}

impl TaskRunner<'_> {
    pub(super) fn live_exchange<'a>(&'a self, target: &'a Target) -> LiveExchange<'a> {
        LiveExchange {
            control: self.control,
            target,
            existence_check: ExistenceCheck::PassiveDeclare(self),
        }
    }

    pub(super) async fn look_up(
        &self,
        target: &Target,
        publish: Option<DryRun>,
    ) -> Result<TaskOutcome, TaskError> {
        let control = self.control;
        if control.shim_exchanges.has_shim_type(target).await
            || control.is_known_ordinary(target)
            || control.discover_mark(target).await?
        {
            return Ok(TaskOutcome::MarksAreCurrent);
        }
        if publish.is_none() && control.has_all_marks(target) && !control.is_marked(target) {
            return Ok(TaskOutcome::Forward);
        }
        let mut exchange = self.live_exchange(target);
        if let Some(dry_run) = publish {
            exchange.existence_check = ExistenceCheck::DryRun(self, dry_run);
        }
        let protocol = self.control.mark_protocol(target);
        Ok(match protocol.look_up(&exchange).await? {
            ExchangeKind::Delayed | ExchangeKind::Ordinary => TaskOutcome::MarksAreCurrent,
            ExchangeKind::Missing => TaskOutcome::Forward,
        })
    }
}

impl LiveExchange<'_> {
    pub(super) async fn on_broker<T>(
        &self,
        call: impl AsyncFnOnce(&Connection, &str) -> Result<T, BrokerError>,
    ) -> Result<T, BrokerError> {
        let call = async {
            let controls = &self.control.context.control_connections;
            let guard = controls.acquire(&self.target.vhost).await?;
            call(&guard.connection, &self.target.exchange).await
        };
        let reply = tokio::time::timeout(BROKER_MARK_TIMEOUT, call).await;
        reply.unwrap_or_else(|_| {
            Err(BrokerError::Lost(
                "the broker did not answer in time".into(),
            ))
        })
    }
}

impl ExchangeAccess for LiveExchange<'_> {
    type Error = TaskError;

    fn mark(&self) -> Option<Bytes> {
        self.control.routing_type(self.target)
    }

    fn unmarked_at(&self) -> Option<Instant> {
        self.control.config().mark_removed_at(self.target)
    }

    fn is_store_shared(&self) -> bool {
        self.control.context.store.is_shared()
    }

    async fn set_mark(&self, mark: Option<Bytes>) -> Result<(), TaskError> {
        let mark = mark.map(|routing_type| Mark { routing_type });
        Ok(self.control.set(self.target, mark).await?)
    }

    async fn exists(&self) -> Result<bool, TaskError> {
        Ok(match &self.existence_check {
            ExistenceCheck::PassiveDeclare(runner) => runner.exists(self.target).await != Ok(false),
            ExistenceCheck::DryRun(runner, dry_run) => {
                let request = ControlRequest::DryRun(vec![dry_run.clone()]);
                runner.ask(request).await.map(|()| true)?
            }
            ExistenceCheck::OwnUser => self.on_broker(topology::has_exchange).await != Ok(false),
        })
    }

    async fn has_broker_mark(&self) -> Result<bool, TaskError> {
        let (control, vhost) = (self.control, &self.target.vhost);
        control.serve_vhost(vhost).await;
        if control.context.vhost_states.state(vhost) == Some(VhostState::Denied) {
            return Ok(false);
        }
        // The shim answers without the error that the broker logs for a missing exchange.
        let (shim, mark) = (&control.shim_exchanges, names::mark(&self.target.exchange));
        if let Some(kind) = shim.ask_once(&Target::new(vhost.clone(), mark)).await {
            return Ok(kind != ExchangeType::Missing);
        }
        match self.on_broker(marks::exists).await {
            // xdelay cannot have set a mark where its user has no permissions.
            Err(BrokerError::ChannelClosed(_)) => Ok(false),
            Err(BrokerError::ConnectionClosed(close)) if close.is_vhost_refused() => Ok(false),
            // A store that has served the vhost has already copied the marks that the broker
            // listed.
            Err(_) if control.config().has_served(vhost) => Ok(false),
            Err(error) => Err(BrokerError::Lost(error.to_string()).into()),
            Ok(exists) => Ok(exists),
        }
    }

    async fn set_broker_mark(&self, is_marked: bool) {
        let outcome = match is_marked {
            true => self.on_broker(marks::declare).await,
            false => self.on_broker(marks::remove).await,
        };
        if let Err(error) = outcome {
            let (vhost, exchange) = (&*self.target.vhost, &*self.target.exchange);
            tracing::warn!(
                vhost,
                exchange,
                "cannot change the broker's mark of a delayed exchange: {error}"
            );
        }
    }

    async fn pause(&self) {
        tokio::time::sleep(LOOKUP_POLL_INTERVAL).await;
    }
}

impl MarkLookup for Control {
    fn is_marked(&self, target: &Target) -> bool {
        self.config().has::<Mark>(target)
    }

    fn is_shim_exchange(&self, target: &Target) -> bool {
        self.shim_exchanges.last_answer(target) == Some(Some(ExchangeType::Shim))
    }

    fn terms(&self, target: &Target) -> PublishTerms {
        let policy = self.context.policies.for_exchange(target);
        let default = self.config().setting::<DefaultDelay>(target);
        PublishTerms {
            delay_limits: policy.delay_limits,
            default_delay_ms: default.map(|it| it.delay_ms),
            max_bytes: policy.max_bytes,
        }
    }

    fn admit(&self, target: &Target, max_bytes: u64, bytes: u64) -> Result<(), Invalid> {
        let quotas = &self.context.quotas;
        quotas
            .check(target, max_bytes, 0)
            .map(|()| quotas.add(target, bytes))
    }

    fn needs_lookup(&self, target: &Target, reason: LookupReason) -> bool {
        let (context, is_publish) = (&self.context, reason == LookupReason::Publish);
        match self.shim_exchanges.last_answer(target) {
            // The connection's cache is out of date, and the lookup empties it.
            Some(Some(ExchangeType::Shim)) => return is_publish,
            Some(Some(ExchangeType::Unwritable)) => return false,
            None if is_publish && context.shim.is_present() => return true,
            _ => {}
        }
        // A bind skips the lookup when it safely can, because the broker logs an error for each
        // lookup, and binds to ordinary exchanges are frequent.
        let is_needless = !is_publish && context.management.is_none() && self.has_all_marks(target);
        !is_needless && !self.is_known_ordinary(target)
    }
}

impl Control {
    /// Returns the routing type in the exchange's mark, or `None` if the exchange has no mark.
    pub(super) fn routing_type(&self, target: &Target) -> Option<Bytes> {
        Some(self.config().setting::<Mark>(target)?.routing_type)
    }

    /// Returns true if the store would have the exchange's mark if the broker or another instance
    /// had one.
    fn has_all_marks(&self, target: &Target) -> bool {
        let (context, unmarked_at) = (&self.context, self.config().mark_removed_at(target));
        let has_copied_marks = match context.vhost_states.state(&target.vhost) {
            Some(VhostState::Ready) => self.config().has_served(&target.vhost),
            Some(VhostState::Denied) => true,
            _ => false,
        };
        has_copied_marks && !(context.store.is_shared() && mark_protocol::is_recent(unmarked_at))
    }

    fn is_known_ordinary(&self, target: &Target) -> bool {
        let unmarked_at = self.config().mark_removed_at(target);
        self.mark_protocol(target).is_known_ordinary(unmarked_at)
    }

    /// Waits until a client's vhost has xdelay's queues, and the store has the broker's marks.
    pub(super) async fn serve_vhost(&self, vhost: &Arc<str>) {
        let vhosts = &self.context.vhost_states;
        vhosts.request(vhost, Some(VhostState::Missing));
        if !self.config().has_served(vhost) {
            let _ = tokio::time::timeout(VHOST_START_TIMEOUT, vhosts.await_start(vhost)).await;
        }
    }
}
