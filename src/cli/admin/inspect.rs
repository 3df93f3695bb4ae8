//! Implements the commands that only read from a sidecar: `status`, `list` and `show`.

use std::io::{self, Write};

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use indicatif::HumanCount;
use itertools::Itertools;

use super::filter_flags::FilterArgs;
use crate::admin::filter::{Filter, shown};
use crate::admin::status::Status;
use crate::admin::view::{Content, Detail, Listing, Summary, format_duration, relative};
use crate::cli::api_client::{ApiClient, ClientArgs};
use crate::cli::terminal::{self, line, table, with_head};

#[derive(clap::Args)]
pub struct ListArgs {
    /// The most messages to list
    #[arg(long, env = "XDELAY_LIMIT", value_name = "COUNT", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,

    /// Go on where an earlier list ended
    #[arg(long, env = "XDELAY_CURSOR")]
    cursor: Option<String>,

    #[command(flatten)]
    client: ClientArgs,

    #[command(flatten)]
    filter: FilterArgs,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  xdelay show RECEIPT\n  xdelay show --id order-42")]
pub struct ShowArgs {
    #[command(flatten)]
    client: ClientArgs,

    #[command(flatten)]
    filter: FilterArgs,
}

pub fn status(args: &ClientArgs) -> Result<()> {
    let status: Status = args.connect()?.get("status", &[])?;
    if args.format.json {
        return terminal::json(&status);
    }
    let readiness = if status.ready { "ready" } else { "not ready" };
    line(format!("xdelay {} is {readiness}", status.version))?;
    for problem in &status.problems {
        line(format!("  {problem}"))?;
    }
    if status.damaged_messages > 0 {
        line(format!(
            "Damage on the disk has cost {}. `damaged` in the data folder has the list.",
            terminal::messages(status.damaged_messages)
        ))?;
    }
    if status.paused {
        line("All releases are paused. `xdelay resume` ends that.")?;
    }
    line(format!(
        "{} pending ({}), {} on disk, {} in the dead letters",
        terminal::messages(status.pending_messages),
        ByteSize(status.pending_bytes),
        ByteSize(status.store_bytes),
        HumanCount(status.dead_letters),
    ))?;
    if status.targets.is_empty() {
        return Ok(());
    }
    line("")?;
    let head = [
        "VHOST", "EXCHANGE", "PENDING", "SIZE", "NEXT DUE", "POLICY", "STATE",
    ];
    let rows = status.targets.iter().map(|target| {
        [
            target.vhost.clone(),
            shown(&target.exchange),
            HumanCount(target.pending_messages).to_string(),
            ByteSize(target.pending_bytes).to_string(),
            target.first_due.as_deref().map_or("-".into(), relative),
            match &*target.policies {
                [] => "-".into(),
                names => names.join(","),
            },
            match target.overdue_ms {
                _ if target.paused => "paused".into(),
                _ if target.failing => "failing".into(),
                _ if target.quota_full => "quota full".into(),
                0..1000 => "on time".into(),
                late_ms => format!("{} behind", format_duration(late_ms)),
            },
        ]
    });
    table(with_head(head, rows))?;
    for target in &status.targets {
        if let Some(error) = &target.error {
            let (exchange, vhost) = (shown(&target.exchange), &target.vhost);
            line(format!(
                "Releases to {exchange} in the vhost {vhost} fail: {error}"
            ))?;
        }
    }
    Ok(())
}

pub fn list(args: ListArgs) -> Result<()> {
    let (client, filter) = (args.client.connect()?, args.filter.into());
    let listing = fetch_pages(&client, &filter, args.cursor, args.limit as usize)?;
    if args.client.format.json {
        return terminal::json(&listing);
    } else if listing.messages.is_empty() {
        return line("No pending message matches.");
    }
    let head = [
        "DUE",
        "VHOST",
        "EXCHANGE",
        "ROUTING KEY",
        "ID",
        "STATE",
        "RECEIPT",
    ];
    let schedules = Vec::from_iter(listing.messages.iter().filter_map(|message| {
        let next_runs = message.next_runs.iter().take(3).join(" ");
        Some([message.id.clone()?, message.rule_in_zone()?, next_runs])
    }));
    let rows = listing.messages.into_iter().map(|message| {
        [
            message.due,
            message.vhost,
            shown(&message.exchange),
            message.routing_key,
            message.id.unwrap_or("-".into()),
            message.state.as_str().into(),
            message.receipt,
        ]
    });
    table(with_head(head, rows))?;
    if !schedules.is_empty() {
        line("")?;
        table(with_head(
            ["SCHEDULE", "REPEATS", "NEXT RUNS"],
            schedules.into_iter(),
        ))?;
    }
    if let Some(cursor) = listing.next {
        writeln!(
            io::stderr(),
            "For more, raise --limit or add --cursor {cursor}"
        )?;
    }
    Ok(())
}

pub fn show(args: ShowArgs) -> Result<()> {
    let filter = Filter::from(args.filter);
    ensure!(filter != Filter::default(), "give a receipt, or --id");
    let client = args.client.connect()?;
    let detail: Detail = match &*fetch_pages(&client, &filter, None, 2)?.messages {
        [] => bail!("no pending message matches"),
        [only] => client.get(&format!("messages/{}", only.receipt), &[])?,
        _ => bail!("several messages match: `xdelay list` with these filters gives their receipts"),
    };
    if args.client.format.json {
        return terminal::json(&detail);
    }
    print_summary(detail.summary)?;
    print_content(detail.content)
}

/// Fetches one page after another, until it has `limit` messages or the pages end.
fn fetch_pages(
    client: &ApiClient,
    filter: &Filter,
    mut next: Option<String>,
    limit: usize,
) -> Result<Listing> {
    let progress = terminal::progress("{spinner} {human_pos} found", None);
    let mut messages = Vec::new();
    loop {
        let mut query = filter.parameters();
        query.push(("limit", (limit - messages.len()).to_string()));
        query.extend(next.map(|cursor| ("cursor", cursor)));
        let page: Listing = client.get("messages", &query)?;
        progress.inc(page.messages.len() as u64);
        messages.extend(page.messages);
        next = page.next;
        if next.is_none() || messages.len() >= limit {
            return Ok(Listing { messages, next });
        }
    }
}

fn print_summary(message: Summary) -> Result<()> {
    let due = format!("{} ({})", message.due, relative(&message.due));
    let (rule, run) = (message.rule_in_zone(), message.run_with_limits());
    let failure = message
        .reason
        .zip(message.error)
        .map(|(reason, error)| format!("{reason}: {error} ({} failed)", message.failed_attempts));
    let fields = [
        ("receipt", Some(message.receipt)),
        ("id", message.id),
        ("group", message.group),
        ("vhost", Some(message.vhost)),
        ("exchange", Some(shown(&message.exchange))),
        ("queue", message.queue),
        ("routing key", Some(message.routing_key)),
        ("due", Some(due)),
        ("repeats", rule),
        ("run", run),
        ("if missed", message.missed.map(|it| it.as_str().into())),
        (
            "next runs",
            message.repeat.map(|_| message.next_runs.join(" ")),
        ),
        ("state", Some(message.state.as_str().into())),
        ("last release", failure),
    ];
    table(
        fields
            .into_iter()
            .filter_map(|(name, value)| Some([name.into(), value?])),
    )
}

pub fn print_content(content: Content) -> Result<()> {
    for (title, fields) in [
        ("Properties", content.properties),
        ("Headers", content.headers),
    ] {
        if !fields.is_empty() {
            line("")?;
            line(title)?;
            table(
                fields
                    .iter()
                    .map(|(name, value)| [format!("  {name}"), value.to_string()]),
            )?;
        }
    }
    line("")?;
    line(content.body.as_ref().map_or("Body, as base64", |_| "Body"))?;
    let body = content.body.or(content.body_base64).unwrap_or_default();
    body.lines().try_for_each(line)
}
