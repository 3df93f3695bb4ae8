//! This file commits, checkpoints and renews the lease. The engine is the local store without its
//! threads: each step is a call and the time is an argument, so that the simulation can drive it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use parking_lot::{Mutex, MutexGuard};

use super::bloom::BloomFilter;
use super::claims::LEASE_MS;
use super::commit::{Commit, Notifications, Repairer};
use super::error::Error;
use super::folder::Folder;
use super::format::{Change, RestartState, TargetTotals};
use super::hash_seed::Seed;
use super::journal::Journal;
use super::repair::{self, Losses};
use super::state::StoreState;
use super::tables::Tables;
use crate::store::rules::Rules;
use crate::store::{Command, Config, Outcome, WakeQueue};

/// A memtable is frozen once it takes this much memory, or its journal takes [`JOURNAL_BYTES`] of
/// disk. The two limits bound memory and the replay after a crash.
const MEMTABLE_BYTES: usize = 14 << 20;
const JOURNAL_BYTES: u64 = 16 << 20;
/// A checkpoint copies each page that loses a row, and the old page is free only some checkpoints
/// later. So a checkpoint may rewrite only one part in this many of the free disk space, or a full
/// store could not drain.
const FREE_SPACE_SHARE: u64 = 8;
const FREE_SPACE_MIN: u64 = 8 << 20;
/// A commit carries out this many commands before it lets a claim have the state's lock.
const COMMANDS_PER_LOCK: usize = 32;
/// Work that still meets damage after this many repairs fails.
const REPAIRS_MAX: usize = 3;

pub struct Engine {
    pub id: u64,
    pub(super) seed: Seed,
    pub wake_queue: WakeQueue,
    pub config: Config,
    /// This lock is taken after `journal`, and is never held across a read or a write of the disk.
    pub(super) state: Mutex<StoreState>,
    pub(super) journal: Mutex<Journal>,
    pub(super) tables: Mutex<Tables>,
    /// This counts how often the tables have moved to another file.
    file_number: AtomicU64,
    /// A repair puts its files in this folder, and an engine without one cannot repair. The field
    /// comes last, so that the folder stays locked until the files are closed.
    pub(super) folder: OnceLock<Arc<Folder>>,
}

/// A replacement is a new set of tables, with their losses if a repair has made them.
type Replacement = (Tables, Option<Losses>);

impl Engine {
    pub(super) fn new(state: StoreState, journal: Journal, tables: Tables) -> Self {
        Self {
            id: state.id,
            seed: state.seed,
            wake_queue: WakeQueue::default(),
            config: Config::default(),
            state: state.into(),
            journal: journal.into(),
            tables: tables.into(),
            file_number: AtomicU64::new(0),
            folder: OnceLock::new(),
        }
    }

    /// Carries out the commands, and returns once they are durable. After an error the engine is of
    /// no more use, because its memory is ahead of the disk.
    pub fn commit(
        &self,
        commands: impl IntoIterator<Item = Command>,
    ) -> Result<Vec<Outcome>, Error> {
        self.with_journal(|journal| self.commit_to(journal, commands))
    }

    /// Locks the journal for `write`, unless an earlier write has failed. Another commit would make
    /// a part of that failed write durable.
    fn with_journal<T>(
        &self,
        write: impl FnOnce(&mut Journal) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut journal = self.journal.lock();
        if let Some(failure) = &journal.failure {
            return Err(Error::Earlier(failure.clone()));
        }
        write(&mut journal).inspect_err(|error| journal.failure = Some(error.to_string()))
    }

    fn commit_to(
        &self,
        journal: &mut Journal,
        commands: impl IntoIterator<Item = Command>,
    ) -> Result<Vec<Outcome>, Error> {
        let mut notifications = Notifications::default();
        let mut outcomes = Vec::new();
        for commands in &commands.into_iter().chunks(COMMANDS_PER_LOCK) {
            let mut state = self.state.lock();
            let mut commit = Commit {
                repairer: self,
                state: &mut state,
                journal,
                notifications: &mut notifications,
            };
            for command in commands {
                outcomes.push(commit.execute(command)?);
            }
            MutexGuard::unlock_fair(state);
        }
        let mut state = self.state.lock();
        while let Some((_, &location)) = state.lost.first_key_value() {
            journal.push(&Change::Remove(location));
            state.apply(Change::Remove(location))?;
        }
        drop(state);
        journal.commit()?;
        self.state.lock().claims.first_unsynced_move = None;
        for setting in notifications.settings {
            self.config.apply(setting);
        }
        for (target, due_ms) in notifications.due.values() {
            self.wake_queue.wake_at(target, *due_ms);
        }
        Ok(outcomes)
    }

    /// Removes the messages that a repair has lost. Every commit ends with that, so an empty one
    /// will do.
    pub(super) fn remove_lost(&self) -> Result<(), Error> {
        self.commit([]).map(drop)
    }

    /// Syncs a lease under which the messages that are due by `now_ms`, and a little later, can be
    /// claimed.
    pub fn renew_lease(&self, now_ms: u64) -> Result<(), Error> {
        self.update_restart_state(|restart| restart.lease_ms = Some(now_ms + LEASE_MS))
    }

    /// Ends the lease, so that a crash leaves in doubt only the messages that were really claimed.
    pub fn end_lease(&self) -> Result<(), Error> {
        self.update_restart_state(|restart| restart.lease_ms = None)
    }

    pub fn lease_ms(&self) -> Option<u64> {
        self.state.lock().claims.lease_ms
    }

    /// Returns true if the active memtable is large enough to be frozen, given the free disk space.
    pub fn needs_checkpoint(&self, writable_bytes: u64) -> bool {
        let length = self.journal.lock().length;
        let memtable = &self.state.lock().active;
        length >= JOURNAL_BYTES
            || memtable.memory_bytes >= MEMTABLE_BYTES
            || memtable.tombstones.rewritten_bytes
                > writable_bytes.max(FREE_SPACE_MIN) / FREE_SPACE_SHARE
    }

    /// Returns true if the active memtable has any changes.
    pub fn is_dirty(&self) -> bool {
        !self.state.lock().active.is_empty()
    }

    pub fn is_frozen(&self) -> bool {
        self.state.lock().frozen.is_some()
    }

    /// Freezes the active memtable for [`Self::checkpoint`] and starts a new journal, unless a
    /// frozen memtable is waiting already.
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

    /// Writes the frozen memtable to the tables. Commits and claims go on meanwhile.
    pub fn checkpoint(&self) -> Result<(), Error> {
        let tables = self.tables.lock();
        let Some(frozen) = self.state.lock().frozen.clone() else {
            return Ok(());
        };
        let (memtable, header) = &*frozen;
        tables.write(memtable, header)?;
        let snapshot = tables.snapshot()?;
        debug_assert!(
            snapshot.has_no_leak()?,
            "a message has left something behind"
        );
        let bloom = self.state.lock().bloom.clone();
        let mut bloom = bloom.after(memtable, &snapshot)?;
        let mut state = self.state.lock();
        std::mem::swap(&mut state.bloom, &mut bloom);
        let _old = state.replace_snapshot(snapshot);
        state.frozen = None;
        // The old memtable and snapshot are dropped after the lock, because dropping them takes a
        // while.
        drop(state);
        Ok(())
    }

    /// Does `work`. If the work meets damage, this repairs the tables and does the work again.
    pub(super) fn with_repair<T>(
        &self,
        mut work: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut tries = 0;
        loop {
            let file = self.file_number();
            match work() {
                Err(error) => self.repair(error, file, &mut tries)?,
                done => return done,
            }
            self.remove_lost()?;
        }
    }

    /// Gives space back to the disk if the tables are mostly empty, by copying them to a new file.
    /// Returns false if the copy lacked space, failed, or was stopped by `go_on`.
    pub(super) fn shrink(
        &self,
        folder: &Folder,
        go_on: impl Fn(u64) -> bool,
    ) -> Result<bool, Error> {
        if !folder.is_mostly_empty(self.totals())? {
            return Ok(true);
        }
        if !folder.has_space_to_copy(self.totals())? {
            return Ok(false);
        }
        self.replace_tables(|tables| {
            let copy = folder.replace_tables(|file| match tables.copy(file, go_on) {
                Err(error) if !matches!(error, Error::Damaged(_)) => {
                    tracing::warn!("cannot shrink the store: {error}");
                    Ok(None)
                }
                copy => copy,
            });
            Ok(copy?.map(|copy| (copy, None)))
        })
    }

    /// Returns the number of messages and their bytes, over all targets.
    pub fn totals(&self) -> (u64, u64) {
        let state = self.state.lock();
        let totals = state.targets.values().map(|it| &it.totals);
        totals.fold((0, 0), TargetTotals::add_to)
    }

    /// Replaces the tables with those that `make` derives from them. Returns false if `make`
    /// returns none. Checkpoints wait meanwhile.
    pub(super) fn replace_tables(
        &self,
        make: impl FnOnce(&Tables) -> Result<Option<Replacement>, Error>,
    ) -> Result<bool, Error> {
        let mut tables = self.tables.lock();
        let Some((new, losses)) = make(&tables)? else {
            return Ok(false);
        };
        let snapshot = new.snapshot()?;
        *tables = new;
        let mut state = self.state.lock();
        let _old = state.replace_snapshot(snapshot);
        if let Some(losses) = losses {
            losses.set_aside(&mut state, tables.generation())?;
            state.bloom = BloomFilter::default();
            // A checkpoint may have met the damage after its commit, and its memtable is then in
            // the new tables already.
            state
                .frozen
                .take_if(|frozen| frozen.1.generation == tables.generation());
        }
        self.file_number.fetch_add(1, Ordering::Release);
        // Dropping the old snapshot closes the old file, which must not happen under the lock.
        drop(state);
        Ok(true)
    }

    /// Changes the restart state and the lease's list in one durable commit.
    pub(super) fn update_restart_state(
        &self,
        update: impl FnOnce(&mut RestartState),
    ) -> Result<(), Error> {
        self.with_journal(|journal| {
            let mut state = self.state.lock();
            update(&mut state.restart);
            let restart = state.restart.clone();
            journal.push(&Change::RestartState(restart.clone()));
            // Claims are bound by a shorter lease at once, and may use a longer one only once it is
            // durable.
            state.claims.lease_ms = state.claims.lease_ms.min(restart.lease_ms);
            let listed = state.claims.beyond_lease(restart.lease_ms);
            if !(listed.is_empty() && state.claims.lease_list.is_empty()) {
                let change = Change::LeaseList(listed);
                journal.push(&change);
                state.apply(change)?;
            }
            drop(state);
            journal.commit()?;
            self.state.lock().claims.lease_ms = restart.lease_ms;
            debug_assert!(
                self.state.lock().claims.are_all_durable(),
                "a claim is neither covered nor listed"
            );
            Ok(())
        })
    }
}

impl Repairer for Engine {
    fn file_number(&self) -> u64 {
        self.file_number.load(Ordering::Acquire)
    }

    fn repair(&self, error: Error, file: u64, tries: &mut usize) -> Result<(), Error> {
        *tries += 1;
        let may_repair = error.is_damage() && *tries <= REPAIRS_MAX;
        let Some(folder) = self.folder.get().filter(|_| may_repair) else {
            return Err(error);
        };
        self.replace_tables(|tables| {
            if self.file_number() != file {
                return Ok(None);
            }
            let (tables, losses) = repair::while_running(folder, tables, &self.state)?;
            Ok(Some((tables, Some(losses))))
        })
        .map(drop)
    }
}
