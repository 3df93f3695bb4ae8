//! The HTTP port: probes for anyone, and behind a token the API and the page.
//!
//! What an operator can do is written once, as functions of the [`Context`]. The API and the page
//! only translate.

pub mod access;
mod api;
pub mod changes;
pub mod dead;
mod error;
mod failing;
pub mod filter;
mod listing;
mod lookup;
pub mod moves;
mod page;
mod port;
pub mod probes;
pub mod status;
pub mod view;

pub use port::serve;
