//! Declares the exchanges that the shim serves in a campaign, and addresses messages to them.

use crate::deployment::ORDERS;
use crate::healthy_target::HEALTHY;
use crate::queue_arguments::dead_lettering_to;
use crate::recurring_jobs::RecurringJob;
use crate::schedules::RUNS;
use crate::support::*;

/// Publishers send straight to this delayed exchange, which routes as `direct`.
pub const DIRECT: &str = "shim-direct";
/// This delayed exchange leads to the healthy target.
pub const TO_HEALTHY: &str = "shim-healthy";
/// The shim's queues for [`DIRECT`] and for [`TOPICS`] have these names.
pub const QUEUES: [&str; 2] = ["x-delayed.shim", "x-delayed.shim.to.shim-topics"];
/// This queue's bindings come close to the routing keys in use, and match none of them.
pub const ELSEWHERE: &str = "elsewhere";
/// Messages expire in this queue at once, and are dead-lettered to [`DIRECT`].
pub const EXPIRING: &str = "expiring";

/// This ordinary exchange is bound to [`TOPICS`].
const ENTRANCE: &str = "entrance";
/// This delayed exchange routes as `topic`.
const TOPICS: &str = "shim-topics";

pub async fn declare(client: &Client, jobs: &[RecurringJob]) {
    for (exchange, routing) in [
        (DIRECT, "direct"),
        (TO_HEALTHY, "direct"),
        (TOPICS, "topic"),
    ] {
        client.delayed_exchange(exchange, routing).await;
    }
    for queue in jobs.iter().map(|it| it.queue).chain([ORDERS, RUNS]) {
        client.bind(queue, DIRECT, queue).await;
    }
    client.bind(HEALTHY, TO_HEALTHY, HEALTHY).await;
    let mut expiring = dead_lettering_to(DIRECT);
    expiring.insert("x-message-ttl".into(), 1.into());
    client.queue(EXPIRING, expiring).await;
    client.bind(ORDERS, DIRECT, EXPIRING).await;
    client
        .exchange(ENTRANCE, "fanout", Default::default())
        .await;
    let (options, arguments) = Default::default();
    let channel = &client.channel;
    let bind = channel.exchange_bind(
        TOPICS.into(),
        ENTRANCE.into(),
        "".into(),
        options,
        arguments,
    );
    bind.await.unwrap();
    for key in ["orders.*.new", "orders.#.paid", "#.new"] {
        client.bind(ORDERS, TOPICS, key).await;
    }
    client.queue(ELSEWHERE, Default::default()).await;
    for key in ["orders.*", "*.new.#", "orders.*.paid"] {
        client.bind(ELSEWHERE, TOPICS, key).await;
    }
}

/// Addresses a message to [`TOPICS`] through the binding. The routing key depends only on the
/// message's number, because a cancel has to repeat it.
pub fn through_binding(number: usize) -> Message {
    let shop = number % 7;
    let key = match number % 2 {
        0 => format!("orders.{shop}.new"),
        _ => format!("orders.{shop}.card.paid"),
    };
    Message::to(&key).through(ENTRANCE)
}
