//! The task that writes: it forms transactions from what has queued up, and connects again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, sleep_until, timeout};

use super::session::Session;
use super::{BULKY_BYTES, Fault, PATIENCE, Shared, transfer_time, weight};
use crate::store::{Claim, Claimed, Command, Health, Outcome};

/// Also long enough for every part of the sidecar to notice that the store was away.
pub const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A transaction takes no more batches past either, since claims wait for its locks.
const COMMIT_COMMANDS: usize = 1024;
const COMMIT_BYTES: usize = 4 << 20;

/// One that is dropped unanswered means that the database is away.
pub enum Job {
    Commit(Vec<Command>, oneshot::Sender<Vec<Outcome>>),
    Claim(Claim, oneshot::Sender<Claimed>),
    /// Answered like a change of settings: once every member has reported it.
    CatchUp(oneshot::Sender<Vec<Outcome>>),
    /// Tells the others about this instance, with the version of the settings if that is new.
    Report(Option<u64>),
    Close(oneshot::Sender<()>),
}

struct Writer<'a> {
    session: Session,
    jobs: &'a mut mpsc::UnboundedReceiver<Job>,
    /// In order, but for the claims, which go ahead.
    queue: VecDeque<Job>,
    claims: Vec<(Claim, oneshot::Sender<Claimed>)>,
    /// Answers that wait until every member has this version of the settings.
    unseen: Vec<(u64, Vec<Outcome>, oneshot::Sender<Vec<Outcome>>)>,
    reported_version: u64,
}

pub async fn run(
    shared: Arc<Shared>,
    mut session: Session,
    mut jobs: mpsc::UnboundedReceiver<Job>,
) {
    let store_id = session.store_id;
    loop {
        let mut writer = Writer {
            reported_version: session.settings_version.unwrap_or(0),
            session,
            jobs: &mut jobs,
            queue: VecDeque::new(),
            claims: Vec::new(),
            unseen: Vec::new(),
        };
        let Err(fault) = writer.serve().await else {
            return;
        };
        shared.lose(&fault);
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

async fn reconnect(shared: &Arc<Shared>, store_id: u64) -> Option<Session> {
    loop {
        sleep(RETRY_PAUSE).await;
        match Session::start(shared, Some(store_id)).await {
            Ok(session) => return Some(session),
            Err(Fault::Unusable(cause)) => {
                shared.set_health(Health::Failed(cause));
                return None;
            }
            Err(fault) => shared.lose(&fault),
        }
    }
}

/// Fails every job, until the store is closed or dropped.
async fn refuse(jobs: &mut mpsc::UnboundedReceiver<Job>) {
    while let Some(job) = jobs.recv().await {
        if let Job::Close(done) = job {
            let _ = done.send(());
            return;
        }
    }
}

impl Writer<'_> {
    /// Ends well when the store is closed or dropped.
    async fn serve(&mut self) -> Result<(), Fault> {
        loop {
            let survey_at = self.session.survey_at;
            if survey_at <= Instant::now() {
                self.survey().await?;
            }
            let busy = !self.queue.is_empty() || !self.claims.is_empty();
            tokio::select! {
                biased;
                heard = self.session.listen() => {
                    heard?;
                    continue;
                }
                job = self.jobs.recv() => match job {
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

    async fn survey(&mut self) -> Result<(), Fault> {
        let known = self.session.settings_version;
        timeout(PATIENCE, self.session.survey()).await??;
        if self.session.settings_version != known {
            // Behind what was submitted so far, which is what `catch_up` relies on.
            self.take_all();
            (self.queue).push_back(Job::Report(self.session.settings_version));
        }
        let seen = self.session.members.settings_version;
        for (_, outcomes, answer) in self.unseen.extract_if(.., |(version, ..)| *version <= seen) {
            let _ = answer.send(outcomes);
        }
        Ok(())
    }

    fn take_all(&mut self) {
        while let Ok(job) = self.jobs.try_recv() {
            self.take(job);
        }
    }

    fn take(&mut self, job: Job) {
        match job {
            Job::Claim(claim, answer) => self.claims.push((claim, answer)),
            job => self.queue.push_back(job),
        }
    }

    /// Does the first jobs. False once the store is closed.
    async fn work(&mut self) -> Result<bool, Fault> {
        let alone = |job: &mut Job| matches!(job, Job::Report(_) | Job::Close(_));
        match self.queue.pop_front_if(alone) {
            Some(Job::Report(version)) => {
                self.reported_version = version.unwrap_or(self.reported_version);
                timeout(PATIENCE, self.session.report(self.reported_version)).await??;
            }
            Some(Job::Close(done)) => {
                // Closing the connection says the same, a little later.
                let _ = timeout(RETRY_PAUSE, self.session.leave()).await;
                let _ = done.send(());
                return Ok(false);
            }
            _ => self.commit().await?,
        }
        Ok(true)
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        let (mut claims, mut claimers) = (Vec::new(), Vec::new());
        let mut targets = foldhash::HashSet::default();
        for (claim, answer) in self.claims.drain(..) {
            let is_kept = || self.session.shared.kept.lock().contains(&claim.target);
            let may_claim = self.session.members.is_mine(&claim.target) || is_kept();
            if may_claim && targets.insert(claim.target.clone()) {
                claims.push(claim);
                claimers.push(answer);
            } else {
                let _ = answer.send(Claimed::default());
            }
        }
        let (mut commands, mut answers, mut bytes) = (Vec::new(), Vec::new(), 0);
        while commands.len() < COMMIT_COMMANDS && bytes < COMMIT_BYTES {
            let joins = |job: &mut Job| matches!(job, Job::Commit(..) | Job::CatchUp(_));
            match self.queue.pop_front_if(joins) {
                Some(Job::Commit(batch, answer)) => {
                    bytes += batch.iter().map(Command::bytes).sum::<usize>();
                    let sets = batch.iter().any(|it| matches!(it, Command::Set { .. }));
                    answers.push((batch.len(), sets, answer));
                    commands.extend(batch);
                }
                Some(Job::CatchUp(answer)) => answers.push((0, true, answer)),
                _ => break,
            }
        }
        if claims.is_empty() && answers.is_empty() {
            return Ok(());
        }
        let bytes = (claims.iter()).fold(bytes, |sum, it| sum.saturating_add(it.max_bytes));
        let new_version = answers.iter().any(|&(_, sets, _)| sets);
        let (shared, is_large) = (self.session.shared.clone(), weight(&commands) > BULKY_BYTES);
        let commit = self.session.commit(commands, &claims, new_version);
        let committed =
            (shared.while_working(PATIENCE + transfer_time(bytes), is_large, commit)).await?;

        for (answer, claimed) in claimers.into_iter().zip(committed.claimed) {
            let _ = answer.send(claimed);
        }
        let mut outcomes = committed.outcomes.into_iter();
        for (count, sets, answer) in answers {
            let outcomes = outcomes.by_ref().take(count).collect();
            if sets {
                (self.unseen).push((committed.settings_version, outcomes, answer));
            } else {
                let _ = answer.send(outcomes);
            }
        }
        Ok(())
    }
}
