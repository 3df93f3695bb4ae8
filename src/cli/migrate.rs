//! Declares and runs the subcommands of `xdelay migrate`, whose logic is in [`crate::migrate`].

use std::io;

use anyhow::{Context, Result, ensure};
use clap::builder::FalseyValueParser;

use super::api_client::{ApiClient, ClientArgs};
use super::common_flags::{FormatArgs, RabbitmqctlArgs, parse_name};
use super::terminal;
use crate::backup::Imported;
use crate::message::time::parse_duration_flag;
use crate::migrate::change_over;
use crate::migrate::convert::{convert, convert_for_shim, run_flags};
use crate::migrate::definition_checks::Mirroring;
use crate::migrate::definitions::Definitions;
use crate::migrate::harmful_policies::{missing_exemptions, served_vhosts};
use crate::migrate::inventory::delayed_exchanges;
use crate::migrate::pending_messages::{self, Moved};
use crate::migrate::plugin_status::{DisableCheck, PluginStatus};
use crate::migrate::report::Report;
use crate::migrate::swap::Plan;
use crate::rabbitmqctl::Rabbitmqctl;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Replace the plugin with the shim on a live broker, and move its pending messages to xdelay
    Shim(Shim),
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
        /// For a broker with the shim: make swapped exchanges x-delayed-message again
        #[arg(long)]
        shim: bool,
    },
    /// To use no plugin at all: make the plugin's exchanges ordinary ones, keeping their bindings
    Swap(Swap),
    /// Move the messages that wait inside the plugin to xdelay, with their due times
    Pending(Pending),
    /// Print those messages for `xdelay import`, and leave them in the plugin
    Export(RabbitmqctlArgs),
    /// Say whether the shim has replaced the plugin or it is safe to disable it, and fail if not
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
pub struct DirectionArgs {
    /// Show the changes, and make none
    #[arg(long, env = "XDELAY_DRY_RUN", value_parser = FalseyValueParser::new())]
    dry_run: bool,

    /// Give the exchanges back to the plugin
    #[arg(long)]
    undo: bool,
}

#[derive(clap::Args)]
pub struct Shim {
    #[command(flatten)]
    broker: RabbitmqctlArgs,

    #[command(flatten)]
    direction: DirectionArgs,

    /// Leave the messages due within this time for the plugin to deliver, and wait for them
    #[arg(long, value_name = "DURATION", env = "XDELAY_MARGIN", default_value = "20s", value_parser = parse_duration_flag)]
    margin: u64,

    /// Go on although pending messages have headers named x-delay-*: no publisher sends them any more
    #[arg(long)]
    headers_renamed: bool,

    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Args)]
pub struct Swap {
    #[command(flatten)]
    broker: RabbitmqctlArgs,

    #[command(flatten)]
    direction: DirectionArgs,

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
        Command::Convert {
            source,
            mirroring,
            shim,
        } => {
            let mut definitions = Definitions::load(&source.definitions)?;
            let notes = match shim {
                true => convert_for_shim(&mut definitions, mirroring)?,
                false => convert(&mut definitions, mirroring)?,
            };
            let exchanges = delayed_exchanges(&definitions)?;
            terminal::write(serde_json::to_string_pretty(&definitions)? + "\n")?;
            let flags = run_flags(&exchanges);
            if !shim {
                eprint!("{}", Report { exchanges });
            }
            notes.iter().for_each(|note| eprintln!("{note}"));
            if !shim && !flags.is_empty() {
                eprintln!(
                    "These definitions are for a broker with no plugin. For the shim, add --shim."
                );
                eprintln!("With these definitions, give `xdelay run`: {flags}");
            }
            Ok(())
        }
        Command::Shim(shim) => shim.run(),
        Command::Swap(swap) => swap.run(),
        Command::Pending(pending) => pending.run(),
        Command::Export(broker) => pending_messages::export(&broker.rabbitmqctl, &mut io::stdout()),
        Command::Check { broker, format } => {
            let check = DisableCheck::new(PluginStatus::read(&broker.rabbitmqctl)?)?;
            terminal::report(format.json, &check)?;
            ensure!(
                check.safe,
                "the broker cannot do without the old plugin yet"
            );
            Ok(())
        }
    }
}

impl DirectionArgs {
    /// XDELAY_UNDO is refused and not ignored, because a script that sets it means to go the other
    /// way.
    fn is_undo(&self) -> Result<bool> {
        ensure!(
            self.undo || std::env::var_os("XDELAY_UNDO").is_none_or(|it| it.is_empty()),
            "XDELAY_UNDO is not read: give --undo, or unset it"
        );
        Ok(self.undo)
    }

    /// Returns true if a plan with these obstacles is to be applied.
    fn may_apply(&self, obstacles: &[String]) -> Result<bool> {
        ensure!(obstacles.is_empty(), "nothing was changed");
        if self.dry_run {
            eprintln!("This was a dry run: nothing was changed.");
        }
        Ok(!self.dry_run)
    }
}

impl Shim {
    fn run(self) -> Result<()> {
        if self.direction.is_undo()? {
            return self.undo();
        }
        let (broker, json) = (&self.broker.rabbitmqctl, self.client.format.json);
        let reach = || -> Result<_> {
            let client = self.client.connect()?;
            Ok((client.get("status", &[])?, client))
        };
        let (sidecar, client) =
            reach().context("xdelay has to run first, so nothing was changed")?;
        let status = PluginStatus::read(broker)?;
        let plan = change_over::Plan::forward(broker, &status, &sidecar, self.headers_renamed)?;
        terminal::report(json, &plan)?;
        if !self.direction.may_apply(&plan.obstacles)? {
            return Ok(());
        }
        let apply = || {
            plan.give_type_to_shim(broker)?;
            eprintln!("The shim has the type on every node.");
            let moved = move_pending(broker, &client, self.margin)?;
            terminal::report(json, &moved)?;
            plan.finish(broker)?;
            DisableCheck::new(PluginStatus::read(broker)?)
        };
        let check = apply().context(
            "the change stopped, and the broker still delays correctly; run this again, or add --undo",
        )?;
        terminal::report(json, &check)?;
        ensure!(check.safe, "the shim serves, but the steps above are left");
        eprintln!(
            "If an image or a configuration tool sets the nodes' plugins, make the same change there."
        );
        Ok(())
    }

    /// An undo does not need the sidecar, whose failure may be the reason for it.
    fn undo(self) -> Result<()> {
        let broker = &self.broker.rabbitmqctl;
        let plan = change_over::Plan::undo(&PluginStatus::read(broker)?);
        terminal::report(self.client.format.json, &plan)?;
        if self.direction.may_apply(&plan.obstacles)? {
            change_over::undo(broker).context("the undo stopped; run it again")?;
            let is_done = PluginStatus::read(broker)?.has_old_type();
            ensure!(is_done, "a node still uses the shim; run this again");
            eprintln!("The old plugin has the type on every node.");
        }
        Ok(())
    }
}

impl Swap {
    fn run(self) -> Result<()> {
        let is_undo = self.direction.is_undo()?;
        let broker = &self.broker.rabbitmqctl;
        let status = PluginStatus::read(broker)?;
        let mut exchanges = delayed_exchanges(&status.definitions)?;
        let allows = |only: &Option<String>, name: &str| only.as_ref().is_none_or(|it| it == name);
        exchanges.retain(|exchange| {
            allows(&self.only_vhost, &exchange.vhost) && allows(&self.only_exchange, &exchange.name)
        });
        ensure!(!exchanges.is_empty(), "found no delayed exchange to swap");
        // The watch sees only what the old plugin takes.
        ensure!(
            is_undo || self.consumers_on_gateway || !status.has_shim_type(),
            "the shim serves these exchanges, so they need no swap. To leave the shim, move every \
             client to the gateway and add --consumers-on-gateway"
        );

        let plan = match is_undo {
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
        if !self.direction.may_apply(&plan.obstacles)? {
            return Ok(());
        } else if is_undo {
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
        let client = self.client.connect()?;
        let moved = move_pending(&self.broker.rabbitmqctl, &client, self.margin)?;
        terminal::report(self.client.format.json, &moved)
    }
}

fn move_pending(broker: &Rabbitmqctl, client: &ApiClient, margin_ms: u64) -> Result<Moved> {
    let status = PluginStatus::read(broker)?;
    let progress = terminal::message_progress(status.pending());
    pending_messages::move_to_sidecar(broker, &status, margin_ms, |export| {
        let imported = import(client, export)?;
        progress.inc(imported.messages);
        Ok(imported)
    })
}

/// Imports without pausing releases. Unlike a backup, the plugin holds no message that was already
/// delivered.
fn import(client: &ApiClient, mut export: &[u8]) -> Result<Imported> {
    let imported: Imported = client.upload("import", &[("pause", "false".into())], &mut export)?;
    terminal::warn(&imported.warnings);
    Ok(imported)
}
