//! Checks and stores what comes in, whichever way it came by.
//!
//! A way in takes three steps:
//!
//! 1. It reads a message or a cancel into a [`Request`], which names its [`Ingress`].
//! 2. It has the request checked, which is the only way to get an [`Entry`]. The checks need no
//!    body, so the gateway can refuse a publish before its body has arrived.
//! 3. It pushes the entry and the body into a [`Batch`], and submits the batch. The answer has an
//!    [`EntryResult`] for each entry, and comes when all of them are durable.
//!
//! [`Ingress`] lists how the ways in differ, and why.

mod arena;
mod batch;
mod cancel_reply;
mod checks;
mod entry;
mod ingress;
#[cfg(test)]
mod tests;

pub use batch::{Batch, EntryResult};
pub use cancel_reply::CancelOutcome;
pub use checks::{check_length, check_target};
pub use entry::{Entry, Exported, Request};
pub use ingress::Ingress;
