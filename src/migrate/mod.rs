//! Moves a broker off the `rabbitmq_delayed_message_exchange` plugin.
//!
//! [`definitions`], [`inventory`], [`harmful_policies`] and [`convert`] work on the broker's
//! exported definitions, and touch no broker. [`change_over`], [`swap`] and [`pending_messages`]
//! change a live broker through `rabbitmqctl`, because neither AMQP nor the management API can
//! change an exchange's type or see inside the plugin.

mod calls;
pub mod change_over;
pub mod convert;
pub mod definition_checks;
pub mod definitions;
mod exchange_graph;
pub mod harmful_policies;
mod installation;
pub mod inventory;
mod merge_definitions;
mod own_topology;
pub mod pending_messages;
pub mod plugin_status;
mod policy_pattern;
pub mod report;
mod rights;
pub mod swap;

/// The plugin adds this exchange type.
pub const PLUGIN_TYPE: &str = "x-delayed-message";
