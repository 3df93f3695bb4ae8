//! These tests cover ids, cancels and retries, and what an operator can do.

mod ambiguity;
mod api;
mod backup;
mod cancel_and_replace_by_id;
mod commands;
mod page;
mod publishing;
mod replay;
mod reschedule;
mod retry_exchange;
mod webdriver;

use lapin::types::FieldTable;
use serde_json::Value;

use crate::support::*;

const ONE_ATTEMPT: &[&str] = &["--release-attempts", "1"];

/// Returns a message for the queue `q`, with its id as its body.
fn named(id: &str, delay_ms: i64) -> Message {
    let message = Message::to("q").delay(delay_ms).body(id);
    message.header("x-delay-id", text(id))
}

fn fields<'a>(messages: &'a [Value], name: &str) -> Vec<&'a str> {
    let field = |message: &'a Value| message[name].as_str().unwrap();
    messages.iter().map(field).collect()
}

fn retrying() -> FieldTable {
    table([("x-dead-letter-exchange", text("x-delayed.retry"))])
}

impl Rig {
    async fn await_dead_letters(&self, count: usize) {
        let there = async || self.client.depth(DEAD_LETTERS).await as usize == count;
        eventually(&format!("{count} dead letters"), there).await;
    }
}
