//! Sends polls to the shim on one channel, and returns its answers.
//!
//! A poll is a passive declare of the session's own queue, whose arguments only the shim reads. It
//! is no publish, so a broker alarm cannot keep the sidecar from the queues that it has to drain.
//! The shim puts its answer into that queue before the broker confirms the declare.

use super::answer::Answer;
use crate::amqp::{Table, Value, methods};
use crate::broker::{BrokerError, Channel, ChannelEvent, Connection};
use crate::names;

const POLL: &str = "x-delayed-poll";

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
        let arguments = methods::table([(POLL, Value::table(counts))]);
        let poll = methods::declare_queue(&self.queue, |it| {
            (it.passive, it.arguments) = (true, arguments);
        });
        self.channel.call(poll).await?;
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
