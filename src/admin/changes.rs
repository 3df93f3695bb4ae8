//! Cancelling and moving pending messages, one or many.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::error::{Error, Result, finish};
use super::filter::{Cursor, Filter};
use super::listing;
use crate::clock;
use crate::context::Context;
use crate::message::{Receipt, Target};
use crate::store::{Command, Key, Outcome, Position, Stored};

/// How long a change waits for the broker to have the ack of a message that has just come in.
const ACK_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Cancel,
    /// Also removes what may have been delivered.
    Purge,
    Reschedule(u64),
    Release,
}

/// One step of a change to many messages. Short steps leave the store free in between, and give
/// the caller progress and a way to stop.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    /// In a dry run, those that would be.
    pub changed: u64,
    /// Left alone, since they may be on their way.
    pub in_doubt: u64,
    pub next: Option<String>,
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
    fn command(self, stored: &Stored, now_ms: u64) -> Option<Command> {
        let (receipt, due_now_ms) = (stored.receipt, stored.record.due_ms);
        let moved = |due_ms| Command::Reschedule { receipt, due_ms };
        match self {
            Self::Cancel => Some(Command::Cancel(Key::Receipt(receipt))),
            Self::Purge => Some(Command::Purge(receipt)),
            Self::Reschedule(due_ms) => (due_ms != due_now_ms).then(|| moved(due_ms)),
            Self::Release => (due_now_ms > now_ms).then(|| moved(now_ms)),
        }
    }

    fn is_refused_for(self, stored: &Stored) -> bool {
        stored.in_doubt
            && match self {
                Self::Cancel => true,
                Self::Reschedule(due_ms) => due_ms > stored.record.due_ms,
                Self::Purge | Self::Release => false,
            }
    }
}

pub(super) async fn step(
    context: &Arc<Context>,
    change: Change,
    filter: &Filter,
    from: Position,
    dry_run: bool,
) -> Result<Step> {
    let due = match change {
        Change::Reschedule(due_ms) => Some(check_due(context, due_ms)?),
        _ => None,
    };
    let page = listing::page(&context.store, filter, from, listing::PAGE_MAX).await?;
    let now_ms = clock::now_ms();
    let (messages, commands): (Vec<_>, Vec<_>) = (page.messages.iter())
        .filter_map(|stored| Some((stored, change.command(stored, now_ms)?)))
        .unzip();
    let mut step = Step {
        next: page.next.map(|position| Cursor(position).to_string()),
        ..Step::default()
    };
    if dry_run || commands.is_empty() {
        step.in_doubt = (messages.iter().filter(|it| change.is_refused_for(it))).count() as u64;
        step.changed = messages.len() as u64 - step.in_doubt;
        return Ok(step);
    }
    let (context, filter) = (context.clone(), filter.clone());
    finish(async move {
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
        let Step {
            changed, in_doubt, ..
        } = step;
        tracing::info!(act = change.name(), %filter, due, changed, in_doubt, "an operator changed messages");
        Ok(step)
    })
    .await
}

/// Once this succeeds, the message was not delivered and never will be.
pub(super) async fn cancel(context: &Arc<Context>, key: Key) -> Result<(Receipt, Target)> {
    let context = context.clone();
    finish(async move {
        let outcome = submit(&context, Command::Cancel(key.clone())).await?;
        if let Outcome::Removed(receipt, target) = outcome {
            context.metrics.of(&target).cancelled.inc();
            let (vhost, exchange) = (&*target.vhost, &*target.exchange);
            tracing::info!(act = "cancel", %receipt, vhost, exchange, "an operator cancelled a message");
            return Ok((receipt, target));
        }
        if let Key::Id(target, ..) = &key {
            context.metrics.of(target).cancel_missed.inc();
        }
        Err(refusal(&outcome))
    })
    .await
}

pub(super) async fn reschedule(
    context: &Arc<Context>,
    receipt: Receipt,
    due_ms: u64,
) -> Result<String> {
    let (context, due) = (context.clone(), check_due(context, due_ms)?);
    finish(async move {
        match submit(&context, Command::Reschedule { receipt, due_ms }).await? {
            Outcome::Applied => {
                tracing::info!(act = "reschedule", %receipt, due, "an operator moved a message");
                Ok(due)
            }
            outcome => Err(refusal(&outcome)),
        }
    })
    .await
}

/// A message that is due already keeps its place.
pub(super) async fn release(context: &Arc<Context>, receipt: Receipt) -> Result<()> {
    let stored = context.store.find(Key::Receipt(receipt)).await?;
    let now_ms = clock::now_ms();
    if stored.ok_or_else(Error::gone)?.record.due_ms > now_ms {
        reschedule(context, receipt, now_ms).await?;
    }
    Ok(())
}

async fn submit(context: &Context, command: Command) -> Result<Outcome> {
    let mut outcomes = submit_all(context, vec![command]).await?;
    Ok(outcomes.pop().unwrap_or(Outcome::Missing))
}

/// Gives the outcomes in no particular order.
async fn submit_all(context: &Context, mut commands: Vec<Command>) -> Result<Vec<Outcome>> {
    let (mut changes, deadline) = (
        context.store.settings().changes(),
        Instant::now() + ACK_PATIENCE,
    );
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
        let _ = timeout_at(deadline, changes.changed()).await;
    }
}

fn refusal(outcome: &Outcome) -> Error {
    let text = match outcome {
        Outcome::InDoubt => "too late: the message may already be on its way",
        Outcome::Unacked => {
            "the broker may deliver this message to xdelay once more, which would undo the change: try again when xdelay reads its intake, or purge it"
        }
        _ => return Error::gone(),
    };
    Error::new(StatusCode::CONFLICT, text)
}

fn check_due(context: &Context, due_ms: u64) -> Result<String> {
    let due = clock::format(due_ms);
    match due_ms.saturating_sub(clock::now_ms()) <= context.max_delay_ms {
        true => Ok(due),
        false => Err(Error::bad(format!(
            "{due} is past the longest delay: give an earlier time, or raise --max-delay"
        ))),
    }
}
