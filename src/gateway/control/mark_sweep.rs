//! Periodically removes the marks of auto-delete exchanges that the broker has deleted.
//!
//! Clients declare such an exchange whenever they need it, which marks it again. Any other exchange
//! may come back from a definitions file, so its mark stays until a client deletes the exchange
//! through the gateway. A sweep takes the steps of a client's delete, with a check in place of the
//! delete itself.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::error::TaskError;
use super::mark_lookup::{ExistenceCheck, LiveExchange};
use super::mark_protocol::ExchangeAccess;
use super::shared_state::Control;
use crate::amqp::Close;
use crate::broker::{BrokerError, Connection, marks, topology};
use crate::message::Target;
use crate::store::{AutoDelete, DefaultDelay};
use crate::vhosts::VhostState;

const PERIOD: Duration = Duration::from_secs(10);
/// The sweep pauses this long after each exchange that still exists, which bounds the load on the
/// broker.
const PAUSE: Duration = Duration::from_millis(50);

pub async fn run(control: Arc<Control>) {
    loop {
        sleep(PERIOD).await;
        for target in control.config().keys::<AutoDelete>() {
            let is_ready =
                control.context.vhost_states.state(&target.vhost) == Some(VhostState::Ready);
            if is_ready && !matches!(control.sweep(&target).await, Ok(true)) {
                sleep(PAUSE).await;
            }
        }
    }
}

impl Control {
    /// Removes the exchange's mark if the exchange is gone. Returns true if the exchange needs no
    /// further sweep.
    async fn sweep(self: &Arc<Self>, target: &Target) -> Result<bool, TaskError> {
        let exchange = LiveExchange {
            control: self,
            target,
            existence_check: ExistenceCheck::OwnUser,
        };
        let stop_sweeping = || self.set::<AutoDelete>(target, None);
        match exchange.on_broker(topology::has_exchange).await {
            Ok(false) => {}
            // RabbitMQ replies 541 in place of 404 for a long name that is not ASCII. That does not
            // prove that the exchange is gone, so the mark stays. The sweep gives the exchange up,
            // because each further check would close the connection.
            Err(BrokerError::ConnectionClosed(Close { code: 541, .. }))
                if !target.exchange.is_ascii() =>
            {
                stop_sweeping().await?;
                return Ok(true);
            }
            _ => return Ok(false),
        }
        if exchange.mark().is_none() {
            stop_sweeping().await?;
            return Ok(true);
        }
        let check = async {
            match exchange.on_broker(is_gone).await {
                Ok(true) => Ok(()),
                _ => Err(TaskError::Refused(Close {
                    code: 0,
                    text: "the exchange may be back".into(),
                })),
            }
        };
        let protocol = self.mark_protocol(target);
        let Some(no_declares) = protocol.delete(&exchange, check).await? else {
            return Ok(false);
        };
        stop_sweeping().await?;
        self.set::<DefaultDelay>(target, None).await?;
        self.remove_front(target, (protocol, no_declares)).await?;
        Ok(true)
    }
}

/// Returns true if the exchange is certainly gone. A cluster node reads its own copy of the
/// metadata, which can lag, but a write either brings that copy up to date or fails. So this first
/// sets the broker's mark, a write that leaves nothing behind if the exchange is missing.
async fn is_gone(connection: &Connection, exchange: &str) -> Result<bool, BrokerError> {
    marks::declare(connection, exchange).await?;
    Ok(!topology::has_exchange(connection, exchange).await?)
}
