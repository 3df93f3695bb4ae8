//! Parses the command line, and runs the command that it names.

mod admin;
mod api_client;
mod broker_flags;
mod common_flags;
mod completions;
mod doctor;
mod gateway_flags;
mod health;
mod help_examples;
mod management_flags;
mod migrate;
mod postgres_flags;
mod publish;
mod run;
mod salvage;
mod shim;
mod terminal;
mod token_flags;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Delayed and scheduled messages for RabbitMQ
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = help_examples::OVERVIEW, mut_subcommands = help_examples::add_examples)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the sidecar
    Run(Box<run::Args>),
    /// Publish one delayed message to the intake
    Publish(Box<publish::Args>),
    #[command(flatten)]
    Admin(Box<admin::Command>),
    /// Write an export from a data folder that will not open
    Salvage(salvage::Args),
    /// Check the broker, permissions, clock and disk, and say how to fix them
    Doctor(Box<doctor::Args>),
    /// Ask a running sidecar whether it works
    Health(health::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
    /// Build the RabbitMQ plugin that hands delayed messages to xdelay
    #[command(subcommand)]
    Shim(shim::Command),
    /// Leave the delayed-message plugin, with its pending messages
    #[command(subcommand)]
    Migrate(Box<migrate::Command>),
}

pub fn main() -> ExitCode {
    // Libraries that make their own TLS connections use the process-wide provider.
    let _ = crate::tls::tls_provider().install_default();
    let outcome = match Cli::parse().command {
        Command::Run(args) => block_on(run::run(*args)),
        Command::Publish(args) => block_on(publish::run(*args)),
        Command::Admin(command) => admin::run(*command),
        Command::Salvage(args) => salvage::run(args),
        Command::Doctor(args) => block_on(doctor::run(*args)),
        Command::Health(args) => health::run(args),
        Command::Completions(args) => completions::run(args, Cli::command()),
        Command::Shim(command) => shim::run(command),
        Command::Migrate(command) => migrate::run(*command),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(command);
    runtime.shutdown_background();
    outcome
}
