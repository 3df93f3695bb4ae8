//! Releasing to one target: claim, screen, publish, settle.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio::time::{Instant, sleep_until};

use super::flight::Flight;
use super::pace::Pace;
use super::screen::Screen;
use super::settlement::Settlement;
use super::{BUDGET_BYTES, Shared};
use crate::broker::{Event, Fault, Link};
use crate::clock;
use crate::message::Target;
use crate::store::{Claim, Claimed, Stored};

/// The most that a lane has unconfirmed, and so the most that one fault can duplicate.
const WINDOW_MESSAGES: usize = 2048;
/// Behind one message that is larger, the next may be read and sent while the broker takes it.
const WINDOW_BYTES: usize = 2 << 20;
/// The most in one claim. A larger message is claimed alone.
const CLAIM_MESSAGES: usize = 256;
const CLAIM_BYTES: usize = 256 << 10;
/// A lane's first claim is smaller, so that the broker can start while the next is read.
const FIRST_CLAIM_MESSAGES: usize = 32;
/// A claim from a shared store is a transaction, which costs as much as dozens of messages. So a
/// lane that has caught up lets the next ones gather for this long.
const SHARED_CLAIM_GAP_MS: u64 = 4;
/// A lane with nothing to do ends after this long.
const IDLE: Duration = Duration::from_secs(1);
const FAULT_PAUSE: Duration = Duration::from_millis(200);

pub struct Lane {
    shared: Arc<Shared>,
    target: Target,
    waker: Arc<Notify>,
    /// The size of the next message, if one may be due. Zero if it is not known.
    due: Option<usize>,
    /// How many of the next messages go one at a time.
    suspects: usize,
    claim_messages: usize,
    flight: Option<Flight>,
    screen: Screen,
    pace: Pace,
    settlement: Settlement,
}

/// What a lane needs before it claims.
struct Clearance {
    /// Unless the lane has one already.
    flight: Option<Flight>,
    room: Option<OwnedSemaphorePermit>,
    max_bytes: usize,
}

impl Lane {
    pub fn new(shared: Arc<Shared>, target: Target, waker: Arc<Notify>) -> Self {
        let rate = shared.options.rate.filter(|_| !target.is_dead());
        Self {
            settlement: Settlement::new(shared.clone(), &target),
            shared,
            target,
            waker,
            due: None,
            suspects: 0,
            claim_messages: FIRST_CLAIM_MESSAGES,
            flight: None,
            screen: Screen::default(),
            pace: Pace::new(rate, Instant::now()),
        }
    }

    pub async fn run(mut self) -> Target {
        let stop = self.shared.context.stop.clone();
        // It outlives a turn of the loop, so that it keeps its place in the queues that it is in.
        // One that is for a flight ends with that flight.
        let mut clearance = None;
        loop {
            let stopping = stop.is_cancelled();
            let quiet = self.flight.is_none() && self.settlement.is_idle();
            if stopping && self.flight.is_none() {
                break;
            } else if stopping {
                clearance = None;
            } else if let Some(size) = self
                .due
                .filter(|_| clearance.is_none() && self.window() > 0)
            {
                let link = self.flight.as_ref().map(|it| it.channel.link.clone());
                let overlaps = (self.flight.as_ref()).is_some_and(|it| it.bytes >= WINDOW_BYTES);
                let (shared, vhost) = (self.shared.clone(), self.target.vhost.clone());
                clearance = Some(Box::pin(clear(
                    shared,
                    vhost,
                    link,
                    size,
                    overlaps,
                    self.pace.next_at,
                )));
            }
            let had_flight = self.flight.is_some();
            tokio::select! {
                biased;
                event = next_event(&mut self.flight) => self.on_event(event).await,
                () = self.settlement.progress(), if !self.settlement.is_idle() => {}
                cleared = async { clearance.as_mut()?.await }, if clearance.is_some() => {
                    clearance = None;
                    if let Some(cleared) = cleared {
                        self.release(cleared).await;
                    }
                }
                () = self.waker.notified(), if self.due.is_none() => self.due = Some(0),
                () = stop.cancelled(), if !stopping => {}
                () = async { sleep_until(self.pace.next_at.max(Instant::now() + IDLE)).await },
                    if quiet && self.due.is_none() => break,
            }
            if let Some(flight) = self.flight.take_if(|flight| flight.messages() == 0) {
                flight.land();
            }
            if had_flight && self.flight.is_none() {
                clearance = None;
            }
        }
        drop(clearance);
        self.settlement.flush().await;
        self.target
    }

    /// How many messages may be claimed now. It waits for room for a good batch.
    fn window(&self) -> usize {
        let (messages, bytes) =
            (self.flight.as_ref()).map_or((0, 0), |it| (it.messages(), it.bytes));
        let may_overlap = messages == 1 && self.due < Some(BUDGET_BYTES);
        if self.settlement.is_behind()
            || (bytes >= WINDOW_BYTES && !may_overlap)
            || messages + CLAIM_MESSAGES > WINDOW_MESSAGES
        {
            0
        } else if self.suspects > 0 {
            usize::from(messages == 0)
        } else {
            self.claim_messages.min(self.pace.burst())
        }
    }

    async fn on_event(&mut self, event: Result<Event, Fault>) {
        match (event, &mut self.flight) {
            (Ok(event), Some(flight)) => {
                if matches!(event, Event::Return(_)) && self.target.is_dead() {
                    self.screen = Screen::default();
                }
                flight.on_event(event, &mut self.settlement);
            }
            (Err(fault), _) => self.abandon(&fault).await,
            (Ok(_), None) => {}
        }
    }

    async fn release(&mut self, cleared: Clearance) {
        self.flight = self.flight.take().or(cleared.flight);
        let store = self.shared.context.store.clone();
        if store.settings().is_paused(&self.target) {
            self.due = None;
            return store.agenda().post(&self.target, 0);
        }
        let claim = Claim {
            target: self.target.clone(),
            now_ms: clock::now_ms(),
            max_messages: self.window(),
            max_bytes: cleared.max_bytes,
        };
        let now_ms = claim.now_ms;
        let Ok(Claimed { messages, next }) = store.claim(claim).await else {
            self.pace.next_at = self.pace.next_at.max(Instant::now() + FAULT_PAUSE);
            return;
        };
        self.due = next
            .filter(|&(due_ms, _)| due_ms <= now_ms)
            .map(|(_, size)| size);
        if let (None, Some((due_ms, _))) = (self.due, next) {
            let rests = store.is_shared() && !messages.is_empty();
            let rested_ms = now_ms + if rests { SHARED_CLAIM_GAP_MS } else { 0 };
            store.agenda().post(&self.target, due_ms.max(rested_ms));
        }
        self.claim_messages = CLAIM_MESSAGES;
        self.pace.spend(messages.len(), Instant::now());
        self.suspects = self.suspects.saturating_sub(messages.len());
        self.publish(messages, cleared.room).await;
    }

    async fn publish(&mut self, messages: Vec<Stored>, mut room: Option<OwnedSemaphorePermit>) {
        let Some(flight) = &mut self.flight else {
            return;
        };
        let stop = &self.shared.context.stop;
        let screened = stop.run_until_cancelled(self.screen.screen(&flight.publisher, &messages));
        let Some(Ok(verdicts)) = screened.await else {
            for stored in messages {
                self.settlement.put_back(stored.sequence, false);
            }
            self.pace.next_at = self.pace.next_at.max(Instant::now() + FAULT_PAUSE);
            return self.settlement.flush().await;
        };
        for (stored, verdict) in messages.into_iter().zip(verdicts) {
            match verdict {
                Ok(parcel) => {
                    let share = room.as_mut().and_then(|room| {
                        room.split(stored.record.payload.len().min(room.num_permits()))
                    });
                    flight.send(stored, parcel, share);
                }
                Err(setback) => self.settlement.failed(stored, setback, false),
            }
        }
        flight.channel.flush();
    }

    async fn abandon(&mut self, fault: &Fault) {
        if let Some(flight) = self.flight.take() {
            self.suspects += flight.abandon(fault, &mut self.settlement);
        }
        self.screen = Screen::default();
        // What was put back has to be in its place before the next claim, to keep the order.
        self.settlement.flush().await;
    }
}

async fn next_event(flight: &mut Option<Flight>) -> Result<Event, Fault> {
    match flight {
        Some(flight) => flight.channel.next().await,
        None => pending().await,
    }
}

/// Waits for the pace, a usable connection and memory. `None` if the connection failed first.
async fn clear(
    shared: Arc<Shared>,
    vhost: Arc<str>,
    link: Option<Link>,
    size: usize,
    overlaps: bool,
    not_before: Instant,
) -> Option<Clearance> {
    if not_before > Instant::now() {
        sleep_until(not_before).await;
    }
    let flight = match link {
        Some(link) => link.await_blocked(false).await.ok().map(|()| None)?,
        None => {
            let outlet = shared.context.outlets.of(&vhost);
            let open = async {
                let publisher = outlet.publisher().await?;
                publisher.link.await_blocked(false).await?;
                Flight::open(publisher).await
            };
            let opened = open.await;
            let error = opened.as_ref().err().map(Fault::to_string);
            (shared.context.metrics.failures).set_connection_error(&vhost, error);
            let Ok(flight) = opened else {
                outlet.await_retry().await;
                tokio::time::sleep(Duration::from_millis(10)).await;
                return None;
            };
            Some(flight)
        }
    };
    let budget = match size {
        _ if overlaps => &shared.overlap_budget,
        0..=CLAIM_BYTES => &shared.budget,
        _ => &shared.large_budget,
    };
    let max_bytes = size.max(CLAIM_BYTES);
    let room = budget
        .clone()
        .acquire_many_owned(max_bytes.min(BUDGET_BYTES) as u32);
    Some(Clearance {
        flight,
        room: room.await.ok(),
        max_bytes,
    })
}
