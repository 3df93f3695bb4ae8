//! One of the client's channels: its life, its mode, and the methods that carry no message.

use bytes::Bytes;
use foldhash::HashSet;

use super::confirms::Confirms;
use super::consumers::Consumers;
use super::deliver::Caught;
use super::publish::Held;
use super::{Core, Errand, Halt, Step};
use crate::accept::Batch;
use crate::amqp::{Close, Frame, FrameKind, Method};
use crate::gateway::PLUGIN_TYPE;
use crate::gateway::marks::Purpose;
use crate::gateway::methods::{self, Change, Code, Id};

#[derive(Debug, Default)]
pub struct Channel {
    pub number: u16,
    pub life: Life,
    pub mode: Mode,
    pub upload: Transit<Held>,
    pub download: Transit<Caught>,
    pub consumers: Consumers,
    /// Its part of [`Core::buffered_bytes`].
    pub buffered_bytes: usize,
    /// Its part of [`Core::uncommitted_bytes`].
    pub uncommitted_bytes: usize,
    pub fence: Fence,
    /// Whether a change to a delayed exchange was passed on since the last fence.
    pub has_passed_change: bool,
    /// The hashes of the exchanges that publishes were passed on to.
    pub passed_to: HashSet<u64>,
    /// Whether one of them has had its first publish since the last fence.
    pub has_new_exchange: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub enum Life {
    #[default]
    Open,
    /// The client has sent a close, which the broker answers.
    Closing,
    /// The broker has sent one, and so has no more to deliver. Only now may the client answer.
    ClosedByBroker,
    /// The gateway is closing it on the broker. The client hears once that is done, so that earlier
    /// confirms reach it first and the number is free on both sides.
    Refusing(Close, Id),
    /// The gateway has closed it, and waits for the client's answer.
    Refused,
    Closed,
}

#[derive(Debug, Default)]
pub enum Mode {
    #[default]
    Plain,
    Confirm(Confirms),
    Transaction(Transaction),
}

#[derive(Debug, Default)]
pub struct Transaction {
    pub held: Batch,
    /// Whether `held` has anything but cancels, which a full store still takes.
    pub needs_room: bool,
    /// Whether the broker has a publish or an ack of the client's in it.
    pub has_clients_work: bool,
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
pub enum Transit<T> {
    #[default]
    Idle,
    /// Its method is kept back until its header says where it goes.
    Announced(Frame),
    /// It goes on to the other peer, and this much of its body is still to come.
    Passing(u64),
    /// It goes to the store.
    Taking(T),
}

/// Whether the broker is known to have carried out what was passed on. Its channels run apart, so
/// the spare one could otherwise overtake this one.
#[derive(Debug, Default, PartialEq, Eq)]
pub enum Fence {
    #[default]
    Level,
    Needed,
    Sent,
}

/// A frame that is well formed, and not the one that is due.
#[derive(Debug)]
pub struct Unexpected(&'static str);

pub const OUT_OF_TURN: Unexpected = Unexpected("a frame out of turn");
pub const TOO_LONG: Unexpected = Unexpected("a body longer than its header says");

impl From<Unexpected> for Halt {
    fn from(Unexpected(cause): Unexpected) -> Self {
        Self::Abort(Code::UnexpectedFrame.because(cause))
    }
}

impl<T> Transit<T> {
    /// The state once `part` more bytes of a passing body have gone on.
    pub fn after(left: u64, part: usize) -> Result<Self, Unexpected> {
        match left.checked_sub(part as u64) {
            Some(0) => Ok(Self::Idle),
            Some(left) => Ok(Self::Passing(left)),
            None => Err(TOO_LONG),
        }
    }

    /// Lets `push` add a frame to the message that is being taken. Gives the message and its body
    /// once that is whole.
    pub fn collect(
        &mut self,
        push: impl FnOnce(&mut T) -> Result<Option<Bytes>, Halt>,
    ) -> Result<Option<(T, Bytes)>, Halt> {
        let Self::Taking(message) = self else {
            return Err(OUT_OF_TURN.into());
        };
        Ok(push(message)?.and_then(|body| match std::mem::take(self) {
            Self::Taking(message) => Some((message, body)),
            _ => None,
        }))
    }
}

impl Channel {
    pub fn on_client(&mut self, frame: &Frame, core: &mut Core) -> Step {
        let in_message = !matches!(self.upload, Transit::Idle);
        match (&self.life, frame.kind) {
            (Life::Refusing(..), _) => Err(Halt::Wait),
            (_, FrameKind::Method) if in_message => Err(OUT_OF_TURN.into()),
            (Life::Open, FrameKind::Method) => self.on_client_method(frame, core),
            (_, FrameKind::Method) => self.on_client_while_closing(frame, core),
            (life, _) if in_message || *life == Life::Open => self.on_client_content(frame, core),
            _ => Ok(()),
        }
    }

    pub fn on_broker(&mut self, frame: &Frame, core: &mut Core) -> Step {
        if self.consumers.reply_address.is_asked() && self.take_lookup_return(frame)? {
            return Ok(());
        }
        if frame.kind != FrameKind::Method {
            return self.on_broker_content(frame, core);
        }
        let (id, fields) = methods::split(frame)?;
        core.streak.on_broker(id);
        match (id, &mut self.mode, &mut self.life) {
            (methods::DELIVER | methods::GET_OK | methods::RETURN, ..) => {
                self.download = Transit::Announced(frame.clone());
            }
            (methods::ACK | methods::NACK, Mode::Confirm(confirms), _) => {
                let (Method::Ack(settle) | Method::Nack(settle)) = Method::parse(frame.payload())?
                else {
                    return Ok(());
                };
                core.to_client.tell(|out| {
                    confirms.on_broker(settle).for_each(|settle| match id {
                        methods::ACK => settle.put_ack(out, self.number),
                        _ => settle.put_nack(out, self.number),
                    });
                });
            }
            (methods::FLOW_OK, ..) if self.fence == Fence::Sent => self.fence = Fence::Level,
            (methods::COMMIT_OK, Mode::Transaction(it), _) if it.own_commits > 0 => {
                it.own_commits -= 1;
            }
            (methods::COMMIT_OK, Mode::Transaction(transaction), _) => {
                transaction.is_committing = false;
                core.to_client.pass(frame);
                self.settle_caught(core);
            }
            // The broker's error is about an earlier frame than the gateway's.
            (methods::CLOSE, _, Life::Refusing(close, _)) => {
                *close = methods::read_close(fields)?;
                methods::put_bare(core.to_broker.tail(), self.number, methods::CLOSE_OK);
            }
            (methods::CLOSE_OK, _, Life::Refusing(close, culprit)) => {
                (core.to_client).tell(|out| methods::put_close(out, self.number, close, *culprit));
                self.life = Life::Refused;
                self.mode = Mode::Plain;
            }
            (methods::CLOSE, ..) => {
                self.shut(Life::ClosedByBroker, core);
                self.mode = Mode::Plain;
                core.to_client.pass(frame);
            }
            (methods::CLOSE_OK, _, life @ (Life::Closing | Life::ClosedByBroker)) => {
                *life = Life::Closed;
                core.to_client.pass(frame);
            }
            _ => {
                if self.consumers.on_broker(id, fields)? {
                    core.to_client.pass(frame);
                }
            }
        }
        Ok(())
    }

    pub fn on_durable(&mut self, batch: u64, core: &mut Core) {
        match &mut self.mode {
            Mode::Confirm(confirms) => core.to_client.tell(|out| {
                (confirms.on_durable(batch)).for_each(|ack| ack.put_ack(out, self.number));
            }),
            Mode::Transaction(transaction) if transaction.commit_batch == Some(batch) => {
                transaction.commit_batch = None;
                (core.to_client)
                    .tell(|out| methods::put_bare(out, self.number, methods::COMMIT_OK));
            }
            _ => {}
        }
    }

    /// Closes the channel with an error, as the broker would.
    pub fn refuse(&mut self, close: Close, culprit: Id, core: &mut Core) {
        if self.life == Life::Open {
            core.to_broker.gate(&core.ledger);
            methods::put_goodbye(core.to_broker.tail(), self.number);
            core.refusals.push(close.clone());
            self.shut(Life::Refusing(close, culprit), core);
        }
    }

    /// Whether the client has its last delivery, and its answer to every publish and commit.
    pub fn is_settled(&self) -> bool {
        // The gateway's own answers wait for the end of a message.
        if matches!(self.download, Transit::Passing(_))
            || (self.life == Life::Open && !self.consumers.are_gone())
        {
            return false;
        }
        match &self.mode {
            Mode::Plain => true,
            Mode::Confirm(confirms) => confirms.are_settled(),
            Mode::Transaction(it) => !it.is_committing && it.commit_batch.is_none(),
        }
    }

    /// Passes on a method. It may settle a delivery that the client has just published again, on
    /// any channel, so it waits until what the client has published is durable.
    pub fn pass(&mut self, frame: &Frame, core: &mut Core) {
        self.pass_bytes(frame.wire(), core);
    }

    fn pass_bytes(&mut self, frame: &[u8], core: &mut Core) {
        core.to_broker.gate(&core.ledger);
        core.to_broker.tail().extend_from_slice(frame);
        self.fence = Fence::Needed;
    }

    /// Waits until the broker has carried out all that was passed on.
    pub fn await_fence(&mut self, core: &mut Core) -> Step {
        if self.fence == Fence::Needed {
            // The one method that is always allowed, changes nothing and has a reply.
            methods::put(core.to_broker.tail(), self.number, methods::FLOW, |out| {
                out.push(1)
            });
            self.fence = Fence::Sent;
            (self.has_passed_change, self.has_new_exchange) = (false, false);
        }
        match self.fence {
            Fence::Level => Ok(()),
            _ => Err(Halt::Wait),
        }
    }

    fn on_client_method(&mut self, frame: &Frame, core: &mut Core) -> Step {
        let (id, fields) = methods::split(frame)?;
        core.streak.on_client(id, fields);
        if matches!(self.mode, Mode::Transaction(_))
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
        let is_answered = !matches!(self.mode, Mode::Plain);
        match (id, &mut self.mode) {
            // The answer might not reach the client, which would then send it again.
            (methods::PUBLISH | methods::COMMIT, _) if core.is_leaving && is_answered => {
                core.is_deaf = true;
                return Ok(());
            }
            (methods::PUBLISH, _) => {
                self.upload = Transit::Announced(frame.clone());
                return Ok(());
            }
            (methods::DECLARE | methods::DELETE | methods::BIND | methods::UNBIND, _) => {
                self.on_change(frame, core)?;
            }
            (methods::CONFIRM_SELECT, mode @ Mode::Plain) => {
                *mode = Mode::Confirm(Confirms::default());
                core.to_broker.gate(&core.ledger);
                core.to_broker.pass(frame);
                return Ok(());
            }
            (methods::TX_SELECT, mode @ Mode::Plain) => {
                *mode = Mode::Transaction(Transaction::default());
            }
            (methods::COMMIT, Mode::Transaction(_)) => return self.commit(frame, core),
            (methods::ROLLBACK, Mode::Transaction(transaction)) => {
                transaction.held = Batch::default();
                (transaction.needs_room, transaction.has_clients_work) = (false, false);
                self.consumers.acks_owed.append(&mut transaction.own_acks);
                self.release_buffer(core);
                self.pass(frame, core);
                self.settle_caught(core);
                return Ok(());
            }
            (methods::ACK | methods::NACK | methods::REJECT, Mode::Transaction(transaction)) => {
                transaction.has_clients_work = true;
            }
            (methods::CLOSE, _) => self.shut(Life::Closing, core),
            _ => {
                let frame = self.consumers.on_client(frame)?;
                self.pass_bytes(&frame, core);
                return Ok(());
            }
        }
        self.pass(frame, core);
        Ok(())
    }

    fn on_client_while_closing(&mut self, frame: &Frame, core: &mut Core) -> Step {
        match (methods::split(frame)?.0, &self.life) {
            (methods::CLOSE, Life::Refused) => {
                (core.to_client).tell(|out| methods::put_bare(out, self.number, methods::CLOSE_OK));
            }
            (methods::CLOSE_OK, Life::Refused) => self.life = Life::Closed,
            (methods::CLOSE, _) => self.pass(frame, core),
            (methods::CLOSE_OK, Life::ClosedByBroker) => {
                self.pass(frame, core);
                self.life = Life::Closed;
            }
            _ => {}
        }
        Ok(())
    }

    /// Sends a change to a delayed exchange on an errand. Any other is left to be passed on.
    fn on_change(&mut self, frame: &Frame, core: &mut Core) -> Step {
        let (change, _) = Change::parse(frame)?;
        let makes_delayed = match &change {
            Change::Declare(declare) if declare.passive => return Ok(()),
            Change::Declare(declare) => declare.kind == PLUGIN_TYPE,
            Change::Bind(it) | Change::Unbind(it) if it.source == it.destination => return Ok(()),
            _ => false,
        };
        // Consumers declare, and have to be able to start while the store is away.
        if !matches!(change, Change::Declare(_)) {
            core.await_current_marks()?;
        }
        let target = match makes_delayed {
            true => core.marks.target(change.exchange()),
            false => core.marks.delayed(change.exchange()),
        };
        let Some(target) = target else {
            if let Change::Bind(_) | Change::Unbind(_) = change
                && let Some(target) = core.marks.to_look_up(change.exchange(), Purpose::Bind)
            {
                self.await_fence(core)?;
                return Err(Halt::Errand(Box::new(Errand::LookUp(target, None))));
            }
            return Ok(());
        };
        self.await_fence(core)?;
        // Its reply, like any other, tells the client that what it has published is safe.
        core.to_broker.gate(&core.ledger);
        if matches!(change, Change::Delete(_)) {
            core.rights = Default::default();
        }
        Err(Halt::Errand(Box::new(Errand::Change(target, change))))
    }

    /// The store commits first: a fault between the two then costs a duplicate, and not a loss.
    /// A transaction of held publishes alone is answered without the broker.
    fn commit(&mut self, frame: &Frame, core: &mut Core) -> Step {
        match &self.mode {
            Mode::Transaction(it) if it.commit_batch.is_some() => return Err(Halt::Wait),
            Mode::Transaction(it) if !it.held.is_empty() => {
                core.await_store(it.needs_room)?;
                // If the broker has refused a part of the transaction, none of it may be stored.
                self.await_fence(core)?;
            }
            _ => {}
        }
        let Mode::Transaction(transaction) = &mut self.mode else {
            return Ok(());
        };
        let batch = (!transaction.held.is_empty()).then(|| {
            core.ledger.open.batch.append(&mut transaction.held);
            core.ledger.charge(self.buffered_bytes)
        });
        transaction.needs_room = false;
        transaction.own_acks.clear();
        if std::mem::take(&mut transaction.has_clients_work) || batch.is_none() {
            transaction.is_committing = true;
            self.pass(frame, core);
        } else {
            transaction.commit_batch = batch;
            // The broker could refuse a later publish, and close the channel ahead of the answer.
            core.to_broker.gate(&core.ledger);
        }
        self.release_buffer(core);
        Ok(())
    }

    pub fn release_buffer(&mut self, core: &mut Core) {
        core.buffered_bytes -= std::mem::take(&mut self.buffered_bytes);
        core.uncommitted_bytes -= std::mem::take(&mut self.uncommitted_bytes);
    }

    fn shut(&mut self, life: Life, core: &mut Core) {
        self.life = life;
        // The broker expects the rest of a message that it has begun to read.
        if !matches!(self.upload, Transit::Passing(_)) {
            self.upload = Transit::Idle;
        }
        if let Mode::Transaction(transaction) = &mut self.mode {
            transaction.held = Batch::default();
        }
        self.release_buffer(core);
    }
}
