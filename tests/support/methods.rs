//! This file builds, writes and reads AMQP methods with the `amq-protocol` crate, so that tests
//! check xdelay's own codec against an independent one.

use amq_protocol::frame::{AMQPFrame, gen_frame, parse_frame};
use amq_protocol::protocol::{AMQPClass, basic, channel, confirm, connection, exchange, queue, tx};
use xdelay::amqp::Frame;

pub fn put(out: &mut Vec<u8>, channel: u16, method: AMQPClass) {
    let frame = AMQPFrame::Method(channel, method);
    out.extend(gen_frame(&frame)(Vec::new().into()).unwrap().write);
}

pub fn parse(frame: &Frame) -> AMQPClass {
    match parse_frame(&frame.wire()[..]) {
        Ok((_, AMQPFrame::Method(_, method))) => method,
        _ => panic!("{frame:?} is no method"),
    }
}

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

/// The consumer's tag is the queue's name.
pub fn consume(queue: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Consume(basic::Consume {
        queue: queue.into(),
        consumer_tag: queue.into(),
        ..Default::default()
    }))
}

pub fn stop_consuming(queue: &str) -> AMQPClass {
    AMQPClass::Basic(basic::AMQPMethod::Cancel(basic::Cancel {
        consumer_tag: queue.into(),
        nowait: false,
    }))
}

/// Declares a durable fanout exchange, with whatever `adjust` changes.
pub fn declare_fanout(name: &str, adjust: impl FnOnce(&mut exchange::Declare)) -> AMQPClass {
    let mut declare = exchange::Declare {
        exchange: name.into(),
        kind: "fanout".into(),
        durable: true,
        ..Default::default()
    };
    adjust(&mut declare);
    AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))
}

pub fn delete_exchange(name: &str) -> AMQPClass {
    AMQPClass::Exchange(exchange::AMQPMethod::Delete(exchange::Delete {
        exchange: name.into(),
        ..Default::default()
    }))
}

/// Declares a durable queue, with whatever `adjust` changes.
pub fn declare_queue(name: &str, adjust: impl FnOnce(&mut queue::Declare)) -> AMQPClass {
    let mut declare = queue::Declare {
        queue: name.into(),
        durable: true,
        ..Default::default()
    };
    adjust(&mut declare);
    AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
}

pub fn bind(queue: &str, exchange: &str) -> AMQPClass {
    AMQPClass::Queue(queue::AMQPMethod::Bind(queue::Bind {
        queue: queue.into(),
        exchange: exchange.into(),
        ..Default::default()
    }))
}
