//! Whether a publish may be held: the broker would take it from the client now, and from the
//! sidecar later.

use std::time::{Duration, Instant};

use itertools::{Either, Itertools};

use super::error::{NOT_FOUND, TaskError};
use super::runner::TaskRunner;
use super::shared_state::Control;
use crate::amqp::Properties;
use crate::broker::{BrokerError, DryRun};
use crate::gateway::session::{ControlRequest, PermissionCheck, TaskOutcome};
use crate::message::Target;

const CACHE_TTL: Duration = Duration::from_secs(5);
/// A release connection that is this slow says nothing about rights.
const DRY_RUN_TIMEOUT: Duration = Duration::from_millis(500);

impl TaskRunner<'_> {
    pub(super) async fn authorize(
        &self,
        mut vetting: PermissionCheck,
    ) -> Result<TaskOutcome, TaskError> {
        loop {
            match self.try_authorize(&vetting).await {
                Ok(body_bytes) => {
                    vetting.body_bytes = body_bytes;
                    return Ok(TaskOutcome::Authorized(vetting));
                }
                // The refusal may be for a later publish, which has to wait for its turn.
                Err(TaskError::Refused(_)) if !vetting.ahead.is_empty() => {
                    vetting.ahead.truncate(vetting.ahead.len() / 4);
                }
                Err(stop) => return Err(stop),
            }
        }
    }

    async fn try_authorize(&self, vetting: &PermissionCheck) -> Result<usize, TaskError> {
        let probes = [&vetting.needed[..], &vetting.ahead].concat();
        self.ask(ControlRequest::DryRun(probes)).await?;
        let own = vetting.needed[..1].iter().chain(&vetting.ahead);
        let addresses = own.unique_by(|it| &it.exchange).map(|probe| {
            let exchange = String::from_utf8_lossy(&probe.exchange);
            let target = Target::new(vetting.target.vhost.clone(), exchange);
            (target, &*probe.routing_key)
        });
        let addresses: Vec<_> = addresses.collect();
        self.control
            .check_release(&addresses, vetting.body_bytes)
            .await
    }
}

impl Control {
    /// Refuses what the sidecar's user could never release, and gives the largest body that it is
    /// known to be able to. Trouble that passes by itself is no reason to refuse.
    /// The addresses are targets in one vhost, each with a routing key.
    pub(super) async fn check_release(
        &self,
        addresses: &[(Target, &[u8])],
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
        let probes: Vec<_> = unknown
            .iter()
            .map(|(target, key)| {
                DryRun::new(target.exchange.as_bytes(), key, &Properties::default())
            })
            .collect();
        let probes: Vec<_> = probes.iter().collect();
        let outlet = self.context.outlets.for_vhost(&first.vhost);
        let ask = async {
            let checker = outlet.preflight_connection().await?;
            if checker.connection.is_blocked() {
                return Ok(());
            }
            checker
                .dry_run(&probes, body_bytes)
                .await?
                .map_err(BrokerError::ChannelClosed)
        };
        if let Ok(Err(fault @ (BrokerError::ChannelClosed(_) | BrokerError::ConnectionClosed(_)))) =
            tokio::time::timeout(DRY_RUN_TIMEOUT, ask).await
            // The client has seen the exchange on its node, and the sidecar's node may lag behind.
            && !matches!(&fault, BrokerError::ChannelClosed(close) if close.code == NOT_FOUND)
            && let refused @ TaskError::Refused(_) = fault.into()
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
