//! Times an operator's tasks on a large store, and measures how late they make the messages that
//! fall due meanwhile.

use std::convert::identity;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::time::sleep;
use xdelay::clock;

use crate::consumer::Consumer;
use crate::contender::{Contender, target};
use crate::environment::{Address, Environment};
use crate::message_template::MessageTemplate;
use crate::publisher::Publishers;
use crate::resource_usage::Process;
use crate::routing::KEY;
use crate::support::{Sidecar, scratch_dir};
use crate::workloads::{Delay, FollowUp, Row};

const HOUR_MS: u64 = 3_600_000;
const WEEK_MS: u64 = 168 * HOUR_MS;
const CALLS: u64 = 300;
/// The receipts in the backlog have this store id.
const ORIGIN: &str = "0123456789abcdef";

/// A call takes a message's number and a time within the week, and returns an HTTP method and a
/// path.
type Call = fn(u64, u64) -> (&'static str, String);

const LOOKUPS: [(&str, Call); 6] = [
    ("show", |number, _| {
        ("GET", format!("messages/{ORIGIN}{number:016x}"))
    }),
    ("find by id", |number, _| {
        ("GET", format!("messages?id={}", id(number)))
    }),
    ("list 100", |_, time| {
        ("GET", format!("messages?due_after={time}"))
    }),
    ("list 1,000", |_, time| {
        ("GET", format!("messages?due_after={time}&limit=1000"))
    }),
    ("list by a key that none has", |_, time| {
        ("GET", format!("messages?due_after={time}&routing_key=none"))
    }),
    ("cancel", |number, _| {
        (
            "DELETE",
            format!("messages?exchange={}&id={}", target(0), id(number)),
        )
    }),
];

/// The log builds the table of results, with a line for each task.
struct Log<'a> {
    consumer: Consumer,
    sidecar: &'a Sidecar,
    table: String,
}

pub async fn run(environment: &Environment, row: &Row) -> Result<String> {
    let folder = scratch_dir();
    let [backlog, copy] = ["backlog", "copy"].map(|name| folder.path().join(name));
    let run_setup = environment.prepare_run(row, Contender::Gateway).await?;
    let (address, sidecar) = (
        &run_setup.address,
        run_setup.sidecar.as_ref().expect("it is xdelay's"),
    );
    Contender::Gateway
        .declare(&address.connect().await?, row)
        .await?;
    write_backlog(&backlog, &run_setup.vhost.name, row)?;

    let paced = Row {
        seconds: f64::INFINITY,
        follow_up: FollowUp::Nothing,
        ..row.clone()
    };
    let mut log = Log {
        consumer: Consumer::start(address).await?,
        sidecar,
        table: "| | | p99, ms late | worst | peak RAM, MB |\n|---|--:|--:|--:|--:|\n".into(),
    };
    let publishers = Publishers::connect(address, &paced).await?;
    let load = tokio::spawn(publishers.publish(
        MessageTemplate::new(Contender::Gateway, &paced, 0),
        identity,
    ));
    log.consumer.during(sleep_seconds(3.0)).await?;
    log.note("nothing, empty", sleep_seconds(row.seconds))
        .await?;
    let import = time_backup(sidecar, &["import", "--no-pause"], &backlog, row.backlog);
    log.note("import", import).await?;
    log.note("nothing, full", sleep_seconds(row.seconds))
        .await?;
    log.note(
        "export",
        time_backup(sidecar, &["export"], &copy, row.backlog),
    )
    .await?;
    for (name, call) in LOOKUPS {
        log.note(name, look_up(sidecar, call, row.backlog)).await?;
    }
    log.note(
        "accept with ids",
        accept(address, row, |it| mix(it) >> 2 | 1 << 62),
    )
    .await?;
    load.abort();
    log.consumer.during(sleep_seconds(3.0)).await?;
    let alone = accept(address, row, |it| mix(it) >> 2).await?;
    writeln!(log.table, "| the same, with none due | {alone} | | | |")?;
    ensure!(log.consumer.early == 0, "messages came early");
    let table = log.table;
    environment
        .clean_up(run_setup, row, Contender::Gateway)
        .await?;
    Ok(table)
}

impl Log<'_> {
    async fn note(&mut self, name: &str, work: impl Future<Output = Result<String>>) -> Result<()> {
        self.consumer.lateness_us.reset();
        let figure = self.consumer.during(work).await?;
        // Messages that the task held up still count against the task.
        self.consumer.during(sleep_seconds(0.2)).await?;
        let lateness = &self.consumer.lateness_us;
        let [p99, worst] = [0.99, 1.0].map(|it| lateness.value_at_quantile(it) as f64 / 1e3);
        let peak = Process(self.sidecar.process.id()).peak_memory_bytes()? / 1_000_000;
        eprintln!("{name}: {figure}, p99 {p99:.1} ms late");
        Ok(writeln!(
            self.table,
            "| {name} | {figure} | {p99:.1} | {worst:.1} | {peak} |"
        )?)
    }
}

async fn sleep_seconds(seconds: f64) -> Result<String> {
    sleep(Duration::from_secs_f64(seconds)).await;
    Ok(String::new())
}

async fn time_backup(sidecar: &Sidecar, args: &[&str], file: &Path, count: u64) -> Result<String> {
    let started = Instant::now();
    let output = sidecar.command(args).arg(file).output().await?;
    ensure!(output.status.success(), "{output:?}");
    Ok(rate(count, started))
}

/// Times one API call after another, each for a message or a time that is drawn at random.
async fn look_up(sidecar: &Sidecar, call: Call, backlog: u64) -> Result<String> {
    let (url, token) = (
        sidecar.url("/api/v1"),
        format!("Bearer {}", sidecar.token()),
    );
    tokio::task::spawn_blocking(move || {
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .build()
            .new_agent();
        let (mut times_ms, share) = (Vec::new(), (backlog / CALLS).max(1));
        for index in 0..CALLS.min(backlog) {
            let time_ms = clock::now_ms() + HOUR_MS + fastrand::u64(..WEEK_MS);
            let (method, call) = call(index * share + fastrand::u64(..share), time_ms);
            let request = ureq::http::Request::builder().method(method);
            let request = request.uri(format!("{url}/{call}"));
            let request = request.header("authorization", &token).body(())?;
            let started = Instant::now();
            agent.run(request)?.body_mut().read_to_vec()?;
            times_ms.push(started.elapsed().as_secs_f64() * 1e3);
        }
        times_ms.sort_by(f64::total_cmp);
        let [median, p99, worst] =
            [50, 99, 100].map(|it| times_ms[(times_ms.len() - 1) * it / 100]);
        Ok(format!("{median:.1} ms, p99 {p99:.1}, worst {worst:.1}"))
    })
    .await?
}

async fn accept(address: &Address, row: &Row, ids: fn(u64) -> u64) -> Result<String> {
    let row = Row {
        delay: Delay::Far(HOUR_MS..HOUR_MS + WEEK_MS),
        rate: None,
        ..row.clone()
    };
    let publishers = Publishers::connect(address, &row).await?;
    let started = Instant::now();
    let publishing = publishers.publish(MessageTemplate::new(Contender::Gateway, &row, 0), ids);
    Ok(rate(publishing.await?.messages, started))
}

/// Writes an export of messages that all have ids, and that fall due over a week.
fn write_backlog(path: &Path, vhost: &str, row: &Row) -> Result<()> {
    let template = MessageTemplate::new(Contender::Gateway, row, 0);
    let [properties, body] =
        [&template.properties, &template.body].map(|it| BASE64_STANDARD.encode(it));
    let (exchange, start_ms) = (target(0), clock::now_ms() + HOUR_MS);
    let mut file = BufWriter::with_capacity(1 << 20, File::create(path)?);
    writeln!(file, r#"{{"xdelay_export":1}}"#)?;
    for number in 0..row.backlog {
        let (due, id) = (
            clock::format(start_ms + fastrand::u64(..WEEK_MS)),
            id(number),
        );
        writeln!(
            file,
            r#"{{"message":{{"vhost":"{vhost}","exchange":"{exchange}","routing_key":"{KEY}","due":"{due}","receipt":"{ORIGIN}{number:016x}","id":"{id}","properties":"{properties}","body":"{body}"}}}}"#
        )?;
    }
    Ok(file.into_inner()?.sync_all()?)
}

fn id(number: u64) -> String {
    format!("order-{:016x}", mix(number))
}

/// Scrambles a number so that it looks random. No two numbers give the same result.
fn mix(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn rate(count: u64, started: Instant) -> String {
    format!("{:.0}/s", count as f64 / started.elapsed().as_secs_f64())
}
