//! Turns a [`Request`] into an [`Entry`], either by checking it or by making it a dead letter.

use bytes::Bytes;

use super::cancel_reply::ReplyTo;
use super::checks::{self, check_length};
use super::ingress::Ingress;
use crate::amqp::Properties;
use crate::clock;
use crate::message::dead_letter;
use crate::message::{Action, Envelope, Failure, Invalid, Reason, Receipt, Route, Target};

/// A request is a message or a cancel as a way in has read it, before any check.
#[derive(Debug)]
pub struct Request {
    pub ingress: Ingress,
    pub target: Target,
    pub envelope: Envelope,
}

/// An entry is a request that may go into a batch: it has passed the checks, or is a dead letter.
#[derive(Debug)]
pub struct Entry {
    pub(super) request: Request,
    pub(super) effect: Effect,
    pub(super) reply_to: Option<ReplyTo>,
    /// The store chooses the receipt if this is `None`.
    pub(super) receipt: Option<Receipt>,
}

#[derive(Debug)]
pub(super) enum Effect {
    Action(Action),
    /// A cancel of this id is answered with `not-found`, and removes nothing.
    CancelNothing(Bytes),
    DeadLetter {
        due_ms: u64,
        reason: Reason,
    },
    Restore(Exported),
}

/// An export records these facts about a message beside its target, its envelope and its body.
#[derive(Debug)]
pub struct Exported {
    pub due_ms: u64,
    pub id: Option<Bytes>,
    pub receipt: Receipt,
    pub in_doubt: bool,
}

impl Request {
    #[inline]
    pub fn new(ingress: Ingress, target: Target, routing_key: Bytes, properties: Bytes) -> Self {
        let envelope = Envelope {
            routing_key,
            properties,
            ..Envelope::default()
        };
        Self {
            ingress,
            target,
            envelope,
        }
    }

    /// Checks the request, and refuses it if it is invalid. `properties` must be the parsed form of
    /// the envelope's properties, which are not parsed a second time.
    #[inline]
    pub fn check(self, action: Action, properties: &Properties<'_>) -> Result<Entry, Invalid> {
        self.verify(&action, properties)?;
        Ok(self.verified(action, properties))
    }

    /// Checks the request as [`Self::check`] does, but makes an invalid request a dead letter.
    pub fn check_or_dead_letter(
        self,
        action: Result<Action, Invalid>,
        properties: &Properties<'_>,
    ) -> Entry {
        match action.and_then(|action| self.verify(&action, properties).map(|()| action)) {
            Ok(action) => self.verified(action, properties),
            Err(Invalid(error)) => self.dead_letter(Reason::Invalid, error),
        }
    }

    /// Checks a message from an export. The flag is true if the message has become a dead letter.
    ///
    /// Version 0.2 stored properties that the broker refuses, and its exports must import whole. So
    /// such a message becomes a dead letter. It keeps its due time, so that no replay can be early.
    pub fn check_exported(mut self, mut exported: Exported) -> Result<(Entry, bool), Invalid> {
        self.check_lengths(exported.id.as_ref())?;
        let properties = Properties::parse(&self.envelope.properties);
        let mut refusal = None;
        if self.target.is_dead_letters() && self.envelope.failure.is_some() {
            // A dead letter may be one because it fails the checks. Release repairs its headers,
            // unless it is returning to the dead-letter queue.
            if let (Ok(properties), true) = (&properties, self.envelope.is_returning_dead_letter())
            {
                self.check_properties(properties)?;
            }
        } else {
            let properties = properties.map_err(|it| Invalid(format!("properties is {it}")))?;
            // The usual error gives advice about headers, which does not apply to an export.
            let own = |_| Invalid("its target is one of xdelay's own exchanges or queues".into());
            self.check_destination(&properties).map_err(own)?;
            refusal = self.check_properties(&properties).err();
        }
        let is_refused = refusal.is_some();
        if let Some(Invalid(error)) = refusal {
            let due_ms = self.envelope.first_due_ms(exported.due_ms);
            self.envelope.failure =
                Some(Failure::new(Reason::Invalid, error, &self.target, due_ms));
            (self.target, exported.id) = (self.target.dead_letters(), None);
            self.envelope.repeat = None;
        }
        Ok((self.entry(Effect::Restore(exported)), is_refused))
    }

    /// Sends the message to the dead letters instead of its target. A dead letter needs no check,
    /// because release repairs whatever the broker would refuse in it.
    pub fn dead_letter(mut self, reason: Reason, error: String) -> Entry {
        let due_ms = clock::now_ms();
        self.envelope.failure = Some(Failure::new(reason, error, &self.target, due_ms));
        self.entry(Effect::DeadLetter { due_ms, reason })
    }

    /// Sends a finished dead letter back to the dead-letter queue, unchanged, after a pause.
    pub fn return_dead_letter(mut self, pause_ms: u64) -> Entry {
        let due_ms = clock::now_ms() + pause_ms;
        let reason = dead_letter::prepare_return(&mut self.envelope, due_ms);
        self.entry(Effect::DeadLetter { due_ms, reason })
    }

    fn verify(&self, action: &Action, properties: &Properties<'_>) -> Result<(), Invalid> {
        self.check_lengths(action.id())?;
        match action {
            Action::Schedule(_) => {
                self.check_destination(properties)?;
                self.check_properties(properties)
            }
            // A cancel is never released, so its properties matter only if a dry run sends them.
            Action::Cancel(_) if self.ingress.has_dry_run() => self.check_properties(properties),
            Action::Cancel(_) => Ok(()),
        }
    }

    fn check_lengths(&self, id: Option<&Bytes>) -> Result<(), Invalid> {
        check_length("exchange", self.target.exchange.as_bytes())?;
        check_length("routing_key", &self.envelope.routing_key)?;
        check_length("id", id.map_or(&[], |id| id))?;
        match &self.envelope.route {
            // A dead letter does not take its route, and may be one because this check has failed.
            _ if self.target.is_dead_letters() => Ok(()),
            Route::Bound { source } => check_length("source", source.as_bytes()),
            Route::Queue { name, .. } => check_length("queue", name.as_bytes()),
            _ => Ok(()),
        }
    }

    fn check_destination(&self, properties: &Properties<'_>) -> Result<(), Invalid> {
        let Self {
            target, envelope, ..
        } = self;
        match &envelope.route {
            Route::Queue { name, .. } if !target.is_dead_letters() => {
                checks::check_not_own(name.as_bytes())
            }
            _ => checks::check_target(&target.exchange, &envelope.routing_key, &properties.headers),
        }
    }

    fn check_properties(&self, properties: &Properties<'_>) -> Result<(), Invalid> {
        checks::check_readable(&properties.headers)?;
        if self.ingress.has_dry_run() {
            return Ok(());
        }
        // Release removes `CC` and `BCC` from a message that goes to one of the user's queues.
        if self.target.is_dead_letters() || !matches!(self.envelope.route, Route::Queue { .. }) {
            checks::check_copies(&properties.headers)?;
        }
        checks::check_expiration(properties)
    }

    #[inline]
    fn verified(self, action: Action, properties: &Properties<'_>) -> Entry {
        let reply_to = match action {
            Action::Cancel(_) => ReplyTo::of(properties, self.ingress),
            Action::Schedule(_) => None,
        };
        Entry {
            reply_to,
            ..self.entry(Effect::Action(action))
        }
    }

    #[inline]
    fn entry(self, effect: Effect) -> Entry {
        Entry {
            request: self,
            effect,
            reply_to: None,
            receipt: None,
        }
    }
}

impl Entry {
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Returns what the publisher asked for, or `None` for a dead letter or an imported message.
    pub fn action(&self) -> Option<&Action> {
        match &self.effect {
            Effect::Action(action) => Some(action),
            _ => None,
        }
    }

    pub fn is_cancel(&self) -> bool {
        matches!(self.action(), Some(Action::Cancel(_)))
    }

    /// Returns the id of a message that is to be scheduled, if it has one.
    pub fn scheduled_id(&self) -> Option<&Bytes> {
        self.action()?.id().filter(|_| !self.is_cancel())
    }

    /// Returns the queue that gets the reply to a cancel.
    pub fn reply_queue(&self) -> Option<&[u8]> {
        Some(&self.reply_to.as_ref()?.queue)
    }

    /// Returns true if nothing becomes late when the entry is stored only at `until_ms`. A message
    /// with an id cannot wait, because it may replace a message that is due sooner.
    pub fn can_wait(&self, until_ms: u64) -> bool {
        match &self.effect {
            Effect::Action(Action::Schedule(it)) => it.id.is_none() && it.due_ms > until_ms,
            Effect::DeadLetter { due_ms, .. } => *due_ms > until_ms,
            _ => false,
        }
    }

    /// Chooses the message's receipt. The caller must ensure that no other message has it.
    pub fn set_receipt(&mut self, receipt: Receipt) {
        self.receipt = Some(receipt);
    }

    pub fn dead_letter(self, reason: Reason, error: String) -> Self {
        self.request.dead_letter(reason, error)
    }

    /// Takes away the effect of a request that a later one has overtaken. A message is dropped, and
    /// a cancel remains only to be counted and answered.
    pub fn overtaken(self) -> Option<Self> {
        let Effect::Action(Action::Cancel(id)) = self.effect else {
            return None;
        };
        let effect = Effect::CancelNothing(id);
        Some(Self { effect, ..self })
    }
}
