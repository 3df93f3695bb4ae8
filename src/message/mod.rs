//! What a delayed message means: the headers that schedule it, the form it is stored in, and the
//! headers it leaves with. Everything here is a plain function of its input and the time.

pub mod death_history;
mod envelope;
pub mod headers;
mod outgoing;
mod properties;
mod request;
mod target;
pub mod time;

pub use envelope::{Envelope, Failure, Message, Protocol, Reason, Route};
pub use outgoing::{ADDED_HEADERS_MAX, Outgoing};
pub use properties::{check_properties, check_readable};
pub use request::{Action, Invalid, RequestHeaders, Schedule, check_target, parse_id};
pub use target::{Receipt, Target};
