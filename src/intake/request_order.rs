//! Makes the requests for one id act in the order sent, when the broker delivers them in another.
//!
//! A queue keeps the order of messages with the same priority, and so does the path of those that
//! expire there. Each such set is an [`OrderedGroup`]. Between groups, only arrival stamps show the
//! order. The sidecar therefore remembers the stamp of each request, and drops a later delivery
//! that the request would have undone, had the two come in order.
//!
//! Stamps come from the clocks of several nodes, so they are used as little as possible: never
//! within a group, never when they are equal, and only until the queue has been seen empty. After
//! that, nothing that a request has overtaken can still be in it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use siphasher::sip128::{Hasher128, SipHasher13};
use tokio::time::Instant;

use crate::message::Action;
use crate::names;

/// A vhost remembers at most this many ids, at about 100 bytes each.
const REMEMBERED_MAX: usize = 100_000;
/// Deliveries that were in transit when their queue was seen empty get this long to arrive.
pub const DELIVERY_GRACE: Duration = Duration::from_millis(100);
/// An expired message gets this long to move from its queue to [`names::EXPIRED`].
const EXPIRY_GRACE: Duration = Duration::from_secs(5);

/// A group is a set of one queue's deliveries that the broker keeps in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OrderedGroup {
    pub priority: Option<u8>,
    pub has_expired: bool,
}

/// An arrival stamp holds the time at which a message reached the broker, and its delivery tag.
#[derive(Clone, Copy, Debug)]
pub struct ArrivalStamp {
    pub stamp_ms: u64,
    pub tag: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    Cancel,
    Replace,
    Keep,
}

pub struct RequestOrder {
    hasher: SipHasher13,
    queues: BTreeMap<String, QueueHistory>,
    remembered: usize,
    polled_at: Instant,
    swept_at: Instant,
}

#[derive(Default)]
struct QueueHistory {
    groups: BTreeMap<OrderedGroup, HashMap<u128, LastStamps>>,
    last_tag: u64,
    /// This is the tag of the last request before the queue was seen empty, and the time of that.
    emptied: Option<(u64, Instant)>,
    /// Every message that the requests up to this tag have overtaken has come, unless it expired.
    drained_tag: u64,
    /// This was the value of `drained_tag` at the last sweep.
    swept_tag: u64,
}

/// These are the stamps of the last requests for an id. A stamp is zero if there was no request.
#[derive(Clone, Copy, Default)]
struct LastStamps {
    /// This is the stamp of the last cancel or replacement, which undoes every request before it.
    overrides_ms: u64,
    keep_ms: u64,
    tag: u64,
}

impl RequestKind {
    /// Returns the id and the kind of a request, or `None` for a message that has no id.
    pub fn of(action: &Action) -> Option<(&Bytes, Self)> {
        let kind = match action {
            Action::Cancel(_) => Self::Cancel,
            Action::Schedule(schedule) if schedule.keep_existing => Self::Keep,
            Action::Schedule(_) => Self::Replace,
        };
        Some((action.id()?, kind))
    }
}

impl RequestOrder {
    pub fn new() -> Self {
        // Publishers choose the ids, and must not be able to find two with one hash.
        let key = || getrandom::u64().unwrap_or(0);
        Self {
            hasher: SipHasher13::new_with_keys(key(), key()),
            queues: BTreeMap::new(),
            remembered: 0,
            polled_at: Instant::now(),
            swept_at: Instant::now(),
        }
    }

    /// Records a request. Returns true if it must have no effect because a later one came first.
    pub fn is_overtaken(
        &mut self,
        (queue, group): (String, OrderedGroup),
        id: impl Hash,
        kind: RequestKind,
        sent: ArrivalStamp,
    ) -> bool {
        if self.remembered >= REMEMBERED_MAX {
            self.forget_oldest();
        }
        let mut hasher = self.hasher;
        id.hash(&mut hasher);
        let id = hasher.finish128().as_u128();
        let queue = self.queues.entry(queue).or_default();

        let others = queue
            .groups
            .iter_mut()
            .filter(|(other, _)| **other != group);
        let others = others.filter_map(|(_, ids)| ids.get_mut(&id));
        let mut others: Vec<_> = others
            .filter(|seen| group.has_expired || seen.tag > queue.drained_tag)
            .collect();
        if others.iter().any(|seen| seen.overrides_ms > sent.stamp_ms) {
            return true;
        }
        let is_before_keep = others.iter().any(|seen| seen.keep_ms > sent.stamp_ms);
        if kind == RequestKind::Replace {
            others.iter_mut().for_each(|seen| seen.keep_ms = 0);
        }

        let ids = queue.groups.entry(group).or_default();
        let seen = ids.entry(id).or_insert_with(|| {
            self.remembered += 1;
            LastStamps::default()
        });
        if seen.tag <= queue.drained_tag {
            *seen = LastStamps::default();
        }
        match kind {
            RequestKind::Cancel | RequestKind::Replace => seen.overrides_ms = sent.stamp_ms,
            RequestKind::Keep => seen.keep_ms = sent.stamp_ms,
        }
        (seen.tag, queue.last_tag) = (sent.tag, sent.tag);
        // A cancel would remove a message that was sent after it.
        kind == RequestKind::Cancel && is_before_keep
    }

    /// Returns when to ask for the queues' depths next, or `None` if no request is remembered.
    pub fn next_poll_at(&self) -> Option<Instant> {
        let is_open = self.queues.values().any(|it| it.last_tag > it.drained_tag);
        let pause = if is_open {
            DELIVERY_GRACE
        } else {
            EXPIRY_GRACE
        };
        (!self.queues.is_empty()).then(|| self.polled_at + pause)
    }

    /// Returns those of the `consumed` queues whose depth matters. Call this only when no reply is
    /// outstanding.
    pub fn queues_to_poll(&mut self, consumed: &BTreeSet<String>) -> Vec<String> {
        self.polled_at = Instant::now();
        for (name, queue) in &mut self.queues {
            if !consumed.contains(name) {
                queue.drained_tag = queue.last_tag;
            }
        }
        let matters = |name: &&String| {
            let queue = self.queues.get(*name);
            *name == names::EXPIRED || queue.is_some_and(|it| it.last_tag > it.drained_tag)
        };
        consumed.iter().filter(matters).cloned().collect()
    }

    /// Records the broker's count of the messages that a queue has not yet delivered.
    pub fn on_depth(&mut self, name: &str, messages: u32) {
        if let Some(queue) = self.queues.get_mut(name) {
            if let Some((tag, _)) = queue.emptied.take_if(|it| it.1.elapsed() >= DELIVERY_GRACE) {
                queue.drained_tag = tag;
            }
            if messages == 0 {
                queue
                    .emptied
                    .get_or_insert((queue.last_tag, Instant::now()));
            }
        } else if name == names::EXPIRED && messages == 0 && self.swept_at.elapsed() >= EXPIRY_GRACE
        {
            self.sweep();
        }
    }

    /// Forgets the requests whose queue was drained at the sweep before this one.
    fn sweep(&mut self) {
        self.swept_at = Instant::now();
        self.queues.retain(|_, queue| {
            let swept_tag = std::mem::replace(&mut queue.swept_tag, queue.drained_tag);
            queue.groups.retain(|_, ids| {
                self.remembered -= forget_up_to(ids, swept_tag);
                !ids.is_empty()
            });
            !queue.groups.is_empty()
        });
    }

    /// Forgets the older half of the largest group, so that a backlog does not push out the few
    /// cancels that overtook it.
    fn forget_oldest(&mut self) {
        let groups = self
            .queues
            .values_mut()
            .flat_map(|it| it.groups.values_mut());
        if let Some(ids) = groups.max_by_key(|ids| ids.len()) {
            let mut tags = Vec::from_iter(ids.values().map(|seen| seen.tag));
            let (_, median, _) = tags.select_nth_unstable(ids.len() / 2);
            self.remembered -= forget_up_to(ids, *median);
        }
    }
}

/// Removes the ids whose last request has at most this tag, and returns how many it removed.
fn forget_up_to(ids: &mut HashMap<u128, LastStamps>, tag: u64) -> usize {
    let before = ids.len();
    ids.retain(|_, seen| seen.tag > tag);
    ids.shrink_to_fit();
    before - ids.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUEUE: &str = "x-delayed";

    struct Reader(RequestOrder, u64);

    impl Reader {
        fn is_overtaken(
            &mut self,
            priority: u8,
            id: usize,
            kind: RequestKind,
            stamp_ms: u64,
        ) -> bool {
            let group = OrderedGroup {
                priority: Some(priority),
                has_expired: false,
            };
            self.1 += 1;
            let tag = self.1;
            self.0.is_overtaken(
                (QUEUE.into(), group),
                id,
                kind,
                ArrivalStamp { stamp_ms, tag },
            )
        }
    }

    #[test]
    fn stamps_decide_only_between_groups_and_only_when_they_differ() {
        let mut reader = Reader(RequestOrder::new(), 0);
        assert!(!reader.is_overtaken(9, 1, RequestKind::Cancel, 50));
        assert!(reader.is_overtaken(0, 1, RequestKind::Replace, 49));
        assert!(!reader.is_overtaken(0, 2, RequestKind::Replace, 49));
        assert!(!reader.is_overtaken(0, 1, RequestKind::Keep, 50));
        assert!(!reader.is_overtaken(9, 3, RequestKind::Cancel, 50));
        assert!(!reader.is_overtaken(9, 3, RequestKind::Replace, 10));
    }

    #[test]
    fn a_request_overrides_nothing_once_its_queue_has_been_seen_empty() {
        let mut reader = Reader(RequestOrder::new(), 0);
        reader.is_overtaken(9, 1, RequestKind::Cancel, 50);
        reader.0.on_depth(QUEUE, 0);
        assert!(reader.is_overtaken(0, 1, RequestKind::Replace, 49));
        let queue = reader.0.queues.get_mut(QUEUE).unwrap();
        queue.emptied.as_mut().unwrap().1 -= DELIVERY_GRACE;
        reader.0.on_depth(QUEUE, 7);
        assert!(!reader.is_overtaken(0, 1, RequestKind::Replace, 49));

        reader.0.sweep();
        reader.0.sweep();
        assert_eq!(reader.0.remembered, 1);
    }

    #[test]
    fn a_long_backlog_stays_within_the_limit_and_leaves_a_cancel_in_place() {
        let mut reader = Reader(RequestOrder::new(), 0);
        reader.is_overtaken(9, 0, RequestKind::Cancel, 50);
        for id in 1..2 * REMEMBERED_MAX {
            reader.is_overtaken(0, id, RequestKind::Replace, 10);
        }
        let groups = reader.0.queues[QUEUE].groups.values();
        assert!(groups.map(HashMap::len).sum::<usize>() <= REMEMBERED_MAX);
        assert!(reader.is_overtaken(0, 0, RequestKind::Replace, 49));
    }
}
