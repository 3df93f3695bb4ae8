//! A queue with two messages that nobody reads, which shows whether a policy drops messages.
//!
//! AMQP cannot list policies. A policy for all queues covers this one too, so its messages go when
//! those of the sidecar's other queues would: at once with `overflow`, and after their time with
//! `message-ttl` or `expires`.

use super::topology::{self, Arguments};
use super::{BrokerError, Channel, ChannelEvent, Connection};
use crate::amqp::methods;
use crate::amqp::{Close, Properties, Publish};
use crate::names;

/// A quorum queue that rejects publishes takes one more than its limit. One that drops its oldest
/// message does not.
const MAX_LENGTH: i32 = 1;
const MESSAGES: u32 = 2;
const POLL_ATTEMPTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CanaryState {
    Intact,
    Depleted,
    Absent,
}

/// Declares and refills the queue, and says whether it was whole. It publishes, so an alarm holds up
/// all of `link`.
pub async fn declare_and_fill(
    link: &Connection,
    name: &str,
    mut arguments: Arguments,
) -> Result<bool, BrokerError> {
    arguments.extend([
        ("x-max-length", MAX_LENGTH.into()),
        ("x-overflow", "reject-publish".into()),
        // No exchange has this name. Without the argument, a policy would send them to the user's.
        ("x-dead-letter-exchange", names::NOWHERE.into()),
    ]);
    let mut channel = link.channel().await?;
    topology::declare_quorum_queue(&mut channel, name, arguments).await?;
    let was_whole = purge(&mut channel, name).await?;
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
    Ok(was_whole)
}

/// Empties the queue, and says whether it was whole.
pub async fn purge(channel: &mut Channel, name: &str) -> Result<bool, BrokerError> {
    let reply = channel.call(methods::purge_queue(name)).await?;
    Ok(reply.fields_of(methods::QUEUE_PURGE_OK)?.u32()? >= MESSAGES)
}

/// The broker also calls a queue empty that is slow to answer, so it is asked a few times.
pub async fn state(link: &Connection, name: &str) -> Result<CanaryState, BrokerError> {
    let mut channel = link.channel().await?;
    for _ in 0..POLL_ATTEMPTS {
        match topology::queue_counts(&mut channel, name).await {
            Ok(depth) if depth.messages >= MESSAGES => return Ok(CanaryState::Intact),
            Ok(_) => {}
            Err(BrokerError::ChannelClosed(Close { code: 404, .. })) => {
                return Ok(CanaryState::Absent);
            }
            Err(fault) => return Err(fault),
        }
    }
    Ok(CanaryState::Depleted)
}
