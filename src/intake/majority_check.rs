//! Checks that a reader's node reaches a majority of the cluster.
//!
//! A queue's leader goes on taking acks and reporting its depth when its node is cut off, and the
//! other nodes then deliver those messages again. So a depth proves an ack only together with this
//! check. The check adds and cancels a consumer of the lock's empty queue, which a majority has to
//! record. It has a channel of its own, because it blocks that channel while the node is cut off.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};

use crate::amqp::methods;
use crate::broker::{BrokerError, Channel, ChannelEvent, Connection};
use crate::names;

/// A check that takes longer may have waited for a partition to end, and does not count.
const SLOW: Duration = Duration::from_secs(1);
/// After a slow check, the queues get this long to deliver again what had lost its ack.
const PAUSE: Duration = Duration::from_secs(1);

pub struct MajorityCheck {
    channel: Channel,
    state: State,
}

/// A check that is under way has the time at which it began.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Consuming(Instant),
    /// The cancel waits for the reply to the consume, because it could else crash the channel.
    Cancelling(Instant),
    PausedUntil(Instant),
}

impl MajorityCheck {
    pub async fn open(connection: &Connection) -> Result<Self, BrokerError> {
        Ok(Self {
            channel: connection.channel().await?,
            state: State::Idle,
        })
    }

    /// Checks again and again until a check passes. This function is cancel safe, and the next call
    /// goes on with the check that is under way.
    pub async fn pass(&mut self) -> Result<(), BrokerError> {
        loop {
            self.state = match self.state {
                State::Idle => {
                    self.channel.send(methods::consume(names::OWNER_ALIVE));
                    State::Consuming(Instant::now())
                }
                State::Consuming(start) => {
                    self.reply().await?;
                    self.channel
                        .send(methods::stop_consuming(names::OWNER_ALIVE));
                    State::Cancelling(start)
                }
                State::Cancelling(start) => {
                    self.reply().await?;
                    if start.elapsed() < SLOW {
                        self.state = State::Idle;
                        return Ok(());
                    }
                    State::PausedUntil(Instant::now() + PAUSE)
                }
                State::PausedUntil(end) => {
                    sleep_until(end).await;
                    State::Idle
                }
            };
        }
    }

    /// Returns true if a check that starts after this call passes at the first attempt.
    pub async fn passes_now(&mut self) -> bool {
        let checks = async {
            if self.state != State::Idle {
                self.pass().await?;
            }
            self.pass().await
        };
        matches!(timeout(SLOW, checks).await, Ok(Ok(())))
    }

    async fn reply(&mut self) -> Result<(), BrokerError> {
        while !matches!(self.channel.next().await?, ChannelEvent::Reply(_)) {}
        Ok(())
    }
}
