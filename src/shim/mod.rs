//! Builds the shim, and holds the sidecar's side of its protocol.
//!
//! The shim is the RabbitMQ plugin in `erlang/`. It routes delayed messages to queues of its own,
//! which the [intake](crate::intake) reads. [`poll`] finds those queues, and [`notes`] reads what the
//! shim has written on each message.

pub mod answer;
pub mod catch_up;
pub mod clocks;
pub mod notes;
pub mod package;
pub mod poll;
pub mod session;
pub mod state;
