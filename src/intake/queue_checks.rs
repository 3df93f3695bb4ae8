//! Checks which of a vhost's queues have crashed or have no majority.

use std::time::Duration;

use super::shared_state::VhostIntake;
use crate::broker::{BrokerError, Negotiated, QueueHealthCheck};
use crate::names;

const PERIOD: Duration = Duration::from_secs(5);
/// Each check is a write to the queue's log, so a round checks only this many of the working
/// fronts and queues of the shim.
const FRONTS_PER_ROUND: usize = 32;

/// Checks the queues once before a reader consumes them. A channel that waits for a failed queue
/// holds the other queues' deliveries for up to a minute, even after its connection has closed.
pub async fn check_before_reading(intake: &VhostIntake, negotiated: &Negotiated) {
    let mut health_check =
        QueueHealthCheck::new(&intake.context.endpoint, &intake.vhost, negotiated);
    let queues = intake.working_queues().into_iter();
    let (fronts, others): (Vec<_>, Vec<_>) =
        queues.partition(|it| names::is_front_or_shim_queue(it));
    for queue in others.iter().chain(fronts.iter().take(FRONTS_PER_ROUND)) {
        match health_check.is_down(queue).await {
            Ok(true) => intake.set_down(queue, true),
            Ok(false) => {}
            Err(_) => break,
        }
    }
    health_check.close().await;
}

/// Checks the vhost's queues again and again, and never returns.
pub async fn keep_checking<T>(intake: &VhostIntake) -> T {
    let VhostIntake { outages, vhost, .. } = intake;
    let mut connects = outages.connects();
    let mut health_check = None;
    let mut next_front = 0;
    loop {
        tokio::time::sleep(PERIOD).await;
        // The check is rebuilt after a reconnect, because the broker may have been upgraded.
        if let (Ok(true), Some(negotiated)) =
            (connects.has_changed(), &*connects.borrow_and_update())
        {
            health_check = Some(QueueHealthCheck::new(
                &intake.context.endpoint,
                vhost,
                negotiated,
            ));
        }
        let Some(health_check) = &mut health_check else {
            continue;
        };
        let mut all = intake.consumed_queues();
        all.extend([names::DEAD, names::SETTINGS].map(String::from));
        let is_gone = |it: &&String| names::is_front_or_shim_queue(it) && !all.contains(*it);
        let gone = Vec::from_iter(outages.changes().borrow().iter().filter(is_gone).cloned());
        gone.iter().for_each(|it| intake.set_down(it, false));

        let (fronts, mut due): (Vec<_>, Vec<_>) = all
            .iter()
            .partition(|it| names::is_front_or_shim_queue(it) && !outages.is_down(it));
        next_front %= fronts.len().max(1);
        let next_fronts = fronts.iter().cycle().skip(next_front);
        due.extend(next_fronts.take(FRONTS_PER_ROUND.min(fronts.len())));
        next_front += FRONTS_PER_ROUND;
        for queue in due {
            let result = match outages.is_down(queue) {
                true => health_check.fails(queue).await,
                false => health_check.is_down(queue).await,
            };
            match result {
                Ok(is_down) => intake.set_down(queue, is_down),
                // The queue is missing or forbidden, which the reader repairs or reports.
                Err(BrokerError::ChannelClosed(_)) => intake.set_down(queue, false),
                Err(error) => {
                    tracing::debug!(vhost = &**vhost, "cannot check the queues: {error}");
                    break;
                }
            }
        }
    }
}
