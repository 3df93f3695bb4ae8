//! Measures the local store alone, inside this process and without a broker.

use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use xdelay::amqp::Content;
use xdelay::message::{Message, Target};
use xdelay::store::local::Local;
use xdelay::store::{Backend, Command, Record};
use xdelay::telemetry::Metrics;

use crate::contender::{Contender, target};
use crate::message_template::{MessageTemplate, now_us};
use crate::report::{Figure, Outcome};
use crate::routing::KEY;
use crate::support::scratch_dir;
use crate::workloads::Row;

/// Submits one window of messages at a time, and builds the next window while the last is made
/// durable.
pub async fn run(row: &Row) -> Result<Outcome> {
    let folder = scratch_dir();
    let store = Local::open(folder.path(), None, Metrics::default().commit_seconds)?;
    let target = Target::new("/", target(0));
    let mut template = MessageTemplate::new(Contender::Store, row, now_us() / 1000);
    let mut schedule = |number| {
        let due_ms = template.fill_in(number) / 1000;
        let content = Content {
            properties: Bytes::copy_from_slice(&template.properties),
            body: Bytes::copy_from_slice(&template.body),
        };
        let (envelope, body) = Message::new(KEY.into(), content).encode();
        Command::Schedule {
            body,
            record: Record {
                target: target.clone(),
                due_ms,
                id: None,
                envelope,
            },
            keep_existing: false,
            receipt: None,
        }
    };
    let started = Instant::now();
    let windows = (0..row.messages).chunks(row.window);
    let commits = windows
        .into_iter()
        .take_while(|_| started.elapsed().as_secs_f64() < row.seconds)
        .map(|numbers| store.submit(numbers.map(&mut schedule).collect()));
    let count = |sum, outcomes: Vec<_>| async move { Ok(sum + outcomes.len() as u64) };
    let messages = stream::iter(commits).buffered(2).try_fold(0, count).await?;

    let mut outcome = Outcome::default();
    outcome.rate(Figure::Rate, messages, started.elapsed());
    outcome.note(Figure::Messages, messages as f64);
    let stats = store.target_stats().await?;
    outcome.count(stats.iter().map(|it| it.messages).sum(), messages);
    store.close().await?;
    Ok(outcome)
}
