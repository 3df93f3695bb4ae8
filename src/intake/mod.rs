//! Reads the ways in that lead through the broker: the intake, fronts and retries.
//!
//! Each vhost has a task and a connection of its own, and fails alone.

mod ack_counter;
mod acks;
pub mod arrival_stamps;
mod binding_cycle;
mod cancels_when_full;
mod consumer_channels;
mod interpreter;
mod last_death;
mod late_redelivery;
mod majority_check;
pub mod poison;
mod policy_protection;
mod queue_checks;
mod queue_outages;
mod queue_upkeep;
mod quota_check;
mod reader;
mod reader_lock;
mod reconnect_state;
mod replaced_store;
mod request_order;
mod settings_backup_in_broker;
mod shared_state;
mod supervisor;
mod vhost_task;

pub use shared_state::Options;
pub use supervisor::run;
