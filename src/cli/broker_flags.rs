//! Declares the flags that say where the broker is and how to connect to it.

use std::path::PathBuf;

use crate::broker::{Endpoint, TlsFiles, Url};
use crate::reloaded_files::SecretFile;

#[derive(clap::Args)]
#[command(next_help_heading = "Broker")]
pub struct BrokerArgs {
    /// The broker. Repeat it, or separate URLs by commas, for the nodes of a cluster
    // The URL is parsed later, because clap would print an invalid value, including its password.
    #[arg(
        long,
        env = "XDELAY_AMQP_URL",
        hide_env_values = true,
        value_name = "URL",
        default_value = "amqp://guest:guest@127.0.0.1:5672/%2f"
    )]
    amqp_url: Vec<String>,

    /// A file with the URLs, one on a line, in place of --amqp-url. A new password in it needs no restart
    #[arg(long, env = "XDELAY_AMQP_URL_FILE", value_name = "FILE")]
    amqp_url_file: Option<PathBuf>,

    /// The authorities to trust for amqps, as PEM, in place of the system's
    #[arg(long, env = "XDELAY_AMQP_CA_FILE", value_name = "FILE")]
    amqp_ca_file: Option<PathBuf>,

    /// A client certificate for amqps, as PEM
    #[arg(
        long,
        env = "XDELAY_AMQP_CERT_FILE",
        value_name = "FILE",
        requires = "amqp_key_file"
    )]
    amqp_cert_file: Option<PathBuf>,

    /// The client certificate's key, as PEM
    #[arg(
        long,
        env = "XDELAY_AMQP_KEY_FILE",
        value_name = "FILE",
        requires = "amqp_cert_file"
    )]
    amqp_key_file: Option<PathBuf>,
}

impl BrokerArgs {
    pub fn endpoint(&self) -> anyhow::Result<Endpoint> {
        let files = TlsFiles {
            authority: self.amqp_ca_file.clone(),
            identity: self.amqp_cert_file.clone().zip(self.amqp_key_file.clone()),
        };
        match &self.amqp_url_file {
            Some(path) => Endpoint::from_file(&SecretFile::read(path)?, files),
            None => Endpoint::new(Url::parse_list(&self.amqp_url.join("\n"))?, files),
        }
    }
}
