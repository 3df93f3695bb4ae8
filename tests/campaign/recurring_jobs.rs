//! Runs recurring jobs. As soon as a job gets one run, it schedules its next run under the same id,
//! with `x-delay-if-exists: keep`.
//!
//! The broker may not have confirmed the release of the earlier run by then. A job that loses a run
//! stops for good, which the campaign notices.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use lapin::Confirmation;
use tokio::time::{sleep, timeout};

use crate::deployment::DELAYED;
use crate::ledger::Ingress;
use crate::load::{Load, PAUSE, connect, publish};
use crate::shim_topology;
use crate::support::*;

const PERIOD_MS: i64 = 50;

/// A recurring job schedules its runs by one way in, and receives them in its own queue.
pub struct RecurringJob {
    pub ingress: Ingress,
    pub queue: &'static str,
    pub runs: AtomicUsize,
}

impl RecurringJob {
    pub fn on(ways_in: &[Ingress]) -> Vec<Self> {
        let all = [
            (Ingress::Gateway, "gateway-job"),
            (Ingress::Intake, "intake-job"),
            (Ingress::Shim, "shim-job"),
        ];
        let job = |(ingress, queue)| Self {
            ingress,
            queue,
            runs: 0.into(),
        };
        all.into_iter()
            .filter(|(ingress, _)| ways_in.contains(ingress))
            .map(job)
            .collect()
    }

    /// Puts a first run straight into the queue.
    pub async fn start(&self, client: &Client) {
        client.send(Message::to(self.queue).through("")).await;
    }

    /// Acks a run once the next is confirmed, and schedules none when the load is ending.
    async fn run_connection(&self, load: &Load) -> Result<()> {
        let (url, exchange) = match self.ingress {
            Ingress::Gateway => (fastrand::choice(&load.gateway_urls).unwrap(), DELAYED),
            Ingress::Shim => (&load.broker_url, shim_topology::DIRECT),
            _ => (&load.broker_url, INTAKE),
        };
        let (_connection, channel) = timeout(TEST_TIMEOUT, connect(url)).await??;
        let (options, arguments) = Default::default();
        let consumer = channel.basic_consume(self.queue.into(), "".into(), options, arguments);
        let mut runs = consumer.await?;
        while let Some(run) = runs.next().await.transpose()? {
            let _turn = load.publish_lock(self.ingress).read().await;
            let work = async {
                if !load.ending.load(Relaxed) {
                    let next = Message::to(self.queue).through(exchange).delay(PERIOD_MS);
                    let next = next.header("x-delay-id", text("job"));
                    let next = next.header("x-delay-if-exists", text("keep"));
                    ensure!(publish(&channel, next).await?.await? == Confirmation::Ack(None));
                }
                Ok(run.ack(Default::default()).await?)
            };
            timeout(TEST_TIMEOUT, work).await??;
            self.runs.fetch_add(1, Relaxed);
        }
        Ok(())
    }
}

pub async fn run(load: Arc<Load>, index: usize) {
    loop {
        let _ = load.jobs[index].run_connection(&load).await;
        sleep(PAUSE).await;
    }
}
