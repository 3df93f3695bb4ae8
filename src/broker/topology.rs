//! This file declares and inspects the sidecar's own exchanges and queues.
//!
//! A user's policy for all queues also covers these queues, and the broker takes the lower of a
//! policy's limit and an argument's. So no queue here drops a message that expires or exceeds a
//! limit. The queue dead-letters the message, at least once, to a queue that the sidecar reads.
//!
//! ```text
//! intake, fronts, retry, dead ─> x-delayed.expired ─> (only while a sidecar reads) x-delayed.held
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::{BrokerError, Channel, Connection};
use crate::amqp::methods::{self, OwnedMethod, QueueCounts};
use crate::amqp::{Close, Value};
use crate::names;

/// A quorum queue drops a message after this many deliveries, which include those to lost
/// connections. There is no value that means "never" on every version of RabbitMQ.
pub const DELIVERY_LIMIT: i32 = i32::MAX;
/// A message that was routed just before an unbind gets this long to reach its queue.
const ROUTING_GRACE: Duration = Duration::from_millis(500);

/// Each vhost has a lock that is held while an outdated queue is replaced, so that no other task
/// binds the queue again meanwhile.
static REPLACING: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>> =
    Mutex::new(BTreeMap::new());

pub type Arguments = Vec<(&'static str, Value<'static>)>;

/// A `QueueVersion` says which arguments one of the sidecar's queues has. A queue's arguments
/// cannot change while it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueVersion {
    Current,
    /// The queue has the arguments that xdelay 0.2 declared, or wrote into converted definitions.
    Outdated,
}

/// Declares one of the sidecar's fanout exchanges, and the queue of the same name behind it.
pub async fn declare_exchange_and_queue(
    channel: &mut Channel,
    name: &str,
) -> Result<QueueCounts, BrokerError> {
    let (counts, version) = declare_with_version(channel, name).await?;
    let _replacing = match version {
        QueueVersion::Outdated => Some(lock_replacing(&channel.connection).await),
        QueueVersion::Current => None,
    };
    channel.call(declare_own_exchange(name)).await?;
    channel.call(methods::bind(name, name)).await?;
    Ok(counts)
}

pub async fn declare_own_queue(
    channel: &mut Channel,
    name: &str,
) -> Result<QueueCounts, BrokerError> {
    Ok(declare_with_version(channel, name).await?.0)
}

/// Declares one of the sidecar's queues. An existing queue with outdated arguments is accepted as
/// it is.
pub async fn declare_with_version(
    channel: &mut Channel,
    name: &str,
) -> Result<(QueueCounts, QueueVersion), BrokerError> {
    let connection = channel.connection.clone();
    let is_outdated = &connection.io.is_queue_outdated;
    let known = is_outdated.lock().remove(name);
    let (counts, version) = match known {
        Some(false) => (declare_current(channel, name).await?, QueueVersion::Current),
        Some(true) => (queue_counts(channel, name).await?, QueueVersion::Outdated),
        // A refusal closes the channel, and the caller's channel may have consumers, so a new
        // channel makes the first attempt.
        None => match declare_current(&mut connection.channel().await?, name).await {
            Err(BrokerError::ChannelClosed(Close { code: 406, .. })) => {
                let counts = declare_quorum_queue(channel, name, outdated_arguments(name)).await?;
                (counts, QueueVersion::Outdated)
            }
            counts => (counts?, QueueVersion::Current),
        },
    };
    is_outdated
        .lock()
        .insert(name.into(), version == QueueVersion::Outdated);
    Ok((counts, version))
}

/// Gives an outdated queue the current arguments, if it is empty and has no consumer.
///
/// This is safe only for a queue whose senders keep a message that finds no route.
pub async fn replace_if_outdated(connection: &Connection, name: &str) -> Result<(), BrokerError> {
    let channel = &mut connection.channel().await?;
    let (counts, version) = declare_with_version(channel, name).await?;
    if version == QueueVersion::Current || counts.messages > 0 || counts.consumers > 0 {
        return Ok(());
    }
    let replacing = lock_replacing(connection).await;
    channel.call(methods::unbind(name, name, "")).await?;
    tokio::time::sleep(ROUTING_GRACE).await;
    if is_surely_idle(connection, name).await? {
        delete_own_queue(channel, name).await?;
        declare_current(channel, name).await?;
    }
    drop(replacing);
    declare_exchange_and_queue(channel, name).await.map(drop)
}

/// Deletes one of the sidecar's queues, whatever it holds.
pub async fn delete_own_queue(channel: &mut Channel, name: &str) -> Result<(), BrokerError> {
    channel.call(methods::delete_queue(name)).await?;
    channel.connection.io.is_queue_outdated.lock().remove(name);
    Ok(())
}

async fn lock_replacing(connection: &Connection) -> OwnedMutexGuard<()> {
    let lock = REPLACING
        .lock()
        .entry(connection.negotiated.vhost.clone())
        .or_default()
        .clone();
    lock.lock_owned().await
}

/// Returns true if the queue is certainly empty and has no other consumer. The broker also reports
/// zeros for a queue that is slow to answer, so this adds a consumer: a reply that counts that
/// consumer came from the queue itself.
async fn is_surely_idle(connection: &Connection, name: &str) -> Result<bool, BrokerError> {
    let channel = &mut connection.channel().await?;
    channel.call(methods::prefetch(1)).await?;
    channel.call(methods::consume(name)).await?;
    let counts = queue_counts(channel, name).await?;
    channel.call(methods::stop_consuming(name)).await?;
    Ok(counts.messages == 0 && counts.consumers == 1 && !channel.has_event_ready())
}

/// Returns the current arguments of one of the sidecar's queues, apart from `x-queue-type`.
pub fn queue_arguments(name: &str) -> Arguments {
    if name == names::OWNER_ALIVE {
        return vec![single_active_consumer(), no_wait_for_lost_node()];
    }
    let mut arguments = dead_lettering(match name {
        names::EXPIRED | names::HELD => names::HELD_ROUTE,
        _ => names::EXPIRED,
    });
    arguments.extend([
        ("x-delivery-limit", DELIVERY_LIMIT.into()),
        // From RabbitMQ 4.3, a policy can hide a returned message for a while. Zero turns that off.
        ("x-delayed-retry-min", 0.into()),
        no_wait_for_lost_node(),
    ]);
    arguments
}

/// From RabbitMQ 4.3, a queue keeps the consumers of a lost node and their messages for a minute.
/// With this argument it gives them up at once, as earlier versions do.
fn no_wait_for_lost_node() -> (&'static str, Value<'static>) {
    ("x-consumer-disconnected-timeout", 0.into())
}

fn single_active_consumer() -> (&'static str, Value<'static>) {
    ("x-single-active-consumer", true.into())
}

fn outdated_arguments(name: &str) -> Arguments {
    if name == names::OWNER_ALIVE {
        return vec![single_active_consumer()];
    }
    let mut arguments = vec![("x-delivery-limit", DELIVERY_LIMIT.into())];
    if ![names::DEAD, names::EXPIRED].contains(&name) {
        arguments.extend(dead_lettering(names::EXPIRED));
    }
    arguments
}

/// Returns the arguments with which the broker keeps a dead-lettered message until a queue has
/// taken it.
fn dead_lettering(exchange: &'static str) -> Arguments {
    vec![
        ("x-dead-letter-exchange", exchange.into()),
        ("x-dead-letter-strategy", "at-least-once".into()),
        ("x-overflow", "reject-publish".into()),
    ]
}

pub fn declare_own_exchange(name: &str) -> OwnedMethod {
    // The sidecar trusts `x-death` on messages from these two exchanges, so publishers must not be
    // able to write to them.
    let internal = [names::RETRY, names::EXPIRED].contains(&name);
    methods::declare_fanout(name, |it| it.internal = internal)
}

async fn declare_current(channel: &mut Channel, name: &str) -> Result<QueueCounts, BrokerError> {
    declare_quorum_queue(channel, name, queue_arguments(name)).await
}

pub async fn declare_quorum_queue(
    channel: &mut Channel,
    name: &str,
    mut arguments: Arguments,
) -> Result<QueueCounts, BrokerError> {
    arguments.push(("x-queue-type", "quorum".into()));
    let declare = methods::declare_queue(name, |it| it.arguments = methods::table(arguments));
    Ok(methods::read_queue_declare_ok(&channel.call(declare).await?)?.1)
}

/// Returns the counts of a queue, or fails with 404 if the queue does not exist.
pub async fn queue_counts(channel: &mut Channel, name: &str) -> Result<QueueCounts, BrokerError> {
    let declare = methods::declare_queue(name, |it| it.passive = true);
    Ok(methods::read_queue_declare_ok(&channel.call(declare).await?)?.1)
}

/// Waits until a queue has at most `most` consumers, and so has taken back what the others held.
/// This gives up after about a second, because the queue may have consumers that are not the
/// sidecar's.
pub async fn await_consumers(
    connection: &Connection,
    name: &str,
    most: u32,
) -> Result<(), BrokerError> {
    let channel = &mut connection.channel().await?;
    for _ in 0..500 {
        if queue_counts(channel, name).await?.consumers <= most {
            break;
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}

pub async fn has_queue(connection: &Connection, name: &str) -> Result<bool, BrokerError> {
    exists(
        connection,
        methods::declare_queue(name, |it| it.passive = true),
    )
    .await
}

pub async fn has_exchange(connection: &Connection, name: &str) -> Result<bool, BrokerError> {
    exists(
        connection,
        methods::declare_fanout(name, |it| it.passive = true),
    )
    .await
}

async fn exists(
    connection: &Connection,
    passive_declare: OwnedMethod,
) -> Result<bool, BrokerError> {
    match connection.channel().await?.call(passive_declare).await {
        Err(BrokerError::ChannelClosed(Close { code: 404, .. })) => Ok(false),
        reply => reply.map(|_| true),
    }
}
