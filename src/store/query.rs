//! Questions to a store, and their answers.

use super::{Loaded, Position, Stored};
use crate::message::Target;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimRequest {
    pub target: Target,
    pub now_ms: u64,
    pub max_messages: usize,
    /// Of stored bytes. Never exceeded, not even by the first message.
    pub max_bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClaimedBatch {
    pub messages: Vec<Loaded>,
    /// The due time and stored size of the first message that was left. The caller posts it to
    /// the agenda when it stops claiming.
    pub next: Option<(u64, usize)>,
}

/// Some targets. An absent name matches all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TargetFilter {
    pub vhost: Option<String>,
    pub exchange: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListQuery {
    pub targets: TargetFilter,
    /// Inclusive.
    pub from: Position,
    /// Inclusive.
    pub until_ms: u64,
    pub max_messages: usize,
    /// The page ends with the message that passes this many bytes.
    pub max_bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ListPage {
    pub messages: Vec<Stored>,
    /// Where the next page starts, if there is one.
    pub next: Option<Position>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TargetStats {
    pub target: Target,
    pub messages: u64,
    pub bytes: u64,
    /// The earliest due time, claimed messages included.
    pub first_due_ms: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    pub store_bytes: u64,
    /// Left on the store's disk, where that can be known.
    pub free_bytes: Option<u64>,
    /// Those that were set aside, and whose lists are still in the data folder.
    pub damaged_messages: u64,
    /// How often this process has repaired damage.
    pub repairs: u64,
}

impl TargetFilter {
    pub fn matches(&self, target: &Target) -> bool {
        let fits = |wanted: &Option<String>, name| wanted.as_deref().is_none_or(|it| it == name);
        fits(&self.vhost, &*target.vhost) && fits(&self.exchange, &*target.exchange)
    }
}
