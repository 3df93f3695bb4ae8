//! This file holds an instance's copy of all the settings, which can be read without waiting.
//!
//! The store updates the copy before it answers a change. Instances that share a store each have a
//! copy, so a copy also knows whether it may be stale, and which version all the others have.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::setting::{EncodedSetting, Pause, ServedVhost, Setting, SettingKey, SettingKind};
use crate::message::Target;

#[derive(Debug, Default)]
pub struct Config {
    values: RwLock<BTreeMap<(SettingKind, Target), Bytes>>,
    changed: watch::Sender<()>,
    /// This number rises at each change of a policy.
    policy_version: AtomicU64,
    mark_removals: Mutex<HashMap<Target, Instant>>,
    /// The copy may be stale after this time. Only a shared store sets a time.
    current_until: Mutex<Option<Instant>>,
    versions: watch::Sender<Versions>,
}

/// A shared store counts the changes of its settings. The local store leaves both numbers at zero.
#[derive(Debug, Default)]
struct Versions {
    here: u64,
    /// Every instance has at least this version.
    everywhere: u64,
}

impl Config {
    /// The time at which a mark was removed is remembered for at least this long.
    pub const MARK_REMOVAL_RETENTION: Duration = Duration::from_secs(60);

    pub fn setting<S: Setting>(&self, key: &S::Key) -> Option<S> {
        S::decode(self.values.read().get(&(S::KIND, key.to_target()))?)
    }

    pub fn has<S: Setting>(&self, key: &S::Key) -> bool {
        self.setting::<S>(key).is_some()
    }

    /// Returns every setting of one type, in the order of the keys.
    pub fn settings<S: Setting>(&self) -> Vec<(S::Key, S)> {
        self.range(Target::everything().clone(), |_| true)
    }

    /// Returns the key of every setting of one type, in order.
    pub fn keys<S: Setting>(&self) -> impl Iterator<Item = S::Key> + use<S> {
        self.settings::<S>().into_iter().map(|(key, _)| key)
    }

    pub fn settings_in<S: Setting>(&self, vhost: &Arc<str>) -> Vec<(S::Key, S)> {
        self.range(vhost.to_target(), |target| target.vhost == *vhost)
    }

    /// Returns the vhosts that have a mark or a front, or that this store has served.
    pub fn vhosts(&self) -> BTreeSet<Arc<str>> {
        let values = self.values.read();
        let kinds = [SettingKind::Mark, SettingKind::Front, SettingKind::Vhost];
        let keys = values.keys().filter(|(kind, _)| kinds.contains(kind));
        keys.map(|(_, target)| target.vhost.clone()).collect()
    }

    pub fn has_served(&self, vhost: &Arc<str>) -> bool {
        self.has::<ServedVhost>(vhost)
    }

    /// Returns true if the target is paused, by itself or along with everything.
    pub fn is_paused(&self, target: &Target) -> bool {
        let values = self.values.read();
        // The pause of everything sorts first, so one lookup settles the usual case of no pause.
        let mut pauses = values.range((Pause::KIND, Target::everything().clone())..);
        pauses.next().is_some_and(|((kind, first), _)| {
            *kind == Pause::KIND
                && (first == Target::everything()
                    || values.contains_key(&(Pause::KIND, target.clone())))
        })
    }

    /// Returns when this instance last saw the target's mark removed, if that was recently.
    pub fn mark_removed_at(&self, target: &Target) -> Option<Instant> {
        self.mark_removals.lock().get(target).copied()
    }

    /// Returns a number that is another one after each change of a policy.
    pub fn policy_version(&self) -> u64 {
        self.policy_version.load(Ordering::Acquire)
    }

    /// Returns a receiver that wakes at every later change of a setting.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Returns false while another instance may have made a change that this copy lacks.
    pub fn is_current(&self) -> bool {
        let until = *self.current_until.lock();
        until.is_none_or(|until| Instant::now() < until)
    }

    /// Waits until every instance has what this copy has now, or the store becomes unavailable.
    pub async fn wait_until_propagated(&self) {
        let mut versions = self.versions.subscribe();
        let here = versions.borrow().here;
        let _ = versions.wait_for(|it| it.everywhere >= here).await;
    }

    /// The store calls this before it applies the changes that make up the version.
    pub(super) fn set_version(&self, here: u64) {
        self.versions.send_modify(|it| it.here = here);
    }

    pub(super) fn set_propagated_version(&self, everywhere: u64) {
        self.versions.send_modify(|it| it.everywhere = everywhere);
    }

    pub(super) fn set_current_until(&self, until: Instant) {
        *self.current_until.lock() = Some(until);
    }

    pub(super) fn encoded_keys(&self) -> Vec<(SettingKind, Target)> {
        self.values.read().keys().cloned().collect()
    }

    /// Takes a durable change into the copy. An ack counter is no setting, and is ignored.
    pub(super) fn apply(&self, setting: EncodedSetting) {
        if setting.kind == SettingKind::Acked {
            return;
        }
        if setting.kind == SettingKind::Mark && setting.value.is_none() {
            let mut removals = self.mark_removals.lock();
            if removals.len() == removals.capacity() {
                removals.retain(|_, at| at.elapsed() < Self::MARK_REMOVAL_RETENTION);
            }
            removals.insert(setting.target.clone(), Instant::now());
        }
        let (key, is_policy) = (
            (setting.kind, setting.target),
            setting.kind == SettingKind::Policy,
        );
        match setting.value {
            Some(value) => self.values.write().insert(key, value),
            None => self.values.write().remove(&key),
        };
        self.policy_version
            .fetch_add(is_policy.into(), Ordering::Release);
        self.changed.send_replace(());
    }

    /// Returns the settings of one type from `first` on, up to the first that is not `wanted`.
    fn range<S: Setting>(
        &self,
        first: Target,
        wanted: impl Fn(&Target) -> bool,
    ) -> Vec<(S::Key, S)> {
        let values = self.values.read();
        values
            .range((S::KIND, first)..)
            .take_while(|((kind, target), _)| *kind == S::KIND && wanted(target))
            .filter_map(|((_, key), value)| Some((S::Key::from_target(key), S::decode(value)?)))
            .collect()
    }
}
