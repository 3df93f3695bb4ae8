//! Times `POST /messages`, and measures how late it makes the messages that fall due meanwhile.

use std::convert::identity;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use itertools::Itertools;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::consumer::Consumer;
use crate::contender::Contender;
use crate::environment::Environment;
use crate::message_template::MessageTemplate;
use crate::publisher::Publishers;
use crate::report::{Figure, Outcome};
use crate::resource_usage::Process;
use crate::routing::KEY;
use crate::support::Sidecar;
use crate::workloads::{self, Row};

const HOUR_MS: u64 = 3_600_000;
/// The clients take turns among this many requests, which differ in their delays.
const REQUESTS: usize = 16;

/// Posts for the row's time, with its window of messages in each request.
pub async fn run(environment: &Environment, row: &Row) -> Result<Outcome> {
    let (paced, way) = (workloads::BESIDE_POSTS, Contender::Gateway);
    let run_setup = environment.prepare_run(&paced, way).await?;
    let (address, sidecar) = (
        &run_setup.address,
        run_setup.sidecar.as_ref().context("no sidecar")?,
    );
    way.declare(&address.connect().await?, &paced).await?;
    let requests = Vec::from_iter((0..REQUESTS).map(|_| request(sidecar, row)));
    let mut consumer = Consumer::start(address).await?;
    let publishers = Publishers::connect(address, &paced).await?;
    let load = tokio::spawn(publishers.publish(MessageTemplate::new(way, &paced, 0), identity));
    let settle = async |seconds| {
        sleep(Duration::from_secs_f64(seconds)).await;
        Ok(())
    };
    consumer.during(settle(3.0)).await?;
    consumer.lateness_us.reset();

    let process = Process(sidecar.process.id());
    let (started, cpu_before) = (Instant::now(), process.cpu()?);
    let until = started + Duration::from_secs_f64(row.seconds);
    let clients = (0..row.connections).map(|_| post(sidecar.setup.http_port, &requests, until));
    let posted: u64 = consumer.during(try_join_all(clients)).await?.iter().sum();
    let (mut outcome, messages) = (Outcome::default(), posted * row.window as u64);
    outcome.rate(Figure::Rate, messages, started.elapsed());
    let cpu_us = (process.cpu()? - cpu_before).as_secs_f64() * 1e6;
    outcome.note(Figure::SidecarCpu, cpu_us / messages as f64);
    outcome.note(
        Figure::PeakMemory,
        process.peak_memory_bytes()? as f64 / 1e6,
    );
    outcome.note(Figure::Messages, messages as f64);
    // Messages that the posts held up still count against them.
    consumer.during(settle(0.2)).await?;
    load.abort();
    outcome.early = consumer.early;
    outcome.note_lateness(consumer.lateness_us);
    let pending = r#"xdelay_pending_messages{exchange=""}"#;
    outcome.count(sidecar.metric(pending).await as u64, messages);
    environment.clean_up(run_setup, &paced, way).await?;
    Ok(outcome)
}

fn request(sidecar: &Sidecar, row: &Row) -> Vec<u8> {
    let message = |_| {
        let body = String::from_iter((0..row.body_bytes).map(|_| fastrand::alphanumeric()));
        json!({"routing_key": KEY, "body": body, "delay": fastrand::u64(HOUR_MS..169 * HOUR_MS)})
    };
    let messages = (0..row.window).map(message).join(",");
    let json = if row.window == 1 {
        messages
    } else {
        format!("[{messages}]")
    };
    let (token, length) = (sidecar.token(), json.len());
    let headers =
        format!("Host: 127.0.0.1\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}");
    format!("POST /api/v1/messages HTTP/1.1\r\n{headers}\r\n\r\n{json}").into()
}

/// Sends one request after another on one connection, and returns their number. The client is this
/// plain so that it leaves the cores to the sidecar.
async fn post(port: u16, requests: &[Vec<u8>], until: Instant) -> Result<u64> {
    let mut socket = BufReader::new(TcpStream::connect(("127.0.0.1", port)).await?);
    socket.get_ref().set_nodelay(true)?;
    let (mut posted, mut head, mut answer) = (0, String::new(), Vec::new());
    while Instant::now() < until {
        socket
            .write_all(&requests[fastrand::usize(..REQUESTS)])
            .await?;
        head.clear();
        while socket.read_line(&mut head).await? > "\r\n".len() {}
        ensure!(head.starts_with("HTTP/1.1 201"), "{head}");
        let length = head
            .lines()
            .find_map(|it| it.strip_prefix("content-length: "));
        answer.resize(length.context("no length")?.parse()?, 0);
        socket.read_exact(&mut answer).await?;
        posted += 1;
    }
    Ok(posted)
}
