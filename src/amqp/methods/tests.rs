//! These tests compare the method codec with an independent one, the `amq-protocol` crate.

use amq_protocol::frame::{AMQPFrame, gen_frame};
use amq_protocol::protocol::{AMQPClass, basic, channel, confirm, connection, exchange, queue, tx};
use amq_protocol::types::{AMQPValue, FieldTable};

use super::*;
use crate::amqp::{Frame, FrameCodec, Value};

/// Encodes a method with `amq-protocol`. Fields that are left out have their default values.
macro_rules! reference {
    ($class:ident, $module:ident::$method:ident { $($field:ident: $value:expr),* }) => {{
        #[allow(clippy::needless_update)]
        let fields = $module::$method { $($field: $value,)* ..Default::default() };
        let method = AMQPClass::$class($module::AMQPMethod::$method(fields));
        let channel = u16::from(!matches!(method, AMQPClass::Connection(_)));
        let frame = AMQPFrame::Method(channel, method);
        split(&gen_frame(&frame)(Vec::new().into()).unwrap().write)
    }};
}

fn split(wire: &[u8]) -> Frame {
    let codec = FrameCodec { frame_max: 4096 };
    codec.split(&mut wire.into()).unwrap().unwrap()
}

fn framed(method: &OwnedMethod) -> Frame {
    let mut wire = Vec::new();
    method.put(&mut wire, 1);
    split(&wire)
}

/// Returns one table in both forms. Its names are in order, because `amq-protocol` sorts them.
fn tables() -> (bytes::Bytes, FieldTable) {
    let ours: [Value; 4] = [true.into(), 7.into(), 7i64.into(), "text".into()];
    let text = AMQPValue::LongString("text".into());
    let theirs = [true.into(), 7.into(), AMQPValue::LongLongInt(7), text];
    let names = ["a", "b", "c", "d"];
    let mut reference = FieldTable::default();
    for (name, value) in names.into_iter().zip(theirs) {
        reference.insert(name.into(), value);
    }
    (table(names.into_iter().zip(ours)), reference)
}

#[test]
#[rustfmt::skip]
fn each_request_has_the_bytes_that_the_reference_codec_writes() {
    let (ours, theirs) = tables();
    let pairs = [
        (start_ok(&ours, "PLAIN", b"r"), reference!(Connection, connection::StartOk {
            client_properties: theirs.clone(), mechanism: "PLAIN".into(), response: "r".into(),
            locale: "en_US".into()
        })),
        (open_vhost("v"), reference!(Connection, connection::Open { virtual_host: "v".into() })),
        (update_secret("s", "r"), reference!(Connection, connection::UpdateSecret {
            new_secret: "s".into(), reason: "r".into()
        })),
        (open_channel(), reference!(Channel, channel::Open {})),
        (select_confirms(), reference!(Confirm, confirm::Select {})),
        (select_transactions(), reference!(Tx, tx::Select {})),
        (roll_back(), reference!(Tx, tx::Rollback {})),
        (prefetch(9), reference!(Basic, basic::Qos { prefetch_count: 9 })),
        (consume_with("q", "t", &ours), reference!(Basic, basic::Consume {
            queue: "q".into(), consumer_tag: "t".into(), arguments: theirs.clone()
        })),
        (stop_consuming("t"), reference!(Basic, basic::Cancel { consumer_tag: "t".into() })),
        (requeue_up_to(9), reference!(Basic, basic::Nack {
            delivery_tag: 9, multiple: true, requeue: true
        })),
        (declare_fanout("e", |it| it.internal = true), reference!(Exchange, exchange::Declare {
            exchange: "e".into(), kind: "fanout".into(), durable: true, internal: true
        })),
        (delete_exchange("e"), reference!(Exchange, exchange::Delete { exchange: "e".into() })),
        (bind_exchange("d", "s", "k"), reference!(Exchange, exchange::Bind {
            destination: "d".into(), source: "s".into(), routing_key: "k".into()
        })),
        (declare_queue("q", |it| it.exclusive = true), reference!(Queue, queue::Declare {
            queue: "q".into(), durable: true, exclusive: true
        })),
        (purge_queue("q"), reference!(Queue, queue::Purge { queue: "q".into() })),
        (delete_queue("q"), reference!(Queue, queue::Delete { queue: "q".into() })),
        (bind_with_key("q", "e", "k"), reference!(Queue, queue::Bind {
            queue: "q".into(), exchange: "e".into(), routing_key: "k".into()
        })),
        (unbind("q", "e", "k"), reference!(Queue, queue::Unbind {
            queue: "q".into(), exchange: "e".into(), routing_key: "k".into()
        })),
    ];
    for (ours, theirs) in pairs {
        assert_eq!(framed(&ours).payload(), theirs.payload(), "{ours:?}");
    }
}

#[test]
fn the_handshake_methods_are_written_back_as_they_were_read() {
    let start = reference!(
        Connection,
        connection::Start {
            version_minor: 9,
            server_properties: tables().1,
            mechanisms: "PLAIN".into()
        }
    );
    let tune = reference!(
        Connection,
        connection::Tune {
            channel_max: 1,
            frame_max: 2,
            heartbeat: 3
        }
    );
    let mut out = Vec::new();
    let fields = |frame| read_id(frame).unwrap().1;
    ConnectionStart::parse(fields(&start))
        .unwrap()
        .put(&mut out);
    let tuning = Tuning::parse(fields(&tune)).unwrap();
    tuning.put(&mut out, CONNECTION_TUNE);
    assert_eq!(out, [&start.wire()[..], tune.wire()].concat());
    assert_eq!((tuning.channel_max, tuning.frame_max), (1, 2));
}

#[test]
fn an_exchange_method_is_written_back_with_only_its_no_wait_bit_changed() {
    let declare = |nowait| {
        reference!(
            Exchange,
            exchange::Declare {
                exchange: "e".into(),
                auto_delete: true,
                nowait: nowait,
                arguments: tables().1
            }
        )
    };
    for (no_wait, reply) in [(false, Some(EXCHANGE_DECLARE_OK)), (true, None)] {
        let (method, awaited) = ExchangeMethod::parse(&declare(no_wait)).unwrap();
        assert_eq!((framed(&method.encode()), awaited), (declare(false), reply));
    }
}

#[test]
fn a_reply_is_read_only_as_the_method_that_it_is() {
    let frame = reference!(
        Queue,
        queue::DeclareOk {
            queue: "q".into(),
            message_count: 5,
            consumer_count: 2
        }
    );
    let reply = OwnedMethod::parse(&frame).unwrap();
    let (name, counts) = read_queue_declare_ok(&reply).unwrap();
    assert_eq!((name, counts.messages, counts.consumers), (&b"q"[..], 5, 2));
    assert!(reply.fields_of(QUEUE_PURGE_OK).is_err());
}

#[test]
fn a_name_that_is_too_long_is_cut_between_characters() {
    let expected = reference!(
        Queue,
        queue::Delete {
            queue: "é".repeat(127).into()
        }
    );
    assert_eq!(framed(&delete_queue(&"é".repeat(128))), expected);
}
