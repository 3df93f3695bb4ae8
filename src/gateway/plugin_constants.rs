//! Holds the facts about the delayed-message plugin that sessions and control tasks share.

use std::time::Duration;

/// Clients declare a delayed exchange with this type.
pub const PLUGIN_TYPE: &str = "x-delayed-message";
/// The finding that an exchange has the plugin's type is cached only this long, because a migration
/// can replace the exchange at any time.
pub const PLUGIN_CACHE_TTL: Duration = Duration::from_millis(500);
