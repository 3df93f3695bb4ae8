//! `xdelay health`: a health check for images that have no HTTP client.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::builder::FalseyValueParser;

use super::admin::{SidecarArgs, escape_controls};

/// Less than the image's health check allows, so that its log says what happened.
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

    /// Print JSON
    #[arg(long, env = "XDELAY_JSON", value_parser = FalseyValueParser::new())]
    json: bool,

    #[command(flatten)]
    sidecar: SidecarArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let url = args.sidecar.url();
    let (ok, text) = request_health(&url, args.ready).unwrap_or_else(|error| {
        let advice = "start the sidecar with `xdelay run`, or give its --url";
        (false, format!("no answer from {url} ({error}): {advice}"))
    });
    let lines = Vec::from_iter(text.lines().map(escape_controls));
    if args.json {
        let answer = serde_json::json!({ "ok": ok, "lines": lines });
        super::print(format_args!("{answer}\n"))?;
    } else if ok {
        super::print(format_args!("{}\n", lines.join("\n")))?;
    }
    ensure!(ok, "{}", lines.join("; "));
    Ok(())
}

fn request_health(url: &str, ready: bool) -> anyhow::Result<(bool, String)> {
    let path = if ready { "readyz" } else { "healthz" };
    let request = ureq::get(format!("{url}/{path}")).config();
    let request = request.proxy(None).timeout_global(Some(REQUEST_TIMEOUT));
    let request = request.max_redirects(0).http_status_as_error(false);
    let mut response = request.build().call()?;
    match response.status().as_u16() {
        status @ (200 | 503) => Ok((status == 200, response.body_mut().read_to_string()?)),
        status => Err(anyhow!("status {status}, which is not xdelay's")),
    }
}
