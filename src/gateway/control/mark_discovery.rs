//! Marks the ordinary exchanges that carry `x-delayed-type`, which only the management API shows.
//!
//! A scan finds them all, so that deliveries from them are intercepted. A client's lookup asks about
//! one exchange at once, so that a publish between two scans is not early.

use std::sync::Arc;

use bytes::Bytes;

use super::error::TaskError;
use super::mark_lookup::{ExistenceCheck, LiveExchange};
use super::shared_state::Control;
use crate::message::Target;
use crate::store::{AutoDelete, DefaultDelay};

pub async fn run(control: Arc<Control>) {
    let Some(management) = &control.context.management else {
        return;
    };
    let mut scans = management.to_mark.subscribe();
    loop {
        let targets = scans.borrow_and_update().clone();
        for target in targets.iter() {
            // The next scan repeats a mark that the store has not taken.
            if control.discover_mark(target).await.is_err() {
                break;
            }
        }
        if scans.changed().await.is_err() {
            return;
        }
    }
}

impl Control {
    /// Marks the exchange if it has no mark, and the management API shows that it needs one. Returns
    /// true if it did.
    pub(super) async fn discover_mark(&self, target: &Target) -> Result<bool, TaskError> {
        let found = match &self.context.management {
            Some(api) if self.routing_type(target).is_none() => api.exchange_to_mark(target).await,
            _ => None,
        };
        let Some(found) = found else {
            return Ok(false);
        };
        let exchange = LiveExchange {
            control: self,
            target,
            existence_check: ExistenceCheck::OwnUser,
        };
        let routing_type = async {
            let flag = found.auto_delete.then_some(AutoDelete);
            self.set(target, flag).await?;
            let default = found
                .default_delay_ms()
                .map(|delay_ms| DefaultDelay { delay_ms });
            self.set(target, default).await?;
            Ok(Bytes::from(found.kind))
        };
        let protocol = self.mark_protocol(target);
        protocol.declare(&exchange, routing_type).await?;
        tracing::info!(
            vhost = &*target.vhost,
            exchange = &*target.exchange,
            "this exchange carries x-delayed-type, and is now a delayed one at the gateway"
        );
        Ok(true)
    }
}
