//! Implements `xdelay policy`, which sets, lists and deletes policies.

use anyhow::{Result, anyhow};
use itertools::Itertools;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value as Json;

use crate::admin::policies::PolicyListing;
use crate::cli::api_client::ClientArgs;
use crate::cli::terminal::{self, line, table, with_head};
use crate::policy::{Policy, check_name};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a policy, in place of any that has its name
    Set(Box<SetArgs>),
    /// List the policies
    List(ClientArgs),
    /// Delete a policy
    Delete(DeleteArgs),
}

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  xdelay policy set orders --exchange 'orders.*' --release-rate 200 --max-bytes 2GB
  xdelay policy set mail '{"queue": "mail.*", "retry_backoff": "5s,1m,1h", "retry_jitter": 0.2}'"#)]
pub struct SetArgs {
    /// The policy's name
    #[arg(value_parser = parse_name)]
    name: String,

    /// The policy as JSON, or - for standard input. The flags below add to it
    #[arg(value_name = "JSON")]
    definition: Option<String>,

    /// The vhosts that it is for [default: all]
    #[arg(long, value_name = "GLOB")]
    vhost: Option<String>,

    /// The exchanges that it is for
    #[arg(long, value_name = "GLOB")]
    exchange: Option<String>,

    /// The queues that it is for
    #[arg(long, value_name = "GLOB")]
    queue: Option<String>,

    /// The highest wins, where several policies set a key [default: 0]
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true)]
    priority: Option<String>,

    /// The most messages a second to release to each exchange
    #[arg(long, value_name = "RATE")]
    release_rate: Option<String>,

    /// How often a release is tried before the message is dead-lettered
    #[arg(long, value_name = "COUNT")]
    release_attempts: Option<String>,

    /// Make each delayed message due at a random point up to this long after its time
    #[arg(long, value_name = "DURATION")]
    spread: Option<String>,

    /// Dead-letter a message that is later than this
    #[arg(long, value_name = "DURATION")]
    max_lateness: Option<String>,

    /// The longest delay that is accepted
    #[arg(long, value_name = "DURATION")]
    max_delay: Option<String>,

    /// Accept no more for an exchange once its pending messages take this much, such as 2GB
    #[arg(long, value_name = "SIZE")]
    max_bytes: Option<String>,

    /// What becomes of a release that reaches no queue: retry or drop
    #[arg(long, value_name = "WHAT")]
    unroutable: Option<String>,

    /// The pauses before each retry of a message that is rejected from the queue
    #[arg(long, value_name = "LIST")]
    retry_backoff: Option<String>,

    /// Add up to this share, from 0 to 1, to each of those pauses at random
    #[arg(long, value_name = "SHARE")]
    retry_jitter: Option<String>,

    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    /// The policy's name
    #[arg(value_parser = parse_name)]
    name: String,

    #[command(flatten)]
    client: ClientArgs,
}

pub fn run(command: Command) -> Result<()> {
    let (policy, client, done): (Policy, _, _) = match &command {
        Command::List(client) => return list(client),
        Command::Set(args) => {
            let policy = args
                .client
                .connect()?
                .put(&path(&args.name), &args.policy()?)?;
            (policy, &args.client, "is in force")
        }
        Command::Delete(DeleteArgs { name, client }) => {
            (client.connect()?.delete(&path(name))?, client, "is deleted")
        }
    };
    match client.format.json {
        true => terminal::json(&policy),
        false => line(format!("The policy {} {done}.", policy.name)),
    }
}

fn list(client: &ClientArgs) -> Result<()> {
    let listing: PolicyListing = client.connect()?.get("policies", &[])?;
    if client.format.json {
        return terminal::json(&listing);
    } else if listing.policies.is_empty() {
        return line("There is no policy. `xdelay policy set` adds one.");
    }
    let head = ["NAME", "VHOST", "EXCHANGE", "QUEUE", "PRIORITY", "SETS"];
    let text = |json: &Json| json.as_str().map_or(json.to_string(), String::from);
    let rows = listing.policies.iter().map(|policy| {
        let mut keys = serde_json::json!(policy)
            .as_object()
            .cloned()
            .unwrap_or_default();
        let mut take = |key, absent: &str| keys.remove(key).map_or(absent.into(), |it| text(&it));
        [
            take("name", ""),
            take("vhost", "*"),
            take("exchange", if policy.queue.is_some() { "-" } else { "*" }),
            take("queue", if policy.exchange.is_some() { "-" } else { "*" }),
            take("priority", "0"),
            keys.iter()
                .map(|(key, it)| format!("{key}={}", text(it)))
                .join(" "),
        ]
    });
    table(with_head(head, rows))
}

impl SetArgs {
    fn policy(&self) -> Result<Policy> {
        let json = match self.definition.as_deref() {
            Some("-") => std::io::read_to_string(std::io::stdin())?,
            given => given.unwrap_or("{}").into(),
        };
        let given = Policy::parse(json.as_bytes()).map_err(|cause| anyhow!(cause))?;
        let or = |flag: &Option<String>, given: Option<Json>| {
            let json = |text: &str| text.parse().map_or(text.into(), Json::Number);
            flag.as_deref().map(json).or(given)
        };
        Ok(Policy {
            name: self.name.clone(),
            vhost: self.vhost.clone().or(given.vhost),
            exchange: self.exchange.clone().or(given.exchange),
            queue: self.queue.clone().or(given.queue),
            priority: or(&self.priority, given.priority),
            release_rate: or(&self.release_rate, given.release_rate),
            release_attempts: or(&self.release_attempts, given.release_attempts),
            spread: or(&self.spread, given.spread),
            max_lateness: or(&self.max_lateness, given.max_lateness),
            max_delay: or(&self.max_delay, given.max_delay),
            max_bytes: or(&self.max_bytes, given.max_bytes),
            unroutable: or(&self.unroutable, given.unroutable),
            retry_backoff: or(&self.retry_backoff, given.retry_backoff),
            retry_jitter: or(&self.retry_jitter, given.retry_jitter),
        })
    }
}

fn path(name: &str) -> String {
    format!("policies/{}", utf8_percent_encode(name, NON_ALPHANUMERIC))
}

fn parse_name(text: &str) -> Result<String, String> {
    check_name(text.trim()).map(|()| text.trim().into())
}
