//! This file defines the values that the journal and the tables hold beside the rows, encoded with
//! postcard.
//!
//! Fields and variants keep their order, and new variants go last. Any other change needs a new
//! [`VERSION`] and a migration.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::error::Error;
use super::wheel_entry::{Entry, HASH_INDEX};
use crate::message::Target;
use crate::store::{Position, SettingKind};

pub const VERSION: u32 = 3;
/// This version of xdelay opens no format older than this one.
pub const FIRST_VERSION: u32 = 2;

pub const UNREADABLE: Error = Error::Damaged("a record is unreadable");

/// A location says where a row is in the wheels, which is all that is needed to index or remove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub target_id: u64,
    pub entry: Entry,
    /// These are the hashes of the row's id and of its explicit receipt. The hash index lacks the
    /// first one once the message is superseded.
    pub hashes: [Option<u64>; 2],
}

/// A commit is a list of these changes in the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    /// Starts each generation but the first, and gives the length of the generation before it.
    Follows(u64),
    RestartState(RestartState),
    /// Gives a target its id, which the target keeps for as long as it has messages.
    AddTarget(u64, Target),
    Add(Location, Bytes),
    Remove(Location),
    Set(SettingKind, Target, Option<Bytes>),
    /// Takes the entry of a row's id out of the hash index.
    Supersede(Entry),
    /// Replaces [`Header::lease_list`].
    LeaseList(Vec<(u64, u64)>),
    /// Ends a frame with a second checksum, which proves that the correction of a flipped bit is
    /// right.
    Check([u8; 8]),
    /// Stores a body under its key, ahead of the first row that refers to it.
    AddBody(u64, Bytes),
    /// Removes a body, behind the last row that referred to it.
    RemoveBody(u64),
}

/// The next start needs this to go on with new sequences, and to tell which messages are in doubt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestartState {
    pub next_sequence: u64,
    /// After a crash, every message that is due by this time is in doubt. Any other claimed message
    /// is in [`Header::lease_list`].
    pub lease_ms: Option<u64>,
    /// Each crash has left its lease here, with the first sequence that was used after the crash.
    pub crashes: Vec<(u64, u64)>,
}

/// The header says which store the tables belong to, and how far they have got.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub id: u64,
    /// The tables include the journals up to and including this generation.
    pub generation: u64,
    pub restart: RestartState,
    /// This list has the sequence and due time of each message in doubt that the lease does not
    /// cover.
    pub lease_list: Vec<(u64, u64)>,
}

/// The store keeps these totals for each target that has messages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetTotals {
    pub target: Target,
    pub messages: u64,
    pub bytes: u64,
}

impl TargetTotals {
    /// Adds one target's messages and bytes to a sum.
    pub fn add_to((messages, bytes): (u64, u64), totals: &Self) -> (u64, u64) {
        (messages + totals.messages, bytes + totals.bytes)
    }
}

impl Location {
    /// Returns the location of a row that has not been read, so that its hashes are unknown.
    pub fn without_hashes(target_id: u64, entry: Entry) -> Self {
        let hashes = [None; 2];
        Self {
            target_id,
            entry,
            hashes,
        }
    }

    /// Returns the entry of the row's id in the hash index.
    pub fn id_entry(self) -> Option<Entry> {
        self.hashes[0].map(|time| Entry { time, ..self.entry })
    }

    /// Returns the row's entries in the hash index, each paired with [`HASH_INDEX`], and then its
    /// entry in the index by due time, paired with its target's id.
    pub fn entries(self) -> impl Iterator<Item = (u64, Entry)> {
        let hashes = self.hashes.into_iter().flatten();
        let hashes = hashes.map(move |time| (HASH_INDEX, Entry { time, ..self.entry }));
        hashes.chain([(self.target_id, self.entry)])
    }
}

impl Header {
    /// Decodes a header of any format. One of format 2 ends ahead of the list, and an added zero
    /// reads as an empty list.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        decode(&[bytes, &[0]].concat())
    }
}

impl RestartState {
    /// Returns true if an earlier crash has left the message at this position in doubt.
    pub fn is_in_doubt(&self, position: Position) -> bool {
        self.crashes
            .iter()
            .any(|&(lease_ms, end)| position.due_ms <= lease_ms && position.sequence < end)
    }
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes).or(Err(UNREADABLE))
}
