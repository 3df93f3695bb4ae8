//! Finds redeliveries that a later request for the same id has overtaken.
//!
//! A queue normally returns a lost reader's messages ahead of all others. From RabbitMQ 4.3 it can
//! keep them for a minute, while the next reader reads on. A message that is stored then would
//! outlive its cancel, or replace its own replacement.
//!
//! A message that an earlier reader held is older than every first delivery with the same queue and
//! priority. So the ids of first deliveries are remembered for as long as such messages can still
//! come.

use std::hash::{BuildHasher, Hash, RandomState};

use foldhash::HashSet;

use super::request_order::RequestKind;

/// A request is not always older because it is redelivered: another consumer may have taken a newer
/// one and returned it. So an overtaken request is dead-lettered with this text, and not dropped.
pub const OVERTAKEN: &str = "the broker delivered it again after a lost connection, and by then another request for its id had come, which was probably sent later";

/// A vhost remembers at most this many ids, which take 9 MiB.
const REMEMBERED_MAX: usize = 900_000;

#[derive(Default)]
pub struct Redeliveries {
    /// The hashes are keyed, since publishers choose the ids.
    hasher: RandomState,
    /// This set holds the hashes of first deliveries. It is `None` when no earlier reader can hold
    /// a message.
    first: Option<HashSet<u64>>,
}

impl Redeliveries {
    pub fn set_expected(&mut self, are_expected: bool) {
        self.first = are_expected.then(|| self.first.take().unwrap_or_default());
    }

    /// Records a first delivery. For a redelivery, returns true if a first delivery overtook it.
    pub fn is_overtaken(&mut self, id: impl Hash, kind: RequestKind, redelivered: bool) -> bool {
        let Some(first) = &mut self.first else {
            return false;
        };
        let hash = |is_keep: bool| self.hasher.hash_one((&id, is_keep));
        if !redelivered && first.len() < REMEMBERED_MAX {
            first.insert(hash(kind == RequestKind::Keep));
        }
        // A `keep` undoes no message, but an older cancel must not remove it.
        redelivered
            && (first.contains(&hash(false))
                || (kind == RequestKind::Cancel && first.contains(&hash(true))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redelivery_behind_a_request_that_it_would_undo_is_overtaken() {
        use RequestKind::*;
        let mut reader = Redeliveries::default();
        reader.set_expected(true);
        for (id, first, again, is_overtaken) in [
            (1, Cancel, Replace, true),
            (2, Replace, Replace, true),
            (3, Replace, Cancel, true),
            (4, Keep, Cancel, true),
            (5, Keep, Replace, false),
            (6, Keep, Keep, false),
        ] {
            assert!(!reader.is_overtaken(id, again, true));
            assert!(!reader.is_overtaken(id, first, false));
            assert!(!reader.is_overtaken(id, first, false));
            reader.set_expected(true);
            assert_eq!(reader.is_overtaken(id, again, true), is_overtaken, "{id}");
        }
        reader.set_expected(false);
        assert!(!reader.is_overtaken(1, Replace, true));
    }
}
