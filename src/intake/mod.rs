//! The roads that lead through the broker: the intake, fronts and retries.
//!
//! Each vhost has a task and a connection of its own, and fails alone.

mod acks;
mod consumer;
mod cycle;
mod death;
mod order;
mod owner;
mod policies;
mod road;
pub mod stamps;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use crate::broker::{self, Channel, Fault, Link, topology};
use crate::context::Context;
use crate::names;
use crate::store::{Health, Setting, StoreError};
use crate::telemetry::Role;
use consumer::Consumer;
use owner::{Lock, Ownership};
use road::Roads;

/// How often the topology is declared again, which mends it and gives the queues' depths.
const SURVEY_PERIOD: Duration = Duration::from_secs(5);
const STANDBY_PERIOD: Duration = Duration::from_secs(1);
const PEER_PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Options {
    /// The exchanges that have a front in every vhost with an intake.
    pub fronts: Vec<String>,
    pub retry_backoff_ms: Vec<u64>,
}

/// Reads until the sidecar stops, then acks what was stored.
pub async fn run(context: Arc<Context>, options: Options) {
    let options = Arc::new(options);
    let mut changes = context.store.settings().changes();
    let mut started = BTreeSet::new();
    let mut intakes = JoinSet::new();
    loop {
        let fronts = context.store.settings().all(Setting::Front).into_iter();
        let vhosts = (context.vhosts.iter().cloned()).chain(fronts.map(|(it, _)| it.vhost));
        for vhost in vhosts.filter(|vhost| started.insert(vhost.clone())) {
            let intake = Intake {
                context: context.clone(),
                options: options.clone(),
                vhost,
            };
            intakes.spawn(intake.run());
        }
        if (context.stop.run_until_cancelled(changes.changed()).await).is_none() {
            break;
        }
    }
    intakes.join_all().await;
}

struct Intake {
    context: Arc<Context>,
    options: Arc<Options>,
    vhost: Arc<str>,
}

impl Intake {
    async fn run(self) {
        let (stop, vhost) = (&self.context.stop, &*self.vhost);
        let mut pauses = broker::backoff();
        loop {
            let started = Instant::now();
            let Err(fault) = self.session().await else {
                return;
            };
            tracing::warn!(vhost, "cannot read the intake: {fault}");
            self.report(Err(fault.to_string()));
            if started.elapsed() > SURVEY_PERIOD {
                pauses = broker::backoff();
            }
            let pause = tokio::time::sleep(pauses.next().unwrap_or_default());
            if stop.run_until_cancelled(pause).await.is_none() {
                return;
            }
        }
    }

    /// One connection's life. It ends well only when the sidecar stops.
    async fn session(&self) -> Result<(), Fault> {
        let stop = &self.context.stop;
        let Some((link, mut control, lock)) =
            stop.run_until_cancelled(self.connect()).await.transpose()?
        else {
            return Ok(());
        };
        let outcome = tokio::select! {
            outcome = self.consume(&link) => outcome,
            outcome = self.keep_surveying(&mut control, lock) => outcome,
            never = policies::watch_canary(&self.context, &self.vhost, &link) => never,
        };
        link.close().await;
        outcome
    }

    /// Connects, and waits until this sidecar is the one that reads the vhost's queues.
    async fn connect(&self) -> Result<(Link, Channel, Lock), Fault> {
        let link = Link::open(&self.context.endpoint, &self.vhost, "intake").await?;
        let mut health = self.context.store.health();
        let mut surveyed: Option<Instant> = None;
        loop {
            let _ = health.wait_for(Health::is_up).await;
            let mut control = link.channel().await?;
            let ownership = owner::acquire(&mut control, &self.context.store).await?;
            let fresh = surveyed.is_some_and(|at| at.elapsed() < SURVEY_PERIOD);
            if matches!(
                (&ownership, fresh),
                (Ownership::Ours(_), _) | (Ownership::Peer, false)
            ) {
                self.survey(&mut control).await?;
                surveyed = Some(Instant::now());
            }
            let pause = match ownership {
                Ownership::Ours(lock) => {
                    // The last reader may still be storing what the broker now delivers again.
                    self.context.store.catch_up().await.map_err(store_failed)?;
                    return Ok((link, control, lock));
                }
                Ownership::Peer => {
                    self.report(Ok(()));
                    PEER_PERIOD
                }
                Ownership::Foreign => {
                    tracing::warn!(vhost = &*self.vhost, "{}", owner::FOREIGN);
                    self.report(Err(owner::FOREIGN.into()));
                    STANDBY_PERIOD
                }
            };
            drop(control);
            // Two that start together see each other, and must not come back together.
            let jitter = broker::backoff().next().unwrap_or_default();
            tokio::time::sleep(pause + jitter).await;
        }
    }

    /// Reads whenever the store has room.
    async fn consume(&self, link: &Link) -> Result<(), Fault> {
        let stop = &self.context.stop;
        let mut health = self.context.store.health();
        loop {
            if *health.borrow() != Health::Ready {
                self.report(Ok(()));
            }
            let room = async {
                health
                    .wait_for(|it| *it != Health::Full)
                    .await
                    .map(|it| it.clone())
            };
            match stop.run_until_cancelled(room).await {
                Some(Ok(Health::Ready)) => {}
                // Another instance may still reach the store, and can then take the queues.
                Some(Ok(Health::Away(cause))) => return Err(Fault::Lost(cause)),
                _ => return Ok(()),
            }
            Consumer::start(self, link).await?.run().await?;
        }
    }

    async fn keep_surveying(&self, control: &mut Channel, mut lock: Lock) -> Result<(), Fault> {
        loop {
            // Nothing is due on this channel but the news that it has ended.
            match tokio::time::timeout(SURVEY_PERIOD, control.next()).await {
                Ok(event) => drop(event?),
                Err(_) => {
                    lock.check(control).await?;
                    self.survey(control).await?;
                }
            }
        }
    }

    async fn survey(&self, control: &mut Channel) -> Result<(), Fault> {
        let (metrics, vhost) = (&self.context.metrics, &*self.vhost);
        let dead = topology::declare(control, names::DEAD).await?;
        let gauge = metrics
            .dead_letter_queue_messages
            .with_label_values(&[vhost]);
        gauge.set(dead.messages.into());
        let mut depths = BTreeMap::<_, i64>::new();
        for queue in [names::EXPIRED.into()].into_iter().chain(self.queues()) {
            let depth = topology::declare(control, &queue).await?;
            // Fronts share a series, since clients choose their names.
            let is_front = queue.starts_with(names::FRONT_PREFIX);
            let label = if is_front { names::front("*") } else { queue };
            *depths.entry(label).or_default() += i64::from(depth.messages);
        }
        for (queue, depth) in depths {
            (metrics
                .intake_queue_messages
                .with_label_values(&[vhost, &queue]))
            .set(depth);
        }
        Ok(())
    }

    /// The queues that publishers' messages come in by.
    fn queues(&self) -> BTreeSet<String> {
        let made = self
            .context
            .store
            .settings()
            .all(Setting::Front)
            .into_iter();
        let made = made.filter(|(target, _)| target.vhost == self.vhost);
        let mut queues: BTreeSet<_> = made.map(|(it, _)| names::front(&it.exchange)).collect();
        if self.context.vhosts.contains(&self.vhost) {
            queues.extend([names::INTAKE, names::RETRY].map(String::from));
            queues.extend(self.options.fronts.iter().map(|it| names::front(it)));
        }
        queues
    }

    fn roads(&self, link: &Link) -> Roads {
        Roads {
            broker: link.terms.release().unwrap_or_default(),
            vhost: self.vhost.clone(),
            max_delay_ms: self.context.max_delay_ms,
            retry_backoff_ms: self.options.retry_backoff_ms.clone(),
        }
    }

    fn report(&self, verdict: Result<(), String>) {
        let up = &self.context.metrics.intake_up;
        (up.with_label_values(&[&*self.vhost])).set(verdict.is_ok().into());
        self.context
            .readiness
            .set(&self.vhost, Role::Intake, verdict);
    }
}

fn store_failed(error: StoreError) -> Fault {
    Fault::Lost(format!("the store failed: {error}"))
}
