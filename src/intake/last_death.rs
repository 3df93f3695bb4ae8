//! Reads and undoes the broker's record of dead-lettering, in `x-death` and the headers beside it.

use crate::amqp::{Properties, Property, SHORT_STRING_MAX, Table, Value};
use crate::message::death_history::{DEATHS, LAST_DEATH_EXCHANGE};
use crate::message::time::EXPIRATION_MAX_MS;

/// A death describes the last time that a message was dead-lettered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Death {
    pub queue: String,
    pub reason: String,
    /// The message has been dead-lettered this many times from that queue for that reason.
    pub count: i64,
    /// This is the exchange that the message was published to before it was dead-lettered.
    pub exchange: String,
    /// This is true if `exchange` belongs to this death. Before RabbitMQ 3.13, it belongs to the
    /// first death in that queue for that reason.
    pub is_exchange_current: bool,
    pub routing_key: Option<Vec<u8>>,
    /// This is the `expiration` property, which the broker removes when it dead-letters a message.
    pub expiration: Option<Vec<u8>>,
}

impl Death {
    pub fn last(headers: &Table<'_>) -> Option<Self> {
        let deaths = headers.get_exact(DEATHS)?.as_array()?;
        let death = deaths.first()?.as_table()?;
        let text = |name| Some(death.get_exact(name)?.as_str()?.to_owned());
        let keys = death.get_exact("routing-keys").and_then(Value::as_array);
        let queue = text("queue")?;
        let beside = |name| headers.get_exact(name).and_then(Value::as_str);
        let exchange = beside(LAST_DEATH_EXCHANGE)
            .filter(|_| beside("x-last-death-queue") == Some(&queue))
            .map(str::to_owned);
        Some(Self {
            queue,
            reason: text("reason")?,
            count: death
                .get_exact("count")
                .and_then(Value::as_integer)
                .unwrap_or(1),
            is_exchange_current: exchange.is_some(),
            exchange: exchange.or_else(|| text("exchange")).unwrap_or_default(),
            // RabbitMQ 3 passes a publisher's own values on, so values that the broker would refuse
            // at release are left out.
            routing_key: keys
                .and_then(|keys| Some(keys.first()?.as_bytes()?.to_vec()))
                .filter(|key| key.len() <= SHORT_STRING_MAX),
            expiration: text("original-expiration")
                .and_then(|it| it.parse::<u64>().ok())
                .filter(|&it| it <= EXPIRATION_MAX_MS)
                .map(|it| it.to_string().into_bytes()),
        })
    }

    pub fn restore_expiration(&self, properties: &mut Properties<'_>) {
        if let Some(expiration) = &self.expiration {
            properties.set(Property::Expiration, expiration.clone());
        }
    }

    /// Restores the message to what it was before this death, which must be its last one.
    pub fn undo(&self, properties: &mut Properties<'_>) {
        self.restore_expiration(properties);
        let headers = &mut properties.headers;
        let deaths = headers.get_exact(DEATHS).and_then(Value::as_array);
        let earlier = deaths.and_then(|deaths| {
            let earlier = deaths.get(1..).filter(|earlier| !earlier.is_empty())?;
            Some(Value::array(earlier).into_owned())
        });
        match earlier {
            Some(earlier) => headers.set(DEATHS, earlier),
            None => headers.remove(DEATHS),
        }
        for prefix in ["x-first-death-", "x-last-death-"] {
            let queue = headers.get_exact(&format!("{prefix}queue"));
            if queue.and_then(Value::as_str) == Some(&self.queue) {
                headers
                    .0
                    .retain(|(name, _)| !name.starts_with(prefix.as_bytes()));
            }
        }
    }
}

/// Returns the number of entries in `x-death`, which has one for each pair of queue and reason.
pub fn count(headers: &Table<'_>) -> usize {
    let deaths = headers.get_exact(DEATHS).and_then(Value::as_array);
    deaths.map_or(0, |deaths| deaths.len())
}
