//! Stores the messages that a caller sends as JSON: all of them, or none.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::caller::Admin;
use super::error::{Error, ErrorKind, Result};
use super::new_message::NewMessage;
use crate::accept::{Batch, EntryResult};
use crate::broker::BrokerError;
use crate::clock;
use crate::message::{Invalid, Target};
use crate::store::{Health, MessageKey};

const MESSAGES_MAX: usize = 10_000;
const UNCOUNTED_BYTES: usize = 1 << 20;
/// Parsed fields can take forty times the memory of their text, so the text has this limit.
const FIELDS_BYTES_MAX: usize = 256 << 10;

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum Published {
    One(Accepted),
    Many(Vec<Accepted>),
}

#[derive(Serialize, ToSchema)]
pub struct Accepted {
    /// For a schedule, the receipt and the due time are those of its next run.
    receipt: String,
    /// The due time is null only if nothing is pending any more.
    #[schema(format = DateTime)]
    due: Option<String>,
    /// This is true if the message was dropped, and the pending one with its id stays.
    kept: bool,
}

/// This is what a request holds for one target.
struct TargetShare {
    /// The message with this index is the target's first, and has this routing key.
    first: (usize, Bytes),
    bytes: u64,
    largest_body: usize,
    has_quota: bool,
}

impl Admin {
    /// Stores one message, or an array of them in one commit, and returns when they are durable.
    pub async fn publish(&self, json: &[u8]) -> Result<Published> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let json = str::from_utf8(json).map_err(|_| Error::invalid("the request is not UTF-8"))?;
        let is_array = json.trim_start().starts_with('[');
        let texts = match is_array {
            true => split(json)?,
            false => vec![json],
        };
        let at = |index: usize, mut error: Error| {
            if is_array {
                error.text = format!("at index {index}: {}. Nothing was stored", error.text);
            }
            error
        };
        let (context, arrival_ms) = (&self.context, clock::arrival_ms());
        let (mut batch, mut last_target) = (Batch::default(), None);
        let mut shares = HashMap::<Target, TargetShare>::default();
        for (index, text) in texts.into_iter().enumerate() {
            let checked =
                parse(text).and_then(|it| it.into_entry(context, arrival_ms, last_target.as_ref()));
            let (entry, body) = checked.map_err(|it| at(index, Error::invalid(it)))?;
            let (target, envelope) = (&entry.request().target, &entry.request().envelope);
            let share = shares.entry(target.clone()).or_insert_with(|| TargetShare {
                first: (index, envelope.routing_key.clone()),
                bytes: 0,
                largest_body: 0,
                has_quota: false,
            });
            if let Some(max_bytes) = context.policies.for_exchange(target).max_bytes {
                let checked = context.quotas.check(target, max_bytes, share.bytes);
                checked.map_err(|it| at(index, Error::new(ErrorKind::StoreFull, it)))?;
                share.has_quota = true;
            }
            share.bytes += (envelope.properties.len() + body.len()) as u64;
            share.largest_body = share.largest_body.max(body.len());
            last_target = Some(target.clone());
            batch.push(entry, body);
        }
        for (target, share) in &shares {
            let checked = self.check_release(target, share).await;
            checked.map_err(|it| at(share.first.0, it))?;
        }
        if *context.store.health().borrow() == Health::Full {
            return Err(Error::store_full());
        }
        for (target, share) in shares.iter().filter(|it| it.1.has_quota) {
            context.quotas.add(target, share.bytes);
        }
        let mut accepted = Vec::with_capacity(batch.len());
        for result in batch.submit(&context.store, &context.metrics).await? {
            accepted.push(self.describe_result(result).await?);
        }
        Ok(match accepted.pop_if(|_| !is_array) {
            Some(only) => Published::One(only),
            None => Published::Many(accepted),
        })
    }

    /// Refuses a target that the broker would refuse. While the broker is away, any target is taken.
    async fn check_release(&self, target: &Target, share: &TargetShare) -> Result<()> {
        if self
            .context
            .release_check
            .is_known(target, share.largest_body)
        {
            return Ok(());
        }
        let (context, body_bytes) = (Arc::clone(&self.context), share.largest_body);
        let address = [(target.clone(), share.first.1.clone())];
        // A connection that the check opens also serves releases, so it must not run on the HTTP
        // port's thread, which has a low priority.
        let check = self.context.runtime.spawn(async move {
            let (check, connections) = (&context.release_check, &context.publish_connections);
            let checked = check.check(connections, &address, body_bytes).await;
            if let Err(BrokerError::ConnectionClosed(_)) = checked {
                connections.forget_if_unused(&address[0].0.vhost);
            }
            checked
        });
        match check.await {
            Ok(Err(error @ BrokerError::ChannelClosed(_))) => {
                let is_missing = error.refusal().is_some_and(|it| it.code == 404);
                let kind = if is_missing {
                    ErrorKind::NotFound
                } else {
                    ErrorKind::Invalid
                };
                Err(Error::new(kind, error))
            }
            Ok(Err(BrokerError::ConnectionClosed(close))) if close.is_vhost_refused() => Err(
                Error::new(ErrorKind::NotFound, BrokerError::ConnectionClosed(close)),
            ),
            _ => Ok(()),
        }
    }

    async fn describe_result(&self, result: EntryResult) -> Result<Accepted> {
        let (receipt, due_ms) = match result {
            EntryResult::Stored { receipt, due_ms } => (receipt, Some(due_ms)),
            EntryResult::Kept(receipt) => {
                let pending = self
                    .context
                    .store
                    .find(MessageKey::Receipt(receipt))
                    .await?;
                (receipt, pending.map(|it| it.record.due_ms))
            }
            EntryResult::Ended(receipt) => (receipt, None),
            EntryResult::Cancel(_) => return Err(Error::not_pending()),
        };
        Ok(Accepted {
            receipt: receipt.to_string(),
            due: due_ms.map(clock::format),
            kept: matches!(result, EntryResult::Kept(_)),
        })
    }
}

/// Returns the text of each item of an array.
fn split(json: &str) -> Result<Vec<&str>> {
    let not_json = |error| Error::invalid(format!("the request is not JSON: {error}"));
    let check_count = |count| match count {
        0..=MESSAGES_MAX => Ok(()),
        _ => Err(Error::invalid(format!(
            "send at most {MESSAGES_MAX} messages in one request"
        ))),
    };
    // A list of very many small items would take many times the memory of its text.
    if json.len() > UNCOUNTED_BYTES {
        check_count(
            serde_json::from_str::<Vec<IgnoredAny>>(json)
                .map_err(not_json)?
                .len(),
        )?;
    }
    let items: Vec<&RawValue> = serde_json::from_str(json).map_err(not_json)?;
    check_count(items.len())?;
    Ok(items.into_iter().map(RawValue::get).collect())
}

/// Returns the bytes of a message's text apart from its body, without building any value.
fn bytes_beside_body(text: &str) -> usize {
    #[derive(Deserialize)]
    struct Bodies<'a> {
        #[serde(borrow)]
        body: Option<&'a RawValue>,
        body_base64: Option<&'a RawValue>,
    }
    let Ok(Bodies { body, body_base64 }) = serde_json::from_str(text) else {
        return text.len();
    };
    text.len() - body.or(body_base64).map_or(0, |it| it.get().len())
}

fn parse(text: &str) -> std::result::Result<NewMessage<'_>, Invalid> {
    if !text.trim_start().starts_with('{') {
        return Err(Invalid(r#"a message is a JSON object, such as {"exchange": "orders", "routing_key": "close", "body": "42", "delay": "30m"}"#.into()));
    }
    if text.len() > FIELDS_BYTES_MAX && bytes_beside_body(text) > FIELDS_BYTES_MAX {
        return Err(Invalid(
            "the message is not JSON, or has over 256 KiB beside its body".into(),
        ));
    }
    serde_json::from_str(text).map_err(|error| {
        // Only a second, slower parse can say which field is at fault.
        let mut again = serde_json::Deserializer::from_str(text);
        let with_path = serde_path_to_error::deserialize::<_, NewMessage<'_>>(&mut again).err();
        let cause = with_path.map_or(error.to_string(), |it| it.to_string());
        Invalid(cause.chars().take(500).collect())
    })
}
