//! These tests run a broker with the shim, and publish on the broker's own port.

mod building;
mod cluster;
mod gateway;
mod outages;
mod protocols;
mod requests;
mod rights;
mod routing;
mod scheduling;
mod upkeep;

use lapin::types::{AMQPValue, FieldArray};
use serde_json::json;

use crate::support::*;

const EXCHANGE: &str = "orders";
const KEY: &str = "timeout";
const SHIM_QUEUE: &str = "x-delayed.shim";

/// Declares the delayed exchange [`EXCHANGE`], and consumes a queue that [`KEY`] binds to it.
async fn orders(client: &Client) -> Inbox {
    client.delayed_exchange(EXCHANGE, "direct").await;
    inbox_behind(client, EXCHANGE, KEY).await
}

async fn inbox_behind(client: &Client, exchange: &str, key: &str) -> Inbox {
    let queue = format!("inbox-{:08x}", fastrand::u32(..));
    let inbox = client.inbox(&queue).await;
    client.bind(&queue, exchange, key).await;
    inbox
}

/// Declares the fanout exchange `source`, and binds it to `destination`.
async fn lead_into(client: &Client, source: &str, destination: &str) {
    client.exchange(source, "fanout", table([])).await;
    let (options, arguments) = Default::default();
    let (destination, source) = (destination.into(), source.into());
    let channel = &client.channel;
    let binding = channel.exchange_bind(destination, source, "".into(), options, arguments);
    binding.await.unwrap();
}

fn order() -> Message {
    Message::to(KEY).through(EXCHANGE)
}

fn keys(names: &[&str]) -> AMQPValue {
    let names = Vec::from_iter(names.iter().map(|it| text(it)));
    AMQPValue::FieldArray(FieldArray::from(names))
}

async fn queue_names(vhost: &Vhost) -> Vec<String> {
    let path = format!("queues/{}?columns=name&disable_stats=true", vhost.name);
    let queues = vhost.management.get(&path).await;
    let names = queues.as_array().unwrap().iter();
    names
        .map(|it| it["name"].as_str().unwrap().into())
        .collect()
}

async fn await_messages_delayed(vhost: &Vhost, exchange: &str, count: usize) {
    let path = format!("exchanges/{}/{exchange}", vhost.name);
    let shows = async || vhost.management.get(&path).await["messages_delayed"] == json!(count);
    eventually("messages_delayed", shows).await;
}
