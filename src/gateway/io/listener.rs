//! Accepts clients on the gateway's port, and starts a task for each.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::connection_setup::serve;
use super::shared_state::{Gateway, Options};
use crate::context::Context;
use crate::gateway::control::{mark_discovery, mark_sweep};

/// Past the connection limit, this many clients at a time are told why they are rejected. The
/// gateway hangs up on any more.
const REJECTING_MAX: usize = 128;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Serves clients until the sidecar stops, then stores what they have sent and closes their
/// connections.
pub async fn run(context: Arc<Context>, listener: TcpListener, options: Options) {
    let stop = context.stop.clone();
    let gateway = Arc::new(Gateway::new(context, options));
    let rejection_permits = Arc::new(Semaphore::new(REJECTING_MAX));
    let tasks = TaskTracker::new();
    let sweep = mark_sweep::run(gateway.control.clone());
    tasks.spawn(stop.clone().run_until_cancelled_owned(sweep));
    let discovery = mark_discovery::run(gateway.control.clone());
    tasks.spawn(stop.clone().run_until_cancelled_owned(discovery));
    let control = gateway.control.clone();
    let refresh = async move { control.shim_exchanges.keep_refreshing().await };
    tasks.spawn(stop.clone().run_until_cancelled_owned(refresh));
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let (socket, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("the gateway cannot take a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let permit = gateway.connection_permits.clone().try_acquire_owned();
        if let Ok(permit) = permit.or_else(|_| rejection_permits.clone().try_acquire_owned()) {
            tasks.spawn(serve(gateway.clone(), socket, peer, permit));
        }
    }
    drop(listener);
    tasks.close();
    tasks.wait().await;
}
