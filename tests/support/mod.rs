//! This module has what tests and benchmarks need to drive the real binary against a real
//! RabbitMQ.
//!
//! ```ignore
//! let vhost = Vhost::new().await;
//! let sidecar = Sidecar::on(&vhost).start().await;
//! let client = vhost.client().await;
//! let mut inbox = client.inbox("orders").await;
//! client.send(Message::to("orders").delay(500)).await;
//! inbox.next().await.assert_not_early();
//! sidecar.await_metric("xdelay_released_total", 1).await;
//! ```
//!
//! Everything listens on loopback only, and ends with the test process, however that ends.

// Each binary that includes this module uses another part of it.
#![allow(dead_code, unused_imports)]

mod broker;
mod client;
mod exchange_delete_race;
mod frame_client;
mod host;
mod http;
mod inbox;
mod intake_rig;
mod majority;
mod message;
pub mod methods;
mod metrics;
mod operator;
mod poison;
mod postgres;
mod process;
mod proxy;
mod requested_times;
mod shim;
mod sidecar;
mod vhost;
mod wait;

pub use broker::{Broker, BrokerSetup, search_path};
pub use client::Client;
pub use exchange_delete_race::delete_while_declaring;
pub use frame_client::FrameClient;
pub use host::{free_port, installed, python, scratch_dir};
pub use http::{Management, Response, request};
pub use inbox::{Arrival, Inbox};
pub use intake_rig::Rig;
pub use message::{Message, table, text};
pub use metrics::Metrics;
pub use operator::CommandOutput;
pub use poison::{Poison, send_over_amqp_1_0};
pub use postgres::{Database, Postgres};
pub use process::{Process, output_of};
pub use proxy::Proxy;
pub use shim::{ShimRig, can_load_shim, shim_folder};
pub use sidecar::{Sidecar, SidecarSetup, xdelay};
pub use vhost::{User, Vhost};
pub use wait::{TEST_TIMEOUT, eventually, now_ms, sleep_until_ms, test_timeout, within};

/// The intake's exchange and its queue both have this name.
pub const INTAKE: &str = "x-delayed";
pub const DEAD_LETTERS: &str = "x-delayed.dead";
pub const HOUR_MS: i64 = 3_600_000;
