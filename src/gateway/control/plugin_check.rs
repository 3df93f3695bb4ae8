//! Checks whether an exchange on the broker has the plugin's type, which the shim has too.
//!
//! AMQP has no way to ask for an exchange's type. The shim tells which exchanges are its own, and
//! otherwise the refusal of a declare names the type.

use std::time::Duration;

use super::error::ACCESS_REFUSED;
use super::shared_state::Control;
use crate::amqp::Close;
use crate::amqp::methods;
use crate::broker::BrokerError;
use crate::gateway::plugin_constants::{PLUGIN_CACHE_TTL, PLUGIN_TYPE};
use crate::message::Target;

const ORDINARY_CACHE_TTL: Duration = Duration::from_secs(60);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// This type says what the refusal of a declare reveals about the exchange's type.
pub enum TypeMismatch<'a> {
    /// The declare was refused for a reason other than the type.
    None,
    Current(&'a str),
    /// The type differs but is unknown, because the broker truncates its text when the names in it
    /// are long.
    Unreadable,
}

impl<'a> TypeMismatch<'a> {
    pub fn of(close: &'a Close) -> Self {
        if !close
            .text
            .starts_with("PRECONDITION_FAILED - inequivalent arg 'type'")
        {
            return Self::None;
        }
        match close.text.rsplit_once(" but current is '") {
            Some((_, kind)) if kind.ends_with('\'') => Self::Current(kind.trim_matches('\'')),
            _ => Self::Unreadable,
        }
    }
}

impl Control {
    /// Returns true if the exchange has the plugin's type. If the broker refuses to tell, this
    /// returns false, which cannot make a message early. If the broker does not reply, the last
    /// result stands.
    pub async fn is_plugin_exchange(&self, target: &Target) -> bool {
        if self.shim_exchanges.has_shim_type(target).await {
            return true;
        }
        let plugins = &self.caches.plugins;
        let last = plugins.get(target, Duration::MAX).unwrap_or(false);
        let ttl = if last {
            PLUGIN_CACHE_TTL
        } else {
            ORDINARY_CACHE_TTL
        };
        // A cached true counts only if it came from a check. A client's declare may have come just
        // before a migration replaced the exchange, and must not let the next message out early.
        if (!last || self.caches.plugin_checks.get(target, ttl).is_some())
            && let Some(is_plugin) = plugins.get(target, ttl)
        {
            return is_plugin;
        }
        // A number is not a valid alternate exchange, so this declare can never create an exchange.
        let declare = methods::declare_fanout(&target.exchange, |it| {
            it.arguments = methods::table([("alternate-exchange", 0.into())]);
        });
        let check = async { self.own_channel(target).await?.call(declare).await };
        let is_plugin = match tokio::time::timeout(CHECK_TIMEOUT, check).await {
            Ok(Err(BrokerError::ChannelClosed(close))) => {
                if last && close.code == ACCESS_REFUSED {
                    tracing::warn!(
                        exchange = &*target.exchange,
                        "what the plugin releases might be delayed twice: let xdelay's broker user configure the exchange while it is the plugin's"
                    );
                }
                matches!(TypeMismatch::of(&close), TypeMismatch::Current(PLUGIN_TYPE))
            }
            _ => last,
        };
        plugins.set(target, is_plugin);
        self.caches.plugin_checks.set(target, ());
        is_plugin
    }
}
