//! Caches, for one connection, which exchanges of its vhost are delayed.

use std::sync::Arc;

use foldhash::HashMap;
use globset::GlobSet;

use crate::message::{DelayLimits, Invalid, Target};
use crate::names;

/// Clients choose the exchange names, so a connection caches at most this many.
const CACHED_MAX: usize = 1024;

/// A [`MarkCache`] reads the marks that all connections share through this trait.
pub trait MarkLookup: Send + Sync {
    /// Returns true if the store has a mark for the exchange.
    fn is_marked(&self, target: &Target) -> bool;

    /// Returns true if the exchange is known to have the shim's type, and xdelay's user may release
    /// to it.
    fn is_shim_exchange(&self, target: &Target) -> bool;

    /// Returns what the policies and the exchange's declare say about its messages.
    fn terms(&self, target: &Target) -> PublishTerms;

    /// Counts a message toward the exchange's quota, or refuses it if that is full.
    fn admit(&self, target: &Target, max_bytes: u64, bytes: u64) -> Result<(), Invalid>;

    /// Returns true if an exchange that has no mark must be looked up on the broker before a frame
    /// for it is forwarded.
    fn needs_lookup(&self, target: &Target, reason: LookupReason) -> bool;
}

/// A lookup is made for these kinds of frame, which would deliver a message early if they were
/// forwarded to a delayed exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupReason {
    /// The frame is a publish that asks for a delay.
    Publish,
    /// The frame binds the exchange to a source exchange.
    Bind,
}

/// The gateway holds the publishes that ask for a delay on such an exchange.
#[derive(Clone, Debug)]
pub struct DelayedExchange {
    pub target: Target,
    /// An exchange that has no mark, and that matches no pattern, has the shim's type.
    pub is_marked: bool,
    pub terms: PublishTerms,
}

/// These terms apply to each message that the gateway holds for an exchange.
#[derive(Clone, Copy, Debug)]
pub struct PublishTerms {
    pub delay_limits: DelayLimits,
    pub default_delay_ms: Option<u64>,
    pub max_bytes: Option<u64>,
}

impl PublishTerms {
    pub const NONE: Self = Self {
        delay_limits: DelayLimits {
            max_delay_ms: u64::MAX,
            spread_ms: 0,
        },
        default_delay_ms: None,
        max_bytes: None,
    };
}

/// Each connection has its own cache, so that a publish takes no lock.
pub struct MarkCache {
    pub vhost: Arc<str>,
    patterns: Arc<GlobSet>,
    lookup: Arc<dyn MarkLookup>,
    cached: HashMap<Box<[u8]>, Option<DelayedExchange>>,
}

impl MarkCache {
    pub fn new(patterns: Arc<GlobSet>, lookup: Arc<dyn MarkLookup>) -> Self {
        Self {
            vhost: "".into(),
            patterns,
            lookup,
            cached: HashMap::default(),
        }
    }

    /// Returns the exchange as a target if it has a mark or matches a pattern.
    pub fn marked_target(&mut self, exchange: &[u8]) -> Option<Target> {
        let delayed = self.delayed_exchange(exchange)?;
        delayed.is_marked.then_some(delayed.target)
    }

    pub fn delayed_exchange(&mut self, exchange: &[u8]) -> Option<DelayedExchange> {
        if let Some(known) = self.cached.get(exchange) {
            return known.clone();
        }
        if self.cached.len() >= CACHED_MAX {
            self.clear();
        }
        let target = self.target(exchange).filter(|_| may_be_delayed(exchange));
        let delayed = target.and_then(|target| {
            let is_marked =
                self.patterns.is_match(&*target.exchange) || self.lookup.is_marked(&target);
            (is_marked || self.lookup.is_shim_exchange(&target)).then(|| DelayedExchange {
                terms: self.lookup.terms(&target),
                target,
                is_marked,
            })
        });
        self.cached.insert(exchange.into(), delayed.clone());
        delayed
    }

    /// Counts a message toward its exchange's quota, or refuses it if that is full.
    pub fn admit(&self, target: &Target, terms: PublishTerms, bytes: u64) -> Result<(), Invalid> {
        let admit = |max_bytes| self.lookup.admit(target, max_bytes, bytes);
        terms.max_bytes.map_or(Ok(()), admit)
    }

    /// Returns the exchange as a target if it may be a delayed exchange although it has no mark.
    pub fn target_to_look_up(&self, exchange: &[u8], reason: LookupReason) -> Option<Target> {
        let target = self.target(exchange).filter(|_| may_be_delayed(exchange))?;
        self.lookup.needs_lookup(&target, reason).then_some(target)
    }

    /// Returns the exchange as a target, or `None` if its name is not UTF-8, which the broker would
    /// refuse.
    pub fn target(&self, exchange: &[u8]) -> Option<Target> {
        let exchange = str::from_utf8(exchange).ok()?;
        Some(Target::new(self.vhost.clone(), exchange))
    }

    /// Empties the cache. The session calls this when the marks or the shim's answers change.
    pub fn clear(&mut self) {
        self.cached.clear();
    }

    pub fn clear_and_free(&mut self) {
        self.cached = HashMap::default();
    }
}

/// Returns false for the broker's built-in exchanges and for xdelay's own, which are never delayed.
pub fn may_be_delayed(exchange: &[u8]) -> bool {
    !(exchange.is_empty() || exchange.starts_with(b"amq.") || names::is_own(exchange))
}
