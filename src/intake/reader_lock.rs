//! Makes sure that only one sidecar reads a vhost's queues.
//!
//! Two sidecars with different stores would each hold half of the messages, and miss half of the
//! cancels. A sidecar holds the lock by consuming from two empty queues, so the lock ends with its
//! holder's channel.
//!
//! - [`names::OWNER_ALIVE`] has a single active consumer, and counts only that one. It says whether
//!   the lock is held, but not who won a race for it.
//! - [`names::OWNER`] counts every consumer, also those of a broker node that has died. So only a
//!   change of its count means anything.

use crate::amqp::methods;
use crate::broker::topology::{self, QueueVersion};
use crate::broker::{BrokerError, Channel};
use crate::names;
use crate::store::Store;

pub const FOREIGN_READER_WARNING: &str = "another sidecar, with another store, reads this intake: stop one of the two, or give them the same --postgres-url. To take over from one that is gone for good, name the vhost with --vhost. After a crash or a network fault this passes by itself";

const PRESENCE_EXPIRES_MS: i32 = 3_600_000;

#[derive(Debug)]
pub enum Ownership {
    Ours(Lock),
    /// Another instance on the same store has the lock.
    Peer,
    Foreign,
}

#[derive(Debug)]
pub struct Lock {
    /// This is the number of consumers of [`names::OWNER`], with this sidecar and no rival among
    /// them.
    contenders: u32,
}

/// Tries to take the lock, and returns who has it. The caller must drop the channel unless the
/// result is [`Ownership::Ours`].
pub async fn acquire(channel: &mut Channel, store: &Store) -> Result<Ownership, BrokerError> {
    let lock = try_lock(channel).await?;
    if store.is_shared() {
        // The holder also consumes from a queue that is named for the store. That consumer shows
        // the other instances that a peer has the lock.
        let presence = format!("{}.{:016x}", names::OWNER, store.id());
        let expires = vec![("x-expires", PRESENCE_EXPIRES_MS.into())];
        let counts = topology::declare_quorum_queue(channel, &presence, expires).await?;
        if lock.is_some() {
            channel.call(methods::consume(&presence)).await?;
        } else if counts.consumers > 0 {
            return Ok(Ownership::Peer);
        }
    }
    Ok(lock.map_or(Ownership::Foreign, Ownership::Ours))
}

async fn try_lock(channel: &mut Channel) -> Result<Option<Lock>, BrokerError> {
    loop {
        // The count is read first, so that the check after it sees any live rival in that count.
        let before = contenders(channel).await?;
        let (alive, version) = topology::declare_with_version(channel, names::OWNER_ALIVE).await?;
        if alive.consumers > 0 || is_held_after_election(channel).await? {
            return Ok(None);
        }
        channel.call(methods::consume(names::OWNER_ALIVE)).await?;
        channel.call(methods::consume(names::OWNER)).await?;
        let contenders = contenders(channel).await?;
        if contenders != before + 1 {
            return Ok(None);
        }
        if version == QueueVersion::Current {
            return Ok(Some(Lock { contenders }));
        }
        // An outdated queue would keep the lock for a minute after the loss of its holder's node.
        // Only the holder deletes it, and then competes for the new queue as any other sidecar
        // does. The delete ends this sidecar's last consumer, and with it the channel.
        channel.call(methods::stop_consuming(names::OWNER)).await?;
        let mut next = channel.connection.channel().await?;
        topology::delete_own_queue(&mut next, names::OWNER_ALIVE).await?;
        *channel = next;
    }
}

/// Returns true if the lock has a holder once its queue has a leader. A queue without a leader is
/// reported as having no consumer. Adding and cancelling a consumer waits for the leader, so the
/// count after that is accurate.
async fn is_held_after_election(channel: &mut Channel) -> Result<bool, BrokerError> {
    channel.call(methods::consume(names::OWNER_ALIVE)).await?;
    channel
        .call(methods::stop_consuming(names::OWNER_ALIVE))
        .await?;
    let alive = topology::queue_counts(channel, names::OWNER_ALIVE).await?;
    Ok(alive.consumers > 0)
}

impl Lock {
    /// Fails if another sidecar has taken the lock, as happens while this one's node is cut off.
    pub async fn check(&mut self, channel: &mut Channel) -> Result<(), BrokerError> {
        match contenders(channel).await? {
            // A queue that does not answer in time is reported as having no consumer.
            0 => {}
            count if count <= self.contenders => self.contenders = count,
            _ => {
                return Err(BrokerError::Lost(
                    "another sidecar has taken it over".into(),
                ));
            }
        }
        Ok(())
    }
}

async fn contenders(channel: &mut Channel) -> Result<u32, BrokerError> {
    let counts = topology::declare_quorum_queue(channel, names::OWNER, Vec::new()).await?;
    Ok(counts.consumers)
}
