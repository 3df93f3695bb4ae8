//! Lists and replays dead letters, which wait on the broker in each vhost's `x-delayed.dead`.

mod letter;
mod report;
mod scan;

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

use super::caller::Admin;
use super::change_pending::BulkFlags;
use super::error::{Error, ErrorKind, MATCHES_MAX, Result, ensure_single_match};
use super::filter::DeadFilter;
use super::view::Match;
use crate::accept::{Batch, EntryResult};
use crate::broker::BrokerError;
use crate::context::Context;
use crate::intake::poison::{self, SearchOutcome};
use crate::message::{Invalid, Reason};
use crate::names;
use crate::store::{Health, Mark};
use letter::Letter;
pub use report::{DeadLetter, DeadListing, ReplayReport, ScanReport};
use scan::Scan;

/// One call lists or replays at most this many letters.
const LETTERS_MAX: usize = 10_000;
const BATCH_MESSAGES: usize = 256;
const BATCH_BYTES: usize = 1 << 20;

/// Scans take turns, because one scan does not see the letters that another holds unacknowledged.
static SCAN_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// A visitor receives each letter that matches during a scan.
trait Visitor: Sized {
    /// Returns a copy from which a scan can start again, or `None` if visits change the store.
    fn snapshot(&self) -> Option<Self>;
    fn visit(&mut self, letter: Letter<'_>, tag: u64);
    /// Returns how many more letters the visitor wants.
    fn remaining(&self) -> usize;
    /// The scan calls this method after each letter, and with `last` at the end of each queue.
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

impl Admin {
    /// Lists the first letters that match, sorted by the time that they were due. The letters stay
    /// in their queue.
    pub async fn list_dead(&self, filter: DeadFilter, limit: usize) -> Result<DeadListing> {
        self.run_to_completion(|Self { context, .. }| async move {
            let in_full = filter.common.receipt.is_some();
            let mut lister = Lister {
                messages: Vec::new(),
                limit: if in_full { 1 } else { limit.min(LETTERS_MAX) },
                in_full,
            };
            let scan_report = scan_all(&context, &filter, &mut lister).await?;
            let mut messages = lister.messages;
            messages.sort_by(|one, other| one.due.cmp(&other.due));
            Ok(DeadListing {
                messages,
                scan_report,
            })
        })
        .await
    }

    /// Puts the matching letters back in the store, and removes each from its queue once the store
    /// has it durably.
    pub async fn replay(
        &self,
        mut filter: DeadFilter,
        limit: Option<usize>,
        BulkFlags { all, dry_run }: BulkFlags,
    ) -> Result<ReplayReport> {
        if !filter.common.is_bulk(all) && filter.common.receipt.is_none() {
            let found = self.list_dead(filter.clone(), MATCHES_MAX).await?;
            let Some(first) = found.messages.first() else {
                return Ok(ReplayReport {
                    scan_report: found.scan_report,
                    ..ReplayReport::default()
                });
            };
            // The replay goes by receipt, since another letter with this id may arrive before it
            // reads the queue.
            filter.common.receipt = first.receipt.as_ref().and_then(|it| it.parse().ok());
            ensure_single_match(found.messages.into_iter().map(Match::from))?;
        }
        let limit = match limit {
            // A second dry run would count the same letters again, so the first has to count them
            // all.
            None if dry_run => usize::MAX,
            limit => limit.unwrap_or(LETTERS_MAX).min(LETTERS_MAX),
        };
        self.run_to_completion(|Self { context, .. }| async move {
            let new_replayer = |dry_run| Replayer {
                context: context.clone(),
                limit,
                dry_run,
                batch: Batch::default(),
                tags: Vec::new(),
                bytes: 0,
                report: ReplayReport::default(),
            };
            // A dry run goes first and clears away unreadable letters. Such a letter would end the
            // connection, and so lose the acks of letters already replayed.
            if !dry_run {
                scan_all(&context, &filter, &mut new_replayer(true)).await?;
            }
            let mut replayer = new_replayer(dry_run);
            let scan_report = scan_all(&context, &filter, &mut replayer).await;
            let ReplayReport {
                replayed, skipped, ..
            } = replayer.report;
            if !dry_run {
                let (filter, reason) = (&filter.common, filter.reason.map(Reason::as_str));
                tracing::info!(
                    act = "replay", %filter, reason, replayed, skipped,
                    "an operator replayed dead letters"
                );
            }
            Ok(ReplayReport {
                scan_report: scan_report?,
                ..replayer.report
            })
        })
        .await
    }
}

async fn scan_all(
    context: &Context,
    filter: &DeadFilter,
    visitor: &mut impl Visitor,
) -> Result<ScanReport> {
    let _lock = SCAN_LOCK.lock().await;
    let mut report = ScanReport::default();
    let vhosts = vhosts(context, filter).await?;
    for vhost in &vhosts {
        match scan_vhost_with_retry(context, vhost, filter, visitor, &mut report).await {
            Err(error) if error.kind == ErrorKind::Broker && vhosts.len() > 1 => {
                report
                    .problems
                    .push(format!("vhost {vhost:?}: {}", error.text));
            }
            outcome => outcome?,
        }
    }
    Ok(report)
}

/// Scans one vhost. If an unreadable letter ends the connection, this function replaces that letter
/// with a readable one and scans again.
async fn scan_vhost_with_retry(
    context: &Context,
    vhost: &Arc<str>,
    filter: &DeadFilter,
    visitor: &mut impl Visitor,
    report: &mut ScanReport,
) -> Result<()> {
    let snapshot = visitor.snapshot().map(|it| (it, report.clone()));
    let mut has_crashed = false;
    let outcome = scan_vhost(context, vhost, filter, visitor, report, &mut has_crashed).await;
    let Some(snapshot) = snapshot.filter(|_| has_crashed) else {
        return outcome;
    };
    if let SearchOutcome::Obstructed(_) =
        poison::remove(context, vhost, names::DEAD, u32::MAX).await?
    {
        let text = "one letter can be read only over AMQP 1.0, and another only over 0-9-1: take them out with such clients";
        return Err(Error::new(ErrorKind::Broker, text));
    }
    (*visitor, *report) = snapshot;
    scan_vhost(context, vhost, filter, visitor, report, &mut has_crashed).await
}

async fn scan_vhost(
    context: &Context,
    vhost: &Arc<str>,
    filter: &DeadFilter,
    visitor: &mut impl Visitor,
    report: &mut ScanReport,
    has_crashed: &mut bool,
) -> Result<()> {
    let is_named =
        filter.common.selection.vhost.is_some() || context.configured_vhosts.contains(vhost);
    let scan = match Scan::open(&context.endpoint, vhost).await {
        // A vhost's dead letters are deleted with it.
        Err(BrokerError::ConnectionClosed(close)) if close.is_vhost_missing() && !is_named => None,
        scan => scan?,
    };
    let Some(mut scan) = scan else {
        return Ok(());
    };
    report.total += u64::from(scan.unread);
    let reading = async {
        let preflight = context
            .publish_connections
            .for_vhost(vhost)
            .preflight_connection()
            .await?;
        let only_user = preflight.required_user_id().await?;
        while visitor.remaining() > 0
            && let Some(delivered) = scan.next().await?
        {
            // The intake shares this memory budget, and must not wait for a commit of the replay.
            drop(delivered.memory_permit);
            let letter = Letter::new(vhost, &delivered.content, &context.policies, only_user);
            if letter.matches(filter) {
                visitor.visit(letter, delivered.tag);
            }
            visitor.flush(&mut scan, false).await?;
        }
        Ok(())
    };
    let outcome: Result<()> = reading.await;
    let outcome = outcome.and(visitor.flush(&mut scan, true).await);
    report.more |= outcome.is_ok() && scan.unread > 0;
    if scan.missed > 0 {
        let cause = format!(
            "{} letters did not come from the broker in time",
            scan.missed
        );
        report.problems.push(format!("vhost {vhost:?}: {cause}"));
    }
    *has_crashed = scan.close().await;
    outcome
}

/// Returns the vhosts to scan. They include those that only the store knows, since an import or an
/// earlier run may have left messages in a vhost that is not served.
async fn vhosts(context: &Context, filter: &DeadFilter) -> Result<BTreeSet<Arc<str>>> {
    if let Some(vhost) = &filter.common.selection.vhost {
        return Ok([vhost.as_str().into()].into());
    }
    let marked = context.store.config().keys::<Mark>();
    let pending = context.store.targets().await?.into_iter();
    let known = marked.chain(pending).map(|target| target.vhost);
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
        let is_complete = last || self.bytes >= BATCH_BYTES || self.batch.len() >= BATCH_MESSAGES;
        if self.batch.is_empty() || !(is_complete || self.remaining() == 0) {
            return Ok(());
        }
        let (batch, tags) = (take(&mut self.batch), take(&mut self.tags));
        self.bytes = 0;
        if *self.context.store.health().borrow() == Health::Full {
            return Err(Error::store_full());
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
