//! Finding out whether an exchange is a delayed one when the store has no mark for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{REMEMBERED_MAX, Runner, Stop};
use crate::broker::{Fault, Link, Probe, marks, topology};
use crate::gateway::Gateway;
use crate::gateway::marking::{self, Exchange, Found, Marking};
use crate::gateway::marks::{Purpose, Source};
use crate::gateway::session::{Outcome, Question};
use crate::message::Target;
use crate::store::Setting;
use crate::vhosts::State;

const PAUSE: Duration = Duration::from_millis(10);
/// After this long a look-up fails, and a declare goes on without the broker's mark.
const BROKER_MARK_TIMEOUT: Duration = Duration::from_secs(5);
/// A client goes on after this long, even if its vhost's queues are not there yet.
const VHOST_START_TIMEOUT: Duration = Duration::from_secs(10);

/// An exchange, as one client's connection reaches it.
pub(super) struct ClientsExchange<'a> {
    pub runner: &'a Runner<'a>,
    pub target: &'a Target,
    /// The publish that waits. If the exchange is missing, it gets the broker's own refusal.
    pub publish: Option<Probe>,
    /// Without a client, xdelay's own user asks whether the exchange exists.
    pub has_client: bool,
}

impl Runner<'_> {
    pub(super) fn exchange<'a>(&'a self, target: &'a Target) -> ClientsExchange<'a> {
        ClientsExchange {
            runner: self,
            target,
            publish: None,
            has_client: true,
        }
    }

    pub(super) async fn look_up(
        &self,
        target: &Target,
        publish: Option<Probe>,
    ) -> Result<Outcome, Stop> {
        let exchange = ClientsExchange {
            publish,
            ..self.exchange(target)
        };
        let marking = self.gateway.marking(target);
        Ok(match marking.look_up(&exchange).await? {
            Found::Delayed | Found::Ordinary => Outcome::MarksAreCurrent,
            Found::Missing => Outcome::Pass,
        })
    }
}

impl ClientsExchange<'_> {
    pub(super) async fn on_broker<T>(
        &self,
        call: impl AsyncFnOnce(&Link, &str) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let call = async {
            let controls = &self.runner.gateway.context.controls;
            let turn = controls.turn(&self.target.vhost).await?;
            call(&turn.link, &self.target.exchange).await
        };
        let answer = tokio::time::timeout(BROKER_MARK_TIMEOUT, call).await;
        answer.unwrap_or_else(|_| Err(Fault::Lost("the broker did not answer in time".into())))
    }
}

impl Exchange for ClientsExchange<'_> {
    type Error = Stop;

    fn mark(&self) -> Option<Bytes> {
        self.runner.gateway.setting(Setting::Mark, self.target)
    }

    fn unmarked_at(&self) -> Option<Instant> {
        let store = &self.runner.gateway.context.store;
        store.settings().unmarked_at(self.target)
    }

    fn is_store_shared(&self) -> bool {
        self.runner.gateway.context.store.is_shared()
    }

    async fn set_mark(&self, mark: Option<Bytes>) -> Result<(), Stop> {
        let gateway = self.runner.gateway;
        Ok(gateway.set(Setting::Mark, self.target, mark).await?)
    }

    async fn exists(&self) -> Result<bool, Stop> {
        match self.publish.clone() {
            Some(probe) => self.runner.ask(Question::Publishes(vec![probe])).await?,
            None if !self.has_client => {
                return Ok(self.on_broker(topology::has_exchange).await != Ok(false));
            }
            None => return Ok(self.runner.exists(self.target).await != Ok(false)),
        }
        Ok(true)
    }

    async fn has_broker_mark(&self) -> Result<bool, Stop> {
        let gateway = self.runner.gateway;
        gateway.serve_vhost(&self.target.vhost).await;
        if gateway.context.served.state(&self.target.vhost) == Some(State::Denied) {
            return Ok(false);
        }
        let context = &gateway.context;
        match self.on_broker(marks::exists).await {
            // Where xdelay's user has no rights, it has put no marks.
            Err(Fault::Channel(_)) => Ok(false),
            Err(Fault::Connection(close)) if close.refuses_vhost() => Ok(false),
            // A store that has served the vhost has learned the marks that the broker listed.
            Err(_) if context.store.settings().has_served(&self.target.vhost) => Ok(false),
            Err(fault) => Err(Fault::Lost(fault.to_string()).into()),
            Ok(exists) => Ok(exists),
        }
    }

    async fn set_broker_mark(&self, is_marked: bool) {
        let outcome = match is_marked {
            true => self.on_broker(marks::put).await,
            false => self.on_broker(marks::remove).await,
        };
        if let Err(fault) = outcome {
            let (vhost, exchange) = (&*self.target.vhost, &*self.target.exchange);
            tracing::warn!(
                vhost,
                exchange,
                "cannot change the broker's mark of a delayed exchange: {fault}"
            );
        }
    }

    async fn pause(&self) {
        tokio::time::sleep(PAUSE).await;
    }
}

impl Source for Gateway {
    fn is_marked(&self, target: &Target) -> bool {
        self.setting(Setting::Mark, target).is_some()
    }

    fn needs_lookup(&self, target: &Target, purpose: Purpose) -> bool {
        let context = &self.context;
        let unmarked_at = context.store.settings().unmarked_at(target);
        let has_all_marks = match context.served.state(&target.vhost) {
            Some(State::Ready) => context.store.settings().has_served(&target.vhost),
            Some(State::Denied) => true,
            _ => false,
        };
        // The broker logs an error for each look-up, and ordinary exchanges are bound to often.
        let is_needless = purpose == Purpose::Bind
            && has_all_marks
            && !(context.store.is_shared() && marking::is_recent(unmarked_at));
        !is_needless && !self.marking(target).is_known_ordinary(unmarked_at)
    }
}

impl Gateway {
    /// Waits until a client's vhost has xdelay's queues, and the store has the broker's marks.
    pub(super) async fn serve_vhost(&self, vhost: &Arc<str>) {
        let served = &self.context.served;
        served.request(vhost, Some(State::Missing));
        if !self.context.store.settings().has_served(vhost) {
            let _ = tokio::time::timeout(VHOST_START_TIMEOUT, served.await_start(vhost)).await;
        }
    }

    pub(super) fn marking(&self, target: &Target) -> Arc<Marking> {
        let mut markings = self.memory.markings.lock();
        if let Some(marking) = markings.get(target) {
            return marking.clone();
        }
        if markings.len() >= REMEMBERED_MAX {
            markings.retain(|_, marking| Arc::strong_count(marking) > 1);
        }
        markings.entry(target.clone()).or_default().clone()
    }
}
