//! Which exchanges of a vhost are delayed ones.

use std::sync::Arc;

use foldhash::HashMap;
use globset::GlobSet;

use crate::message::Target;
use crate::names;

/// Clients choose the names, so a connection remembers only so many.
const CACHED_MAX: usize = 1024;

/// What all connections know of marks.
pub trait MarkLookup: Send + Sync {
    /// Whether the store has a mark for the exchange.
    fn is_marked(&self, target: &Target) -> bool;

    /// Whether an exchange that has no mark has to be looked up before a frame for it passes.
    fn needs_lookup(&self, target: &Target, purpose: LookupReason) -> bool;
}

/// The frames that would make a message early if they passed to a delayed exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupReason {
    /// A publish that asks for a delay.
    Publish,
    /// A binding from another exchange.
    Bind,
}

/// One connection's view, which costs a publish no lock.
pub struct MarkCache {
    pub vhost: Arc<str>,
    patterns: Arc<GlobSet>,
    lookup: Arc<dyn MarkLookup>,
    cached: HashMap<Box<[u8]>, Option<Target>>,
}

impl MarkCache {
    pub fn new(patterns: Arc<GlobSet>, source: Arc<dyn MarkLookup>) -> Self {
        Self {
            vhost: "".into(),
            patterns,
            lookup: source,
            cached: HashMap::default(),
        }
    }

    /// The exchange as a target, if it is a delayed one.
    pub fn delayed_target(&mut self, exchange: &[u8]) -> Option<Target> {
        if let Some(known) = self.cached.get(exchange) {
            return known.clone();
        }
        if self.cached.len() >= CACHED_MAX {
            self.clear();
        }
        let target = self
            .target(exchange)
            .filter(|_| may_be_delayed(exchange))
            .filter(|it| self.patterns.is_match(&*it.exchange) || self.lookup.is_marked(it));
        self.cached.insert(exchange.into(), target.clone());
        target
    }

    /// The exchange as a target, if it may be a delayed one although it has no mark.
    pub fn target_to_look_up(&self, exchange: &[u8], purpose: LookupReason) -> Option<Target> {
        let target = self.target(exchange).filter(|_| may_be_delayed(exchange))?;
        self.lookup.needs_lookup(&target, purpose).then_some(target)
    }

    /// The broker takes no name that is not UTF-8.
    pub fn target(&self, exchange: &[u8]) -> Option<Target> {
        let exchange = str::from_utf8(exchange).ok()?;
        Some(Target::new(self.vhost.clone(), exchange))
    }

    /// Call it when the marks in the store have changed.
    pub fn clear(&mut self) {
        self.cached.clear();
    }

    /// Forgets, and frees the memory too.
    pub fn clear_and_free(&mut self) {
        self.cached = HashMap::default();
    }
}

/// The broker's exchanges and the sidecar's never are.
pub fn may_be_delayed(exchange: &[u8]) -> bool {
    !(exchange.is_empty() || exchange.starts_with(b"amq.") || names::is_own(exchange))
}
