//! Implements what an operator can do to a running sidecar, once for the API and the page.
//!
//! Each operation is a method of [`Admin`], which knows its caller. Nothing here knows of HTTP.

pub mod backup;
mod caller;
pub mod change_pending;
pub mod dead;
pub mod due_time;
mod error;
mod failing;
pub mod filter;
mod find_target;
mod listing;
pub mod new_message;
pub mod pause;
pub mod policies;
pub mod publish;
pub mod status;
pub mod view;

pub use caller::{Admin, Caller, Interface};
pub use error::{Error, ErrorKind};
