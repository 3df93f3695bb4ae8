//! Runs the task that reads the management API at the start and then periodically. It has the
//! vhosts served, judges the policies, and passes the exchanges that need a mark to the gateway.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::listing::{CLOSED, HIDDEN, Listing};
use super::state::{Management, Problem, ProblemKind};
use crate::context::Context;
use crate::migrate::harmful_policies::missing_exemptions;
use crate::vhosts::VhostState;

/// The pause after a failed scan starts at this length, and doubles up to the interval.
const RETRY_PAUSE_MIN: Duration = Duration::from_secs(1);
/// A vhost that takes longer to start is left for the next scan.
const VHOST_START_TIMEOUT: Duration = Duration::from_secs(10);
/// Both logs get a line for each try of a closed vhost. So the number of scans between two tries
/// doubles, up to this.
const SCANS_PER_TRY_MAX: u64 = 32;

struct Scanner<'a> {
    context: &'a Context,
    management: &'a Management,
    /// This map counts, for each vhost, the scans in a row that have found it not served.
    unserved: BTreeMap<Arc<str>, u64>,
}

/// Scans until the sidecar stops. Without `--management-url`, this only creates the gauges.
pub async fn run(context: Arc<Context>) {
    set_gauges(&context, &[]);
    if let Some(management) = &context.management {
        let scanner = Scanner {
            context: &context,
            management,
            unserved: BTreeMap::new(),
        };
        let scans = scanner.keep_scanning();
        context.stop.run_until_cancelled(scans).await;
    }
}

impl Scanner<'_> {
    async fn keep_scanning(mut self) {
        let (interval, mut retry_pause) = (self.management.interval, Duration::ZERO);
        loop {
            match self.management.list().await {
                Ok(listing) => {
                    let problems = self.apply(listing).await;
                    self.report(problems);
                    retry_pause = Duration::ZERO;
                    sleep(interval).await;
                }
                Err(error) => {
                    // What the last good scan found is still the best that is known.
                    let (kind, text) = (ProblemKind::Api, format!("management API: {error}"));
                    let mut problems = self.management.problems.lock().clone();
                    problems.retain(|it| it.kind != kind);
                    problems.push(Problem { kind, text });
                    self.report(problems);
                    retry_pause = (retry_pause * 2).max(RETRY_PAUSE_MIN).min(interval);
                    sleep(retry_pause).await;
                }
            }
        }
    }

    async fn apply(&mut self, listing: Listing) -> Vec<Problem> {
        self.request_vhosts(&listing.vhosts).await;
        let served = BTreeSet::from_iter(self.context.served_vhosts());
        let to_mark = listing.to_mark.iter();
        let to_mark = to_mark.filter(|it| served.contains(&it.vhost)).cloned();
        self.management.to_mark.send_replace(to_mark.collect());

        let mut problems = self.vhost_problems(&listing, &served);
        let judge = move || policy_problems(&listing, &served);
        problems.extend(tokio::task::spawn_blocking(judge).await.unwrap_or_default());
        problems
    }

    /// Has these vhosts served where xdelay's user has its permissions, and waits for the outcome.
    async fn request_vhosts(&mut self, vhosts: &BTreeSet<Arc<str>>) {
        let states = &self.context.vhost_states;
        let before = std::mem::take(&mut self.unserved);
        for vhost in vhosts {
            if states.state(vhost).is_some_and(VhostState::is_served) {
                continue;
            }
            let scans = before.get(vhost).unwrap_or(&0) + 1;
            if scans.is_power_of_two() || scans.is_multiple_of(SCANS_PER_TRY_MAX) {
                states.request(vhost, Some(VhostState::Missing));
            }
            self.unserved.insert(vhost.clone(), scans);
        }
        let starts = self.unserved.keys().map(|it| states.await_start(it));
        let _ = timeout(VHOST_START_TIMEOUT, join_all(starts)).await;
    }

    /// Names the vhosts in which an exchange that needs a mark may be left without one.
    fn vhost_problems(&self, listing: &Listing, served: &BTreeSet<Arc<str>>) -> Vec<Problem> {
        let state = |vhost: &str| self.context.vhost_states.state(vhost);
        let closed = (listing.vhosts.difference(served))
            .filter(|it| matches!(state(it), None | Some(VhostState::Denied)))
            .filter(|it| listing.has_exchange_to_mark(it))
            .map(|it| (it, CLOSED));
        let hidden = (served.difference(&listing.vhosts))
            .filter(|it| state(it) == Some(VhostState::Ready))
            .map(|it| (it, HIDDEN));
        let problem = |(vhost, text)| Problem {
            kind: ProblemKind::Vhost,
            text: format!("vhost {vhost:?}: {text}"),
        };
        closed.chain(hidden).map(problem).collect()
    }

    /// Shows the problems in the status and the gauges, and logs each one when it is new.
    fn report(&self, problems: Vec<Problem>) {
        set_gauges(self.context, &problems);
        let mut known = self.management.problems.lock();
        for problem in problems.iter().filter(|it| !known.contains(it)) {
            tracing::warn!("{}", problem.text);
        }
        if problems.is_empty() && !known.is_empty() {
            tracing::info!("the management API shows no problem any more");
        }
        *known = problems;
    }
}

fn policy_problems(listing: &Listing, served: &BTreeSet<Arc<str>>) -> Vec<Problem> {
    let missing = missing_exemptions(&listing.definitions, &[], served.iter().map(|it| &**it));
    let problems = missing.iter().map(|it| Problem {
        kind: ProblemKind::Policy,
        text: format!(
            "vhost {:?}: {}. To exempt the queues: {}",
            it.vhost,
            it.causes.join("; "),
            it.command()
        ),
    });
    problems.collect()
}

fn set_gauges(context: &Context, problems: &[Problem]) {
    for (kind, label) in ProblemKind::LABELS {
        let count = problems.iter().filter(|it| it.kind == kind).count();
        let gauges = &context.metrics.management_problems;
        gauges.with_label_values(&[label]).set(count as i64);
    }
}
