//! Declares the flags and value parsers that several commands have in common.

use std::path::PathBuf;

use crate::rabbitmqctl::Rabbitmqctl;

#[derive(clap::Args)]
pub struct DataDirArgs {
    // Each command supplies its own help for this flag, with `mut_arg`.
    #[arg(
        id = "data_dir",
        long = "data-dir",
        env = "XDELAY_DATA_DIR",
        value_name = "DIR",
        default_value = "./xdelay-data"
    )]
    pub path: PathBuf,
}

#[derive(clap::Args)]
pub struct FormatArgs {
    /// Print JSON
    #[arg(long, env = "XDELAY_JSON", value_parser = clap::builder::FalseyValueParser::new())]
    pub json: bool,
}

/// Parses the name of a vhost, an exchange or a queue.
pub fn parse_name(text: &str) -> Result<String, &'static str> {
    crate::admin::filter::parse_name(text.trim())
}

#[derive(clap::Args)]
pub struct RabbitmqctlArgs {
    /// How to run rabbitmqctl for any one node, such as 'docker exec -i rabbit rabbitmqctl'
    #[arg(
        long,
        value_name = "COMMAND",
        env = "XDELAY_RABBITMQCTL",
        hide_env_values = true,
        default_value = "rabbitmqctl"
    )]
    pub rabbitmqctl: Rabbitmqctl,
}
