//! Finding out how far the broker has a reader's acks, and telling the store.
//!
//! AMQP does not answer an ack, and a message whose ack was lost comes in again. If its id had been
//! cancelled meanwhile, that copy would be delivered. So the store refuses such a cancel until
//! [`Setting::Acked`] covers the message, whose receipt is made of the reader and its delivery tag.
//!
//! A round waits a moment, asks the queues something that they answer behind the acks, and moves
//! the setting on. What earlier readers left open ends when no more redeliveries come.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};

use crate::message::{Receipt, Target};
use crate::store::{self, Answer, Command, Outcome, Setting, Store, StoreError};

/// For a queue to make an ack durable, which it may do after it has answered.
const GRACE: Duration = Duration::from_millis(20);
/// On a shared store, every instance has to hear of each round.
const SHARED_GRACE: Duration = Duration::from_millis(100);
/// For a queue to take back what a lost reader held.
const REDELIVERY_GRACE: Duration = Duration::from_millis(500);
/// From RabbitMQ 4.3, that takes an outdated queue a minute if the reader's node is lost. The consumer
/// is counted meanwhile, and for as long as the node stays away.
const LOST_NODE_GRACE: Duration = Duration::from_secs(90);

pub struct Acks {
    store: Store,
    vhost: Arc<str>,
    origin: u64,
    /// The keys of the readers before this one.
    earlier: Vec<Target>,
    /// By queue, its last delivery with an id, unless the setting covers that.
    open: BTreeMap<Bytes, u64>,
    last_redelivered: u64,
    last_acked: u64,
    covered: u64,
    round: Round,
    /// The fewest and the most consumers that a queue has reported since it was asked.
    consumers: (u32, u32),
    started: Instant,
}

/// With the last delivery that had been acked when it began.
enum Round {
    None,
    Waiting(u64, Instant),
    Asked(u64),
    Storing(Answer<Vec<Outcome>>),
}

impl Acks {
    /// Once this returns, every instance knows the new reader.
    pub async fn start(store: &Store, vhost: &Arc<str>) -> Result<Self, StoreError> {
        let readers = store.settings().all(Setting::Acked).into_iter();
        let readers = readers.map(|(reader, _)| reader);
        let acks = Self {
            store: store.clone(),
            vhost: vhost.clone(),
            origin: getrandom::u64().map_err(|error| StoreError(error.to_string()))?,
            earlier: readers.filter(|it| it.vhost == *vhost).collect(),
            open: BTreeMap::new(),
            last_redelivered: 0,
            last_acked: 0,
            covered: 0,
            round: Round::None,
            consumers: (1, 1),
            started: Instant::now(),
        };
        let (reader, value) = store::acked(vhost, acks.receipt(0));
        store.submit(vec![set(reader, Some(value))]).await?;
        Ok(acks)
    }

    /// Whether messages that an earlier reader held can still come.
    pub fn expects_redeliveries(&self) -> bool {
        !self.earlier.is_empty()
    }

    pub fn receipt(&self, tag: u64) -> Receipt {
        Receipt {
            origin: self.origin,
            number: tag,
        }
    }

    pub fn on_id(&mut self, queue: &[u8], tag: u64) {
        match self.open.get_mut(queue) {
            Some(last) => *last = tag,
            None => _ = self.open.insert(Bytes::copy_from_slice(queue), tag),
        }
    }

    pub fn on_redelivery(&mut self, tag: u64) {
        self.last_redelivered = tag;
    }

    pub fn on_ack(&mut self, tag: u64) {
        self.last_acked = tag;
    }

    /// Runs the rounds, and gives those of `queues` that are to be asked. Call [`Self::on_answers`]
    /// when they have answered. Cancel safe.
    pub async fn next(&mut self, queues: &BTreeSet<String>) -> Result<Vec<String>, StoreError> {
        loop {
            match &mut self.round {
                Round::None => {
                    let grace = match () {
                        () if !self.earlier.is_empty() => REDELIVERY_GRACE,
                        () if self.open.is_empty() || self.last_acked == self.covered => {
                            pending().await
                        }
                        () if self.store.is_shared() => SHARED_GRACE,
                        () => GRACE,
                    };
                    self.round = Round::Waiting(self.last_acked, Instant::now() + grace);
                }
                &mut Round::Waiting(tag, until) => {
                    sleep_until(until).await;
                    self.round = Round::Asked(tag);
                    let matters = |queue: &&String| {
                        !self.earlier.is_empty() || self.open.contains_key(queue.as_bytes())
                    };
                    return Ok(queues.iter().filter(matters).cloned().collect());
                }
                Round::Asked(_) => pending().await,
                Round::Storing(answer) => {
                    answer.await?;
                    self.round = Round::None;
                }
            }
        }
    }

    /// A queue counts this reader. The broker says 0 for one that has not answered in time.
    pub fn on_answer(&mut self, consumers: u32) {
        let (fewest, most) = self.consumers;
        self.consumers = (fewest.min(consumers), most.max(consumers));
    }

    pub fn on_answers(&mut self) {
        let Round::Asked(tag) = self.round else {
            return;
        };
        let (fewest, most) = std::mem::replace(&mut self.consumers, (1, 1));
        if fewest == 0 {
            self.round = Round::None;
            return;
        }
        self.covered = tag;
        self.open.retain(|_, last| *last > tag);
        let (reader, value) = store::acked(&self.vhost, self.receipt(tag));
        let mut commands = vec![set(reader, Some(value))];
        if self.last_redelivered <= tag && (most == 1 || self.started.elapsed() > LOST_NODE_GRACE) {
            commands.extend(self.earlier.drain(..).map(|reader| set(reader, None)));
        }
        self.round = Round::Storing(self.store.submit(commands));
    }

    /// For when the queues have answered behind the very last ack.
    pub async fn finish(self) -> Result<(), StoreError> {
        if self.consumers.0 == 0 {
            return Ok(());
        }
        let (reader, _) = store::acked(&self.vhost, self.receipt(0));
        self.store.submit(vec![set(reader, None)]).await.map(drop)
    }
}

fn set(reader: Target, value: Option<Bytes>) -> Command {
    Command::Set {
        setting: Setting::Acked,
        target: reader,
        value,
        if_absent: false,
    }
}
