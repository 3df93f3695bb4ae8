//! This file keeps marks on the broker, so that the record that an exchange is delayed outlives the
//! store.
//!
//! The mark of the exchange `NAME` is an auto-delete exchange, `x-delayed.mark.NAME`, whose only
//! binding leads to `NAME`. The broker therefore removes the mark together with `NAME`, whoever
//! deletes that. The mark is internal, and no message passes through it.

use super::{BrokerError, Connection, topology};
use crate::amqp::Close;
use crate::amqp::methods::{self, Delete, ExchangeMethod};
use crate::names;

/// Declaring takes several attempts, because the bind fails if the broker removes the mark of an
/// earlier exchange of the same name just before.
const ATTEMPTS: usize = 3;

/// Declares the mark of `exchange`. If that exchange does not exist, no mark is left.
pub async fn declare(connection: &Connection, exchange: &str) -> Result<(), BrokerError> {
    let mark = names::mark(exchange);
    for _ in 0..ATTEMPTS {
        let mut channel = connection.channel().await?;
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
                // The broker would keep an auto-delete exchange that was never bound.
                let (name, if_unused) = (mark.into(), true);
                let delete = ExchangeMethod::Delete(Delete { name, if_unused }).encode();
                let _ = connection.channel().await?.call(delete).await;
                return match close.code {
                    404 => Ok(()),
                    _ => Err(BrokerError::ChannelClosed(close)),
                };
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Deletes a mark. This is needed only if the mark has lost its binding, or if its exchange has
/// become an ordinary one.
pub async fn remove(connection: &Connection, exchange: &str) -> Result<(), BrokerError> {
    let delete = methods::delete_exchange(&names::mark(exchange));
    connection.channel().await?.call(delete).await.map(drop)
}

pub async fn exists(connection: &Connection, exchange: &str) -> Result<bool, BrokerError> {
    topology::has_exchange(connection, &names::mark(exchange)).await
}
