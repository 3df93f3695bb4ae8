//! Serves an AMQP port that stands in for a broker with the delayed-message plugin.
//!
//! Each client gets a task, and a connection to the broker with the client's own credentials. On
//! the broker a delayed exchange has the shim's type, or else is an ordinary exchange that has a
//! mark there and another in the store. A publish to it with a delay goes to the store, and all
//! else is forwarded as bytes.
//!
//! - [`session`] decides what happens to each frame. It is a state machine without I/O.
//! - `io` accepts clients, connects them to the broker, and drives their sessions.
//! - `control` runs the tasks that take several steps with the broker or the store.

mod control;
mod io;
pub mod mark_cache;
mod memory_budget;
mod plugin_constants;
pub mod session;
mod spill;

pub use control::mark_protocol;
pub use io::{Options, Tls, TlsPaths, run};
