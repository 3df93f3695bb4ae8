//! Declares and runs `xdelay shim`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::common_flags::RabbitmqctlArgs;
use crate::rabbitmqctl::Rabbitmqctl;
use crate::shim::package::{self, FILE_NAME};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Compile the plugin, with the erl on the PATH or else through rabbitmqctl
    Build {
        /// The folder to write the plugin's .ez file to, such as RabbitMQ's plugins folder
        #[arg(long, value_name = "DIR", default_value = ".")]
        output: PathBuf,
        #[command(flatten)]
        broker: RabbitmqctlArgs,
    },
}

pub fn run(command: Command) -> Result<()> {
    let Command::Build { output, broker } = command;
    let archive = match Rabbitmqctl::local_erlang() {
        Some(erlang) => package::build(&erlang).context(
            "cannot compile the shim with the erl on the PATH, which needs Erlang's compiler",
        )?,
        None => package::build(&broker.rabbitmqctl)
            .context("there is no erl on the PATH, and the broker did not compile the shim")?,
    };
    let file = output.join(FILE_NAME);
    std::fs::create_dir_all(&output)
        .and_then(|()| std::fs::write(&file, archive))
        .with_context(|| format!("cannot write {}", file.display()))?;
    println!("{}", file.display());
    Ok(())
}
