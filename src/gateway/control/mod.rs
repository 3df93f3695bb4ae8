//! Runs control tasks: the work for a session that takes several steps with the broker or the
//! store, such as declaring a delayed exchange.
//!
//! Every request that tests a permission goes over the client's own connection. xdelay's user does
//! only what the broker has shown that the client may ask for.

mod bind;
mod declare;
mod error;
pub mod mark_discovery;
mod mark_lookup;
pub mod mark_protocol;
pub mod mark_sweep;
mod plugin_check;
mod release_permission;
mod runner;
mod shared_state;
mod shim_exchanges;

pub use error::store_failed;
pub use runner::{PendingRequest, TaskRunner};
pub use shared_state::Control;
