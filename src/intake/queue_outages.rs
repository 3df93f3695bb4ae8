//! Records which queues of a vhost have crashed or have no majority.
//!
//! The reader avoids such a queue, because a request to it would block the channel for all queues.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use tokio::sync::watch;

use crate::broker::{BrokerError, Negotiated};
use crate::names;

#[derive(Default)]
pub struct QueueOutages {
    down: watch::Sender<BTreeSet<String>>,
    /// This is what the reader's last connection negotiated. No queue is checked before the reader
    /// has connected.
    negotiated: watch::Sender<Option<Arc<Negotiated>>>,
}

impl QueueOutages {
    pub fn on_connect(&self, negotiated: &Arc<Negotiated>) {
        self.negotiated.send_replace(Some(negotiated.clone()));
    }

    pub fn connects(&self) -> watch::Receiver<Option<Arc<Negotiated>>> {
        self.negotiated.subscribe()
    }

    pub fn is_down(&self, queue: &str) -> bool {
        self.down.borrow().contains(queue)
    }

    /// Records whether a queue is down, and returns true if that is a change.
    pub fn set(&self, queue: &str, is_down: bool) -> bool {
        self.down.send_if_modified(|down| match is_down {
            true => down.insert(queue.into()),
            false => down.remove(queue),
        })
    }

    pub fn changes(&self) -> watch::Receiver<BTreeSet<String>> {
        self.down.subscribe()
    }

    pub fn problem(&self) -> Option<String> {
        let down = self.down.borrow();
        let names = down.iter().map(|it| format!("{it:?}")).join(", ");
        (!down.is_empty()).then(|| {
            format!("a queue has crashed or has no majority: {names}. `rabbitmq-queues quorum_status` shows its members")
        })
    }

    /// Waits until another queue goes down that the reader's connection may be waiting for. Returns
    /// the error with which to end that connection.
    pub async fn await_another(&self) -> BrokerError {
        let mut changes = self.changes();
        loop {
            let known = changes.borrow_and_update().clone();
            let _ = changes.changed().await;
            let is_read = |it: &&String| *it != names::DEAD && !it.starts_with(names::OWNER);
            if let Some(queue) = changes.borrow().difference(&known).find(is_read) {
                return BrokerError::Lost(format!("reconnecting without the queue {queue:?}"));
            }
        }
    }

    pub async fn await_up(&self, queue: &str) {
        let _ = self.changes().wait_for(|down| !down.contains(queue)).await;
    }
}
