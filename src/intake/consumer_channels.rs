//! Presents the channels on which a reader consumes as one channel.
//!
//! There is only one channel unless the broker limits the consumers of a channel. Deliveries get
//! new tags, which are numbered across all channels.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use futures_util::future::select_all;

use crate::amqp::methods::{self, OwnedMethod, QueueCounts};
use crate::broker::{BrokerError, Channel, ChannelEvent, Connection, Delivered};

/// A quorum queue sends a consumer at most this many unacked messages, whatever prefetch it asks
/// for.
pub const PREFETCH: u16 = 2000;

pub struct ConsumerChannels {
    connection: Connection,
    prefetch: u16,
    consumers_max: usize,
    /// This list holds each channel with the number of its consumers, and is never empty.
    channels: Vec<(Channel, usize)>,
    /// This map holds each consumed queue with the index of its channel.
    queues: BTreeMap<String, usize>,
    /// This list holds the channel index and the broker's tag of each delivery after `last_acked`.
    unacked: VecDeque<(usize, u64)>,
    last_acked: u64,
    pending_prefetch_replies: usize,
    is_pinging: bool,
}

pub enum Input {
    Delivered(Delivered),
    /// This input answers [`ConsumerChannels::request_depth`].
    Depth(String, QueueCounts),
    /// This input answers one of the requests of [`ConsumerChannels::subscribe`].
    Subscribed,
    /// This input answers [`ConsumerChannels::ping`].
    Pong,
    Other,
}

impl ConsumerChannels {
    pub fn open(
        connection: &Connection,
        prefetch: u16,
        consumers_max: usize,
    ) -> Result<Self, BrokerError> {
        let mut channels = Self {
            connection: connection.clone(),
            prefetch,
            consumers_max,
            channels: Vec::new(),
            queues: BTreeMap::new(),
            unacked: VecDeque::new(),
            last_acked: 0,
            pending_prefetch_replies: 0,
            is_pinging: false,
        };
        channels.add_channel().map(|_| channels)
    }

    fn add_channel(&mut self) -> Result<usize, BrokerError> {
        let mut channel = self.connection.channel_without_waiting()?;
        channel.send(methods::prefetch(self.prefetch));
        self.pending_prefetch_replies += 1;
        self.channels.push((channel, 0));
        Ok(self.channels.len() - 1)
    }

    /// Consumes exactly these queues from now on. Returns the number of requests that this took.
    pub fn subscribe(&mut self, wanted: &BTreeSet<String>) -> Result<usize, BrokerError> {
        let mut requests = 0;
        for (queue, index) in self.queues.extract_if(.., |it, _| !wanted.contains(it)) {
            let (channel, consumers) = &mut self.channels[index];
            channel.send(methods::stop_consuming(&queue));
            *consumers -= 1;
            requests += 1;
        }
        for queue in wanted {
            if !self.queues.contains_key(queue) {
                let free = self
                    .channels
                    .iter()
                    .position(|it| it.1 < self.consumers_max);
                let index = free.map_or_else(|| self.add_channel(), Ok)?;
                let (channel, consumers) = &mut self.channels[index];
                channel.send(methods::consume(queue));
                self.queues.insert(queue.clone(), index);
                *consumers += 1;
                requests += 1;
            }
        }
        Ok(requests)
    }

    /// Asks a queue for its depth. The queue answers only after it has processed the earlier acks.
    pub fn request_depth(&mut self, queue: &str) {
        let (channel, _) = &mut self.channels[self.queues.get(queue).copied().unwrap_or(0)];
        channel.send(methods::declare_queue(queue, |it| it.passive = true));
    }

    /// Asks the channels for an answer that needs no queue. Only one ping may be unanswered.
    pub fn ping(&mut self) {
        for (channel, _) in &mut self.channels {
            channel.send(methods::prefetch(self.prefetch));
            self.pending_prefetch_replies += 1;
        }
        self.is_pinging = true;
    }

    pub fn ack_up_to(&mut self, tag: u64) {
        let mut last = vec![None; self.channels.len()];
        for (index, tag) in self.unacked.drain(..(tag - self.last_acked) as usize) {
            last[index] = Some(tag);
        }
        self.last_acked = tag;
        for ((channel, _), last) in self.channels.iter_mut().zip(last) {
            last.into_iter().for_each(|tag| channel.ack(tag, true));
        }
    }

    /// Acks one delivery. A reader must not use this together with [`Self::ack_up_to`].
    pub fn ack_one(&mut self, tag: u64) {
        let (index, tag) = self.unacked[tag as usize - 1];
        self.channels[index].0.ack(tag, false);
    }

    /// Returns true if [`Self::next`] has an input ready.
    pub fn has_more(&self) -> bool {
        self.channels
            .iter()
            .any(|(channel, _)| channel.has_event_ready())
    }

    /// Returns the next input from any of the channels. This function is cancel safe.
    pub async fn next(&mut self) -> Result<Input, BrokerError> {
        let (event, index) = match &mut self.channels[..] {
            [(only, _)] => (only.next().await, 0),
            several => {
                let nexts = several.iter_mut().map(|it| Box::pin(it.0.next()));
                let (event, index, _) = select_all(nexts).await;
                (event, index)
            }
        };
        Ok(match event? {
            ChannelEvent::Delivered(mut delivered) => {
                self.unacked.push_back((index, delivered.tag));
                delivered.tag = self.last_acked + self.unacked.len() as u64;
                Input::Delivered(delivered)
            }
            ChannelEvent::Reply(reply) => self.on_reply(&reply)?,
            _ => Input::Other,
        })
    }

    fn on_reply(&mut self, reply: &OwnedMethod) -> Result<Input, BrokerError> {
        Ok(match reply.id {
            methods::CHANNEL_OPEN_OK => Input::Other,
            methods::QUEUE_DECLARE_OK => {
                let (queue, counts) = methods::read_queue_declare_ok(reply)?;
                Input::Depth(String::from_utf8_lossy(queue).into(), counts)
            }
            methods::QOS_OK => {
                self.pending_prefetch_replies = self.pending_prefetch_replies.saturating_sub(1);
                match self.pending_prefetch_replies == 0 && std::mem::take(&mut self.is_pinging) {
                    true => Input::Pong,
                    false => Input::Other,
                }
            }
            _ => Input::Subscribed,
        })
    }
}
