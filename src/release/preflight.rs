//! Turning claimed messages into publishes, and keeping back those that the broker would refuse.

use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use tokio::time::Instant;

use super::retry::{self, ReleaseError};
use super::unconfirmed::Address;
use crate::amqp::{Properties, Property, header_fits};
use crate::broker::{BrokerError, Connection, DryRun, PreflightConnection, methods};
use crate::message::{Envelope, Outgoing, Reason, Route, death_history};
use crate::store::Loaded;
use crate::{clock, names};

/// What the broker said is trusted for this long, and for this many different publishes.
const CACHE_TTL: Duration = Duration::from_secs(5);
const ACCEPTED_MAX: usize = 4096;

/// A message that is ready to be sent.
pub struct PreparedPublish {
    /// Has its exchange and routing key.
    pub dry_run: DryRun,
    pub properties: Vec<u8>,
    pub body: Bytes,
    pub first_due_ms: u64,
    pub is_reply: bool,
    /// Whether an earlier attempt may have made the broker end a connection.
    pub has_ended_a_connection: bool,
}

impl PreparedPublish {
    pub fn address(&self) -> Address {
        (
            self.dry_run.exchange.clone(),
            self.dry_run.routing_key.clone(),
        )
    }
}

pub type Prepared = Result<PreparedPublish, ReleaseError>;

/// What a lane has learned from the broker.
#[derive(Default)]
pub struct Preflight {
    since: Option<Instant>,
    accepted: HashSet<DryRun>,
    /// By queue, the exchange that leads to it alone, or `None` for the default exchange.
    return_exchanges: HashMap<String, Result<Option<String>, ReleaseError>>,
    dead_letters: Option<Result<(), ReleaseError>>,
}

impl Preflight {
    /// One verdict for each message. Nothing has been delivered, whatever the result.
    pub async fn check(
        &mut self,
        checker: &PreflightConnection,
        messages: &[Loaded],
    ) -> Result<Vec<Prepared>, BrokerError> {
        if self.since.is_some_and(|since| since.elapsed() > CACHE_TTL)
            || self.accepted.len() > ACCEPTED_MAX
        {
            *self = Self::default();
        }
        self.since.get_or_insert_with(Instant::now);
        let mut verdicts = Vec::with_capacity(messages.len());
        for message in messages {
            verdicts.push(match Envelope::decode(&message.stored.record.envelope) {
                Ok(envelope) => self.prepare(checker, message, envelope).await?,
                Err(error) => Err(ReleaseError::new(Reason::Invalid, error)),
            });
        }
        self.dry_run(checker, &mut verdicts).await?;
        // A queue that is missing now may be there for the next message.
        self.return_exchanges.retain(|_, way| way.is_ok());
        self.dead_letters.take_if(|declared| declared.is_err());
        Ok(verdicts)
    }

    async fn prepare(
        &mut self,
        checker: &PreflightConnection,
        Loaded { stored, body }: &Loaded,
        envelope: Envelope,
    ) -> Result<Prepared, BrokerError> {
        let record = &stored.record;
        if let Some(setback) = retry::too_late(record, &envelope, clock::now_ms()) {
            return Ok(Err(setback));
        }
        let (exchange, key) = (record.target.exchange.as_bytes(), &*envelope.routing_key);
        let only_user = match Properties::has(&envelope.properties, Property::UserId) {
            true => checker.required_user_id().await?,
            false => None,
        };
        let outgoing = Outgoing {
            envelope: &envelope,
            exchange: &record.target.exchange,
            receipt: stored.receipt,
            due_ms: record.due_ms,
            id: record.id.as_deref(),
            only_user,
        };
        let (address, properties) = match (&envelope.failure, &envelope.route) {
            (Some(failure), _)
                if record.target.is_dead_letters() && !outgoing.is_returning_dead_letter() =>
            {
                let declared = self.declare_dead_letters(checker).await?;
                (
                    declared.map(|()| (exchange, key)),
                    outgoing.dead_letter(failure),
                )
            }
            (_, Route::Queue { name, .. }) => match self.return_exchange(checker, name).await? {
                Ok(Some(exchange)) => (Ok((exchange.as_bytes(), key)), outgoing.delivery()),
                Ok(None) => (
                    Ok((&b""[..], name.as_bytes())),
                    outgoing.delivery_by_default_exchange(),
                ),
                Err(setback) => return Ok(Err(setback.clone())),
            },
            _ => (Ok((exchange, key)), outgoing.delivery()),
        };
        Ok(address.and_then(|(exchange, key)| {
            let mut properties = properties.map_err(|it| ReleaseError::new(Reason::Invalid, it))?;
            death_history::attach_copy(&mut properties.headers, exchange, key);
            let encoded = properties.encode();
            let frame_max = checker.connection.negotiated.frame_max;
            if !header_fits(encoded.len(), frame_max) {
                let error = format!("its headers do not fit the broker's frame_max of {frame_max}");
                return Err(ReleaseError::new(Reason::Refused, error));
            }
            Ok(PreparedPublish {
                dry_run: DryRun::new(exchange, key, &properties),
                properties: encoded,
                body: body.clone(),
                first_due_ms: envelope.first_due_ms(record.due_ms),
                is_reply: envelope.route == Route::Reply,
                has_ended_a_connection: retry::has_ended_a_connection(stored, &envelope),
            })
        }))
    }

    /// Probes all that is unproven at once, and halves a group that is refused.
    async fn dry_run(
        &mut self,
        checker: &PreflightConnection,
        verdicts: &mut [Prepared],
    ) -> Result<(), BrokerError> {
        let question = |parcel: &PreparedPublish| {
            let size = Some(parcel.body.len()).filter(|&size| !checker.accepts_body_size(size));
            (size.is_some() || !self.accepted.contains(&parcel.dry_run))
                .then(|| (parcel.dry_run.clone(), size.unwrap_or(0)))
        };
        let questions: Vec<_> = verdicts
            .iter()
            .map(|verdict| question(verdict.as_ref().ok()?))
            .collect();
        let distinct: Vec<_> = questions.iter().flatten().unique().collect();
        let mut refusals = HashMap::default();
        let mut groups = Vec::from_iter(Some(&distinct[..]).filter(|all| !all.is_empty()));
        while let Some(group) = groups.pop() {
            let probes: Vec<_> = group.iter().map(|(probe, _)| probe).unique().collect();
            let size = group.iter().map(|(_, size)| *size).max().unwrap_or(0);
            match checker.dry_run(&probes, size).await? {
                Ok(()) => self.accepted.extend(probes.into_iter().cloned()),
                Err(close)
                    if group.len() == 1
                        || (close.code == 404
                            && probes.iter().map(|it| &it.exchange).all_equal()) =>
                {
                    refusals.extend(group.iter().map(|it| (*it, ReleaseError::refusal(&close))));
                }
                Err(_) => groups.extend(group.chunks(group.len().div_ceil(2))),
            }
        }
        for (verdict, question) in verdicts.iter_mut().zip(&questions) {
            if let Some(setback) = question.as_ref().and_then(|it| refusals.get(it)) {
                *verdict = Err(setback.clone());
            }
        }
        Ok(())
    }

    async fn declare_dead_letters(
        &mut self,
        checker: &PreflightConnection,
    ) -> Result<Result<(), ReleaseError>, BrokerError> {
        if let Some(declared) = &self.dead_letters {
            return Ok(declared.clone());
        }
        let declared = checker.declare_dead_letters().await?;
        let declared = declared.map_err(|close| ReleaseError::refusal(&close));
        Ok(self.dead_letters.insert(declared).clone())
    }

    /// The default exchange would reach the queue too, but in place of the routing key.
    async fn return_exchange(
        &mut self,
        checker: &PreflightConnection,
        queue: &str,
    ) -> Result<&Result<Option<String>, ReleaseError>, BrokerError> {
        if !self.return_exchanges.contains_key(queue) {
            let exchange = names::back(queue);
            let way = match checker.declare(|link| bind(link, queue, &exchange)).await? {
                Ok(()) => Ok(Some(exchange)),
                // Another connection's exclusive queue cannot be bound.
                Err(close) if close.code == 405 => Ok(None),
                Err(close) if close.code == 404 => {
                    Err(ReleaseError::new(Reason::Unroutable, close))
                }
                Err(close) => Err(ReleaseError::refusal(&close)),
            };
            self.return_exchanges.insert(queue.into(), way);
        }
        Ok(&self.return_exchanges[queue])
    }
}

/// Declares an exchange that leads to one queue, and goes when that does.
async fn bind(link: Connection, queue: &str, exchange: &str) -> Result<(), BrokerError> {
    let mut channel = link.channel().await?;
    let bound = async {
        let declare = methods::declare_fanout(exchange, |it| it.auto_delete = true);
        channel.call(declare).await?;
        channel.call(methods::bind(queue, exchange)).await
    };
    let bound = bound.await.map(drop);
    if let Err(BrokerError::ChannelClosed(_)) = bound {
        // An exchange that was never bound does not delete itself.
        drop(channel);
        let delete = methods::delete_exchange(exchange);
        let _ = link.channel().await?.call(delete).await;
    }
    bound
}
