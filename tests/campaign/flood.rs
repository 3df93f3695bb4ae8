//! Tests that the sidecar stays within its memory under the largest messages from many clients,
//! under a broker that stops confirming, and under input past each limit. `scripts/faults flood`
//! gives the sidecar 256 MB.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use xdelay::amqp::{Properties, Value};

use crate::deployment::ADMIN_TOKEN;
use crate::support::*;

/// This size is the default limit of both RabbitMQ and the gateway.
const LARGEST_BYTES: usize = 16 << 20;
const MEMORY_MAX: u64 = 256 << 20;
const CONNECTIONS_MAX: usize = 400;
const TARGETS: usize = 4;

struct Flood {
    sidecar: Sidecar,
    proxy: Proxy,
    vhost: Vhost,
    gateway: Vhost,
    client: Client,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "long: scripts/faults flood"]
async fn the_sidecar_keeps_to_its_memory_and_its_limits() {
    let flood = Flood::start().await;
    let peak = AtomicU64::new(0);
    let watch = async {
        loop {
            let resident = flood.sidecar.metric("process_resident_memory_bytes").await;
            peak.fetch_max(resident as u64, Relaxed);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let report = |stage| {
        let peak = peak.swap(0, Relaxed);
        println!("{stage}: {} MiB at most", peak >> 20);
        peak
    };
    let stages = async {
        let mut inbox = flood.client.consume("q").await;
        flood.publish(24, 3, LARGEST_BYTES, now_ms()).await;
        receive(&mut inbox, 24 * 3, LARGEST_BYTES).await;
        let largest = report("the largest messages");

        flood.publish(200, 20, 200_000, now_ms()).await;
        receive(&mut inbox, 200 * 20, 200_000).await;
        let many = report("200 clients");

        flood.call("pause").await;
        flood.publish(8, 4, LARGEST_BYTES, now_ms()).await;
        flood
            .sidecar
            .await_metric("xdelay_pending_messages", 8 * 4)
            .await;
        flood.call("resume").await;
        receive(&mut inbox, 1, LARGEST_BYTES).await;
        flood.proxy.hold_replies();
        tokio::time::sleep(Duration::from_secs(12)).await;
        flood.proxy.restore();
        receive(&mut inbox, 8 * 4 - 1, LARGEST_BYTES).await;
        let unconfirmed = report("no confirms");

        flood.pass_the_limits().await;
        [largest, many, unconfirmed, report("past the limits")]
    };
    tokio::select! {
        () = watch => {}
        peaks = stages => assert!(peaks.iter().all(|&peak| peak < MEMORY_MAX)),
    }
}

impl Flood {
    async fn start() -> Self {
        let vhost = Vhost::new().await;
        let (proxy, port) = (Proxy::to(vhost.port).await, free_port());
        let sidecar = Sidecar::on(&vhost.via(proxy.port))
            .args(["--gateway-listen", &format!("127.0.0.1:{port}")])
            .args(["--gateway-max-connections", &CONNECTIONS_MAX.to_string()])
            .args(["--delayed-exchange", "target-*"])
            .env("XDELAY_ADMIN_TOKEN", ADMIN_TOKEN);
        let client = vhost.client().await;
        client.queue("q", Default::default()).await;
        for exchange in (0..TARGETS).map(target) {
            client
                .exchange(&exchange, "fanout", Default::default())
                .await;
            client.bind("q", &exchange, "").await;
        }
        Self {
            sidecar: sidecar.start().await,
            gateway: vhost.via(port),
            proxy,
            vhost,
            client,
        }
    }

    /// Publishes from many clients at once. One client in four uses the intake, and the others use
    /// the gateway.
    async fn publish(&self, clients: usize, each: usize, bytes: usize, due_ms: i64) {
        let publish = async |number: usize| {
            let (message, exchange) = (Message::to("").until(due_ms), target(number / 4));
            let (client, message) = match number % 4 {
                0 => (self.vhost.client().await, message.target(&exchange)),
                _ => (self.gateway.client().await, message.through(&exchange)),
            };
            let messages = (0..each).map(|_| message.clone().body(vec![7; bytes]));
            client.send_all(messages).await;
        };
        join_all((0..clients).map(publish)).await;
    }

    async fn pass_the_limits(&self) {
        let delayed = || Message::to("").through(&target(0)).delay(1);
        for (message, cause) in [
            (delayed().body(vec![0; LARGEST_BYTES + 1]), "message size"),
            (
                delayed().header("x-delay-id", text(&"i".repeat(256))),
                "255 bytes",
            ),
            (
                delayed().header("wide", text(&"w".repeat(130_800))),
                "fewer headers",
            ),
            (delayed().delay(i64::MAX), "--max-delay"),
        ] {
            let client = self.gateway.client().await;
            let outcome = async { client.publish(message).await?.await }.await;
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }

        // Nesting and the number of headers have no limit but the frame.
        let deep = (0..10_000).fold(Value::integer(1), |inner, _| Value::array(&[inner]));
        let mut properties = Properties::default();
        properties.headers.set("deep", deep.clone());
        properties
            .headers
            .0
            .extend(vec![(&b"h"[..], Value::new(b'V', b"")); 10_000]);
        self.client.queue("deep", Default::default()).await;
        let mut wire = FrameClient::connect(&self.vhost).await;
        wire.consume("deep").await;
        wire.publish(INTAKE, "deep", &properties, b"").await;
        let arrived = wire.next().await.properties;
        assert_eq!(
            Properties::parse(&arrived).unwrap().headers.get("deep"),
            Some(&deep)
        );

        let far = |number| {
            Message::to("")
                .target(&format!("other-{number}"))
                .delay(HOUR_MS)
        };
        self.client.send_all((0..5000).map(far)).await;
        self.sidecar
            .await_metric("xdelay_pending_messages", 5000)
            .await;
        let Metrics(scrape) = self.sidecar.metrics().await;
        assert!(scrape.matches("\nxdelay_accepted_total{").count() <= 201);

        let (url, token) = (
            self.sidecar.url("/api/v1/messages/0"),
            format!("Bearer {ADMIN_TOKEN}"),
        );
        let oversize = json!({ "due": "9".repeat(3 << 20) });
        let answer = request("PATCH", &url, Some(&token), Some(oversize)).await;
        // The sidecar may hang up before the client has sent it all.
        assert!(answer.ok().is_none_or(|it| (400..500).contains(&it.status)));

        let (url, mut connections) = (self.gateway.url(), Vec::new());
        let error = loop {
            match lapin::Connection::connect(&url, Default::default()).await {
                Ok(connection) => connections.push(connection),
                Err(error) => break error.to_string(),
            }
            assert!(connections.len() <= CONNECTIONS_MAX);
        };
        assert!(error.contains("--gateway-max-connections"), "{error}");
    }

    async fn call(&self, verb: &str) {
        let (url, token) = (
            self.sidecar.url(&format!("/api/v1/{verb}")),
            format!("Bearer {ADMIN_TOKEN}"),
        );
        let answer = request("POST", &url, Some(&token), None).await.unwrap();
        assert_eq!(answer.status, 200, "{answer:?}");
    }
}

async fn receive(inbox: &mut Inbox, count: usize, bytes: usize) {
    let body = vec![7; bytes];
    for _ in 0..count {
        assert!(inbox.next().await.body == body);
    }
}

fn target(number: usize) -> String {
    format!("target-{}", number % TARGETS)
}
