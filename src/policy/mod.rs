//! Policies give exchanges and queues settings of their own, in place of the flags' defaults.
//!
//! A policy is a setting in the store, so every instance has it. `definition` checks one policy,
//! `lookup` merges those that match a name, `quota` enforces `max_bytes`, and `file` applies a file
//! of policies.

mod definition;
pub mod file;
mod lookup;
pub mod quota;

pub use definition::{Policy, check_name, parse_rate};
pub use lookup::{Defaults, ExchangePolicy, Policies, QueuePolicy};
