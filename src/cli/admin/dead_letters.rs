//! Implements `xdelay dead list` and `xdelay dead replay`.

use anyhow::{Context, Result, ensure};

use super::filter_flags::{FilterArgs, ScopeArgs};
use super::inspect::print_content;
use crate::admin::dead::{DeadLetter, DeadListing, ReplayReport, ScanReport};
use crate::admin::filter::{DeadFilter, parse_reason, shown};
use crate::cli::api_client::ClientArgs;
use crate::cli::terminal::{self, line, messages, table, with_head};
use crate::message::Reason;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List dead letters, or show the one with this receipt in full
    List {
        /// The most to list
        #[arg(long, env = "XDELAY_LIMIT", value_name = "COUNT", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,

        #[command(flatten)]
        choice: DeadLetterArgs,
    },
    /// Send dead letters to their targets again
    Replay {
        #[command(flatten)]
        scope: ScopeArgs,

        #[command(flatten)]
        choice: DeadLetterArgs,
    },
}

#[derive(clap::Args)]
pub struct DeadLetterArgs {
    #[command(flatten)]
    client: ClientArgs,

    #[command(flatten)]
    filter: FilterArgs,

    /// Only with this x-delayed-reason, such as unroutable
    #[arg(long, env = "XDELAY_FILTER_REASON", value_parser = parse_reason, help_heading = "Filters")]
    reason: Option<Reason>,
}

pub fn run(command: Command) -> Result<()> {
    let scan_report = match command {
        Command::List { limit, choice } => list(choice, limit)?,
        Command::Replay { scope, choice } => replay(choice, &scope)?,
    };
    let problems = terminal::escape_controls(&scan_report.problems.join("; "));
    ensure!(
        problems.is_empty(),
        "not every vhost could be read: {problems}"
    );
    Ok(())
}

impl DeadLetterArgs {
    fn split(self) -> (ClientArgs, DeadFilter) {
        let (common, reason) = (self.filter.into(), self.reason);
        (self.client, DeadFilter { common, reason })
    }
}

fn list(choice: DeadLetterArgs, limit: u32) -> Result<ScanReport> {
    let (args, filter) = choice.split();
    let mut query = filter.parameters();
    query.push(("limit", limit.to_string()));
    let progress = terminal::progress("{spinner} reading the dead letters, {elapsed}", None);
    let listing: DeadListing = args.connect()?.get("dead", &query)?;
    drop(progress);
    if args.format.json {
        terminal::json(&listing)?;
    } else if listing.messages.is_empty() {
        line("No dead letter matches.")?;
    } else {
        let head = [
            "DUE",
            "VHOST",
            "EXCHANGE",
            "ROUTING KEY",
            "ID",
            "REASON",
            "RECEIPT",
            "ERROR",
        ];
        table(with_head(head, listing.messages.iter().map(row)))?;
        let count = listing.messages.len();
        match listing.messages.into_iter().find_map(|it| it.content) {
            Some(content) => print_content(content)?,
            None => line(format!(
                "{count} of {} in the dead letters.",
                listing.scan_report.total
            ))?,
        }
    }
    Ok(listing.scan_report)
}

fn row(letter: &DeadLetter) -> [String; 8] {
    let given = |field: &Option<String>| field.clone().unwrap_or("-".into());
    [
        given(&letter.due),
        letter.vhost.clone(),
        shown(&letter.exchange),
        letter.routing_key.clone(),
        given(&letter.id),
        letter.reason.clone(),
        given(&letter.receipt),
        letter.error.clone(),
    ]
}

fn replay(choice: DeadLetterArgs, scope: &ScopeArgs) -> Result<ScanReport> {
    let (args, filter) = choice.split();
    scope.check(&filter.common, "replay every dead letter")?;
    let client = args.connect()?;
    let query = |dry_run| [&filter.parameters()[..], &scope.parameters(dry_run)].concat();
    let mut dry_run = scope.dry_run;
    if scope.needs_confirmation(&filter.common) {
        let counted: ReplayReport = client.post("dead/replay", &query(true))?;
        match counted.replayed {
            0 => dry_run = true,
            count => terminal::confirm(&format!("Replay {}?", messages(count)))?,
        }
    }
    let query = query(dry_run);
    let progress = terminal::progress("{spinner} {human_pos} replayed, {elapsed}", None);
    let mut report: ReplayReport = client.post("dead/replay", &query)?;
    // A replayed message that fails again joins the end of the queue, so the loop is bounded by the
    // initial count.
    let total = report.scan_report.total;
    while report.scan_report.more && report.replayed + report.skipped < total {
        progress.set_position(report.replayed);
        let (done, left) = (report.replayed, total - report.replayed - report.skipped);
        let query = [&query[..], &[("limit", left.to_string())]].concat();
        let step = client.post("dead/replay", &query);
        report = step.with_context(|| format!("stopped after {}", messages(done)))?;
        report.replayed += done;
    }
    drop(progress);
    (report.scan_report.total, report.scan_report.more) = (total, false);
    if args.format.json {
        terminal::json(&report)?;
    } else {
        let verb = if scope.dry_run {
            "Would replay"
        } else {
            "Replayed"
        };
        line(format!("{verb} {}.", messages(report.replayed)))?;
    }
    let causes = terminal::escape_controls(&Vec::from_iter(report.causes).join("; "));
    let left = messages(report.skipped);
    ensure!(report.skipped == 0, "{left} cannot be replayed: {causes}");
    let named = filter.common.names_messages();
    ensure!(!named || report.replayed > 0, "no dead letter matches");
    Ok(report.scan_report)
}
