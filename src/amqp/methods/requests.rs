//! This file writes the requests that the sidecar's own client makes about channels, queues and
//! consumers.

use bytes::Bytes;

use super::encoding::OwnedMethod;
use super::id::{self, MethodId};
use crate::amqp::primitives::Malformed;

/// These are the fields of `queue.declare`, apart from the queue's name.
#[derive(Debug, Default)]
pub struct QueueOptions {
    pub passive: bool,
    pub durable: bool,
    pub exclusive: bool,
    pub auto_delete: bool,
    pub arguments: Bytes,
}

/// The broker reports these counts when a queue is declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueCounts {
    /// This count leaves out the messages that a consumer holds unacknowledged.
    pub messages: u32,
    pub consumers: u32,
}

pub fn open_channel() -> OwnedMethod {
    OwnedMethod::new(id::CHANNEL_OPEN).short_string("")
}

pub fn select_confirms() -> OwnedMethod {
    OwnedMethod::new(id::CONFIRM_SELECT).bits([])
}

pub fn select_transactions() -> OwnedMethod {
    OwnedMethod::new(id::TX_SELECT)
}

pub fn roll_back() -> OwnedMethod {
    OwnedMethod::new(id::TX_ROLLBACK)
}

/// Limits how many unacknowledged messages each new consumer of the channel may hold.
pub fn prefetch(count: u16) -> OwnedMethod {
    let no_size_limit = 0u32;
    OwnedMethod::new(id::QOS)
        .number(no_size_limit.to_be_bytes())
        .number(count.to_be_bytes())
        .bits([])
}

/// Starts a consumer that acknowledges, and whose tag is the queue's name.
pub fn consume(queue: &str) -> OwnedMethod {
    consume_with(queue, queue, &[])
}

/// Starts a consumer that acknowledges. `arguments` is an encoded [`super::table`].
pub fn consume_with(queue: &str, consumer_tag: &str, arguments: &[u8]) -> OwnedMethod {
    on_queue(id::CONSUME, queue)
        .short_string(consumer_tag)
        .bits([])
        .long_string(arguments)
}

pub fn stop_consuming(consumer_tag: &str) -> OwnedMethod {
    OwnedMethod::new(id::CANCEL)
        .short_string(consumer_tag)
        .bits([])
}

/// Returns every unacknowledged delivery, up to and including `tag`, to its queue.
pub fn requeue_up_to(tag: u64) -> OwnedMethod {
    let (multiple, requeue) = (true, true);
    OwnedMethod::new(id::NACK)
        .number(tag.to_be_bytes())
        .bits([multiple, requeue])
}

/// Declares a durable queue, with whatever `adjust` changes.
pub fn declare_queue(name: &str, adjust: impl FnOnce(&mut QueueOptions)) -> OwnedMethod {
    let mut it = QueueOptions {
        durable: true,
        ..QueueOptions::default()
    };
    adjust(&mut it);
    on_queue(id::QUEUE_DECLARE, name)
        .bits([it.passive, it.durable, it.exclusive, it.auto_delete])
        .long_string(it.arguments)
}

/// Returns the queue's name and counts from a `queue.declare-ok`, and fails for any other method.
pub fn read_queue_declare_ok(reply: &OwnedMethod) -> Result<(&[u8], QueueCounts), Malformed> {
    let mut fields = reply.fields_of(id::QUEUE_DECLARE_OK)?;
    let (name, messages, consumers) = (fields.short_string()?, fields.u32()?, fields.u32()?);
    let counts = QueueCounts {
        messages,
        consumers,
    };
    Ok((name, counts))
}

pub fn purge_queue(name: &str) -> OwnedMethod {
    on_queue(id::QUEUE_PURGE, name).bits([])
}

pub fn delete_queue(name: &str) -> OwnedMethod {
    on_queue(id::QUEUE_DELETE, name).bits([])
}

/// Binds a queue with the empty routing key.
pub fn bind(queue: &str, exchange: &str) -> OwnedMethod {
    bind_with_key(queue, exchange, "")
}

pub fn bind_with_key(queue: &str, exchange: &str, routing_key: &str) -> OwnedMethod {
    on_queue(id::QUEUE_BIND, queue)
        .short_string(exchange)
        .short_string(routing_key)
        .bits([])
        .long_string([])
}

pub fn unbind(queue: &str, exchange: &str, routing_key: &str) -> OwnedMethod {
    on_queue(id::QUEUE_UNBIND, queue)
        .short_string(exchange)
        .short_string(routing_key)
        .long_string([])
}

/// Starts a method whose first field, after the reserved one, is a queue's name.
fn on_queue(id: MethodId, queue: &str) -> OwnedMethod {
    OwnedMethod::new(id).reserved().short_string(queue)
}
