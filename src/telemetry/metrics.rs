//! The Prometheus metrics.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, Registry, TextEncoder,
};

use super::failures::ReleaseFailures;
use super::first_scrape::ScrapedSeries;
use super::log;
use crate::clock;
use crate::message::{Reason, Target};
use crate::store::{Health, SettingKind, Store};

/// Targets with series of their own. Later ones share [`OTHER`], since publishers choose the names.
const TARGETS_MAX: usize = 200;
const OTHER: &str = "(other)";

/// The reply codes of AMQP's errors. The gateway passes on those of the broker too.
const ERROR_CODES: [u16; 15] = [
    320, 402, 403, 404, 405, 406, 501, 502, 503, 504, 505, 506, 530, 540, 541,
];

const TARGET: &[&str] = &["vhost", "exchange"];
const TARGET_AND_REASON: &[&str] = &["vhost", "exchange", "reason"];
const SECONDS: &[f64] = &[
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0,
];

pub struct Metrics {
    /// By vhost and queue.
    pub intake_queue_messages: IntGaugeVec,
    /// By vhost.
    pub intake_up: IntGaugeVec,
    /// By vhost.
    pub dead_letter_queue_messages: IntGaugeVec,
    /// By vhost.
    pub canary_lost_timestamp_seconds: IntGaugeVec,
    /// By vhost.
    pub store_replaced: IntGaugeVec,
    /// By vhost.
    pub broker_connected: IntGaugeVec,
    /// By vhost.
    pub broker_blocked: IntGaugeVec,
    pub commit_seconds: Histogram,
    pub gateway_connections: IntGauge,
    pub gateway_blocked: IntGauge,
    pub gateway_passed: IntCounter,
    /// By AMQP reply code.
    pub gateway_refusals: IntCounterVec,
    pub failures: ReleaseFailures,
    accepted: IntCounterVec,
    released: IntCounterVec,
    cancelled: IntCounterVec,
    cancel_missed: IntCounterVec,
    bypassed: IntCounterVec,
    dead_lettered: IntCounterVec,
    release_failures: IntCounterVec,
    lag: HistogramVec,
    stalled: IntGaugeVec,
    build_info: IntGaugeVec,
    targets: Mutex<HashMap<Target, Arc<TargetMetrics>>>,
    scraped: ScrapedSeries,
    registry: Registry,
}

pub struct TargetMetrics {
    pub accepted: IntCounter,
    pub released: IntCounter,
    pub cancelled: IntCounter,
    pub cancel_missed: IntCounter,
    pub bypassed: IntCounter,
    pub lag: Histogram,
    labels: Target,
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new_custom(Some("xdelay".into()), None).expect("a valid prefix");
        let into = &registry;
        let counter =
            |name, help| register(into, IntCounterVec::new(Opts::new(name, help), TARGET));
        let by_reason = |name, help| {
            register(
                into,
                IntCounterVec::new(Opts::new(name, help), TARGET_AND_REASON),
            )
        };
        let gauge =
            |name, help, labels| register(into, IntGaugeVec::new(Opts::new(name, help), labels));
        let seconds = |name, help| HistogramOpts::new(name, help).buckets(SECONDS.into());
        let commit = seconds("store_commit_seconds", "Time to make one batch durable.");
        let lag = seconds(
            "release_lag_seconds",
            "From due time to the broker's confirm.",
        );
        register(into, Ok(log::SUPPRESSED.clone()));
        let metrics = Self {
            intake_queue_messages: gauge(
                "intake_queue_messages",
                "Messages that wait on the broker to be read.",
                &["vhost", "queue"],
            ),
            intake_up: gauge(
                "intake_up",
                "1 while this sidecar reads the intake, or stands by to read it.",
                &["vhost"],
            ),
            dead_letter_queue_messages: gauge(
                "dead_letter_queue_messages",
                "Messages in the dead-letter queue.",
                &["vhost"],
            ),
            canary_lost_timestamp_seconds: gauge(
                "canary_lost_timestamp_seconds",
                "When a RabbitMQ policy was last seen to remove messages from xdelay's queues, or 0.",
                &["vhost"],
            ),
            store_replaced: gauge(
                "store_replaced",
                "1 for a day after this store took a vhost over from another store.",
                &["vhost"],
            ),
            broker_connected: gauge(
                "broker_connected",
                "1 while the connection that releases messages is up.",
                &["vhost"],
            ),
            broker_blocked: gauge(
                "broker_blocked",
                "1 while a broker alarm holds releases back.",
                &["vhost"],
            ),
            commit_seconds: register(into, Histogram::with_opts(commit)),
            gateway_connections: register(
                into,
                IntGauge::new("gateway_connections", "Clients connected to the gateway."),
            ),
            gateway_blocked: register(
                into,
                IntGauge::new(
                    "gateway_blocked_connections",
                    "Clients that wait for the store.",
                ),
            ),
            gateway_passed: register(
                into,
                IntCounter::new("gateway_passed_total", "Publishes passed on to the broker."),
            ),
            gateway_refusals: register(
                into,
                IntCounterVec::new(
                    Opts::new(
                        "gateway_refusals_total",
                        "Channels and connections closed with an error.",
                    ),
                    &["code"],
                ),
            ),
            accepted: counter("accepted_total", "Messages stored to be released."),
            released: counter("released_total", "Releases that the broker confirmed."),
            cancelled: counter("cancelled_total", "Pending messages cancelled or purged."),
            cancel_missed: counter("cancel_missed_total", "Cancels that removed nothing."),
            bypassed: counter("bypassed_total", "Messages that came round the gateway."),
            dead_lettered: by_reason("dead_lettered_total", "Messages given up on."),
            release_failures: by_reason("release_failures_total", "Release attempts that failed."),
            lag: register(into, HistogramVec::new(lag, TARGET)),
            stalled: gauge(
                "release_stalled",
                "1 while the broker leaves a release unconfirmed for over a second.",
                TARGET,
            ),
            build_info: gauge("build_info", "Always 1.", &["version", "store", "store_id"]),
            failures: ReleaseFailures::default(),
            targets: Mutex::default(),
            scraped: ScrapedSeries::default(),
            registry,
        };
        for code in ERROR_CODES {
            metrics
                .gateway_refusals
                .with_label_values(&[code.to_string()]);
        }
        metrics
    }
}

impl Metrics {
    pub fn of(&self, target: &Target) -> Arc<TargetMetrics> {
        let mut targets = self.targets.lock();
        if let Some(metrics) = targets.get(target) {
            return metrics.clone();
        }
        let labels = if targets.len() < TARGETS_MAX {
            target.clone()
        } else {
            Target::new(OTHER, OTHER)
        };
        let entry = targets.entry(labels);
        entry
            .or_insert_with_key(|labels| self.series(labels))
            .clone()
    }

    /// A stalled target is named even if it has no other series, since few can be stalled at once.
    pub fn set_stalled(&self, target: &Target, is_stalled: bool) {
        let labels = [&*target.vhost, &*target.exchange];
        if is_stalled || self.of(target).labels == *target {
            self.stalled
                .with_label_values(&labels)
                .set(is_stalled.into());
        } else {
            let _ = self.stalled.remove_label_values(&labels);
        }
    }

    pub fn dead_lettered(&self, target: &Target, reason: Reason) {
        self.by_reason(&self.dead_lettered, target, reason).inc();
    }

    pub fn release_failed(&self, target: &Target, reason: Reason) {
        self.by_reason(&self.release_failures, target, reason).inc();
    }

    /// The text of one scrape. While the store cannot answer, its gauges are left out.
    pub async fn render(&self, store: &Store, is_for_prometheus: bool) -> String {
        // A delayed exchange reads 0 before its first message. Idle ones must not take every place.
        for (target, _) in store.config().all(SettingKind::Mark) {
            if self.targets.lock().len() < TARGETS_MAX / 2 {
                self.of(&target);
            }
        }
        let kind = if store.is_shared() { "shared" } else { "local" };
        let version = env!("CARGO_PKG_VERSION");
        // Instances that share a store report the same gauges. Queries join on this to count them once.
        let id = format!("{:016x}", store.id());
        self.build_info
            .with_label_values(&[version, kind, &id])
            .set(1);
        let mut families = self.store_gauges(store).await.gather();
        families.extend(self.registry.gather());
        if is_for_prometheus {
            self.scraped.zero_new_series(&mut families);
        }
        families.extend(prometheus::gather());
        TextEncoder::new()
            .encode_to_string(&families)
            .unwrap_or_default()
    }

    async fn store_gauges(&self, store: &Store) -> Registry {
        let registry = Registry::new();
        let gauge =
            |name, help, labels| register(&registry, GaugeVec::new(Opts::new(name, help), labels));
        let single = |name, help, value| {
            gauge(name, help, &[])
                .with_label_values::<&str>(&[])
                .set(value)
        };
        let health = store.health().borrow().clone();
        let up = health.is_up();
        single("xdelay_store_up", "1 while the store answers.", up.into());
        let full = health == Health::Full;
        single(
            "xdelay_store_full",
            "1 while the store takes no new messages.",
            full.into(),
        );
        let (Ok(tallies), Ok(usage)) = tokio::join!(store.target_stats(), store.disk_usage())
        else {
            return registry;
        };
        single(
            "xdelay_store_bytes",
            "Disk that the store takes.",
            usage.store_bytes as f64,
        );
        single(
            "xdelay_damaged_messages",
            "Messages that were set aside as damaged, until their lists are removed.",
            usage.damaged_messages as f64,
        );
        let repairs = IntCounter::new(
            "xdelay_store_repairs_total",
            "Flipped bits corrected, and rebuilds of a damaged store.",
        );
        register(&registry, repairs).inc_by(usage.repairs);
        if let Some(free) = usage.free_bytes {
            single(
                "xdelay_store_free_bytes",
                "Room left on the store's disk.",
                free as f64,
            );
        }
        let gauges = [
            ("xdelay_pending_messages", "Messages in the store."),
            ("xdelay_pending_bytes", "Their size as stored."),
            (
                "xdelay_oldest_overdue_seconds",
                "How long ago the first unreleased message fell due.",
            ),
            ("xdelay_paused", "1 while an operator holds releases back."),
        ]
        .map(|(name, help)| gauge(name, help, TARGET));
        let series = |labels: &Target| {
            let labels = [&*labels.vhost, &*labels.exchange];
            gauges
                .each_ref()
                .map(|gauge| gauge.with_label_values(&labels))
        };
        // A target that has drained reads 0, so that its graph does not end in a gap.
        self.targets
            .lock()
            .keys()
            .for_each(|labels| drop(series(labels)));
        for tally in tallies {
            let [messages, bytes, overdue, paused] = series(&self.of(&tally.target).labels);
            messages.add(tally.messages as f64);
            bytes.add(tally.bytes as f64);
            overdue.set(
                overdue
                    .get()
                    .max(clock::since(tally.first_due_ms).as_secs_f64()),
            );
            if store.config().is_paused(&tally.target) {
                paused.set(1.0);
            }
        }
        registry
    }

    fn by_reason(&self, counters: &IntCounterVec, target: &Target, reason: Reason) -> IntCounter {
        let labels = &self.of(target).labels;
        counters.with_label_values(&[&*labels.vhost, &*labels.exchange, reason.as_str()])
    }

    fn series(&self, target: &Target) -> Arc<TargetMetrics> {
        let labels @ [vhost, exchange] = [&*target.vhost, &*target.exchange];
        // A series has to read 0 first, or `increase` misses its first event.
        for reason in Reason::ALL {
            for counters in [&self.dead_lettered, &self.release_failures] {
                counters.with_label_values(&[vhost, exchange, reason.as_str()]);
            }
        }
        self.stalled.with_label_values(&labels);
        Arc::new(TargetMetrics {
            accepted: self.accepted.with_label_values(&labels),
            released: self.released.with_label_values(&labels),
            cancelled: self.cancelled.with_label_values(&labels),
            cancel_missed: self.cancel_missed.with_label_values(&labels),
            bypassed: self.bypassed.with_label_values(&labels),
            lag: self.lag.with_label_values(&labels),
            labels: target.clone(),
        })
    }
}

fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<C>,
) -> C {
    metric
        .and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
        .expect("metric names are constants, each used once")
}
