//! This file publishes messages that a consumer over AMQP 0-9-1 cannot receive.

use serde_json::json;
use xdelay::amqp::v1::Field::{Binary, Bool, List, Null, Symbol, Text, Uint};
use xdelay::amqp::v1::{Field, kind};
use xdelay::broker::{Amqp1Session, Endpoint};

use super::broker::Broker;
use super::vhost::Vhost;
use super::wait::within;

const PROPERTIES: u8 = 0x73;
const APPLICATION_PROPERTIES: u8 = 0x74;
const DATA: u8 = 0x75;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poison {
    /// This AMQP 1.0 message has a UUID application property, which crashes the consumer's channel.
    Uuid,
    /// This AMQP 1.0 message has a content type too long for 0-9-1, which crashes the channel's
    /// writer.
    LongContentType,
    /// This message has a header of 3 MiB, and is published over HTTP.
    HugeHeader,
}

impl Poison {
    /// Returns the kinds that this broker accepts. RabbitMQ 3 does not keep AMQP 1.0 messages in
    /// that form.
    pub async fn kinds(broker: &Broker) -> &'static [Self] {
        match broker.version().await >= (4, 0) {
            true => &[Self::Uuid, Self::LongContentType, Self::HugeHeader],
            false => &[Self::HugeHeader],
        }
    }

    /// Puts such a message in a queue, and waits for the broker to accept it. The message becomes a
    /// dead letter with the reason `unreadable`, whose body ends with `body`.
    pub async fn send(self, vhost: &Vhost, queue: &str, body: &str) {
        let mut message = Vec::new();
        List(kind::HEADER, &[Bool(true)]).put(&mut message);
        match self {
            Self::HugeHeader => return send_huge_header(vhost, queue, body).await,
            Self::Uuid => {
                let map = [0xc1, 22, 2, 0xa1, 2, b'i', b'd', 0x98];
                message.extend([0, 0x53, APPLICATION_PROPERTIES]);
                message.extend(map.into_iter().chain([7; 16]));
            }
            Self::LongContentType => {
                let long = "x".repeat(300);
                let fields = [Null, Null, Null, Null, Null, Null, Symbol(&long)];
                List(PROPERTIES, &fields).put(&mut message);
            }
        }
        message.extend([0, 0x53, DATA]);
        Binary(body.as_bytes()).put(&mut message);
        send_over_amqp_1_0(vhost, &format!("/queues/{queue}"), &message).await;
    }
}

async fn send_huge_header(vhost: &Vhost, queue: &str, body: &str) {
    let message = json!({
        "routing_key": queue, "payload": body, "payload_encoding": "string",
        "properties": { "delivery_mode": 2, "headers": { "trace": "x".repeat(3 << 20) } },
    });
    let path = format!("exchanges/{}/amq.default/publish", vhost.name);
    vhost.management.post(&path, message).await;
}

/// Publishes an encoded message, and waits for the broker to accept it.
pub async fn send_over_amqp_1_0(vhost: &Vhost, address: &str, message: &[u8]) {
    within("an AMQP 1.0 publish", transfer(vhost, address, message)).await;
}

async fn transfer(vhost: &Vhost, address: &str, message: &[u8]) {
    let endpoint = Endpoint::new(vec![vhost.url().parse().unwrap()], Default::default()).unwrap();
    let mut session = Amqp1Session::open(&endpoint, &vhost.name, "test")
        .await
        .unwrap();
    let address = [Text(address)];
    let (source, target) = (List(kind::SOURCE, &[]), List(kind::TARGET, &address));
    let (name, zero) = (Text("poison"), Uint(0));
    let attach = [
        name,
        zero,
        Bool(false),
        Null,
        Null,
        source,
        target,
        Null,
        Null,
        zero,
    ];
    session.send(kind::ATTACH, &attach, b"").await.unwrap();
    session.expect(kind::FLOW).await.unwrap();
    let transfer: [Field; 5] = [zero, zero, Binary(b"1"), zero, Bool(false)];
    session
        .send(kind::TRANSFER, &transfer, message)
        .await
        .unwrap();
    let outcome = session.expect(kind::DISPOSITION).await.unwrap();
    assert_eq!(outcome.field(4).kind, kind::ACCEPTED);
    session.close().await;
}
