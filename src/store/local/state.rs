//! What the store holds right now: the tables, seen through the layers that they do not have yet.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use itertools::Itertools;

use super::Fault;
use super::claims::Claims;
use super::format::{self, Account, Change, Header, Ledger, NAMES, Place, Row};
use super::layer::Layer;
use super::sieve::Sieve;
use super::tables::Snapshot;
use super::wheel::{self, Entry};
use crate::message::{Receipt, Target};
use crate::store::{Key, Position, Record, Setting, Stored};

pub struct State {
    pub id: u64,
    pub ledger: Ledger,
    pub active: Layer,
    /// The layer that the next checkpoint writes, and the header that goes with it.
    pub frozen: Option<Arc<(Layer, Header)>>,
    pub snapshot: Arc<Snapshot>,
    /// Of the names in `snapshot`.
    pub sieve: Sieve,
    pub owners: HashMap<Target, u64>,
    pub books: HashMap<u64, Book>,
    pub settings: BTreeMap<(Setting, Target), Bytes>,
    pub claims: Claims,
}

/// A target's account, and where scans of its wheel can start.
pub struct Book {
    pub account: Account,
    /// No unclaimed message is ahead of this.
    pub cursor: Position,
}

impl State {
    pub fn new(header: Header, snapshot: Snapshot) -> Result<Self, Fault> {
        let accounts = snapshot.accounts()?;
        let settings = snapshot.settings()?.into_iter();
        let mut state = Self {
            id: header.id,
            ledger: header.ledger,
            active: Layer::default(),
            frozen: None,
            snapshot: snapshot.into(),
            sieve: Sieve::default(),
            owners: HashMap::default(),
            books: HashMap::default(),
            settings: (settings.map(|(kind, target, value)| ((kind, target), value))).collect(),
            claims: Claims::default(),
        };
        for (owner, account) in accounts {
            state.open_book(owner, account);
        }
        Ok(state)
    }

    /// The one way that stored data changes, both live and when the journal is replayed.
    pub fn apply(&mut self, change: Change) -> Result<(), Fault> {
        match change {
            Change::Follows(_) => {}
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
                }
                self.claims.forget(place.entry.sequence);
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
        };
        self.frozen = Some(Arc::new((layer, header)));
    }

    /// An owner's entries from `from` up to and including `until`, in order.
    pub fn scan(
        &self,
        owner: u64,
        from: Position,
        until: u64,
    ) -> Result<impl Iterator<Item = Result<Entry, Fault>>, Fault> {
        let to = Entry::after(until);
        let from = Entry::before(from).min(to);
        let frozen = self
            .layers()
            .skip(1)
            .flat_map(move |layer| layer.scan(owner, from, to));
        let layers = self.active.scan(owner, from, to).merge(frozen).map(Ok);
        let entries = layers.merge_by(self.snapshot.scan(owner, from, to)?, wheel::comes_first);
        Ok(entries.filter_ok(|entry| !self.is_removed(entry.sequence)))
    }

    /// The row, unless only the tables have it.
    pub fn recent_row(&self, sequence: u64) -> Option<Bytes> {
        self.layers()
            .find_map(|layer| layer.rows.get(&sequence).cloned())
    }

    pub fn get(&self, sequence: u64) -> Result<Option<(Place, Stored)>, Fault> {
        let row = match self.recent_row(sequence) {
            _ if self.is_removed(sequence) => None,
            Some(row) => Some(row),
            None => self.snapshot.rows.get(sequence)?,
        };
        let Some(row) = row else { return Ok(None) };
        let owner = format::decode::<Row<'_>>(&row)?.owner;
        let target = &self.books.get(&owner).ok_or(NO_ACCOUNT)?.account.target;
        let (place, mut stored) = unpack(self.id, target, sequence, &row)?;
        stored.in_doubt |= self.doubts(stored.position());
        Ok(Some((place, stored)))
    }

    pub fn find(&self, key: &Key) -> Result<Option<(Place, Stored)>, Fault> {
        let fits = |(_, stored): &(Place, Stored)| match key {
            Key::Receipt(receipt) => stored.receipt == *receipt,
            Key::Id(target, id) => {
                stored.record.target == *target && stored.record.id.as_ref() == Some(id)
            }
        };
        let name = match key {
            Key::Id(target, id) => match self.owners.get(target) {
                Some(&owner) => format::name(self.id, owner, id),
                None => return Ok(None),
            },
            Key::Receipt(receipt) => {
                if receipt.origin == self.id
                    && let Some(found) = self.get(receipt.number)?.filter(fits)
                {
                    return Ok(Some(found));
                }
                format::alias_name(self.id, *receipt)
            }
        };
        if !self.sieve.may_hold(name) && !self.layers().any(|it| it.names.contains(&name)) {
            return Ok(None);
        }
        for entry in self.scan(NAMES, Position::at(name), name)? {
            if let Some(found) = self.get(entry?.sequence)?.filter(fits) {
                return Ok(Some(found));
            }
        }
        Ok(None)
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

    fn is_removed(&self, sequence: u64) -> bool {
        self.layers().any(|layer| layer.removed.contains(sequence))
    }

    fn layers(&self) -> impl Iterator<Item = &Layer> {
        let frozen = self.frozen.as_deref().map(|(layer, _)| layer);
        [&self.active].into_iter().chain(frozen)
    }
}

pub const NO_ACCOUNT: Fault = Fault::Damaged("a message has no target");

pub fn unpack(
    store_id: u64,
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
    Ok((row.place(store_id, sequence, bytes.len()), stored))
}
