//! Collects what the sidecar reports about itself: metrics, logs, readiness and recent failures.

mod dead_letters;
mod failures;
mod first_scrape;
pub mod log;
mod metrics;
mod readiness;

pub use failures::Stall;
pub use metrics::{Metrics, TargetMetrics, register};
pub use readiness::{Notice, Readiness, Role};
