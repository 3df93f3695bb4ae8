//! This model of a lane drives a window, between the model of the broker and a store in memory.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::simulated_broker::{Broker, ModelChannel, receipt};
use crate::broker::{ChannelRequest, DryRun};
use crate::message::{Reason, Target};
use crate::release::preflight::{Prepared, PreparedPublish};
use crate::release::window::{Outcome, Window};
use crate::store::{Record, Stored};

pub const MEMORY: usize = 1 << 20;

pub struct Lane {
    pub window: Window<ModelChannel>,
    pub broker: Rc<RefCell<Broker>>,
    pub memory: Arc<Semaphore>,
    /// This list has the routing key of each message, at the number of the message.
    pub keys: Vec<u8>,
    pub due: BTreeSet<u64>,
    pub claimed: BTreeSet<u64>,
    pub confirmed: BTreeSet<u64>,
    pub in_doubt: BTreeSet<u64>,
    pub failed: BTreeMap<u64, Reason>,
    pub postponed: BTreeSet<u64>,
}

impl Lane {
    pub fn new(parked_max: usize) -> Self {
        Self {
            window: Window::new(parked_max),
            broker: Rc::default(),
            memory: Semaphore::new(MEMORY).into(),
            keys: Vec::new(),
            due: BTreeSet::new(),
            claimed: BTreeSet::new(),
            confirmed: BTreeSet::new(),
            in_doubt: BTreeSet::new(),
            failed: BTreeMap::new(),
            postponed: BTreeSet::new(),
        }
    }

    /// Adds due messages with these routing keys.
    pub fn add(&mut self, keys: impl IntoIterator<Item = u8>) {
        for key in keys {
            self.due.insert(self.keys.len() as u64);
            self.keys.push(key);
        }
    }

    /// Claims and dispatches up to `most` messages. Returns true if there was a message.
    pub fn claim(&mut self, most: usize) -> bool {
        if self.due.is_empty() || self.window.claim_limit(true) == 0 {
            return false;
        }
        if self.window.current().is_none() {
            let is_exclusive = matches!(
                self.window.need(),
                ChannelRequest::Exclusive | ChannelRequest::ExclusiveIfIdle
            );
            let index = self.broker.borrow_mut().borrow_channel(is_exclusive);
            let broker = self.broker.clone();
            self.window.open(ModelChannel { broker, index });
        }
        let count = self.window.claim_limit(true).min(most);
        let numbers = Vec::from_iter(std::iter::from_fn(|| self.due.pop_first()).take(count));
        self.claimed.extend(&numbers);
        let memory = self.memory.clone().try_acquire_many_owned(8 * count as u32);
        let claimed = Vec::from_iter(numbers.into_iter().map(|it| self.message(it)));
        self.window.dispatch(claimed, memory.ok());
        self.settle();
        true
    }

    /// Passes up to `most` of the broker's events to the window. Returns true if there was an
    /// event.
    pub fn hear(&mut self, most: usize) -> bool {
        for heard in 0..most {
            let next = self
                .window
                .channels()
                .enumerate()
                .find_map(|(index, channel)| {
                    Some((
                        index,
                        channel.broker.borrow_mut().channels[channel.index]
                            .events
                            .pop_front()?,
                    ))
                });
            let Some((index, event)) = next else {
                return heard > 0;
            };
            self.window.on_event(index, event);
            self.settle();
        }
        true
    }

    /// Lets this many ticks pass, and runs the lane and the broker until they are idle between
    /// ticks.
    pub fn run(&mut self, ticks: usize) {
        for tick in 0..=ticks {
            if tick > 0 {
                self.tick();
            }
            loop {
                let has_claimed = self.claim(usize::MAX);
                let channels = self.broker.borrow().channels.len();
                (0..channels).for_each(|it| self.broker.borrow_mut().work(it, usize::MAX));
                if !(self.hear(usize::MAX) || has_claimed) {
                    break;
                }
            }
        }
    }

    pub fn tick(&mut self) {
        self.window.tick();
        if self.window.wants_ping() && !self.broker.borrow().is_paused {
            self.window.on_ping();
        }
        self.settle();
    }

    pub fn queue(&self, key: u8) -> Vec<u64> {
        self.broker
            .borrow()
            .queues
            .get(&key)
            .cloned()
            .unwrap_or_default()
    }

    pub fn numbers_of(&self, key: u8) -> Vec<u64> {
        Vec::from_iter(
            (0..)
                .zip(&self.keys)
                .filter(|it| *it.1 == key)
                .map(|it| it.0),
        )
    }

    pub fn settle(&mut self) {
        self.window.close_if_done();
        for outcome in self.window.outcomes.drain(..) {
            let (number, in_doubt) = match outcome {
                Outcome::Confirmed { sequence, .. } => {
                    self.confirmed.insert(sequence);
                    (sequence, true)
                }
                Outcome::Failed {
                    stored,
                    error,
                    in_doubt,
                } => {
                    self.failed.insert(stored.sequence, error.reason);
                    (stored.sequence, in_doubt)
                }
                Outcome::PutBack { sequence, in_doubt } => {
                    self.due.insert(sequence);
                    (sequence, in_doubt)
                }
                Outcome::Postponed(stored) => {
                    self.postponed.insert(stored.sequence);
                    (stored.sequence, false)
                }
            };
            assert!(self.claimed.remove(&number), "{number} has two outcomes");
            self.in_doubt.extend(in_doubt.then_some(number));
        }
    }

    fn message(&self, number: u64) -> (Stored, Prepared) {
        let body = bytes::Bytes::from(number.to_le_bytes().to_vec());
        let publish = PreparedPublish {
            dry_run: DryRun::new(b"", &[self.keys[number as usize]], &Default::default()),
            properties: Vec::new(),
            body: body.clone(),
            first_due_ms: 0,
            next_run: None,
            is_reply: false,
            has_ended_a_connection: self.failed.contains_key(&number)
                && self.in_doubt.contains(&number),
        };
        let stored = Stored {
            receipt: receipt(number),
            sequence: number,
            in_doubt: self.in_doubt.contains(&number),
            record: Record {
                target: Target::new("/", ""),
                due_ms: 0,
                id: None,
                envelope: Default::default(),
            },
            body_bytes: body.len(),
        };
        (stored, Ok(publish))
    }
}
