//! Runs publishers and consumers that reconnect as applications do, and that record all they see in
//! the ledger.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, BasicPublishOptions, BasicRejectOptions};
use lapin::{Channel, Confirmation, Connection, PublisherConfirm};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};

use crate::deployment::{ADMIN_TOKEN, DELAYED, ORDERS, RETRY_PAUSE_MS, WORK};
use crate::healthy_target::HealthyTarget;
use crate::ledger::{Cancel, Ingress, Ledger, body};
use crate::recurring_jobs::RecurringJob;
use crate::schedules::Schedules;
use crate::shim_topology::{DIRECT, EXPIRING, through_binding};
use crate::support::*;

pub const PAUSE: Duration = Duration::from_millis(100);
/// Publishers slow down once this many messages are on their way.
const OWED_MAX: usize = 200_000;
/// A publisher that has used up its allowance still sends batches of this size, so that every fault
/// meets traffic.
const TRICKLE: usize = 5;
/// This delay gives an operator's cancel time to race with the release.
const RACE_DELAY_MS: i64 = 500;

pub struct Load {
    pub ledger: Mutex<Ledger>,
    /// Publishers go flat out until this many messages have been issued.
    pub allowance: AtomicUsize,
    /// Taking this lock for writing stops all publishers except the gateway's.
    pub broker_publish_lock: RwLock<()>,
    /// Taking this lock for writing stops the gateway's publishers.
    pub gateway_publish_lock: RwLock<()>,
    pub ways_in: Vec<Ingress>,
    pub jobs: Vec<RecurringJob>,
    pub schedules: Schedules,
    pub healthy: HealthyTarget,
    pub ending: AtomicBool,
    pub max_delay_ms: i64,
    pub broker_url: String,
    pub gateway_urls: Vec<String>,
    /// Each instance has a URL that cancels a message, once an exchange and an id are appended.
    pub cancel_urls: Vec<String>,
}

impl Load {
    pub fn has_shim(&self) -> bool {
        self.ways_in.contains(&Ingress::Shim)
    }

    /// Returns the lock that a publisher holds for reading while it publishes.
    pub fn publish_lock(&self, ingress: Ingress) -> &RwLock<()> {
        match ingress {
            Ingress::Gateway => &self.gateway_publish_lock,
            _ => &self.broker_publish_lock,
        }
    }
}

/// A publisher sends by one way in, and keeps its state across reconnections.
pub struct Publisher {
    load: Arc<Load>,
    ingress: Ingress,
    /// These messages are due in an hour, and have to be cancelled.
    to_cancel: Vec<usize>,
    /// These messages are also due in an hour, but the broker may not have them yet, so they are
    /// cancelled last.
    unconfirmed: Vec<usize>,
}

impl Publisher {
    pub async fn run(load: Arc<Load>, ingress: Ingress) {
        let mut publisher = Self {
            load,
            ingress,
            to_cancel: Vec::new(),
            unconfirmed: Vec::new(),
        };
        while publisher.run_connection().await.is_err() {
            sleep(PAUSE).await;
        }
    }

    async fn run_connection(&mut self) -> Result<()> {
        let load = self.load.clone();
        let url = match self.ingress {
            Ingress::Gateway => fastrand::choice(&load.gateway_urls).unwrap(),
            _ => &load.broker_url,
        };
        let (_connection, channel) = timeout(TEST_TIMEOUT, connect(url)).await??;
        while !load.ending.load(Relaxed) {
            let count = self.batch_size();
            if count == TRICKLE {
                sleep(PAUSE).await;
            }
            let _turn = load.publish_lock(self.ingress).read().await;
            timeout(TEST_TIMEOUT, self.batch(&channel, count)).await??;
        }
        self.to_cancel.append(&mut self.unconfirmed);
        while !self.to_cancel.is_empty() {
            timeout(TEST_TIMEOUT, self.cancel(&channel)).await??;
        }
        Ok(())
    }

    fn batch_size(&self) -> usize {
        let ledger = self.load.ledger.lock();
        let allowed = ledger.issued() < self.load.allowance.load(Relaxed);
        match self.ingress {
            _ if !allowed || ledger.owed(&Ingress::ALL) > OWED_MAX => TRICKLE,
            Ingress::Gateway => 1000,
            Ingress::Intake | Ingress::Shim => 300,
            Ingress::Front | Ingress::ShimBinding | Ingress::ShimDeadLetter => 100,
            Ingress::Retry => 25,
        }
    }

    async fn batch(&mut self, channel: &Channel, count: usize) -> Result<()> {
        let mut confirms = Vec::new();
        let mut far = None;
        if self.ingress != Ingress::Retry {
            self.cancel(channel).await?;
            let (number, message) = self.message(HOUR_MS);
            self.unconfirmed.push(number);
            self.load.ledger.lock().cancel(number, Cancel::Unknown);
            confirms.push((number, publish(channel, named(message, number)).await?));
            far = Some(number);
        }
        let mut raced = None;
        if matches!(self.ingress, Ingress::Gateway | Ingress::Shim) {
            let (number, message) = self.message(RACE_DELAY_MS);
            raced = Some((number, now_ms() + RACE_DELAY_MS));
            confirms.push((number, publish(channel, named(message, number)).await?));
        }
        for _ in 0..count {
            // Most delays are short, so that each way in soon shows that it works.
            let share = fastrand::f64().powi(2);
            let (number, message) =
                self.message(1 + (share * self.load.max_delay_ms as f64) as i64);
            confirms.push((number, publish(channel, message).await?));
        }
        for (number, confirm) in confirms {
            if confirm.await? != Confirmation::Ack(None) {
                continue;
            }
            self.load.ledger.lock().confirm(number);
            if far == Some(number) {
                self.to_cancel.extend(self.unconfirmed.pop());
            } else if let Some((_, due_ms)) = raced.filter(|(it, _)| *it == number) {
                let (load, exchange) = (self.load.clone(), self.address(number).exchange);
                tokio::spawn(cancel_as_it_falls_due(load, exchange, number, due_ms));
            }
        }
        Ok(())
    }

    async fn cancel(&mut self, channel: &Channel) -> Result<()> {
        while let Some(&number) = self.to_cancel.last() {
            // A cancel through the API overtakes the intake's or the shim's queue, including any
            // message that the queue delivers again.
            let target = match self.ingress {
                Ingress::Intake => Some(""),
                Ingress::Shim => Some(DIRECT),
                _ => None,
            };
            let is_cancelled = match target.filter(|_| fastrand::bool()) {
                Some(target) => cancel_by_api(&self.load, target, number).await == Some(200),
                None => false,
            };
            if !is_cancelled {
                let cancel = self.address(number).header("x-delay-cancel", number as i64);
                anyhow::ensure!(publish(channel, cancel).await?.await? == Confirmation::Ack(None));
            }
            self.load.ledger.lock().cancel(number, Cancel::Confirmed);
            self.to_cancel.pop();
        }
        Ok(())
    }

    fn message(&self, delay_ms: i64) -> (usize, Message) {
        let due_ms = now_ms() + delay_ms;
        let issue = |due_ms, is_relative| {
            let number = self
                .load
                .ledger
                .lock()
                .issue(self.ingress, due_ms, is_relative);
            (number, self.address(number).body(body(number)))
        };
        if self.ingress == Ingress::Retry {
            issue(i64::MAX, true)
        } else if delay_ms == HOUR_MS || fastrand::bool() {
            let (number, message) = issue(due_ms, false);
            (number, message.until(due_ms))
        } else {
            let (number, message) = issue(due_ms, true);
            (number, message.delay(delay_ms))
        }
    }

    fn address(&self, number: usize) -> Message {
        match self.ingress {
            Ingress::Intake => Message::to(ORDERS),
            Ingress::Front => Message::to(ORDERS).through(&format!("{INTAKE}.to.{ORDERS}")),
            Ingress::Retry => Message::to(WORK).through(""),
            Ingress::Gateway => Message::to(ORDERS).through(DELAYED),
            Ingress::Shim => Message::to(ORDERS).through(DIRECT),
            Ingress::ShimBinding => through_binding(number),
            Ingress::ShimDeadLetter => Message::to(EXPIRING).through(""),
        }
    }
}

/// Reads a queue for ever. In [`WORK`] it rejects what has not been retried yet.
pub async fn consume(load: Arc<Load>, queue: &'static str) {
    let run_connection = async || -> Result<()> {
        let (_connection, channel) = timeout(TEST_TIMEOUT, connect(&load.broker_url)).await??;
        channel.basic_qos(2000, Default::default()).await?;
        let (options, arguments) = Default::default();
        let consumer = channel.basic_consume(queue.into(), "".into(), options, arguments);
        let mut batches = consumer.await?.ready_chunks(500);
        while let Some(batch) = batches.next().await {
            let mut last = None;
            for delivery in batch {
                let delivery = delivery?;
                let headers = delivery.properties.headers().as_ref();
                if queue == WORK && !headers.is_some_and(|it| it.contains_key("x-delayed-attempt"))
                {
                    load.ledger.lock().reject(&delivery.data, RETRY_PAUSE_MS);
                    delivery
                        .reject(BasicRejectOptions { requeue: false })
                        .await?;
                } else if queue == DEAD_LETTERS && delivery.data.ends_with(b"poison") {
                    load.ledger.lock().parked += 1;
                    last = Some(delivery);
                } else {
                    let is_dead = queue == DEAD_LETTERS;
                    let mut ledger = load.ledger.lock();
                    if ledger.find(&delivery.data).is_none() {
                        println!("a changed message in {queue}: {headers:?}");
                    }
                    ledger.arrive(&delivery.data, delivery.redelivered, is_dead);
                    last = Some(delivery);
                }
            }
            if let Some(last) = last {
                last.ack(BasicAckOptions { multiple: true }).await?;
            }
        }
        Ok(())
    };
    loop {
        let _ = run_connection().await;
        sleep(PAUSE).await;
    }
}

/// Races a cancel with the release. The cancel may succeed or be too late, as long as its response
/// is true.
async fn cancel_as_it_falls_due(load: Arc<Load>, exchange: String, number: usize, due_ms: i64) {
    sleep_until_ms(due_ms - fastrand::i64(-5..20)).await;
    load.ledger.lock().cancel(number, Cancel::Unknown);
    match cancel_by_api(&load, &exchange, number).await {
        Some(200) => load.ledger.lock().cancel(number, Cancel::Confirmed),
        Some(..500) => load.ledger.lock().cancel(number, Cancel::None),
        _ => {}
    }
}

/// Returns the HTTP status, if there was a response.
async fn cancel_by_api(load: &Load, exchange: &str, number: usize) -> Option<u16> {
    let url = fastrand::choice(&load.cancel_urls).unwrap();
    let url = format!("{url}&exchange={exchange}&id={number}");
    let answer = request("DELETE", &url, Some(&format!("Bearer {ADMIN_TOKEN}")), None).await;
    answer.ok().map(|it| it.status)
}

fn named(message: Message, number: usize) -> Message {
    message.header("x-delay-id", number as i64)
}

pub async fn connect(url: &str) -> Result<(Connection, Channel)> {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    Ok((connection, channel))
}

/// Publishes without the mandatory flag, because every queue exists whenever a publisher holds its
/// lock.
pub async fn publish(channel: &Channel, message: Message) -> lapin::Result<PublisherConfirm> {
    let (exchange, key) = (message.exchange.into(), message.routing_key.into());
    let options = BasicPublishOptions::default();
    channel
        .basic_publish(exchange, key, options, &message.body, message.properties)
        .await
}
