//! Implements the commands that change pending messages or hold them back: `cancel`, `reschedule`,
//! `release`, `purge`, `pause` and `resume`.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::filter_flags::{FilterArgs, ScopeArgs};
use crate::admin::change_pending::{Change, ChangeReport};
use crate::admin::due_time::{Move, parse_delay, parse_due, parse_shift};
use crate::admin::filter::{Filter, shown};
use crate::admin::pause::PauseReport;
use crate::admin::status::Status;
use crate::admin::view::{Listing, format_duration};
use crate::cli::api_client::{ApiClient, ClientArgs, Parameters};
use crate::cli::common_flags::parse_name;
use crate::cli::terminal::{self, line, messages};
use crate::clock;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: ScopeArgs,

    #[command(flatten)]
    client: ClientArgs,

    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  xdelay reschedule --id order-42 --delay 2h\n  xdelay reschedule --exchange orders --by 1h",
    group = clap::ArgGroup::new("time").required(true)
)]
pub struct RescheduleArgs {
    /// The new due time, counted from now, such as 30m or 2d
    #[arg(long, env = "XDELAY_DELAY", value_name = "DURATION", value_parser = parse_delay, allow_hyphen_values = true, group = "time")]
    delay: Option<u64>,

    /// The new due time: RFC 3339 with an offset, or a Unix time
    // The time is kept as text, because it may be relative to now, and the user may take long to
    // confirm.
    #[arg(long, visible_alias = "due", env = "XDELAY_UNTIL", value_name = "TIME", value_parser = |text: &str| parse_due(text).map(|_| text.to_owned()), group = "time")]
    until: Option<String>,

    /// How far to shift each message from its own due time, such as 1h or -30m
    #[arg(long, value_name = "DURATION", value_parser = parse_shift, allow_hyphen_values = true, group = "time")]
    by: Option<i64>,

    #[command(flatten)]
    rest: Args,
}

#[derive(clap::Args)]
pub struct PauseArgs {
    /// Only this exchange. The default exchange is amq.default
    #[arg(long, env = "XDELAY_FILTER_EXCHANGE", value_name = "NAME", value_parser = parse_name)]
    exchange: Option<String>,

    /// The exchange's vhost [default: the one that has it]
    #[arg(long, env = "XDELAY_FILTER_VHOST", value_name = "NAME", value_parser = parse_name, requires = "exchange")]
    vhost: Option<String>,

    #[command(flatten)]
    client: ClientArgs,
}

pub fn reschedule(args: RescheduleArgs) -> Result<()> {
    apply(args.rest, || {
        Ok(Change::Reschedule(match (args.by, &args.until) {
            (Some(shift_ms), _) => Move::By(shift_ms),
            (_, Some(until)) => Move::To(parse_due(until).map_err(anyhow::Error::msg)?),
            _ => Move::To(clock::arrival_ms().saturating_add(args.delay.unwrap_or(0))),
        }))
    })
}

pub fn run(args: Args, change: Change) -> Result<()> {
    apply(args, || Ok(change))
}

/// Applies a change to the messages that the filters match, after asking the user if need be.
/// `change_now` is called again after the question, so that a delay counts from the answer.
fn apply(args: Args, change_now: impl Fn() -> Result<Change>) -> Result<()> {
    let (filter, scope) = (Filter::from(args.filter), args.scope);
    let mut change = change_now()?;
    scope.check(&filter, &format!("{} every pending message", change.name()))?;
    let client = args.client.connect()?;
    let run = |change, dry_run| {
        let query = [&filter.parameters()[..], &scope.parameters(dry_run)].concat();
        apply_in_steps(&client, change, &query)
    };
    let asks = scope.needs_confirmation(&filter);
    let mut total = run(change, asks || scope.dry_run)?;
    if asks && total.changed > 0 {
        terminal::confirm(&question(change, &total))?;
        change = change_now()?;
        total = run(change, false)?;
    }

    let ChangeReport {
        changed, in_doubt, ..
    } = total;
    if args.client.format.json {
        let dry_run = scope.dry_run;
        terminal::json(&json!({ "changed": changed, "in_doubt": in_doubt, "dry_run": dry_run }))?;
    } else {
        line(report(change, changed, scope.dry_run))?;
        if change == Change::Release && is_held_back_by_pause(&client.get("status", &[])?, &filter)
        {
            line("Those for a paused exchange go out after `xdelay resume`.")?;
        }
    }
    let left = messages(in_doubt);
    ensure!(
        in_doubt == 0,
        "too late for {left}, which may have been delivered"
    );
    // A script that cancels one message must be able to tell from the exit status whether that
    // worked.
    let removes = matches!(change, Change::Cancel | Change::Purge);
    if filter.names_messages() && changed == 0 {
        let listing: Listing = client.get("messages", &filter.parameters())?;
        ensure!(
            !removes && !listing.messages.is_empty(),
            "no pending message matches"
        );
    }
    Ok(())
}

/// Calls the API until the change is complete, and adds up the steps.
fn apply_in_steps(client: &ApiClient, change: Change, query: &Parameters) -> Result<ChangeReport> {
    let time = match change {
        Change::Reschedule(Move::To(due_ms)) => Some(("due", clock::format(due_ms))),
        Change::Reschedule(Move::By(shift_ms)) => Some(("by", format!("{shift_ms}ms"))),
        _ => None,
    };
    let progress = terminal::progress("{spinner} {human_pos} messages, {elapsed}", None);
    let mut total = ChangeReport::default();
    loop {
        let cursor = total.next.map(|cursor| ("cursor", cursor));
        let query = [query, time.as_slice(), cursor.as_slice()].concat();
        let step = client.post(change.name(), &query);
        let step: ChangeReport = match total.changed {
            0 => step?,
            done => step.with_context(|| format!("stopped after {}", messages(done)))?,
        };
        progress.inc(step.changed);
        total = ChangeReport {
            changed: total.changed + step.changed,
            in_doubt: total.in_doubt + step.in_doubt,
            earlier: total.earlier + step.earlier,
            next: step.next,
        };
        if total.next.is_none() {
            return Ok(total);
        }
    }
}

pub fn set_pause(args: PauseArgs, call: &str) -> Result<()> {
    let query = [("vhost", &args.vhost), ("exchange", &args.exchange)].into_iter();
    let query: Vec<_> = query
        .filter_map(|(name, it)| Some((name, it.clone()?)))
        .collect();
    let answer: PauseReport = args.client.connect()?.post(call, &query)?;
    let scope = match (&args.exchange, &answer.vhost) {
        (Some(exchange), Some(vhost)) => format!("{} in the vhost {vhost}", shown(exchange)),
        (Some(exchange), None) => shown(exchange),
        _ => "any exchange".into(),
    };
    match (args.client.format.json, call) {
        (true, _) => terminal::json(&answer),
        (false, "pause") => line(format!("Paused: nothing is released to {scope}.")),
        (false, _) => line(format!("Resumed: nothing is held back from {scope}.")),
    }
}

fn report(change: Change, changed: u64, dry_run: bool) -> String {
    let count = messages(changed);
    match change {
        _ if dry_run => format!("Would {} {count}.", change.name()),
        Change::Cancel => format!("Cancelled {count}."),
        Change::Purge => format!("Purged {count}."),
        Change::Release => format!("Made {count} due now."),
        Change::Reschedule(how) => format!("Moved {count} {}.", destination(how)),
    }
}

fn question(change: Change, counted: &ChangeReport) -> String {
    let count = messages(counted.changed);
    match change {
        Change::Cancel => format!("Cancel {count}?"),
        Change::Purge => format!("Purge {count}?"),
        Change::Release => format!("Make {count} due now?"),
        Change::Reschedule(how @ Move::To(_)) if counted.earlier > 0 => {
            let (destination, earlier) = (destination(how), messages(counted.earlier));
            format!("Move {count} {destination}, so that {earlier} would go out earlier?")
        }
        Change::Reschedule(how) => format!("Move {count} {}?", destination(how)),
    }
}

fn destination(how: Move) -> String {
    match how {
        Move::To(due_ms) => format!("to {}", clock::format(due_ms)),
        Move::By(shift_ms @ ..0) => format!("{} earlier", format_duration(shift_ms.unsigned_abs())),
        Move::By(shift_ms) => format!("{} later", format_duration(shift_ms.unsigned_abs())),
    }
}

fn is_held_back_by_pause(status: &Status, filter: &Filter) -> bool {
    let fits = |wanted: &Option<String>, name: &str| {
        wanted
            .as_deref()
            .is_none_or(|wanted| shown(wanted) == shown(name))
    };
    status.targets.iter().any(|target| {
        target.paused
            && target.overdue_ms > 0
            && fits(&filter.selection.vhost, &target.vhost)
            && fits(&filter.selection.exchange, &target.exchange)
    })
}
