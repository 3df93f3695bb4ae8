//! These loads are clients that make the sidecar use memory, in any number.

use amq_protocol::protocol::{AMQPClass, basic, connection};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::gateway::bare_client::{Bare, TUNING};
use crate::gateway::{Gated, PLUGIN_TYPE, later, routing};
use crate::support::*;

const CARRIED_BYTES: usize = 200_000;
const JOB_BYTES: usize = 50_000;

/// Connects with the frame size that most clients use.
pub async fn connect(gateway: &Vhost) -> Bare {
    let tuning = connection::TuneOk {
        frame_max: 128 << 10,
        ..TUNING
    };
    Bare::connect_as(gateway, &User::guest(), tuning).await
}

/// Returns text that differs for each seed and at each offset, so that a misplaced block shows.
pub fn pattern(seed: usize, bytes: usize) -> String {
    let line = |number| format!("{seed:5}{number:10}").repeat(67);
    let mut text: String = (0..=bytes / 1000).map(line).collect();
    text.truncate(bytes);
    text
}

/// Opens connections, `at_once` at a time, that each send and receive a delayed message of 200 KB.
pub async fn idle_connections(gateway: &Vhost, count: usize, at_once: usize) -> Vec<Bare> {
    let body = pattern(0, CARRIED_BYTES);
    let carry = async |_| {
        let mut bare = connect(gateway).await;
        bare.publish(later().delay(1).body(body.clone()));
        let get = AMQPClass::Basic(basic::AMQPMethod::Get(basic::Get {
            queue: "q".into(),
            no_ack: true,
        }));
        eventually("a message", async || {
            let reply = bare.call(get.clone()).await.unwrap();
            matches!(reply, AMQPClass::Basic(basic::AMQPMethod::GetOk(_)))
        })
        .await;
        assert!(bare.body().await == body);
        bare
    };
    let connections = stream::iter(0..count).map(carry);
    connections.buffer_unordered(at_once).collect().await
}

/// Declares the delayed exchange `name`, which leads to `count` new queues, and gives their names.
pub async fn fan_out(gated: &Gated, name: &str, count: usize) -> Vec<String> {
    let client = &gated.client;
    client.exchange(name, PLUGIN_TYPE, routing("fanout")).await;
    let queues = Vec::from_iter((0..count).map(|number| format!("{name}-{number}")));
    for queue in &queues {
        client.queue(queue, Default::default()).await;
        client.bind(queue, name, "").await;
    }
    queues
}

/// Runs workers with no prefetch limit and `jobs` of 50 KB each, which they retry by `x-delay`.
/// Like a client with one thread, each worker reads nothing while it writes. No worker reads a
/// second job until every worker's first retry is stored, so all need the gateway to read ahead at
/// the same time. `at_that_time` is called then.
pub async fn workers(gated: &Gated, count: usize, jobs: usize, at_that_time: impl Fn()) {
    let queues = fan_out(gated, "jobs", count).await;
    fan_out(gated, "retries", 0).await;
    let bodies = Vec::from_iter((0..jobs).map(|number| pattern(number, JOB_BYTES)));
    let job = |body: &String| Message::to("").through("jobs").body(body.clone());
    gated.direct.send_all(bodies.iter().map(job)).await;
    let start = async |queue: &String| {
        let mut bare = connect(&gated.gateway).await;
        bare.call(methods::consume(queue)).await.unwrap();
        bare
    };
    let mut workers = join_all(queues.iter().map(start)).await;
    // No event shows that the sockets have filled up.
    sleep_until_ms(now_ms() + 1_000).await;

    let mut done = 0;
    for round in [&bodies[..1], &bodies[1..]] {
        let work = async |bare: &mut Bare| {
            for expected in round {
                let (tag, body) = bare.delivery().await;
                assert!(body == *expected);
                bare.publish(Message::to("").through("retries").delay(HOUR_MS).body(body));
                bare.ack(tag, false);
            }
            bare.flush().await;
        };
        within("the workers", join_all(workers.iter_mut().map(work))).await;
        done += count * round.len();
        let retries = r#"xdelay_accepted_total{exchange="retries"}"#;
        gated.sidecar.await_metric(retries, done).await;
        if done == count {
            at_that_time();
        }
    }
}

/// Returns connections that have each sent `request`, or as much of it as the sidecar took.
pub async fn send_and_stall(port: u16, count: usize, request: &[u8]) -> Vec<TcpStream> {
    let mut sockets = Vec::new();
    for _ in 0..count {
        let mut socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let _ = within("the request to go out", socket.write_all(request)).await;
        sockets.push(socket);
    }
    sockets
}

/// Returns a post to `/sign-in` that lacks the last byte of its body.
pub fn unfinished_post(body_bytes: usize) -> Vec<u8> {
    let head = format!(
        "POST /sign-in HTTP/1.1\r\nhost: xdelay\r\ncontent-length: {body_bytes}\r\n\
         content-type: application/x-www-form-urlencoded\r\n\r\n"
    );
    [head.into_bytes(), vec![b'x'; body_bytes - 1]].concat()
}

/// Half of the posts are small enough to be waited for, and half have nearly 2 MB.
pub async fn unfinished_posts(sidecar: &Sidecar, count: usize) -> Vec<TcpStream> {
    let mut sockets = Vec::new();
    for bytes in [1_900_000, 8_000] {
        let post = unfinished_post(bytes);
        sockets.extend(send_and_stall(sidecar.setup.http_port, count / 2, &post).await);
    }
    sockets
}
