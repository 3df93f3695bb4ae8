//! Cancels, purges, reschedules and releases pending messages, one at a time or by a filter.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use utoipa::ToSchema;

use super::caller::Admin;
use super::due_time::Move;
use super::error::{Error, ErrorKind, Result, ensure_single_match};
use super::filter::{Cursor, Filter};
use super::listing;
use super::view::Match;
use crate::clock;
use crate::message::{Receipt, Target};
use crate::store::{Command, MessageKey, Outcome, Position, Stored};

/// A change to a message that has just come in waits this long for the broker to have its ack.
const ACK_TIMEOUT: Duration = Duration::from_secs(2);
/// An ack counter wakes nobody when it changes, so a change that waits for one is tried this often.
const ACK_RETRY_PERIOD: Duration = Duration::from_millis(20);
/// An id is looked up at most this often, if its message is replaced each time before the change.
const LOOKUPS_MAX: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Cancel,
    /// A purge also removes messages that may have been delivered.
    Purge,
    Reschedule(Move),
    Release,
}

/// These flags go with every operation that may change many messages.
#[derive(Clone, Copy, Debug, Default)]
pub struct BulkFlags {
    /// This flag allows a change with no filter, and a change by an id that several messages have.
    pub all: bool,
    pub dry_run: bool,
}

/// This report covers one step of a change to many messages. Short steps leave the store free in
/// between, and let the caller show progress and stop.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Step)]
pub struct ChangeReport {
    /// The step changed this many messages, or in a dry run would have.
    pub changed: u64,
    /// The step left this many messages alone, since they may be on their way.
    pub in_doubt: u64,
    /// The step is to make this many messages due sooner than they were.
    #[serde(default)]
    pub earlier: u64,
    pub next: Option<String>,
}

/// A cancel that succeeds removes at least one message. None of them was delivered, or ever will
/// be.
#[derive(Debug, Serialize, ToSchema)]
pub struct Cancelled {
    /// The outcome is always `cancelled`.
    outcome: &'static str,
    /// The count exceeds 1 only with `all`. The other fields describe the first message.
    count: usize,
    receipt: String,
    vhost: String,
    exchange: String,
}

/// This cursor says where the next step of a change begins.
///
/// A shift (`Move::By`) would meet a message again at its new due time, so it takes two passes. The
/// first pass checks each message and finds the newest sequence number. The second moves only the
/// messages up to that number, which excludes those already moved, since a move gives a message a
/// newer one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChangeCursor {
    from: Position,
    newest: u64,
    is_second_pass: bool,
    /// The first step that changed anything was at this time.
    started_ms: Option<u64>,
}

impl Change {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cancel => "cancel",
            Self::Purge => "purge",
            Self::Reschedule(_) => "reschedule",
            Self::Release => "release",
        }
    }

    /// Returns true if a schedule's run is none of those that the change is meant for.
    fn spares(self, stored: &Stored, filter: &Filter, cursor: ChangeCursor) -> bool {
        let since_ms = || listing::envelope(stored).repeat.map(|it| it.since_ms);
        stored.record.repeats()
            && match self {
                // Such a purge clears a restored backup of what has been delivered.
                Self::Purge => filter.due_before.is_some() && filter.id.is_none(),
                // An earlier step may have released the run before this one.
                Self::Release | Self::Reschedule(Move::To(_)) => {
                    cursor.started_ms.is_some() && since_ms() >= cursor.started_ms
                }
                Self::Cancel | Self::Reschedule(Move::By(_)) => false,
            }
    }
}

impl Admin {
    /// Returns `None` if the message needs no change, as when an earlier step has moved it.
    async fn command(
        &self,
        change: Change,
        stored: &Stored,
        filter: &Filter,
        now_ms: u64,
    ) -> Result<Option<Command>> {
        let (receipt, old_ms) = (stored.receipt, stored.record.due_ms);
        let moved = |due_ms| (due_ms != old_ms).then_some(Command::Reschedule { receipt, due_ms });
        Ok(match change {
            Change::Cancel => Some(Command::Cancel(self.cancel_key(stored, filter).await?)),
            // For a schedule, this cancel is a purge that can go by id.
            Change::Purge if stored.record.repeats() => Some(Command::CancelFromIntake(
                self.cancel_key(stored, &Filter::default()).await?,
            )),
            Change::Purge => Some(Command::Purge(receipt)),
            Change::Reschedule(how) => moved(how.apply(old_ms)),
            Change::Release => moved(old_ms.min(now_ms)),
        })
    }

    /// Returns the key by which to cancel a message. A cancel by id goes to the store by id, so that it
    /// also removes a replacement that has arrived since the lookup. A filter on the receipt or the due
    /// time might not match that replacement, so such a cancel goes by receipt. A schedule goes by id,
    /// because its next run has another receipt.
    async fn cancel_key(&self, stored: &Stored, filter: &Filter) -> Result<MessageKey> {
        let is_by_id_alone = filter.id.is_some()
            && filter.receipt.is_none()
            && filter.due_after.is_none()
            && filter.due_before.is_none();
        let mut key = stored
            .record
            .key()
            .filter(|_| is_by_id_alone || stored.record.repeats());
        // A run in doubt may be superseded, and its id may since have gone to another message.
        if let Some(by_id) = key.clone().filter(|_| !is_by_id_alone && stored.in_doubt) {
            let holder = self.context.store.find(by_id).await?;
            key.take_if(|_| !holder.is_some_and(|it| it.record.repeats()));
        }
        Ok(key.unwrap_or(MessageKey::Receipt(stored.receipt)))
    }

    /// Applies a change to the next page of the matching messages.
    pub async fn change_page(
        &self,
        change: Change,
        filter: &Filter,
        cursor: ChangeCursor,
        flags: BulkFlags,
    ) -> Result<ChangeReport> {
        if let Change::Reschedule(how @ Move::To(due_ms)) = change {
            // The new due time may fall into the past while later steps run, which is no error.
            if cursor == ChangeCursor::default() || due_ms > clock::now_ms() {
                how.check(&self.context, due_ms)?;
            }
        }
        for _ in 0..LOOKUPS_MAX {
            if let Some(report) = self.try_change_page(change, filter, cursor, flags).await? {
                return Ok(report);
            }
        }
        let text =
            "the message with this id is being replaced again and again: nothing was changed";
        Err(Error::new(ErrorKind::Conflict, text))
    }

    /// Returns `None` if the message that an id named was gone by the time of the change. A
    /// replacement may have taken the id, so the step is worth another try.
    async fn try_change_page(
        &self,
        change: Change,
        filter: &Filter,
        mut cursor: ChangeCursor,
        flags: BulkFlags,
    ) -> Result<Option<ChangeReport>> {
        let mut page = self
            .read_page(filter, cursor.from, listing::PAGE_MAX)
            .await?;
        if !filter.is_bulk(flags.all) {
            ensure_single_match(to_matches(&page.messages))?;
        }
        let report_with_next = |next: Option<ChangeCursor>| ChangeReport {
            next: next.map(|next| next.to_string()),
            ..ChangeReport::default()
        };
        match change {
            Change::Reschedule(Move::By(_)) if cursor.is_second_pass => {
                page.messages.retain(|it| it.sequence <= cursor.newest);
            }
            Change::Reschedule(how @ Move::By(_)) => {
                let is_only_page = cursor == ChangeCursor::default() && page.next.is_none();
                for stored in &page.messages {
                    how.check(&self.context, stored.record.due_ms)?;
                    cursor.newest = cursor.newest.max(stored.sequence);
                }
                if !flags.dry_run && !is_only_page {
                    cursor.is_second_pass = page.next.is_none();
                    cursor.from = page.next.unwrap_or_default();
                    return Ok(Some(report_with_next(Some(cursor))));
                }
            }
            _ => {}
        }
        let (now_ms, mut commands, mut refused) = (clock::now_ms(), Vec::new(), 0);
        let started_ms = cursor.started_ms.or(Some(now_ms));
        let mut report = report_with_next(page.next.map(|from| ChangeCursor {
            from,
            started_ms,
            ..cursor
        }));
        for stored in page
            .messages
            .iter()
            .filter(|it| !change.spares(it, filter, cursor))
        {
            if let Some(command) = self.command(change, stored, filter, now_ms).await? {
                let old_ms = stored.record.due_ms;
                let is_earlier =
                    matches!(command, Command::Reschedule { due_ms, .. } if due_ms < old_ms);
                report.earlier += u64::from(is_earlier);
                refused += u64::from(command.is_refused_for(stored));
                commands.push(command);
            }
        }
        if flags.dry_run || commands.is_empty() {
            (report.changed, report.in_doubt) = (commands.len() as u64 - refused, refused);
            return Ok(Some(report));
        }
        let logged = filter.clone();
        let commit = |admin: Self| admin.commit(change, logged, commands, report);
        let report = self.run_to_completion(commit).await?;
        Ok((filter.id.is_none() || report.changed + report.in_doubt > 0).then_some(report))
    }

    async fn commit(
        self,
        change: Change,
        filter: Filter,
        commands: Vec<Command>,
        mut report: ChangeReport,
    ) -> Result<ChangeReport> {
        for outcome in self.submit_all(commands).await? {
            match outcome {
                Outcome::Missing => {}
                Outcome::InDoubt | Outcome::Unacked => report.in_doubt += 1,
                Outcome::Removed(_, target) => {
                    self.context.metrics.of(&target).cancelled.inc();
                    report.changed += 1;
                }
                _ => report.changed += 1,
            }
        }
        let (changed, in_doubt) = (report.changed, report.in_doubt);
        let (due, by_ms) = match change {
            Change::Reschedule(Move::To(due_ms)) => (Some(clock::format(due_ms)), None),
            Change::Reschedule(Move::By(shift_ms)) => (None, Some(shift_ms)),
            _ => (None, None),
        };
        tracing::info!(act = change.name(), %filter, due, by_ms, changed, in_doubt, "an operator changed messages");
        Ok(report)
    }

    /// Cancels the messages that have the filter's id. If there are several, `all` has to be true.
    pub async fn cancel_by_id(&self, filter: &Filter, all: bool) -> Result<Cancelled> {
        let found = self
            .read_page(filter, Position::default(), usize::MAX)
            .await?;
        if !all {
            ensure_single_match(to_matches(&found.messages))?;
        }
        let keys = found.messages.iter().map(|it| self.cancel_key(it, filter));
        let keys = try_join_all(keys).await?;
        let cancel = |admin: Self| admin.cancel_keys(keys);
        let cancelled = self.run_to_completion(cancel).await;
        if cancelled.is_err() {
            let named = || {
                let selection = filter.selection.clone();
                let vhost = selection
                    .vhost
                    .map_or_else(|| self.context.configured_vhosts[0].clone(), Arc::from);
                Target::new(vhost, selection.exchange.unwrap_or_default())
            };
            let target = found
                .messages
                .first()
                .map_or_else(named, |it| it.record.target.clone());
            self.context.metrics.of(&target).cancel_missed.inc();
        }
        cancelled
    }

    pub async fn cancel(&self, receipt: Receipt) -> Result<Cancelled> {
        let by_receipt = MessageKey::Receipt(receipt);
        let found = self.context.store.find(by_receipt.clone()).await?;
        let keys = vec![match found {
            Some(stored) => self.cancel_key(&stored, &Filter::default()).await?,
            None => by_receipt,
        }];
        self.run_to_completion(|admin| admin.cancel_keys(keys))
            .await
    }

    async fn cancel_keys(self, keys: Vec<MessageKey>) -> Result<Cancelled> {
        if keys.is_empty() {
            return Err(Error::not_pending());
        }
        let (mut cancelled, mut refused) = (Vec::new(), None);
        let commands = keys.into_iter().map(Command::Cancel).collect();
        for outcome in self.submit_all(commands).await? {
            match outcome {
                Outcome::Removed(receipt, target) => {
                    self.context.metrics.of(&target).cancelled.inc();
                    let (vhost, exchange) = (&*target.vhost, &*target.exchange);
                    tracing::info!(act = "cancel", %receipt, vhost, exchange, "an operator cancelled a message");
                    cancelled.push((receipt, target));
                }
                Outcome::Missing => {}
                outcome => refused = Some(outcome_error(&outcome)),
            }
        }
        let count = cancelled.len();
        match (refused, cancelled.first()) {
            (refused, None) => Err(refused.unwrap_or_else(Error::not_pending)),
            (None, Some((receipt, target))) => Ok(Cancelled {
                outcome: "cancelled",
                count,
                receipt: receipt.to_string(),
                vhost: target.vhost.to_string(),
                exchange: target.exchange.to_string(),
            }),
            (Some(error), Some(_)) => {
                let text = format!("{}. Others that were cancelled: {count}", error.text);
                Err(Error::new(error.kind, text))
            }
        }
    }

    /// Moves one message, and returns its new due time.
    pub async fn reschedule(&self, receipt: Receipt, how: Move) -> Result<String> {
        let old_ms = self.due_ms(receipt).await?;
        how.check(&self.context, old_ms)?;
        let work = |admin: Self| admin.set_due(receipt, how.apply(old_ms));
        self.run_to_completion(work).await
    }

    /// Makes one message due now. A message that is due already keeps its place.
    pub async fn release(&self, receipt: Receipt) -> Result<()> {
        let (old_ms, now_ms) = (self.due_ms(receipt).await?, clock::now_ms());
        if old_ms > now_ms {
            let work = |admin: Self| admin.set_due(receipt, now_ms);
            self.run_to_completion(work).await?;
        }
        Ok(())
    }

    async fn due_ms(&self, receipt: Receipt) -> Result<u64> {
        let found = self.context.store.find(MessageKey::Receipt(receipt));
        Ok(found.await?.ok_or_else(Error::not_pending)?.record.due_ms)
    }

    async fn set_due(self, receipt: Receipt, due_ms: u64) -> Result<String> {
        let command = Command::Reschedule { receipt, due_ms };
        match self.submit_all(vec![command]).await?.pop() {
            Some(Outcome::Applied) => {
                let due = clock::format(due_ms);
                tracing::info!(act = "reschedule", %receipt, due, "an operator moved a message");
                Ok(due)
            }
            outcome => Err(outcome_error(&outcome.unwrap_or(Outcome::Missing))),
        }
    }

    /// Submits commands, and repeats those that wait for the broker to have an ack. The outcomes
    /// are in no particular order.
    async fn submit_all(&self, mut commands: Vec<Command>) -> Result<Vec<Outcome>> {
        let deadline = Instant::now() + ACK_TIMEOUT;
        let mut outcomes = Vec::new();
        loop {
            let results = self.context.store.submit(commands.clone()).await?;
            for (outcome, command) in results.into_iter().zip(std::mem::take(&mut commands)) {
                match outcome {
                    Outcome::Unacked if Instant::now() < deadline => commands.push(command),
                    outcome => outcomes.push(outcome),
                }
            }
            if commands.is_empty() {
                return Ok(outcomes);
            }
            sleep(ACK_RETRY_PERIOD).await;
        }
    }
}

fn to_matches(messages: &[Stored]) -> impl ExactSizeIterator<Item = Match> {
    messages
        .iter()
        .map(|stored| Match::new(stored, &listing::envelope(stored)))
}

fn outcome_error(outcome: &Outcome) -> Error {
    let text = match outcome {
        Outcome::InDoubt => "too late: the message may already be on its way",
        Outcome::Unacked => {
            "the broker may deliver this message to xdelay once more, which would undo the change: try again when xdelay reads its intake, or purge it"
        }
        _ => return Error::not_pending(),
    };
    Error::new(ErrorKind::Conflict, text)
}

impl fmt::Display for ChangeCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pass = 1 + u8::from(self.is_second_pass);
        write!(f, "{}.{}.{pass}", Cursor(self.from), self.newest)?;
        self.started_ms.map_or(Ok(()), |it| write!(f, ".{it}"))
    }
}

impl FromStr for ChangeCursor {
    type Err = &'static str;

    /// Accepts the cursor of a listing too.
    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let mut parts = text.trim().split('.');
        let Cursor(from) = parts.next().unwrap_or_default().parse()?;
        let newest = parts.next().map_or(Ok(0), str::parse);
        Ok(Self {
            from,
            newest: newest.map_err(|_| "give the `next` of the last step")?,
            is_second_pass: parts.next() == Some("2"),
            started_ms: parts.next().and_then(|it| it.parse().ok()),
        })
    }
}
