//! The vhosts that the sidecar serves.
//!
//! A served vhost has all of xdelay's queues and gauges. A vhost is served if a flag names it, or
//! if xdelay's broker user has rights there and a gateway client, a mark or a message leads to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The first attempt to serve it has not ended.
    Starting,
    /// Its queues exist, and the store has the marks and fronts that the broker knows of.
    Ready,
    /// It has to be served, but the broker refuses something, or another store serves it.
    Impaired,
    /// xdelay's user has no rights there, and the store has no mark or front in it.
    Denied,
    /// The broker has no such vhost.
    Missing,
}

#[derive(Debug, Default)]
pub struct Vhosts(watch::Sender<BTreeMap<Arc<str>, State>>);

impl State {
    pub fn is_served(self) -> bool {
        matches!(self, Self::Ready | Self::Impaired)
    }
}

impl Vhosts {
    pub fn state(&self, vhost: &str) -> Option<State> {
        self.0.borrow().get(vhost).copied()
    }

    pub fn matching(&self, wanted: impl Fn(State) -> bool) -> Vec<Arc<str>> {
        let states = self.0.borrow();
        let matching = states.iter().filter(|(_, state)| wanted(**state));
        matching.map(|(vhost, _)| vhost.clone()).collect()
    }

    /// Asks for a vhost to be served, if it is new or its last attempt ended in `again_after`.
    pub fn request(&self, vhost: &Arc<str>, again_after: Option<State>) {
        self.0.send_if_modified(|states| {
            let state = states.get(vhost).copied();
            let starts = state.is_none() || state == again_after;
            if starts {
                states.insert(vhost.clone(), State::Starting);
            }
            starts
        });
    }

    pub fn set(&self, vhost: &Arc<str>, state: State) {
        (self.0).send_if_modified(|states| states.insert(vhost.clone(), state) != Some(state));
    }

    /// Forgets the attempts that failed, so that the next request starts another.
    pub fn forget_failures(&self) {
        self.0.send_if_modified(|states| {
            states.retain(|_, state| !matches!(state, State::Denied | State::Missing));
            false
        });
    }

    /// Waits for the end of the first attempt to serve a vhost.
    pub async fn await_start(&self, vhost: &str) {
        let mut states = self.0.subscribe();
        let _ = (states.wait_for(|it| it.get(vhost) != Some(&State::Starting))).await;
    }

    /// Wakes at every change from now on.
    pub fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.0.subscribe()
    }
}
