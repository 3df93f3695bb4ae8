//! Declares and dispatches the commands that act on a running sidecar through its API.

mod backup;
mod change;
mod dead_letters;
mod filter_flags;
mod inspect;
mod policy;

use super::api_client::ClientArgs;
use super::terminal;
use crate::admin::change_pending::Change;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what is pending for each exchange, and whether it is on time
    Status(ClientArgs),
    /// List pending messages by due time
    List(inspect::ListArgs),
    /// Show one pending message in full
    Show(inspect::ShowArgs),
    /// Remove messages that are certain not to have been delivered
    Cancel(change::Args),
    /// Give messages another due time
    Reschedule(change::RescheduleArgs),
    /// Make messages due now
    Release(change::Args),
    /// Remove messages, also those that a failure has left in doubt
    Purge(change::Args),
    /// Hold back releases, to all exchanges or to one, until `resume`
    Pause(change::PauseArgs),
    /// End every pause, or that of one exchange
    Resume(change::PauseArgs),
    /// Set rates, quotas, retries and more for some exchanges or queues
    #[command(subcommand)]
    Policy(policy::Command),
    /// Look at the dead letters, or send them again
    #[command(subcommand)]
    Dead(dead_letters::Command),
    /// Write all pending messages as JSON Lines
    Export(backup::ExportArgs),
    /// Add the messages of an export, and pause releases
    Import(backup::ImportArgs),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let outcome = match command {
        Command::Status(args) => inspect::status(&args),
        Command::List(args) => inspect::list(args),
        Command::Show(args) => inspect::show(args),
        Command::Cancel(args) => change::run(args, Change::Cancel),
        Command::Reschedule(args) => change::reschedule(args),
        Command::Release(args) => change::run(args, Change::Release),
        Command::Purge(args) => change::run(args, Change::Purge),
        Command::Pause(args) => change::set_pause(args, "pause"),
        Command::Resume(args) => change::set_pause(args, "resume"),
        Command::Policy(command) => policy::run(command),
        Command::Dead(command) => dead_letters::run(command),
        Command::Export(args) => backup::export(args),
        Command::Import(args) => backup::import(args),
    };
    terminal::ignore_broken_pipe(outcome)
}
