//! Records every publish, confirm, cancel and delivery, and counts the messages that were lost,
//! early, changed or repeated.

use std::fmt;

use crate::support::now_ms;

const BODY_BYTES: usize = 256;
/// One message in this many is large enough to span several frames.
const LARGE_EVERY: usize = 5000;
const LARGE_BODY_BYTES: usize = 300_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ingress {
    Intake,
    Front,
    Retry,
    Gateway,
    /// The message is published to a delayed exchange on the broker's own port.
    Shim,
    /// The message reaches a delayed exchange through a binding from an ordinary one.
    ShimBinding,
    /// The message expires in a queue that dead-letters to a delayed exchange.
    ShimDeadLetter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cancel {
    None,
    /// A cancel was requested, and its result is not known.
    Unknown,
    Confirmed,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub ingress: Ingress,
    /// The message must not arrive before this time by the real clock. For a retried message, the
    /// first reject sets the time.
    not_before_ms: i64,
    /// A relative delay counts from the sidecar's clock, so the due time moves when that clock
    /// steps.
    is_relative: bool,
    confirmed: bool,
    cancel: Cancel,
    arrivals: u16,
}

#[derive(Default)]
pub struct Ledger {
    /// This field counts the dead letters for messages that the sidecar could not read.
    pub parked: usize,
    /// An entry's index is the number in its message's body.
    entries: Vec<Entry>,
    /// For each way in, this array counts the confirmed messages that have neither arrived nor been
    /// cancelled.
    owed: [usize; Ingress::ALL.len()],
    /// For each way in, this array holds one more than the highest number that has arrived.
    reached: [usize; Ingress::ALL.len()],
    clock_lag_ms: i64,
    /// Duplicates are counted separately for the time before the first fault, and for the time
    /// after each fault.
    duplicates: Vec<usize>,
    early: usize,
    changed: usize,
    dead: usize,
}

#[derive(Debug)]
pub struct Report {
    pub published: usize,
    pub confirmed: [usize; Ingress::ALL.len()],
    pub cancelled: usize,
    pub dead: usize,
    pub duplicates: usize,
    pub most_duplicates_of_a_fault: usize,
    pub lost: usize,
    pub early: usize,
    pub changed: usize,
    pub delivered_after_cancel: usize,
}

impl Ingress {
    pub const ALL: [Self; 7] = [
        Self::Intake,
        Self::Front,
        Self::Retry,
        Self::Gateway,
        Self::Shim,
        Self::ShimBinding,
        Self::ShimDeadLetter,
    ];

    pub fn needs_shim(self) -> bool {
        matches!(self, Self::Shim | Self::ShimBinding | Self::ShimDeadLetter)
    }
}

impl Entry {
    fn is_owed(&self) -> bool {
        self.confirmed && self.cancel == Cancel::None && self.arrivals == 0
    }
}

impl Ledger {
    /// Numbers a message that is about to be published.
    pub fn issue(&mut self, ingress: Ingress, due_ms: i64, is_relative: bool) -> usize {
        self.entries.push(Entry {
            ingress,
            not_before_ms: due_ms - if is_relative { self.clock_lag_ms } else { 0 },
            is_relative,
            confirmed: false,
            cancel: Cancel::None,
            arrivals: 0,
        });
        self.entries.len() - 1
    }

    pub fn confirm(&mut self, number: usize) {
        self.update(number, |entry| entry.confirmed = true);
    }

    pub fn cancel(&mut self, number: usize, cancel: Cancel) {
        self.update(number, |entry| entry.cancel = cancel);
    }

    /// Records that a consumer is about to reject the message, which must then not come back for
    /// `pause_ms`.
    pub fn reject(&mut self, body: &[u8], pause_ms: i64) {
        if let Some(number) = self.number_of(body) {
            let not_before_ms = &mut self.entries[number].not_before_ms;
            *not_before_ms = (now_ms() + pause_ms - self.clock_lag_ms).min(*not_before_ms);
        }
    }

    /// Records an arrival. A repeat that has the `redelivered` flag is caused by the broker, and
    /// does not count against the sidecar.
    pub fn arrive(&mut self, body: &[u8], redelivered: bool, is_dead: bool) {
        let Some(number) = self.number_of(body) else {
            return;
        };
        let entry = self.entries[number];
        self.early += usize::from(now_ms() < entry.not_before_ms);
        self.dead += usize::from(is_dead && entry.arrivals == 0);
        if entry.arrivals > 0 && !redelivered {
            if self.duplicates.is_empty() {
                self.note_fault();
            }
            *self.duplicates.last_mut().unwrap() += 1;
        }
        let reached = &mut self.reached[entry.ingress as usize];
        *reached = (number + 1).max(*reached);
        self.update(number, |entry| entry.arrivals += 1);
    }

    pub fn note_fault(&mut self) {
        self.duplicates.push(0);
    }

    /// Records that the sidecar's clock is about to be this far behind. A delay that the sidecar
    /// counts meanwhile ends sooner by the real clock. An instant in `x-delay-until` gets no such
    /// allowance.
    pub fn set_clock_lag(&mut self, lag_ms: i64) {
        self.clock_lag_ms = lag_ms;
        for entry in &mut self.entries {
            entry.not_before_ms -= if entry.is_relative { lag_ms } else { 0 };
        }
    }

    pub fn issued(&self) -> usize {
        self.entries.len()
    }

    pub fn owed(&self, ways_in: &[Ingress]) -> usize {
        ways_in
            .iter()
            .map(|&ingress| self.owed[ingress as usize])
            .sum()
    }

    /// Returns true if each of these ways in has delivered a message with this number or a later
    /// one.
    pub fn has_reached(&self, ways_in: &[Ingress], number: usize) -> bool {
        ways_in
            .iter()
            .all(|&ingress| self.reached[ingress as usize] > number)
    }

    pub fn have_arrived(&self, numbers: &[usize]) -> bool {
        numbers.iter().all(|&it| self.entries[it].arrivals > 0)
    }

    pub fn first_owed(&self) -> Option<(usize, &Entry)> {
        self.entries.iter().enumerate().find(|(_, it)| it.is_owed())
    }

    pub fn report(&self) -> Report {
        let count = |is: &dyn Fn(&Entry) -> bool| self.entries.iter().filter(|it| is(it)).count();
        Report {
            published: self.entries.len(),
            confirmed: Ingress::ALL
                .map(|ingress| count(&|it| it.confirmed && it.ingress == ingress)),
            cancelled: count(&|it| it.cancel == Cancel::Confirmed),
            dead: self.dead,
            duplicates: self.duplicates.iter().sum(),
            most_duplicates_of_a_fault: self.duplicates.iter().copied().max().unwrap_or(0),
            lost: self.owed(&Ingress::ALL),
            early: self.early,
            changed: self.changed,
            delivered_after_cancel: count(&|it| it.cancel == Cancel::Confirmed && it.arrivals > 0),
        }
    }

    fn update(&mut self, number: usize, change: impl FnOnce(&mut Entry)) {
        let entry = &mut self.entries[number];
        let owed = &mut self.owed[entry.ingress as usize];
        *owed -= usize::from(entry.is_owed());
        change(entry);
        *owed += usize::from(entry.is_owed());
    }

    /// Returns the number of the message that was published with this body.
    pub fn find(&self, bytes: &[u8]) -> Option<usize> {
        let number = bytes
            .first_chunk()
            .map(|first| usize::from_le_bytes(*first));
        number.filter(|&it| it < self.entries.len() && bytes == body(it))
    }

    fn number_of(&mut self, bytes: &[u8]) -> Option<usize> {
        let number = self.find(bytes);
        self.changed += usize::from(number.is_none());
        number
    }
}

pub fn body(number: usize) -> Vec<u8> {
    let is_large = number % LARGE_EVERY == LARGE_EVERY - 1;
    let size = if is_large {
        LARGE_BODY_BYTES
    } else {
        BODY_BYTES
    };
    number.to_le_bytes().repeat(size / size_of::<usize>())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [intake, front, retry, gateway, shim, binding, expired] = self.confirmed;
        let confirmed: usize = self.confirmed.iter().sum();
        writeln!(f, "published {}, confirmed {confirmed}", self.published)?;
        writeln!(
            f,
            "  intake {intake}, front {front}, retry {retry}, gateway {gateway}\n  \
             shim {shim}, shim by a binding {binding}, shim by dead-lettering {expired}"
        )?;
        writeln!(
            f,
            "cancelled {}, dead-lettered {}",
            self.cancelled, self.dead
        )?;
        let (all, most) = (self.duplicates, self.most_duplicates_of_a_fault);
        writeln!(f, "duplicates {all}, at most {most} after one fault")?;
        write!(
            f,
            "lost {}, early {}, changed {}, delivered after a cancel {}",
            self.lost, self.early, self.changed, self.delivered_after_cancel
        )
    }
}
