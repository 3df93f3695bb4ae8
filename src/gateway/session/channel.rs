//! One of the client's channels: its life, its mode, and the methods that carry no message.

use bytes::Bytes;
use foldhash::HashSet;

use super::confirms::Confirms;
use super::consumers::Consumers;
use super::deliver::InterceptedDelivery;
use super::publish::HeldPublish;
use super::{ConnectionState, ControlTask, FrameResult, Interrupt};
use crate::accept::Batch;
use crate::amqp::{Close, Frame, FrameKind, Method};
use crate::gateway::mark_cache::LookupReason;
use crate::gateway::methods::{self, ExchangeMethod, MethodId, ReplyCode};
use crate::gateway::plugin::PLUGIN_TYPE;

#[derive(Debug, Default)]
pub struct Channel {
    pub number: u16,
    pub state: ChannelState,
    pub mode: ChannelMode,
    pub publish: ContentState<HeldPublish>,
    pub delivery: ContentState<InterceptedDelivery>,
    pub consumers: Consumers,
    /// Its part of [`ConnectionState::buffered_bytes`].
    pub buffered_bytes: usize,
    /// Its part of [`ConnectionState::uncommitted_bytes`].
    pub uncommitted_bytes: usize,
    pub fence: Fence,
    /// Whether a change to a delayed exchange was passed on since the last fence.
    pub has_forwarded_change: bool,
    /// The hashes of the exchanges that publishes were passed on to.
    pub forwarded_exchanges: HashSet<u64>,
    /// Whether one of them has had its first publish since the last fence.
    pub has_new_exchange: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum ChannelState {
    #[default]
    Open,
    /// The client has sent a close, which the broker answers.
    Closing,
    /// The broker has sent one, and so has no more to deliver. Only now may the client answer.
    ClosedByBroker,
    /// The gateway is closing it on the broker. The client hears once that is done, so that earlier
    /// confirms reach it first and the number is free on both sides.
    Refusing(Close, MethodId),
    /// The gateway has closed it, and waits for the client's answer.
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
    /// Whether `held` has anything but cancels, which a full store still takes.
    pub needs_free_space: bool,
    /// Whether the broker has a publish or an ack of the client's in it.
    pub has_forwarded_work: bool,
    /// The broker takes nothing else on the channel until it has answered the client's commit.
    pub is_committing: bool,
    /// The gateway's acks that stand or fall with the client's work.
    pub own_acks: Vec<u64>,
    pub own_commits: usize,
    /// The batch whose being durable answers the client's commit, if the broker has no part in it.
    pub commit_batch: Option<u64>,
}

/// The message that is on its way in one direction.
#[derive(Debug, Default)]
pub enum ContentState<T> {
    #[default]
    Idle,
    /// Its method is kept back until its header says where it goes.
    AwaitingHeader(Frame),
    /// It goes on to the other peer, and this much of its body is still to come.
    Forwarding(u64),
    /// It goes to the store.
    Collecting(T),
}

/// Whether the broker is known to have carried out what was passed on. Its channels run apart, so
/// the spare one could otherwise overtake this one.
#[derive(Debug, Default, PartialEq, Eq)]
pub enum Fence {
    #[default]
    Clear,
    Needed,
    Sent,
}

/// A frame that is well formed, and not the one that is due.
#[derive(Debug)]
pub struct UnexpectedFrame(&'static str);

pub const OUT_OF_ORDER: UnexpectedFrame = UnexpectedFrame("a frame out of turn");
pub const BODY_TOO_LONG: UnexpectedFrame = UnexpectedFrame("a body longer than its header says");

impl From<UnexpectedFrame> for Interrupt {
    fn from(UnexpectedFrame(cause): UnexpectedFrame) -> Self {
        Self::Abort(ReplyCode::UnexpectedFrame.because(cause))
    }
}

impl<T> ContentState<T> {
    /// The state once `part` more bytes of a passing body have gone on.
    pub fn after(left: u64, part: usize) -> Result<Self, UnexpectedFrame> {
        match left.checked_sub(part as u64) {
            Some(0) => Ok(Self::Idle),
            Some(left) => Ok(Self::Forwarding(left)),
            None => Err(BODY_TOO_LONG),
        }
    }

    /// Lets `push` add a frame to the message that is being taken. Gives the message and its body
    /// once that is whole.
    pub fn collect(
        &mut self,
        push: impl FnOnce(&mut T) -> Result<Option<Bytes>, Interrupt>,
    ) -> Result<Option<(T, Bytes)>, Interrupt> {
        let Self::Collecting(message) = self else {
            return Err(OUT_OF_ORDER.into());
        };
        Ok(push(message)?.and_then(|body| match std::mem::take(self) {
            Self::Collecting(message) => Some((message, body)),
            _ => None,
        }))
    }
}

impl Channel {
    pub fn on_client(&mut self, frame: &Frame, core: &mut ConnectionState) -> FrameResult {
        let in_message = !matches!(self.publish, ContentState::Idle);
        match (&self.state, frame.kind) {
            (ChannelState::Refusing(..), _) => Err(Interrupt::Wait),
            (_, FrameKind::Method) if in_message => Err(OUT_OF_ORDER.into()),
            (ChannelState::Open, FrameKind::Method) => self.on_client_method(frame, core),
            (_, FrameKind::Method) => self.on_client_while_closing(frame, core),
            (life, _) if in_message || *life == ChannelState::Open => {
                self.on_client_content(frame, core)
            }
            _ => Ok(()),
        }
    }

    pub fn on_broker(&mut self, frame: &Frame, core: &mut ConnectionState) -> FrameResult {
        if self.consumers.reply_address.awaits_return() && self.take_lookup_return(frame)? {
            return Ok(());
        }
        if frame.kind != FrameKind::Method {
            return self.on_broker_content(frame, core);
        }
        let (id, fields) = methods::read_id(frame)?;
        match (id, &mut self.mode, &mut self.state) {
            (methods::DELIVER | methods::GET_OK | methods::RETURN, ..) => {
                self.delivery = ContentState::AwaitingHeader(frame.clone());
            }
            (methods::ACK | methods::NACK, ChannelMode::Confirm(confirms), _) => {
                let (Method::Ack(settle) | Method::Nack(settle)) = Method::parse(frame.payload())?
                else {
                    return Ok(());
                };
                core.to_client.send(|out| {
                    confirms.on_broker(settle).for_each(|settle| match id {
                        methods::ACK => settle.put_ack(out, self.number),
                        _ => settle.put_nack(out, self.number),
                    });
                });
            }
            (methods::CHANNEL_FLOW_OK, ..) if self.fence == Fence::Sent => {
                self.fence = Fence::Clear
            }
            (methods::TX_COMMIT_OK, ChannelMode::Transaction(it), _) if it.own_commits > 0 => {
                it.own_commits -= 1;
            }
            (methods::TX_COMMIT_OK, ChannelMode::Transaction(transaction), _) => {
                transaction.is_committing = false;
                core.to_client.forward(frame);
                self.send_pending_acks(core);
            }
            // The broker's error is about an earlier frame than the gateway's.
            (methods::CHANNEL_CLOSE, _, ChannelState::Refusing(close, _)) => {
                *close = methods::read_close(fields)?;
                methods::put_without_fields(
                    core.to_broker.tail(),
                    self.number,
                    methods::CHANNEL_CLOSE_OK,
                );
            }
            (methods::CHANNEL_CLOSE_OK, _, ChannelState::Refusing(close, culprit)) => {
                core.to_client
                    .send(|out| methods::put_close(out, self.number, close, *culprit));
                self.state = ChannelState::Refused;
                self.mode = ChannelMode::Plain;
            }
            (methods::CHANNEL_CLOSE, ..) => {
                self.begin_close(ChannelState::ClosedByBroker, core);
                self.mode = ChannelMode::Plain;
                core.to_client.forward(frame);
            }
            (
                methods::CHANNEL_CLOSE_OK,
                _,
                life @ (ChannelState::Closing | ChannelState::ClosedByBroker),
            ) => {
                *life = ChannelState::Closed;
                core.to_client.forward(frame);
            }
            _ => {
                if self.consumers.on_broker(id, fields)? {
                    core.to_client.forward(frame);
                }
            }
        }
        Ok(())
    }

    pub fn on_durable(&mut self, batch: u64, core: &mut ConnectionState) {
        match &mut self.mode {
            ChannelMode::Confirm(confirms) => core.to_client.send(|out| {
                confirms
                    .on_durable(batch)
                    .for_each(|ack| ack.put_ack(out, self.number));
            }),
            ChannelMode::Transaction(transaction) if transaction.commit_batch == Some(batch) => {
                transaction.commit_batch = None;
                core.to_client.send(|out| {
                    methods::put_without_fields(out, self.number, methods::TX_COMMIT_OK)
                });
            }
            _ => {}
        }
    }

    /// Closes the channel with an error, as the broker would.
    pub fn refuse(&mut self, close: Close, culprit: MethodId, core: &mut ConnectionState) {
        if self.state == ChannelState::Open {
            core.to_broker.defer_until_durable(&core.commits);
            methods::put_normal_close(core.to_broker.tail(), self.number);
            core.refusals.push(close.clone());
            self.begin_close(ChannelState::Refusing(close, culprit), core);
        }
    }

    /// Whether the client has its last delivery, and its answer to every publish and commit.
    pub fn is_settled(&self) -> bool {
        // The gateway's own answers wait for the end of a message.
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

    /// Passes on a method. It may settle a delivery that the client has just published again, on
    /// any channel, so it waits until what the client has published is durable.
    pub fn forward(&mut self, frame: &Frame, core: &mut ConnectionState) {
        self.forward_bytes(frame.wire(), core);
    }

    fn forward_bytes(&mut self, frame: &[u8], core: &mut ConnectionState) {
        core.to_broker.defer_until_durable(&core.commits);
        core.to_broker.tail().extend_from_slice(frame);
        self.fence = Fence::Needed;
    }

    /// Waits until the broker has carried out all that was passed on.
    pub fn await_fence(&mut self, core: &mut ConnectionState) -> FrameResult {
        if self.fence == Fence::Needed {
            // The one method that is always allowed, changes nothing and has a reply.
            methods::put(
                core.to_broker.tail(),
                self.number,
                methods::CHANNEL_FLOW,
                |out| out.push(1),
            );
            self.fence = Fence::Sent;
            (self.has_forwarded_change, self.has_new_exchange) = (false, false);
        }
        match self.fence {
            Fence::Clear => Ok(()),
            _ => Err(Interrupt::Wait),
        }
    }

    fn on_client_method(&mut self, frame: &Frame, core: &mut ConnectionState) -> FrameResult {
        let (id, _) = methods::read_id(frame)?;
        if matches!(self.mode, ChannelMode::Transaction(_))
            && [
                methods::PUBLISH,
                methods::ACK,
                methods::NACK,
                methods::REJECT,
            ]
            .contains(&id)
        {
            // A lookup needs a commit, and so has to come ahead of the client's work.
            self.look_up_reply_address(core)?;
        }
        let is_answered = !matches!(self.mode, ChannelMode::Plain);
        match (id, &mut self.mode) {
            // The answer might not reach the client, which would then send it again.
            (methods::PUBLISH | methods::TX_COMMIT, _) if core.is_stopping && is_answered => {
                core.discards_input = true;
                return Ok(());
            }
            (methods::PUBLISH, _) => {
                self.publish = ContentState::AwaitingHeader(frame.clone());
                return Ok(());
            }
            (
                methods::EXCHANGE_DECLARE
                | methods::EXCHANGE_DELETE
                | methods::EXCHANGE_BIND
                | methods::EXCHANGE_UNBIND,
                _,
            ) => {
                self.on_exchange_change(frame, core)?;
            }
            (methods::CONFIRM_SELECT, mode @ ChannelMode::Plain) => {
                *mode = ChannelMode::Confirm(Confirms::default());
                core.to_broker.defer_until_durable(&core.commits);
                core.to_broker.forward(frame);
                return Ok(());
            }
            (methods::TX_SELECT, mode @ ChannelMode::Plain) => {
                *mode = ChannelMode::Transaction(Transaction::default());
            }
            (methods::TX_COMMIT, ChannelMode::Transaction(_)) => return self.commit(frame, core),
            (methods::TX_ROLLBACK, ChannelMode::Transaction(transaction)) => {
                transaction.held = Batch::default();
                (transaction.needs_free_space, transaction.has_forwarded_work) = (false, false);
                self.consumers
                    .pending_acks
                    .append(&mut transaction.own_acks);
                self.free_buffered_bytes(core);
                self.forward(frame, core);
                self.send_pending_acks(core);
                return Ok(());
            }
            (
                methods::ACK | methods::NACK | methods::REJECT,
                ChannelMode::Transaction(transaction),
            ) => {
                transaction.has_forwarded_work = true;
            }
            (methods::CHANNEL_CLOSE, _) => self.begin_close(ChannelState::Closing, core),
            _ => {
                let frame = self.consumers.on_client(frame)?;
                self.forward_bytes(&frame, core);
                return Ok(());
            }
        }
        self.forward(frame, core);
        Ok(())
    }

    fn on_client_while_closing(
        &mut self,
        frame: &Frame,
        core: &mut ConnectionState,
    ) -> FrameResult {
        match (methods::read_id(frame)?.0, &self.state) {
            (methods::CHANNEL_CLOSE, ChannelState::Refused) => {
                core.to_client.send(|out| {
                    methods::put_without_fields(out, self.number, methods::CHANNEL_CLOSE_OK)
                });
            }
            (methods::CHANNEL_CLOSE_OK, ChannelState::Refused) => self.state = ChannelState::Closed,
            (methods::CHANNEL_CLOSE, _) => self.forward(frame, core),
            (methods::CHANNEL_CLOSE_OK, ChannelState::ClosedByBroker) => {
                self.forward(frame, core);
                self.state = ChannelState::Closed;
            }
            _ => {}
        }
        Ok(())
    }

    /// Sends a change to a delayed exchange on an errand. Any other is left to be passed on.
    fn on_exchange_change(&mut self, frame: &Frame, core: &mut ConnectionState) -> FrameResult {
        let (change, _) = ExchangeMethod::parse(frame)?;
        let makes_delayed = match &change {
            ExchangeMethod::Declare(declare) if declare.passive => return Ok(()),
            ExchangeMethod::Declare(declare) => declare.kind == PLUGIN_TYPE,
            ExchangeMethod::Bind(it) | ExchangeMethod::Unbind(it)
                if it.source == it.destination =>
            {
                return Ok(());
            }
            _ => false,
        };
        // Consumers declare, and have to be able to start while the store is away.
        if !matches!(change, ExchangeMethod::Declare(_)) {
            core.await_current_marks()?;
        }
        let target = match makes_delayed {
            true => core.marks.target(change.exchange()),
            false => core.marks.delayed_target(change.exchange()),
        };
        let Some(target) = target else {
            if let ExchangeMethod::Bind(_) | ExchangeMethod::Unbind(_) = change
                && let Some(target) = core
                    .marks
                    .target_to_look_up(change.exchange(), LookupReason::Bind)
            {
                self.await_fence(core)?;
                return Err(Interrupt::RunTask(Box::new(ControlTask::LookUpMark(
                    target, None,
                ))));
            }
            return Ok(());
        };
        self.await_fence(core)?;
        // Its reply, like any other, tells the client that what it has published is safe.
        core.to_broker.defer_until_durable(&core.commits);
        if matches!(change, ExchangeMethod::Delete(_)) {
            core.permissions = Default::default();
        }
        Err(Interrupt::RunTask(Box::new(ControlTask::ChangeExchange(
            target, change,
        ))))
    }

    /// The store commits first: a fault between the two then costs a duplicate, and not a loss.
    /// A transaction of held publishes alone is answered without the broker.
    fn commit(&mut self, frame: &Frame, core: &mut ConnectionState) -> FrameResult {
        match &self.mode {
            ChannelMode::Transaction(it) if it.commit_batch.is_some() => {
                return Err(Interrupt::Wait);
            }
            ChannelMode::Transaction(it) if !it.held.is_empty() => {
                core.await_store(it.needs_free_space)?;
                // If the broker has refused a part of the transaction, none of it may be stored.
                self.await_fence(core)?;
            }
            _ => {}
        }
        let ChannelMode::Transaction(transaction) = &mut self.mode else {
            return Ok(());
        };
        let batch = (!transaction.held.is_empty()).then(|| {
            core.commits.open.batch.append(&mut transaction.held);
            core.commits.add_bytes(self.buffered_bytes)
        });
        transaction.needs_free_space = false;
        transaction.own_acks.clear();
        if std::mem::take(&mut transaction.has_forwarded_work) || batch.is_none() {
            transaction.is_committing = true;
            self.forward(frame, core);
        } else {
            transaction.commit_batch = batch;
            // The broker could refuse a later publish, and close the channel ahead of the answer.
            core.to_broker.defer_until_durable(&core.commits);
        }
        self.free_buffered_bytes(core);
        Ok(())
    }

    pub fn free_buffered_bytes(&mut self, core: &mut ConnectionState) {
        core.buffered_bytes -= std::mem::take(&mut self.buffered_bytes);
        core.uncommitted_bytes -= std::mem::take(&mut self.uncommitted_bytes);
    }

    fn begin_close(&mut self, life: ChannelState, core: &mut ConnectionState) {
        self.state = life;
        // The broker expects the rest of a message that it has begun to read.
        if !matches!(self.publish, ContentState::Forwarding(_)) {
            self.publish = ContentState::Idle;
        }
        if let ChannelMode::Transaction(transaction) = &mut self.mode {
            transaction.held = Batch::default();
        }
        self.free_buffered_bytes(core);
    }
}
