//! Starting a task for each vhost that is to be served.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::{Intake, Options};
use crate::context::Context;
use crate::vhosts::State;

/// How often a vhost that is closed to xdelay's user is tried again, if clients log in there.
const DENIED_PERIOD: Duration = Duration::from_secs(5);
/// How often a missing vhost is tried again, if the store has marks or fronts in it.
const MISSING_PERIOD: Duration = Duration::from_secs(30);

/// Reads until the sidecar stops, then acks what was stored.
pub async fn run(context: Arc<Context>, options: Options) {
    let options = Arc::new(options);
    let (settings, served) = (context.store.settings(), &context.served);
    let (mut configuration, mut requests) = (settings.configuration_changes(), served.changes());
    let [mut denied, mut missing] = [DENIED_PERIOD, MISSING_PERIOD].map(tokio::time::interval);
    let mut running = BTreeSet::new();
    let mut intakes = JoinSet::new();
    loop {
        for vhost in context.vhosts.iter().chain(&settings.vhosts()) {
            served.request(vhost, Some(State::Denied));
        }
        for vhost in served.matching(|state| state == State::Starting) {
            if running.insert(vhost.clone()) {
                let intake = Intake::new(context.clone(), options.clone(), vhost);
                intakes.spawn(intake.run());
            }
        }
        tokio::select! {
            () = context.stop.cancelled() => break,
            Some(Ok(vhost)) = intakes.join_next() => drop(running.take(&vhost)),
            _ = denied.tick() => served.forget(State::Denied),
            _ = missing.tick() => served.forget(State::Missing),
            _ = configuration.changed() => {}
            _ = requests.changed() => {}
        }
    }
    intakes.join_all().await;
}
