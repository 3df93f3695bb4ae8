//! What the sidecar says about itself: metrics, logs and readiness.

mod failures;
mod first_scrape;
pub mod log;
mod metrics;
mod readiness;

pub use failures::Stall;
pub use metrics::{Metrics, TargetMetrics};
pub use readiness::{Notice, Readiness, Role};
