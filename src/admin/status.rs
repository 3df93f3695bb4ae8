//! The sidecar at a glance, and pausing it.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use super::{failing, view};
use crate::clock;
use crate::context::Context;
use crate::deleted_vhosts;
use crate::message::Target;
use crate::store::{Command, Health, SettingKind};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub ready: bool,
    pub problems: Vec<String>,
    /// Those that xdelay serves. The first is the default.
    pub vhosts: Vec<String>,
    /// Whether all releases are.
    pub paused: bool,
    pub pending_messages: u64,
    pub pending_bytes: u64,
    /// How long ago the first unreleased message fell due.
    pub overdue_ms: u64,
    pub store_bytes: u64,
    /// In the vhosts that xdelay serves, as of a few seconds ago.
    pub dead_letters: u64,
    /// Those that were set aside, and whose lists are still in the data folder.
    #[serde(default)]
    pub damaged_messages: u64,
    /// Those with messages, a pause or a mark.
    pub targets: Vec<TargetStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TargetStatus {
    pub vhost: String,
    pub exchange: String,
    /// Its `x-delayed-type`, if it is marked as a delayed exchange.
    pub delayed_type: Option<String>,
    pub paused: bool,
    pub pending_messages: u64,
    pub pending_bytes: u64,
    pub first_due: Option<String>,
    pub overdue_ms: u64,
    /// Whether releases to it are failing.
    #[serde(default)]
    pub failing: bool,
    /// The latest error, if they are.
    pub error: Option<String>,
}

/// The answer to a pause or a resume.
#[derive(Serialize, Deserialize)]
pub struct PauseReport {
    /// Where the exchange was found, if one was named.
    pub vhost: Option<String>,
    #[serde(flatten)]
    pub status: Status,
}

pub async fn status(context: &Context) -> Result<Status> {
    let store = &context.store;
    let (tallies, usage) = tokio::try_join!(store.target_stats(), store.disk_usage())?;
    let mut targets = BTreeMap::<Target, TargetStatus>::new();
    for tally in tallies {
        let entry = targets.entry(tally.target).or_default();
        (entry.pending_messages, entry.pending_bytes) = (tally.messages, tally.bytes);
        entry.first_due = Some(clock::format(tally.first_due_ms));
        entry.overdue_ms = clock::since(tally.first_due_ms).as_millis() as u64;
    }
    for (target, kind) in store.config().all(SettingKind::Mark) {
        if targets.contains_key(&target) || !deleted_vhosts::is_missing(context, &target.vhost) {
            targets.entry(target).or_default().delayed_type = Some(view::lossy_text(&kind));
        }
    }
    for (target, _) in store.config().all(SettingKind::Pause) {
        targets.entry(target).or_default();
    }
    let paused = targets.remove(Target::everything()).is_some();
    let overdue = targets
        .iter()
        .map(|(target, it)| (target.clone(), it.overdue_ms > 0));
    let errors = failing::latest_errors(context, overdue.collect()).await;
    let named = |(target, status): (Target, TargetStatus)| TargetStatus {
        vhost: target.vhost.to_string(),
        exchange: target.exchange.to_string(),
        paused: store.config().is_paused(&target),
        failing: errors.contains_key(&target),
        error: errors.get(&target).cloned(),
        ..status
    };
    let targets: Vec<_> = targets.into_iter().map(named).collect();
    let served = context.served_vhosts();
    let dead_letters = context.metrics.dead_letters.by_vhost();
    let (ready, problems) = readiness(context);
    Ok(Status {
        version: env!("CARGO_PKG_VERSION").into(),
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

/// Whether the sidecar is ready, and a line for each problem.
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
    (ready && usable, problems)
}

/// Holds back releases to one target, or to all.
pub async fn pause(context: &Context, target: Option<Target>) -> Result<()> {
    let held = target.as_ref().unwrap_or(Target::everything());
    let command = set_pause(held.clone(), Some(Bytes::new()));
    context.store.submit(vec![command]).await?;
    log("pause", target.as_ref(), "an operator paused releases");
    Ok(())
}

/// Ends the pause of one target, or every pause.
pub async fn resume(context: &Context, target: Option<Target>) -> Result<()> {
    let pauses = context.store.config().all(SettingKind::Pause).into_iter();
    let mut paused: Vec<_> = pauses.map(|(target, _)| target).collect();
    if let Some(target) = &target {
        if paused.contains(Target::everything()) {
            let text = "all releases are paused: resume them all, by naming no exchange";
            return Err(Error::new(StatusCode::CONFLICT, text));
        }
        paused = vec![target.clone()];
    }
    let commands = paused.into_iter().map(|target| set_pause(target, None));
    context.store.submit(commands.collect()).await?;
    log("resume", target.as_ref(), "an operator resumed releases");
    Ok(())
}

fn set_pause(target: Target, value: Option<Bytes>) -> Command {
    Command::Set {
        setting: SettingKind::Pause,
        target,
        value,
        if_absent: false,
    }
}

fn log(act: &str, target: Option<&Target>, text: &str) {
    let (vhost, exchange) = target.map(|it| (&*it.vhost, &*it.exchange)).unzip();
    tracing::info!(act, vhost, exchange, "{text}");
}
