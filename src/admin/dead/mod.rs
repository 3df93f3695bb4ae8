//! Listing and replaying the dead letters, which wait on the broker.

mod letter;
mod scan;

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};

use super::changes::BulkFlags;
use super::error::{Error, MATCHES_MAX, Result, ensure_single_match, run_to_completion};
use super::filter::{Filter, Parameters};
use super::view::{Content, Match};
use crate::accept::{Batch, EntryResult};
use crate::context::Context;
use crate::intake::poison::{self, SearchOutcome};
use crate::message::{Invalid, Reason};
use crate::names;
use crate::store::{Health, SettingKind};
use letter::Letter;
use scan::Scan;

/// The most that one call lists or replays.
pub const LETTERS_MAX: usize = 10_000;
const BATCH_MESSAGES: usize = 256;
const BATCH_BYTES: usize = 1 << 20;
const CAUSES_MAX: usize = 5;

/// What one reader holds, another does not see.
static SCAN_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeadFilter {
    pub common: Filter,
    pub reason: Option<Reason>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeadLetter {
    pub receipt: Option<String>,
    pub id: Option<String>,
    pub vhost: String,
    pub exchange: String,
    pub routing_key: String,
    pub queue: Option<String>,
    pub due: Option<String>,
    pub reason: String,
    pub error: String,
    pub body_bytes: usize,
    /// Why a replay would leave it where it is.
    pub obstacle: Option<String>,
    /// When it is asked for by its receipt.
    pub content: Option<Content>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeadListing {
    pub messages: Vec<DeadLetter>,
    #[serde(flatten)]
    pub survey: ScanReport,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplayReport {
    /// In a dry run, those that would be.
    pub replayed: u64,
    /// They match, and stay in the queue.
    pub skipped: u64,
    /// Why, for the first few.
    pub causes: BTreeSet<String>,
    #[serde(flatten)]
    pub survey: ScanReport,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ScanReport {
    /// In the queues when the call began, whether they match or not.
    pub total: u64,
    /// Whether the call ended at its limit, with some unread.
    pub more: bool,
    /// A line for each vhost that could not be read.
    pub problems: Vec<String>,
}

/// What is done with each letter that matches.
trait Visitor: Sized {
    /// A copy to start again from, unless its visits change something.
    fn snapshot(&self) -> Option<Self>;
    fn visit(&mut self, letter: Letter<'_>, tag: u64);
    /// How many more it wants.
    fn remaining(&self) -> usize;
    /// Called after each letter, and with `last` at the end of each queue.
    fn flush(&mut self, _: &mut Scan, _last: bool) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

#[derive(Clone)]
struct Lister {
    messages: Vec<DeadLetter>,
    limit: usize,
    in_full: bool,
}

struct Replayer {
    context: Arc<Context>,
    limit: usize,
    dry_run: bool,
    batch: Batch,
    /// These are the delivery tags of the letters in the batch.
    tags: Vec<u64>,
    bytes: usize,
    report: ReplayReport,
}

impl DeadFilter {
    pub fn take(parameters: &mut Parameters) -> Result<Self> {
        Ok(Self {
            common: parameters.filter()?,
            reason: parameters.take("reason", parse_reason)?,
        })
    }

    pub fn parameters(&self) -> Vec<(&'static str, String)> {
        let mut parameters = self.common.parameters();
        parameters.extend(self.reason.map(|it| ("reason", it.as_str().into())));
        parameters
    }
}

pub fn parse_reason(text: &str) -> std::result::Result<Reason, String> {
    let plain = |name: &str| name.trim().to_ascii_lowercase().replace('_', "-");
    Reason::ALL
        .into_iter()
        .find(|reason| plain(reason.as_str()) == plain(text))
        .ok_or_else(|| format!("give one of {}", Reason::ALL.map(Reason::as_str).join(", ")))
}

/// The first that match, by the time that they were due. They stay in their queue.
pub async fn list(context: Arc<Context>, filter: DeadFilter, limit: usize) -> Result<DeadListing> {
    run_to_completion(async move {
        let in_full = filter.common.receipt.is_some();
        let mut lister = Lister {
            messages: Vec::new(),
            limit: if in_full { 1 } else { limit },
            in_full,
        };
        let survey = read(&context, &filter, &mut lister).await?;
        let mut messages = lister.messages;
        messages.sort_by(|one, other| one.due.cmp(&other.due));
        Ok(DeadListing { messages, survey })
    })
    .await
}

/// Puts letters back in the store, and takes each from its queue once that is durable.
pub async fn replay(
    context: Arc<Context>,
    mut filter: DeadFilter,
    limit: usize,
    BulkFlags { all, dry_run }: BulkFlags,
) -> Result<ReplayReport> {
    if !filter.common.is_bulk(all) && filter.common.receipt.is_none() {
        let found = list(context.clone(), filter.clone(), MATCHES_MAX).await?;
        let Some(first) = found.messages.first() else {
            return Ok(ReplayReport {
                survey: found.survey,
                ..ReplayReport::default()
            });
        };
        // Another letter with this id may come before the replay reads the queue.
        filter.common.receipt = first.receipt.as_ref().and_then(|it| it.parse().ok());
        ensure_single_match(found.messages.into_iter().map(Match::from))?;
    }
    run_to_completion(async move {
        let new_replayer = |dry_run| Replayer {
            context: context.clone(),
            limit,
            dry_run,
            batch: Batch::default(), tags: Vec::new(),
            bytes: 0,
            report: ReplayReport::default(),
        };
        // An unreadable letter would end the connection, and lose the acks of replayed ones.
        if !dry_run {
            read(&context, &filter, &mut new_replayer(true)).await?;
        }
        let mut replayer = new_replayer(dry_run);
        let survey = read(&context, &filter, &mut replayer).await;
        let ReplayReport {
            replayed, skipped, ..
        } = replayer.report;
        if !dry_run {
            let (filter, reason) = (&filter.common, filter.reason.map(Reason::as_str));
            tracing::info!(act = "replay", %filter, reason, replayed, skipped, "an operator replayed dead letters");
        }
        Ok(ReplayReport {
            survey: survey?,
            ..replayer.report
        })
    })
    .await
}

async fn read(
    context: &Context,
    filter: &DeadFilter,
    visitor: &mut impl Visitor,
) -> Result<ScanReport> {
    let _turn = SCAN_LOCK.lock().await;
    let mut survey = ScanReport::default();
    let vhosts = vhosts(context, filter).await?;
    for vhost in &vhosts {
        match read_vhost(context, vhost, filter, visitor, &mut survey).await {
            Err(error) if error.status == StatusCode::BAD_GATEWAY && vhosts.len() > 1 => {
                survey
                    .problems
                    .push(format!("vhost {vhost:?}: {}", error.text));
            }
            outcome => outcome?,
        }
    }
    Ok(survey)
}

/// Starts again if a letter ends the connection, once that has been made a readable one.
async fn read_vhost(
    context: &Context,
    vhost: &Arc<str>,
    filter: &DeadFilter,
    visitor: &mut impl Visitor,
    survey: &mut ScanReport,
) -> Result<()> {
    let checkpoint = visitor.snapshot().map(|it| (it, survey.clone()));
    let mut has_crashed = false;
    let outcome = scan_vhost(context, vhost, filter, visitor, survey, &mut has_crashed).await;
    let Some(checkpoint) = checkpoint.filter(|_| has_crashed) else {
        return outcome;
    };
    if let SearchOutcome::Obstructed(_) =
        poison::remove(context, vhost, names::DEAD, u32::MAX).await?
    {
        let text = "one letter can be read only over AMQP 1.0, and another only over 0-9-1: take them out with such clients";
        return Err(Error::new(StatusCode::BAD_GATEWAY, text));
    }
    (*visitor, *survey) = checkpoint;
    scan_vhost(context, vhost, filter, visitor, survey, &mut has_crashed).await
}

async fn scan_vhost(
    context: &Context,
    vhost: &Arc<str>,
    filter: &DeadFilter,
    visitor: &mut impl Visitor,
    survey: &mut ScanReport,
    has_crashed: &mut bool,
) -> Result<()> {
    let is_named =
        filter.common.selection.vhost.is_some() || context.configured_vhosts.contains(vhost);
    let scan = match Scan::open(&context.endpoint, vhost).await {
        // A vhost's dead letters are deleted with it.
        Err(crate::broker::BrokerError::ConnectionClosed(close))
            if close.is_vhost_missing() && !is_named =>
        {
            None
        }
        scan => scan?,
    };
    let Some(mut scan) = scan else {
        return Ok(());
    };
    survey.total += u64::from(scan.unread);
    let reading = async {
        let checker = context
            .outlets
            .for_vhost(vhost)
            .preflight_connection()
            .await?;
        let only_user = checker.required_user_id().await?;
        while visitor.remaining() > 0
            && let Some(delivered) = scan.next().await?
        {
            // The intake shares that memory, and must not wait for a commit here.
            drop(delivered.memory_permit);
            let letter = Letter::new(vhost, &delivered.content, context.max_delay_ms, only_user);
            if letter.matches(filter) {
                visitor.visit(letter, delivered.tag);
            }
            visitor.flush(&mut scan, false).await?;
        }
        Ok(())
    };
    let outcome: Result<()> = reading.await;
    let outcome = outcome.and(visitor.flush(&mut scan, true).await);
    survey.more |= outcome.is_ok() && scan.unread > 0;
    if scan.missed > 0 {
        let cause = format!(
            "{} letters did not come from the broker in time",
            scan.missed
        );
        survey.problems.push(format!("vhost {vhost:?}: {cause}"));
    }
    *has_crashed = scan.close().await;
    outcome
}

/// An import, or an earlier run, may have left messages in a vhost that is not served.
async fn vhosts(context: &Context, filter: &DeadFilter) -> Result<BTreeSet<Arc<str>>> {
    if let Some(vhost) = &filter.common.selection.vhost {
        return Ok([vhost.as_str().into()].into());
    }
    let marked = context.store.config().all(SettingKind::Mark).into_iter();
    let pending = context.store.targets().await?.into_iter();
    let targets = marked.map(|(it, _)| it).chain(pending);
    let known = targets.map(|target| target.vhost);
    Ok(known.chain(context.served_vhosts()).collect())
}

impl Visitor for Lister {
    fn snapshot(&self) -> Option<Self> {
        Some(self.clone())
    }

    fn visit(&mut self, letter: Letter<'_>, _: u64) {
        self.messages.push(letter.view(self.in_full));
    }

    fn remaining(&self) -> usize {
        self.limit - self.messages.len()
    }
}

impl Visitor for Replayer {
    fn snapshot(&self) -> Option<Self> {
        self.dry_run.then(|| Self {
            context: self.context.clone(),
            batch: Batch::default(),
            tags: Vec::new(),
            report: self.report.clone(),
            ..*self
        })
    }

    fn visit(&mut self, letter: Letter<'_>, tag: u64) {
        match letter.revive() {
            Err(Invalid(cause)) => self.report.skip(cause),
            Ok(_) if self.dry_run => self.report.replayed += 1,
            Ok((entry, body)) => {
                self.bytes += entry.request().envelope.properties.len() + body.len();
                self.batch.push(entry, body);
                self.tags.push(tag);
            }
        }
    }

    fn remaining(&self) -> usize {
        self.limit - self.report.replayed as usize - self.batch.len()
    }

    async fn flush(&mut self, scan: &mut Scan, last: bool) -> Result<()> {
        let due = last || self.bytes >= BATCH_BYTES || self.batch.len() >= BATCH_MESSAGES;
        if self.batch.is_empty() || !(due || self.remaining() == 0) {
            return Ok(());
        }
        let (batch, tags) = (take(&mut self.batch), take(&mut self.tags));
        self.bytes = 0;
        if *self.context.store.health().borrow() == Health::Full {
            let text = "the store is full: free disk space, or raise --max-store-bytes";
            return Err(Error::new(StatusCode::INSUFFICIENT_STORAGE, text));
        }
        let outcomes = batch
            .submit(&self.context.store, &self.context.metrics)
            .await?;
        for (tag, outcome) in tags.into_iter().zip(outcomes) {
            if let EntryResult::Stored { .. } = outcome {
                scan.remove(tag);
                self.report.replayed += 1;
            } else {
                let cause = "another message with its id is pending";
                self.report.skip(cause.into());
            }
        }
        Ok(())
    }
}

impl From<DeadLetter> for Match {
    fn from(letter: DeadLetter) -> Self {
        Self {
            receipt: letter.receipt,
            vhost: letter.vhost,
            exchange: letter.exchange,
            routing_key: letter.routing_key,
            due: letter.due,
        }
    }
}

impl ReplayReport {
    fn skip(&mut self, cause: String) {
        self.skipped += 1;
        if self.causes.len() < CAUSES_MAX {
            self.causes.insert(cause);
        }
    }
}
