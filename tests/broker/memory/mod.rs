//! No client can exhaust the sidecar's memory, keep another waiting for it, or silence the probes.

mod full_size;
mod loads;

use std::fs;

use amq_protocol::protocol::{AMQPClass, basic};
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use xdelay::amqp::{FrameKind, PROTOCOL_HEADER, put_frame};

use crate::gateway::{Gated, PENDING, later, tls};
use crate::support::*;

const MIB: usize = 1 << 20;

/// Compares a sidecar's resident memory with what it had at first.
struct Growth {
    process: u32,
    start: usize,
}

impl Growth {
    fn of(sidecar: &Sidecar) -> Self {
        let process = sidecar.process.id();
        let start = Self { process, start: 0 }.read("VmRSS:");
        Self { process, start }
    }

    fn read(&self, field: &str) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process)).unwrap();
        let line = status.lines().find_map(|it| it.strip_prefix(field));
        let kib = line.unwrap().trim_end_matches("kB").trim();
        (kib.parse::<usize>().unwrap() << 10).saturating_sub(self.start)
    }

    #[track_caller]
    fn assert_peak_below(&self, limit_mib: usize) {
        let peak_mib = self.read("VmHWM:") / MIB;
        assert!(peak_mib < limit_mib, "memory grew by {peak_mib} MiB");
    }
}

/// The limits below allow for the local store's own memory.
async fn gated() -> (Gated, Growth) {
    let vhost = Vhost::new().await;
    let gated = Gated::start(&vhost, Sidecar::on(&vhost).local()).await;
    let growth = Growth::of(&gated.sidecar);
    (gated, growth)
}

#[tokio::test]
async fn idle_connections_give_their_buffers_back() {
    let (gated, growth) = gated().await;
    let _idle = loads::idle_connections(&gated.gateway, 300, 10).await;
    growth.assert_peak_below(80);
}

#[tokio::test]
async fn idle_connections_give_their_buffers_back_under_tls() {
    let (vhost, keys, port) = (Vhost::new().await, scratch_dir(), free_port());
    let identity = std::sync::Arc::new(tls::identity());
    let [cert, key] = ["cert", "key"].map(|name| keys.path().join(name));
    fs::write(&cert, identity.cert.pem()).unwrap();
    fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let setup = Sidecar::on(&vhost)
        .local()
        .env("XDELAY_GATEWAY_LISTEN", format!("127.0.0.1:{port}"))
        .env("XDELAY_GATEWAY_CERT_FILE", cert)
        .env("XDELAY_GATEWAY_KEY_FILE", key)
        .env("XDELAY_DELAYED_EXCHANGE", "later");
    let rig = Rig::start(&vhost, setup).await;
    rig.client.delete_queue("q").await;
    rig.client.queue("q", Default::default()).await;
    rig.fanout("later").await;

    let tunnel = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = vhost.via(tunnel.local_addr().unwrap().port());
    tokio::spawn(async move {
        while let Ok((mut plain, _)) = tunnel.accept().await {
            let mut secured = tls::connect(port, &identity, None).await.unwrap();
            plain.set_nodelay(true).unwrap();
            secured.get_ref().0.set_nodelay(true).unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut plain, &mut secured).await },
            );
        }
    });
    let growth = Growth::of(&rig.sidecar);
    let _idle = loads::idle_connections(&gateway, 300, 10).await;
    growth.assert_peak_below(80);
}

#[tokio::test]
async fn workers_with_no_prefetch_limit_all_get_on_within_a_budget() {
    let (gated, growth) = gated().await;
    loads::workers(&gated, 16, 200, || growth.assert_peak_below(50)).await;
}

#[tokio::test]
async fn many_large_interceptions_at_once_keep_to_a_budget() {
    const COUNT: usize = 30;
    let (gated, growth) = gated().await;
    let mut consumers = Vec::new();
    for queue in loads::fan_out(&gated, "wide", COUNT).await {
        let mut bare = loads::connect(&gated.gateway).await;
        bare.call(methods::consume(&queue)).await.unwrap();
        consumers.push(bare);
    }
    let early = Message::to("").through("wide").delay(HOUR_MS);
    gated.direct.send(early.body(vec![7; 8 * MIB])).await;
    gated.sidecar.await_metric(PENDING, COUNT).await;
    growth.assert_peak_below(160);
}

#[tokio::test]
async fn stalled_uploads_hold_up_nobody_and_can_still_finish() {
    let (gated, growth) = gated().await;
    let body = |number| loads::pattern(number, 16 * MIB);
    let stall = async |number, sent_bytes| {
        let mut bare = loads::connect(&gated.gateway).await;
        bare.call(methods::select_confirms()).await.unwrap();
        bare.publish(later().delay(1).body(body(number)));
        let rest = bare.unsent.split_off(sent_bytes);
        within("the upload to be read", bare.flush()).await;
        bare.unsent = rest;
        bare
    };
    let mut stalled = Vec::new();
    for number in 0..10 {
        stalled.push(stall(number, 15 * MIB).await);
    }
    // If the gateway served each of these clients first, the test would time out.
    let header = async |_| {
        let mut bare = loads::connect(&gated.gateway).await;
        bare.publish(later().delay(1).body(vec![0; 16 * MIB]));
        bare.unsent = bare.unsent[..1000].to_vec();
        bare.flush().await;
        bare
    };
    let _announced = join_all((0..30).map(header)).await;
    growth.assert_peak_below(50);

    let mut inbox = gated.direct.consume("q").await;
    for bytes in [100_000, 5 * MIB] {
        let body = loads::pattern(99, bytes);
        gated.client.send(later().delay(1).body(body.clone())).await;
        assert!(inbox.next().await.text() == body);
    }
    // The first body is in memory, and the last is in the temporary file.
    for number in [9, 0] {
        let confirm = stalled[number].reply().await;
        assert!(matches!(
            confirm,
            Ok(AMQPClass::Basic(basic::AMQPMethod::Ack(_)))
        ));
        assert!(inbox.next().await.text() == body(number));
    }
}

#[tokio::test]
async fn unfinished_logins_keep_to_a_budget_and_let_others_log_in() {
    let (gated, growth) = gated().await;
    let mut patient = crate::gateway::bare_client::Bare::dial(gated.gateway.port).await;
    let mut login = PROTOCOL_HEADER.to_vec();
    put_frame(&mut login, FrameKind::Method, 0, |it| {
        it.extend([0; 130_000])
    });
    login.pop();
    let _sockets = loads::send_and_stall(gated.gateway.port, 600, &login).await;
    let tuning = crate::gateway::bare_client::TUNING;
    patient
        .open(&gated.gateway, &User::guest(), tuning)
        .await
        .unwrap();
    gated.gateway.client().await.send(later().delay(1)).await;
    growth.assert_peak_below(55);
    gated.sidecar.await_log("had not logged in").await;
}

async fn assert_probes_answer(sidecar: &Sidecar) {
    for path in ["/healthz", "/readyz", "/metrics"] {
        assert_eq!(sidecar.get(path).await.status, 200, "{path}");
    }
}

async fn status_line(socket: &mut TcpStream) -> String {
    let mut line = [0; 12];
    within("an answer", socket.read_exact(&mut line))
        .await
        .unwrap();
    String::from_utf8_lossy(&line).into()
}

#[tokio::test]
async fn the_probes_answer_whatever_anonymous_connections_do() {
    let (gated, growth) = gated().await;
    let (sidecar, port) = (&gated.sidecar, gated.sidecar.setup.http_port);
    let posts = loads::unfinished_posts(sidecar, 600).await;
    assert_probes_answer(sidecar).await;
    drop(posts);
    let endless_header = [&b"GET / HTTP/1.1\r\nx: "[..], &[b'x'; 300_000]].concat();
    let unread_answers = b"GET /metrics HTTP/1.1\r\n\r\n";
    for request in [
        &b""[..],
        &endless_header[..60_000],
        &endless_header,
        unread_answers,
    ] {
        let _sockets = loads::send_and_stall(port, 600, request).await;
        assert_probes_answer(sidecar).await;
    }
    growth.assert_peak_below(50);
}

#[tokio::test]
async fn a_sign_in_has_a_size_limit_and_a_deadline_and_an_operator_is_never_evicted() {
    let vhost = Vhost::new().await;
    let setup = Sidecar::on(&vhost).env("XDELAY_ADMIN_TOKEN", "a-token-for-this-test");
    let sidecar = setup.start().await;
    let port = sidecar.setup.http_port;
    let send = async |request: &[u8]| loads::send_and_stall(port, 1, request).await.remove(0);
    let import = "POST /api/v1/import HTTP/1.1\r\nauthorization: Bearer a-token-for-this-test\r\n\
                  expect: 100-continue\r\ncontent-length: 2\r\n\r\n";
    let mut operator = send(import.as_bytes()).await;
    assert_eq!(status_line(&mut operator).await, "HTTP/1.1 100");
    let _idle = loads::send_and_stall(port, 600, b"").await;

    for (bytes, status) in [(9_000, "HTTP/1.1 413"), (100, "HTTP/1.1 408")] {
        let mut socket = send(&loads::unfinished_post(bytes)).await;
        assert_eq!(status_line(&mut socket).await, status);
    }
    let mut rest = [0; " Continue\r\n\r\n".len()];
    operator.read_exact(&mut rest).await.unwrap();
    operator.write_all(b"x\n").await.unwrap();
    assert_eq!(status_line(&mut operator).await, "HTTP/1.1 400");
}
