//! What the store holds right now: the tables, seen through the layers that they do not have yet.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::Fault;
use super::ahead::Ahead;
use super::claims::Claims;
use super::format::{self, Account, Change, Header, Ledger, NAMES, Place, Row};
use super::layer::Layer;
use super::seed::Seed;
use super::sieve::Sieve;
use super::tables::{Snapshot, Stretch};
use super::wheel::Entry;
use crate::message::{Receipt, Target};
use crate::store::{Position, Record, Setting, Stored};

pub struct State {
    pub id: u64,
    pub seed: Seed,
    pub ledger: Ledger,
    pub active: Layer,
    /// The layer that the next checkpoint writes, and the header that goes with it.
    pub frozen: Option<Arc<(Layer, Header)>>,
    pub snapshot: Arc<Snapshot>,
    /// Of the names in `snapshot`.
    pub sieve: Sieve,
    /// Of the wheels in `snapshot`.
    pub ahead: Ahead,
    pub owners: HashMap<Target, u64>,
    pub books: HashMap<u64, Book>,
    pub settings: BTreeMap<(Setting, Target), Bytes>,
    pub claims: Claims,
    /// The messages that a repair has set aside, by sequence, until a commit has removed them.
    pub lost: BTreeMap<u64, Place>,
}

/// A target's account, and where scans of its wheel can start.
pub struct Book {
    pub account: Account,
    /// No unclaimed message is ahead of this.
    pub cursor: Position,
}

impl State {
    pub fn new(header: Header, seed: Seed, snapshot: Snapshot) -> Result<Self, Fault> {
        let accounts = snapshot.accounts()?;
        let settings = snapshot.settings()?.into_iter();
        let mut state = Self {
            id: header.id,
            seed,
            ledger: header.ledger,
            active: Layer::default(),
            frozen: None,
            snapshot: snapshot.into(),
            sieve: Sieve::default(),
            ahead: Ahead::default(),
            owners: HashMap::default(),
            books: HashMap::default(),
            settings: (settings.map(|(kind, target, value)| ((kind, target), value))).collect(),
            claims: Claims::default(),
            lost: BTreeMap::new(),
        };
        state.claims.listed.extend(header.listed);
        for (owner, account) in accounts {
            state.open_book(owner, account);
        }
        Ok(state)
    }

    /// The one way that stored data changes, both live and when the journal is replayed.
    pub fn apply(&mut self, change: Change) -> Result<(), Fault> {
        match change {
            Change::Follows(_) | Change::Check(_) => {}
            Change::Ledger(ledger) => self.ledger = ledger,
            Change::Owner(owner, target) => {
                let account = Account {
                    target,
                    messages: 0,
                    bytes: 0,
                };
                self.open_book(owner, account);
            }
            Change::Add(place, row) => {
                let book = self.book(place.owner)?;
                book.account.messages += 1;
                book.account.bytes += u64::from(place.entry.size);
                book.cursor = book.cursor.min(place.entry.position());
                self.ledger.next_sequence = place.entry.sequence + 1;
                self.active.add(place, row);
            }
            Change::Remove(place) => {
                let account = &mut self.book(place.owner)?.account;
                account.messages -= 1;
                account.bytes -= u64::from(place.entry.size);
                if account.messages == 0
                    && let Some(book) = self.books.remove(&place.owner)
                {
                    self.owners.remove(&book.account.target);
                    self.ahead.take(place.owner);
                }
                self.claims.forget(place.entry.sequence);
                self.lost.remove(&place.entry.sequence);
                self.active.remove(place);
            }
            Change::Set(setting, target, value) => {
                let key = (setting, target);
                match value.clone() {
                    Some(value) => self.settings.insert(key.clone(), value),
                    None => self.settings.remove(&key),
                };
                self.active.settings.insert(key, value);
            }
            Change::Supersede(id_entry) => self.active.supersede(id_entry),
            Change::Listed(listed) => self.claims.listed = listed.into_iter().collect(),
        }
        Ok(())
    }

    /// Sets the active layer aside for a checkpoint, as the end of `generation`.
    pub fn freeze(&mut self, generation: u64) {
        let mut layer = std::mem::take(&mut self.active);
        for (owner, account) in &mut layer.accounts {
            *account = self.books.get(owner).map(|book| book.account.clone());
        }
        let header = Header {
            id: self.id,
            generation,
            ledger: self.ledger.clone(),
            listed: self.claims.listed.clone().into_iter().sorted().collect(),
        };
        self.frozen = Some(Arc::new((layer, header)));
    }

    /// Moves on to the tables of a later checkpoint, or another file. Gives the old ones.
    pub fn turn_to(&mut self, snapshot: Snapshot) -> Arc<Snapshot> {
        self.ahead = Ahead::default();
        std::mem::replace(&mut self.snapshot, snapshot.into())
    }

    /// Puts back what a claim has taken and could not read.
    pub fn undo_claim(&mut self, owner: u64, taken: &[Entry]) {
        (taken.iter()).for_each(|entry| self.claims.put_back(entry.sequence, false));
        if let (Some(book), Some(first)) = (self.books.get_mut(&owner), taken.first()) {
            book.cursor = book.cursor.min(first.position());
        }
    }

    /// Hides messages that a repair could not read, unless they have left meanwhile.
    pub fn set_aside(&mut self, mut lost: Vec<Place>) {
        lost.retain(|place| !self.is_removed(place.entry.sequence));
        (self.lost).extend(lost.into_iter().map(|it| (it.entry.sequence, it)));
    }

    /// An owner's entries in order, from `from` to the end of a stretch of the current tables.
    pub fn scan(
        &self,
        owner: u64,
        stretch: &Stretch,
        from: Position,
    ) -> impl Iterator<Item = Entry> {
        let recent = move |layer| Layer::scan(layer, owner, Entry::before(from), stretch.to);
        let frozen = self.layers().skip(1).flat_map(recent);
        let stored = stretch.entries_from(from).iter().copied();
        let entries = recent(&self.active).merge(frozen).merge(stored);
        entries.filter(|entry| !self.is_removed(entry.sequence))
    }

    /// The row, unless only the tables have it.
    pub fn recent_row(&self, sequence: u64) -> Option<Bytes> {
        self.layers()
            .find_map(|layer| layer.rows.get(&sequence).cloned())
    }

    pub fn recent_rows_named(&self, name: u64) -> impl Iterator<Item = (u64, Bytes)> {
        let (from, to) = (Entry::before(Position::at(name)), Entry::after(name));
        let layers = self.layers().filter(move |it| it.names.contains(&name));
        let entries = layers.flat_map(move |layer| layer.scan(NAMES, from, to));
        entries.filter_map(|it| Some((it.sequence, self.recent_row(it.sequence)?)))
    }

    /// For a row that has not been removed.
    pub fn unpack(&self, sequence: u64, row: &Bytes) -> Result<(Place, Stored), Fault> {
        let owner = format::decode::<Row<'_>>(row)?.owner;
        let target = &self.books.get(&owner).ok_or(NO_ACCOUNT)?.account.target;
        let (place, mut stored) = unpack(self.id, self.seed, target, sequence, row)?;
        stored.in_doubt |= self.doubts(stored.position());
        Ok((place, stored))
    }

    pub fn is_removed(&self, sequence: u64) -> bool {
        self.layers().any(|layer| layer.removed.contains(sequence))
            || self.lost.contains_key(&sequence)
    }

    /// Whether a layer has taken the row's id out of an older layer or the tables.
    pub fn is_superseded(&self, sequence: u64) -> bool {
        self.layers().any(|it| it.superseded.contains(&sequence))
    }

    /// Doubt that is not written in the row itself.
    pub fn doubts(&self, position: Position) -> bool {
        self.claims.doubts(position.sequence) || self.ledger.doubts(position)
    }

    pub fn book(&mut self, owner: u64) -> Result<&mut Book, Fault> {
        self.books.get_mut(&owner).ok_or(NO_ACCOUNT)
    }

    fn open_book(&mut self, owner: u64, account: Account) {
        self.owners.insert(account.target.clone(), owner);
        let book = Book {
            account,
            cursor: Position::default(),
        };
        self.books.insert(owner, book);
    }

    fn layers(&self) -> impl Iterator<Item = &Layer> {
        let frozen = self.frozen.as_deref().map(|(layer, _)| layer);
        [&self.active].into_iter().chain(frozen)
    }
}

pub const NO_ACCOUNT: Fault = Fault::Damaged("a message has no target");

pub fn unpack(
    store_id: u64,
    seed: Seed,
    target: &Target,
    sequence: u64,
    bytes: &Bytes,
) -> Result<(Place, Stored), Fault> {
    let row: Row<'_> = format::decode(bytes)?;
    let stored = Stored {
        receipt: row.alias.unwrap_or(Receipt {
            origin: store_id,
            number: sequence,
        }),
        sequence,
        in_doubt: row.in_doubt,
        record: Record {
            target: target.clone(),
            due_ms: row.due_ms,
            id: row.id.map(Bytes::copy_from_slice),
            payload: bytes.slice_ref(row.payload),
        },
    };
    Ok((row.place(seed, sequence, bytes.len()), stored))
}
