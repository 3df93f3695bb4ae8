//! Declares a vhost's queues again at intervals, which restores deleted ones. Each pass also reports
//! their depths, an unread intake, lock queues that lack their consumer, and a replaced store.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::replaced_store;
use super::shared_state::VhostIntake;
use crate::amqp::Close;
use crate::broker::{BrokerError, Channel, Connection, topology};
use crate::names;
use crate::telemetry::{Metrics, Notice};

/// The queues are declared again this often.
pub const REDECLARE_PERIOD: Duration = Duration::from_secs(5);
const UNREAD_INTAKE: &str = "the queue x-delayed still takes messages, and with --no-intake nobody reads it: let it drain without that flag, then delete the queue and the exchange of that name";

/// These queues always have a consumer, so a count of 0 shows that one does not answer. The usual
/// health check adds a consumer, which would look like a rival for the lock.
const LOCK_QUEUES: [&str; 2] = [names::OWNER, names::OWNER_ALIVE];

pub struct Redeclarer<'a> {
    intake: &'a VhostIntake,
    last_at: Option<Instant>,
    /// The broker logs an error for each check of a missing queue, so the checks end once the
    /// intake queue is found missing.
    may_have_unread_intake: bool,
    /// For each of [`LOCK_QUEUES`], a flag says whether it had no consumer at the last check.
    had_no_consumer: [bool; 2],
}

impl<'a> Redeclarer<'a> {
    pub fn new(intake: &'a VhostIntake) -> Self {
        Self {
            intake,
            last_at: None,
            may_have_unread_intake: !intake.options.has_intake,
            had_no_consumer: [false; 2],
        }
    }

    pub fn is_due(&self) -> bool {
        self.last_at
            .is_none_or(|at| at.elapsed() >= REDECLARE_PERIOD)
    }

    pub async fn run(&mut self, control: &mut Channel) -> Result<(), BrokerError> {
        let VhostIntake { context, vhost, .. } = self.intake;
        let dead = topology::declare_exchange_and_queue(control, names::DEAD).await?;
        context
            .metrics
            .dead_letters
            .set(vhost, dead.messages.into());
        let mut depths = BTreeMap::<_, i64>::new();
        let expired = [names::EXPIRED, names::HELD].map(String::from);
        for queue in expired.into_iter().chain(self.intake.ingress_queues()) {
            let depth = topology::declare_exchange_and_queue(control, &queue).await?;
            // All fronts share one metric series, because clients choose their names.
            let is_front = queue.starts_with(names::FRONT_PREFIX);
            let label = if is_front { names::front("*") } else { queue };
            *depths.entry(label).or_default() += i64::from(depth.messages);
        }
        for (_, messages) in shim_depths(self.intake, &control.connection).await? {
            *depths.entry(names::SHIM.into()).or_default() += i64::from(messages);
        }
        for (queue, depth) in depths {
            let gauges = &context.metrics.intake_queue_messages;
            gauges.with_label_values(&[&**vhost, &queue]).set(depth);
        }
        if self.may_have_unread_intake {
            self.may_have_unread_intake =
                topology::has_queue(&control.connection, names::INTAKE).await?;
            let text = self.may_have_unread_intake.then(|| UNREAD_INTAKE.into());
            context
                .readiness
                .set_notice(vhost, Notice::UnreadIntake, text);
        }
        for (queue, had_none) in LOCK_QUEUES.into_iter().zip(&mut self.had_no_consumer) {
            let has_none = topology::queue_counts(control, queue).await?.consumers == 0;
            self.intake.set_down(queue, has_none && *had_none);
            *had_none = has_none;
        }
        replaced_store::report(context, vhost);
        self.last_at = Some(Instant::now());
        Ok(())
    }
}

/// Returns each working queue of the shim with the number of its messages. Only the shim declares
/// those queues, so one that is missing is left out from now on.
pub async fn shim_depths(
    intake: &VhostIntake,
    connection: &Connection,
) -> Result<Vec<(String, u32)>, BrokerError> {
    let (shim, vhost) = (&intake.context.shim, &intake.vhost);
    let (mut depths, mut spare) = (Vec::new(), None);
    for queue in shim.queues(vhost) {
        if intake.outages.is_down(&queue) {
            continue;
        }
        let mut channel = match spare.take() {
            Some(channel) => channel,
            None => connection.channel().await?,
        };
        match topology::queue_counts(&mut channel, &queue).await {
            Err(BrokerError::ChannelClosed(Close { code: 404, .. })) => {
                shim.forget_queue(vhost, &queue);
            }
            counts => {
                depths.push((queue, counts?.messages));
                spare = Some(channel);
            }
        }
    }
    Ok(depths)
}

/// Removes the metric series that the reader of a vhost has set.
pub fn remove_gauges(metrics: &Metrics, vhost: &str) {
    metrics.dead_letters.remove(vhost);
    for gauges in [
        &metrics.intake_up,
        &metrics.canary_lost_timestamp_seconds,
        &metrics.store_replaced,
    ] {
        let _ = gauges.remove_label_values(&[vhost]);
    }
    let fronts = names::front("*");
    for queue in [
        names::INTAKE,
        names::RETRY,
        names::SHIM,
        names::EXPIRED,
        names::HELD,
        &fronts,
    ] {
        let _ = metrics
            .intake_queue_messages
            .remove_label_values(&[vhost, queue]);
    }
}
