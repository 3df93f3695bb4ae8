//! Removes the marks and fronts of a vhost that the broker no longer has.
//!
//! A broker that is being rebuilt lacks its vhosts too, and their exchanges may come back without
//! the broker's copy of the marks. So a vhost has to be missing for [`GRACE_MS`], and have no
//! pending message. Only the broker's own reply counts: a vhost that is unreachable or closed to
//! xdelay is kept.

use std::sync::Arc;

use crate::broker::{BrokerError, Connection};
use crate::clock;
use crate::context::Context;
use crate::store::{
    AutoDelete, Command, DefaultDelay, Front, Mark, MissingVhost, Setting, StoreError,
};
use crate::vhosts::VhostState;

const GRACE_MS: u64 = 24 * 3_600_000;

/// Returns true if the broker lacks the vhost, and the store keeps its settings only in case it
/// comes back.
pub fn is_missing(context: &Context, vhost: &Arc<str>) -> bool {
    context.store.config().has::<MissingVhost>(vhost)
}

/// Checks for deleted vhosts whenever the state of a vhost changes, until the process ends.
pub async fn sweep(context: Arc<Context>) {
    let mut changes = context.vhost_states.changes();
    loop {
        if let Err(error) = sweep_once(&context).await {
            tracing::debug!("cannot record which vhosts are missing: {error}");
        }
        let _ = changes.changed().await;
    }
}

async fn sweep_once(context: &Context) -> Result<(), StoreError> {
    let (store, states) = (&context.store, &context.vhost_states);
    let config = store.config();
    for vhost in config.keys::<MissingVhost>() {
        let state = states.state(&vhost);
        if state.is_some_and(|it| !matches!(it, VhostState::Missing | VhostState::Starting)) {
            let clear = Command::clear::<MissingVhost>(&vhost);
            store.submit(vec![clear]).await?;
        }
    }
    for vhost in states.matching(|state| state == VhostState::Missing) {
        let now_ms = clock::now_ms();
        let commands = match config.setting::<MissingVhost>(&vhost) {
            None if removals(context, &vhost).is_empty() => continue,
            None => vec![Command::set(&vhost, MissingVhost { since_ms: now_ms })],
            Some(missing) if now_ms.saturating_sub(missing.since_ms) < GRACE_MS => continue,
            Some(_) if !is_empty_and_gone(context, &vhost).await? => continue,
            Some(_) => {
                tracing::info!(
                    vhost = &*vhost,
                    "removing the marks and fronts of a deleted vhost"
                );
                let mut commands = removals(context, &vhost);
                commands.push(Command::clear::<MissingVhost>(&vhost));
                commands
            }
        };
        store.submit(commands).await?;
    }
    Ok(())
}

/// Asks the broker again, because the recorded state of a missing vhost can be half a minute old.
async fn is_empty_and_gone(context: &Context, vhost: &Arc<str>) -> Result<bool, StoreError> {
    let targets = context.store.targets().await?;
    if targets.iter().any(|it| it.vhost == *vhost) {
        return Ok(false);
    }
    let opened = Connection::open(&context.endpoint, vhost, "probe").await;
    Ok(matches!(opened, Err(BrokerError::ConnectionClosed(close)) if close.is_vhost_missing()))
}

/// Returns the commands that clear the settings of the vhost's exchanges, except for pauses.
fn removals(context: &Context, vhost: &Arc<str>) -> Vec<Command> {
    let mut commands = clear_all::<Mark>(context, vhost);
    commands.extend(clear_all::<AutoDelete>(context, vhost));
    commands.extend(clear_all::<DefaultDelay>(context, vhost));
    commands.extend(clear_all::<Front>(context, vhost));
    commands
}

fn clear_all<S: Setting>(context: &Context, vhost: &Arc<str>) -> Vec<Command> {
    let all = context.store.config().settings_in::<S>(vhost);
    all.iter().map(|it| Command::clear::<S>(&it.0)).collect()
}
