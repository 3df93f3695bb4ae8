//! Reads RabbitMQ's management API, for what AMQP cannot list: vhosts, policies and exchanges.
//!
//! The API is optional, and xdelay only reads it. [`api`] makes the requests, [`scan`] repeats them
//! and acts on each [`listing`], and [`state`] holds the outcome for the status and the gateway.

pub mod address;
pub mod api;
pub mod listing;
pub mod scan;
pub mod state;
