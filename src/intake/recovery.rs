//! What a vhost's reader learns from the fault that ends one connection, for the next one.

use std::time::Duration;

use super::acks::Expected;
use super::channels::PREFETCH;
use super::poison::{self, Search};
use super::{Intake, record};
use crate::amqp::Limit;
use crate::broker::Fault;
use crate::message::Target;
use crate::names;

/// A connection that is lost this soon may have been ended by a message, if that happens again.
const SHORT_LIFE: Duration = Duration::from_secs(5);
const WIDENINGS_MAX: u32 = 3;

#[derive(Default)]
pub struct Recovery {
    /// The broker's limit for one channel, once it has been met.
    consumers_max: Option<usize>,
    short_lives: u32,
    suspects_poison: bool,
    /// How many searches in a row have removed nothing.
    misses: u32,
    /// With the readers that had a record then.
    expected: Option<(Expected, Vec<Target>)>,
    lap: Option<Lap>,
    has_progressed: bool,
}

/// One pass through a queue's returned messages, one at a time, for an [obstructed](Search) search.
/// The readable ones are stored. Each of the others ends a connection and goes to the back, so
/// those are all that is left to search.
struct Lap {
    queue: String,
    left: u32,
    crashes: u32,
}

impl Recovery {
    pub fn on_fault(&mut self, fault: &Fault, life: Duration) {
        let is_short = matches!(fault, Fault::Lost(_)) && life < SHORT_LIFE;
        self.short_lives = if is_short { self.short_lives + 1 } else { 0 };
        if poison::is_crash(fault) || self.short_lives > 1 {
            self.suspects_poison = true;
            if let Some(lap) = self.lap.as_mut().filter(|it| it.left > 0) {
                (lap.left, lap.crashes) = (lap.left - 1, lap.crashes + 1);
                self.has_progressed = true;
            }
        }
        if let Fault::Connection(close) = fault
            && close.limit() == Some(Limit::ChannelConsumers)
        {
            let number = close.text.split(['(', ')']).nth(1);
            self.consumers_max = number.and_then(|it| it.parse().ok());
        }
    }

    /// Whether the last connection has dealt with an unreadable message, so that the next need not wait.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    pub fn consumers_max(&self) -> usize {
        self.consumers_max.unwrap_or(usize::MAX)
    }

    pub fn suspects_poison(&self) -> bool {
        self.suspects_poison
    }

    /// Takes an unreadable message out of the settings queue, which is read first.
    pub async fn search_settings(&self, intake: &Intake) -> Result<(), Fault> {
        if self.suspects_poison && !intake.outages.is_down(names::SETTINGS) {
            poison::remove(&intake.context, &intake.vhost, names::SETTINGS, u32::MAX).await?;
        }
        Ok(())
    }

    /// Takes the unreadable messages out of the other queues, if there may be any.
    pub async fn search(&mut self, intake: &Intake) -> Result<(), Fault> {
        if !self.suspects_poison || self.lap.as_ref().is_some_and(|it| it.left > 0) {
            return Ok(());
        }
        let lap = self.lap.take();
        // A search that breaks off can leave a queue out of order, so this is put back only at the end.
        let expected = self.expected.take();
        // A search that missed may have had more returned messages before it than it looked at.
        let widest = u32::from(PREFETCH) << self.misses.min(WIDENINGS_MAX);
        self.misses = self.misses.saturating_add(1);
        for queue in intake.working_queues() {
            let lap = lap.as_ref().filter(|it| it.queue == queue);
            let window = lap.map_or(widest, |it| it.crashes);
            let search = poison::remove(&intake.context, &intake.vhost, &queue, window).await?;
            self.has_progressed |= search != Search::Clean;
            if search == Search::Removed {
                self.misses = 0;
            }
            if let Search::Obstructed(left) = search {
                let crashes = 0;
                self.lap = Some(Lap {
                    queue,
                    left,
                    crashes,
                });
                return Ok(());
            }
        }
        (self.suspects_poison, self.expected) = (false, expected);
        Ok(())
    }

    /// The only queue to read, one message at a time.
    pub fn lap_queue(&self) -> Option<&str> {
        self.lap.as_ref().map(|lap| &*lap.queue)
    }

    pub fn on_lap_delivery(&mut self) {
        if let Some(lap) = &mut self.lap {
            lap.left = lap.left.saturating_sub(1);
        }
    }

    /// For when no returned message is left.
    pub fn end_lap(&mut self) {
        self.lap = None;
    }

    pub fn expect(&mut self, expected: Expected, readers: Vec<Target>) {
        self.expected = Some((expected, readers));
    }

    /// Nothing is expected if another instance has read the queues meanwhile.
    pub fn take_expected(&mut self, intake: &Intake) -> Expected {
        let readers = record::readers(&intake.context.store, &intake.vhost);
        let expected = self.expected.take().filter(|(_, known)| *known == readers);
        expected.map(|(expected, _)| expected).unwrap_or_default()
    }
}
