//! Reports the sidecar's readiness, and what is pending for each target.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::caller::Admin;
use super::error::Result;
use super::{failing, view};
use crate::broker;
use crate::clock;
use crate::context::Context;
use crate::deleted_vhosts;
use crate::message::Target;
use crate::store::{Health, Mark, Pause};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    /// This process has this name in the client property `instance` of its broker connections.
    #[serde(default)]
    pub instance: String,
    pub ready: bool,
    pub problems: Vec<String>,
    /// xdelay serves these vhosts, and the first is the default.
    pub vhosts: Vec<String>,
    /// This field is true if all releases are paused.
    pub paused: bool,
    pub pending_messages: u64,
    pub pending_bytes: u64,
    /// The first unreleased message fell due this long ago.
    pub overdue_ms: u64,
    pub store_bytes: u64,
    /// The vhosts that xdelay serves had this many dead letters a few seconds ago.
    pub dead_letters: u64,
    /// This many messages were set aside as damaged. They count until their lists are removed from
    /// the data folder.
    #[serde(default)]
    pub damaged_messages: u64,
    /// A target is listed if it has messages, a pause or a mark.
    pub targets: Vec<TargetStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Target)]
pub struct TargetStatus {
    pub vhost: String,
    pub exchange: String,
    /// If the exchange was declared as a delayed exchange, this is its `x-delayed-type`.
    pub delayed_type: Option<String>,
    pub paused: bool,
    pub pending_messages: u64,
    pub pending_bytes: u64,
    #[schema(format = DateTime)]
    pub first_due: Option<String>,
    pub overdue_ms: u64,
    /// This field is true while releases to the target are failing.
    #[serde(default)]
    pub failing: bool,
    /// While releases are failing, this is their latest error.
    pub error: Option<String>,
    /// These policies set a key for the exchange. Where two set the same key, the first wins.
    #[serde(default)]
    pub policies: Vec<String>,
    /// This field is true while the exchange takes no new messages, because of a policy's max_bytes.
    #[serde(default)]
    pub quota_full: bool,
}

impl Admin {
    pub async fn status(&self) -> Result<Status> {
        let (context, store) = (&self.context, &self.context.store);
        let (all_stats, usage) = tokio::try_join!(store.target_stats(), store.disk_usage())?;
        let mut targets = BTreeMap::<Target, TargetStatus>::new();
        for stats in all_stats {
            let entry = targets.entry(stats.target).or_default();
            (entry.pending_messages, entry.pending_bytes) = (stats.messages, stats.bytes);
            entry.first_due = Some(clock::format(stats.first_due_ms));
            entry.overdue_ms = clock::since(stats.first_due_ms).as_millis() as u64;
        }
        for (target, mark) in store.config().settings::<Mark>() {
            if targets.contains_key(&target) || !deleted_vhosts::is_missing(context, &target.vhost)
            {
                targets.entry(target).or_default().delayed_type =
                    Some(view::lossy_text(&mark.routing_type));
            }
        }
        for target in store.config().keys::<Pause>() {
            targets.entry(target).or_default();
        }
        let paused = targets.remove(Target::everything()).is_some();
        let overdue = targets
            .iter()
            .map(|(target, it)| (target.clone(), it.overdue_ms > 0));
        let errors = failing::latest_errors(context, overdue.collect()).await;
        let full = BTreeSet::from_iter(context.quotas.full());
        let named = |(target, status): (Target, TargetStatus)| TargetStatus {
            vhost: target.vhost.to_string(),
            exchange: target.exchange.to_string(),
            paused: store.config().is_paused(&target),
            failing: errors.contains_key(&target),
            error: errors.get(&target).cloned(),
            policies: context.policies.names_for_exchange(&target),
            quota_full: full.contains(&target),
            ..status
        };
        let targets: Vec<_> = targets.into_iter().map(named).collect();
        let served = context.served_vhosts();
        let dead_letters = context.metrics.dead_letters.by_vhost();
        let (ready, problems) = readiness(context);
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").into(),
            instance: broker::INSTANCE.clone(),
            ready,
            problems,
            vhosts: served.iter().map(|it| it.to_string()).collect(),
            paused,
            pending_messages: targets.iter().map(|it| it.pending_messages).sum(),
            pending_bytes: targets.iter().map(|it| it.pending_bytes).sum(),
            overdue_ms: targets.iter().map(|it| it.overdue_ms).max().unwrap_or(0),
            store_bytes: usage.store_bytes,
            damaged_messages: usage.damaged_messages,
            dead_letters: served.iter().filter_map(|it| dead_letters.get(it)).sum(),
            targets,
        })
    }
}

/// Returns whether the sidecar is ready, and a line for each problem.
pub fn readiness(context: &Context) -> (bool, Vec<String>) {
    let (ready, mut problems) = context.readiness.report();
    let (usable, problem) = match context.store.health().borrow().clone() {
        _ if context.stop.is_cancelled() => (false, Some("the sidecar is stopping".into())),
        Health::Ready => (true, None),
        Health::Full => (
            true,
            Some("the store is full, and takes no new messages".into()),
        ),
        Health::Unavailable(cause) | Health::Failed(cause) => {
            (false, Some(format!("store: {cause}")))
        }
    };
    problems.extend(problem);
    if let Some(management) = &context.management {
        problems.extend(management.problems.lock().iter().map(|it| it.text.clone()));
    }
    (ready && usable, problems)
}
