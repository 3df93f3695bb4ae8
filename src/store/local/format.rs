//! What the journal and the tables hold, encoded with postcard.
//!
//! Fields and variants keep their order, and new variants go last. Any other change needs a new
//! [`VERSION`] and a migration.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Fault;
use super::seed::Seed;
use super::wheel::Entry;
use crate::message::{Envelope, Receipt, Target};
use crate::store::{Position, Setting};

pub const VERSION: u32 = 3;
/// The oldest format that opens.
pub const FIRST_VERSION: u32 = 2;

/// The owner of the wheel that finds messages by id or receipt. Its times are hashes.
pub const NAMES: u64 = 0;
/// As many as fill the wheel's first level.
pub const NAME_BITS: u32 = 40;

/// A message. It never changes: to move one is to remove it and add another.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Row<'a> {
    /// The number of the message's target.
    pub owner: u64,
    pub due_ms: u64,
    pub id: Option<&'a [u8]>,
    /// The receipt, unless it is this store's id and the row's sequence.
    pub alias: Option<Receipt>,
    pub in_doubt: bool,
    #[serde(serialize_with = "as_bytes")]
    pub payload: &'a [u8],
}

/// Where a row is in the wheels: all that is needed to add or remove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub owner: u64,
    pub entry: Entry,
    /// The hashes of its id and its alias. The wheel lacks the first once it is superseded.
    pub names: [Option<u64>; 2],
}

/// One step in the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    /// Opens each journal but the first, with the length of the one before.
    Follows(u64),
    Ledger(Ledger),
    /// Gives a target its number, which it keeps for as long as it has messages.
    Owner(u64, Target),
    Add(Place, Bytes),
    Remove(Place),
    Set(Setting, Target, Option<Bytes>),
    /// Takes the entry of a row's id out of the wheel of names.
    Supersede(Entry),
    /// Replaces [`Header::listed`].
    Listed(Vec<(u64, u64)>),
    /// Ends a frame with a second checksum, which proves a correction right.
    Check([u8; 8]),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub next_sequence: u64,
    /// After a crash, all that is due by this time is in doubt. Any other claimed message is listed.
    pub lease_ms: Option<u64>,
    /// From each crash, its lease and the first sequence after it.
    pub doubts: Vec<(u64, u64)>,
}

/// The one row that says what the tables hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub id: u64,
    /// The last journal that the tables include.
    pub generation: u64,
    pub ledger: Ledger,
    /// The sequence and due time of each message in doubt that the lease does not cover.
    pub listed: Vec<(u64, u64)>,
}

/// A target that has messages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub target: Target,
    pub messages: u64,
    pub bytes: u64,
}

impl Account {
    /// Adds its messages and bytes to a total.
    pub fn add_to((messages, bytes): (u64, u64), account: &Self) -> (u64, u64) {
        (messages + account.messages, bytes + account.bytes)
    }
}

impl Row<'_> {
    /// Whether a row of this size is the one that a wheel has at `place`.
    pub fn is_at(&self, place: &Place, size: usize) -> bool {
        (self.owner, self.due_ms, size)
            == (place.owner, place.entry.time, place.entry.size as usize)
    }

    pub fn place(&self, seed: Seed, sequence: u64, size: usize) -> Place {
        let id_name = |id| seed.id_name(self.owner, Envelope::id_scope_in(self.payload), id);
        Place {
            owner: self.owner,
            entry: Entry {
                time: self.due_ms,
                sequence,
                size: size as u32,
            },
            names: [
                self.id.map(id_name),
                self.alias.map(|alias| seed.alias_name(alias)),
            ],
        }
    }
}

impl Place {
    /// The place of a row that has not been read.
    pub fn unnamed(owner: u64, entry: Entry) -> Self {
        let names = [None; 2];
        Self {
            owner,
            entry,
            names,
        }
    }

    /// The entry of its id in the wheel of names.
    pub fn id_entry(self) -> Option<Entry> {
        self.names[0].map(|time| Entry { time, ..self.entry })
    }

    /// Its entries, each with the owner of the wheel.
    pub fn entries(self) -> impl Iterator<Item = (u64, Entry)> {
        let names = self.names.into_iter().flatten();
        let names = names.map(move |time| (NAMES, Entry { time, ..self.entry }));
        names.chain([(self.owner, self.entry)])
    }
}

impl Header {
    /// A header of format 2 ends ahead of the list. One more zero reads as an empty list.
    pub fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        decode(&[bytes, &[0]].concat())
    }
}

impl Ledger {
    pub fn doubts(&self, position: Position) -> bool {
        (self.doubts.iter())
            .any(|&(lease_ms, end)| position.due_ms <= lease_ms && position.sequence < end)
    }
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Fault> {
    postcard::from_bytes(bytes).map_err(|_| Fault::Damaged("a record is unreadable"))
}

/// serde would otherwise write a slice byte by byte.
fn as_bytes<S: serde::Serializer>(bytes: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}
