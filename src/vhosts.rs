//! Tracks which vhosts the sidecar serves, and why it cannot serve the others.
//!
//! A served vhost has all of xdelay's queues and gauges. A vhost is served if a flag names it, or
//! if xdelay's broker user has rights there and a gateway client, a mark or a message leads to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VhostState {
    /// The first attempt to serve the vhost has not ended.
    Starting,
    /// xdelay's queues exist in the vhost, and the store has the marks and fronts that the broker
    /// knows of.
    Ready,
    /// The vhost has to be served, but the broker refuses a request, or another store serves the
    /// vhost.
    Impaired,
    /// xdelay's user has no rights in the vhost, and the store has no mark or front in it.
    Denied,
    /// The broker has no such vhost.
    Missing,
}

#[derive(Debug, Default)]
pub struct VhostStates {
    states: watch::Sender<BTreeMap<Arc<str>, VhostState>>,
    /// This set holds the vhosts that have been requested again since they were denied.
    requested_again: Mutex<BTreeSet<Arc<str>>>,
}

impl VhostState {
    pub fn is_served(self) -> bool {
        matches!(self, Self::Ready | Self::Impaired)
    }
}

impl VhostStates {
    pub fn state(&self, vhost: &str) -> Option<VhostState> {
        self.states.borrow().get(vhost).copied()
    }

    pub fn matching(&self, wanted: impl Fn(VhostState) -> bool) -> Vec<Arc<str>> {
        let states = self.states.borrow();
        let matching = states.iter().filter(|(_, state)| wanted(**state));
        matching.map(|(vhost, _)| vhost.clone()).collect()
    }

    /// Requests that a vhost be served, if the vhost is new or its last attempt ended in
    /// `again_after`.
    pub fn request(&self, vhost: &Arc<str>, again_after: Option<VhostState>) {
        self.states.send_if_modified(|states| {
            let state = states.get(vhost).copied();
            let starts = state.is_none() || state == again_after;
            if starts {
                states.insert(vhost.clone(), VhostState::Starting);
            } else if state == Some(VhostState::Denied) {
                self.requested_again.lock().insert(vhost.clone());
            }
            starts
        });
    }

    pub fn set(&self, vhost: &Arc<str>, state: VhostState) {
        self.states
            .send_if_modified(|states| states.insert(vhost.clone(), state) != Some(state));
    }

    /// Forgets the vhosts whose attempt ended in `failure`, so that the next request starts a new
    /// attempt. A denied vhost that was requested again in the meantime gets its new attempt at
    /// once.
    pub fn forget(&self, failure: VhostState) {
        self.states
            .send_modify(|states| states.retain(|_, state| *state != failure));
        let requested = std::mem::take(&mut *self.requested_again.lock());
        requested.iter().for_each(|vhost| self.request(vhost, None));
    }

    /// Waits for the end of the first attempt to serve a vhost.
    pub async fn await_start(&self, vhost: &str) {
        let mut states = self.states.subscribe();
        let _ = states
            .wait_for(|it| it.get(vhost) != Some(&VhostState::Starting))
            .await;
    }

    /// Returns a receiver that is notified of every later change to any vhost's state.
    pub fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.states.subscribe()
    }
}
