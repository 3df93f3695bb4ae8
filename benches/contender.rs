//! Lists the ways to delay a message that are compared, and declares the exchanges and queues that
//! each way needs.

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use futures_util::future::try_join_all;
use xdelay::amqp::Value;
use xdelay::amqp::methods;
use xdelay::broker::{Channel, Connection};

use crate::routing::KEY;
use crate::workloads::{Delay, Row};

/// Every message ends up in this queue.
pub const SINK: &str = "bench.sink";
/// Messages with a TTL wait in this queue.
pub const WAITING: &str = "bench.waiting";
pub const LADDER_LEVELS: u32 = 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Contender {
    /// The gateway, where each message is a schedule with a cron rule in a time zone
    Schedules,
    /// The gateway, with 1,000 policies, one of which gives the target a quota
    Policies,
    /// xdelay, by POST /messages
    Http,
    /// xdelay, with publisher and consumer on its gateway
    Gateway,
    /// xdelay, by an x-delayed-message exchange on a broker with the shim
    Shim,
    /// xdelay, by its intake queue
    Intake,
    /// xdelay's store, with no broker
    Store,
    /// rabbitmq_delayed_message_exchange
    Plugin,
    /// A classic queue, with no delay, behind an ordinary exchange on the broker with the shim
    Ordinary,
    /// The same, on a broker without the shim
    Broker,
    /// A quorum queue, with no delay
    Quorum,
    /// The same, with a consumer even where the row has none
    QuorumConsumed,
    /// A TTL on each message, in a classic queue that dead-letters
    Ttl,
    /// 28 quorum queues with TTLs of 1, 2, 4 … s
    Ladder,
}

impl Contender {
    pub fn is_xdelay(self) -> bool {
        matches!(
            self,
            Self::Schedules
                | Self::Policies
                | Self::Http
                | Self::Gateway
                | Self::Shim
                | Self::Intake
                | Self::Store
        )
    }

    pub fn needs_shim(self) -> bool {
        matches!(self, Self::Shim | Self::Ordinary)
    }

    pub fn delays(self) -> bool {
        !matches!(
            self,
            Self::Ordinary | Self::Broker | Self::Quorum | Self::QuorumConsumed
        )
    }

    pub async fn declare(self, connection: &Connection, row: &Row) -> Result<()> {
        let channel = &mut connection.channel().await?;
        let sink_kind = match self {
            Self::Quorum | Self::QuorumConsumed => "quorum",
            _ => "classic",
        };
        declare_queue(channel, SINK, sink_kind, []).await?;
        let name = |index| target(row.first_target + index);
        in_parallel(connection, row.targets, async |channel, index| {
            self.declare_target(channel, row, &name(index)).await
        })
        .await?;
        let bindings = row.routing.bindings();
        in_parallel(
            connection,
            row.targets * bindings,
            async |channel, index| {
                let key = row.routing.binding_key(index % bindings);
                bind(channel, SINK, &name(index / bindings), &key).await
            },
        )
        .await?;
        match self {
            Self::Ttl => {
                let onward = [
                    (
                        "x-dead-letter-exchange",
                        Value::text(target(0).into_bytes()),
                    ),
                    ("x-dead-letter-routing-key", KEY.into()),
                ];
                declare_queue(channel, WAITING, "classic", onward).await
            }
            Self::Ladder => declare_ladder(channel).await,
            _ => Ok(()),
        }
    }

    async fn declare_target(self, channel: &mut Channel, row: &Row, name: &str) -> Result<()> {
        let kind = row.routing.exchange_type();
        let is_delayed = match self {
            Self::Gateway | Self::Plugin => row.delay != Delay::None,
            _ => self == Self::Shim,
        };
        let declare = methods::declare_fanout(name, |it| {
            it.kind = kind.into();
            if is_delayed {
                it.kind = "x-delayed-message".into();
                it.arguments = methods::table([("x-delayed-type", kind.into())]);
            }
        });
        channel.call(declare).await?;
        Ok(())
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub fn target(index: u64) -> String {
    format!("bench.{index}")
}

/// Returns the name of the exchange and the queue in which a message waits for 2^level seconds.
pub fn ladder_level(level: u32) -> String {
    format!("bench.ladder.{level}")
}

/// Does a step for each index below `count`, on several channels at once.
async fn in_parallel(
    connection: &Connection,
    count: u64,
    step: impl AsyncFn(&mut Channel, u64) -> Result<()>,
) -> Result<()> {
    const CHANNELS: u64 = 32;
    let share = async |first| {
        let channel = &mut connection.channel().await?;
        for index in (first..count).step_by(CHANNELS as usize) {
            step(channel, index).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..CHANNELS.min(count)).map(share)).await?;
    Ok(())
}

/// A routing key spells the delay in binary. Each level takes a message whose bit is set into its
/// queue, and passes any other straight down.
async fn declare_ladder(channel: &mut Channel) -> Result<()> {
    let mut below = "bench.ladder.out".to_owned();
    let out = methods::declare_fanout(&below, |_| {});
    channel.call(out).await?;
    bind(channel, SINK, &below, "").await?;
    for level in 0..LADDER_LEVELS {
        let name = ladder_level(level);
        let topic = methods::declare_fanout(&name, |it| it.kind = "topic".into());
        channel.call(topic).await?;
        let arguments = [
            ("x-message-ttl", (1000i64 << level).into()),
            ("x-dead-letter-exchange", below.as_str().into()),
            ("x-dead-letter-strategy", "at-least-once".into()),
            ("x-overflow", "reject-publish".into()),
        ];
        declare_queue(channel, &name, "quorum", arguments).await?;
        let higher_bits = "*.".repeat((LADDER_LEVELS - 1 - level) as usize);
        bind(channel, &name, &name, &format!("{higher_bits}1.#")).await?;
        let pass = methods::bind_exchange(&below, &name, &format!("{higher_bits}0.#"));
        channel.call(pass).await?;
        below = name;
    }
    Ok(())
}

async fn declare_queue<const N: usize>(
    channel: &mut Channel,
    name: &str,
    kind: &str,
    arguments: [(&str, Value<'_>); N],
) -> Result<()> {
    let arguments = methods::table(arguments.into_iter().chain([("x-queue-type", kind.into())]));
    let declare = methods::declare_queue(name, |it| it.arguments = arguments);
    channel.call(declare).await?;
    Ok(())
}

async fn bind(channel: &mut Channel, queue: &str, exchange: &str, key: &str) -> Result<()> {
    channel
        .call(methods::bind_with_key(queue, exchange, key))
        .await?;
    Ok(())
}
