//! Serves the HTTP port: the health endpoints for anyone, and behind the admin token the JSON API
//! and the page. The API and the page only translate between HTTP and the operations in `admin`.

mod api;
mod auth;
mod connection;
mod error;
mod health;
mod metrics;
mod page;
mod policy_calls;
mod query;
mod request_body;
mod server;
pub mod token;
pub mod token_source;

pub use server::serve;
