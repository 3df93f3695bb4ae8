//! Protects the sidecar's queues from the user's policies, and reports policies that drop messages.
//!
//! With `message-ttl` and no reader, a message expires in its queue, and again in
//! [`names::EXPIRED`]. That queue dead-letters to [`names::HELD_ROUTE`], which exists only while a
//! sidecar reads. Until then the broker keeps the message, and tries again every three minutes. A
//! route that was always there would only lead to one more queue to expire in.

use std::time::Duration;

use super::queue_outages::QueueOutages;
use crate::amqp::methods::{self, OwnedMethod};
use crate::broker::canary::{self, CanaryState};
use crate::broker::{BrokerError, Channel, Connection, topology};
use crate::context::Context;
use crate::{clock, names};

const CANARY_PERIOD: Duration = Duration::from_secs(5);
const WARNING: &str = "a RabbitMQ policy removes messages from xdelay's queues: run `xdelay doctor --definitions`, which prints a policy that exempts them";

/// Declares [`names::HELD_ROUTE`], so that the broker can pass on the expired messages that it has
/// kept. The route exists for as long as the returned channel is open.
pub async fn open_held_route(
    link: &Connection,
    outages: &QueueOutages,
) -> Result<Channel, BrokerError> {
    // The broker, or the store, keeps what is sent to these two queues while they are replaced.
    for queue in [names::EXPIRED, names::DEAD] {
        if !outages.is_down(queue) {
            topology::replace_if_outdated(link, queue).await?;
        }
    }
    topology::declare_exchange_and_queue(&mut link.channel().await?, names::HELD).await?;
    // The exchange is deleted with its only binding, which is deleted with this temporary queue. No
    // message matches the binding, so all go to the alternate exchange.
    let anchor = names::temporary();
    let mut channel = link.channel().await?;
    for method in [
        methods::declare_queue(&anchor, |it| {
            (it.durable, it.exclusive, it.auto_delete) = (false, true, true);
        }),
        methods::consume(&anchor),
        held_route(),
        methods::bind_with_key(&anchor, names::HELD_ROUTE, &anchor),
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
pub async fn watch_canary<T>(context: &Context, vhost: &str, link: &Connection) -> T {
    let lost_at = &context.metrics.canary_lost_timestamp_seconds;
    let lost_at = lost_at.with_label_values(&[vhost]);
    let mut last = LastCheck::None;
    loop {
        last = match is_canary_lost(context, vhost, link, last).await {
            Ok(is_lost) => {
                if is_lost {
                    tracing::warn!(vhost, "{WARNING}");
                    lost_at.set((clock::now_ms() / 1000) as i64);
                }
                LastCheck::Intact
            }
            Err(fault) => {
                tracing::warn!(vhost, "cannot keep {}: {fault}", names::CANARY);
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
    link: &Connection,
    last: LastCheck,
) -> Result<bool, BrokerError> {
    let state = canary::state(link, names::CANARY).await?;
    if state == CanaryState::Intact {
        return Ok(false);
    }
    // A broker alarm would block the reader's acks if the reader's own connection published.
    let own = Connection::open(&context.endpoint, vhost, "canary").await?;
    let was_whole = canary::declare_and_fill(&own, names::CANARY, Vec::new()).await?;
    own.close().await;
    Ok(match last {
        LastCheck::None => !was_whole && state == CanaryState::Depleted,
        LastCheck::Intact => !was_whole,
        LastCheck::Failed => false,
    })
}
