//! Implements what an operator can do to a running sidecar, once for the API and the page.

pub mod changes;
pub mod dead;
pub mod due_time;
pub mod error;
mod failing;
pub mod filter;
pub mod find_target;
pub mod listing;
pub mod status;
pub mod view;
