//! Checks that xdelay's own user will be able to release a message later. This is step 3 of the
//! permission check that `session/authorize.rs` describes, and a bind makes the same check.

use std::time::{Duration, Instant};

use bytes::Bytes;
use itertools::{Either, Itertools};

use super::error::{NOT_FOUND, TaskError};
use super::shared_state::Control;
use crate::amqp::Properties;
use crate::broker::{BrokerError, DryRun};
use crate::message::Target;

const CACHE_TTL: Duration = Duration::from_secs(5);
/// A dry run that takes longer than this says nothing about permissions, and counts as allowed.
const DRY_RUN_TIMEOUT: Duration = Duration::from_millis(500);

impl Control {
    /// Refuses a message that xdelay's user could never release, and otherwise returns the largest
    /// body that the user is known to be able to release. A temporary error is no reason to refuse.
    /// `addresses` has targets in one vhost, each with a routing key.
    pub(super) async fn check_release(
        &self,
        addresses: &[(Target, Bytes)],
        body_bytes: usize,
    ) -> Result<usize, TaskError> {
        let (known, unknown): (Vec<_>, Vec<_>) = {
            let mut cache = self.caches.releasable.lock();
            cache.expire(Instant::now(), CACHE_TTL);
            addresses
                .iter()
                .partition_map(|address| match cache.get(&address.0) {
                    Some(&largest) if body_bytes <= largest => Either::Left(largest),
                    _ => Either::Right(address),
                })
        };
        let Some((first, _)) = unknown.first() else {
            return Ok(known.into_iter().min().unwrap_or(body_bytes));
        };
        let dry_runs: Vec<_> = unknown
            .iter()
            .map(|(target, key)| {
                DryRun::new(target.exchange.as_bytes(), key, &Properties::default())
            })
            .collect();
        let dry_runs: Vec<_> = dry_runs.iter().collect();
        let connections = self.context.publish_connections.for_vhost(&first.vhost);
        let check = async {
            let preflight = connections.preflight_connection().await?;
            if preflight.connection.is_blocked() {
                return Ok(());
            }
            preflight
                .dry_run(&dry_runs, body_bytes)
                .await?
                .map_err(BrokerError::ChannelClosed)
        };
        if let Ok(Err(error @ (BrokerError::ChannelClosed(_) | BrokerError::ConnectionClosed(_)))) =
            tokio::time::timeout(DRY_RUN_TIMEOUT, check).await
            // A 404 is temporary: the client has seen the exchange on its own node, and xdelay's
            // node may lag behind.
            && !matches!(&error, BrokerError::ChannelClosed(close) if close.code == NOT_FOUND)
            && let refused @ TaskError::Refused(_) = error.into()
        {
            return Err(refused);
        }
        let mut cache = self.caches.releasable.lock();
        cache.refresh(Instant::now(), CACHE_TTL);
        for (target, _) in unknown {
            cache.insert(target.clone(), body_bytes, 1);
        }
        Ok(body_bytes)
    }
}
