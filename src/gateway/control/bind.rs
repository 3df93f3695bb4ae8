//! Binds a source exchange to a delayed exchange, unbinds it, and removes the front that such
//! bindings need.
//!
//! On the broker, such a binding would deliver at once. So the gateway binds the source to the
//! delayed exchange's front instead.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::error::{ACCESS_REFUSED, NOT_FOUND, TaskError};
use super::runner::TaskRunner;
use super::shared_state::Control;
use crate::amqp::SHORT_STRING_MAX;
use crate::amqp::methods::{self, Binding, ExchangeMethod, QueueCounts, ReplyCode};
use crate::broker::{BrokerError, Channel, topology};
use crate::gateway::session::TaskOutcome;
use crate::message::Target;
use crate::names;
use crate::store::Front;

/// No real binding has these arguments, so an unbind with them changes nothing. They are a table
/// with one void field.
const NO_BINDING: Bytes = Bytes::from_static(b"\x0fx-delayed.probeV");
/// A front's queue gets this long to drain. A front that does not drain is kept, and the intake
/// goes on reading it.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(10);

impl TaskRunner<'_> {
    pub(super) async fn bind(
        &self,
        target: &Target,
        binding: Binding,
    ) -> Result<TaskOutcome, TaskError> {
        let control = self.control;
        // While the exchange is the plugin's, clients that bypass the gateway bind to it directly.
        // A second binding to the front would deliver each message twice.
        if !control.has_front(target) && control.is_plugin_exchange(target).await {
            return Ok(TaskOutcome::Forward);
        }
        // An unbind needs the same permissions as a bind, so this one checks them and changes
        // nothing.
        let arguments = NO_BINDING;
        self.change(ExchangeMethod::Unbind(Binding {
            arguments,
            ..binding.clone()
        }))
        .await?;
        if self.exists(target).await == Ok(false) {
            return Ok(TaskOutcome::Forward);
        }
        let front = names::front(&target.exchange);
        if front.len() > SHORT_STRING_MAX {
            let cause = "the name of this delayed exchange is too long for it to be bound to";
            return Err(ReplyCode::PreconditionFailed.because(cause).into());
        }
        control
            .check_release(&[(target.clone(), binding.routing_key.clone())], 0)
            .await?;
        topology::declare_exchange_and_queue(&mut control.own_channel(target).await?, &front)
            .await?;
        let setting = control
            .config()
            .setting(target)
            .unwrap_or(Front::ForBindings);
        control.set(target, Some(setting)).await?;
        self.change_front_binding(target, &binding, ExchangeMethod::Bind)
            .await?;
        // A direct binding that was made without the gateway would deliver a second copy, with no
        // delay.
        self.change(ExchangeMethod::Unbind(binding)).await?;
        Ok(TaskOutcome::Changed)
    }

    pub(super) async fn unbind(
        &self,
        target: &Target,
        binding: Binding,
    ) -> Result<TaskOutcome, TaskError> {
        if !self.control.has_front(target) {
            return Ok(TaskOutcome::Forward);
        }
        self.change(ExchangeMethod::Unbind(binding.clone())).await?;
        match self
            .change_front_binding(target, &binding, ExchangeMethod::Unbind)
            .await
        {
            Err(TaskError::Refused(close)) if close.code == NOT_FOUND => Ok(TaskOutcome::Changed),
            outcome => outcome.map(|()| TaskOutcome::Changed),
        }
    }

    /// Repeats a bind or unbind with the front as its destination. The broker needs one user who
    /// may both read the source and write to the front, so the client's user is tried first, and
    /// then xdelay's.
    async fn change_front_binding(
        &self,
        target: &Target,
        binding: &Binding,
        change: fn(Binding) -> ExchangeMethod,
    ) -> Result<(), TaskError> {
        let destination = names::front(&target.exchange).into();
        let change = change(Binding {
            destination,
            ..binding.clone()
        });
        match self.change(change.clone()).await {
            Err(close) if close.code == ACCESS_REFUSED => {
                let mut channel = self.control.own_channel(target).await?;
                Ok(channel.call(change.encode()).await.map(drop)?)
            }
            reply => Ok(reply?),
        }
    }
}

impl Control {
    /// Removes the bindings into a deleted exchange's front, and the front too if it was made only
    /// for bindings. Any other front stays, because queues may dead-letter to it. `guard` is
    /// dropped when the removal ends.
    pub(super) async fn remove_front(
        self: &Arc<Self>,
        target: &Target,
        guard: impl Send + 'static,
    ) -> Result<(), TaskError> {
        if !self.has_front(target) {
            return Ok(());
        }
        // The removal gets a task of its own, so that it finishes even if the client hangs up.
        let (control, target) = (self.clone(), target.clone());
        let removal = tokio::spawn(async move {
            let _guard = guard;
            control.delete_front(&target).await
        });
        removal.await.unwrap_or(Ok(()))
    }

    async fn delete_front(&self, target: &Target) -> Result<(), TaskError> {
        let front = names::front(&target.exchange);
        let channel = &mut self.own_channel(target).await?;
        channel.call(methods::delete_exchange(&front)).await?;
        let for_bindings = Some(Front::ForBindings);
        if self.has_configured_front(target) || self.config().setting(target) != for_bindings {
            topology::declare_exchange_and_queue(channel, &front).await?;
        } else if wait_for_depth(channel, &front, |it| it.messages == 0).await? {
            self.set::<Front>(target, None).await?;
            let is_idle = wait_for_depth(channel, &front, |it| it.messages + it.consumers == 0);
            if !is_idle.await? {
                self.set(target, for_bindings).await?;
            } else if !self.has_front(target) {
                // The intake repairs its fronts, and may have declared the exchange again
                // meanwhile.
                channel.call(methods::delete_exchange(&front)).await?;
                channel.call(methods::delete_queue(&front)).await?;
            }
        }
        Ok(())
    }

    pub(super) fn has_front(&self, target: &Target) -> bool {
        self.has_configured_front(target) || self.config().has::<Front>(target)
    }

    fn has_configured_front(&self, target: &Target) -> bool {
        self.context.configured_vhosts.contains(&target.vhost)
            && self.fronts.iter().any(|it| **it == *target.exchange)
    }
}

/// Returns true if the queue's depth becomes `wanted` within [`DRAIN_TIMEOUT`].
async fn wait_for_depth(
    channel: &mut Channel,
    queue: &str,
    wanted: fn(QueueCounts) -> bool,
) -> Result<bool, BrokerError> {
    let started = tokio::time::Instant::now();
    while started.elapsed() < DRAIN_TIMEOUT {
        if wanted(topology::declare_own_queue(channel, queue).await?) {
            return Ok(true);
        }
        tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
    }
    Ok(false)
}
