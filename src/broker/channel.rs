//! This file opens channels on a [`Connection`], and sends and receives on them. Each channel has
//! one owner.

use std::collections::VecDeque;

use bytes::Bytes;
use tokio::sync::mpsc;

use super::connection_io::{ChannelEvent, ChannelSlot, Outbound};
use super::{BrokerError, Connection};
use crate::amqp::methods::{self, OwnedMethod};
use crate::amqp::{Acknowledgement, Close, Publish, put_content, put_header};

const LARGE_BODY_BYTES: usize = 256 << 10;

/// A `Channel` is closed when it is dropped.
pub struct Channel {
    pub connection: Connection,
    /// This counts the channel's publishes. In confirm mode, it is also the number of the last
    /// publish.
    pub published: u64,
    number: u16,
    events: mpsc::UnboundedReceiver<ChannelEvent>,
    /// These events arrived while [`Self::call`] waited for its reply.
    deferred_events: VecDeque<ChannelEvent>,
    refusal: Option<Close>,
    unsent: Vec<u8>,
}

impl Connection {
    pub async fn channel(&self) -> Result<Channel, BrokerError> {
        let mut channel = self.channel_without_waiting()?;
        channel.next().await.map(|_| channel)
    }

    /// Opens a channel without waiting for the broker, whose reply will be the channel's first
    /// event.
    pub fn channel_without_waiting(&self) -> Result<Channel, BrokerError> {
        let (sender, events) = mpsc::unbounded_channel();
        let number = {
            let mut slots = self.io.channels.lock();
            self.close_reason().map_or(Ok(()), Err)?;
            let free = (1..=self.negotiated.channel_max).find(|number| !slots.contains_key(number));
            let number =
                free.ok_or_else(|| BrokerError::Lost("no channel number is free".into()))?;
            slots.insert(number, ChannelSlot::Open(sender));
            number
        };
        let mut channel = Channel {
            connection: self.clone(),
            published: 0,
            number,
            events,
            deferred_events: VecDeque::new(),
            refusal: None,
            unsent: Vec::new(),
        };
        channel.send(methods::open_channel());
        Ok(channel)
    }
}

impl Channel {
    /// Sends a method and waits for its reply.
    ///
    /// Do not call this on a channel with a backlog of deliveries, because they could use up the
    /// memory for deliveries before the reply is read. This is not cancel safe: after cancelling
    /// it, drop the channel.
    pub async fn call(&mut self, method: OwnedMethod) -> Result<OwnedMethod, BrokerError> {
        self.send(method);
        loop {
            let event = self.events.recv().await;
            match self.event_or_error(event)? {
                ChannelEvent::Reply(reply) => return Ok(reply),
                event => self.deferred_events.push_back(event),
            }
        }
    }

    pub fn send(&mut self, method: OwnedMethod) {
        method.put(&mut self.unsent, self.number);
        self.flush();
    }

    /// Buffers a message. The buffer is sent by the next [`Self::flush`], or with the next method.
    pub fn publish(&mut self, publish: Publish<'_>, properties: &[u8], body: &[u8]) {
        publish.put(&mut self.unsent, self.number);
        let frame_max = self.connection.negotiated.frame_max;
        put_content(&mut self.unsent, self.number, properties, body, frame_max);
        self.published += 1;
    }

    /// Works like [`Self::publish`], except that a large body is sent at once and is not copied.
    pub fn publish_without_copy(&mut self, publish: Publish<'_>, properties: &[u8], body: Bytes) {
        if body.len() < LARGE_BODY_BYTES {
            return self.publish(publish, properties, &body);
        }
        publish.put(&mut self.unsent, self.number);
        put_header(&mut self.unsent, self.number, properties, body.len());
        self.published += 1;
        self.connection.io.write(Outbound {
            frames: std::mem::take(&mut self.unsent),
            channel: self.number,
            body,
        });
    }

    pub fn ack(&mut self, tag: u64, multiple: bool) {
        let ack = Acknowledgement {
            tag,
            multiple,
            requeue: false,
        };
        ack.put_ack(&mut self.unsent, self.number);
        self.flush();
    }

    pub fn flush(&mut self) {
        if !self.unsent.is_empty() {
            self.connection
                .io
                .write(std::mem::take(&mut self.unsent).into());
        }
    }

    /// Waits for the channel's next event. This is cancel safe.
    pub async fn next(&mut self) -> Result<ChannelEvent, BrokerError> {
        match self.deferred_events.pop_front() {
            Some(event) => Ok(event),
            None => {
                let event = self.events.recv().await;
                self.event_or_error(event)
            }
        }
    }

    /// Returns true if [`Self::next`] has an event that it need not wait for.
    pub fn has_event_ready(&self) -> bool {
        !(self.deferred_events.is_empty() && self.events.is_empty())
    }

    /// Turns the end of the channel into an error. A channel whose consumer the broker has
    /// cancelled is of no more use, and so counts as ended.
    fn event_or_error(&mut self, event: Option<ChannelEvent>) -> Result<ChannelEvent, BrokerError> {
        match event {
            Some(ChannelEvent::Closed(close)) => Err(BrokerError::ChannelClosed(
                self.refusal.insert(close).clone(),
            )),
            Some(ChannelEvent::Reply(cancel)) if cancel.id == methods::CANCEL => {
                let tag = cancel.fields_of(methods::CANCEL)?.short_string()?;
                Err(BrokerError::Lost(format!(
                    "the broker cancelled the consumer of {:?}, as when a queue is deleted",
                    String::from_utf8_lossy(tag)
                )))
            }
            Some(event) => Ok(event),
            None => Err(self
                .refusal
                .clone()
                .map(BrokerError::ChannelClosed)
                .or_else(|| self.connection.close_reason())
                .unwrap_or_else(|| BrokerError::Lost("the channel is closed".into()))),
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let (io, number) = (&self.connection.io, self.number);
        let mut slots = io.channels.lock();
        match slots.remove(&number) {
            Some(ChannelSlot::Refused) => {
                io.send(|out| methods::put_without_fields(out, number, methods::CHANNEL_CLOSE_OK));
            }
            Some(_) => {
                slots.insert(number, ChannelSlot::Closing);
                io.send(|out| methods::put_normal_close(out, number));
            }
            None => {}
        }
    }
}
