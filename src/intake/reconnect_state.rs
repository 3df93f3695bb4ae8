//! Carries what a vhost's reader learns from the error that ends one connection over to the next.

use std::time::Duration;

use super::acks::ExpectedRepeats;
use super::consumer_channels::PREFETCH;
use super::poison::{self, SearchOutcome};
use super::shared_state::VhostIntake;
use crate::amqp::BrokerLimit;
use crate::broker::BrokerError;
use crate::names;
use crate::store::IntakeReader;

/// A connection that is lost this soon may have been ended by a message, if that happens again.
const SHORT_CONNECTION: Duration = Duration::from_secs(5);
const WIDENINGS_MAX: u32 = 3;

#[derive(Default)]
pub struct Recovery {
    /// This is the broker's limit on the consumers of one channel, once the reader has reached it.
    consumers_max: Option<usize>,
    short_connections: u32,
    suspects_poison: bool,
    /// This many searches in a row have removed nothing.
    failed_searches: u32,
    /// The next reader expects these repeats. The list names the readers that had an ack counter
    /// when the channel crashed.
    expected: Option<(ExpectedRepeats, Vec<IntakeReader>)>,
    slow_pass: Option<SlowPass>,
    has_progressed: bool,
}

/// A slow pass reads a queue's returned messages one at a time, after a search was
/// [obstructed](SearchOutcome). The readable messages are stored. Each of the others ends a
/// connection and goes to the back, so only those are left to search.
struct SlowPass {
    queue: String,
    left: u32,
    crashes: u32,
}

impl Recovery {
    pub fn on_error(&mut self, error: &BrokerError, lifetime: Duration) {
        let is_short = matches!(error, BrokerError::Lost(_)) && lifetime < SHORT_CONNECTION;
        self.short_connections = if is_short {
            self.short_connections + 1
        } else {
            0
        };
        if poison::is_crash(error) || self.short_connections > 1 {
            self.suspects_poison = true;
            if let Some(pass) = self.slow_pass.as_mut().filter(|it| it.left > 0) {
                (pass.left, pass.crashes) = (pass.left - 1, pass.crashes + 1);
                self.has_progressed = true;
            }
        }
        if let BrokerError::ConnectionClosed(close) = error
            && close.limit() == Some(BrokerLimit::ChannelConsumers)
        {
            let number = close.text.split(['(', ')']).nth(1);
            self.consumers_max = number.and_then(|it| it.parse().ok());
        }
    }

    /// Returns true if the last connection dealt with an unreadable message, so that the backoff
    /// can start anew. Clears that flag.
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
    pub async fn search_settings(&self, intake: &VhostIntake) -> Result<(), BrokerError> {
        if self.suspects_poison && !intake.outages.is_down(names::SETTINGS) {
            poison::remove(&intake.context, &intake.vhost, names::SETTINGS, u32::MAX).await?;
        }
        Ok(())
    }

    /// Takes the unreadable messages out of the other queues, if there may be any.
    pub async fn search(&mut self, intake: &VhostIntake) -> Result<(), BrokerError> {
        if !self.suspects_poison || self.slow_pass.as_ref().is_some_and(|it| it.left > 0) {
            return Ok(());
        }
        let pass = self.slow_pass.take();
        // A search that breaks off can leave a queue out of order, so the expected repeats are put
        // back only at the end.
        let expected = self.expected.take();
        // The window doubles after a search that removed nothing, because the queue may have had
        // more returned messages than that search looked at.
        let widest = u32::from(PREFETCH) << self.failed_searches.min(WIDENINGS_MAX);
        self.failed_searches = self.failed_searches.saturating_add(1);
        for queue in intake.working_queues() {
            let pass = pass.as_ref().filter(|it| it.queue == queue);
            let window = pass.map_or(widest, |it| it.crashes);
            let search = poison::remove(&intake.context, &intake.vhost, &queue, window).await?;
            self.has_progressed |= search != SearchOutcome::Clean;
            if search == SearchOutcome::Removed {
                self.failed_searches = 0;
            }
            if let SearchOutcome::Obstructed(left) = search {
                let crashes = 0;
                self.slow_pass = Some(SlowPass {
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

    /// Returns the only queue to read during a slow pass, or `None` outside one.
    pub fn slow_pass_queue(&self) -> Option<&str> {
        self.slow_pass.as_ref().map(|pass| &*pass.queue)
    }

    pub fn on_slow_pass_delivery(&mut self) {
        if let Some(pass) = &mut self.slow_pass {
            pass.left = pass.left.saturating_sub(1);
        }
    }

    /// Ends the slow pass. Call this when no returned message is left.
    pub fn end_slow_pass(&mut self) {
        self.slow_pass = None;
    }

    pub fn expect_repeats(&mut self, expected: ExpectedRepeats, readers: Vec<IntakeReader>) {
        self.expected = Some((expected, readers));
    }

    /// Takes the expected repeats. There are none if `readers` shows that another instance has read
    /// the queues meanwhile.
    pub fn take_expected(&mut self, readers: &[IntakeReader]) -> ExpectedRepeats {
        let expected = self.expected.take().filter(|(_, known)| *known == readers);
        expected.map(|(expected, _)| expected).unwrap_or_default()
    }
}
