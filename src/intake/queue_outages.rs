//! Finding the queues of a vhost that have crashed or have no majority.
//!
//! The reader leaves those alone, because a request to one would block its channel for all queues.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use tokio::sync::watch;

use crate::broker::{BrokerError, Negotiated};
use crate::names;

#[derive(Default)]
pub struct QueueOutages {
    down: watch::Sender<BTreeSet<String>>,
    /// Those of the reader's last connection. Nothing is checked before it has had one.
    negotiated: watch::Sender<Option<Arc<Negotiated>>>,
}

impl QueueOutages {
    pub fn on_connect(&self, terms: &Arc<Negotiated>) {
        self.negotiated.send_replace(Some(terms.clone()));
    }

    pub fn connects(&self) -> watch::Receiver<Option<Arc<Negotiated>>> {
        self.negotiated.subscribe()
    }

    pub fn is_down(&self, queue: &str) -> bool {
        self.down.borrow().contains(queue)
    }

    /// Says whether that is a change.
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

    /// Waits until one more queue is down that the reader's connection may be waiting for.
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
