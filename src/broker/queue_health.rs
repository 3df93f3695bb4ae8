//! This file checks whether a quorum queue works, without taking a message from it.
//!
//! A declare proves nothing, because the broker answers it even for a queue that has crashed or has
//! no majority. So the check adds a consumer with no credit, which a majority of the queue's
//! members must record. A failed queue blocks the channel or ends the connection, so the check has
//! a connection of its own.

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
    /// Before RabbitMQ 4, the check uses AMQP 0-9-1, where credit is an argument of
    /// `basic.consume`.
    Amqp091(Connection),
}

impl<'a> QueueHealthCheck<'a> {
    /// `negotiated` comes from another connection to the same broker, and gives the broker's
    /// version.
    pub fn new(endpoint: &'a Endpoint, vhost: &'a str, negotiated: &Negotiated) -> Self {
        Self {
            endpoint,
            vhost,
            has_amqp1: Amqp1Session::is_supported(negotiated),
            connection: None,
        }
    }

    /// Returns true if the queue fails the check twice, the second time on a new connection. An
    /// error says nothing about the queue.
    pub async fn is_down(&mut self, queue: &str) -> Result<bool, BrokerError> {
        Ok(self.fails(queue).await? && self.fails(queue).await?)
    }

    /// Checks the queue once, and returns true if it fails.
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
            Ok(Err(error)) => Err(error),
        }
    }

    pub async fn close(self) {
        match self.connection {
            Some(CheckConnection::Amqp1(session)) => drop(timeout(TIMEOUT, session.close()).await),
            Some(CheckConnection::Amqp091(connection)) => connection.close().await,
            None => {}
        }
    }
}

impl CheckConnection {
    async fn add_consumer(&mut self, queue: &str) -> Result<(), BrokerError> {
        let connection = match self {
            Self::Amqp1(session) => {
                return Amqp1Receiver::attach(session, queue).await?.detach().await;
            }
            Self::Amqp091(connection) => connection,
        };
        let credit = Table::from_iter([("credit", 0i64.into()), ("drain", false.into())]);
        let arguments = methods::table([("x-credit", Value::table(&credit))]);
        let consume = methods::consume_with(queue, queue, &arguments);
        let mut channel = connection.channel().await?;
        channel.call(consume).await?;
        // The broker answers a consume before it asks the queue, so only the cancel's reply proves
        // anything.
        channel.call(methods::stop_consuming(queue)).await.map(drop)
    }
}
