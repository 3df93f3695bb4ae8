//! xdelay is a sidecar that gives RabbitMQ delayed and scheduled messages.
//!
//! The product is the `xdelay` binary. This library exists for the binary's tests and benchmarks,
//! and changes without notice. `docs/design.md` says how the parts fit, and [`sidecar`] assembles
//! them.

pub mod accept;
pub mod admin;
pub mod amqp;
pub mod backup;
pub mod broker;
pub mod cli;
pub mod clock;
mod connection_eviction;
pub mod context;
mod deleted_vhosts;
pub mod doctor;
pub mod gateway;
pub mod http;
pub mod intake;
pub mod management;
pub mod message;
pub mod migrate;
pub mod names;
pub mod policy;
pub mod rabbitmqctl;
pub mod release;
mod release_check;
pub mod reloaded_files;
mod shell;
pub mod shim;
pub mod sidecar;
pub mod store;
mod stored_encoding;
pub mod telemetry;
mod thread_priority;
pub mod tls;
pub mod vhosts;
