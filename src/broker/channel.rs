//! One channel of a [`Link`], with one owner.

use std::collections::VecDeque;

use amq_protocol::protocol::{AMQPClass, basic};
use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::link::{Outbound, Slot};
use super::{Fault, Link, methods};
use crate::amqp::{Close, Content, Publish, Settle, put_content, put_header};

const LARGE_BODY_BYTES: usize = 256 << 10;

/// Closed when it is dropped.
pub struct Channel {
    pub link: Link,
    /// How many messages have been published. With confirms on, that is the last one's number.
    pub published: u64,
    number: u16,
    events: mpsc::UnboundedReceiver<Event>,
    /// What came in while [`Self::call`] waited for its reply.
    set_aside: VecDeque<Event>,
    refusal: Option<Close>,
    unsent: Vec<u8>,
}

#[derive(Debug)]
pub enum Event {
    Delivered(Delivered),
    /// Comes ahead of the ack for the same message.
    Return(Content),
    Ack(Settle),
    Nack(Settle),
    Method(Box<AMQPClass>),
    /// [`Channel`] gives this as a [`Fault`].
    Closed(Close),
}

#[derive(Debug)]
pub struct Delivered {
    pub consumer_tag: Bytes,
    pub tag: u64,
    pub redelivered: bool,
    pub exchange: Bytes,
    pub routing_key: Bytes,
    pub content: Content,
    /// Its share of the memory for deliveries. Keep it for as long as any copy of the message.
    pub room: Option<OwnedSemaphorePermit>,
}

impl Channel {
    pub(super) fn new(link: Link, number: u16, events: mpsc::UnboundedReceiver<Event>) -> Self {
        Self {
            link,
            published: 0,
            number,
            events,
            set_aside: VecDeque::new(),
            refusal: None,
            unsent: Vec::new(),
        }
    }

    /// Sends a method and waits for its reply. Not for a channel with a backlog of deliveries,
    /// which could fill their memory ahead of the reply. Not cancel safe: drop the channel too.
    pub async fn call(&mut self, method: AMQPClass) -> Result<AMQPClass, Fault> {
        self.send(method)?;
        loop {
            let event = self.events.recv().await;
            match self.check(event)? {
                Event::Method(reply) => return Ok(*reply),
                event => self.set_aside.push_back(event),
            }
        }
    }

    pub fn send(&mut self, method: AMQPClass) -> Result<(), Fault> {
        self.flush();
        Ok(self.link.shared.send(self.number, method)?)
    }

    /// Queues a message, which goes out at the next [`Self::flush`] or method.
    pub fn publish(&mut self, publish: Publish<'_>, properties: &[u8], body: &[u8]) {
        publish.put(&mut self.unsent, self.number);
        let frame_max = self.link.terms.frame_max;
        put_content(&mut self.unsent, self.number, properties, body, frame_max);
        self.published += 1;
    }

    /// The same, but a large body is not copied, and goes out at once.
    pub fn publish_shared(&mut self, publish: Publish<'_>, properties: &[u8], body: Bytes) {
        if body.len() < LARGE_BODY_BYTES {
            return self.publish(publish, properties, &body);
        }
        publish.put(&mut self.unsent, self.number);
        put_header(&mut self.unsent, self.number, properties, body.len());
        self.published += 1;
        self.link.shared.write(Outbound {
            frames: std::mem::take(&mut self.unsent),
            channel: self.number,
            body,
        });
    }

    pub fn ack(&mut self, tag: u64, multiple: bool) {
        let settle = Settle {
            tag,
            multiple,
            requeue: false,
        };
        settle.put_ack(&mut self.unsent, self.number);
        self.flush();
    }

    pub fn flush(&mut self) {
        if !self.unsent.is_empty() {
            self.link
                .shared
                .write(std::mem::take(&mut self.unsent).into());
        }
    }

    /// The next thing that the broker says here. Cancel safe.
    pub async fn next(&mut self) -> Result<Event, Fault> {
        match self.set_aside.pop_front() {
            Some(event) => Ok(event),
            None => {
                let event = self.events.recv().await;
                self.check(event)
            }
        }
    }

    /// Whether [`Self::next`] has an event at hand.
    pub fn has_more(&self) -> bool {
        !(self.set_aside.is_empty() && self.events.is_empty())
    }

    /// A channel whose consumer the broker cancelled is of no more use, and counts as closed.
    fn check(&mut self, event: Option<Event>) -> Result<Event, Fault> {
        match event {
            Some(Event::Closed(close)) => Err(Fault::Channel(self.refusal.insert(close).clone())),
            Some(Event::Method(method)) => match *method {
                AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)) => Err(Fault::Lost(format!(
                    "the broker cancelled the consumer of {:?}, as when a queue is deleted",
                    cancel.consumer_tag.as_str()
                ))),
                _ => Ok(Event::Method(method)),
            },
            Some(event) => Ok(event),
            None => Err((self.refusal.clone().map(Fault::Channel))
                .or_else(|| self.link.fault())
                .unwrap_or_else(|| Fault::Lost("the channel is closed".into()))),
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let mut slots = self.link.shared.slots.lock();
        let farewell = match slots.remove(&self.number) {
            Some(Slot::Refused) => methods::channel_closed(),
            Some(_) => {
                slots.insert(self.number, Slot::Closing);
                methods::close_channel()
            }
            None => return,
        };
        let _ = self.link.shared.send(self.number, farewell);
    }
}
