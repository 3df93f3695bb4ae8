//! Declares the flags that name the PostgreSQL database for a shared store.

use std::path::PathBuf;

use anyhow::Context;

use crate::reloaded_files::SecretFile;
use crate::store::postgres::Address;

#[derive(clap::Args)]
#[command(next_help_heading = "Several instances")]
pub struct PostgresArgs {
    /// Keep the store in this database, which other instances may share, and not in --data-dir
    // The URL is parsed later, because clap would print an invalid value, including its password.
    #[arg(
        long,
        env = "XDELAY_POSTGRES_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    postgres_url: Option<String>,

    /// A file with the URL, in place of --postgres-url. A new password in it needs no restart
    #[arg(long, env = "XDELAY_POSTGRES_URL_FILE", value_name = "FILE")]
    postgres_url_file: Option<PathBuf>,
}

impl PostgresArgs {
    /// Returns the database's address, if one is given. An empty URL is an error, so that an unset
    /// shell variable cannot silently give one instance a store of its own.
    pub fn address(&self) -> anyhow::Result<Option<Address>> {
        let address = match &self.postgres_url_file {
            Some(path) => Address::from_file(&SecretFile::read(path)?).map(Some),
            None => self.postgres_url.as_deref().map(Address::parse).transpose(),
        };
        address.context("--postgres-url is not usable")
    }
}
