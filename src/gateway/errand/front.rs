//! Bindings from another exchange into a delayed one.
//!
//! On the broker such a binding would deliver at once, so it is made to the exchange's front.

use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use bytes::Bytes;

use super::{ACCESS_REFUSED, NOT_FOUND, RETRY_PAUSE, Runner, Stop, own_channel};
use crate::amqp::{Close, FrameCodec, SHORT_STRING_MAX};
use crate::broker::topology::{self, Depth};
use crate::broker::{Channel, Fault, methods};
use crate::gateway::Gateway;
use crate::gateway::methods::{Binding, Change, Code};
use crate::gateway::session::Outcome;
use crate::message::Target;
use crate::names;
use crate::store::{Setting, Settings};

/// Arguments that no binding has: a table with one void field.
const NO_BINDING: Bytes = Bytes::from_static(b"\x0fx-delayed.probeV");
/// How long a front gets to drain. One that does not stays, and is read as before.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);

impl Runner<'_> {
    pub(super) async fn bind(&self, target: &Target, binding: Binding) -> Result<Outcome, Stop> {
        let gateway = self.gateway;
        // Clients that have not moved yet make this binding too, and two would deliver twice.
        if !gateway.has_front(target) && gateway.is_plugins(target).await {
            return Ok(Outcome::Pass);
        }
        // To unbind takes the same rights as to bind.
        let arguments = NO_BINDING;
        self.change(Change::Unbind(Binding {
            arguments,
            ..binding.clone()
        }))
        .await?;
        if self.exists(target).await == Ok(false) {
            return Ok(Outcome::Pass);
        }
        let front = names::front(&target.exchange);
        if front.len() > SHORT_STRING_MAX {
            let cause = "the name of this delayed exchange is too long for it to be bound to";
            return Err(Code::Precondition.because(cause).into());
        }
        gateway
            .check_release(&[(target.clone(), &binding.routing_key)], 0)
            .await?;
        topology::declare(&mut own_channel(gateway, target).await?, &front).await?;
        let value = gateway.setting(Setting::Front, target);
        let value = value.unwrap_or(Settings::FRONT_FOR_BINDINGS);
        gateway.set(Setting::Front, target, Some(value)).await?;
        self.at_front(target, &binding, Change::Bind).await?;
        // One from before the gateway would deliver a second copy, and at once.
        self.change(Change::Unbind(binding)).await?;
        Ok(Outcome::Changed)
    }

    pub(super) async fn unbind(&self, target: &Target, binding: Binding) -> Result<Outcome, Stop> {
        if !self.gateway.has_front(target) {
            return Ok(Outcome::Pass);
        }
        self.change(Change::Unbind(binding.clone())).await?;
        match self.at_front(target, &binding, Change::Unbind).await {
            Err(Stop::Refused(close)) if close.code == NOT_FOUND => Ok(Outcome::Changed),
            outcome => outcome.map(|()| Outcome::Changed),
        }
    }

    /// The same bind or unbind, with the front as its destination. It takes one user who may both
    /// read the source and write to the front, and either of the two will do.
    async fn at_front(
        &self,
        target: &Target,
        binding: &Binding,
        change: fn(Binding) -> Change,
    ) -> Result<(), Stop> {
        let destination = names::front(&target.exchange).into();
        let change = change(Binding {
            destination,
            ..binding.clone()
        });
        match self.change(change.clone()).await {
            Err(close) if close.code == ACCESS_REFUSED => {
                let mut channel = own_channel(self.gateway, target).await?;
                Ok(channel.call(typed(&change)?).await.map(drop)?)
            }
            reply => Ok(reply?),
        }
    }
}

impl Gateway {
    /// Undoes the bindings into a deleted exchange, and takes its front away if that was made only
    /// for them. Queues may dead-letter to any other front. `guard` is dropped at the end.
    pub(super) async fn remove_front(
        self: &Arc<Self>,
        target: &Target,
        guard: impl Send + 'static,
    ) -> Result<(), Stop> {
        if !self.has_front(target) {
            return Ok(());
        }
        // It has to finish even if the client goes.
        let (gateway, target) = (self.clone(), target.clone());
        let removal = tokio::spawn(async move {
            let _guard = guard;
            gateway.dismantle(&target).await
        });
        removal.await.unwrap_or(Ok(()))
    }

    async fn dismantle(&self, target: &Target) -> Result<(), Stop> {
        let front = names::front(&target.exchange);
        let channel = &mut own_channel(self, target).await?;
        channel.call(methods::delete_exchange(&front)).await?;
        let for_bindings = Some(Settings::FRONT_FOR_BINDINGS);
        if self.is_configured(target) || self.setting(Setting::Front, target) != for_bindings {
            topology::declare(channel, &front).await?;
        } else if await_depth(channel, &front, |it| it.messages == 0).await? {
            self.set(Setting::Front, target, None).await?;
            let is_idle = await_depth(channel, &front, |it| it.messages + it.consumers == 0);
            if !is_idle.await? {
                self.set(Setting::Front, target, for_bindings).await?;
            } else if !self.has_front(target) {
                // The intake mends its fronts, and may have done so meanwhile.
                channel.call(methods::delete_exchange(&front)).await?;
                channel.call(methods::delete_queue(&front)).await?;
            }
        }
        Ok(())
    }

    fn has_front(&self, target: &Target) -> bool {
        self.is_configured(target) || self.setting(Setting::Front, target).is_some()
    }

    fn is_configured(&self, target: &Target) -> bool {
        self.context.vhosts.contains(&target.vhost)
            && self
                .options
                .fronts
                .iter()
                .any(|it| **it == *target.exchange)
    }
}

/// Whether the queue gets to the wanted state in time.
async fn await_depth(
    channel: &mut Channel,
    queue: &str,
    wanted: fn(Depth) -> bool,
) -> Result<bool, Fault> {
    let started = tokio::time::Instant::now();
    while started.elapsed() < DRAIN_PATIENCE {
        if wanted(topology::declare_own_queue(channel, queue).await?) {
            return Ok(true);
        }
        tokio::time::sleep(RETRY_PAUSE / 10).await;
    }
    Ok(false)
}

fn typed(change: &Change) -> Result<AMQPClass, Close> {
    let mut wire = Vec::new();
    change.put(&mut wire, 1);
    let codec = FrameCodec {
        frame_max: usize::MAX,
    };
    let frame = codec.split(&mut wire[..].into()).ok().flatten();
    let method = frame.and_then(|frame| frame.class().ok());
    method.ok_or_else(|| Code::Precondition.because("the binding's arguments are unreadable"))
}
