//! Holds what the control tasks of all connections share: their caches, and their access to the
//! store and the broker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use globset::GlobSet;
use parking_lot::Mutex;

use super::mark_protocol::MarkProtocol;
use super::shim_exchanges::ShimExchanges;
use crate::broker::{BrokerError, Channel};
use crate::context::Context;
use crate::message::Target;
use crate::store::{Command, Config, Health, Setting, StoreError};

/// Clients choose the exchange names, so each cache holds at most this many.
const CACHED_MAX: usize = 16_384;

pub struct Control {
    pub(super) context: Arc<Context>,
    /// Exchanges that match these patterns are delayed without a mark.
    pub(super) delayed_exchanges: Arc<GlobSet>,
    /// These exchanges have a front in every vhost that a flag names.
    pub(super) fronts: Vec<String>,
    pub(super) caches: ControlCaches,
    pub shim_exchanges: ShimExchanges,
}

/// These caches hold what the control tasks of all connections have learned from the broker.
#[derive(Default)]
pub struct ControlCaches {
    /// This cache says whether each exchange had the plugin's type, as a check or a client's
    /// declare showed.
    pub plugins: TtlCache<bool>,
    /// This cache records when a check, rather than a client's declare, last showed an exchange's
    /// type.
    pub plugin_checks: TtlCache<()>,
    mark_protocols: Mutex<HashMap<Target, Arc<MarkProtocol>>>,
}

#[derive(Default)]
pub struct TtlCache<T>(Mutex<HashMap<Target, (T, Instant)>>);

impl Control {
    pub fn new(
        context: Arc<Context>,
        delayed_exchanges: Arc<GlobSet>,
        fronts: Vec<String>,
    ) -> Arc<Self> {
        Arc::new(Self {
            shim_exchanges: ShimExchanges::new(context.clone()),
            context,
            delayed_exchanges,
            fronts,
            caches: ControlCaches::default(),
        })
    }

    /// Opens a channel as xdelay's own user. The channel may be kept for seconds, so it does not
    /// keep the vhost's control connection locked.
    pub(super) async fn own_channel(&self, target: &Target) -> Result<Channel, BrokerError> {
        let guard = self
            .context
            .control_connections
            .acquire(&target.vhost)
            .await?;
        guard.connection.channel().await
    }

    pub(super) fn mark_protocol(&self, target: &Target) -> Arc<MarkProtocol> {
        let mut protocols = self.caches.mark_protocols.lock();
        if let Some(protocol) = protocols.get(target) {
            return protocol.clone();
        }
        if protocols.len() >= CACHED_MAX {
            protocols.retain(|_, protocol| Arc::strong_count(protocol) > 1);
        }
        protocols.entry(target.clone()).or_default().clone()
    }

    pub(super) fn config(&self) -> &Config {
        self.context.store.config()
    }

    /// Changes a setting durably, and waits while the store is unavailable.
    pub(super) async fn set<S: Setting + PartialEq>(
        &self,
        key: &S::Key,
        value: Option<S>,
    ) -> Result<(), StoreError> {
        let store = &self.context.store;
        if store.config().setting(key) == value {
            // Another task made this change, which may not have reached every instance yet.
            store.config().wait_until_propagated().await;
            return Ok(());
        }
        let _ = store
            .health()
            .wait_for(|it| !matches!(it, Health::Unavailable(_)))
            .await;
        let set = Command::set_or_clear(key, value);
        store.submit(vec![set]).await.map(drop)
    }
}

impl<T: Copy> TtlCache<T> {
    pub(super) fn get(&self, target: &Target, ttl: Duration) -> Option<T> {
        let (value, at) = *self.0.lock().get(target)?;
        (at.elapsed() <= ttl).then_some(value)
    }

    pub(super) fn set(&self, target: &Target, value: T) {
        let mut known = self.0.lock();
        if known.len() >= CACHED_MAX {
            known.clear();
        }
        known.insert(target.clone(), (value, Instant::now()));
    }
}
