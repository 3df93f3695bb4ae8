//! Sends polls to the shim on one channel, and returns its answers.
//!
//! A poll is a passive declare of the session's own queue, whose arguments only the shim reads. It
//! is no publish, so a broker alarm cannot keep the sidecar from the queues that it has to drain.
//! The shim puts its answer into that queue before the broker confirms the declare.

use std::sync::Arc;

use bytes::Bytes;

use super::answer::{Answer, ExchangeType};
use crate::amqp::{Table, Value, methods};
use crate::broker::{BrokerError, Channel, ChannelEvent, Connection};
use crate::names;

const POLL: &str = "x-delayed-poll";
const AUDIT: &str = "x-delayed-audit";
const FULL: &str = "x-delayed-full";
const TYPES: &str = "x-delayed-types";

pub struct Session {
    channel: Channel,
    queue: String,
}

impl Session {
    pub async fn open(connection: &Connection) -> Result<Self, BrokerError> {
        let (mut channel, queue) = (connection.channel().await?, names::temporary());
        let declare = methods::declare_queue(&queue, |it| {
            (it.durable, it.exclusive, it.auto_delete) = (false, true, true);
        });
        channel.call(declare).await?;
        channel.call(methods::consume(&queue)).await?;
        Ok(Self { channel, queue })
    }

    /// Returns the shim's answer, or `None` if the broker has no shim. `counts` has a table for each
    /// vhost, with the number of pending messages of each exchange.
    pub async fn poll(&mut self, counts: &Table<'_>) -> Result<Option<Answer>, BrokerError> {
        self.ask(methods::table([(POLL, Value::table(counts))]))
            .await
    }

    /// Tells the shim whose publishers to refuse. `flags` has a table for each vhost, with 1 for an
    /// exchange whose quota is full, and 0 for one whose quota no longer is. The shim forgets a 1 after
    /// two seconds.
    pub async fn report_full(&mut self, flags: &Table<'_>) -> Result<(), BrokerError> {
        self.ask(methods::table([(FULL, Value::table(flags))]))
            .await
            .map(drop)
    }

    /// Returns an answer that also has the faults which take long to look for.
    pub async fn audit(&mut self) -> Result<Option<Answer>, BrokerError> {
        let no_counts = Table::default();
        self.ask(methods::table([(AUDIT, Value::table(&no_counts))]))
            .await
    }

    /// Returns the types of these exchanges in the session's vhost, or none if the broker has no
    /// shim. The names have to fit one frame, with two more bytes each.
    pub async fn exchange_types(
        &mut self,
        names: &[Arc<str>],
    ) -> Result<Vec<ExchangeType>, BrokerError> {
        let fields = names
            .iter()
            .map(|it| (it.as_bytes(), Value::new(b'V', b"")));
        let names = Table(fields.collect());
        let answer = self.ask(methods::table([(TYPES, Value::table(&names))]));
        Ok(answer.await?.unwrap_or_default().types)
    }

    pub fn frame_max(&self) -> usize {
        self.channel.connection.negotiated.frame_max
    }

    async fn ask(&mut self, arguments: Bytes) -> Result<Option<Answer>, BrokerError> {
        let poll = methods::declare_queue(&self.queue, |it| {
            (it.passive, it.arguments) = (true, arguments);
        });
        self.channel.call(poll).await?;
        // The queue lets a declare overtake a message, but not a purge. Its consumer has the answer
        // before that, so the purge removes nothing.
        self.channel.call(methods::purge_queue(&self.queue)).await?;
        // The broker's channel has the answer by now, and sends it before the reply to this request.
        self.channel.call(methods::prefetch(0)).await?;
        let mut answer = None;
        while self.channel.has_event_ready() {
            if let ChannelEvent::Delivered(delivered) = self.channel.next().await? {
                self.channel.ack(delivered.tag, false);
                answer = Answer::parse(&delivered.content.body).ok();
            }
        }
        Ok(answer)
    }
}
