//! Reading a dead-letter queue once from front to back. AMQP has no browsing, so the scan holds
//! what it has seen unacknowledged, and at its end that goes back.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::amqp::methods;
use crate::broker::{
    BrokerError, Channel, ChannelEvent, Connection, Delivered, Endpoint, topology,
};
use crate::intake::poison;
use crate::names;

/// What one consumer may hold. The queue keeps the order of what one consumer gives back, so the
/// scan adds another only when it is within [`MARGIN`] of needing it.
const PREFETCH: u16 = 2000;
const MARGIN: u32 = 200;
/// For a letter that was counted and may have gone to another consumer, and for the end.
const BROKER_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Scan {
    /// Of those that were there at the start. What dies later is left for another scan.
    pub unread: u32,
    /// Those that did not come, though the queue had no other consumer.
    pub missed: u32,
    control: Channel,
    channel: Channel,
    consumers: u32,
    unacked: u32,
    /// What the queue has again once the scan is over, unless others consume from it.
    expected_depth: u32,
    pending_replies: u32,
}

impl Scan {
    /// `None` if there is nothing to read.
    pub async fn open(endpoint: &Endpoint, vhost: &str) -> Result<Option<Self>, BrokerError> {
        let link = Connection::open(endpoint, vhost, "dead letters").await?;
        let opening = async {
            let (mut control, mut channel) = (link.channel().await?, link.channel().await?);
            let queue = match topology::queue_counts(&mut control, names::DEAD).await {
                Err(BrokerError::ChannelClosed(close)) if close.code == 404 => return Ok(None),
                queue => queue?,
            };
            channel.call(methods::prefetch(PREFETCH)).await?;
            let alone = queue.consumers == 0;
            Ok((queue.messages > 0).then_some(Self {
                unread: queue.messages,
                missed: 0,
                control,
                channel,
                consumers: 0,
                unacked: 0,
                expected_depth: if alone { queue.messages } else { 0 },
                pending_replies: 0,
            }))
        };
        let opened = opening.await;
        if !matches!(opened, Ok(Some(_))) {
            link.close().await;
        }
        opened
    }

    pub async fn next(&mut self) -> Result<Option<Delivered>, BrokerError> {
        if self.unacked + self.unread.min(MARGIN) > self.consumers * u32::from(PREFETCH) {
            let tag = self.consumers.to_string();
            self.channel
                .send(methods::consume_with(names::DEAD, &tag, &[]));
            self.consumers += 1;
            self.pending_replies += 1;
        }
        while self.unread > 0 {
            match timeout(BROKER_TIMEOUT, self.event()).await {
                Ok(Ok(Some(delivered))) => {
                    self.unread -= 1;
                    self.unacked += 1;
                    return Ok(Some(delivered));
                }
                Ok(other) => drop(other?),
                Err(_) => {
                    self.missed = self.unread.min(self.expected_depth);
                    (self.unread, self.expected_depth) = (0, 0);
                }
            }
        }
        Ok(None)
    }

    /// Takes a letter out of the queue for good.
    pub fn remove(&mut self, tag: u64) {
        self.channel.ack(tag, false);
        self.unacked -= 1;
        self.expected_depth = self.expected_depth.saturating_sub(1);
    }

    /// Returns once the queue has the rest back, so that the next scan sees them. It says whether a
    /// letter has made the broker end the connection.
    pub async fn close(mut self) -> bool {
        let link = self.control.connection.clone();
        let closing = async move {
            // The queue answers these only after the acks ahead of them.
            for consumer in 0..self.consumers {
                self.channel
                    .send(methods::stop_consuming(&consumer.to_string()));
                self.pending_replies += 1;
            }
            while self.pending_replies > 0 {
                self.event().await?;
            }
            drop(self.channel);
            while topology::queue_counts(&mut self.control, names::DEAD)
                .await?
                .messages
                < self.expected_depth
            {
                sleep(POLL_INTERVAL).await;
            }
            Ok::<_, BrokerError>(())
        };
        let _ = timeout(BROKER_TIMEOUT, closing).await;
        let has_crashed = link.close_reason().is_some_and(|it| poison::is_crash(&it));
        link.close().await;
        has_crashed
    }

    async fn event(&mut self) -> Result<Option<Delivered>, BrokerError> {
        match self.channel.next().await? {
            ChannelEvent::Delivered(delivered) => return Ok(Some(delivered)),
            ChannelEvent::Reply(_) => self.pending_replies = self.pending_replies.saturating_sub(1),
            _ => {}
        }
        Ok(None)
    }
}
