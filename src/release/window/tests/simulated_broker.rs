//! This file models RabbitMQ's channels and queues, with the behaviour that a lane has to defend
//! against.
//!
//! Each routing key leads to a queue of its own. A stuck queue takes messages from a channel that
//! has used it before, and confirms none. Any other channel waits for the stuck queue, and does
//! nothing else meanwhile.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use crate::amqp::methods::{CONFIRM_SELECT_OK, OwnedMethod};
use crate::amqp::{Acknowledgement, Close, Content, Properties, Value};
use crate::broker::{BrokerError, ChannelEvent};
use crate::message::Receipt;
use crate::message::headers::out;
use crate::release::preflight::PreparedPublish;
use crate::release::unconfirmed::PublishChannel;

/// The broker reads at least this many publishes on a channel after it has stopped giving credit.
const CREDIT: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Delivered,
    Unroutable,
    Nacked,
    ClosesChannel,
    ClosesConnection,
}

#[derive(Default)]
pub struct Broker {
    /// This map says what happens to a message, keyed by its number, which is also its body. Any
    /// other message is delivered.
    pub fates: BTreeMap<u64, Fate>,
    pub stuck: BTreeSet<u8>,
    /// This map has the numbers of the messages that each queue has taken.
    pub queues: BTreeMap<u8, Vec<u64>>,
    pub channels: Vec<Channel>,
    pub has_alarm: bool,
    pub is_paused: bool,
    /// This counts the shared connections that a message has made the broker close.
    pub shared_connections_ended: usize,
}

#[derive(Default)]
pub struct Channel {
    pub events: VecDeque<Result<ChannelEvent, BrokerError>>,
    pub is_exclusive: bool,
    pub is_borrowed: bool,
    pub is_closed: bool,
    /// Each entry is a publish with its confirm number, routing key and message number, or `None`
    /// for a ping.
    mailbox: VecDeque<Option<(u64, u8, u64)>>,
    /// A queue has been given these publishes, and has not confirmed them.
    pending: Vec<(u64, u8, u64)>,
    known_queues: BTreeSet<u8>,
    published: u64,
    published_since_borrowed: usize,
}

pub struct ModelChannel {
    pub broker: Rc<RefCell<Broker>>,
    pub index: usize,
}

impl Broker {
    pub fn borrow_channel(&mut self, is_exclusive: bool) -> usize {
        let fits =
            |it: &Channel| !it.is_borrowed && !it.is_closed && it.is_exclusive == is_exclusive;
        let index = self.channels.iter().position(fits).unwrap_or_else(|| {
            self.channels.push(Channel {
                is_exclusive,
                ..Channel::default()
            });
            self.channels.len() - 1
        });
        (
            self.channels[index].is_borrowed,
            self.channels[index].published_since_borrowed,
        ) = (true, 0);
        index
    }

    /// Routes up to `steps` items from a channel's mailbox, and then confirms those whose queues are
    /// not stuck.
    pub fn work(&mut self, index: usize, steps: usize) {
        if self.has_alarm || self.is_paused {
            return;
        }
        for _ in 0..steps {
            let channel = &mut self.channels[index];
            match channel.mailbox.front() {
                None => break,
                Some(Some((_, key, _)))
                    if self.stuck.contains(key) && !channel.known_queues.contains(key) =>
                {
                    return;
                }
                Some(_) => self.route_next(index),
            }
        }
        let channel = &mut self.channels[index];
        for (tag, key, number) in channel
            .pending
            .extract_if(.., |it| !self.stuck.contains(&it.1))
        {
            self.queues.entry(key).or_default().push(number);
            channel.events.push_back(Ok(ChannelEvent::Ack(settle(tag))));
        }
    }

    /// Messages that a closed channel has routed stay in the queues, and are never confirmed.
    pub fn close(&mut self, index: usize, error: BrokerError) {
        let channel = &mut self.channels[index];
        for (_, key, number) in channel.pending.drain(..) {
            self.queues.entry(key).or_default().push(number);
        }
        channel.mailbox.clear();
        channel.events.push_back(Err(error));
        channel.is_closed = true;
    }

    /// Loses the publishes that are on their way to a queue, as a broken link between two nodes does.
    pub fn lose_pending(&mut self) {
        self.channels.iter_mut().for_each(|it| it.pending.clear());
    }

    /// Returns the number of publishes on all channels.
    pub fn published(&self) -> u64 {
        self.channels.iter().map(|it| it.published).sum()
    }

    fn route_next(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        let Some((tag, key, number)) = channel.mailbox.pop_front().flatten() else {
            let answer = OwnedMethod::new(CONFIRM_SELECT_OK);
            return channel.events.push_back(Ok(ChannelEvent::Reply(answer)));
        };
        match self.fates.get(&number).unwrap_or(&Fate::Delivered) {
            Fate::Delivered => {
                channel.known_queues.insert(key);
                channel.pending.push((tag, key, number));
            }
            Fate::Unroutable => channel
                .events
                .extend([returned(number), ChannelEvent::Ack(settle(tag))].map(Ok)),
            Fate::Nacked => channel
                .events
                .push_back(Ok(ChannelEvent::Nack(settle(tag)))),
            Fate::ClosesChannel => self.close(index, BrokerError::ChannelClosed(close(406))),
            Fate::ClosesConnection => {
                self.shared_connections_ended += usize::from(!channel.is_exclusive);
                self.close(index, BrokerError::ConnectionClosed(close(541)));
            }
        }
    }
}

impl PublishChannel for ModelChannel {
    fn publish(&mut self, prepared: PreparedPublish) -> u64 {
        let channel = &mut self.broker.borrow_mut().channels[self.index];
        channel.published += 1;
        channel.published_since_borrowed += 1;
        assert!(
            channel.is_exclusive || channel.published_since_borrowed < CREDIT,
            "a stuck queue could block the shared connection"
        );
        let number = u64::from_le_bytes(prepared.body[..].try_into().unwrap());
        let publish = (channel.published, prepared.dry_run.routing_key[0], number);
        if !channel.is_closed {
            channel.mailbox.push_back(Some(publish));
        }
        channel.published
    }

    fn ping(&mut self) {
        let channel = &mut self.broker.borrow_mut().channels[self.index];
        if !channel.is_closed {
            channel.mailbox.push_back(None);
        }
    }

    fn is_exclusive(&self) -> bool {
        self.broker.borrow().channels[self.index].is_exclusive
    }

    fn is_blocked(&self) -> bool {
        self.broker.borrow().has_alarm
    }

    fn is_written(&self) -> bool {
        true
    }

    fn give_back(self) {
        let channel = &mut self.broker.borrow_mut().channels[self.index];
        let is_clean = channel.mailbox.is_empty() && channel.pending.is_empty();
        assert!(is_clean && channel.events.iter().all(Result::is_err));
        channel.is_borrowed = false;
    }
}

pub fn receipt(number: u64) -> Receipt {
    Receipt { origin: 1, number }
}

pub fn close(code: u16) -> Close {
    Close {
        code,
        text: String::new(),
    }
}

fn settle(tag: u64) -> Acknowledgement {
    Acknowledgement {
        tag,
        multiple: false,
        requeue: false,
    }
}

fn returned(number: u64) -> ChannelEvent {
    let (mut properties, receipt) = (Properties::default(), receipt(number).to_string());
    properties
        .headers
        .set(out::RECEIPT, Value::text(receipt.as_bytes()));
    ChannelEvent::Return(Content {
        properties: properties.encode().into(),
        body: Default::default(),
    })
}
