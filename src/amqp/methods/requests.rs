//! This file writes the methods that open a channel, set its mode, and start or stop its consumers.

use super::encoding::OwnedMethod;
use super::id;
use super::queue::on_queue;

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
