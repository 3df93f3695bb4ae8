//! Defines the state of one of the client's channels, and the steps that its frame handlers share.

use foldhash::HashSet;

use super::confirms::Confirms;
use super::connection_state::ConnectionState;
use super::consumers::Consumers;
use super::content::{ContentState, HeldPublish, InterceptedDelivery};
use super::interrupt::{FrameResult, Interrupt};
use crate::accept::Batch;
use crate::amqp::methods::{self, MethodId};
use crate::amqp::{Acknowledgement, Close};

#[derive(Default)]
pub struct Channel {
    pub number: u16,
    pub state: ChannelState,
    pub mode: ChannelMode,
    pub publish: ContentState<HeldPublish>,
    pub delivery: ContentState<InterceptedDelivery>,
    pub consumers: Consumers,
    /// This is the channel's part of [`ConnectionState::buffered_bytes`].
    pub buffered_bytes: usize,
    /// This is the channel's part of [`ConnectionState::uncommitted_bytes`].
    pub uncommitted_bytes: usize,
    pub fence: Fence,
    /// The broker has yet to answer this many `channel.flow` of the gateway's, and of the client's.
    pub own_flows: usize,
    pub client_flows: usize,
    /// A change to a delayed exchange has been forwarded since the last fence was sent.
    pub has_forwarded_change: bool,
    /// This set has the hashes of the exchanges to which publishes have been forwarded.
    pub forwarded_exchanges: HashSet<u64>,
    /// An exchange has been added to `forwarded_exchanges` since the last fence was sent.
    pub has_new_exchange: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum ChannelState {
    #[default]
    Open,
    /// The client has sent `channel.close`, and the broker has not replied.
    Closing,
    /// The broker has sent `channel.close`, and so delivers no more. Only in this state is the
    /// client's `channel.close-ok` forwarded.
    ClosedByBroker,
    /// The gateway is closing the channel on the broker. The client gets the error afterwards, so
    /// that earlier confirms reach it first and the channel number is free on both sides.
    Refusing(Close, MethodId),
    /// The gateway has sent `channel.close` to the client, and waits for the reply.
    Refused,
    Closed,
}

#[derive(Debug, Default)]
pub enum ChannelMode {
    #[default]
    Plain,
    Confirm(Confirms),
    Transaction(Transaction),
}

#[derive(Debug, Default)]
pub struct Transaction {
    pub held: Batch,
    /// This is true if `held` has anything but cancels, which even a full store takes.
    pub needs_free_space: bool,
    /// The broker's side of the transaction has a publish or an acknowledgement from the client.
    pub has_forwarded_work: bool,
    /// The client's commit has been forwarded, and the broker accepts nothing else on the channel
    /// until it has replied.
    pub is_committing: bool,
    /// The gateway has acked these tags in the client's transaction, and repeats that on a
    /// rollback.
    pub own_acks: Vec<u64>,
    pub own_commits: usize,
    /// A commit that was not forwarded is answered when this batch is durable.
    pub commit_batch: Option<u64>,
}

impl Transaction {
    /// Writes a commit of the gateway's own, whose reply the client does not get.
    pub fn put_own_commit(&mut self, out: &mut Vec<u8>, channel: u16) {
        methods::put_without_fields(out, channel, methods::TX_COMMIT);
        self.own_commits += 1;
    }
}

/// A fence shows that the broker has processed all that was forwarded on a channel. It is a
/// `channel.flow` from the gateway, to which the broker replies in order. Without a fence, the
/// store or the control channel could act on a frame although the broker refuses an earlier one.
///
/// For example, a client sends publish 1 without a delay to an exchange that is new to the channel,
/// and then publish 2 with a delay:
///
/// 1. Publish 1 is forwarded, and the fence goes from `Clear` to `Needed`.
/// 2. The header of publish 2 waits. The gateway sends `channel.flow`, and the fence is `Sent`.
/// 3. The broker's `channel.flow-ok` makes the fence `Clear`, and publish 2 is held. If the broker
///    refuses publish 1, it sends `channel.close` instead, and publish 2 is dropped.
/// 4. A delayed publish 3 needs no round trip, because nothing has been forwarded since the fence.
#[derive(Debug, Default, PartialEq, Eq)]
pub enum Fence {
    #[default]
    Clear,
    Needed,
    Sent,
}

impl Channel {
    pub fn check_invariants(&self, connection: &ConnectionState) {
        let incomplete_bytes = match &self.publish {
            ContentState::Collecting(held) => held.body.message_bytes,
            _ => 0,
        };
        debug_assert_eq!(
            self.buffered_bytes,
            self.uncommitted_bytes + incomplete_bytes
        );
        debug_assert!(self.is_transactional() || self.uncommitted_bytes == 0);
        debug_assert!(self.state == ChannelState::Open || self.buffered_bytes == 0);
        debug_assert_ne!(self.state, ChannelState::Closed, "a closed channel is kept");
        debug_assert!(
            self.fence == Fence::Needed || !(self.has_new_exchange || self.has_forwarded_change),
            "a forwarded frame is not marked as needing a fence"
        );
        let awaited_batch = match &self.mode {
            ChannelMode::Plain => None,
            ChannelMode::Confirm(confirms) => confirms.oldest_batch(),
            ChannelMode::Transaction(transaction) => transaction.commit_batch,
        };
        debug_assert!(
            connection.to_client.is_closed
                || awaited_batch.is_none_or(|it| connection.commits.is_pending(it)),
            "a reply waits for a batch that is not pending"
        );
    }

    pub fn is_transactional(&self) -> bool {
        matches!(self.mode, ChannelMode::Transaction(_))
    }

    pub fn on_durable(&mut self, batch: u64, connection: &mut ConnectionState) {
        match &mut self.mode {
            ChannelMode::Confirm(confirms) => connection.to_client.send(|out| {
                confirms
                    .on_durable(batch)
                    .for_each(|ack| ack.put_ack(out, self.number));
            }),
            ChannelMode::Transaction(transaction) if transaction.commit_batch == Some(batch) => {
                transaction.commit_batch = None;
                connection
                    .to_client
                    .send_method(self.number, methods::TX_COMMIT_OK);
            }
            _ => {}
        }
    }

    /// Closes an open channel with an error about the method `id`, as the broker would.
    pub fn refuse(&mut self, close: Close, id: MethodId, connection: &mut ConnectionState) {
        connection.defer_until_durable();
        methods::put_normal_close(connection.to_broker.tail(), self.number);
        connection.refusals.push(close.clone());
        self.begin_close(ChannelState::Refusing(close, id), connection);
    }

    /// Returns true if the client has its last delivery, and a reply to every publish and commit.
    pub fn is_settled(&self) -> bool {
        // The gateway's own replies are postponed until a forwarded delivery is complete.
        if matches!(self.delivery, ContentState::Forwarding(_))
            || (self.state == ChannelState::Open && !self.consumers.is_empty())
        {
            return false;
        }
        match &self.mode {
            ChannelMode::Plain => true,
            ChannelMode::Confirm(confirms) => confirms.are_settled(),
            ChannelMode::Transaction(it) => !it.is_committing && it.commit_batch.is_none(),
        }
    }

    /// Forwards a method frame once the client's earlier publishes are durable. The method may
    /// acknowledge a delivery that the client has just republished, on any channel.
    pub fn forward(&mut self, frame: &[u8], connection: &mut ConnectionState) {
        connection.defer_until_durable();
        connection.to_broker.tail().extend_from_slice(frame);
        self.fence = Fence::Needed;
    }

    /// Makes the frame wait until the broker has processed all that was forwarded on this channel.
    pub fn await_fence(&mut self, connection: &mut ConnectionState) -> FrameResult {
        if self.fence == Fence::Needed {
            // Only `channel.flow` is always allowed, changes nothing and has a reply.
            let out = connection.to_broker.tail();
            methods::put(out, self.number, methods::CHANNEL_FLOW, |out| out.push(1));
            self.fence = Fence::Sent;
            self.own_flows += 1;
            (self.has_forwarded_change, self.has_new_exchange) = (false, false);
        }
        Interrupt::wait_unless(self.fence == Fence::Clear)
    }

    /// Counts a `channel.flow-ok`, and returns true if it is for the client. All these replies look
    /// the same, so the client gets the last ones, and only the very last clears a fence.
    pub fn on_flow_ok(&mut self) -> bool {
        let is_for_client = self.own_flows == 0;
        match is_for_client {
            true => self.client_flows = self.client_flows.saturating_sub(1),
            false => self.own_flows -= 1,
        }
        if self.fence == Fence::Sent && self.own_flows + self.client_flows == 0 {
            self.fence = Fence::Clear;
        }
        is_for_client
    }

    /// Sends the gateway's own acks, gets and cancels to the broker, unless the channel is busy.
    /// The acks are queued ahead of any `multiple` ack from the client that covers them.
    pub fn send_pending_acks(&mut self, connection: &mut ConnectionState) {
        let acks = &mut self.consumers.pending_acks;
        let others = &mut self.consumers.pending_methods;
        if (acks.is_empty() && others.is_empty())
            || self.state != ChannelState::Open
            || matches!(self.publish, ContentState::Forwarding(_))
            || matches!(&self.mode, ChannelMode::Transaction(it) if it.is_committing)
        {
            return;
        }
        connection.defer_until_durable();
        let out = connection.to_broker.tail();
        for &tag in &*acks {
            let ack = Acknowledgement {
                tag,
                multiple: false,
                requeue: false,
            };
            ack.put_ack(out, self.number);
        }
        match &mut self.mode {
            ChannelMode::Transaction(it) if it.has_forwarded_work => it.own_acks.append(acks),
            // An idle consumer would never commit the acks, and its prefetch limit would be used
            // up.
            ChannelMode::Transaction(transaction) if !acks.is_empty() => {
                transaction.put_own_commit(out, self.number)
            }
            _ => {}
        }
        acks.clear();
        out.append(others);
    }

    pub fn free_buffered_bytes(&mut self, connection: &mut ConnectionState) {
        connection.buffered_bytes -= std::mem::take(&mut self.buffered_bytes);
        connection.uncommitted_bytes -= std::mem::take(&mut self.uncommitted_bytes);
    }

    pub fn begin_close(&mut self, state: ChannelState, connection: &mut ConnectionState) {
        self.state = state;
        // The broker expects the rest of a message that it has begun to read.
        if !matches!(self.publish, ContentState::Forwarding(_)) {
            self.publish = ContentState::Idle;
        }
        if let ChannelMode::Transaction(transaction) = &mut self.mode {
            transaction.held = Batch::default();
        }
        self.free_buffered_bytes(connection);
    }
}
