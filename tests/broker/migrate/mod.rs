//! These tests cover `xdelay migrate`, mostly with a stand-in for the plugin.

mod change_over;
mod definitions;
mod importing;
mod live;
mod old_plugin;
mod policies;
mod traffic;

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::support::{Broker, BrokerSetup, Client, Inbox, Message, now_ms, test_timeout, xdelay};

/// These definitions have two of the plugin's exchanges, with a binding, a policy, a shovel and a
/// queue that lead to them.
const SHOP: &str = include_str!("shop.json");

#[derive(Debug)]
struct Outcome {
    succeeded: bool,
    stdout: String,
    stderr: String,
}

impl Outcome {
    async fn of(command: &mut Command, input: impl AsRef<[u8]>) -> Self {
        command.stdin(Stdio::piped());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        stdin.write_all(input.as_ref()).await.unwrap();
        drop(stdin);
        // One command runs `rabbitmqctl` a dozen times, and each run starts an Erlang VM.
        let output = tokio::time::timeout(5 * test_timeout(), child.wait_with_output()).await;
        let output = output.expect("gave up waiting for xdelay migrate").unwrap();
        Self {
            succeeded: output.status.success(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    fn printed(self) -> String {
        assert!(self.succeeded, "{self:?}");
        self.stdout
    }

    #[track_caller]
    fn assert_refused(&self, cause: &str) {
        let said = self.stdout.contains(cause) || self.stderr.contains(cause);
        assert!(!self.succeeded && said, "expected {cause:?}: {self:?}");
    }
}

async fn migrate(args: &[&str], input: impl AsRef<[u8]>) -> Outcome {
    Outcome::of(xdelay().arg("migrate").args(args), input).await
}

/// Returns an xdelay command that can reach the broker's `rabbitmqctl`.
fn on_broker(broker: &Broker, words: &str) -> Command {
    let ctl = broker.command("rabbitmqctl");
    let mut command = xdelay();
    command
        .args(words.split(' '))
        .envs(
            ctl.get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        )
        .env("XDELAY_RABBITMQCTL", ctl.get_program());
    command
}

async fn convert(definitions: &Value) -> Value {
    let outcome = migrate(&["convert", "-"], definitions.to_string()).await;
    serde_json::from_str(&outcome.printed()).unwrap()
}

/// Returns a delayed exchange that a binding leads into, so that it needs a front.
fn billing(vhost: &str) -> Value {
    json!({
        "exchanges": [{
            "vhost": vhost, "name": "invoices", "type": "x-delayed-message", "durable": true,
            "auto_delete": false, "arguments": {"x-delayed-type": "fanout"},
        }],
        "bindings": [{
            "vhost": vhost, "source": "amq.fanout", "destination": "invoices",
            "destination_type": "exchange", "routing_key": "", "arguments": {},
        }],
    })
}

fn broker_with_shovels() -> BrokerSetup {
    Broker::private().plugin("rabbitmq_shovel")
}

/// Sends a delayed message down the shop's binding, its dead-letter policy and its shovel.
async fn assert_bypasses_delay(client: &Client, inbox: &mut Inbox) {
    const DELAY_MS: i64 = 500;
    let bypasses = [("events", "timeout"), ("", "overflowing"), ("", "outbox")];
    let sent_ms = now_ms();
    for (number, (exchange, key)) in bypasses.into_iter().enumerate() {
        let message = Message::to(key).through(exchange).number(number);
        client.send(message.delay(DELAY_MS)).await;
    }
    let mut arrivals = inbox.take(bypasses.len()).await;
    arrivals.sort_by_key(|arrival| arrival.number());
    for (number, arrival) in arrivals.iter().enumerate() {
        assert_eq!(arrival.number(), number);
        assert!(arrival.at_ms() >= sent_ms + DELAY_MS, "early: {arrival:?}");
        arrival.assert_not_early();
    }
}
