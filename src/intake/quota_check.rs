//! Applies the quotas to what the intake reads. A message over its target's quota becomes a dead
//! letter, because waiting for space would hold up the other targets in its queue.

use std::collections::VecDeque;

use crate::accept::{Entry, Ingress};
use crate::context::Context;
use crate::message::{Action, Invalid, Reason};
use crate::store::MessageKey;

/// No more messages than this are read and not yet stored.
const RECENT_MAX: usize = 4096;

#[derive(Default)]
pub struct QuotaCheck {
    /// These ids were admitted last, and may not be in the store yet.
    recent_ids: VecDeque<MessageKey>,
}

impl QuotaCheck {
    pub async fn apply(&mut self, context: &Context, entry: Entry, body_bytes: usize) -> Entry {
        let request = entry.request();
        let (target, envelope) = (&request.target, &request.envelope);
        let max_bytes = context.policies.for_exchange(target).max_bytes;
        let (Some(max_bytes), Some(Action::Schedule(_))) = (max_bytes, entry.action()) else {
            return entry;
        };
        let id = entry.scheduled_id().cloned();
        let key =
            id.map(|id| MessageKey::Id(target.clone(), envelope.id_scope().to_vec().into(), id));
        // The shim refuses a channel's publishes itself, and has confirmed this one.
        let is_exempt = matches!(
            request.ingress,
            Ingress::Retry
                | Ingress::Shim {
                    is_from_channel: true,
                    ..
                }
        );
        if let (Err(Invalid(error)), false) =
            (context.quotas.check(target, max_bytes, 0), is_exempt)
            && !self.is_replacement(context, key.as_ref()).await
        {
            return entry.dead_letter(Reason::OverQuota, error);
        }
        context
            .quotas
            .add(target, (envelope.properties.len() + body_bytes) as u64);
        if let Some(key) = key {
            self.recent_ids.truncate(RECENT_MAX - 1);
            self.recent_ids.push_front(key);
        }
        entry
    }

    /// A replacement has to be taken, or the message that it postpones would go out at its old time.
    async fn is_replacement(&self, context: &Context, key: Option<&MessageKey>) -> bool {
        let Some(key) = key else {
            return false;
        };
        self.recent_ids.contains(key) || context.store.find(key.clone()).await != Ok(None)
    }
}
