//! Runs the task that polls the shim. It learns of the shim's queues in all vhosts, reports those
//! that are closed to the sidecar, and tells the shim how many messages are pending and
//! which quotas are full.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::session::Session;
use crate::amqp::{Table, Value};
use crate::broker::{BrokerError, Connection};
use crate::context::Context;
use crate::message::Target;
use crate::telemetry::Notice;
use crate::vhosts::VhostState;

/// The first message in a new queue of the shim waits this long at most for its reader.
const PERIOD: Duration = Duration::from_millis(250);
const POLLS_PER_COUNT: u64 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const STORE_TIMEOUT: Duration = Duration::from_secs(1);
/// A count takes this many bytes beside the name of its exchange or vhost.
const FIELD_BYTES: usize = 10;
/// This much of a frame is left for the rest of a poll, and for one more vhost and exchange.
const FRAME_RESERVE: usize = 1024;
const CLOSED: &str = "delayed messages wait on the broker, because xdelay's user has no permissions in this vhost: give it configure, write and read there";

/// Polls until the sidecar stops. Any served vhost will do for that, so one that fails is left for
/// the next.
pub async fn run(context: Arc<Context>) {
    let mut closed = BTreeSet::new();
    for vhost in &context.configured_vhosts {
        let gauges = &context.metrics.shim_unread;
        gauges.with_label_values(&[&**vhost]).set(0);
    }
    let polls = async {
        for attempt in 0.. {
            let vhosts = context.served_vhosts();
            let Err(error) = poll_in(&context, &vhosts[attempt % vhosts.len()], &mut closed).await;
            tracing::debug!("cannot poll the shim: {error}");
            context.shim.end_first_poll();
            sleep(RETRY_PAUSE).await;
        }
    };
    context.stop.run_until_cancelled(polls).await;
}

async fn poll_in(
    context: &Context,
    vhost: &Arc<str>,
    closed: &mut BTreeSet<Arc<str>>,
) -> Result<Infallible, BrokerError> {
    let connection = Connection::open(&context.endpoint, vhost, "shim").await?;
    let mut session = Session::open(&connection).await?;
    let mut ticks = interval(PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut polls, mut was_full) = (0, BTreeSet::new());
    loop {
        ticks.tick().await;
        polls += 1;
        let mut served = Vec::new();
        let mut stats = Vec::new();
        if polls % POLLS_PER_COUNT == 0
            && context.shim.is_present()
            && let Ok(Ok(all)) = timeout(STORE_TIMEOUT, context.store.target_stats()).await
        {
            // Another store may serve a vhost that is impaired here, and then has its counts.
            served = context.vhost_states.matching(|it| it == VhostState::Ready);
            stats = Vec::from_iter(all.into_iter().map(|it| (it.target, it.messages)));
        }
        let full = BTreeSet::from_iter(context.quotas.full());
        let flags = full
            .union(&was_full)
            .map(|it| (it.clone(), full.contains(it).into()));
        let flags = Vec::from_iter(flags.filter(|_| context.shim.is_present()));
        if !flags.is_empty() {
            let vhosts = Vec::from_iter(flags.iter().map(|(it, _)| it.vhost.clone()));
            for flags in count_tables(&vhosts, &flags, connection.negotiated.frame_max) {
                session.report_full(&flags).await?;
            }
        }
        was_full = full;
        for counts in count_tables(&served, &stats, connection.negotiated.frame_max) {
            let answer = session.poll(&counts).await?;
            if answer.is_some() && !context.shim.is_present() {
                tracing::info!("the broker has the shim");
            }
            let now_closed = answer.as_ref().map(|it| it.closed.clone());
            report_closed(context, closed, now_closed.unwrap_or_default());
            context.shim.on_poll(answer);
        }
    }
}

/// Returns the counts of these vhosts in at least one table, each of which fits a frame. A vhost
/// with no pending message is named too, so that the shim drops its old counts.
fn count_tables<'a>(
    vhosts: &'a [Arc<str>],
    stats: &'a [(Target, u64)],
    frame_max: usize,
) -> Vec<Table<'a>> {
    let mut by_vhost = BTreeMap::from_iter(vhosts.iter().map(|it| (&**it, Vec::new())));
    for (target, messages) in stats {
        if let Some(counts) = by_vhost.get_mut(&*target.vhost) {
            counts.push((target.exchange.as_bytes(), Value::integer(*messages as i64)));
        }
    }
    let (mut tables, mut table, mut bytes) = (Vec::new(), Table::default(), 0);
    for (vhost, counts) in by_vhost {
        let mut counts = counts.into_iter().peekable();
        loop {
            bytes += vhost.len() + FIELD_BYTES;
            let mut part = Table::default();
            while let Some(count) = counts.next_if(|_| bytes + FRAME_RESERVE < frame_max) {
                bytes += count.0.len() + FIELD_BYTES;
                part.0.push(count);
            }
            let part = Value::table(&part).into_owned();
            table.0.push((vhost.as_bytes(), part));
            if bytes + FRAME_RESERVE >= frame_max {
                tables.push(std::mem::take(&mut table));
                bytes = 0;
            }
            if counts.peek().is_none() {
                break;
            }
        }
    }
    tables.push(table);
    tables
}

fn report_closed(context: &Context, before: &mut BTreeSet<Arc<str>>, now: BTreeSet<Arc<str>>) {
    let gauges = &context.metrics.shim_unread;
    for vhost in now.difference(before) {
        tracing::warn!(vhost = &**vhost, "{CLOSED}");
        let notice = Some(CLOSED.into());
        context.readiness.set_notice(vhost, Notice::Closed, notice);
        gauges.with_label_values(&[&**vhost]).set(1);
    }
    for vhost in before.difference(&now) {
        context.readiness.set_notice(vhost, Notice::Closed, None);
        let _ = gauges.remove_label_values(&[&**vhost]);
    }
    *before = now;
}
