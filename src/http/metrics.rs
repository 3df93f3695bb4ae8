//! Serves `/metrics`: the process's metrics, and gauges that are read from the store at each
//! scrape.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use axum::routing::get;
use bytes::Bytes;
use prometheus::{Gauge, GaugeVec, IntCounter, Opts, Registry};
use tokio::sync::Mutex;

use crate::clock;
use crate::context::Context;
use crate::message::Target;
use crate::store::{Health, Mark};
use crate::telemetry::register;

struct Scrapes {
    context: Arc<Context>,
    /// Each entry has the time and the text of the latest scrape. The second is for Prometheus,
    /// which is shown a 0 for each new series, and the first is for every other client.
    latest: [Mutex<Option<(Instant, Bytes)>>; 2],
}

pub fn routes(context: Arc<Context>) -> Router {
    let latest = Default::default();
    let scrapes = Arc::new(Scrapes { context, latest });
    Router::new()
        .route("/metrics", get(scrape))
        .with_state(scrapes)
}

/// Requests that wait at the same time share one answer, so that many cost no more than one.
async fn scrape(State(scrapes): State<Arc<Scrapes>>, headers: HeaderMap) -> impl IntoResponse {
    let asked_at = Instant::now();
    let is_for_prometheus = headers.contains_key("x-prometheus-scrape-timeout-seconds");
    let mut latest = scrapes.latest[usize::from(is_for_prometheus)].lock().await;
    let text = match &*latest {
        Some((gathered_at, text)) if *gathered_at > asked_at => text.clone(),
        _ => {
            // Yielding lets health checks go first, and lets more requests share this answer.
            tokio::task::yield_now().await;
            let gathered_at = Instant::now();
            let gauges = read_gauges(&scrapes.context).await;
            let text = Bytes::from(scrapes.context.metrics.encode(&gauges, is_for_prometheus));
            *latest = Some((gathered_at, text.clone()));
            text
        }
    };
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
}

/// Returns the gauges of one scrape. While the store cannot answer, its figures are left out.
async fn read_gauges(context: &Context) -> Registry {
    let (store, metrics) = (&context.store, &context.metrics);
    let registry = Registry::new();
    let labelled =
        |name, help, labels| register(&registry, GaugeVec::new(Opts::new(name, help), labels));
    let gauge = |name, help| register(&registry, Gauge::new(name, help));

    // A delayed exchange reads 0 before its first message.
    for target in store.config().keys::<Mark>() {
        metrics.add_idle_target(&target);
    }
    // Instances that share a store report the same gauges, so queries join on the store's id to
    // count them once.
    let id = format!("{:016x}", store.id());
    let kind = if store.is_shared() { "shared" } else { "local" };
    labelled(
        "xdelay_build_info",
        "Always 1.",
        &["version", "store", "store_id"],
    )
    .with_label_values(&[env!("CARGO_PKG_VERSION"), kind, &id])
    .set(1.0);
    let help = "Messages in the dead-letter queue.";
    let dead_letters = labelled("xdelay_dead_letter_queue_messages", help, &["vhost"]);
    for (vhost, count) in metrics.dead_letters.by_vhost() {
        dead_letters.with_label_values(&[vhost]).set(count as f64);
    }
    let health = store.health().borrow().clone();
    gauge("xdelay_store_up", "1 while the store answers.").set(health.is_up().into());
    let help = "1 while the store takes no new messages.";
    gauge("xdelay_store_full", help).set((health == Health::Full).into());

    let (Ok(targets), Ok(usage)) = tokio::join!(store.target_stats(), store.disk_usage()) else {
        return registry;
    };
    gauge("xdelay_store_bytes", "Disk that the store takes.").set(usage.store_bytes as f64);
    let help = "Messages that were set aside as damaged, until their lists are removed.";
    gauge("xdelay_damaged_messages", help).set(usage.damaged_messages as f64);
    let help = "Flipped bits corrected, and rebuilds of a damaged store.";
    let repairs = IntCounter::new("xdelay_store_repairs_total", help);
    register(&registry, repairs).inc_by(usage.repairs);
    if let Some(free) = usage.free_bytes {
        gauge("xdelay_store_free_bytes", "Free space on the store's disk.").set(free as f64);
    }

    let per_target = [
        ("xdelay_pending_messages", "Messages in the store."),
        ("xdelay_pending_bytes", "Their size as stored."),
        (
            "xdelay_oldest_overdue_seconds",
            "How long ago the first unreleased message fell due.",
        ),
        ("xdelay_paused", "1 while an operator holds releases back."),
        (
            "xdelay_quota_full",
            "1 while an exchange has reached the max_bytes of its policy.",
        ),
    ]
    .map(|(name, help)| labelled(name, help, &["vhost", "exchange"]));
    let series = |labels: &Target| {
        let labels = [&*labels.vhost, &*labels.exchange];
        per_target
            .each_ref()
            .map(|it| it.with_label_values(&labels))
    };
    // A target that has drained reads 0, so that its graph does not end in a gap.
    for labels in metrics.target_labels() {
        series(&labels);
    }
    for stats in targets {
        let [messages, bytes, overdue, paused, _] = series(&metrics.of(&stats.target).labels);
        messages.add(stats.messages as f64);
        bytes.add(stats.bytes as f64);
        let overdue_seconds = clock::since(stats.first_due_ms).as_secs_f64();
        overdue.set(overdue.get().max(overdue_seconds));
        if store.config().is_paused(&stats.target) {
            paused.set(1.0);
        }
    }
    for target in context.quotas.full() {
        let [.., is_full] = series(&metrics.of(&target).labels);
        is_full.set(1.0);
    }
    registry
}
