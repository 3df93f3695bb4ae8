//! Leaving the `rabbitmq_delayed_message_exchange` plugin.
//!
//! [`definitions`], [`inventory`], [`policies`] and [`convert`] work on definitions and touch no broker.
//! [`swap`] and [`pending`] change a live one through [`rabbitmqctl`], since neither AMQP nor the
//! management API can change an exchange's type or see inside the plugin.

pub mod convert;
pub mod definitions;
mod folder;
mod graph;
pub mod importable;
pub mod inventory;
pub mod own_topology;
mod pattern;
pub mod pending;
pub mod policies;
pub mod rabbitmqctl;
pub mod report;
pub mod survey;
pub mod swap;

/// The exchange type that the plugin adds.
const PLUGIN_TYPE: &str = "x-delayed-message";
