//! The HTTP port: probes for anyone, and behind a token the API and the page.
//!
//! What an operator can do is written once, as functions of the [`Context`]. The API and the page
//! only translate.

mod api;
pub mod changes;
pub mod dead;
pub mod due_time;
mod error;
mod failing;
pub mod filter;
mod find_target;
pub mod health;
mod listing;
mod page;
mod port;
pub mod status;
pub mod token;
pub mod view;

pub use port::serve;
