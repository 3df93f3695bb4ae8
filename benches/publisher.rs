//! Publishes a run's messages, and waits until each one is confirmed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use xdelay::amqp::methods::{self, OwnedMethod};
use xdelay::broker::{Channel, ChannelEvent};

use crate::environment::Address;
use crate::message_template::MessageTemplate;
use crate::workloads::{Row, Style};

/// `Publishers` holds a run's connections, which are opened before the timing starts.
pub struct Publishers {
    address: Address,
    row: Row,
    channels: Vec<Channel>,
}

#[derive(Clone, Copy, Default)]
pub struct Published {
    pub messages: u64,
    pub last_due_us: u64,
}

/// All publishers of a run share this state.
struct PublishJob {
    address: Address,
    row: Row,
    started: Instant,
    /// This function returns the number of the nth message.
    numbering: fn(u64) -> u64,
    published: Mutex<Published>,
}

struct Publisher {
    job: Arc<PublishJob>,
    channel: Channel,
    template: MessageTemplate,
    /// This queue says for each publish whether it is confirmed, starting at the oldest unconfirmed
    /// publish.
    confirmed: VecDeque<bool>,
}

impl Publishers {
    pub async fn connect(address: &Address, row: &Row) -> Result<Self> {
        let opening = stream::iter(0..row.connections).map(|_| open(address, row.style));
        Ok(Self {
            channels: opening.buffer_unordered(16).try_collect().await?,
            address: address.clone(),
            row: row.clone(),
        })
    }

    pub async fn publish(
        self,
        template: MessageTemplate,
        numbering: fn(u64) -> u64,
    ) -> Result<Published> {
        let job = Arc::new(PublishJob {
            address: self.address,
            row: self.row,
            started: Instant::now(),
            numbering,
            published: Mutex::default(),
        });
        let tasks = self.channels.into_iter().map(|channel| {
            let publisher = Publisher {
                job: job.clone(),
                channel,
                template: template.clone(),
                confirmed: VecDeque::new(),
            };
            publisher.run()
        });
        let ends = JoinSet::from_iter(tasks).join_all().await;
        ends.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(*job.published.lock())
    }
}

impl Publisher {
    /// Publishes until the run ends. Returns the channel, so that no channel closes while other
    /// publishers are still being timed.
    async fn run(mut self) -> Result<Channel> {
        let (window, rate, style) = (self.job.row.window, self.job.row.rate, self.job.row.style);
        loop {
            let allowed = match rate {
                Some(rate) => (self.job.started.elapsed().as_secs_f64() * rate) as u64,
                None => self.channel.published - self.confirmed.len() as u64 + window as u64,
            };
            let more = self.publish(allowed.saturating_sub(self.channel.published));
            match (style, rate) {
                (Style::Transactions, _) => {
                    let commit = OwnedMethod::new(methods::TX_COMMIT);
                    self.channel.call(commit).await?;
                    self.confirmed.clear();
                }
                (Style::Reconnecting, _) => {
                    self.await_confirms(0).await?;
                    self.channel.connection.close().await;
                    self.channel = open(&self.job.address, style).await?;
                }
                (Style::Confirms, Some(_)) => {
                    tokio::time::sleep(Duration::from_micros(1)).await;
                    self.await_confirms(usize::MAX).await?;
                }
                (Style::Confirms, None) => self.await_confirms(window - 1).await?,
            }
            if !more {
                self.await_confirms(0).await?;
                return Ok(self.channel);
            }
        }
    }

    /// Sends up to `count` messages in one write. Returns true if the run has more messages.
    fn publish(&mut self, count: u64) -> bool {
        let PublishJob { row, started, .. } = &*self.job;
        let mut published = self.job.published.lock();
        if started.elapsed().as_secs_f64() >= row.seconds {
            return false;
        }
        for _ in 0..count.min(row.messages - published.messages) {
            let due_us = self
                .template
                .fill_in((self.job.numbering)(published.messages));
            self.template.publish(&mut self.channel);
            self.confirmed.push_back(false);
            published.messages += 1;
            published.last_due_us = published.last_due_us.max(due_us);
        }
        self.channel.flush();
        published.messages < row.messages
    }

    /// Reads the confirms that have arrived, and waits for more while over `most` publishes are
    /// unconfirmed.
    async fn await_confirms(&mut self, most: usize) -> Result<()> {
        while self.confirmed.len() > most || self.channel.has_event_ready() {
            let ack = match self.channel.next().await? {
                ChannelEvent::Ack(ack) => ack,
                other => bail!("a publish was not confirmed: {other:?}"),
            };
            let oldest = self.channel.published + 1 - self.confirmed.len() as u64;
            let Some(index) = ack.tag.checked_sub(oldest).map(|it| it as usize) else {
                continue;
            };
            let first = if ack.multiple { 0 } else { index };
            self.confirmed
                .range_mut(first..=index)
                .for_each(|it| *it = true);
            while self.confirmed.pop_front_if(|it| *it).is_some() {}
        }
        Ok(())
    }
}

async fn open(address: &Address, style: Style) -> Result<Channel> {
    let mut channel = address.connect().await?.channel().await?;
    let select = match style {
        Style::Transactions => methods::select_transactions(),
        _ => methods::select_confirms(),
    };
    channel.call(select).await?;
    Ok(channel)
}
