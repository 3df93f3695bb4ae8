//! Defines a delayed message: the headers that schedule it, the form in which it is stored, and the
//! headers with which it is released. Everything here is a plain function of its input and the
//! time.

pub mod dead_letter;
pub mod death_history;
mod envelope;
pub mod headers;
mod outgoing;
mod request;
mod target;
pub mod time;

pub use envelope::{Envelope, Failure, Message, Protocol, Reason, Route};
pub use outgoing::{ADDED_HEADERS_MAX, Outgoing};
pub use request::{Action, Invalid, RequestHeaders, Schedule, describe};
pub use target::{Receipt, Target};
