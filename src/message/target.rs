//! Defines a message's target, where it goes, and its receipt, which identifies it.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use crate::names;

/// A target is an exchange in a vhost. It is the unit of ordering, rate, pausing and failure.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Target {
    pub vhost: Arc<str>,
    pub exchange: Arc<str>,
}

impl Target {
    pub fn new(vhost: impl Into<Arc<str>>, exchange: impl Into<Arc<str>>) -> Self {
        Self {
            vhost: vhost.into(),
            exchange: exchange.into(),
        }
    }

    /// Returns the value that stands for all targets in a setting. No real vhost has an empty name.
    pub fn everything() -> &'static Self {
        static EVERYTHING: LazyLock<Target> = LazyLock::new(|| Target::new("", ""));
        &EVERYTHING
    }

    /// Returns the target under which this vhost's dead letters wait until the broker has them.
    pub fn dead_letters(&self) -> Self {
        Self::new(self.vhost.clone(), names::DEAD)
    }

    pub fn is_dead_letters(&self) -> bool {
        &*self.exchange == names::DEAD
    }
}

/// A receipt identifies one stored message permanently. It holds the id of the store or the intake
/// reader that first accepted the message, and the message's number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Receipt {
    pub origin: u64,
    pub number: u64,
}

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.origin, self.number)
    }
}

impl FromStr for Receipt {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bits = Some(text.trim())
            .filter(|text| text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .and_then(|text| u128::from_str_radix(text, 16).ok())
            .ok_or("a receipt is 32 hexadecimal digits")?;
        Ok(Self {
            origin: (bits >> 64) as u64,
            number: bits as u64,
        })
    }
}
