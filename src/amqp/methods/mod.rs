//! This module reads and writes AMQP 0-9-1 methods, for the gateway and for the sidecar's own
//! client.
//!
//! Names and tables stay bytes, so a name need not be UTF-8 and a nested table costs no stack.
//!
//! Code on the path of every message reads a frame in place, with [`read_id`] or [`Method::parse`],
//! and writes straight into its output buffer, with [`put`]. A request or a reply that is passed
//! between tasks is an [`OwnedMethod`].

mod close;
mod encoding;
mod exchange;
mod handshake;
mod id;
mod message;
mod requests;
#[cfg(test)]
mod tests;

pub use super::primitives::put_short_string;
pub use close::*;
pub use encoding::*;
pub use exchange::*;
pub use handshake::*;
pub use id::*;
pub use message::*;
pub use requests::*;
