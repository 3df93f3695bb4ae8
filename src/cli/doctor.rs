//! `xdelay doctor` reports what would stop `xdelay run` with the same flags, and how to fix it.

use anyhow::ensure;
use itertools::Itertools;

use super::common_flags::{FormatArgs, parse_name};
use super::{run, terminal};
use crate::doctor::{Level, Report, Requirements};
use crate::migrate::definitions::Definitions;

#[derive(clap::Args)]
#[command(after_help = "\
It takes the flags and variables of `xdelay run`, changes nothing, and exits with 1 if a check fails.

Examples:
  xdelay doctor --amqp-url amqp://xdelay:secret@rabbit:5672/%2f --exchange orders
  xdelay doctor --definitions definitions.json
  docker compose exec xdelay xdelay doctor")]
#[group(skip)]
pub struct Args {
    /// A target exchange that the sidecar must be able to release to, or amq.default. Repeatable
    #[arg(long, env = "XDELAY_EXCHANGE", value_name = "NAME", value_delimiter = ',', value_parser = parse_name)]
    exchange: Vec<String>,

    /// The broker's definitions, in which to check its policies: a file, a folder, - for standard input, or the management API as http://USER:PASSWORD@HOST:15672
    #[arg(
        long,
        env = "XDELAY_DEFINITIONS",
        hide_env_values = true,
        value_name = "SOURCE"
    )]
    definitions: Option<String>,

    #[command(flatten)]
    format: FormatArgs,

    #[command(flatten)]
    run: run::Args,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let endpoint = args.run.broker.endpoint()?;
    let source = args.definitions.filter(|it| !it.trim().is_empty());
    let load = move || source.as_deref().map(Definitions::load).transpose();
    let mut definitions = tokio::task::spawn_blocking(load).await??;
    let vhosts = args.run.vhosts(&endpoint);
    let exchanges = args.exchange.into_iter().map(|name| match &*name {
        "amq.default" => String::new(),
        _ => name,
    });
    let mut requirements = Requirements {
        vhosts: vhosts.iter().map(|it| it.to_string()).collect(),
        exchanges: exchanges.unique().collect(),
        fronts: args.run.front,
        has_intake: !args.run.no_intake,
        uses_canary: definitions.is_none(),
    };
    let mut report = Report::default();
    if let Some(api) = args.run.management.api(&endpoint)? {
        let listed = report.check_management(&api, &endpoint, &mut requirements);
        definitions = definitions.or(listed.await);
        requirements.uses_canary = definitions.is_none();
    }
    report.check_broker(&endpoint, &requirements).await;
    if let Some(definitions) = &definitions {
        report.check_policies(definitions, &requirements)?;
    }
    let (database, gateway) = (
        args.run.postgres.address()?,
        args.run.gateway.address_without_tls(),
    );
    report.check_exposure(&args.run.http_listen, gateway, database.as_ref());
    match database {
        Some(address) => report.check_database(&address).await,
        None => report.check_disk(&args.run.data_dir.path),
    }
    terminal::ignore_broken_pipe(terminal::report(args.format.json, &report))?;
    let failed = report.count(Level::Fail);
    ensure!(failed == 0, "{failed} of the checks failed");
    Ok(())
}
