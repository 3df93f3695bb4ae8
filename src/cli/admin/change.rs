//! `cancel`, `reschedule`, `release`, `purge`, `pause` and `resume`.

use anyhow::{Context, ensure};
use serde_json::json;

use super::client::ClientArgs;
use super::filter::{FilterArgs, refuse_blanks};
use super::terminal::{self, line, messages};
use crate::admin::changes::{Change, Step};
use crate::admin::filter::{Filter, parse_time, shown};
use crate::admin::status::Status;
use crate::admin::view::Listing;
use crate::cli::name;
use crate::clock;
use crate::message::time::parse_setting;

#[derive(clap::Args)]
pub struct Args {
    /// Every pending message, when there is no filter
    #[arg(long, env = "XDELAY_ALL", value_parser = clap::builder::BoolishValueParser::new())]
    all: bool,

    /// Only count what would change
    #[arg(long, env = "XDELAY_DRY_RUN", value_parser = clap::builder::FalseyValueParser::new())]
    dry_run: bool,

    #[command(flatten)]
    client: ClientArgs,

    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  xdelay reschedule --id order-42 --delay 2h")]
pub struct RescheduleArgs {
    /// The new due time, counted from now: milliseconds, or such as 30m or 2d
    #[arg(long, env = "XDELAY_DELAY", value_name = "DURATION", value_parser = parse_setting, required_unless_present = "until", conflicts_with = "until")]
    delay: Option<u64>,

    /// The new due time: RFC 3339 with an offset, or a Unix time
    #[arg(long, visible_alias = "due", env = "XDELAY_UNTIL", value_name = "TIME", value_parser = parse_time)]
    until: Option<u64>,

    #[command(flatten)]
    rest: Args,
}

#[derive(clap::Args)]
pub struct PauseArgs {
    /// Only this exchange. The default exchange is amq.default
    #[arg(long, env = "XDELAY_FILTER_EXCHANGE", value_name = "NAME", value_parser = name)]
    exchange: Option<String>,

    /// The exchange's vhost [default: that of the sidecar's --amqp-url]
    #[arg(long, env = "XDELAY_FILTER_VHOST", value_name = "NAME", value_parser = name, requires = "exchange")]
    vhost: Option<String>,

    #[command(flatten)]
    client: ClientArgs,
}

pub fn reschedule(args: RescheduleArgs) -> anyhow::Result<()> {
    let delayed_ms = clock::arrival_ms().saturating_add(args.delay.unwrap_or(0));
    run(
        args.rest,
        Change::Reschedule(args.until.unwrap_or(delayed_ms)),
    )
}

pub fn run(args: Args, change: Change) -> anyhow::Result<()> {
    let (filter, verb) = (Filter::from(args.filter), change.name());
    ensure!(
        args.all || filter != Filter::default(),
        "give a receipt or a filter such as --id, or --all to {verb} every pending message"
    );
    refuse_blanks(&filter)?;
    let client = args.client.connect()?;
    let mut query = filter.parameters();
    query.push(("all", args.all.to_string()));
    query.push(("dry_run", args.dry_run.to_string()));
    if let Change::Reschedule(due_ms) = change {
        query.push(("due", clock::format(due_ms)));
    }
    let progress = terminal::progress("{spinner} {human_pos} messages, {elapsed}", None);
    let mut total = Step::default();
    loop {
        let cursor = total.next.map(|cursor| ("cursor", cursor));
        let step = client.post(verb, &[&query, cursor.as_slice()].concat());
        let step: Step = match total.changed {
            0 => step?,
            done => step.with_context(|| format!("stopped after {}", messages(done)))?,
        };
        progress.inc(step.changed);
        total = Step {
            changed: total.changed + step.changed,
            in_doubt: total.in_doubt + step.in_doubt,
            next: step.next,
        };
        if total.next.is_none() {
            break;
        }
    }
    drop(progress);

    let Step {
        changed, in_doubt, ..
    } = total;
    if args.client.json {
        let dry_run = args.dry_run;
        terminal::json(&json!({ "changed": changed, "in_doubt": in_doubt, "dry_run": dry_run }))?;
    } else {
        line(report(change, changed, args.dry_run))?;
        if change == Change::Release && holds_back(&client.get("status", &[])?, &filter) {
            line("Those for a paused exchange go out after `xdelay resume`.")?;
        }
    }
    let left = messages(in_doubt);
    ensure!(
        in_doubt == 0,
        "too late for {left}, which may have been delivered"
    );
    // A script that cancels one message has to learn whether that worked.
    let named = filter.receipt.is_some() || filter.id.is_some();
    let removes = matches!(change, Change::Cancel | Change::Purge);
    if named && changed == 0 {
        let listing: Listing = client.get("messages", &filter.parameters())?;
        ensure!(
            !removes && !listing.messages.is_empty(),
            "no pending message matches"
        );
    }
    Ok(())
}

pub fn set_pause(args: PauseArgs, call: &str) -> anyhow::Result<()> {
    let query = [("vhost", &args.vhost), ("exchange", &args.exchange)].into_iter();
    let query: Vec<_> = query
        .filter_map(|(name, it)| Some((name, it.clone()?)))
        .collect();
    let status: Status = args.client.connect()?.post(call, &query)?;
    let scope = match (
        &args.exchange,
        args.vhost.as_ref().or(status.vhosts.first()),
    ) {
        (Some(exchange), Some(vhost)) => format!("{} in the vhost {vhost}", shown(exchange)),
        _ => "any exchange".into(),
    };
    match (args.client.json, call) {
        (true, _) => terminal::json(&status),
        (false, "pause") => Ok(line(format!("Paused: nothing is released to {scope}."))?),
        (false, _) => Ok(line(format!(
            "Resumed: nothing is held back from {scope}."
        ))?),
    }
}

fn report(change: Change, changed: u64, dry_run: bool) -> String {
    let count = messages(changed);
    match change {
        _ if dry_run => format!("Would {} {count}.", change.name()),
        Change::Cancel => format!("Cancelled {count}."),
        Change::Purge => format!("Purged {count}."),
        Change::Release => format!("Made {count} due now."),
        Change::Reschedule(due_ms) => format!("Moved {count} to {}.", clock::format(due_ms)),
    }
}

fn holds_back(status: &Status, filter: &Filter) -> bool {
    let fits = |wanted: &Option<String>, name: &str| {
        (wanted.as_deref()).is_none_or(|wanted| shown(wanted) == shown(name))
    };
    status.targets.iter().any(|target| {
        target.paused
            && target.overdue_ms > 0
            && fits(&filter.selection.vhost, &target.vhost)
            && fits(&filter.selection.exchange, &target.exchange)
    })
}
