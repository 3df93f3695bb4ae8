//! Starts a task for each vhost that is to be served.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::shared_state::{Options, VhostIntake};
use crate::context::Context;
use crate::vhosts::VhostState;

/// A vhost that is closed to xdelay's user is tried again this often, if clients log in there.
const DENIED_PERIOD: Duration = Duration::from_secs(5);
/// A missing vhost is tried again this often, if the store has marks or fronts in it.
const MISSING_PERIOD: Duration = Duration::from_secs(30);

/// Reads every served vhost until the sidecar stops, and then acks what was stored.
pub async fn run(context: Arc<Context>, options: Options) {
    let options = Arc::new(options);
    let (settings, vhost_states) = (context.store.config(), &context.vhost_states);
    let (mut configuration, mut requests) = (settings.subscribe(), vhost_states.changes());
    let mut shim_changes = context.shim.changes();
    let [mut denied, mut missing] = [DENIED_PERIOD, MISSING_PERIOD].map(tokio::time::interval);
    let mut running = BTreeSet::new();
    let mut intakes = JoinSet::new();
    loop {
        for vhost in context.configured_vhosts.iter().chain(&settings.vhosts()) {
            vhost_states.request(vhost, Some(VhostState::Denied));
        }
        for vhost in context.shim.vhosts() {
            vhost_states.request(&vhost, Some(VhostState::Denied));
        }
        for vhost in vhost_states.matching(|state| state == VhostState::Starting) {
            if running.insert(vhost.clone()) {
                let intake = VhostIntake::new(context.clone(), options.clone(), vhost);
                intakes.spawn(intake.run());
            }
        }
        tokio::select! {
            () = context.stop.cancelled() => break,
            Some(Ok(vhost)) = intakes.join_next() => drop(running.take(&vhost)),
            _ = denied.tick() => vhost_states.forget(VhostState::Denied),
            _ = missing.tick() => vhost_states.forget(VhostState::Missing),
            _ = configuration.changed() => {}
            _ = shim_changes.changed() => {}
            _ = requests.changed() => {}
        }
    }
    intakes.join_all().await;
}
