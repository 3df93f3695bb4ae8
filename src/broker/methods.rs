//! The methods that the sidecar sends, by what it uses them for.

use amq_protocol::protocol::{AMQPClass, basic, channel, confirm, connection, exchange, queue, tx};
use amq_protocol::types::{AMQPValue, FieldTable, ShortString};

pub fn close_connection() -> AMQPClass {
    AMQPClass::Connection(connection::AMQPMethod::Close(connection::Close {
        reply_code: 200,
        ..Default::default()
    }))
}

pub fn connection_closed() -> AMQPClass {
    AMQPClass::Connection(connection::AMQPMethod::CloseOk(Default::default()))
}

pub fn open_channel() -> AMQPClass {
    AMQPClass::Channel(channel::AMQPMethod::Open(Default::default()))
}

pub fn close_channel() -> AMQPClass {
    AMQPClass::Channel(channel::AMQPMethod::Close(channel::Close {
        reply_code: 200,
        ..Default::default()
    }))
}

pub fn channel_closed() -> AMQPClass {
    AMQPClass::Channel(channel::AMQPMethod::CloseOk(Default::default()))
}

pub fn select_confirms() -> AMQPClass {
    AMQPClass::Confirm(confirm::AMQPMethod::Select(Default::default()))
}

pub fn select_transactions() -> AMQPClass {
    AMQPClass::Tx(tx::AMQPMethod::Select(Default::default()))
}

pub fn roll_back() -> AMQPClass {
    AMQPClass::Tx(tx::AMQPMethod::Rollback(Default::default()))
}

pub fn prefetch(prefetch_count: u16) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos {
        prefetch_count,
        global: false,
    }))
}

pub fn is_prefetch_ok(reply: &AMQPClass) -> bool {
    matches!(reply, AMQPClass::Basic(basic::AMQPMethod::QosOk(_)))
}

/// The consumer's tag is the queue's name.
pub fn consume(queue: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Consume(basic::Consume {
        queue: short(queue),
        consumer_tag: short(queue),
        ..Default::default()
    }))
}

pub fn stop_consuming(queue: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Cancel(basic::Cancel {
        consumer_tag: short(queue),
        nowait: false,
    }))
}

pub fn requeue_up_to(delivery_tag: u64) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Nack(basic::Nack {
        delivery_tag,
        multiple: true,
        requeue: true,
    }))
}

/// A durable fanout exchange, with whatever `adjust` changes.
pub fn declare_fanout(name: &str, adjust: impl FnOnce(&mut exchange::Declare)) -> AMQPClass {
    let mut declare = exchange::Declare {
        exchange: short(name),
        kind: short("fanout"),
        durable: true,
        ..Default::default()
    };
    adjust(&mut declare);
    AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))
}

pub fn delete_exchange(name: &str) -> AMQPClass {
    AMQPClass::Exchange(exchange::AMQPMethod::Delete(exchange::Delete {
        exchange: short(name),
        ..Default::default()
    }))
}

/// A durable queue, with whatever `adjust` changes.
pub fn declare_queue(name: &str, adjust: impl FnOnce(&mut queue::Declare)) -> AMQPClass {
    let mut declare = queue::Declare {
        queue: short(name),
        durable: true,
        ..Default::default()
    };
    adjust(&mut declare);
    AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
}

pub fn delete_queue(name: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Delete(queue::Delete {
        queue: short(name),
        ..Default::default()
    }))
}

pub fn bind(queue: &str, exchange: &str) -> AMQPClass {
    bind_with_key(queue, exchange, "")
}

pub fn bind_with_key(queue: &str, exchange: &str, key: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Bind(queue::Bind {
        queue: short(queue),
        exchange: short(exchange),
        routing_key: short(key),
        ..Default::default()
    }))
}

pub fn unbind(queue: &str, exchange: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Unbind(queue::Unbind {
        queue: short(queue),
        exchange: short(exchange),
        ..Default::default()
    }))
}

/// Names are checked against AMQP's limit where they come in.
pub fn short(text: &str) -> ShortString {
    ShortString::truncated(text)
}

pub fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub fn table<'a>(fields: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in fields {
        table.insert(short(name), value);
    }
    table
}
