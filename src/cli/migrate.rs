//! Declares and runs the subcommands of `xdelay migrate`, whose logic is in [`crate::migrate`].

use std::io;

use anyhow::{Result, ensure};
use clap::builder::FalseyValueParser;

use super::api_client::{ApiClient, ClientArgs};
use super::common_flags::{FormatArgs, RabbitmqctlArgs, parse_name};
use super::terminal;
use crate::backup::Imported;
use crate::message::time::parse_duration_flag;
use crate::migrate::convert::{convert, run_flags};
use crate::migrate::definition_checks::Mirroring;
use crate::migrate::definitions::Definitions;
use crate::migrate::harmful_policies::{missing_exemptions, served_vhosts};
use crate::migrate::inventory::delayed_exchanges;
use crate::migrate::pending_messages;
use crate::migrate::plugin_status::{DisableCheck, PluginStatus};
use crate::migrate::report::Report;
use crate::migrate::swap::Plan;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the plugin's exchanges, and the bindings, policies and shovels that touch them
    Report {
        #[command(flatten)]
        source: DefinitionsArgs,
        #[command(flatten)]
        format: FormatArgs,
    },
    /// Print definitions that boot a broker without the plugin
    Convert {
        #[command(flatten)]
        source: DefinitionsArgs,
        /// What to do with policies that mirror classic queues
        #[arg(long, value_name = "CHOICE")]
        mirroring: Option<Mirroring>,
    },
    /// Make the plugin's exchanges ordinary ones on a live broker, keeping their bindings
    Swap(Swap),
    /// Move the messages that wait inside the plugin to xdelay, with their due times
    Pending(Pending),
    /// Print those messages for `xdelay import`, and leave them in the plugin
    Export(RabbitmqctlArgs),
    /// Say whether it is safe to disable the plugin, and fail if it is not
    Check {
        #[command(flatten)]
        broker: RabbitmqctlArgs,
        #[command(flatten)]
        format: FormatArgs,
    },
}

#[derive(clap::Args)]
pub struct DefinitionsArgs {
    /// A definitions file or a folder of them, - for standard input, or the management API as http://USER:PASSWORD@HOST:15672
    #[arg(env = "XDELAY_DEFINITIONS", hide_env_values = true)]
    definitions: String,
}

#[derive(clap::Args)]
pub struct Swap {
    #[command(flatten)]
    broker: RabbitmqctlArgs,

    /// Show the changes, and make none
    #[arg(long, env = "XDELAY_DRY_RUN", value_parser = FalseyValueParser::new())]
    dry_run: bool,

    /// Give the exchanges back to the plugin
    #[arg(long)]
    undo: bool,

    /// Only the exchanges in this vhost
    #[arg(long, value_name = "NAME", env = "XDELAY_ONLY_VHOST", value_parser = parse_name)]
    only_vhost: Option<String>,

    /// Only the exchanges of this name
    #[arg(long, value_name = "NAME", env = "XDELAY_ONLY_EXCHANGE", value_parser = parse_name)]
    only_exchange: Option<String>,

    /// How long the plugin must take no message before its exchanges are swapped
    #[arg(long, value_name = "DURATION", env = "XDELAY_WATCH", default_value = "10s", value_parser = parse_duration_flag)]
    watch: u64,

    /// Swap although messages still bypass the gateway: every consumer connects through it, and it holds them back
    #[arg(long)]
    consumers_on_gateway: bool,

    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Args)]
pub struct Pending {
    #[command(flatten)]
    broker: RabbitmqctlArgs,

    /// Leave the messages due within this time for the plugin to deliver
    #[arg(long, value_name = "DURATION", env = "XDELAY_MARGIN", default_value = "1m", value_parser = parse_duration_flag)]
    margin: u64,

    #[command(flatten)]
    client: ClientArgs,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Report { source, format } => {
            let exchanges = delayed_exchanges(&Definitions::load(&source.definitions)?)?;
            terminal::report(format.json, &Report { exchanges })
        }
        Command::Convert { source, mirroring } => {
            let mut definitions = Definitions::load(&source.definitions)?;
            let notes = convert(&mut definitions, mirroring)?;
            let exchanges = delayed_exchanges(&definitions)?;
            terminal::write(serde_json::to_string_pretty(&definitions)? + "\n")?;
            let flags = run_flags(&exchanges);
            eprint!("{}", Report { exchanges });
            notes.iter().for_each(|note| eprintln!("{note}"));
            if !flags.is_empty() {
                eprintln!("With these definitions, give `xdelay run`: {flags}");
            }
            Ok(())
        }
        Command::Swap(swap) => swap.run(),
        Command::Pending(pending) => pending.run(),
        Command::Export(broker) => pending_messages::export(&broker.rabbitmqctl, &mut io::stdout()),
        Command::Check { broker, format } => {
            let check = DisableCheck::new(PluginStatus::read(&broker.rabbitmqctl)?)?;
            terminal::report(format.json, &check)?;
            ensure!(check.safe, "it is not safe to disable the plugin");
            Ok(())
        }
    }
}

impl Swap {
    fn run(self) -> Result<()> {
        // XDELAY_UNDO is refused and not ignored, because a script that sets it means to swap the
        // other way.
        ensure!(
            self.undo || std::env::var_os("XDELAY_UNDO").is_none_or(|it| it.is_empty()),
            "XDELAY_UNDO is not read: give --undo, or unset it"
        );
        let broker = &self.broker.rabbitmqctl;
        let status = PluginStatus::read(broker)?;
        let mut exchanges = delayed_exchanges(&status.definitions)?;
        let allows = |only: &Option<String>, name: &str| only.as_ref().is_none_or(|it| it == name);
        exchanges.retain(|exchange| {
            allows(&self.only_vhost, &exchange.vhost) && allows(&self.only_exchange, &exchange.name)
        });
        ensure!(!exchanges.is_empty(), "found no delayed exchange to swap");

        let plan = match self.undo {
            true => Plan::undo(&exchanges, &status.nodes),
            false => {
                let mut vhosts = served_vhosts(&status.definitions, &exchanges);
                if self.only_vhost.is_some() || self.only_exchange.is_some() {
                    vhosts.retain(|vhost| exchanges.iter().any(|it| it.vhost == *vhost));
                }
                let exempt = missing_exemptions(&status.definitions, &exchanges, vhosts);
                Plan::forward(&exchanges, exempt, self.consumers_on_gateway)
            }
        };
        terminal::report(self.client.format.json, &plan)?;
        ensure!(plan.obstacles.is_empty(), "nothing was changed");

        if self.dry_run {
            eprintln!("This was a dry run: nothing was changed.");
            return Ok(());
        } else if self.undo {
            plan.apply_undo(broker)?;
        } else {
            import(
                &self.client.connect()?,
                &pending_messages::export_head(&exchanges),
            )?;
            plan.apply(broker, (!self.consumers_on_gateway).then_some(self.watch))?;
        }
        eprintln!("Done.");
        Ok(())
    }
}

impl Pending {
    fn run(self) -> Result<()> {
        let broker = &self.broker.rabbitmqctl;
        let client = self.client.connect()?;
        let status = PluginStatus::read(broker)?;
        let progress = terminal::message_progress(status.pending());
        let moved = pending_messages::move_to_sidecar(broker, &status, self.margin, |export| {
            let imported = import(&client, export)?;
            progress.inc(imported.messages);
            Ok(imported)
        })?;
        drop(progress);
        terminal::report(self.client.format.json, &moved)
    }
}

/// Imports without pausing releases. Unlike a backup, the plugin holds no message that was already
/// delivered.
fn import(client: &ApiClient, mut export: &[u8]) -> Result<Imported> {
    let imported: Imported = client.upload("import", &[("pause", "false".into())], &mut export)?;
    terminal::warn(&imported.warnings);
    Ok(imported)
}
