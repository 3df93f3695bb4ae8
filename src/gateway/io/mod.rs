//! Does the gateway's network I/O: accepts clients, connects each to the broker, and drives its
//! session.

mod buffered_socket;
mod connection_setup;
mod driver;
mod listener;
mod metered_stream;
mod shared_state;
mod tls;
mod upstream;

pub use listener::run;
pub use shared_state::Options;
pub use tls::{Tls, TlsPaths};
