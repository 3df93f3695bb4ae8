//! The local store without its threads: every step is a call, and the time is an argument.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use parking_lot::{Mutex, MutexGuard};
use redb::StorageBackend;

use super::Error;
use super::bloom::BloomFilter;
use super::claims::LEASE_MS;
use super::commit::{Commit, Notifications};
use super::deferred_writes::DeferredWrites;
use super::folder::Folder;
use super::format::{Change, Location, RestartState};
use super::journal::{Journal, JournalFiles};
use super::seed::Seed;
use super::state::StoreState;
use super::tables::Tables;
use crate::store::rules::Rules;
use crate::store::{Command, Config, EncodedSetting, Outcome, WakeQueue};

/// A layer is frozen once it takes this much memory, or its journal this much disk. Together they
/// bound memory and the replay after a crash.
const MEMTABLE_BYTES: usize = 14 << 20;
const JOURNAL_BYTES: u64 = 16 << 20;
/// A checkpoint copies the pages that lose a row, and the old ones are free only some checkpoints
/// later. So it plans on one part in this many of the disk's room, or a full store could not drain.
const FREE_SPACE_SHARE: u64 = 8;
const FREE_SPACE_MIN: u64 = 8 << 20;
/// A message can be released before its commit is on the disk. If that commit is lost, its
/// sequence is skipped, and so its receipt is not given to another.
const SEQUENCE_GAP: u64 = 1 << 20;
/// Each start skips up to this many more, at random, so that a copy of the folder does not give out
/// the receipts that the original has since.
const SEQUENCE_SCATTER: u64 = 1 << 36;
/// Commands carried out before a claim gets its turn.
const COMMANDS_PER_LOCK: usize = 32;

pub struct Engine {
    pub id: u64,
    pub(super) seed: Seed,
    pub agenda: WakeQueue,
    pub settings: Config,
    /// Taken after `journal`, and never held across a read or a write of the disk.
    pub(super) state: Mutex<StoreState>,
    journal: Mutex<Journal>,
    tables: Mutex<Tables>,
    /// How often the tables have moved to another file.
    file_number: AtomicU64,
    /// Where a repair puts its files. It comes last, so that the folder's lock outlasts the rest.
    pub(super) folder: OnceLock<Arc<Folder>>,
}

/// New tables, and if a repair has made them, the messages that it has lost.
type Replacement = (Tables, Option<Vec<Location>>);

impl Engine {
    /// Opens a store, or starts one if its files are empty. Both random numbers are new for each
    /// call. Receipts give `random` away, and nothing does `secret`.
    pub fn open(
        tables: impl StorageBackend,
        journals: JournalFiles,
        random: u64,
        secret: u128,
    ) -> Result<Self, Error> {
        Self::open_with(tables, Journal::new(journals, None), random, secret)
    }

    pub(super) fn open_with(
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
        let engine = Self {
            id: state.id,
            seed,
            agenda: WakeQueue::default(),
            settings: Config::default(),
            state: state.into(),
            journal: journal.into(),
            tables: tables.into(),
            file_number: AtomicU64::new(0),
            folder: OnceLock::new(),
        };
        if stored_seed.is_none() {
            engine.upgrade()?;
        }
        engine.resume(SEQUENCE_GAP + random % SEQUENCE_SCATTER)?;
        // From the first checkpoint on, the tables can tell that a journal is missing.
        if generation == 1 {
            engine.freeze()?;
            engine.checkpoint()?;
        }
        Ok(engine)
    }

    /// Carries out the commands, and returns once they are durable. After an error the engine is
    /// of no more use: memory is ahead of the disk.
    pub fn commit(
        &self,
        commands: impl IntoIterator<Item = Command>,
    ) -> Result<Vec<Outcome>, Error> {
        self.with_journal(|journal| self.commit_to(journal, commands))
    }

    /// Locks the journal for `write`, unless an earlier write has failed. Another commit would make
    /// durable whatever part of its changes that one had pushed.
    fn with_journal<T>(
        &self,
        write: impl FnOnce(&mut Journal) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut journal = self.journal.lock();
        if let Some(failure) = &journal.failure {
            return Err(Error::Earlier(failure.clone()));
        }
        write(&mut journal).inspect_err(|fault| journal.failure = Some(fault.to_string()))
    }

    fn commit_to(
        &self,
        journal: &mut Journal,
        commands: impl IntoIterator<Item = Command>,
    ) -> Result<Vec<Outcome>, Error> {
        let mut news = Notifications::default();
        let mut outcomes = Vec::new();
        for commands in &commands.into_iter().chunks(COMMANDS_PER_LOCK) {
            let mut state = self.state.lock();
            let mut commit = Commit {
                engine: self,
                state: &mut state,
                journal,
                notifications: &mut news,
            };
            for command in commands {
                outcomes.push(commit.execute(command)?);
            }
            MutexGuard::unlock_fair(state);
        }
        let mut state = self.state.lock();
        while let Some((_, &place)) = state.lost.first_key_value() {
            journal.push(&Change::Remove(place));
            state.apply(Change::Remove(place))?;
        }
        drop(state);
        journal.commit()?;
        self.state.lock().claims.first_unsynced_move = None;
        for setting in news.settings {
            self.settings.apply(setting);
        }
        for (target, due_ms) in news.due.values() {
            self.agenda.wake_at(target, *due_ms);
        }
        Ok(outcomes)
    }

    /// Every commit ends by removing what a repair has set aside. This one does no more.
    pub(super) fn remove_lost(&self) -> Result<(), Error> {
        self.commit([]).map(drop)
    }

    /// Lets messages that are due by `now_ms`, and a little after, be claimed.
    pub fn renew_lease(&self, now_ms: u64) -> Result<(), Error> {
        self.update_restart_state(|ledger| ledger.lease_ms = Some(now_ms + LEASE_MS))
    }

    /// Ends the lease, so that a crash leaves in doubt only the messages that really are.
    pub fn end_lease(&self) -> Result<(), Error> {
        self.update_restart_state(|ledger| ledger.lease_ms = None)
    }

    pub fn lease_ms(&self) -> Option<u64> {
        self.state.lock().claims.lease_ms
    }

    /// Whether the active layer is large enough to be frozen, with this much left on the disk.
    pub fn needs_checkpoint(&self, room_bytes: u64) -> bool {
        let length = self.journal.lock().length;
        let layer = &self.state.lock().active;
        length >= JOURNAL_BYTES
            || layer.memory_bytes >= MEMTABLE_BYTES
            || layer.tombstones.rewritten_bytes > room_bytes.max(FREE_SPACE_MIN) / FREE_SPACE_SHARE
    }

    /// Whether the active layer has any changes.
    pub fn is_dirty(&self) -> bool {
        !self.state.lock().active.is_empty()
    }

    pub fn is_frozen(&self) -> bool {
        self.state.lock().frozen.is_some()
    }

    /// Sets the active layer aside for [`Self::checkpoint`], unless one is waiting for it already.
    pub fn freeze(&self) -> Result<(), Error> {
        self.with_journal(|journal| {
            if !self.is_frozen() {
                let generation = journal.generation;
                journal.rotate()?;
                self.state.lock().freeze(generation);
            }
            Ok(())
        })
    }

    /// Writes the frozen layer to the tables. Commits and claims go on meanwhile.
    pub fn checkpoint(&self) -> Result<(), Error> {
        let tables = self.tables.lock();
        let Some(frozen) = self.state.lock().frozen.clone() else {
            return Ok(());
        };
        let (layer, header) = &*frozen;
        tables.write(layer, header)?;
        let snapshot = tables.snapshot()?;
        let sieve = self.state.lock().bloom.clone();
        let mut sieve = sieve.after(layer, &snapshot)?;
        let mut state = self.state.lock();
        std::mem::swap(&mut state.bloom, &mut sieve);
        let _old = state.replace_snapshot(snapshot);
        state.frozen = None;
        // The old layer and snapshot are dropped after the lock, since that takes a while.
        drop(state);
        Ok(())
    }

    pub(super) fn file_number(&self) -> u64 {
        self.file_number.load(Ordering::Acquire)
    }

    /// Moves on to the tables that `make` makes of the current ones, and says whether it made any.
    /// Checkpoints wait meanwhile.
    pub(super) fn replace_tables(
        &self,
        make: impl FnOnce(&Tables) -> Result<Option<Replacement>, Error>,
    ) -> Result<bool, Error> {
        let mut tables = self.tables.lock();
        let Some((new, lost)) = make(&tables)? else {
            return Ok(false);
        };
        let snapshot = new.snapshot()?;
        *tables = new;
        let mut state = self.state.lock();
        let _old = state.replace_snapshot(snapshot);
        if let Some(lost) = lost {
            state.set_aside(lost);
            state.bloom = BloomFilter::default();
            // A checkpoint may have met the damage after its commit.
            state
                .frozen
                .take_if(|frozen| frozen.1.generation == tables.generation());
        }
        self.file_number.fetch_add(1, Ordering::Release);
        // The old snapshot closes the old file, after the lock.
        drop(state);
        Ok(true)
    }

    /// Takes the steps that [`super::upgrade`] describes.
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

    /// Turns what the last run left of its lease into doubt, and says what the store holds.
    fn resume(&self, skipped: u64) -> Result<(), Error> {
        self.state.lock().claims.resume();
        self.update_restart_state(|ledger| {
            ledger.next_sequence += skipped;
            if let Some(lease_ms) = ledger.lease_ms.take() {
                ledger.doubts.retain(|&(older_ms, _)| older_ms > lease_ms);
                ledger.doubts.push((lease_ms, ledger.next_sequence));
            }
        })?;
        let state = self.state.lock();
        for ((kind, target), value) in state.settings.clone() {
            let value = Some(value);
            self.settings.apply(EncodedSetting {
                kind,
                target,
                value,
            });
        }
        for target in state.target_ids.keys() {
            self.agenda.wake_at(target, 0);
        }
        Ok(())
    }

    fn update_restart_state(&self, amend: impl FnOnce(&mut RestartState)) -> Result<(), Error> {
        self.with_journal(|journal| {
            let mut state = self.state.lock();
            amend(&mut state.restart);
            let ledger = state.restart.clone();
            journal.push(&Change::RestartState(ledger.clone()));
            // A shorter lease binds at once, and a longer one when it is durable.
            state.claims.lease_ms = state.claims.lease_ms.min(ledger.lease_ms);
            let listed = state.claims.beyond_lease(ledger.lease_ms);
            if !(listed.is_empty() && state.claims.listed.is_empty()) {
                let change = Change::LeaseList(listed);
                journal.push(&change);
                state.apply(change)?;
            }
            drop(state);
            journal.commit()?;
            self.state.lock().claims.lease_ms = ledger.lease_ms;
            Ok(())
        })
    }
}
