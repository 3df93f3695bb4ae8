//! This file decides what each command does, for both stores and for the dry run.
//!
//! A store implements the lookups and changes of [`Rules`] over its own storage, and
//! [`Rules::execute`] carries out every command in terms of those.
//!
//! One message holds an id for each target and routing key, and a [`MessageKey::Id`] finds only
//! that message. A message that may be on its way to the broker cannot stand in for a new one that
//! asks for `keep`, because its own consumer may have sent the new one. The old message is
//! *superseded* instead: it gives up the id, and stays in the store until the broker confirms it. A
//! superseded message is in doubt, which is all that an export has to say for an import to keep
//! both messages.
//!
//! A schedule lives in the run that holds its id. The commit that ends that run stores the next, so
//! a schedule has exactly one such run until it ends. A superseded run has no next one.

use bytes::Bytes;

use super::command::{Command, MessageKey, Outcome, Record, Stored};
use super::runs::{self, Continuation};
use super::setting::{EncodedSetting, IntakeReader};
use crate::message::{Envelope, NextRun, Receipt, Target};

/// The rules need to know this much about a pending message. `Place` is the store's handle for it.
pub struct Pending<Place> {
    pub place: Place,
    pub receipt: Receipt,
    pub target: Target,
    pub due_ms: u64,
    pub claimed: bool,
    pub in_doubt: bool,
    /// This is the encoded envelope, if the message [repeats](Record::repeats).
    pub repeating_envelope: Option<Bytes>,
}

/// A store returns this for a message that some instance has claimed.
pub struct FoundClaim<Claim> {
    pub claim: Claim,
    /// This is false for the claim of another instance, and for one from before a reconnect.
    pub is_own: bool,
}

/// A message is stored with one of these. Its status only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// The broker is certain not to have the message.
    Unsent,
    /// The broker may have the message.
    InDoubt,
    /// The message is in doubt, and has given up its id.
    Superseded,
}

/// A command that removes or moves a message needs some of these guarantees.
#[derive(Clone, Copy)]
struct Requirements {
    /// The broker must be certain not to have the message.
    unsent: bool,
    /// The broker must be certain not to deliver the message to the intake again.
    acked: bool,
}

impl Status {
    pub fn of(in_doubt: bool, is_superseded: bool) -> Self {
        match (in_doubt, is_superseded) {
            (_, true) => Self::Superseded,
            (true, false) => Self::InDoubt,
            (false, false) => Self::Unsent,
        }
    }
}

impl<Place> Pending<Place> {
    fn may_be_sent(&self) -> bool {
        self.claimed || self.in_doubt
    }

    /// Returns true if the message cannot stand in for a new one. A schedule can, until its last run.
    fn gives_way(&self) -> bool {
        self.may_be_sent() && self.repeating_envelope.as_ref().is_none_or(runs::is_last)
    }
}

impl Command {
    /// Returns true if the store would refuse this command for a message that is in doubt.
    ///
    /// A dry run asks this. A listing shows neither claims nor missing acks, which both end within
    /// moments, so the real command may be refused in more cases.
    pub fn is_refused_for(&self, stored: &Stored) -> bool {
        let requirements = self.requirements(stored.record.due_ms);
        stored.in_doubt && requirements.unsent && !self.ends_schedule(stored.record.repeats())
    }

    /// Returns true if the outcome of this command can depend on an ack counter.
    pub(super) fn may_need_ack(&self) -> bool {
        self.requirements(0).acked
    }

    /// Returns true if the command removes a schedule, which no claim or doubt may prevent.
    fn ends_schedule(&self, repeats: bool) -> bool {
        repeats && !matches!(self, Self::Reschedule { .. })
    }

    fn requirements(&self, current_due_ms: u64) -> Requirements {
        let (unsent, acked) = match self {
            Self::Cancel(_) => (true, true),
            Self::CancelFromIntake(_) => (true, false),
            // A later time promises that the message does not arrive at the current one.
            Self::Reschedule { due_ms, .. } if *due_ms > current_due_ms => (true, true),
            _ => (false, false),
        };
        Requirements { unsent, acked }
    }
}

/// A store implements this trait for a commit in progress. Every lookup sees the changes before it.
pub trait Rules {
    /// This handle names a message that has been looked up.
    type Place;
    /// This handle names a claimed message, and should cost no read.
    type Claim;
    type Error;

    fn find(&mut self, key: &MessageKey) -> Result<Option<Pending<Self::Place>>, Self::Error>;

    fn find_claim(&self, sequence: u64) -> Option<FoundClaim<Self::Claim>>;

    /// Adds a message, under a new receipt unless one is given.
    fn insert(
        &mut self,
        record: Record,
        body: Bytes,
        receipt: Option<Receipt>,
        status: Status,
    ) -> Result<Receipt, Self::Error>;

    fn delete(&mut self, place: Self::Place) -> Result<(), Self::Error>;

    fn delete_claimed(&mut self, claim: Self::Claim) -> Result<(), Self::Error>;

    /// Makes a message [`Status::Superseded`]. The message keeps its sequence and its claim.
    fn supersede(&mut self, place: Self::Place) -> Result<(), Self::Error>;

    /// Gives an unclaimed message another due time and a new sequence.
    fn shift(&mut self, place: Self::Place, due_ms: u64) -> Result<(), Self::Error>;

    /// Ends a claim, and leaves the message at its position. `in_doubt` can only add doubt.
    fn unclaim(&mut self, claim: Self::Claim, in_doubt: bool) -> Result<(), Self::Error>;

    /// Ends a claim for a [`Self::replace`] that follows at once, and returns the message with the
    /// status that it has apart from that claim. Returns `None` if the message has gone.
    fn take_claimed(
        &mut self,
        claim: Self::Claim,
    ) -> Result<Option<(Self::Place, Status)>, Self::Error>;

    /// Returns the record and the body of a claimed message, if it repeats and still holds its id.
    fn read_schedule(
        &mut self,
        claim: &Self::Claim,
    ) -> Result<Option<(Record, Bytes)>, Self::Error>;

    /// Adds the next run of a schedule. It must not be claimed before this commit is durable, or a
    /// crash would store the run again under another receipt.
    fn insert_next_run(&mut self, record: Record, body: Bytes) -> Result<Receipt, Self::Error> {
        self.insert(record, body, None, Status::Unsent)
    }

    /// Gives a message another record and a new sequence. The message keeps its receipt and body.
    fn replace(
        &mut self,
        place: Self::Place,
        record: Record,
        status: Status,
    ) -> Result<(), Self::Error>;

    /// Makes sure that the store will not hand out this receipt for a new message.
    fn reserve(&mut self, _receipt: Receipt) -> Result<(), Self::Error> {
        Ok(())
    }

    fn set(&mut self, setting: EncodedSetting, if_absent: bool) -> Result<(), Self::Error>;

    /// Returns the reader's ack counter, if the reader has one.
    fn acked(&self, reader: &IntakeReader) -> Option<u64>;

    fn set_acked(&mut self, reader: IntakeReader, tag: Option<u64>) -> Result<(), Self::Error>;

    /// Carries out one command. No store overrides this method.
    fn execute(&mut self, command: Command) -> Result<Outcome, Self::Error> {
        let own_claim = |sequence| self.find_claim(sequence).filter(|it| it.is_own);
        match command {
            Command::Schedule {
                record,
                body,
                keep_existing,
                receipt,
            } => return schedule(self, record, body, keep_existing, receipt),
            Command::Restore {
                record,
                body,
                receipt,
                in_doubt,
            } => return restore(self, record, body, receipt, in_doubt),
            Command::Cancel(ref key) | Command::CancelFromIntake(ref key) => {
                return remove_or_shift(self, key, &command);
            }
            Command::Purge(receipt) | Command::Reschedule { receipt, .. } => {
                return remove_or_shift(self, &MessageKey::Receipt(receipt), &command);
            }
            // The broker has the message, so it goes even if another instance has claimed it since.
            Command::Done { sequence } => match self.find_claim(sequence) {
                Some(found) => self.delete_claimed(found.claim)?,
                None => return Ok(Outcome::Missing),
            },
            // A claim from before a reconnect is left alone: its message is in doubt and due again.
            Command::Unclaim { sequence, in_doubt } => match own_claim(sequence) {
                Some(found) => self.unclaim(found.claim, in_doubt)?,
                None => return Ok(Outcome::Missing),
            },
            Command::Defer {
                sequence,
                record,
                in_doubt,
            } => {
                let taken = own_claim(sequence).map(|found| self.take_claimed(found.claim));
                let Some((place, status)) = taken.transpose()?.flatten() else {
                    return Ok(Outcome::Missing);
                };
                self.replace(place, record, status.max(Status::of(in_doubt, false)))?;
            }
            Command::EndRun {
                sequence,
                next,
                failed,
                ..
            } => return end_run(self, sequence, next, failed),
            Command::Set { setting, if_absent } => self.set(setting, if_absent)?,
            Command::SetAcked { reader, tag } => self.set_acked(reader, tag)?,
        }
        Ok(Outcome::Applied)
    }
}

fn schedule<S: Rules + ?Sized>(
    store: &mut S,
    record: Record,
    body: Bytes,
    keep_existing: bool,
    receipt: Option<Receipt>,
) -> Result<Outcome, S::Error> {
    match id_holder(store, &record)? {
        // The consumer of a last run may have started its schedule anew.
        Some(holder)
            if holder.gives_way()
                && (keep_existing || (record.repeats() && holder.repeating_envelope.is_some())) =>
        {
            store.supersede(holder.place)?;
        }
        Some(holder) if !keep_existing => {
            let pending = holder.repeating_envelope.as_ref();
            let pending = pending.map(|it| (it, holder.due_ms, holder.claimed));
            match pending.and_then(|it| runs::continuation(&record, it)) {
                Some(how) => return continue_schedule(store, holder, how, body),
                None => store.delete(holder.place)?,
            }
        }
        Some(holder) => return Ok(Outcome::Kept(holder.receipt)),
        None => {}
    }
    let receipt = store.insert(record, body, receipt, Status::Unsent)?;
    Ok(Outcome::Stored(receipt))
}

/// Gives the pending schedule the content of a new publish. A run that is on its way goes on as it is.
fn continue_schedule<S: Rules + ?Sized>(
    store: &mut S,
    holder: Pending<S::Place>,
    continuation: Continuation,
    body: Bytes,
) -> Result<Outcome, S::Error> {
    match holder.claimed {
        true => store.supersede(holder.place)?,
        false => store.delete(holder.place)?,
    }
    let Continuation::Run(record) = continuation else {
        return Ok(Outcome::Continued(holder.receipt, None));
    };
    let (due_ms, status) = (record.due_ms, Status::of(holder.in_doubt, false));
    let receipt = match holder.claimed {
        true => store.insert_next_run(record, body)?,
        false => store.insert(record, body, Some(holder.receipt), status)?,
    };
    Ok(Outcome::Continued(receipt, Some(due_ms)))
}

fn end_run<S: Rules + ?Sized>(
    store: &mut S,
    sequence: u64,
    next: NextRun,
    failed: Option<Box<(Record, bool)>>,
) -> Result<Outcome, S::Error> {
    let Some(found) = store.find_claim(sequence) else {
        return Ok(Outcome::Missing);
    };
    let schedule = store.read_schedule(&found.claim)?;
    let outcome = store.execute(match failed.map(|it| *it) {
        None => Command::Done { sequence },
        Some((record, in_doubt)) => Command::Defer {
            sequence,
            record,
            in_doubt,
        },
    })?;
    if let (Outcome::Applied, Some((record, body))) = (&outcome, schedule)
        && let Some(record) = runs::next_run(record, next)
    {
        store.insert_next_run(record, body)?;
    }
    Ok(outcome)
}

fn restore<S: Rules + ?Sized>(
    store: &mut S,
    record: Record,
    body: Bytes,
    receipt: Receipt,
    in_doubt: bool,
) -> Result<Outcome, S::Error> {
    store.reserve(receipt)?;
    if store.find(&MessageKey::Receipt(receipt))?.is_some() {
        return Ok(Outcome::Kept(receipt));
    }
    let mut status = Status::of(in_doubt, false);
    match id_holder(store, &record)? {
        Some(holder) if holder.gives_way() => store.supersede(holder.place)?,
        Some(_) if in_doubt => status = Status::Superseded,
        Some(holder) => return Ok(Outcome::Kept(holder.receipt)),
        None => {}
    }
    store.insert(record, body, Some(receipt), status)?;
    Ok(Outcome::Stored(receipt))
}

/// Carries out a cancel, a purge or a reschedule of the message that has the key.
fn remove_or_shift<S: Rules + ?Sized>(
    store: &mut S,
    key: &MessageKey,
    command: &Command,
) -> Result<Outcome, S::Error> {
    let Some(pending) = store.find(key)? else {
        return Ok(Outcome::Missing);
    };
    let required = command.requirements(pending.due_ms);
    let envelope = pending.repeating_envelope.as_ref();
    let is_in_the_way = pending.claimed || (required.unsent && pending.in_doubt);
    if is_in_the_way && !command.ends_schedule(envelope.is_some()) {
        return Ok(Outcome::InDoubt);
    }
    let delivery = envelope.and_then(|it| Envelope::decode(it).ok()?.repeat?.delivery);
    let Receipt { origin, number } = delivery.unwrap_or(pending.receipt);
    let vhost = pending.target.vhost.clone();
    let reader = IntakeReader { vhost, origin };
    if required.acked && store.acked(&reader).is_some_and(|tag| tag < number) {
        return Ok(Outcome::Unacked);
    }
    if let Command::Reschedule { due_ms, .. } = command {
        store.shift(pending.place, *due_ms)?;
        return Ok(Outcome::Applied);
    }
    store.delete(pending.place)?;
    Ok(Outcome::Removed(pending.receipt, pending.target))
}

/// Returns the message that holds the record's id.
fn id_holder<S: Rules + ?Sized>(
    store: &mut S,
    record: &Record,
) -> Result<Option<Pending<S::Place>>, S::Error> {
    record.key().map_or(Ok(None), |key| store.find(&key))
}
