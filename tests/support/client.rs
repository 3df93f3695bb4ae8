//! This file has a lapin client that stands for an application connected to the broker.

use std::collections::VecDeque;

use lapin::options::{
    BasicConsumeOptions, BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions,
};
use lapin::types::FieldTable;
use lapin::{Channel, Confirmation, Connection, ExchangeKind, PublisherConfirm};

use super::DEAD_LETTERS;
use super::inbox::Inbox;
use super::message::Message;
use super::wait::{eventually, within};

pub struct Client {
    pub connection: Connection,
    /// This channel is in confirm mode.
    pub channel: Channel,
}

impl Client {
    pub async fn connect(url: &str) -> Self {
        let connecting = Connection::connect(url, Default::default());
        let connection = within("a connection", connecting).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        Self {
            connection,
            channel,
        }
    }

    /// Declares a durable queue.
    pub async fn queue(&self, name: &str, arguments: FieldTable) {
        let options = QueueDeclareOptions {
            durable: true,
            ..Default::default()
        };
        let declaring = self.channel.queue_declare(name.into(), options, arguments);
        declaring.await.unwrap();
    }

    /// Declares a durable exchange of a type such as `"topic"`.
    pub async fn exchange(&self, name: &str, kind: &str, arguments: FieldTable) {
        let options = ExchangeDeclareOptions {
            durable: true,
            ..Default::default()
        };
        let kind = ExchangeKind::Custom(kind.into());
        self.channel
            .exchange_declare(name.into(), kind, options, arguments)
            .await
            .unwrap();
    }

    pub async fn bind(&self, queue: &str, exchange: &str, key: &str) {
        let (options, arguments) = Default::default();
        self.channel
            .queue_bind(
                queue.into(),
                exchange.into(),
                key.into(),
                options,
                arguments,
            )
            .await
            .unwrap();
    }

    pub async fn delete_queue(&self, name: &str) {
        let deleting = self.channel.queue_delete(name.into(), Default::default());
        deleting.await.unwrap();
    }

    pub async fn delete_exchange(&self, name: &str) {
        let deleting = self
            .channel
            .exchange_delete(name.into(), Default::default());
        deleting.await.unwrap();
    }

    /// Returns the queue's current counts, or `None` if the queue does not exist.
    pub async fn inspect(&self, queue: &str) -> Option<lapin::Queue> {
        let options = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        // A missing queue closes the channel that asked.
        let channel = self.connection.create_channel().await.unwrap();
        let found = channel.queue_declare(queue.into(), options, FieldTable::default());
        found.await.ok()
    }

    /// Returns how many messages are ready in the queue.
    pub async fn depth(&self, queue: &str) -> u32 {
        let found = self.inspect(queue).await;
        found.expect("no such queue").message_count()
    }

    /// Declares a classic queue and consumes it.
    pub async fn inbox(&self, queue: &str) -> Inbox {
        self.queue(queue, FieldTable::default()).await;
        self.consume(queue).await
    }

    /// Consumes a queue that exists, with no acks.
    pub async fn consume(&self, queue: &str) -> Inbox {
        let options = BasicConsumeOptions {
            no_ack: true,
            ..Default::default()
        };
        let channel = self.connection.create_channel().await.unwrap();
        let consumer = channel.basic_consume(queue.into(), "".into(), options, Default::default());
        Inbox::new(consumer.await.unwrap())
    }

    pub async fn dead_letters(&self) -> Inbox {
        let exists = async || self.inspect(DEAD_LETTERS).await.is_some();
        eventually("the dead-letter queue", exists).await;
        self.consume(DEAD_LETTERS).await
    }

    /// Publishes, and asserts that the broker confirms with no return.
    pub async fn send(&self, message: Message) {
        self.send_all([message]).await;
    }

    /// Works like `send`, with many confirms outstanding at a time.
    pub async fn send_all(&self, messages: impl IntoIterator<Item = Message>) {
        const WINDOW: usize = 1_000;
        let mut unconfirmed = VecDeque::new();
        let settle = async |confirm: PublisherConfirm| {
            let outcome = within("a confirm", confirm).await.unwrap();
            assert_eq!(outcome, Confirmation::Ack(None));
        };
        for message in messages {
            if unconfirmed.len() == WINDOW {
                settle(unconfirmed.pop_front().unwrap()).await;
            }
            unconfirmed.push_back(self.publish(message).await.unwrap());
        }
        for confirm in unconfirmed {
            settle(confirm).await;
        }
    }

    /// Publishes, and leaves the outcome to the caller.
    pub async fn publish(&self, message: Message) -> lapin::Result<PublisherConfirm> {
        message.note_sent();
        let options = BasicPublishOptions {
            mandatory: message.mandatory,
            ..Default::default()
        };
        let publishing = self.channel.basic_publish(
            message.exchange.into(),
            message.routing_key.into(),
            options,
            &message.body,
            message.properties,
        );
        within("a publish", publishing).await
    }
}
