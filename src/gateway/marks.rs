//! Which exchanges of a vhost are delayed ones.

use std::sync::Arc;

use foldhash::HashMap;
use globset::GlobSet;

use crate::message::Target;
use crate::names;

/// Clients choose the names, so a connection remembers only so many.
const REMEMBERED_MAX: usize = 1024;

/// What all connections know of marks.
pub trait Source: Send + Sync {
    /// Whether the store has a mark for the exchange.
    fn is_marked(&self, target: &Target) -> bool;

    /// Whether an exchange that has no mark has to be looked up before a frame for it passes.
    fn needs_lookup(&self, target: &Target, purpose: Purpose) -> bool;
}

/// The frames that would make a message early if they passed to a delayed exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A publish that asks for a delay.
    Publish,
    /// A binding from another exchange.
    Bind,
}

/// One connection's view, which costs a publish no lock.
pub struct Marks {
    pub vhost: Arc<str>,
    patterns: Arc<GlobSet>,
    source: Arc<dyn Source>,
    remembered: HashMap<Box<[u8]>, Option<Target>>,
}

impl Marks {
    pub fn new(patterns: Arc<GlobSet>, source: Arc<dyn Source>) -> Self {
        Self {
            vhost: "".into(),
            patterns,
            source,
            remembered: HashMap::default(),
        }
    }

    /// The exchange as a target, if it is a delayed one.
    pub fn delayed(&mut self, exchange: &[u8]) -> Option<Target> {
        if let Some(known) = self.remembered.get(exchange) {
            return known.clone();
        }
        if self.remembered.len() >= REMEMBERED_MAX {
            self.forget();
        }
        let target = (self.target(exchange).filter(|_| may_be_delayed(exchange)))
            .filter(|it| self.patterns.is_match(&*it.exchange) || self.source.is_marked(it));
        self.remembered.insert(exchange.into(), target.clone());
        target
    }

    /// The exchange as a target, if it may be a delayed one although it has no mark.
    pub fn to_look_up(&self, exchange: &[u8], purpose: Purpose) -> Option<Target> {
        let target = self.target(exchange).filter(|_| may_be_delayed(exchange))?;
        self.source.needs_lookup(&target, purpose).then_some(target)
    }

    /// The broker takes no name that is not UTF-8.
    pub fn target(&self, exchange: &[u8]) -> Option<Target> {
        let exchange = str::from_utf8(exchange).ok()?;
        Some(Target::new(self.vhost.clone(), exchange))
    }

    /// Call it when the marks in the store have changed.
    pub fn forget(&mut self) {
        self.remembered.clear();
    }

    /// Forgets, and frees the memory too.
    pub fn shrink(&mut self) {
        self.remembered = HashMap::default();
    }
}

/// The broker's exchanges and the sidecar's never are.
pub fn may_be_delayed(exchange: &[u8]) -> bool {
    !(exchange.is_empty() || exchange.starts_with(b"amq.") || names::is_own(exchange))
}
