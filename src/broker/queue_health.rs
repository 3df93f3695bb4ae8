//! Asking whether a quorum queue works, without taking a message from it.
//!
//! A declare proves nothing: the broker answers it for a queue that has crashed or has no majority.
//! So the check adds a consumer with no credit, which a majority of the queue's members must record.
//! A queue that fails blocks the channel or ends the connection, so the check has its own connection.

use std::time::Duration;

use tokio::time::timeout;

use super::{Amqp1Receiver, Amqp1Session, BrokerError, Connection, Endpoint, Negotiated};
use crate::amqp::methods;
use crate::amqp::{Close, Table, Value};

const TIMEOUT: Duration = Duration::from_secs(3);
const CONNECTION_NAME: &str = "queue check";

pub struct QueueHealthCheck<'a> {
    endpoint: &'a Endpoint,
    vhost: &'a str,
    has_amqp1: bool,
    connection: Option<CheckConnection>,
}

enum CheckConnection {
    Amqp1(Box<Amqp1Session>),
    /// Before RabbitMQ 4, credit is an argument of `basic.consume`.
    Amqp091(Connection),
}

impl<'a> QueueHealthCheck<'a> {
    /// `terms` are those of another connection to the same broker.
    pub fn new(endpoint: &'a Endpoint, vhost: &'a str, terms: &Negotiated) -> Self {
        Self {
            endpoint,
            vhost,
            has_amqp1: Amqp1Session::is_supported(terms),
            connection: None,
        }
    }

    /// A queue is down only if it fails twice, the second time on a new connection. An error says
    /// nothing about the queue.
    pub async fn is_down(&mut self, queue: &str) -> Result<bool, BrokerError> {
        Ok(self.fails(queue).await? && self.fails(queue).await?)
    }

    /// One attempt.
    pub async fn fails(&mut self, queue: &str) -> Result<bool, BrokerError> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None if self.has_amqp1 => CheckConnection::Amqp1(
                Amqp1Session::open(self.endpoint, self.vhost, CONNECTION_NAME)
                    .await?
                    .into(),
            ),
            None => CheckConnection::Amqp091(
                Connection::open(self.endpoint, self.vhost, CONNECTION_NAME).await?,
            ),
        };
        match timeout(TIMEOUT, connection.add_consumer(queue)).await {
            Ok(Ok(())) => {
                self.connection = Some(connection);
                Ok(false)
            }
            Ok(Err(BrokerError::ChannelClosed(Close { code: 541, .. })))
            | Ok(Err(BrokerError::ConnectionClosed(Close { code: 541, .. })))
            | Err(_) => Ok(true),
            Ok(Err(fault)) => Err(fault),
        }
    }

    pub async fn close(self) {
        match self.connection {
            Some(CheckConnection::Amqp1(session)) => drop(timeout(TIMEOUT, session.close()).await),
            Some(CheckConnection::Amqp091(link)) => link.close().await,
            None => {}
        }
    }
}

impl CheckConnection {
    async fn add_consumer(&mut self, queue: &str) -> Result<(), BrokerError> {
        let link = match self {
            Self::Amqp1(session) => {
                return Amqp1Receiver::attach(session, queue).await?.detach().await;
            }
            Self::Amqp091(link) => link,
        };
        let credit = Table::from_iter([("credit", 0i64.into()), ("drain", false.into())]);
        let arguments = methods::table([("x-credit", Value::table(&credit))]);
        let consume = methods::consume_with(queue, queue, &arguments);
        let mut channel = link.channel().await?;
        channel.call(consume).await?;
        // The broker answers the consume before it asks the queue.
        channel.call(methods::stop_consuming(queue)).await.map(drop)
    }
}
