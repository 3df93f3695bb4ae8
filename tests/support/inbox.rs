//! This file records what a consumer receives, and when.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use jiff::Timestamp;
use lapin::message::Delivery;
use lapin::types::AMQPValue;
use lapin::{BasicProperties, Consumer};
use tokio::sync::mpsc;

use super::requested_times;
use super::wait::within;

/// An `Inbox` has a task that notes the time of each delivery, however late the test reads it.
pub struct Inbox {
    arrivals: mpsc::UnboundedReceiver<Arrival>,
}

#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: Timestamp,
    pub exchange: String,
    pub routing_key: String,
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

impl Inbox {
    pub fn new(mut consumer: Consumer) -> Self {
        let (sender, arrivals) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(Ok(delivery)) = consumer.next().await {
                if sender.send(Arrival::of(&delivery)).is_err() {
                    break;
                }
            }
        });
        Self { arrivals }
    }

    pub async fn next(&mut self) -> Arrival {
        let arrival = within("a message", self.arrivals.recv()).await;
        arrival.expect("the consumer has ended")
    }

    pub async fn take(&mut self, count: usize) -> Vec<Arrival> {
        let mut arrivals = Vec::with_capacity(count);
        for _ in 0..count {
            arrivals.push(self.next().await);
        }
        arrivals
    }

    /// Returns the numbers in the next `count` bodies.
    pub async fn numbers(&mut self, count: usize) -> Vec<usize> {
        self.take(count).await.iter().map(Arrival::number).collect()
    }

    /// Waits until each number below `count` has arrived at least once.
    pub async fn each_at_least_once(&mut self, count: usize) {
        let mut missing = BTreeSet::from_iter(0..count);
        while !missing.is_empty() {
            let arrival = self.next().await;
            arrival.assert_not_early();
            missing.remove(&arrival.number());
        }
    }

    /// Returns everything that arrives before the message whose body is `marker`. A marker that is
    /// sent last proves that nothing else came, with no waiting for silence.
    pub async fn before(&mut self, marker: &str) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        loop {
            let arrival = self.next().await;
            if arrival.body == marker.as_bytes() {
                return arrivals;
            }
            arrivals.push(arrival);
        }
    }

    /// Asserts that nothing arrives for `period`. Use this only where no marker message can show
    /// that.
    pub async fn assert_silent(&mut self, period: Duration) {
        if let Ok(arrival) = tokio::time::timeout(period, self.arrivals.recv()).await {
            panic!("expected silence, got {arrival:?}");
        }
    }
}

impl Arrival {
    /// Records a delivery that has just come.
    pub fn of(delivery: &Delivery) -> Self {
        Self {
            at: Timestamp::now(),
            exchange: delivery.exchange.to_string(),
            routing_key: delivery.routing_key.to_string(),
            properties: delivery.properties.clone(),
            body: delivery.data.clone(),
        }
    }

    pub fn at_ms(&self) -> i64 {
        self.at.as_millisecond()
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn number(&self) -> usize {
        self.text().parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.properties.headers().as_ref()?.inner().get(name)
    }

    /// Returns the text of a header, and panics if the header is missing.
    pub fn header_text(&self, name: &str) -> &str {
        match self.header(name) {
            Some(AMQPValue::LongString(value)) => str::from_utf8(value.as_bytes()).unwrap(),
            _ => panic!("no text in {name}: {:?}", self.properties.headers()),
        }
    }

    /// Returns the names of the headers, sorted.
    pub fn header_names(&self) -> Vec<&str> {
        let headers = self.properties.headers().iter().flatten();
        headers.map(|(name, _)| name.as_str()).collect()
    }

    /// Returns `x-delayed-due` as Unix milliseconds.
    pub fn due_ms(&self) -> i64 {
        let due: Timestamp = self.header_text("x-delayed-due").parse().unwrap();
        due.as_millisecond()
    }

    /// Asserts that the message came no sooner than its publisher asked, by the publisher's clock.
    pub fn assert_not_early(&self) {
        let receipt = self.header_text("x-delayed-receipt");
        let Some(asked_ms) = requested_times::earliest_ms(&self.body, receipt, self.at_ms()) else {
            panic!(
                "this test sent no such body with a delay: see Message::note_sent and Arrival::assert_not_before: {self:?}"
            );
        };
        self.assert_not_before(asked_ms);
    }

    /// Asserts that the message came no sooner than a time that no header asked for, and no sooner
    /// than the due time that the sidecar gave it.
    pub fn assert_not_before(&self, earliest_ms: i64) {
        let early = earliest_ms.max(self.due_ms()) - self.at_ms();
        assert!(early <= 0, "{early} ms early: {self:?}");
    }
}
