//! Turning claimed messages into publishes, and keeping back those that the broker would refuse.

use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use tokio::time::Instant;

use super::flight::Address;
use super::policy::{self, Setback};
use crate::amqp::{Properties, Property, header_fits};
use crate::broker::{Checker, Fault, Link, Probe, methods};
use crate::message::{Envelope, Outgoing, Reason, Route, history};
use crate::store::Stored;
use crate::{clock, names};

/// What the broker said is trusted for this long, and for this many different publishes.
const TRUST: Duration = Duration::from_secs(5);
const PROVEN_MAX: usize = 4096;

/// A message that is ready to be sent.
pub struct Parcel {
    /// Has its exchange and routing key.
    pub probe: Probe,
    pub properties: Vec<u8>,
    pub body: Bytes,
    pub first_due_ms: u64,
    pub is_reply: bool,
    /// Whether an earlier attempt may have made the broker end a connection.
    pub has_ended_a_connection: bool,
}

impl Parcel {
    pub fn address(&self) -> Address {
        (self.probe.exchange.clone(), self.probe.routing_key.clone())
    }
}

pub type Verdict = Result<Parcel, Setback>;

/// What a lane has learned from the broker.
#[derive(Default)]
pub struct Screen {
    since: Option<Instant>,
    proven: HashSet<Probe>,
    /// By queue, the exchange that leads to it alone, or `None` for the default exchange.
    ways_back: HashMap<String, Result<Option<String>, Setback>>,
    dead_letters: Option<Result<(), Setback>>,
}

impl Screen {
    /// One verdict for each message. Nothing has been delivered, whatever the result.
    pub async fn screen(
        &mut self,
        checker: &Checker,
        messages: &[Stored],
    ) -> Result<Vec<Verdict>, Fault> {
        if self.since.is_some_and(|since| since.elapsed() > TRUST) || self.proven.len() > PROVEN_MAX
        {
            *self = Self::default();
        }
        self.since.get_or_insert_with(Instant::now);
        let mut verdicts = Vec::with_capacity(messages.len());
        for stored in messages {
            verdicts.push(match Envelope::decode(&stored.record.payload) {
                Ok(envelope) => self.pack(checker, stored, envelope).await?,
                Err(error) => Err(Setback::new(Reason::Invalid, error)),
            });
        }
        self.prove(checker, &mut verdicts).await?;
        // A queue that is missing now may be there for the next message.
        self.ways_back.retain(|_, way| way.is_ok());
        self.dead_letters.take_if(|declared| declared.is_err());
        Ok(verdicts)
    }

    async fn pack(
        &mut self,
        checker: &Checker,
        stored: &Stored,
        envelope: Envelope,
    ) -> Result<Verdict, Fault> {
        let record = &stored.record;
        if let Some(setback) = policy::too_late(record, &envelope, clock::now_ms()) {
            return Ok(Err(setback));
        }
        let (exchange, key) = (record.target.exchange.as_bytes(), &*envelope.routing_key);
        let only_user = match Properties::has(&envelope.properties, Property::UserId) {
            true => checker.only_user().await?,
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
                if record.target.is_dead() && !outgoing.is_returning_dead_letter() =>
            {
                let declared = self.declare_dead_letters(checker).await?;
                (
                    declared.map(|()| (exchange, key)),
                    outgoing.dead_letter(failure),
                )
            }
            (_, Route::Queue { name, .. }) => match self.way_back(checker, name).await? {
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
            let mut properties = properties.map_err(|it| Setback::new(Reason::Invalid, it))?;
            history::attach(&mut properties.headers, exchange, key);
            let encoded = properties.encode();
            let frame_max = checker.link.terms.frame_max;
            if !header_fits(encoded.len(), frame_max) {
                let error = format!("its headers do not fit the broker's frame_max of {frame_max}");
                return Err(Setback::new(Reason::Refused, error));
            }
            Ok(Parcel {
                probe: Probe::new(exchange, key, &properties),
                properties: encoded,
                body: envelope.body.clone(),
                first_due_ms: envelope.first_due_ms(record.due_ms),
                is_reply: envelope.route == Route::Reply,
                has_ended_a_connection: policy::has_ended_a_connection(stored, &envelope),
            })
        }))
    }

    /// Probes all that is unproven at once, and halves a group that is refused.
    async fn prove(&mut self, checker: &Checker, verdicts: &mut [Verdict]) -> Result<(), Fault> {
        let question = |parcel: &Parcel| {
            let size = Some(parcel.body.len()).filter(|&size| !checker.takes_body(size));
            (size.is_some() || !self.proven.contains(&parcel.probe))
                .then(|| (parcel.probe.clone(), size.unwrap_or(0)))
        };
        let questions: Vec<_> = (verdicts.iter())
            .map(|verdict| question(verdict.as_ref().ok()?))
            .collect();
        let distinct: Vec<_> = questions.iter().flatten().unique().collect();
        let mut refusals = HashMap::default();
        let mut groups = Vec::from_iter(Some(&distinct[..]).filter(|all| !all.is_empty()));
        while let Some(group) = groups.pop() {
            let probes: Vec<_> = group.iter().map(|(probe, _)| probe).unique().collect();
            let size = group.iter().map(|(_, size)| *size).max().unwrap_or(0);
            match checker.probe(&probes, size).await? {
                Ok(()) => self.proven.extend(probes.into_iter().cloned()),
                Err(close)
                    if group.len() == 1
                        || (close.code == 404
                            && probes.iter().map(|it| &it.exchange).all_equal()) =>
                {
                    refusals.extend(group.iter().map(|it| (*it, Setback::refusal(&close))));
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
        checker: &Checker,
    ) -> Result<Result<(), Setback>, Fault> {
        if let Some(declared) = &self.dead_letters {
            return Ok(declared.clone());
        }
        let declared = checker.declare_dead_letters().await?;
        let declared = declared.map_err(|close| Setback::refusal(&close));
        Ok(self.dead_letters.insert(declared).clone())
    }

    /// The default exchange would reach the queue too, but in place of the routing key.
    async fn way_back(
        &mut self,
        checker: &Checker,
        queue: &str,
    ) -> Result<&Result<Option<String>, Setback>, Fault> {
        if !self.ways_back.contains_key(queue) {
            let exchange = names::back(queue);
            let way = match checker.declare(|link| bind(link, queue, &exchange)).await? {
                Ok(()) => Ok(Some(exchange)),
                // Another connection's exclusive queue cannot be bound.
                Err(close) if close.code == 405 => Ok(None),
                Err(close) if close.code == 404 => Err(Setback::new(Reason::Unroutable, close)),
                Err(close) => Err(Setback::refusal(&close)),
            };
            self.ways_back.insert(queue.into(), way);
        }
        Ok(&self.ways_back[queue])
    }
}

/// Declares an exchange that leads to one queue, and goes when that does.
async fn bind(link: Link, queue: &str, exchange: &str) -> Result<(), Fault> {
    let mut channel = link.channel().await?;
    let bound = async {
        let declare = methods::declare_fanout(exchange, |it| it.auto_delete = true);
        channel.call(declare).await?;
        channel.call(methods::bind(queue, exchange)).await
    };
    let bound = bound.await.map(drop);
    if let Err(Fault::Channel(_)) = bound {
        // An exchange that was never bound does not delete itself.
        drop(channel);
        let delete = methods::delete_exchange(exchange);
        let _ = link.channel().await?.call(delete).await;
    }
    bound
}
