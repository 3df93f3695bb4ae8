//! Preflight turns claimed messages into publishes, and keeps back the messages that the broker
//! would refuse.

use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::retry::{self, ReleaseError};
use crate::amqp::methods::{self, OwnedMethod};
use crate::amqp::{Properties, Property, header_fits};
use crate::broker::{BrokerError, Connection, DryRun, PermissionCache, PreflightConnection};
use crate::message::{Envelope, NextRun, Outgoing, Reason, Route, death_history};
use crate::policy::ExchangePolicy;
use crate::store::Loaded;
use crate::{clock, names};

/// The broker's answers are cached for this long, and for this many different publishes.
const CACHE_TTL: Duration = Duration::from_secs(5);
const ACCEPTED_MAX: usize = 4096;

/// An address is the exchange and the routing key that a message is published with.
pub type Address = (Bytes, Bytes);

/// A prepared publish is a message that is encoded and ready to be sent.
pub struct PreparedPublish {
    /// The dry run also holds the exchange and the routing key of the publish.
    pub dry_run: DryRun,
    pub properties: Vec<u8>,
    pub body: Bytes,
    pub first_due_ms: u64,
    /// The commit that ends a run of a schedule stores this next one.
    pub next_run: Option<NextRun>,
    pub is_reply: bool,
    /// This is true if an earlier attempt may have made the broker close a connection.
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

/// A lane's preflight caches what the broker has answered.
#[derive(Default)]
pub struct Preflight {
    accepted: PermissionCache<DryRun, (), ACCEPTED_MAX>,
    /// Each queue maps to the exchange that leads to that queue alone, or to `None` for the default
    /// exchange.
    return_exchanges: HashMap<String, Result<Option<String>, ReleaseError>>,
    dead_letters: Option<Result<(), ReleaseError>>,
    /// If the lane's target is an internal exchange, this is the exchange that leads into it.
    entrance: Option<String>,
}

impl Preflight {
    /// Returns a publish or an error for each message. This method delivers no message, whatever it
    /// returns.
    pub async fn check(
        &mut self,
        preflight: &PreflightConnection,
        messages: &[Loaded],
        policy: &ExchangePolicy,
    ) -> Result<Vec<Prepared>, BrokerError> {
        if self.accepted.refresh(Instant::now(), CACHE_TTL) {
            self.return_exchanges.clear();
            (self.dead_letters, self.entrance) = (None, None);
        }
        let mut results = self.check_once(preflight, messages, policy).await?;
        let needs_entrance = |(result, message): &(&mut Prepared, &Loaded)| {
            result
                .as_ref()
                .is_err_and(ReleaseError::is_about_internal_exchange)
                && Envelope::decode(&message.stored.record.envelope).is_ok_and(|it| it.is_from_shim)
        };
        let refused = Vec::from_iter(results.iter_mut().zip(messages).filter(needs_entrance));
        let Some((_, first)) = refused.first() else {
            return Ok(results);
        };
        let internal = &first.stored.record.target.exchange;
        let entrance = names::into(internal);
        let bind = |it| {
            bind(
                it,
                &entrance,
                methods::bind_exchange(internal, &entrance, ""),
            )
        };
        if let Err(close) = preflight.declare(bind).await? {
            refused
                .into_iter()
                .for_each(|(result, _)| *result = Err(ReleaseError::refusal(&close)));
            return Ok(results);
        }
        self.entrance = Some(entrance);
        self.check_once(preflight, messages, policy).await
    }

    async fn check_once(
        &mut self,
        preflight: &PreflightConnection,
        messages: &[Loaded],
        policy: &ExchangePolicy,
    ) -> Result<Vec<Prepared>, BrokerError> {
        let mut results = Vec::with_capacity(messages.len());
        for message in messages {
            results.push(match Envelope::decode(&message.stored.record.envelope) {
                Ok(envelope) => self.prepare(preflight, message, envelope, policy).await?,
                Err(error) => Err(ReleaseError::new(Reason::Invalid, error)),
            });
        }
        self.dry_run(preflight, &mut results).await?;
        // Failed lookups are forgotten, because a missing queue may exist for the next message.
        self.return_exchanges.retain(|_, found| found.is_ok());
        self.dead_letters.take_if(|declared| declared.is_err());
        Ok(results)
    }

    async fn prepare(
        &mut self,
        preflight: &PreflightConnection,
        Loaded { stored, body }: &Loaded,
        envelope: Envelope,
        policy: &ExchangePolicy,
    ) -> Result<Prepared, BrokerError> {
        let (record, now_ms) = (&stored.record, clock::now_ms());
        if let Some(error) = retry::too_late(record, &envelope, policy.max_lateness_ms, now_ms) {
            return Ok(Err(error));
        }
        let (exchange, key) = (record.target.exchange.as_bytes(), &*envelope.routing_key);
        let only_user = match Properties::has(&envelope.properties, Property::UserId) {
            true => preflight.required_user_id().await?,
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
                if record.target.is_dead_letters() && !envelope.is_returning_dead_letter() =>
            {
                let declared = self.declare_dead_letters(preflight).await?;
                (
                    declared.map(|()| (exchange, key)),
                    outgoing.dead_letter(failure),
                )
            }
            (_, Route::Queue { name, .. }) => match self.return_exchange(preflight, name).await? {
                Ok(Some(exchange)) => (Ok((exchange.as_bytes(), key)), outgoing.delivery()),
                Ok(None) => (
                    Ok((&b""[..], name.as_bytes())),
                    outgoing.delivery_by_default_exchange(),
                ),
                Err(error) => return Ok(Err(error.clone())),
            },
            _ => {
                let entrance = self.entrance.as_ref().filter(|_| envelope.is_from_shim);
                let exchange = entrance.map_or(exchange, |it| it.as_bytes());
                (Ok((exchange, key)), outgoing.delivery())
            }
        };
        Ok(address.and_then(|(exchange, key)| {
            let mut properties = properties.map_err(|it| ReleaseError::new(Reason::Invalid, it))?;
            death_history::attach_copy(&mut properties.headers, exchange, key);
            let encoded = properties.encode();
            let frame_max = preflight.connection.negotiated.frame_max;
            if !header_fits(encoded.len(), frame_max) {
                let error = format!("its headers do not fit the broker's frame_max of {frame_max}");
                return Err(ReleaseError::new(Reason::Refused, error));
            }
            Ok(PreparedPublish {
                dry_run: DryRun::new(exchange, key, &properties),
                properties: encoded,
                body: body.clone(),
                first_due_ms: envelope.first_due_ms(record.due_ms),
                next_run: envelope.next_run(true, now_ms, policy.delay_limits.spread_ms),
                is_reply: envelope.route == Route::Reply,
                has_ended_a_connection: retry::has_ended_a_connection(stored, &envelope),
            })
        }))
    }

    /// Tries all publishes that are not cached in one dry run, and halves a group that the broker
    /// refuses until the refused publishes are found.
    async fn dry_run(
        &mut self,
        preflight: &PreflightConnection,
        results: &mut [Prepared],
    ) -> Result<(), BrokerError> {
        let question = |publish: &PreparedPublish| {
            let size = Some(publish.body.len()).filter(|&size| !preflight.accepts_body_size(size));
            (size.is_some() || !self.accepted.contains(&publish.dry_run))
                .then(|| (publish.dry_run.clone(), size.unwrap_or(0)))
        };
        let questions: Vec<_> = results
            .iter()
            .map(|result| question(result.as_ref().ok()?))
            .collect();
        let distinct: Vec<_> = questions.iter().flatten().unique().collect();
        let mut refusals = HashMap::default();
        let mut groups = Vec::from_iter(Some(&distinct[..]).filter(|all| !all.is_empty()));
        while let Some(group) = groups.pop() {
            let dry_runs: Vec<_> = group.iter().map(|(dry_run, _)| dry_run).unique().collect();
            let size = group.iter().map(|(_, size)| *size).max().unwrap_or(0);
            match preflight.dry_run(&dry_runs, size).await? {
                Ok(()) => {
                    for dry_run in dry_runs {
                        self.accepted.insert(dry_run.clone(), (), 1);
                    }
                }
                Err(close)
                    if group.len() == 1
                        || ((close.code == 404
                            || ReleaseError::refusal(&close).is_about_internal_exchange())
                            && dry_runs.iter().map(|it| &it.exchange).all_equal()) =>
                {
                    refusals.extend(group.iter().map(|it| (*it, ReleaseError::refusal(&close))));
                }
                Err(_) => groups.extend(group.chunks(group.len().div_ceil(2))),
            }
        }
        for (result, question) in results.iter_mut().zip(&questions) {
            if let Some(error) = question.as_ref().and_then(|it| refusals.get(it)) {
                *result = Err(error.clone());
            }
        }
        Ok(())
    }

    async fn declare_dead_letters(
        &mut self,
        preflight: &PreflightConnection,
    ) -> Result<Result<(), ReleaseError>, BrokerError> {
        if let Some(declared) = &self.dead_letters {
            return Ok(declared.clone());
        }
        let declared = preflight.declare_dead_letters().await?;
        let declared = declared.map_err(|close| ReleaseError::refusal(&close));
        Ok(self.dead_letters.insert(declared).clone())
    }

    /// Returns the exchange that leads to `queue` alone. The default exchange would reach the queue
    /// too, but would replace the routing key with the name of the queue.
    async fn return_exchange(
        &mut self,
        preflight: &PreflightConnection,
        queue: &str,
    ) -> Result<&Result<Option<String>, ReleaseError>, BrokerError> {
        if !self.return_exchanges.contains_key(queue) {
            let exchange = names::back(queue);
            let found = match preflight
                .declare(|connection| bind(connection, &exchange, methods::bind(queue, &exchange)))
                .await?
            {
                Ok(()) => Ok(Some(exchange)),
                // Another connection's exclusive queue cannot be bound.
                Err(close) if close.code == 405 => Ok(None),
                Err(close) if close.code == 404 => {
                    Err(ReleaseError::new(Reason::Unroutable, close))
                }
                Err(close) => Err(ReleaseError::refusal(&close)),
            };
            self.return_exchanges.insert(queue.into(), found);
        }
        Ok(&self.return_exchanges[queue])
    }
}

/// Declares an exchange that has only this binding, and that the broker deletes with the binding.
async fn bind(
    connection: Connection,
    exchange: &str,
    binding: OwnedMethod,
) -> Result<(), BrokerError> {
    let mut channel = connection.channel().await?;
    let bound = async {
        let declare = methods::declare_fanout(exchange, |it| it.auto_delete = true);
        channel.call(declare).await?;
        channel.call(binding).await
    };
    let bound = bound.await.map(drop);
    if let Err(BrokerError::ChannelClosed(_)) = bound {
        // An exchange that was never bound does not delete itself.
        drop(channel);
        let delete = methods::delete_exchange(exchange);
        let _ = connection.channel().await?.call(delete).await;
    }
    bound
}
