//! This file defines the arguments and results of claims, listings and statistics.

use super::{Loaded, Position, Stored};
use crate::message::Target;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimRequest {
    pub target: Target,
    pub now_ms: u64,
    pub max_messages: usize,
    /// This limit on stored bytes is never exceeded, not even by the first message.
    pub max_bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClaimedBatch {
    pub messages: Vec<Loaded>,
    /// This pair is the due time and the stored size of the first message that the claim left. A
    /// caller that stops claiming must pass that time to
    /// [`WakeQueue::wake_at`](super::WakeQueue::wake_at).
    pub next: Option<(u64, usize)>,
}

/// A filter selects targets by name. A name that is absent matches every target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TargetFilter {
    pub vhost: Option<String>,
    pub exchange: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListQuery {
    pub targets: TargetFilter,
    /// A message at this position is included.
    pub from: Position,
    /// A message that is due at this time is included.
    pub until_ms: u64,
    pub max_messages: usize,
    /// The page ends with the message that takes its stored size, bodies included, past this limit.
    pub max_bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListPage {
    pub messages: Vec<Stored>,
    /// The next page starts at this position. The last page has none.
    pub next: Option<Position>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetStats {
    pub target: Target,
    pub messages: u64,
    pub bytes: u64,
    /// This is the earliest due time of the target, claimed messages included.
    pub first_due_ms: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    pub store_bytes: u64,
    /// The free space on the store's disk is unknown for PostgreSQL.
    pub free_bytes: Option<u64>,
    /// Repairs have set this many messages aside, in lists that are still in the data folder.
    pub damaged_messages: u64,
    /// This process has repaired damage this many times.
    pub repairs: u64,
}

impl TargetFilter {
    pub fn matches(&self, target: &Target) -> bool {
        let fits = |wanted: &Option<String>, name| wanted.as_deref().is_none_or(|it| it == name);
        fits(&self.vhost, &*target.vhost) && fits(&self.exchange, &*target.exchange)
    }
}
