//! Matches one dead letter against a filter, shows it, and turns it back into a message to store.

use std::sync::Arc;

use bytes::Bytes;

use super::report::DeadLetter;
use crate::accept::{Entry, Ingress, Request};
use crate::admin::filter::DeadFilter;
use crate::admin::view::{self, lossy_text};
use crate::amqp::Content;
use crate::clock;
use crate::message::dead_letter::DeadLetterView;
use crate::message::{Action, Invalid, Route, Schedule, Target};
use crate::policy::Policies;

pub struct Letter<'a> {
    vhost: &'a Arc<str>,
    content: &'a Content,
    headers: DeadLetterView<'a>,
    policies: &'a Policies,
    only_user: Option<&'a str>,
}

impl<'a> Letter<'a> {
    pub fn new(
        vhost: &'a Arc<str>,
        content: &'a Content,
        policies: &'a Policies,
        only_user: Option<&'a str>,
    ) -> Self {
        Self {
            vhost,
            content,
            headers: DeadLetterView::parse(&content.properties),
            policies,
            only_user,
        }
    }

    pub fn matches(&self, filter: &DeadFilter) -> bool {
        let DeadFilter { common, reason } = filter;
        let (exchange, key) = (self.headers.exchange(), self.headers.routing_key());
        let due_ms = self.headers.due_ms().unwrap_or(0);
        let (id, receipt) = (self.headers.id(), self.headers.receipt());
        let wanted_exchange = common.selection.exchange.as_ref();
        common.matches(key, id.as_deref(), receipt, due_ms)
            && wanted_exchange.is_none_or(|it| it.as_bytes() == exchange)
            && reason.is_none_or(|reason| self.headers.has_reason(reason))
    }

    pub fn view(&self, in_full: bool) -> DeadLetter {
        let Content { properties, body } = self.content;
        DeadLetter {
            receipt: self.headers.receipt().map(|it| it.to_string()),
            id: self.headers.id().as_deref().map(lossy_text),
            vhost: self.vhost.to_string(),
            exchange: lossy_text(self.headers.exchange()),
            routing_key: lossy_text(self.headers.routing_key()),
            queue: self.headers.queue().map(lossy_text),
            due: self.headers.due_ms().map(clock::format),
            reason: lossy_text(self.headers.reason()),
            error: lossy_text(self.headers.error()),
            body_bytes: body.len(),
            obstacle: self.revive().err().map(|Invalid(cause)| cause),
            content: in_full.then(|| view::Content::new(properties, body)),
        }
    }

    /// Returns the entry and the body that send the message again, or says why that cannot be done.
    /// A pending message with the same id stays in place of this one.
    pub fn revive(&self) -> Result<(Entry, Bytes), Invalid> {
        let original = self.headers.undo(self.only_user)?;
        let published = &original.properties;
        let target = Target::new(self.vhost.clone(), original.exchange);
        let max_delay_ms = self
            .policies
            .for_exchange(&target)
            .delay_limits
            .max_delay_ms;
        let timing =
            self.headers
                .replay_schedule(&published.headers, clock::now_ms(), max_delay_ms)?;
        // The id of a run belongs to its schedule, which has gone on without it.
        let holds_id = original.route == Route::Exchange && self.headers.run().is_none();
        let schedule = Schedule {
            id: self.headers.id().filter(|_| holds_id),
            keep_existing: true,
            repeat: timing.repeat.filter(|_| holds_id),
            ..timing
        };
        let routing_key = Bytes::copy_from_slice(original.routing_key);
        let mut request = Request::new(
            Ingress::Replay,
            target,
            routing_key,
            published.encode().into(),
        );
        (request.envelope.route, request.envelope.run) = (original.route, self.headers.run());
        let entry = request.check(Action::Schedule(schedule), published)?;
        Ok((entry, self.content.body.clone()))
    }
}
