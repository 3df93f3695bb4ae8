//! What the journal and the tables hold, encoded with postcard.
//!
//! Fields and variants keep their order, and new variants go last. Any other change needs a new
//! [`VERSION`] and a migration.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::entry::{Entry, HASH_INDEX};
use super::error::Error;
use crate::message::Target;
use crate::store::{Position, SettingKind};

pub const VERSION: u32 = 3;
/// The oldest format that opens.
pub const FIRST_VERSION: u32 = 2;

pub const UNREADABLE: Error = Error::Damaged("a record is unreadable");

/// Where a row is in the wheels: all that is needed to add or remove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub target_id: u64,
    pub entry: Entry,
    /// The hashes of its id and its alias. The wheel lacks the first once it is superseded.
    pub hashes: [Option<u64>; 2],
}

/// One step in the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    /// Opens each journal but the first, with the length of the one before.
    Follows(u64),
    RestartState(RestartState),
    /// Gives a target its number, which it keeps for as long as it has messages.
    AddTarget(u64, Target),
    Add(Location, Bytes),
    Remove(Location),
    Set(SettingKind, Target, Option<Bytes>),
    /// Takes the entry of a row's id out of the wheel of names.
    Supersede(Entry),
    /// Replaces [`Header::lease_list`].
    LeaseList(Vec<(u64, u64)>),
    /// Ends a frame with a second checksum, which proves a correction right.
    Check([u8; 8]),
    /// Stores a body under its key, ahead of the first row that refers to it.
    AddBody(u64, Bytes),
    /// Removes a body, behind the last row that referred to it.
    RemoveBody(u64),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestartState {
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
    pub restart: RestartState,
    /// The sequence and due time of each message in doubt that the lease does not cover.
    pub lease_list: Vec<(u64, u64)>,
}

/// A target that has messages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetTotals {
    pub target: Target,
    pub messages: u64,
    pub bytes: u64,
}

impl TargetTotals {
    /// Adds its messages and bytes to a total.
    pub fn add_to((messages, bytes): (u64, u64), totals: &Self) -> (u64, u64) {
        (messages + totals.messages, bytes + totals.bytes)
    }
}

impl Location {
    /// The place of a row that has not been read.
    pub fn without_hashes(target_id: u64, entry: Entry) -> Self {
        let hashes = [None; 2];
        Self {
            target_id,
            entry,
            hashes,
        }
    }

    /// The entry of its id in the wheel of names.
    pub fn id_entry(self) -> Option<Entry> {
        self.hashes[0].map(|time| Entry { time, ..self.entry })
    }

    /// Its entries, each with the owner of the wheel.
    pub fn entries(self) -> impl Iterator<Item = (u64, Entry)> {
        let hashes = self.hashes.into_iter().flatten();
        let hashes = hashes.map(move |time| (HASH_INDEX, Entry { time, ..self.entry }));
        hashes.chain([(self.target_id, self.entry)])
    }
}

impl Header {
    /// A header of format 2 ends ahead of the list. One more zero reads as an empty list.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        decode(&[bytes, &[0]].concat())
    }
}

impl RestartState {
    pub fn doubts(&self, position: Position) -> bool {
        self.doubts
            .iter()
            .any(|&(lease_ms, end)| position.due_ms <= lease_ms && position.sequence < end)
    }
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes).or(Err(UNREADABLE))
}
