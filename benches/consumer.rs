//! Receives a run's messages, and checks each one against what was sent.

use std::time::Duration;

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use tokio::time::timeout;
use xdelay::amqp::methods;
use xdelay::broker::{Channel, ChannelEvent};

use crate::contender::SINK;
use crate::environment::Address;
use crate::message_template::{self, now_us};
use crate::publisher::Published;

const PREFETCH: u16 = 2000;
const ACK_EVERY: u64 = 200;
/// A missing message counts as lost once all messages are due and nothing has arrived for this
/// long.
const LOSS_TIMEOUT: Duration = Duration::from_secs(10);
/// After the last message, the consumer waits this long for duplicates.
const DUPLICATE_WAIT: Duration = Duration::from_millis(100);

pub struct Consumer {
    channel: Channel,
    /// This list counts how often the message with each number has arrived.
    copies: Vec<u8>,
    distinct: u64,
    pub early: u64,
    pub first_us: Option<u64>,
    pub last_us: u64,
    pub lateness_us: Histogram<u64>,
}

impl Consumer {
    pub async fn start(address: &Address) -> Result<Self> {
        let mut channel = address.connect().await?.channel().await?;
        channel.call(methods::prefetch(PREFETCH)).await?;
        channel.call(methods::consume(SINK)).await?;
        Ok(Self {
            channel,
            copies: Vec::new(),
            distinct: 0,
            early: 0,
            first_us: None,
            last_us: 0,
            lateness_us: Histogram::new(3)?,
        })
    }

    /// Consumes for as long as `work` takes.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                done = &mut work => return done,
                received = self.receive() => received?,
            }
        }
    }

    /// Consumes until all messages have arrived, or no more will.
    pub async fn finish(&mut self, published: Published) -> Result<()> {
        loop {
            let until_due = Duration::from_micros(published.last_due_us.saturating_sub(now_us()));
            let wait = match self.distinct < published.messages {
                true => until_due + LOSS_TIMEOUT,
                false => DUPLICATE_WAIT,
            };
            match timeout(wait, self.receive()).await {
                Ok(received) => received?,
                Err(_) => return Ok(()),
            }
        }
    }

    /// Among the first `count` messages, returns how many arrived less often than `wanted` says,
    /// and how many arrived more often.
    pub fn lost_and_surplus(&self, count: u64, wanted: impl Fn(u64) -> bool) -> (u64, u64) {
        (0..count).fold((0, 0), |(lost, surplus), number| {
            let copies = self.copies.get(number as usize).copied().unwrap_or(0);
            let wanted = u8::from(wanted(number));
            (
                lost + u64::from(copies < wanted),
                surplus + u64::from(copies > wanted),
            )
        })
    }

    /// Waits for one event, and then takes the events that are ready. This function is cancel safe.
    async fn receive(&mut self) -> Result<()> {
        loop {
            if let ChannelEvent::Delivered(delivered) = self.channel.next().await? {
                self.note(&delivered.content.body)?;
                if delivered.tag % ACK_EVERY == 0 {
                    self.channel.ack(delivered.tag, true);
                }
            }
            if !self.channel.has_event_ready() {
                return Ok(());
            }
        }
    }

    fn note(&mut self, body: &[u8]) -> Result<()> {
        let (number, due_us) =
            message_template::read(body).context("a message from elsewhere arrived")?;
        self.last_us = now_us();
        self.first_us.get_or_insert(self.last_us);
        self.early += u64::from(self.last_us < due_us);
        self.lateness_us
            .record(self.last_us.saturating_sub(due_us))?;
        let index = number as usize;
        self.copies.resize(self.copies.len().max(index + 1), 0);
        self.distinct += u64::from(self.copies[index] == 0);
        self.copies[index] = self.copies[index].saturating_add(1);
        Ok(())
    }
}
