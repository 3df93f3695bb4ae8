//! A reader's [`Setting::Acked`] in the store, which says how far the broker has its acks.
//!
//! A message with an id gets a receipt made of its reader and its delivery tag, so the store can
//! tell whether the record covers it.

use std::sync::Arc;

use bytes::Bytes;

use crate::message::{Receipt, Target};
use crate::store::{self, Command, Outcome, SettingKind, Store, StoreError, StoreFuture};

pub struct AckCounter {
    store: Store,
    vhost: Arc<str>,
    origin: u64,
    /// The keys of the readers before this one.
    earlier: Vec<Target>,
}

/// The keys of a vhost's readers that have a record.
pub fn readers(store: &Store, vhost: &str) -> Vec<Target> {
    let readers = store.config().all(SettingKind::Acked).into_iter();
    let readers = readers.map(|(reader, _)| reader);
    readers.filter(|it| *it.vhost == *vhost).collect()
}

impl AckCounter {
    /// Once this returns, every instance knows the new reader.
    pub async fn start(store: &Store, vhost: &Arc<str>) -> Result<Self, StoreError> {
        let mut record = Self {
            store: store.clone(),
            vhost: vhost.clone(),
            origin: getrandom::u64().map_err(|error| StoreError(error.to_string()))?,
            earlier: readers(store, vhost),
        };
        record.update(0, false).await.map(|_| record)
    }

    pub fn has_earlier(&self) -> bool {
        !self.earlier.is_empty()
    }

    /// What [`readers`] gives for as long as no other reader has started.
    pub fn known_readers(&self) -> Vec<Target> {
        let mut readers = self.earlier.clone();
        readers.push(store::acked(&self.vhost, self.receipt(0)).0);
        readers.sort();
        readers
    }

    pub fn receipt(&self, tag: u64) -> Receipt {
        Receipt {
            origin: self.origin,
            number: tag,
        }
    }

    pub fn update(&mut self, covered: u64, ends_earlier: bool) -> StoreFuture<Vec<Outcome>> {
        let (reader, value) = store::acked(&self.vhost, self.receipt(covered));
        let mut commands = vec![set(reader, Some(value))];
        if ends_earlier {
            commands.extend(self.earlier.drain(..).map(|reader| set(reader, None)));
        }
        self.store.submit(commands)
    }

    /// For when the queues have answered behind the very last ack.
    pub async fn remove(&self) -> Result<(), StoreError> {
        let (reader, _) = store::acked(&self.vhost, self.receipt(0));
        self.store.submit(vec![set(reader, None)]).await.map(drop)
    }
}

fn set(reader: Target, value: Option<Bytes>) -> Command {
    Command::Set {
        setting: SettingKind::Acked,
        target: reader,
        value,
        if_absent: false,
    }
}
