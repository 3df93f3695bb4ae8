//! The task that writes: it forms transactions from what has queued up, and connects again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, sleep_until, timeout};

use super::PgError;
use super::instance::Instance;
use super::timeouts::{LARGE_TRANSACTION_BYTES, QUERY_TIMEOUT, cost_bytes, transfer_time};
use super::writer_connection::WriterConnection;
use crate::store::{ClaimRequest, ClaimedBatch, Command, Health, Outcome};

/// Also long enough for every part of the sidecar to notice that the store was away.
pub const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A transaction takes no more batches past either, since claims wait for its locks.
const COMMIT_COMMANDS: usize = 1024;
const COMMIT_BYTES: usize = 4 << 20;

/// One that is dropped unanswered means that the database is away.
pub enum Request {
    Commit(Vec<Command>, oneshot::Sender<Vec<Outcome>>),
    Claim(ClaimRequest, oneshot::Sender<ClaimedBatch>),
    /// Answered like a change of settings: once every member has reported it.
    Barrier(oneshot::Sender<Vec<Outcome>>),
    /// Tells the others about this instance, with the version of the settings if that is new.
    Report(Option<u64>),
    Close(oneshot::Sender<()>),
}

struct Writer<'a> {
    connection: WriterConnection,
    requests: &'a mut mpsc::UnboundedReceiver<Request>,
    /// In order, but for the claims, which go ahead.
    queue: VecDeque<Request>,
    claims: Vec<(ClaimRequest, oneshot::Sender<ClaimedBatch>)>,
    /// Answers that wait until every member has this version of the settings.
    unpropagated: Vec<(u64, Vec<Outcome>, oneshot::Sender<Vec<Outcome>>)>,
    reported_version: u64,
}

pub async fn run(
    shared: Arc<Instance>,
    mut session: WriterConnection,
    mut jobs: mpsc::UnboundedReceiver<Request>,
) {
    let store_id = session.store_id;
    loop {
        let mut writer = Writer {
            reported_version: session.settings_version.unwrap_or(0),
            connection: session,
            requests: &mut jobs,
            queue: VecDeque::new(),
            claims: Vec::new(),
            unpropagated: Vec::new(),
        };
        let Err(fault) = writer.serve().await else {
            return;
        };
        shared.set_unavailable(&fault);
        drop(writer);
        session = tokio::select! {
            biased;
            () = refuse(&mut jobs) => return,
            session = reconnect(&shared, store_id) => match session {
                Some(session) => session,
                None => return,
            },
        };
    }
}

async fn reconnect(shared: &Arc<Instance>, store_id: u64) -> Option<WriterConnection> {
    loop {
        sleep(RETRY_PAUSE).await;
        match WriterConnection::start(shared, Some(store_id)).await {
            Ok(session) => return Some(session),
            Err(PgError::Fatal(cause)) => {
                shared.set_health(Health::Failed(cause));
                return None;
            }
            Err(fault) => shared.set_unavailable(&fault),
        }
    }
}

/// Fails every job, until the store is closed or dropped.
async fn refuse(jobs: &mut mpsc::UnboundedReceiver<Request>) {
    while let Some(job) = jobs.recv().await {
        if let Request::Close(done) = job {
            let _ = done.send(());
            return;
        }
    }
}

impl Writer<'_> {
    /// Ends well when the store is closed or dropped.
    async fn serve(&mut self) -> Result<(), PgError> {
        loop {
            let survey_at = self.connection.poll_at;
            if survey_at <= Instant::now() {
                self.poll().await?;
            }
            let busy = !self.queue.is_empty() || !self.claims.is_empty();
            tokio::select! {
                biased;
                heard = self.connection.listen() => {
                    heard?;
                    continue;
                }
                job = self.requests.recv() => match job {
                    Some(job) => self.take(job),
                    None => return Ok(()),
                },
                () = std::future::ready(()), if busy => {}
                () = async { sleep_until(survey_at.into()).await } => continue,
            }
            self.take_all();
            if !self.work().await? {
                return Ok(());
            }
        }
    }

    async fn poll(&mut self) -> Result<(), PgError> {
        let known = self.connection.settings_version;
        timeout(QUERY_TIMEOUT, self.connection.poll()).await??;
        if self.connection.settings_version != known {
            // Behind what was submitted so far, which is what `wait_for_other_instances` relies on.
            self.take_all();
            self.queue
                .push_back(Request::Report(self.connection.settings_version));
        }
        let seen = self.connection.members.settings_version;
        for (_, outcomes, answer) in self
            .unpropagated
            .extract_if(.., |(version, ..)| *version <= seen)
        {
            let _ = answer.send(outcomes);
        }
        Ok(())
    }

    fn take_all(&mut self) {
        while let Ok(job) = self.requests.try_recv() {
            self.take(job);
        }
    }

    fn take(&mut self, job: Request) {
        match job {
            Request::Claim(claim, answer) => self.claims.push((claim, answer)),
            job => self.queue.push_back(job),
        }
    }

    /// Does the first jobs. False once the store is closed.
    async fn work(&mut self) -> Result<bool, PgError> {
        let alone = |job: &mut Request| matches!(job, Request::Report(_) | Request::Close(_));
        match self.queue.pop_front_if(alone) {
            Some(Request::Report(version)) => {
                self.reported_version = version.unwrap_or(self.reported_version);
                timeout(QUERY_TIMEOUT, self.connection.report(self.reported_version)).await??;
            }
            Some(Request::Close(done)) => {
                // Closing the connection says the same, a little later.
                let _ = timeout(RETRY_PAUSE, self.connection.leave()).await;
                let _ = done.send(());
                return Ok(false);
            }
            _ => self.commit().await?,
        }
        Ok(true)
    }

    async fn commit(&mut self) -> Result<(), PgError> {
        let (mut claims, mut claimers) = (Vec::new(), Vec::new());
        let mut targets = foldhash::HashSet::default();
        for (claim, answer) in self.claims.drain(..) {
            let is_kept = || {
                self.connection
                    .instance
                    .pinned_targets
                    .lock()
                    .contains(&claim.target)
            };
            let may_claim = self.connection.members.is_mine(&claim.target) || is_kept();
            if may_claim && targets.insert(claim.target.clone()) {
                claims.push(claim);
                claimers.push(answer);
            } else {
                let _ = answer.send(ClaimedBatch::default());
            }
        }
        let (mut commands, mut answers, mut bytes) = (Vec::new(), Vec::new(), 0);
        while commands.len() < COMMIT_COMMANDS && bytes < COMMIT_BYTES {
            let joins =
                |job: &mut Request| matches!(job, Request::Commit(..) | Request::Barrier(_));
            match self.queue.pop_front_if(joins) {
                Some(Request::Commit(batch, answer)) => {
                    bytes += batch.iter().map(Command::bytes).sum::<usize>();
                    let sets = batch.iter().any(|it| matches!(it, Command::Set { .. }));
                    answers.push((batch.len(), sets, answer));
                    commands.extend(batch);
                }
                Some(Request::Barrier(answer)) => answers.push((0, true, answer)),
                _ => break,
            }
        }
        if claims.is_empty() && answers.is_empty() {
            return Ok(());
        }
        let bytes = claims
            .iter()
            .fold(bytes, |sum, it| sum.saturating_add(it.max_bytes));
        let new_version = answers.iter().any(|&(_, sets, _)| sets);
        let (shared, is_large) = (
            self.connection.instance.clone(),
            cost_bytes(&commands) > LARGE_TRANSACTION_BYTES,
        );
        let commit = self.connection.commit(commands, &claims, new_version);
        let committed = shared
            .while_working(QUERY_TIMEOUT + transfer_time(bytes), is_large, commit)
            .await?;

        for (answer, claimed) in claimers.into_iter().zip(committed.claimed) {
            let _ = answer.send(claimed);
        }
        let mut outcomes = committed.outcomes.into_iter();
        for (count, sets, answer) in answers {
            let outcomes = outcomes.by_ref().take(count).collect();
            if sets {
                self.unpropagated
                    .push((committed.settings_version, outcomes, answer));
            } else {
                let _ = answer.send(outcomes);
            }
        }
        Ok(())
    }
}
