//! This file runs five publishers and a consumer, each on one connection that it never replaces,
//! and accounts for every message.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::support::*;

pub const EXCHANGE: &str = "orders";
const QUEUE: &str = "q";
/// Each publisher has an exchange and a routing key. The last three reach a delayed exchange by a
/// binding, by dead-lettering, and by a binding into an internal one.
const WAYS_IN: [(&str, &str); 5] = [
    (EXCHANGE, QUEUE),
    (EXCHANGE, QUEUE),
    ("amq.direct", QUEUE),
    ("", "overflowing"),
    ("amq.fanout", QUEUE),
];
/// A publisher sends this many messages, waits for their confirms, and pauses.
const BURST: usize = 5;
const PAUSE: Duration = Duration::from_millis(50);

/// This list has the earliest time of each message, whose body is its position here.
#[derive(Clone, Default)]
struct Ledger(Arc<Mutex<Vec<i64>>>);

impl Ledger {
    fn message(&self, (exchange, key): (&str, &str), delay_ms: &Range<i64>) -> Message {
        let (delay_ms, mut ledger) = (fastrand::i64(delay_ms.clone()), self.0.lock());
        ledger.push(now_ms() + delay_ms);
        let mut message = Message::to(key).through(exchange).delay(delay_ms);
        // The old plugin returns every mandatory message that it delays.
        message.mandatory = false;
        let message = message.with(|it| it.with_priority(1));
        message.number(ledger.len() - 1)
    }
}

pub struct Traffic {
    ledger: Ledger,
    stop: CancellationToken,
    publishers: JoinSet<()>,
    inbox: Inbox,
    _consumer: Client,
}

impl Traffic {
    /// Gives the nodes `pending.0` messages with delays in `pending.1`, and starts the publishers.
    pub async fn start(
        nodes: &[Broker],
        pending: (usize, Range<i64>),
        delay_ms: Range<i64>,
    ) -> Self {
        let definitions = serde_json::from_str(include_str!("traffic.json")).unwrap();
        nodes[0].management.post("definitions", definitions).await;
        let consumer = Client::connect(&nodes[0].url()).await;
        let (ledger, stop) = (Ledger::default(), CancellationToken::new());
        let inbox = consumer.consume(QUEUE).await;
        for node in nodes {
            let client = Client::connect(&node.url()).await;
            let each = 0..pending.0.div_ceil(nodes.len());
            let messages = each.map(|_| ledger.message(WAYS_IN[0], &pending.1));
            client.send_all(messages).await;
        }
        let mut publishers = JoinSet::new();
        for (way, node) in WAYS_IN.into_iter().zip(nodes.iter().cycle()) {
            let client = Client::connect(&node.url()).await;
            let (ledger, stop, delay_ms) = (ledger.clone(), stop.clone(), delay_ms.clone());
            publishers.spawn(async move {
                while !stop.is_cancelled() {
                    // A declare calls the module that this channel has remembered for the type.
                    client.delayed_exchange(EXCHANGE, "direct").await;
                    let burst = (0..BURST).map(|_| ledger.message(way, &delay_ms));
                    client.send_all(burst).await;
                    tokio::time::sleep(PAUSE).await;
                }
            });
        }
        Self {
            ledger,
            stop,
            publishers,
            inbox,
            _consumer: consumer,
        }
    }

    /// Stops the publishers, and asserts that each message comes, neither early nor delayed twice.
    /// Returns the number of duplicates.
    pub async fn finish(mut self) -> usize {
        self.stop.cancel();
        self.publishers.join_all().await;
        let earliest_ms = std::mem::take(&mut *self.ledger.0.lock());
        let (mut late_ms, mut duplicates) = (BTreeMap::new(), 0);
        while late_ms.len() < earliest_ms.len() {
            let arrival = self.inbox.next().await;
            let late = arrival.at_ms() - earliest_ms[arrival.number()];
            // The old plugin rounds the time of a publish down to a millisecond.
            let is_from_xdelay = arrival.header("x-delayed-receipt").is_some();
            assert!(late >= i64::from(is_from_xdelay) - 1, "early: {arrival:?}");
            let is_from_stand_in = arrival.header("x-stand-in").is_some();
            assert!(!(is_from_xdelay && is_from_stand_in), "twice: {arrival:?}");
            assert_eq!(arrival.properties.priority(), &Some(1), "{arrival:?}");
            assert_eq!(arrival.header("x-delayed-published"), None, "{arrival:?}");
            duplicates += usize::from(late_ms.insert(arrival.number(), late).is_some());
        }
        let mut late_ms = Vec::from_iter(late_ms.into_values());
        late_ms.sort_unstable();
        let count = late_ms.len();
        let [least, median, p99, most] = [0, 50, 99, 100].map(|it| late_ms[(count - 1) * it / 100]);
        println!(
            "{count} messages, {duplicates} duplicates; ms late: least {least}, median {median}, p99 {p99}, most {most}"
        );
        duplicates
    }
}
