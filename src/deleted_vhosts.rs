//! Removing the marks and fronts of a vhost that the broker no longer has.
//!
//! A broker that is being rebuilt lacks its vhosts too, and their exchanges may come back without
//! the broker's marks. So a vhost has to be missing for [`GRACE_MS`], and have no pending message.
//! Only the broker's own answer counts: a vhost that is out of reach or closed to xdelay is kept.

use std::sync::Arc;

use bytes::Bytes;

use crate::broker::{BrokerError, Connection};
use crate::clock;
use crate::context::Context;
use crate::message::Target;
use crate::store::{Command, SettingKind, StoreError};
use crate::vhosts::VhostState;

const GRACE_MS: u64 = 24 * 3_600_000;
const REMOVED_SETTINGS: [SettingKind; 4] = [
    SettingKind::Mark,
    SettingKind::AutoDelete,
    SettingKind::Front,
    SettingKind::MissingVhost,
];

/// Whether the store only keeps the vhost's settings in case it comes back.
pub fn is_missing(context: &Context, vhost: &Arc<str>) -> bool {
    missing_since_ms(context, vhost).is_some()
}

/// Runs until the process ends.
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
    let (store, served) = (&context.store, &context.vhost_states);
    for (key, _) in store.config().all(SettingKind::MissingVhost) {
        let state = served.state(&key.vhost);
        if state.is_some_and(|it| !matches!(it, VhostState::Missing | VhostState::Starting)) {
            store
                .submit(vec![set(SettingKind::MissingVhost, key, None)])
                .await?;
        }
    }
    for vhost in served.matching(|state| state == VhostState::Missing) {
        let commands = match missing_since_ms(context, &vhost) {
            None if removals(context, &vhost).is_empty() => continue,
            None => {
                let now = clock::now_ms().to_be_bytes().to_vec().into();
                vec![set(
                    SettingKind::MissingVhost,
                    Target::new(vhost, ""),
                    Some(now),
                )]
            }
            Some(since_ms) if clock::now_ms().saturating_sub(since_ms) < GRACE_MS => continue,
            Some(_) if !is_empty_and_gone(context, &vhost).await? => continue,
            Some(_) => {
                tracing::info!(
                    vhost = &*vhost,
                    "removing the marks and fronts of a deleted vhost"
                );
                removals(context, &vhost)
            }
        };
        store.submit(commands).await?;
    }
    Ok(())
}

/// The broker is asked again, because the state of a missing vhost can be half a minute old.
async fn is_empty_and_gone(context: &Context, vhost: &Arc<str>) -> Result<bool, StoreError> {
    if context
        .store
        .targets()
        .await?
        .iter()
        .any(|it| it.vhost == *vhost)
    {
        return Ok(false);
    }
    let opened = Connection::open(&context.endpoint, vhost, "probe").await;
    Ok(matches!(opened, Err(BrokerError::ConnectionClosed(close)) if close.is_vhost_missing()))
}

fn missing_since_ms(context: &Context, vhost: &Arc<str>) -> Option<u64> {
    let key = Target::new(vhost.clone(), "");
    let value = context
        .store
        .config()
        .get(SettingKind::MissingVhost, &key)?;
    Some(u64::from_be_bytes(*value.first_chunk()?))
}

fn removals(context: &Context, vhost: &Arc<str>) -> Vec<Command> {
    let of = |setting| {
        let all = context.store.config().in_vhost(setting, vhost);
        all.into_iter()
            .map(move |(target, _)| set(setting, target, None))
    };
    REMOVED_SETTINGS.into_iter().flat_map(of).collect()
}

fn set(setting: SettingKind, target: Target, value: Option<Bytes>) -> Command {
    Command::Set {
        setting,
        target,
        value,
        if_absent: false,
    }
}
