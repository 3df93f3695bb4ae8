//! `xdelay health` asks a running sidecar whether it works, for container images that have no HTTP
//! client.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::builder::FalseyValueParser;
use serde_json::json;

use super::api_client::{SidecarArgs, http_client, no_answer};
use super::common_flags::FormatArgs;
use super::terminal::{self, escape_controls};

/// This timeout is shorter than that of the image's health check, so that the check's log says what
/// happened.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
#[command(after_help = "\
It exits with 0 if the answer is yes, and otherwise with 1.

Examples:
  xdelay health
  until xdelay health --ready; do sleep 1; done")]
pub struct Args {
    /// Ask whether store and broker are usable too, and not only whether the process works
    #[arg(long, env = "XDELAY_READY", value_parser = FalseyValueParser::new())]
    ready: bool,

    #[command(flatten)]
    format: FormatArgs,

    #[command(flatten)]
    sidecar: SidecarArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let url = args.sidecar.url();
    let (ok, text) =
        request_health(&url, args.ready).unwrap_or_else(|error| (false, no_answer(&url, error)));
    let lines = Vec::from_iter(text.lines().map(escape_controls));
    terminal::ignore_broken_pipe(match (args.format.json, ok) {
        (true, _) => terminal::json(&json!({ "ok": ok, "lines": lines })),
        (false, true) => terminal::write(lines.join("\n") + "\n"),
        (false, false) => Ok(()),
    })?;
    ensure!(ok, "{}", lines.join("; "));
    Ok(())
}

fn request_health(url: &str, ready: bool) -> anyhow::Result<(bool, String)> {
    let path = if ready { "readyz" } else { "healthz" };
    let request = http_client().get(format!("{url}/{path}")).config();
    let mut response = request
        .timeout_global(Some(REQUEST_TIMEOUT))
        .build()
        .call()?;
    match response.status().as_u16() {
        status @ (200 | 503) => Ok((status == 200, response.body_mut().read_to_string()?)),
        status => Err(anyhow!("status {status}, which is not xdelay's")),
    }
}
