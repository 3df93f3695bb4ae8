//! Declares and deletes delayed exchanges, with the replies that the plugin would give.

use std::time::Duration;

use bytes::Bytes;

use super::error::TaskError;
use super::mark_protocol::ExchangeKind;
use super::plugin_check::TypeMismatch;
use super::runner::TaskRunner;
use crate::amqp::methods::{Declare, Delete, ExchangeMethod, ReplyCode};
use crate::amqp::{Close, Table, Value};
use crate::gateway::mark_cache::may_be_delayed;
use crate::gateway::plugin_constants::PLUGIN_TYPE;
use crate::gateway::session::{ControlReply, TaskOutcome};
use crate::message::headers::DEFAULT_DELAY_ARGUMENT;
use crate::message::{Target, time};
use crate::shim::answer::ExchangeType;
use crate::store::{AutoDelete, DefaultDelay};

const ROUTING_TYPE: &str = "x-delayed-type";
/// For this long after an exchange was found to be the plugin's, a declare first tries the plugin's
/// type. Each refused declare is a line in the broker's log, and some clients declare before every
/// publish.
const TRY_PLUGIN_FIRST_TTL: Duration = Duration::from_secs(10);

impl TaskRunner<'_> {
    pub(super) async fn declare(
        &self,
        target: &Target,
        declare: Declare,
    ) -> Result<TaskOutcome, TaskError> {
        // While the store is unavailable, this instance may still know a mark that was removed
        // together with its exchange.
        if !self.control.config().is_current() && !self.exists(target).await? {
            self.wait_for_current_marks().await;
        }
        let is_listed = self.control.delayed_exchanges.is_match(&*target.exchange);
        // The management API would lead to a mark for the exchange that such a declare describes.
        let is_discoverable =
            self.control.context.management.is_some() && routing_type(&declare.arguments).is_ok();
        let (protocol, exchange) = (
            self.control.mark_protocol(target),
            self.live_exchange(target),
        );
        match self.control.routing_type(target) {
            _ if declare.kind == PLUGIN_TYPE => {
                if self.declare_with_shim(target, &declare, is_listed).await? {
                    return Ok(TaskOutcome::Changed);
                }
                let declare = async {
                    let default = default_delay(&declare.arguments)?;
                    let is_new = self.control.routing_type(target).is_none();
                    let kind = self.declare_delayed(target, &declare, is_listed).await?;
                    // A client that declares without the argument leaves the default as it is.
                    if (default.is_some() || is_new)
                        && self.control.config().setting(target) != default
                    {
                        self.control.set(target, default).await?;
                    }
                    let flag = declare.auto_delete.then_some(AutoDelete);
                    if self.control.config().setting(target) != flag {
                        self.control.set(target, flag).await?;
                    }
                    Ok(kind)
                };
                protocol.declare(&exchange, declare).await?;
            }
            Some(mark) if !is_listed && !is_discoverable => {
                let declare = async {
                    let existed = self.exists(target).await?;
                    self.declare_as(&declare, &declare.kind).await?;
                    // If the exchange has another type than its mark, it was recreated without the
                    // gateway.
                    match existed && (declare.kind == mark || mark.is_empty()) {
                        true => Err(still_delayed(target, &declare.kind).into()),
                        false => Ok(()),
                    }
                };
                protocol.declare_ordinary(&exchange, declare).await?;
            }
            // An exchange that matches a pattern may be declared either way.
            _ if is_listed && self.control.shim_exchanges.has_shim_type(target).await => {
                self.declare_as(&declare, PLUGIN_TYPE.as_bytes()).await?;
            }
            _ => {
                self.control.shim_exchanges.forget(target);
                return Ok(TaskOutcome::Forward);
            }
        }
        Ok(TaskOutcome::Changed)
    }

    pub(super) async fn delete(
        &self,
        target: &Target,
        delete: Delete,
    ) -> Result<TaskOutcome, TaskError> {
        let (protocol, exchange) = (
            self.control.mark_protocol(target),
            self.live_exchange(target),
        );
        let delete = async {
            self.change(ExchangeMethod::Delete(delete)).await?;
            self.control.shim_exchanges.forget(target);
            Ok(())
        };
        let is_listed = self.control.delayed_exchanges.is_match(&*target.exchange);
        if !is_listed && self.control.routing_type(target).is_none() {
            delete.await?;
        } else if let Some(no_declares) = protocol.delete(&exchange, delete).await? {
            self.control.set::<DefaultDelay>(target, None).await?;
            self.control
                .remove_front(target, (protocol, no_declares))
                .await?;
        }
        Ok(TaskOutcome::Changed)
    }

    /// Declares the exchange with the shim's type. Returns false if it has to be an ordinary exchange
    /// with a mark instead: because the broker has no shim, or because it is such an exchange already.
    async fn declare_with_shim(
        &self,
        target: &Target,
        declare: &Declare,
        is_listed: bool,
    ) -> Result<bool, TaskError> {
        let (control, shim) = (self.control, &self.control.shim_exchanges);
        if !may_be_delayed(&declare.name) || !shim.has_shim().await {
            return Ok(false);
        }
        let is_marked = control.routing_type(target).is_some();
        if (is_marked || is_listed)
            && matches!(shim.ask(target).await, None | Some(ExchangeType::Other))
        {
            return Ok(false);
        }
        let (protocol, exchange) = (control.mark_protocol(target), self.live_exchange(target));
        let declare = async { Ok(self.declare_as(declare, PLUGIN_TYPE.as_bytes()).await?) };
        // An exchange with a front keeps its mark, so that a client's binds still go to the front. A
        // second binding straight to the exchange would deliver each message twice.
        let outcome = match is_marked && !control.has_front(target) {
            true => protocol.declare_ordinary(&exchange, declare).await,
            false => declare.await,
        };
        if let Err(TaskError::Refused(close)) = &outcome {
            // The shim may have been disabled since the last poll.
            let has_no_shim = close
                .text
                .ends_with(&format!("exchange type '{PLUGIN_TYPE}'"));
            let has_other_type = !matches!(TypeMismatch::of(close), TypeMismatch::None);
            if has_no_shim
                || (has_other_type && control.discover_mark(target).await?)
                || (has_other_type && protocol.look_up(&exchange).await? == ExchangeKind::Delayed)
            {
                return Ok(false);
            }
        }
        outcome?;
        if !shim
            .last_answer(target)
            .flatten()
            .is_some_and(ExchangeType::is_shim)
        {
            shim.forget(target);
        }
        Ok(true)
    }

    /// Declares the exchange on the broker, and returns its routing type. The first declare decides
    /// that type: a later declare may name any type, or none.
    async fn declare_delayed(
        &self,
        target: &Target,
        declare: &Declare,
        is_listed: bool,
    ) -> Result<Bytes, TaskError> {
        if !may_be_delayed(&declare.name) {
            return Err(TaskError::Refused(ReplyCode::AccessRefused.because(
                format_args!(
                    "exchange name '{}' is reserved, and cannot be a delayed exchange",
                    target.exchange
                ),
            )));
        }
        let mark = self.control.routing_type(target);
        let is_delayed = mark.is_some() || is_listed;
        let mark = mark.filter(|kind| !kind.is_empty());
        let plugins = &self.control.caches.plugins;
        let wanted = routing_type(&declare.arguments);
        // Only the plugin knows the routing type of its own exchange, and only the plugin routes by
        // it. The mark of such an exchange gets this guess.
        let guess = mark
            .clone()
            .or(wanted.clone().ok())
            .unwrap_or("direct".into());
        if plugins.get(target, TRY_PLUGIN_FIRST_TTL) == Some(true)
            && self.exists(target).await?
            && self
                .declare_as(declare, PLUGIN_TYPE.as_bytes())
                .await
                .is_ok()
        {
            plugins.set(target, true);
            return Ok(guess);
        }
        let wanted = match mark {
            // RabbitMQ 3.10 would close the connection over a type that it does not know.
            Some(mark) if wanted.as_ref() != Ok(&mark) && self.exists(target).await? => Ok(mark),
            _ => wanted,
        };
        let mut refusal = match wanted {
            Ok(kind) => match self.declare_as(declare, &kind).await {
                Ok(()) => {
                    plugins.set(target, false);
                    return Ok(kind);
                }
                Err(close) => close,
            },
            Err(close) => close,
        };
        if matches!(TypeMismatch::of(&refusal), TypeMismatch::None) {
            // The requested routing type may be invalid, which matters only if the exchange does
            // not exist yet.
            if refusal.code != ReplyCode::PreconditionFailed as u16 || !self.exists(target).await? {
                return Err(refusal.into());
            }
            refusal = match self.declare_as(declare, &guess).await {
                Ok(()) if is_delayed => return Ok(guess),
                Ok(()) => return Err(refusal.into()),
                Err(close) => close,
            };
        }
        let current = match TypeMismatch::of(&refusal) {
            TypeMismatch::Current(kind) if is_delayed || kind == PLUGIN_TYPE => {
                kind.to_owned().into()
            }
            TypeMismatch::Unreadable if self.declare_as(declare, &guess).await.is_ok() => {
                guess.clone()
            }
            TypeMismatch::Unreadable => PLUGIN_TYPE.into(),
            _ => return Err(refusal.into()),
        };
        self.declare_as(declare, &current).await?;
        plugins.set(target, current == PLUGIN_TYPE);
        Ok(if current == PLUGIN_TYPE {
            guess
        } else {
            current
        })
    }

    async fn declare_as(&self, declare: &Declare, kind: &[u8]) -> ControlReply {
        self.change(ExchangeMethod::Declare(Declare {
            kind: Bytes::copy_from_slice(kind),
            ..declare.clone()
        }))
        .await
    }
}

/// Reads the routing type from a declare's arguments. The errors use the plugin's exact text,
/// because people search for it.
fn routing_type(arguments: &[u8]) -> Result<Bytes, Close> {
    let arguments = Table::parse(arguments).unwrap_or_default();
    match arguments.get_exact(ROUTING_TYPE).and_then(Value::as_str) {
        Some(PLUGIN_TYPE) => Err(ReplyCode::PreconditionFailed.because(format_args!(
            "Invalid argument, '{PLUGIN_TYPE}' can't be used for '{ROUTING_TYPE}'"
        ))),
        Some(kind) if kind.len() <= crate::amqp::SHORT_STRING_MAX => Ok(kind.to_owned().into()),
        _ => Err(ReplyCode::PreconditionFailed.because(format_args!(
            "Invalid argument, '{ROUTING_TYPE}' must be an existing exchange type"
        ))),
    }
}

fn default_delay(arguments: &[u8]) -> Result<Option<DefaultDelay>, Close> {
    let arguments = Table::parse(arguments).unwrap_or_default();
    let Some(given) = arguments
        .get_exact(DEFAULT_DELAY_ARGUMENT)
        .filter(|it| !it.is_null())
    else {
        return Ok(None);
    };
    match time::unsigned_duration(given) {
        Some(delay_ms) => Ok(Some(DefaultDelay { delay_ms })),
        _ => Err(ReplyCode::PreconditionFailed.because(format_args!(
            "Invalid argument, '{DEFAULT_DELAY_ARGUMENT}' must be {}",
            time::DURATION_FORMS
        ))),
    }
}

fn still_delayed(Target { vhost, exchange }: &Target, kind: &[u8]) -> Close {
    ReplyCode::PreconditionFailed.because(format_args!(
        "inequivalent arg 'type' for exchange '{exchange}' in vhost '{vhost}': received '{}' but current is '{PLUGIN_TYPE}'",
        String::from_utf8_lossy(kind)
    ))
}
