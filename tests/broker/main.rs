//! These tests run the real binary against a real RabbitMQ, with one module for each topic.

#[path = "../support/mod.rs"]
mod support;

mod admin;
mod broker_outages;
mod bypasses;
mod clients;
mod command_line;
mod damage;
mod data_folder;
mod dead_letters;
mod death_counts;
mod doctor;
mod failing_targets;
mod fault_injection;
mod forged_history;
mod formats;
mod gateway;
mod headers;
mod help;
mod import_checks;
mod in_process;
mod instances;
mod intake;
mod isolation;
mod lost_node;
mod management;
mod mark_cleanup;
mod marks;
mod memory;
mod metric_counts;
mod migrate;
mod monitoring;
mod permissions;
mod postgres_setups;
mod queue_policies;
mod restarts;
mod rotation;
mod shim;
mod stamps_and_client_certificates;
mod stores;
mod timing;
mod unclear_headers;
mod vhosts;
