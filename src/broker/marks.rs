//! The broker's own record that an exchange is a delayed one, which outlives the store.
//!
//! It is an auto-delete exchange, `x-delayed.mark.NAME`, whose only binding leads to `CONNECTION_NAME`. The
//! broker therefore removes it together with `CONNECTION_NAME`, whoever deletes that. It is internal, and no
//! message passes through it.

use super::{BrokerError, Connection, topology};
use crate::amqp::Close;
use crate::amqp::methods::{self, Delete, ExchangeMethod};
use crate::names;

/// A bind fails if the broker removes the mark of an earlier exchange of that name just before it.
const ATTEMPTS: usize = 3;

/// Does nothing if the exchange does not exist.
pub async fn declare(link: &Connection, exchange: &str) -> Result<(), BrokerError> {
    let mark = names::mark(exchange);
    for _ in 0..ATTEMPTS {
        let mut channel = link.channel().await?;
        let declare = methods::declare_fanout(&mark, |it| {
            (it.auto_delete, it.internal) = (true, true);
        });
        channel.call(declare).await?;
        match channel
            .call(methods::bind_exchange(exchange, &mark, ""))
            .await
        {
            Ok(_) => return Ok(()),
            Err(BrokerError::ChannelClosed(Close { code: 404, text }))
                if text.contains(names::MARK_PREFIX) => {}
            Err(BrokerError::ChannelClosed(close)) => {
                // An auto-delete exchange that was never bound would stay.
                let (name, if_unused) = (mark.into(), true);
                let delete = ExchangeMethod::Delete(Delete { name, if_unused }).encode();
                let _ = link.channel().await?.call(delete).await;
                return match close.code {
                    404 => Ok(()),
                    _ => Err(BrokerError::ChannelClosed(close)),
                };
            }
            Err(fault) => return Err(fault),
        }
    }
    Ok(())
}

/// Only a mark that has lost its binding, or whose exchange is now an ordinary one, needs this.
pub async fn remove(link: &Connection, exchange: &str) -> Result<(), BrokerError> {
    let delete = methods::delete_exchange(&names::mark(exchange));
    link.channel().await?.call(delete).await.map(drop)
}

pub async fn exists(link: &Connection, exchange: &str) -> Result<bool, BrokerError> {
    topology::has_exchange(link, &names::mark(exchange)).await
}
