//! The benchmark compares xdelay with the other ways to delay a message, on one machine.
//!
//! `scripts/bench` builds and runs it. `docs/performance.md` has the method and the figures.

mod consumer;
mod contender;
mod environment;
mod http_posts;
mod message_template;
mod operator_tasks;
mod plot;
mod publisher;
mod report;
mod resource_usage;
mod routing;
mod single_run;
mod store_alone;
#[path = "../tests/support/mod.rs"]
mod support;
mod workloads;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use contender::Contender;
use environment::Environment;
use report::{Outcome, Table};
use workloads::Row;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs each contender on each row in turn, and prints medians, ranges and ratios as Markdown
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench", after_help = workloads::help())]
struct Args {
    /// Rows, or groups of rows
    #[arg(value_name = "ROW", default_value = "main")]
    rows: Vec<String>,

    /// Who runs, in place of each row's own choice
    #[arg(long, short, value_name = "LIST", value_delimiter = ',')]
    contenders: Vec<Contender>,

    /// How often each contender runs each row
    #[arg(long, short, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,

    /// The most messages in a run, in place of the row's own
    #[arg(long, short, value_name = "COUNT")]
    messages: Option<u64>,

    /// The longest that a run publishes, in place of the row's own
    #[arg(long, short)]
    seconds: Option<f64>,

    /// Messages that xdelay holds before a run starts, in place of the row's own
    #[arg(long, short, value_name = "COUNT")]
    backlog: Option<u64>,

    /// Draw the lateness of the last paced row into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,

    #[command(flatten)]
    environment: environment::Options,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    let rows = workloads::select(&args.rows)?;
    let environment = Environment::new(args.environment.clone()).await?;
    let mut wrong_messages = 0;
    for mut row in rows {
        row.messages = args.messages.unwrap_or(row.messages);
        row.seconds = args.seconds.unwrap_or(row.seconds);
        row.backlog = args.backlog.unwrap_or(row.backlog);
        if row.follow_up == workloads::FollowUp::Operate {
            let table = operator_tasks::run(&environment, &row).await?;
            println!("### {}: {}\n\n{table}", row.name, row.about);
            continue;
        }
        let table = compare(&args, &environment, &row).await?;
        println!("### {}: {}\n\n{table}", row.name, row.about);
        if let (Some(path), Some(_)) = (&args.plot, row.rate) {
            std::fs::write(path, plot::lateness(&table))?;
        }
        wrong_messages += table.wrong_messages_of_xdelay();
    }
    ensure!(
        wrong_messages == 0,
        "xdelay got {wrong_messages} messages wrong"
    );
    Ok(())
}

async fn compare(args: &Args, environment: &Environment, row: &Row) -> Result<Table> {
    let contenders = match &args.contenders[..] {
        [] => row.contenders,
        chosen => chosen,
    };
    let mut table = Table::default();
    for _ in 0..args.runs {
        for &contender in contenders.iter().filter(|it| environment.admits(**it)) {
            let outcome: Result<Outcome> = match contender {
                Contender::Store => store_alone::run(row).await,
                Contender::Http => http_posts::run(environment, row).await,
                Contender::Schedules | Contender::Policies => {
                    let row = Row {
                        repeats: contender == Contender::Schedules,
                        policies: if contender == Contender::Policies {
                            1000
                        } else {
                            0
                        },
                        ..row.clone()
                    };
                    single_run::run(environment, &row, Contender::Gateway).await
                }
                _ => single_run::run(environment, row, contender).await,
            };
            let outcome = outcome.with_context(|| format!("{} by {contender}", row.name))?;
            eprintln!("{} by {contender}: {outcome}", row.name);
            table.add(contender, outcome);
        }
    }
    Ok(table)
}
