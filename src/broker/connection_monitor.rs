//! This file reports, in logs and gauges, whether the connections that publish in one vhost are
//! open and whether a broker alarm blocks them.

use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::IntGaugeVec;

use super::Connection;

/// Both gauges have the vhost as their only label, and are 1 or 0.
#[derive(Clone)]
pub struct ConnectionGauges {
    pub connected: IntGaugeVec,
    pub blocked: IntGaugeVec,
}

pub struct ConnectionMonitor {
    pub vhost: Arc<str>,
    gauges: ConnectionGauges,
    /// A broker alarm blocks this many of the vhost's connections.
    blocked: Mutex<isize>,
}

impl ConnectionMonitor {
    pub fn new(vhost: Arc<str>, gauges: ConnectionGauges) -> Self {
        Self {
            vhost,
            gauges,
            blocked: Mutex::new(0),
        }
    }

    pub fn set_connected(&self, is_connected: bool) {
        let gauge = self.gauges.connected.with_label_values(&[&*self.vhost]);
        gauge.set(is_connected.into());
    }

    /// Reports each time that an alarm blocks or unblocks `connection`, until the connection ends.
    pub async fn watch_alarms(&self, connection: &Connection) {
        self.count_blocked(0);
        while connection.await_blocked(true).await.is_ok() {
            self.count_blocked(1);
            let _ = connection.await_blocked(false).await;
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
        let gauge = self.gauges.blocked.with_label_values(&[vhost]);
        gauge.set((*blocked > 0).into());
    }
}
