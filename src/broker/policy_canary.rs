//! This file keeps the canary: a queue with two messages that nobody consumes, which shows whether
//! a RabbitMQ policy drops messages.
//!
//! AMQP cannot list policies. A policy for all queues covers the canary too, so the canary loses
//! its messages when the sidecar's other queues would: at once with `overflow`, and after a while
//! with `message-ttl` or `expires`.

use super::topology::{self, Arguments};
use super::{BrokerError, Channel, ChannelEvent, Connection};
use crate::amqp::methods;
use crate::amqp::{Close, Properties, Publish};
use crate::names;

/// A quorum queue that rejects publishes takes one message more than its limit, and so keeps both.
/// A queue that a policy makes drop its oldest message keeps only one.
const MAX_LENGTH: i32 = 1;
const MESSAGES: u32 = 2;
const POLL_ATTEMPTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CanaryState {
    Intact,
    Depleted,
    Absent,
}

/// Declares and refills the canary, and returns true if it was intact. This publishes, so a broker
/// alarm blocks all of `connection`.
pub async fn declare_and_fill(
    connection: &Connection,
    name: &str,
    mut arguments: Arguments,
) -> Result<bool, BrokerError> {
    arguments.extend([
        ("x-max-length", MAX_LENGTH.into()),
        ("x-overflow", "reject-publish".into()),
        // No exchange has this name. Without the argument, a policy could dead-letter the canary's
        // messages to a user's exchange.
        ("x-dead-letter-exchange", names::NOWHERE.into()),
    ]);
    let mut channel = connection.channel().await?;
    topology::declare_quorum_queue(&mut channel, name, arguments).await?;
    let was_intact = purge(&mut channel, name).await?;
    for method in [
        methods::declare_fanout(name, |it| it.auto_delete = true),
        methods::bind(name, name),
        methods::select_confirms(),
    ] {
        channel.call(method).await?;
    }
    for _ in 0..MESSAGES {
        let publish = Publish::to(name.as_bytes(), b"");
        channel.publish(publish, &Properties::default().encode(), b"");
        channel.flush();
        while !matches!(
            channel.next().await?,
            ChannelEvent::Ack(_) | ChannelEvent::Nack(_)
        ) {}
    }
    channel.call(methods::delete_exchange(name)).await?;
    Ok(was_intact)
}

/// Empties the canary, and returns true if it was intact.
pub async fn purge(channel: &mut Channel, name: &str) -> Result<bool, BrokerError> {
    let reply = channel.call(methods::purge_queue(name)).await?;
    Ok(reply.fields_of(methods::QUEUE_PURGE_OK)?.u32()? >= MESSAGES)
}

/// Finds out whether the canary still has its messages. This asks several times, because the broker
/// also reports zero messages for a queue that is slow to answer.
pub async fn state(connection: &Connection, name: &str) -> Result<CanaryState, BrokerError> {
    let mut channel = connection.channel().await?;
    for _ in 0..POLL_ATTEMPTS {
        match topology::queue_counts(&mut channel, name).await {
            Ok(counts) if counts.messages >= MESSAGES => return Ok(CanaryState::Intact),
            Ok(_) => {}
            Err(BrokerError::ChannelClosed(Close { code: 404, .. })) => {
                return Ok(CanaryState::Absent);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(CanaryState::Depleted)
}
