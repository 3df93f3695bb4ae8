//! Keeps a reader's ack counter in the store. The counter is the highest delivery tag whose ack the
//! broker is known to have processed.
//!
//! A message with an id gets a receipt made of its reader and its delivery tag, so the store can
//! tell whether the counter covers it.

use std::sync::Arc;

use crate::message::Receipt;
use crate::store::{Command, IntakeReader, Outcome, Store, StoreError, StoreFuture};

pub struct AckCounter {
    store: Store,
    reader: IntakeReader,
    /// These readers of the vhost had a counter when this one started. The list is sorted.
    pub earlier: Vec<IntakeReader>,
}

impl AckCounter {
    /// Stores a counter for a new reader. Once this returns, a cancel on any instance finds it.
    pub async fn start(store: &Store, vhost: &Arc<str>) -> Result<Self, StoreError> {
        let mut earlier = store.intake_readers(vhost.clone()).await?;
        earlier.sort();
        let reader = IntakeReader {
            vhost: vhost.clone(),
            origin: getrandom::u64().map_err(|error| StoreError(error.to_string()))?,
        };
        let store = store.clone();
        let mut counter = Self {
            store,
            reader,
            earlier,
        };
        counter.update(0, false).await.map(|_| counter)
    }

    /// Returns the readers that have a counter, for as long as no other reader has started.
    pub fn known_readers(&self) -> Vec<IntakeReader> {
        let mut readers = self.earlier.clone();
        readers.push(self.reader.clone());
        readers.sort();
        readers
    }

    pub fn receipt(&self, tag: u64) -> Receipt {
        Receipt {
            origin: self.reader.origin,
            number: tag,
        }
    }

    pub fn update(&mut self, covered: u64, ends_earlier: bool) -> StoreFuture<Vec<Outcome>> {
        let mut commands = vec![set(self.reader.clone(), Some(covered))];
        if ends_earlier {
            commands.extend(self.earlier.drain(..).map(|reader| set(reader, None)));
        }
        self.store.submit(commands)
    }

    /// Removes the counter. Call this only when the queues are known to have the very last ack.
    pub async fn remove(&self) -> Result<(), StoreError> {
        let reader = self.reader.clone();
        self.store.submit(vec![set(reader, None)]).await.map(drop)
    }
}

fn set(reader: IntakeReader, tag: Option<u64>) -> Command {
    Command::SetAcked { reader, tag }
}
