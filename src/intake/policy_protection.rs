//! Protects the sidecar's queues from the user's policies, and reports policies that drop messages.
//!
//! With `message-ttl` and no reader, a message expires in its queue, and again in
//! [`names::EXPIRED`]. That queue dead-letters to [`names::HELD_ROUTE`], which exists only while a
//! sidecar reads. Until then the broker keeps the message, and tries again every three minutes. A
//! route that was always there would only lead to one more queue to expire in.

use std::time::Duration;

use super::queue_outages::QueueOutages;
use crate::amqp::methods::{self, OwnedMethod};
use crate::broker::policy_canary::{self, CanaryState};
use crate::broker::{BrokerError, Channel, Connection, topology};
use crate::context::Context;
use crate::{clock, names};

const CANARY_PERIOD: Duration = Duration::from_secs(5);
const WARNING: &str = "a RabbitMQ policy removes messages from xdelay's queues: run `xdelay doctor --definitions`, which prints a policy that exempts them";

/// Declares [`names::HELD_ROUTE`], so that the broker can pass on the expired messages that it has
/// kept. The route exists for as long as the returned channel is open.
pub async fn open_held_route(
    connection: &Connection,
    outages: &QueueOutages,
) -> Result<Channel, BrokerError> {
    // The broker, or the store, keeps what is sent to these two queues while they are replaced.
    for queue in [names::EXPIRED, names::DEAD] {
        if !outages.is_down(queue) {
            topology::replace_if_outdated(connection, queue).await?;
        }
    }
    topology::declare_exchange_and_queue(&mut connection.channel().await?, names::HELD).await?;
    // The exchange is deleted with its only binding, which is deleted with this temporary queue. No
    // message matches the binding, so all go to the alternate exchange.
    let temporary_queue = names::temporary();
    let mut channel = connection.channel().await?;
    for method in [
        methods::declare_queue(&temporary_queue, |it| {
            (it.durable, it.exclusive, it.auto_delete) = (false, true, true);
        }),
        methods::consume(&temporary_queue),
        held_route(),
        methods::bind_with_key(&temporary_queue, names::HELD_ROUTE, &temporary_queue),
    ] {
        channel.call(method).await?;
    }
    Ok(channel)
}

fn held_route() -> OwnedMethod {
    methods::declare_fanout(names::HELD_ROUTE, |it| {
        it.kind = "direct".into();
        (it.durable, it.auto_delete, it.internal) = (false, true, true);
        it.arguments = methods::table([("alternate-exchange", names::HELD.into())]);
    })
}

/// Reports each loss of the canary's messages. This function never returns, because a failed check
/// is no reason to stop reading.
pub async fn watch_canary<T>(context: &Context, vhost: &str, connection: &Connection) -> T {
    let lost_at = &context.metrics.canary_lost_timestamp_seconds;
    let lost_at = lost_at.with_label_values(&[vhost]);
    let mut last = LastCheck::None;
    loop {
        last = match is_canary_lost(context, vhost, connection, last).await {
            Ok(is_lost) => {
                if is_lost {
                    tracing::warn!(vhost, "{WARNING}");
                    lost_at.set((clock::now_ms() / 1000) as i64);
                }
                LastCheck::Intact
            }
            Err(error) => {
                tracing::warn!(vhost, "cannot keep {}: {error}", names::CANARY);
                LastCheck::Failed
            }
        };
        tokio::time::sleep(CANARY_PERIOD).await;
    }
}

#[derive(Clone, Copy)]
enum LastCheck {
    None,
    Intact,
    Failed,
}

async fn is_canary_lost(
    context: &Context,
    vhost: &str,
    connection: &Connection,
    last: LastCheck,
) -> Result<bool, BrokerError> {
    let state = policy_canary::state(connection, names::CANARY).await?;
    if state == CanaryState::Intact {
        return Ok(false);
    }
    // A broker alarm would block the reader's acks if the reader's own connection published.
    let publisher = Connection::open(&context.endpoint, vhost, "canary").await?;
    let was_intact = policy_canary::declare_and_fill(&publisher, names::CANARY, Vec::new()).await?;
    publisher.close().await;
    Ok(match last {
        LastCheck::None => !was_intact && state == CanaryState::Depleted,
        LastCheck::Intact => !was_intact,
        LastCheck::Failed => false,
    })
}
