//! This module is the sidecar's own RabbitMQ client.
//!
//! An [`Endpoint`] lists the broker's nodes, a [`Connection`] is open to one of them, and a
//! [`Channel`] carries requests and messages. [`PublishConnections`] and [`ControlConnections`]
//! keep each vhost's long-lived connections. [`topology`], [`marks`] and [`canary`] declare what
//! the sidecar keeps on the broker.

mod amqp1_receiver;
mod amqp1_session;
mod channel;
mod channel_pool;
mod connection;
mod connection_io;
mod connection_monitor;
mod control_connections;
mod dry_run;
mod error;
mod handshake;
mod lapin_client;
pub mod marks;
mod nodes;
mod permission_cache;
pub mod policy_canary;
mod preflight_connection;
mod publish_connections;
mod queue_health;
mod reconnect;
mod token_renewal;
pub mod topology;
mod url;

pub use amqp1_receiver::Amqp1Receiver;
pub use amqp1_session::Amqp1Session;
pub use channel::Channel;
pub use channel_pool::{ChannelPool, ChannelRequest, PooledChannel};
pub use connection::Connection;
pub use connection_io::{ChannelEvent, Delivered};
pub use connection_monitor::ConnectionGauges;
pub use control_connections::ControlConnections;
pub use dry_run::DryRun;
pub use error::BrokerError;
pub use handshake::{INSTANCE, Negotiated};
pub use lapin_client::connect_lapin;
pub use nodes::{Endpoint, Node, Stream, is_node_specific, try_node};
pub use permission_cache::PermissionCache;
pub use preflight_connection::PreflightConnection;
pub use publish_connections::{PublishConnections, VhostConnections};
pub use queue_health::QueueHealthCheck;
pub use reconnect::backoff;
pub use url::{TlsFiles, Url};
