//! Checks, before a message is stored, that xdelay's own user will be able to release it.

use std::time::{Duration, Instant};

use bytes::Bytes;
use itertools::{Either, Itertools};
use parking_lot::Mutex;

use crate::amqp::Properties;
use crate::broker::{BrokerError, DryRun, PermissionCache, PublishConnections};
use crate::message::Target;

const CACHE_TTL: Duration = Duration::from_secs(5);
/// Clients choose the exchange names, so the cache holds at most this many.
const CACHED_MAX: usize = 16_384;
/// A dry run that takes longer than this says nothing about permissions, and counts as allowed.
const DRY_RUN_TIMEOUT: Duration = Duration::from_millis(500);

/// This cache holds the largest body that xdelay's user is known to be able to release to each
/// target.
#[derive(Default)]
pub struct ReleaseCheck(Mutex<PermissionCache<Target, usize, CACHED_MAX>>);

impl ReleaseCheck {
    /// Returns true if a check of such a message would not have to ask the broker.
    pub fn is_known(&self, target: &Target, body_bytes: usize) -> bool {
        let mut cache = self.0.lock();
        cache.expire(Instant::now(), CACHE_TTL);
        cache
            .get(target)
            .is_some_and(|&largest| body_bytes <= largest)
    }

    /// Returns the broker's refusal, or else the largest body that the user is known to be able to
    /// release. A temporary error is no refusal. `addresses` has targets in one vhost, each with a
    /// routing key.
    pub async fn check(
        &self,
        connections: &PublishConnections,
        addresses: &[(Target, Bytes)],
        body_bytes: usize,
    ) -> Result<usize, BrokerError> {
        let (known, unknown): (Vec<_>, Vec<_>) = {
            let mut cache = self.0.lock();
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
        let connections = connections.for_vhost(&first.vhost);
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
        if let Ok(Err(error)) = tokio::time::timeout(DRY_RUN_TIMEOUT, check).await
            && is_refusal(&error)
        {
            return Err(error);
        }
        let mut cache = self.0.lock();
        cache.refresh(Instant::now(), CACHE_TTL);
        for (target, _) in unknown {
            cache.insert(target.clone(), body_bytes, 1);
        }
        Ok(body_bytes)
    }
}

fn is_refusal(error: &BrokerError) -> bool {
    match error {
        BrokerError::ChannelClosed(_) => true,
        BrokerError::ConnectionClosed(close) => matches!(close.code, 403 | 530),
        BrokerError::Lost(_) => false,
    }
}
