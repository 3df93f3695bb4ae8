//! What the parts of a running sidecar share.

use std::sync::Arc;

use itertools::Itertools;
use tokio_util::sync::CancellationToken;

use crate::broker::{ControlConnections, Endpoint, PublishConnections};
use crate::store::Store;
use crate::telemetry::{Metrics, Readiness};
use crate::vhosts::{VhostState, VhostStates};

pub struct Context {
    pub store: Store,
    pub endpoint: Arc<Endpoint>,
    pub outlets: PublishConnections,
    pub controls: ControlConnections,
    pub metrics: Arc<Metrics>,
    pub readiness: Readiness,
    /// The vhosts that flags name. Never empty; the first is the default.
    pub configured_vhosts: Vec<Arc<str>>,
    pub vhost_states: VhostStates,
    pub max_delay_ms: u64,
    /// Once it is cancelled, each part finishes what it has in flight and returns.
    pub stop: CancellationToken,
}

impl Context {
    /// Every vhost that has xdelay's queues and gauges. The first is the default.
    pub fn served_vhosts(&self) -> Vec<Arc<str>> {
        let others = self.vhost_states.matching(VhostState::is_served);
        self.configured_vhosts
            .iter()
            .cloned()
            .chain(others)
            .unique()
            .collect()
    }
}
