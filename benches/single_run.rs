//! Runs one row once with one contender, and measures it.

use std::convert::identity;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::time::sleep;

use crate::consumer::Consumer;
use crate::contender::Contender;
use crate::environment::{Address, Environment, RunSetup};
use crate::message_template::{MessageTemplate, now_us};
use crate::publisher::{Published, Publishers};
use crate::report::{Figure, Outcome};
use crate::resource_usage::{self, Process};
use crate::support::{Sidecar, within};
use crate::workloads::{Delay, FollowUp, Row};

const DAY_MS: u64 = 86_400_000;
/// The store has finished its last checkpoint after this long.
const SETTLING: Duration = Duration::from_secs(8);
const IDLE: Duration = Duration::from_secs(60);

struct Trial<'a> {
    row: &'a Row,
    contender: Contender,
    run_setup: RunSetup,
    far_instant_ms: u64,
    outcome: Outcome,
}

pub async fn run(environment: &Environment, row: &Row, contender: Contender) -> Result<Outcome> {
    let mut trial = Trial {
        row,
        contender,
        run_setup: environment.prepare_run(row, contender).await?,
        far_instant_ms: now_us() / 1000 + DAY_MS,
        outcome: Outcome::default(),
    };
    let connection = trial.run_setup.address.connect().await?;
    if contender.is_xdelay() && row.backlog > 0 {
        trial.fill().await?;
    }
    contender.declare(&connection, row).await?;
    connection.close().await;

    let sidecar = trial.run_setup.sidecar.as_ref();
    let postgres = sidecar.and(environment.postgres.as_ref());
    let broker = &environment.node(contender).await.broker;
    let processes = [
        sidecar.map(|it| (Figure::SidecarCpu, Process(it.process.id()))),
        postgres.map(|it| (Figure::DatabaseCpu, Process(it.process().id()))),
        Some((Figure::BrokerCpu, Process(broker.process().id()))),
        Some((Figure::ClientCpu, Process(std::process::id()))),
    ];
    let publishers = Publishers::connect(&trial.run_setup.address, row).await?;
    let processes = processes.into_iter().flatten();
    let cpu = |(figure, process): (_, Process)| match figure {
        Figure::DatabaseCpu => process.cpu_with_children(),
        _ => process.cpu(),
    };
    let before: Vec<_> = processes.map(|it| (it, cpu(it))).collect();
    let (started, machine_before) = (Instant::now(), resource_usage::machine_cpu()?);
    let messages = match row.delay.is_far() && contender != Contender::QuorumConsumed {
        true => trial.accept(publishers).await?,
        false => trial.deliver(publishers).await?,
    };
    trial.outcome.note(Figure::Messages, messages as f64);
    let mut others = resource_usage::machine_cpu()? - machine_before;
    for ((figure, process), before) in before {
        let used = cpu((figure, process))?.saturating_sub(before?);
        others = others.saturating_sub(used);
        let cpu_us = used.as_secs_f64() * 1e6;
        trial.outcome.note(figure, cpu_us / messages as f64);
    }
    let others = others.div_duration_f64(started.elapsed());
    trial.outcome.note(Figure::OtherCpu, others * 100.0);
    if let Some(sidecar) = &mut trial.run_setup.sidecar {
        let peak = Process(sidecar.process.id()).peak_memory_bytes()?;
        trial.outcome.note(Figure::PeakMemory, peak as f64 / 1e6);
        match row.follow_up {
            FollowUp::Restart => restart(sidecar, row, &mut trial.outcome).await?,
            FollowUp::Idle => idle(sidecar, &mut trial.outcome).await?,
            FollowUp::Nothing | FollowUp::Cancel | FollowUp::Operate => {}
        }
    }
    environment
        .clean_up(trial.run_setup, row, contender)
        .await?;
    Ok(trial.outcome)
}

impl Trial<'_> {
    /// Publishes the backlog through the gateway, which is the quickest way in.
    async fn fill(&mut self) -> Result<()> {
        let (row, gateway) = (self.row.filling(), &self.run_setup.gateway);
        let connection = gateway.connect().await?;
        match self.contender {
            Contender::Shim => {
                let to_broker = self.run_setup.address.connect().await?;
                Contender::Shim.declare(&to_broker, &row).await?;
            }
            _ => Contender::Gateway.declare(&connection, &row).await?,
        }
        let template = MessageTemplate::new(Contender::Gateway, &row, self.far_instant_ms);
        let publishers = Publishers::connect(gateway, &row).await?;
        // The backlog has other ids than the row's own messages.
        publishers.publish(template, |it| it | 1 << 40).await?;
        await_pending(self.run_setup.sidecar.as_ref(), row.messages).await;
        Ok(())
    }

    /// Times messages until they are confirmed. Messages to the shim or the intake are timed until
    /// they are in the store.
    async fn accept(&mut self, publishers: Publishers) -> Result<u64> {
        let template = MessageTemplate::new(self.contender, self.row, self.far_instant_ms);
        let sidecar = self.run_setup.sidecar.as_ref();
        let before = pending(sidecar).await;
        let started = Instant::now();
        let Published { messages, .. } = publishers.publish(template, identity).await?;
        if matches!(self.contender, Contender::Shim | Contender::Intake) {
            await_pending(sidecar, before + messages).await;
        }
        self.outcome.rate(Figure::Rate, messages, started.elapsed());
        if sidecar.is_some() {
            self.outcome
                .count(pending(sidecar).await, before + messages);
        }
        Ok(messages)
    }

    /// Times messages up to their arrival.
    async fn deliver(&mut self, publishers: Publishers) -> Result<u64> {
        let (row, address, outcome) = (self.row, &self.run_setup.address, &mut self.outcome);
        let mut consumer = Consumer::start(address).await?;
        let started_us = now_us();
        // A cron rule names only whole seconds.
        let instant_ms =
            (started_us / 1000 + (row.seconds * 1e3) as u64 + 1000).next_multiple_of(1000);
        let template = MessageTemplate::new(self.contender, row, instant_ms);
        let publishing = publishers.publish(template.clone(), identity);
        let mut published = consumer.during(publishing).await?;
        let messages = published.messages;
        let cancelling = row.follow_up == FollowUp::Cancel;
        if cancelling {
            outcome.rate(Figure::Rate, messages, span(started_us, now_us()));
            published.messages -= cancel(address, row, template, messages, outcome).await?;
            ensure!(
                now_us() < instant_ms * 1000,
                "the cancels took until the due time: give more --seconds"
            );
        }
        consumer.finish(published).await?;
        let wanted = |number| !cancelling || number % 10 == 9 || number >= messages / 10 * 10;
        (outcome.lost, outcome.surplus) = consumer.lost_and_surplus(messages, wanted);
        outcome.early = consumer.early;

        let (Some(first_us), last_us) = (consumer.first_us, consumer.last_us) else {
            return Ok(messages);
        };
        let arrived = published.messages.saturating_sub(outcome.lost);
        if row.rate.is_some() {
            outcome.note_lateness(consumer.lateness_us);
        } else if row.delay == Delay::Burst && self.contender.delays() {
            let first_ms = first_us.saturating_sub(instant_ms * 1000) as f64 / 1e3;
            outcome.note(Figure::First, first_ms);
            if !cancelling {
                outcome.rate(Figure::Rate, arrived, span(instant_ms * 1000, last_us));
            }
        } else {
            outcome.rate(Figure::Rate, arrived, span(started_us, last_us));
        }
        Ok(messages)
    }
}

/// Cancels the first nine of every full ten messages, and returns how many it cancelled.
async fn cancel(
    address: &Address,
    row: &Row,
    template: MessageTemplate,
    messages: u64,
    outcome: &mut Outcome,
) -> Result<u64> {
    let row = Row {
        messages: messages / 10 * 9,
        seconds: f64::INFINITY,
        ..row.clone()
    };
    let publishers = Publishers::connect(address, &row).await?;
    let started = Instant::now();
    let numbering = |nth| nth + nth / 9;
    publishers
        .publish(template.into_cancel(), numbering)
        .await?;
    outcome.rate(Figure::Cancels, row.messages, started.elapsed());
    Ok(row.messages)
}

async fn restart(sidecar: &mut Sidecar, row: &Row, outcome: &mut Outcome) -> Result<()> {
    let held = pending(Some(sidecar)).await;
    sidecar.kill();
    let started = Instant::now();
    sidecar.restart().await;
    outcome.note(Figure::Restart, started.elapsed().as_secs_f64() * 1e3);
    outcome.count(pending(Some(sidecar)).await, held);
    let template = MessageTemplate::new(Contender::Gateway, row, now_us() / 1000);
    let message_bytes = held * (template.body.len() + template.properties.len()) as u64;
    let disk_bytes = match sidecar.metric(r#"xdelay_build_info{store="shared"}"#).await {
        0.0 => resource_usage::disk_bytes(&sidecar.setup.data_dir)?,
        _ => sidecar.metric("xdelay_store_bytes").await as u64,
    };
    outcome.note(Figure::Disk, disk_bytes as f64 / message_bytes as f64);
    Ok(())
}

async fn idle(sidecar: &Sidecar, outcome: &mut Outcome) -> Result<()> {
    let process = Process(sidecar.process.id());
    sleep(SETTLING).await;
    let (cpu, written) = (process.cpu()?, process.written_bytes()?);
    sleep(IDLE).await;
    let share = (process.cpu()? - cpu).div_duration_f64(IDLE);
    outcome.note(Figure::IdleCpu, share * 100.0);
    let written = process.written_bytes()? - written;
    outcome.note(Figure::IdleWrites, written as f64);
    Ok(())
}

async fn pending(sidecar: Option<&Sidecar>) -> u64 {
    match sidecar {
        Some(sidecar) => sidecar.metric("xdelay_pending_messages").await as u64,
        None => 0,
    }
}

async fn await_pending(sidecar: Option<&Sidecar>, count: u64) {
    within("the messages to be stored", async {
        while pending(sidecar).await < count {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

fn span(from_us: u64, to_us: u64) -> Duration {
    Duration::from_micros(to_us.saturating_sub(from_us))
}
