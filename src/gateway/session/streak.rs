//! Telling when a connection takes nothing but released messages, and could wait a moment for them.
//!
//! Ordinary messages never count: they may be replies that a publisher elsewhere waits for.

use std::ops::Range;

use crate::amqp::Reader;
use crate::gateway::methods::{self, MethodId};

/// Releases in a row, with nothing but acks between them, before the next are in no hurry.
const LENGTH: u32 = 256;
/// With such a prefetch, the broker would often be waiting for an ack.
const NARROW: Range<u16> = 1..1000;

#[derive(Debug, Default)]
pub struct Streak {
    is_narrow: bool,
    last_was_release: bool,
    length: u32,
}

impl Streak {
    pub fn on_client(&mut self, id: MethodId, mut fields: Reader<'_>) {
        if id == methods::QOS {
            let prefetch = fields.u32().and_then(|_bytes| fields.u16());
            self.is_narrow |= prefetch.is_ok_and(|count| NARROW.contains(&count));
        }
        if id != methods::ACK {
            self.length = 0;
        }
    }

    pub fn on_broker(&mut self, id: MethodId) {
        if !std::mem::take(&mut self.last_was_release) || id != methods::DELIVER {
            self.length = 0;
        }
    }

    /// The delivery that the broker announced last is a released message.
    pub fn on_release(&mut self) {
        self.last_was_release = !self.is_narrow;
        self.length = self.length.saturating_add(1);
    }

    /// The deliveries since the last call that were in no hurry.
    pub fn take_unhurried(&mut self) -> u32 {
        let unhurried = self.length.saturating_sub(LENGTH);
        self.length -= unhurried;
        unhurried
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 1,000 releases, with `between` ahead of each hundred.
    fn unhurried(prefetch: u16, between: impl Fn(&mut Streak)) -> u32 {
        let mut streak = Streak::default();
        let qos = [&[0; 4][..], &prefetch.to_be_bytes(), &[0]].concat();
        streak.on_client(methods::QOS, Reader(&qos));
        let hundred = |_| {
            between(&mut streak);
            for _ in 0..100 {
                streak.on_broker(methods::DELIVER);
                streak.on_release();
            }
            streak.take_unhurried()
        };
        (0..10).map(hundred).sum()
    }

    fn from_client(id: MethodId) -> impl Fn(&mut Streak) {
        move |streak| streak.on_client(id, Reader(&[]))
    }

    #[test]
    fn releases_can_wait_only_with_a_wide_prefetch_and_no_other_traffic() {
        for prefetch in [0, 1000] {
            assert_eq!(
                unhurried(prefetch, from_client(methods::ACK)),
                1000 - LENGTH
            );
        }
        assert_eq!(unhurried(999, |_| {}), 0);
        assert_eq!(unhurried(0, from_client(methods::PUBLISH)), 0);
        assert_eq!(unhurried(0, from_client(methods::TX_COMMIT)), 0);
        assert_eq!(unhurried(0, |it| it.on_broker(methods::ACK)), 0);
        assert_eq!(unhurried(0, |it| it.on_broker(methods::DELIVER)), 0);
    }
}
