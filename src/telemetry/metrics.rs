//! Defines the Prometheus metrics that the sidecar updates as it works.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};

use super::dead_letters::DeadLetterCounts;
use super::failures::ReleaseFailures;
use super::first_scrape::ScrapedSeries;
use super::log;
use crate::message::{Reason, Target};

/// At most this many targets get series of their own, since publishers choose the names. Later
/// targets share the series that are labelled [`OTHER`].
const TARGETS_MAX: usize = 200;
const OTHER: &str = "(other)";

/// These are the reply codes of all AMQP errors, since the gateway passes on the broker's too.
const ERROR_CODES: [u16; 15] = [
    320, 402, 403, 404, 405, 406, 501, 502, 503, 504, 505, 506, 530, 540, 541,
];

const TARGET: &[&str] = &["vhost", "exchange"];
const TARGET_AND_REASON: &[&str] = &["vhost", "exchange", "reason"];
const SECONDS: &[f64] = &[
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0,
];

pub struct Metrics {
    /// This gauge has the labels `vhost` and `queue`.
    pub intake_queue_messages: IntGaugeVec,
    // The next six gauges have the label `vhost`.
    pub intake_up: IntGaugeVec,
    pub canary_lost_timestamp_seconds: IntGaugeVec,
    pub shim_unread: IntGaugeVec,
    pub store_replaced: IntGaugeVec,
    pub broker_connected: IntGaugeVec,
    pub broker_blocked: IntGaugeVec,
    /// This gauge has the label `kind`.
    pub management_problems: IntGaugeVec,
    pub commit_seconds: Histogram,
    pub gateway_connections: IntGauge,
    pub gateway_blocked: IntGauge,
    pub gateway_passed: IntCounter,
    /// This counter's label is the AMQP reply code.
    pub gateway_refusals: IntCounterVec,
    pub failures: ReleaseFailures,
    pub dead_letters: DeadLetterCounts,
    accepted: IntCounterVec,
    released: IntCounterVec,
    cancelled: IntCounterVec,
    cancel_missed: IntCounterVec,
    bypassed: IntCounterVec,
    unroutable_dropped: IntCounterVec,
    skipped_runs: IntCounterVec,
    dead_lettered: IntCounterVec,
    release_failures: IntCounterVec,
    lag: HistogramVec,
    stalled: IntGaugeVec,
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
    pub unroutable_dropped: IntCounter,
    pub skipped_runs: IntCounter,
    pub lag: Histogram,
    /// The labels are the target itself, or `(other)` if the target shares its series.
    pub labels: Target,
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new_custom(Some("xdelay".into()), None).expect("a valid prefix");
        let into = &registry;
        let labelled_counter =
            |name, help, labels| register(into, IntCounterVec::new(Opts::new(name, help), labels));
        let counter = |name, help| labelled_counter(name, help, TARGET);
        let by_reason = |name, help| labelled_counter(name, help, TARGET_AND_REASON);
        let single_gauge = |name, help| register(into, IntGauge::new(name, help));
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
            canary_lost_timestamp_seconds: gauge(
                "canary_lost_timestamp_seconds",
                "When a RabbitMQ policy was last seen to remove messages from xdelay's queues, or 0.",
                &["vhost"],
            ),
            shim_unread: gauge(
                "shim_unread",
                "1 while the shim's messages wait in a vhost that is closed to xdelay's user.",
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
            management_problems: gauge(
                "management_problems",
                "Problems in reading --management-url, and problems that it shows.",
                &["kind"],
            ),
            commit_seconds: register(into, Histogram::with_opts(commit)),
            gateway_connections: single_gauge(
                "gateway_connections",
                "Clients connected to the gateway.",
            ),
            gateway_blocked: single_gauge(
                "gateway_blocked_connections",
                "Clients that wait for the store.",
            ),
            gateway_passed: register(
                into,
                IntCounter::new("gateway_passed_total", "Publishes passed on to the broker."),
            ),
            gateway_refusals: labelled_counter(
                "gateway_refusals_total",
                "Channels and connections closed with an error.",
                &["code"],
            ),
            accepted: counter("accepted_total", "Messages stored to be released."),
            released: counter("released_total", "Releases that the broker confirmed."),
            cancelled: counter("cancelled_total", "Pending messages cancelled or purged."),
            cancel_missed: counter("cancel_missed_total", "Cancels that removed nothing."),
            bypassed: counter("bypassed_total", "Messages that bypassed the gateway."),
            unroutable_dropped: counter(
                "unroutable_dropped_total",
                "Releases that reached no queue, and that a policy dropped.",
            ),
            skipped_runs: counter(
                "skipped_runs_total",
                "Outages and pauses after which a schedule skipped its missed runs.",
            ),
            dead_lettered: by_reason("dead_lettered_total", "Messages given up on."),
            release_failures: by_reason("release_failures_total", "Release attempts that failed."),
            lag: register(into, HistogramVec::new(lag, TARGET)),
            stalled: gauge(
                "release_stalled",
                "1 while the broker leaves a release unconfirmed for over a second.",
                TARGET,
            ),
            failures: ReleaseFailures::default(),
            dead_letters: DeadLetterCounts::default(),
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
    /// Returns the series of a target, and creates them at its first use.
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

    /// Gives an idle target series of its own, unless half of the places are taken already.
    pub fn add_idle_target(&self, target: &Target) {
        if self.targets.lock().len() < TARGETS_MAX / 2 {
            self.of(target);
        }
    }

    /// Returns the labels of every target that has series.
    pub fn target_labels(&self) -> Vec<Target> {
        self.targets.lock().keys().cloned().collect()
    }

    /// Returns the text of one scrape, which has the metrics in `extra` ahead of all the others.
    pub fn encode(&self, extra: &Registry, is_for_prometheus: bool) -> String {
        let mut families = extra.gather();
        families.extend(self.registry.gather());
        if is_for_prometheus {
            self.scraped.zero_new_series(&mut families);
        }
        families.extend(prometheus::gather());
        TextEncoder::new()
            .encode_to_string(&families)
            .unwrap_or_default()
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
            unroutable_dropped: self.unroutable_dropped.with_label_values(&labels),
            skipped_runs: self.skipped_runs.with_label_values(&labels),
            lag: self.lag.with_label_values(&labels),
            labels: target.clone(),
        })
    }
}

/// Adds a metric to a registry. Panics if its name is invalid or taken.
pub fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<C>,
) -> C {
    metric
        .and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
        .expect("metric names are constants, each used once")
}
