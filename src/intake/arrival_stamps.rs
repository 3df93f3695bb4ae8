//! Detects whether the broker stamps each message with its arrival time, and reads those stamps.
//!
//! Stamps put the requests for an id in [order](super::request_order). They never shorten a delay,
//! because nothing proves that a message was in the sidecar's queue at its stamp: the publisher's
//! node may have a slow clock, and a local shovel keeps the stamp of the first publish.

use std::time::{Duration, Instant};

use crate::amqp::methods;
use crate::amqp::{Properties, Publish, Table, Value};
use crate::broker::{BrokerError, ChannelEvent, Connection};
use crate::context::Context;
use crate::{clock, names};

pub const HEADER: &str = "timestamp_in_ms";

/// A broker alarm blocks the probe message, so the intake goes on without it after this time.
const DETECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A probe message that got no answer is sent again after this pause.
const RETRY_PAUSE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug)]
pub enum Stamps {
    Off,
    /// The probe message had got no answer by this time.
    Unknown(Instant),
    On,
}

/// A sample holds the stamp of a probe message, and the sidecar's clock just after its delivery.
#[derive(Clone, Copy, Debug)]
pub struct StampSample {
    pub stamp_ms: u64,
    pub wall_ms: u64,
}

impl Stamps {
    pub async fn detect(context: &Context, vhost: &str) -> Self {
        let probe = async {
            let connection = Connection::open(&context.endpoint, vhost, "probe").await?;
            sample(&connection).await
        };
        match tokio::time::timeout(DETECT_TIMEOUT, probe).await {
            Ok(Ok(sample)) => sample.map_or(Self::Off, |_| Self::On),
            _ => Self::Unknown(Instant::now()),
        }
    }

    pub fn should_detect_again(&self) -> bool {
        matches!(self, Self::Unknown(since) if since.elapsed() > RETRY_PAUSE)
    }
}

pub fn stamp_ms(headers: &Table<'_>) -> Option<u64> {
    headers.get_exact(HEADER)?.as_integer()?.try_into().ok()
}

/// Sends a probe message whose stamp is zero. Returns a sample if the broker overwrites that stamp,
/// because only such a broker's stamps can be trusted.
pub async fn sample(connection: &Connection) -> Result<Option<StampSample>, BrokerError> {
    let name = names::temporary();
    let mut channel = connection.channel().await?;
    for method in [
        methods::declare_queue(&name, |it| (it.durable, it.exclusive) = (false, true)),
        methods::declare_fanout(&name, |it| it.auto_delete = true),
        methods::bind(&name, &name),
        methods::consume(&name),
    ] {
        channel.call(method).await?;
    }
    let mut properties = Properties::default();
    properties.headers.set(HEADER, Value::integer(0));
    let publish = Publish::to(name.as_bytes(), b"");
    channel.publish(publish, &properties.encode(), b"");
    channel.flush();
    let ChannelEvent::Delivered(delivered) = channel.next().await? else {
        return Ok(None);
    };
    let stamp = stamp_ms(&Properties::parse(&delivered.content.properties)?.headers);
    Ok(stamp
        .filter(|&stamp_ms| stamp_ms != 0)
        .map(|stamp_ms| StampSample {
            stamp_ms,
            wall_ms: clock::arrival_ms(),
        }))
}
