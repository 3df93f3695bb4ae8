//! This file is the writer task, which groups queued requests into transactions and reconnects
//! after an error.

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

/// This pause before a reconnect is also long enough for every part of the sidecar to notice that
/// the store was unavailable.
pub const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A transaction takes no further batch once it has reached either limit, because claims wait for
/// its locks.
const MAX_COMMIT_COMMANDS: usize = 1024;
const MAX_COMMIT_BYTES: usize = 4 << 20;

/// The writer drops a request without a reply if the database is unavailable.
pub enum Request {
    Commit(Vec<Command>, oneshot::Sender<Vec<Outcome>>),
    Claim(ClaimRequest, oneshot::Sender<ClaimedBatch>),
    /// A barrier raises the version of the settings, and gets its reply once every member has
    /// reported that version.
    Barrier(oneshot::Sender<Vec<Outcome>>),
    /// A report tells the other members whether this one can release. It carries the version of the
    /// settings if that is new.
    Report(Option<u64>),
    Close(oneshot::Sender<()>),
}

struct Writer<'a> {
    connection: WriterConnection,
    requests: &'a mut mpsc::UnboundedReceiver<Request>,
    /// These requests are served in order. Claims wait apart from them, and join the next
    /// transaction.
    queue: VecDeque<Request>,
    claims: Vec<(ClaimRequest, oneshot::Sender<ClaimedBatch>)>,
    /// Each of these replies waits until every member has its version of the settings.
    unpropagated: Vec<(u64, Vec<Outcome>, oneshot::Sender<Vec<Outcome>>)>,
    reported_version: u64,
}

pub async fn run(
    instance: Arc<Instance>,
    mut connection: WriterConnection,
    mut requests: mpsc::UnboundedReceiver<Request>,
) {
    let store_id = connection.store_id;
    loop {
        let mut writer = Writer {
            reported_version: connection.settings_version.unwrap_or(0),
            connection,
            requests: &mut requests,
            queue: VecDeque::new(),
            claims: Vec::new(),
            unpropagated: Vec::new(),
        };
        let Err(error) = writer.serve().await else {
            return;
        };
        instance.set_unavailable(&error);
        drop(writer);
        connection = tokio::select! {
            biased;
            () = fail_requests(&mut requests) => return,
            connection = reconnect(&instance, store_id) => match connection {
                Some(connection) => connection,
                None => return,
            },
        };
    }
}

async fn reconnect(instance: &Arc<Instance>, store_id: u64) -> Option<WriterConnection> {
    loop {
        sleep(RETRY_PAUSE).await;
        match WriterConnection::start(instance, Some(store_id)).await {
            Ok(connection) => return Some(connection),
            Err(PgError::Fatal(cause)) => {
                instance.set_health(Health::Failed(cause));
                return None;
            }
            Err(error) => instance.set_unavailable(&error),
        }
    }
}

/// Fails every request, until the store is closed or dropped.
async fn fail_requests(requests: &mut mpsc::UnboundedReceiver<Request>) {
    while let Some(request) = requests.recv().await {
        if let Request::Close(done) = request {
            let _ = done.send(());
            return;
        }
    }
}

impl Writer<'_> {
    /// Serves requests and polls the database. Returns `Ok` when the store is closed or dropped.
    async fn serve(&mut self) -> Result<(), PgError> {
        loop {
            let poll_at = self.connection.poll_at;
            if poll_at <= Instant::now() {
                self.poll().await?;
            }
            let busy = !self.queue.is_empty() || !self.claims.is_empty();
            tokio::select! {
                biased;
                notified = self.connection.listen() => {
                    notified?;
                    continue;
                }
                request = self.requests.recv() => match request {
                    Some(request) => self.enqueue(request),
                    None => return Ok(()),
                },
                () = std::future::ready(()), if busy => {}
                () = async { sleep_until(poll_at.into()).await } => continue,
            }
            self.enqueue_all();
            if !self.serve_next().await? {
                return Ok(());
            }
        }
    }

    async fn poll(&mut self) -> Result<(), PgError> {
        let known = self.connection.settings_version;
        timeout(QUERY_TIMEOUT, self.connection.poll()).await??;
        if self.connection.settings_version != known {
            // The report goes behind everything that was submitted so far, which is what
            // `wait_for_other_instances` relies on.
            self.enqueue_all();
            self.queue
                .push_back(Request::Report(self.connection.settings_version));
        }
        let seen = self.connection.members.settings_version;
        for (_, outcomes, reply) in self
            .unpropagated
            .extract_if(.., |(version, ..)| *version <= seen)
        {
            let _ = reply.send(outcomes);
        }
        Ok(())
    }

    fn enqueue_all(&mut self) {
        while let Ok(request) = self.requests.try_recv() {
            self.enqueue(request);
        }
    }

    fn enqueue(&mut self, request: Request) {
        match request {
            Request::Claim(claim, reply) => self.claims.push((claim, reply)),
            request => self.queue.push_back(request),
        }
    }

    /// Serves the requests at the head of the queue. Returns false once the store is closed.
    async fn serve_next(&mut self) -> Result<bool, PgError> {
        let alone =
            |request: &mut Request| matches!(request, Request::Report(_) | Request::Close(_));
        match self.queue.pop_front_if(alone) {
            Some(Request::Report(version)) => {
                self.reported_version = version.unwrap_or(self.reported_version);
                timeout(QUERY_TIMEOUT, self.connection.report(self.reported_version)).await??;
            }
            Some(Request::Close(done)) => {
                // An error does not matter here, because the others also notice when the connection
                // closes.
                let _ = timeout(RETRY_PAUSE, self.connection.leave()).await;
                let _ = done.send(());
                return Ok(false);
            }
            _ => self.commit().await?,
        }
        Ok(true)
    }

    async fn commit(&mut self) -> Result<(), PgError> {
        let instance = self.connection.instance.clone();
        let (mut claims, mut claim_replies) = (Vec::new(), Vec::new());
        let mut targets = foldhash::HashSet::default();
        for (claim, reply) in self.claims.drain(..) {
            let is_pinned = || instance.pinned_targets.lock().contains(&claim.target);
            let may_claim = self.connection.members.is_mine(&claim.target) || is_pinned();
            if may_claim && targets.insert(claim.target.clone()) {
                claims.push(claim);
                claim_replies.push(reply);
            } else {
                let _ = reply.send(ClaimedBatch::default());
            }
        }
        let (mut commands, mut replies, mut bytes) = (Vec::new(), Vec::new(), 0);
        while commands.len() < MAX_COMMIT_COMMANDS && bytes < MAX_COMMIT_BYTES {
            let joins = |request: &mut Request| {
                matches!(request, Request::Commit(..) | Request::Barrier(_))
            };
            match self.queue.pop_front_if(joins) {
                Some(Request::Commit(batch, reply)) => {
                    bytes += batch.iter().map(Command::bytes).sum::<usize>();
                    let awaits_members = batch.iter().any(|it| matches!(it, Command::Set { .. }));
                    replies.push((batch.len(), awaits_members, reply));
                    commands.extend(batch);
                }
                Some(Request::Barrier(reply)) => replies.push((0, true, reply)),
                _ => break,
            }
        }
        if claims.is_empty() && replies.is_empty() {
            return Ok(());
        }
        let bytes = claims
            .iter()
            .fold(bytes, |sum, it| sum.saturating_add(it.max_bytes));
        let new_version = replies.iter().any(|&(_, awaits_members, _)| awaits_members);
        let is_large = cost_bytes(&commands) > LARGE_TRANSACTION_BYTES;
        let commit = self.connection.commit(commands, &claims, new_version);
        let committed = instance
            .while_working(QUERY_TIMEOUT + transfer_time(bytes), is_large, commit)
            .await?;

        for (reply, claimed) in claim_replies.into_iter().zip(committed.claimed) {
            let _ = reply.send(claimed);
        }
        let mut outcomes = committed.outcomes.into_iter();
        for (count, awaits_members, reply) in replies {
            let outcomes = outcomes.by_ref().take(count).collect();
            if awaits_members {
                self.unpropagated
                    .push((committed.settings_version, outcomes, reply));
            } else {
                let _ = reply.send(outcomes);
            }
        }
        Ok(())
    }
}
