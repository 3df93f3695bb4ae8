//! Defines the state that all parts of a running sidecar share.

use std::sync::Arc;

use itertools::Itertools;
use tokio_util::sync::CancellationToken;

use crate::broker::{ControlConnections, Endpoint, PublishConnections};
use crate::management::state::Management;
use crate::policy::Policies;
use crate::policy::quota::Quotas;
use crate::release_check::ReleaseCheck;
use crate::shim::state::Shim;
use crate::store::Store;
use crate::telemetry::{Metrics, Readiness};
use crate::vhosts::{VhostState, VhostStates};

pub struct Context {
    pub store: Store,
    pub endpoint: Arc<Endpoint>,
    pub publish_connections: PublishConnections,
    pub control_connections: ControlConnections,
    pub metrics: Arc<Metrics>,
    pub readiness: Readiness,
    /// This list holds the vhosts that flags name. It is never empty, and its first vhost is the
    /// default.
    pub configured_vhosts: Vec<Arc<str>>,
    pub vhost_states: VhostStates,
    pub shim: Arc<Shim>,
    pub management: Option<Management>,
    pub policies: Arc<Policies>,
    pub quotas: Arc<Quotas>,
    pub release_check: ReleaseCheck,
    /// The parts run here. The HTTP port has a runtime of its own, at a lower priority.
    pub runtime: tokio::runtime::Handle,
    /// When this token is cancelled, each part finishes the messages that it has in flight and
    /// returns.
    pub stop: CancellationToken,
}

impl Context {
    /// Returns every vhost in which xdelay has its queues and gauges, starting with the default
    /// vhost.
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
