//! This file writes the methods that declare, bind, purge and delete queues, and reads the counts
//! in their replies.

use bytes::Bytes;

use super::encoding::OwnedMethod;
use super::id::{self, MethodId};
use crate::amqp::reader::Malformed;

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
pub(super) fn on_queue(id: MethodId, queue: &str) -> OwnedMethod {
    OwnedMethod::new(id).reserved().short_string(queue)
}
