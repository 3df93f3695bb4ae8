//! Declares the flags for RabbitMQ's management API.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use crate::broker::Endpoint;
use crate::management::api::Api;
use crate::management::state::Management;
use crate::message::time::parse_duration_flag;

const INTERVAL_MIN_MS: u64 = 1000;

#[derive(clap::Args)]
#[command(next_help_heading = "Management API")]
pub struct ManagementArgs {
    /// Where to find vhosts, harmful policies and exchanges that carry x-delayed-type, such as http://rabbit:15672. With no login in it, that of --amqp-url is used [default: off]
    // The URL is parsed later, because clap would print an invalid value, including its password.
    #[arg(
        long,
        env = "XDELAY_MANAGEMENT_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    management_url: Option<String>,

    /// The authorities to trust for https, as PEM, in place of the system's
    #[arg(long, env = "XDELAY_MANAGEMENT_CA_FILE", value_name = "FILE")]
    management_ca_file: Option<PathBuf>,

    /// How often to read the management API
    #[arg(long, env = "XDELAY_MANAGEMENT_INTERVAL", value_name = "DURATION", default_value = "30s", value_parser = parse_interval)]
    management_interval: Duration,
}

impl ManagementArgs {
    /// Returns `None` if the URL is absent or empty.
    pub fn api(&self, broker: &Endpoint) -> Result<Option<Api>> {
        let url = self.management_url.as_deref();
        url.filter(|it| !it.trim().is_empty())
            .map(|url| Api::new(url, self.management_ca_file.as_deref(), broker))
            .transpose()
    }

    pub fn management(&self, broker: &Endpoint) -> Result<Option<Management>> {
        let api = self.api(broker)?;
        if let Some(text) = api.as_ref().and_then(Api::warning) {
            tracing::warn!("{text}");
        }
        Ok(api.map(|api| Management::new(api, self.management_interval)))
    }
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    match parse_duration_flag(text)? {
        ..INTERVAL_MIN_MS => Err("give at least 1s".into()),
        ms => Ok(Duration::from_millis(ms)),
    }
}
