//! Reads a dead-letter queue once from front to back. AMQP cannot browse a queue, so the scan holds
//! the letters that it has seen unacknowledged, and gives them back at its end.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::amqp::methods;
use crate::broker::{
    BrokerError, Channel, ChannelEvent, Connection, Delivered, Endpoint, topology,
};
use crate::intake::poison;
use crate::names;

/// One consumer may hold this many letters. The queue keeps the order of letters only if one
/// consumer gives them back, so the scan adds another consumer only when it is within [`MARGIN`]
/// letters of needing one.
const PREFETCH: u16 = 2000;
const MARGIN: u32 = 200;
/// The scan waits this long for a letter that it counted, which may have gone to another consumer,
/// and for its own end.
const BROKER_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub struct Scan {
    /// This many of the letters that were in the queue at the start are unread. Letters that arrive
    /// later are left for another scan.
    pub unread: u32,
    /// This many letters never arrived, though the queue had no other consumer.
    pub missed: u32,
    control: Channel,
    channel: Channel,
    consumers: u32,
    unacked: u32,
    /// The queue will hold this many letters once the scan is over, unless others consume from it.
    expected_depth: u32,
    pending_replies: u32,
}

impl Scan {
    /// Returns `None` if the queue is missing or empty.
    pub async fn open(endpoint: &Endpoint, vhost: &str) -> Result<Option<Self>, BrokerError> {
        let connection = Connection::open(endpoint, vhost, "dead letters").await?;
        let opening = async {
            let (mut control, mut channel) =
                (connection.channel().await?, connection.channel().await?);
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
            connection.close().await;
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

    /// Gives the remaining letters back and waits until the queue has them, so that the next scan
    /// sees them. Returns true if a letter made the broker end the connection.
    pub async fn close(mut self) -> bool {
        let connection = self.control.connection.clone();
        let closing = async move {
            // The queue answers each cancel only after it has processed the acks ahead of it.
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
        let has_crashed = connection
            .close_reason()
            .is_some_and(|it| poison::is_crash(&it));
        connection.close().await;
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
