//! Small durable facts about targets, all of which a store mirrors in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::message::{Receipt, Target};

/// Stored by number: new kinds go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum SettingKind {
    /// The exchange is a delayed one. The value is its routing type, or empty if that is unknown.
    Mark,
    /// Nothing is released to the target. See [`Target::everything`].
    Pause,
    /// The exchange has a front. The value is empty, or [`Config::FRONT_FOR_BINDINGS`].
    Front,
    /// How far the broker is known to have the acks of one reader of its queues. It may deliver a
    /// later message again, which would undo a cancel. See [`acked`].
    Acked,
    /// This store has served the vhost. The exchange is empty.
    Vhost,
    /// A client has declared the delayed exchange as auto-delete. The value is empty.
    AutoDelete,
    /// The broker has had no such vhost since this time. The exchange is empty.
    MissingVhost,
}

/// The key and value of a [`SettingKind::Acked`] that covers the receipts up to this one.
pub fn acked(vhost: &Arc<str>, receipt: Receipt) -> (Target, Bytes) {
    let reader = Target::new(vhost.clone(), format!("{:016x}", receipt.origin));
    (reader, receipt.number.to_be_bytes().to_vec().into())
}

#[derive(Debug, Default)]
pub struct Config {
    values: watch::Sender<BTreeMap<(SettingKind, Target), Bytes>>,
    configuration: watch::Sender<()>,
    /// When each mark was last removed, for at least [`Self::MARK_REMOVAL_RETENTION`].
    mark_removals: Mutex<HashMap<Target, Instant>>,
    /// Only a shared store sets it.
    current_until: Mutex<Option<Instant>>,
    versions: watch::Sender<Versions>,
}

/// Of a shared store's settings.
#[derive(Debug, Default)]
struct Versions {
    here: u64,
    everywhere: u64,
}

impl Config {
    /// The gateway made the front for bindings, so no queue is known to dead-letter to it.
    pub const FRONT_FOR_BINDINGS: Bytes = Bytes::from_static(b"bindings");
    pub const MARK_REMOVAL_RETENTION: Duration = Duration::from_secs(60);

    pub fn get(&self, setting: SettingKind, target: &Target) -> Option<Bytes> {
        self.values
            .borrow()
            .get(&(setting, target.clone()))
            .cloned()
    }

    pub fn all(&self, setting: SettingKind) -> Vec<(Target, Bytes)> {
        self.range(setting, Target::everything().clone(), |_| true)
    }

    pub fn in_vhost(&self, setting: SettingKind, vhost: &Arc<str>) -> Vec<(Target, Bytes)> {
        self.range(setting, Target::new(vhost.clone(), ""), |it| {
            it.vhost == *vhost
        })
    }

    /// The vhosts that have a mark or a front, or that this store has served.
    pub fn vhosts(&self) -> BTreeSet<Arc<str>> {
        let values = self.values.borrow();
        let kinds = [SettingKind::Mark, SettingKind::Front, SettingKind::Vhost];
        let keys = values.keys().filter(|(kind, _)| kinds.contains(kind));
        keys.map(|(_, target)| target.vhost.clone()).collect()
    }

    pub fn has_served(&self, vhost: &Arc<str>) -> bool {
        self.get(SettingKind::Vhost, &Target::new(vhost.clone(), ""))
            .is_some()
    }

    pub fn mark_removed_at(&self, target: &Target) -> Option<Instant> {
        self.mark_removals.lock().get(target).copied()
    }

    pub fn is_paused(&self, target: &Target) -> bool {
        let settings = self.values.borrow();
        let mut paused = settings.range((SettingKind::Pause, Target::everything().clone())..);
        // The pause of everything sorts first.
        paused.next().is_some_and(|((kind, first), _)| {
            *kind == SettingKind::Pause
                && (first == Target::everything()
                    || settings.contains_key(&(SettingKind::Pause, target.clone())))
        })
    }

    pub fn is_unacked(&self, vhost: &Arc<str>, receipt: Receipt) -> bool {
        let (reader, needed) = acked(vhost, receipt);
        self.get(SettingKind::Acked, &reader)
            .is_some_and(|known| known < needed)
    }

    /// Wakes at every change from now on.
    pub fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.values.subscribe()
    }

    /// Wakes at every change from now on, but for those of [`SettingKind::Acked`], which are frequent.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.configuration.subscribe()
    }

    /// False while another instance may have made a change that this one has not heard of.
    pub fn is_current(&self) -> bool {
        self.current_until
            .lock()
            .is_none_or(|until| Instant::now() < until)
    }

    /// Waits until every instance has what this one has now, or this one has lost the store.
    pub async fn wait_until_propagated(&self) {
        let mut versions = self.versions.subscribe();
        let here = versions.borrow().here;
        let _ = versions.wait_for(|it| it.everywhere >= here).await;
    }

    /// Comes ahead of the changes that make up the version.
    pub(super) fn set_version(&self, here: u64) {
        self.versions.send_modify(|it| it.here = here);
    }

    pub(super) fn set_propagated_version(&self, everywhere: u64) {
        self.versions.send_modify(|it| it.everywhere = everywhere);
    }

    pub(super) fn set_current_until(&self, until: Instant) {
        *self.current_until.lock() = Some(until);
    }

    pub(super) fn keys(&self) -> Vec<(SettingKind, Target)> {
        self.values.borrow().keys().cloned().collect()
    }

    pub(super) fn apply(&self, setting: SettingKind, target: Target, value: Option<Bytes>) {
        if setting == SettingKind::Mark && value.is_none() {
            let mut unmarked = self.mark_removals.lock();
            if unmarked.len() == unmarked.capacity() {
                unmarked.retain(|_, at| at.elapsed() < Self::MARK_REMOVAL_RETENTION);
            }
            unmarked.insert(target.clone(), Instant::now());
        }
        self.values.send_modify(|settings| {
            match value {
                Some(value) => settings.insert((setting, target), value),
                None => settings.remove(&(setting, target)),
            };
        });
        if setting != SettingKind::Acked {
            self.configuration.send_replace(());
        }
    }

    /// The values of one setting, from `first` on and for as long as their targets are `wanted`.
    fn range(
        &self,
        setting: SettingKind,
        first: Target,
        wanted: impl Fn(&Target) -> bool,
    ) -> Vec<(Target, Bytes)> {
        self.values
            .borrow()
            .range((setting, first)..)
            .take_while(|((kind, target), _)| *kind == setting && wanted(target))
            .map(|((_, target), value)| (target.clone(), value.clone()))
            .collect()
    }
}
