//! This file models what xdelay has promised, given all that its users have asked and been told.
//!
//! The model does not work out the store's answers. It is shown each answer, objects if that breaks
//! a promise, and notes what the answer promises in turn. A success is judged by what consumers
//! have really received, which the store cannot know. A refusal needs a reason that the docs name.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;
use xdelay::message::{Envelope, Receipt, Target};
use xdelay::store::{ClaimRequest, Command, Loaded, Mark, MessageKey, Outcome, Record, Stored};

/// Messages rank by due time, and then by order of acceptance.
pub type Rank = (u64, u64);
/// This set has the serials of the messages that have reached a consumer.
pub type Delivered = HashSet<u64>;
/// The error names the promise that is broken.
pub type Verdict = Result<(), String>;
/// A publisher names a message by its address: the exchange, the routing key and the id.
type Address = (Target, Bytes, Bytes);

#[derive(Clone, Default)]
pub struct Model {
    /// These messages were accepted, and neither confirmed by the broker nor taken back by a user.
    pub owed: BTreeMap<Rank, Message>,
    marks: BTreeMap<Target, Bytes>,
    /// Each address leads to the message that a cancel or a replacement would mean by it.
    addressed: HashMap<Address, Rank>,
    /// These are the claimed messages, by the sequence that release knows them by.
    releasing: HashMap<u64, Rank>,
    accepted: u64,
}

#[derive(Clone, Debug)]
pub struct Message {
    pub record: Record,
    pub body: Bytes,
    /// The receipt is unknown if a crash has lost the answer.
    pub receipt: Option<Receipt>,
    /// Release has claimed the message under this sequence, and has not said how the publish ended.
    pub release: Option<u64>,
    /// This is true if xdelay has a reason to think that an earlier release reached the broker.
    pub may_have_gone: bool,
}

/// An answer is what a user is told of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answer {
    /// The message was accepted. The receipt is there if the user got to hear it.
    Accepted(Option<Receipt>),
    Dropped,
    Done,
    NotFound,
    TooLate,
}

/// A view is what an operator can read of a store that has just started.
pub struct View {
    pub messages: Vec<Loaded>,
    pub marks: BTreeMap<Target, Bytes>,
    /// These are the receipts of the messages in doubt that their own id does not lead to.
    pub superseded: HashSet<Receipt>,
}

impl Message {
    pub fn is(&self, stored: &Stored) -> bool {
        self.record == stored.record
            && self.body.len() == stored.body_bytes
            && self.receipt.is_none_or(|it| it == stored.receipt)
    }

    pub fn is_with_body(&self, loaded: &Loaded) -> bool {
        self.is(&loaded.stored) && self.body == loaded.body
    }

    pub fn may_be_on_its_way(&self) -> bool {
        self.release.is_some() || self.may_have_gone
    }
}

impl Model {
    /// Judges the answer to a command, and notes it.
    pub fn hear(&mut self, command: &Command, outcome: &Outcome, delivered: &Delivered) -> Verdict {
        let (answer, named) = match *outcome {
            Outcome::Stored(receipt) => (Answer::Accepted(Some(receipt)), None),
            Outcome::Kept(receipt) => (Answer::Dropped, Some(receipt)),
            Outcome::Removed(receipt, _) => (Answer::Done, Some(receipt)),
            Outcome::Continued(..) => return Err("no message here is a schedule".into()),
            Outcome::Applied => (Answer::Done, None),
            Outcome::Missing => (Answer::NotFound, None),
            Outcome::InDoubt | Outcome::Unacked => (Answer::TooLate, None),
        };
        let meant = self.meant_by(command);
        let is_meant = named.is_none() || named == meant.and_then(|it| self.owed[&it].receipt);
        require(
            is_meant,
            "lost or hit the wrong message: the answer names another",
        )
        .and_then(|()| self.judge(command, answer, delivered))
        .map_err(|broken| format!("{broken}: {outcome:?} for {command:?}"))?;
        self.note(command, answer);
        Ok(())
    }

    /// Returns a model for each way in which an unanswered batch could have kept the promises.
    pub fn guess(&self, commands: &[Command], delivered: &Delivered) -> Vec<Self> {
        use Answer::*;
        let mut models = vec![self.clone()];
        for command in commands {
            let answers: &[Answer] = match command {
                Command::Schedule { .. } => &[Accepted(None), Dropped],
                Command::Restore { receipt, .. } => &[Accepted(Some(*receipt)), Dropped],
                _ if is_from_user(command) => &[Done, NotFound, TooLate],
                _ => &[Done],
            };
            for model in std::mem::take(&mut models) {
                let allowed = |it: &&Answer| model.judge(command, **it, delivered).is_ok();
                let allowed = Vec::from_iter(answers.iter().filter(allowed));
                for (mut model, answer) in std::iter::repeat_n(model, allowed.len()).zip(allowed) {
                    model.note(command, *answer);
                    models.push(model);
                }
            }
        }
        models
    }

    /// Judges the messages that a claim has returned, and notes that release has them.
    pub fn release(
        &mut self,
        claim: &ClaimRequest,
        given: &[Loaded],
        delivered: &Delivered,
    ) -> Verdict {
        let line = self.line(&claim.target).map(|(rank, _)| *rank);
        let ranks = Vec::from_iter(line.take(given.len()));
        require(ranks.len() == given.len(), "released, and not owed")?;
        let bytes: usize = given.iter().map(|it| it.stored.size()).sum();
        require(bytes <= claim.max_bytes, "a claim is over its byte budget")?;
        for (rank, loaded @ Loaded { stored, .. }) in ranks.into_iter().zip(given) {
            let message = self.owed.get_mut(&rank).unwrap();
            require(stored.record.due_ms <= claim.now_ms, "early")
                .and(require(
                    message.is_with_body(loaded),
                    "lost its turn, or changed",
                ))
                .and(judge_doubt(stored, message.may_have_gone, delivered))
                .map_err(|broken| format!("{broken}: {stored:?} for {message:?}"))?;
            message.release = Some(stored.sequence);
            self.releasing.insert(stored.sequence, rank);
        }
        Ok(())
    }

    /// Checks the store's contents after a restart. After a crash, any message that is due by
    /// `doubt_until_ms` may be in doubt. The model copies each message's `in_doubt` flag, and later
    /// checks expect that value.
    pub fn restart(&mut self, view: &View, doubt_until_ms: u64, delivered: &Delivered) -> Verdict {
        let (owed, found) = (self.owed.len(), view.messages.len());
        let differs = format!("lost or changed: {owed} messages are owed, and {found} are found");
        require(owed == found && self.marks == view.marks, &differs)?;
        let mut orders = Vec::new();
        for ((rank, message), loaded @ Loaded { stored, .. }) in
            self.owed.iter_mut().zip(&view.messages)
        {
            require(message.is_with_body(loaded), &differs)?;
            let is_addressed =
                address(&message.record).map(|it| self.addressed.get(&it) == Some(rank));
            let is_superseded = view.superseded.contains(&stored.receipt);
            let has_reason = message.may_be_on_its_way() || rank.0 <= doubt_until_ms;
            require(is_addressed != Some(is_superseded), "its id has moved")
                .and(judge_doubt(stored, has_reason, delivered))
                .map_err(|broken| format!("{broken}: {stored:?}"))?;
            message.receipt = Some(stored.receipt);
            (message.release, message.may_have_gone) = (None, stored.in_doubt);
            orders.push((rank.1, stored.sequence));
        }
        self.releasing.clear();
        orders.sort_unstable();
        let is_in_order = orders.is_sorted_by_key(|(_, sequence)| *sequence);
        require(is_in_order, "the order of acceptance has changed")
    }

    pub fn find(&self, key: &MessageKey) -> Option<Rank> {
        match key.clone() {
            MessageKey::Id(target, routing_key, id) => {
                self.addressed.get(&(target, routing_key, id)).copied()
            }
            MessageKey::Receipt(receipt) => self
                .owed
                .iter()
                .find_map(|(rank, it)| (it.receipt == Some(receipt)).then_some(*rank)),
        }
    }

    /// Returns the messages that an operator means by an id with no routing key, in order.
    pub fn find_by_id(&self, target: &Target, id: &Bytes) -> impl Iterator<Item = &Message> {
        let fits = |(address, _): &(&Address, _)| (&address.0, &address.2) == (target, id);
        let mut ranks = Vec::from_iter(self.addressed.iter().filter(fits).map(|(_, rank)| rank));
        ranks.sort_unstable();
        ranks.into_iter().map(|rank| &self.owed[rank])
    }

    /// Returns the unclaimed messages of a target in order, whether or not they are due.
    pub fn line(&self, target: &Target) -> impl Iterator<Item = (&Rank, &Message)> {
        self.owed
            .iter()
            .filter(|(_, it)| it.record.target == *target && it.release.is_none())
    }

    /// Returns the owed message that a command is about.
    pub fn meant_by(&self, command: &Command) -> Option<Rank> {
        let by_address = |record| self.addressed.get(&address(record)?).copied();
        let by_receipt = |receipt: &Receipt| self.find(&MessageKey::Receipt(*receipt));
        match command {
            Command::Schedule { record, .. } => by_address(record),
            Command::Restore {
                record, receipt, ..
            } => by_receipt(receipt).or_else(|| by_address(record)),
            Command::Cancel(key) | Command::CancelFromIntake(key) => self.find(key),
            Command::Purge(receipt) | Command::Reschedule { receipt, .. } => by_receipt(receipt),
            Command::Done { sequence }
            | Command::Defer { sequence, .. }
            | Command::EndRun { sequence, .. }
            | Command::Unclaim { sequence, .. } => self.releasing.get(sequence).copied(),
            Command::Set { .. } | Command::SetAcked { .. } => None,
        }
    }

    /// Checks an answer against the promises that the docs make for its command.
    fn judge(&self, command: &Command, answer: Answer, delivered: &Delivered) -> Verdict {
        use {Answer::*, Command::*};
        if !is_from_user(command) {
            return Ok(());
        }
        let Some(message) = self.meant_by(command).map(|rank| &self.owed[&rank]) else {
            return match (command, answer) {
                (Schedule { .. } | Restore { .. }, Accepted(_)) => Ok(()),
                (Schedule { .. } | Restore { .. }, _) => Err("lost for no other".into()),
                _ => require(answer == NotFound, "found what is not owed"),
            };
        };
        let is_to_come = !delivered.contains(&serial(&message.record));
        let is_later = |due_ms: &u64| *due_ms > message.record.due_ms;
        match (command, answer) {
            (_, NotFound) => Err("lost to a user who asks for it".into()),

            // A replacement is always taken. `keep` leaves exactly one message that is to come.
            (Schedule { keep_existing, .. }, Accepted(_)) => require(
                !keep_existing || message.may_be_on_its_way(),
                "keep has added to a message that waits",
            ),
            (Schedule { keep_existing, .. }, Dropped) => require(
                *keep_existing && is_to_come,
                "lost for a message that will not take its place",
            ),

            // An import adds nothing twice, and drops no message that a sound export can hold.
            (Restore { receipt, .. }, _) if message.receipt == Some(*receipt) => {
                require(answer == Dropped, "two messages have one receipt")
            }
            (Restore { in_doubt, .. }, Accepted(_)) => require(
                *in_doubt || message.may_be_on_its_way(),
                "two messages wait with one id",
            ),
            (Restore { in_doubt, .. }, Dropped) => {
                require(is_to_come && !in_doubt, "lost in an import")
            }

            // A cancel is certain, and so is a postponement. A purge promises nothing of the past.
            (Cancel(_) | CancelFromIntake(_), Done) => {
                require(is_to_come, "cancelled after its delivery")
            }
            (Reschedule { due_ms, .. }, Done) => require(
                is_to_come || !is_later(due_ms),
                "postponed after its delivery",
            ),
            (Purge(_), Done) => Ok(()),

            (Cancel(_) | CancelFromIntake(_), TooLate) => {
                require(message.may_be_on_its_way(), "refused for no reason")
            }
            (Reschedule { due_ms, .. }, TooLate) if is_later(due_ms) => {
                require(message.may_be_on_its_way(), "refused for no reason")
            }
            (Reschedule { .. } | Purge(_), TooLate) => {
                require(message.release.is_some(), "refused for no reason")
            }
            _ => Err("that is no answer to this".into()),
        }
    }

    /// Updates the owed messages with what an answer has promised.
    fn note(&mut self, command: &Command, answer: Answer) {
        let meant = self.meant_by(command);
        match (command, answer, meant) {
            (
                Command::Schedule {
                    record,
                    body,
                    keep_existing,
                    ..
                },
                Answer::Accepted(receipt),
                _,
            ) => {
                if let Some(rank) = meant.filter(|_| !keep_existing) {
                    self.remove(rank);
                }
                self.accept(record, body, receipt, false, true);
            }
            (
                Command::Restore {
                    record,
                    body,
                    in_doubt,
                    ..
                },
                Answer::Accepted(receipt),
                _,
            ) => {
                let is_free = meant.is_none_or(|rank| self.owed[&rank].may_be_on_its_way());
                self.accept(record, body, receipt, *in_doubt, is_free);
            }
            (
                Command::Cancel(_)
                | Command::CancelFromIntake(_)
                | Command::Purge(_)
                | Command::Done { .. },
                Answer::Done,
                Some(rank),
            ) => drop(self.remove(rank)),
            (Command::Reschedule { due_ms, .. }, Answer::Done, Some(rank)) => {
                let record = Record {
                    due_ms: *due_ms,
                    ..self.owed[&rank].record.clone()
                };
                self.requeue(rank, &record, false);
            }
            (
                Command::Defer {
                    record, in_doubt, ..
                },
                _,
                Some(rank),
            ) => self.requeue(rank, record, *in_doubt),
            (Command::Unclaim { sequence, in_doubt }, _, Some(rank)) => {
                self.releasing.remove(sequence);
                let message = self.owed.get_mut(&rank).unwrap();
                message.release = None;
                message.may_have_gone |= in_doubt;
            }
            (Command::Set { setting, if_absent }, ..)
                if !(*if_absent && self.marks.contains_key(&setting.target)) =>
            {
                self.marks.remove(&setting.target);
                if let Some(Mark { routing_type }) = setting.decode() {
                    self.marks.insert(setting.target.clone(), routing_type);
                }
            }
            _ => {}
        }
    }

    /// Adds an owed message. One that loses its address to the new message stays owed, and counts
    /// as in doubt.
    fn accept(
        &mut self,
        record: &Record,
        body: &Bytes,
        receipt: Option<Receipt>,
        gone: bool,
        addressed: bool,
    ) {
        self.accepted += 1;
        let rank = (record.due_ms, self.accepted);
        let address = address(record).filter(|_| addressed);
        if let Some(former) = address.and_then(|it| self.addressed.insert(it, rank)) {
            self.owed.get_mut(&former).unwrap().may_have_gone = true;
        }
        let message = Message {
            record: record.clone(),
            body: body.clone(),
            receipt,
            release: None,
            may_have_gone: gone,
        };
        self.owed.insert(rank, message);
    }

    /// A message that is moved, or whose release failed, goes behind the others of its due time.
    fn requeue(&mut self, rank: Rank, record: &Record, in_doubt: bool) {
        let (message, was_addressed) = self.remove(rank);
        let may_have_gone = message.may_have_gone || in_doubt;
        self.accept(
            record,
            &message.body,
            message.receipt,
            may_have_gone,
            was_addressed,
        );
    }

    /// Removes a message, and also returns whether its address led to it.
    fn remove(&mut self, rank: Rank) -> (Message, bool) {
        let message = self.owed.remove(&rank).unwrap();
        if let Some(number) = message.release {
            self.releasing.remove(&number);
        }
        let own = address(&message.record).filter(|it| self.addressed.get(it) == Some(&rank));
        let was_addressed = own.is_some_and(|it| self.addressed.remove(&it).is_some());
        (message, was_addressed)
    }
}

/// Returns the number that tells a publish from all others, wherever the store moves it.
pub fn serial(record: &Record) -> u64 {
    let properties = Envelope::decode(&record.envelope).unwrap().properties;
    u64::from_be_bytes(properties[..].try_into().unwrap())
}

fn address(record: &Record) -> Option<Address> {
    let id = record.id.clone()?;
    let routing_key = Envelope::decode(&record.envelope).unwrap().routing_key;
    Some((record.target.clone(), routing_key, id))
}

/// Returns false for xdelay's own commands, whose answers promise nothing to anybody.
fn is_from_user(command: &Command) -> bool {
    use Command::*;
    !matches!(
        command,
        Done { .. } | Defer { .. } | Unclaim { .. } | Set { .. }
    )
}

/// A message that a consumer has must be shown as in doubt. Any other needs a reason to be shown
/// so.
fn judge_doubt(stored: &Stored, has_reason: bool, delivered: &Delivered) -> Verdict {
    match stored.in_doubt {
        true => require(has_reason, "needless doubt"),
        false => require(
            !delivered.contains(&serial(&stored.record)),
            "delivered, and not in doubt",
        ),
    }
}

fn require(holds: bool, broken: &str) -> Verdict {
    holds.then_some(()).ok_or_else(|| broken.into())
}
