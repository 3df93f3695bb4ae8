//! Reports that a vhost was served from another store, whose pending messages this one may lack.
//!
//! [`ServedVhost::replaced_at_ms`] keeps the time at which the other store was found.

use std::sync::Arc;

use crate::clock;
use crate::context::Context;
use crate::store::{Command, ServedVhost};
use crate::telemetry::Notice;

/// The report lasts this long, also across restarts.
const REPORT_MS: u64 = 24 * 3_600_000;
const ADVICE: &str = "Messages that were pending there are not delivered unless you import them. If the data folder is missing or --postgres-url has changed, go back to the old store";

/// Returns the command that records the vhost as served, and logs `other_store` if there is one.
/// Returns `None` if the store has nothing new to record.
pub fn record(context: &Context, vhost: &Arc<str>, other_store: Option<String>) -> Option<Command> {
    let replaced_at_ms = match other_store {
        Some(other_store) => {
            let vhost = &**vhost;
            tracing::error!(
                vhost,
                other_store,
                "another store served this vhost before. {ADVICE}"
            );
            Some(clock::now_ms())
        }
        None if context.store.config().has_served(vhost) => return None,
        None => None,
    };
    Some(Command::set(vhost, ServedVhost { replaced_at_ms }))
}

/// Shows the report among the problems and in the metrics, for as long as it lasts.
pub fn report(context: &Context, vhost: &Arc<str>) {
    let served = context.store.config().setting::<ServedVhost>(vhost);
    let found_ms = served.and_then(|it| it.replaced_at_ms);
    let found_ms = found_ms.filter(|it| clock::now_ms() < it.saturating_add(REPORT_MS));
    let gauge = context
        .metrics
        .store_replaced
        .with_label_values(&[&**vhost]);
    gauge.set(found_ms.is_some().into());
    let text = |it| {
        format!(
            "another store served it before {}. {ADVICE}",
            clock::format(it)
        )
    };
    context
        .readiness
        .set_notice(vhost, Notice::StoreReplaced, found_ms.map(text));
}
