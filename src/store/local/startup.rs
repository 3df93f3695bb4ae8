//! This file starts a store: it opens the tables, replays the journals, and upgrades or repairs
//! them.

use std::io;
use std::path::Path;
use std::sync::Arc;

use redb::StorageBackend;

use super::bloom::BloomFilter;
use super::deferred_writes::DeferredWrites;
use super::engine::Engine;
use super::error::Error;
use super::files::TABLES;
use super::folder::Folder;
use super::format::Change;
use super::hash_seed::Seed;
use super::journal::{Journal, JournalFiles};
use super::repair;
use super::state::StoreState;
use super::tables::Tables;
use crate::store::EncodedSetting;

/// Each start skips at least this many sequences. A message can be released before its commit is
/// durable, and if a crash loses that commit, its receipt must not be given to another message.
const SEQUENCE_GAP: u64 = 1 << 20;
/// Each start skips up to this many more sequences at random, so that a copy of the folder does not
/// give out the receipts that the original has given out since.
const SEQUENCE_SCATTER: u64 = 1 << 36;

/// Locks a data folder and opens its store, after a repair if the tables are damaged.
pub fn open_folder(path: &Path, max_bytes: Option<u64>) -> Result<(Arc<Folder>, Engine), Error> {
    let folder = Arc::new(Folder::open(path, max_bytes)?);
    let open = || {
        let random = || getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
        let secret = u128::from(random()?) << 64 | u128::from(random()?);
        Engine::open_with(folder.file(TABLES)?, folder.journal()?, random()?, secret)
    };
    let engine = match open() {
        Err(error) if error.is_damage() => {
            let losses = repair::before_start(&folder)?;
            let engine = open()?;
            let generation = engine.tables.lock().generation();
            losses.set_aside(&mut engine.state.lock(), generation)?;
            engine.remove_lost().map(|()| engine)?
        }
        engine => engine?,
    };
    folder.update_format()?;
    engine.folder.get_or_init(|| folder.clone());
    Ok((folder, engine))
}

impl Engine {
    /// Opens a store, or creates one if its files are empty. Both random numbers have to be new for
    /// each call. Receipts reveal `random`, and nothing reveals `secret`.
    pub fn open(
        tables: impl StorageBackend,
        journals: JournalFiles,
        random: u64,
        secret: u128,
    ) -> Result<Self, Error> {
        Self::open_with(tables, Journal::new(journals, None), random, secret)
    }

    fn open_with(
        tables: impl StorageBackend,
        mut journal: Journal,
        random: u64,
        secret: u128,
    ) -> Result<Self, Error> {
        let journal_bytes = journal.file_bytes()?;
        let file = DeferredWrites::new(tables);
        if journal_bytes == 0 {
            Tables::clear_if_half_made(&file)?;
        }
        let (tables, header, stored_seed) = Tables::open(file.clone(), || match journal_bytes {
            0 => Ok((random, Seed::new(secret))),
            _ => Err(Error::Damaged("there is a journal, but no tables")),
        })?;
        let generation = header.generation + 1;
        let seed = stored_seed.unwrap_or(Seed::new(secret));
        journal.follow(&header, stored_seed);
        let mut state = StoreState::new(header, seed, tables.snapshot()?)?;

        journal.replay(generation, |change| state.apply(change))?;
        let length = journal.length;
        if generation > 1 && length == 0 {
            return Err(Error::Damaged("a journal file is missing or out of date"));
        }
        journal.replay(generation + 1, |change| match change {
            Change::Follows(expected) if expected != length => {
                Err(Error::Damaged("a journal file is cut short"))
            }
            Change::Follows(_) => {
                state.freeze(generation);
                Ok(())
            }
            change => state.apply(change),
        })?;

        file.apply()?;
        let engine = Self::new(state, journal, tables);
        if stored_seed.is_none() {
            engine.upgrade()?;
        }
        engine.resume(SEQUENCE_GAP + random % SEQUENCE_SCATTER)?;
        // A new store makes a checkpoint at once, because only then can the tables tell that a
        // journal is missing.
        if generation == 1 {
            engine.freeze()?;
            engine.checkpoint()?;
        }
        Ok(engine)
    }

    /// Upgrades a store of format 2, in the steps that [`super::hash_index_rebuild`] describes.
    fn upgrade(&self) -> Result<(), Error> {
        tracing::info!("upgrading the data folder, which reads every message once");
        self.checkpoint()?;
        self.freeze()?;
        self.checkpoint()?;
        self.journal.lock().use_seed(self.seed);
        self.freeze()?;
        let (tables, mut state) = (self.tables.lock(), self.state.lock());
        if let Some((_, header)) = state.frozen.take().as_deref() {
            tables.write_seed(self.seed, header)?;
        }
        state.bloom = BloomFilter::default();
        state.replace_snapshot(tables.snapshot()?);
        Ok(())
    }

    /// Turns the previous run's lease into doubt, skips sequences, and fills the configuration and
    /// the wake queue from the store.
    fn resume(&self, skipped: u64) -> Result<(), Error> {
        self.state.lock().claims.resume();
        self.update_restart_state(|restart| {
            restart.next_sequence += skipped;
            if let Some(lease_ms) = restart.lease_ms.take() {
                restart.crashes.retain(|&(older_ms, _)| older_ms > lease_ms);
                restart.crashes.push((lease_ms, restart.next_sequence));
            }
        })?;
        let state = self.state.lock();
        for ((kind, target), value) in state.settings.clone() {
            let value = Some(value);
            self.config.apply(EncodedSetting {
                kind,
                target,
                value,
            });
        }
        for target in state.target_ids.keys() {
            self.wake_queue.wake_at(target, 0);
        }
        Ok(())
    }
}
