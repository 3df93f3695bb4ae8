//! Cancelling and moving pending messages, one or many.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::due_time::Move;
use super::error::{Error, Result, ensure_single_match, run_to_completion};
use super::filter::{Cursor, Filter};
use super::listing;
use super::view::Match;
use crate::clock;
use crate::context::Context;
use crate::message::{Receipt, Target};
use crate::store::{Command, MessageKey, Outcome, Position, Stored};

/// How long a change waits for the broker to have the ack of a message that has just come in.
const ACK_TIMEOUT: Duration = Duration::from_secs(2);
/// An ack counter wakes nobody when it changes, so a change that waits for one is tried this often.
const ACK_RETRY_PERIOD: Duration = Duration::from_millis(20);
/// How often an id is looked up, if its message is replaced each time before it can be changed.
const LOOKUPS_MAX: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Cancel,
    /// Also removes what may have been delivered.
    Purge,
    Reschedule(Move),
    Release,
}

/// The flags of a call that may change many messages.
#[derive(Clone, Copy, Debug, Default)]
pub struct BulkFlags {
    /// Allows a change with no filter, and one by an id that several messages have.
    pub all: bool,
    pub dry_run: bool,
}

/// One step of a change to many messages. Short steps leave the store free in between, and give
/// the caller progress and a way to stop.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChangeReport {
    /// In a dry run, those that would be.
    pub changed: u64,
    /// Left alone, since they may be on their way.
    pub in_doubt: u64,
    /// Those that the change is to make due sooner than they were.
    #[serde(default)]
    pub earlier: u64,
    pub next: Option<String>,
}

/// Where a change goes on.
///
/// A shift would meet a message again at its new time. So it takes two passes: the first checks
/// each message and finds the newest sequence, and the second moves those up to that sequence.
/// A moved message gets a newer one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChangeCursor {
    from: Position,
    newest: u64,
    is_second_pass: bool,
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

    /// `None` if the message is as it should be, which is how a moved one looks when met again.
    fn command(self, stored: &Stored, filter: &Filter, now_ms: u64) -> Option<Command> {
        let (receipt, old_ms) = (stored.receipt, stored.record.due_ms);
        let moved = |due_ms| (due_ms != old_ms).then_some(Command::Reschedule { receipt, due_ms });
        match self {
            Self::Cancel => Some(Command::Cancel(cancel_key(stored, filter))),
            Self::Purge => Some(Command::Purge(receipt)),
            Self::Reschedule(how) => moved(how.apply(old_ms)),
            Self::Release => moved(old_ms.min(now_ms)),
        }
    }
}

pub async fn change_page(
    context: &Arc<Context>,
    change: Change,
    filter: &Filter,
    progress: ChangeCursor,
    scope: BulkFlags,
) -> Result<ChangeReport> {
    if let Change::Reschedule(how @ Move::To(due_ms)) = change {
        // The time may pass while the later steps run.
        if progress == ChangeCursor::default() || due_ms > clock::now_ms() {
            how.check(context, due_ms)?;
        }
    }
    for _ in 0..LOOKUPS_MAX {
        if let Some(step) = try_change_page(context, change, filter, progress, scope).await? {
            return Ok(step);
        }
    }
    let text = "the message with this id is being replaced again and again: nothing was changed";
    Err(Error::new(StatusCode::CONFLICT, text))
}

/// `None` if what an id named was gone by the time of the change. A replacement may be there.
async fn try_change_page(
    context: &Arc<Context>,
    change: Change,
    filter: &Filter,
    mut progress: ChangeCursor,
    scope: BulkFlags,
) -> Result<Option<ChangeReport>> {
    let mut page =
        listing::read_page(&context.store, filter, progress.from, listing::PAGE_MAX).await?;
    if !filter.is_bulk(scope.all) {
        ensure_single_match(to_matches(&page.messages))?;
    }
    let going_on = |next: Option<ChangeCursor>| ChangeReport {
        next: next.map(|next| next.to_string()),
        ..ChangeReport::default()
    };
    match change {
        Change::Reschedule(Move::By(_)) if progress.is_second_pass => {
            page.messages.retain(|it| it.sequence <= progress.newest);
        }
        Change::Reschedule(how @ Move::By(_)) => {
            let is_only_page = progress == ChangeCursor::default() && page.next.is_none();
            for stored in &page.messages {
                how.check(context, stored.record.due_ms)?;
                progress.newest = progress.newest.max(stored.sequence);
            }
            if !scope.dry_run && !is_only_page {
                progress.is_second_pass = page.next.is_none();
                progress.from = page.next.unwrap_or_default();
                return Ok(Some(going_on(Some(progress))));
            }
        }
        _ => {}
    }
    let mut step = going_on(page.next.map(|from| ChangeCursor { from, ..progress }));
    let (now_ms, mut commands, mut refused) = (clock::now_ms(), Vec::new(), 0);
    for stored in &page.messages {
        if let Some(command) = change.command(stored, filter, now_ms) {
            let old_ms = stored.record.due_ms;
            let is_earlier =
                matches!(command, Command::Reschedule { due_ms, .. } if due_ms < old_ms);
            step.earlier += u64::from(is_earlier);
            refused += u64::from(command.is_refused_for(stored));
            commands.push(command);
        }
    }
    if scope.dry_run || commands.is_empty() {
        (step.changed, step.in_doubt) = (commands.len() as u64 - refused, refused);
        return Ok(Some(step));
    }
    let step = commit(context.clone(), change, filter.clone(), commands, step).await?;
    Ok((filter.id.is_none() || step.changed + step.in_doubt > 0).then_some(step))
}

async fn commit(
    context: Arc<Context>,
    change: Change,
    filter: Filter,
    commands: Vec<Command>,
    mut step: ChangeReport,
) -> Result<ChangeReport> {
    run_to_completion(async move {
        for outcome in submit_all(&context, commands).await? {
            match outcome {
                Outcome::Missing => {}
                Outcome::InDoubt | Outcome::Unacked => step.in_doubt += 1,
                Outcome::Removed(_, target) => {
                    context.metrics.of(&target).cancelled.inc();
                    step.changed += 1;
                }
                _ => step.changed += 1,
            }
        }
        let (changed, in_doubt) = (step.changed, step.in_doubt);
        let (due, by_ms) = match change {
            Change::Reschedule(Move::To(due_ms)) => (Some(clock::format(due_ms)), None),
            Change::Reschedule(Move::By(shift_ms)) => (None, Some(shift_ms)),
            _ => (None, None),
        };
        tracing::info!(act = change.name(), %filter, due, by_ms, changed, in_doubt, "an operator changed messages");
        Ok(step)
    })
    .await
}

/// Cancels what has the filter's id, as [`cancel`] does. Several messages need `all`.
pub async fn cancel_by_id(
    context: &Arc<Context>,
    filter: &Filter,
    all: bool,
) -> Result<Vec<(Receipt, Target)>> {
    let found = listing::read_page(&context.store, filter, Position::default(), usize::MAX).await?;
    if !all {
        ensure_single_match(to_matches(&found.messages))?;
    }
    let keys = found.messages.iter().map(|it| cancel_key(it, filter));
    let cancelled = cancel(context, keys.collect()).await;
    if cancelled.is_err() {
        let named = || {
            let selection = filter.selection.clone();
            let vhost = selection
                .vhost
                .map_or_else(|| context.configured_vhosts[0].clone(), Arc::from);
            Target::new(vhost, selection.exchange.unwrap_or_default())
        };
        let target = found
            .messages
            .first()
            .map_or_else(named, |it| it.record.target.clone());
        context.metrics.of(&target).cancel_missed.inc();
    }
    cancelled
}

/// Gives at least one message. None of those was delivered, or ever will be.
pub async fn cancel(
    context: &Arc<Context>,
    keys: Vec<MessageKey>,
) -> Result<Vec<(Receipt, Target)>> {
    if keys.is_empty() {
        return Err(Error::not_pending());
    }
    let context = context.clone();
    run_to_completion(async move {
        let (mut cancelled, mut refused) = (Vec::new(), None);
        let commands = keys.into_iter().map(Command::Cancel).collect();
        for outcome in submit_all(&context, commands).await? {
            match outcome {
                Outcome::Removed(receipt, target) => {
                    context.metrics.of(&target).cancelled.inc();
                    let (vhost, exchange) = (&*target.vhost, &*target.exchange);
                    tracing::info!(act = "cancel", %receipt, vhost, exchange, "an operator cancelled a message");
                    cancelled.push((receipt, target));
                }
                Outcome::Missing => {}
                outcome => refused = Some(outcome_error(&outcome)),
            }
        }
        match (refused, cancelled.len()) {
            (None, 0) => Err(Error::not_pending()),
            (None, _) => Ok(cancelled),
            (Some(error), 0) => Err(error),
            (Some(error), count) => {
                let text = format!("{}. Others that were cancelled: {count}", error.text);
                Err(Error::new(error.status, text))
            }
        }
    })
    .await
}

/// Gives the new due time.
pub async fn reschedule(context: &Arc<Context>, receipt: Receipt, how: Move) -> Result<String> {
    let stored = context.store.find(MessageKey::Receipt(receipt)).await?;
    let old_ms = stored.ok_or_else(Error::not_pending)?.record.due_ms;
    how.check(context, old_ms)?;
    set_due(context.clone(), receipt, how.apply(old_ms)).await
}

/// A message that is due already keeps its place.
pub async fn release(context: &Arc<Context>, receipt: Receipt) -> Result<()> {
    let stored = context.store.find(MessageKey::Receipt(receipt)).await?;
    let now_ms = clock::now_ms();
    if stored.ok_or_else(Error::not_pending)?.record.due_ms > now_ms {
        set_due(context.clone(), receipt, now_ms).await?;
    }
    Ok(())
}

async fn set_due(context: Arc<Context>, receipt: Receipt, due_ms: u64) -> Result<String> {
    run_to_completion(async move {
        let command = Command::Reschedule { receipt, due_ms };
        match submit_all(&context, vec![command]).await?.pop() {
            Some(Outcome::Applied) => {
                let due = clock::format(due_ms);
                tracing::info!(act = "reschedule", %receipt, due, "an operator moved a message");
                Ok(due)
            }
            outcome => Err(outcome_error(&outcome.unwrap_or(Outcome::Missing))),
        }
    })
    .await
}

/// A cancel by id goes to the store by id, so that it also takes a replacement that has come since
/// the look-up. That is wrong if the filter asks for more than the replacement is sure to share.
fn cancel_key(stored: &Stored, filter: &Filter) -> MessageKey {
    let is_by_id_alone = filter.id.is_some()
        && filter.receipt.is_none()
        && filter.due_after.is_none()
        && filter.due_before.is_none();
    stored
        .record
        .key()
        .filter(|_| is_by_id_alone)
        .unwrap_or(MessageKey::Receipt(stored.receipt))
}

fn to_matches(messages: &[Stored]) -> impl ExactSizeIterator<Item = Match> {
    messages
        .iter()
        .map(|stored| Match::new(stored, &listing::envelope(stored)))
}

/// Gives the outcomes in no particular order.
async fn submit_all(context: &Context, mut commands: Vec<Command>) -> Result<Vec<Outcome>> {
    let deadline = Instant::now() + ACK_TIMEOUT;
    let mut outcomes = Vec::new();
    loop {
        let answers = context.store.submit(commands.clone()).await?;
        for (outcome, command) in answers.into_iter().zip(std::mem::take(&mut commands)) {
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

fn outcome_error(outcome: &Outcome) -> Error {
    let text = match outcome {
        Outcome::InDoubt => "too late: the message may already be on its way",
        Outcome::Unacked => {
            "the broker may deliver this message to xdelay once more, which would undo the change: try again when xdelay reads its intake, or purge it"
        }
        _ => return Error::not_pending(),
    };
    Error::new(StatusCode::CONFLICT, text)
}

impl fmt::Display for ChangeCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pass = 1 + u8::from(self.is_second_pass);
        write!(f, "{}.{}.{pass}", Cursor(self.from), self.newest)
    }
}

impl FromStr for ChangeCursor {
    type Err = &'static str;

    /// Takes the cursor of a listing too.
    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let mut parts = text.trim().split('.');
        let Cursor(from) = parts.next().unwrap_or_default().parse()?;
        let newest = parts.next().map_or(Ok(0), str::parse);
        Ok(Self {
            from,
            newest: newest.map_err(|_| "give the `next` of the last step")?,
            is_second_pass: parts.next() == Some("2"),
        })
    }
}
