//! Sends a steady stream to a target that no fault is aimed at, and measures how late its messages
//! arrive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use lapin::options::BasicConsumeOptions;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::ledger::Ingress;
use crate::load::{Load, PAUSE, connect, publish};
use crate::shim_topology::TO_HEALTHY;
use crate::support::*;

/// The healthy target's exchange and queue both have this name.
pub const HEALTHY: &str = "healthy";

const WAYS_IN: [Ingress; 3] = [Ingress::Gateway, Ingress::Intake, Ingress::Shim];
const DELAY_MS: i64 = 1000;
const PERIOD: Duration = Duration::from_millis(20);
const ON_TIME_MS: i64 = 500;

pub struct HealthyTarget {
    pub ways_in: Vec<Ingress>,
    /// Each arrival is recorded as its index in `ways_in`, its due time and its lateness.
    arrivals: Mutex<Vec<(usize, i64, i64)>>,
    /// Each period is recorded with the time at which it began.
    periods: Mutex<Vec<(i64, Period)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Period {
    Quiet,
    /// A fault hits another target, message or client, and must not make the healthy target late.
    Another(&'static str),
    /// A fault hits the sidecar, the network or the broker as a whole.
    Everyone(&'static str),
}

impl HealthyTarget {
    pub fn on(open: &[Ingress]) -> Self {
        Self {
            ways_in: WAYS_IN.into_iter().filter(|it| open.contains(it)).collect(),
            arrivals: Mutex::default(),
            periods: Mutex::default(),
        }
    }

    /// Begins a period once the target is on time again, so that one fault is not blamed for the
    /// lateness of another.
    pub async fn begin(&self, period: Period) {
        let (from, due_ms) = (self.arrivals.lock().len(), now_ms() + DELAY_MS);
        let is_on_time = |ingress| {
            let arrivals = self.arrivals.lock();
            arrivals[from..]
                .iter()
                .any(|it| it.0 == ingress && it.1 >= due_ms && it.2 < ON_TIME_MS)
        };
        let all_are = async || (0..self.ways_in.len()).all(is_on_time);
        eventually("the healthy target to be on time", all_are).await;
        self.note(period);
    }

    /// Begins a period at once, which is right only after a quiet period.
    pub fn note(&self, period: Period) {
        self.periods.lock().push((now_ms(), period));
    }

    /// Prints the greatest lateness in each kind of period. Returns the greatest lateness during
    /// faults of other targets.
    pub fn report(&self) -> i64 {
        let (periods, mut worst) = (self.periods.lock(), BTreeMap::new());
        for &(ingress, due_ms, late_ms) in self.arrivals.lock().iter() {
            let begun = periods.partition_point(|it| it.0 <= due_ms);
            let period = begun
                .checked_sub(1)
                .map_or(Period::Quiet, |it| periods[it].1);
            let (count, most): &mut (usize, [i64; WAYS_IN.len()]) =
                worst.entry(period).or_default();
            (*count, most[ingress]) = (*count + 1, late_ms.max(most[ingress]));
        }
        if worst.is_empty() {
            return 0;
        }
        println!(
            "the healthy target's messages, and most ms late by {:?}:",
            self.ways_in
        );
        let mut by_others = 0;
        for (period, (count, most)) in worst {
            let (whose, name) = match period {
                Period::Quiet => ("", "no fault"),
                Period::Another(name) => ("another's: ", name),
                Period::Everyone(name) => ("everyone's: ", name),
            };
            if matches!(period, Period::Another(_)) {
                by_others = most.into_iter().fold(by_others, i64::max);
            }
            let most = &most[..self.ways_in.len()];
            println!("{count:7} {most:6?}  {whose}{name}");
        }
        by_others
    }
}

/// Publishes by one of the healthy target's ways in until the load ends.
pub async fn send(load: Arc<Load>, ingress: usize) {
    let run_connection = async || -> Result<()> {
        let (url, message) = match load.healthy.ways_in[ingress] {
            Ingress::Gateway => (&load.gateway_urls[0], Message::to(HEALTHY).through(HEALTHY)),
            Ingress::Shim => (&load.broker_url, Message::to(HEALTHY).through(TO_HEALTHY)),
            _ => (&load.broker_url, Message::to(HEALTHY).target(HEALTHY)),
        };
        let (_connection, channel) = timeout(TEST_TIMEOUT, connect(url)).await??;
        while !load.ending.load(Relaxed) {
            let due_ms = now_ms() + DELAY_MS;
            let message = message
                .clone()
                .until(due_ms)
                .body(format!("{ingress} {due_ms}"));
            timeout(TEST_TIMEOUT, publish(&channel, message)).await??;
            sleep(PERIOD).await;
        }
        Ok(())
    };
    while run_connection().await.is_err() {
        sleep(PAUSE).await;
    }
}

pub async fn receive(load: Arc<Load>) {
    let run_connection = async || -> Result<()> {
        let (_connection, channel) = timeout(TEST_TIMEOUT, connect(&load.broker_url)).await??;
        let options = BasicConsumeOptions {
            no_ack: true,
            ..Default::default()
        };
        let consumer =
            channel.basic_consume(HEALTHY.into(), "".into(), options, Default::default());
        let (mut consumer, mut seen) = (consumer.await?, std::collections::HashSet::new());
        while let Some(delivery) = consumer.next().await.transpose()? {
            let (ingress, due_ms) = str::from_utf8(&delivery.data)?.split_once(' ').unwrap();
            let (ingress, due_ms) = (ingress.parse()?, due_ms.parse()?);
            if seen.insert((ingress, due_ms)) {
                load.healthy
                    .arrivals
                    .lock()
                    .push((ingress, due_ms, now_ms() - due_ms));
            }
        }
        Ok(())
    };
    loop {
        let _ = run_connection().await;
        sleep(PAUSE).await;
    }
}
