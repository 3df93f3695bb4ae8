//! Runs a schedule on each way in, every second. Its publisher registers it again and again, as
//! replicas do at each start. No run may be missing, be early, drift, or have two receipts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use itertools::Itertools;
use lapin::Confirmation;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::deployment::DELAYED;
use crate::ledger::Ingress;
use crate::load::{Load, PAUSE, connect, publish};
use crate::shim_topology;
use crate::support::*;

/// The runs of all schedules arrive in this queue.
pub const RUNS: &str = "runs";
const PERIOD_MS: i64 = 1000;

/// A run is known by the id of its schedule, its number and its due time.
type Run = (String, i64, i64);

#[derive(Default)]
pub struct Schedules {
    receipts: Mutex<BTreeMap<Run, BTreeSet<String>>>,
    early: AtomicUsize,
    /// Each schedule starts anew after a loss of the data folder.
    pub lost_folders: AtomicUsize,
}

impl Schedules {
    /// Returns the first run that has not arrived, although a later one has.
    pub fn missing(&self) -> Option<Run> {
        let receipts = self.receipts.lock();
        let later = receipts.keys().filter(|(_, number, _)| *number > 1);
        let mut earlier =
            later.map(|(id, number, due_ms)| (id.clone(), number - 1, due_ms - PERIOD_MS));
        earlier.find(|it| !receipts.contains_key(it))
    }

    /// Returns true if each schedule has had a run that was due after this time.
    pub fn go_on_after(&self, ways_in: &[Ingress], time_ms: i64) -> bool {
        let receipts = self.receipts.lock();
        let recent = receipts.keys().filter(|(.., due_ms)| *due_ms > time_ms);
        recent.map(|(id, ..)| id).unique().count() == ways_with_schedules(ways_in).count()
    }

    pub fn assert_kept(&self) {
        assert_eq!(self.missing(), None, "a run is missing");
        assert_eq!(self.early.load(Relaxed), 0, "runs came early");
        let receipts = self.receipts.lock();
        let doubled = receipts.iter().find(|(_, receipts)| receipts.len() > 1);
        assert_eq!(doubled, None, "a run has two receipts");
        let starts = receipts.keys().filter(|it| it.1 == 1).counts_by(|it| &it.0);
        let starts_max = 1 + self.lost_folders.load(Relaxed);
        assert!(
            starts.values().all(|&it| it <= starts_max),
            "a schedule has started anew: {starts:?}"
        );
        println!("{} runs of {} schedules", receipts.len(), starts.len());
    }
}

pub fn ways_with_schedules(ways_in: &[Ingress]) -> impl Iterator<Item = Ingress> {
    let all = [Ingress::Gateway, Ingress::Intake, Ingress::Shim].into_iter();
    all.filter(|it| ways_in.contains(it))
}

/// Registers the schedule until the load ends, and then cancels it.
pub async fn register(load: Arc<Load>, ingress: Ingress) {
    let run_connection = async || -> Result<()> {
        let (url, exchange) = match ingress {
            Ingress::Gateway => (fastrand::choice(&load.gateway_urls).unwrap(), DELAYED),
            Ingress::Shim => (&load.broker_url, shim_topology::DIRECT),
            _ => (&load.broker_url, INTAKE),
        };
        let (_connection, channel) = timeout(TEST_TIMEOUT, connect(url)).await??;
        loop {
            let (is_ending, id) = (load.ending.load(Relaxed), text(&format!("{ingress:?}")));
            let message = Message::to(RUNS).through(exchange);
            let message = match is_ending {
                true => message.header("x-delay-cancel", id),
                false => (message.header("x-delay-id", id))
                    .header("x-delay-repeat", text("every 1s"))
                    .header("x-delay-missed", text("all")),
            };
            let turn = load.publish_lock(ingress).read().await;
            let confirm = timeout(TEST_TIMEOUT, async {
                publish(&channel, message).await?.await
            });
            ensure!(confirm.await?? == Confirmation::Ack(None));
            if is_ending {
                return Ok(());
            }
            drop(turn);
            sleep(Duration::from_millis(fastrand::u64(..400))).await;
        }
    };
    while run_connection().await.is_err() {
        sleep(PAUSE).await;
    }
}

pub async fn receive(load: Arc<Load>) {
    let run_connection = async || -> Result<()> {
        let (_connection, channel) = timeout(TEST_TIMEOUT, connect(&load.broker_url)).await??;
        let (options, arguments) = Default::default();
        let mut runs = channel
            .basic_consume(RUNS.into(), "".into(), options, arguments)
            .await?;
        while let Some(delivery) = runs.next().await.transpose()? {
            let run = Arrival::of(&delivery);
            let (id, number) = (
                run.header_text("x-delayed-id"),
                run.header_text("x-delayed-run"),
            );
            let schedules = &load.schedules;
            schedules
                .early
                .fetch_add(usize::from(run.at_ms() < run.due_ms()), Relaxed);
            let (key, receipt) = (
                (id.into(), number.parse()?, run.due_ms()),
                run.header_text("x-delayed-receipt"),
            );
            schedules
                .receipts
                .lock()
                .entry(key)
                .or_default()
                .insert(receipt.into());
            delivery.ack(Default::default()).await?;
        }
        Ok(())
    };
    loop {
        let _ = run_connection().await;
        sleep(PAUSE).await;
    }
}
