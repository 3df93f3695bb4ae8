//! Small durable facts about targets, all of which a store mirrors in memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::message::{Receipt, Target};

/// Stored by number: new kinds go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Setting {
    /// The exchange is a delayed one. The value is its routing type.
    Mark,
    /// Nothing is released to the target. See [`Target::everything`].
    Pause,
    /// The exchange has a front that the gateway made.
    Front,
    /// How far the broker is known to have the acks of one reader of its queues. It may deliver a
    /// later message again, which would undo a cancel. See [`acked`].
    Acked,
}

/// The key and value of a [`Setting::Acked`] that covers the receipts up to this one.
pub fn acked(vhost: &Arc<str>, receipt: Receipt) -> (Target, Bytes) {
    let reader = Target::new(vhost.clone(), format!("{:016x}", receipt.origin));
    (reader, receipt.number.to_be_bytes().to_vec().into())
}

#[derive(Debug, Default)]
pub struct Settings {
    values: watch::Sender<BTreeMap<(Setting, Target), Bytes>>,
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

impl Settings {
    pub fn get(&self, setting: Setting, target: &Target) -> Option<Bytes> {
        self.values
            .borrow()
            .get(&(setting, target.clone()))
            .cloned()
    }

    pub fn all(&self, setting: Setting) -> Vec<(Target, Bytes)> {
        let first = (setting, Target::everything().clone());
        (self.values.borrow().range(first..))
            .take_while(|((kind, _), _)| *kind == setting)
            .map(|((_, target), value)| (target.clone(), value.clone()))
            .collect()
    }

    pub fn is_paused(&self, target: &Target) -> bool {
        let settings = self.values.borrow();
        let mut paused = settings.range((Setting::Pause, Target::everything().clone())..);
        // The pause of everything sorts first.
        paused.next().is_some_and(|((kind, first), _)| {
            *kind == Setting::Pause
                && (first == Target::everything()
                    || settings.contains_key(&(Setting::Pause, target.clone())))
        })
    }

    pub fn is_unacked(&self, vhost: &Arc<str>, receipt: Receipt) -> bool {
        let (reader, needed) = acked(vhost, receipt);
        (self.get(Setting::Acked, &reader)).is_some_and(|known| known < needed)
    }

    /// Wakes at every change from now on.
    pub fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.values.subscribe()
    }

    /// False while another instance may have made a change that this one has not heard of.
    pub fn is_current(&self) -> bool {
        (self.current_until.lock()).is_none_or(|until| Instant::now() < until)
    }

    /// Waits until every instance has what this one has now, or this one has lost the store.
    pub async fn spread(&self) {
        let mut versions = self.versions.subscribe();
        let here = versions.borrow().here;
        let _ = versions.wait_for(|it| it.everywhere >= here).await;
    }

    /// Comes ahead of the changes that make up the version.
    pub(super) fn note_version(&self, here: u64) {
        self.versions.send_modify(|it| it.here = here);
    }

    pub(super) fn note_spread(&self, everywhere: u64) {
        self.versions.send_modify(|it| it.everywhere = everywhere);
    }

    pub(super) fn vouch(&self, until: Instant) {
        *self.current_until.lock() = Some(until);
    }

    pub(super) fn keys(&self) -> Vec<(Setting, Target)> {
        self.values.borrow().keys().cloned().collect()
    }

    pub(super) fn apply(&self, setting: Setting, target: Target, value: Option<Bytes>) {
        self.values.send_modify(|settings| {
            match value {
                Some(value) => settings.insert((setting, target), value),
                None => settings.remove(&(setting, target)),
            };
        });
    }
}
