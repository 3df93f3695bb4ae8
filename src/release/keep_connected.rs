//! This task keeps the release connections of each served vhost open, so that readiness is known
//! and no release waits for a login.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::task::JoinSet;

use crate::context::Context;
use crate::telemetry::Role;

/// Runs until the sidecar stops, and then tells the store that this instance releases no more.
pub async fn run(context: Arc<Context>) {
    let mut changes = context.vhost_states.changes();
    let mut running = BTreeSet::new();
    let mut tasks = JoinSet::new();
    loop {
        for vhost in context.served_vhosts() {
            if running.insert(vhost.clone()) {
                tasks.spawn(stay_connected(context.clone(), vhost));
            }
        }
        tokio::select! {
            () = context.stop.cancelled() => break,
            Some(Ok(vhost)) = tasks.join_next() => drop(running.take(&vhost)),
            _ = changes.changed() => {}
        }
    }
    tasks.shutdown().await;
    context.store.set_can_release(false);
}

/// Reconnects for as long as the vhost is served, and then returns the name of the vhost.
async fn stay_connected(context: Arc<Context>, vhost: Arc<str>) -> Arc<str> {
    let connections = context.publish_connections.for_vhost(&vhost);
    let report = |result| {
        context.readiness.set(&vhost, Role::Release, result);
        context
            .readiness
            .with_any_working(Role::Release, |any| context.store.set_can_release(any));
    };
    while context.served_vhosts().contains(&vhost) {
        match connections.connect().await {
            Ok([checks, releases]) => {
                report(Ok(()));
                // One closed connection does not show that the broker is down, so readiness waits
                // for the result of the next attempt to connect.
                let error =
                    tokio::select! { it = checks.closed() => it, it = releases.closed() => it };
                tracing::info!(vhost = &*vhost, "a connection for releases ended: {error}");
            }
            Err(error) => report(Err(error.to_string())),
        }
        connections.await_retry().await;
    }
    context.readiness.forget(&vhost, Role::Release);
    for gauges in [
        &context.metrics.broker_connected,
        &context.metrics.broker_blocked,
    ] {
        let _ = gauges.remove_label_values(&[&*vhost]);
    }
    vhost
}
