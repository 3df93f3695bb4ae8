//! Defines a delayed message: the headers that schedule it, the form in which it is stored, and the
//! headers with which it is released. Everything here is a plain function of its input and the
//! time.

pub mod dead_letter;
pub mod death_history;
mod envelope;
pub mod headers;
mod outgoing;
mod repeat;
mod repeat_request;
mod request;
mod request_headers;
pub mod rule;
mod target;
pub mod time;

pub use envelope::{Envelope, Failure, Message, Protocol, Reason, Route};
pub use outgoing::{ADDED_HEADERS_MAX, Outgoing};
pub use repeat::{Missed, NextRun, Repeat};
pub use request::{Action, DelayLimits, Schedule, apply_default_delay};
pub use request_headers::{Invalid, RequestHeaders, describe, parse_id};
pub use target::{Receipt, Target};
