//! Works out which targets' releases are failing, and why.
//!
//! A failed message waits under the time of its next attempt, so its target does not look late.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};

use crate::clock;
use crate::context::Context;
use crate::message::{Envelope, Target};
use crate::release::retry::PAUSE_MAX_MS;
use crate::store::{ListQuery, MessageKey, Store};

/// A target counts as failing for this long after a dead letter, unless a release succeeds sooner.
const DEAD_LETTER_SHOWN_MS: u64 = 300_000;
/// These two limits bound the search for failures that another instance or an earlier run has seen.
const SAMPLE_MESSAGES: usize = 256;
const SAMPLE_BYTES: usize = 1 << 20;
const TARGETS_AT_ONCE: usize = 8;

/// Returns the latest error of each target that is failing. Each entry of `targets` says whether
/// that target is overdue.
pub async fn latest_errors(
    context: &Context,
    targets: Vec<(Target, bool)>,
) -> BTreeMap<Target, String> {
    let mut errors = stored_errors(&context.store).await;
    let seen = stream::iter(targets).map(|(target, is_overdue)| async move {
        let error = observed_error(context, &target, is_overdue).await?;
        Some((target, error))
    });
    let seen: Vec<_> = seen.buffer_unordered(TARGETS_AT_ONCE).collect().await;
    errors.extend(seen.into_iter().flatten());
    errors
}

/// Returns the errors that are stored with the next messages to fall due.
async fn stored_errors(store: &Store) -> BTreeMap<Target, String> {
    let query = ListQuery {
        targets: Default::default(),
        from: Default::default(),
        until_ms: clock::now_ms() + PAUSE_MAX_MS,
        max_messages: SAMPLE_MESSAGES,
        max_bytes: SAMPLE_BYTES,
    };
    let messages = store.list(query).await.unwrap_or_default().messages;
    let failed = messages.into_iter().filter_map(|stored| {
        let failure = Envelope::decode(&stored.record.envelope).ok()?.failure?;
        (failure.attempts > 0).then_some((stored.record.target, failure.error))
    });
    failed.collect()
}

/// Returns the latest error that this instance saw for a target, if that error still applies.
async fn observed_error(context: &Context, target: &Target, is_overdue: bool) -> Option<String> {
    let metrics = &context.metrics;
    if let Some(stall) = metrics.failures.stall(target) {
        return Some(stall.to_string());
    }
    if is_overdue && let Some(error) = metrics.failures.connection_error(&target.vhost) {
        return Some(error);
    }
    let failures = metrics.failures.of(target)?;
    if failures.released_before_giving_up == Some(metrics.of(target).released.get())
        && clock::now_ms() < failures.at_ms + DEAD_LETTER_SHOWN_MS
    {
        return Some(failures.error);
    }
    for receipt in failures.receipts {
        let found = context
            .store
            .find(MessageKey::Receipt(receipt))
            .await
            .ok()?;
        if found.is_some_and(|stored| stored.record.target == *target) {
            return Some(failures.error);
        }
    }
    None
}
