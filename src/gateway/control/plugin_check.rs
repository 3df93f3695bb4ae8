//! Telling an exchange that is still the plugin's from an ordinary one.
//!
//! AMQP has no way to ask for an exchange's type, but the refusal of a declare names it.

use std::time::Duration;

use super::error::ACCESS_REFUSED;
use super::shared_state::Control;
use crate::amqp::Close;
use crate::broker::{BrokerError, methods};
use crate::gateway::plugin::{PLUGIN_CACHE_TTL, PLUGIN_TYPE};
use crate::message::Target;

const ORDINARY_CACHE_TTL: Duration = Duration::from_secs(60);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// What a refused declare says of the exchange's type.
pub enum TypeMismatch<'a> {
    /// It was refused for something else.
    None,
    Current(&'a str),
    /// The broker cuts its text short when the names in it are long.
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
    /// If the broker will not say, the answer is no, which is the one that cannot make a message early.
    pub async fn is_plugin_exchange(&self, target: &Target) -> bool {
        let plugins = &self.caches.plugins;
        let last = plugins.get(target, Duration::MAX).unwrap_or(false);
        let trust = if last {
            PLUGIN_CACHE_TTL
        } else {
            ORDINARY_CACHE_TTL
        };
        // A declare may have come just before a swap, and must not let the next message out early.
        if (!last || self.caches.plugin_checks.get(target, trust).is_some())
            && let Some(answer) = plugins.get(target, trust)
        {
            return answer;
        }
        // An alternate exchange that is a number keeps this from creating anything.
        let declare = methods::declare_fanout(&target.exchange, |it| {
            it.arguments = methods::table([("alternate-exchange", 0.into())]);
        });
        let ask = async { self.own_channel(target).await?.call(declare).await };
        let answer = match tokio::time::timeout(CHECK_TIMEOUT, ask).await {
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
        plugins.set(target, answer);
        self.caches.plugin_checks.set(target, ());
        answer
    }
}
