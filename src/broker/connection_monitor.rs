//! Logging and counting what happens to the connections that publish in one vhost.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Connection;
use crate::telemetry::Metrics;

pub struct ConnectionMonitor {
    pub vhost: Arc<str>,
    metrics: Arc<Metrics>,
    /// How many of the connections a broker alarm blocks.
    blocked: Mutex<isize>,
}

impl ConnectionMonitor {
    pub fn new(vhost: Arc<str>, metrics: Arc<Metrics>) -> Self {
        Self {
            vhost,
            metrics,
            blocked: Mutex::new(0),
        }
    }

    pub fn set_connected(&self, is_connected: bool) {
        let gauge = self
            .metrics
            .broker_connected
            .with_label_values(&[&*self.vhost]);
        gauge.set(is_connected.into());
    }

    /// Follows the broker's alarms on a connection, until it ends.
    pub async fn watch_alarms(&self, link: &Connection) {
        self.count_blocked(0);
        while link.await_blocked(true).await.is_ok() {
            self.count_blocked(1);
            let _ = link.await_blocked(false).await;
            self.count_blocked(-1);
        }
    }

    fn count_blocked(&self, change: isize) {
        let (vhost, mut blocked) = (&*self.vhost, self.blocked.lock());
        *blocked += change;
        match (*blocked, change) {
            (1, 1) => tracing::warn!(vhost, "a broker alarm holds releases back"),
            (0, -1) => tracing::info!(vhost, "no broker alarm holds releases back any more"),
            _ => {}
        }
        let gauge = self.metrics.broker_blocked.with_label_values(&[vhost]);
        gauge.set((*blocked > 0).into());
    }
}
